"""Entry point of the `framerepeat` command and of `python -m framerepeat_hf`, which `accelerate launch -m` needs."""

import gc
import sys

from .cli import main

FULL_GC_THRESHOLD = 1000


def run_cli() -> None:
    # Imports and tokenizers create millions of long-lived objects. At the default threshold, full garbage
    # collections would take a sixth of a short command's run time.
    gc.set_threshold(*gc.get_threshold()[:2], FULL_GC_THRESHOLD)
    sys.exit(main())


if __name__ == "__main__":
    run_cli()
