"""A model for the sampler: the same policy, with its weights cast once and its products joined.

A decoding step has little arithmetic, so what the loss never notices takes most of its time:
casting float32 weights for every token, and launching many small products.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from . import lora
from .decoder import LM, Linear
from .memory import is_out_of_memory, spare_memory
from .sizes import CACHE_SHARE


def sampling_copy(model: LM) -> LM:
    """It shares all that it can with `model`. Without room for the rest, it is `model` itself."""
    if model.is_sharded or not model.is_flat:
        return model
    if not has_room_for_a_copy(model):
        return model  # so large a model has large products as it is
    try:
        return twin_of(model, model.compute_dtype)
    except Exception as error:
        if is_out_of_memory(error):
            return model
        raise


def has_room_for_a_copy(model: LM) -> bool:
    """Do its blocks' matrices fit in the spare memory that the sampler's cache leaves?"""
    layers: Any = lora.linear_layers(model).values()
    weights = sum(layer.weight.numel() for layer in layers if is_plain(layer))
    room = (1 - CACHE_SHARE) * spare_memory(model.device)
    return weights * model.compute_dtype.itemsize <= room


def is_plain(layer: nn.Module) -> bool:
    """Not a 4-bit layer, nor any other kind that computes in a way of its own."""
    return type(layer) is nn.Linear or isinstance(layer, Linear)


def twin_of(module: Any, dtype: torch.dtype) -> Any:
    if is_plain(module) or isinstance(module, lora.LoRA):
        return Joined([module], dtype)

    # In our own decoder, q, k and v become one product, and so do the MLP's gate and up.
    together = getattr(module, "projections", ())
    twin = copy.copy(module)  # it shares the parameters
    children = module._modules.items()
    twin._modules = {
        name: None if child is None else twin_of(child, dtype)
        for name, child in children
        if name not in together
    }
    if together:
        twin.project = Joined([getattr(module, name) for name in together], dtype).apart
    return twin


class Joined(nn.Module):
    """Linear layers that read the same input, as one product. Their outputs lie side by side."""

    def __init__(self, layers: list[Any], dtype: torch.dtype) -> None:
        super().__init__()
        bases = [getattr(layer, "base", layer) for layer in layers]  # under any adapter
        first = bases[0]
        self.dtype = dtype
        self.weight = first.weight  # some models look at it, to learn a dtype or a device
        self.bias = None
        if is_plain(first):
            kind = type(first) if isinstance(first, Linear) else Linear
            self.product = kind.stacked([base.weight for base in bases], dtype)
            if first.bias is not None:
                self.bias = torch.cat([base.bias for base in bases]).to(dtype)
        else:
            self.product = first

        # An adapter stays apart: merged into 16-bit weights, it would be rounded away. The As all
        # read the input, so they join too. Each B must write to its own layer's outputs only.
        each_a, each_b = zip(*map(lora.factors, layers), strict=True)
        self.widths = [b.size(1) for b in each_b]
        self.a = torch.cat(each_a, dim=1).to(dtype)  # (inputs, all ranks)
        self.b = torch.block_diag(*each_b).to(dtype)  # (all ranks, all outputs)

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() > 2:
            return self.forward(x.flatten(0, -2)).unflatten(0, x.shape[:-1])
        x = x.to(self.dtype)
        y = self.product(x)
        if self.bias is not None:
            y += self.bias
        return y.addmm_(x @ self.a, self.b) if len(self.b) else y

    def apart(self, x: Tensor) -> Sequence[Tensor]:
        return self(x).split(self.widths, dim=1)
