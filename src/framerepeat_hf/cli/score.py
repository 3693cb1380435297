"""The `score` command, which finds the segments of a video that are relevant to a question."""

import json
from argparse import Namespace
from dataclasses import dataclass

import numpy as np

from ..models.null_adapter import NullAdapter
from ..plan import Plan
from ..processing.config import build_scorer_config, build_scorer_registry, update_settings
from ..query.parser import Query
from ..query.prompts import append_options
from ..scoring import BaseScorer
from ..scoring.candidates import CandidateFrames
from ..scoring.matching import compute_match_scores, encode_match_texts, resolve_min_score
from ..scoring.query_classifier import QueryType
from ..scoring.similarity import EncoderScorer
from ..strategies import AutoStrategy, ProcessorConfig, Strategy, VideoRequest
from ..strategies.logits import get_unscorable_reason
from ..strategies.search import MIN_SHORTLIST_FRAMES
from ..strategies.segments import find_best_segments
from ..video import VideoSource
from ..video.sampling_config import SamplingConfig
from .ask import load_inputs
from .common import get_dataclass_flags, get_scorer_kwargs, load_processor
from .moments import format_moment, format_no_match
from .output_paths import save_plot


@dataclass(frozen=True)
class ScoreOnlyStrategy(AutoStrategy):
    """An `AutoStrategy` that scores frames for every query type."""

    def classify_question(self, request: VideoRequest, query: Query, scorer: BaseScorer) -> QueryType:
        return QueryType.MOMENT

    def plan(self, request: VideoRequest, query: Query, scorer: BaseScorer) -> Plan:
        if get_unscorable_reason(query, scorer):
            raise ValueError("The encoder of --scorer does not support this question. The default is multilingual.")
        return super().plan(request, query, scorer)


def _force_scoring(strategy: Strategy) -> Strategy:
    return ScoreOnlyStrategy(**vars(strategy)) if type(strategy) is AutoStrategy else strategy


def _build_plan(args: Namespace, source: VideoSource, text: str) -> tuple[Plan, BaseScorer]:
    if args.model:
        processor = load_processor(args, [Strategy.parse(args.strategy)] if args.strategy else ())
        strategy = _force_scoring(processor.settings.resolve_strategy(args.strategy))
        scorer = processor.scorers.get_scorer(strategy.scorer)
        return processor.plan(source, text, strategy, max_pixels=args.max_pixels), scorer
    if args.repeat_unit or args.max_pixels:
        raise ValueError("--repeat-unit and --max-pixels depend on the model, so they require --model.")
    settings = update_settings(ProcessorConfig(), get_dataclass_flags(args, ProcessorConfig))
    scorers = build_scorer_registry(settings, args.scorer, build_scorer_config(get_scorer_kwargs(args), {}))
    strategy = _force_scoring(settings.resolve_strategy())
    request = settings.open_request(NullAdapter(), source, SamplingConfig(), strategy)
    scorer = scorers.get_scorer(strategy.scorer)
    return strategy.plan(request, Query.parse(text), scorer), scorer


def _compute_best_match_score(scorer: EncoderScorer, source: VideoSource, plan: Plan, query: Query) -> float:
    """Return the best cosine similarity of a top frame to the question, alone or with one of its options."""
    frame_range = range(len(source.times))
    # The other frames of a long video may have only draft features.
    best_timestamps = np.array(plan.pool_timestamps)[np.argsort(plan.pool_scores)[-MIN_SHORTLIST_FRAMES:]]
    frame_indices = source.get_frame_indices_at(best_timestamps).tolist()
    features = scorer.encode_frames(CandidateFrames(source, frame_indices, source.size, frame_range, True))
    texts = [query.question, *(f"{query.question} {option}" for option in query.options)]
    return float(compute_match_scores(features, encode_match_texts(scorer, texts)).max())


def _describe_no_match(
    args: Namespace, scorer: BaseScorer, source: VideoSource, plan: Plan, query: Query
) -> str | None:
    """Return a message if no scored frame reaches the threshold, or else None."""
    if not isinstance(scorer, EncoderScorer) or not plan.pool_scores:
        if args.min_score is not None:
            raise ValueError("--min-score requires a --strategy that scores frames and a --scorer with an encoder.")
        return None
    # The default thresholds are for descriptions. A question does not state what its frames show.
    if args.min_score is None and (query.options or query.question.rstrip().endswith(("?", "？", "؟"))):
        return None
    if (min_score := resolve_min_score(args.min_score, scorer, query.question, video_count=1)) is None:
        return None
    best_score = _compute_best_match_score(scorer, source, plan, query)
    return format_no_match(best_score, min_score) if best_score < min_score else None


def run_score_command(args: Namespace) -> None:
    source, (question,) = load_inputs(args)
    text = append_options(question.question, question.options)
    plan, scorer = _build_plan(args, source, text)
    no_match_message = _describe_no_match(args, scorer, source, plan, Query.parse(text))
    segments = [] if no_match_message else find_best_segments(plan)
    if args.json:
        record = {
            "moments": [vars(segment) for segment in segments],
            "timestamps": plan.pool_timestamps,
            "scores": plan.pool_scores,
            "shown_timestamps": plan.timestamps,
            "repeated_timestamps": plan.repeated_timestamps,
            "added_timestamps": plan.added_timestamps,
        }
        print(json.dumps(record))
    else:
        for rank, segment in enumerate(segments, 1):
            print(f"{rank}. {format_moment(segment)}")
        if not segments:
            print(no_match_message or f"No frame was scored. {plan.reason}")
    if args.plot:
        save_plot(args, plan.plot())
