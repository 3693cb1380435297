"""A tone must be decoded at the times at which the video shows white frames."""

from pathlib import Path

import numpy as np
import pytest
from tiny_speech_models import write_tone_video

from framerepeat_hf.video import open_video

SAMPLE_RATE = 16_000


def assert_audio_matches_frames(path, expected_onset_count):
    source = open_video(path)
    is_white = source.read(range(len(source.times))).frames.float().mean((1, 2, 3)).numpy() > 128
    frame_onsets = source.times[1:][is_white[1:] & ~is_white[:-1]]
    loud_times = np.flatnonzero(np.concatenate(list(source.iterate_audio(SAMPLE_RATE))) > 0.03) / SAMPLE_RATE
    audio_onsets = loud_times[np.diff(loud_times, prepend=-1) > 0.5]
    assert len(frame_onsets) == expected_onset_count
    assert audio_onsets == pytest.approx(frame_onsets, abs=0.15)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("stereo.mp4", "-ac 2 -ar 44100"),
        ("integer.mkv", "-c:a pcm_s16le -ac 6"),
        ("clock-offset.ts", "-c:v libx264 -output_ts_offset 500"),
        ("late-audio.mkv", "-af atrim=start=1.5"),
        ("late-video.mkv", "-vf trim=start=1.5 -vsync passthrough"),
        ("audio-gap.mkv", "-c:a pcm_s16le -af aselect='not(between(t,4,6))'"),
        ("no-pts.avi", "-c:v libx264 -bf 0"),
    ],
)
def test_audio_is_aligned_with_frames(tmp_path, name, flags):
    assert_audio_matches_frames(write_tone_video(tmp_path / name, [(2, 3), (7, 8)], flags=flags), 2)


@pytest.mark.parametrize("second_offset", [0, 300])
def test_audio_is_aligned_after_clock_reset_and_format_change(tmp_path, second_offset):
    first = write_tone_video(tmp_path / "a.ts", [(2, 3)], 8, "-c:v libx264 -c:a aac -af atrim=end=6")
    flags = f"-c:v libx264 -c:a aac -ac 2 -output_ts_offset {second_offset}"
    second = write_tone_video(tmp_path / "b.ts", [(3, 4)], 8, flags)
    (tmp_path / "joined.ts").write_bytes(Path(first).read_bytes() + Path(second).read_bytes())
    assert_audio_matches_frames(tmp_path / "joined.ts", 2)


def test_video_without_audio_yields_no_samples(clip):
    source = open_video(clip)
    assert not source.has_audio and list(source.iterate_audio(SAMPLE_RATE)) == []
