"""The numeric precision in which each model runs on a device. It changes the outputs, so cache keys include it."""

import platform

from whynext.utils.device import enable_mixed_precision, has_bfloat16, resolve_device

INT8 = "int8"
BFLOAT16 = "bfloat16"
FLOAT32 = "float32"


def has_fast_int8() -> bool:
    """Return whether PyTorch has quantized kernels for this machine's CPU."""
    return platform.machine().lower() in ("x86_64", "amd64")


def get_scorer_precision(device_name: str) -> str:
    """Return the precision of a T5 scorer. For "cpu", PyTorch is not imported."""
    if device_name != "cpu":
        device = resolve_device(device_name)
        if device.type != "cpu":
            return BFLOAT16 if has_bfloat16(device) else FLOAT32
    return INT8 if has_fast_int8() else FLOAT32


def get_embedder_precision(device_name: str) -> str:
    """Return the precision of a sentence embedder."""
    import torch

    device = resolve_device(device_name)
    with enable_mixed_precision(device, include_cpu=True):
        return BFLOAT16 if torch.is_autocast_enabled(device.type) else FLOAT32
