"""Decoding of files with stateful codecs, corruption, unreliable timestamps and display transforms."""

import math
import random
import re
import shutil
import struct

import av
import numpy as np
import pytest
from random_videos import compute_pixel_error, decode_with_ffmpeg, decode_with_pyav, run_ffmpeg

from framerepeat_hf.video import VideoError, open_video, read_video, sample_uniform_indices
from framerepeat_hf.video.decoding import index

pytestmark = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="Writing these files requires ffmpeg")

SIZE = 96, 160
# Versions of FFmpeg scale the sharp color edges of the pattern differently, by up to this many levels.
SCALER_TOLERANCE = 8
X264 = "-c:v libx264 -threads 1 -preset veryfast -pix_fmt yuv420p -g 25"


def build_test_input(seconds, size="160x96"):
    return f"-f lavfi -i testsrc2=s={size}:r=25:d={seconds}"


def write_video(path, *arguments):
    run_ffmpeg(*arguments, path)
    return path


def overwrite_bytes(original, path, patch, relative_offset=0.5):
    data = bytearray(original.read_bytes())
    start = int(len(data) * relative_offset)
    data[start : start + len(patch)] = patch
    path.write_bytes(data)
    return path


def assert_decodes_to(path, expected, tolerance=0):
    """Check a full read, sparse reads, and single frames from a newly opened source."""
    assert compute_pixel_error(read_video(path, 10_000).frames, expected) <= tolerance
    for count in (3, 16):
        video = read_video(path, count)
        assert compute_pixel_error(video.frames, expected[video.indices]) <= tolerance
    for frame_index in (1, 26, 27, len(expected) - 2):
        assert compute_pixel_error(open_video(path).read([frame_index]).frames, expected[[frame_index]]) <= tolerance


@pytest.fixture(scope="module")
def base_video(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("base") / "base.mp4", build_test_input(8), X264, "-movflags +faststart")


@pytest.fixture(scope="module")
def base_frames(base_video):
    return decode_with_pyav(base_video)


@pytest.fixture(params=["short", "long"])
def index_method(request, monkeypatch):
    """A long MP4 is indexed by its header alone."""
    if request.param == "long":
        monkeypatch.setattr(index, "SHORT_FILE_FRAMES", 0)


# State in earlier packets


@pytest.mark.parametrize("filters", ["null", "fade=in:24:1"], ids=["no_fade", "black_start"])
def test_encoder_workarounds_apply_after_seek(tmp_path, threads, filters):
    codec = "-c:v libx264 -threads 1 -pix_fmt yuv444p -g 25 -sc_threshold 0"
    path = write_video(tmp_path / "old444.mp4", build_test_input(3), f"-vf {filters}", codec)
    unpatched_frames = decode_with_pyav(path)
    path.write_bytes(re.sub(rb"x264 - core 1\d\d", b"x264 - core 142", path.read_bytes()))
    expected = decode_with_pyav(path)
    assert compute_pixel_error(expected[50:51], unpatched_frames[50:51]) > 1
    assert compute_pixel_error(open_video(path).read([50]).frames, expected[50:51]) == 0
    assert_decodes_to(path, expected)
    assert not open_video(path).is_format_1_compatible


@pytest.mark.parametrize(("name", "codec"), [("palette.avi", "rawvideo"), ("changing.gif", "gif")])
def test_palette_persists_across_keyframes(tmp_path, name, codec):
    palettes = "split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1"
    path = write_video(tmp_path / name, build_test_input(1.6, "64x48"), f"-filter_complex {palettes} -c:v {codec}")
    assert_decodes_to(path, decode_with_ffmpeg(path, (48, 64)))


def write_parts_with_different_parameters(directory, suffix):
    """With the wrong chroma offset, a frame decodes without an error and has the wrong colors."""
    flags = f"{X264} -bf 0 -x264-params chroma-qp-offset="
    return [
        write_video(directory / f"{offset}{suffix}", build_test_input(2), f"{flags}{offset}") for offset in (0, 10)
    ]


@pytest.mark.parametrize("change_index", [50, 49], ids=["keyframe", "non_keyframe"])
def test_mp4_parameter_set_change_applies_to_later_keyframes(tmp_path, index_method, change_index):
    parts = write_parts_with_different_parameters(tmp_path, ".mp4")
    path = tmp_path / "joined.mp4"
    with av.open(parts[0]) as first, av.open(parts[1]) as second, av.open(path, "w") as output:
        stream = output.add_stream_from_template(first.streams.video[0])
        header = second.streams.video[0].codec_context.extradata
        sps_end = 8 + int.from_bytes(header[6:8])
        units = b"\0\0" + header[6:sps_end] + b"\0\0" + header[sps_end + 1 : sps_end + 3 + header[sps_end + 2]]
        packets = [packet for part in (first, second) for packet in part.demux() if packet.size]
        for packet_index, source_packet in enumerate(packets):
            packet = av.Packet((units if packet_index == change_index else b"") + bytes(source_packet))
            packet.stream, packet.time_base = stream, source_packet.time_base
            packet.is_keyframe = source_packet.is_keyframe
            packet.pts = packet.dts = packet_index * source_packet.duration
            packet.duration = source_packet.duration
            output.mux(packet)
    expected = decode_with_pyav(path)
    assert compute_pixel_error(expected[50:], decode_with_pyav(parts[1])) == 0
    assert_decodes_to(path, expected)


def test_mpegts_parameter_set_change_applies_to_later_keyframes(tmp_path):
    parts = write_parts_with_different_parameters(tmp_path, ".ts")
    path = tmp_path / "joined.ts"
    with av.open(parts[0]) as first, av.open(parts[1]) as second, av.open(path, "w") as output:
        stream = output.add_stream_from_template(first.streams.video[0])
        packets = [packet for part in (first, second) for packet in part.demux() if packet.size]
        for packet_index, source_packet in enumerate(packets):
            packet = av.Packet(bytes(source_packet))
            packet.stream, packet.time_base = stream, source_packet.time_base
            packet.is_keyframe = source_packet.is_keyframe
            packet.pts = packet.dts = packet_index * 3600
            output.mux(packet)
    # The muxer writes parameter sets before every keyframe, so the last ones are turned into filler units.
    data = bytearray(path.read_bytes())
    for unit_header in (b"\0\0\1\x67", b"\0\0\1\x68"):
        data[data.rindex(unit_header) + 3] = 12
    path.write_bytes(data)
    assert_decodes_to(path, np.concatenate([decode_with_pyav(part) for part in parts]))


def test_long_mp4_with_constant_parameters_is_not_demuxed(base_video, monkeypatch):
    monkeypatch.setattr(index, "SHORT_FILE_FRAMES", 0)
    if hasattr(av.VideoStream, "index_entries"):
        monkeypatch.setattr(index, "_scan_packets", lambda *_: pytest.fail("all packets were demuxed"))
    assert len(open_video(base_video).keyframes) == 8


@pytest.mark.skipif(not hasattr(av.VideoFrame, "color_trc"), reason="This PyAV version has no VideoFrame.color_trc")
def test_transfer_function_change_mid_stream_is_applied(tmp_path):
    tags = ["-color_trc bt709 -color_primaries bt709", "-color_trc arib-std-b67 -color_primaries bt2020"]
    parts = [
        write_video(tmp_path / f"{packet_index}.ts", build_test_input(1), X264, tag)
        for packet_index, tag in enumerate(tags)
    ]
    (tmp_path / "joined.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    sdr_frames, hdr_frames = (read_video(part, 25).frames.numpy() for part in parts)
    assert compute_pixel_error(sdr_frames, hdr_frames) > 1
    assert (
        compute_pixel_error(read_video(tmp_path / "joined.ts", 50).frames, np.concatenate([sdr_frames, hdr_frames]))
        == 0
    )


def test_false_keyframes_decode_correctly(tmp_path, index_method):
    path = write_video(tmp_path / "unmarked.mp4", build_test_input(2), "-c:v mpeg4 -g 25")
    expected = decode_with_pyav(path)
    path.write_bytes(path.read_bytes().replace(b"stss", b"free"))
    assert_decodes_to(path, expected)


# Corruption


def test_error_concealment_matches_pyav(base_video, tmp_path, threads):
    intact_path = write_video(tmp_path / "base.mkv", "-i", base_video, "-c copy")
    with av.open(intact_path) as container:
        keyframe = [packet for packet in container.demux() if packet.is_keyframe][4]
    relative_offset = (keyframe.pos + keyframe.size / 4) / intact_path.stat().st_size
    path = overwrite_bytes(intact_path, tmp_path / "corrupt.mkv", bytes(8), relative_offset)
    source = open_video(path)
    assert compute_pixel_error(source.read([100, 110]).frames, decode_with_pyav(path)[[100, 110]]) == 0
    assert not source.is_format_1_compatible


def test_zeroed_block_drops_only_corrupt_frames_and_warns_once(base_video, tmp_path, caplog, index_method):
    path = overwrite_bytes(base_video, tmp_path / "zeroed.mp4", bytes(4096))
    expected = decode_with_pyav(path)
    assert 190 < len(expected) < 200
    source = open_video(path)
    video = read_video(source, 1000)
    assert compute_pixel_error(video.frames, expected) == 0
    assert video.timestamps[-1] == pytest.approx(199 / 25)
    assert len(read_video(source, 64)) == 64
    [warning] = caplog.messages
    assert "zeroed.mp4" in warning and f"{len(expected)} frames" in warning


@pytest.mark.parametrize("name", ["late.mkv", "late.flv", "late.avi", "late.ts"])
def test_corruption_near_end_is_not_reported_as_truncation(tmp_path, name):
    intact_path = write_video(tmp_path / name, build_test_input(8), X264, "-g 100 -bf 0")
    path = overwrite_bytes(intact_path, intact_path, random.Random(0).randbytes(3000), relative_offset=0.7)
    assert compute_pixel_error(read_video(path, 1000).frames, decode_with_pyav(path)) == 0


def test_zero_padded_incomplete_file_is_rejected(base_video, tmp_path):
    path = write_video(tmp_path / "unfinished.mkv", "-i", base_video, "-c copy")
    overwrite_bytes(path, path, bytes(path.stat().st_size // 2 + 1))
    with pytest.raises(VideoError, match="unfinished.mkv.*truncated"):
        open_video(path)


def test_corrupt_audio_stream_is_ignored(tmp_path, caplog):
    audio_input = "-f lavfi -i sine=d=2:r=8000"
    path = write_video(
        tmp_path / "film.ogg", build_test_input(2), audio_input, "-c:v libtheora -c:a libvorbis -page_duration 200000"
    )
    expected = decode_with_ffmpeg(path, SIZE)
    path.write_bytes(insert_empty_audio_packets(path.read_bytes()))
    assert_decodes_to(path, expected, tolerance=1)
    assert not caplog.messages


def insert_empty_audio_packets(ogg):
    """Some recorders pad each page of Vorbis with zero-length packets."""
    pages, offset, audio_serial = [], 0, None
    while offset < len(ogg):
        body_start = offset + 27 + ogg[offset + 26]
        end = body_start + sum(ogg[offset + 27 : body_start])
        page = bytearray(ogg[offset:end])
        if ogg[body_start:end].startswith(b"\x01vorbis"):
            audio_serial = page[14:18]
        if page[14:18] == audio_serial and any(page[6:14]):
            page[26] += 3
            page[27:27] = bytes(3)
            page[22:26] = bytes(4)
            page[22:26] = compute_ogg_checksum(page).to_bytes(4, "little")
        pages.append(page)
        offset = end
    return b"".join(pages)


def compute_ogg_checksum(page):
    checksum = 0
    for byte in page:
        checksum ^= byte << 24
        for _ in range(8):
            checksum = checksum << 1 ^ (0x104C11DB7 if checksum >> 31 else 0)
    return checksum


@pytest.mark.parametrize("codec", [f"{X264} -x264-params open-gop=1:b-adapt=0", "-c:v mpeg2video -bf 2 -g 12"])
def test_stream_starting_mid_gop_begins_at_first_decodable_frame(tmp_path, caplog, codec):
    path = write_video(tmp_path / "joined.ts", build_test_input(4), codec)
    data = path.read_bytes()
    path.write_bytes(data[len(data) // 188 // 10 * 188 :])
    assert_decodes_to(path, decode_with_pyav(path))
    assert not caplog.messages


# Frame order and timestamps


@pytest.mark.parametrize("flags", ["-bsf:v setts=pts=DTS", "-bsf:v setts=pts=DTS -avoid_negative_ts make_zero"])
def test_frames_without_pts_are_in_display_order(base_video, tmp_path, flags, index_method):
    path = write_video(tmp_path / "no_display_times.mp4", "-i", base_video, "-c copy", flags)
    assert_decodes_to(path, decode_with_pyav(path))
    assert not open_video(path).is_format_1_compatible


@pytest.mark.parametrize("open_gop", [0, 1])
def test_raw_h264_remuxed_to_mp4_supports_random_access(tmp_path, open_gop, index_method):
    flags = f"-g 8 -bf 2 -b_strategy 0 -x264-params open-gop={open_gop}"
    raw = write_video(tmp_path / "raw.h264", build_test_input(0.8, "64x48"), X264, flags)
    path = write_video(tmp_path / "copied.mp4", "-i", raw, "-c copy")
    expected = decode_with_pyav(path)
    for frame_index in range(len(expected)):
        assert compute_pixel_error(open_video(path).read([frame_index]).frames, expected[[frame_index]]) == 0


def test_avi_with_doubled_header_fps_has_correct_fps(base_video, base_frames, tmp_path):
    path = write_video(tmp_path / "copied.avi", "-i", base_video, "-c copy")
    assert (open_video(path).duration, open_video(path).fps) == pytest.approx((8, 25))
    assert_decodes_to(path, base_frames)


def test_avi_encoder_delay_keeps_constant_frame_rate(tmp_path):
    source = open_video(write_video(tmp_path / "xvid.avi", build_test_input(1), "-c:v libxvid -bf 2"))
    assert source.times == pytest.approx(np.arange(len(source.times)) / 25)


@pytest.mark.parametrize("offset", [3600, 0, 5, 7.5], ids=["forward", "to_zero", "backward", "small_backward"])
def test_timestamp_discontinuity_is_removed(base_video, base_frames, tmp_path, caplog, offset):
    early = write_video(tmp_path / "early.ts", "-i", base_video, "-c copy")
    late = write_video(
        tmp_path / "late.ts", "-f lavfi -i testsrc=s=160x96:r=25:d=4", X264, f"-output_ts_offset {offset}"
    )
    path = tmp_path / "jump.ts"
    path.write_bytes(early.read_bytes() + late.read_bytes())
    assert open_video(path).times == pytest.approx(np.arange(300) / 25)
    assert_decodes_to(path, np.concatenate([base_frames, decode_with_pyav(late)]))
    assert not caplog.messages


def write_screen_recording(path, seconds, select_expression):
    return write_video(
        path, build_test_input(seconds, "32x32"), f"-vf select='{select_expression}' -fps_mode vfr", X264
    )


def test_variable_rate_video_is_sampled_uniformly_in_time(tmp_path):
    path = write_screen_recording(tmp_path / "slides.mp4", 60, "lt(t,6)+not(mod(n,125))")
    video = read_video(path, 16)
    assert video.timestamps == pytest.approx([0, 3.64, 5.96, 10, 10, 15, 20, 25, 25, 30, 35, 40, 40, 45, 50, 55])
    assert compute_pixel_error(video.frames, decode_with_pyav(path)[video.indices]) == 0
    assert read_video(path, fps=1, start=12, end=33).timestamps == [10, 15, 20, 25, 30]
    source = open_video(path)
    assert not source.is_format_1_compatible
    at_keyframes = source.times[sample_uniform_indices(source, source.get_frame_range(), 16, keyframes=True)]
    assert len(set(at_keyframes) & set(range(10, 60, 5))) == 10


def test_frame_range_includes_frame_displayed_at_start(tmp_path):
    path = write_screen_recording(tmp_path / "still.mp4", 64, "lt(t,2)+gte(t,62)")
    video = read_video(path, start=20, end=40)
    assert (video.indices, video.timestamps) == ([49], [1.96])
    assert compute_pixel_error(video.frames, decode_with_pyav(path)[[49]]) == 0
    video = read_video(path, fps=2, start=60, end=64)
    assert len(video) == 8
    assert video.indices[0] == 49 and len(set(video.indices)) >= 5
    for start, end in [(65, 70), (40, 20)]:
        with pytest.raises(VideoError, match="no frames between"):
            read_video(path, start=start, end=end)


# Geometry and color


def set_display_matrix(base_video, path, a, b, c, d):
    data = bytearray(base_video.read_bytes())
    matrix = [round(value * 2**16) for value in (a, b, 0, c, d, 0, 0, 0)]
    struct.pack_into(">9i", data, data.index(b"tkhd") + 44, *matrix, 2**30)
    path.write_bytes(data)
    return path


@pytest.mark.parametrize(
    "matrix",
    [(a, 0, 0, d) for a in (1, -1) for d in (1, -1)] + [(0, b, c, 0) for b in (1, -1) for c in (1, -1)],
    ids=str,
)
def test_right_angle_rotations_and_flips_match_ffmpeg(base_video, tmp_path, matrix):
    path = set_display_matrix(base_video, tmp_path / "rotated.mp4", *matrix)
    a, b, c, d = matrix
    expected = decode_with_ffmpeg(path, SIZE if a else SIZE[::-1])[[0, 199]]
    assert compute_pixel_error(read_video(path, 2).frames, expected) < 1
    assert open_video(path).is_format_1_compatible == (a * d - b * c > 0)


def test_arbitrary_rotation_matches_ffmpeg(base_video, tmp_path):
    cos, sin = math.cos(math.radians(30)), math.sin(math.radians(30))
    path = set_display_matrix(base_video, tmp_path / "rotated.mp4", cos, sin, -sin, cos)
    assert compute_pixel_error(read_video(path, 2).frames, decode_with_ffmpeg(path, SIZE)[[0, 199]]) < 8


@pytest.mark.parametrize(
    ("name", "scale_filter"), [("wide.mp4", "80:96,setsar=2"), ("narrow.mkv", "320:96,setsar=1/2")]
)
def test_sample_aspect_ratio_is_applied(tmp_path, name, scale_filter):
    path = write_video(tmp_path / name, build_test_input(0.2), f"-vf scale={scale_filter}", X264)
    assert (
        compute_pixel_error(read_video(path, 5).frames, decode_with_ffmpeg(path, SIZE, "scale=160:96"))
        < SCALER_TOLERANCE
    )
    assert not open_video(path).is_format_1_compatible


def test_sample_aspect_ratio_is_applied_before_rotation(tmp_path):
    wide = write_video(
        tmp_path / "wide.mp4", build_test_input(0.2), "-vf scale=80:96,setsar=2 -movflags +faststart", X264
    )
    assert open_video(set_display_matrix(wide, wide, 0, 1, -1, 0)).size == (160, 96)


@pytest.mark.parametrize(("other_size", "default"), [("32x32", "default"), ("320x192", "default"), ("32x32", "0")])
def test_stream_selection_prefers_default_then_largest(base_video, tmp_path, other_size, default):
    flags = f"-disposition:v:0 0 -disposition:v:1 {default} -default_mode passthrough"
    still = f"-f lavfi -i color=s={other_size}:r=1:d=1"
    source = open_video(
        write_video(tmp_path / "two.mkv", still, "-i", base_video, "-map 0 -map 1", X264, "-c:v:1 copy", flags)
    )
    assert (source.size, len(source.times), source.is_format_1_compatible) == (SIZE, 200, False)


def test_resolution_change_is_resized_to_first_frame(tmp_path):
    first = write_video(tmp_path / "first.ts", build_test_input(2), X264, "-bf 0")
    second = write_video(tmp_path / "second.ts", build_test_input(2, "96x64"), X264, "-bf 0 -output_ts_offset 2")
    path = tmp_path / "both.ts"
    path.write_bytes(first.read_bytes() + second.read_bytes())
    assert_decodes_to(path, decode_with_ffmpeg(path, SIZE), tolerance=SCALER_TOLERANCE)
    assert_decodes_to(path, decode_with_pyav(path))


def test_interlaced_frames_match_ffmpeg(tmp_path):
    path = write_video(tmp_path / "interlaced.ts", build_test_input(4), "-vf interlace -flags +ildct+ilme", X264)
    assert_decodes_to(path, decode_with_ffmpeg(path, SIZE), tolerance=1)
    assert (
        compute_pixel_error(
            read_video(path, 50, size=(48, 80)).frames, decode_with_ffmpeg(path, (48, 80), "scale=80:48")
        )
        < SCALER_TOLERANCE
    )


@pytest.mark.parametrize("matrix", ["bt709", "smpte170m", "bt2020nc"])
@pytest.mark.parametrize("color_range", ["tv", "pc"])
@pytest.mark.parametrize("codec", ["libx264 -qp 0", "libvpx-vp9 -lossless 1"], ids=["h264", "vp9"])
def test_color_matrix_and_range_are_applied(tmp_path, matrix, color_range, codec):
    convert = (
        f"-vf format=rgb24,scale=out_color_matrix={matrix.removesuffix('nc')}:out_range={color_range},format=yuv420p"
    )
    tags = f"-colorspace {matrix} -color_range {color_range}"
    path = write_video(
        tmp_path / "color.mkv", "-f lavfi -i color=0xD03020:s=32x32:d=0.1", convert, tags, f"-c:v {codec}"
    )
    assert read_video(path, 1).frames[0, :, 16, 16].tolist() == pytest.approx([0xD0, 0x30, 0x20], abs=4)


@pytest.mark.parametrize("transfer", ["arib-std-b67", "smpte2084"])
def test_hdr_is_tone_mapped_to_bt709(tmp_path, transfer):
    to_hdr = f"-vf zscale=tin=bt709:pin=bt709:min=bt709:t={transfer}:p=bt2020:m=bt2020nc:npl=203,format=yuv420p10le"
    codec = "-c:v libx265 -x265-params log-level=none:pools=none:lossless=1"
    tags = f"-color_trc {transfer} -color_primaries bt2020 -colorspace bt2020nc"
    path = write_video(tmp_path / "hdr.mp4", "-f lavfi -i smptehdbars=s=160x96:d=0.08", to_hdr, codec, tags)
    frames = read_video(path, 2).frames
    grey, red = frames[0, :, 10, 28].tolist(), frames[0, :, 10, 118].tolist()
    assert grey == pytest.approx([191, 191, 191], abs=3)
    assert red == pytest.approx([191, 0, 0], abs=20)
    tone_map = "tonemap=mobius:param=0.5:peak=4.926:desat=0"
    filters = f"zscale=t=linear:npl=203,format=gbrpf32le,zscale=p=bt709,{tone_map},zscale=t=bt709,format=gbrp"
    assert compute_pixel_error(frames, decode_with_ffmpeg(path, SIZE, filters)) < 6
    assert not open_video(path).is_format_1_compatible
