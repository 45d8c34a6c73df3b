"""Next-item models: RIGRec and RIG-GRU, which without an item graph reduce to SASRec and GRU4Rec."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn
from torch.nn import functional

from whynext.data.sequences import Sequences
from whynext.models.nn.distributed import shard_batch
from whynext.models.nn.encoders import GruEncoder, SasRecEncoder
from whynext.models.nn.sampled_softmax import compute_sampled_softmax_loss
from whynext.models.nn.sparse import multiply_sparse
from whynext.settings import SequenceTrainingSettings
from whynext.utils.device import enable_mixed_precision
from whynext.utils.randomness import sample_normal

_INFERENCE_BATCH_TOKENS = 8192
_BASE_BATCH_TOKENS = 2048
_CATALOG_ITEMS_PER_BATCH_TOKEN = 8
_MIN_STEPS_PER_EPOCH = 16
_INIT_STD = 0.02


def encode_in_batches(sequences: Sequences, embedding_dim: int, encode: Callable[[Sequences], Tensor]) -> np.ndarray:
    """Apply `encode` to batches of `sequences` in inference mode. The result has shape (sequences, embedding_dim)."""
    vectors = np.empty((len(sequences), embedding_dim), dtype=np.float32)
    with torch.inference_mode():
        for batch_rows in sequences.split_batches(_INFERENCE_BATCH_TOKENS):
            vectors[batch_rows] = encode(sequences[batch_rows]).cpu().numpy()
    return vectors


def select_last_states(states: Tensor, sequences: Sequences) -> Tensor:
    """Return the state at each sequence's last item. `states` has shape (sequences, padded_length, embedding_dim)."""
    return states[torch.arange(len(sequences)), torch.as_tensor(sequences.lengths - 1)]


def create_encoder(model_name: str, settings: SequenceTrainingSettings) -> nn.Module:
    """Return a GRU encoder for "gru" and "rig-gru", and a SASRec encoder for any other `model_name`."""
    return GruEncoder(settings) if model_name.endswith("gru") else SasRecEncoder(settings)


def encode_sessions(encoder: nn.Module, item_embeddings: Tensor, sessions: Sequences, max_length: int) -> np.ndarray:
    """Return one vector per session. Its dot product with an item's embedding scores that item as the next one."""

    def encode_batch(batch: Sequences) -> Tensor:
        device = next(encoder.parameters()).device
        inputs = item_embeddings[torch.as_tensor(batch.to_padded())].to(device)
        return select_last_states(encoder(inputs), batch)

    return encode_in_batches(sessions.keep_last(max_length), item_embeddings.shape[1], encode_batch)


class NextItemModel(nn.Module):
    """RIGRec (section 5 of the intention paper): score(session, i) = encoder(E[session]) . E[i], with E = X + A X.

    X is an id embedding plus a linear projection of the item's text embedding. A is the weighted sum of the item
    graph's sources, each a matrix of shape (items, items).
    """

    text: Tensor
    propagated_text: Tensor
    source_weights: Tensor

    def __init__(
        self, model_name: str, item_text: np.ndarray, source_count: int, settings: SequenceTrainingSettings
    ) -> None:
        """`item_text` has shape (items, text_dim). text_dim is 0 if the items have no text."""
        super().__init__()
        item_count, text_dim = item_text.shape
        self.settings = settings
        # The names of the parameters and of `encoder` are state-dict keys. `ids` is the id embedding.
        self.ids = nn.Parameter(sample_normal(item_count, settings.width) * _INIT_STD)
        self.text_projection = nn.Parameter(sample_normal(text_dim, settings.width) * _INIT_STD)
        self.encoder = create_encoder(model_name, settings)
        self.register_buffer("text", torch.as_tensor(item_text, dtype=torch.float32), persistent=False)
        self.register_buffer("source_weights", torch.full((source_count,), settings.source_weight))
        self.set_item_graph([])

    def set_item_graph(self, sources: list[sparse.csr_array]) -> None:
        """Recompute the propagation matrix I + A. Call this after any change to `sources` or `source_weights`."""
        self.sources = sources
        weights = self.source_weights.tolist()
        weighted_sources = (source * np.float32(weight) for source, weight in zip(sources, weights, strict=False))
        identity = sparse.eye_array(len(self.ids), dtype=np.float32, format="csr")
        self._propagation_matrix = sum(weighted_sources, identity)
        # The text embeddings are constant, so they are propagated once, and a step projects only its batch's rows.
        propagated_text = self.text
        if sources and self.text.numel():
            propagated_text = multiply_sparse(self._propagation_matrix, self.text)
        self.register_buffer("propagated_text", propagated_text, persistent=False)

    def compute_base_embeddings(self) -> Tensor:
        """Return X, of shape (items, embedding_dim)."""
        return torch.addmm(self.ids, self.text, self.text_projection)

    def compute_item_embeddings(self, item_rows: np.ndarray | slice = slice(None)) -> Tensor:
        """Return E[item_rows]."""
        propagated_ids = multiply_sparse(self._propagation_matrix[item_rows], self.ids)
        return torch.addmm(propagated_ids, self.propagated_text[item_rows], self.text_projection)

    def compute_embedding_components(self) -> list[np.ndarray]:
        """Return X, followed by each source's weighted term of A X. The components sum to E."""
        base_embeddings = self.compute_base_embeddings().detach().cpu().numpy()
        components = [base_embeddings]
        for source, weight in zip(self.sources, self.source_weights.tolist(), strict=True):
            components.append(weight * (source @ base_embeddings))
        return components

    def compute_loss(self, windows: Sequences, negatives: np.ndarray, log_probabilities: Tensor) -> Tensor:
        """Return the mean sampled softmax loss over all positions of `windows`, which share the `negatives`.

        `log_probabilities` holds each item's log probability of being sampled as a negative. Subtracting it from the
        logits (the log-Q correction) removes the sampling bias.
        """
        # Embed only the batch's distinct items. From here on, an index refers to `batch_items`.
        padded_items = windows.to_padded()
        batch_items, inverse_indices = np.unique(np.append(padded_items, negatives), return_inverse=True)
        item_embeddings = self.compute_item_embeddings(batch_items)
        log_probabilities = log_probabilities[batch_items]
        indices = torch.as_tensor(inverse_indices, device=item_embeddings.device)
        window_indices, negative_indices = indices.split([padded_items.size, len(negatives)])
        window_indices = window_indices.view(padded_items.shape)

        has_next_item = np.arange(1, window_indices.shape[1]) < windows.lengths[:, None]
        positions = torch.as_tensor(np.flatnonzero(has_next_item)).to(window_indices)
        window_embeddings = functional.embedding(window_indices, item_embeddings)
        with enable_mixed_precision(item_embeddings.device):
            states = self.encoder(window_embeddings[:, :-1]).flatten(0, 1).index_select(0, positions).float()

        positive_embeddings = window_embeddings[:, 1:].flatten(0, 1).index_select(0, positions)
        positive_indices = window_indices[:, 1:].flatten()[positions]
        positive_logits = (states * positive_embeddings).sum(dim=1) - log_probabilities[positive_indices]
        negative_embeddings = functional.embedding(negative_indices, item_embeddings)
        return compute_sampled_softmax_loss(
            states, positive_logits, negative_embeddings, -log_probabilities[negative_indices]
        )

    def iterate_epoch_losses(self, sessions: Sequences, rng: np.random.Generator) -> Iterator[tuple[str, Tensor]]:
        """Yield `(objective, loss)` for each batch of one epoch. Negatives are sampled by sqrt(item frequency + 1)."""
        item_count = len(self.ids)
        windows = sessions.split_windows(self.settings.max_length)
        probabilities = np.sqrt(np.bincount(sessions.to_events()[1], minlength=item_count) + 1)
        probabilities /= probabilities.sum()
        log_probabilities = torch.tensor(np.log(probabilities)).to(self.ids)
        batches = windows.split_batches(self._compute_batch_tokens(windows), rng)
        negatives_by_batch = rng.choice(item_count, (len(batches), self.settings.negatives), p=probabilities)
        for batch_rows, negatives in zip(batches, negatives_by_batch, strict=True):
            yield "next item", self.compute_loss(windows[shard_batch(batch_rows)], negatives, log_probabilities)

    def _compute_batch_tokens(self, windows: Sequences) -> int:
        """A step updates the full catalog, so the batch size grows with it. Small datasets still get several steps."""
        if self.settings.batch_tokens:
            return self.settings.batch_tokens
        preferred_tokens = max(_BASE_BATCH_TOKENS, len(self.ids) // _CATALOG_ITEMS_PER_BATCH_TOKEN)
        max_tokens = int(windows.lengths.sum()) // _MIN_STEPS_PER_EPOCH + 1
        return min(preferred_tokens, max_tokens)
