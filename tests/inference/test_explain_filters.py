"""`explain`, `recommend`, `recommend_many` and `recommend_all` give the same row under the same filters."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

import whynext
from whynext.features.base import CANDIDATE_COUNT
from whynext.features.kg import KgFeatureExtractor
from whynext.retrieval.ivf_index import IvfIndex

ITEM_COUNT = 420
# A matrix product over several queries rounds differently from one over a single query.
FLOAT32_TOLERANCE = 1e-4


def fit_large_catalog(*, ranker):
    rng = np.random.default_rng(0)
    starts = rng.permutation(ITEM_COUNT)[:140]
    rows = [(f"s{start}", f"i{(start + step) % ITEM_COUNT}") for start in starts for step in rng.permutation(14)[:8]]
    events = pl.DataFrame(rows, schema=["session", "item"], orient="row")
    options = {"training": {"max_epochs": 1, "width": 16}, "ranker_training": {"max_epochs": 1}}
    return whynext.fit_sessions(events, model="gru", ranker=ranker, repeats=False, **options)


def add_lossy_index(model, probe_count):
    """Return a copy of `model` whose index probes too few inverted lists to find the exact candidates."""
    indexed_model = whynext.Recommender.from_artifact(model.artifact)
    vectors = model.engine.feature_store.vectors
    inverted_lists = np.full((4, 128), -1, dtype=np.int32)
    for inverted_list, rows in zip(inverted_lists, np.array_split(np.arange(len(vectors)), 4), strict=True):
        inverted_list[: len(rows)] = rows
    object.__setattr__(indexed_model.engine.feature_store, "index", IvfIndex(vectors, inverted_lists, probe_count))
    return indexed_model


@pytest.fixture(scope="module")
def models(fitted):
    reranked_model = fit_large_catalog(ranker=True)
    unreranked_model = fit_large_catalog(ranker=False)
    assert len(reranked_model.graph.vocabularies["item"]) > CANDIDATE_COUNT + 100
    return {
        "prospects": fitted("prospects"),
        "sessions": fitted("sessions"),
        "graph": fitted("graph"),
        "large catalog": reranked_model,
        "index": add_lossy_index(reranked_model, 3),
        "index that returns too few candidates": add_lossy_index(reranked_model, 1),
        "index without ranker": add_lossy_index(unreranked_model, 3),
    }


def draw_filters(data, model, key):
    rng = np.random.default_rng(data.draw(st.integers(0, 1000)))
    targets = model.graph.vocabularies[model.target_type].ids.to_numpy()
    queries = [key, *model.graph.vocabularies[model.query_type].ids.head(3)]
    filters = {}
    for option in data.draw(st.sampled_from([[], [], ["only"], ["exclude"], ["only", "exclude"]])):
        listed_targets = rng.permutation(targets)[: len(targets) * (8 if option == "only" else 1) // 10].tolist()
        pairs = pl.DataFrame(
            {"query": [key, *rng.choice(queries, len(listed_targets) - 1).tolist()], "target": listed_targets}
        )
        filters[option] = pairs if data.draw(st.booleans()) else listed_targets
    facets = model.artifact.tables["facets"]
    if len(facets) and data.draw(st.booleans()):
        facet = facets.row(int(rng.integers(len(facets))), named=True)
        filters["where"] = f"{facet['column']}!={facet['value']}"
    return filters


@pytest.mark.parametrize(
    "name",
    [
        "prospects",
        "sessions",
        "graph",
        "large catalog",
        "index",
        "index that returns too few candidates",
        "index without ranker",
    ],
)
@settings(max_examples=8)
@given(data=st.data())
def test_every_entry_point_gives_the_same_row(models, name, data):
    model = models[name]
    query_ids = model.graph.vocabularies[model.query_type].ids.to_list()
    key = data.draw(st.sampled_from(query_ids))
    filters = draw_filters(data, model, key)
    full_list = model.recommend(key, 10**6, **filters)

    for k in (3, CANDIDATE_COUNT, CANDIDATE_COUNT + 20):
        assert_frame_equal(model.recommend(key, k, **filters), full_list.head(k), abs_tol=FLOAT32_TOLERANCE)
    for index in {0, 2, CANDIDATE_COUNT - 1, CANDIDATE_COUNT, len(full_list) - 1} & set(range(len(full_list))):
        row = model.explain(key, full_list["target"][index], **filters)
        assert_frame_equal(row, full_list[index], abs_tol=FLOAT32_TOLERANCE)
        contribution_sum = row["base"][0] + row["parts"][0].struct.field("value").sum()
        assert contribution_sum == pytest.approx(row["score"][0], abs=2 * FLOAT32_TOLERANCE)

    batched = model.recommend_many([query_ids[-1], key, query_ids[0]], 5, **filters)[1]
    assert_frame_equal(batched, full_list.head(5), abs_tol=FLOAT32_TOLERANCE)
    if data.draw(st.integers(0, 3)) == 0:
        all_lists = model.recommend_all(3, **filters)
        assert_frame_equal(all_lists.filter(query=key), full_list.head(3), abs_tol=FLOAT32_TOLERANCE)


def test_filtered_target_has_null_rank_and_exclusion_reason_takes_precedence(fitted):
    model = fitted("prospects")
    offered = model.recommend("Alder Dairy", 10**6, reasons=False)["target"]
    row = model.explain("Alder Dairy", offered[0], exclude=[offered[0]]).row(0, named=True)
    assert (row["rank"], row["reason"]) == (None, "Not offered, because the filters remove it.")
    customer = min(set(model.graph.vocabularies["buyer"].ids) - set(offered))
    assert "already your customer" in model.explain("Alder Dairy", customer, only=[])["reason"][0]


def test_ease_features_are_zero_for_scores_at_rounding_error_scale(fitted):
    model = fitted("prospects")
    feature_store = model.engine.feature_store
    noise_tables = feature_store.tables | {"filters": feature_store.tables["filters"] * np.float32(1e-8)}
    extractor = KgFeatureExtractor.from_rows(replace(feature_store, tables=noise_tables), np.arange(5))
    ease_indices = [
        index for index, feature in enumerate(model.engine.ranker.features) if feature.name.startswith("EASE")
    ]
    assert ease_indices
    assert not extractor.extract_features(extractor.generate_candidates(20)[0])[:, :, ease_indices].any()
