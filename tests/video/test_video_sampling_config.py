"""The video keys of a message select the same frames and sizes as in qwen-vl-utils."""

import pytest
import qwen_vl_utils
import torch
from helpers import build_conversation
from indexed_videos import draw_frame, read_indices
from PIL import Image
from qwen_vl_utils import vision_process

from framerepeat_hf import process_vision_info


@pytest.mark.parametrize(
    "sampling_arguments",
    [
        {},
        {"nframes": 7},
        {"fps": 0.7},
        {"fps": 5, "max_frames": 11},
        {"fps": 0.1, "min_frames": 7},
        {"video_start": 2.05, "video_end": 7.3},
        {"max_pixels": 110_000, "min_pixels": 3136},
        {"total_pixels": 20_000, "min_pixels": 3136},
        {"resized_height": 100, "resized_width": 200},
    ],
)
@pytest.mark.parametrize("patch_size", [14, 16])
def test_frame_sampling_matches_qwen_vl_utils(clip, sampling_arguments, patch_size):
    first_index, last_index, total_frames = vision_process.calculate_video_frame_range(sampling_arguments, 100, 10)
    count = vision_process.smart_nframes(sampling_arguments, total_frames, 10)
    indices = torch.linspace(first_index, last_index, count).round().long().tolist()
    messages = build_conversation(clip, **sampling_arguments)
    _, [(frames, metadata)], video_kwargs = process_vision_info(messages, True, True, patch_size)
    assert read_indices(frames) == metadata["frames_indices"] == indices
    assert (metadata["fps"], metadata["total_num_frames"]) == (10, total_frames)
    assert video_kwargs == {"do_sample_frames": False}
    assert process_vision_info(messages, True)[2]["fps"] == [count / total_frames * 10]
    assert frames.dtype == torch.float32
    assert frames.shape[2] % (2 * patch_size) == frames.shape[3] % (2 * patch_size) == 0


@pytest.mark.parametrize("sampling_arguments", [{}, {"sample_fps": 1}, {"total_pixels": 40_000, "min_pixels": 3136}])
def test_frame_list_and_image_shapes_match_qwen_vl_utils(sampling_arguments):
    images = [Image.fromarray(draw_frame(index, 333, 200)) for index in range(5)]
    messages = build_conversation(images, **sampling_arguments)
    messages[0]["content"].append({"type": "image", "image": images[0]})
    actual = process_vision_info(messages, True)
    expected = qwen_vl_utils.process_vision_info(messages, True)
    assert actual[0] == expected[0]
    assert actual[1][0].shape == expected[1][0].shape
    assert read_indices(actual[1][0]) == read_indices(expected[1][0]) == [0, 1, 2, 3, 4, 4]
    assert actual[2] == expected[2]


def test_process_vision_info_handles_text_only_and_short_ranges(clip):
    assert process_vision_info([{"role": "user", "content": "Hello"}]) == (None, None)
    _, [frames] = process_vision_info(build_conversation(clip, nframes=64, video_end=0.2))
    assert read_indices(frames) == [0, 1, 2]
