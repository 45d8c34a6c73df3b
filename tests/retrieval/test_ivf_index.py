import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from whynext.retrieval import ivf_index
from whynext.retrieval.ivf_index import IvfIndex, find_nearest
from whynext.retrieval.top_k import rank_by_dot_product


def generate_clustered_vectors(vector_count, seed=0):
    rng = np.random.default_rng(seed)
    centroids = rng.normal(size=(60, 16))
    cluster_ids = rng.integers(60, size=vector_count)
    noise = 0.3 * rng.normal(size=(vector_count, 16))
    return (centroids[cluster_ids] + noise).astype(np.float32)


@given(st.integers(0, 10**6), st.integers(5, 1500))
def test_ivf_search_matches_exact_search_when_all_lists_are_probed(seed, vector_count):
    vectors = generate_clustered_vectors(vector_count, seed)
    queries = generate_clustered_vectors(7, seed + 1)
    inverted_lists = ivf_index._build_inverted_lists(vectors)
    assert sorted(inverted_lists[inverted_lists >= 0]) == list(range(vector_count))
    actual, log_normalizers = IvfIndex(vectors, inverted_lists, len(inverted_lists)).search(queries, 5)
    expected = rank_by_dot_product(queries, vectors, 5)
    np.testing.assert_allclose(actual.scores, expected.scores, rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(log_normalizers, special.logsumexp(queries @ vectors.T, axis=1), rtol=1e-4, atol=1e-4)


def test_small_nprobe_gives_high_reported_and_measured_recall(monkeypatch):
    vectors = generate_clustered_vectors(20_000)
    queries = vectors[:1000]
    index, reported_recall = IvfIndex.from_vectors(vectors, queries, 10, 40)
    assert index.nprobe < len(index.inverted_lists) / 4
    monkeypatch.setattr(ivf_index, "_MAX_EXACT_PAIR_COUNT", 0)
    exact_targets = rank_by_dot_product(queries, vectors, 10).targets.reshape(-1, 10)
    approximate_targets = find_nearest(queries, vectors, 10, "").targets.reshape(-1, 10)
    measured_recall = (exact_targets[:, :, None] == approximate_targets[:, None]).any(axis=2).mean()
    assert reported_recall > 0.93
    assert measured_recall > 0.93
