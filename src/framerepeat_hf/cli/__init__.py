"""The `framerepeat` command. Slow imports are deferred until the arguments are parsed."""

import os
import sys
from collections.abc import Sequence
from pkgutil import resolve_name

from ..utils.redaction import redact_urls
from .output_paths import reserve_outputs
from .parser import parse_arguments


def main(argv: Sequence[str] | None = None) -> int:
    try:
        args = parse_arguments(sys.argv[1:] if argv is None else list(argv))
        if not sys.stderr.isatty():
            os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        with reserve_outputs(args) as args.output_manager:
            resolve_name(f"{__name__}.{args.handler}")(args)
    except KeyboardInterrupt:
        print("framerepeat: interrupted", file=sys.stderr)
        return 130
    except (ValueError, OSError, ImportError, TypeError) as error:
        if os.environ.get("FRAMEREPEAT_DEBUG"):
            raise
        print(f"framerepeat: error: {redact_urls(' '.join(str(error).split()))}", file=sys.stderr)
        return 1
    return 0
