"""Renders one explanation as SVG or HTML. Paths run left to right from query to target (the B2B paper's figure 8)."""

import math
from pathlib import Path
from xml.etree.ElementTree import Element

from whynext.reports.html import Heading, Section, Svg, render_page
from whynext.reports.path_layout import (
    CURVE_WIDTH,
    LABEL_FONT_SIZE,
    MARGIN,
    NAME_FONT_SIZE,
    NODE_WIDTH,
    PADDING,
    DiagramEdge,
    DiagramNode,
    Row,
    arrange_nodes,
    assign_columns,
    build_column_headings,
    build_nodes_and_edges,
    choose_label_side,
    compute_port_y,
    get_query_label,
    split_into_gaps,
)
from whynext.reports.svg import (
    LINE_HEIGHT,
    MUTED_COLOR,
    TEXT_COLOR,
    add_element,
    add_text_lines,
    create_svg,
    serialize_svg,
    wrap_text,
)
from whynext.utils.atomic_write import validate_report_path, write_text

_LEGEND = "A thicker line and a higher number mean a stronger link. Compare links only between the same two columns."
_DASHED_LEGEND = " A dashed line is not a link in the graph."
_MAX_LEGEND_LINES = 4
_MAX_CAPTION_LINES = 12
_MAX_HEADING_LINES = 2

_BLUE = "#2563a8"
_GREEN = "#1d7a4d"
_RED = "#b8452f"
_WHITE = "#fff"
_EDGE_COLOR = "#8b9bb0"
_NODE_PALETTE = [("#e8f0fa", "#7fa3cf"), ("#fdf3dc", "#d4ab4a"), ("#f1eafa", "#a98fd0"), ("#e3f4f4", "#6bb3b3")]
"""The fill and stroke colors of inner nodes, assigned to node types in rotation."""

# Sizes are in pixels.
_CAPTION_FONT_SIZE = 15
_HEADING_FONT_SIZE = 13
_MAX_CAPTION_WIDTH = 900
_LABEL_OFFSET = 6
_CORNER_RADIUS = 7
_CHART_WIDTH = 500
_CHART_MARGIN = 8
_CHART_ROW_HEIGHT = 28
_CHART_NAME_WIDTH = 195
_CHART_VALUE_RIGHT = 258
_BAR_AREA_LEFT = 270
_BAR_AREA_WIDTH = 220
_BAR_HEIGHT = 18


def render_svg(row: Row) -> str:
    """Return the path diagram of `row`, which is one row of a model's `explain`, with its reason as the caption."""
    return _render_diagram(row, caption=f"{row['name']}: {row['reason']}" if row["reason"] else "")


def render_html(row: Row) -> str:
    """Return a page with the row's rank, reason, path diagram and contribution chart."""
    summary = "Not ranked, since it is never offered." if row["rank"] is None else f"Number {row['rank']} on the list."
    if row["name"] != row["target"]:
        summary += f" Its id is {row['target']}."
    sections: list[Section] = [
        summary,
        Heading("Why"),
        row["reason"] or "",
        Svg(_render_diagram(row, caption="")),
        Heading("Parts of the score"),
        "The base and the parts add up to the score. It puts one list in order, and is no probability.",
        Svg(_render_contribution_chart(row)),
    ]
    return render_page(_format_title(row), sections)


def write_diagram(row: Row, path: Path) -> None:
    """Write `row` as SVG or HTML, according to the suffix of `path`."""
    validate_report_path(path, (".svg", ".html"))
    write_text(path, [render_svg(row) if path.suffix.lower() == ".svg" else render_html(row)])


def _format_title(row: Row) -> str:
    return f"{row['name']}, for {get_query_label(row)}"


def _render_diagram(row: Row, caption: str) -> str:
    query, target, edges = build_nodes_and_edges(row)
    assign_columns(target, edges)
    headings = build_column_headings(target, edges)
    gaps = split_into_gaps(edges, target.column)
    columns = [[query], *(list(dict.fromkeys(edge.right for edge in gap)) for gap in gaps)]
    width, bottom = arrange_nodes(columns, gaps)

    text_width = width - 2 * MARGIN
    caption_lines = wrap_text(caption, min(text_width, _MAX_CAPTION_WIDTH), _CAPTION_FONT_SIZE, _MAX_CAPTION_LINES)
    caption_top = bottom + MARGIN
    legend = _LEGEND + _DASHED_LEGEND if any(edge.weight is None for edge in edges) else _LEGEND
    legend_lines = wrap_text(legend, text_width, LABEL_FONT_SIZE, _MAX_LEGEND_LINES) if row["paths"] else []
    legend_top = caption_top + len(caption_lines) * _CAPTION_FONT_SIZE * LINE_HEIGHT
    if caption_lines:
        legend_top += PADDING
    height = legend_top + len(legend_lines) * LABEL_FONT_SIZE * LINE_HEIGHT + MARGIN

    root = create_svg(width, height, f"{_format_title(row)}. {row['reason'] or ''}")
    for gap in gaps:
        _draw_edges(root, gap)
    _draw_nodes(root, [node for column in columns for node in column if node.name is not None], query, target)
    for column, heading in zip(columns, headings, strict=True):
        _draw_heading(root, heading, center_x=column[0].x + NODE_WIDTH / 2)
    add_text_lines(root, caption_lines, MARGIN, caption_top, _CAPTION_FONT_SIZE)
    add_text_lines(root, legend_lines, MARGIN, legend_top, LABEL_FONT_SIZE, fill=MUTED_COLOR)
    return serialize_svg(root)


def _draw_heading(root: Element, heading: str, center_x: float) -> None:
    lines = wrap_text(heading, NODE_WIDTH + CURVE_WIDTH / 2, _HEADING_FONT_SIZE, _MAX_HEADING_LINES)
    add_text_lines(
        root, lines, center_x, MARGIN, _HEADING_FONT_SIZE, text_anchor="middle", font_weight="bold", fill=MUTED_COLOR
    )


def _draw_edges(root: Element, gap: list[DiagramEdge]) -> None:
    """Draw each edge as a horizontal segment, which carries its label, and a cubic Bezier curve."""
    left_x = gap[0].left.x + NODE_WIDTH
    right_x = gap[0].right.x
    has_left_labels = choose_label_side(gap) == "left"
    curve_start_x = right_x - CURVE_WIDTH if has_left_labels else left_x
    control_x = curve_start_x + CURVE_WIDTH / 2
    curve_end_x = curve_start_x + CURVE_WIDTH
    for edge in gap:
        left_y = compute_port_y(edge, edge.left, gap)
        right_y = compute_port_y(edge, edge.right, gap)
        end_x = right_x + NODE_WIDTH if edge.right.name is None else right_x  # An edge runs through a dummy node.
        path_data = (
            f"M{left_x:.1f},{left_y:.1f} H{curve_start_x:.1f} "
            f"C{control_x:.1f},{left_y:.1f} {control_x:.1f},{right_y:.1f} {curve_end_x:.1f},{right_y:.1f} H{end_x:.1f}"
        )
        group = add_element(root, "g")
        add_element(
            group,
            "path",
            d=path_data,
            fill="none",
            stroke=_EDGE_COLOR,
            stroke_width=edge.thickness,
            stroke_dasharray="5 4" if edge.weight is None else "none",
        )
        if edge.phrase:
            add_element(group, "title", edge.phrase)
            label_x = left_x + PADDING if has_left_labels else right_x - PADDING
            label_top = (left_y if has_left_labels else right_y) - LABEL_FONT_SIZE - _LABEL_OFFSET
            text_anchor = "start" if has_left_labels else "end"
            add_text_lines(group, [edge.label], label_x, label_top, LABEL_FONT_SIZE, text_anchor=text_anchor)


def _draw_nodes(root: Element, nodes: list[DiagramNode], query: DiagramNode, target: DiagramNode) -> None:
    node_types = list(dict.fromkeys(node.node_type for node in nodes if node is not query))
    for node in nodes:
        if node is query:
            _draw_node(root, node, _BLUE, _BLUE, _WHITE)
        elif node is target:
            _draw_node(root, node, _GREEN, _GREEN, _WHITE)
        else:
            fill, stroke = _NODE_PALETTE[node_types.index(node.node_type) % len(_NODE_PALETTE)]
            _draw_node(root, node, fill, stroke, TEXT_COLOR)


def _draw_node(root: Element, node: DiagramNode, fill: str, stroke: str, text_color: str) -> None:
    group = add_element(root, "g")
    add_element(group, "title", node.name or "")
    top = node.y - node.height / 2
    add_element(
        group,
        "rect",
        x=node.x,
        y=top,
        width=NODE_WIDTH,
        height=node.height,
        rx=_CORNER_RADIUS,
        fill=fill,
        stroke=stroke,
    )
    center_x = node.x + NODE_WIDTH / 2
    text_top = node.y - len(node.lines) * NAME_FONT_SIZE * LINE_HEIGHT / 2
    add_text_lines(group, node.lines, center_x, text_top, NAME_FONT_SIZE, text_anchor="middle", fill=text_color)


def _render_contribution_chart(row: Row) -> str:
    """Return a horizontal bar chart of the base, each contribution and the total score."""
    contributions = [(contribution["signal"], contribution["value"]) for contribution in row["parts"] or []]
    bars = [("base", row["base"] or 0.0), *contributions, ("total score", row["score"])]
    total_index = len(bars) - 1
    finite_values = [value if math.isfinite(value) else 0 for _, value in bars]
    min_value = min(0, *finite_values)
    max_value = max(0, *finite_values)
    scale = _BAR_AREA_WIDTH / (max_value - min_value or 1)
    zero_x = _BAR_AREA_LEFT - min_value * scale
    rows_height = _CHART_ROW_HEIGHT * len(bars)

    description = ", ".join(f"{name} {value:+.3f}" for name, value in bars)
    root = create_svg(_CHART_WIDTH, rows_height + _CHART_MARGIN, description)
    for index, ((name, value), finite_value) in enumerate(zip(bars, finite_values, strict=True)):
        top = _CHART_MARGIN + _CHART_ROW_HEIGHT * index
        font_weight = "bold" if index == total_index else "normal"
        name_lines = wrap_text(name, _CHART_NAME_WIDTH, NAME_FONT_SIZE, max_lines=1)
        add_text_lines(root, name_lines, 0, top, NAME_FONT_SIZE, font_weight=font_weight)
        add_text_lines(
            root, [f"{value:+.3f}"], _CHART_VALUE_RIGHT, top, NAME_FONT_SIZE, text_anchor="end", font_weight=font_weight
        )
        fill = MUTED_COLOR
        if 0 < index < total_index:
            fill = _GREEN if finite_value > 0 else _RED
        length = finite_value * scale
        add_element(root, "rect", x=zero_x + min(0, length), y=top, width=abs(length), height=_BAR_HEIGHT, fill=fill)
    zero_axis = f"M{zero_x:.1f},2 V{rows_height + 4}"
    total_separator = f"M0,{_CHART_ROW_HEIGHT * total_index + 3} H{_CHART_WIDTH}"
    add_element(root, "path", d=f"{zero_axis} {total_separator}", stroke=_EDGE_COLOR)
    return serialize_svg(root)
