"""Compare `parse_answer` on TempCompass's logged completions with the benchmark's ratings.

The videos are split in two by a hash of their names. The parser was developed on the design half only.
"""

import argparse
import json
import re
import zlib
from collections import Counter
from pathlib import Path

from framerepeat_hf import parse_answer
from framerepeat_hf.query.parser import Query

COLUMNS = ("completions", "unparsed", "unparsed, rated right", "right, rated wrong", "wrong, rated right")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("results", type=Path, help="TempCompass's directory auto_eval_results")
parser.add_argument("--task", choices=["multi-choice", "caption_matching"], default="multi-choice")
parser.add_argument("--show", choices=["design", "held-out"], help="print this half's unparsed and disputed rows")
args = parser.parse_args()


def get_expected_letter(answer: str) -> str:
    """Return B for "B. text", "Caption B: text" and "Option 2: text"."""
    label = re.split("[.:]", answer)[0][-1]
    return chr(ord("A") + int(label) - 1) if label.isdigit() else label


counts: dict[str, Counter[str]] = {"design": Counter(), "held-out": Counter()}
for path in sorted(args.results.glob(f"*/{args.task}.json")):
    for video, aspects in json.loads(path.read_text()).items():
        # A clip and its reversed or joined variants share their questions, so they share a half.
        half = "held-out" if zlib.crc32(video.partition("_")[0].encode()) % 2 else "design"
        for row in (row for rows in aspects.values() for row in rows):
            completion, options = row["video-llm-prediction"], Query.parse(row["question"]).options
            if completion is None:  # The model produced no completion.
                continue
            letter = parse_answer(completion, options)
            expected_letter = get_expected_letter(row["gt-answer"])
            is_correct, is_rated_correct = letter == expected_letter, row["rating"] == 1
            outcomes = []
            if letter is None:
                outcomes = ["unparsed", "unparsed, rated right"] if is_rated_correct else ["unparsed"]
            elif is_correct != is_rated_correct:
                outcomes = ["right, rated wrong" if is_correct else "wrong, rated right"]
            counts[half].update(["completions", *outcomes])
            if outcomes and half == args.show:
                print(f"{outcomes[-1]}: {letter} for {completion!r} of {options}, expected {expected_letter}")

print(f"| Half | {' | '.join(COLUMNS)} |\n|{'---|' * (len(COLUMNS) + 1)}")
for half, count in counts.items():
    print(f"| {half} | {' | '.join(f'{count[column]:,}' for column in COLUMNS)} |")
