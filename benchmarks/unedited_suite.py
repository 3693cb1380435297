"""Build the unedited-video suite: python benchmarks/unedited_suite.py ACTIVITYNET CHARADES OUTPUT

ACTIVITYNET contains ActivityNet Captions' `train.json`, `val_1.json` and `val_2.json`, and at any depth a directory
`v_ID` for each video with one JPEG every two seconds. CHARADES contains `charades_sta_test.txt`, and at any depth
`ID_*/original.mp4`. Alternate videos of each source form the design half and the test half.
"""

import argparse
import json
import random
from collections import defaultdict
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import av
from PIL import Image
from real_video_suite import CAPTION_PROMPTS, build_choice_row, extract_stems, has_stem_overlap

SECONDS_PER_JPEG = 2
MAX_SIDE = 640


@dataclass(frozen=True)
class Event:
    sentence: str
    start: float
    end: float


def encode_jpegs(files, path):
    temporary_path = path.with_suffix(".tmp")
    with av.open(temporary_path, "w", "mp4") as container:
        stream = container.add_stream("libx264", Fraction(1, SECONDS_PER_JPEG), options={"crf": "12", "g": "1"})
        stream.codec_context.options |= {"preset": "ultrafast"}
        for frame_index, file in enumerate(files):
            image = Image.open(file)
            image.thumbnail((MAX_SIDE, MAX_SIDE))
            if frame_index == 0:
                stream.codec_context.width, stream.codec_context.height = image.size
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())
    temporary_path.replace(path)


def load_activitynet(directory, output_directory):
    annotations = [json.loads((directory / f"{name}.json").read_bytes()) for name in ("train", "val_1", "val_2")]
    events = defaultdict(list)
    for video_directory in directory.rglob("v_*"):
        files, path = sorted(video_directory.rglob("*.jpg")), output_directory / f"{video_directory.name}.mp4"
        records = [split[video_directory.name] for split in annotations if video_directory.name in split]
        # The frame times are inferred, so a video is used only where its JPEG count matches its duration.
        if not records or abs(len(files) * SECONDS_PER_JPEG - records[0]["duration"]) > 2 * SECONDS_PER_JPEG:
            continue
        if not path.exists():
            encode_jpegs(files, path)
        for record in records:
            pairs = zip(record["sentences"], record["timestamps"], strict=True)
            events[path] += [Event(" ".join(sentence.split()), *interval) for sentence, interval in pairs]
    return events


def load_charades(directory):
    paths = {path.parent.name.partition("_")[0]: path for path in directory.rglob("original.mp4")}
    events = defaultdict(list)
    for line in (directory / "charades_sta_test.txt").read_text().splitlines():
        head, sentence = line.split("##")
        video_id, start, end = head.split()
        if video_id in paths:
            events[paths[video_id]].append(Event(sentence, float(start), float(end)))
    return events


def build_rows(events, source, rng):
    """Yield one multiple-choice row for each event. Its distractors are sentences of the other videos."""
    for path, video_events in events.items():
        video_stems = extract_stems(" ".join(event.sentence for event in video_events))
        other_sentences = sorted({event.sentence for other in events.keys() - {path} for event in events[other]})
        distractors = [text for text in other_sentences if not has_stem_overlap(text, video_stems)]
        for event in video_events:
            yield {
                "video": str(path.resolve()),
                **build_choice_row(CAPTION_PROMPTS[0], event.sentence, rng.sample(distractors, 3), rng),
                "span": [event.start, event.end],
                "category": source,
            }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("activitynet", "charades", "output"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    sources = {
        "activitynet": load_activitynet(args.activitynet, args.output),
        "charades": load_charades(args.charades),
    }
    for source, events in sources.items():
        paths = sorted(events, key=lambda path: (path.name, path.parent.name))
        for offset, split in enumerate(("design", "test")):
            name = f"{split}-{source}"
            rows = list(build_rows({path: events[path] for path in paths[offset::2]}, source, random.Random(name)))
            (args.output / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
            print(f"{name}: {len(rows)} sentences on {len(paths[offset::2])} videos")


if __name__ == "__main__":
    main()
