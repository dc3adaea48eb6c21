"""Attention: softmax(q k^T / sqrt(E)) v in each head, where no query sees a later key.

`attend_row` computes it for one row on any device, and `flash` for many rows at once on a GPU.
Neither keeps a matrix of all scores, so their memory is linear in a row's length.

Shapes: B rows, T queries and S keys of one row, H query heads, K key/value heads, E head width.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .memory import recomputed


class Variant(NamedTuple):
    """How a layer departs from the formula above. Llama's layers do not."""

    scale: float | None = None  # in place of 1 / sqrt(E)
    window: int | None = None  # a query sees only this many keys, its own included (Gemma, Mistral)
    cap: float | None = None  # a score s becomes cap * tanh(s / cap) (Gemma 2)
    sinks: Tensor | None = None  # (H,) the score of one more key, whose value is 0 (gpt-oss)

    @property
    def changes_scores(self) -> bool:
        """PyTorch's fused kernels take a scale and a window, but neither a cap nor sinks."""
        return self.cap is not None or self.sinks is not None


PLAIN = Variant()

# --------------------------------------------------------------------------------------------------
# A row at a time

MOST_MASKED = 256  # queries in a mask. With a bound on them, a mask is linear in the row's length
# A CPU's causal kernel skips keys only 512 at a time, so in a row of up to about twice that it
# computes many scores just to hide them. Smaller blocks, each with only its own keys, are faster.
CPU_BLOCK = 128
CPU_BLOCKED_LENGTHS = range(CPU_BLOCK + 1, 1025)


def attend_row(q: Tensor, k: Tensor, v: Tensor, variant: Variant = PLAIN) -> Tensor:
    """(1, H, T, E) reads from (1, K, S, E). The queries are the row's last T tokens."""
    T = q.size(2)
    S = k.size(2)
    shared = S - T  # tokens of a prompt that has had its own queries already
    window = variant.window or S
    needs_mask = window < S or variant.changes_scores
    is_faster_masked = T < min(shared, MOST_MASKED) or (q.is_cpu and S in CPU_BLOCKED_LENGTHS)
    if needs_mask or is_faster_masked:
        size = CPU_BLOCK if q.is_cpu else MOST_MASKED
        blocks = []
        for first in range(0, T, size):
            queries = slice(first, first + size)
            oldest = max(shared + first + 1 - window, 0)  # key that any of these queries can see
            keys = slice(oldest, shared + first + size)
            blocks.append(attend_block(q[:, :, queries], k[:, :, keys], v[:, :, keys], variant))
        return blocks[0] if len(blocks) == 1 else torch.cat(blocks, dim=2)

    # `is_causal` needs no mask, but lines the first query up with the first key. So put blank
    # queries in the place of any shared prompt, and drop their results.
    q = F.pad(q, (0, 0, shared, 0))
    y = F.scaled_dot_product_attention(
        q, k, v, is_causal=True, scale=variant.scale, enable_gqa=True
    )
    return y[:, :, shared:]


def attend_block(q: Tensor, k: Tensor, v: Tensor, variant: Variant) -> Tensor:
    """`attend_row` for a few queries, under a mask."""
    if variant.changes_scores:  # the backward pass computes the scores again, so none are kept
        return recomputed(by_formula, q, k, v, variant)
    mask = visible(q, k, variant.window)
    return F.scaled_dot_product_attention(q, k, v, mask, scale=variant.scale, enable_gqa=True)


def visible(q: Tensor, k: Tensor, window: int | None) -> Tensor:
    """Which keys each query sees: (T, S). For T = 3, S = 5 and a window of 2, it is this band:

    . x x . .
    . . x x .
    . . . x x
    """
    T = q.size(2)
    S = k.size(2)
    mask = torch.ones(T, S, dtype=torch.bool, device=q.device).tril(S - T)
    return mask.triu(S - T + 1 - window) if window else mask


def by_formula(q: Tensor, k: Tensor, v: Tensor, variant: Variant) -> Tensor:
    """`attend_block`, with every score written out."""
    copies = q.size(1) // k.size(1)
    k = k.repeat_interleave(copies, dim=1)
    v = v.repeat_interleave(copies, dim=1)
    mask = visible(q, k, variant.window).log()  # 0, or -inf
    return shares(q, k, mask, variant, heads=(1, -1, 1)) @ v


def shares(q: Tensor, k: Tensor, mask: Tensor, variant: Variant, heads: tuple[int, ...]) -> Tensor:
    """The softmax of the scores. `heads` is the shape in which the H heads lie along q's axes."""
    scores = (q * (variant.scale or q.size(-1) ** -0.5)) @ k.mT
    if variant.cap:
        scores = variant.cap * torch.tanh(scores / variant.cap)
    scores = scores.add_(mask)
    if variant.sinks is None:
        return scores.softmax(dim=-1)
    # A sink takes its share of the softmax and adds nothing, so a head can attend to no token.
    sinks = variant.sinks.to(scores.dtype).view(*heads, 1).expand_as(scores[..., :1])
    return torch.cat([scores, sinks], dim=-1).softmax(dim=-1)[..., :-1]


# --------------------------------------------------------------------------------------------------
# All rows in one launch


def has_flash(q: Tensor, variant: Variant = PLAIN) -> bool:
    """FlashAttention needs 16 bits, a GPU from the A100 on, and a usual head width."""
    if not q.is_cuda or q.dtype != torch.bfloat16 or variant.changes_scores:
        return False
    generation, _ = torch.cuda.get_device_capability(q.device)
    return generation >= 8 and q.size(-1) in range(8, 257, 8)


def flash(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_starts: Tensor,  # (B + 1,) row b's queries are q[q_starts[b] : q_starts[b + 1]]
    k_starts: Tensor,  # (B + 1,) the same for its keys and values
    most_q: int,  # in any row
    most_k: int,
    variant: Variant = PLAIN,
    k_lengths: Tensor | None = None,  # (B,) if only a row's first keys are filled in
) -> Tensor:
    """`attend_row` for all rows at once: PyTorch's variable-length FlashAttention."""
    # How many keys a query sees to the left and to the right of its own, where -1 means all.
    left = variant.window - 1 if variant.window else -1
    # A row's only query is its last token, so there is nothing to hide. And only with no limit on
    # either side does the kernel read a key once for all the heads that share it.
    right = -1 if most_q == 1 else 0

    inputs = (q, k, v, q_starts, k_starts, most_q, most_k)
    options = {"scale": variant.scale, "seqused_k": k_lengths}
    if torch.__version__ >= "2.13":  # a TorchVersion, which compares as a version and not as text
        from torch.nn.attention.varlen import varlen_attn

        return varlen_attn(*inputs, window_size=(left, right), enable_gqa=True, **options)  # type: ignore
    # The operator behind that function, with no dropout and no mask returned.
    is_causal = (left, right) == (-1, 0)
    return torch.ops.aten._flash_attention_forward(
        *inputs, 0.0, is_causal, False, window_size_left=left, window_size_right=right, **options
    )[0]
