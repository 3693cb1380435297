"""The baseline of published frame selectors: open_clip's CLIP L/14 at 1 fps, with frames ranked by cosine."""

from functools import cache
from itertools import batched, islice

import av
import open_clip
import torch
from measure import WORK_DIRECTORY, time_call
from torchvision.transforms.functional import to_pil_image
from tqdm.auto import tqdm

from framerepeat_hf import read_video

MODEL_NAME = "ViT-L-14-quickgelu"
TIMED_FRAME_COUNT, FRAMES_PER_SHARD = 16, 120
BATCH_SIZE = 2  # The fastest of 1 to 16 on two Zen 3 cores.


@cache
def _load_model(dtype):
    model, transform = open_clip.create_model_from_pretrained(MODEL_NAME, "openai")
    return model.to(dtype).eval().requires_grad_(False), transform


def _encode_images(images, dtype=torch.float32):
    model, transform = _load_model(dtype)
    return model.encode_image(torch.stack([transform(image) for image in images]).to(dtype), normalize=True).float()


def measure_seconds_per_frame(path):
    """Return the fp32 encoding time per frame, including preprocessing and excluding decoding."""
    frames = read_video(path, TIMED_FRAME_COUNT, size=(336, 616)).frames
    _encode_images([to_pil_image(frames[0])])
    batches = frames.split(BATCH_SIZE)
    return time_call(lambda: [_encode_images(map(to_pil_image, batch)) for batch in batches]) / TIMED_FRAME_COUNT


def _decode_at_1_fps(path, timestamp):
    with av.open(path) as container:
        container.seek(timestamp * av.time_base)
        for frame in container.decode(video=0):
            if frame.time >= timestamp:
                timestamp += 1
                yield frame.to_image()


def load_or_compute_features(path, duration):
    """Return one feature per second. They are computed in bf16 and cached, because fp32 only runs at real time."""
    shards = []
    for start in tqdm(range(0, int(duration), FRAMES_PER_SHARD), "Baseline features", disable=None):
        shard_path = WORK_DIRECTORY / f"recipe-{path.stem}-{start}.pt"
        if not shard_path.exists():
            images = islice(_decode_at_1_fps(path, start), FRAMES_PER_SHARD)
            features = [_encode_images(batch, torch.bfloat16) for batch in batched(images, BATCH_SIZE)]
            torch.save(torch.cat(features), WORK_DIRECTORY / "recipe.pt")
            WORK_DIRECTORY.joinpath("recipe.pt").replace(shard_path)
        shards.append(torch.load(shard_path))
    return torch.cat(shards)


def rank_timestamps(frame_features, question):
    """Return every whole-second timestamp, in descending order of similarity to `question`."""
    text_feature = _load_model(torch.float32)[0].encode_text(open_clip.get_tokenizer(MODEL_NAME)([question]))[0]
    return (frame_features @ text_feature).argsort(descending=True).tolist()
