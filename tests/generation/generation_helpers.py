from dataclasses import replace

from framerepeat_hf import read_video
from framerepeat_hf.generation.prompt import build_user_turn
from framerepeat_hf.plan import Plan


def build_prompt(backbone, frames, question="What happens?", **plan_fields):
    return backbone.prompt_builder.build_chat_prompt(
        [build_user_turn(replace(Plan.from_video(read_video(frames)), **plan_fields), question)]
    )


def generate_reference_ids(model, inputs, sampler, max_new_tokens, **settings):
    output = model.generate(
        **inputs, max_new_tokens=max_new_tokens, suppress_tokens=sampler.suppressed_token_ids, **settings
    )
    return [
        token for token in output[0, inputs["input_ids"].shape[1] :].tolist() if token not in sampler.eos_token_ids
    ]


def record_input_shapes(model):
    shapes = []
    hook = model.model.register_forward_pre_hook(
        lambda _, args, kwargs: shapes.append(kwargs["input_ids"].shape), with_kwargs=True
    )
    return shapes, hook
