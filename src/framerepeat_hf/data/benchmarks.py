"""Readers for benchmark formats, which are detected by field names. `register_format` adds a reader."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from ..answers.intervals import TimeInterval
from ..answers.parser import extract_final_text, parse_answer
from ..query.option_lists import LETTERS
from ..query.parser import Query
from ..utils.redaction import format_value
from .answer_labels import resolve_index, resolve_label, resolve_text
from .cell_parsers import Row, decode_cell, parse_list, parse_object, parse_spans, parse_text, parse_time, read_groups
from .choices import Choices, group_columns, read_choices, read_option_columns, split_inline_options
from .context import DatasetContext
from .conversations import pair_turns, split_conversation
from .default_format import read_default_row
from .questions import Question

Reader = Callable[[Row, DatasetContext], Question]
AnswerResolver = Callable[[object, Choices], str]
RowSplitter = Callable[[Row], list[Row]]
RowPredicate = Callable[[Row, DatasetContext], bool]


class UnsupportedRowError(ValueError):
    """A row that is valid in its benchmark but cannot be used here, such as one whose answer is withheld."""


@dataclass(frozen=True)
class DatasetFormat:
    """A benchmark's format. `split_row` returns one row per question; `predicate` tests the row's values."""

    name: str
    fields: frozenset[str]
    read_row: Reader
    split_row: RowSplitter | None
    predicate: RowPredicate | None


DATASET_FORMATS: list[DatasetFormat] = []


def register_format(
    name: str, *fields: str, split_row: RowSplitter | None = None, predicate: RowPredicate | None = None
) -> Callable[[Reader], None]:
    """Register a reader for rows that have all of `fields`, in lowercase. The first matching format is used."""
    return lambda reader: DATASET_FORMATS.append(DatasetFormat(name, frozenset(fields), reader, split_row, predicate))


def _build_question(
    video: str | tuple[str, ...], text: object, options: object, answer: object, resolve: AnswerResolver
) -> Question:
    choices = read_choices(options)
    return Question(video, parse_text(text), choices.texts, resolve(answer, choices))


def _get_index_resolver(context: DatasetContext) -> AnswerResolver:
    return partial(resolve_index, index_base=context.index_base or 0)


def _read_columns(row: Row, prefix: str) -> list[object]:
    """Read the option columns from `{prefix}0`. `row` omits an empty cell, which must not shift the indices."""
    columns = tuple({f"{prefix}0": None, f"{prefix}1": None} | row)
    return read_option_columns(row, group_columns(columns)[prefix])


@register_format("Video-MME", "videoid", "question", "options", "answer")
def _read_video_mme_row(row: Row, context: DatasetContext) -> Question:
    name = row["videoid"]
    paths = [f"{parent}{name}.{suffix}" for parent in ("data/", "") for suffix in ("mp4", "MP4", "mkv")]
    subtitles = context.find_path(f"subtitle/{name}.srt", f"../subtitle/{name}.srt") if context.use_subtitles else ""
    return replace(
        _build_question(context.find_path(*paths), row["question"], row["options"], row["answer"], resolve_label),
        id=parse_text(row.get("question_id")),
        groups=read_groups(row, "duration", "task_type"),
        subtitles=subtitles if os.path.isfile(subtitles) else None,  # Some videos have no subtitle file.
    )


@register_format("LongVideoBench", "video_path", "question", "correct_choice")
def _read_longvideobench_row(row: Row, context: DatasetContext) -> Question:
    video = context.find_path(f"videos/{row['video_path']}", row["video_path"])
    options = row.get("candidates")
    if not options:
        options = _read_columns(row, "option")
        while options and options[-1] == "N/A":
            options.pop()
    name = row.get("subtitle_path")
    return replace(
        _build_question(video, row["question"], options, row["correct_choice"], _get_index_resolver(context)),
        id=parse_text(row.get("id")),
        groups=read_groups(row, "duration_group", "question_category"),
        subtitles=context.find_path(f"subtitles/{name}", f"../subtitles/{name}", name) if name else None,
        subtitle_offset=parse_time(row.get("starting_timestamp_for_subtitles", 0)) if name else 0.0,
    )


@register_format("MLVU", "video", "question", "candidates", "answer", "question_type")
def _read_mlvu_row(row: Row, context: DatasetContext) -> Question:
    task = context.file.stem if context.file else ""
    video = context.find_path(row["video"], f"{task}/{row['video']}", f"video/{task}/{row['video']}")
    question = _build_question(video, row["question"], row["candidates"], row["answer"], resolve_text)
    return replace(question, groups={"task": [str(row["question_type"])]})


def _is_mlvu_open_task(row: Row, context: DatasetContext) -> bool:
    return row.get("question_type") in ("subPlot", "summary")


@register_format("MLVU", "video", "duration", "question", "answer", "question_type", predicate=_is_mlvu_open_task)
def _reject_mlvu_open_task(row: Row, context: DatasetContext) -> Question:
    raise UnsupportedRowError(f"MLVU's open task {row['question_type']!r} is unsupported: it needs a judge model")


@register_format("MLVU", "video_name", "question", "candidates", "answer", "task_type")
def _read_mlvu_hub_row(row: Row, context: DatasetContext) -> Question:
    text, _ = split_inline_options(parse_text(row["question"]))
    video = context.find_path(row["video_name"])
    question = _build_question(video, text, row["candidates"], row["answer"], resolve_label)
    return replace(question, id=parse_text(row.get("question_id")), groups={"task": [str(row["task_type"])]})


def _parse_time_reference(text: object) -> list[TimeInterval]:
    times = sorted(map(parse_time, re.findall(r"\d+(?::\d+)+", str(text))))
    return [(times[0], times[-1])] if times else []


def _split_qa_list(row: Row) -> list[Row]:
    return [row | parse_object(item) for item in parse_list(row["qa"])]


@register_format("MotionBench", "key", "qa", "video_path", "question_type", split_row=_split_qa_list)
def _read_motionbench_row(row: Row, context: DatasetContext) -> Question:
    if row["answer"] == "NA":
        raise UnsupportedRowError("answer='NA': MotionBench withholds the answers of its test split")
    text, options = split_inline_options(parse_text(row["question"]))
    paths = [f"{parent}{row['video_path']}" for parent in ("", "self-collected/", "public-dataset/")]
    question = _build_question(context.find_path(*paths), text, options, row["answer"], resolve_label)
    return replace(question, id=parse_text(row.get("uid")), groups=read_groups(row, "question_type"))


@register_format("LVBench", "key", "qa", split_row=_split_qa_list)
def _read_lvbench_row(row: Row, context: DatasetContext) -> Question:
    text, options = split_inline_options(parse_text(row["question"]))
    return replace(
        _build_question(context.find_path(f"{row['key']}.mp4"), text, options, row["answer"], resolve_label),
        id=parse_text(row.get("uid")),
        spans=_parse_time_reference(row.get("time_reference")),
        groups=read_groups(row, "question_type"),
    )


@register_format("Video-Holmes", "video_id", "question_type", "question", "options", "answer")
def _read_video_holmes_row(row: Row, context: DatasetContext) -> Question:
    video = context.find_path(f"videos_cropped/{row['video_id']}.mp4", f"{row['video_id']}.mp4")
    question = _build_question(video, row["question"], row["options"], row["answer"], resolve_label)
    return replace(question, id=parse_text(row.get("question_id")), groups=read_groups(row, "question_type"))


def _split_llava_video_row(row: Row) -> list[Row]:
    turns = map(parse_object, parse_list(row["conversations"]))
    texts = [turn["value"] for turn in turns if turn.get("from") != "system"]
    return [row | {"question": question, "answer": answer} for question, answer in pair_turns(texts)]


@register_format("LLaVA-Video-178K", "video", "conversations", split_row=_split_llava_video_row)
def _read_llava_video_row(row: Row, context: DatasetContext) -> Question:
    query = Query.parse(parse_text(row["question"]))
    if not query.options:
        raise ValueError("the user turn has no labeled options; use the multiple-choice files (*_mc_*)")
    video = context.find_path(row["video"])
    question = _build_question(video, query.question, query.options, row["answer"], resolve_label)
    return replace(question, id=parse_text(row.get("id")))


def _build_next_qa_question(row: Row, context: DatasetContext, name: str, resolve: AnswerResolver) -> Question:
    video = context.find_path(f"{context.vidor_names.get(name, name)}.mp4", f"{name}.mp4")
    question = _build_question(video, row["question"], _read_columns(row, "a"), row["answer"], resolve)
    return replace(question, id=f"{name}_{row['qid']}", groups=read_groups(row, "type"))


@register_format("NExT-QA", "video", "question", "answer", "qid", "a0")
def _read_next_qa_row(row: Row, context: DatasetContext) -> Question:
    return _build_next_qa_question(row, context, str(row["video"]), _get_index_resolver(context))


@register_format("NExT-GQA", "video_id", "question", "answer", "qid", "a0")
def _read_next_gqa_row(row: Row, context: DatasetContext) -> Question:
    name = str(row["video_id"])
    locations = parse_object(parse_object(context.gqa_spans[name])["location"])
    spans = []
    for span in parse_list(locations[str(row["qid"])]):
        start, end = sorted(float(str(time)) for time in parse_list(span))
        spans.append((max(0.0, start), end))
    return replace(_build_next_qa_question(row, context, name, resolve_text), spans=spans)


@register_format("Charades-STA", "line", predicate=lambda row, _: "question" not in row)
def _read_charades_row(row: Row, context: DatasetContext) -> Question:
    if not (match := re.fullmatch(r"(\S+) +(\S+) +(\S+)##(.+)", str(row["line"]))):
        raise ValueError("each line of a .txt file must have the Charades-STA format 'ID start end##sentence'")
    start, end = sorted(map(parse_time, match.group(2, 3)))
    return Question(context.find_path(f"{match[1]}.mp4"), parse_text(match[4]), spans=[(start, end)])


@register_format("PerceptionTest", "video_name", "question", "options", "answer_id")
def _read_perception_test_row(row: Row, context: DatasetContext) -> Question:
    video = context.find_path(f"videos/{row['video_name']}.mp4", f"{row['video_name']}.mp4")
    question = _build_question(video, row["question"], row["options"], row["answer_id"], _get_index_resolver(context))
    return replace(question, id=f"{row['video_name']}_{row.get('question_id', 0)}")


@register_format("STAR", "question_id", "question", "video_id", "start", "end", "answer", "choices")
def _read_star_row(row: Row, context: DatasetContext) -> Question:
    video = context.find_path(f"{row['video_id']}.mp4")
    return replace(
        _build_question(video, row["question"], row["choices"], row["answer"], resolve_text),
        video_start=parse_time(row["start"]),
        video_end=parse_time(row["end"]),
        id=str(row["question_id"]),
        groups={"type": [str(row["question_id"]).split("_")[0]]},
    )


_MVBENCH_TASKS_BY_DIRECTORY = {
    "star/Charades_v1_480": ("action_sequence", "action_prediction", "object_interaction"),
    "clevrer/video_validation": (
        *("object_existence", "moving_direction", "moving_count", "moving_attribute", "counterfactual_inference"),
    ),
    "perception/videos": ("object_shuffle", "action_count", "state_change", "character_order"),
    "ssv2_video": ("action_antonym",),
    "Moments_in_Time_Raw/videos": ("fine_grained_action",),
    "FunQA_test/test": ("unexpected_action",),
    "sta/sta_video": ("action_localization",),
    "scene_qa/video": ("scene_transition",),
    "nturgbd": ("fine_grained_pose",),
    "vlnqa": ("egocentric_navigation",),
    "tvqa/frames_fps3_hq": ("episodic_reasoning",),
}
_MVBENCH_DIRECTORIES = {task: path for path, tasks in _MVBENCH_TASKS_BY_DIRECTORY.items() for task in tasks}
_MVBENCH_FIELDS = {
    *("video", "question", "candidates", "answer", "start", "end"),
    *("accurate_start", "accurate_end", "fps", "show_name", "subtitle"),
}
_MVBENCH_FRAME_RATE = 3.0


def _is_mvbench_row(row: Row, context: DatasetContext) -> bool:
    """Return whether the file is named after a task, or `row` is trimmed and has only MVBench's fields."""
    if context.name in _MVBENCH_DIRECTORIES:
        return True
    has_text_answer = isinstance(row.get("candidates"), list) and row.get("answer") in parse_list(row["candidates"])
    return "start" in row and row.keys() <= _MVBENCH_FIELDS and has_text_answer


@register_format("MVBench", "video", "question", "candidates", "answer", predicate=_is_mvbench_row)
def _read_mvbench_row(row: Row, context: DatasetContext) -> Question:
    directory = _MVBENCH_DIRECTORIES.get(context.name)
    name = parse_text(row["video"])
    paths = [f"{parent}{directory}/{name}" for parent in ("video/", "", "../video/")] if directory else []
    video = context.find_video(*paths, name)
    # Unlike in the default format, `start` and `end` trim the video, and `fps` is the rate of a frame directory.
    start, end = parse_spans([row["start"], row["end"]])[0] if "start" in row or "end" in row else (None, None)
    frame_rate = parse_time(row.pop("fps", _MVBENCH_FRAME_RATE))
    return replace(
        _build_question(video, row["question"], row["candidates"], row["answer"], resolve_text),
        video_start=start,
        video_end=end,
        groups={"task": [context.name]} if directory else {},
        video_keys={} if isinstance(video, str) else {"sample_fps": frame_rate},
    )


@register_format("QVHighlights", "qid", "query", "vid", predicate=lambda row, _: "question" not in row)
def _read_qvhighlights_row(row: Row, context: DatasetContext) -> Question:
    name = parse_text(row["vid"])
    if not (spans := parse_spans(row["relevant_windows"])):
        raise KeyError("relevant_windows")
    video = context.find_path(f"{name}.mp4", f"videos/{name}.mp4", name)
    return Question(video, parse_text(row["query"]), spans=spans, id=parse_text(row["qid"]))


def _lacks_default_fields(row: Row, context: DatasetContext) -> bool:
    """Exclude rows in the default format, whose extra columns can match a benchmark's generic field names."""
    return not {"video", "question"} <= row.keys()


@register_format(
    "CoT-Vid", "task_name", "video_name", "question", "answer_number", "candidates", predicate=_lacks_default_fields
)
def _read_cot_vid_row(row: Row, context: DatasetContext) -> Question:
    # The published paths are absolute on the authors' machine, so their longest existing suffix is used.
    components = parse_text(row["video_name"]).split("/")
    video = context.find_path(*("/".join(components[index:]) for index in range(len(components))))
    if row["candidates"] == -1:
        question = Question(video, parse_text(row["question"]), answer=parse_text(row["answer"]))
    else:
        resolve = _get_index_resolver(context)
        question = _build_question(video, row["question"], row["candidates"], row["answer_number"], resolve)
        answer = parse_text(row.get("answer"))
        is_option_text = answer in question.options and answer not in LETTERS
        if is_option_text and not question.is_correct(LETTERS[question.options.index(answer)]):
            raise ValueError(f"answer_number={row['answer_number']} is not the index of answer={answer!r}")
    return replace(question, groups={"task": [parse_text(row["task_name"])]})


def _is_activitynet_row(row: Row, context: DatasetContext) -> bool:
    is_activitynet_id = re.fullmatch(r"v_.+_\d+", str(row.get("question_id")))
    return bool(is_activitynet_id) and _lacks_default_fields(row, context)


@register_format("ActivityNet-QA", "video_name", "question", "question_id", predicate=_is_activitynet_row)
def _read_activitynet_row(row: Row, context: DatasetContext) -> Question:
    if "answer" not in row:
        row = row | context.activitynet_answers.get(row["question_id"], {})
    if not (answer := parse_text(row["answer"])):
        raise KeyError("answer")
    # The ID is taken from question_id, because a spreadsheet corrupts a video_name that starts with a minus sign.
    name = str(row["question_id"]).rpartition("_")[0]
    return Question(
        context.find_path(f"{name}.mp4", name, f"all_test/{name}", name.removeprefix("v_")),
        parse_text(row["question"]),
        answer=answer,
        id=str(row["question_id"]),
        groups=read_groups(row, "type", "question_type"),
    )


@register_format("IG-VLM", "video_name", "question", "question_id", "answer", "a0", predicate=_lacks_default_fields)
def _read_ig_vlm_row(row: Row, context: DatasetContext) -> Question:
    video = context.find_path(f"{row['video_name']}.mp4", row["video_name"])
    question = _build_question(video, row["question"], _read_columns(row, "a"), row["answer"], resolve_text)
    return replace(question, id=parse_text(row["question_id"]), groups=read_groups(row, "question_type"))


@register_format("Video-R1", "problem", "solution", "path", predicate=_lacks_default_fields)
def _read_video_r1_row(row: Row, context: DatasetContext) -> Question:
    if row.get("data_type", "video") != "video":
        raise UnsupportedRowError(f"'data_type' must be 'video', got {format_value(row['data_type'])}")
    video, answer = context.find_video(row["path"]), extract_final_text(parse_text(row["solution"]))
    text, options = parse_text(row["problem"]), decode_cell(row.get("options"))
    if not options:
        text, options = split_inline_options(text)
    if not answer:
        raise KeyError("solution")
    if options or row.get("problem_type") == "multiple choice":
        question = _build_question(video, text, options, answer, resolve_label)
    else:
        question = Question(video, text, answer=answer)
    return replace(question, id=parse_text(row.get("problem_id")), groups=read_groups(row, "problem_type"))


def _read_chat_row(row: Row, context: DatasetContext) -> Question:
    _, options = split_inline_options(parse_text(row["question"]))
    answer = parse_text(row["answer"])
    if options:
        # An assistant turn is free text, such as "The answer is B."
        if (letter := parse_answer(answer, options)) is None:
            raise ValueError(f"the assistant turn {format_value(answer)} does not select exactly one option")
        answer = f"{letter}. {options[LETTERS.index(letter)]}"
    return read_default_row(row | {"answer": answer}, tuple(row), context)


for _keys in (("messages",), ("conversations", "videos")):
    register_format("ShareGPT", *_keys, split_row=split_conversation, predicate=_lacks_default_fields)(_read_chat_row)
