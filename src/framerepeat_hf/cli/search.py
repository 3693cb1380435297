"""The `search` command, which ranks the moments of many videos against one text."""

import json
import os
from argparse import Namespace

from ..search import search_videos
from ..search.collection import SEARCHED_SUFFIXES
from ..utils.generic import escape_surrogates
from ..video.input_files import find_local_path
from .common import get_provided_flags
from .moments import format_moment, format_no_match

FLAG_NAMES = ("top_k", "fps", "min_score", "scorer", "scorer_device", "scorer_dtype", "cache_dir")


def _validate_positional_arguments(args: Namespace) -> None:
    """Reject a missing or unquoted query, which would otherwise search for the last argument."""
    if args.query.lower().endswith(SEARCHED_SUFFIXES) and os.path.isfile(args.query):
        raise ValueError(f"Expected QUERY as the last argument, got the video {args.query!r}.")
    for video in args.videos:
        if (path := find_local_path(video)) and not (
            os.path.lexists(path) or path.lower().endswith(SEARCHED_SUFFIXES)
        ):
            raise ValueError(f"{video!r}: no such file or directory. Quote a QUERY of several words.")


def run_search_command(args: Namespace) -> None:
    _validate_positional_arguments(args)
    results = search_videos(args.videos, args.query, **get_provided_flags(args, FLAG_NAMES))
    if args.json:
        print(json.dumps({"moments": [vars(moment) for moment in results], **vars(results)}))
        return
    for rank, moment in enumerate(results, 1):
        # A file name that is not valid UTF-8 contains surrogates, which cannot be printed.
        print(f"{rank}. {escape_surrogates(moment.video)}  {format_moment(moment)}")
    if not results:
        print(format_no_match(results.best_score, results.min_score))
    if results.unreadable:
        print(f"Unreadable inputs that were not searched: {len(results.unreadable)}.")
