"""Renders self-contained HTML pages. All text is escaped."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

import polars as pl

from whynext.reports.svg import FONTS, TEXT_COLOR
from whynext.utils.formatting import replace_invalid_xml_characters

_STYLE = f"""
body {{ font: 16px/1.5 {FONTS}; color: {TEXT_COLOR}; background: #fff; \
max-width: 76rem; margin: 2rem auto; padding: 0 1rem }}
h1, h2, p {{ word-break: keep-all; overflow-wrap: anywhere }}
h1 {{ font-size: 1.6rem; line-height: 1.25 }}
h2 {{ font-size: 1.15rem; margin: 2rem 0 .5rem; break-after: avoid }}
p {{ max-width: 52rem }}
figure {{ margin: 1rem 0; overflow-x: auto }}
svg {{ display: block; max-width: 100%; height: auto; break-inside: avoid }}
table {{ border-collapse: collapse }}
th, td {{ padding: .3rem .7rem; border-bottom: 1px solid #d8dde4; text-align: left; vertical-align: top }}
tr {{ break-inside: avoid }}
.number {{ text-align: right; font-variant-numeric: tabular-nums; white-space: nowrap }}
@media screen {{ svg {{ min-width: var(--legible) }} }}
@media print {{ body {{ margin: 0; font-size: 11pt }} figure {{ overflow: visible }} }}
"""
_MIN_SVG_SCALE = 0.7


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Svg:
    """Markup that is inserted without escaping, so it must never be raw user input."""

    markup: str


type Section = Heading | str | pl.DataFrame | Svg


def render_page(title: str, sections: Sequence[Section]) -> str:
    """Return the page's HTML. A string section is a paragraph. The page has no scripts or external resources."""
    lines = [
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">""",
        f"<title>{_escape_text(title)}</title>\n<style>{_STYLE}</style>\n</head>",
        f"<body>\n<h1>{_escape_text(title)}</h1>",
        *map(_render_section, sections),
        "</body>\n</html>\n",
    ]
    return "\n".join(lines)


def _render_section(section: Section) -> str:
    if isinstance(section, Heading):
        return f"<h2>{_escape_text(section.text)}</h2>"
    if isinstance(section, Svg):
        # On a narrow screen a wide SVG scrolls, because scaling it to fit would make it illegible.
        width = re.search(r'viewBox="0 0 (\d+)', section.markup)
        min_width = round(int(width[1]) * _MIN_SVG_SCALE) if width else 0
        return f'<figure style="--legible: {min_width}px">{section.markup}</figure>'
    if isinstance(section, pl.DataFrame):
        classes = [' class="number"' if dtype.is_numeric() else "" for dtype in section.dtypes]
        body = "\n".join(_render_table_row("td", row, classes) for row in section.iter_rows())
        header = _render_table_row("th", section.columns, classes)
        return f"<figure><table><thead>{header}</thead>\n{body}</table></figure>"
    return f"<p>{_escape_text(section)}</p>"


def _render_table_row(tag: str, values: Sequence[object], classes: Sequence[str]) -> str:
    cells = (
        f"<{tag}{class_attribute}>{_escape_text(_format_cell(value))}</{tag}>"
        for value, class_attribute in zip(values, classes, strict=True)
    )
    return f"<tr>{''.join(cells)}</tr>"


def _format_cell(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(_format_cell, value))
    if isinstance(value, float):
        return f"{value:,.4f}"
    if type(value) is int:  # Not isinstance, which also accepts a bool.
        return f"{value:,}"
    return "" if value is None else str(value)


def _escape_text(text: str) -> str:
    return escape(replace_invalid_xml_characters(text))
