"""Dropout that samples from the calling thread's generator."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from whynext.utils.randomness import get_generator, override_default_generator

_INT16_VALUE_COUNT = 2**16
_INT16_PER_INT64 = 4
_INT64_MIN = -(2**63)


def apply_dropout(values: Tensor, probability: float, is_training: bool) -> Tensor:
    """Equivalent to `functional.dropout`, for a `probability` below 1."""
    if not (is_training and probability):
        return values
    if values.is_cpu:
        mask = torch.empty_like(values).bernoulli_(1 - probability, generator=get_generator())
        return values * mask.div_(1 - probability)
    with override_default_generator(values.device):
        return functional.dropout(values, probability)


class Dropout(nn.Dropout):
    """Dropout that uses 16 random bits per element on the CPU.

    `nn.Dropout` samples one number per element on a single core, which takes a fifth of a training step.
    """

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p and input.is_cpu):
            return apply_dropout(input, self.p, self.training)
        random_bits = torch.empty(math.ceil(input.numel() / _INT16_PER_INT64), dtype=torch.int64)
        random_bits.random_(_INT64_MIN, None, generator=get_generator())
        samples = random_bits.view(torch.int16)[: input.numel()].view(input.shape)
        threshold = int(self.p * _INT16_VALUE_COUNT) - _INT16_VALUE_COUNT // 2
        keep_mask = samples >= threshold
        return (input * keep_mask).div_(1 - self.p)
