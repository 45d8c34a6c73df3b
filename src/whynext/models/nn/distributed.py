"""Data-parallel training under torchrun. Rank 0 runs the full fit, and each worker computes a shard of every batch.

Workers are stateless: they receive the model and its data for each epoch, and the new parameters after each step.
"""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn

from whynext.errors import InputError
from whynext.utils.randomness import seed_everything

type LossIterator = Iterator[tuple[str, Tensor]]

_TIMEOUT = timedelta(days=30)  # Workers block while rank 0 reads files and calls language models.
_is_epoch_running = False


def get_world_size() -> int:
    """Return the number of processes, which is 1 outside a process group."""
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


def shard_batch(batch: np.ndarray) -> np.ndarray:
    """Return this process's rows of `batch`, which must be identical in all processes.

    A batch with fewer rows than there are processes is not sharded.
    """
    world_size = get_world_size()
    if 1 < world_size <= len(batch):
        return batch[distributed.get_rank() :: world_size]
    return batch


@contextmanager
def join_process_group(device: torch.device) -> Iterator[bool]:
    """Join the torchrun process group, if there is one, and yield whether this process is rank 0.

    A worker computes epochs until rank 0 exits the `with` block, and only then enters its own.
    """
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or not distributed.is_torchelastic_launched():
        yield True
        return
    if device.type == "cuda":
        if int(os.environ["LOCAL_WORLD_SIZE"]) > torch.cuda.device_count():
            raise InputError("torchrun has more processes here than GPUs. Start one for each, or give --device cpu.")
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, timeout=_TIMEOUT)
    is_rank_zero = distributed.get_rank() == 0
    seed_everything(distributed.get_rank())
    try:
        if not is_rank_zero:
            while (payload := _broadcast_payload(None)) is not None:
                _run_worker_epoch(*torch.load(io.BytesIO(payload), device, weights_only=False))
            distributed.barrier()  # Gloo's threads abort a process that exits while they still hold its tensors.
        yield is_rank_zero
    finally:
        # After an error during an epoch, the workers are in another collective and cannot receive the stop message.
        if is_rank_zero and not _is_epoch_running:
            _broadcast_payload(None)
            distributed.barrier()
        distributed.destroy_process_group()


@contextmanager
def distribute_epoch(model: nn.Module, iterate_epoch_losses: Callable[[], LossIterator]) -> Iterator[None]:
    """Send `model` and `iterate_epoch_losses`, which must be picklable, to the workers.

    In the `with` block, each step must call `reduce_gradients` and then `broadcast_parameters`.
    """
    global _is_epoch_running
    buffer = io.BytesIO()
    torch.save((model, iterate_epoch_losses), buffer, pickle_protocol=5)
    _broadcast_payload(buffer.getvalue())
    _is_epoch_running = True
    yield
    _is_epoch_running = False


def reduce_gradients(model: nn.Module) -> None:
    """Set the gradients on rank 0 to the mean over all processes."""
    for parameter in model.parameters():
        if parameter.grad is not None:
            distributed.reduce(parameter.grad.div_(get_world_size()), dst=0)


def broadcast_parameters(model: nn.Module) -> None:
    """Copy the parameters that have a gradient from rank 0 to the workers."""
    for parameter in model.parameters():
        if parameter.grad is not None:
            distributed.broadcast(parameter.data, src=0)


def _broadcast_payload(payload: bytes | None) -> bytes | None:
    """Return rank 0's `payload` in every process. None is the message that stops the workers."""
    objects: list[Any] = [payload]
    distributed.broadcast_object_list(objects, src=0, device=torch.device("cpu"))
    return objects[0]


def _run_worker_epoch(model: nn.Module, iterate_epoch_losses: Callable[[], LossIterator]) -> None:
    for _, loss in iterate_epoch_losses():
        model.zero_grad()
        loss.backward()
        reduce_gradients(model)
        broadcast_parameters(model)
