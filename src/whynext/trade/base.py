"""The interface of a graph builder."""

from typing import Protocol

from whynext.errors import InputError
from whynext.graph.store import Graph
from whynext.trade.interactions import Interactions
from whynext.trade.pair_statistics import AttributeColumn, PairStatistics

_MAX_SUGGESTED_RELATION_COUNT = 60


class GraphBuilder(Protocol):
    """Preprocesses `interactions` once, so that building the graph for any subset of their pairs is cheap."""

    interactions: Interactions
    columns: dict[str, AttributeColumn]

    def build_graph(self, pair_statistics: PairStatistics) -> Graph: ...


def select_relations(available: list[str], requested: tuple[str, ...] | None) -> list[str]:
    """Return the `requested` relations in the order of `available`, or all of them if `requested` is None."""
    if requested is None:
        return list(available)
    if unknown_relations := [name for name in requested if name not in available]:
        suggestions = ", ".join(available[:_MAX_SUGGESTED_RELATION_COUNT])
        raise InputError(f"This data gives no relation {unknown_relations[0]!r}. Choose from: {suggestions}.")
    return [name for name in available if name in requested]
