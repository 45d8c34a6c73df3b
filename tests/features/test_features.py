from dataclasses import replace

import numpy as np
from scipy import sparse

from whynext.data.sequences import Sequences
from whynext.features.session_store import _compute_hodge_rank, _count_transitions
from whynext.models.logistic_mf import fit_logistic_factors


def fit_log_odds(user_items):
    factors = fit_logistic_factors(sparse.csr_array(user_items.astype(np.float32)))
    return factors["odds.users"] @ factors["odds.items"].T


def test_logistic_factors_recover_planted_groups_for_any_block_size(monkeypatch):
    is_same_group = np.arange(90)[:, None] % 3 == np.arange(120) % 3
    user_items = np.random.default_rng(0).random(is_same_group.shape) < np.where(is_same_group, 0.6, 0.03)
    log_odds = fit_log_odds(user_items)
    assert (
        log_odds[is_same_group & ~user_items] > np.quantile(log_odds[~is_same_group & ~user_items], 0.99)
    ).mean() > 0.95
    assert abs((1 / (1 + np.exp(-log_odds))).mean() - user_items.mean()) < 0.01
    monkeypatch.setattr("whynext.linalg.sparse._ELEMENTS_PER_BLOCK", 2000)
    np.testing.assert_allclose(fit_log_odds(user_items), log_odds, atol=0.02)


def test_cold_start_log_odds_match_those_of_a_fitted_user_with_the_same_items(fitted):
    extractor = fitted("graph").engine.create_extractor(np.arange(10))
    targets = np.tile(np.arange(extractor.user_items.shape[1]), (10, 1))
    expected = extractor._compute_log_odds(targets)
    assert expected.std() > 0.3
    np.testing.assert_allclose(replace(extractor, rows=None)._compute_log_odds(targets), expected, atol=0.15)


def test_hodge_rank_recovers_the_item_order_of_sessions():
    rng = np.random.default_rng(0)
    order = rng.permutation(50)
    items = np.concatenate([order[np.sort(rng.choice(50, 4, replace=False))] for _ in range(400)])
    sessions = Sequences.from_events(np.arange(1600) // 4, items, 400)
    _, transitions = _count_transitions(sessions, 50)
    hodge_ranks = _compute_hodge_rank(transitions)
    assert np.corrcoef(hodge_ranks[order], np.arange(50))[0, 1] > 0.97
