"""Rotary position embeddings (Su et al. 2021, arXiv 2104.09864).

Pair up a head's channels, and treat each pair as a point in a plane. A token at position m turns
each of its pairs by the angle m * frequency. The dot product of a query at m and a key at n then
depends only on m - n. Fast pairs tell neighbours apart, and slow ones measure long distances.

Shapes: N tokens, E head width.
"""

import math
from typing import Any

import torch
from torch import Tensor


def turn(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn every head of x (N, heads, E). Channel i is paired with channel i + E / 2.

    A pair (a, b) becomes (a cos - b sin, b cos + a sin). `sin` already carries the minus sign.
    """
    first_term = x * cos
    partners = x.roll(x.size(-1) // 2, dims=-1)  # (b, a)
    return first_term.addcmul_(partners, sin)  # first_term + partners * sin


def cos_and_sin(positions: Tensor, frequencies: Tensor) -> tuple[Tensor, Tensor]:
    """What `turn` needs for tokens at these positions (N,): two tensors of (N, 1, E)."""
    angles = positions[:, None, None] * frequencies  # (N, 1, E / 2)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)


def rope_frequencies(config: dict[str, Any], head_dim: int) -> Tensor:
    """Radians a position for each pair of channels, from 1 down to about 1 / theta: (E / 2,)."""
    rope = rope_settings(config)
    exponents = torch.arange(0, head_dim, 2, device="cpu").float() / head_dim
    frequencies = 1.0 / rope["rope_theta"] ** exponents
    if rope["rope_type"] == "llama3":
        return stretched_for_llama3(frequencies, rope)
    return frequencies


def stretched_for_llama3(frequencies: Tensor, rope: dict[str, Any]) -> Tensor:
    """Llama 3.1 reads longer texts than it was first trained on, by slowing down its slow pairs.

    A pair that turned few times in the original context is slowed by `factor`. One that turned many
    times is left alone, and those in between are blended.
    """
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    few, many = rope["low_freq_factor"], rope["high_freq_factor"]
    fast = ((turns - few) / (many - few)).clamp(0, 1)
    return fast * frequencies + (1 - fast) * frequencies / rope["factor"]


def rope_settings(config: dict[str, Any]) -> dict[str, Any]:
    """transformers 4 keeps these in rope_theta and rope_scaling, and 5 in rope_parameters."""
    rope = {"rope_theta": config.get("rope_theta", 10000.0)}
    rope |= config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope.setdefault("rope_type", rope.get("type", "default"))  # "type" is its older name
    return rope
