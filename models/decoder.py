"""One decoder for Llama, Qwen2, Qwen3 and our tiny transformer, with Hugging Face's weight names.

    token ids -> embedding -> block -> ... -> block -> norm -> head -> logits

    block:    x = x + attention(norm(x))      tokens read from the tokens before them
              x = x + mlp(norm(x))            each token is worked on alone

One thing differs from the textbook. x is not (rows, tokens, width) with padding, but a flat list of
tokens, (N, D), and the decoder does not know which row a token is in. The list's own `attend`
does. So the same blocks serve training (rows.py) and sampling (kv_cache.py).

Shapes: B rows, T tokens of a reply, N tokens in all, D hidden width, V vocabulary, H query heads,
K key/value heads, E head width.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .fast_path import compiled
from .kv_cache import KVCache
from .logprobs import entropy_of, per_token, target_logprobs
from .memory import recomputed
from .rows import Ids, PackedBatch, Tokens, pad
from .sizes import Sizes

Config = dict[str, Any]  # the contents of a checkpoint's config.json


class LM(nn.Module):
    """What a training loop asks of a language model. A model adds `forward` and `head`."""

    config: Config
    vocab_size: int
    head: Any  # (N, D) -> logits (N, V). It stands apart, to run only where logits are needed
    # Of the matrix products. Trained weights stay float32: bfloat16 would round a small step away.
    compute_dtype = torch.float32
    checkpointing = False  # recompute activations in the backward pass instead of keeping them
    is_flat = True  # a model that cannot take a flat list brings its own `read` and `new_cache`
    is_recordable = True  # its decoding step obeys the two rules of a CUDA graph
    is_sharded = False  # its weights are split over the ranks
    lacks_head = False  # a classifier was saved without one, and the embedding stands in for it

    def __init__(self) -> None:
        super().__init__()
        self.sizes = Sizes()

    def head_for_chunks(self) -> Any:
        return self.head

    def read(self, prompts: Sequence[Ids], replies: Sequence[Ids]) -> Tensor:
        """The hidden state that predicts each reply token, one reply after another: (N, D)."""
        return self.forward(PackedBatch(prompts, replies, self.device))

    def new_cache(self, prompts: list[Ids], max_new_tokens: int) -> Any:
        return KVCache(self, prompts, max_new_tokens)

    def logprobs(
        self, prompts: Sequence[Ids], replies: Sequence[Ids], temperature: float = 1.0
    ) -> Tensor:
        """log p of every reply token, given all before it: (B, T), with 0 as padding."""
        [logp] = self.at_each_token(prompts, replies, temperature, [target_logprobs])
        return logp

    def logprobs_and_entropy(
        self, prompts: Sequence[Ids], replies: Sequence[Ids], temperature: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """Those, and the entropy of the distribution that each token was drawn from: (B, T) each.

        Both carry a gradient.
        """
        measures = [target_logprobs, entropy_of]
        logp, entropy = self.at_each_token(prompts, replies, temperature, measures)
        return logp, entropy

    def at_each_token(
        self, prompts: Sequence[Ids], replies: Sequence[Ids], temperature: float, measures: Any
    ) -> list[Tensor]:
        targets, mask = pad(replies, self.device)
        values = per_token(self, self.read(prompts, replies), targets[mask], temperature, measures)
        return [flat.new_zeros(mask.shape).masked_scatter(mask, flat) for flat in values.unbind(1)]

    @property
    def recomputes(self) -> bool:
        """Does this pass use activation checkpointing? One that would not fit otherwise does."""
        return (self.checkpointing or self.sizes.now.recomputes) and torch.is_grad_enabled()

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device


# --------------------------------------------------------------------------------------------------
# The network


class Decoder(LM):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.vocab_size = config["vocab_size"]
        width = config["hidden_size"]

        self.model: Any = nn.Module()  # checkpoints keep all but the head under "model."
        self.model.embed_tokens = nn.Embedding(self.vocab_size, width)
        depth = config["num_hidden_layers"]
        self.model.layers = nn.ModuleList(Block(config) for _ in range(depth))
        self.model.norm = RMSNorm(width, config)
        self.lm_head: Any = Linear(width, self.vocab_size, bias=False)
        if config.get("tie_word_embeddings"):
            self.lm_head.weight = self.model.embed_tokens.weight

        # Not a buffer: casting the model to bfloat16 must not round the angles.
        self.frequencies = rope_frequencies(config)

    def forward(self, tokens: Tokens) -> Tensor:
        """A flat list of N tokens -> the hidden states of its `predictors`."""
        self.frequencies = self.frequencies.to(tokens.ids.device)  # a graph cannot copy them there
        angles = tokens.positions[:, None, None] * self.frequencies  # (N, 1, E / 2)
        cos = angles.cos().tile(2)  # (N, 1, E)
        sin = torch.cat([-angles.sin(), angles.sin()], dim=-1)
        turn = (cos, sin)

        x = self.model.embed_tokens(tokens.ids).float()
        for i, block in enumerate(self.model.layers):
            # No block reads the last one's output, so most of a prompt can skip its second half.
            kept = tokens.predictors if block is self.model.layers[-1] else None
            inputs = (x, turn, partial(tokens.attend, i), kept, self.compute_dtype)
            if self.recomputes:
                # Activation checkpointing: keep only the block's input, and run it again later.
                x = recomputed(block, *inputs)
            else:
                x = block(*inputs)
        return self.model.norm(x).to(self.compute_dtype)

    def head(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden)

    def head_for_chunks(self) -> Any:
        """The head is by far the largest matrix, so cast it once and not for every chunk."""
        weight = self.lm_head.weight.to(self.compute_dtype)
        return lambda hidden: self.lm_head.product(hidden, weight)


class Block(nn.Module):
    """Its two branches compute in `dtype`, which may be bfloat16. Their sum, x, stays float32."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config["hidden_size"], config)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = RMSNorm(config["hidden_size"], config)
        self.mlp = MLP(config)

    def forward(self, x: Tensor, turn: Any, attend: Any, kept: Any, dtype: torch.dtype) -> Tensor:
        # Only `attend` knows of rows. The halves around it see just N tokens, so one compiled
        # version of each serves every block and every batch.
        q, k, v = self.before_attention(x, turn, dtype)
        y = attend(q, k, v)
        if kept is not None:
            x = x.index_select(0, kept)
            y = y.index_select(0, kept)
        return self.after_attention(x, y)

    @compiled
    def before_attention(self, x: Tensor, turn: Any, dtype: torch.dtype) -> Sequence[Tensor]:
        q, k, v = self.self_attn(self.input_layernorm(x).to(dtype))
        q = rotate(q, *turn).to(dtype)
        k = rotate(k, *turn).to(dtype)
        return q, k, v

    @compiled
    def after_attention(self, x: Tensor, y: Tensor) -> Tensor:
        x = x + self.self_attn.o_proj(y.flatten(1))
        return x + self.mlp(self.post_attention_layernorm(x).to(y.dtype))


class Attention(nn.Module):
    """Attention's weights. Several query heads may share a key/value head (GQA)."""

    projections = ("q_proj", "k_proj", "v_proj")  # the layers that `project` runs

    def __init__(self, config: Config) -> None:
        super().__init__()
        width = config["hidden_size"]
        H, K, E = head_sizes(config)
        self.by_head = (-1, E)

        # Qwen2 differs from Llama by biases on q, k and v, and Qwen3 by a norm on q and k.
        is_qwen2 = config["model_type"] == "qwen2"
        is_qwen3 = config["model_type"] == "qwen3"
        bias = config.get("attention_bias", False)
        self.q_proj = Linear(width, H * E, bias or is_qwen2)
        self.k_proj = Linear(width, K * E, bias or is_qwen2)
        self.v_proj = Linear(width, K * E, bias or is_qwen2)
        self.o_proj = Linear(H * E, width, bias and not is_qwen2)
        self.q_norm = RMSNorm(E, config) if is_qwen3 else nn.Identity()
        self.k_norm = RMSNorm(E, config) if is_qwen3 else nn.Identity()

    def project(self, x: Tensor) -> Sequence[Tensor]:
        """The sampler replaces this by one product with the three matrices, stacked."""
        return self.q_proj(x), self.k_proj(x), self.v_proj(x)

    def forward(self, x: Tensor) -> Sequence[Tensor]:
        """Each token makes a query (what it looks for), a key (what it has) and a value."""
        q, k, v = [part.unflatten(1, self.by_head) for part in self.project(x)]  # (N, H or K, E)
        return self.q_norm(q), self.k_norm(k), v


class MLP(nn.Module):
    """SwiGLU: down(silu(gate(x)) * up(x))."""

    projections = ("gate_proj", "up_proj")

    def __init__(self, config: Config) -> None:
        super().__init__()
        width = config["hidden_size"]
        inner = config["intermediate_size"]
        bias = config.get("mlp_bias", False)
        self.gate_proj = Linear(width, inner, bias)
        self.up_proj = Linear(width, inner, bias)
        self.down_proj = Linear(inner, width, bias)

    def project(self, x: Tensor) -> Sequence[Tensor]:
        return self.gate_proj(x), self.up_proj(x)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.project(x)
        return self.down_proj(F.silu(gate) * up)


class Linear(nn.Linear):
    """Computes in its input's dtype, so float32 weights can be trained with bfloat16 products."""

    @staticmethod
    def product(x: Tensor, weight: Tensor) -> Tensor:
        return F.linear(x, weight.to(x.dtype))

    def forward(self, x: Tensor) -> Tensor:
        y = self.product(x, self.weight)
        return y if self.bias is None else y + self.bias.to(x.dtype)

    @classmethod
    def stacked(cls, weights: list[Tensor], dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        """For the sampler: one product with all these weights, which are cast now and for good."""
        weight = (torch.cat(weights) if len(weights) > 1 else weights[0]).to(dtype)
        return lambda x: cls.product(x, weight)


class RMSNorm(nn.RMSNorm):
    """x / sqrt(mean(x^2) + eps) * weight, always in float32."""

    def __init__(self, width: int, config: Config) -> None:
        super().__init__(width, config.get("rms_norm_eps", 1e-6))

    def forward(self, x: Tensor) -> Tensor:
        # F.rms_norm is the same, but makes more passes over x on a CPU. torch.compile fuses this.
        length = torch.linalg.vector_norm(x.float(), dim=-1, keepdim=True)
        return x * (length**2 / x.size(-1) + self.eps).rsqrt() * self.weight


def head_sizes(config: Config) -> tuple[int, int, int]:
    """H, K and E"""
    H = config["num_attention_heads"]
    K = config.get("num_key_value_heads") or H
    E = config.get("head_dim") or config["hidden_size"] // H
    return H, K, E


# --------------------------------------------------------------------------------------------------
# Rotary position embeddings, or RoPE (Su et al. 2021, arXiv 2104.09864)
#
# Pair up a head's channels, and treat each pair as a point in a plane. A token at position m turns
# each of its pairs by the angle m * frequency. The dot product of a query at m and a key at n then
# depends only on m - n. Fast pairs tell neighbours apart, and slow ones measure long distances.


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn every head of x (N, heads, E). Channel i is paired with channel i + E / 2.

    A pair (a, b) becomes (a cos - b sin, b cos + a sin). `sin` already carries the minus sign.
    """
    partners = x.roll(x.size(-1) // 2, dims=-1)  # (b, a)
    return (x * cos).addcmul_(partners, sin)


def rope_frequencies(config: Config) -> Tensor:
    """Radians a position for each pair of channels, from 1 down to about 1 / theta: (E / 2,)."""
    rope = rope_settings(config)
    _, _, E = head_sizes(config)
    exponents = torch.arange(0, E, 2, device="cpu") / E
    frequencies = 1.0 / rope["rope_theta"] ** exponents
    if rope["rope_type"] != "llama3":
        return frequencies

    # Llama 3.1 reads longer texts than it was first trained on. A pair that turned few times in
    # the original context is slowed by `factor`, one that turned many times is left alone, and
    # those in between are blended.
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    few = rope["low_freq_factor"]
    many = rope["high_freq_factor"]
    fast = ((turns - few) / (many - few)).clamp(0, 1)
    return fast * frequencies + (1 - fast) * frequencies / rope["factor"]


def rope_settings(config: Config) -> dict[str, Any]:
    """transformers 4 keeps these in rope_theta and rope_scaling, and 5 in rope_parameters."""
    rope = {"rope_theta": config.get("rope_theta", 10000.0)}
    rope |= config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope.setdefault("rope_type", rope.get("type", "default"))  # "type" is its older name
    return rope
