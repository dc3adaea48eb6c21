"""One decoder for the tiny char model, Llama, Qwen2 and Qwen3, with Hugging Face's weight names.

    token ids -> embedding -> block -> ... -> block -> norm -> head -> logits

    block:    x = x + attention(norm(x))      tokens read from the tokens before them
              x = x + mlp(norm(x))            each token is worked on alone

One thing differs from the textbook. x is not (rows, tokens, width) with padding, but a flat list
of the real tokens, (N, D). Only attention needs to know which row a token is in, so padding costs
nothing anywhere else. That knowledge is in `at`, a Layout. How it is made (packing.py), and what
merely saves time or memory (cache, long_rows, fused, lean, matmul), can be skipped.

Shapes: B rows, T new tokens in each, N real tokens in all, D hidden width, V vocabulary,
H query heads, K key/value heads, E head width.
"""

import contextlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from models import lean, long_rows, packing, rope
from models.cache import Cache, KeysValues
from models.fused import Gate, Norm
from models.matmul import Linear
from models.packing import Layout
from models.prefix import LM, LONG, Padded

NORM_EPS = 1e-6  # unless the config gives rms_norm_eps


class RMSNorm(nn.RMSNorm):
    """x / sqrt(mean(x^2) + eps) * weight, always in float32."""

    def forward(self, x: Tensor) -> Tensor:
        x, weight = x.float(), self.weight.float()
        if x.is_cpu:
            return Norm.apply(x, weight, self.eps)  # the same as below, but faster there
        return F.rms_norm(x, weight.shape, weight, self.eps)


class Attention(nn.Module):
    """softmax(q k^T / sqrt(E)) v in each head. Several query heads may share a key/value head."""

    def __init__(self, config: dict[str, Any], heads: int, kv_heads: int, head_dim: int) -> None:
        super().__init__()
        width = config["hidden_size"]
        self.head_dim = head_dim

        # Qwen2 differs from Llama by biases on q, k and v, and Qwen3 by a norm on q and k.
        qkv_bias = output_bias = config.get("attention_bias", False)
        if config["model_type"] == "qwen2":
            qkv_bias = True
            output_bias = False
        self.q_proj = Linear(width, heads * head_dim, qkv_bias)
        self.k_proj = Linear(width, kv_heads * head_dim, qkv_bias)
        self.v_proj = Linear(width, kv_heads * head_dim, qkv_bias)
        self.o_proj = Linear(heads * head_dim, width, output_bias)

        self.q_norm = self.k_norm = None
        if config["model_type"] == "qwen3":
            eps = config.get("rms_norm_eps", NORM_EPS)
            self.q_norm = RMSNorm(head_dim, eps)
            self.k_norm = RMSNorm(head_dim, eps)

    def forward(
        self, x: Tensor, at: Layout, past: KeysValues | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """(N, D) -> (N, D), and the keys and values of `past` with the new tokens' added."""
        # 1. Each token makes a query (what it looks for), a key (what it has) and a value.
        q = self.q_proj(x)  # (N, H * E)
        k = self.k_proj(x)  # (N, K * E)
        v = self.v_proj(x)  # (N, K * E)
        y, keys, values = self.mix(q, k, v, at, past)
        return self.o_proj(y), keys, values

    def mix(
        self, q: Tensor, k: Tensor, v: Tensor, at: Layout, past: KeysValues | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The one place where tokens read from each other. The result is (N, H * E)."""
        # 2. Cut each into heads.
        by_head = (len(q), -1, self.head_dim)
        q = q.view(by_head)  # (N, H, E)
        k = k.view(by_head)  # (N, K, E)
        v = v.view(by_head)  # (N, K, E)
        if self.q_norm and self.k_norm:
            q = self.q_norm(q)
            k = self.k_norm(k)

        # 3. Turn queries and keys by their positions, so that q . k can depend on their distance.
        q = rope.turn(q, at.cos, at.sin).to(v.dtype)
        k = rope.turn(k, at.cos, at.sin).to(v.dtype)

        # 4. Each token averages the values of its row so far, weighted by how well the keys match.
        # For one row with no past, this is F.scaled_dot_product_attention(q, k, v, is_causal=True).
        return at.attend(q, k, v, past)


class MLP(nn.Module):
    """SwiGLU: down(silu(gate(x)) * up(x))."""

    def __init__(self, width: int, inner: int, bias: bool) -> None:
        super().__init__()
        self.gate_proj = Linear(width, inner, bias)
        self.up_proj = Linear(width, inner, bias)
        self.down_proj = Linear(inner, width, bias)

    def forward(self, x: Tensor) -> Tensor:
        gated = Gate.apply(self.gate_proj(x), self.up_proj(x))  # silu(gate) * up, in less memory
        return self.down_proj(gated)


class Block(nn.Module):
    def __init__(self, config: dict[str, Any], heads: int, kv_heads: int, head_dim: int) -> None:
        super().__init__()
        width = config["hidden_size"]
        eps = config.get("rms_norm_eps", NORM_EPS)
        self.input_layernorm = RMSNorm(width, eps)
        self.self_attn = Attention(config, heads, kv_heads, head_dim)
        self.post_attention_layernorm = RMSNorm(width, eps)
        self.mlp = MLP(width, config["intermediate_size"], config.get("mlp_bias", False))

    def forward(
        self, x: Tensor, at: Layout, past: KeysValues | None, wanted: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        # The two branches compute in at.dtype, which may be bfloat16. Their sum x stays float32.
        attended, keys, values = self.self_attn(self.input_layernorm(x).to(at.dtype), at, past)
        x = x + attended
        if wanted is not None:  # after the last attention, no token has a use for another
            x = x.index_select(0, wanted)
        x = x + self.mlp(self.post_attention_layernorm(x).to(at.dtype))
        return x, keys, values

    def same_input(self) -> list[list[Any]]:
        """The seven linear layers, grouped by what they read, for lean.py and decoding.py."""
        attention = self.self_attn
        return [
            [attention.q_proj, attention.k_proj, attention.v_proj],
            [attention.o_proj],
            [self.mlp.gate_proj, self.mlp.up_proj],
            [self.mlp.down_proj],
        ]


class Body(nn.Module):
    """All the weights but the head's. Checkpoints keep them under "model."."""

    def __init__(self, config: dict[str, Any], heads: int, kv_heads: int, head_dim: int) -> None:
        super().__init__()
        width = config["hidden_size"]
        depth = config["num_hidden_layers"]
        self.embed_tokens = nn.Embedding(config["vocab_size"], width)
        self.layers = nn.ModuleList(Block(config, heads, kv_heads, head_dim) for _ in range(depth))
        self.norm = RMSNorm(width, config.get("rms_norm_eps", NORM_EPS))


class Transformer(LM):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.config = config
        self.vocab_size = config["vocab_size"]
        heads = config["num_attention_heads"]
        kv_heads = config.get("num_key_value_heads") or heads
        head_dim = config.get("head_dim") or config["hidden_size"] // heads
        self.queries_per_key = heads // kv_heads

        self.model = Body(config, heads, kv_heads, head_dim)
        self.lm_head = Linear(config["hidden_size"], self.vocab_size, bias=False)
        if config.get("tie_word_embeddings"):
            self.lm_head.weight = self.model.embed_tokens.weight

        # Not a buffer: casting the model to bfloat16 must not round the angles.
        self.frequencies = rope.rope_frequencies(config, head_dim)

    def blocks(
        self, ids: Tensor, at: Layout, state: Cache | None, wanted: Tensor | None = None
    ) -> tuple[Tensor, list[KeysValues]]:
        """The diagram up to the head: ids (N,) -> (N, D), and each block's keys and values.

        With `wanted`, the result has only the tokens at those places.
        """
        is_lean = torch.is_grad_enabled() and self.is_lean()
        if is_lean:
            lean.reserve_gradients(self)

        x = self.model.embed_tokens(ids).float()
        layers = []
        for i, block in enumerate(self.model.layers):
            past = None if state is None else state.layers[i]
            kept = wanted if block is self.model.layers[-1] else None
            if self.checkpointing and torch.is_grad_enabled():
                # Keep only the block's input, and run the block again in the backward pass. Under
                # LoRA the reentrant kind would give no gradient, since x does not ask for one.
                x, keys, values = checkpoint(block, x, at, past, kept, use_reentrant=False)
            elif is_lean:
                x, keys, values = lean.forward(block, x, at, past, kept)  # the same, in less memory
            else:
                x, keys, values = block(x, at, past, kept)
            layers.append((keys, values))
        return self.model.norm(x), layers

    def head(self, hidden: Tensor) -> Tensor:
        """(N, D) -> logits (N, V)"""
        return self.lm_head(hidden.to(self.compute_dtype))

    # ----------------------------------------------------------------------------------------------
    # The network ends here. The rest is the interface of prefix.py: padded rows in and out.

    def forward(
        self, ids: Tensor, mask: Tensor | None = None, state: Cache | None = None
    ) -> tuple[Tensor, Cache]:
        padding = mask is not None and not mask.all()
        if mask is None:
            mask = torch.ones_like(ids, dtype=torch.bool)
        if state is not None:
            mask = torch.cat([state.mask, mask], dim=1)
            state.make_room(mask.size(1))

        at = self.layout(mask, ids.size(1), padding)
        hidden, layers = self.blocks(at.packed(ids), at, state)
        return at.padded(hidden), Cache(layers, mask, 0 if state is None else state.limit)

    def layout(self, mask: Tensor, length: int, padding: bool) -> Layout:
        """`mask` covers the cached tokens and `length` new ones, which have `padding` or not."""
        self.frequencies = self.frequencies.to(mask.device)
        nothing_cached = length == mask.size(1)
        if nothing_cached and length > LONG:
            return long_rows.layout(mask, self.frequencies, self.compute_dtype)
        return packing.layout(
            mask, length, padding, self.frequencies, self.compute_dtype, self.queries_per_key
        )

    def fan_out(self, prompts: Padded, owners: Tensor, replies: Padded) -> Tensor:
        """As LM.fan_out, but in one pass: one large product is faster than two small ones."""
        prompt_ids, prompt_mask = prompts
        reply_ids, reply_mask = replies
        whole_rows = torch.cat([prompt_mask[owners], reply_mask], dim=1)
        self.frequencies = self.frequencies.to(whole_rows.device)
        if whole_rows.size(1) > LONG:
            at: Layout = long_rows.prompts_then_replies(
                prompt_mask, owners, reply_mask, self.frequencies, self.compute_dtype
            )
        else:
            at = packing.prompts_then_replies(
                self.layout(prompt_mask, prompt_ids.size(1), not prompt_mask.all()),
                owners,
                self.layout(whole_rows, reply_ids.size(1), not reply_mask.all()),
            )

        # The flat list holds every prompt's tokens, then every reply's.
        asked = prompt_ids[prompt_mask]
        answered = at.packed(reply_ids)
        ids = torch.cat([asked, answered])
        last_tokens = prompt_mask.sum(dim=1).cumsum(dim=0) - 1  # where each prompt ends in the list
        if prompt_ids.size(1) > LONG:  # only a prompt's end predicts anything, so spare the rest
            reply_tokens = torch.arange(len(asked), len(ids), device=ids.device)
            hidden, _ = self.blocks(ids, at, None, wanted=torch.cat([last_tokens, reply_tokens]))
            last_tokens = torch.arange(len(last_tokens), device=ids.device)
        else:
            hidden, _ = self.blocks(ids, at, None)
        prompt_hidden, reply_hidden = hidden.split([len(hidden) - len(answered), len(answered)])
        prompt_ends = prompt_hidden.index_select(0, last_tokens[owners])  # (B, D)
        return torch.cat([prompt_ends[:, None], at.padded(reply_hidden)], dim=1)

    def is_lean(self) -> bool:
        return all(lean.suits(block, self.compute_dtype) for block in self.model.layers)

    def frozen_head(self) -> Tensor | None:
        is_plain = isinstance(self.lm_head, Linear)  # a loaded adapter may have adapted it
        return self.lm_head.weight if is_plain and not self.lm_head.weight.requires_grad else None

    def select(self, state: Cache, rows: Tensor, room: int = 0) -> Cache:
        return state.select(rows, room)

    def keep(self, state: Cache, rows: Tensor, room: int = 0) -> Cache:
        return state.select(rows, room, consume=True)


def unsupported(config: dict[str, Any]) -> str:
    """Why this decoder would compute the checkpoint wrongly, or "" if it would not."""
    settings = rope.rope_settings(config)
    if config.get("model_type") not in ("llama", "qwen2", "qwen3"):
        return f"model_type {config.get('model_type')}"
    if settings["rope_type"] not in ("default", "llama3"):
        return f"RoPE type {settings['rope_type']}"
    if settings.get("partial_rotary_factor", config.get("partial_rotary_factor", 1)) != 1:
        return "partial_rotary_factor"
    if config.get("use_sliding_window", config.get("sliding_window")):
        return "a sliding window"
    if config.get("hidden_act", "silu") != "silu":
        return f"hidden_act {config['hidden_act']}"
    return ""


with contextlib.suppress(ModuleNotFoundError):  # the decoder also works in a copy of models/ alone
    from plumbing import moved

    __getattr__ = moved.names_from(__name__)
