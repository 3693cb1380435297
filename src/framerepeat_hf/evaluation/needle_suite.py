"""A seeded needle-in-a-haystack suite with known evidence frames, built from directories of photos."""

import random
from pathlib import Path

from PIL import Image, ImageOps
from tqdm.auto import tqdm

from ..data.questions import Question, serialize_questions
from ..query.option_lists import LETTERS
from ..runs.outputs import OutputManager
from ..utils.storage import get_file_hash, write_atomically, write_text

FRAME_SIZE = (384, 384)
FRAMES_PER_SECOND = 2
MIN_NEEDLES, MAX_NEEDLES = 4, 16
MIN_BACKGROUND_FRAMES = 4
DISTRACTOR_COUNT = 3
PHOTO_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp")
NEEDLE_QUESTIONS = (
    "Which of these appears in the video?",
    "Which of the following can be seen at some point in the video?",
    "One of these is shown briefly. Which one?",
    "What is visible in one of the frames?",
)
CONTROL_QUESTIONS = (
    "Which of these is on screen for the longest time?",
    "Which of the following is shown in the most frames of the video?",
)


def build_needle_suite(
    photos: str | Path,
    output: str | Path,
    num_videos: int = 40,
    num_frames: int = 16,
    questions_per_video: int = 8,
    seed: int = 0,
    *,
    overwrite: bool = False,
) -> list[Question]:
    """Write `output/questions.jsonl` and the frames that it lists, and return the questions.

    A video repeats one background photo, with 4 to 16 single needle frames of distinct other classes. The options of
    a needle question are one of those classes and three absent ones, and its span is that frame's timestamp. One
    control question per video asks which class has the most frames.

    Args:
        photos: a directory with one subdirectory of photos for each class.
        output: the output directory. An existing suite in it is replaced.
        num_videos: the number of videos.
        num_frames: the number of frames per video.
        questions_per_video: the maximum number of needle questions per video.
        seed: the random seed for the photos and their frame indices.
        overwrite: also replace a `questions.jsonl` that this function did not write.
    """
    classes = _list_photos_by_class(Path(photos))
    max_needles = min(MAX_NEEDLES, num_frames - MIN_BACKGROUND_FRAMES, len(classes) - 1 - DISTRACTOR_COUNT)
    if max_needles < MIN_NEEDLES:
        raise ValueError(
            f"Expected num_frames >= 8 and at least 8 class subdirectories in photos={str(photos)!r}, "
            f"got num_frames={num_frames} and {len(classes)} subdirectories with photos."
        )
    directory = Path(output).absolute()
    if directory.exists() and directory.samefile(photos):
        raise ValueError(f"output={str(output)!r} is also an input (photos), where `frames` would become a class.")
    photos_by_frame: dict[str, Path] = {}

    def register_frame(photo: Path) -> str:
        frame = str(directory / "frames" / f"{get_file_hash(photo)}.jpg")
        photos_by_frame[frame] = photo
        return frame

    questions = []
    for video_index in range(num_videos):
        rng = random.Random(f"{seed}-{video_index}")
        background, *other_classes = rng.sample(list(classes), len(classes))
        needle_count = rng.randint(MIN_NEEDLES, max_needles)
        inserted, absent = other_classes[:needle_count], other_classes[needle_count:]
        needle_indices = dict(zip(inserted, rng.sample(range(num_frames), needle_count), strict=True))
        frames = [register_frame(rng.choice(classes[background]))] * num_frames
        for name, frame_index in needle_indices.items():
            frames[frame_index] = register_frame(rng.choice(classes[name]))
        for name in [*inserted[:questions_per_video], background]:
            is_needle = name in needle_indices
            options = [name, *rng.sample(absent if is_needle else inserted, DISTRACTOR_COUNT)]
            rng.shuffle(options)
            question = Question(
                video=tuple(frames),
                question=rng.choice(NEEDLE_QUESTIONS if is_needle else CONTROL_QUESTIONS),
                options=options,
                answer=LETTERS[options.index(name)],
                spans=[(needle_indices[name] / FRAMES_PER_SECOND,) * 2] if is_needle else [],
                id=f"{video_index}-{name}",
                groups={"kind": ["needle" if is_needle else "control"]},
            )
            questions.append(question)
    _write_suite(questions, photos_by_frame, directory / "questions.jsonl", overwrite)
    return questions


def _write_suite(questions: list[Question], photos_by_frame: dict[str, Path], path: Path, overwrite: bool) -> None:
    text = serialize_questions(questions, path)
    with OutputManager("needles", photos_by_frame.values(), overwrite) as output_manager:
        manifest = output_manager.get_manifest(path)
        output_manager.reserve_path(path, lambda: manifest.matches_output() or path.read_bytes() == text.encode())
        for frame, photo in tqdm(photos_by_frame.items(), desc="Writing frames", disable=None):
            # A frame is named after its photo's hash, so an existing one is up to date.
            if not Path(frame).exists():
                _write_frame(photo, frame)
        with output_manager.record_write(path):
            write_text(path, text)


def _list_photos_by_class(directory: Path) -> dict[str, list[Path]]:
    classes = {}
    for subdirectory in sorted(directory.iterdir()):
        if subdirectory.is_dir() and not subdirectory.name.startswith("."):
            files = [file for file in subdirectory.iterdir() if file.suffix.lower() in PHOTO_SUFFIXES]
            classes[subdirectory.name.replace("_", " ")] = sorted(file for file in files if file.name[0] != ".")
    return {name: files for name, files in classes.items() if files}


def _write_frame(photo: Path, frame: str) -> None:
    with Image.open(photo) as image, write_atomically(frame) as temporary_path:
        rgb_image = ImageOps.exif_transpose(image).convert("RGB")
        ImageOps.pad(rgb_image, FRAME_SIZE, color="white").save(temporary_path, quality=95)
