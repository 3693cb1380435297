"""Conversion of a config file's settings to flags, and expansion of `~` where no shell has expanded it."""

import json
import os
import re
from argparse import Namespace
from collections.abc import Mapping

BOOLEAN_FLAGS = (
    *("think", "keyframes", "no-timestamps", "no-context"),
    *("skip-missing", "skip-invalid", "subtitles", "transcribe", "overwrite"),
)
PATH_ARGUMENTS = (
    *("video", "video_root", "eval_questions", "config", "path", "photos", "output", "output_dir", "plot", "html"),
    *("cache_dir", "model", "scorer", "strategy", "strategies", "encoder", "text_encoder", "trainer_flags"),
)
# Matches at the start of a value or of a path inside it: `probe:~/model`, `clip,~/scorer`, `--deepspeed=~/zero.json`.
_HOME_PATTERN = re.compile(r"(?:^|(?<=[:,=]))~[\w.-]*(?=/|$)")


def expand_home(text: str) -> str:
    return text if "://" in text else _HOME_PATTERN.sub(lambda match: os.path.expanduser(match[0]), text)


def expand_path_arguments(args: Namespace) -> None:
    # `questions` holds file paths for the commands with `--config`, and text for the others.
    for name in (*PATH_ARGUMENTS, "questions") if hasattr(args, "config") else PATH_ARGUMENTS:
        if value := getattr(args, name, None):
            setattr(args, name, list(map(expand_home, value)) if isinstance(value, list) else expand_home(value))


def convert_to_flags(config: Mapping[str, object]) -> list[str]:
    flags = []
    for name, value in config.items():
        flag = f"--{str(name).replace('_', '-')}"
        if isinstance(value, bool) and flag.removeprefix("--") in BOOLEAN_FLAGS:
            flags += [flag] * value
        elif flag == "--field" and isinstance(value, dict):
            flags += [f"--field={field}={column}" for field, column in value.items()]
        elif flag == "--field" and isinstance(value, list):
            flags += [f"--field={pair}" for pair in value]
        elif isinstance(value, list):
            flags += [flag, *map(str, value)]
        elif isinstance(value, dict):
            # argparse treats an unknown flag that contains a space as a positional argument.
            flags.append(f"{flag}={json.dumps(value, separators=(',', ':')).replace(' ', '\\u0020')}")
        elif value is not None:
            flags.append(f"{flag}={value}")
    return flags
