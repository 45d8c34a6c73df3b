"""Selects the PyTorch device and its mixed precision. PyTorch is imported lazily."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import TYPE_CHECKING

from whynext.errors import InputError
from whynext.utils.formatting import format_error_reason
from whynext.utils.progress import log

if TYPE_CHECKING:
    import torch


def resolve_device(name: str) -> torch.device:
    """Return the PyTorch device called `name`.

    Args:
        name: A PyTorch device such as "cpu" or "cuda:1", or "auto" for CUDA where it works and the CPU otherwise.

    Raises:
        InputError: `name` is not "auto", and that device cannot compute.
    """
    import torch

    if name == "auto":
        return torch.device("cuda" if _is_cuda_usable() else "cpu")
    if (failure := _probe_device(name)) is not None:
        raise InputError(f"The device {name!r} is not available here ({failure}). Use --device cpu, cuda or auto.")
    return torch.device(name)


def _is_cuda_usable() -> bool:
    import torch

    if not torch.cuda.is_available():
        return False
    if (failure := _probe_device("cuda")) is not None:
        _log_cpu_fallback(failure)
    return failure is None


@cache  # A fit chooses its device several times.
def _log_cpu_fallback(failure: str) -> None:
    log.warning(f"CUDA is present but cannot be used ({failure}). Using the CPU.")


def _probe_device(name: str) -> str | None:
    """Return the first line of the error that a small computation raises on the device, or None if it works."""
    import torch

    try:
        # A matrix product also needs cuBLAS, which can fail to start where an allocation alone succeeds.
        matrix = torch.ones(2, 2, device=torch.device(name))
        (matrix @ matrix).sum().item()
    except Exception as error:  # Not only RuntimeError: DeferredCudaCallError derives directly from Exception.
        return format_error_reason(error)
    return None


def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` is a GPU with native bfloat16 support."""
    import torch

    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def enable_mixed_precision(device: torch.device, *, include_cpu: bool = False) -> AbstractContextManager:
    """Return a bfloat16 autocast context if `device` supports bfloat16, and otherwise a no-op context.

    bfloat16 has the range of float32, so no loss scaling is needed.

    Args:
        device: The device that runs the model.
        include_cpu: Also autocast on a CPU with AVX-512 BF16, which is faster only for layers with large dimensions.
    """
    import torch

    if has_bfloat16(device):
        return torch.autocast(device.type, torch.bfloat16)
    if include_cpu and device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16"):
        return torch.autocast(device.type, torch.bfloat16)
    return nullcontext()
