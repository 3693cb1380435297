import copy
import warnings
from dataclasses import replace

import pytest
import torch

pytest.importorskip("trl")

from framerepeat_hf import Revisor, RevisorConfig, RevisorTrainer
from framerepeat_hf.revisor.trainer import language_lora


def make_trainer(model, processor, questions, directory, lora=None, **settings):
    defaults = {"num_generations": 4, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 1}
    defaults |= {"max_trace_tokens": 4, "sparse_frames": 4, "dense_frames": 2, "max_steps": 2, "max_refills": 1}
    defaults |= {"learning_rate": 1e-2, "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}
    args = RevisorConfig(str(directory), **defaults | settings)
    return RevisorTrainer(copy.deepcopy(model), args, questions, processing_class=processor, peft_config=lora)


def test_default_config_is_dapo_without_kl(tmp_path):
    args = RevisorConfig(str(tmp_path))
    assert (args.loss_type, args.epsilon_high, args.beta, args.num_generations, args.learning_rate) == (
        "dapo",
        0.28,
        0,
        8,
        1e-6,
    )
    assert args.reward_weights == [0.6, 0.3, 0.1]


def test_loss_uses_generated_tokens_and_frames_of_both_passes(model, base_processor, question_file, tmp_path):
    trainer = make_trainer(model, base_processor, question_file, tmp_path, num_generations=2, max_refills=0)
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    batch = trainer._generate_and_score_completions([{"prompt": index} for index in "0011"])
    batch["advantages"] = torch.tensor([1.0, -1, 1, -1])
    outputs, original = [], trainer._get_per_token_logps_and_entropies

    def record_log_probs(*args, **kwargs):
        outputs.append(original(*args, **kwargs))
        outputs[-1][0].retain_grad()
        return outputs[-1]

    trainer._get_per_token_logps_and_entropies = record_log_probs
    trainer.compute_loss(trainer.model, batch).backward()
    log_probs, generated = outputs[0][0], (batch["tool_mask"] * batch["completion_mask"]).bool()
    assert torch.equal(log_probs.grad != 0, generated)
    assert (
        generated.sum(1).max() <= 2 * (4 + 1)
        and not generated[batch["completion_ids"] == trainer.revisor.backbone.adapter.placeholder_id].any()
    )

    prompt, last = batch["images"][2], int(generated[2].nonzero()[-1])
    token_index = int(batch["prompt_mask"][2].sum()) + last
    sampling_log_prob = trainer.revisor.backbone.compute_log_prob(
        replace(prompt, ids=prompt.ids[:token_index]), prompt.ids[token_index : token_index + 1]
    )
    assert log_probs[2, last].item() == pytest.approx(sampling_log_prob, abs=1e-3)

    for plan_index in range(2):
        plans = list(prompt.plans)
        plans[plan_index] = replace(
            plans[plan_index], video=replace(plans[plan_index].video, frames=255 - plans[plan_index].video.frames)
        )
        batch["images"][2] = replace(prompt, plans=tuple(plans))
        trainer.compute_loss(trainer.model, batch)
        assert abs(outputs[-1][0][2, last] - log_probs[2, last]) > 1e-4
        assert torch.allclose(outputs[-1][0][2, 0], log_probs[2, 0]) == (plan_index == 1)


def test_training_prompt_matches_inference_prompt(qwen, question_file, tmp_path):
    trainer = make_trainer(*qwen, question_file, tmp_path, temperature=1e-4)
    question = trainer.questions[0]
    training_prompt = trainer.sample_rollouts(question, 1, seed=0)[0].result.transcript.prompt
    inference_result = Revisor(*qwen, trainer.args.revisor_settings).answer(
        question.video, question.question, question.options
    )
    assert training_prompt.ids == inference_result.transcript.prompt.ids
    assert [plan.video.digests for plan in training_prompt.plans] == [
        plan.video.digests for plan in inference_result.transcript.prompt.plans
    ]


def test_equal_reward_groups_are_resampled_up_to_max_refills(qwen, question_file, tmp_path):
    trainer = make_trainer(
        *qwen,
        question_file,
        tmp_path,
        temperature=1e-4,
        max_refills=2,
        max_steps=1,
        num_generations=2,
        per_device_train_batch_size=2,
    )
    trainer.train()
    assert trainer.state.log_history[0]["refills"] == 2


def test_resumed_lora_training_matches_uninterrupted_training(qwen, question_file, tmp_path):
    def train_lora_weights(checkpoint):
        trainer = make_trainer(
            *qwen, question_file, tmp_path, language_lora(2), max_steps=3, save_strategy="steps", save_steps=1
        )
        trainer.train(resume_from_checkpoint=checkpoint)
        return {name: weight for name, weight in trainer.model.named_parameters() if weight.requires_grad}

    expected = train_lora_weights(None)
    assert all("lora_" in name and "language_model" in name for name in expected)
    assert any(weight.any() for name, weight in expected.items() if "lora_B" in name)
    torch.testing.assert_close(train_lora_weights(str(tmp_path / "checkpoint-1")), expected)


def test_trainer_uses_one_gpu_when_several_are_visible(qwen, question_file, tmp_path):
    args = RevisorConfig(str(tmp_path))
    args._n_gpu = 4  # The value that TrainingArguments sets on a machine with four GPUs.
    trainer = RevisorTrainer(copy.deepcopy(qwen[0]), args, question_file, processing_class=qwen[1])
    assert trainer.args.train_batch_size == args.per_device_train_batch_size


@pytest.mark.parametrize(
    ("environment", "name"),
    [
        ({"ACCELERATE_USE_FSDP": "true"}, "FSDP"),
        ({"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_ZERO_STAGE": "3"}, "ZeRO-3"),
    ],
)
def test_trainer_rejects_sharding_before_loading_model(question_file, tmp_path, monkeypatch, environment, name):
    args = RevisorConfig(str(tmp_path))
    for variable, value in environment.items():
        monkeypatch.setenv(variable, value)
    with pytest.raises(ValueError, match=f"RevisorTrainer cannot train with {name}"):
        RevisorTrainer(str(tmp_path / "no-model"), args, question_file)


def test_language_lora_trains_all_language_model_projections(family, model, base_processor, question_file, tmp_path):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*target_parameters.*")
        trainer = make_trainer(model, base_processor, question_file, tmp_path, language_lora(2))
    decoder = trainer.model.get_decoder()
    for name, weight in decoder.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.1)
    decoder(input_ids=torch.arange(40)[None]).last_hidden_state[..., 0].sum().backward()
    assert all(weight.grad.any() for weight in trainer.model.parameters() if weight.requires_grad)
    original, merged = model.state_dict(), trainer.model.merge_and_unload().state_dict()
    changed = {name for name in original if not torch.equal(original[name], merged[name])}
    decoder_weights = {id(weight) for weight in model.get_decoder().parameters() if weight.ndim > 1}
    names = {name for name, weight in model.named_parameters() if id(weight) in decoder_weights}
    excluded = ("embed_tokens", "conv1d", "mlp.gate.", "hyper_connection", "indexer")
    assert changed == {name for name in names if not any(part in name for part in excluded)}


def test_checkpoint_omits_hub_token(qwen, question_file, tmp_path):
    trainer = make_trainer(*qwen, question_file, tmp_path / "run", hub_token="hf_secret")
    trainer.save_model()
    assert not any(b"hf_secret" in file.read_bytes() for file in (tmp_path / "run").iterdir())
    assert copy.copy(trainer.args).hub_token == copy.deepcopy(trainer.args).hub_token == "hf_secret"
