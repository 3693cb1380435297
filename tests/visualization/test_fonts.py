import warnings
from io import BytesIO

import pytest
from matplotlib.font_manager import findSystemFonts
from matplotlib.ft2font import FT2Font

from framerepeat_hf.visualization.style import create_figure


def test_chinese_text_uses_fallback_font():
    if not any(FT2Font(file).get_char_index(ord("猫")) for file in findSystemFonts() if "emoji" not in file.lower()):
        pytest.skip("no Chinese font is installed")
    with create_figure(4, 2, "视频里有几只猫?") as figure:
        figure.subplots().set_yticks([0], ["类别"])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph .* missing")
        figure.savefig(BytesIO())
