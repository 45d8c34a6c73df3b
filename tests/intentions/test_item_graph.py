import numpy as np
import polars as pl
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from whynext.graph.adjacency import DiskAdjacency
from whynext.intentions.item_graph import (
    _weight_by_profile_similarity,
    find_similar_titles,
    pair_sessions_by_concepts,
    pair_sessions_by_relations,
)
from whynext.intentions.sampling import select_least_covered_sessions
from whynext.linalg.dense import apply_whitening, fit_whitening, normalize_vectors


def sample_matrices(seed):
    """Return binary matrices of shapes (sessions, intentions), (intentions, concepts) and (intentions, intentions)."""
    rng = np.random.default_rng(seed)
    return [(rng.random(shape) < 0.4).astype(np.float32) for shape in [(12, 5), (5, 6), (5, 5)]]


def build_adjacency(relations):
    edges = pl.LazyFrame(dict(zip(("head", "tail"), relations.nonzero(), strict=True)))
    return DiskAdjacency(edges, relations.shape[0])


def get_connected_sessions(pairs):
    """Return the (sessions, sessions) mask of connected pairs, without the diagonal."""
    return ((pairs.membership @ pairs.group_adjacency @ pairs.membership.T).toarray() > 0) & ~np.eye(12, dtype=bool)


@given(st.integers(0, 2**32), st.integers(1, 6))
def test_sessions_are_paired_if_relation_path_count_reaches_minimum(seed, min_path_count):
    session_intentions, _, relations = sample_matrices(seed)
    expected = (session_intentions @ (relations + relations.T) @ session_intentions.T >= min_path_count) & ~np.eye(
        12, dtype=bool
    )
    pairs = pair_sessions_by_relations(sparse.csr_array(session_intentions), build_adjacency(relations), min_path_count)
    assert (get_connected_sessions(pairs) == expected).all()


@given(st.integers(0, 2**32))
def test_sessions_are_paired_if_one_concept_set_contains_the_other(seed):
    session_intentions, concepts, _ = sample_matrices(seed)
    session_concepts = [set(np.flatnonzero(row)) for row in session_intentions @ concepts]
    expected = [[a != b and set() < session_concepts[a] <= session_concepts[b] for b in range(12)] for a in range(12)]
    pairs = pair_sessions_by_concepts(sparse.csr_array(session_intentions), sparse.csr_array(concepts))
    assert get_connected_sessions(pairs).tolist() == expected


def test_items_of_related_sessions_become_neighbors():
    session_intentions = sparse.eye_array(3, format="csr")
    before = sparse.csr_array(([1], ([0], [1])), shape=(3, 3))
    session_items = sparse.csr_array([[1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    neighbors = pair_sessions_by_relations(session_intentions, build_adjacency(before), 1).count_item_pairs(
        session_items
    )
    assert set(zip(*neighbors.nonzero(), strict=True)) == {(0, 2), (1, 2), (2, 0), (2, 1)}


def generate_clusters(sizes):
    rng = np.random.default_rng(0)
    cluster_labels = np.repeat(np.arange(len(sizes)), sizes)
    vectors = 3 + rng.normal(size=(len(sizes), 32))[cluster_labels] + 0.1 * rng.normal(size=(len(cluster_labels), 32))
    return cluster_labels, normalize_vectors(vectors).astype(np.float32)


def test_title_neighbors_share_cluster_and_exclude_items_without_text():
    cluster_labels, embeddings = generate_clusters([12] * 6)
    embeddings[0] = 0
    rows, columns = find_similar_titles(apply_whitening(embeddings, fit_whitening(embeddings))).nonzero()
    assert (cluster_labels[rows] == cluster_labels[columns]).mean() > 0.9
    assert 0 not in {*rows, *columns}


def test_selected_sessions_include_small_clusters():
    cluster_labels, embeddings = generate_clusters([200, 40, 40, 20])
    selected = select_least_covered_sessions(
        sparse.eye_array(300, format="csr"), embeddings, np.zeros(len(embeddings), dtype=bool), 12
    )
    assert len(set(selected)) == 12
    assert set(cluster_labels[selected]) == {0, 1, 2, 3}


def test_item_pairs_are_weighted_by_squared_profile_cosine():
    pairs = sparse.csr_array(1 - np.eye(3, dtype=np.float32))
    profiles = sparse.csr_array([[1.0, 0, 0], [1, 1, 0], [0, 0, 1]])
    np.testing.assert_allclose(
        _weight_by_profile_similarity(pairs, profiles).toarray(), [[0, 0.5, 0], [0.5, 0, 0], [0, 0, 0]], atol=1e-6
    )
