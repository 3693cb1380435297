"""Compare `answer_questions` with a `generate` loop, and a killed and resumed run with an uninterrupted one.

python benchmarks/speed_batch_answers.py QUESTION_FILE... [--model ID|random] [--num-videos 20] [--num-questions 200]

Both sides are timed in process CPU seconds, without loading the VLM. Every run starts with an empty feature cache.
The loop is timed on `--num-baseline-questions` questions, and scaled.
"""

import argparse
import csv
import json
import multiprocessing
import os
import signal
import tempfile
import threading
import time
from itertools import chain, zip_longest
from pathlib import Path

import transformers as tf
from measure import SMOLVLM, print_row
from speed_answers import generate_baseline_answer
from tiny_models import build_tiny_model, build_tiny_processor, save_tiny_encoder
from tqdm.auto import tqdm

from framerepeat_hf import FrameRepeatProcessor, answer_questions, load_questions
from framerepeat_hf.data.questions import group_questions_by_video
from framerepeat_hf.generation.loading import load_model
from framerepeat_hf.runs.manifests import get_sidecar_path

MAX_NEW_TOKENS = 3  # as in generate_baseline_answer
POLL_INTERVAL_SECONDS = 0.02


def select_questions(paths, video_count, question_count):
    """Return questions on the videos that have the most, with consecutive questions on different videos."""
    groups = sorted(group_questions_by_video(load_questions(paths)), key=len, reverse=True)[:video_count]
    questions = list(filter(None, chain.from_iterable(zip_longest(*groups))))[:question_count]
    if len(questions) < question_count or len({question.video for question in questions}) < video_count:
        raise SystemExit(f"Expected {question_count} questions on {video_count} videos, found {len(questions)}.")
    return questions


def write_question_table(questions, path):
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "video", "question", "options", "answer"])
        for index, question in enumerate(questions):
            options = json.dumps(question.options) if question.options else ""
            writer.writerow([f"{index:04}", question.video, question.question, options, question.answer])


def save_random_models(directory):
    """Save a tiny random SmolVLM and CLIP, and return the names of the model and the scorer."""
    processor = build_tiny_processor("smolvlm")
    for component in (processor, build_tiny_model("smolvlm", processor)):
        component.save_pretrained(directory / "model")
    return str(directory / "model"), f"clip:{save_tiny_encoder(directory / 'encoder')}"


def run_batch(args, output):
    # A killed process would never release tqdm's default lock, which forked processes share.
    tqdm.set_lock(threading.RLock())
    model = load_model(args.model, "float32", "cpu")
    processor = FrameRepeatProcessor.from_pretrained(args.model, scorer=args.scorer)
    settings = {"num_frames": args.num_frames, "max_new_tokens": MAX_NEW_TOKENS, "device": "cpu"}
    start_time = time.process_time()
    answer_questions(model, output.with_name("questions.csv"), output, processor=processor, **settings)
    output.with_suffix(".seconds").write_text(str(time.process_time() - start_time))


def count_logged_rows(output):
    log_path = get_sidecar_path(output, "jsonl")
    return log_path.read_bytes().count(b"\n") - 1 if log_path.exists() else 0


def run_batch_process(args, output, kill_row_count=None):
    """Call `run_batch` in a new process, and kill that process once the log has `kill_row_count` rows."""
    process = multiprocessing.get_context("fork").Process(target=run_batch, args=(args, output))
    process.start()
    if kill_row_count:
        while process.is_alive() and count_logged_rows(output) < kill_row_count:
            time.sleep(POLL_INTERVAL_SECONDS)
        process.kill()
    process.join()
    if process.exitcode != (-signal.SIGKILL if kill_row_count else 0):
        raise SystemExit(f"The run exited with code {process.exitcode}, with {kill_row_count=}.")


def measure_generate_loop(args, questions):
    model, base_processor = load_model(args.model, "float32", "cpu"), tf.AutoProcessor.from_pretrained(args.model)
    sample = questions[: args.num_baseline_questions]
    start_time = time.process_time()
    for question in sample:
        generate_baseline_answer(model, base_processor, question, args.num_frames, do_sample=False)
    return (time.process_time() - start_time) * len(questions) / len(sample)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("question_files", nargs="+")
    parser.add_argument("--model", default=SMOLVLM, help="'random' uses a tiny random model and scorer")
    parser.add_argument("--num-videos", type=int, default=20)
    parser.add_argument("--num-questions", type=int, default=200)
    parser.add_argument("--num-frames", type=int, default=64)
    parser.add_argument("--num-baseline-questions", type=int, default=20)
    parser.add_argument("--num-kills", type=int, default=2, help="0 skips the second run")
    parser.add_argument("--output-directory", type=Path, help="a new directory (default: a temporary directory)")
    parser.set_defaults(scorer=None)
    return parser.parse_args()


def run_benchmark(args, directory):
    job = f"{args.num_questions} questions, {args.num_videos} videos, {args.num_frames} frames, {args.model}"
    questions = select_questions(args.question_files, args.num_videos, args.num_questions)
    write_question_table(questions, directory / "questions.csv")
    if args.model == "random":
        args.model, args.scorer = save_random_models(directory)
    output, resumed_output = directory / "uninterrupted.csv", directory / "resumed.csv"
    run_batch_process(args, output)
    if (row_count := count_logged_rows(output)) != len(questions):
        raise SystemExit(f"Expected {len(questions)} answered rows, got {row_count}.")
    notes = [f"CPU time, load average {os.getloadavg()[0]:.1f}"]
    if args.num_kills:
        row_counts = []
        for kill_index in range(args.num_kills):
            run_batch_process(args, resumed_output, max(1, len(questions) * (kill_index + 1) // (args.num_kills + 1)))
            row_counts.append(count_logged_rows(resumed_output))
        run_batch_process(args, resumed_output)
        is_identical = output.read_bytes() == resumed_output.read_bytes()
        notes.append(f"killed after {row_counts} rows: {'identical' if is_identical else 'DIFFERENT'} table")
    seconds, baseline_seconds = (
        float(output.with_suffix(".seconds").read_text()),
        measure_generate_loop(args, questions),
    )
    baseline = f"`generate` loop ({min(args.num_baseline_questions, len(questions))} timed)"
    print_row(job, seconds, baseline, baseline_seconds, "; ".join(notes))


def main():
    args = parse_arguments()
    if args.output_directory:
        args.output_directory.mkdir(parents=True)
        run_benchmark(args, args.output_directory)
    else:
        with tempfile.TemporaryDirectory() as directory:
            run_benchmark(args, Path(directory))


if __name__ == "__main__":
    main()
