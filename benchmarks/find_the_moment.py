"""Train a tiny random Qwen2-VL with GRPO to locate a segment, after a warm start on the output format only.

A video has four segments of two seconds. The sparse frame of the target segment has stripes that identify it.
The queried colour flashes between the sparse frames, so it is only visible in the second pass.
Half of the questions ask for that colour, and half for its time interval.

    python benchmarks/find_the_moment.py OUTPUT_DIR --seeds 1 2 3 --sufficiency-weights 0.3 0
"""

import argparse
import json
import random
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from framerepeat_hf import Question, Revisor, RevisorConfig, RevisorTrainer, read_video
from framerepeat_hf.answers.intervals import compute_iou
from framerepeat_hf.generation.decoding import TokenSampler
from framerepeat_hf.generation.outputs import Completion
from framerepeat_hf.plan import Plan
from framerepeat_hf.query.prompts import (
    DIRECT_ANSWER_INSTRUCTION,
    GROUNDING_TEMPLATE,
    append_options,
    format_question_prompt,
)
from framerepeat_hf.revisor import prompts
from framerepeat_hf.revisor.rewards import compute_group_rewards
from framerepeat_hf.strategies.conversation import build_query
from framerepeat_hf.video.sampling_config import SamplingConfig

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))
from tiny_models import build_tiny_model, build_tiny_processor

COLOURS = {"red": (255, 0, 0), "blue": (0, 0, 255)}
SEGMENTS = [(start, start + 2) for start in (0, 2, 4, 6)]
SEGMENT_TEXTS = [f"[{start}, {end}]" for start, end in SEGMENTS]
SPARSE_FRAME_INDICES = (0, 5, 10, 15)
REVISOR_SETTINGS = {"sparse_frames": 4, "dense_frames": 4, "max_trace_tokens": 4, "draw_timestamps": False}


def create_questions(directory, video_count, rng):
    directory.mkdir(parents=True, exist_ok=True)
    questions = []
    for video_index in range(video_count):
        segment_index, colour_index = video_index % 4, video_index // 4 % 2
        paths = [str(directory / f"{video_index}-{frame_index}.png") for frame_index in range(16)]
        for frame_index, path in enumerate(paths):
            frame = rng.integers(0, 30, (56, 56, 3), dtype=np.uint8)
            if frame_index // 4 == segment_index:
                if frame_index in SPARSE_FRAME_INDICES:
                    frame[np.arange(56) % 14 // 4 == segment_index] = 255
                elif frame_index % 4:  # A segment's first frame is also the last frame of the previous segment.
                    frame[:] = list(COLOURS.values())[colour_index]
            Image.fromarray(frame).save(path)
        shared = {"video": tuple(paths), "spans": [(2.0 * segment_index, 2.0 * segment_index + 2)]}
        questions += [
            Question(question="Which colour flashes?", options=list(COLOURS), answer="AB"[colour_index], **shared),
            Question(question="A colour flashes.", **shared),
        ]
    return questions


def build_vocabulary(colour_question, time_question):
    """Return the phrases and completions to add as single tokens, which keeps the sequences short."""
    texts = [
        append_options(colour_question.question, colour_question.options),
        GROUNDING_TEMPLATE.format(time_question.question),
    ]
    texts += [DIRECT_ANSWER_INSTRUCTION, prompts.format_first_pass_prompt(colour_question, (0, 8), 1).split("\n")[-1]]
    for question in (colour_question, time_question):
        texts += [prompts.format_review_prompt(question, []).split("\n")[-1]]
    texts += [prompts.format_review_prompt(time_question, [segment]).split("\n")[0] for segment in SEGMENTS]
    texts += [f"<time_interval>{text}</time_interval>" for text in SEGMENT_TEXTS]
    return [*texts, *(f"<answer>{answer}</answer>" for answer in (*SEGMENT_TEXTS, *"AB")), "user\n", "assistant\n"]


def complete_task(revisor, task, text):
    """Send `text` to a generation task that requests exactly one completion, and return the task's result."""
    next(task)
    try:
        task.send(Completion(revisor.backbone.prompt_builder.encode(text), text, True, torch.zeros(0)))
    except StopIteration as stop:
        return stop.value
    raise ValueError(f"Expected the task to finish after text={text!r}, but it requested another completion.")


def generate_random_rollout(revisor, frame_sampler, question, rng):
    """Return a rollout whose completions have a valid format and random content."""
    answer = rng.choice(SEGMENT_TEXTS if question.is_grounding else "AB")
    prompt = revisor.build_first_prompt(frame_sampler, question)
    first_pass_task = revisor.run_first_pass(frame_sampler, prompt, TokenSampler(revisor.backbone))
    transcript = complete_task(revisor, first_pass_task, f"<time_interval>{rng.choice(SEGMENT_TEXTS)}</time_interval>")
    review_task = revisor.run_review_passes(frame_sampler, question, transcript)
    return complete_task(revisor, review_task, f"<answer>{answer}</answer>")


def center_vision_features(revisor):
    """Shift the features of a blank frame to zero, because a random tower maps all frames to similar features."""
    runner, blank_frames = revisor.backbone, torch.full((2, 3, 56, 56), 15, dtype=torch.uint8)
    (output,) = runner.adapter.encode_units(
        runner.model, Plan.from_video(read_video(blank_frames)), [[0, 1]], runner.device
    )
    last_layer = runner.model.model.visual.merger.mlp[-1]
    last_layer.bias.data -= output["features"].detach().mean((0, 1))


def fit_output_layer(revisor, questions, rng):
    """Fit the output layer to completions with random content.

    Fitting all layers would train the model to ignore the frames, and GRPO barely recovers from that.
    """
    runner, model = revisor.backbone, revisor.backbone.model
    examples = []
    for question in questions * 4:
        frame_sampler = revisor.open_video(question.video, SamplingConfig())
        result = generate_random_rollout(revisor, frame_sampler, question, rng)
        examples.append((result.transcript.prompt, result.transcript.generated))
        if question.options:
            plan = frame_sampler.build_plan(
                frame_sampler.get_dense_requests(result.segments)[0], build_query(question)
            )
            text = format_question_prompt(question.question, question.options)
            prompt = runner.prompt_builder.build_question_prompt(plan, text, True)
            completion_ids = runner.prompt_builder.encode(f"<answer>{rng.choice('AB')}</answer>")
            examples.append((prompt + completion_ids, [True] * len(completion_ids)))
    states, targets = [], []
    with torch.no_grad():
        for prompt, is_generated in examples:
            tokens = runner.tokenize_prompt(prompt)
            completion_mask = torch.tensor([False] * (len(prompt) - len(is_generated)) + [*is_generated])
            vision_inputs = runner.adapter.build_feature_inputs(runner.get_vision_features(tokens, 0, len(tokens)))
            hidden = model.model(
                tokens.ids[None], position_ids=tokens.position_ids, **vision_inputs
            ).last_hidden_state[0]
            states.append(hidden[:-1][completion_mask[1:]])
            targets.append(tokens.ids[completion_mask])
    states, targets = torch.cat(states), torch.cat(targets)
    optimizer = torch.optim.Adam(model.lm_head.parameters(), 3e-2)
    for _ in range(100):
        torch.nn.functional.cross_entropy(model.lm_head(states), targets).backward()
        optimizer.step()
        optimizer.zero_grad()


def evaluate_policy(revisor, questions):
    """Return the mean metrics of greedy answers. The reward uses the paper's weights, whatever training used."""
    rows = []
    for question in questions:
        result = revisor.answer(question.video, question.question, question.options, greedy=True)
        frame_sampler = revisor.open_video(question.video, SamplingConfig())
        (rewards,) = compute_group_rewards(revisor.backbone, frame_sampler, question, [result])
        reward = 0.6 * rewards["answer"] + 0.3 * rewards["sufficiency"]
        rows.append((reward, compute_iou(result.segment, question.spans), rewards["answer"]))
    return dict(zip(("reward", "iou", "accuracy"), np.mean(rows, 0).round(3).tolist(), strict=True))


def run_experiment(directory, seed, sufficiency_weight, step_count, learning_rate):
    train_questions = create_questions(directory / "train", 32, np.random.default_rng(0))
    test_questions = create_questions(directory / "test", 48, np.random.default_rng(1))
    test_questions = [question for question in test_questions if question.options]
    processor = build_tiny_processor("qwen2_vl", build_vocabulary(*train_questions[:2]))
    # A one-layer model uses distant context poorly, so the instruction is repeated before each completion.
    processor.chat_template += "{{ messages[-1].content[-1].text.split('\\n')[-1] }}"
    processor.video_processor.size["longest_edge"] = 57 * 57
    text = {"initializer_range": 0.1, "num_hidden_layers": 1}
    vision = {"embed_dim": 32, "depth": 1, "initializer_range": 0.05}
    model = build_tiny_model("qwen2_vl", processor, seed, width=64, text_overrides=text, vision_overrides=vision)
    revisor = Revisor(model, processor, **REVISOR_SETTINGS)
    center_vision_features(revisor)
    fit_output_layer(revisor, train_questions, random.Random(seed))
    before = evaluate_policy(revisor, test_questions)
    config = RevisorConfig(
        str(directory / "run"),
        **REVISOR_SETTINGS,
        sufficiency_weight=sufficiency_weight,
        learning_rate=learning_rate,
        max_steps=step_count,
        max_refills=0,
        per_device_train_batch_size=32,
        gradient_accumulation_steps=1,
        gradient_checkpointing=False,
        entropy_coef=0.04,  # Without it, the policy often collapses to one letter before it uses the frames.
        seed=seed,
        save_strategy="no",
    )
    RevisorTrainer(model, config, train_questions, processing_class=processor).train()
    after = evaluate_policy(revisor, test_questions)
    return {"seed": seed, "sufficiency_weight": sufficiency_weight, "before": before, "after": after}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--sufficiency-weights", nargs="+", type=float, default=[0.3, 0.0])
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--learning-rate", type=float, default=5e-4)
    args = parser.parse_args()
    for weight in args.sufficiency_weights:
        for seed in args.seeds:
            metrics = run_experiment(args.output_directory, seed, weight, args.steps, args.learning_rate)
            print(json.dumps(metrics), flush=True)
