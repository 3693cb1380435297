"""Tiny random models and processors of every family, built from the real transformers classes."""

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

FAMILIES = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen4", "smolvlm"]
QWEN_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>"]
QWEN_TOKENS += ["<|image_pad|>", "<|video_pad|>"]
SMOL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<end_of_utterance>", "<fake_token_around_image>", "<image>"]
SMOL_TOKENS += ["<global-img>"]
CHATML = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n"
    "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
    "{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% elif part.type == 'video' %}<|vision_start|><|video_pad|><|vision_end|>"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def build_byte_tokenizer(special_tokens, words=(), **named_tokens):
    """Return a tokenizer with one token per byte and per entry of `words`. `named_tokens` sets `video_token` etc."""
    vocabulary = {symbol: index for index, symbol in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    named_tokens |= {"pad_token": special_tokens[0], "eos_token": special_tokens[2]}
    tokenizer = tf.TokenizersBackend(tokenizer_object=backend, extra_special_tokens=special_tokens, **named_tokens)
    tokenizer.add_tokens(list(words))
    return tokenizer


def build_tiny_processor(family, words=()):
    if family == "smolvlm":
        from transformers.models.smolvlm.processing_smolvlm import DEFAULT_CHAT_TEMPLATE

        sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
        return tf.SmolVLMProcessor(
            tf.SmolVLMImageProcessor(do_image_splitting=False, **sizes),
            build_byte_tokenizer(SMOL_TOKENS, words),
            tf.SmolVLMVideoProcessor(num_frames=64, fps=1, **sizes),
            image_seq_len=4,
            chat_template=DEFAULT_CHAT_TEMPLATE,
        )
    if family.startswith("qwen2"):
        processor_class = tf.Qwen2VLProcessor if family == "qwen2_vl" else tf.Qwen2_5_VLProcessor
        video_processor = tf.Qwen2VLVideoProcessor(size={"shortest_edge": 28 * 28, "longest_edge": 84 * 84})
    else:
        processor_class = tf.Qwen3VLProcessor
        video_processor = tf.Qwen3VLVideoProcessor(size={"shortest_edge": 32 * 32, "longest_edge": 8 * 64 * 96})
    image_size = {"shortest_edge": 32 * 32, "longest_edge": 64 * 64}
    image_processor = tf.Qwen2VLImageProcessor(patch_size=video_processor.patch_size, size=image_size)
    tokenizer = build_byte_tokenizer(QWEN_TOKENS, words)
    return processor_class(image_processor, tokenizer, video_processor, chat_template=CHATML)


def build_real_size_processor(family):
    """Return a processor with the released models' pixel limits and sampling, and a byte-level tokenizer."""
    is_qwen2 = family.startswith("qwen2")
    image_pixels, video_pixels = ((3136, 12_845_056),) * 2 if is_qwen2 else ((65_536, 16_777_216), (4096, 25_165_824))
    image, video = ({"shortest_edge": low, "longest_edge": high} for low, high in (image_pixels, video_pixels))
    common = {} if is_qwen2 else {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    video_class = tf.Qwen2VLVideoProcessor if is_qwen2 else tf.Qwen3VLVideoProcessor
    processor_class = {"qwen2_vl": tf.Qwen2VLProcessor, "qwen2_5_vl": tf.Qwen2_5_VLProcessor}.get(family)
    tokenizer = build_byte_tokenizer(QWEN_TOKENS, image_token="<|image_pad|>", video_token="<|video_pad|>")
    components = tf.Qwen2VLImageProcessor(size=image, **common), tokenizer, video_class(size=video, **common)
    return (processor_class or tf.Qwen3VLProcessor)(*components, chat_template=CHATML)


def build_text_config(tokenizer, width=32):
    return {
        "vocab_size": len(tokenizer),
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_hidden_layers": 2,
        "num_attention_heads": width // 16,
        "num_key_value_heads": 1,
        "initializer_range": 0.2,  # Large, so that the frames measurably affect the logits.
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
    }


def build_tiny_config(family, tokenizer, width=32, text_overrides=None, vision_overrides=None):
    get_token_id, text = tokenizer.convert_tokens_to_ids, build_text_config(tokenizer, width)
    if family == "smolvlm":
        vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        return tf.SmolVLMConfig(
            text_config=text | {"model_type": "llama", "max_position_embeddings": 8192},
            vision_config=vision | {"image_size": 32, "patch_size": 8},
            scale_factor=2,
            image_token_id=get_token_id("<image>"),
            pad_token_id=tokenizer.pad_token_id,
        )
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 10_000.0, "mrope_section": [2, 3, 3]}
    vision = {"depth": 2, "num_heads": 2, "hidden_size": 16, "intermediate_size": 16, "out_hidden_size": width}
    if family == "qwen2_vl":
        vision = {"depth": 2, "num_heads": 2, "embed_dim": 16, "hidden_size": width}
    if family == "qwen2_5_vl":
        vision |= {"fullatt_block_indexes": [1], "tokens_per_second": 2}
    if family.startswith(("qwen3", "qwen4")):
        text["head_dim"] = 16
        vision["num_position_embeddings"] = 16
    if family.startswith("qwen3_vl"):
        vision["deepstack_visual_indexes"] = [0]
    if family == "qwen3_vl_moe":
        text |= {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    if family in ("qwen3_5", "qwen4"):
        text["rope_parameters"]["partial_rotary_factor"] = 1.0
        text |= {"layer_types": ["linear_attention", "full_attention"] * 2, "num_hidden_layers": 4}
        text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
        text |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
    if family == "qwen4":
        # indexer_budget is far below the prompt length, so that the attention is sparse.
        text |= {"hc_count": 2, "hc_lowrank": 4, "indexer_n_heads": 16, "indexer_head_dim": 16, "indexer_budget": 32}
    return tf.AutoConfig.for_model(
        family,
        text_config=text | (text_overrides or {}),
        vision_config=vision | {"initializer_range": 0.2} | (vision_overrides or {}),
        image_token_id=get_token_id("<|image_pad|>"),
        video_token_id=get_token_id("<|video_pad|>"),
        vision_start_token_id=get_token_id("<|vision_start|>"),
        vision_end_token_id=get_token_id("<|vision_end|>"),
    )


def build_tiny_model(family, processor, seed=0, **config_kwargs):
    torch.manual_seed(seed)
    config = build_tiny_config(family, processor.tokenizer, **config_kwargs)
    return tf.AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()


def save_tiny_encoder(directory):
    """Save a random CLIP with 16-dimensional features, and return its directory."""
    torch.manual_seed(0)
    tokenizer = build_byte_tokenizer(["<pad>", "<start>", "<end>"])
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = tf.CLIPConfig(
        text_config=tower | {"vocab_size": len(tokenizer), "bos_token_id": 1, "eos_token_id": 2},
        vision_config=tower | {"image_size": 16, "patch_size": 8},
        projection_dim=16,
    )
    for component in (tf.CLIPModel(config), tokenizer, tf.CLIPImageProcessor(size=16, crop_size=16)):
        component.save_pretrained(directory)
    return str(directory)
