"""Faster float32 matrix products on an x86 CPU. Everywhere else this is a plain nn.Linear.

PyTorch's x86 wheels carry two matrix libraries. F.linear uses MKL, which is the faster on Intel's processors. On AMD's
it runs at about half the speed of oneDNN, so there the large products go to oneDNN.
"""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

X86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
HAS_ONEDNN = (
    X86 and torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
USE_ONEDNN = (
    HAS_ONEDNN
    and Path("/proc/cpuinfo").exists()
    and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
)
LARGE = 1 << 16  # weights in a matrix; below this oneDNN's set-up costs more than it saves


def product(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T"""
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, None, "none", [], "")


class Product(torch.autograd.Function):
    """oneDNN's operator has no derivative, so here it is: y = x W^T gives dx = dy W and dW = dy^T x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(
            x if weight.requires_grad else None, weight
        )  # a frozen layer need not keep its input
        return product(x, weight)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        dx = product(dy, weight.T) if ctx.needs_input_grad[0] else None
        return dx, None if x is None else product(dy.flatten(0, -2).T, x.flatten(0, -2).T)


class Linear(nn.Linear):
    """Computes in its input's dtype, so float32 weights can be trained with bfloat16 products."""

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        suits = x.is_cpu and x.dtype == weight.dtype == torch.float32 and weight.numel() >= LARGE
        if suits and USE_ONEDNN and x.numel():  # `token_logprobs` probes the head with no rows
            needs_grad = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
            y = Product.apply(x, weight) if needs_grad else product(x, weight)
        else:
            y = F.linear(x, weight.to(x.dtype))
        return y if self.bias is None else y + self.bias.to(x.dtype)


def store_by_columns(model: nn.Module) -> None:
    """Lay frozen weights out in memory as (in, out). Their shapes and values stay as they are.

    A decoding step reads every weight for just a few rows, and in this order MKL does so twice as fast.
    """
    for weight in (layer.weight for layer in model.modules() if isinstance(layer, Linear)):
        if X86 and weight.is_cpu and weight.dtype == torch.float32 and not weight.requires_grad:
            weight.data = weight.T.contiguous().T
