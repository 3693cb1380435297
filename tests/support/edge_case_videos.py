"""Small video files that cover decoding edge cases, with their expected frames. Requires the ffmpeg command."""

import struct
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import numpy as np
from indexed_videos import draw_frame
from random_videos import run_ffmpeg

WIDTH, HEIGHT = 160, 96
FPS = Fraction(25)
FRAME_COUNT = 100

H264 = "-c:v libx264 -pix_fmt yuv420p -crf 18 -g 25 -sc_threshold 0 -bf 3 -b_strategy 0"
HEVC = "-c:v libx265 -tag:v hvc1 -x265-params log-level=none:pools=none:keyint=25"
AV1_ENCODERS = {"libaom-av1": "-cpu-used 8", "libsvtav1": "", "librav1e": "-speed 10"}


@dataclass(frozen=True)
class EdgeCaseVideo:
    """A file and its expected frames. Empty `indices` mean that the reader must reject it."""

    path: Path
    description: str
    indices: Sequence[int] = ()
    fps: Fraction = FPS
    size: tuple[int, int] = (WIDTH, HEIGHT)

    @property
    def times(self) -> list[float]:
        """Seconds from the first displayed frame to each displayed frame."""
        return [float((index - self.indices[0]) / self.fps) for index in self.indices]


def _encode_video(
    video: EdgeCaseVideo, ffmpeg_arguments: str, *, quarter_turns: int = 0, muxer: str = ""
) -> EdgeCaseVideo:
    """Write `video`, storing its frames rotated clockwise by `quarter_turns` times 90 degrees.

    With `muxer` the output goes through a pipe, so its header cannot be filled in later.
    """
    frames = np.stack([draw_frame(index, *video.size) for index in range(video.indices[-1] + 1)])
    frames = np.rot90(frames, -quarter_turns, axes=(1, 2))
    height, width = frames.shape[1:3]
    source = f"-f rawvideo -pix_fmt rgb24 -s {width}x{height} -framerate {video.fps} -i -"
    output = f"-f {muxer} -" if muxer else video.path
    data = run_ffmpeg(source, ffmpeg_arguments, "-threads 1 -fflags +bitexact", output, stdin=frames.tobytes())
    if muxer:
        video.path.write_bytes(data)
    return video


def _set_display_rotation(path: Path, degrees: int) -> None:
    """Make an MP4's only track display rotated counterclockwise by `degrees`.

    The track header is edited directly: ffmpeg's options for this vary by version.
    """
    cos, sin = {90: (0, 1), 180: (-1, 0), 270: (0, -1)}[degrees]
    matrix = (cos << 16, -sin << 16, 0, sin << 16, cos << 16, 0, 0, 0, 1 << 30)
    data = bytearray(path.read_bytes())
    struct.pack_into(">9i", data, data.rindex(b"tkhd") + 44, *matrix)
    path.write_bytes(data)


def _write_valid_videos(output_directory: Path, temporary_directory: Path) -> list[EdgeCaseVideo]:
    videos: list[EdgeCaseVideo] = []

    def add_video(
        name: str,
        description: str,
        ffmpeg_arguments: str = H264,
        *,
        indices: Sequence[int] = range(FRAME_COUNT),
        fps: Fraction = FPS,
        size: tuple[int, int] = (WIDTH, HEIGHT),
        quarter_turns: int = 0,
        muxer: str = "",
    ) -> Path:
        video = EdgeCaseVideo(output_directory / name, description, indices, fps, size)
        videos.append(_encode_video(video, ffmpeg_arguments, quarter_turns=quarter_turns, muxer=muxer))
        return video.path

    baseline_path = add_video("h264_bframes.mp4", "H.264 with B-frames.")
    add_video(
        "h264_open_gop.mp4",
        "H.264 at 29.97 fps with open GOPs: B-frames refer across keyframes.",
        f"{H264} -g 15 -x264-params open-gop=1",
        fps=Fraction(30000, 1001),
    )
    add_video("hevc_10bit.mp4", "10-bit HEVC.", f"{HEVC} -pix_fmt yuv420p10le")
    vp9 = "-c:v libvpx-vp9 -pix_fmt yuv420p -g 25 -cpu-used 5"
    add_video("vp9.webm", "VP9 WebM: no frame count in the header.", vp9)
    add_video("vp9_live.webm", "WebM written live: no frame count, duration or index.", vp9, muxer="webm")
    add_video("h264.mkv", "H.264 Matroska: no frame count in the header.")
    encoders = run_ffmpeg("-encoders").decode().split()
    if av1 := next((name for name in AV1_ENCODERS if name in encoders), None):
        add_video("av1.mp4", "AV1.", f"-c:v {av1} {AV1_ENCODERS[av1]} -pix_fmt yuv420p -g 25")
    add_video(
        "vfr.mp4",
        "Variable frame rate: 25 fps for 2 s, 2.5 fps for 6 s, then 25 fps again.",
        f"-vf select='lt(n,50)+gte(n,200)+not(mod(n,10))' -fps_mode vfr {H264}",
        indices=[*range(50), *range(50, 200, 10), *range(200, 225)],
    )
    for degrees in (90, 180, 270):
        rotated = add_video(
            f"rotate_{degrees}.mp4",
            f"Phone clip whose display matrix rotates it {degrees} degrees counterclockwise.",
            size=(WIDTH, HEIGHT) if degrees == 180 else (HEIGHT, WIDTH),
            quarter_turns=degrees // 90,
        )
        _set_display_rotation(rotated, degrees)
    add_video("start_offset.ts", "MPEG-TS whose clock starts past 10 s.", f"{H264} -output_ts_offset 10")
    add_video("fragmented.mp4", "Fragmented MP4.", f"{H264} -movflags frag_keyframe+empty_moov")
    add_video("mpeg4_bframes.avi", "MPEG-4 Part 2 AVI with B-frames.", "-c:v mpeg4 -q:v 3 -bf 2 -g 25")
    add_video("animated.gif", "Animated GIF.", "-pix_fmt gray", indices=range(40), fps=Fraction(10))
    add_video("odd_size.mp4", "161x97 H.264 4:4:4.", f"{H264} -pix_fmt yuv444p", size=(161, 97))
    add_video("grayscale.mp4", "HEVC with no chroma planes.", f"{HEVC} -pix_fmt gray")
    add_video("one_frame.mp4", "A single frame.", indices=range(1))
    add_video("three_frames.mp4", "Three frames.", indices=range(3))
    add_video("vidéo 视频 #1 100%.mp4", "Non-ASCII name with spaces, '#' and '%'.")

    trimmed_video = EdgeCaseVideo(
        output_directory / "cut_edit_list.mp4",
        "Trimmed between keyframes by stream copy: an edit list hides 15 stored frames.",
        range(40, FRAME_COUNT),
    )
    run_ffmpeg("-ss 1.6 -i", baseline_path, "-c copy", trimmed_video.path)

    cover = temporary_directory / "cover.png"
    run_ffmpeg("-f lavfi -i color=red:size=320x320 -frames:v 1", cover)
    video_with_cover = EdgeCaseVideo(
        output_directory / "audio_first_cover.mp4",
        "Streams in order: audio (1 s longer than the video), video, larger cover art.",
        range(FRAME_COUNT),
    )
    run_ffmpeg(
        "-f lavfi -i sine=duration=5:sample_rate=8000",
        *("-i", baseline_path, "-i", cover),
        "-map 0 -map 1 -map 2 -c:a aac -c:v copy -disposition:v:1 attached_pic",
        video_with_cover.path,
    )
    return [*videos, trimmed_video, video_with_cover]


def _write_invalid_videos(output_directory: Path, temporary_directory: Path) -> list[EdgeCaseVideo]:
    audio_input = "-f lavfi -i sine=duration=2:sample_rate=8000"
    run_ffmpeg(audio_input, "-c:a aac", temporary_directory / "audio.mp4")
    run_ffmpeg(
        audio_input,
        *("-i", temporary_directory / "cover.png"),
        "-map 0 -map 1 -c:a aac -c:v copy -disposition:v attached_pic",
        temporary_directory / "song.m4a",
    )
    baseline_path = output_directory / "h264_bframes.mp4"
    run_ffmpeg("-i", baseline_path, "-c copy -movflags faststart", temporary_directory / "faststart.mp4")

    def truncate_media_data(path: Path) -> bytes:
        data = path.read_bytes()
        start = data.index(b"mdat") - 4
        (size,) = struct.unpack_from(">I", data, start)
        return data[: start + size * 6 // 10]

    files = {
        "audio_only.mp4": ("Audio and no video.", (temporary_directory / "audio.mp4").read_bytes()),
        "audio_with_cover.m4a": ("Audio and cover art only.", (temporary_directory / "song.m4a").read_bytes()),
        "empty.mp4": ("An empty file.", b""),
        "text.mp4": ("A text file named .mp4.", b"This is not a video.\n" * 20),
        "truncated_no_index.mp4": ("Truncated before its index.", truncate_media_data(baseline_path)),
        "truncated_mid_stream.mp4": (
            f"The index at the front lists {FRAME_COUNT} frames, but the data stops partway.",
            truncate_media_data(temporary_directory / "faststart.mp4"),
        ),
    }
    for name, (_, data) in files.items():
        (output_directory / name).write_bytes(data)
    return [EdgeCaseVideo(output_directory / name, description) for name, (description, _) in files.items()]


def write_edge_case_videos(output_directory: Path) -> list[EdgeCaseVideo]:
    with tempfile.TemporaryDirectory() as temporary_directory:
        return _write_valid_videos(output_directory, Path(temporary_directory)) + _write_invalid_videos(
            output_directory, Path(temporary_directory)
        )
