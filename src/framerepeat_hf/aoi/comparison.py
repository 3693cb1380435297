"""The paired comparison of a trained scorer with its baseline, the scorer that it would replace."""

import copy
import logging
from dataclasses import dataclass, replace

import torch
from accelerate.utils import gather_object

from ..data.questions import Question, group_questions_by_video
from ..runs.runner import DecodeFailureTracker, iterate_video_groups, run_on_main_process
from ..scoring import FrameRepeatScorer
from ..scoring.registry import DEFAULT_SCORER
from ..strategies.conversation import build_query
from ..strategies.ranking import get_default_repeat_count, select_top_frames
from ..utils.statistics import PairedDifference, compute_paired_difference
from ..video import VideoError
from .card import format_public_value
from .holdout import DatasetSplit
from .initialization import load_trainable_scorer
from .labeling import GainLabeler, load_sample
from .samples import Sample

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ScorerComparison:
    """The mean gain of each scorer's top frames, on videos that are not in the training set.

    Attributes:
        baseline_name: a description of the scorer that the trained one would replace.
        difference: the trained scorer's gain minus the baseline's. None if there are no such videos.
        changed_count: the number of questions for which the two scorers select different frames.
    """

    baseline_name: str
    difference: PairedDifference | None = None
    baseline_gain: float | None = None
    question_count: int = 0
    video_count: int = 0
    changed_count: int = 0

    @property
    def verdict(self) -> str:
        """One of "better", "worse", "inconclusive" and "not measured"."""
        if (difference := self.difference) is None:
            return "not measured"
        if difference.low is None or difference.high is None or difference.low <= 0 <= difference.high:
            return "inconclusive"
        return "better" if difference.low > 0 else "worse"

    def __str__(self) -> str:
        if (difference := self.difference) is None:
            return "Verdict: not measured. It requires videos that are not in the training set."
        conclusion = {
            "better": f"The trained scorer selects frames with higher gains than {self.baseline_name}.",
            "worse": f"Keep {self.baseline_name}, which selects frames with higher gains.",
            "inconclusive": f"Keep {self.baseline_name}: the data do not show that the trained scorer is better.",
        }[self.verdict]
        interval = "no interval: it requires variance between videos"
        if difference.low is not None:
            interval = f"95% interval [{difference.low:+.4f}, {difference.high:+.4f}], paired and clustered by video"
        return (
            f"Mean gain of the top frames, trained minus baseline: {difference.mean:+.4f} ({interval}). "
            f"The baseline's gain is {self.baseline_gain:+.4f}. The top frames differ for {self.changed_count:,} of "
            f"{self.question_count:,} questions.\n\nVerdict: {self.verdict}. {conclusion}"
        )


class BaselineComparator:
    """Compares a scorer with the checkpoint that it started from, or else with the default scorer."""

    def __init__(self, initial_scorer: FrameRepeatScorer, labeler: GainLabeler) -> None:
        self.initial_scorer, self.labeler = copy.deepcopy(initial_scorer), labeler

    def _load_baseline(self) -> tuple[FrameRepeatScorer, str]:
        if (checkpoint := self.initial_scorer.name_or_path) and checkpoint != DEFAULT_SCORER:
            return self.initial_scorer, f"the initial checkpoint {format_public_value(checkpoint)}"

        def load_default_scorer() -> FrameRepeatScorer:
            return load_trainable_scorer(None, self.initial_scorer.scorer_config)

        def validate_default_encoder() -> None:
            if (encoder := load_default_scorer().encoder) is not self.labeler.encoder:
                encoder.load_weights()

        try:
            run_on_main_process(validate_default_encoder)  # so that all processes use one baseline
        except OSError as error:
            # Training has finished, so a failed download must not prevent saving the result.
            logger.warning("The baseline is the untrained scorer, since the default scorer is unavailable: %s", error)
            return self.initial_scorer, "the untrained scorer"
        return load_default_scorer(), f"the default scorer `{DEFAULT_SCORER}`"

    @torch.no_grad()
    def _score_sample(self, scorer: FrameRepeatScorer, sample: Sample) -> torch.Tensor:
        if scorer.encoder.fingerprint == self.labeler.encoder.fingerprint:
            return scorer(*self.labeler.get_scorer_inputs(sample, scorer.config.prior)).cpu()
        assert sample.plan is not None
        return scorer.score(sample.plan.video, build_query(sample.question))

    def _compare_sample(
        self, scorer: FrameRepeatScorer, baseline: FrameRepeatScorer, sample: Sample, top_k: int | None
    ) -> tuple[float, float, bool]:
        """Return the difference in gain, the baseline's gain, and whether the top frames differ."""
        scores, baseline_scores = (self._score_sample(model.eval(), sample) for model in (scorer, baseline))
        top_k = top_k or get_default_repeat_count(len(scores), 1)
        # Both select from all frames, since the training candidates depend on the trained scorer.
        indices, baseline_indices = select_top_frames(scores, top_k), select_top_frames(baseline_scores, top_k)
        candidates, gains = sorted({*indices, *baseline_indices}), torch.zeros(len(scores))
        gains[candidates] = self.labeler.get_gains([sample], len(scores), candidates)[0]
        baseline_gain = gains[baseline_indices].mean().item()
        return gains[indices].mean().item() - baseline_gain, baseline_gain, indices != baseline_indices

    def compare_scorer(
        self, scorer: FrameRepeatScorer, split: DatasetSplit, top_k: int | None, failures: DecodeFailureTracker
    ) -> ScorerComparison:
        """Compare both scorers' `top_k` frames on `split.unseen_questions`. Every process must call this."""
        if not (questions := split.unseen_questions):
            return ScorerComparison("")
        baseline, baseline_name = self._load_baseline()
        # The gain cache holds the features of the trained scorer's encoder only.
        cache, shares_encoder = self.labeler.cache, baseline.encoder.fingerprint == self.labeler.encoder.fingerprint
        groups = {id(group[0]): group for group in group_questions_by_video(questions)}

        def load_video(question: Question) -> Sample:
            try:
                is_cached = shares_encoder and all(map(cache.is_complete, groups[id(question)]))
                return Sample(question) if is_cached else load_sample(cache, question)
            except FileNotFoundError as error:
                raise VideoError(str(error)) from error

        rows = []
        for group, first_sample in iterate_video_groups(questions, lambda _: False, load_video, failures, "Comparing"):
            for question in group:
                row = self._compare_sample(scorer, baseline, replace(first_sample, question=question), top_k)
                rows.append((split.video_ids[question.files], *row))
        if not (rows := sorted(gather_object(rows))):
            return ScorerComparison(baseline_name)
        video_ids, differences, baseline_gains, changed_flags = zip(*rows, strict=True)
        return ScorerComparison(
            baseline_name,
            compute_paired_difference(differences, video_ids),
            baseline_gain=sum(baseline_gains) / len(rows),
            question_count=len(rows),
            video_count=len(set(video_ids)),
            changed_count=sum(changed_flags),
        )
