"""Input builders and uncached reference computations that several test files share."""

import re

import torch
from indexed_videos import read_indices

from framerepeat_hf.scoring.query_classifier import QueryType


def create_random_frames(count=8, height=60, width=90, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(256, (count, 3, height, width), dtype=torch.uint8, generator=generator)


def build_conversation(video, question="What happens?", **sampling_kwargs):
    content = [{"type": "video", "video": video, **sampling_kwargs}, {"type": "text", "text": question}]
    return [{"role": "user", "content": content}]


def render_prompt(processor, messages):
    return processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)


def tokenize_chat(processor, messages, **kwargs):
    return processor.apply_chat_template(
        messages, tokenize=True, add_generation_prompt=True, return_dict=True, return_tensors="pt", **kwargs
    )


def count_server_tokens(base_processor, body):
    """Return the token count of the request `body` on a server that uses `base_processor`."""
    return tokenize_chat(base_processor, body["messages"])["input_ids"].shape[1]


def build_ranking_scorer(*top_indices):
    """Return a scorer function that ranks the frames at `top_indices` first, in that order."""

    def score_video(video, question):
        ranks = [top_indices.index(index) if index in top_indices else len(top_indices) for index in range(len(video))]
        return [-rank for rank in ranks]

    return score_video


def classify_by_keyword(query, scorer_config=None, weights=None):
    """Classify `query` by regex. Replaces `classify_query`, whose encoder requires a download."""
    if re.search("summar|sum up|describe the video", query.question, re.IGNORECASE):
        return QueryType.WHOLE_VIDEO
    return QueryType.ORDER if re.search("first|order|before or after", query.question) else QueryType.MOMENT


def build_base_inputs(base_processor, frames, order=None, question="What happens?", answer="", fps=2.0):
    """Return the base processor's output for `frames[order]`, without resampling. Only SmolVLM resizes them."""
    order = list(range(len(frames)) if order is None else order)
    metadata = {"fps": fps, "frames_indices": order, "total_num_frames": len(order), "duration": len(frames) / fps}
    return base_processor(
        text=[render_prompt(base_processor, build_conversation("video", question)) + answer],
        videos=[[frames[order]]],
        video_metadata=[metadata],
        do_sample_frames=False,
        do_resize="Smol" in type(base_processor).__name__,
        return_tensors="pt",
    )


def create_aligned_frames(base_processor, count=8, seed=0):
    """Return random frames whose size is a multiple of the merged patch size, so that no resizing occurs."""
    factor = getattr(base_processor.video_processor, "patch_size", 16) * 2
    return create_random_frames(count, 2 * factor, 3 * factor, seed)


@torch.no_grad()
def compute_reference_log_prob(model, base_processor, frames, order, answer, question="What happens?"):
    inputs = build_base_inputs(base_processor, frames, order, question, answer)
    answer_length = len(base_processor.tokenizer.encode(answer, add_special_tokens=False))
    log_probs = model(**inputs).logits[0, -answer_length - 1 : -1].log_softmax(-1)
    return log_probs.gather(1, inputs["input_ids"][0, -answer_length:, None]).sum().item()


def generate_greedily(model, base_processor, inputs, max_new_tokens):
    """Return the new token ids. Random models can emit vision placeholders, which sessions suppress."""
    token_ids = [
        base_processor.image_token_id,
        getattr(base_processor, "video_token_id", base_processor.image_token_id),
    ]
    output = model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False, suppress_tokens=token_ids)
    return output[0, inputs["input_ids"].shape[1] :]


def assert_same_inputs(actual, expected):
    assert set(actual) == set(expected)
    for name in expected:
        assert actual[name].dtype == expected[name].dtype, name
        assert torch.equal(actual[name], expected[name]), name


class KeywordScorer:
    """Scores a frame of an indexed video 1 if a keyword in the question maps to its index, and 0 otherwise."""

    def __init__(self, **indices_by_keyword):
        self.indices_by_keyword, self.scored_count = indices_by_keyword, 0

    def __call__(self, video, question):
        self.scored_count += len(video)
        matches = [indices for keyword, indices in self.indices_by_keyword.items() if keyword in question]
        relevant_indices = set().union(*matches)
        return [float(index in relevant_indices) for index in read_indices(video.frames)]
