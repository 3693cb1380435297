"""Splitting questions into a training set and an evaluation set by video."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ..data.questions import Question
from ..runs.runner import VideoFingerprints, run_on_main_process
from ..utils.redaction import redact_url
from ..utils.storage import hash_values

DEFAULT_HOLDOUT_FRACTION = 0.1
MIN_HOLDOUT_VIDEOS = 2  # an interval that is clustered by video needs two clusters
MAX_FALLBACK_EVAL_QUESTIONS = 64

VideoIds = dict[tuple[str, ...], str]


@dataclass(frozen=True)
class DatasetSplit:
    """
    Attributes:
        eval_questions: a sample of `train_questions` if there is neither an evaluation set nor a holdout.
        unseen_questions: the `eval_questions` whose videos are not in `train_questions`.
        video_ids: the id of each `Question.files`. Copies and segments of one video share an id.
        description: a sentence that describes the evaluation set.
    """

    train_questions: list[Question]
    eval_questions: list[Question]
    unseen_questions: list[Question]
    video_ids: VideoIds
    description: str


def compute_video_ids(questions: Sequence[Question]) -> VideoIds:
    """Return ids that do not depend on local paths or URL signatures.

    A video is read only if another one has the same file sizes or redacted URLs.
    """
    questions_by_key = defaultdict(list)
    for files, question in {question.files: question for question in questions}.items():
        key = hash_values([os.path.getsize(file) if os.path.isfile(file) else redact_url(file) for file in files])
        questions_by_key[key].append(question)
    fingerprints = VideoFingerprints(questions)
    return {
        question.files: key + (fingerprints.get_fingerprint(question) if len(group) > 1 else "")
        for key, group in questions_by_key.items()
        for question in group
    }


def split_dataset(
    train_questions: Sequence[Question], eval_questions: Sequence[Question], holdout_fraction: float | None
) -> DatasetSplit:
    """Hold out `holdout_fraction` of the videos if `eval_questions` is empty. Every process must call this.

    The held-out videos depend on neither the seed nor the row order, so runs on one dataset are comparable.
    """
    if eval_questions and holdout_fraction:
        raise ValueError(f"holdout_fraction={holdout_fraction} cannot be combined with an evaluation set.")
    video_ids = run_on_main_process(lambda: compute_video_ids([*train_questions, *eval_questions]))
    train_ids = {video_ids[question.files] for question in train_questions}
    if eval_questions:
        unseen = [question for question in eval_questions if video_ids[question.files] not in train_ids]
        description = f"Evaluated on the {len(eval_questions):,} evaluation questions."
        if seen_count := len(eval_questions) - len(unseen):
            description += f" The verdict excludes the {seen_count:,} whose video is in the training set."
        return DatasetSplit(list(train_questions), list(eval_questions), unseen, video_ids, description)

    fraction = DEFAULT_HOLDOUT_FRACTION if holdout_fraction is None else holdout_fraction
    holdout_count = min(round(fraction * len(train_ids)), len(train_ids) - 1)
    if holdout_count < MIN_HOLDOUT_VIDEOS:
        count = min(MAX_FALLBACK_EVAL_QUESTIONS, len(train_questions))
        sample = [train_questions[index * len(train_questions) // count] for index in range(count)]
        description = (
            f"Evaluated on {count} of the training questions, which does not measure generalization: "
            f"holdout_fraction={fraction:g} holds out fewer than {MIN_HOLDOUT_VIDEOS} of {len(train_ids):,} videos."
        )
        return DatasetSplit(list(train_questions), sample, [], video_ids, description)
    holdout_ids = set(sorted(train_ids)[:holdout_count])  # the ids are hashes, so their order is pseudorandom
    held_out = [question for question in train_questions if video_ids[question.files] in holdout_ids]
    remaining = [question for question in train_questions if video_ids[question.files] not in holdout_ids]
    description = (
        f"Held out {holdout_count:,} of {len(train_ids):,} videos, and evaluated on their {len(held_out):,} questions."
    )
    return DatasetSplit(remaining, held_out, held_out, video_ids, description)
