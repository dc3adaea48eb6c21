"""Faster matrix products. Skip this file on a first reading: `Linear` is nn.Linear, but faster.

PyTorch's x86 wheels carry two matrix libraries. F.linear uses MKL, which is the faster on Intel's
processors. On AMD's it runs at about half the speed of oneDNN, so there the large float32 products
go to oneDNN.
"""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CPU_INFO = Path("/proc/cpuinfo")
X86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
AMD = CPU_INFO.exists() and "AuthenticAMD" in CPU_INFO.read_text()
HAS_ONEDNN = (
    X86 and torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
USE_ONEDNN = HAS_ONEDNN and AMD
LARGE = 1 << 16  # weights in a matrix; below this oneDNN's set-up costs more than it saves
TILING_TOKENS = 128  # tiling takes as long as it saves in 20 or 30 tokens, and costs memory
TILING_LIMIT = 1 << 30  # the most bytes to spend on tiled copies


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
    return x.dtype == weight.dtype == torch.float32 and weight.numel() >= LARGE


def product(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T, by oneDNN."""
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, None, "none", [], "")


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


def worth_tiling(model: nn.Module, max_new_tokens: int) -> list[Linear]:
    """The layers that should decode from a tiled copy. Full fine-tuning has no memory for one."""
    layers = [layer for layer in model.modules() if isinstance(layer, Linear)]
    layers = [layer for layer in layers if not layer.weight.requires_grad]
    layers = [layer for layer in layers if suits_onednn(layer.weight, layer.weight)]
    too_large = sum(layer.weight.nbytes for layer in layers) > TILING_LIMIT
    return [] if too_large or max_new_tokens < TILING_TOKENS else layers


def tiled(weight: Tensor) -> nn.Parameter:
    """A copy in the order that oneDNN multiplies in. Only `product` can read it.

    Given a plain weight, oneDNN cuts it into tiles for every product. With few rows, as in
    decoding, that is a third of the product's time.
    """
    tiles = torch.ops.mkldnn._reorder_linear_weight(weight.detach())
    return nn.Parameter(tiles, requires_grad=False)
