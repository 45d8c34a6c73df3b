"""Predicts a session's intentions from its items (appendix A.3 of the intention paper; see docs/intentions.md)."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn
from torch.nn import functional

from whynext.data.sequences import Sequences
from whynext.linalg.sparse import get_entry_rows, get_values
from whynext.metrics.ranking import MAX_K, compute_early_stopping_score
from whynext.models.nn.encoders import SasRecEncoder
from whynext.models.rigrec import encode_in_batches, select_last_states
from whynext.models.text_matcher import MAX_EDGES_PER_EPOCH, split_validation_rows
from whynext.models.training.loop import train_model
from whynext.retrieval.top_k import rank_by_dot_product
from whynext.settings import SequenceTrainingSettings
from whynext.utils.randomness import Linear, seed_everything

TRAINING_SETTINGS = SequenceTrainingSettings(
    learning_rate=2e-3, dropout=0.2, negatives=32, averaging=0.9, max_epochs=40, patience=5
)
_TRIPLET_MARGIN = 0.1
_EDGES_PER_BATCH = 128
_RESIDUAL_DIVISOR = 8
_MIN_SQUARED_DISTANCE = 1e-8  # The gradient of the square root is infinite at 0.


class IntentionPredictor(nn.Module):
    """Maps a session to the intentions' text embedding space (appendix A.3 of the intention paper).

    With t_i the text embedding of item i and d_i its trained offset:

        h = SASRec(W_down t_i + d_i / 8 for each item i of the session)
        s = normalize(normalize(sum of t_i) + h W_up / 8)

    The loss is a triplet margin loss. W_up starts at zero, so SASRec learns only a residual on the mean text
    embedding: a few hundred annotated sessions suffice for a residual, but not for a full encoder.
    """

    item_text: Tensor
    intention_text: Tensor

    def __init__(self, item_text: np.ndarray, intention_text: np.ndarray) -> None:
        """`item_text` has shape (items, text_dim) and `intention_text` has shape (intentions, text_dim)."""
        super().__init__()
        item_count, text_dim = item_text.shape
        self.register_buffer("item_text", torch.as_tensor(item_text), persistent=False)
        self.register_buffer("intention_text", torch.tensor(intention_text), persistent=False)
        # These attribute names are saved state-dict keys: `item_tuning` is d, `narrow` is W_down and `widen` is W_up.
        self.item_tuning = nn.Parameter(torch.zeros(item_count, TRAINING_SETTINGS.width))
        self.narrow = Linear(text_dim, TRAINING_SETTINGS.width, bias=False)
        self.encoder = SasRecEncoder(TRAINING_SETTINGS)
        self.widen = nn.Parameter(torch.zeros(TRAINING_SETTINGS.width, text_dim))

    def forward(self, sessions: Sequences) -> Tensor:
        """Return unit vectors of shape (sessions, text_dim)."""
        padded_items = torch.as_tensor(sessions.to_padded(), device=self.widen.device)
        item_mask = torch.as_tensor(np.arange(padded_items.shape[1]) < sessions.lengths[:, None]).to(self.widen)
        text_embeddings = self.item_text[padded_items]
        states = self.encoder(
            self.narrow(text_embeddings) + functional.embedding(padded_items, self.item_tuning) / _RESIDUAL_DIVISOR
        )
        mean_text = functional.normalize(torch.bmm(item_mask[:, None], text_embeddings)[:, 0], dim=1)
        residual = select_last_states(states, sessions) @ self.widen / _RESIDUAL_DIVISOR
        return functional.normalize(mean_text + residual, dim=1)

    def compute_loss(
        self, sessions: Sequences, positives: np.ndarray, negatives: np.ndarray, negative_mask: np.ndarray
    ) -> Tensor:
        """Return the mean of max(0, |s - positive| - |s - negative| + margin).

        `positives` has shape (sessions,) and `negatives` has shape (sessions, negatives); both hold intention rows.
        A triplet contributes 0 where `negative_mask` is false.
        """
        intention_vectors = self.intention_text[np.column_stack([positives, negatives])]
        cosines = (intention_vectors @ self(sessions)[:, :, None])[:, :, 0]
        distances = (2 - 2 * cosines).clamp(min=_MIN_SQUARED_DISTANCE).sqrt()
        losses = (distances[:, :1] - distances[:, 1:] + _TRIPLET_MARGIN).relu()
        return (losses * torch.as_tensor(negative_mask).to(cosines)).mean()

    def compute_session_vectors(self, sessions: Sequences) -> np.ndarray:
        """Return vectors whose dot products with `get_intention_vectors()` are the scores. No session may be empty."""
        return encode_in_batches(sessions.keep_last(TRAINING_SETTINGS.max_length), self.widen.shape[1], self)

    def get_intention_vectors(self) -> np.ndarray:
        """Return the intentions' text embeddings, of shape (intentions, text_dim)."""
        return self.intention_text.cpu().numpy()


def fit_predictor(
    item_text: np.ndarray,
    intention_text: np.ndarray,
    sessions: Sequences,
    session_intentions: sparse.csr_array,
    device: torch.device,
) -> IntentionPredictor:
    """Train a predictor on the annotated `sessions`. `session_intentions` has shape (sessions, intentions)."""
    # Train on only the items of `sessions`: no other item gets a gradient, and each step would update the full catalog.
    session_rows, item_rows = sessions.keep_last(TRAINING_SETTINGS.max_length).to_events()
    trained_items, item_rows = np.unique(item_rows, return_inverse=True)
    reindexed_sessions = Sequences.from_events(session_rows, item_rows, len(sessions))
    state_dict = _train_predictor(
        item_text[trained_items], intention_text, reindexed_sessions, session_intentions, device
    ).state_dict()

    model = IntentionPredictor(item_text, intention_text).to(device)
    model.item_tuning.data[torch.as_tensor(trained_items)] = state_dict.pop("item_tuning")
    model.load_state_dict(state_dict, strict=False)
    return model.eval()


def _train_predictor(
    item_text: np.ndarray,
    intention_text: np.ndarray,
    sessions: Sequences,
    session_intentions: sparse.csr_array,
    device: torch.device,
) -> IntentionPredictor:
    """Train with early stopping on a random validation split of `sessions`."""
    rng = seed_everything(0)
    model = IntentionPredictor(item_text, intention_text).to(device)
    validation_rows, training_rows = split_validation_rows(rng.permutation(len(sessions)))
    edge_sessions = training_rows[get_entry_rows(session_intentions[training_rows])]
    edge_intentions = session_intentions[training_rows].indices
    negative_count = TRAINING_SETTINGS.negatives

    def iterate_epoch_losses() -> Iterator[tuple[str, Tensor]]:
        sampled_edges = rng.permutation(len(edge_sessions))[:MAX_EDGES_PER_EPOCH]
        batch_count = math.ceil(len(sampled_edges) / _EDGES_PER_BATCH)
        for batch in np.array_split(sampled_edges, batch_count):
            session_rows = edge_sessions[batch]
            negatives = rng.integers(len(intention_text), size=(len(batch), negative_count))
            edge_weights = get_values(session_intentions, np.repeat(session_rows, negative_count), negatives.ravel())
            negative_mask = edge_weights.reshape(negatives.shape) == 0
            yield "link", model.compute_loss(sessions[session_rows], edge_intentions[batch], negatives, negative_mask)

    def compute_validation_score() -> float:
        session_vectors = model.compute_session_vectors(sessions[validation_rows])
        ranked_lists = rank_by_dot_product(session_vectors, model.get_intention_vectors(), MAX_K)
        return compute_early_stopping_score(ranked_lists, session_intentions[validation_rows])

    # Without validation rows for early stopping, the untrained model (text similarity alone) is the safer predictor.
    if len(validation_rows):
        train_model(
            model,
            iterate_epoch_losses,
            TRAINING_SETTINGS,
            title="Training the intention predictor",
            validate=compute_validation_score,
            may_skip=True,
        )
    return model
