"""The training loop of all models: AdamW, an exponential moving average (EMA) of the weights, and early stopping."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from whynext.errors import DivergedError
from whynext.models.nn import distributed
from whynext.settings import TrainingSettings
from whynext.utils.progress import create_progress_bar

type EpochFunction = Callable[[], Iterator[tuple[str, Tensor]]]
"""Yields `(objective, loss)` for each batch of one epoch. Each objective name has its own optimizer."""

_EMA_WARMUP_STEPS = 4


class _AdamState(NamedTuple):
    first_moment: Tensor
    second_moment: Tensor
    step_count: Tensor


class AdamW:
    """PyTorch's fused AdamW step. The `torch.optim` classes import the compiler, which adds a second to every fit."""

    def __init__(self, parameters: list[Tensor], learning_rate: float, weight_decay: float = 0) -> None:
        self._parameters = parameters
        self._options: dict[str, Any] = {
            "lr": learning_rate,
            "weight_decay": weight_decay,
            "beta1": 0.9,
            "beta2": 0.999,
            "eps": 1e-8,
            "fused": True,
            "amsgrad": False,
            "maximize": False,
        }
        self._states: dict[int, _AdamState] = {}

    @torch.no_grad()
    def step(self) -> None:
        """Update the parameters that have a gradient."""
        parameters = [parameter for parameter in self._parameters if parameter.grad is not None]
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        states = [self._get_state(parameter) for parameter in parameters]
        first_moments, second_moments, step_counts = zip(*states, strict=True)
        adamw(parameters, gradients, list(first_moments), list(second_moments), [], list(step_counts), **self._options)

    def _get_state(self, parameter: Tensor) -> _AdamState:
        if id(parameter) not in self._states:
            self._states[id(parameter)] = _AdamState(
                torch.zeros_like(parameter), torch.zeros_like(parameter), parameter.new_zeros(())
            )
        return self._states[id(parameter)]


def _copy_state_dict(model: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


@torch.no_grad()
def _swap_values(left_tensors: list[Tensor], right_tensors: list[Tensor]) -> None:
    """Swap in place, because cuDNN keeps all the weights of a GRU in one buffer."""
    for left, right in zip(left_tensors, right_tensors, strict=True):
        left_copy = left.clone()
        left.copy_(right)
        right.copy_(left_copy)


def train_model(
    model: nn.Module,
    iterate_epoch_losses: EpochFunction,
    settings: TrainingSettings,
    *,
    title: str,
    validate: Callable[[], float] | None = None,
    epochs: int | None = None,
    learning_rate_scales: dict[str, float] | None = None,
    may_skip: bool = False,
    data_parallel: bool = False,
) -> int:
    """Train `model`, load the EMA weights of its best epoch, and return that epoch's number.

    Args:
        model: The model to train in place.
        iterate_epoch_losses: Called once per epoch.
        settings: The learning rate, weight decay, EMA decay, epoch limit and early stopping patience.
        title: The label of the progress bar.
        validate: Scores `model` after each epoch; higher is better. Without it, the last epoch is the best.
        epochs: Overrides `settings.max_epochs`.
        learning_rate_scales: Multipliers of the learning rate, by objective name. The default is 1.
        may_skip: Whether the untrained model, epoch 0, can be the best.
        data_parallel: Whether `iterate_epoch_losses` applies `distributed.shard_batch` to each batch. Under torchrun,
            the other processes then compute the other shards.

    Raises:
        DivergedError: A loss is not finite.
    """
    max_epochs = settings.max_epochs if epochs is None else epochs
    parameters: list[Tensor] = list(model.parameters())
    ema_parameters = [parameter.detach().clone() for parameter in parameters]
    optimizers: dict[str, AdamW] = {}
    step_numbers = itertools.count(1)
    is_distributed = data_parallel and distributed.get_world_size() > 1

    def run_step(objective: str, loss: Tensor) -> None:
        if not loss.isfinite():
            raise DivergedError("Training diverged. Set a lower learning_rate in the --config file.")
        if objective not in optimizers:
            learning_rate = settings.learning_rate * (learning_rate_scales or {}).get(objective, 1)
            optimizers[objective] = AdamW(parameters, learning_rate, settings.weight_decay)
        model.zero_grad()
        loss.backward()
        if is_distributed:
            distributed.reduce_gradients(model)
        optimizers[objective].step()
        if is_distributed:
            distributed.broadcast_parameters(model)
        # The EMA rate starts at 1 and decays, so that the initial weights do not bias the average.
        warmup_rate = (1 + _EMA_WARMUP_STEPS) / (next(step_numbers) + _EMA_WARMUP_STEPS)
        ema_rate = max(1 - settings.averaging, warmup_rate)
        with torch.no_grad():
            torch._foreach_lerp_(ema_parameters, parameters, ema_rate)

    model.eval()
    best_score = validate() if validate and may_skip else -np.inf
    best_epoch = 0
    best_state_dict = _copy_state_dict(model)
    with create_progress_bar(title, max_epochs, "epochs at most" if validate else "epochs") as progress_bar:
        for epoch in range(1, max_epochs + 1):
            model.train()
            with distributed.distribute_epoch(model, iterate_epoch_losses) if is_distributed else nullcontext():
                for objective, loss in iterate_epoch_losses():
                    run_step(objective, loss)

            # Validate the EMA weights, then restore the training weights.
            model.eval()
            _swap_values(parameters, ema_parameters)
            score = validate() if validate else epoch
            if score > best_score:
                best_score = score
                best_epoch = epoch
                best_state_dict = _copy_state_dict(model)
            progress_bar.set_postfix_str(f"best validation score {best_score:.4f}" if validate else "", refresh=False)
            _swap_values(parameters, ema_parameters)
            progress_bar.update()
            if epoch - best_epoch >= settings.patience:
                break
    model.zero_grad()
    model.load_state_dict(best_state_dict)
    return best_epoch
