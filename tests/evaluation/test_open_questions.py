"""Evaluation of questions whose answer is a reference text."""

import random
from dataclasses import astuple

import pytest
import scipy.stats
import torch
from helpers import build_conversation, tokenize_chat
from rouge_score.rouge_scorer import RougeScorer

from framerepeat_hf import FrameRepeatProcessor, Question, evaluate
from framerepeat_hf.evaluation.metrics import summarize
from framerepeat_hf.evaluation.plots import plot_summary
from framerepeat_hf.evaluation.rows import build_result_row
from framerepeat_hf.evaluation.text_metrics import compute_rouge_l
from framerepeat_hf.runs.run_log import RunLog
from framerepeat_hf.session import Answer


@pytest.mark.parametrize(
    ("answer", "reference", "expected"),
    [
        ("Cat.", "cat", 1),
        ("Dancing", "dance", 1),
        ("It is a cat", "cat", 2 / 5),
        ("woman", "man", 0),
        ("12", "2", 0),
        ("", "cat", 0),
        ("猫。", "猫", 1),
        ("一只猫", "猫", 1 / 2),
        ("狗", "猫", 0),
        ("男人在厨房做饭", "男人在做饭", 5 / 6),
        ("３个iPhone", "3 个 iphone", 1),
        ("ねこです", "ねこ", 2 / 3),
        ("Кошка!", "кошка", 1),
        ("cafe\u0301", "café", 1),
        ("किताब", "कातिब", 0),
        ("+", "+", 1),
        ("+", "-", 0),
    ],
)
def test_rouge_l_matches_expected_value(answer, reference, expected):
    assert compute_rouge_l(answer, reference) == pytest.approx(expected)


def test_rouge_l_matches_library_tokenizer_on_ascii_text():
    generator, scorer = random.Random(0), RougeScorer(["rougeL"], use_stemmer=True)
    words = ["The", "man's", "dogs", "dog,", "is", "running", "runs.", "3.5", "well-known", "a_b", "(5)"]
    for _ in range(200):
        answer, reference = (" ".join(generator.choices(words, k=generator.randint(1, 8))) for _ in range(2))
        assert compute_rouge_l(answer, reference) == scorer.score(reference, answer)["rougeL"].fmeasure


@pytest.mark.requires_transformers_5_27
def test_reference_log_prob_matches_uncached_forward_pass(family, model, base_processor, clip, tmp_path):
    questions = [Question(clip, "Who enters?", answer="a man", id="1"), Question(clip, "谁？", answer="猫", id="2")]
    processor = FrameRepeatProcessor.wrap(base_processor, "random")
    path = tmp_path / "r.jsonl"
    evaluate(model, questions, ["auto"], path, processor=processor, num_frames=4, max_new_tokens=2)
    rows = RunLog(path).read_entries()[1]
    for question in questions:
        # SmolVLM's template separates the assistant's text from the role by a space.
        text = f" {question.answer}" if family == "smolvlm" else question.answer
        answer_ids = torch.tensor([base_processor.tokenizer.encode(text, add_special_tokens=False)])
        for name, result in rows[question.id]["results"].items():
            inputs = tokenize_chat(processor, build_conversation(clip, question.question, nframes=4), strategy=name)
            for key in {"input_ids", "attention_mask", "mm_token_type_ids"} & set(inputs):
                suffix = torch.full_like(answer_ids, key == "attention_mask")
                inputs[key] = torch.cat([inputs[key], answer_ids if key == "input_ids" else suffix], dim=1)
            with torch.no_grad():
                log_probs = model(**inputs).logits[0, -answer_ids.shape[1] - 1 : -1].log_softmax(-1)
            expected = log_probs.gather(1, answer_ids.T).sum().item()
            assert result["reference_log_prob"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("think", "expected"), [(False, 1 / 2), (True, 0)])
def test_truncated_completion_is_scored_unless_it_is_reasoning(think, expected):
    answers = {"none": Answer(reply="A cat is", cut_off=True)}
    result = build_result_row(Question("a.mp4", "Who?", answer="cat"), answers, think)["results"]["none"]
    assert (result["rouge_l"], result["unparsed"], result["cut_off"]) == (expected, think, True)


def test_summary_separates_open_and_multiple_choice_questions(tmp_path):
    log = RunLog(tmp_path / "r.jsonl")
    log.start_or_resume({"strategies": [{"name": "none"}, {"name": "auto"}], "num_questions": 4})
    groups = {"category": ["pets"]}
    for index, (text, log_prob) in enumerate([("cat", -1), ("a big cat", -4), ("dog", -7)]):
        question = Question(f"{index}.mp4", "Who?", answer="cat", id=str(index), groups=groups)
        answers = {"none": Answer("dog", log_prob=-6), "auto": Answer(text, log_prob=log_prob)}
        log.append_rows([build_result_row(question, answers)])
    answers = dict.fromkeys(["none", "auto"], Answer("A", log_prob=-0.5))
    log.append_rows([build_result_row(Question("3.mp4", "Who?", ["x", "y"], "A", id="3", groups=groups), answers)])
    summary = summarize(log.path)
    metrics = summary.strategies["auto"]
    assert [metrics[key] for key in ("accuracy", "log_prob", "rouge_l", "reference_log_prob")] == [1, -0.5, 0.5, -4]
    for key, differences in {"rouge_l": [1, 0.5, 0], "reference_log_prob": [5, 2, -1]}.items():
        expected = sum(differences) / 3, *scipy.stats.ttest_1samp(differences, 0).confidence_interval()
        assert astuple(metrics[f"{key}_difference"]) == pytest.approx(expected)
    text = " ".join(str(summary).split())
    assert "4 questions (3 open)" in text
    assert "| category=pets | 1 | 100.0 | 100.0 | | category=pets (ROUGE-L) | 3 | 0.0 | 50.0 |" in text
    assert "ROUGE-L (points)" in [axes.get_xlabel() for axes in plot_summary(summary).axes]


@pytest.mark.parametrize("options", [[], ["x", "y"]])
def test_evaluate_rejects_question_without_answer(options, qwen, clip, tmp_path):
    with pytest.raises(ValueError, match="q7: evaluation requires .* `answer`, got None"):
        evaluate(qwen[0], [Question(clip, "Who?", options, id="q7")], [], tmp_path / "r.jsonl", processor=qwen[1])
    assert not (tmp_path / "r.jsonl").exists()
