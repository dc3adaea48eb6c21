"""One decoder for the tiny char model, Llama, Qwen2 and Qwen3, under Hugging Face's parameter names.

Shapes: B rows, T new tokens, S tokens seen in all, N real (unpadded) tokens, D hidden width,
K key/value heads, R query heads for each of those, E head width.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from models.matmul import Linear
from models.prefix import LM, Padded

KeysValues = tuple[Tensor, Tensor]


def rope_settings(config: dict[str, Any]) -> dict[str, Any]:
    """transformers 4 keeps these in rope_theta and rope_scaling; transformers 5 keeps them in rope_parameters."""
    rope = {"rope_theta": config.get("rope_theta", 10000.0)}
    rope |= config.get("rope_scaling") or config.get("rope_parameters") or {}
    return rope | {"rope_type": rope.get("rope_type", rope.get("type", "default"))}


def unsupported(config: dict[str, Any]) -> str:
    """Why this decoder would compute the checkpoint wrongly, or "" if it would not."""
    rope = rope_settings(config)
    if config.get("model_type") not in ("llama", "qwen2", "qwen3"):
        return f"model_type {config.get('model_type')}"
    if rope["rope_type"] not in ("default", "llama3"):
        return f"RoPE type {rope['rope_type']}"
    if rope.get("partial_rotary_factor", config.get("partial_rotary_factor", 1)) != 1:
        return "partial_rotary_factor"
    if config.get("use_sliding_window", config.get("sliding_window")):
        return "a sliding window"
    if config.get("hidden_act", "silu") != "silu":
        return f"hidden_act {config['hidden_act']}"
    return ""


def rope_frequencies(config: dict[str, Any], head_dim: int) -> Tensor:
    """Radians per position for each pair of channels: (E / 2,)."""
    rope = rope_settings(config)
    frequencies = 1.0 / rope["rope_theta"] ** (
        torch.arange(0, head_dim, 2, device="cpu").float() / head_dim
    )
    if rope["rope_type"] == "llama3":
        # Channels that turned few times in the original context are slowed by `factor`, fast ones are left alone,
        # and those in between are blended.
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        fast = (
            (turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])
        ).clamp(0, 1)
        frequencies = fast * frequencies + (1 - fast) * frequencies / rope["factor"]
    return frequencies


@dataclass
class Cache:
    """What the decoder has read. The tensors may be longer than `mask`: that is room for tokens to come."""

    layers: list[KeysValues]  # (B, K, S + room, E) each
    mask: Tensor  # (B, S)


@dataclass
class Layout:
    """Where the new tokens stand: worked out once a forward pass and read by every layer."""

    rows: int  # B
    length: int  # T
    seen: int  # S
    real: (
        Tensor | None
    )  # (N,) where the real tokens lie among the B * T; None if there is no padding
    cos: Tensor  # (N, 1, E)
    sin: Tensor  # (N, 1, E)
    bias: Tensor  # (B, 1, T * R, S): 0 where a query may look, -inf elsewhere
    prompts: "tuple[Layout, Tensor] | None" = (
        None  # in `fan_out`: their tokens come first, and each row continues one
    )

    def padded(self, x: Tensor) -> Tensor:
        """(N, ...) -> (B, T, ...)"""
        if self.real is not None:
            x = x.new_zeros(self.rows * self.length, *x.shape[1:]).index_copy_(0, self.real, x)
        return x.view(self.rows, self.length, *x.shape[1:])

    def packed(self, x: Tensor) -> Tensor:
        """(B, T, ...) -> (N, ...)"""
        return x.flatten(0, 1) if self.real is None else x.flatten(0, 1).index_select(0, self.real)


class Norm(torch.autograd.Function):
    """x / rms(x) * weight. On a CPU, F.rms_norm takes twice the passes over x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = (
            torch.linalg.vector_norm(x, dim=-1, keepdim=True)
            .square_()
            .div_(x.size(-1))
            .add_(eps)
            .rsqrt_()
        )
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, scale = (
            ctx.saved_tensors
        )  # stretching x changes nothing, so the part along x is taken out
        both = dy * x
        along = (both @ weight)[..., None] * scale.square() / x.size(-1)
        dweight = scale.flatten() @ both.flatten(0, -2) if ctx.needs_input_grad[1] else None
        return (dy * weight).addcmul_(x, along, value=-1).mul_(scale), dweight, None


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu:
            return Norm.apply(x.float(), self.weight.float(), self.eps)
        return F.rms_norm(x.float(), self.weight.shape, self.weight.float(), self.eps)


def append(past: Tensor, new: Tensor, seen: int) -> Tensor:
    """Add keys or values to a cache. Decoding writes into room made beforehand; training needs a new tensor."""
    start = seen - new.size(2)
    if past.size(2) < seen:
        return torch.cat([past[:, :, :start], new], dim=2)
    past[:, :, start:seen] = new
    return past


def attend(
    q: Tensor, k: Tensor, v: Tensor, at: Layout, past: KeysValues | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Queries (N, K * R, E) over keys and values (N, K, E) -> (N, K * R * E), and the cache with these added."""
    B, T, (K, E) = at.rows, at.length, k.shape[1:]
    k, v = at.padded(k).transpose(1, 2), at.padded(v).transpose(1, 2)  # (B, K, T, E)
    if past is not None:
        k, v = append(past[0], k, at.seen), append(past[1], v, at.seen)
    # R query heads share each key head. Stacking them as extra queries spares R copies of the keys and values.
    q = at.padded(q).view(B, T, K, -1, E).transpose(1, 2).reshape(B, K, -1, E)  # (B, K, T * R, E)
    y = F.scaled_dot_product_attention(q, k[:, :, : at.seen], v[:, :, : at.seen], attn_mask=at.bias)
    return at.packed(y.unflatten(2, (T, -1)).transpose(1, 2).reshape(B, T, -1)), k, v


class Attention(nn.Module):
    def __init__(self, config: dict[str, Any], heads: int, kv_heads: int, head_dim: int) -> None:
        super().__init__()
        width, bias = config["hidden_size"], config.get("attention_bias", False)
        qwen2, qwen3 = config["model_type"] == "qwen2", config["model_type"] == "qwen3"
        self.head_dim = head_dim
        self.q_proj = Linear(width, heads * head_dim, bias or qwen2)
        self.k_proj = Linear(width, kv_heads * head_dim, bias or qwen2)
        self.v_proj = Linear(width, kv_heads * head_dim, bias or qwen2)
        self.o_proj = Linear(heads * head_dim, width, bias and not qwen2)
        self.q_norm = RMSNorm(head_dim, config.get("rms_norm_eps", 1e-6)) if qwen3 else None
        self.k_norm = RMSNorm(head_dim, config.get("rms_norm_eps", 1e-6)) if qwen3 else None

    def forward(
        self, x: Tensor, at: Layout, past: KeysValues | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        E = self.head_dim
        q, k, v = (proj(x).view(len(x), -1, E) for proj in (self.q_proj, self.k_proj, self.v_proj))
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        # RoPE turns channels i and i + E/2 together by an angle that grows with the position.
        q, k = ((z * at.cos).addcmul_(z.roll(E // 2, dims=-1), at.sin).to(x.dtype) for z in (q, k))
        if at.prompts is None:
            y, k, v = attend(q, k, v, at, past)
            return self.o_proj(y), k, v
        # The prompts attend to themselves. Each reply then continues from its prompt's keys and values.
        first, owners = at.prompts
        (q0, q), (k0, k), (v0, v) = (
            z.split([len(first.cos), len(x) - len(first.cos)]) for z in (q, k, v)
        )
        y0, k0, v0 = attend(q0, k0, v0, first, None)
        keys, values = (
            z.expand(at.rows, -1, -1, -1) if len(z) == 1 else z.index_select(0, owners)
            for z in (k0, v0)
        )
        y, _, _ = attend(q, k, v, at, (keys, values))
        return self.o_proj(torch.cat([y0, y])), k0, v0


class Gate(torch.autograd.Function):
    """silu(gate) * up. Autograd would also keep silu(gate), a seventh of all activations; it is cheap to make again."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(dy * up, gate), F.silu(gate).mul_(dy)


class MLP(nn.Module):
    def __init__(self, width: int, inner: int, bias: bool) -> None:
        super().__init__()
        self.gate_proj = Linear(width, inner, bias)
        self.up_proj = Linear(width, inner, bias)
        self.down_proj = Linear(inner, width, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(Gate.apply(self.gate_proj(x), self.up_proj(x)))


class Block(nn.Module):
    def __init__(self, config: dict[str, Any], heads: int, kv_heads: int, head_dim: int) -> None:
        super().__init__()
        width, eps = config["hidden_size"], config.get("rms_norm_eps", 1e-6)
        self.input_layernorm = RMSNorm(width, eps)
        self.self_attn = Attention(config, heads, kv_heads, head_dim)
        self.post_attention_layernorm = RMSNorm(width, eps)
        self.mlp = MLP(width, config["intermediate_size"], config.get("mlp_bias", False))

    def forward(
        self, x: Tensor, at: Layout, past: KeysValues | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        dtype = (
            at.bias.dtype
        )  # the products may be bfloat16; the sum x that they add to stays float32
        y, k, v = self.self_attn(self.input_layernorm(x).to(dtype), at, past)
        x = x + y
        return x + self.mlp(self.post_attention_layernorm(x).to(dtype)), k, v


class Body(nn.Module):
    """The weights that checkpoints keep under "model."."""

    def __init__(self, config: dict[str, Any], heads: int, kv_heads: int, head_dim: int) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(config["vocab_size"], config["hidden_size"])
        self.layers = nn.ModuleList(
            Block(config, heads, kv_heads, head_dim) for _ in range(config["num_hidden_layers"])
        )
        self.norm = RMSNorm(config["hidden_size"], config.get("rms_norm_eps", 1e-6))


class Transformer(LM):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.config, self.vocab_size = config, config["vocab_size"]
        heads = config["num_attention_heads"]
        kv_heads = config.get("num_key_value_heads") or heads
        head_dim = config.get("head_dim") or config["hidden_size"] // heads
        self.queries_per_key = heads // kv_heads
        self.model = Body(config, heads, kv_heads, head_dim)
        self.lm_head = Linear(config["hidden_size"], self.vocab_size, bias=False)
        if config.get("tie_word_embeddings"):
            self.lm_head.weight = self.model.embed_tokens.weight
        # Not a buffer: casting the model to bfloat16 must not round the angles.
        self.frequencies = rope_frequencies(config, head_dim)

    def layout(self, mask: Tensor, length: int, padding: bool) -> Layout:
        """`mask` (B, S) covers the cached tokens and the `length` new ones."""
        (B, S), T, device = mask.shape, length, mask.device
        real = mask[:, -T:].flatten().nonzero()[:, 0] if padding else None
        positions = (mask.cumsum(dim=1) - 1)[:, -T:].flatten()  # padding takes up no position
        self.frequencies = self.frequencies.to(device)
        angles = (positions if real is None else positions[real])[
            :, None, None
        ] * self.frequencies  # (N, 1, E / 2)
        cos, sin = angles.cos(), angles.sin()
        # A query sees the real tokens before it, and itself: a padding row that saw nothing would be NaN.
        key, query = torch.arange(S, device=device), torch.arange(S - T, S, device=device)[:, None]
        visible = (mask[:, None] & (key < query)) | (key == query)  # (B, T, S)
        bias = torch.where(visible, 0.0, -math.inf).to(self.compute_dtype)
        bias = bias[:, None, :, None].expand(B, 1, T, self.queries_per_key, S).reshape(B, 1, -1, S)
        return Layout(
            B, T, S, real, torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1), bias
        )

    def blocks(
        self, ids: Tensor, at: Layout, state: Cache | None
    ) -> tuple[Tensor, list[KeysValues]]:
        """Only attention needs rows and columns. All else runs on this flat list of real tokens, so padding is free."""
        x, layers = self.model.embed_tokens(ids).float(), []  # (N, D)
        for i, block in enumerate(self.model.layers):
            past = None if state is None else state.layers[i]
            if self.checkpointing and torch.is_grad_enabled():
                # The reentrant kind would see that x needs no gradient under LoRA, and give the adapter none either.
                x, k, v = checkpoint(block, x, at, past, use_reentrant=False)
            else:
                x, k, v = block(x, at, past)
            layers.append((k, v))
        return self.model.norm(x), layers

    def forward(
        self, ids: Tensor, mask: Tensor | None = None, state: Cache | None = None
    ) -> tuple[Tensor, Cache]:
        padding = mask is not None and not mask.all()
        mask = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask
        mask = mask if state is None else torch.cat([state.mask, mask], dim=1)
        at = self.layout(mask, ids.size(1), padding)
        hidden, layers = self.blocks(at.packed(ids), at, state)
        return at.padded(hidden), Cache(layers, mask)

    def fan_out(self, prompts: Padded, owners: Tensor, replies: Padded) -> Tensor:
        """The same result in one pass over prompts and replies: one large product is faster than two small ones."""
        (prompt_ids, prompt_mask), (reply_ids, reply_mask) = prompts, replies
        first = self.layout(prompt_mask, prompt_ids.size(1), not prompt_mask.all())
        then = self.layout(
            torch.cat([prompt_mask[owners], reply_mask], dim=1),
            reply_ids.size(1),
            not reply_mask.all(),
        )
        cos, sin = torch.cat([first.cos, then.cos]), torch.cat([first.sin, then.sin])
        ids = torch.cat([first.packed(prompt_ids), then.packed(reply_ids)])
        hidden, _ = self.blocks(ids, replace(then, cos=cos, sin=sin, prompts=(first, owners)), None)
        asked, answered = hidden.split([len(first.cos), len(then.cos)])
        return torch.cat(
            [first.padded(asked)[:, -1:].index_select(0, owners), then.padded(answered)], dim=1
        )

    def select(self, state: Cache, rows: Tensor, room: int = 0) -> Cache:
        size = state.mask.size(1) + room

        def take(x: Tensor) -> Tensor:
            x = x[:, :, :size] if x.size(2) >= size else F.pad(x, (0, 0, 0, size - x.size(2)))
            return x.index_select(0, rows)

        return Cache([(take(k), take(v)) for k, v in state.layers], state.mask[rows])

    def head(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden.to(self.compute_dtype))
