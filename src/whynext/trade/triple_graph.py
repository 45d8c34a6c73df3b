"""Builds a collaborative knowledge graph from user-provided interactions and triples."""

import numpy as np
import polars as pl

from whynext.data.vocabulary import Vocabulary
from whynext.errors import InputError
from whynext.graph.schema import TRIPLE_SCHEMA
from whynext.graph.store import Graph
from whynext.trade.base import select_relations
from whynext.trade.interactions import Interactions
from whynext.trade.pair_statistics import AttributeColumn, PairStatistics
from whynext.utils.progress import FitLog


def link_items(items: Vocabulary, triples: pl.DataFrame, links: pl.DataFrame | None, fit_log: FitLog) -> pl.DataFrame:
    """Return `item` and `entity` for the `items` in `triples`. Without `links`, an item's id is its entity id."""
    if TRIPLE_SCHEMA.relation in triples["relation"]:
        raise InputError(
            f"The relation {TRIPLE_SCHEMA.relation!r} is kept for the interactions. Rename it in the triples."
        )
    all_links = pl.DataFrame({"item": items.ids, "entity": items.ids}) if links is None else links.unique()
    entities = pl.concat([triples["head"], triples["tail"]]).unique()
    valid_links = all_links.filter(
        pl.col("item").is_in(items.ids.implode()), pl.col("entity").is_in(entities.implode())
    )
    if valid_links.is_empty():
        raise InputError(
            f"No item of the interactions, such as {items.ids[0]!r}, is an entity of the triples, such as "
            f"{triples['head'][0]!r}. Give --links a file whose columns item and entity tie the two together."
        )
    fit_log.add(f"{valid_links['item'].n_unique():,} of the {len(items):,} items stand in the triples.")
    dropped_count = len(all_links) - len(valid_links)
    if links is not None and dropped_count:
        fit_log.add(f"Left out {dropped_count:,} links whose item has no interaction or whose entity no triple.")
    return valid_links


class TripleGraphBuilder:
    """A `GraphBuilder` for triples. An entity that `links` maps to items is replaced by those items."""

    def __init__(
        self, interactions: Interactions, triples: pl.DataFrame, links: pl.DataFrame, relations: tuple[str, ...] | None
    ) -> None:
        self.interactions = interactions
        self.columns: dict[str, AttributeColumn] = {}
        selected_relations = select_relations(triples["relation"].unique().sort().to_list(), relations)
        edges = triples.filter(pl.col("relation").is_in(selected_relations))
        entity_ids = pl.concat([edges["head"], edges["tail"]]).unique()
        self._entities = Vocabulary.from_columns(entity_ids.filter(~entity_ids.is_in(links["entity"].implode())))
        # Entities follow the items in the graph's keys, so both are indexed relative to the first item.
        items = interactions.items
        node_indices = pl.concat(
            [
                pl.DataFrame({"id": links["entity"], "row": items.encode(links["item"])}),
                pl.DataFrame({"id": self._entities.ids, "row": np.arange(len(self._entities)) + len(items)}),
            ]
        )
        for endpoint in ("head", "tail"):
            edges = edges.join(node_indices, left_on=endpoint, right_on="id").drop(endpoint).rename({"row": endpoint})
        edges = edges.group_by("relation", "head", "tail").len("support").sort("relation", "head", "tail")
        self._edges = edges.with_columns(origin=pl.lit("triples"))

    def build_graph(self, pair_statistics: PairStatistics) -> Graph:
        """Return the graph of all triples and of the pairs in `pair_statistics`."""
        graph = Graph({"user": self.interactions.users, "item": self.interactions.items, "entity": self._entities})
        interaction_counts = pair_statistics.to_matrix(pair_statistics.interaction_counts)
        graph.add_matrix_edges("user", TRIPLE_SCHEMA.relation, "item", interaction_counts, "interactions")
        graph.add_edges("item", self._edges, "item")
        return graph
