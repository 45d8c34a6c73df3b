"""LoRA (Hu et al., 2021): a few megabytes of trainable low-rank weights added to a frozen T5 model."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from whynext.utils.randomness import Linear

_RANK = 8
_TARGET_MODULES = ("q", "v", "wo")  # T5's query, value and feed-forward output projections.


class LoraAdapters(nn.Module):
    """Adds `up_projection(down_projection(inputs))` to the output of each target layer of `model`, with hooks.

    The up projections are initialized to zero, so untrained adapters do not change the model's output.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.pairs = nn.ModuleDict()  # The attribute name is a saved state-dict key.
        # The encoder's lower half has no adapters, so backpropagation stops there. That saves 25% of the time.
        skipped_block_count = len(model.encoder.block) // 2
        skipped_prefixes = tuple(f"encoder.block.{index}." for index in range(skipped_block_count))
        for name, layer in model.named_modules():
            is_target = name.rpartition(".")[2] in _TARGET_MODULES and not name.startswith(skipped_prefixes)
            if is_target and isinstance(layer, nn.Linear):
                down_projection = Linear(layer.in_features, _RANK, bias=False)
                up_projection = Linear(_RANK, layer.out_features, bias=False)
                nn.init.zeros_(up_projection.weight)
                adapter = nn.Sequential(down_projection, up_projection).to(layer.weight.device)
                self.pairs[name.replace(".", "/")] = adapter
                _attach_adapter(adapter, layer)

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {name: weight.cpu().numpy() for name, weight in self.state_dict().items()}

    def load_arrays(self, arrays: dict[str, np.ndarray]) -> None:
        self.load_state_dict({name: torch.tensor(array) for name, array in arrays.items()})


def _attach_adapter(adapter: nn.Module, layer: nn.Linear) -> None:
    def add_adapter_output(_: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        # The weights stay in float32, since bfloat16 would round small updates to zero.
        with torch.autocast(output.device.type, torch.bfloat16, enabled=output.dtype == torch.bfloat16):
            return output + adapter(inputs[0])

    layer.register_forward_hook(add_adapter_output)
