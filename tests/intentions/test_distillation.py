import numpy as np
import pytest

from whynext.intentions.distillation import DISTILLED, SCORED, Student, score_with_distillation
from whynext.linalg.dense import normalize_vectors

RNG = np.random.default_rng(0)
EMBEDDINGS = normalize_vectors(RNG.normal(size=(300, 16))).astype(np.float32)
PAIRS = RNG.integers(300, size=(20_000, 2))


def compute_true_log_odds(pairs, noise):
    """Return cosine similarity plus an antisymmetric term that cosine cannot represent, plus `noise`."""
    heads = EMBEDDINGS[pairs[:, 0]]
    tails = EMBEDDINGS[pairs[:, 1]]
    similarity = (heads * tails).sum(axis=1)
    asymmetry = 3 * (heads[:, 0] - tails[:, 0])
    return np.column_stack([similarity + asymmetry, similarity - asymmetry]) + noise * np.sin(
        pairs @ [[7, 13], [13, 7]]
    )


def run_distillation(noise, budget=500):
    scored_pairs = []

    def teacher(pairs):
        scored_pairs.extend(pairs)
        return compute_true_log_odds(pairs, noise)

    log_odds, origins = score_with_distillation(
        PAIRS, teacher, lambda _, log_odds: log_odds[:, 0] - 0.5, Student(EMBEDDINGS), budget
    )
    assert len(scored_pairs) == (origins == SCORED).sum() <= budget
    np.testing.assert_allclose(
        log_odds[origins == SCORED], compute_true_log_odds(PAIRS, noise)[origins == SCORED], atol=1e-5
    )
    return log_odds[:, 0] >= 0.5, origins


def test_student_generalizes_beyond_budget_for_learnable_teacher():
    is_edge, origins = run_distillation(noise=0.1)
    is_distilled = origins == DISTILLED
    assert is_distilled.mean() > 0.85
    assert (is_edge == (compute_true_log_odds(PAIRS, 0.1)[:, 0] >= 0.5))[is_distilled].mean() > 0.99


def test_student_predicts_almost_no_edges_for_noisy_teacher():
    is_edge, origins = run_distillation(noise=30)
    assert (is_edge & (origins == DISTILLED)).mean() < 0.01


@pytest.mark.parametrize("budget", [0, 20, len(PAIRS)])
def test_distillation_is_skipped_if_budget_is_too_small_or_covers_all_pairs(budget):
    assert DISTILLED not in run_distillation(0.1, budget)[1]
