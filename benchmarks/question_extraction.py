"""Measure the fraction of benchmark questions that `Query.parse` recovers exactly from lmms-eval's prompts.

The prompts are built by lmms-eval's `doc_to_text` functions, with each distinct setting of its task files. Only those
functions run, so lmms-eval need not be installed. The question files have no subtitles, so each video gets synthetic
ones: phrases from LongVideoBench's quoted subtitles, and other videos' questions as distractors.
MVBench's template is filled with the questions of the other benchmarks, and with MVBench's if `--mvbench` is passed.
"""

import argparse
import ast
import io
import json
import os
import random
import re
import string
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import yaml

from framerepeat_hf.query.parser import Query

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("tasks", type=Path, help="the directory lmms_eval/tasks of the unpacked wheel")
parser.add_argument("questions", type=Path, help="videomme.json, lvb_val.json, mlvu.json and video_info.meta.jsonl")
parser.add_argument("--mvbench", type=Path, help="a JSON list of rows with MVBench's question and candidates")
parser.add_argument("--without-mlvu", action="store_true", help="exclude the held-out questions")
parser.add_argument("--show", type=int, default=0, help="number of mismatches to print per row")
args, rng = parser.parse_args(), random.Random(0)


def load_task_function(task: str, name: str, **stubs: object) -> Callable[..., str]:
    """Return a function of a task's utils.py, with `stubs` as globals and without running the module's imports."""
    module = ast.parse((args.tasks / task / "utils.py").read_text())
    module.body = [node for node in module.body if isinstance(node, ast.FunctionDef)]
    namespace = {"re": re, "np": np, "json": json, "string": string, "os": os}
    namespace["datasets"] = SimpleNamespace(Dataset=None)
    exec(compile(module, task, "exec"), namespace)
    namespace.update(stubs)
    return namespace[name]


def iterate_task_kwargs(task_file: str) -> Iterator[tuple[str, dict]]:
    content = yaml.safe_load((args.tasks / task_file).read_text().replace("!function", ""))
    kwargs_by_model = content["lmms_eval_specific_kwargs"]
    return ((model, kwargs_by_model["default"] | kwargs) for model, kwargs in kwargs_by_model.items())


def split_options(text: str) -> tuple[str, list[str]]:
    question, *options = re.split(r"\n\([A-Z]\) ", text)
    return question, options


def join_options(question: str, options: list[str]) -> str:
    return question + "".join(f"\n({chr(ord('A') + index)}) {option}" for index, option in enumerate(options))


def read_json(name: str) -> list[dict]:
    return json.loads((args.questions / name).read_text())


video_mme, long_video_bench = read_json("videomme.json"), read_json("lvb_val.json")
lvbench = map(json.loads, (args.questions / "video_info.meta.jsonl").read_text().splitlines())
question_sets = {
    "Video-MME": [(row["question"], [option[3:] for option in row["options"]]) for row in video_mme],
    "LongVideoBench": [(row["question"], row["candidates"]) for row in long_video_bench],
    "LVBench": [split_options(item["question"]) for row in lvbench for item in row["qa"]],
}
if not args.without_mlvu:
    question_sets["MLVU"] = [(split_options(row["question"])[0], row["candidates"]) for row in read_json("mlvu.json")]
if args.mvbench:
    question_sets["MVBench"] = [(row["question"], row["candidates"]) for row in json.loads(args.mvbench.read_text())]
phrases = [text for row in long_video_bench if row["question_category"] == "TOS" for text in row["candidates"]]
phrases += [row["question"].partition("\n")[0] for row in video_mme[::10]]


def generate_srt_cues(*_: object) -> tuple[list[tuple[int, int, str]], int]:
    texts = [f'<font color="white" size=".72c">{text.strip()}</font>' for text in rng.sample(phrases, 12)]
    return [(100 * index, 100 * index + 100, text) for index, text in enumerate(texts)], 1200


def generate_json_cues(duration: float) -> io.StringIO:
    texts = enumerate(rng.sample(phrases, 12))
    cues = [{"timestamp": [duration * index / 12, duration * (index + 1) / 12], "text": text} for index, text in texts]
    return io.StringIO(json.dumps(cues))


def print_row(template: str, name: str, prompts: list[str]) -> None:
    mismatches = []
    for prompt, (question, options) in zip(prompts, question_sets[name], strict=True):
        expected = Query(question.strip(), tuple(option.strip() for option in options))
        if (actual := Query.parse(prompt)) != expected:
            mismatches.append((expected, actual))
    match_count = len(prompts) - len(mismatches)
    print(f"| {template} | {name} | {match_count:,} of {len(prompts):,} | {match_count / len(prompts):.2%} |")
    for expected, actual in mismatches[: args.show]:
        print(f"  expected {expected}\n    actual {actual}")


print("| Prompt | Questions | Exact | Share |\n|---|---|---|---|")
doc_to_text = load_task_function("videomme", "videomme_doc_to_text")
for model, kwargs in iterate_task_kwargs("videomme/videomme.yaml"):
    print_row(f"videomme, {model}", "Video-MME", [doc_to_text(row, kwargs) for row in video_mme])

doc_to_text = load_task_function(
    "videomme",
    "videomme_doc_to_text_subtitle",
    base_cache_dir="",
    cache_name="",
    os=SimpleNamespace(path=SimpleNamespace(join=os.path.join, exists=lambda path: True)),
    open=lambda path: io.StringIO("\n".join(text for _, _, text in generate_srt_cues()[0])),
    extract_subtitles=generate_srt_cues,
)
for model, kwargs in iterate_task_kwargs("videomme/videomme_w_subtitle.yaml"):
    if model in ("default", "qwen3_vl"):  # The others differ only in the number of cues.
        prompts = [doc_to_text(row, kwargs | {"frame_num": 32}) for row in video_mme]
        print_row(f"videomme_w_subtitle, {model}", "Video-MME", prompts)

doc_to_text = load_task_function(
    "longvideobench",
    "longvideobench_doc_to_text",
    _resolve_dataset_dir=lambda *_: ("", {}),
    open=lambda path: generate_json_cues(float(path)),
)
docs = [
    row
    | {f"option{index}": text for index, text in enumerate([*row["candidates"], "N/A", "N/A"][:5])}
    | {"subtitle_path": str(row["duration"]), "starting_timestamp_for_subtitles": 0}
    for row in long_video_bench
]
for task in ("longvideobench_val_v", "longvideobench_val_i"):
    kwargs = dict(iterate_task_kwargs(f"longvideobench/{task}.yaml"))["default"]
    print_row(task, "LongVideoBench", [doc_to_text(doc, kwargs) for doc in docs])

doc_to_text = load_task_function("mlvu", "mlvu_doc_to_text")
for model, kwargs in iterate_task_kwargs("mlvu/mlvu_dev.yaml"):
    name = "LVBench" if args.without_mlvu else "MLVU"
    print_row(
        f"mlvu_dev, {model}",
        name,
        [doc_to_text({"question": join_options(*item)}, kwargs) for item in question_sets[name]],
    )

doc_to_text = load_task_function("mvbench", "mvbench_doc_to_text")
kwargs = dict(iterate_task_kwargs("mvbench/mvbench_action_count.yaml"))["default"]
for name, items in question_sets.items():
    print_row(
        "mvbench", name, [doc_to_text({"question": text, "candidates": options}, kwargs) for text, options in items]
    )
