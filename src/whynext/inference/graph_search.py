"""Read-only queries for the web page: node search, neighbors, a model summary, and the available filters."""

from collections.abc import Collection, Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, cast

import numpy as np
import polars as pl
from rapidfuzz import fuzz, process

from whynext.data.vocabulary import UNKNOWN
from whynext.errors import InputError
from whynext.graph.schema import BUYS_FROM_INDUSTRY
from whynext.inference.engine import Engine
from whynext.inference.filters import CONDITION_PATTERN
from whynext.inference.id_lookup import (
    MAX_FUZZY_CANDIDATES,
    MIN_FUZZY_RATIO,
    Id,
    replace_surrogates,
    to_id,
    to_ids,
    validate_count,
)
from whynext.inference.id_matching import normalize_text
from whynext.io.parsing.values import parse_numbers
from whynext.persistence.tensors import select_by_prefix
from whynext.text.entity_resolution import normalize_company_names

if TYPE_CHECKING:
    from whynext.inference.kg_engine import KgEngine

Direction = Literal["out", "in"]

# (direction, the edge column of the queried node, the edge column of its neighbor)
_EDGE_DIRECTIONS = (("out", "head", "tail"), ("in", "tail", "head"))
_SCORE_DECIMALS = 4


class GraphBrowser:
    """Queries one model's graph.

    Except for the `public` filters, the results contain the data of all suppliers, and must not be shown to one.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._graph = engine.graph

    def search(
        self, text: str = "", node_type: str | None = None, k: int = 10, *, node_types: Collection[str] | None = None
    ) -> pl.DataFrame:
        """Return up to `k` nodes whose name or id contains every word of `text`, or else fuzzy matches of the name.

        Empty `text` gives the nodes of highest degree. `node_type` and `node_types` restrict the types searched.
        """
        nodes = self._nodes_by_degree
        if node_type is not None:
            nodes = nodes.filter(type=self._validate_node_type(node_type))
        if node_types is not None:
            nodes = nodes.filter(pl.col("type").is_in(list(node_types)))
        search_text = pl.select(normalize_text(pl.lit(replace_surrogates(text)))).item()
        matches = _find_word_matches(nodes, search_text)
        if matches.is_empty():
            matches = _find_fuzzy_matches(nodes, search_text, k)
        return matches.head(validate_count(k)).select("type", "id", "name", "edges")

    def get_nodes(self, node_type: str, ids: Iterable[Id]) -> pl.DataFrame:
        """Return the type, id and name of each of `ids` that is in the graph, in the order of `ids`."""
        keys = self._graph.find_keys(self._validate_node_type(node_type), to_ids(ids))
        return self._graph.nodes[keys[keys != UNKNOWN]].drop("key")

    def list_neighbors(
        self,
        node_type: str,
        node_id: Id,
        k: int = 10,
        *,
        relation: str | None = None,
        direction: Direction | None = None,
        node_types: Collection[str] | None = None,
    ) -> pl.DataFrame:
        """Return a node's top `k` neighbors per relation and direction, by support and then score.

        The column `total` counts all neighbors of that relation and direction. If `node_types` is given, neighbors of
        other types are neither returned nor counted.
        """
        if len(self._graph.vocabularies[self._validate_node_type(node_type)]) == 0:
            raise InputError(f"The graph has no nodes of type {node_type!r}. Choose another type.")
        node_key = self._engine.resolve_row(node_type, node_id) + self._graph.offsets[node_type]
        edges = self._graph.edges.lazy()
        incident_edges = pl.concat(
            edges.filter(pl.col(node_column) == node_key).with_columns(direction=pl.lit(name), key=neighbor_column)
            for name, node_column, neighbor_column in _EDGE_DIRECTIONS
            if direction in (None, name)
        )
        if relation is not None:
            incident_edges = incident_edges.filter(relation=relation)
        if node_types is not None:
            key_ranges = [self._graph.key_ranges[neighbor_type] for neighbor_type in node_types]
            in_ranges = [pl.col("key").is_between(keys.start, keys.stop, "left") for keys in key_ranges]
            incident_edges = incident_edges.filter(pl.any_horizontal(False, *in_ranges))
        group_columns = ["relation", "direction"]
        rounded_score = pl.col("score").cast(pl.Float64).round(_SCORE_DECIMALS)
        top_edges = (
            incident_edges.with_columns(total=pl.len().over(group_columns), score=rounded_score)
            .sort(*group_columns, "support", "score", "key", descending=[False, True, True, True, False])
            .filter(pl.int_range(pl.len()).over(group_columns) < validate_count(k))
            .collect()
        )
        neighbors = self._graph.nodes[top_edges["key"]].drop("key")
        return top_edges.select(*group_columns, "total", *neighbors, "score", "support", "origin")

    def summarize_model(self) -> dict[str, Any]:
        """Return the node and edge counts, the fit's notes and method, and its validation metrics."""
        manifest = self._engine.artifact.manifest
        return {
            "nodes": {node_type: len(vocabulary) for node_type, vocabulary in self._graph.vocabularies.items()},
            "edges": self._edge_counts,
            "notes": self._engine.notes,
            "method": manifest["settings"]["model"],
            "ranker": manifest["settings"]["ranker"],
            "accuracy": [{"method": "whynext"} | row for row in manifest["validation"]] + manifest["controls"],
        }

    def list_filters(self, k: int = 100, *, public: bool = False) -> pl.DataFrame:
        """Return the columns for `where`, each with its `k` most frequent values.

        `public` keeps only the values that any supplier may see.
        """
        facets = self._public_facets if public else self._facets
        value_counts = facets.group_by("column", "value", "numeric").len()
        return (
            value_counts.sort("column", "len", "value", descending=[False, True, False])
            .group_by("column", maintain_order=True)
            .agg(numeric=pl.col("numeric").all(), values=pl.col("value").head(validate_count(k)))
        )

    def is_public_condition(self, condition: str) -> bool:
        """Whether any supplier may use `condition`. A filter on purchases would reveal a competitor's customers."""
        match = CONDITION_PATTERN.fullmatch(to_id(condition))
        if not match:
            return False
        column, operator_text, value = match.groups()
        public_facets = self._public_facets.filter(column=column)
        if operator_text[0] in "<>":
            # A comparison reads every value of the column, so all of them must be public.
            return 0 < len(public_facets) == len(self._facets.filter(column=column))
        return not public_facets.filter(normalize_text(pl.col("value")) == normalize_text(pl.lit(value))).is_empty()

    def _validate_node_type(self, node_type: str) -> str:
        if node_type not in self._graph.vocabularies:
            valid_types = ", ".join(self._graph.vocabularies)
            raise InputError(f"The graph has no nodes of type {node_type!r}. Choose from: {valid_types}.")
        return node_type

    @cached_property
    def _nodes_by_degree(self) -> pl.DataFrame:
        """All nodes in descending order of degree (the column `edges`), with their normalized names and ids."""
        edges = self._graph.edges
        degrees = sum(np.bincount(edges[column], minlength=self._graph.node_count) for column in ("head", "tail"))
        return self._graph.nodes.with_columns(
            edges=degrees, normalized_name=normalize_text(pl.col("name")), normalized_id=normalize_text(pl.col("id"))
        ).sort("edges", descending=True, maintain_order=True)

    @cached_property
    def _edge_counts(self) -> dict[str, int]:
        return dict(self._graph.edges.group_by("relation", maintain_order=True).len().iter_rows())

    @cached_property
    def _facets(self) -> pl.DataFrame:
        facets = self._engine.artifact.tables["facets"]
        return facets.with_columns(numeric=parse_numbers(facets["value"]).is_not_null())

    @cached_property
    def _public_facets(self) -> pl.DataFrame:
        """The facets that any supplier may see.

        A facet derived from invoice lines is public only if it is a buyer's own attribute that several suppliers have
        recorded. A non-numeric value that equals a supplier's id or name is never public.
        """
        if self._engine.query_type != "supplier":
            return self._facets
        public_values = self._list_public_attribute_values()
        invoice_columns = [BUYS_FROM_INDUSTRY, *select_by_prefix("sellers", self._engine.artifact.arrays)]
        is_from_invoices = pl.col("column").is_in(invoice_columns)
        invoice_facets = self._facets.filter(is_from_invoices).join(public_values, public_values.columns, "semi")
        facets = pl.concat([self._facets.filter(~is_from_invoices), invoice_facets])
        suppliers = self._graph.vocabularies["supplier"]
        supplier_names = normalize_company_names(pl.concat([suppliers.ids, suppliers.names])).implode()
        return facets.filter(pl.col("numeric") | ~normalize_company_names(facets["value"]).is_in(supplier_names))

    def _list_public_attribute_values(self) -> pl.DataFrame:
        """Return `column` and `value` for the id and the name of each public attribute that is not about purchases."""
        attributes = cast("KgEngine", self._engine).item_attributes
        is_purchase = np.isin(attributes.relations, [BUYS_FROM_INDUSTRY, *attributes.purchase_relations])
        mask = attributes.is_public & ~is_purchase
        nodes = self._graph.nodes[attributes.nodes[mask]].with_columns(
            column=pl.Series(attributes.relations[mask], dtype=pl.String)
        )
        return pl.concat(nodes.select("column", value=value_column) for value_column in ("id", "name"))


def _find_word_matches(nodes: pl.DataFrame, search_text: str) -> pl.DataFrame:
    """Return the nodes whose name or id contains each word. Exact matches come first, and then prefix matches."""
    name = pl.col("normalized_name")
    node_id = pl.col("normalized_id")
    word_conditions = [
        name.str.contains(word, literal=True) | node_id.str.contains(word, literal=True) for word in search_text.split()
    ]
    if not word_conditions:
        return nodes
    sort_keys = [name.ne(search_text) & node_id.ne(search_text), ~name.str.starts_with(search_text)]
    return nodes.filter(*word_conditions).sort(sort_keys, maintain_order=True)


def _find_fuzzy_matches(nodes: pl.DataFrame, search_text: str, k: int) -> pl.DataFrame:
    names = nodes["normalized_name"].head(MAX_FUZZY_CANDIDATES).to_list()
    matches = process.extract(search_text, names, scorer=fuzz.ratio, score_cutoff=MIN_FUZZY_RATIO, limit=k)
    return nodes[[index for _, _, index in matches]]
