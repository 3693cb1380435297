"""Seeded random videos, and a comparison of the reader with FFmpeg. Requires the ffmpeg command."""

import contextlib
import random
import subprocess
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from framerepeat_hf.video import VideoError, open_video, read_video

WIDTH, HEIGHT = 64, 48
X265 = "libx265 -preset ultrafast -x265-params log-level=none:pools=none:frame-threads=1:keyint={g}:bframes={b}"
# An encoder's arguments, with {g} for the keyframe interval and {b} for B-frames, and the containers that support it.
CODECS = [
    ("libx264 -g {g} -bf {b} -b_strategy 0", "mp4 mov mkv ts flv avi h264"),
    ("libx264 -g {g} -bf {b} -b_strategy 0 -x264-params open-gop=1", "mp4 mkv ts flv"),
    ("libx264 -g {g} -bf {b} -flags +ildct+ilme", "mp4 mkv ts"),
    ("libx264 -g {g} -bf 0 -intra-refresh 1 -slices 2", "mp4 mkv ts"),
    (X265, "mp4 mkv ts"),
    ("libvpx -g {g} -cpu-used 8", "webm ivf"),
    ("libvpx-vp9 -g {g} -cpu-used 8 -deadline realtime", "webm mp4"),
    ("libaom-av1 -g {g} -cpu-used 8 -usage realtime", "mp4 mkv"),
    ("mpeg4 -q:v 4 -g {g} -bf {b}", "avi mp4 mkv"),
    ("mpeg2video -q:v 4 -g {g} -bf {b}", "ts mpg mkv"),
    ("libtheora -q:v 6 -g {g}", "ogv mkv"),
    ("wmv2 -q:v 4 -g {g}", "asf avi"),
    ("mjpeg -q:v 4 -pix_fmt yuvj420p", "avi mov"),
]
VARIABLE_RATE_CONTAINERS = ("mp4", "mov", "mkv", "webm", "ts", "flv")


@dataclass(frozen=True)
class RandomVideo:
    """`times` are the timestamps of the encoded frames. A trimmed file or an edit list may display fewer."""

    path: Path
    recipe: str
    times: np.ndarray
    is_corrupt: bool


def run_ffmpeg(*arguments, stdin=b""):
    """Run ffmpeg and return its standard output. Strings are split on spaces; a `Path` is one argument."""
    command = ["ffmpeg", "-v", "error", "-y", "-nostdin"]
    for argument in arguments:
        command += [f"file:{argument}"] if isinstance(argument, Path) else argument.split()
    result = subprocess.run(command, input=stdin, capture_output=True, check=False)
    if result.returncode:
        raise RuntimeError(f"{command} failed: {result.stderr.decode(errors='replace')}")
    return result.stdout


def write_random_video(seed, directory):
    rng = random.Random(seed)
    codec, containers = rng.choice(CODECS[:2] * 2 + CODECS)
    containers = containers.split()
    source_format, target_format = rng.choice(containers), rng.choice(containers)
    codec = codec.format(g=rng.choice([5, 12, 16]), b=rng.choice([0, 1, 2, 3]))
    rate = rng.choice([Fraction(25), Fraction(30), Fraction(24), Fraction(30000, 1001)])
    frame_indices = list(range(rng.randint(36, 60)))
    variant = rng.choice(["none", "remux", "remux", "variable", "variable", "cut", "no display times"])
    filters = "null"
    if variant == "variable" and source_format in VARIABLE_RATE_CONTAINERS and "theora" not in codec:
        dense_count, sparse_step = rng.randint(4, 20), rng.randint(2, 4)
        frame_indices = [index for index in frame_indices if index < dense_count or index % sparse_step == 0]
        filters = f"select='lt(n,{dense_count})+not(mod(n,{sparse_step}))'"
    path = directory / f"{seed}.{source_format}"
    source = f"-f lavfi -i testsrc2=s={WIDTH}x{HEIGHT}:r={rate} -frames:v {len(frame_indices)}"
    output_arguments = (
        f"-vf hue=h=17*n,scroll=h=0.03,{filters} -fps_mode passthrough -pix_fmt yuv420p -c:v {codec} -threads 1"
    )
    run_ffmpeg(source, output_arguments, "-fflags +bitexact", path)
    recipe = f"{codec} at {rate} fps with {filters} in {source_format}"

    input_flags, remux_flags = "", None
    if variant == "remux" and source_format in VARIABLE_RATE_CONTAINERS:
        remux_flags = rng.choice(["", "-movflags frag_keyframe+empty_moov"]) if target_format == "mp4" else ""
        if target_format == "avi" and "libx264" in codec:
            remux_flags = "-bsf:v h264_mp4toannexb"
    elif variant == "cut" and source_format in ("mp4", "mov", "mkv") and target_format in ("mp4", "mov"):
        input_flags, remux_flags = f"-ss {rng.uniform(0.2, 0.7):.2f}", ""
    elif variant == "no display times" and source_format == "mp4" and target_format in ("mp4", "mov"):
        remux_flags = "-bsf:v setts=pts=DTS"
    if remux_flags is not None:
        original, path = path, directory / f"{seed}-copy.{target_format}"
        run_ffmpeg(input_flags, "-i", original, "-c copy -fflags +bitexact", remux_flags, path)
        recipe += f", copied to {target_format} {input_flags} {remux_flags}"

    is_corrupt = rng.random() < 0.3
    if is_corrupt:
        data = bytearray(path.read_bytes())
        patch = rng.choice([rng.randbytes(1), rng.randbytes(8), bytes(16), bytes(200)])
        start = int(len(data) * rng.uniform(0.3, 0.7))
        data[start : start + len(patch)] = patch
        path.write_bytes(data)
        recipe += f", {len(patch)} bytes overwritten"
    return RandomVideo(path, recipe, np.array(frame_indices) / float(rate), is_corrupt)


def _iterate_pyav_frames(path):
    with contextlib.suppress(av.FFmpegError), av.open(str(path)) as container:
        for stream in container.streams.video[:1]:
            stream.codec_context.thread_count = 1
            for packet in container.demux(stream):
                if packet.size or packet.dts is None:
                    with contextlib.suppress(av.FFmpegError):
                        yield from packet.decode()


def decode_with_pyav(path, reuse_buffers=True):
    """Return the frames (T, 3, H, W) of a sequential single-threaded PyAV decode that ignores errors."""
    frames = []
    for frame in _iterate_pyav_frames(path) if reuse_buffers else list(_iterate_pyav_frames(path)):
        height, width = frames[0].shape[1:] if frames else (frame.height, frame.width)
        rgb = frame.reformat(width, height, "rgb24", interpolation="BICUBIC")
        frames.append(rgb.to_ndarray().transpose(2, 0, 1))
    return np.array(frames)


def decode_with_ffmpeg(path, size, filters="null"):
    """Return the frames (T, 3, H, W) that the ffmpeg command decodes, for a `size` of (H, W)."""
    data = run_ffmpeg("-threads 1 -i", path, f"-vf {filters} -fps_mode passthrough -pix_fmt rgb24 -f rawvideo -")
    return np.frombuffer(data, np.uint8).reshape(-1, *size, 3).transpose(0, 3, 1, 2)


def compute_pixel_error(frames, expected):
    """Return the maximum over frames of the mean absolute pixel difference."""
    assert tuple(frames.shape) == tuple(expected.shape)
    return np.abs(np.asarray(frames, float) - np.asarray(expected, float)).mean(axis=(1, 2, 3)).max()


def describe_decoding_mismatch(video, seed):
    """Describe how the reader's output differs from sequential decoding, or return None if it does not.

    Pixels must equal those of PyAV's bundled FFmpeg, because rounding and error concealment vary by version. An
    intact file must also match the ffmpeg command within a tolerance, and have its encoded timestamps. The pixels
    that a decoder leaves unwritten in a corrupt frame depend on buffer reuse, so they are not compared.
    """
    expected = decode_with_pyav(video.path)
    try:
        full_video = read_video(video.path, 1000)
    except VideoError as error:
        return f"rejected: {error}" if len(expected) else None
    if len(full_video) != len(expected):
        return f"expected {len(expected)} frames, got {len(full_video)}"
    is_undefined = np.zeros(expected.shape, bool)
    if video.is_corrupt:
        is_undefined |= (expected != decode_with_pyav(video.path, reuse_buffers=False)).any(axis=1, keepdims=True)
    if not ((full_video.frames.numpy() == expected) | is_undefined).all():
        return "pixels differ in a full read"
    times = np.array(full_video.timestamps)
    if not video.is_corrupt:
        ffmpeg_frames = decode_with_ffmpeg(video.path, (HEIGHT, WIDTH))
        if "-ss" in video.recipe and ("av1" in video.recipe or "mjpeg" in video.recipe):
            # With these decoders, FFmpeg 5 still outputs the frames that the edit list hides.
            ffmpeg_frames = ffmpeg_frames[-len(full_video) :]
        if len(ffmpeg_frames) != len(full_video):
            return f"expected {len(ffmpeg_frames)} frames as from the ffmpeg command, got {len(full_video)}"
        if compute_pixel_error(full_video.frames, ffmpeg_frames) > 2:
            return "pixels differ from the ffmpeg command"
        # MPEG-PS stores only some timestamps, and the demuxer's estimates of the others can be off by one frame.
        tolerance = 0.045 if video.path.suffix == ".mpg" else 0.002
        if not np.allclose(times, video.times[: len(times)], atol=tolerance):
            return "timestamps differ"
    rng = random.Random(seed)
    for count in (1, 1, 2, 5, 12):
        # Each read reopens the file, so that it cannot use an index that an earlier read rebuilt.
        source = open_video(video.path)
        indices = sorted(rng.sample(range(len(source.times)), min(count, len(source.times))))
        partial_video = source.read(indices)
        displayed_indices = np.searchsorted(times, source.times[indices] + 1e-6) - 1
        if not ((partial_video.frames.numpy() == expected[displayed_indices]) | is_undefined[displayed_indices]).all():
            return f"pixels differ at indices {indices}"
    return None
