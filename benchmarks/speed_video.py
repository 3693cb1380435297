"""Time video decoding, against qwen-vl-utils with torchcodec."""

import qwen_vl_utils
from measure import build_messages, create_video, format_peak_memory, print_row, profile_call_in_fork, time_call_pair
from torchcodec.decoders import VideoDecoder

from framerepeat_hf import process_vision_info, read_video

RESIZE = {"resized_height": 336, "resized_width": 616}
HEVC, VP9 = "libx265 -preset ultrafast", "libvpx-vp9 -deadline realtime -cpu-used 8"


def compare_readers(name, path, **sampling_kwargs):
    messages = build_messages(path, **sampling_kwargs)

    def read_frame_indices(reader):
        return list(map(int, reader(messages, return_video_metadata=True)[1][0][1]["frames_indices"]))

    indices, seconds, peak_bytes = profile_call_in_fork(lambda: read_frame_indices(process_vision_info))
    expected_indices, baseline_seconds, baseline_peak_bytes = profile_call_in_fork(
        lambda: read_frame_indices(qwen_vl_utils.process_vision_info)
    )
    assert indices == expected_indices or "keyframes" in sampling_kwargs
    note = format_peak_memory(peak_bytes, baseline_peak_bytes)
    print_row(f"`process_vision_info`: {name}", seconds, "qwen-vl-utils", baseline_seconds, note)


def main():
    minute, ten_minutes = create_video("1min.mp4", loops=3), create_video("10min.mp4", loops=30)
    compare_readers("128 frames, 1 min, 720p H.264", minute, nframes=128, **RESIZE)
    compare_readers("128 frames, 10 min", ten_minutes, nframes=128, **RESIZE)
    compare_readers("128 frames, 10 min, nearby keyframes", ten_minutes, nframes=128, keyframes=True, **RESIZE)
    compare_readers("128 frames, 1 min, default size", minute, nframes=128)
    compare_readers("4 frames, 2 s", create_video("2s.mp4", seconds=2))
    compare_readers("16 frames, 8 s, 4K", create_video("4k.mp4", "3840x2160", seconds=2, loops=4))
    compare_readers("40 frames, 20 s, portrait", create_video("portrait.mp4", "720x1280", seconds=4, loops=5))
    compare_readers("40 frames, 20 s, HEVC", create_video("hevc.mp4", codec=HEVC, seconds=4, loops=5))
    compare_readers("40 frames, 20 s, VP9", create_video("vp9.webm", codec=VP9, seconds=4, loops=5))
    compare_readers("768 frames, 2 h, 360p", create_video("2h.mp4", "640x360", loops=360))

    hour, indices = create_video("1h.mp4", loops=180), read_video(minute, 32).indices
    seconds, baseline_seconds = time_call_pair(
        lambda: read_video(minute, 32), lambda: VideoDecoder(minute, num_ffmpeg_threads=0).get_frames_at(indices), 2
    )
    print_row("`read_video`: 32 full-size frames, 1 min", seconds, "torchcodec", baseline_seconds)
    seconds, baseline_seconds = time_call_pair(
        lambda: read_video(hour, fps=2, start=1825, end=1835), lambda: read_video(minute, fps=2, start=25, end=35), 3
    )
    print_row("`read_video`: 10 s from the middle of 1 h", seconds, "`read_video`, from 1 min", baseline_seconds)
