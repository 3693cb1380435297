"""An observable outcome on each side of each threshold of `auto` and `focus`.

`benchmarks/mutate_thresholds.py` verifies that changing any threshold fails one of these tests.
"""

from dataclasses import replace
from fractions import Fraction
from functools import cache

import pytest
import torch
from indexed_videos import write_indexed_video
from tiny_models import build_real_size_processor, build_tiny_processor

from framerepeat_hf import FrameRepeatProcessor
from framerepeat_hf.models.template_parser import Turn
from framerepeat_hf.query.parser import Query
from framerepeat_hf.scoring import BaseScorer, SiglipScorer
from framerepeat_hf.strategies import AutoStrategy, ProcessorConfig
from framerepeat_hf.strategies.context import open_requests
from framerepeat_hf.strategies.conversation import QuestionTurn, get_video_contexts
from framerepeat_hf.strategies.focus import select_single_segment
from framerepeat_hf.strategies.selection import select_added_frames
from framerepeat_hf.video import open_video
from framerepeat_hf.video.sampling_config import SamplingConfig

QUESTION = "What does the man in red hold?"
get_tiny_processor = cache(build_tiny_processor)


class TimestampScorer(BaseScorer):
    """Computes logits from timestamps without decoding. Consecutive frames have the cosine `neighbor_cosine`."""

    score_temperature = 1.0
    has_absolute_scores = True

    def __init__(self, compute_logit, neighbor_cosine=0.0):
        self.compute_logit = compute_logit
        self.neighbor_cosine = neighbor_cosine
        self.batch_sizes = []

    def score(self, frames, question):
        self.batch_sizes.append(len(frames))
        return torch.tensor([float(self.compute_logit(time)) for time in frames.timestamps])

    def encode_frames(self, frames):
        angles = torch.arange(len(frames)) * torch.tensor(self.neighbor_cosine).acos()
        return torch.stack([angles.cos(), angles.sin()], dim=1)


def create_blank_frames(frame_count, size=8):
    return torch.zeros(1, 3, size, size, dtype=torch.uint8).expand(frame_count, -1, -1, -1)


def build_plan(scorer, strategy="auto", frames=None, family="qwen2_5_vl", question=QUESTION, **sampling):
    """Plan `frames`, by default 100 frames at 1 fps with 4 base frames, at 0, 33, 66 and 99 seconds."""
    processor = FrameRepeatProcessor.wrap(get_tiny_processor(family), scorer)
    frames = create_blank_frames(100) if frames is None else frames
    return processor.plan(frames, question, strategy, **{"sample_fps": 1, "nframes": 4} | sampling)


def build_peak_scorer(logits_by_time, neighbor_cosine=0.0):
    return TimestampScorer(lambda time: logits_by_time.get(time, 0), neighbor_cosine)


def build_plateau_scorer(start, end):
    return TimestampScorer(lambda time: 10 * (start <= time < end))


@cache
def get_adapter(family):
    return FrameRepeatProcessor.wrap(build_real_size_processor(family), "random").adapter


def open_request(video, text="", family="qwen2_5_vl", context_length=None, turn_count=1):
    turns = [*[Turn("system", [""])] * (turn_count - 1), Turn("user", ["", text])]
    config = ProcessorConfig(context_length=context_length)
    return open_requests(config, get_adapter(family), AutoStrategy(), turns, [(video, SamplingConfig())])[0]


@pytest.fixture(scope="session")
def source_720p(tmp_path_factory):
    """10 minutes in 150 frames."""
    path = tmp_path_factory.mktemp("thresholds") / "video.mp4"
    return open_video(write_indexed_video(path, [0] * 150, Fraction(1, 4), (1280, 720)))


@pytest.fixture
def subtitle_arguments(tmp_path):
    path = tmp_path / "video.srt"
    path.write_text("1\n00:01:10,000 --> 00:01:30,000\nMind the gap\n")
    return {"question": "What does he hold when the subtitle 'mind the gap' appears?", "subtitles": path}


@pytest.mark.parametrize(("base_count", "added_count"), [(8, 4), (32, 8), (128, 16)])
def test_added_frame_count_scales_with_base_frame_count_within_bounds(base_count, added_count):
    plan = build_plan(build_plateau_scorer(100, 300), frames=create_blank_frames(400), nframes=base_count)
    assert len(plan.added) == added_count


@pytest.mark.parametrize(("family", "added_count"), [("qwen2_5_vl", 1), ("qwen3_vl", 2)])
def test_in_place_insertion_is_limited_for_model_with_fixed_time_step(family, added_count):
    plan = build_plan(build_plateau_scorer(10, 60), "auto@placement=in-place", family=family)
    assert len(plan.added) == added_count


@pytest.mark.parametrize(("frame_count", "added_count"), [(47, 1), (48, 2)])
def test_repeat_count_for_decoded_frames_scales_with_frame_count(frame_count, added_count):
    frames = create_blank_frames(frame_count)
    plan = build_plan(build_plateau_scorer(10, 30), frames=frames, family="qwen3_vl", nframes=None)
    assert len(plan.added) == added_count


def test_quoted_subtitle_shares_added_frames_with_scored_event(subtitle_arguments):
    plan = build_plan(build_plateau_scorer(10, 30), **subtitle_arguments)
    assert [time >= 70 for time in plan.added_timestamps] == [False, False, True, True]


def test_quoted_subtitle_adds_frames_at_its_start_middle_and_end(subtitle_arguments):
    assert build_plan(build_peak_scorer({}), "auto@k=16", **subtitle_arguments).added_timestamps == [73, 80, 86]


@pytest.mark.parametrize(("second_logit", "expected_times"), [(8.1, [20, 50]), (7.9, [20])])
def test_second_peak_is_added_only_within_logit_gap(second_logit, expected_times):
    plan = build_plan(build_peak_scorer({20: 10, 50: second_logit}), "auto@candidates=100")
    assert plan.added_timestamps == expected_times


@pytest.mark.parametrize(("second_score", "expected_times"), [(0.93, [20, 50]), (0.88, [20])])
def test_logit_gap_applies_to_z_scores_without_temperature(second_score, expected_times):
    scorer = build_peak_scorer({20: 1, 50: second_score})
    scorer.score_temperature = None
    assert build_plan(scorer, "auto@candidates=100").added_timestamps == expected_times


@pytest.mark.parametrize(("second_cosine", "expected_times"), [(0.086, [20, 50]), (0.082, [20])])
def test_logit_gap_applies_to_siglip_cosines(second_cosine, expected_times):
    peak_scorer = build_peak_scorer({20: 0.1, 50: second_cosine})

    class FixedCosineScorer(SiglipScorer):
        score = peak_scorer.score
        encode_frames = peak_scorer.encode_frames

    assert build_plan(FixedCosineScorer(), "auto@candidates=100").added_timestamps == expected_times


@pytest.mark.parametrize(("event_logit", "repeats_base_frame"), [(8.8, False), (8.4, True)])
def test_base_frame_is_repeated_only_if_uncovered_event_scores_much_lower(event_logit, repeats_base_frame):
    logits = torch.full((1, 60), -100.0)
    logits[0, :20] = 10
    logits[0, 40:43] = event_logit
    (index,) = select_added_frames(logits, torch.arange(60), list(range(20)), 1)
    assert (index < 20) == repeats_base_frame


@pytest.mark.parametrize(("short_length", "long_length", "selects_long_event"), [(4, 7, True), (7, 15, False)])
def test_event_length_outweighs_small_logit_gap_until_saturation(short_length, long_length, selects_long_event):
    logits = torch.full((1, 60), -100.0)
    logits[0, 10 : 10 + short_length] = 10
    logits[0, 40 : 40 + long_length] = 9.9
    (index,) = select_added_frames(logits, torch.arange(60), [0], 1)
    assert (index >= 40) == selects_long_event


@pytest.mark.parametrize(
    ("seconds", "fps", "base_count", "scored_count", "has_fine_pass"),
    [
        pytest.param(3, 100, 10, 46, False, id="dense-by-base-frames"),
        pytest.param(10, 30, 4, 22, False, id="dense-by-duration"),
        pytest.param(100, 10, 4, 31, True, id="coarse-by-base-frames"),
        pytest.param(1000, 4, 128, 509, True, id="coarse-capped-by-base-frames"),
        pytest.param(1200, 2, 4, 199, True, id="coarse-by-duration"),
        pytest.param(15_000, 0.5, 4, 2047, True, id="coarse-capped-by-duration"),
    ],
)
def test_first_search_pass_scales_with_duration_and_base_frames(seconds, fps, base_count, scored_count, has_fine_pass):
    scorer = build_peak_scorer({})
    build_plan(scorer, frames=create_blank_frames(int(seconds * fps)), sample_fps=fps, nframes=base_count)
    assert scorer.batch_sizes[0] == scored_count
    assert (len(scorer.batch_sizes) > 1) == has_fine_pass


@pytest.mark.parametrize(
    ("question", "fine_count"), [(QUESTION, 14), ("Which comes first?\nA. a dog\nB. a cat\nC. a cow\nD. a hen", 6)]
)
def test_fine_search_pass_scores_frames_around_peak(question, fine_count):
    scorer = TimestampScorer(lambda time: -abs(time - 601))
    plan = build_plan(scorer, frames=create_blank_frames(2400), question=question, sample_fps=2)
    assert len(plan.pool_scores) - scorer.batch_sizes[0] == fine_count


@pytest.mark.parametrize(("cosine", "added_count"), [(0.99, 1), (0.98, 2)])
def test_frames_with_similar_features_are_added_once(cosine, added_count):
    assert len(build_plan(build_peak_scorer({20: 10, 21: 10}, cosine), "auto@candidates=100").added) == added_count


def count_added_frames(first_frame, second_frame):
    """Return how many of two consecutive top frames are added with a scorer that has no features."""
    frames = create_blank_frames(12, size=32).clone()
    frames[5], frames[6] = first_frame, second_frame
    plan = build_plan(lambda video, _: [float(time in (5, 6)) for time in video.timestamps], frames=frames)
    return len(plan.added)


@pytest.mark.parametrize(("brightness", "added_count"), [(106, 1), (109, 2)])
def test_frames_with_similar_thumbnails_are_added_once(brightness, added_count):
    assert count_added_frames(100, brightness) == added_count


@pytest.mark.parametrize(("cell_size", "added_count"), [(1, 1), (2, 2)])
def test_thumbnails_ignore_fine_detail(cell_size, added_count):
    cell_indices = torch.arange(32) // cell_size
    checkerboard = (cell_indices[:, None] + cell_indices) % 2
    assert count_added_frames(100 + 60 * checkerboard, 160 - 60 * checkerboard) == added_count


@pytest.mark.parametrize(("peak_logit", "expected_times"), [(2.9, [0, 33, 66, 99]), (3.2, [20])])
def test_focus_drops_base_frames_only_for_significant_peak(peak_logit, expected_times):
    assert build_plan(build_peak_scorer({20: peak_logit}), "focus@candidates=100").timestamps == expected_times


@pytest.mark.parametrize(("second_logit", "expected_indices"), [(8.6, [1, 3]), (8.4, [1])])
def test_focus_keeps_second_peak_only_within_logit_gap(second_logit, expected_indices):
    logits = torch.tensor([-1, 10, -1, second_logit, -1])
    assert select_single_segment(logits, torch.arange(5), 4) == expected_indices


@pytest.mark.parametrize(("max_frames", "peak_count"), [(3, 2), (8, 4)])
def test_focus_peak_count_scales_with_max_frames(max_frames, peak_count):
    logits = torch.tensor([10.0, -10.0] * 10)
    assert len(select_single_segment(logits, torch.arange(20), max_frames)) == peak_count


def test_added_frames_are_enlarged_above_downscaled_base_frames_and_below_source_size(source_720p):
    request = open_request(source_720p, family="qwen3_vl")
    assert request.size < request.added_frame_size == (384, 672)


def test_default_sampling_reserves_part_of_small_context_for_added_frames(source_720p):
    assert 4400 < open_request(source_720p, context_length=8192).base_tokens < 5200


def test_base_frames_change_with_text_length_only_in_steps(source_720p):
    counts = [open_request(source_720p, "x" * length, context_length=8192).budget for length in (0, 500, 530, 1500)]
    assert counts[0] == counts[1] > counts[2] == counts[3]


def test_long_text_stops_reducing_video_tokens_at_minimum_share(source_720p):
    counts = [open_request(source_720p, "x" * length).base_tokens for length in (10_000, 17_000, 30_000)]
    assert counts[0] > counts[1] == counts[2]


@pytest.mark.parametrize(("turn_count", "has_spare_tokens"), [(50, True), (70, False)])
def test_template_tokens_of_empty_turns_reduce_spare_tokens(turn_count, has_spare_tokens):
    request = open_request(create_blank_frames(2), context_length=1000, turn_count=turn_count)
    assert (request.spare_tokens > 0) == has_spare_tokens


def test_only_long_text_reduces_spare_tokens():
    counts = [open_request(create_blank_frames(2), "x" * length).spare_tokens for length in (0, 120, 140)]
    assert counts[0] == counts[1] > counts[2]


@pytest.mark.parametrize(("length", "message"), [(3000, "has 3,000 tokens"), (3400, "has 3,400 characters")])
def test_very_long_text_is_rejected_without_tokenization(length, message):
    with pytest.raises(ValueError, match=message):
        open_request(create_blank_frames(2), "x" * length, context_length=100)


@pytest.mark.parametrize(("spare_tokens", "turn_offsets"), [(70, [1, 2]), (56, [2])])
def test_earlier_added_frames_are_evicted_if_their_heading_does_not_fit(spare_tokens, turn_offsets):
    questions = tuple(QuestionTurn(Query(QUESTION), offset, follows_completion=True) for offset in (1, 2))
    # Each question adds one frame of 4 image tokens and 12 timestamp tokens.
    request = replace(open_request(create_blank_frames(4, size=56)), questions=questions, spare_tokens=spare_tokens)
    plan = AutoStrategy().plan(request, Query(QUESTION), build_peak_scorer({0: 10}))
    assert [frames.turn_offset for frames in plan.appended] == turn_offsets


@pytest.mark.parametrize(
    ("text", "is_follow_up"), [("Is it round and shiny?", True), ("Is it round, shiny and wet?", False)]
)
def test_only_short_question_with_pronoun_is_follow_up(text, is_follow_up):
    turns = [Turn("user", ["", QUESTION]), Turn("assistant", ["A ball."]), Turn("user", [text])]
    (context,) = get_video_contexts(turns)
    assert context.questions[-1].query.question == (f"{QUESTION} {text}" if is_follow_up else text)


@pytest.mark.parametrize(
    ("texts", "query_count"),
    [(["Find the red ball", "Find the blue car"], 2), (["The first clip", "The last clip"], 1)],
)
def test_short_captions_are_not_per_video_questions(texts, query_count):
    contexts = get_video_contexts([Turn("user", ["", *texts])])
    assert len({context.questions[0].query.question for context in contexts}) == query_count


class DraftScorer(TimestampScorer):
    supports_drafts = True

    def score(self, frames, question):
        self.shortlist = frames.shortlist
        return super().score(frames, question)


@pytest.mark.parametrize(("seconds", "is_long_video"), [(599, False), (600, True)])
def test_long_video_threshold(seconds, is_long_video):
    scorer = DraftScorer(lambda time: time)
    build_plan(scorer, frames=create_blank_frames(seconds))
    assert (scorer.shortlist is not None) == is_long_video


@pytest.mark.parametrize(("logit_gap", "is_shortlisted"), [(4.9, True), (5.1, False)])
def test_shortlist_has_best_drafts_and_all_within_margin(logit_gap, is_shortlisted):
    scorer = DraftScorer(lambda time: 0 if time else logit_gap)
    plan = build_plan(scorer, frames=create_blank_frames(600))
    assert len(scorer.shortlist) == (len(plan.pool_scores) if is_shortlisted else 16)


@pytest.mark.parametrize(
    ("seconds", "logit_gap", "is_added"), [(599, 3.9, False), (600, 3.9, True), (600, 4.1, False)]
)
def test_long_video_adds_lower_peaks(seconds, logit_gap, is_added):
    scorer = TimestampScorer(lambda time: {0: 20, seconds - 1: 20 - logit_gap}.get(time, 0))
    assert (seconds - 1 in build_plan(scorer, frames=create_blank_frames(seconds)).added_timestamps) == is_added
