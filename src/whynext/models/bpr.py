"""Matrix factorization with the Bayesian personalized ranking (BPR) loss. KGAT starts from it and shares its loss.

Equation numbers refer to section 4 of the B2B paper (see docs/prospects.md).
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn
from torch.nn import functional

from whynext.linalg.sparse import get_entry_rows, get_values
from whynext.models.nn.distributed import shard_batch
from whynext.models.nn.sparse import compute_pair_scores
from whynext.settings import KgTrainingSettings

_DEFAULT_STEPS_PER_EPOCH = 16
_MIN_BATCH_SIZE = 32


@dataclass(frozen=True)
class PairBatch:
    """A batch of the training set O of equation 7.

    Attributes:
        users: Node keys of shape (batch,).
        items: Node keys of shape (batch, 1 + negatives): the positive item, then the sampled negatives.
        negative_mask: Shape (batch, negatives). False where the user has interacted with the sampled negative.
    """

    users: Tensor
    items: Tensor
    negative_mask: Tensor


class Bpr(nn.Module):
    """BPR matrix factorization (Rendle et al., 2009): y(u, i) = e_u . e_i.

    Users have the first node keys and items the next.
    """

    initial_embedding: Tensor

    def __init__(self, initial_embedding: Tensor, settings: KgTrainingSettings) -> None:
        super().__init__()
        self.settings = settings
        self.embedding = nn.Parameter(initial_embedding.clone())
        self.register_buffer("initial_embedding", initial_embedding.clone(), persistent=False)

    def update_attention(self) -> None:
        """Recompute the state that is derived from the parameters. BPR has none; `Kgat` overrides this."""

    def forward(self, node_keys: Tensor) -> Tensor:
        """Return one vector per key in `node_keys`. A score is the dot product of a user and an item vector."""
        return self.embedding.index_select(0, node_keys)

    def compute_ranking_loss(self, batch: PairBatch) -> Tensor:
        """Return the mean BPR loss (equation 7) plus the L2 penalty on the batch's embeddings (equation 8)."""
        node_keys, vector_indices = torch.column_stack([batch.users, batch.items]).unique(return_inverse=True)
        vectors = self(node_keys)
        scores = compute_pair_scores(vectors, vector_indices[:, 0], vector_indices[:, 1:])
        losses = functional.softplus(scores[:, 1:] - scores[:, :1]) * batch.negative_mask
        # The columns are the user, the positive item and the negatives.
        squared_norms = vectors[:, : self.settings.width].square().sum(dim=1)[vector_indices]
        l2_penalty = squared_norms[:, 0] + squared_norms[:, 1] + squared_norms[:, 2:].mean(dim=1)
        return losses.mean() + self.settings.l2 * l2_penalty.mean()

    def iterate_epoch_losses(
        self, user_items: sparse.csr_array, rng: np.random.Generator
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield `(objective, loss)` for each batch of one epoch.

        The loss includes an L2 penalty toward `initial_embedding`. Its weight is equal for all nodes, so a node with
        few interactions stays near the initialization that its attributes gave it.
        """
        for batch in sample_pair_batches(user_items, self.settings, rng, self.embedding.device):
            squared_distance = functional.mse_loss(self.embedding, self.initial_embedding, reduction="sum")
            anchor_weight = self.settings.anchor / user_items.nnz
            yield "ranking", self.compute_ranking_loss(batch) + anchor_weight * squared_distance


def compute_batch_sizes(pair_count: int, settings: KgTrainingSettings) -> list[int]:
    """Return the size of each batch of an epoch.

    A step propagates over the full graph regardless of its batch size, so the default is a few large batches.
    """
    batch_size = settings.batch_size or max(_MIN_BATCH_SIZE, math.ceil(pair_count / _DEFAULT_STEPS_PER_EPOCH))
    return [batch_size] * math.ceil(pair_count / batch_size)


def sample_pair_batches(
    user_items: sparse.csr_array, settings: KgTrainingSettings, rng: np.random.Generator, device: torch.device
) -> Iterator[PairBatch]:
    """Yield one epoch of batches, sampled with replacement from `user_items` of shape (users, items)."""
    user_count, item_count = user_items.shape
    entry_users = get_entry_rows(user_items)
    user_degrees = np.diff(user_items.indptr)
    # Metrics are means over users, so users with few interactions are oversampled.
    cumulative_weights = np.cumsum(user_degrees[entry_users] ** -settings.user_balance)
    for batch_size in compute_batch_sizes(user_items.nnz, settings):
        entries = np.searchsorted(cumulative_weights, np.sort(rng.random(batch_size)) * cumulative_weights[-1])
        negatives = rng.integers(item_count, size=(batch_size, settings.negatives))
        entries = shard_batch(entries)
        negatives = shard_batch(negatives)
        users = entry_users[entries]
        interaction_counts = get_values(user_items, np.repeat(users, settings.negatives), negatives.ravel())
        item_keys = np.column_stack([user_items.indices[entries], negatives]) + user_count
        yield PairBatch(
            users=torch.as_tensor(users, device=device),
            items=torch.as_tensor(item_keys, device=device),
            negative_mask=torch.as_tensor(interaction_counts.reshape(negatives.shape) == 0, device=device),
        )
