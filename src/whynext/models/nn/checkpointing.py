"""Gradient checkpointing in blocks of rows.

The activations of a block stay in the CPU cache, and the backward pass recomputes them.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

_ROWS_PER_BLOCK = 4096
_MIN_CHECKPOINTED_ROWS = 100_000  # With fewer rows, storing the activations costs less than recomputing them.


class _BlockwiseCheckpoint(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, layer: Callable[..., Tensor], input_count: int, *tensors: Tensor) -> Tensor:
        """`tensors` is the `input_count` inputs of `layer`, followed by its parameters."""
        context.layer = layer
        context.input_count = input_count
        context.save_for_backward(*tensors)
        return torch.cat([layer(*input_block) for input_block in _split_into_blocks(*tensors[:input_count])])

    @staticmethod
    def backward(context: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        input_count = context.input_count
        inputs = context.saved_tensors[:input_count]
        parameters = context.saved_tensors[input_count:]
        input_gradients = [torch.empty_like(tensor) for tensor in inputs]
        parameter_gradients = [torch.zeros_like(parameter) for parameter in parameters]
        blocks = zip(
            _split_into_blocks(*inputs),
            _split_into_blocks(*input_gradients),
            output_gradient.split(_ROWS_PER_BLOCK),
            strict=True,
        )
        for input_block, input_gradient_block, output_gradient_block in blocks:
            with torch.enable_grad():
                leaves = [tensor.detach().requires_grad_() for tensor in input_block]
                gradients = torch.autograd.grad(context.layer(*leaves), [*leaves, *parameters], output_gradient_block)
            torch._foreach_copy_(list(input_gradient_block), gradients[:input_count])
            torch._foreach_add_(parameter_gradients, gradients[input_count:])
        return None, None, *input_gradients, *parameter_gradients


def _split_into_blocks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Yield views of the same rows of all `tensors`."""
    return zip(*(tensor.split(_ROWS_PER_BLOCK) for tensor in tensors), strict=True)


def apply_checkpointed(layer: nn.Module, *inputs: Tensor) -> Tensor:
    """Return `layer(*inputs)`, with checkpointing for large CPU inputs.

    Each output row must depend only on the same row of the `inputs`.
    """
    if len(inputs[0]) < _MIN_CHECKPOINTED_ROWS or not inputs[0].is_cpu:
        return layer(*inputs)
    return _BlockwiseCheckpoint.apply(layer, len(inputs), *inputs, *layer.parameters())
