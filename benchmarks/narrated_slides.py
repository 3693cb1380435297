"""Measure how often a paraphrased question gets frames of the slide that it refers to, with real Whisper.

pip install piper-tts  # in any environment that puts `piper` on PATH
python benchmarks/narrated_slides.py DIRECTORY [design|test]

The narration and the questions in narrated_slides.json are model-written and model-labelled. A slide shows only a
colored shape, so its topic can be found only in the speech. Thresholds are tuned on the design split.
"""

import argparse
import json
import random
import subprocess
import tempfile
import time
import wave
from itertools import accumulate, product
from pathlib import Path

import av
import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"  # only its processor is loaded
VOICES = ("ljspeech", "john")
BASE_FRAMES, FPS, SAMPLE_RATE = 8, 2, 22_050
SUBTITLES = {"without speech": None, "with speech": "transcribe"}
COLORS = ("red", "green", "blue", "yellow", "purple")
SIDE_COUNTS = {"triangle": 3, "square": 4, "hexagon": 6, "circle": 64}


def synthesize_speech(texts, voice):
    """Return the int16 samples of each of `texts`."""
    name = f"en/en_US/{voice}/medium/en_US-{voice}-medium.onnx"
    model_path, _ = (hf_hub_download("rhasspy/piper-voices", name + suffix) for suffix in ("", ".json"))
    with tempfile.TemporaryDirectory() as directory:
        command = ["piper", "--model", model_path, "--output-dir", directory, "--sentence-silence", "0.2"]
        subprocess.run(command, input="\n".join(texts), text=True, check=True, capture_output=True)
        recordings = []
        for path in sorted(Path(directory).iterdir(), key=lambda path: int(path.stem)):
            with wave.open(str(path)) as file:
                recordings.append(np.frombuffer(file.readframes(file.getnframes()), np.int16))
    return recordings


def draw_slide(color, shape):
    image = Image.new("RGB", (320, 180), "white")
    ImageDraw.Draw(image).regular_polygon((160, 90, 70), SIDE_COUNTS[shape], fill=color)
    return av.VideoFrame.from_image(image)


def build_deck(path, narrations, voice):
    """Write the video unless it exists. Return each slide's color, shape, start and end."""
    labels_path, rng = path.with_suffix(".json"), random.Random(path.stem)
    if labels_path.exists():
        return json.loads(labels_path.read_text())
    figures = rng.sample(list(product(COLORS, SIDE_COUNTS)), len(narrations))
    recordings = synthesize_speech(narrations, voice)
    durations = [len(samples) // SAMPLE_RATE + rng.choice([2, 2, 3, 6]) for samples in recordings]
    ends = list(accumulate(durations))
    slides = [(*figure, end - duration, end) for figure, duration, end in zip(figures, durations, ends, strict=True)]
    track = np.random.default_rng(0).normal(0, 60, ends[-1] * SAMPLE_RATE).astype(np.float32)  # room noise
    with av.open(str(path), "w") as container:
        video = container.add_stream("libx264", FPS, width=320, height=180)
        audio = container.add_stream("aac", SAMPLE_RATE, layout="mono")
        for (color, shape, start, end), samples in zip(slides, recordings, strict=True):
            offset = start * SAMPLE_RATE + SAMPLE_RATE // 2
            track[offset : offset + len(samples)] += samples / 2
            for _ in range(FPS * (end - start)):
                container.mux(video.encode(draw_slide(color, shape)))
        frame = av.AudioFrame.from_ndarray(track[None] / 2**15, "fltp", "mono")
        frame.sample_rate, frame.pts = SAMPLE_RATE, 0
        container.mux([*video.encode(), *audio.encode(frame), *audio.encode()])
    labels_path.write_text(json.dumps(slides))
    return slides


def measure_deck(processor, path, slides, questions):
    """Yield the name and the outcome of each check."""
    for (color, shape, start, end), question in zip(slides, questions, strict=True):
        for name, subtitles in SUBTITLES.items():
            plan = processor.plan(path, question, nframes=BASE_FRAMES, subtitles=subtitles)
            is_hit = any(start <= timestamp < end for timestamp in plan.added_timestamps)
            yield f"a frame of the slide is added, {name}", is_hit
        if not is_hit:
            print(f"Missed: {question} ({start}-{end} s) {plan}")
        question = f"When does the {color} {shape} appear?"
        plans = [processor.plan(path, question, nframes=BASE_FRAMES, subtitles=value) for value in SUBTITLES.values()]
        yield "a visual question keeps its frames", plans[0].timestamps == plans[1].timestamps
    for cue in plan.cues:
        yield "a cue lies within one slide", any(start <= cue.start and cue.end <= end for *_, start, end in slides)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="for the videos and the cache")
    parser.add_argument("split", nargs="?", choices=["design", "test"], default="test")
    args = parser.parse_args()
    from framerepeat_hf import FrameRepeatProcessor

    args.directory.mkdir(parents=True, exist_ok=True)
    processor = FrameRepeatProcessor.wrap(FrameRepeatProcessor.from_pretrained(MODEL), cache_dir=args.directory)
    decks = json.loads(Path(__file__).with_suffix(".json").read_text())[args.split]
    outcomes = {}
    for (deck_name, rows), voice in zip(decks.items(), VOICES, strict=True):
        path, (narrations, questions) = args.directory / f"{deck_name}.mp4", zip(*rows, strict=True)
        slides = build_deck(path, narrations, voice)
        start_time = time.process_time()
        processor.plan(path, "", "none", nframes=BASE_FRAMES, subtitles="transcribe")
        print(f"{deck_name}: {slides[-1][-1]} s of video, transcribed in {time.process_time() - start_time:.0f} CPU s")
        for name, outcome in measure_deck(processor, path, slides, questions):
            outcomes.setdefault(name, []).append(outcome)
    for name, values in outcomes.items():
        print(f"{name}: {sum(values)} of {len(values)} ({np.mean(values):.0%})")


if __name__ == "__main__":
    main()
