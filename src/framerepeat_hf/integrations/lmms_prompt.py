"""Parsing the prompt of an lmms-eval task, and reporting a completion that has no answer."""

from collections.abc import Sequence

from ..answers.parser import parse_answer
from ..query.option_lists import LETTERS, find_option_lists
from ..query.parser import Query
from ..query.sentence_splitter import split_sentences


def parse_task_prompt(prompt: str) -> tuple[str, tuple[str, ...]]:
    """Return the question text, including any subtitles, and the options.

    Instructions after the options are removed, because the session adds an answer instruction.
    """
    prompt = prompt.replace("\r\n", "\n")
    options = Query.parse(prompt).options
    matches = [match for match in find_option_lists(prompt) if options and tuple(match.texts[:-1]) == options[:-1]]
    if not matches:
        return prompt, options
    option_list = matches[-1]
    if option_list.is_numbered:
        # The task expects a completion such as "Option 2", and would score a letter as incorrect.
        return prompt, ()
    # The last option may share its line with an instruction, or continue on the next line.
    prefix, suffix = prompt[: option_list.start], prompt[option_list.labels[-1].end :].partition(options[-1])[2]
    labels = [sentence for sentence in split_sentences(prefix)[-1:] if sentence.is_options_label]
    context = [sentence for sentence in split_sentences(suffix) if not sentence.is_instruction]
    texts = prefix[: labels[0].start] if labels else prefix, suffix[context[0].start :] if context else ""
    return "\n".join(filter(None, map(str.strip, texts))), options


def format_unparsed_completion(options: Sequence[str], target: object) -> str:
    """Return an incorrect option, because several tasks pick a random option for an empty completion."""
    text, letters = str(target).strip(), LETTERS[: len(options)]
    candidate_letters = [parse_answer(text, options)] if options and target is not None else []
    if text.isdecimal():
        # Tasks index options from 0 or from 1, and an option's text may be a number too.
        candidate_letters += [letters[index] for index in (int(text), int(text) - 1) if 0 <= index < len(letters)]
    correct_letters = list(filter(None, candidate_letters))
    incorrect_letters = [letter for letter in letters if letter not in correct_letters]
    incorrect_letters += [letter for letter in letters if letter not in correct_letters[:1]]
    return f"{incorrect_letters[0]} (unparsed)" if correct_letters and incorrect_letters else ""
