"""Forces the code paths for large data on small data, and compares them with the default paths."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal
from scipy import sparse

import whynext
from whynext import InputError
from whynext.data.samples import generate_invoices, generate_shop
from whynext.graph import adjacency
from whynext.intentions.item_graph import ItemGraph
from whynext.linalg import sparse as sparse_ops
from whynext.persistence import version_files
from whynext.pipelines import cost
from whynext.pipelines.sessions import train
from whynext.utils import threads
from whynext.utils.memory import get_memory_limit_gigabytes


@pytest.mark.parametrize("ranker", [True, False])
def test_ivf_index_matches_exact_ranking_when_all_lists_are_probed(ranker, monkeypatch, tmp_path):
    monkeypatch.setattr(train, "_MIN_ITEMS_FOR_INDEX", 0)
    monkeypatch.setattr(train, "_ITEMS_PER_PROBED_LIST", 1)
    whynext.fit_sessions(generate_shop(300)[0], ranker=ranker, training={"max_epochs": 2}).save(tmp_path / "m")
    indexed = whynext.load(tmp_path / "m")
    exact = whynext.load(tmp_path / "m")
    assert any("approximate index finds 100.0%" in note for note in indexed.notes)
    assert indexed.engine.feature_store.index
    object.__setattr__(exact.engine.feature_store, "index", None)
    actual, expected = (model.recommend_all(80, reasons=False) for model in (indexed, exact))
    assert_frame_equal(*(table.drop("rank").sort("query", "target") for table in (actual, expected)), abs_tol=1e-3)
    row = indexed.recommend(items=["P001", "P002"]).row(0, named=True)
    assert row["base"] + sum(contribution["value"] for contribution in row["parts"]) == pytest.approx(
        row["score"], abs=1e-4
    )
    assert indexed.recommend(items=["P001"], only=["P060"])["target"].to_list() == ["P060"]


def test_on_disk_edges_match_in_memory_edges_in_sql_export_and_item_graph(fitted, tmp_path, monkeypatch):
    model = fitted("sessions")
    model.save(tmp_path / "it's [m]")
    monkeypatch.setattr(version_files, "MAX_LOADED_EDGE_BYTES", 0)
    monkeypatch.setattr(adjacency, "_EDGES_PER_BATCH", 7)
    on_disk = whynext.load(tmp_path / "it's [m]")
    query = "SELECT relation, count(*), sum(head) FROM edges GROUP BY ALL ORDER BY ALL"
    assert_frame_equal(on_disk.graph.sql(query), model.graph.sql(query))
    with pytest.raises(InputError):
        on_disk.graph.sql(f"SELECT * FROM $${next(tmp_path.rglob('nodes.parquet'))}$$")
    assert_frame_equal(on_disk.graph.stats(), model.graph.stats())
    assert_frame_equal(on_disk.recommend_all(3), model.recommend_all(3))
    for extension in ("csv", "graphml"):
        files = (
            variant.graph.export(tmp_path / f"{name}.{extension}")[0]
            for name, variant in (("a", on_disk), ("b", model))
        )
        assert len({file.read_bytes() for file in files}) == 1
    actual_sources, expected_sources = (
        ItemGraph(variant.graph, variant.engine.feature_store.text_embeddings, variant.settings).build_sources(
            variant.engine.feature_store.sessions
        )
        for variant in (on_disk, model)
    )
    assert all(abs(actual_sources[name] - expected_sources[name]).max() < 1e-5 for name in expected_sources)
    assert not isinstance(on_disk.graph._edges, pl.DataFrame), "the edges were never loaded into memory"


def generate_sparse_matrix(seed, shape):
    return sparse.random_array(shape, density=0.3, rng=seed, format="csr", dtype=np.float32)


@given(st.integers(0, 10**6), st.integers(1, 200))
def test_chunked_dense_product_matches_sparse_product(seed, chunk_entry_count):
    left = generate_sparse_matrix(seed, (9, 7))
    right = generate_sparse_matrix(seed + 1, (7, 11))
    out = np.ones((9, 11), np.float32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sparse_ops, "_ENTRIES_PER_CACHE_BLOCK", chunk_entry_count)
        sparse_ops.multiply_to_dense(left, right, out)
    np.testing.assert_allclose(out, (left @ right).toarray(), atol=1e-5)


def test_top_k_product_over_budget_keeps_short_rows_and_largest_entries_of_long_rows(monkeypatch):
    monkeypatch.setattr(sparse_ops, "_BASE_MULTIPLICATION_BUDGET", 0)
    monkeypatch.setattr(sparse_ops, "_MULTIPLICATIONS_PER_ROW", 20)
    right = sparse.csr_array(np.vstack([np.arange(1.0, 201), np.arange(200) < 3]))
    actual = sparse_ops.multiply_top_k(sparse.eye_array(2, format="csr"), right, 100).toarray()
    assert 3 < np.count_nonzero(actual[0]) <= 40
    assert actual[0, -3:].tolist() == [198, 199, 200]
    assert np.flatnonzero(actual[1]).tolist() == [0, 1, 2]


@pytest.mark.parametrize("name", ["sessions", "prospects"])
def test_recommendations_are_independent_of_thread_count(fitted, monkeypatch, name):
    monkeypatch.setattr("whynext.features.base._ELEMENTS_PER_BLOCK", 1)
    tables = []
    for count in (1, 4):
        monkeypatch.setattr(threads, "get_core_count", lambda count=count: count)
        tables.append(fitted(name).recommend_all(5))
    assert_frame_equal(*tables, abs_tol=1e-4)


def test_fit_over_the_memory_limit_is_rejected_before_training(monkeypatch):
    assert get_memory_limit_gigabytes() > 1
    monkeypatch.setattr(cost, "get_memory_limit_gigabytes", lambda: 0.1)
    for fit, rows in ((whynext.fit_prospects, generate_invoices()), (whynext.fit_sessions, generate_shop(50)[0])):
        with pytest.raises(InputError, match=r"needs about 0\.\d GB of memory, and may use only 0\.1 GB"):
            fit(rows)


def test_memory_estimate_is_higher_with_a_trained_model(monkeypatch):
    monkeypatch.setattr(cost, "get_memory_limit_gigabytes", lambda: 5)
    counts = {"interaction_count": 2_000_000, "pair_count": 2_000_000, "item_count": 950_000}
    cost.FitCost.estimate_kg_fit(**counts, trains_model=False).check_memory("")
    with pytest.raises(InputError, match=r"needs about 10\.\d GB"):
        cost.FitCost.estimate_kg_fit(**counts).check_memory("")
