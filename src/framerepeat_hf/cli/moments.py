"""The text output that `score` and `search` share."""

from ..search import Moment
from ..strategies.segments import Segment


def format_timestamp(seconds: float) -> str:
    minutes, tenths = divmod(round(seconds * 10), 600)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{tenths / 10:04.1f}" if hours else f"{minutes}:{tenths / 10:04.1f}"


def format_moment(moment: Moment | Segment) -> str:
    interval = f"{format_timestamp(moment.start)} - {format_timestamp(moment.end)}"
    return f"{interval}  best at {format_timestamp(moment.peak)}, score {moment.score:.3f}"


def format_no_match(best_score: float, min_score: float | None) -> str:
    return f"No match: the best frame has a similarity of {best_score:.3f}, below --min-score {min_score}."
