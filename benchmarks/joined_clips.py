"""Concatenate MSR-VTT's test clips. The variable MSRVTT_DIR names the directory that real_video_suite.py reads."""

import os
import random
from pathlib import Path

from measure import WORK_DIRECTORY, run_ffmpeg
from real_video_suite import Annotations, QuestionGenerator, load_splits

from framerepeat_hf import Question
from framerepeat_hf.video import open_video


def load_annotations():
    return Annotations(Path(os.environ["MSRVTT_DIR"]))


def get_clip_path(clip):
    return WORK_DIRECTORY / f"clips/{clip}.mp4"


def concatenate_videos(input_paths, output_path):
    list_path = WORK_DIRECTORY / "list.txt"
    list_path.write_text("".join(f"file '{path.resolve()}'\n" for path in input_paths))
    run_ffmpeg("-f", "concat", "-safe", 0, "-i", list_path, "-c", "copy", output_path)
    return output_path


def build_hour_video(annotations):
    """Return the path of one hour of clips (720p, 12 fps, a keyframe every 4 s), and each `(clip, start, end)`."""
    WORK_DIRECTORY.joinpath("clips").mkdir(parents=True, exist_ok=True)
    intervals, temporary_path = [], WORK_DIRECTORY / "clip.mp4"
    for clip in load_splits()["test"]:
        start = intervals[-1][2] if intervals else 0
        if start >= 3600:
            break
        if not get_clip_path(clip).exists():
            flags = "-an -vf scale=1280:720:flags=bilinear,setsar=1,fps=12 -preset ultrafast -g 48"
            run_ffmpeg("-i", annotations.paths[clip], *flags.split(), temporary_path)
            temporary_path.replace(get_clip_path(clip))
        intervals.append((clip, start, start + open_video(get_clip_path(clip)).duration))
    path = WORK_DIRECTORY / "hour.mp4"
    if not path.exists():
        concatenate_videos([get_clip_path(clip) for clip, *_ in intervals], path)
    return path, intervals


def build_excerpt(first_index, clip_count):
    """Return the path of `clip_count` consecutive clips of the one-hour video, and one question per clip."""
    annotations = load_annotations()
    clips = [clip for clip, *_ in build_hour_video(annotations)[1]]
    video_clips, path = clips[first_index:][:clip_count], WORK_DIRECTORY / f"clips-{first_index}-{clip_count}.mp4"
    concatenate_videos(map(get_clip_path, video_clips), path)
    generator = QuestionGenerator(annotations, clips[:first_index], video_clips, random.Random(first_index))
    rows = map(generator.build_options_question, video_clips)
    return str(path), [Question(str(path), row["question"], row["options"], row["answer"][0]) for row in rows]
