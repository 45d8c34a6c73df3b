"""Layered (Sugiyama-style) layout of an explanation's paths: the columns, positions and labels of the diagram."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from graphlib import TopologicalSorter
from itertools import pairwise
from statistics import fmean
from typing import Any

from whynext.graph.paths import COUNT_SUFFIX
from whynext.reports.svg import LINE_HEIGHT, estimate_text_width, wrap_text

type Row = dict[str, Any]
"""One row of a model's `explain`."""

# A path can follow an edge in either direction. Each entry is (head's node type, forward phrase, backward phrase).
# With no node type, the backward phrase serves both directions.
_RELATION_PHRASES = {
    "sells_to": ("supplier", "sells to", "buys from"),
    "sells_keyword": ("supplier", "sells", "sold by"),
    "bought_keyword": ("buyer", "buys", "bought by"),
    "in_industry": ("buyer", "is in", "industry of"),
    "buys_from_industry": ("buyer", "buys from", "sells to"),
    "has_brand": ("item", "is by", "brand of"),
    "in_category": ("item", "is in", "category of"),
    "in_session": ("session", "includes", "chosen in"),
    "chosen_next": ("", "", "followed by"),
    "chosen_later": ("", "", "and later"),
    "has_intention": ("session", "wants to", "wanted in"),
    "serves": ("item", "helps to", "served by"),
    "has_concept": ("intention", "is about", "topic of"),
    "before": ("", "", "before or after"),
    "causes": ("", "", "cause or effect"),
    "simultaneous": ("", "", "goes with"),
    "interacts_with": ("user", "chose", "chosen by"),
}
_QUERY_TYPES = ("session", "supplier", "user")
_INNER_HEADINGS = {
    "buyer": "your customers",
    "industry": "industries",
    "category": "categories",
    "entity": "facts",
    **{node_type: f"{node_type}s" for node_type in ("keyword", "item", "session", "intention", "concept", "brand")},
    **{f"{node_type}{COUNT_SUFFIX}": f"{node_type}s" for node_type in _QUERY_TYPES},
}
_TARGET_HEADINGS = {"buyer": "prospect", "item": "recommended item"}
_NO_PATHS_LABEL = "no path to show"
_MIN_DISPLAYED_WEIGHT = 0.001
_MAX_NAME_LINES = 4
_SWEEP_COUNT = 4

# Sizes are in pixels.
MARGIN = 20
PADDING = 9
NODE_WIDTH = 176
CURVE_WIDTH = 64
NAME_FONT_SIZE = 14
LABEL_FONT_SIZE = 12
_NODE_SPACING = 14
_LABEL_HEIGHT = 24
_HEADING_HEIGHT = 40
_MAX_LABEL_WIDTH = 130
_MIN_THICKNESS = 1
_THICKNESS_RANGE = 4
_UNWEIGHTED_THICKNESS = 1.5
_COUNT_EDGE_THICKNESS = 3


@dataclass(eq=False)
class DiagramNode:
    """A box. One with no name is a dummy node, which reserves space for an edge that skips its column."""

    node_type: str = ""
    name: str | None = None
    column: int = 0
    x: float = 0
    """The left side."""
    y: float = 0
    """The center."""
    height: float = _LABEL_HEIGHT
    lines: list[str] = field(default_factory=list)


@dataclass(eq=False)
class DiagramEdge:
    """A line between two nodes. It is dashed if it has no weight. The segments after a dummy node have no phrase."""

    left: DiagramNode
    right: DiagramNode
    phrase: str = ""
    weight: float | None = None
    thickness: float = _UNWEIGHTED_THICKNESS
    touches_count_node: bool = False
    """If so, its weight is a constant, which is neither shown nor compared."""

    @property
    def label(self) -> str:
        phrase = "".join(wrap_text(self.phrase, _MAX_LABEL_WIDTH, LABEL_FONT_SIZE, max_lines=1))
        if self.weight is None or self.touches_count_node or not phrase:
            return phrase
        if 0 < self.weight < _MIN_DISPLAYED_WEIGHT:
            return f"{phrase} (<{_MIN_DISPLAYED_WEIGHT})"
        return f"{phrase} ({self.weight:#.2g})"


def get_query_label(row: Row) -> str:
    return row.get("query_name") or row["query"]


def _get_or_add_node(
    nodes_by_key: dict[tuple[str, ...], DiagramNode], path_nodes: list[dict[str, str]], index: int
) -> DiagramNode:
    """Return the node of `path_nodes[index]`. A count node has no id, so its name and its neighbors identify it."""
    path_node = path_nodes[index]
    key: tuple[str, ...] = (path_node["type"], path_node["id"])
    if path_node["type"].endswith(COUNT_SUFFIX) and not path_node["id"]:
        adjacent_nodes = path_nodes[max(index - 1, 0) : index + 2]
        key += tuple(adjacent[attribute] for adjacent in adjacent_nodes for attribute in ("type", "id", "name"))
    return nodes_by_key.setdefault(key, DiagramNode(path_node["type"], path_node["name"]))


def build_nodes_and_edges(row: Row) -> tuple[DiagramNode, DiagramNode, list[DiagramEdge]]:
    """Merge the row's paths into an acyclic graph, and return its query node, its target node and its edges."""
    paths = row["paths"] or []
    nodes_by_key: dict[tuple[str, ...], DiagramNode] = {}
    walks = [
        [_get_or_add_node(nodes_by_key, path["nodes"], index) for index in range(len(path["nodes"]))] for path in paths
    ]
    node_ids = {node: node_id for (_, node_id, *_), node in nodes_by_key.items()}
    target = next((walk[-1] for walk in walks if node_ids[walk[-1]] == row["target"]), DiagramNode(name=row["name"]))
    # An item can have the same id as the query, so the type is compared too.
    starts = (walk[0] for walk in walks if node_ids[walk[0]] == row["query"] and walk[0].node_type in _QUERY_TYPES)
    query = next((node for node in starts if node is not target), DiagramNode(name=row["query"]))
    query.name = row.get("query_name") or query.name

    count_nodes = {node for node, node_id in node_ids.items() if node.node_type.endswith(COUNT_SUFFIX) and not node_id}
    edges_by_key: dict[tuple[DiagramNode, DiagramNode, str], DiagramEdge] = {}
    for walk, path in zip(walks, paths, strict=True):
        for (left, right), relation, weight in zip(pairwise(walk), path["relations"], path["weights"], strict=True):
            # Reverse an edge that would leave the target, enter the query or close a cycle.
            if left is target or right is query or _is_reachable(right, left, list(edges_by_key.values())):
                left, right = right, left
            if left is not right:
                phrase = _format_relation(relation, left.node_type)
                touches_count_node = left in count_nodes or right in count_nodes
                edge = DiagramEdge(left, right, phrase, weight, touches_count_node=touches_count_node)
                edges_by_key.setdefault((left, right, relation), edge)

    # Dashed edges make the query the only source and the target the only sink.
    edges = list(edges_by_key.values())
    inner_nodes = [node for node in nodes_by_key.values() if node not in (query, target)]
    edges += [DiagramEdge(query, node) for node in inner_nodes if all(edge.right is not node for edge in edges)]
    edges += [DiagramEdge(node, target) for node in inner_nodes if all(edge.left is not node for edge in edges)]
    return query, target, edges or [DiagramEdge(query, target, _NO_PATHS_LABEL)]


def _is_reachable(start: DiagramNode, end: DiagramNode, edges: list[DiagramEdge]) -> bool:
    visited = {start}
    while frontier := {edge.right for edge in edges if edge.left in visited} - visited:
        visited |= frontier
    return end in visited


def _format_relation(relation: str, source_type: str = "") -> str:
    """Return the phrase for following `relation` from a node of `source_type`."""
    if relation in _RELATION_PHRASES:
        head_type, forward_phrase, backward_phrase = _RELATION_PHRASES[relation]
        is_forward = head_type and source_type.removesuffix(COUNT_SUFFIX) == head_type
        return forward_phrase if is_forward else backward_phrase
    local_name = re.sub(r"^\S*[./#:](?=\w+$)", "", relation)
    return local_name.removesuffix("_attribute").replace("_", " ")


def assign_columns(target: DiagramNode, edges: list[DiagramEdge]) -> None:
    """Set each node's column by longest-path layering. A node with slack joins others of its type where it can."""
    predecessors = {edge.right: [other.left for other in edges if other.right is edge.right] for edge in edges}
    _query, *order = TopologicalSorter(predecessors).static_order()

    def get_min_column(node: DiagramNode) -> int:
        return 1 + max(predecessor.column for predecessor in predecessors[node])

    for node in order:
        node.column = get_min_column(node)
    max_columns = {target: target.column}
    for node in reversed(order):
        for predecessor in predecessors[node]:
            max_columns[predecessor] = min(max_columns.get(predecessor, target.column), max_columns[node] - 1)
    fixed_type_columns = {(node.node_type, node.column) for node in order if node.column == max_columns[node]}
    for node in order:
        feasible_columns = range(get_min_column(node), max_columns[node] + 1)
        same_type_columns = (column for column in feasible_columns if (node.node_type, column) in fixed_type_columns)
        node.column = next(same_type_columns, feasible_columns[-1])


def build_column_headings(target: DiagramNode, edges: list[DiagramEdge]) -> list[str]:
    query_type = next(edge.left.node_type for edge in edges if edge.left.column == 0)
    headings = [query_type or "for"]
    for column in range(1, target.column):
        node_types = dict.fromkeys(edge.left.node_type for edge in edges if edge.left.column == column)
        names = [_INNER_HEADINGS.get(node_type) or _format_relation(node_type) for node_type in node_types]
        headings.append(", ".join(names))
    headings.append(_TARGET_HEADINGS.get(target.node_type, "recommended"))
    return [heading[:1].upper() + heading[1:] for heading in headings]


def split_into_gaps(edges: list[DiagramEdge], gap_count: int) -> list[list[DiagramEdge]]:
    """Return the edges between each two adjacent columns. A longer edge is split at a dummy node in each column."""
    gaps: list[list[DiagramEdge]] = [[] for _ in range(gap_count)]
    for edge in edges:
        thickness = _compute_thickness(edge, edges)
        dummy_nodes = [DiagramNode(column=column) for column in range(edge.left.column + 1, edge.right.column)]
        for left, right in pairwise([edge.left, *dummy_nodes, edge.right]):
            phrase = edge.phrase if left is edge.left else ""
            gaps[left.column].append(replace(edge, left=left, right=right, phrase=phrase, thickness=thickness))
    return gaps


def _compute_thickness(edge: DiagramEdge, edges: list[DiagramEdge]) -> float:
    if edge.touches_count_node:
        return _COUNT_EDGE_THICKNESS
    if edge.weight is None:
        return _UNWEIGHTED_THICKNESS
    # Attention is comparable only within one layer.
    layer = (other for other in edges if other.left.column == edge.left.column and not other.touches_count_node)
    max_weight = max(other.weight or 0 for other in layer)
    if edge.weight > 0 and max_weight > 0:
        return _MIN_THICKNESS + _THICKNESS_RANGE * edge.weight / max_weight
    return _MIN_THICKNESS


def _count_edges_by_node(gap: list[DiagramEdge], side: str) -> Counter[DiagramNode]:
    return Counter(getattr(edge, side) for edge in gap)


def choose_label_side(gap: list[DiagramEdge]) -> str:
    """Return "left" or "right": the side with the lower maximum degree. Each label gets a horizontal segment there."""
    return min(("left", "right"), key=lambda side: max(_count_edges_by_node(gap, side).values()))


def _compute_label_width(gap: list[DiagramEdge]) -> float:
    return max(estimate_text_width(edge.label, LABEL_FONT_SIZE) for edge in gap) + 2 * PADDING


def arrange_nodes(columns: list[list[DiagramNode]], gaps: list[list[DiagramEdge]]) -> tuple[float, float]:
    """Set each node's position, height and text lines. Return the diagram's width, and the y of its columns' bottom."""
    x = float(MARGIN)
    for column, gap in zip(columns, [*gaps, []], strict=True):
        for node in column:
            node.x = x
            node.lines = wrap_text(node.name or "", NODE_WIDTH - 2 * PADDING, NAME_FONT_SIZE, _MAX_NAME_LINES)
            node.height = max(node.height, len(node.lines) * NAME_FONT_SIZE * LINE_HEIGHT + 2 * PADDING)
        x += NODE_WIDTH + (_compute_label_width(gap) + CURVE_WIDTH if gap else MARGIN)
    for gap in gaps:
        for node, label_count in _count_edges_by_node(gap, choose_label_side(gap)).items():
            node.height = max(node.height, label_count * _LABEL_HEIGHT)

    column_height = max(sum(node.height + _NODE_SPACING for node in column) for column in columns)
    top = MARGIN + _HEADING_HEIGHT
    edges = [edge for gap in gaps for edge in gap]

    def compute_barycenter(node: DiagramNode) -> float:
        return fmean(_get_other_end(edge, node).y for edge in _list_incident_edges(node, edges))

    # The barycenter heuristic removes most crossings. The first sweep only assigns initial positions.
    for sweep in range(_SWEEP_COUNT):
        for column in columns:
            if sweep:
                column.sort(key=compute_barycenter)
            spacing = (column_height - sum(node.height for node in column)) / len(column)
            y = float(top)
            for node in column:
                node.y = y + (spacing + node.height) / 2
                y = y + spacing + node.height
    return x, top + column_height


def _list_incident_edges(node: DiagramNode, edges: list[DiagramEdge]) -> list[DiagramEdge]:
    return [edge for edge in edges if node in (edge.left, edge.right)]


def _get_other_end(edge: DiagramEdge, node: DiagramNode) -> DiagramNode:
    return edge.right if edge.left is node else edge.left


def compute_port_y(edge: DiagramEdge, node: DiagramNode, gap: list[DiagramEdge]) -> float:
    """Return the y at which `edge` meets `node`. A node's ports are ordered by the y of their edges' other ends."""
    incident_edges = sorted(_list_incident_edges(node, gap), key=lambda other: _get_other_end(other, node).y)
    port_spacing = min(_LABEL_HEIGHT, node.height / len(incident_edges))
    return node.y + (incident_edges.index(edge) - (len(incident_edges) - 1) / 2) * port_spacing
