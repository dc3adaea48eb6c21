"""Two steps of the decoder with hand-written backward passes. Skip this file on a first reading.

Each gives the values and gradients of the one line of PyTorch in its docstring.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class Norm(torch.autograd.Function):
    """F.rms_norm(x, weight.shape, weight, eps), which on a CPU makes twice the passes over x."""

    @staticmethod
    def scale_of(x: Tensor, eps: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        mean_square = length.square_().div_(x.size(-1))
        return mean_square.add_(eps).rsqrt_()

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = Norm.scale_of(x, eps)
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, scale = ctx.saved_tensors
        dy_x = dy * x

        # Stretching x does not change the result, so the gradient's part along x is taken out:
        # dx = scale * (dy * weight - along * x)
        along = (dy_x @ weight)[..., None] * scale.square() / x.size(-1)
        dx = (dy * weight).addcmul_(x, along, value=-1).mul_(scale)

        # dweight is dy * x * scale, summed over the tokens.
        dweight = None
        if ctx.needs_input_grad[1]:
            dweight = scale.flatten() @ dy_x.flatten(0, -2)
        return dx, dweight, None


class Gate(torch.autograd.Function):
    """F.silu(gate) * up.

    Autograd would also keep silu(gate), a seventh of all the activations. It is cheap to redo.
    """

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        dgate = torch.ops.aten.silu_backward(dy * up, gate)
        dup = F.silu(gate).mul_(dy)
        return dgate, dup
