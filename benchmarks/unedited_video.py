"""Evaluate the default on the unedited-video suite: python benchmarks/unedited_video.py SUITE {recall,answers}

`recall` needs no VLM: each sentence is a query, and an event is recalled if a selected frame lies in its interval.
`answers` asks the multiple-choice questions, and resumes. Both compare a budget of 16 with 16 and 20 uniform frames.
"""

import argparse
from pathlib import Path

import numpy as np
from real_video import MODEL, format_results, load_answering_model, load_result_rows
from tqdm.auto import tqdm

from framerepeat_hf import FrameRepeatProcessor, evaluate, load_questions
from framerepeat_hf.answers.intervals import contains_time
from framerepeat_hf.evaluation.tables import create_interval_formatter, format_markdown_table
from framerepeat_hf.query.option_lists import LETTERS
from framerepeat_hf.utils.statistics import compute_paired_difference
from framerepeat_hf.video import open_video

FRAME_COUNT, DENSE_BASELINE = 16, "none@frames=20"
SOURCES = ("activitynet", "charades")


def is_recalled(question, timestamps):
    return any(contains_time(question.spans, time) for time in timestamps)


def measure_recall(processor, questions):
    """Return, for each strategy, each question's frame count, recall of its event, and recall of the others."""
    results = {strategy: [] for strategy in ("none", DENSE_BASELINE, "auto", "focus")}
    for video in tqdm(dict.fromkeys(question.video for question in questions), "Planning", disable=None):
        source, group = open_video(video), [question for question in questions if question.video == video]
        for strategy, rows in results.items():
            plan = None
            for question in group:
                if plan is None or not strategy.startswith("none"):
                    plan = processor.plan(source, question.options[LETTERS.index(question.answer)], strategy)
                other_hits = [is_recalled(other, plan.timestamps) for other in group if other is not question]
                rows.append((len(plan.order), is_recalled(question, plan.timestamps), np.mean(other_hits or np.nan)))
    return {strategy: np.array(rows) for strategy, rows in results.items()}


def print_recall(suite, split, sources):
    processor = FrameRepeatProcessor.from_pretrained(MODEL, num_frames=FRAME_COUNT)
    processor, lines = FrameRepeatProcessor.wrap(processor, cache_dir=suite / "cache"), []
    for source in sources:
        questions = load_questions(suite / f"{split}-{source}.jsonl")
        results, videos = measure_recall(processor, questions), [question.video for question in questions]
        for strategy, rows in results.items():
            frame_count, *recalls = np.nanmean(rows, axis=0)
            differences = [(rows - results[baseline])[:, 1].tolist() for baseline in ("none", DENSE_BASELINE)]
            gains = [
                create_interval_formatter(100, 1)(compute_paired_difference(values, videos)) for values in differences
            ]
            percentages = [f"{100 * recall:.1f}" for recall in recalls]
            lines.append([f"{source} ({len(questions)})", strategy, f"{frame_count:.1f}", *percentages, *gains])
    header = ["Videos", "Strategy", "Frames", "Queried event", "Other events", "vs 16 uniform", "vs 20 uniform"]
    print(format_markdown_table(header, lines))


def print_answers(suite, split, sources, limit):
    for source in sources:
        questions = load_questions(suite / f"{split}-{source}.jsonl")[:limit]
        output = suite / f"results/{split}-{source}.jsonl"
        settings = {"num_frames": FRAME_COUNT, "max_new_tokens": 1, "cache_dir": suite / "cache"}
        evaluate(load_answering_model(), questions, ["auto", DENSE_BASELINE], output, **settings)
    print(format_results({source: load_result_rows(suite, f"{split}-{source}") for source in sources}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", type=Path)
    parser.add_argument("measurement", choices=["recall", "answers"])
    parser.add_argument("--split", choices=["design", "test"], default="test")
    parser.add_argument("--sources", nargs="+", choices=SOURCES, default=SOURCES)
    parser.add_argument("--limit", type=int, help="answer only the first questions of each source")
    args = parser.parse_args()
    if args.measurement == "answers":
        print_answers(args.suite, args.split, args.sources, args.limit)
    elif args.limit:
        parser.error("--limit applies to answers only")
    else:
        print_recall(args.suite, args.split, args.sources)


if __name__ == "__main__":
    main()
