"""Formatting a question and its options as a prompt."""

from collections.abc import Sequence

from .option_lists import LETTERS, split_option_labels

DIRECT_ANSWER_INSTRUCTION = "Answer with the option's letter from the given choices directly."
GROUNDING_TEMPLATE = 'When does this happen in the video: "{}" Give the interval as [start, end] in seconds.'
_THINK_INSTRUCTION = "Think step by step inside <think> </think>, then give {answer} inside <answer> </answer>."


def append_options(question: str, options: Sequence[str] | None) -> str:
    """Return `question` followed by one line for each labeled option. This is the text that scorers receive."""
    return "\n".join([question, *(f"{LETTERS[index]}. {text}" for index, text in enumerate(options or ()))])


def format_question_prompt(question: str, options: Sequence[str] | None, think: bool = False) -> str:
    text = append_options(question, options)
    if think:
        return f"{text}\n{_THINK_INSTRUCTION.format(answer=describe_answer_format(options))}"
    return f"{text}\n{DIRECT_ANSWER_INSTRUCTION}" if options else text


def describe_answer_format(options: Sequence[str] | None) -> str:
    return "the option's letter" if options else "your answer"


def strip_option_labels(options: Sequence[str]) -> list[str]:
    """Remove labels such as "A. " if every option starts with the label of its index."""
    labeled = split_option_labels(options, allow_nouns=True)
    return labeled[1] if labeled and labeled[0] == list(LETTERS[: len(options)]) else list(options)
