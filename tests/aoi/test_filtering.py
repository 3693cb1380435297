import copy

import pytest
import torch

from framerepeat_hf import load_questions
from framerepeat_hf.aoi.arguments import GainSettings
from framerepeat_hf.aoi.filtering import filter_questions
from framerepeat_hf.runs.run_log import RunLog


@pytest.mark.requires_transformers_5_27
def test_filter_keeps_questions_with_mixed_answers(qwen, question_file, tmp_path):
    model, tokenizer = copy.deepcopy(qwen[0]), qwen[1].tokenizer
    first, second = tokenizer.convert_tokens_to_ids(["A", "B"])
    prefills = []

    def restrict_logits_to_a_or_b(module, args, kwargs):
        ids = kwargs["input_ids"][0]
        prefills.append(len(ids) > 1)
        model.lm_head.bias.data[:] = -100
        model.lm_head.bias.data[tokenizer.eos_token_id if ids[-1] in (first, second) else [first, second]] = 0

    model.lm_head = torch.nn.Linear(32, len(tokenizer))
    model.lm_head.weight.data.zero_()
    model.model.register_forward_pre_hook(restrict_logits_to_a_or_b, with_kwargs=True)
    questions = load_questions(question_file)
    kept = filter_questions(model, questions, tmp_path / "kept.jsonl", GainSettings(num_frames=2), processor=qwen[1])
    rows = RunLog(tmp_path / "kept.answers.jsonl").read_entries()[1]
    mixed = [question for question in questions if set(rows[question.id]["answers"]) == {"A", "B"}]
    assert kept == [question for question in mixed if question.answer != "C"]
    assert kept and load_questions(tmp_path / "kept.jsonl") == kept
    assert all(len(row["answers"]) == 5 for row in rows.values()) and sum(prefills) == len(questions)
