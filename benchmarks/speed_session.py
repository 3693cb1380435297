"""Time subsequent questions in a session at SmolVLM2-500M's default of 64 frames, on clips not used for tuning."""

import random
from functools import partial
from statistics import mean

from joined_clips import concatenate_videos, load_annotations
from measure import WORK_DIRECTORY, print_row, time_call
from real_video import MODEL, load_answering_model
from real_video_suite import QuestionGenerator, load_splits

from framerepeat_hf import FrameRepeatProcessor, VideoSession
from framerepeat_hf.query.prompts import append_options

CLIP_COUNT, QUESTION_COUNT = 6, 3


def main():
    annotations, clips = load_annotations(), load_splits()["test"][::-1]
    WORK_DIRECTORY.mkdir(parents=True, exist_ok=True)
    path = concatenate_videos([annotations.paths[clip] for clip in clips[:CLIP_COUNT]], WORK_DIRECTORY / "session.mp4")
    generator = QuestionGenerator(annotations, clips, clips[:CLIP_COUNT], random.Random(0))
    first_row, *subsequent_rows = map(generator.build_options_question, clips[: 1 + QUESTION_COUNT])
    processor = FrameRepeatProcessor.from_pretrained(MODEL)
    session, answers = VideoSession(load_answering_model(), processor, str(path), 64), []

    def ask_question(row, strategy):
        answers.append(session.ask(row["question"], row["options"], strategy, max_new_tokens=3))

    # With an empty cache, `none` does the base model's work for one question, and is no slower.
    baseline_seconds = time_call(lambda: ask_question(first_row, "none"))
    # Fill the feature index.
    processor.plan(str(path), append_options(first_row["question"], first_row["options"]), nframes=64)
    durations = [time_call(partial(ask_question, row, "auto")) for row in subsequent_rows]
    added_counts = ", ".join(str(len(answer.added_timestamps)) for answer in answers[1:])
    job = f"A further question under `auto`: SmolVLM2-500M, {answers[0].plan.budget} frames"
    note = f"mean of {len(durations)}, with {added_counts} added frames; at most {max(durations):.3g} s"
    print_row(job, mean(durations), "the base frames, uncached", baseline_seconds, note)
