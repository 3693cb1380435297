import random
import string

import pytest

from framerepeat_hf import parse_answer
from framerepeat_hf.answers.parser import extract_final_text, is_bare_answer, parse_completion

PETS = ["dog", "cat", "horse", "bird"]
OPTIONS = ["a man", "red car", "car", "Not at all"]


@pytest.mark.parametrize(
    ("completion", "letter"),
    [
        ("A man walks in. The answer is C.", "C"),
        ("The answer is B because A is wrong and D is unseen.", "B"),
        ("Option (A) is wrong. <answer>B</answer>", "B"),
        ("Answer: B", "B"),
        ("Cannot tell", None),
        ("b", "B"),
        (" (D).", "D"),
        ("**Answer:** C. car", "C"),
        ("The correct option is (A)", "A"),
        ("\\boxed{\\text{D}}", "D"),
        ("<think>The answer is A.</think>\nB", "B"),
        ("<think>The answer is A, or", None),
        ("The answer is A. No, the answer is D.", "D"),
        ("The answer is B or C.", None),
        ("The answer is not B.", None),
        ("B is wrong.", None),
        ("A dog runs.", None),
        ("A. a man\nB. red car", None),
        ("E", None),
        ("", None),
        ("It is a red car.", "B"),
        ("not at all", "D"),
        ("It isn't a red car.", None),
        ("A man and a red car", None),
        ("The answer is a man", "A"),
    ],
)
def test_parse_answer_returns_expected_letter(completion, letter):
    assert parse_answer(completion, OPTIONS) == letter


def test_parse_answer_handles_random_text():
    rng = random.Random(0)
    fragments = [*string.printable, "answer is ", "<answer>", "</answer>", "<think>", "</think>", "(B)", *OPTIONS]
    for _ in range(2000):
        noise = "".join(rng.choices(fragments, k=rng.randint(0, 12)))
        assert parse_answer(noise, OPTIONS) in (None, *"ABCD")
        letter = rng.choice("ABCD")
        assert parse_answer(f"<think>{noise}</think><answer>{letter}</answer>", OPTIONS) == letter


UNAMBIGUOUS_TEMPLATES = [
    "The answer is {X}. This answer is based on the whiskers.",
    "The animal shown is {X}. a {pet}. It does not bark.",
    "I checked every frame.\n\n{X}",
    "### Final Answer\n{X}",
    "So option {X} is the best match.",
    "答案是（{X}）",
    "正确选项是{X}",
    "选{X}",
    "应该选择{X}，因为它不叫。",
    "{X}选项正确。",
    "【答案】{X}",
    "答案：{X}。{Y}不对。",
    '{{"answer": "{X}"}}',
    "{Y} is wrong. {X} is correct.",
    "Option {Y} does not fit, so I would go with {X}.",
    "Option {Y} shows fur. Option {X} shows a tail. Therefore, option {X} fits.",
    "{Y}. {other}: not seen\n{X}. {pet}: seen\n\nAnswer: {X}",
    "I'd say {X}",
    "Therefore, {X}.",
    "Based on the video, {X} is the most likely answer.",
    "The answer is not {Y}, it is {X}.",
    "It is not a {other} so the answer is {X}.",
    "没有狗所以答案是{X}",
    "It is ({X}), not ({Y}).",
    "It is a {pet}, not a {other}.",
    "It is not a {other}, but a {pet}.",
    "The animal is a {pet}. This is clear from its shape. There is no {other} in the video.",
    "{X}. {pet}\n\nWithout more frames the answer is hard to justify further.",
    "Caption {X}",
    "Sentence {X}: {pet}.",
    "Option {number}",
    "**Choice #{number}**",
    "选项{number}",
    "Option ({number})",
    "The best caption for the video is:\n\n- Caption {X}: {pet}.\n\nCaption {Y} is incorrect.",
    "<|begin_of_box|>{X}<|end_of_box|>",
    "<think>{Y}?</think><answer>Not {Y}. I pick <|begin_of_box|>{X}<|end_of_box|>.</answer>",
    "◁think▷The answer is {Y}.◁/think▷{X}",
    "{X}<|im_end|>",
]
AMBIGUOUS_TEMPLATES = [
    "Option {X} is wrong.",
    "Option {number} is wrong.",
    "Caption {X} or Caption {Y}",
    "Option {number}: {other}",
    "Option {number}0",
    "Option {number} or {other_number}",
    "Caption {number}/{other_number}",
    "He repeats the sentence {number} times.",
    "Caption {X} is less accurate.",
    "Caption {X} describes an animal, but the video shows a car.",
    "Neither sentence {X} nor sentence {Y} fits.",
    "<thinking>The answer is {X}, or",
    "I would not choose {X}.",
    "I don't think the answer is {X}.",
    "If the answer is {X}, it would bark.",
    "It could be option {X} or {Y}.",
    "The best options are {X}. {pet} and {Y}. {other}.",
    "The answer is {X}. {pet} or {Y}. {other}.",
    "The answer is {X}. Actually, the answer is unclear.",
    "The answer is {X}. Wait, it is {Y}.",
    "The answer is {X}. {other}",
    "I don't think it is {X}.",
    "If it barks, it is {X}.",
    "Is it option {X}?",
    "It looks like a {pet}. It is actually a {other}.",
    "A {pet} comes in. A {other} comes in.",
    "A {pet} is one option. I cannot tell from these frames.",
    "It is a {pet} or a fox.",
    "He takes vitamin {X}.",
    "We can rule out ({X}).",
    "不选{X}",
    "答案不是{X}",
    "答案是{X}或{Y}",
    "选项{X}是错误的。",
    "<think>So I write <answer>{X}</answer>, but wait",
    "<think>Hm.</think><rethink>The answer is \\boxed{{{X}}}, or",
]


def generate_completions(template):
    for x, pet in zip("ABCD", PETS, strict=True):
        for y, other in zip("ABCD", PETS, strict=True):
            if x != y:
                numbers = {"number": "ABCD".index(x) + 1, "other_number": "ABCD".index(y) + 1}
                yield x, template.format(X=x, Y=y, pet=pet, other=other, **numbers)


@pytest.mark.parametrize("template", UNAMBIGUOUS_TEMPLATES)
def test_parse_answer_parses_unambiguous_completion_for_each_option(template):
    for letter, completion in generate_completions(template):
        assert parse_answer(completion, PETS) == letter, completion


@pytest.mark.parametrize("template", AMBIGUOUS_TEMPLATES)
def test_parse_answer_returns_none_for_ambiguous_completion(template):
    for _, completion in generate_completions(template):
        assert parse_answer(completion, PETS) is None, completion


@pytest.mark.parametrize(
    ("completion", "options", "expected"),
    [
        ('I prefer the caption "A man runs".', ["A dog sits", "A man runs"], "B"),
        ("Statement 1 only", ["Statement 2 only", "Statement 1 only"], "B"),
        ("Statement 2 is correct.", ["1 only", "1 and 2", "2 only"], None),
        ("Option 2", ["2", "3", "1"], None),
        ("Option 3", ["cat", "dog"], None),
        ("Option 2", ["Option 1: cat", "Option 2: dog"], "B"),
    ],
)
def test_option_content_is_not_parsed_as_label(completion, options, expected):
    assert parse_answer(completion, options) == expected


def test_parse_answer_matches_chinese_option_text():
    options = ["狗", "猫", "没有动物"]
    assert [
        parse_answer(completion, options) for completion in ("视频里是一只猫。", "这不是猫。", "里面没有动物")
    ] == ["B", None, "C"]


def test_starts_in_reasoning_requires_closing_tag():
    truncated = "The answer is A, but wait"
    assert extract_final_text(truncated, starts_in_reasoning=True) == ""
    assert parse_completion(truncated, PETS, starts_in_reasoning=True) is None
    assert parse_completion(truncated, None, starts_in_reasoning=True) is None
    assert parse_completion(f"{truncated}</think>B", PETS, starts_in_reasoning=True) == "B"


def test_is_bare_answer_rejects_additional_text():
    assert is_bare_answer("The answer is B. cat", PETS)
    assert not is_bare_answer("B, since it purrs", PETS)
