import pytest
import torch

from whynext.errors import InputError
from whynext.utils.device import resolve_device

CUDA_ERRORS = [
    RuntimeError("CUDA error: no kernel image is available for execution on the device\nCompile with..."),
    torch.OutOfMemoryError("CUDA out of memory"),
    torch.cuda.DeferredCudaCallError("CUDA call failed lazily at initialization"),
    AssertionError("Torch not compiled with CUDA enabled"),
]


def simulate_cuda(monkeypatch, error):
    """Report a GPU whose computations raise `error`, or succeed if it is None."""
    create_ones = torch.ones

    def create_ones_on_device(*shape, device):
        if device.type == "cuda" and error is not None:
            raise error
        return create_ones(*shape)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", create_ones_on_device)


@pytest.mark.parametrize("error", CUDA_ERRORS, ids=lambda error: type(error).__name__)
def test_auto_uses_the_cpu_when_cuda_is_unusable(monkeypatch, caplog, error):
    simulate_cuda(monkeypatch, error)
    reason = str(error).splitlines()[0]
    assert [resolve_device("auto").type for _ in range(2)] == ["cpu", "cpu"]
    assert caplog.messages == [f"CUDA is present but cannot be used ({reason}). Using the CPU."]
    with pytest.raises(InputError, match=reason):
        resolve_device("cuda")


def test_auto_uses_cuda_when_it_works(monkeypatch):
    simulate_cuda(monkeypatch, None)
    assert resolve_device("auto").type == "cuda"


@pytest.mark.parametrize("name", ["gpu", "meta", ""])
def test_invalid_device_is_an_input_error(name):
    with pytest.raises(InputError, match="Use --device cpu, cuda or auto"):
        resolve_device(name)
