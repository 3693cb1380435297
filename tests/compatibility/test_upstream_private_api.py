"""One test for each private upstream name that the package uses, which fails if the library changes it."""

import inspect

import pytest
import torch
import transformers as tf
from tiny_models import build_tiny_model

from framerepeat_hf.utils.compat import (
    PRIVATE_METHODS,
    get_encoded_cell,
    set_attention_implementation,
    use_one_gpu_per_process,
)


@pytest.mark.parametrize("name", PRIVATE_METHODS)
def test_private_method_signature_is_unchanged(name):
    library, class_name, method = name.split(".")
    function = getattr(getattr(pytest.importorskip(library), class_name), method)
    assert tuple(inspect.signature(function).parameters)[1:] == PRIVATE_METHODS[name]


def test_attn_implementation_attribute_selects_attention_function(qwen):
    model, layer_indices = build_tiny_model("qwen2_5_vl", qwen[1]), []

    def record_attention_call(module, query, *_, **__):
        layer_indices.append(module.layer_idx)
        return query.transpose(1, 2), None

    tf.AttentionInterface.register("recording", record_attention_call)
    assert set_attention_implementation(model.config.get_text_config(), "recording") == "sdpa"
    model(torch.tensor([[1, 2, 3]]))
    assert layer_indices == [0, 1]


def test_n_gpu_attribute_scales_train_batch_size(tmp_path):
    args = tf.TrainingArguments(tmp_path, per_device_train_batch_size=3, use_cpu=True)
    args._n_gpu = 4
    assert args.train_batch_size == 12
    use_one_gpu_per_process(args)
    assert (args.n_gpu, args.train_batch_size) == (1, 3)


def test_datasets_stores_video_cell_in_hf_encoded():
    # Decoding needs torchcodec, which is not a test dependency.
    assert "._hf_encoded = " in inspect.getsource(pytest.importorskip("datasets").Video.decode_example)
    assert get_encoded_cell("clip.mp4") == "clip.mp4"


def test_grpo_trainer_increments_step_attribute():
    assert "self._step += 1" in inspect.getsource(pytest.importorskip("trl").GRPOTrainer)
