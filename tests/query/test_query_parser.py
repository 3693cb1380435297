import random
import time
import timeit

import pytest

from framerepeat_hf.integrations.lmms_prompt import parse_task_prompt
from framerepeat_hf.query.parser import Query
from framerepeat_hf.query.prompts import format_question_prompt

PETS = ("dog", "cat")
SELECTION_INSTRUCTION = (
    "Select the best answer to the following multiple-choice question based on the video and the subtitles. "
    "Respond with only the letter (A, B, C, or D) of the correct option."
)
REASONING_INSTRUCTION = (
    "Please think about this question as if you were a human pondering deeply. Engage in an internal dialogue using "
    "expressions such as 'let me think', 'wait', 'Hmm', etc. It's encouraged to include self-reflection. Provide your "
    "detailed reasoning between the <think> </think> tags, and then give your final answer between the <answer> "
    "</answer> tags."
)
QUESTIONS = [
    "Which pet?",
    "Select the best description of the red car.",
    "Think about the man in red. What does he hold?",
    "Did John A. Smith meet Mary B. Jones?",
    "A man comes in.\nHe puts something down.\nWhat is it?",
    "Put these in order:\n1. He sits.\n2. She answers.",
    "What is the order?\n① Study\n② Sleep",
    "How many people eat? (Excluding himself)",
    "What does he hold? I mean the man in red.",
    "When the subtitle 'Wait. Please answer the question. Now' appears, who is there?",
    "The teacher writes an answer on the board. What colour is it?",
    "Look at the question on the board. Who wrote it?",
    "The boy must answer quickly. What does he say?",
    "Which letter is on the door?",
    "The vlogger buys ___.",
    "Describe the video.",
    "注意穿红衣服的男人。他拿着什么？",
    "请描述红色的汽车。",
]
TEMPLATES = [
    "{}",
    "<image>\n{}",
    SELECTION_INSTRUCTION + "\n{}\nThe best answer is:",
    "This video's subtitles are listed below: \nhello there\nare you ok?\n"
    + SELECTION_INSTRUCTION
    + "\n{}\nThe best answer is:",
    "Subtitles:\nwho is it?\nme\n\n{}",
    "Subtitles:\n[00:01] who is it?\n[00:03] Answer me.\n{}",
    "<subtitles>who is it?\nme</subtitles>\n{}",
    "1\n00:00:01,000 --> 00:00:02,000\nwho is it?\n\n{}",
    "{}\nOnly give the best option.\nBest option: (",
    "{}\n" + REASONING_INSTRUCTION,
    "You are a film critic. Watch the video carefully.\n\nQuestion: {}\nKeep it short.",
    "### Question\n{}\n\n### Output format\nReturn JSON with one key.",
    "Answer the following question: {}\nYour reply must be one word.",
    "请根据视频回答下面的问题。\n{}\n请直接给出答案，不要解释。",
    "字幕：\n你好吗？\n很好\n问题：{}\n答案：",
]


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("options", [(), PETS])
def test_parse_recovers_query_from_prompt_templates(template, options):
    queries = [Query(question, options) for question in QUESTIONS]
    assert [Query.parse(template.format(query.text)) for query in queries] == queries


@pytest.mark.parametrize(
    "prompt",
    [
        "Subtitles:\nA: hello\nB: morning\nWhich pet?\nA. dog\nB. cat",
        "Subtitles:\nA: hello\nB: morning\nWhich pet? A. dog B. cat",
        "Which pet?\nA. dog\nB. cat\nSubtitles:\nA: hello?\nB: morning",
        "Which pet?\nTranscript:\nare you ok?\nA. dog\nB. cat",
        "<image>\nhello.\n<image>\nare you ok?\nWhich pet?\nA. dog\nB. cat",
        "Question:Which pet?\nOption:\n(A) dog\n(B) cat\nOnly give the best option.\n",
        "Which pet?Options:\nA. dog\nB. cat\n" + REASONING_INSTRUCTION,
        "Which pet?\nChoose one of the options below.\nA) dog\nB) cat",
        "Which pet? (A) dog, (B) cat Answer with a letter.",
        "Which pet?\r\n\r\n- **A.** dog\r\n- **B.** cat\r\n",
        "Which pet?\nA: dog\nB: cat\nWhat is your answer?",
        "Which pet?\na) dog\nb) cat",
        "Which pet?\nA、dog\nB、cat",
        "Which pet?（A）dog（B）cat",
        "Which pet?\nOptions:\n1. dog\n2. cat",
        "Options:\nA. dog\nB. cat\nWhich pet?",
        "Which pet?\nOption 1: dog\nOption 2: cat",
        "Which pet?\nSentence A: dog\nSentence B: cat\nPlease directly give the best option:",
        "Which pet?\nCaption A: dog\nCaption B: cat",
        "Which pet?\nOption (1): dog\nOption (2): cat",
        "Which pet?\nChoice (A) dog\nChoice (B) cat",
        "Which pet?\n**Choice 1:** dog\n**Choice 2:** cat",
        "Which pet? Description 1) dog Description 2) cat",
        "Question: Who?\nA. me\nB. you\nAnswer: A\n\nQuestion: Which pet?\nA. dog\nB. cat\nAnswer:",
    ],
)
def test_parse_extracts_options_from_list_formats(prompt):
    assert Query.parse(prompt) == Query("Which pet?", PETS)


@pytest.mark.parametrize(
    "prompt",
    [
        "Subtitles:\nA: hello\nB: morning\nWhich pet?",
        "Which pet?\nSubtitles:\nhello\nare you ok?",
        "Think step by step. Which pet? Answer in one word.",
        "Which pet?\nRules:\n- no prose\n- English",
        "we walk on\n" * 20 + "Which pet?",
        "so we walk on\nand I say hello\nWhich pet?",
        ">> Hello there.\n[Music]\nWhich pet?",
        "Do not hallucinate. Which pet?",
        "Which pet? Don't make anything up.",
        "Be honest and factual.\nWhich pet?\nIf you are unsure, say so.",
        "Which pet?\n不要编造。",
    ],
)
def test_parse_extracts_open_question(prompt):
    assert Query.parse(prompt) == Query("Which pet?")


@pytest.mark.parametrize(
    "query",
    [
        Query("What is the order?\n(a) Sit.\n(b) Stand.", ("(a)(b).", "(b)(a).")),
        Query("Which letter?", ("B.", "A.", "Answer the phone")),
        Query("Who is named?", ("A. Smith and B. Jones", "E.P. Joslin")),
        Query("A man comes in. Select the option that describes his hat.", ("red", "blue\nand green")),
        Query("Which of these subtitles appears:", ("who is it?", "are you ok?")),
        Query("Is it (A) a dog or (B) a cat?"),
        Query("A. Smith meets B. Jones. What happens?"),
        Query("Answer briefly."),
        Query("Which pet?\nOption 0: dog\nOption 1: cat\nOption 2: bird"),
        Query("How many people are there? Do not count the driver."),
        Query("The man starts to hallucinate. What does he see?"),
        Query("a man comes in\nhe sits down\nwhat does he hold?"),
        Query("Who is first?\nPerson 1: the cook\nPerson 2: the waiter"),
        Query("Sentence 1: He sits.\nSentence 2: He stands.\nWhich is true?", ("Sentence 1", "Sentence 2")),
        Query("Which fits?", ("Caption A: dog", "Caption B: cat")),
        Query(""),
    ],
)
def test_parse_preserves_content_that_resembles_template(query):
    assert Query.parse(query.text) == query


def test_parse_task_prompt_preserves_numeric_labels():
    numbered_prompt = "Which pet?\nOption 1: dog\nOption 2: cat"
    assert parse_task_prompt(numbered_prompt) == (numbered_prompt, ())
    assert parse_task_prompt("Which pet?\nCaption A: dog\nCaption B: cat") == ("Which pet?", PETS)


def test_random_queries_round_trip_through_prompt_format():
    rng = random.Random(0)
    words = ["the", "man", "red", "letter", "answer", "A.", "(b)", "3:15", "video", "猫", "it's", "Dr.", "option"]
    for _ in range(500):
        question, *options = ("dog " + " ".join(rng.choices(words, k=rng.randint(1, 6))) + " runs" for _ in range(5))
        query = Query(f"Why {question}?", tuple(options[: rng.choice([0, 2, 4])]))
        for think in (False, True):
            assert Query.parse(format_question_prompt(query.question, query.options, think)) == query


@pytest.mark.parametrize(
    "fragment",
    ["A. x B. y ", "A. x\nB. y\n", " ", "\n", "'a ", "“", "Subtitles:\n", "<subtitles>", "a", "Answer. ", "#"],
)
def test_parse_time_is_linear_in_prompt_length(fragment):
    def measure_parse_time(count):
        # timeit pauses the garbage collector, whose time depends on the other tests.
        prompt = "Why?\n" + fragment * count + "x\nWhich pet?"
        return timeit.timeit(lambda: Query.parse(prompt), timer=time.process_time, number=1)

    assert measure_parse_time(8000) < 24 * measure_parse_time(1000) + 0.05
