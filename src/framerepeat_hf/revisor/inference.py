"""REVISOR inference: a sparse pass predicts a segment, and a dense review pass over it gives the answer."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Unpack

from transformers import PreTrainedModel, ProcessorMixin

from ..answers.intervals import INTERVAL_CLOSE_TAG, INTERVAL_OPEN_TAG, TimeInterval, find_intervals
from ..answers.parser import is_bare_answer
from ..data.questions import Question, build_question
from ..generation import CachedModelRunner, Prompt
from ..generation.decoding import GenerationTask, TokenSampler, run_generation_tasks
from ..generation.prompt import build_user_turn
from ..plan import Plan
from ..processing import ensure_frame_repeat_processor
from ..scoring import ScorerLike, load_scorer
from ..strategies.conversation import build_query
from ..utils.validation import validate_names
from ..video.sampling_config import SamplingArguments, SamplingConfig
from . import prompts
from .frame_sampler import RevisorFrameSampler
from .settings import RevisorSettings
from .transcript import Transcript

SAMPLING_ARGUMENTS = ("video_start", "video_end", "sample_fps", "video_metadata", "max_pixels")
_TAGGED_INTERVAL = re.compile(rf"{INTERVAL_OPEN_TAG}.+{INTERVAL_CLOSE_TAG}", re.DOTALL)
_TAGGED_ANSWER = re.compile(r"<answer>.+</answer>", re.DOTALL)


@dataclass
class RevisorResult:
    """The output of `Revisor.answer`.

    Attributes:
        answer: an option letter or text. None only with `constrain=False`, or if an open answer is empty or truncated.
        segments: each reviewed (start, end) in seconds, ordered by round and then by time.
        traces: the completion of each pass.
        constrained: which of "interval" and "answer" required constrained decoding.
        kept_format: whether the model generated the required tags, with valid intervals.
        span: the answer to a grounding question.
        cut_off: whether any pass reached `max_trace_tokens`. No interval or answer is parsed from such a pass.
        seconds: the model time plus the segments' loading time, with shared computation counted in full.
    """

    answer: str | None
    segments: list[TimeInterval]
    traces: list[str]
    sparse_timestamps: list[float]
    review_timestamps: list[float]
    constrained: list[str]
    kept_format: bool
    span: TimeInterval | None
    prompt_tokens: int
    new_tokens: int
    transcript: Transcript = field(repr=False)
    cut_off: bool = False
    seconds: float = 0.0

    @property
    def segment(self) -> TimeInterval | None:
        return self.segments[0] if self.segments else None

    @property
    def initial_trace(self) -> str:
        return self.traces[0]

    @property
    def final_trace(self) -> str:
        return self.traces[-1]


class Revisor:
    """Answers questions about a video in two passes. The second pass reviews a segment at a higher frame rate.

    Args:
        model: a supported VLM.
        processor: its processor. A `FrameRepeatProcessor` also repeats frames in each pass.
        settings: `RevisorSettings`. Keyword arguments override individual fields.
        scorer: a frame scorer that proposes the segments instead of the model.
    """

    def __init__(
        self,
        model: PreTrainedModel | CachedModelRunner,
        processor: ProcessorMixin,
        settings: RevisorSettings | None = None,
        scorer: ScorerLike | None = None,
        **overrides: Any,
    ) -> None:
        self.processor = ensure_frame_repeat_processor(processor, "none")
        strategy = self.processor.strategy
        if strategy.uses_attention_bias:
            raise ValueError(f"REVISOR does not support strategy={strategy.action!r}. Use one that repeats frames.")
        self.backbone = model if isinstance(model, CachedModelRunner) else CachedModelRunner(model, processor)
        self.settings = replace(settings or RevisorSettings(), **overrides)
        self.scorer = None if scorer is None else load_scorer(scorer, self.processor.scorers.scorer_config)

    def open_video(self, video: object, config: SamplingConfig) -> RevisorFrameSampler:
        return RevisorFrameSampler(self.processor, self.settings, video, config)

    def answer(
        self,
        video: object,
        question: str,
        options: Sequence[str] | None = None,
        segments: Sequence[TimeInterval] | None = None,
        *,
        greedy: bool = False,
        **sampling_kwargs: Unpack[SamplingArguments],
    ) -> RevisorResult:
        """Answer `question` about `video`, which is any input of `read_video`.

        Args:
            options: the answer choices, if any.
            segments: the intervals to review instead of the predicted ones. An empty list gives text-only reflection.
            greedy: decode greedily, regardless of the model's `generation_config`.
            sampling_kwargs: `video_start`, `video_end`, `sample_fps` or `max_pixels`, as in a message.
        """
        validate_names(sampling_kwargs, SAMPLING_ARGUMENTS, "Revisor.answer")
        record, frames = build_question(question, options), self.open_video(video, SamplingConfig(**sampling_kwargs))
        if segments is None and self.scorer:
            segments = frames.propose_segments(self.scorer, build_query(record))
        return self.generate_rollouts(
            frames, record, [TokenSampler(self.backbone, 0.0 if greedy else None)], segments
        )[0]

    def generate_rollouts(
        self,
        frames: RevisorFrameSampler,
        question: Question,
        samplers: Sequence[TokenSampler],
        segments: Sequence[TimeInterval] | None = None,
    ) -> list[RevisorResult]:
        """Generate one conversation per sampler, in batches."""
        prompt = self.build_first_prompt(frames, question)
        with self.backbone.freeze_model():
            # The weights may have been updated since the last call.
            self.backbone.prefix_cache.clear()
            transcripts = run_generation_tasks([self.run_first_pass(frames, prompt, sampler) for sampler in samplers])
            tasks = [self.run_review_passes(frames, question, transcript, segments) for transcript in transcripts]
            return run_generation_tasks(tasks)

    def build_first_prompt(self, frames: RevisorFrameSampler, question: Question) -> Prompt:
        plan = frames.build_plan(frames.sparse, build_query(question))
        text = prompts.format_first_pass_prompt(question, frames.bounds, self.settings.max_segments)
        return self.backbone.prompt_builder.build_chat_prompt([build_user_turn(plan, text)], think=True)

    def run_first_pass(
        self, frames: RevisorFrameSampler, prompt: Prompt, sampler: TokenSampler
    ) -> GenerationTask[Transcript]:
        return Transcript.from_prompt(sampler, prompt).generate_text(frames.max_trace_tokens, [INTERVAL_CLOSE_TAG])

    def run_review_passes(
        self,
        frames: RevisorFrameSampler,
        question: Question,
        transcript: Transcript,
        segments: Sequence[TimeInterval] | None = None,
    ) -> GenerationTask[RevisorResult]:
        """Run the passes after the first. No prompt includes `question.answer` or `question.spans`."""
        settings = self.settings
        # A model that returns a bare letter instead of reasoning will repeat that, and does best with a direct prompt.
        is_direct = settings.constrain and is_bare_answer(transcript.turn, question.options)
        round_count = settings.max_rounds if segments is None and not is_direct else 1
        if segments is None:
            transcript, selected, kept_format, constrained = self._extract_segments(frames, transcript)
        else:
            selected = frames.fit_segments([(min(segment), max(segment)) for segment in segments])
            kept_format, constrained = True, []
            if segments and not selected:
                raise ValueError(f"segments={list(segments)} are outside the video's {frames.bounds} seconds.")
            transcript = transcript.replace_intervals(selected)

        passes, reviewed_segments, timestamps = [transcript], [], []
        loading_seconds = 0.0
        for round_index in range(round_count):
            start_time = time.perf_counter()
            requests = frames.get_dense_requests(selected) if selected else []
            reviewed_segments += selected
            timestamps += [timestamp for request in requests for timestamp in request.video.timestamps]
            plans = [frames.build_plan(request, build_query(question)) for request in requests]
            loading_seconds += time.perf_counter() - start_time
            is_last = round_index == round_count - 1
            trace = "" if settings.keep_context or is_direct else "\n".join(previous.turn for previous in passes)
            text = prompts.format_review_prompt(question, selected, trace, is_last, is_direct)
            transcript = self._start_review_pass(transcript, plans, text, is_direct)
            stop_strings = ["</answer>"] if is_last else ["</answer>", INTERVAL_CLOSE_TAG]
            direct_options = question.options if is_direct else ()
            transcript = yield from transcript.generate_text(frames.max_trace_tokens, stop_strings, direct_options)
            requests_review = INTERVAL_OPEN_TAG in transcript.final_text and "<answer>" not in transcript.final_text
            if is_last or not requests_review or not (selected := frames.fit_segments(transcript.parse_intervals())):
                break
            passes.append(transcript)

        kept_format &= bool(_TAGGED_ANSWER.search(transcript.final_text))
        answer, was_cut_off = transcript.parse_answer(question.options), transcript.cut_off
        if answer is None and settings.constrain:
            constrained.append("answer")
            transcript, answer = yield from transcript.force_answer(len(question.options), frames.max_trace_tokens)
        passes.append(transcript)
        spans = [*find_intervals(answer or ""), *reviewed_segments[-1:]] if question.is_grounding else []
        contexts = passes[-1:] if settings.keep_context else passes
        new_tokens = sum(sum(context.generated) for context in contexts)
        return RevisorResult(
            answer=answer,
            segments=reviewed_segments,
            traces=[finished.turn for finished in passes],
            sparse_timestamps=frames.sparse.video.timestamps,
            review_timestamps=timestamps,
            constrained=constrained,
            kept_format=kept_format,
            span=next(iter(spans), None),
            prompt_tokens=sum(len(context.prompt) for context in contexts) - new_tokens,
            new_tokens=new_tokens,
            transcript=transcript.end_turn(),
            cut_off=was_cut_off or any(finished.cut_off for finished in passes),
            seconds=loading_seconds + sum(context.seconds for context in contexts),
        )

    def _extract_segments(
        self, frames: RevisorFrameSampler, transcript: Transcript
    ) -> tuple[Transcript, list[TimeInterval], bool, list[str]]:
        """Return the transcript, the predicted segments, and the initial `kept_format` and `constrained`."""
        intervals = transcript.parse_intervals()
        segments = frames.fit_segments(intervals)
        if not segments and self.settings.constrain:
            transcript, interval = transcript.force_interval(frames.bounds, self.settings.min_segment_seconds)
            return transcript, frames.fit_segments([interval]), False, ["interval"]
        is_valid = _TAGGED_INTERVAL.search(transcript.final_text) and segments and segments == sorted(intervals)
        return transcript, segments, bool(is_valid), []

    def _start_review_pass(self, transcript: Transcript, plans: list[Plan], text: str, is_direct: bool) -> Transcript:
        builder = self.backbone.prompt_builder
        if self.settings.keep_context:
            transcript = transcript.append_turn(builder.build_next_turn(*plans, text))
        else:
            prompt = builder.build_chat_prompt([build_user_turn(*plans, text)], think=True)
            transcript = Transcript.from_prompt(transcript.sampler, prompt)
        return transcript.close_reasoning().append_text(builder.adapter.answer_prefix) if is_direct else transcript
