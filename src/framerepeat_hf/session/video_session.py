"""Answering many questions about one video, with shared work computed once."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Unpack

from transformers import PreTrainedModel, ProcessorMixin
from transformers.generation import BaseStreamer

from ..answers.intervals import find_intervals
from ..answers.reasoning import remove_reasoning
from ..aoi.oracles import AnnotationScorer, GainScorer
from ..data.questions import Question, build_question
from ..data.subtitles import Cue, add_subtitles
from ..generation import CachedModelRunner, Prompt
from ..generation.decoding import (
    MAX_CHOICE_TOKENS,
    MAX_OPEN_ANSWER_TOKENS,
    MAX_REASONING_TOKENS,
    MAX_THINKING_TOKENS,
    GenerationRequest,
    GenerationTask,
    TokenSampler,
    run_generation_tasks,
)
from ..models.messages import Message, ParsedConversation
from ..plan import Plan
from ..processing import FrameRepeatProcessor
from ..query.parser import Query
from ..query.prompts import GROUNDING_TEMPLATE, append_options, format_question_prompt
from ..revisor.settings import RevisorSettings
from ..scoring import BaseScorer, ProbeScorer, ScorerLike, load_scorer
from ..scoring.registry import ScorerRegistry
from ..scoring.score_cache import ScoreCache
from ..strategies import Strategy, UniformStrategy, VideoRequest
from ..strategies.config import COMPLETION_TOKENS
from ..strategies.context import open_requests
from ..strategies.conversation import build_query
from ..strategies.request import load_transcript, open_timed_source
from ..strategies.revisor import RevisorStrategy
from ..utils.validation import validate_count
from ..video import Video
from ..video.sampling_config import SamplingArguments, SamplingConfig
from .answer import Answer
from .revisor_runner import RevisorRunner
from .timing import Stopwatch, TimedRequest, TimedScorer

MAX_COMPLETION_CONTEXT_FRACTION = 1 / 4


class VideoSession:
    """Caches a video's decoded frames, their features and the key-value prefix between questions.

    Args:
        model: a supported VLM.
        processor: a `FrameRepeatProcessor`, or a base processor, which is wrapped with the default settings.
        video: any source that `read_video` accepts.
        num_frames: the frame budget. Defaults to the processor's sampling.
        revisor: the settings of the REVISOR strategies.
        scorers: additional scorers, by the names that strategies use.
        strategy: the default for questions. Defaults to the processor's strategy.
        cache_dir: a directory that stores the video's features between runs.
        sampling_kwargs: other keys of a video part, such as `fps`, `video_start` or `max_pixels`.

    Attributes:
        history: the previous turns of `chat`, as text-only messages. Clear it to start a new conversation.
    """

    def __init__(
        self,
        model: PreTrainedModel | CachedModelRunner,
        processor: ProcessorMixin,
        video: object,
        num_frames: int | None = None,
        revisor: RevisorSettings | None = None,
        scorers: Mapping[str, ScorerLike] | None = None,
        *,
        strategy: str | Strategy | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        **sampling_kwargs: Unpack[SamplingArguments],
    ) -> None:
        if cache_dir or not isinstance(processor, FrameRepeatProcessor):
            processor = FrameRepeatProcessor.wrap(processor, cache_dir=cache_dir)
        self.processor: FrameRepeatProcessor = processor
        self.strategy = processor.settings.resolve_strategy(strategy)
        self.backbone = model if isinstance(model, CachedModelRunner) else CachedModelRunner(model, processor)
        self.history: list[Message] = []
        config = SamplingConfig.from_dict({"nframes": num_frames, **sampling_kwargs}, "VideoSession")
        source, decoded, _ = open_timed_source(video, config)
        # Cloned, because an in-place edit by the caller would invalidate the cached results.
        self._video = source if decoded is None else replace(decoded, frames=decoded.frames.clone())
        self._sampling_config = replace(config, video_metadata=None)
        # Loaded here so that invalid subtitles fail early. A transcription is cached for the questions.
        self._has_cues = bool(load_transcript(source, config, processor.scorers.scorer_config).cues)
        self._requests: dict[object, VideoRequest] = {}
        self._base_videos: dict[object, Video] = {}
        self._stopwatch = Stopwatch()
        loaded_scorers = {name: load_scorer(scorer) for name, scorer in (scorers or {}).items()}
        # A bound method would create a reference cycle, which delays freeing the frames.
        self._get_scorer = partial(_resolve_scorer, self.backbone, processor.scorers, loaded_scorers)
        revisor = revisor or RevisorSettings(sparse_frames=num_frames)
        self._revisor_runner = RevisorRunner(
            self.backbone, processor, revisor, self._video, self._sampling_config, self._stopwatch, self._get_scorer
        )

    def get_request(
        self, strategy: Strategy | None = None, text: str = "", completion_tokens: int = 0
    ) -> VideoRequest:
        """Return the request for `strategy`, or for uniform sampling. Requests with equal sampling are shared.

        Sampling reserves tokens for `text`, and `completion_tokens` more, up to a quarter of the context.
        """
        request = self._open_request(strategy or UniformStrategy(), text, completion_tokens)
        return self._requests.setdefault(request.base_key, request)

    def _open_request(
        self, strategy: Strategy, text: str, reserved_tokens: int, history: Sequence[Message] | None = None
    ) -> VideoRequest:
        """Return the request for the user turn `text`. With `history`, the first turn contains the subtitles."""
        settings, adapter = self.processor.settings, self.processor.adapter
        turns = _build_conversation(self._video, history or (), text).turns
        arguments = settings, adapter, strategy, turns, [(self._video, self._sampling_config)]
        scorer_config = self.processor.scorers.scorer_config
        open_video_request = partial(
            open_requests, *arguments, scorer_config=scorer_config, is_rendered=history is not None
        )
        (request,) = open_video_request()
        max_reserved_tokens = int(settings.get_default_context_length(adapter) * MAX_COMPLETION_CONTEXT_FRACTION)
        reserved_tokens = min(reserved_tokens, max_reserved_tokens)
        if reserved_tokens > COMPLETION_TOKENS:
            # Explicitly requested frames take precedence over the reservation.
            with suppress(ValueError):
                (request,) = open_video_request(completion_tokens=reserved_tokens)
        request = replace(request, base_videos=self._base_videos)
        return TimedRequest.from_request(request, self._stopwatch)

    def ask(
        self,
        question: str,
        options: Sequence[str] | None = None,
        strategy: str | Strategy | None = None,
        think: bool = False,
        max_new_tokens: int | None = None,
        *,
        greedy: bool = False,
        streamer: BaseStreamer | None = None,
    ) -> Answer:
        """Answer one question.

        Args:
            question: the question's text.
            options: the answer choices, if any.
            strategy: overrides the session's strategy.
            think: whether the model reasons before answering. REVISOR always does.
            max_new_tokens: the token limit of the completion, and of each REVISOR pass without `max_trace_tokens`.
            greedy: whether to use greedy decoding regardless of the model's `generation_config`.
            streamer: such as a `TextStreamer`. As in `generate`, it receives the prompt, each new token and `end()`.
        """
        with _end_stream_on_exit(streamer):
            strategy = self._parse_strategy(strategy)
            sampler = TokenSampler(self.backbone, 0.0 if greedy else None, streamer=streamer)
            jobs = [(build_question(question, options), strategy)]
            return self._answer_jobs(jobs, think, max_new_tokens, sampler)[0]

    def chat(
        self,
        question: str,
        options: Sequence[str] | None = None,
        *,
        think: bool = False,
        max_new_tokens: int | None = None,
        greedy: bool = False,
        streamer: BaseStreamer | None = None,
    ) -> Answer:
        """Answer the next question of a conversation, and append both turns to `history`. See `ask` for arguments.

        With `auto`, each turn adds frames and earlier turns are unchanged, so only the new turn is prefilled.
        """
        with _end_stream_on_exit(streamer):
            validate_count("max_new_tokens", max_new_tokens, 1)
            strategy, record = self._parse_strategy(None), build_question(question, options)
            if strategy.requires_generation:
                raise ValueError(f"chat() does not support strategy={strategy.action!r}. Use ask() instead.")
            sampler = TokenSampler(self.backbone, 0.0 if greedy else None, streamer=streamer)
            task = self._generate_answer(record, strategy, think, max_new_tokens, sampler, ScoreCache(), self.history)
            (answer,) = run_generation_tasks([task])
            # Like chat templates, the history omits reasoning.
            prefix = self.processor.adapter.answer_prefix if record.options and not think else ""
            completion = f"{prefix} {remove_reasoning(answer.reply).strip()}".strip()
            assert answer.plan is not None
            text = _format_question(record, think, () if self.history else answer.plan.cues)
            self.history += [{"role": "user", "content": text}, {"role": "assistant", "content": completion}]
            return answer

    def _parse_strategy(self, strategy: str | Strategy | None) -> Strategy:
        strategy = self.strategy if strategy is None else Strategy.parse(strategy)
        strategy.validate_no_oracle()
        return strategy

    def ask_many(
        self,
        jobs: Sequence[tuple[Question, Strategy]],
        think: bool = False,
        max_new_tokens: int | None = None,
        *,
        greedy: bool = False,
    ) -> list[Answer]:
        """Answer `(question, strategy)` pairs in batches that prefill each shared prefix once. See `ask`."""
        return self._answer_jobs(jobs, think, max_new_tokens, TokenSampler(self.backbone, 0.0 if greedy else None))

    def _answer_jobs(
        self, jobs: Sequence[tuple[Question, Strategy]], think: bool, max_new_tokens: int | None, sampler: TokenSampler
    ) -> list[Answer]:
        validate_count("max_new_tokens", max_new_tokens, 1)
        score_cache = ScoreCache()
        tasks, revisor_jobs = {}, {}
        for index, (question, strategy) in enumerate(jobs):
            if isinstance(strategy, RevisorStrategy):
                cues = self._select_cues(UniformStrategy(), _format_question(question, True, ()), MAX_THINKING_TOKENS)
                revisor_jobs[index] = add_subtitles(question, cues), strategy
            else:
                tasks[index] = self._generate_answer(question, strategy, think, max_new_tokens, sampler, score_cache)
        answers = dict(zip(tasks, run_generation_tasks(list(tasks.values())), strict=True))
        revisor_answers = self._revisor_runner.answer_questions(list(revisor_jobs.values()), max_new_tokens, sampler)
        answers |= zip(revisor_jobs, revisor_answers, strict=True)
        return [answers[index] for index in range(len(jobs))]

    def _get_default_max_new_tokens(self, question: Question, think: bool) -> int:
        if think:
            return MAX_THINKING_TOKENS if self.backbone.prompt_builder.is_thinking_template else MAX_REASONING_TOKENS
        return MAX_CHOICE_TOKENS if question.options else MAX_OPEN_ANSWER_TOKENS

    def _generate_answer(
        self,
        question: Question,
        strategy: Strategy,
        think: bool,
        max_new_tokens: int | None,
        sampler: TokenSampler,
        score_cache: ScoreCache,
        history: Sequence[Message] | None = None,
    ) -> GenerationTask[Answer]:
        max_new_tokens = max_new_tokens or self._get_default_max_new_tokens(question, think)
        self._stopwatch.restart()
        # A direct answer reserves no tokens, so that it uses the same frames as the processor.
        # Neither does a chat turn, because the video must not change between turns.
        reserved_tokens = max_new_tokens if think and history is None else 0
        strategy = self.processor.settings.resolve_strategy(strategy)
        request, query = self._open_question(question, strategy, reserved_tokens, history, think)
        plan = request.transcript.annotate_plan(self._build_plan(question, strategy, request, query, score_cache))
        prompt = self._build_prompt(question, plan, think, history or ())
        planning_seconds = self._stopwatch.seconds
        completion = yield GenerationRequest(sampler, prompt, max_new_tokens, ["</answer>"])
        answer = Answer(
            answer=completion.parse_answer(question.options, direct=not think),
            reply=completion.trace.strip(),
            repeated_timestamps=plan.repeated_timestamps,
            added_timestamps=plan.added_timestamps,
            timestamps=plan.timestamps,
            scores=plan.scores.tolist() if plan.pool_scores else None,
            prompt_tokens=len(prompt),
            new_tokens=len(completion.ids),
            seconds=planning_seconds + completion.seconds,
            plan=plan,
            cut_off=not completion.is_complete(question.options, direct=not think),
        )
        if question.is_grounding:
            answer.segment = next(iter(find_intervals(answer.answer or "")), None)
        elif question.answer is not None and not think:
            answer_ids = self.backbone.prompt_builder.encode_answer(question.answer)
            if len(answer_ids) == 1:
                answer.log_prob = completion.first_log_probs[answer_ids[0]].item()
            else:
                answer.log_prob = self.backbone.compute_log_prob(prompt, answer_ids)
        return answer

    def _select_cues(self, strategy: Strategy, text: str, reserved_tokens: int = 0) -> Sequence[Cue]:
        """Return the cues that fit in a prompt whose only turn is `text`."""
        return self._open_request(strategy, text, reserved_tokens).transcript.prompt_cues if self._has_cues else ()

    def _open_question(
        self,
        question: Question,
        strategy: Strategy,
        reserved_tokens: int,
        history: Sequence[Message] | None,
        think: bool,
    ) -> tuple[VideoRequest, Query]:
        if history is None:
            text = append_options(_get_question_text(question), question.options)
            return self._open_request(strategy, text, reserved_tokens), build_query(question)
        # The same text as in `history`, so that later turns reproduce this turn's plan.
        cues = () if history else self._select_cues(strategy, _format_question(question, think, ()))
        request = self._open_request(strategy, _format_question(question, think, cues), reserved_tokens, history)
        return request, request.questions[-1].query

    def _build_plan(
        self, question: Question, strategy: Strategy, request: VideoRequest, query: Query, score_cache: ScoreCache
    ) -> Plan:
        if strategy.scorer == "annotated" and not question.spans:
            return UniformStrategy().plan(request, query, self.processor.scorer)
        if strategy.scorer == "annotated":
            return strategy.plan(request, query, AnnotationScorer(question.spans))
        if strategy.scorer == "gain":
            text = append_options(_get_question_text(question), question.options)
            question = add_subtitles(question, request.transcript.prompt_cues)
            gain_scorer = GainScorer(self.backbone, request, question, self.processor.settings.repeat_unit)
            scorer = score_cache.wrap_scorer(gain_scorer, ("gain", question.answer))
            return strategy.plan(request, query, TimedScorer(scorer, ("gain", text), self._stopwatch))
        scorer = score_cache.wrap_scorer(self._get_scorer(strategy.scorer), strategy.scorer)
        return strategy.plan(request, query, TimedScorer(scorer, strategy.scorer, self._stopwatch))

    def _build_prompt(self, question: Question, plan: Plan, think: bool, history: Sequence[Message]) -> Prompt:
        text = _format_question(question, think, () if history else plan.cues)
        messages = _build_conversation(plan, history, text).to_messages()
        if think:
            return self.backbone.prompt_builder.build_chat_prompt(messages, think=True)
        return self.backbone.prompt_builder.build_direct_prompt(messages, has_options=bool(question.options))


def _resolve_scorer(
    backbone: CachedModelRunner, registry: ScorerRegistry, overrides: Mapping[str, BaseScorer], name: str | None
) -> BaseScorer:
    scorer = overrides[name] if name is not None and name in overrides else registry.get_scorer(name)
    if isinstance(scorer, ProbeScorer) and scorer.model == backbone.model.name_or_path:
        # The probe and the session use the same model, so they share the frames' vision features.
        return ProbeScorer(backbone)
    return scorer


@contextmanager
def _end_stream_on_exit(streamer: BaseStreamer | None) -> Iterator[None]:
    try:
        yield
    finally:
        # Also after an error, because a thread that iterates over the streamer would block indefinitely.
        if streamer is not None:
            streamer.end()


def _build_conversation(video: object, history: Sequence[Message], text: str) -> ParsedConversation:
    """Return `history` and a user turn with `text`, with `video` at the start of the first turn."""
    first, *later = ParsedConversation.from_messages([*history, {"role": "user", "content": text}]).messages
    return ParsedConversation([first.replace_content([{"type": "video", "video": video}, *first.parts]), *later])


def _format_question(question: Question, think: bool, cues: Sequence[Cue]) -> str:
    text = add_subtitles(replace(question, question=_get_question_text(question)), cues).question
    return format_question_prompt(text, question.options, think)


def _get_question_text(question: Question) -> str:
    return GROUNDING_TEMPLATE.format(question.question) if question.is_grounding else question.question
