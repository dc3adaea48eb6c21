"""Between padded rows and the decoder's flat list of tokens. Skip this file on a first reading.

    padded (B, T)     . . a b         packed (N,)     a b c d e f
                      c d e f

The decoder works on the packed form. For attention, the tokens go back into padded rows, and a
mask hides the padding and the future. That mask has T x S entries for each row, which is cheap
while rows are short. long_rows.py does without it.

Shapes: B rows, T new tokens, S tokens seen in all, N real (unpadded) tokens, K key/value heads,
R query heads for each of those, E head width.
"""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from models import rope
from models.cache import KeysValues, append

ALIGNMENT = 8  # CUDA copies a mask in every layer unless its rows lie a multiple of this apart
STAIR = 64  # tokens that `in_stairs` takes at a time


@dataclass
class Layout:
    """Where the new tokens stand: worked out once a forward pass, and read by every layer."""

    rows: int  # B
    length: int  # T
    seen: int  # S
    real: Tensor | None  # (N,) the real tokens' places among the B * T; None if all are real
    cos: Tensor  # (N, 1, E) of each token's RoPE angles
    sin: Tensor  # (N, 1, E)
    bias: Tensor  # (B, 1, T * R, S) the mask: 0 where a query may look, and -inf elsewhere
    # When the rows are replies, and their prompts' tokens come first in the packed list: the
    # prompts' own layout, and which prompt each row continues.
    prompts: "tuple[Layout, Tensor] | None" = None

    @property
    def dtype(self) -> torch.dtype:
        """What the products are computed in."""
        return self.bias.dtype

    def padded(self, x: Tensor) -> Tensor:
        """(N, ...) -> (B, T, ...), with zeros as padding."""
        rest = x.shape[1:]
        if self.real is not None:
            x = x.new_zeros(self.rows * self.length, *rest).index_copy_(0, self.real, x)
        return x.view(self.rows, self.length, *rest)

    def packed(self, x: Tensor) -> Tensor:
        """(B, T, ...) -> (N, ...)"""
        x = x.flatten(0, 1)
        return x if self.real is None else x.index_select(0, self.real)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, past: KeysValues | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Queries (N, K * R, E) over keys and values (N, K, E): (N, K * R * E), and the cache."""
        if self.prompts is None:
            return attend(q, k, v, self, past)

        prompts, owners = self.prompts
        sizes = [len(prompts.cos), len(q) - len(prompts.cos)]
        prompt_q, reply_q = q.split(sizes)
        prompt_k, reply_k = k.split(sizes)
        prompt_v, reply_v = v.split(sizes)

        # The backward pass keeps these two. As views, they would keep the replies' part alive too.
        prompt_k = prompt_k.clone()
        prompt_v = prompt_v.clone()

        # The prompts attend to themselves. Each reply then has its prompt's cache as its past.
        prompt_y, keys, values = attend(prompt_q, prompt_k, prompt_v, prompts, None)
        past = (for_each_row(keys, owners), for_each_row(values, owners))
        reply_y, _, _ = attend(reply_q, reply_k, reply_v, self, past)
        return torch.cat([prompt_y, reply_y]), keys, values


def for_each_row(x: Tensor, owners: Tensor) -> Tensor:
    """x[owners]. When all rows have the same prompt, that needs no copy."""
    if len(x) == 1:
        return x.expand(len(owners), -1, -1, -1)
    return x.index_select(0, owners)


def attend(
    q: Tensor, k: Tensor, v: Tensor, at: Layout, past: KeysValues | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Masked attention over padded rows. It takes and returns what Layout.attend does."""
    B, T, S = at.rows, at.length, at.seen
    _, K, E = k.shape
    k = at.padded(k).transpose(1, 2)  # (B, K, T, E)
    v = at.padded(v).transpose(1, 2)
    if past is not None:
        k = append(past[0], k, S)  # (B, K, S + spare room, E)
        v = append(past[1], v, S)

    # R query heads share each key head. The usual way is to copy the keys and values R times.
    # Treating the R heads as R times as many queries needs no copy.
    q = at.padded(q).view(B, T, K, -1, E)
    q = q.transpose(1, 2).reshape(B, K, -1, E)  # (B, K, T * R, E)
    seen_k = k[:, :, :S]
    seen_v = v[:, :, :S]
    if q.is_cpu and T > 2 * STAIR:
        y = in_stairs(q, seen_k, seen_v, at)
    else:
        y = F.scaled_dot_product_attention(q, seen_k, seen_v, attn_mask=at.bias)
    y = y.unflatten(2, (T, -1))  # (B, K, T, R, E)
    y = y.transpose(1, 2).reshape(B, T, -1)  # (B, T, K * R * E)
    return at.packed(y), k, v


def in_stairs(q: Tensor, k: Tensor, v: Tensor, at: Layout) -> Tensor:
    """The CPU's kernel computes every score, masked or not. So early queries get no late keys."""
    R = q.size(2) // at.length
    cached = at.seen - at.length
    # The one stair that may be short comes first, where it has the fewest keys.
    ends = list(reversed(range(at.length, 0, -STAIR)))
    sizes = [min(end, STAIR) * R for end in ends]
    each_q = q.split(sizes, dim=2)
    each_bias = at.bias.split(sizes, dim=2)

    ys = []
    for end, stair_q, bias in zip(ends, each_q, each_bias, strict=True):
        seen = cached + end
        seen_k = k[:, :, :seen]
        seen_v = v[:, :, :seen]
        ys.append(F.scaled_dot_product_attention(stair_q, seen_k, seen_v, bias[..., :seen]))
    return torch.cat(ys, dim=2)


def layout(
    mask: Tensor,
    length: int,
    padding: bool,
    frequencies: Tensor,
    dtype: torch.dtype,
    queries_per_key: int,
) -> Layout:
    """The layout of the last `length` tokens of `mask` (B, S)."""
    B, S = mask.shape
    positions = mask.cumsum(dim=1) - 1  # padding takes up no position
    positions = positions[:, -length:].flatten()
    real = None
    if padding:
        real = places_of_real_tokens(mask[:, -length:])
        positions = positions[real]
    cos, sin = rope.cos_and_sin(positions, frequencies)
    bias = causal_bias(mask, length, dtype, queries_per_key)
    return Layout(B, length, S, real, cos, sin, bias)


def places_of_real_tokens(mask: Tensor) -> Tensor:
    return mask.flatten().nonzero()[:, 0]


def causal_bias(mask: Tensor, T: int, dtype: torch.dtype, R: int) -> Tensor:
    """What attention adds to its scores, for the last T tokens of `mask`: (B, 1, T * R, S)."""
    B, S = mask.shape
    key = torch.arange(S, device=mask.device)  # (S,)
    query = key[S - T :, None]  # (T, 1)

    # A query sees the real tokens before it. It also sees itself, even if it is padding: a softmax
    # over nothing would be NaN.
    visible = (mask[:, None] & (key < query)) | (key == query)  # (B, T, S)

    aligned = math.ceil(S / ALIGNMENT) * ALIGNMENT
    bias = torch.zeros(B, T, R, aligned, dtype=dtype, device=mask.device)
    bias[..., :S].masked_fill_(~visible[:, :, None], -math.inf)
    return bias.view(B, 1, T * R, aligned)[..., :S]


def prompts_then_replies(prompts: Layout, owners: Tensor, replies: Layout) -> Layout:
    """One layout for a packed list of the prompts' tokens and then the replies'."""
    cos = torch.cat([prompts.cos, replies.cos])
    sin = torch.cat([prompts.sin, replies.sin])
    return replace(replies, cos=cos, sin=sin, prompts=(prompts, owners))
