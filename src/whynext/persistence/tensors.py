"""Converts between the weights of a PyTorch module and the named arrays of a model artifact."""

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from torch import nn


def module_to_arrays(prefix: str, module: nn.Module) -> dict[str, np.ndarray]:
    """Return the state dict of `module` as NumPy arrays, under the keys `prefix.key`."""
    return {f"{prefix}.{key}": value.cpu().numpy() for key, value in module.state_dict().items()}


def select_by_prefix(prefix: str, arrays: dict[str, Any]) -> dict[str, Any]:
    """Return the `arrays` whose keys start with `prefix.`, under the rest of their keys."""
    return {name.removeprefix(f"{prefix}."): array for name, array in arrays.items() if name.startswith(f"{prefix}.")}


def restore_module[M: nn.Module](prefix: str, module: M, arrays: dict[str, np.ndarray]) -> M:
    """Load the arrays from `module_to_arrays` into `module`, and return it in evaluation mode."""
    import torch

    module.load_state_dict({key: torch.tensor(arrays[f"{prefix}.{key}"]) for key in module.state_dict()})
    return module.eval()
