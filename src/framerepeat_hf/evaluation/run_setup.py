"""The parts that evaluation and batch answering share: sessions for their videos, and checks for resuming."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from ..data.questions import Question
from ..generation import CachedModelRunner
from ..generation.decoding import MAX_THINKING_TOKENS
from ..processing import FrameRepeatProcessor
from ..query.prompts import append_options
from ..revisor.settings import RevisorSettings
from ..runs.outputs import OVERWRITE_HINT
from ..runs.run_log import RunLog
from ..runs.runner import VideoFingerprints
from ..session import VideoSession
from ..strategies import Strategy
from ..strategies.request import get_sampling_config
from ..utils.validation import drop_none_values
from .scorer_identity import UNKNOWN_CODE, get_code_identity

# The questions of a batch share cached prefixes. An interruption loses at most one batch.
QUESTIONS_PER_BATCH = 16


@dataclass(frozen=True)
class SessionFactory:
    """Opens a `VideoSession` with a run's settings."""

    runner: CachedModelRunner
    processor: FrameRepeatProcessor
    fingerprints: VideoFingerprints
    revisor: RevisorSettings
    num_frames: int | None
    max_pixels: int | None
    think: bool
    max_new_tokens: int | None

    def open_session(self, question: Question) -> VideoSession:
        sampling_config = get_sampling_config(question, nframes=self.num_frames, max_pixels=self.max_pixels)
        video, sampling_kwargs = self.fingerprints.open_video(question), drop_none_values(vars(sampling_config))
        session = VideoSession(self.runner, self.processor, video, None, self.revisor, **sampling_kwargs)
        # An error can be specific to `question`, and answering it raises that error again.
        with suppress(ValueError):
            self._prefetch_frames(session, question)
        return session

    def _prefetch_frames(self, session: VideoSession, question: Question) -> None:
        """Decode the base frames while the model processes the previous video, if their indices are known."""
        text = append_options(question.question, question.options)
        # A long question, or tokens reserved for reasoning, reduce the frame budget.
        completion_tokens = (self.max_new_tokens or MAX_THINKING_TOKENS) if self.think else 0
        request = session.get_request(text=text, completion_tokens=completion_tokens)
        if self.max_new_tokens or request is session.get_request(text=text):
            _ = request.video


def get_custom_strategy_identities(strategies: Iterable[Strategy]) -> list[dict[str, object]]:
    """Return the code identity of each strategy class that is defined outside this package."""
    package_name = __name__.partition(".")[0]
    strategies_by_class = {type(strategy): strategy for strategy in strategies}
    return [
        get_code_identity(strategy)
        for strategy_class, strategy in strategies_by_class.items()
        if strategy_class.__module__.partition(".")[0] != package_name
    ]


def validate_code_is_identified(log: RunLog, identities: Iterable[Mapping[str, object]]) -> None:
    """Raise `ValueError` if `log` has rows, and a scorer or strategy in `identities` has no fingerprint."""
    for identity in identities:
        if identity.get("code") == UNKNOWN_CODE and log.has_header() and log.read_entries()[1]:
            raise ValueError(
                f"Cannot resume {log.path}: {identity['name']} has no `fingerprint` attribute, which is "
                f"required to verify that its code is unchanged. {OVERWRITE_HINT}"
            )
