"""Parsing the reasoning blocks of a completion, such as `<think>...</think>`."""

import re

THINK_OPEN_TAG = "<think>\n"
# The blocks that this library's prompts request.
_BLOCK_NAME = "(?:re)?think"
# The tags of all model families. "{0}" is the slash of a closing tag.
_TAG_TEMPLATE = rf"<{{0}}(?:{_BLOCK_NAME}|seed:think)(?:ing)?>|◁{{0}}think▷|\[{{0}}THINK\]"
# The first alternative skips an empty pair: prompts mention the tags in that form, and reasoning often quotes them.
_BLOCK_TAG = re.compile(rf"<{_BLOCK_NAME}> </{_BLOCK_NAME}>|<(?P<slash>/?)(?P<name>{_BLOCK_NAME})>")


def _parse_blocks(text: str) -> tuple[str, str | None]:
    """Return the text outside all blocks, and the name of the unclosed block. Only a matching tag closes a block."""
    outside, start, block = "", 0, None
    for tag in _BLOCK_TAG.finditer(text):
        if block is None and tag["name"] and not tag["slash"]:
            outside, block = outside + text[start : tag.start()], tag["name"]
        elif tag["slash"] and tag["name"] == block:
            start, block = tag.end(), None
    return outside if block else outside + text[start:], block


def remove_reasoning(text: str) -> str:
    return _parse_blocks(text)[0]


def find_open_block(text: str) -> str | None:
    """Return the name of the block that is unclosed at the end of `text`: "think", "rethink" or None."""
    return _parse_blocks(text)[1]


def extract_text_after_reasoning(text: str, starts_in_reasoning: bool) -> str:
    """Return the text between the last closing tag and the next opening tag, which need not be paired."""
    *reasoning, remainder = re.split(_TAG_TEMPLATE.format("/"), text)
    return "" if starts_in_reasoning and not reasoning else re.split(_TAG_TEMPLATE.format(""), remainder)[0]
