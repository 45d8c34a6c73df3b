"""The sampled softmax loss, computed in blocks of positions so that the logits stay in the processor's cache."""

from typing import Any

import torch
from torch import Tensor

_CPU_LOGITS_PER_BLOCK = 2**19
_GPU_LOGITS_PER_BLOCK = 2**26


class _SampledSoftmax(torch.autograd.Function):
    """The summed loss. The forward pass also computes the gradients, so no logits are stored."""

    @staticmethod
    def forward(
        context: Any, states: Tensor, positive_logits: Tensor, negative_embeddings: Tensor, negative_biases: Tensor
    ) -> Tensor:
        state_gradient = torch.empty_like(states)
        negative_gradient = torch.zeros_like(negative_embeddings)
        losses = torch.empty_like(positive_logits)
        logits_per_block = _CPU_LOGITS_PER_BLOCK if states.is_cpu else _GPU_LOGITS_PER_BLOCK
        block_size = logits_per_block // len(negative_embeddings) + 1
        for start in range(0, len(states), block_size):
            block = slice(start, start + block_size)
            # One buffer holds the negative logits and then, in place, their exponentials.
            exp_logits = torch.addmm(negative_biases, states[block], negative_embeddings.T)
            max_logits = torch.maximum(exp_logits.amax(dim=1), positive_logits[block])
            exp_logits.sub_(max_logits[:, None]).exp_()
            normalizers = exp_logits.sum(dim=1) + (positive_logits[block] - max_logits).exp()
            losses[block] = normalizers.log() + max_logits - positive_logits[block]
            state_gradient[block] = exp_logits @ negative_embeddings / normalizers[:, None]
            negative_gradient.addmm_(exp_logits.T, states[block] / normalizers[:, None])
        positive_gradient = torch.expm1(-losses)  # P(positive) - 1
        context.gradients = (state_gradient, positive_gradient, negative_gradient)
        return losses.sum()

    @staticmethod
    def backward(context: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *(gradient * output_gradient for gradient in context.gradients), None


def compute_sampled_softmax_loss(
    states: Tensor, positive_logits: Tensor, negative_embeddings: Tensor, negative_biases: Tensor
) -> Tensor:
    """Return the mean cross entropy of each positive logit against `states @ negative_embeddings.T + negative_biases`.

    Args:
        states: Shape (positions, embedding_dim).
        positive_logits: Shape (positions,).
        negative_embeddings: Shape (negatives, embedding_dim).
        negative_biases: Shape (negatives,). It gets no gradient.
    """
    return _SampledSoftmax.apply(states, positive_logits, negative_embeddings, negative_biases) / len(states)
