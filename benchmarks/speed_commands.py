"""Time each command on a tiny random model, where start-up dominates, and `ask` and `eval` on real weights."""

import json
import subprocess
import sys
import tempfile

from joined_clips import build_excerpt
from measure import SMOLVLM, create_video, print_row, time_call
from tiny_models import build_tiny_model, build_tiny_processor, save_tiny_encoder

from framerepeat_hf.data.questions import save_questions
from framerepeat_hf.video import open_video

QWEN_SCRIPT = """
import sys, qwen_vl_utils, transformers as tf
model = tf.AutoModelForImageTextToText.from_pretrained(sys.argv[1])
processor = tf.AutoProcessor.from_pretrained(sys.argv[1])
messages = [{"role": "user", "content": [{"type": "video", "video": sys.argv[2]}, {"type": "text", "text": "What?"}]}]
text = processor.apply_chat_template(messages, add_generation_prompt=True)
videos = qwen_vl_utils.process_vision_info(messages)[1]
model.generate(**processor(text=text, videos=videos, return_tensors="pt"), max_new_tokens=2)
"""
SMOLVLM_SCRIPT = """
import sys, transformers as tf
model = tf.AutoModelForImageTextToText.from_pretrained(sys.argv[1])
processor = tf.AutoProcessor.from_pretrained(sys.argv[1])
content = [{"type": "video", "path": sys.argv[2]}, {"type": "text", "text": sys.argv[3]}]
kwargs = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
model.generate(**processor.apply_chat_template([{"role": "user", "content": content}], **kwargs), max_new_tokens=3)
"""


def time_python_process(*arguments):
    return time_call(lambda: subprocess.run([sys.executable, *arguments], capture_output=True, check=True))


def measure_ask_command(first_clip_index, clip_count):
    """Time `ask` with an empty cache. Both sides use the model's default frame count."""
    path, (question, *_) = build_excerpt(first_clip_index, clip_count)
    prompt = "\n".join([question.question, *question.options])
    baseline_seconds = time_python_process("-c", SMOLVLM_SCRIPT, SMOLVLM, path, prompt)
    with tempfile.TemporaryDirectory() as directory:
        flags = ["--options", *question.options, "--model", SMOLVLM, "--max-new-tokens", "3", "--cache-dir", directory]
        seconds = time_python_process("-m", "framerepeat_hf", "ask", path, question.question, *flags)
    job = f"`framerepeat ask`: real weights, {open_video(path).duration:.0f} s"
    print_row(job, seconds, "a transformers script", baseline_seconds)


def measure_eval_command():
    questions = [build_excerpt(clip_index, 1)[1][0] for clip_index in (200, 201)]
    strategies = ["none", "random", "clip", "bottom", "probe"]
    durations = []
    with tempfile.TemporaryDirectory() as directory:
        save_questions(questions, f"{directory}/q.jsonl")
        command = f"-m framerepeat_hf eval {directory}/q.jsonl --model {SMOLVLM} --num-frames 4 --scorer clip".split()
        for names in (",".join(strategies), *strategies):
            output_flags = ["--output", f"{directory}/{names}.jsonl", "--cache-dir", f"{directory}/{names}"]
            durations.append(time_python_process(*command, "--strategies", names, *output_flags))
    job = f"`framerepeat eval`: five strategies, real weights, {len(questions)} x 4 frames"
    print_row(job, durations[0], "five separate runs", sum(durations[1:]), ", ".join(strategies))


def main():
    video = create_video("2s.mp4", seconds=2)
    with tempfile.TemporaryDirectory() as directory:
        processor = build_tiny_processor("qwen2_5_vl")
        for component in (processor, build_tiny_model("qwen2_5_vl", processor)):
            component.save_pretrained(f"{directory}/model")
        save_tiny_encoder(f"{directory}/clip")
        with open(f"{directory}/q.jsonl", "w") as file:
            json.dump({"video": video, "question": "What?", "options": ["x", "y"], "answer": "A"}, file)
        model_flag = f"--model {directory}/model"
        gain_flags = f"{model_flag} --encoder {directory}/clip --cache-dir {directory}/cache --num-frames 4"
        baseline_seconds = time_python_process("-c", QWEN_SCRIPT, f"{directory}/model", video)
        for command in (
            f"ask {video} What? {model_flag} --scorer random --max-new-tokens 2",
            f"score {video} What? --scorer random",
            f"label {directory}/q.jsonl {gain_flags}",
            f"train {directory}/q.jsonl {gain_flags} --output-dir {directory}/scorer",
            f"filter {directory}/q.jsonl {model_flag} --num-frames 4 --output {directory}/kept.jsonl",
            f"eval {directory}/q.jsonl {model_flag} --strategies random --output {directory}/r.jsonl",
            f"report {directory}/r.jsonl",
        ):
            name = command.split()[0]
            baseline = ("a transformers script", baseline_seconds) if name == "ask" else ()
            seconds = time_python_process("-m", "framerepeat_hf", *command.split())
            print_row(f"`framerepeat {name}`", seconds, *baseline)
    measure_ask_command(202, 1)
    measure_ask_command(203, 8)
    measure_eval_command()
