"""The paper's Figure 2 for one question: attention on the key frame, and each frame's gain."""

from dataclasses import dataclass, replace

from ..aoi.gains import GainRequest, measure_gains
from ..data.questions import Question
from ..generation.decoding import TokenSampler
from ..generation.prompt import build_user_turn
from ..query.prompts import format_question_prompt
from ..session import VideoSession
from ..strategies.ranking import build_repeat_order


@dataclass
class Analysis:
    """
    Attributes:
        attention: for each generated token, the fraction of attention on the key frame.
        attention_with_copy: the same with the key frame repeated, summed over the frame and its repeat.
    """

    question: str
    answer: str
    timestamps: list[float]
    gains: list[float]
    key_frame: int
    attention: list[float]
    attention_with_copy: list[float]


def analyze_question(
    session: VideoSession,
    question: Question,
    answer: str | None = None,
    key_frame: int | None = None,
    method: str = "exact",
    max_new_tokens: int = 256,
) -> Analysis:
    """Measure gains and attention. `answer` defaults to the model's answer, and `key_frame` to the highest gain."""
    runner, uniform_plan = session.backbone, session.get_request().plan()
    frame_count = len(uniform_plan.video)
    if key_frame is not None and not 0 <= key_frame < frame_count:
        raise ValueError(f"key_frame (--frame) must be in [0, {frame_count - 1}], got {key_frame}.")
    answer = answer or session.ask(question.question, question.options, "none", greedy=True).answer
    if answer is None:
        raise ValueError("Cannot measure gains: the model's completion has no parsable answer. Pass --answer.")
    request = GainRequest.from_question(runner, uniform_plan, replace(question, answer=answer))
    (gains,) = measure_gains(runner, [request], method)
    if key_frame is None:
        key_frame = int(gains.argmax())

    def measure_attention(repeated_indices: list[int]) -> list[float]:
        plan = replace(uniform_plan, order=build_repeat_order(frame_count, repeated_indices))
        text = format_question_prompt(question.question, question.options, think=True)
        prompt = runner.prompt_builder.build_chat_prompt([build_user_turn(plan, text)], think=True)
        completion_ids = TokenSampler(runner, temperature=0.0).generate_completion(prompt, max_new_tokens).ids
        groups, weights = runner.compute_frame_attention(
            prompt, completion_ids or [runner.prompt_builder.end_of_turn_id]
        )
        return weights[:, [key_frame in group.frames for group in groups]].sum(1).tolist()

    attentions = measure_attention([]), measure_attention([key_frame])
    return Analysis(question.question, answer, uniform_plan.video.timestamps, gains.tolist(), key_frame, *attentions)
