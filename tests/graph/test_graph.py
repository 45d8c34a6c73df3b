import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from whynext import InputError
from whynext.data.vocabulary import UNKNOWN, Vocabulary
from whynext.graph.paths import find_common_neighbors
from whynext.graph.store import Graph
from whynext.linalg.sparse import keep_top_k_per_row


@pytest.fixture
def graph():
    graph = Graph({"a": Vocabulary(pl.Series(["x", "y"])), "b": Vocabulary(pl.Series(["x"]), pl.Series(["Ex"]))})
    graph.add_matrix_edges("a", "likes", "b", sparse.csr_array([[0], [3]]), "test")
    return graph


@given(st.lists(st.text(), min_size=1))
def test_vocabulary_round_trips_any_ids(ids):
    column = pl.Series(ids, dtype=pl.String)
    vocabulary = Vocabulary.from_columns(column)
    requested_ids = [*ids, max(ids) + "more"]
    assert vocabulary.ids.gather(vocabulary.encode(column)).to_list() == ids
    assert vocabulary.find(requested_ids).tolist() == vocabulary.encode(pl.Series(requested_ids)).tolist()
    assert vocabulary.find(requested_ids)[-1] == UNKNOWN


@given(st.integers(0, 2**32), st.integers(0, 20))
def test_common_neighbors_and_top_k_match_dense_references(seed, pair_count):
    rng = np.random.default_rng(seed)
    left, right = rng.random((2, 6, 7), np.float32) * (rng.random((2, 6, 7)) < 0.4)
    left_rows, right_rows = rng.integers(6, size=(2, pair_count))
    actual = find_common_neighbors(sparse.csr_array(left), left_rows, sparse.csr_array(right), right_rows)
    products = left[left_rows] * right[right_rows]
    assert actual.pair_indices.tolist() == np.flatnonzero(products.any(axis=1)).tolist()
    assert actual.best_neighbors.tolist() == products[actual.pair_indices].argmax(axis=1).tolist()
    assert actual.counts.tolist() == (products[actual.pair_indices] > 0).sum(axis=1).tolist()
    expected_top_two = left * (left >= np.sort(left)[:, -2:-1])
    assert (keep_top_k_per_row(sparse.csr_array(left), 2).toarray() == expected_top_two).all()


def test_sql_and_stats_report_all_nodes_and_edges(graph):
    assert graph.sql("SELECT * FROM nodes").rows() == [(0, "a", "x", "x"), (1, "a", "y", "y"), (2, "b", "x", "Ex")]
    assert graph.sql("FROM edges;").rows() == [("likes", 1, 2, 1.0, "test", 3)]
    assert graph.stats().drop("share").rows() == [
        ("nodes", "a", None, 2),
        ("nodes", "b", None, 1),
        ("edges", "likes", "test", 1),
        ("total", "nodes", None, 3),
        ("total", "edges", None, 1),
    ]


@pytest.mark.parametrize(
    "query",
    [
        "",
        "SELEC 1",
        "FROM missing",
        "DROP VIEW nodes",
        "SELECT 1; SELECT 2",
        "FROM read_csv('{}')",
        "COPY nodes TO '{}'",
    ],
)
def test_sql_rejects_anything_but_a_valid_select_on_the_graph(graph, tmp_path, query):
    private_path = tmp_path / "mine.csv"
    private_path.write_text("keep\nthis\n")
    with pytest.raises(InputError, match=r"nodes\(key, type, id, name\)"):
        graph.sql(query.format(private_path))
    assert private_path.read_text() == "keep\nthis\n"
