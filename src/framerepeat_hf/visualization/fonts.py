"""Fallback fonts for characters that matplotlib's default font lacks, such as Chinese."""

import os
from functools import lru_cache

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text


def add_fallback_fonts(figure: Figure) -> None:
    """Add system fonts to each text of `figure` whose font lacks some of its glyphs."""
    for text in figure.findobj(Text):
        if text.get_text().isascii():
            continue
        font = font_manager.get_font(font_manager.findfont(text.get_fontproperties()))
        missing = {char for char in text.get_text() if char.isprintable() and not font.get_char_index(ord(char))}
        if families := _find_font_families(frozenset(missing)):
            text.set_fontfamily([*text.get_fontfamily(), *families])
            text.set_fontweight("normal")  # few fallback fonts have a bold face


@lru_cache(maxsize=1)
def _list_font_files() -> list[str]:
    # matplotlib's font cache omits the fonts that were installed after it was built.
    files = font_manager.findSystemFonts()
    return sorted(files, key=lambda file: ("bold" in file.lower(), "serif" in file.lower(), os.path.basename(file)))


@lru_cache(maxsize=256)
def _find_font_families(characters: frozenset[str]) -> list[str]:
    families = []
    for file in _list_font_files() if characters else ():
        try:
            font = FT2Font(file)
            supported = {char for char in characters if font.get_char_index(ord(char))}
            # The LastResort font of macOS has a placeholder glyph for every character.
            if not supported or "lastresort" in font.family_name.lower().replace(" ", ""):
                continue
            if all(entry.fname != file for entry in font_manager.fontManager.ttflist):
                font_manager.fontManager.addfont(file)
        except (OSError, RuntimeError):  # a corrupt font or a bitmap font
            continue
        families.append(font.family_name)
        if not (characters := characters - supported):
            break
    return families
