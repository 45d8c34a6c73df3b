"""Logistic matrix factorization (Johnson, 2014) over all pairs. On dense data it captures what EASE misses."""

import numpy as np
import torch
from scipy import sparse

from whynext.linalg.sparse import get_entry_rows, split_row_blocks
from whynext.models.training.loop import AdamW

_FACTOR_COUNT = 32
_STEP_COUNT = 80
_LEARNING_RATE = 0.05
_INIT_STD = 0.05
_LOGIT_EPSILON = 1e-3
_L2_PENALTY_RATIO = 0.8  # Relative to the largest singular value of a random matrix of the same shape and density.
# A user vector ends with (bias, 1) and an item vector with (1, bias), so their dot product adds both biases.
_USER_BIAS_COLUMN = -2
_ITEM_BIAS_COLUMN = -1


@torch.no_grad()
def fit_logistic_factors(user_items: sparse.csr_array) -> dict[str, np.ndarray]:
    """Fit logit P(u, i) = p_u . q_i + b_u + b_i (Johnson, 2014) to binary `user_items` by full-batch AdamW.

    Returns:
        Arrays by their saved keys. "odds.users" has shape (users, factors + 2) and "odds.items" has shape
        (items, factors + 2); the dot product of two rows is the logit. "odds.penalty" holds the L2 penalty.
    """
    user_count, item_count = user_items.shape
    generator = torch.Generator().manual_seed(0)
    density = user_items.nnz / np.prod(user_items.shape)
    l2_penalty = _L2_PENALTY_RATIO * np.sqrt(density * (1 - density)) * np.sqrt(user_items.shape).sum() + 1

    user_factors = torch.randn(user_count, _FACTOR_COUNT + 2, generator=generator) * _INIT_STD
    item_factors = torch.randn(item_count, _FACTOR_COUNT + 2, generator=generator) * _INIT_STD
    half_global_logit = torch.tensor(density).logit(_LOGIT_EPSILON) / 2
    user_densities = torch.from_numpy(user_items.sum(axis=1) / item_count)
    item_densities = torch.from_numpy(user_items.sum(axis=0) / user_count)
    user_factors[:, _USER_BIAS_COLUMN] = user_densities.logit(_LOGIT_EPSILON) - half_global_logit
    user_factors[:, _ITEM_BIAS_COLUMN] = 1
    item_factors[:, _ITEM_BIAS_COLUMN] = item_densities.logit(_LOGIT_EPSILON) - half_global_logit
    item_factors[:, _USER_BIAS_COLUMN] = 1

    blocks = split_row_blocks(user_count, item_count)
    positives_by_block = [_get_flat_indices(user_items[block]) for block in blocks]
    optimizer = AdamW([user_factors, item_factors], _LEARNING_RATE)
    for _ in range(_STEP_COUNT):
        user_factors.grad = l2_penalty * user_factors
        item_factors.grad = l2_penalty * item_factors
        # The biases are not regularized.
        user_factors.grad[:, _FACTOR_COUNT:] = 0
        item_factors.grad[:, _FACTOR_COUNT:] = 0
        for block, positives in zip(blocks, positives_by_block, strict=True):
            residuals = (user_factors[block] @ item_factors.T).sigmoid_()
            residuals.view(-1)[positives] -= 1
            user_factors.grad[block] += residuals @ item_factors
            item_factors.grad += residuals.T @ user_factors[block]
        # The columns of ones stay constant.
        user_factors.grad[:, _ITEM_BIAS_COLUMN] = 0
        item_factors.grad[:, _USER_BIAS_COLUMN] = 0
        optimizer.step()
    return {
        "odds.users": user_factors.numpy(),
        "odds.items": item_factors.numpy(),
        "odds.penalty": np.array([l2_penalty]),
    }


def _get_flat_indices(matrix: sparse.csr_array) -> torch.Tensor:
    """Return the index of each stored entry in the flattened dense form of `matrix`."""
    return torch.from_numpy(get_entry_rows(matrix) * matrix.shape[1] + matrix.indices)
