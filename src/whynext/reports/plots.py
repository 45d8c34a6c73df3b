"""Plots for the HTML reports."""

import io
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import matplotlib
import polars as pl
from matplotlib.figure import Figure

from whynext.reports.html import Svg
from whynext.utils.formatting import replace_invalid_xml_characters
from whynext.utils.global_settings import suppress_warnings

# Text is not converted to paths, so the browser's fonts render Korean. A dollar sign does not start math text.
_STYLE = {"svg.fonttype": "none", "text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
_MAX_PANEL_COLUMNS = 3
_MAX_LABEL_LENGTH = 40
# Sizes are in inches.
_PANEL_WIDTH = 3.3
_PANEL_HEIGHT = 2.8
_MIN_LINE_PLOT_WIDTH = 7
_LEGEND_HEIGHT = 0.8
_BAR_PLOT_WIDTH = 8
_BAR_HEIGHT = 0.28
_BAR_PLOT_MARGIN = 0.9


@contextmanager
def _create_figure(width: float, height: float) -> Iterator[tuple[Figure, io.StringIO]]:
    """Yield a figure, and a buffer that receives its SVG on exit."""
    # In this order, the lock of suppress_warnings also covers the process-wide rcParams.
    with suppress_warnings(), matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure((width, height), layout="constrained")
        buffer = io.StringIO()
        yield figure, buffer
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))


def _extract_svg(buffer: io.StringIO) -> Svg:
    """Drop the XML prolog, which is not valid inside HTML."""
    return Svg("<svg" + buffer.getvalue().partition("<svg")[2])


def _format_label(text: object) -> str:
    return replace_invalid_xml_characters(str(text))[:_MAX_LABEL_LENGTH]


def plot_lines(table: pl.DataFrame, x: str, measures: Sequence[str], series: str) -> Svg:
    """Plot a panel for each of `measures`, with a line for each `series`. `<measure>_margin` gives an error band."""
    column_count = min(len(measures), _MAX_PANEL_COLUMNS)
    row_count = math.ceil(len(measures) / column_count)
    width = max(_PANEL_WIDTH * column_count, _MIN_LINE_PLOT_WIDTH)
    with _create_figure(width, _PANEL_HEIGHT * row_count + _LEGEND_HEIGHT) as (figure, buffer):
        for panel_number, measure in enumerate(measures, 1):
            axes = figure.add_subplot(row_count, column_count, panel_number, title=measure, xlabel=x)
            for (name,), rows in table.group_by(series, maintain_order=True):
                label = _format_label(name) if panel_number == 1 else None
                (line,) = axes.plot(rows[x], rows[measure], marker=".", label=label)
                margins = rows.get_column(f"{measure}_margin", default=None)
                if margins is not None:
                    band = (rows[measure] - margins, rows[measure] + margins)
                    axes.fill_between(rows[x], *band, color=line.get_color(), alpha=0.12, linewidth=0)
        figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return _extract_svg(buffer)


def plot_bars(labels: pl.Series, values: pl.Series, title: str, margins: pl.Series | None = None) -> Svg:
    """Plot horizontal bars from top to bottom, with error bars of half-width `margins`."""
    with _create_figure(_BAR_PLOT_WIDTH, _BAR_HEIGHT * len(labels) + _BAR_PLOT_MARGIN) as (figure, buffer):
        axes = figure.add_subplot(title=title)
        axes.barh(
            range(len(labels)), values, xerr=margins, tick_label=list(map(_format_label, labels)), color="#7fa3cf"
        )
        axes.invert_yaxis()
    return _extract_svg(buffer)
