from dataclasses import astuple
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from whynext.data.sequences import Sequences
from whynext.metrics.ranking import compute_mean_metrics
from whynext.retrieval.top_k import rank_by_dot_product
from whynext.splitting import split_pairs, split_sessions

SEEDS = st.integers(0, 2**32)
SESSION_LENGTHS = st.lists(st.integers(1, 30), min_size=1, max_size=20)


def create_sessions(lengths):
    """Return sessions with these `lengths`, whose items are consecutive integers from 0."""
    return Sequences.from_events(np.repeat(np.arange(len(lengths)), lengths), np.arange(sum(lengths)), len(lengths))


@given(SESSION_LENGTHS, st.integers(1, 8))
def test_windows_contain_each_transition_exactly_once(lengths, max_length):
    sessions = create_sessions(lengths)
    windows = sessions.split_windows(max_length)
    target_items = [
        item for start, end in zip(windows.starts, windows.ends, strict=True) for item in range(start + 1, end)
    ]
    assert sorted(target_items) == sorted(set(range(sum(lengths))) - set(sessions.starts))
    assert ((windows.lengths > 1) & (windows.lengths <= max_length + 1)).all()


@given(SESSION_LENGTHS, st.integers(1, 50), SEEDS)
def test_batches_contain_each_session_exactly_once(lengths, batch_tokens, seed):
    batches = create_sessions(lengths).split_batches(batch_tokens, np.random.default_rng(seed))
    assert sorted(np.concatenate(batches)) == list(range(len(lengths)))


@given(SESSION_LENGTHS)
def test_session_split_holds_out_last_items_and_leaves_no_session_empty(lengths):
    sessions = create_sessions(lengths)
    split = split_sessions(sessions, 0.5, avoid=np.array([0]))
    holdout_rows = np.append(split.validation_rows, split.labeled_rows)
    targets = split.get_ground_truth(holdout_rows, sum(lengths)).indices
    assert sorted([*split.train.to_events()[1], *targets]) == list(range(sum(lengths)))
    assert (targets == sessions.ends[holdout_rows] - 1).all()
    assert split.train.lengths.min() > 0
    assert 0 not in holdout_rows


@given(SEEDS, st.floats(0.05, 0.9))
def test_pair_split_keeps_a_training_pair_for_every_user_and_item(seed, density):
    rng = np.random.default_rng(seed)
    pairs = rng.random((9, 14)) < density
    is_holdout = split_pairs(sparse.csr_array(pairs.astype(np.float32)), 0.3, rng).toarray() > 0
    assert not (is_holdout & ~pairs).any()
    assert is_holdout.sum() <= 0.3 * pairs.sum()
    for axis in (0, 1):
        assert ((pairs & ~is_holdout).any(axis) == pairs.any(axis)).all()


@given(SEEDS, st.integers(1, 15))
def test_ranking_and_metrics_match_a_reference_loop(seed, k):
    rng = np.random.default_rng(seed)
    queries = rng.normal(size=(5, 3))
    targets = rng.normal(size=(12, 3))
    excluded, ground_truth = rng.random((2, 5, 12)) < 0.3
    ground_truth[:, 0] = True
    ranked_lists = rank_by_dot_product(queries, targets, k, sparse.csr_array(excluded))
    expected_metrics = []
    for row in range(5):
        expected_targets = [target for target in np.argsort(-targets @ queries[row]) if not excluded[row, target]][:k]
        assert ranked_lists.targets[ranked_lists.queries == row].tolist() == expected_targets
        hit_ranks = [rank for rank, target in enumerate(expected_targets, 1) if ground_truth[row, target]]
        relevant_count = ground_truth[row].sum()
        ideal_dcg = sum(1 / np.log2(rank + 1) for rank in range(1, min(k, relevant_count) + 1))
        ndcg = sum(1 / np.log2(rank + 1) for rank in hit_ranks) / ideal_dcg
        recall = len(hit_ranks) / relevant_count
        precision = len(hit_ranks) / k
        reciprocal_rank = 1 / hit_ranks[0] if hit_ranks else 0
        expected_metrics.append([recall, ndcg, bool(hit_ranks), precision, reciprocal_rank])
    actual_metrics = compute_mean_metrics(ranked_lists, sparse.csr_array(ground_truth), k)
    assert list(actual_metrics.values()) == pytest.approx(np.mean(expected_metrics, axis=0))


@given(SEEDS, st.integers(1, 3), st.sampled_from([0, 0.5, 0.999]))
def test_tiled_ranking_matches_untiled_ranking(seed, k, excluded_fraction):
    rng = np.random.default_rng(seed)
    queries = rng.integers(-3, 4, size=(4, 2)).astype(np.float32)
    targets = rng.integers(-3, 4, size=(1000, 2)).astype(np.float32)
    excluded = sparse.csr_array(rng.random((4, 1000)) < excluded_fraction)
    with patch("whynext.retrieval.top_k._MIN_TILE_SIZE", 1):
        tiled_lists = rank_by_dot_product(queries, targets, k, excluded)
    np.testing.assert_equal(astuple(tiled_lists), astuple(rank_by_dot_product(queries, targets, k, excluded)))


@given(SEEDS, st.integers(1, 40))
def test_ties_are_ordered_by_target_row_for_any_k(seed, k):
    targets = np.random.default_rng(seed).integers(3, size=(60, 1)).astype(np.float32)
    expected = np.argsort(-targets[:, 0], kind="stable")[:k]
    assert rank_by_dot_product(np.ones((1, 1), dtype=np.float32), targets, k).targets.tolist() == expected.tolist()
