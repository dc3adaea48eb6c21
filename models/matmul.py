"""Faster matrix products. Skip this file on a first reading: `Linear` is nn.Linear, but faster.

PyTorch's x86 wheels carry two matrix libraries. F.linear uses MKL, which is the faster on Intel's
processors. On AMD's that have AVX-512, it runs at about half the speed of oneDNN. On AMD's others,
oneDNN wins only with few rows. Each large float32 product goes to the faster of the two.
"""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CPU_INFO = Path("/proc/cpuinfo")
X86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
AMD = CPU_INFO.exists() and "AuthenticAMD" in CPU_INFO.read_text()
HAS_ONEDNN = (
    X86 and torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
USE_ONEDNN = HAS_ONEDNN and AMD
LARGE = 1 << 16  # weights in a matrix; below this oneDNN's set-up costs more than it saves
FEW_ROWS = 64  # without AVX-512, the most rows that go to oneDNN


class Linear(nn.Linear):
    """Computes in its input's dtype, so float32 weights can be trained with bfloat16 products."""

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        if not suits_onednn(x, weight):
            y = F.linear(x, weight.to(x.dtype))
        elif torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad):
            y = Product.apply(x, weight)
        else:
            y = product(x, weight)
        return y if self.bias is None else y + self.bias.to(x.dtype)


def suits_onednn(x: Tensor, weight: Tensor) -> bool:
    if not USE_ONEDNN or not x.is_cpu or x.numel() == 0:
        return False
    if not AVX512 and x.numel() > FEW_ROWS * x.size(-1):
        return False
    return x.dtype == weight.dtype == torch.float32 and weight.numel() >= LARGE


def product(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T, by oneDNN. `weight` must have no gaps in memory, or this takes minutes."""
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, None, "none", [], "")


def add_product(total: Tensor, x: Tensor, matrix: Tensor) -> None:
    """total += x @ matrix"""
    if suits_onednn(x, matrix):
        total += product(x, matrix.T)
    else:
        total.addmm_(x, matrix)


class Product(torch.autograd.Function):
    """oneDNN's operator has no derivative, so here it is: y = x W^T, dx = dy W, dW = dy^T x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        # Only dW needs x, so a frozen layer does not keep it.
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return product(x, weight)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        dx = dweight = None
        if ctx.needs_input_grad[0]:
            dx = product(dy, weight.T)
        if x is not None:
            dweight = product(dy.flatten(0, -2).T, x.flatten(0, -2).T)
        return dx, dweight


def store_by_columns(model: nn.Module) -> None:
    """Lay frozen weights out in memory as (in, out). Their shapes and values stay as they are.

    A decoding step reads every weight for just a few rows, and in this order MKL does so twice as
    fast.
    """
    weights = [layer.weight for layer in model.modules() if isinstance(layer, Linear)]
    for weight in weights:
        if X86 and weight.is_cpu and weight.dtype == torch.float32 and not weight.requires_grad:
            weight.data = weight.T.contiguous().T
