"""Answering a session's questions with REVISOR strategies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from ..answers.intervals import TimeInterval
from ..data.questions import Question
from ..generation import CachedModelRunner
from ..generation.decoding import GenerationTask, TokenSampler, run_generation_tasks
from ..processing import FrameRepeatProcessor
from ..revisor.frame_sampler import RevisorFrameSampler
from ..revisor.inference import Revisor, RevisorResult
from ..revisor.settings import RevisorSettings
from ..scoring import BaseScorer
from ..strategies.base import ORACLE_SCORER_NAMES
from ..strategies.conversation import build_query
from ..strategies.revisor import ReflectStrategy, RevisorStrategy
from ..video.sampling_config import SamplingConfig
from .answer import Answer
from .timing import Stopwatch, TimedScorer


@dataclass
class RevisorRunner:
    backbone: CachedModelRunner
    processor: FrameRepeatProcessor
    settings: RevisorSettings
    video: object
    sampling_config: SamplingConfig
    stopwatch: Stopwatch
    get_scorer: Callable[[str | None], BaseScorer]
    _revisors: dict[object, tuple[Revisor, RevisorFrameSampler]] = field(default_factory=dict)

    def answer_questions(
        self, jobs: Sequence[tuple[Question, RevisorStrategy]], max_new_tokens: int | None, sampler: TokenSampler
    ) -> list[Answer]:
        """Return an answer for each job. Jobs with the same question and frame sampler share their first pass."""
        first_passes, reviews = {}, []
        for question, strategy in jobs:
            self.stopwatch.restart()
            revisor, frame_sampler = self._get_revisor(strategy, max_new_tokens)
            with self.stopwatch.time_shared_step(frame_sampler):
                prompt = revisor.build_first_prompt(frame_sampler, question)
            key = frame_sampler, question.question, *question.options, question.is_grounding
            first_passes[key] = revisor.run_first_pass(frame_sampler, prompt, sampler)
            segments = self._select_segments(question, strategy, frame_sampler)
            reviews.append((revisor, frame_sampler, question, key, segments, self.stopwatch.seconds))
        results = dict(zip(first_passes, run_generation_tasks(list(first_passes.values())), strict=True))
        tasks = [
            _build_answer(revisor.run_review_passes(frame_sampler, question, results[key], segments), seconds)
            for revisor, frame_sampler, question, key, segments, seconds in reviews
        ]
        return run_generation_tasks(tasks)

    def _get_revisor(self, strategy: RevisorStrategy, max_tokens: int | None) -> tuple[Revisor, RevisorFrameSampler]:
        # REVISOR repeats frames only if the strategy sets `k`.
        k = strategy.k or 0
        scorer_name = strategy.scorer if k and strategy.scorer not in ORACLE_SCORER_NAMES else None
        max_tokens = self.settings.max_trace_tokens or max_tokens
        key = k, scorer_name, strategy.frames, max_tokens
        if key not in self._revisors:
            scorer = self.get_scorer(scorer_name)
            processor = FrameRepeatProcessor.wrap(self.processor, scorer, strategy=f"repeat@k={k}")
            revisor = Revisor(self.backbone, processor, self.settings, max_trace_tokens=max_tokens)
            if strategy.frames:
                revisor.settings = replace(revisor.settings, sparse_frames=strategy.frames)
            self._revisors[key] = revisor, revisor.open_video(self.video, self.sampling_config)
        return self._revisors[key]

    def _select_segments(
        self, question: Question, strategy: RevisorStrategy, frame_sampler: RevisorFrameSampler
    ) -> Sequence[TimeInterval] | None:
        """Return the segments to review, or None if the model selects them."""
        if isinstance(strategy, ReflectStrategy):
            return []
        if strategy.scorer in ORACLE_SCORER_NAMES:
            return frame_sampler.fit_segments(question.spans)
        if strategy.scorer:
            scorer = TimedScorer(self.get_scorer(strategy.scorer), strategy.scorer, self.stopwatch)
            return frame_sampler.propose_segments(scorer, build_query(question))
        return None


def _build_answer(review: GenerationTask[RevisorResult], planning_seconds: float) -> GenerationTask[Answer]:
    result = yield from review
    return Answer(
        answer=result.answer,
        reply="\n".join(result.traces),
        timestamps=sorted({*result.sparse_timestamps, *result.review_timestamps}),
        segment=result.span or result.segment,
        prompt_tokens=result.prompt_tokens,
        new_tokens=result.new_tokens,
        seconds=planning_seconds + result.seconds,
        revisor=result,
        cut_off=result.cut_off,
    )
