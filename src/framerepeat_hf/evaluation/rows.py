"""Conversion of a question's answers to a row of a results file."""

from ..answers.intervals import compute_iop, compute_iou, contains_time
from ..answers.parser import extract_final_text
from ..data.questions import Question
from ..session import Answer
from ..utils.storage import hash_values
from ..video.input_files import get_display_name
from .metrics import TIMESTAMP_DIGITS
from .text_metrics import compute_rouge_l

EXCLUDED_ANSWER_FIELDS = ("revisor", "plan", "scores")


def build_result_row(question: Question, answers: dict[str, Answer], think: bool = False) -> dict[str, object]:
    file_names = [get_display_name(file) for file in question.files]
    return {
        "id": question.id,
        "video": get_display_name(question.video) if isinstance(question.video, str) else hash_values(file_names),
        "question": question.question,
        "options": question.options,
        "benchmark": question.benchmark,
        "groups": question.groups,
        "answer": question.answer,
        "spans": question.spans,
        "results": {name: _build_result(question, answer, think) for name, answer in answers.items()},
    }


def _build_result(question: Question, answer: Answer, think: bool) -> dict[str, object]:
    result = {key: value for key, value in vars(answer).items() if key not in EXCLUDED_ANSWER_FIELDS}
    result["frames"] = len(answer.timestamps)
    result["timestamps"] = [round(timestamp, TIMESTAMP_DIGITS) for timestamp in answer.timestamps]
    result["reason"] = answer.plan.reason if answer.plan else None
    result["correct"] = None if question.is_grounding else question.is_correct(answer.answer)
    result["unparsed"] = (answer.segment if question.is_grounding else answer.answer) is None
    if not question.options and question.answer is not None:
        result |= _score_open_answer(question.answer, answer, think)
    if answer.revisor:
        result["constrained"] = bool(answer.revisor.constrained)
    if question.spans:

        def has_timestamp_in_span(times: list[float]) -> bool:
            return any(contains_time(question.spans, time) for time in times)

        result["saw_span"] = has_timestamp_in_span(answer.timestamps)
        selected_timestamps = answer.added_timestamps or answer.repeated_timestamps
        result["repeated_span"] = has_timestamp_in_span(selected_timestamps) if selected_timestamps else None
        has_duration = any(end > start for start, end in question.spans)
        if question.is_grounding or (answer.segment and has_duration):
            result["iou"] = compute_iou(answer.segment, question.spans)
            result["iop"] = compute_iop(answer.segment, question.spans)
    return result


def _score_open_answer(reference: str, answer: Answer, think: bool) -> dict[str, object]:
    """Return an open question's metrics. Their keys are separate, so that no mean mixes them with those of letters."""
    text = answer.answer
    # A truncated direct completion is a prefix of the answer, whereas truncated reasoning contains no answer.
    if text is None and answer.cut_off and not think and not answer.revisor:
        text = extract_final_text(answer.reply) or None
    return {
        "answer": text,
        "unparsed": text is None,
        "correct": None,
        "log_prob": None,
        "rouge_l": compute_rouge_l(text or "", reference),
        "reference_log_prob": answer.log_prob,
    }
