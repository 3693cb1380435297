import pytest

from framerepeat_hf import Question, Revisor
from framerepeat_hf.generation.decoding import TokenSampler
from framerepeat_hf.revisor import rewards
from framerepeat_hf.video.sampling_config import SamplingConfig

OPTIONS = ["a fall", "a jump"]
FAST_SETTINGS = {"max_trace_tokens": 4, "draw_timestamps": False}


@pytest.mark.requires_transformers_5_27
def test_sufficiency_reward_uses_only_dense_frames_once_per_segment(qwen, clip, stub_completions):
    rollout = "secret <time_interval>[{}, 6]</time_interval>", "<answer>{}</answer>"
    prompts = stub_completions(
        *(text.format(value) for values in ["3A", "3B", "1B"] for text, value in zip(rollout, values, strict=True)),
        "B",
        "A",
    )
    revisor, question = Revisor(*qwen, **FAST_SETTINGS), Question(clip, "What?", OPTIONS, "B")
    frames, sampler = revisor.open_video(question.video, SamplingConfig()), TokenSampler(revisor.backbone)
    results = [revisor.generate_rollouts(frames, question, [sampler])[0] for _ in range(3)]
    scores = rewards.compute_group_rewards(revisor.backbone, frames, question, results)
    assert [list(row.values()) for row in scores] == [[0, 1, 0], [1, 1, 0], [1, 0, 0]]
    assert len(prompts) == 8
    assert [plan.video.timestamps for plan in prompts[6].plans] == [results[0].review_timestamps]
    assert "secret" not in qwen[1].decode(prompts[6].ids) and "What?" in qwen[1].decode(prompts[6].ids)


@pytest.mark.requires_transformers_5_27
def test_grounding_rewards_equal_iou(qwen, clip, stub_completions):
    stub_completions("<time_interval>[2, 6]</time_interval>", "<answer>[4, 6]</answer>")
    revisor, question = Revisor(*qwen, **FAST_SETTINGS), Question(clip, "Someone waves.", spans=[(4, 8)])
    frames = revisor.open_video(question.video, SamplingConfig())
    (result,) = revisor.generate_rollouts(frames, question, [TokenSampler(revisor.backbone)])
    assert rewards.compute_group_rewards(revisor.backbone, frames, question, [result]) == [
        {"answer": 0.5, "sufficiency": 1 / 3, "format": 0}
    ]
