import json
import shutil

import pytest
from helpers import build_conversation, tokenize_chat

from framerepeat_hf import FrameRepeatProcessor, Question, RevisorSettings, evaluate, load_questions
from framerepeat_hf.evaluation.metrics import summarize
from framerepeat_hf.evaluation.run import expand_strategies
from framerepeat_hf.query.prompts import format_question_prompt
from framerepeat_hf.runs.run_log import RunLog
from framerepeat_hf.strategies import Strategy
from framerepeat_hf.strategies.top_k import RepeatStrategy
from framerepeat_hf.video import FileSource


def run_evaluation(qwen, questions, strategies, output, **settings):
    return evaluate(
        qwen[0], questions, strategies, output, processor=qwen[1], **{"num_frames": 8, "max_new_tokens": 2} | settings
    )


@pytest.mark.requires_transformers_5_27
def test_evaluate_matches_processor_log_probs_for_all_strategies(qwen, scorer, question_file, tmp_path):
    scorer.save_pretrained(tmp_path / "scorer")
    scorer_path = str(tmp_path / "scorer")
    names = [
        "random",
        scorer_path,
        f"bottom:{scorer_path}",
        "gain@k=1",
        "bottom:gain@k=1",
        "only:random",
        "annotated@k=1",
    ]
    names += ["emphasis:random@strength=1", "select:annotated", "select-repeat:random", "select-emphasis:random"]
    names += ["emphasis:random", "soft-emphasis:random"]
    questions = load_questions(question_file)[:4]
    summary = run_evaluation(qwen, questions, names, tmp_path / "r.jsonl", k=[2])
    assert list(summary.strategies) == ["none", *names] and summary.missing == 0
    rows = RunLog(tmp_path / "r.jsonl").read_entries()[1]
    for question in questions:
        results = rows[question.id]["results"]
        log_probs = {name: result["log_prob"] for name, result in results.items()}
        chat = build_conversation(
            question.video, format_question_prompt(question.question, question.options), nframes=8
        )
        for name, settings in {"none": {"num_repeats": 0}, scorer_path: {"scorer": scorer, "num_repeats": 2}}.items():
            logits = qwen[0](**tokenize_chat(FrameRepeatProcessor.wrap(qwen[1], **settings), chat)).logits[0, -1]
            expected = logits.log_softmax(-1)[qwen[1].tokenizer.convert_tokens_to_ids(question.answer)]
            assert log_probs[name] == pytest.approx(expected.item(), abs=1e-4)
        assert log_probs["gain@k=1"] >= log_probs["annotated@k=1"] - 1e-4 >= log_probs["bottom:gain@k=1"] - 2e-4
        assert log_probs["emphasis:random@strength=1"] == pytest.approx(log_probs["none"], abs=1e-4)
        assert (
            results["only:random"]["prompt_tokens"]
            < results["none"]["prompt_tokens"]
            < results["random"]["prompt_tokens"]
        )
        assert len({log_probs[name] for name in ("none", "emphasis:random", "soft-emphasis:random")}) == 3
        assert results["annotated@k=1"]["repeated_span"] and results["select:annotated"]["saw_span"]
        assert not set(results[scorer_path]["repeated_timestamps"]) & set(
            results[f"bottom:{scorer_path}"]["repeated_timestamps"]
        )
    assert "category=odd" in str(summary)


@pytest.mark.requires_transformers_5_27
def test_evaluate_resumes_truncated_file_and_rejects_changed_settings(qwen, question_file, tmp_path):
    path = tmp_path / "r.jsonl"
    uninterrupted = run_evaluation(qwen, question_file, ["random"], path, think=True)
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(lines[:3]) + lines[3][:40])
    assert summarize(path).missing == 6
    resumed = run_evaluation(qwen, question_file, ["random"], path, think=True)
    assert len(path.read_text().splitlines()) == 9 and path.read_text().startswith("".join(lines[:3]))
    assert resumed.strategies["random"] | {"seconds": 0} == uninterrupted.strategies["random"] | {"seconds": 0}
    with pytest.raises(ValueError, match="think was True and is now False"):
        run_evaluation(qwen, question_file, ["random"], path)


@pytest.mark.requires_transformers_5_27
def test_evaluate_skips_and_counts_corrupt_video(qwen, question_file, tmp_path, caplog):
    rows = [json.loads(line) for line in question_file.read_text().splitlines()[:3]]
    rows[1]["video"] = str(shutil.copy(question_file, tmp_path / "broken.mp4"))
    assert run_evaluation(qwen, rows, [], tmp_path / "r.jsonl").missing == 1
    assert "broken.mp4" in caplog.text


@pytest.mark.requires_transformers_5_27
def test_evaluate_decodes_only_sampled_frames(qwen, clip, tmp_path, monkeypatch):
    counts, read = [], FileSource.read
    monkeypatch.setattr(FileSource, "read", lambda *args: counts.append(len(args[1])) or read(*args))
    processor = FrameRepeatProcessor.wrap(qwen[1], context_length=2**11 + 20)
    questions = (Question(clip, "Who? " * word_count, ["x", "y"], "A") for word_count in (1, 150))
    for index, question in enumerate(questions):
        summary = evaluate(qwen[0], [question], [], tmp_path / str(index), processor=processor, max_new_tokens=1)
        assert counts[index:] == [summary.frames[0]]
    assert counts[0] > counts[1]


@pytest.mark.requires_transformers_5_27
def test_evaluate_reports_grounding_metrics_for_revisor_strategies(qwen, question_file, clip, tmp_path):
    rows = [json.loads(line) | {"span": [2, 6]} for line in question_file.read_text().splitlines()[:2]]
    rows.append({"video": clip, "question": "Someone waves.", "answer": [1, 4]})
    names = ["reflect", "revisor", "revisor:annotated", "revisor:random@k=2", "none@frames=16"]
    summary = run_evaluation(
        qwen, rows, names, tmp_path / "r.jsonl", revisor=RevisorSettings(max_trace_tokens=3)
    ).strategies
    assert summary["revisor:annotated"]["mIoU"] == summary["revisor:annotated"]["R@0.7"] == 1
    assert summary["revisor:annotated"]["Acc@GQA"] == summary["revisor:annotated"]["accuracy"]
    assert summary["revisor"]["unparsed"] == 0 and summary["revisor"]["constrained"] == 1
    assert summary["none@frames=16"]["prompt_tokens"] > summary["none"]["prompt_tokens"]


def test_strategy_names_are_parsed_expanded_and_validated():
    assert Strategy.parse("me/scorer@k=3") == RepeatStrategy("me/scorer", k=3)
    assert list(expand_strategies(["clip", "select", "gain@k=1"], [2, 4])) == [
        "none",
        "clip@k=2",
        "clip@k=4",
        "select",
        "gain@k=1",
    ]
    for text in ("gain", "emphasis:annotated"):
        with pytest.raises(ValueError, match="needs annotations"):
            Strategy.parse(text).validate_no_oracle()
    for text in ("clip@k=x", "clip@size=2", "none:clip", "select:gain", "emphasis@strength=0"):
        with pytest.raises(ValueError):
            Strategy.parse(text)
