"""Tiny random models and processors of the families with processor-only support, built from the real classes."""

import torch
import transformers as tf
from tiny_models import CHATML, QWEN_TOKENS, build_byte_tokenizer, build_text_config

OTHER_FAMILIES = [
    "qwen2_5_omni",
    "qwen3_omni_moe",
    "llava_onevision",
    "llava_next_video",
    "internvl",
    "glm4v",
    "gemma4",
]
IMAGE_SIZE = {"height": 32, "width": 32}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOWER = {"depth": 1, "num_heads": 2, "hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 32}


def build_chat_template(prefix, header, footer, image, video, assistant="assistant"):
    """Return a template that wraps each turn in `header` and `footer`. ROLE in `header` is replaced by the role."""
    role = f"{{{{ '{assistant}' if turn.role == 'assistant' else turn.role }}}}"
    return (
        f"{prefix}{{% for turn in messages %}}{header.replace('ROLE', role)}"
        "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
        f"{{% if part.type == 'image' %}}{image}{{% elif part.type == 'video' %}}{video}"
        f"{{% else %}}{{{{ part.text }}}}{{% endif %}}{{% endfor %}}{{% endif %}}{footer}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{header.replace('ROLE', assistant)}{{% endif %}}"
    )


def _build_omni_processor(family):
    named_tokens = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>", "audio_token": "<|audio_pad|>"}
    named_tokens |= {"vision_bos_token": "<|vision_start|>", "vision_eos_token": "<|vision_end|>"}
    named_tokens |= {"audio_bos_token": "<|audio_start|>", "audio_eos_token": "<|audio_end|>"}
    processor_class = tf.Qwen2_5OmniProcessor if family == "qwen2_5_omni" else tf.Qwen3OmniMoeProcessor
    patch_size = 14 if family == "qwen2_5_omni" else 16
    components = tf.Qwen2VLImageProcessor(patch_size=patch_size), tf.Qwen2VLVideoProcessor(patch_size=patch_size)
    tokenizer = build_byte_tokenizer(QWEN_TOKENS, **named_tokens)
    return processor_class(*components, tf.WhisperFeatureExtractor(), tokenizer, chat_template=CHATML)


def build_other_processor(family):
    if "omni" in family:
        return _build_omni_processor(family)
    if family == "glm4v":
        delimiters = ["<|begin_of_image|>", "<|end_of_image|>", "<|begin_of_video|>", "<|end_of_video|>"]
        tokens = ["<|endoftext|>", "<|system|>", "<|user|>", "<|assistant|>", "<|image|>", "<|video|>", *delimiters]
        image, video = "<|begin_of_image|><|image|><|end_of_image|>", "<|begin_of_video|><|video|><|end_of_video|>"
        video_processor = tf.Glm4vVideoProcessor(size={"shortest_edge": 28 * 28, "longest_edge": 24 * 56 * 84})
        template = build_chat_template("[gMASK]<sop>", "<|ROLE|>\n", "", image, video)
        return tf.Glm4vProcessor(
            tf.Glm4vImageProcessor(), build_byte_tokenizer(tokens), video_processor, chat_template=template
        )
    if family == "gemma4":
        named_tokens = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
        named_tokens |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
        template = build_chat_template("<bos>", "<|turn>ROLE\n", "<turn|>\n", "<|image|>", "<|video|>", "model")
        return tf.Gemma4Processor(
            tf.Gemma4AudioFeatureExtractor(),
            tf.Gemma4ImageProcessor(patch_size=4, pooling_kernel_size=2, max_soft_tokens=70),
            build_byte_tokenizer(["<pad>", "<|turn>", "<turn|>", "<bos>", "<|video|>"], **named_tokens),
            tf.Gemma4VideoProcessor(patch_size=4, pooling_kernel_size=2),
            chat_template=template,
        )
    if family == "internvl":
        named_tokens = {"video_token": "<video>", "start_image_token": "<img>", "end_image_token": "</img>"}
        named_tokens |= {"context_image_token": "<IMG_CONTEXT>"}
        template = build_chat_template("", "<|im_start|>ROLE\n", "<|im_end|>\n", "<IMG_CONTEXT>\n", "<video>\n")
        return tf.InternVLProcessor(
            tf.GotOcr2ImageProcessor(size=IMAGE_SIZE),
            build_byte_tokenizer(QWEN_TOKENS[:3], **named_tokens),
            tf.InternVLVideoProcessor(size=IMAGE_SIZE),
            image_seq_length=4,
            chat_template=template,
        )
    tokenizer = build_byte_tokenizer([*QWEN_TOKENS[:3], "<image>", "<video>"])
    if family == "llava_onevision":
        return tf.LlavaOnevisionProcessor(
            tf.LlavaOnevisionImageProcessor(size=IMAGE_SIZE, image_grid_pinpoints=[[32, 64]]),
            tokenizer,
            tf.LlavaOnevisionVideoProcessor(size=IMAGE_SIZE),
            num_image_tokens=16,
            vision_feature_select_strategy="full",
            chat_template=build_chat_template("", "<|im_start|>ROLE ", "<|im_end|>", "<image>\n", "<video>\n"),
        )
    sizes = {"size": {"shortest_edge": 32}, "crop_size": IMAGE_SIZE}
    return tf.LlavaNextVideoProcessor(
        tf.LlavaNextVideoVideoProcessor(**sizes),
        tf.LlavaNextImageProcessor(**sizes, image_grid_pinpoints=[[32, 64]]),
        tokenizer,
        chat_template=build_chat_template("", "ROLE: ", " ", "<image>\n", "<video>\n"),
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    )


def _build_thinker_model(family, get_token_id, text):
    audio = {"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16, "d_model": 16, "output_dim": 32}
    ids = {f"{name}_token_id": get_token_id(f"<|{name}_pad|>") for name in ("image", "video", "audio")}
    ids |= {f"{name}_token_id": get_token_id(f"<|{name}|>") for name in ("vision_start", "audio_start", "audio_end")}
    if family == "qwen2_5_omni":
        vision = QWEN_TOWER | {"fullatt_block_indexes": [0]}
        config = tf.Qwen2_5OmniThinkerConfig(audio_config=audio, vision_config=vision, text_config=text, **ids)
        return tf.Qwen2_5OmniThinkerForConditionalGeneration(config)
    audio["downsample_hidden_size"] = 4
    vision = QWEN_TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    text |= {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    config = tf.Qwen3OmniMoeThinkerConfig(audio_config=audio, vision_config=vision, text_config=text, **ids)
    return tf.Qwen3OmniMoeThinkerForConditionalGeneration(config)


def build_other_model(family, processor):
    torch.manual_seed(0)
    get_token_id, text = processor.tokenizer.convert_tokens_to_ids, build_text_config(processor.tokenizer)
    rope = {"rope_type": "default", "rope_theta": 10_000.0, "mrope_section": [2, 3, 3]}
    ids = {f"{name}_token_id": get_token_id(getattr(processor, f"{name}_token")) for name in ("image", "video")}
    if "omni" in family:
        return _build_thinker_model(family, get_token_id, text | {"rope_parameters": rope}).eval()
    if family == "glm4v":
        text["rope_parameters"], vision = rope | {"partial_rotary_factor": 1.0}, QWEN_TOWER
        for modality in ("image", "video"):
            ids[f"{modality}_start_token_id"] = get_token_id(f"<|begin_of_{modality}|>")
            ids[f"{modality}_end_token_id"] = get_token_id(f"<|end_of_{modality}|>")
    elif family == "gemma4":
        text |= {"head_dim": 16, "global_head_dim": 16, "layer_types": ["sliding_attention", "full_attention"]}
        text |= {"vocab_size_per_layer_input": text["vocab_size"], "hidden_size_per_layer_input": 4}
        vision = TOWER | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 4, "pooling_kernel_size": 2}
        vision["position_embedding_size"] = 128
    elif family == "internvl":
        text["model_type"], vision = "qwen2", TOWER | {"image_size": [32, 32], "patch_size": [8, 8]}
        del ids["video_token_id"]
    else:
        tower = "siglip_vision_model" if family == "llava_onevision" else "clip_vision_model"
        text["model_type"], vision = "llama", TOWER | {"model_type": tower, "image_size": 32, "patch_size": 8}
        ids = {name.replace("_id", "_index"): value for name, value in ids.items()}
    config = tf.AutoConfig.for_model(family, text_config=text, vision_config=vision, **ids)
    return tf.AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()
