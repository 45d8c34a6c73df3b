"""Matches texts of two types: intentions to concepts, and intentions to products.

See appendices A.2 and A.4 of the intention paper (docs/intentions.md).
"""

from collections.abc import Iterator

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn
from torch.nn import functional

from whynext.linalg.sparse import get_entry_rows
from whynext.metrics.ranking import MAX_K, compute_early_stopping_score
from whynext.models.nn.dropout import apply_dropout
from whynext.models.training.loop import train_model
from whynext.retrieval.top_k import rank_by_dot_product
from whynext.settings import TrainingSettings
from whynext.utils.randomness import Linear, get_generator, seed_everything

TRAINING_SETTINGS = TrainingSettings(learning_rate=3e-3, weight_decay=0.1, averaging=0.9, max_epochs=30, patience=4)
VALIDATION_FRACTION = 1 / 9  # The paper's 8:1:1 split, without the test set.
MAX_VALIDATION_COUNT = 1000
MAX_EDGES_PER_EPOCH = 20_000
_EDGES_PER_BATCH = 128
_NEGATIVES_PER_BATCH = 1024
_MAX_VALIDATION_NEGATIVES = 20_000
_TEMPERATURE = 0.07
_HIDDEN_SCALE = 4
_DROPOUT_PROBABILITY = 0.3


class TextMatcher(nn.Module):
    """score(q, t) = cos(q + MLP(q), t) + prior(t), on frozen text embeddings (the intention paper, A.2 and A.4).

    The loss is contrastive. The initial model is the cosine similarity, and `fit_matcher` keeps it unless training
    improves the validation score.
    """

    targets: Tensor

    def __init__(self, targets: np.ndarray, *, prior: bool) -> None:
        """`targets` has shape (targets, text_dim). With `prior`, each target has a bias that applies to all queries."""
        super().__init__()
        target_count, text_dim = targets.shape
        self.register_buffer("targets", torch.as_tensor(targets), persistent=False)
        # These attribute names are saved state-dict keys: `narrow` is the down projection, `widen` the up projection.
        self.narrow = Linear(text_dim, TRAINING_SETTINGS.width)
        self.widen = nn.Parameter(torch.zeros(TRAINING_SETTINGS.width, text_dim))
        self.prior = nn.Parameter(torch.zeros(target_count, int(prior)))

    def _encode_queries(self, query_text: Tensor) -> Tensor:
        """Return normalize(q + MLP(q)), with a column of ones that multiplies the prior if there is one."""
        hidden = functional.gelu(_HIDDEN_SCALE * self.narrow(query_text))
        hidden = apply_dropout(hidden, _DROPOUT_PROBABILITY, self.training)
        query_vectors = functional.normalize(query_text + hidden @ self.widen, dim=1)
        return functional.pad(query_vectors, (0, self.prior.shape[1]), value=1)

    def _encode_targets(self, target_rows: Tensor | np.ndarray | slice) -> Tensor:
        return torch.cat([self.targets[target_rows], self.prior[target_rows]], dim=1)

    @torch.no_grad()
    def compute_vectors(
        self, query_text: np.ndarray, target_rows: np.ndarray | slice = slice(None)
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `(query_vectors, target_vectors)`, whose dot products are the scores."""
        query_vectors = self._encode_queries(torch.tensor(query_text).to(self.widen))
        return query_vectors.cpu().numpy(), self._encode_targets(target_rows).cpu().numpy()

    def compute_loss(self, query_text: Tensor, positives: Tensor, negatives: Tensor) -> Tensor:
        """Return the InfoNCE loss. `positives` has one target row per query; all queries share the `negatives`."""
        query_vectors = self._encode_queries(query_text) / _TEMPERATURE
        negative_logits = query_vectors @ self._encode_targets(negatives).T
        negative_logits = negative_logits.masked_fill(negatives == positives[:, None], -torch.inf)
        positive_logits = (query_vectors * self._encode_targets(positives)).sum(dim=1, keepdim=True)
        logits = torch.cat([positive_logits, negative_logits], dim=1)
        return functional.cross_entropy(logits, torch.zeros_like(positives))


def split_validation_rows(shuffled_rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `(validation_rows, training_rows)`."""
    validation_count = min(int(VALIDATION_FRACTION * len(shuffled_rows)), MAX_VALIDATION_COUNT)
    return shuffled_rows[:validation_count], shuffled_rows[validation_count:]


def fit_matcher(
    queries: np.ndarray, targets: np.ndarray, edges: sparse.csr_array, device: torch.device, *, prior: bool
) -> TextMatcher:
    """Train a matcher on text embeddings. `edges` has shape (queries, targets) and holds the positive pairs."""
    rng = seed_everything(0)
    model = TextMatcher(targets, prior=prior).to(device)
    labeled_rows = np.flatnonzero(np.diff(edges.indptr))
    validation_rows, training_rows = split_validation_rows(rng.permutation(labeled_rows))
    query_text = torch.tensor(queries, device=device)
    edge_queries = torch.as_tensor(training_rows[get_entry_rows(edges[training_rows])]).long().to(device)
    edge_targets = torch.as_tensor(edges[training_rows].indices).long().to(device)
    negative_count = min(_NEGATIVES_PER_BATCH, len(targets))

    def iterate_epoch_losses() -> Iterator[tuple[str, Tensor]]:
        sampled_edges = torch.randperm(len(edge_queries), generator=get_generator())[:MAX_EDGES_PER_EPOCH]
        for batch in sampled_edges.split(_EDGES_PER_BATCH):
            negatives = torch.as_tensor(rng.choice(len(targets), negative_count, replace=False), device=device)
            yield "match", model.compute_loss(query_text[edge_queries[batch]], edge_targets[batch], negatives)

    # Validation ranks its positives and a strided sample of all targets.
    stride = len(targets) // _MAX_VALIDATION_NEGATIVES + 1
    candidate_rows = np.union1d(edges[validation_rows].indices, np.arange(0, len(targets), stride))

    def compute_validation_score() -> float:
        query_vectors, target_vectors = model.compute_vectors(queries[validation_rows], candidate_rows)
        ranked_lists = rank_by_dot_product(query_vectors, target_vectors, MAX_K)
        return compute_early_stopping_score(ranked_lists, edges[validation_rows][:, candidate_rows])

    if len(validation_rows):
        train_model(
            model,
            iterate_epoch_losses,
            TRAINING_SETTINGS,
            title="Training a text matcher",
            validate=compute_validation_score,
            may_skip=True,
        )
    return model.eval()
