from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from whynext.features.base import NOT_SHORTLISTED_GROUP, Feature, group_features
from whynext.features.ease import fit_ease
from whynext.linalg.sparse import find_top_k_columns
from whynext.ranking.dataset import RankingDataset
from whynext.ranking.reranker import Reranker
from whynext.ranking.training import fit_reranker
from whynext.settings import RerankerTrainingSettings

FEATURES = [Feature("a", "first", 1, True), Feature("b", "first"), Feature("c", "second", 0, True), Feature("d", None)]


def generate_dataset(seed, query_count, compute_relevance):
    """Return random features. Each query's positive is its candidate of highest `compute_relevance(features)`."""
    features = np.random.default_rng(seed).normal(size=(query_count, 30, 4))
    is_positive = np.eye(30, dtype=bool)[compute_relevance(features).argmax(axis=1)]
    return RankingDataset(
        features.astype(np.float16),
        is_positive,
        ~is_positive,
        np.ones(query_count, dtype=int),
        np.tile(np.arange(30), (query_count, 1)),
    )


def fit_synthetic_reranker(compute_training_relevance, compute_validation_relevance, query_count=600):
    training_set = generate_dataset(0, query_count, compute_training_relevance)
    validation_set = generate_dataset(1, 200, compute_validation_relevance)
    return fit_reranker(FEATURES, training_set, validation_set, RerankerTrainingSettings(), 0)


def compute_test_ndcg(reranker, compute_relevance):
    test_set = generate_dataset(2, 200, compute_relevance)
    return test_set.compute_ndcg(reranker.score(test_set.features.astype(np.float32))).mean()


@given(st.integers(0, 10**6))
def test_contributions_sum_to_the_score_and_are_zero_at_the_reference_value(seed):
    rng = np.random.default_rng(seed)
    reranker = Reranker(*(rng.normal(size=shape) for shape in (4, 4, (4, 8), 8, (8, 3), 3, 3)))
    rows = rng.normal(size=(20, 4))
    rows[:5, 2] = reranker.reference[2]
    base, contributions = reranker.attribute_scores(rows, group_features(FEATURES)[1])
    np.testing.assert_allclose(base + contributions.sum(axis=1), reranker.score(rows), atol=1e-9)
    assert not contributions[:5, 1].any()
    assert contributions[5:, 1].all()


def test_reranker_round_trips_through_its_saved_keys():
    names = ["reference", "linear", "first", "first_bias", "second", "second_bias", "out"]
    arrays = [np.full(1, index) for index in range(len(names))]
    expected = {f"ranker.{name}": array for name, array in zip(names, arrays, strict=True)}
    assert Reranker(*arrays).to_arrays() == expected
    assert Reranker.from_arrays(expected) == Reranker(*arrays)


def test_reranker_learns_a_feature_interaction():
    def compute_relevance(features):
        return features[..., 0] * features[..., 1]

    reranker, description = fit_synthetic_reranker(compute_relevance, compute_relevance)
    assert "learned" in description
    assert compute_test_ndcg(reranker, compute_relevance) > 0.75


def test_standalone_feature_replaces_the_reranker_if_it_validates_better():
    reranker, description = fit_synthetic_reranker(lambda features: features[..., 1], lambda features: features[..., 2])
    assert description == "c alone"
    assert compute_test_ndcg(reranker, lambda features: features[..., 2]) > 0.99


def test_small_training_set_falls_back_to_the_prior_blend():
    _, description = fit_synthetic_reranker(
        lambda features: features[..., 0], lambda features: features[..., 0], query_count=10
    )
    assert "fixed blend" in description


def test_feature_present_only_in_validation_is_blended_in():
    def compute_relevance(features):
        return features[..., 0] + features[..., 1]

    training_set = generate_dataset(0, 600, compute_relevance)
    training_set.features[..., 1] = 0
    reranker, _ = fit_reranker(
        FEATURES, training_set, generate_dataset(1, 200, compute_relevance), RerankerTrainingSettings(), 0
    )
    assert compute_test_ndcg(reranker, compute_relevance) > 0.9


@pytest.mark.parametrize("name", ["sessions", "prospects"])
def test_scores_past_the_candidate_count_decrease_and_equal_their_attribution(fitted, monkeypatch, name):
    model = fitted(name)
    monkeypatch.setattr(model.engine, "ranker", replace(model.engine.ranker, candidate_count=8))
    key = model.graph.vocabularies[model.query_type].ids[0]
    table = model.recommend(key, k=30)
    assert table["score"].is_sorted(descending=True)
    for row in table.iter_rows(named=True):
        assert row["base"] + sum(part["value"] for part in row["parts"]) == pytest.approx(row["score"], abs=1e-4)
        assert (row["parts"][-1]["signal"] == NOT_SHORTLISTED_GROUP) == (row["rank"] > 8)
    assert model.explain(key, table["target"][20]).select("rank", "score").equals(table[20].select("rank", "score"))


@pytest.mark.parametrize("shape", [(12, 30), (30, 12)])
def test_spectral_ease_matches_the_closed_form(shape):
    user_items = (np.random.default_rng(0).random(shape) < 0.4).astype(np.float32)
    tables = fit_ease(sparse.csr_array(user_items))
    normalized = user_items * user_items.sum(axis=1, keepdims=True).clip(1) ** -0.25 * tables["damping"]
    gram = normalized.T @ normalized
    inverse = np.linalg.inv(gram + np.linalg.eigvalsh(gram)[::-1][3] * np.eye(shape[1]))
    expected = user_items * tables["damping"] @ (np.eye(shape[1]) - inverse / np.diag(inverse)) / tables["damping"]
    actual = (
        user_items
        * tables["damping"]
        @ tables["axes"]
        * tables["filters"][0]
        @ tables["axes"].T
        * tables["leverage"][0]
    )
    np.testing.assert_allclose(actual[user_items == 0], expected[user_items == 0], atol=1e-3)


@given(st.integers(0, 10**6), st.integers(1, 8))
def test_find_top_k_columns_returns_the_largest_positive_entries(seed, k):
    rng = np.random.default_rng(seed)
    dense = rng.normal(size=(6, 5)) * (rng.random((6, 5)) < 0.5)
    for row, actual in zip(dense, find_top_k_columns(sparse.csr_array(dense), k), strict=True):
        expected = [column for column in np.argsort(-row) if row[column] > 0][:k]
        assert [column for column in actual if column >= 0] == expected
