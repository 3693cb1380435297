"""Prints the package's observable behaviour, to compare before and after a refactoring.

python benchmarks/characterize.py DIRECTORY > before.txt

Each line is a case and a hash of its result: plans, token ids and pixels for every family and strategy, answers,
server requests, cache keys and result files. It calls public names only. Use one DIRECTORY for both runs.
"""

import hashlib
import json
import shutil
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests/support"))

from helpers import build_conversation, render_prompt, tokenize_chat  # noqa: E402
from indexed_videos import write_indexed_video  # noqa: E402
from other_models import OTHER_FAMILIES, build_other_processor  # noqa: E402
from tiny_models import FAMILIES, build_real_size_processor, build_tiny_model, build_tiny_processor, save_tiny_encoder  # noqa: E402

import framerepeat_hf as fr  # noqa: E402

STRATEGIES = (
    "none auto auto@placement=in-place auto@k=3 focus repeat repeat@unit=pair bottom only select select-repeat"
)
EMPHASIS_STRATEGIES = "emphasis soft-emphasis select-emphasis select-soft-emphasis"
QUESTION = "Where is the red car?\nA. on the left\nB. on the right\nAnswer with the option's letter."
LATER_TURNS = [
    {"role": "assistant", "content": "A"},
    {"role": "user", "content": "Which comes first, a dog or a cat?"},
]
PLAN_FIELDS = ("timestamps", "order", "repeated", "added_timestamps", "emphasis", "question", "pool_timestamps")


def print_case(name, value):
    def serialize(array):
        return hashlib.sha256(torch.as_tensor(array).contiguous().numpy().tobytes()).hexdigest()

    print(name, hashlib.sha256(json.dumps(value, default=serialize, sort_keys=True).encode()).hexdigest()[:16])


def describe_inputs(inputs):
    return [dict(inputs), [[plan.scores, *(getattr(plan, name) for name in PLAN_FIELDS)] for plan in inputs.plans]]


def characterize_processor(name, base_processor, scorer, video, strategies):
    processor = fr.FrameRepeatProcessor.wrap(base_processor, scorer)
    chat = build_conversation(video, QUESTION, nframes=6) + LATER_TURNS
    forms = {
        "file": build_conversation(video, QUESTION),
        "decoded": build_conversation(fr.read_video(video, 7), QUESTION),
    }
    for strategy in strategies.split():
        for form, messages in {**forms, "chat": chat}.items():
            print_case(
                f"{name} {strategy} {form}", describe_inputs(tokenize_chat(processor, messages, strategy=strategy))
            )
    _, videos = processor.process_vision_info(chat)
    inputs = processor(text=render_prompt(processor, chat), videos=videos, return_tensors="pt")
    print_case(f"{name} two-step", describe_inputs(inputs))
    print_case(f"{name} plain request", fr.to_openai_request(processor, chat, "model"))
    if name in FAMILIES and name != "smolvlm":
        print_case(
            f"{name} vllm input", fr.to_vllm_input(processor, build_conversation(video, QUESTION), strategy="repeat")
        )


def characterize_model(name, scorer, video):
    processor = fr.FrameRepeatProcessor.wrap(build_tiny_processor(name), scorer)
    model = build_tiny_model(name, processor)
    session = fr.VideoSession(model, processor, video, 4)
    for strategy in ("none", "auto", "focus", "revisor"):
        answer = session.ask("Where is the car?", ["left", "right"], strategy, max_new_tokens=3, greedy=True)
        print_case(f"{name} session {strategy}", [answer.reply, answer.timestamps, answer.prompt_tokens])
    print_case(f"{name} gains", fr.repeat_gains(model, processor, build_conversation(video, QUESTION, nframes=4), "A"))


def characterize_runs(directory, scorer, video):
    processor, cache = build_tiny_processor("qwen2_5_vl"), directory / "cache"
    model = build_tiny_model("qwen2_5_vl", processor)
    questions = [fr.Question(video, f"What is in part {index}?", ["a", "b"], "A", id=str(index)) for index in range(2)]
    processor = fr.FrameRepeatProcessor.wrap(processor, scorer)
    settings = {"processor": processor, "num_frames": 4, "max_new_tokens": 1, "cache_dir": cache}
    fr.evaluate(model, questions, ["auto", "random", "revisor"], directory / "results.jsonl", **settings)
    header, *rows = map(json.loads, (directory / "results.jsonl").read_text().splitlines())
    print_case("result header", header)
    for row in rows:
        results = {name: result | {"seconds": 0, "reason": ""} for name, result in row.pop("results").items()}
        print_case(f"result row {row['id']}", [row, results])
    torch.manual_seed(0)
    config = fr.FrameRepeatConfig(hidden_size=16, num_attention_heads=2, encoder=str(directory / "encoder"))
    arguments = fr.FrameRepeatTrainingArguments(
        str(directory / "scorer"), num_frames=4, cache_dir=str(cache), max_steps=1, report_to=[], disable_tqdm=True
    )
    trainer = fr.FrameRepeatTrainer(
        fr.FrameRepeatScorer(config), arguments, backbone=model, processing_class=processor, train_dataset=questions
    )
    trainer.remove_callback(type(trainer.callback_handler.callbacks[-1]))
    trainer.train()
    print_case("trained weights", dict(trainer.model.state_dict()))
    for path in sorted(cache.rglob("*.safetensors")):
        print("cache key", path.relative_to(cache))
    processor.save_pretrained(directory / "processor")
    print_case("saved settings", (directory / "processor/framerepeat_config.json").read_text())


def main():
    directory = Path(sys.argv[1]).absolute() / "characterize"
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    video = write_indexed_video(directory / "video.mp4", range(100))
    scorer = f"siglip:{save_tiny_encoder(directory / 'encoder')}"
    for name in FAMILIES:
        characterize_processor(name, build_tiny_processor(name), scorer, video, f"{STRATEGIES} {EMPHASIS_STRATEGIES}")
        characterize_model(name, scorer, video)
    for name in OTHER_FAMILIES:
        characterize_processor(name, build_other_processor(name), scorer, video, STRATEGIES)
    for name in ("qwen2_5_vl", "qwen3_vl"):
        characterize_processor(f"real:{name}", build_real_size_processor(name), scorer, video, "none auto focus")
    characterize_runs(directory, scorer, video)


if __name__ == "__main__":
    main()
