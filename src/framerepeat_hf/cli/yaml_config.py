"""Parsing of a YAML config file without YAML's implicit types, which convert `0106` to 70 and `no` to False."""

import json
from contextlib import suppress
from pathlib import Path

import yaml
from yaml.constructor import SafeConstructor

from .config import BOOLEAN_FLAGS, PATH_ARGUMENTS

NULL_TAG, BOOL_TAG, MERGE_TAG = (f"tag:yaml.org,2002:{name}" for name in ("null", "bool", "merge"))
BOOLEANS = SafeConstructor.bool_values | {"1": True, "0": False}


def load_yaml_config(path: str) -> dict[str, object]:
    """Return each setting as a string, a list or a mapping, or as a bool if it is in `BOOLEAN_FLAGS`."""
    try:
        root = yaml.compose(Path(path).read_bytes(), yaml.SafeLoader)
        if not isinstance(root, yaml.MappingNode):
            raise ValueError(f"--config {path} must contain a YAML mapping of flag names to values.")
        settings: dict[str, object] = {}
        for key, node in _read_mapping(root, path).items():
            name, location = key.replace("-", "_"), f"{path}, line {node.start_mark.line + 1}: {key}"
            if name in settings:
                raise ValueError(f"{location} is set twice.")
            if name == "config":
                raise ValueError(f"{location} is not supported; a config file cannot include another.")
            if node.tag == NULL_TAG and node.value == "~" and name in PATH_ARGUMENTS:
                raise ValueError(f'{location}: ~ is ambiguous. Use "~" for the home directory, or null for no value.')
            settings[name] = _read_value(node, name, location)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from error
    return settings


def _read_value(node: yaml.Node, name: str, location: str) -> object:
    if node.tag == NULL_TAG:
        return None
    if name.replace("_", "-") in BOOLEAN_FLAGS:
        if (text := _read_scalar(node, location)).lower() not in BOOLEANS:
            raise ValueError(f"{location} must be true or false, got {text!r}.")
        return BOOLEANS[text.lower()]
    if isinstance(node, yaml.SequenceNode):
        return [_read_scalar(item, location) for item in node.value]
    if isinstance(node, yaml.MappingNode) and name == "field":
        return {key: _read_scalar(item, location) for key, item in _read_mapping(node, location).items()}
    return _read_json(node, location) if isinstance(node, yaml.MappingNode) else node.value


def _read_scalar(node: yaml.Node, location: str) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise ValueError(f"{location} must be a scalar, got a list or a mapping.")
    return node.value


def _read_mapping(node: yaml.MappingNode, location: str) -> dict[str, yaml.Node]:
    keys = set()
    for key, _ in node.value:
        if key.tag != MERGE_TAG and _read_scalar(key, location) in keys:
            raise ValueError(f"{location}: {key.value} is set twice, again on line {key.start_mark.line + 1}.")
        keys.add(key.value)
    SafeConstructor().flatten_mapping(node)
    return {_read_scalar(key, location): value for key, value in node.value}


def _read_json(node: yaml.Node, location: str) -> object:
    """Parse a value inside a mapping such as `lr_scheduler_kwargs` by JSON's rules, since no flag defines its type."""
    if isinstance(node, yaml.MappingNode):
        return {key: _read_json(value, location) for key, value in _read_mapping(node, location).items()}
    if isinstance(node, yaml.SequenceNode):
        return [_read_json(item, location) for item in node.value]
    if node.tag in (NULL_TAG, BOOL_TAG):
        return BOOLEANS.get(node.value.lower())
    if isinstance(node, yaml.ScalarNode) and not node.style:
        with suppress(ValueError):
            return json.loads(node.value)
    return node.value
