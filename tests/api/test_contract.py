"""The API contract that every model of every job satisfies."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import whynext
from whynext import InputError


def get_first_query_id(model):
    return model.graph.vocabularies[model.query_type].ids[0]


def test_lists_have_one_based_ranks_and_external_ids(model):
    table = model.recommend_all(7)
    assert table.columns[:6] == ["query", "rank", "target", "name", "score", "reason"]
    assert {"base", "parts", "paths"} < set(table.columns)
    assert set(table["query"]) == set(model.graph.vocabularies[model.query_type].ids)
    assert set(table["target"]) <= set(model.graph.vocabularies[model.target_type].ids)
    for _, rows in table.group_by("query"):
        assert rows["rank"].to_list() == [1, 2, 3, 4, 5, 6, 7]
        assert rows["score"].is_sorted(descending=True)
        assert rows["target"].n_unique() == 7


def test_recommend_matches_recommend_all_for_one_query(model):
    key = model.graph.vocabularies[model.query_type].ids[5]
    assert_frame_equal(model.recommend(key, k=5), model.recommend_all(5).filter(query=key), abs_tol=1e-4)


def test_disabling_reasons_preserves_the_other_columns(model):
    without_reasons = model.recommend_all(3, reasons=False)
    with_reasons = model.recommend_all(3)
    assert without_reasons["reason"].null_count() == len(without_reasons)
    assert_frame_equal(without_reasons.drop("reason"), with_reasons.select(without_reasons.drop("reason").columns))


def test_base_and_contributions_sum_to_the_score(model):
    table = model.recommend_all(5)
    total = table["base"] + table["parts"].list.eval(pl.element().struct["value"]).list.sum()
    np.testing.assert_allclose(total, table["score"], atol=1e-4)


def test_every_reason_is_a_sentence_and_every_path_is_in_the_graph(model):
    table = model.recommend_all(30)
    assert table["reason"].str.contains(r"^[A-Z].{15,}\.$").all()
    edges = model.graph.sql(
        "SELECT relation, h.type, h.id, t.type AS tail_type, t.id AS tail_id "
        "FROM edges JOIN nodes h ON head = h.key JOIN nodes t ON tail = t.key"
    )
    edge_set = set(edges.rows())
    assert (table.filter(rank=1)["paths"].list.len() > 0).mean() > 0.95
    for target, paths in table.select("target", "paths").iter_rows():
        for path in paths:
            nodes = [(node["type"], node["id"]) for node in path["nodes"]]
            assert nodes[-1] == (model.target_type, target)
            assert all(weight > 0 for weight in path["weights"])
            assert len(path["weights"]) == len(path["relations"])
            for relation, start, end in zip(path["relations"], nodes[:-1], nodes[1:], strict=True):
                has_count_node = start[0].endswith("_count") or end[0].endswith("_count")
                assert has_count_node or (relation, *start, *end) in edge_set or (relation, *end, *start) in edge_set


def test_explain_returns_the_same_row_as_recommend(model):
    table = model.recommend(get_first_query_id(model), k=12)
    for index in (0, 11):
        assert_frame_equal(model.explain(get_first_query_id(model), table["target"][index]), table[index], abs_tol=1e-4)


def test_targets_missing_from_the_full_list_are_explained_as_excluded(model):
    offered = model.recommend(get_first_query_id(model), k=10**9, reasons=False)["target"]
    excluded = set(model.graph.vocabularies[model.target_type].ids) - set(offered)
    assert excluded
    for target in excluded:
        row = model.explain(get_first_query_id(model), target).row(0, named=True)
        assert row["rank"] is None
        assert "already" in row["reason"]


def test_filters_apply_before_top_k_truncation(model):
    key = get_first_query_id(model)
    all_targets = model.recommend(key, k=10**9, reasons=False)["target"].to_list()
    assert model.recommend(key, k=3, exclude=all_targets[:5])["target"].to_list() == all_targets[5:8]
    assert model.recommend(key, k=3, only=all_targets[-4:])["target"].to_list() == all_targets[-4:-1]
    assert set(model.recommend_all(2, only=all_targets[-1:])["target"]) == {all_targets[-1]}
    assert model.recommend(key, only=[]).is_empty()


def test_save_and_load_round_trip_preserves_results(model, tmp_path):
    model.save(tmp_path / "model")
    loaded = whynext.load(tmp_path / "model")
    assert_frame_equal(loaded.recommend_all(5), model.recommend_all(5), check_exact=True)
    assert_frame_equal(loaded.evaluate(quick=True), model.evaluate(quick=True))
    assert_frame_equal(loaded.graph.stats(), model.graph.stats())
    assert loaded.notes == model.notes
    if model.query_type == "session":
        assert_frame_equal(loaded.recommend(items=["P001", "P002"]), model.recommend(items=["P001", "P002"]))
    assert {file.suffix for file in (tmp_path / "model").glob("*/*/*.*")} == {".json", ".parquet", ".safetensors"}


def test_evaluate_counts_unknown_queries_and_targets_as_misses(model):
    key = get_first_query_id(model)
    second_target = model.recommend(key, k=2)["target"][1]
    ground_truth = pl.DataFrame(
        {"query": [key, key, "unknown query"], "target": [second_target, "unknown target", second_target]}
    )
    metrics = model.evaluate(ground_truth, quick=True).filter(k=5, method="whynext").row(0, named=True)
    ndcg = (1 / np.log2(3)) / (1 + 1 / np.log2(3)) / 2
    expected = {"k": 5, "recall": 0.25, "ndcg": ndcg, "hit": 0.5, "precision": 0.1, "mrr": 0.25, "queries": 2}
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)


def test_invalid_requests_raise_specific_input_errors(model):
    key = get_first_query_id(model)
    misspelled_key = key.upper() + ("x" if len(key) > 3 else "!")
    for request, message in [
        (lambda: model.recommend("nobody"), f"no {model.query_type} 'nobody'"),
        (lambda: model.recommend(misspelled_key), "Did you mean"),
        (lambda: model.explain(key, "nothing"), f"no {model.target_type} 'nothing'"),
        (lambda: model.recommend(), "Give either"),
        (lambda: model.recommend(items=[]), "empty|not by items"),
        (lambda: model.recommend(items=["nothing"]), "knows none of the|not by items"),
        (lambda: model.recommend([key]), "not list"),
        (lambda: model.recommend(key, k=0), "1 or more"),
        (lambda: model.recommend(key, wher="a=b"), "no option 'wher'"),
        (lambda: model.recommend(key, where="colour"), "not understood"),
        (lambda: model.recommend(key, where="flavour=mint"), "no column 'flavour'"),
        (lambda: model.evaluate(pl.DataFrame({"query": ["nobody"], "target": ["x"]}), quick=True), "knows no query"),
    ]:
        with pytest.raises(InputError, match=message):
            request()
