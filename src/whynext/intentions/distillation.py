"""Distills an expensive scorer into a linear model over embeddings, so that only uncertain pairs need scorer calls."""

from collections.abc import Callable

import numpy as np
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.model_selection import GroupKFold, cross_val_predict

from whynext.linalg.dense import center_vectors, compute_pair_dots
from whynext.linalg.sparse import split_row_blocks

# The origins of a pair's log-odds.
SCORED = "scored"
DISTILLED = "distilled"
UNDECIDED = "undecided"

_COMPONENT_COUNT = 64
_COSINE_SCALE = 15
_PRODUCT_SCALE = 3
_RIDGE_ALPHAS = np.logspace(-1, 3, 9)
_ALPHA_MULTIPLIER = 10  # The alpha that fits the teacher best also fits the teacher's errors.
_FOLD_COUNT = 5
_PREDICTION_MEMORY_FACTOR = 16  # Array elements budgeted per pair, as a multiple of embedding_dim.
_TRAINING_BUDGET_FRACTION = 0.6
_MIN_TRAINING_PAIRS = 60
_MIN_CONFIDENT_MARGIN = 1.0  # As a multiple of the student's out-of-fold RMSE.

type Teacher = Callable[[np.ndarray], np.ndarray]
"""Maps (head, tail) pairs of shape (pairs, 2) to log-odds of shape (pairs, directions).

Column 0 is from head to tail. A directed relation also has column 1, from tail to head.
"""


class Student:
    """Ridge regression of a teacher's log-odds on the embeddings of a pair.

    The features are the raw and centered cosine similarities, the principal components of the head and the tail, and
    the elementwise product of those components.
    """

    def __init__(self, embeddings: np.ndarray) -> None:
        self._embeddings = embeddings
        self._centered = center_vectors(embeddings)
        _, eigenvectors = np.linalg.eigh(self._centered.T @ self._centered)
        self._components = self._centered @ eigenvectors[:, -_COMPONENT_COUNT:]

    def _compute_features(self, pairs: np.ndarray) -> np.ndarray:
        heads, tails = pairs.T
        raw_cosines = compute_pair_dots(self._embeddings, heads, self._embeddings, tails)
        centered_cosines = compute_pair_dots(self._centered, heads, self._centered, tails)
        head_components = self._components[heads]
        tail_components = self._components[tails]
        return np.column_stack(
            [
                _COSINE_SCALE * raw_cosines,
                _COSINE_SCALE * centered_cosines,
                head_components,
                tail_components,
                _PRODUCT_SCALE * head_components * tail_components,
            ]
        )

    def fit(self, pairs: np.ndarray, log_odds: np.ndarray) -> np.ndarray:
        """Fit the teacher's `log_odds` of shape (pairs, directions), and return their out-of-fold predictions."""
        self._direction_count = log_odds.shape[1]
        features = np.vstack([self._compute_features(pairs), self._compute_features(pairs[:, ::-1])]).astype(np.float64)
        targets = np.append(log_odds[:, 0], log_odds[:, -1])
        # Validation on unseen intentions keeps the student from memorizing the teacher's bias for single intentions.
        intention_folds = _split_by_intention(np.vstack([pairs, pairs]))
        search = RidgeCV(_RIDGE_ALPHAS, cv=intention_folds or None, scoring="neg_mean_squared_error")
        best_alpha = search.fit(features, targets).alpha_
        ridge = Ridge(_ALPHA_MULTIPLIER * best_alpha).fit(features, targets)
        self._weights = ridge.coef_.astype(np.float32)
        self._bias = np.float32(ridge.intercept_)
        # A pair and its reverse share a fold, because each leaks the other's target.
        pair_indices = np.tile(np.arange(len(pairs)), 2)
        pair_folds = list(GroupKFold(_FOLD_COUNT).split(features, groups=pair_indices))
        predictions = cross_val_predict(ridge, features, targets, cv=pair_folds)
        return predictions.reshape(2, -1).T[:, : self._direction_count]

    def predict(self, pairs: np.ndarray) -> np.ndarray:
        """Return log-odds of shape (pairs, directions)."""
        log_odds = np.empty((len(pairs), self._direction_count), dtype=np.float32)
        for block in split_row_blocks(len(pairs), _PREDICTION_MEMORY_FACTOR * self._embeddings.shape[1]):
            for direction in range(self._direction_count):
                directed_pairs = pairs[block] if direction == 0 else pairs[block, ::-1]
                log_odds[block, direction] = self._compute_features(directed_pairs) @ self._weights + self._bias
        return log_odds


def _split_by_intention(pairs: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return non-empty `(training_rows, validation_rows)` folds, where no training pair contains a validation head."""
    endpoint_folds = pairs % _FOLD_COUNT
    folds = []
    for fold in range(_FOLD_COUNT):
        training_rows = np.flatnonzero((endpoint_folds != fold).all(axis=1))
        validation_rows = np.flatnonzero(endpoint_folds[:, 0] == fold)
        if len(training_rows) and len(validation_rows):
            folds.append((training_rows, validation_rows))
    return folds


def score_with_distillation(
    pairs: np.ndarray,
    teacher: Teacher,
    compute_margins: Callable[[np.ndarray, np.ndarray], np.ndarray],
    student: Student,
    budget: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Score `pairs` with `student` where it is confident, and otherwise with `teacher`.

    A prediction is accepted only far from the edge threshold. The other pairs go to `teacher`, largest margin first,
    and those beyond `budget` stay `UNDECIDED`.

    Args:
        pairs: (head, tail) indices of shape (pairs, 2), in descending priority.
        teacher: The expensive scorer.
        compute_margins: Maps `(rows, log_odds)` to the amount by which those rows of `pairs` exceed the threshold.
        student: The model to fit on a sample of the teacher's scores.
        budget: The maximum number of pairs that `teacher` scores.

    Returns:
        Log-odds of shape (pairs, directions), and each pair's origin: `SCORED`, `DISTILLED` or `UNDECIDED`.
    """
    origins = np.full(len(pairs), UNDECIDED)
    training_count = int(_TRAINING_BUDGET_FRACTION * budget)
    if len(pairs) <= budget or training_count < _MIN_TRAINING_PAIRS:
        teacher_log_odds = teacher(pairs[:budget])
        origins[:budget] = SCORED
        return np.pad(teacher_log_odds, ((0, len(pairs) - len(teacher_log_odds)), (0, 0))), origins

    training_rows = np.sort(np.random.default_rng(0).choice(len(pairs), training_count, replace=False))
    teacher_log_odds = teacher(pairs[training_rows])
    out_of_fold_log_odds = student.fit(pairs[training_rows], teacher_log_odds)
    residuals = compute_margins(training_rows, out_of_fold_log_odds) - compute_margins(training_rows, teacher_log_odds)
    rmse = np.sqrt(np.mean(residuals**2))

    log_odds = student.predict(pairs)
    margins = compute_margins(np.arange(len(pairs)), log_odds)
    origins[np.abs(margins) > _MIN_CONFIDENT_MARGIN * rmse] = DISTILLED
    log_odds[training_rows] = teacher_log_odds
    origins[training_rows] = SCORED

    uncertain_rows = np.flatnonzero(origins == UNDECIDED)
    queried_rows = uncertain_rows[np.argsort(-margins[uncertain_rows], kind="stable")[: budget - training_count]]
    log_odds[queried_rows] = teacher(pairs[queried_rows])
    origins[queried_rows] = SCORED
    return log_odds, origins
