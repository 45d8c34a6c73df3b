"""A PyTorch generator for each thread, so that a fit neither reads nor changes its caller's global random state.

All of whynext's PyTorch sampling passes `get_generator()`, and its layers are the subclasses defined here.
They produce the same values as PyTorch's defaults do after `torch.manual_seed`.
"""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

_CPU = torch.device("cpu")
_default_generator_lock = threading.Lock()


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.seed = 0
        self.generators: dict[torch.device, torch.Generator] = {}


_thread_state = _ThreadState()


def seed_everything(seed: int) -> np.random.Generator:
    """Restart this thread's PyTorch generators from `seed`, and return a NumPy generator with the same seed."""
    _thread_state.seed = seed
    _thread_state.generators = {}
    return np.random.default_rng(seed)


def get_generator(device: torch.device = _CPU) -> torch.Generator:
    """Return this thread's generator for `device`."""
    if device not in _thread_state.generators:
        _thread_state.generators[device] = torch.Generator(device).manual_seed(_thread_state.seed)
    return _thread_state.generators[device]


def sample_normal(*shape: int) -> torch.Tensor:
    """Return standard normal values of the given shape, on the CPU."""
    return torch.randn(shape, generator=get_generator())


@contextmanager
def override_default_generator(device: torch.device) -> Iterator[None]:
    """Make an accelerator's default generator use this thread's random state, for kernels that take no generator."""
    backend = torch.get_device_module(device)
    generator = get_generator(device)
    with _default_generator_lock:
        original_state = backend.get_rng_state(device)
        backend.set_rng_state(generator.get_state(), device)
        try:
            yield
        finally:
            generator.set_state(backend.get_rng_state(device))
            backend.set_rng_state(original_state, device)


class Linear(nn.Linear):
    """`nn.Linear`, initialized from this thread's generator."""

    def reset_parameters(self) -> None:
        nn.init.kaiming_uniform_(self.weight, a=math.sqrt(5), generator=get_generator())
        if self.bias is not None:
            bound = 1 / math.sqrt(self.in_features) if self.in_features else 0
            nn.init.uniform_(self.bias, -bound, bound, generator=get_generator())


class GRU(nn.GRU):
    """`nn.GRU`, initialized from this thread's generator."""

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.hidden_size)
        for weight in self.parameters():
            nn.init.uniform_(weight, -bound, bound, generator=get_generator())
