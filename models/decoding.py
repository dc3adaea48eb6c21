"""A faster way to sample from a frozen decoder on a CPU. Skip this file on a first reading.

A decoding step has just one token a row. Its time then goes to things that the loss never notices.
`Fused` computes what transformer.py does, arranged around three of them:

    reading the weights             it reads a copy of half the size (see halved.py)
    starting small operations       layers that have the same input make one product
    attention for a single query    the values are summed by a kernel made for weighted sums

Shapes: B rows, S tokens seen, C tokens that the cache has room for, N real tokens, D hidden width,
H query heads, K key/value heads, R = H / K, E head width.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from models import halved, lora, rope
from models.cache import Cache, KeysValues
from models.matmul import Linear
from models.packing import Layout
from models.prefix import LM
from models.transformer import Transformer

MOST_WEIGHTS = 1 << 29  # the copy of a larger model would take over 1 GiB


@contextmanager
def sampler(model: LM) -> Iterator[LM]:
    """A model that samples as `model` does now, by the fastest means that suits it."""
    if isinstance(model, Transformer) and can_fuse(model):
        yield Fused(model)
    else:
        with lora.merged(model):
            yield model


def can_fuse(model: Transformer) -> bool:
    if not halved.AVAILABLE or model.device.type != "cpu" or model.compute_dtype != torch.float32:
        return False
    weights = [layer.weight for layer in model.modules() if isinstance(layer, Linear)]
    if any(weight.requires_grad for weight in weights):  # it would need a new copy at every step
        return False
    if sum(weight.numel() for weight in weights) > MOST_WEIGHTS:
        return False
    blocks: Any = model.model.layers
    groups = [group for block in blocks for group in block.same_input()]
    groups.append([model.lm_head])
    return all(copy_of(group) is not None for group in groups)


def copy_of(layers: list[Any]) -> Any:
    return halved.copy_of([layer.weight for layer in layers])


class Joined:
    """Linear layers that read the same input, as one product. Their outputs lie side by side."""

    def __init__(self, layers: list[Any]) -> None:
        self.weights = copy_of(layers)
        self.widths = [len(layer.weight) for layer in layers]
        bases = [layer.base if isinstance(layer, lora.LoRA) else layer for layer in layers]
        self.bias = None
        if bases[0].bias is not None:
            self.bias = torch.cat([base.bias for base in bases])

        # An adapter stays apart, in float32: merged into the copy, it would be rounded. The As all
        # read the input, so they join too. Each B must write to its own layer's outputs only.
        self.a = None
        if any(isinstance(layer, lora.LoRA) for layer in layers):
            each_a, each_b = zip(*map(adapter_of, layers), strict=True)
            self.a = torch.cat(each_a, dim=1)  # (inputs, all ranks)
            self.b = torch.block_diag(*each_b)  # (all ranks, all outputs)

    def __call__(self, x: Tensor) -> Tensor:
        y = halved.product(x, self.weights)
        if self.bias is not None:
            y += self.bias
        if self.a is not None:
            y.addmm_(x.mm(self.a), self.b)
        return y


def adapter_of(layer: Any) -> tuple[Tensor, Tensor]:
    """A^T, and B^T times the scale. A layer with no adapter has one of rank 0."""
    if isinstance(layer, lora.LoRA):
        return layer.masked_a().T, layer.lora_B.T * (layer.alpha / layer.rank)
    return torch.empty(layer.in_features, 0), torch.empty(0, layer.out_features)


class ShortNorm:
    """RMSNorm in four operations: x * sqrt(D) * weight / sqrt(|x|^2 + D * eps)."""

    def __init__(self, norm: Any) -> None:
        width = len(norm.weight)
        self.gain = math.sqrt(width) * norm.weight
        self.least_length = torch.tensor(math.sqrt(width * norm.eps))

    def __call__(self, x: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=1, keepdim=True)
        return (x * self.gain).div_(length.hypot_(self.least_length))


class OneToken:
    """What a Layout does, for one new token a row and a cache that has room for it."""

    def __init__(self, at: Layout, past: KeysValues) -> None:
        B, K, C, _ = past[0].shape
        _, _, R, S = at.bias.shape
        self.cos = at.cos
        self.sin = at.sin
        self.bias = at.bias.expand(B, K, R, S).reshape(B * K, R, S)

        # embedding_bag makes weighted sums of a table's rows. Our table is the cache's values, as
        # (B * K * C, E). Each query has one bag: the first S rows of its key head.
        key_heads = torch.arange(B * K).repeat_interleave(R)  # of each query
        self.bag_rows = (key_heads[:, None] * C + torch.arange(S)).flatten()
        self.bag_starts = torch.arange(B * K * R) * S

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, past: KeysValues
    ) -> tuple[Tensor, Tensor, Tensor]:
        keys, values = past
        B, K, C, E = keys.shape
        S = self.bias.size(2)
        keys.select(2, S - 1).copy_(k)
        values.select(2, S - 1).copy_(v)

        queries = q.reshape(B * K, -1, E)
        seen_keys = keys.view(B * K, C, E).narrow(1, 0, S)
        scores = torch.baddbmm(self.bias, queries, seen_keys.mT, alpha=E**-0.5)  # (B * K, R, S)
        shares = scores.softmax(dim=-1).view(-1)
        y, *_ = torch.embedding_bag(
            values.view(-1, E), self.bag_rows, self.bag_starts, per_sample_weights=shares
        )
        return y.view(B, -1), keys, values


class FusedBlock:
    """transformer.Block, with four products of weights instead of seven."""

    def __init__(self, block: Any) -> None:
        self.qkv, self.out, self.gate_up, self.down = map(Joined, block.same_input())
        self.attention_norm = ShortNorm(block.input_layernorm)
        self.mlp_norm = ShortNorm(block.post_attention_layernorm)
        self.q_norm = block.self_attn.q_norm
        self.k_norm = block.self_attn.k_norm
        self.head_dim = block.self_attn.head_dim
        self.heads = [width // self.head_dim for width in self.qkv.widths]  # H, K, K

    def __call__(
        self, x: Tensor, at: Layout | OneToken, past: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        H, K, _ = self.heads
        qkv = self.qkv(self.attention_norm(x)).view(-1, H + K + K, self.head_dim)
        qk, v = qkv.split_with_sizes([H + K, K], dim=1)  # queries and keys are turned together
        if self.q_norm and self.k_norm:
            q, k = qk.split_with_sizes([H, K], dim=1)
            qk = torch.cat([self.q_norm(q), self.k_norm(k)], dim=1)
        qk = rope.turn(qk, at.cos, at.sin)
        q, k = qk.split_with_sizes([H, K], dim=1)
        y, keys, values = at.attend(q, k, v, past)
        x = self.out(y).add_(x)

        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, dim=1)
        x = self.down(F.silu(gate).mul_(up)).add_(x)
        return x, keys, values


class Fused(Transformer):
    """It borrows the embedding and the last norm of `model`, and inherits the padding logic."""

    @torch.no_grad()
    def __init__(self, model: Transformer) -> None:
        LM.__init__(self)
        self.config = model.config
        self.vocab_size = model.vocab_size
        self.queries_per_key = model.queries_per_key
        self.frequencies = model.frequencies
        self.model = model.model
        self.fused_blocks = [FusedBlock(block) for block in model.model.layers]
        self.fused_head = Joined([model.lm_head])

    def blocks(
        self, ids: Tensor, at: Layout, state: Cache | None, wanted: Tensor | None = None
    ) -> tuple[Tensor, list[KeysValues]]:
        where: Layout | OneToken = at
        if state is not None and at.length == 1 and at.seen <= state.limit:
            where = OneToken(at, state.layers[0])

        x = self.model.embed_tokens(ids)
        layers = []
        for i, block in enumerate(self.fused_blocks):
            past = None if state is None else state.layers[i]
            x, keys, values = block(x, where, past)
            layers.append((keys, values))
        return self.model.norm(x if wanted is None else x[wanted]), layers

    def head(self, hidden: Tensor) -> Tensor:
        return self.fused_head(hidden)
