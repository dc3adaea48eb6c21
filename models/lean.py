"""A block under LoRA, with a hand-written backward pass. Skip this file on a first reading.

It gives the values and gradients of transformer.Block. On a CPU it is a little faster, and keeps
a quarter less for the backward pass. Autograd would keep each adapter's input, for the gradient of
A. Those inputs are a norm or a gate of something that is kept anyway, so here they are redone.
The block's own `forward` is not called, so hooks on it do not run.

Shapes: N tokens, D hidden width.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models import matmul
from models.fused import Norm
from models.lora import LoRA
from models.packing import Layout

NARROWEST = 256  # in a narrower model, there is nothing to gain


def suits(block: Any, dtype: torch.dtype) -> bool:
    """Is this a block in float32 on a CPU, where all seven adapters are trained, and no more?"""
    gain = block.input_layernorm.weight
    if not gain.is_cpu or dtype != torch.float32 or len(gain) < NARROWEST:
        return False
    if not all(isinstance(layer, LoRA) for group in block.same_input() for layer in group):
        return False
    return all(
        weight.dtype == torch.float32 and weight.requires_grad == ("lora_" in name)
        for name, weight in block.named_parameters()
    )


def reserve_gradients(model: nn.Module) -> None:
    """Allocate them side by side, before a pass. Left to the backward pass, these hundreds of small
    tensors would land among its large ones, and the next pass could not use the gaps between them.
    """
    for weight in model.parameters():
        if weight.requires_grad and weight.grad is None:
            weight.grad = torch.zeros_like(weight)


def forward(
    block: Any, x: Tensor, at: Layout, past: Any, wanted: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """As Block.forward."""
    qkv, out, gate_up, down = block.same_input()
    q, k, v = project(qkv, Normed(block.input_layernorm), x)
    y, keys, values = block.self_attn.mix(q, k, v, at, past)
    (attended,) = project(out, Unchanged(), y)
    x = attended.add_(x)
    if wanted is not None:
        x = x.index_select(0, wanted)
    gate, up = project(gate_up, Normed(block.post_attention_layernorm), x)
    (worked,) = project(down, Gated(), gate, up)
    return worked.add_(x), keys, values


def project(layers: list[LoRA], step: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
    """[layer(step.forward(*inputs)) for layer in layers]"""
    a = torch.cat([layer.masked_a() * (layer.alpha / layer.rank) for layer in layers])
    bs = [layer.lora_B for layer in layers]
    return Projections.apply(layers, step, a, *bs, *inputs)


class Projections(torch.autograd.Function):
    """y = x W^T + low B^T for each layer, where low = x A^T. `a` holds all their As, scaled."""

    @staticmethod
    def forward(ctx: Any, layers: list[LoRA], step: Any, a: Tensor, *rest: Tensor) -> Any:
        # Autograd sees only the tensors that are arguments, so `rest` is the Bs, then the inputs.
        bs = rest[: len(layers)]
        inputs = rest[len(layers) :]
        x = step.forward(*inputs)
        lows = x @ a.T  # (N, all ranks)
        ctx.layers = layers
        ctx.step = step
        ctx.save_for_backward(lows, a, *rest)

        parts = zip(layers, by_layer(lows, layers), bs, strict=True)
        return tuple(layer.base(x).addmm_(low, b.T) for layer, low, b in parts)

    @staticmethod
    def backward(ctx: Any, *dys: Tensor) -> Any:
        lows, a, *rest = ctx.saved_tensors
        layers = ctx.layers
        bs = rest[: len(layers)]
        inputs = rest[len(layers) :]

        # y has the term low B^T. So dB = dy^T low, and dlow = dy B.
        dbs = []
        each_dlow = []
        for dy, low, b in zip(dys, by_layer(lows, layers), bs, strict=True):
            dbs.append(dy.T @ low)
            each_dlow.append(dy @ b)
        dlows = torch.cat(each_dlow, dim=1)

        # x feeds every A and every W, so its gradient is a sum. It is added up in one tensor.
        dx = dlows @ a
        for dy, layer in zip(dys, layers, strict=True):
            matmul.add_product(dx, dy, layer.weight)
        x, dinputs = ctx.step.backward(dx, *inputs)
        da = dlows.T @ x
        return None, None, da, *dbs, *dinputs


def by_layer(lows: Tensor, layers: list[LoRA]) -> tuple[Tensor, ...]:
    return lows.split([layer.rank for layer in layers], dim=1)


# --------------------------------------------------------------------------------------------------
# The steps that make a layer's input x. `backward` returns x again, and the gradients of what x was
# made from. It may overwrite dx.


class Unchanged:
    def forward(self, x: Tensor) -> Tensor:
        return x

    def backward(self, dx: Tensor, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        return x, [dx]


class Normed:
    """x = h * scale * gain, where scale is 1 / sqrt(mean(h^2) + eps)."""

    def __init__(self, norm: Any) -> None:
        self.gain = norm.weight
        self.eps = norm.eps

    def forward(self, h: Tensor) -> Tensor:
        self.scale = Norm.scale_of(h, self.eps)  # (N, 1)
        return (h * self.scale).mul_(self.gain)

    def backward(self, dx: Tensor, h: Tensor) -> tuple[Tensor, list[Tensor]]:
        unit = h * self.scale
        along = ((dx * unit) @ self.gain)[:, None] / h.size(1)  # see Norm.backward
        dh = dx.mul_(self.gain).addcmul_(unit, along, value=-1).mul_(self.scale)
        return unit.mul_(self.gain), [dh]


class Gated:
    """x = silu(gate) * up, where silu(g) is g * sigmoid(g)."""

    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return F.silu(gate).mul_(up)

    def backward(self, dx: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, list[Tensor]]:
        sigmoid = gate.sigmoid()
        silu = gate * sigmoid
        slope = sigmoid.lerp_(sigmoid.new_ones(()), silu)  # silu' = sigmoid + silu * (1 - sigmoid)
        dgate = slope.mul_(up).mul_(dx)
        dup = dx.mul_(silu)
        return silu.mul_(up), [dgate, dup]
