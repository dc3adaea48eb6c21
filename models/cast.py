"""Cast the weights once for a whole rollout. Skip this file on a first reading.

Trained weights are float32, and on a GPU the products are bfloat16. A layer casts its weight each
time it is called. In a pass of the loss that is once, but in decoding it is once for every token.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from models.lora import LoRA
from models.matmul import Linear
from models.prefix import LM


@contextmanager
def cast_once(model: LM) -> Iterator[None]:
    """Sample inside this. Each layer holds its weights in the dtype that it would cast them to."""
    originals: list[tuple[nn.Module, str, Any]] = []

    def swap(layer: nn.Module, name: str, value: Any) -> None:
        originals.append((layer, name, getattr(layer, name)))
        setattr(layer, name, value)

    def cast(layer: nn.Module, name: str, weight: Tensor | None, dtype: torch.dtype) -> None:
        if weight is not None and weight.dtype != dtype:
            swap(layer, name, nn.Parameter(weight.detach().to(dtype), requires_grad=False))

    dtype = model.compute_dtype
    try:
        for layer in model.modules():
            if isinstance(layer, Linear):
                cast(layer, "weight", layer.weight, dtype)
                cast(layer, "bias", layer.bias, dtype)
            elif isinstance(layer, nn.RMSNorm) and isinstance(model.network, LM):
                # Our decoder's norms go the other way: they compute in float32.
                cast(layer, "weight", layer.weight, torch.float32)
            elif isinstance(layer, LoRA) and layer.lora_A.dtype != dtype:
                # The dropout mask goes into A first, so that A rounds as it does in the loss.
                cast(layer, "lora_A", layer.masked_a(), dtype)
                cast(layer, "lora_B", layer.lora_B, dtype)
                swap(layer, "keep", None)
        yield
    finally:
        for layer, name, original in originals:
            setattr(layer, name, original)
