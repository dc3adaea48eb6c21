"""Two faster matrix products for x86 processors. Skip this file: they change only rounding.

1. PyTorch carries two matrix libraries. F.linear uses MKL, which is the faster on Intel's
   processors. On AMD's that have AVX-512, it runs at about half the speed of oneDNN.
2. A decoding step reads every weight for just a few rows, so it waits for memory. But most
   checkpoints are published in 16 bits, and loading them as float32 only appends zeros. FBGEMM
   reads float16 weights and widens them inside the processor, and all arithmetic stays float32.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .decoder import Linear

CPU_INFO = Path("/proc/cpuinfo")
CAPABILITY = torch.backends.cpu.get_cpu_capability()
IS_AMD = CPU_INFO.exists() and "AuthenticAMD" in CPU_INFO.read_text()
USE_ONEDNN = IS_AMD and CAPABILITY == "AVX512"
HAS_FBGEMM = CAPABILITY.startswith("AVX") and "fbgemm" in torch.backends.quantized.supported_engines

SMALLEST = 1 << 16  # weights in a matrix. Below this, setting either up costs more than it saves
# Near 0, float16 has steps of 2^-24. So it moves the very smallest bfloat16 weights by up to half
# of that, which is no more than float32 itself moves a weight of 0.5.
ROUNDING = 2.0**-25

halves = WeakIdKeyDictionary()  # a copy is slow to make, so it lives as long as its first weight


def speed_up(model: Any) -> None:
    """Give the linear layers of a model on the CPU these products."""
    for layer in model.modules():
        if type(layer) in (Linear, nn.Linear) and layer.weight.numel() >= SMALLEST:
            layer.__class__ = CpuLinear


def multiply(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T, by the faster library."""
    weight = weight.to(x.dtype)
    if USE_ONEDNN and x.dtype == torch.float32 and x.numel():
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, None, "none", [], "")
    return F.linear(x, weight)


class Product(torch.autograd.Function):
    """oneDNN's operator has no derivative, so here it is: y = x W^T, dx = dy W, dW = dy^T x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        # Keep W as it is stored, and not its float32 copy. Only dW needs x.
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return multiply(x, weight)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        dweight = None if x is None else multiply(dy.flatten(0, -2).T, x.flatten(0, -2).T)
        return multiply(dy, weight.T), dweight


class CpuLinear(Linear):
    product = Product.apply

    @classmethod
    def stacked(cls, weights: list[Tensor], dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        first = weights[0]
        # A trained weight would need a new copy for every rollout.
        if HAS_FBGEMM and dtype == torch.float32 and not first.requires_grad:
            if first not in halves:
                halves[first] = halved(weights)
            half = halves[first]
            if half is not None:
                return lambda x: torch.ops.quantized.linear_dynamic_fp16(x, half)
        return super().stacked(weights, dtype)


def halved(weights: list[Tensor]) -> Any:
    """These matrices, stacked, in FBGEMM's float16. None if that would round them."""
    stack = torch.cat(weights).float()
    if (stack.half() - stack).abs_().max() > ROUNDING:
        return None
    return torch.ops.quantized.linear_prepack_fp16(stack, None)
