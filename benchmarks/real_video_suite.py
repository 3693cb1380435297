"""Build the real-video suite from MSR-VTT: python benchmarks/real_video_suite.py MSRVTT OUTPUT

MSRVTT is a directory with the clips (`video7020.mp4`, at any depth), `test_videodatainfo.json` or its zip,
and Video-Bench's `MSRVTT_QA_new.json`.
"""

import argparse
import json
import random
import re
import zipfile
from collections import Counter, defaultdict
from itertools import batched, pairwise
from pathlib import Path

import av
from tqdm.auto import tqdm

FRAMES_PER_CLIP = 4
FPS = 2  # The default rate of a frame list.
MAIN_CLIP_FRACTION = 0.6  # Of a video for the category "whole".
DESIGN_CLIP_COUNT = 128  # Clips of the training split that are excluded from scorer training.
# Questions that a VLM answers draw on fewer clips, because encoding one clip takes up to 18 CPU seconds.
ANSWER_CLIP_COUNTS = {"design": 48, "test": 96}
MAX_OCCURRENCES = 4
TRAINING_CLIPS_PER_VIDEO, TRAINING_CAPTIONS_PER_CLIP = 24, 4
NOUN_PATTERN = re.compile(r"\b(?:an?|the) ([a-z]{3,})(?= (?:is|are|in|on|with|and|at|to|while)\b|$)")
GENERIC_NOUNS = "video clip person scene screen camera background show something group guy"
COMMON_WORDS = "the and are with about while his her their there that this some from into man woman"
STOP_WORDS = {*GENERIC_NOUNS.split(), *COMMON_WORDS.split()}
MIN_STEM_OVERLAP = 0.6
CAPTION_PROMPTS = ("Which of these happens in the video?", "Which of these can be seen?", "What happens at one point?")
SCENE_TEMPLATES = ("When {}, what can be seen?", "What is visible in the scene where {}?", "{}. What else is there?")


def load_splits():
    return json.loads(Path(__file__).with_name("msrvtt_split.json").read_bytes())


def extract_stems(text):
    return {word[:5] for word in re.findall("[a-z]{3,}", text.lower()) if word not in STOP_WORDS}


def has_stem_overlap(caption, reference_stems):
    """Return whether `reference_stems` cover enough of `caption` that it may describe the same video."""
    stems = extract_stems(caption)
    return len(stems & reference_stems) >= MIN_STEM_OVERLAP * len(stems)


def load_caption_rows(directory):
    path = directory / "test_videodatainfo.json"
    content = path.read_bytes() if path.exists() else zipfile.ZipFile(f"{path}.zip").read(path.name)
    return json.loads(content)["sentences"]


class Annotations:
    def __init__(self, directory):
        self.paths = {path.stem: path for path in directory.rglob("video*.mp4")}
        self.captions = defaultdict(list)
        for row in load_caption_rows(directory):
            self.captions[row["video_id"]].append(" ".join(row["caption"].split()))
        self.stems = {clip: extract_stems(" ".join(self.captions[clip])) for clip in self.paths}
        self.video_bench_rows = defaultdict(list)
        for row in json.loads((directory / "MSRVTT_QA_new.json").read_bytes()).values():
            # Shorter questions, such as "who is talking?", match many clips of a concatenated video.
            if len(row["question"].split()) >= 7 and len(row["choices"]) == 4:
                self.video_bench_rows[f"video{row['video_id']}"].append(row)

    def list_specific_captions(self, clip):
        return [text for text in self.captions[clip] if 7 <= len(text.split()) <= 16]

    def sample_caption(self, clip, rng):
        return rng.choice(self.list_specific_captions(clip) or self.captions[clip])

    def list_nouns(self, clip):
        """Return the nouns that occur in at least three captions of `clip`."""
        counts = Counter(word for text in self.captions[clip] for word in set(NOUN_PATTERN.findall(text)))
        return sorted(word for word, count in counts.items() if count >= 3 and word not in GENERIC_NOUNS.split())

    def has_matching_clip(self, caption, clips):
        return any(has_stem_overlap(caption, self.stems[clip]) for clip in clips)

    def has_word(self, clip, word):
        return any(word in text for text in self.captions[clip])


def list_frame_paths(clips):
    return [f"frames/{clip}-{frame_index}.png" for clip in clips for frame_index in range(FRAMES_PER_CLIP)]


def get_clip_span(clips, clip):
    start_index = clips.index(clip) * FRAMES_PER_CLIP
    return [start_index / FPS, (start_index + FRAMES_PER_CLIP - 1) / FPS]


def build_choice_row(question, answer, distractors, rng):
    """Return a multiple-choice row with shuffled options, or None if two options are equal."""
    options = [answer, *distractors]
    if len(set(options)) < len(options):
        return None
    rng.shuffle(options)
    return {"question": question, "options": options, "answer": f"{'ABCDE'[options.index(answer)]}. {answer}"}


class QuestionGenerator:
    """Builds questions about the concatenated `video_clips`. `build_CATEGORY_question` returns None on failure."""

    def __init__(self, annotations, clips, video_clips, rng):
        self.annotations, self.video_clips, self.rng = annotations, video_clips, rng
        self.absent_clips = [clip for clip in clips if clip not in video_clips]

    def _sample_captions(self, clips):
        return [self.annotations.sample_caption(clip, self.rng) for clip in clips]

    def _sample_other_clips(self, clip, count):
        return self.rng.sample(sorted(set(self.video_clips) - {clip}), count)

    def _sample_absent_captions(self, count):
        """Sample captions of absent clips, except generic ones ("a man is talking") that also match the video."""
        captions = []
        for clip in self.rng.sample(self.absent_clips, len(self.absent_clips)) * 3:
            (caption,) = self._sample_captions([clip])
            if not self.annotations.has_matching_clip(caption, self.video_clips) and caption not in captions:
                captions.append(caption)
            if len(captions) == count:
                return captions
        raise ValueError(f"Expected {count} captions that match none of {self.video_clips}, found {len(captions)}.")

    def build_options_question(self, clip):
        question, (answer,) = self.rng.choice(CAPTION_PROMPTS), self._sample_captions([clip])
        return build_choice_row(question, answer, self._sample_absent_captions(3), self.rng)

    def build_scene_question(self, clip):
        """Take the distractors from other clips of the video, so that only the question identifies the target clip."""
        annotations, rng = self.annotations, self.rng
        (caption,) = self._sample_captions([clip])
        answers = [word for word in annotations.list_nouns(clip) if word not in caption]
        video_nouns = {word for video_clip in self.video_clips for word in annotations.list_nouns(video_clip)}
        distractors = sorted(word for word in video_nouns if not annotations.has_word(clip, word))
        if not answers or len(distractors) < 3 or annotations.has_matching_clip(caption, {*self.video_clips} - {clip}):
            return None
        text = rng.choice(SCENE_TEMPLATES).format(caption)
        return build_choice_row(text[0].upper() + text[1:], rng.choice(answers), rng.sample(distractors, 3), rng)

    def build_video_bench_question(self, clip):
        if not self.annotations.video_bench_rows[clip]:
            return None
        row = self.rng.choice(self.annotations.video_bench_rows[clip])
        distractors = [text for letter, text in row["choices"].items() if letter != row["answer"]]
        return build_choice_row(row["question"], row["choices"][row["answer"]], distractors, self.rng)

    def build_order_question(self, clip):
        clips = sorted([clip, *self._sample_other_clips(clip, 1)], key=self.video_clips.index)
        answer, *distractors = self._sample_captions(clips)
        return build_choice_row("Which of these comes first in the video?", answer, distractors, self.rng)

    def build_absence_question(self, clip):
        (answer,) = self._sample_absent_captions(1)
        distractors = self._sample_captions([clip, *self._sample_other_clips(clip, 2)])
        return build_choice_row("Which of these is not shown in the video?", answer, distractors, self.rng)

    def build_count_question(self, clip):
        answer = str(self.video_clips.count(clip))
        distractors = [str(count) for count in range(1, MAX_OCCURRENCES + 1) if str(count) != answer]
        (caption,) = self._sample_captions([clip])
        question = f'How many separate times does the scene "{caption}" appear?'
        return build_choice_row(question, answer, distractors, self.rng)

    def build_whole_question(self, clip):
        answer, *distractors = self._sample_captions([clip, *self._sample_other_clips(clip, 3)])
        return build_choice_row("What does most of the video show?", answer, distractors, self.rng)

    def generate_rows(self, target_clips, categories):
        """Yield one row per category, each about a different entry of `target_clips`, which is consumed."""
        paths = list_frame_paths(self.video_clips)
        for category in categories:
            # "options" applies to every clip, so it is the fallback for a category that applies to none.
            builders = [(name, getattr(self, f"build_{name}_question")) for name in (category, "options")]
            attempts = ((name, clip, build_row(clip)) for name, build_row in builders for clip in target_clips)
            name, clip, row = next(attempt for attempt in attempts if attempt[2])
            target_clips.remove(clip)
            is_moment = name in ("options", "scene", "video_bench")
            span = {"span": get_clip_span(self.video_clips, clip)} if is_moment else {}
            yield {"video": paths, **row, **span, "category": f"moment/{name}" if is_moment else name}


def generate_category_rows(annotations, clips, clip_count, categories, video_count, rng):
    """Yield one row per category for each of `video_count` videos of `clip_count` clips."""
    for _ in range(video_count):
        video_clips = rng.sample(clips, clip_count)
        target_clips = rng.sample(video_clips, clip_count)
        if "whole" in categories:
            main_clip, repeat_count = target_clips[0], round(MAIN_CLIP_FRACTION * clip_count)
            target_clips = [main_clip] * len(categories)
            video_clips = [clip for clip in video_clips if clip != main_clip][: clip_count - repeat_count]
            start_index = rng.randrange(clip_count - repeat_count)
            video_clips[start_index:start_index] = [main_clip] * repeat_count
        yield from QuestionGenerator(annotations, clips, video_clips, rng).generate_rows(target_clips, categories)


def generate_count_rows(annotations, clips, clip_count, video_count, rng):
    """Yield count questions for videos in which four clips occur one to four times, never consecutively."""
    for _ in range(video_count):
        target_clips = rng.sample(clips, MAX_OCCURRENCES)
        video_clips = [clip for count, clip in enumerate(target_clips, 1) for _ in range(count)]
        video_clips += rng.sample(sorted(set(clips) - set(target_clips)), clip_count - len(video_clips))
        while any(first == second for first, second in pairwise(video_clips)):
            rng.shuffle(video_clips)
        generator = QuestionGenerator(annotations, clips, video_clips, rng)
        yield from generator.generate_rows(target_clips, ["count"] * len(target_clips))


def generate_training_rows(annotations, clips, shuffle_count, rng):
    """Yield rows with a caption as the question and its clip as the span. Each shuffle uses every clip once."""
    for _ in range(shuffle_count):
        for video_clips in batched(rng.sample(clips, len(clips)), TRAINING_CLIPS_PER_VIDEO):
            for clip in video_clips:
                captions = sorted(set(annotations.list_specific_captions(clip)))
                random.Random(clip).shuffle(captions)
                row = {"video": list_frame_paths(video_clips), "span": get_clip_span(video_clips, clip)}
                yield from (
                    row | {"question": text, "category": "caption"} for text in captions[:TRAINING_CAPTIONS_PER_CLIP]
                )


def iterate_file_specs(splits):
    """Yield each question file's name, its row generator, and that generator's arguments after `annotations`."""
    train_clips, test_clips = splits["train"], splits["test"]
    categories = ["video_bench", "scene", "scene", "options", "options", "options"]
    for split, clips, video_count in (("design", train_clips[:DESIGN_CLIP_COUNT], 25), ("test", test_clips, 50)):
        for clip_count in (16, 64):
            yield f"{split}-moment-{clip_count}", generate_category_rows, (clips, clip_count, categories, video_count)
        clips = clips[: ANSWER_CLIP_COUNTS[split]]
        yield f"{split}-answer-moment", generate_category_rows, (clips, 16, categories, video_count)
        for category in ("order", "absence", "whole"):
            yield f"{split}-answer-{category}", generate_category_rows, (clips, 16, [category] * 4, video_count // 2)
        yield f"{split}-answer-count", generate_count_rows, (clips, 16, video_count // 2)
    clips = test_clips[: ANSWER_CLIP_COUNTS["test"]]
    yield "test-answer-long", generate_category_rows, (clips, 64, categories * 3, 6)
    yield "train", generate_training_rows, (train_clips[DESIGN_CLIP_COUNT:], 2)


def extract_frames(video_path, directory):
    output_paths = [directory / f"{video_path.stem}-{index}.png" for index in range(FRAMES_PER_CLIP)]
    if not all(path.exists() for path in output_paths):
        with av.open(video_path) as container:
            frames = list(container.decode(video=0))
        for index, path in enumerate(output_paths):
            frames[int((index + 0.5) * len(frames) / FRAMES_PER_CLIP)].to_image().save(directory / "temporary.png")
            (directory / "temporary.png").replace(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("msrvtt", type=Path)
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    splits, annotations = load_splits(), Annotations(args.msrvtt)
    (args.output / "frames").mkdir(parents=True, exist_ok=True)
    for clip in tqdm(splits["train"] + splits["test"], "Extracting frames", disable=None):
        extract_frames(annotations.paths[clip], args.output / "frames")
    for name, generate_rows, arguments in iterate_file_specs(splits):
        rows = list(generate_rows(annotations, *arguments, random.Random(name)))
        (args.output / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        print(name, dict(Counter(row["category"] for row in rows)))


if __name__ == "__main__":
    main()
