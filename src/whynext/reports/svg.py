"""Builds SVG elements, and measures and wraps their text. All text is escaped."""

import unicodedata
from collections.abc import Iterator, Sequence
from itertools import accumulate
from xml.etree import ElementTree

from whynext.utils.formatting import replace_invalid_xml_characters

# The Latin fonts have equal metrics, which `estimate_text_width` assumes.
# The Korean fonts are those of Windows, macOS and Linux, in that order.
FONTS = (
    "Arial, Helvetica, 'Liberation Sans', 'Malgun Gothic', 'Apple SD Gothic Neo', 'Noto Sans CJK KR', 'Noto Sans KR', "
    "NanumGothic, sans-serif"
)
TEXT_COLOR = "#1c2430"
MUTED_COLOR = "#566070"
LINE_HEIGHT = 1.3
# Character widths in ems.
_NARROW_WIDTH = 0.33
_DEFAULT_WIDTH = 0.57
_UPPERCASE_WIDTH = 0.73
_NON_ASCII_LOWERCASE_WIDTH = 0.75
_FULL_WIDTH = 1
_WIDTH_TOLERANCE = 1e-6


def create_svg(width: float, height: float, description: str) -> ElementTree.Element:
    """Return an empty white SVG. `description` is its text alternative."""
    width = round(width)
    height = round(height)
    root = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg", role="img")
    root.attrib.update(width=str(width), height=str(height), viewBox=f"0 0 {width} {height}", fill=TEXT_COLOR)
    root.attrib.update({"font-family": FONTS, "aria-label": replace_invalid_xml_characters(description)})
    add_element(root, "desc", description)
    add_element(root, "rect", width=width, height=height, fill="#fff")
    return root


def add_element(
    parent: ElementTree.Element, tag: str, text: str = "", **attributes: str | float
) -> ElementTree.Element:
    """Append a child to `parent`. Underscores in the names of `attributes` become hyphens."""
    element = ElementTree.SubElement(parent, tag)
    element.text = replace_invalid_xml_characters(text)
    for name, value in attributes.items():
        element.set(name.replace("_", "-"), value if isinstance(value, str) else f"{round(value, 1):g}")
    return element


def add_text_lines(
    parent: ElementTree.Element, lines: Sequence[str], x: float, top: float, font_size: int, **style: str
) -> None:
    for index, line in enumerate(lines):
        add_element(
            parent, "text", line, x=x, y=top + font_size * (1 + index * LINE_HEIGHT), font_size=font_size, **style
        )


def serialize_svg(root: ElementTree.Element) -> str:
    return ElementTree.tostring(root, encoding="unicode")


def estimate_text_width(text: str, font_size: int) -> float:
    """Return an upper estimate in pixels, because the viewer's fonts are unknown."""
    return font_size * sum(map(_estimate_em_width, text))


def _estimate_em_width(character: str) -> float:
    if unicodedata.combining(character):
        return 0
    if character in " iljtfrI.,:;'!|()[]/-":
        return _NARROW_WIDTH
    if character in "mwMW@%":
        return _FULL_WIDTH
    if not character.isascii():
        return _NON_ASCII_LOWERCASE_WIDTH if character.islower() else _FULL_WIDTH
    return _UPPERCASE_WIDTH if character.isupper() else _DEFAULT_WIDTH


def wrap_text(text: str, width: float, font_size: int, max_lines: int) -> list[str]:
    """Wrap `text` to `width`, between words where possible. Text past `max_lines` is replaced by an ellipsis."""
    words = replace_invalid_xml_characters(unicodedata.normalize("NFC", text)).split()
    lines: list[str] = []
    for line in _break_lines(" ".join(words), width, font_size):
        if len(lines) == max_lines:
            last_line = f"{lines[-1]} {line}"
            end = _count_fitting_characters(last_line, width - font_size, font_size)
            return [*lines[:-1], last_line[:end].rstrip() + "\u2026"]
        lines.append(line)
    return lines


def _break_lines(text: str, width: float, font_size: int) -> Iterator[str]:
    while text:
        end = _count_fitting_characters(text, width, font_size)
        if end < len(text) and " " in text[: end + 1]:
            end = text.rindex(" ", 0, end + 1)
        yield text[:end]
        text = text[end:].lstrip()


def _count_fitting_characters(text: str, width: float, font_size: int) -> int:
    """Return the length of the longest prefix of `text` that fits in `width`, but at least 1."""
    for count, em_width in enumerate(accumulate(map(_estimate_em_width, text))):
        if em_width * font_size > width + _WIDTH_TOLERANCE:
            return max(1, count)
    return max(1, len(text))
