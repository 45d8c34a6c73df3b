"""Linear layers with int8 weights and activations, which CPUs multiply about three times as fast as floats.

A language model has a few outlier activations, so one scale per row would round the other values to zero.
As in QuaRot (Ashkboos et al., 2024), a Hadamard rotation of both factors first distributes the outliers over the
columns. The rotation is orthogonal, so the product is unchanged.
"""

import math
from functools import cache, cached_property
from typing import Any

import torch
from scipy.linalg import hadamard
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

MAX_QUANTIZED_INPUT = 127
ZERO_POINT = 128
MIN_ROW_MAGNITUDE = 1e-20
"""Keeps the scale of an all-zero row positive."""
_MAX_QUANTIZED_WEIGHT = 63  # AVX2 adds pairs of products in 16 bits, which a larger weight could overflow.
_MAX_ROTATION_SIZE = 128
_TYPICAL_ROW_COUNT = 512  # The input shape for which oneDNN chooses the weight layout.
_quantized_inputs: Any = WeakTensorKeyDictionary()


@cache
def build_rotation(column_count: int) -> Tensor:
    """Return the orthonormal Hadamard matrix that rotates each block of columns. It is its own inverse.

    Its shape is (block_size, block_size), where `block_size` divides `column_count`.
    """
    block_size = math.gcd(column_count, _MAX_ROTATION_SIZE)
    return torch.tensor(hadamard(block_size) / math.sqrt(block_size), dtype=torch.float32)


def _rotate_rows(rows: Tensor) -> Tensor:
    rotation = build_rotation(rows.shape[1])
    return (rows.reshape(-1, len(rotation)) @ rotation).view(rows.shape)


def _quantize_rows(rows: Tensor, max_code: int) -> tuple[Tensor, Tensor]:
    """Return the rotated rows rounded to [-max_code, max_code], still as floats, and each row's scale."""
    rotated = _rotate_rows(rows)
    magnitudes = torch.maximum(rotated.amax(dim=1), -rotated.amin(dim=1))
    scales = magnitudes.clamp(min=MIN_ROW_MAGNITUDE) / max_code
    return rotated.div_(scales[:, None]).round_(), scales


def quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rotated int8 codes, of shape (out_features, in_features), and scales of shape (out_features,)."""
    codes, scales = _quantize_rows(weight, _MAX_QUANTIZED_WEIGHT)
    return codes.to(torch.int8), scales


def _quantize_inputs(inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rotated uint8 codes, of shape (row_count, in_features), and scales of shape (row_count,).

    The result is cached while `inputs` is alive, since attention and gated layers multiply one input several times.
    """
    if inputs not in _quantized_inputs:
        codes, scales = _quantize_rows(inputs.reshape(-1, inputs.shape[-1]), MAX_QUANTIZED_INPUT)
        _quantized_inputs[inputs] = codes.add_(ZERO_POINT).to(torch.uint8), scales
    return _quantized_inputs[inputs]


class _Int8Matmul:
    """Computes `inputs @ weight.T` with oneDNN, for a weight that `quantize_weight` has encoded."""

    def __init__(self, codes: Tensor, scales: Tensor) -> None:
        self._packed_weight = torch.ops.onednn.qlinear_prepack(codes, [_TYPICAL_ROW_COUNT, codes.shape[1]])
        self._weight_scales = scales
        self._weight_zero_points = torch.zeros(len(scales), dtype=torch.long)

    def __call__(self, inputs: Tensor) -> Tensor:
        codes, row_scales = _quantize_inputs(inputs)
        # The kernel accepts only one input scale, so the row scales are applied to its output.
        outputs = torch.ops.onednn.qlinear_pointwise(
            codes,
            1.0,  # x_scale
            ZERO_POINT,
            self._packed_weight,
            self._weight_scales,
            self._weight_zero_points,
            None,  # bias
            1.0,  # output_scale
            0,  # output_zero_point
            torch.float32,  # output_dtype
            "none",  # post_op_name
            [],  # post_op_args
            "",  # post_op_algorithm
        )
        return outputs.mul_(row_scales[:, None]).view(*inputs.shape[:-1], -1)


class _FrozenLinearFunction(torch.autograd.Function):
    """Propagates gradients to the inputs only, also in int8."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, layer: Int8Linear) -> Tensor:
        context.layer = layer
        return layer.forward_matmul(inputs)

    @staticmethod
    def backward(context: Any, output_gradient: Tensor) -> tuple[Tensor, None]:
        return context.layer.backward_matmul(output_gradient.detach()), None


class Int8Linear(nn.Linear):
    """A frozen linear layer without a bias. Gradients pass through it, so adapters around it can be trained."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(layer.in_features, layer.out_features, bias=False, device="meta")
        codes, self._scales = quantize_weight(layer.weight.detach().float())
        self.weight = nn.Parameter(codes, requires_grad=False)
        self.forward_matmul = _Int8Matmul(codes, self._scales)

    @cached_property
    def backward_matmul(self) -> _Int8Matmul:
        """The product with the transposed weight, which is dequantized, rotated back and quantized by column."""
        codes, scales = quantize_weight(_rotate_rows(self.weight * self._scales[:, None]).T)
        return _Int8Matmul(codes, scales)

    def forward(self, inputs: Tensor) -> Tensor:
        return _FrozenLinearFunction.apply(inputs, self)


def quantize_blocks(model: nn.Module) -> None:
    """Replace each bias-free linear layer with an `Int8Linear`, in place.

    The direct children of `model` are skipped, so its output layer keeps its precision.
    """
    for block in list(model.modules())[1:]:
        for name, layer in block.named_children():
            if type(layer) is nn.Linear and layer.bias is None:
                setattr(block, name, Int8Linear(layer))
