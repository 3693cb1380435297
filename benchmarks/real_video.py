"""Evaluate the strategies on the real-video suite: python benchmarks/real_video.py SUITE [RUN ...]

Interrupted runs resume. The tables cover all stored results, and `--tables` prints them without running a model.
"""

import argparse
from functools import cache
from pathlib import Path

import numpy as np

from framerepeat_hf import evaluate, load_questions
from framerepeat_hf.evaluation.tables import create_interval_formatter, format_markdown_table
from framerepeat_hf.generation.loading import load_model
from framerepeat_hf.runs.run_log import RunLog
from framerepeat_hf.utils.statistics import compute_paired_difference

MODEL = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
# Run name -> (question category, frame budget, question count, strategies).
RUNS = {
    "moment": ("moment", 8, 300, ["auto"]),
    "long": ("long", 64, 108, ["auto"]),
    **{category: (category, 8, 48, ["auto"]) for category in ("order", "count", "absence", "whole")},
    "alternatives": ("moment", 8, 48, ["auto", "auto@placement=in-place", "focus", "none@frames=12"]),
}


@cache
def load_answering_model():
    return load_model(MODEL, "float32")


def run_evaluation(suite, name):
    category, frame_count, question_count, strategies = RUNS[name]
    questions = load_questions(suite / f"test-answer-{category}.jsonl")[:question_count]
    settings = {"num_frames": frame_count, "max_new_tokens": 1, "cache_dir": suite / "cache"}
    evaluate(load_answering_model(), questions, strategies, suite / f"results/{name}.jsonl", **settings)


def load_result_rows(suite, name):
    path = suite / f"results/{name}.jsonl"
    return list(RunLog(path).read_entries()[1].values()) if path.exists() else []


def format_difference(rows, strategy, field, scale=100, digits=1):
    differences = [row["results"][strategy][field] - row["results"]["none"][field] for row in rows]
    return create_interval_formatter(scale, digits)(
        compute_paired_difference(differences, [row["video"] for row in rows])
    )


def format_mean(rows, strategy, field, scale=100, digits=1):
    values = [row["results"][strategy].get(field) for row in rows]
    return "" if None in values else f"{scale * np.mean(values):.{digits}f}"


def format_results(rows_by_label):
    """Return a table with one line for each label and strategy, against `none`."""
    lines = []
    for label, rows in rows_by_label.items():
        for strategy in [name for name in rows[0]["results"] if name != "none"] if rows else ():
            accuracies = [format_mean(rows, name, "correct") for name in ("none", strategy)]
            gains = [format_difference(rows, strategy, "correct"), format_difference(rows, strategy, "log_prob", 1, 3)]
            token_counts = [format_mean(rows, name, "prompt_tokens", 1, 0) for name in ("none", strategy)]
            lines.append([label, strategy, str(len(rows)), *accuracies, *gains, " / ".join(token_counts)])
    header = ["Run", "Strategy", "Questions", "none", "Accuracy", "Gain", "Log-probability gain", "Tokens"]
    return format_markdown_table(header, lines)


def print_gains(suite):
    rows_by_label = {}
    for name in RUNS:
        rows_by_label[name] = rows = load_result_rows(suite, name)
        for category in sorted({row["groups"]["category"][0] for row in rows}) if name == "moment" else ():
            rows_by_label[f"- {category}"] = [row for row in rows if row["groups"]["category"] == [category]]
    print(format_results(rows_by_label))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", type=Path)
    parser.add_argument("runs", nargs="*", metavar="RUN", help=", ".join(RUNS))
    parser.add_argument("--tables", action="store_true")
    args = parser.parse_args()
    for name in [] if args.tables else args.runs or RUNS:
        run_evaluation(args.suite, name)
    print_gains(args.suite)


if __name__ == "__main__":
    main()
