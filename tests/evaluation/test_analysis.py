import copy

import numpy as np
import pytest
import torch
from helpers import build_base_inputs, create_aligned_frames

from framerepeat_hf import Question, VideoSession, read_video
from framerepeat_hf.evaluation.analysis import analyze_question
from framerepeat_hf.generation.prompt import build_user_turn
from framerepeat_hf.plan import Plan


@pytest.mark.requires_transformers_5_27
def test_frame_attention_matches_eager_attention_weights(qwen):
    model, base_processor = copy.deepcopy(qwen[0]), qwen[1]
    video = read_video(create_aligned_frames(base_processor, 4))
    session = VideoSession(model, base_processor, video)
    prompt_builder = session.backbone.prompt_builder
    prompt = prompt_builder.build_chat_prompt([build_user_turn(Plan.from_video(video), "What happens?")])
    frame_groups, attention = session.backbone.compute_frame_attention(prompt, prompt_builder.encode("cat"))
    analysis = analyze_question(session, Question("", "Who?", ["x", "y"]), "A", max_new_tokens=3)
    assert analysis.key_frame == np.argmax(analysis.gains) and len(analysis.attention_with_copy) == 3
    model.set_attn_implementation("eager")
    weights = torch.stack(
        model(**build_base_inputs(base_processor, video.frames, answer="ca"), output_attentions=True).attentions
    )
    expected = weights[:, 0, :, -3:, frame_groups[1].start : frame_groups[1].stop].sum(-1).mean((0, 1))
    torch.testing.assert_close(attention[:, 1], expected)
