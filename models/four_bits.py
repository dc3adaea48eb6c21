"""quantize=nf4: frozen weights in 4 bits, through bitsandbytes (QLoRA, arXiv 2305.14314).

NF4 has 16 levels, spaced to suit normal weights, and a scale for every 64 weights. Each weight is
quantised as it is read, so the whole model never exists in 16 bits.

transformers quantises linear layers. But nearly all of a mixture of experts lies in tensors of
three axes, (experts, outputs, inputs), which it leaves alone. So we do those here.
"""

import copy
import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from .lora import shape_of
from .memory import recomputed
from .messages import require


def settings(outline: Any, towers: Sequence[str], dtype: torch.dtype) -> Any:
    """Every linear layer but the head and the towers, which go into an export as they came."""
    head = outline.get_output_embeddings()
    [head_name] = [name for name, layer in outline.named_modules() if layer is head]
    return require("transformers", "hf").BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=[head_name, *towers],
    )


def is_experts(layer: nn.Module, weight: Tensor) -> bool:
    return hasattr(layer, "num_experts") and len(shape_of(weight)) == 3


def quantising_experts() -> AbstractContextManager[Any]:
    """While a model loads in here, each tensor of experts is quantised as it is put in place."""
    bitsandbytes = require("bitsandbytes", "bitsandbytes")

    def in_4_bits(layer: nn.Module, name: str, weight: Any) -> Any:
        if not is_experts(layer, weight) or weight.is_meta:
            return None  # it stays as it is
        packed, state = bitsandbytes.functional.quantize_4bit(weight.data, quant_type="nf4")
        small = nn.Parameter(packed, requires_grad=False)
        vars(small).update(vars(weight), quant_state=state)  # with transformers' "loaded" mark
        return small

    return nn.modules.module.register_module_parameter_registration_hook(in_4_bits)


def prepare(model: nn.Module, dtype: torch.dtype) -> None:
    """Make a model that has just been loaded ready to train."""
    layer: Any
    for layer in model.modules():
        if hasattr(layer, "compute_dtype"):
            layer.compute_dtype = dtype  # a stored checkpoint names its own
            layer.support_avx512bf16_for_cpu = False  # that would repack W, with no way back
        elif any(hasattr(weight, "quant_state") for weight in layer.parameters(recurse=False)):
            layer.__class__ = with_4_bit_weights(layer.__class__)


@functools.cache
def with_4_bit_weights(own_class: Any) -> type:
    class FourBitExperts(own_class):
        def forward(self, *args: Any, **options: Any) -> Tensor:
            # The backward pass dequantises again. Otherwise it would keep every layer in 16 bits.
            return recomputed(self.in_16_bits, *args, **options)

        def in_16_bits(self, *args: Any, **options: Any) -> Tensor:
            whole = copy.copy(self)
            whole._parameters = dequantised_parameters(self)
            return own_class.forward(whole, *args, **options)

    FourBitExperts.own_class = own_class
    return FourBitExperts


def dequantised_parameters(layer: nn.Module) -> dict[str, Any]:
    dequantise = require("bitsandbytes.functional", "bitsandbytes").dequantize_4bit
    weights: dict[str, Any] = dict(layer._parameters)
    for name, weight in weights.items():
        if hasattr(weight, "quant_state"):
            weights[name] = nn.Parameter(dequantise(weight, weight.quant_state), False)
    return weights


def dequantised(model: Any, dtype: torch.dtype) -> Any:
    """A plain model with the values that the 4 bits stand for."""
    for layer in model.modules():
        if hasattr(layer, "own_class"):
            layer._parameters = dequantised_parameters(layer)
            layer.__class__ = layer.own_class
    return model.dequantize(dtype)
