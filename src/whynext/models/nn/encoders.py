"""Causal session encoders. Each maps a tensor of shape (batch, length, embedding_dim) to the same shape.

The attribute names of these modules are state-dict keys in saved models.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from whynext.models.nn.dropout import Dropout
from whynext.settings import SequenceTrainingSettings
from whynext.utils.randomness import GRU, Linear, sample_normal

_POSITION_INIT_STD = 0.02


class AttentionBlock(nn.Module):
    """A pre-norm Transformer block with one causal head: x + attention(norm(x)), then x + feed_forward(norm(x))."""

    def __init__(self, embedding_dim: int, dropout_probability: float) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(embedding_dim)
        self.feed_forward_norm = nn.LayerNorm(embedding_dim)
        self.query_key_value = Linear(embedding_dim, 3 * embedding_dim)
        self.output = Linear(embedding_dim, embedding_dim)
        self.feed_forward = nn.Sequential(
            Linear(embedding_dim, embedding_dim), nn.ReLU(), Linear(embedding_dim, embedding_dim)
        )
        self.dropout = Dropout(dropout_probability)

    def forward(self, states: Tensor) -> Tensor:
        # Axis 1 is the head axis, of size 1.
        query, key, value = self.query_key_value(self.attention_norm(states))[:, None].chunk(3, dim=-1)
        attention_output = functional.scaled_dot_product_attention(query, key, value, is_causal=True)[:, 0]
        states = states + self.dropout(self.output(attention_output))
        return states + self.dropout(self.feed_forward(self.feed_forward_norm(states)))


class SasRecEncoder(nn.Module):
    """SASRec (Kang and McAuley, 2018): h = norm(blocks(dropout(norm(x + p)))), with learned position embeddings p."""

    def __init__(self, settings: SequenceTrainingSettings) -> None:
        super().__init__()
        self.positions = nn.Parameter(sample_normal(settings.max_length, settings.width) * _POSITION_INIT_STD)
        self.layers = nn.Sequential(
            nn.LayerNorm(settings.width),
            Dropout(settings.dropout),
            *(AttentionBlock(settings.width, settings.dropout) for _ in range(settings.blocks)),
            nn.LayerNorm(settings.width),
        )

    def forward(self, item_embeddings: Tensor) -> Tensor:
        return self.layers(item_embeddings + self.positions[: item_embeddings.shape[1]])


class GruEncoder(nn.Module):
    """GRU4Rec (Hidasi et al., 2016) with a residual connection: h = norm(z + GRU(z)), where z = dropout(norm(x))."""

    def __init__(self, settings: SequenceTrainingSettings) -> None:
        super().__init__()
        # `before` is the input normalization and `after` is the output normalization.
        self.before = nn.Sequential(nn.LayerNorm(settings.width), Dropout(settings.dropout))
        self.gru = GRU(settings.width, settings.width, settings.blocks, batch_first=True)
        self.after = nn.LayerNorm(settings.width)

    def forward(self, item_embeddings: Tensor) -> Tensor:
        inputs = self.before(item_embeddings)
        # Under autocast, cuDNN's GRU runs in float16, in which small gradients underflow.
        with torch.autocast(item_embeddings.device.type, enabled=False):
            return self.after(inputs + self.gru(inputs)[0])
