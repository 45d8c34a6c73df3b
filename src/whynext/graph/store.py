"""Typed nodes and edges: the representation of every graph in memory, on disk and in SQL."""

import os
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl
from scipy import sparse

from whynext.data.vocabulary import UNKNOWN, Vocabulary
from whynext.graph.sql import run_sql
from whynext.graph.stats import compute_graph_stats
from whynext.linalg.sparse import get_entry_rows, sum_pair_weights
from whynext.utils.entry_points import entry_point

EDGE_SCHEMA = pl.Schema(
    {
        "relation": pl.String,
        "head": pl.Int32,
        "tail": pl.Int32,
        "score": pl.Float32,
        "origin": pl.String,
        "support": pl.Int32,
    }
)
_ALIAS_SCHEMA = pl.Schema({"key": pl.Int32, "alias": pl.String, "support": pl.Int32})


class Graph:
    """A directed multigraph with typed nodes and edges.

    A node's row is its index in its type's vocabulary. Its key is that row plus its type's offset, so the keys of the
    node types are consecutive ranges, in the order of `vocabularies`.

    If `edges` is the path of a Parquet file, only the `edges` property loads it. The queries scan the file.
    """

    def __init__(
        self,
        vocabularies: dict[str, Vocabulary],
        edges: pl.DataFrame | Path | None = None,
        aliases: pl.DataFrame | None = None,
    ) -> None:
        self.vocabularies = vocabularies
        self._edges = pl.DataFrame(schema=EDGE_SCHEMA) if edges is None else edges
        self.aliases = pl.DataFrame(schema=_ALIAS_SCHEMA) if aliases is None else aliases
        end_keys = np.cumsum([len(vocabulary) for vocabulary in vocabularies.values()]).tolist()
        self.offsets: dict[str, int] = dict(zip(vocabularies, [0, *end_keys], strict=False))
        self.key_ranges = {
            node_type: range(offset, offset + len(vocabularies[node_type]))
            for node_type, offset in self.offsets.items()
        }
        self.node_count: int = end_keys[-1]

    @classmethod
    def from_tables(
        cls, node_types: list[str], nodes: pl.DataFrame, edges: pl.DataFrame | Path, aliases: pl.DataFrame
    ) -> Graph:
        """Rebuild a graph from its tables. `node_types` must be in key order."""
        vocabularies = {}
        for node_type in node_types:
            typed_nodes = nodes.filter(pl.col("type") == node_type)
            vocabularies[node_type] = Vocabulary(typed_nodes["id"], typed_nodes["name"])
        return cls(vocabularies, edges, aliases)

    @property
    def edges(self) -> pl.DataFrame:
        """One row for each edge, with at least the columns of `EDGE_SCHEMA`. `head` and `tail` are node keys."""
        if isinstance(self._edges, Path):
            self._edges = self.scan_edges().collect()
        return self._edges

    def scan_edges(self) -> pl.LazyFrame:
        """Return the edges as a lazy frame, without loading them."""
        return pl.scan_parquet(self._edges, glob=False) if isinstance(self._edges, Path) else self._edges.lazy()

    def scan_typed_edges(self, head_type: str, relations: list[str], tail_type: str) -> pl.LazyFrame:
        """Return the edges of `relations`, with `head` and `tail` as rows of their node types instead of keys."""
        edges = self.scan_edges().filter(pl.col("relation").is_in(relations))
        return edges.with_columns(pl.col("head") - self.offsets[head_type], pl.col("tail") - self.offsets[tail_type])

    @cached_property
    def nodes(self) -> pl.DataFrame:
        """One row for each node: key, type, id, name."""
        tables = [
            pl.DataFrame([vocabulary.ids, vocabulary.names]).select(pl.lit(node_type).alias("type"), "id", "name")
            for node_type, vocabulary in self.vocabularies.items()
        ]
        return pl.concat(tables, rechunk=True).with_row_index("key").cast({"key": pl.Int32})

    @cached_property
    def node_structs(self) -> pl.Series:
        """The struct `{type, id, name}` of each node, indexed by key."""
        return self.nodes.drop("key").to_struct()

    def add_edges(self, head_type: str, edges: pl.DataFrame, tail_type: str) -> None:
        """Append `edges`, whose `head` and `tail` are rows of the two node types.

        The columns `relation` and `origin` are required. `score` and `support` default to 1.
        """
        defaults = {column: pl.lit(1) for column in ("score", "support") if column not in edges.columns}
        head_keys = pl.col("head") + self.offsets[head_type]
        tail_keys = pl.col("tail") + self.offsets[tail_type]
        new_edges = edges.with_columns(head_keys, tail_keys, **defaults).select(EDGE_SCHEMA.names()).cast(EDGE_SCHEMA)
        self._edges = pl.concat([self.edges, new_edges])

    def add_aliases(self, node_type: str, aliases: pl.DataFrame) -> None:
        """Append `aliases`, with the columns `row` (of `node_type`), `alias` (another name or id) and `support`."""
        new_aliases = aliases.select(key=pl.col("row") + self.offsets[node_type], alias="alias", support="support")
        self.aliases = pl.concat([self.aliases, new_aliases.cast(_ALIAS_SCHEMA)])

    def add_matrix_edges(
        self,
        head_type: str,
        relation: str,
        tail_type: str,
        matrix: sparse.csr_array,
        origin: str,
        value: str = "support",
    ) -> None:
        """Add an edge for each entry of `matrix`, (head nodes, tail nodes), with the entry in the column `value`."""
        edges = pl.DataFrame({"head": get_entry_rows(matrix), "tail": matrix.indices, value: matrix.data})
        self.add_edges(head_type, edges.with_columns(relation=pl.lit(relation), origin=pl.lit(origin)), tail_type)

    def to_matrix(self, head_type: str, relation: str, tail_type: str, value: str = "support") -> sparse.csr_array:
        """Return the column `value` of the edges of `relation` as a matrix. The inverse of `add_matrix_edges`."""
        edges = self.scan_typed_edges(head_type, [relation], tail_type).select("head", "tail", value)
        rows, columns, values = map(pl.Series.to_numpy, edges.collect())
        shape = (len(self.vocabularies[head_type]), len(self.vocabularies[tail_type]))
        return sum_pair_weights(rows, columns, values, shape)

    def find_rows(self, node_type: str, ids: Iterable[str]) -> np.ndarray:
        """Return the row of the `node_type` node with each id or alias in `ids`, or `UNKNOWN`. An id has priority."""
        ids = list(ids)
        offset = self.offsets[node_type]
        vocabulary = self.vocabularies[node_type]
        rows = vocabulary.find(ids)
        if self.aliases.is_empty() or UNKNOWN not in rows:
            return rows
        aliases = self.aliases.filter(pl.col("key").is_between(offset, offset + len(vocabulary), closed="left"))
        row_by_alias = dict(aliases.select("alias", pl.col("key") - offset).iter_rows())
        return np.where(rows == UNKNOWN, [row_by_alias.get(node_id, UNKNOWN) for node_id in ids], rows)

    def find_keys(self, node_type: str, ids: Iterable[str]) -> np.ndarray:
        """Like `find_rows`, but return node keys."""
        rows = self.find_rows(node_type, ids)
        return np.where(rows == UNKNOWN, UNKNOWN, rows + self.offsets[node_type])

    @entry_point
    def stats(self) -> pl.DataFrame:
        """Count the nodes and edges. For an intention graph, also measure its coverage and diversity.

        Returns:
            One row per statistic, with the columns `kind`, `name`, `origin`, `count` and `share`. `kind` is "nodes"
            (a row per node type), "edges" (a row per relation and origin) or "total". An intention graph also has
            "coverage" rows and "diversity" rows (distinct n-grams), the only ones whose `share` is not null.

        Raises:
            InputError: The process is a fork in which the call would hang.

        Example:
            >>> model.graph.stats().filter(kind="edges").select("name", "count")
        """
        node_counts = {node_type: len(vocabulary) for node_type, vocabulary in self.vocabularies.items()}
        return compute_graph_stats(node_counts, self.nodes, self.scan_edges())

    @entry_point
    def sql(self, query: str) -> pl.DataFrame:
        """Run a read-only DuckDB query on the graph. It has no access to files, the network or extensions.

        Args:
            query: One SELECT statement on the tables `nodes` (key, type, id, name), `edges` (relation, head, tail,
                score, origin, support) and `aliases` (key, alias, support). `head` and `tail` are node keys. Graphs
                from `fit_prospects` and `fit_graph` also have `head_attention` and `tail_attention` in `edges`.

        Returns:
            The result of the query. Duplicate column names are made unique.

        Raises:
            InputError: `query` is invalid, is not a single SELECT, calls a table function that is not allowed, or
                needs more memory than 1 GB plus eight times the size of the graph.
            KeyboardInterrupt: Ctrl+C canceled the query. There is no timeout.

        Example:
            >>> model.graph.sql("SELECT relation, count(*) AS edge_count FROM edges GROUP BY relation")
        """
        return run_sql(query, {"nodes": self.nodes, "edges": self._edges, "aliases": self.aliases})

    @entry_point
    def export(self, path: str | os.PathLike[str]) -> list[Path]:
        """Write the graph as GraphML, Parquet, or CSV for the Neo4j importer. Existing files are replaced.

        Args:
            path: The output file, whose extension selects the format. A `.graphml` file holds the nodes and the
                edges. A `.parquet` or `.csv` file holds the edges, and `<stem>.nodes<extension>` gets the nodes.

        Returns:
            The paths written: `path`, then the node file if the format has one.

        Raises:
            InputError: The extension is not supported, the parent directory does not exist, or a file cannot be
                written.

        Example:
            >>> edge_path, node_path = model.graph.export("graph.parquet")
            >>> node_path.name
            'graph.nodes.parquet'
        """
        from whynext.graph.export import export_graph, join_aliases

        return export_graph(join_aliases(self.nodes, self.aliases), self.scan_edges(), path)
