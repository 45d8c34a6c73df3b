"""Builds the trade graph from invoice lines, as in section 5.1.2 of the B2B paper."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from scipy import sparse

from whynext.data.vocabulary import UNKNOWN, Vocabulary
from whynext.graph.schema import (
    BOUGHT_KEYWORD,
    BUYS_FROM_INDUSTRY,
    CREDITED,
    IN_INDUSTRY,
    NAMESAKE,
    PART_OF,
    SAME_COMPANY,
    SELLS_IN_INDUSTRY,
    SELLS_KEYWORD,
    TRADE_SCHEMA,
)
from whynext.graph.store import Graph
from whynext.io.parsing.values import map_unique_values
from whynext.io.reader import ATTRIBUTE_PREFIX
from whynext.linalg.sparse import binarize, count_pairs, sum_pair_weights
from whynext.settings import ProspectSettings
from whynext.text.keywords import extract_keywords_by_row
from whynext.text.tokenizer import TokenizedNames
from whynext.text.word_discovery import discover_words
from whynext.trade.base import select_relations
from whynext.trade.industry_codes import get_major_industries, list_code_ancestors
from whynext.trade.interactions import Interactions
from whynext.trade.pair_statistics import ITEM_AXIS, USER_AXIS, AttributeColumn, PairStatistics

ITEM_NAME_INDEX_COLUMN = "name_row"
# With more distinct values per buyer than this, an attribute describes the goods and not the buyer.
_MAX_VALUES_PER_BUYER = 1.1
_RESERVED_NAMES = {
    "supplier",
    "buyer",
    "keyword",
    "industry",
    TRADE_SCHEMA.relation,
    BOUGHT_KEYWORD,
    BUYS_FROM_INDUSTRY,
    CREDITED,
    IN_INDUSTRY,
    NAMESAKE,
    PART_OF,
    SAME_COMPANY,
    SELLS_IN_INDUSTRY,
    SELLS_KEYWORD,
}


@dataclass(frozen=True)
class AttributeSpec:
    """How a column maps to the graph: its node type, and the relations from a buyer and a supplier to its nodes."""

    node_type: str
    buyer_relation: str
    supplier_relation: str | None


_BUILTIN_SPECS = {
    "item": AttributeSpec("keyword", BOUGHT_KEYWORD, SELLS_KEYWORD),
    "buyer_industry": AttributeSpec("industry", IN_INDUSTRY, None),
    "supplier_industry": AttributeSpec("industry", BUYS_FROM_INDUSTRY, SELLS_IN_INDUSTRY),
    "company_industry": AttributeSpec("industry", IN_INDUSTRY, SELLS_IN_INDUSTRY),
}


@dataclass(frozen=True)
class _ParsedColumn:
    """An `AttributeColumn` whose nodes are still strings, because their vocabulary may span several columns."""

    node_type: str
    value_indices: np.ndarray
    """Shape (rows,): the index of each row's value among the `value_count` distinct ones."""
    value_count: int
    value_nodes: pl.DataFrame
    """A value's index, `row`, and each `node` that it maps to."""

    @classmethod
    def from_values(cls, values: pl.Series, node_type: str) -> _ParsedColumn:
        """Map an industry code to itself and its ancestors, and any other value to itself."""
        vocabulary = Vocabulary.from_columns(values)
        node_lists = pl.Series(
            [list_code_ancestors(value) if node_type == "industry" else [value] for value in vocabulary.ids],
            dtype=pl.List(pl.String),
        )
        value_nodes = node_lists.to_frame("node").with_row_index("row").explode("node")
        return cls(node_type, vocabulary.encode(values), len(vocabulary), value_nodes)

    @classmethod
    def from_item_names(cls, item_names: TokenizedNames, words: pl.DataFrame | None) -> _ParsedColumn:
        """Map an item name to its keywords, with `words` as the user dictionary."""
        keywords = extract_keywords_by_row(item_names, words).rename({"word": "node"})
        return cls("keyword", item_names.rows, len(item_names.vocabulary), keywords)

    def encode_nodes(self, vocabulary: Vocabulary) -> AttributeColumn:
        shape = (self.value_count, len(vocabulary))
        counts = count_pairs(self.value_nodes["row"].to_numpy(), vocabulary.encode(self.value_nodes["node"]), shape)
        return AttributeColumn(self.value_indices, binarize(counts))


class TradeGraphBuilder:
    """A `GraphBuilder` for invoice lines, with suppliers as the users and buyers as the items.

    Args:
        interactions: The invoice lines.
        side_tables: Any of `companies`, `industry_names`, `spellings` (name variants) and `verdicts` (word reviews).
        settings: Selects the relations and enables word discovery.
        item_names: A superset of the item names of `interactions`, indexed by their ITEM_NAME_INDEX_COLUMN.
    """

    def __init__(
        self,
        interactions: Interactions,
        side_tables: dict[str, pl.DataFrame],
        settings: ProspectSettings,
        item_names: TokenizedNames | None,
    ) -> None:
        self.interactions = interactions
        invoices = interactions.frame
        self._companies = side_tables.get("companies", pl.DataFrame(schema={"company": pl.String}))

        invoice_specs = _build_attribute_specs(invoices, "sells")
        company_specs = _build_attribute_specs(self._companies, "supplier")
        all_specs = [*invoice_specs.values(), *company_specs.values()]
        available_relations = list(dict.fromkeys(spec.buyer_relation for spec in all_specs))
        relations = select_relations(available_relations, settings.relations)
        self._invoice_specs = {name: spec for name, spec in invoice_specs.items() if spec.buyer_relation in relations}
        self._company_specs = {name: spec for name, spec in company_specs.items() if spec.buyer_relation in relations}

        self.words: pl.DataFrame | None = None
        invoice_columns: dict[str, _ParsedColumn] = {}
        for name, spec in self._invoice_specs.items():
            if item_names and spec.node_type == "keyword":
                used_names = item_names.select(invoices[ITEM_NAME_INDEX_COLUMN].to_numpy())
                if settings.new_words:
                    self.words = discover_words(used_names, _get_tfidf_groups(invoices), side_tables.get("verdicts"))
                invoice_columns[name] = _ParsedColumn.from_item_names(used_names, self.words)
            else:
                invoice_columns[name] = _ParsedColumn.from_values(invoices[name], spec.node_type)
        company_columns = {
            name: _ParsedColumn.from_values(self._companies[name], spec.node_type)
            for name, spec in self._company_specs.items()
        }

        self._vocabularies = {"supplier": interactions.users, "buyer": interactions.items}
        self._vocabularies |= _build_node_vocabularies(
            [*invoice_columns.values(), *company_columns.values()], side_tables.get("industry_names")
        )
        self.columns = self._encode_columns(invoice_columns)
        self._company_columns = self._encode_columns(company_columns)
        self._supplier_name_groups = _build_name_groups(interactions.users, side_tables.get("spellings"))
        self._buyer_name_groups = _build_name_groups(interactions.items, side_tables.get("spellings"))
        self._goods_columns = {
            name for name in self._invoice_specs if name in _BUILTIN_SPECS or _varies_within_buyers(invoices, name)
        }

    def build_graph(self, pair_statistics: PairStatistics) -> Graph:
        """Return the graph of the pairs in `pair_statistics`. An edge's support is its number of invoice lines."""
        graph = Graph(self._vocabularies)
        self._add_company_edges(graph, pair_statistics)
        self._add_attribute_edges(graph, pair_statistics)
        if industries := self._vocabularies.get("industry"):
            parents = pl.Series([_get_parent_code(code) for code in industries.ids], dtype=pl.String)
            graph.add_matrix_edges("industry", PART_OF, "industry", _encode_one_hot(parents, industries), "codes")
        return graph

    def count_supplier_attributes(self, pair_statistics: PairStatistics, graph: Graph) -> dict[str, sparse.csr_array]:
        """Return a binary matrix of shape (suppliers, graph nodes) for each buyer relation that may reveal a supplier.

        An entry is 1 if the node occurs on one of the supplier's invoice lines.
        """
        shape = (pair_statistics.shape[USER_AXIS], graph.node_count)
        matrices = {}
        for name, spec in self._invoice_specs.items():
            if name != "buyer_industry":
                counts = pair_statistics.sum_attribute_counts(name, USER_AXIS).tocoo()
                matrices[spec.buyer_relation] = binarize(
                    sum_pair_weights(counts.row, counts.col + graph.offsets[spec.node_type], counts.data, shape)
                )
        return matrices

    def _encode_columns(self, columns: dict[str, _ParsedColumn]) -> dict[str, AttributeColumn]:
        return {name: column.encode_nodes(self._vocabularies[column.node_type]) for name, column in columns.items()}

    def _add_company_edges(self, graph: Graph, pair_statistics: PairStatistics) -> None:
        """Add the edges from suppliers to buyers."""
        counts = pair_statistics.interaction_counts
        graph.add_matrix_edges(
            "supplier", TRADE_SCHEMA.relation, "buyer", pair_statistics.to_matrix(counts), "invoices"
        )
        graph.add_matrix_edges("supplier", CREDITED, "buyer", self.interactions.return_only_pairs, "invoices")
        same_company = _encode_one_hot(self.interactions.users.ids, self.interactions.items)
        graph.add_matrix_edges("supplier", SAME_COMPANY, "buyer", same_company, "ids")

        # A namesake is a buyer whose name is a variant of the supplier's own name or of one of its customers' names.
        connected = binarize(pair_statistics.to_matrix(counts) + same_company)
        buyer_groups = self._buyer_name_groups
        same_name = binarize((connected @ buyer_groups + self._supplier_name_groups) @ buyer_groups.T)
        graph.add_matrix_edges("supplier", NAMESAKE, "buyer", same_name - same_name.multiply(connected), "spellings")

    def _add_attribute_edges(self, graph: Graph, pair_statistics: PairStatistics) -> None:
        """Add the edges from companies to attribute nodes. The company table adds only those that the invoices lack."""
        existing_edges: dict[tuple[str, str], sparse.csr_array] = {}

        def add_edges(side: str, relation: str, node_type: str, edges: sparse.csr_array, origin: str) -> None:
            if (side, relation) in existing_edges:
                edges = edges - edges.multiply(binarize(existing_edges[side, relation]))
            existing_edges[side, relation] = edges
            graph.add_matrix_edges(side, relation, node_type, edges.sorted_indices(), origin)

        for name, spec in self._invoice_specs.items():
            counts = pair_statistics.sum_attribute_counts(name, ITEM_AXIS)
            add_edges("buyer", spec.buyer_relation, spec.node_type, counts, "invoices")
            if spec.supplier_relation and name in self._goods_columns:
                counts = pair_statistics.sum_attribute_counts(name, USER_AXIS)
                add_edges("supplier", spec.supplier_relation, spec.node_type, counts, "invoices")
        for name, spec in self._company_specs.items():
            column = self._company_columns[name]
            filled_rows = np.flatnonzero(column.value_indices != UNKNOWN)
            for side, relation in (("buyer", spec.buyer_relation), ("supplier", spec.supplier_relation)):
                incidence = _encode_one_hot(self._companies["company"].gather(filled_rows), self._vocabularies[side]).T
                edges = binarize((incidence @ column.value_nodes[column.value_indices[filled_rows]]).tocsr())
                add_edges(side, str(relation), spec.node_type, edges, "companies")


def tokenize_item_names(interactions: Interactions) -> tuple[Interactions, TokenizedNames | None]:
    """Tokenize the item names once for all graphs of `interactions` or of a subset, and add ITEM_NAME_INDEX_COLUMN."""
    if "item" not in interactions.frame:
        return interactions, None
    item_names = TokenizedNames.from_series(interactions.frame["item"])
    frame = interactions.frame.with_columns(pl.Series(ITEM_NAME_INDEX_COLUMN, item_names.rows))
    return replace(interactions, frame=frame), item_names


def _build_attribute_specs(table: pl.DataFrame, supplier_prefix: str) -> dict[str, AttributeSpec]:
    """Return the spec of each attribute column of `table`. `supplier_prefix` starts a custom supplier relation."""
    specs = {column: spec for column, spec in _BUILTIN_SPECS.items() if column in table.columns}
    for column in table.select(pl.selectors.starts_with(ATTRIBUTE_PREFIX)).columns:
        name = column.removeprefix(ATTRIBUTE_PREFIX)
        if _RESERVED_NAMES & {name, f"sells_{name}"}:
            name = f"{name}_attribute"
        specs[column] = AttributeSpec(name, name, f"{supplier_prefix}_{name}")
    return specs


def _build_node_vocabularies(
    columns: list[_ParsedColumn], industry_names: pl.DataFrame | None
) -> dict[str, Vocabulary]:
    """Return the vocabulary of each node type of `columns`, in order of first occurrence."""
    nodes_by_type: dict[str, list[pl.Series]] = {}
    for column in columns:
        nodes_by_type.setdefault(column.node_type, []).append(column.value_nodes["node"])
    vocabularies = {node_type: Vocabulary.from_columns(*nodes) for node_type, nodes in nodes_by_type.items()}
    if "industry" in vocabularies and industry_names is not None:
        industries = vocabularies["industry"]
        names = industries.find_most_common_values(industry_names["code"], industry_names["name"])
        vocabularies["industry"] = Vocabulary(industries.ids, names)
    return vocabularies


def _get_parent_code(code: str) -> str | None:
    ancestors = list_code_ancestors(code)[1:]
    return ancestors[0] if ancestors else None


def _encode_one_hot(ids: pl.Series, vocabulary: Vocabulary) -> sparse.csr_array:
    """Return a matrix of shape (ids, vocabulary). An out-of-vocabulary id has an empty row."""
    indices = vocabulary.encode(ids)
    in_vocabulary = indices != UNKNOWN
    return count_pairs(np.flatnonzero(in_vocabulary), indices[in_vocabulary], (len(ids), len(vocabulary)))


def _build_name_groups(companies: Vocabulary, name_variants: pl.DataFrame | None) -> sparse.csr_array:
    """Return a one-hot matrix of shape (companies, groups), where a group's ids have the same normalized name."""
    if name_variants is None:
        return sparse.csr_array((len(companies), 0), dtype=np.float32)
    exact_matches = name_variants.filter(merge="yes")
    canonical_ids = Vocabulary.from_columns(exact_matches["same_as"])
    return _encode_one_hot(companies.ids.replace(exact_matches["id"], exact_matches["same_as"]), canonical_ids)


def _varies_within_buyers(invoices: pl.DataFrame, column: str) -> bool:
    """Return whether `column` describes the goods, as a category does, and not the buyer, as its city does."""
    buyer_values = invoices.select("item_row", column).drop_nulls().unique()
    return len(buyer_values) > _MAX_VALUES_PER_BUYER * buyer_values["item_row"].n_unique()


def _get_tfidf_groups(invoices: pl.DataFrame) -> pl.Series:
    """Return the TF-IDF document of each invoice line: its supplier's major industry, or else its supplier."""
    if "supplier_industry" not in invoices.columns:
        return invoices["supplier"]
    return map_unique_values(invoices["supplier_industry"], get_major_industries).fill_null(invoices["supplier"])
