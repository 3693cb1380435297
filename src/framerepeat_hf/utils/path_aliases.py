"""Publishable aliases for local model directories. They contain no path, and resolve only on this machine."""

import logging
import os
import re
from pathlib import Path

from .storage import get_default_cache_directory, hash_values, write_text

logger = logging.getLogger(__name__)

_ALIAS = re.compile(r"local-model:[^/\\]*#([0-9a-f]{16})$")
# The prefixes that can precede a directory in the name of an encoder or a scorer.
_PREFIX = re.compile(r"(?:(?:bottom|clip|siglip|probe|open_clip|local-dir):)*(?:(?<=open_clip:)[\w.-]+/)?")
_HUB_SNAPSHOT = re.compile(r"models--([\w.-]+?)--([\w.-]+)/snapshots/\w+$")


def _get_record_path(key: str) -> Path:
    return get_default_cache_directory() / "local-models" / key


def _split_prefix(name: str) -> tuple[str, str]:
    prefix = _PREFIX.match(name)
    assert prefix is not None
    return prefix[0], name[prefix.end() :]


def expand_home(name: str) -> str:
    """Expand `~` in the path of a model's, an encoder's or a scorer's name, such as `clip:~/encoder`."""
    prefix, path = _split_prefix(name)
    return prefix + os.path.expanduser(path)


def encode_path_alias(name: str) -> str:
    """Replace a local path in `name` with an alias, and record the path in the default cache directory."""
    prefix, directory = _split_prefix(expand_home(name))
    # An open_clip architecture is followed by a weights file or a tag.
    is_local = os.path.isfile if prefix.endswith("/") else os.path.isdir
    if not (os.path.isabs(directory) or is_local(directory)):
        return name
    path = Path(directory).absolute()
    if not prefix.endswith("local-dir:") and (snapshot := _HUB_SNAPSHOT.search(path.as_posix())):
        return f"{prefix}{snapshot[1]}/{snapshot[2]}"
    key = hash_values(str(path))[:16]
    try:
        if not os.path.isfile(_get_record_path(key)):
            write_text(_get_record_path(key), str(path))
    except OSError as error:
        logger.warning(
            "Cannot record the path %s in HF_HOME (%s). Pass the path explicitly when loading.", path, error
        )
    return f"{prefix}local-model:{path.name}#{key}"


def resolve_path_alias(name: str) -> str:
    """Invert `encode_path_alias`. Return `name` unchanged if it has no alias recorded on this machine."""
    prefix, alias = _split_prefix(name)
    match = _ALIAS.match(alias)
    if match and os.path.isfile(_get_record_path(match[1])):
        return prefix + _get_record_path(match[1]).read_text(encoding="utf-8")
    return name


def validate_alias_is_resolved(name: str, remedy: str) -> None:
    if _ALIAS.match(_split_prefix(name)[1]):
        raise ValueError(f"{name} is an alias for a directory on the machine that saved it. {remedy}")
