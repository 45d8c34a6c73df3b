"""Graph statistics: node and edge counts and, for an intention graph, coverage and diversity."""

from collections.abc import Iterator

import polars as pl

type _StatsRow = tuple[str, str, str | None, int, float | None]

_STATS_SCHEMA = {"kind": pl.String, "name": pl.String, "origin": pl.String, "count": pl.Int64, "share": pl.Float64}
_MAX_NGRAM_LENGTH = 6
# Diversity decreases with text length, so the sample has as many intentions as table 11 of the intention paper.
_DIVERSITY_SAMPLE_SIZE = 1700


def compute_graph_stats(node_counts: dict[str, int], nodes: pl.DataFrame, edges: pl.LazyFrame) -> pl.DataFrame:
    """Return the table that `Graph.stats` describes. `node_counts` maps each node type to its number of nodes."""
    first_occurrence = pl.col("index").min()
    edge_counts = edges.with_row_index().group_by("relation", "origin").agg(pl.len(), first_occurrence).collect()
    edge_counts = edge_counts.sort("index").drop("index")

    rows: list[_StatsRow] = [("nodes", node_type, None, count, None) for node_type, count in node_counts.items()]
    rows += [("edges", relation, origin, count, None) for relation, origin, count in edge_counts.rows()]
    if "intention" in node_counts:
        rows += _iterate_intention_stats(node_counts, nodes.filter(type="intention"), edges, edge_counts)
    rows.append(("total", "nodes", None, len(nodes), None))
    rows.append(("total", "edges", None, int(edge_counts["len"].sum()), None))
    return pl.DataFrame(rows, schema=_STATS_SCHEMA, orient="row")


def _iterate_intention_stats(
    node_counts: dict[str, int], intentions: pl.DataFrame, edges: pl.LazyFrame, edge_counts: pl.DataFrame
) -> Iterator[_StatsRow]:
    """Yield the coverage, diversity and total rows of an intention graph."""

    def compute_coverage(name: str, node_type: str, covering_edges: pl.LazyFrame, *endpoints: str) -> _StatsRow:
        keys = pl.concat(covering_edges.select(key=endpoint).unique().collect() for endpoint in endpoints)
        covered_count = keys.n_unique()
        return "coverage", name, None, covered_count, covered_count / node_counts[node_type]

    def count_edges(relation: str) -> int:
        return int(edge_counts.filter(relation=relation)["len"].sum())

    min_key = intentions["key"].min()
    max_key = intentions["key"].max()
    intention_edges = edges.filter(pl.col(endpoint).is_between(min_key, max_key) for endpoint in ("head", "tail"))

    yield compute_coverage("sessions with an intention", "session", edges.filter(relation="has_intention"), "head")
    yield compute_coverage("items that serve an intention", "item", edges.filter(relation="serves"), "head")
    yield compute_coverage("intentions with a relation", "intention", intention_edges, "head", "tail")
    yield from _iterate_diversity_stats(intentions["name"])
    yield "total", "session-intention edges", None, count_edges("has_intention"), None
    yield "total", "intention-concept edges", None, count_edges("has_concept"), None
    yield "total", "intention-intention edges", None, intention_edges.select(pl.len()).collect().item(), None


def _iterate_diversity_stats(texts: pl.Series) -> Iterator[_StatsRow]:
    """Yield the number and the fraction of distinct word n-grams (distinct-n) in a sample of `texts`."""
    sample = texts.sample(min(len(texts), _DIVERSITY_SAMPLE_SIZE), shuffle=True, seed=0)
    words = " ".join(sample).lower().split()
    for length in range(2, min(_MAX_NGRAM_LENGTH, len(words)) + 1):
        ngrams = [tuple(words[start : start + length]) for start in range(len(words) - length + 1)]
        distinct_count = len(set(ngrams))
        yield "diversity", f"distinct {length}-grams", None, distinct_count, distinct_count / len(ngrams)
