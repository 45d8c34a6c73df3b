"""Trains a next-item model, and fits the weights of its item graph's sources on the validation set after each epoch."""

from functools import partial

import numpy as np
import torch
from scipy import sparse
from torch.nn import functional

from whynext.data.ranked_lists import RankedLists
from whynext.data.sequences import Sequences
from whynext.linalg.dense import compute_pair_dots
from whynext.metrics.ranking import compute_early_stopping_score
from whynext.models.rigrec import NextItemModel, encode_sessions
from whynext.models.training.loop import train_model
from whynext.retrieval.top_k import rank_by_dot_product
from whynext.settings import SessionSettings
from whynext.utils.device import resolve_device
from whynext.utils.randomness import seed_everything

type ItemGraphSources = dict[str, sparse.csr_array]
"""Matrices of shape (items, items), by source name."""

_CANDIDATE_COUNT = 200
_L2_PENALTY = 3.0
_BASE_PENALTY_DIVISOR = 10
_MAX_LBFGS_ITERATIONS = 15
_EPOCHS_WITHOUT_VALIDATION = 10


class _Validator:
    """Scores a model on validation sessions. `ground_truth` has shape (sessions, items) and one entry per row."""

    def __init__(
        self, model: NextItemModel, sessions: Sequences, ground_truth: sparse.csr_array, allow_repeats: bool
    ) -> None:
        self._model = model
        self._sessions = sessions
        self._ground_truth = ground_truth
        self._exclusion_matrix = None if allow_repeats else sessions.to_count_matrix(ground_truth.shape[1])

    def validate_epoch(self) -> float:
        """Return the model's current NDCG, and refit its source weights for the next epoch."""
        session_vectors, candidates = self._retrieve_candidates()
        if self._model.sources:
            self._update_source_weights(session_vectors, candidates)
        return compute_early_stopping_score(candidates, self._ground_truth)

    @torch.no_grad()
    def _retrieve_candidates(self) -> tuple[np.ndarray, RankedLists]:
        """Return the session vectors and each session's top items."""
        model = self._model
        item_embeddings = model.compute_item_embeddings()
        session_vectors = encode_sessions(model.encoder, item_embeddings, self._sessions, model.settings.max_length)
        candidates = rank_by_dot_product(
            session_vectors, item_embeddings.cpu().numpy(), _CANDIDATE_COUNT, self._exclusion_matrix
        )
        return session_vectors, candidates

    def _update_source_weights(self, session_vectors: np.ndarray, candidates: RankedLists) -> None:
        """Rescale the source weights so that the true next items outrank the other `candidates`.

        The training set cannot fit these weights: the co-occurrence source is counted on it, and so leaks its labels.
        """
        model = self._model
        is_positive = candidates.targets == self._ground_truth.indices[candidates.queries]
        hit_sessions = candidates.queries[is_positive]
        if not len(hit_sessions):
            return
        candidate_mask = np.isin(candidates.queries, hit_sessions)
        session_rows = candidates.queries[candidate_mask]
        item_rows = candidates.targets[candidate_mask]
        dense_indices = (np.searchsorted(hit_sessions, session_rows), candidates.ranks[candidate_mask] - 1)

        components = model.compute_embedding_components()
        component_scores = np.zeros((len(hit_sessions), _CANDIDATE_COUNT, len(components)), dtype=np.float32)
        component_scores[dense_indices] = np.column_stack(
            [compute_pair_dots(session_vectors, session_rows, component, item_rows) for component in components]
        )
        padding_bias = np.full(component_scores.shape[:2], -np.inf, dtype=np.float32)
        padding_bias[dense_indices] = 0
        labels = candidates.ranks[is_positive] - 1

        multipliers = _fit_source_multipliers(component_scores, padding_bias, labels)
        model.source_weights *= multipliers.to(model.source_weights)
        model.set_item_graph(model.sources)


def _fit_source_multipliers(component_scores: np.ndarray, padding_bias: np.ndarray, labels: np.ndarray) -> torch.Tensor:
    """Return one multiplier per source, by L-BFGS on the softmax cross entropy with an L2 penalty toward 1.

    Args:
        component_scores: Shape (sessions, candidates, 1 + sources). Component 0 is the base embedding.
        padding_bias: Shape (sessions, candidates). 0 for a candidate and -inf for padding.
        labels: The index of each session's positive candidate.
    """
    # The base component is scaled too, as a temperature, so that overconfidence does not reduce the source weights.
    log_scales = torch.zeros(component_scores.shape[2], requires_grad=True)
    optimizer = torch.optim.LBFGS([log_scales], max_iter=_MAX_LBFGS_ITERATIONS, line_search_fn="strong_wolfe")

    def compute_loss() -> torch.Tensor:
        optimizer.zero_grad()
        logits = torch.from_numpy(component_scores) @ log_scales.exp() + torch.from_numpy(padding_bias)
        cross_entropy = functional.cross_entropy(logits, torch.from_numpy(labels), reduction="sum")
        source_penalty = (log_scales[1:] - log_scales[0]).square().sum()
        base_penalty = log_scales[0] ** 2 / _BASE_PENALTY_DIVISOR
        loss = cross_entropy + _L2_PENALTY * (source_penalty + base_penalty)
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return (log_scales[1:] - log_scales[0]).detach().exp()


class NextItemTrainer:
    """Creates a `NextItemModel` and trains it: first with early stopping, then on all rows.

    Attributes:
        model: The model.
        epochs: The best epoch of `train_with_early_stopping`.
    """

    def __init__(self, item_text: np.ndarray, sources: ItemGraphSources, settings: SessionSettings) -> None:
        self._rng = seed_everything(settings.seed)
        self._settings = settings
        self._source_names = list(sources)
        model = NextItemModel(settings.model, item_text, len(sources), settings.training)
        self.model = model.to(resolve_device(settings.device))
        self.model.set_item_graph(list(sources.values()))
        self.epochs = 0

    @property
    def weights(self) -> dict[str, float]:
        """The weight of each item graph source, by name."""
        return dict(zip(self._source_names, self.model.source_weights.tolist(), strict=True))

    def train_with_early_stopping(
        self, sessions: Sequences, validation_rows: np.ndarray, ground_truth: sparse.csr_array, repeats: bool
    ) -> None:
        """Train on `sessions` until the validation NDCG stops improving.

        Args:
            sessions: The training sessions, without the held-out items.
            validation_rows: The rows of the validation sessions. If it is empty, the number of epochs is fixed.
            ground_truth: The held-out next items, of shape (len(validation_rows), items).
            repeats: Whether an item that is already in a session can be recommended.
        """
        validator = None
        if len(validation_rows):
            validator = _Validator(self.model, sessions[validation_rows], ground_truth, repeats)
        self.epochs = train_model(
            self.model,
            partial(self.model.iterate_epoch_losses, sessions, self._rng),
            self._settings.training,
            title=f"Training {self._settings.model}",
            validate=validator.validate_epoch if validator else None,
            epochs=None if validator else _EPOCHS_WITHOUT_VALIDATION,
            data_parallel=True,
        )
        # `train_model` has restored the source weights of the best epoch.
        self.model.set_item_graph(self.model.sources)

    def train_on_all_rows(self, sessions: Sequences, sources: ItemGraphSources, epochs: int) -> None:
        """Continue training for `epochs` epochs, with `sessions` and `sources` that include the held-out items."""
        self.model.set_item_graph(list(sources.values()))
        train_model(
            self.model,
            partial(self.model.iterate_epoch_losses, sessions, self._rng),
            self._settings.training,
            title="Training on all rows",
            epochs=epochs,
            data_parallel=True,
        )
