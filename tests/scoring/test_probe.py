"""The probe scorer against uncached forward passes."""

import pytest
import torch
from helpers import build_base_inputs, create_aligned_frames

from framerepeat_hf import read_video
from framerepeat_hf.generation import CachedModelRunner
from framerepeat_hf.query.prompts import format_question_prompt
from framerepeat_hf.scoring import ProbeScorer


@pytest.mark.requires_transformers_5_27
def test_probe_scores_match_per_frame_forward_passes(family, model, base_processor):
    frames = create_aligned_frames(base_processor, 4)[[0, 1, 2, 3, 3]]
    probe = ProbeScorer(CachedModelRunner(model, base_processor))
    options, answer_prefix = ["x", "a y", "the z"], " Answer: " * (family == "smolvlm")
    encode = lambda text: base_processor.tokenizer.encode(text, add_special_tokens=False)  # noqa: E731

    @torch.no_grad()
    def compute_log_probs(frame, text, completion):
        return (
            model(**build_base_inputs(base_processor, frame[None], None, text, completion, fps=1))
            .logits[0]
            .log_softmax(-1)
        )

    def compute_description_log_probs(frame, option):
        tokens = encode(answer_prefix[-1:] + option)
        rows = compute_log_probs(frame, "What is visible in this frame?", answer_prefix + option)[
            -len(tokens) - 1 : -1
        ]
        return rows[range(len(tokens)), tokens]

    descriptions = torch.tensor(
        [[compute_description_log_probs(frame, option).mean() for option in options] for frame in frames]
    )
    for question in ("Which?", "And now which?"):
        letter_log_probs = torch.stack(
            [
                compute_log_probs(frame, format_question_prompt(question, options), answer_prefix)[-1]
                for frame in frames
            ]
        )
        p = letter_log_probs[:, encode("ABC")].softmax(-1)
        evidence = 3 * (p / p.mean(0)).log() + descriptions - descriptions.mean(0) / 2
        scores = probe.score(read_video(frames), f"{question}\nA. x\nB. a y\nC. the z\nBe brief.")
        torch.testing.assert_close(scores, evidence @ evidence.amax(0).softmax(0), atol=1e-4, rtol=0)
    assert probe.score(read_video(frames), "Which?\nA. x\n(B)").isfinite().all()

    question = "What is there?"
    relevance = f'Does this image show what is needed to answer the question "{question}" Answer yes or no.'
    space = answer_prefix[-1:]
    yes, no = (
        torch.stack([compute_log_probs(frame, relevance, space)[-1, encode(word)[0]] for frame in frames])
        for word in "YN"
    )
    expected = torch.tensor([compute_description_log_probs(frame, question).sum() for frame in frames]) + 2 * (
        yes - no
    )
    open_scores = probe.score(read_video(frames), question)
    assert len(set(open_scores.tolist())) == 4
    torch.testing.assert_close(open_scores, expected, atol=1e-4, rtol=0)
    for edge_case in ("", "Why? " * 100, f"Is {base_processor.video_token} here?"):
        assert probe.score(read_video(frames), edge_case).isfinite().all()
