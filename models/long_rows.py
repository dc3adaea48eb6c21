"""Attention over long rows, with no mask and no padding. Skip this file on a first reading.

A mask has an entry for every query and key: 576 MB for one row of 12,000 tokens. On a GPU it also
rules out FlashAttention. But a row's tokens lie side by side in the packed list, so each row can
be sliced out and given to the causal kernel, whose memory is linear in the length. That is one
call for each row, which is why short rows keep the mask of packing.py.

Shapes: T tokens of one row, S of its prompt, K key/value heads, R query heads for each of those,
E head width.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from models import rope
from models.cache import KeysValues
from models.packing import Layout, places_of_real_tokens


@dataclass
class LongLayout(Layout):
    """The packed list holds the prompts one after another, and then the replies, if any."""

    prompt_lengths: list[int] = field(default_factory=list)
    reply_lengths: list[int] = field(default_factory=list)
    owners: list[int] = field(default_factory=list)  # the prompt that each reply continues

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, past: KeysValues | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        lengths = self.prompt_lengths + self.reply_lengths
        rows = list(zip(q.split(lengths), k.split(lengths), v.split(lengths), strict=True))
        prompts = rows[: len(self.prompt_lengths)]
        replies = rows[len(self.prompt_lengths) :]

        # A row can be empty: a reply of one token feeds none in.
        ys = [attend_prompt(*prompt) for prompt in prompts if len(prompt[0])]
        for reply, owner in zip(replies, self.owners, strict=True):
            if len(reply[0]):
                _, prompt_k, prompt_v = prompts[owner]
                ys.append(attend_reply(*reply, prompt_k, prompt_v))
        y = torch.cat(ys)

        if replies:  # this is the loss, which needs no cache
            return y, k.new_empty(0), v.new_empty(0)
        keys = self.padded(k).transpose(1, 2)  # (rows, K, T, E)
        values = self.padded(v).transpose(1, 2)
        return y, keys, values


def layout(mask: Tensor, frequencies: Tensor, dtype: torch.dtype) -> LongLayout:
    """For rows that continue nothing, as when the sampler reads its prompts."""
    at = without_mask(mask, positions_in(mask)[mask], frequencies, dtype)
    at.prompt_lengths = mask.sum(dim=1).tolist()
    return at


def prompts_then_replies(
    prompt_mask: Tensor, owners: Tensor, reply_mask: Tensor, frequencies: Tensor, dtype: torch.dtype
) -> LongLayout:
    """For the loss. As in packing.py, the rows that `padded` and `packed` see are the replies."""
    prompt_lengths = prompt_mask.sum(dim=1)
    prompt_positions = positions_in(prompt_mask)
    reply_positions = positions_in(reply_mask) + prompt_lengths[owners, None]
    positions = torch.cat([prompt_positions[prompt_mask], reply_positions[reply_mask]])

    at = without_mask(reply_mask, positions, frequencies, dtype)
    at.prompt_lengths = prompt_lengths.tolist()
    at.reply_lengths = reply_mask.sum(dim=1).tolist()
    at.owners = owners.tolist()
    return at


def positions_in(mask: Tensor) -> Tensor:
    return mask.cumsum(dim=1) - 1  # padding takes up no position


def without_mask(
    mask: Tensor, positions: Tensor, frequencies: Tensor, dtype: torch.dtype
) -> LongLayout:
    rows, length = mask.shape
    real = None if mask.all() else places_of_real_tokens(mask)
    cos, sin = rope.cos_and_sin(positions, frequencies)
    no_bias = cos.new_empty(0, dtype=dtype)
    return LongLayout(rows, length, length, real, cos, sin, no_bias)


# --------------------------------------------------------------------------------------------------
# One row. Queries are (T, K * R, E), keys and values (T, K, E), and the result (T, K * R * E).


def attend_prompt(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = by_head(q, k, v)
    return by_token(F.scaled_dot_product_attention(q, k, v, is_causal=True))


def attend_reply(q: Tensor, k: Tensor, v: Tensor, prompt_k: Tensor, prompt_v: Tensor) -> Tensor:
    """A reply's tokens see all of their prompt, and the reply up to themselves."""
    if q.is_cpu:
        return by_token(InTwoParts.apply(*by_head(q, k, v, prompt_k, prompt_v)))

    # is_causal would line the first query up with the first key. This lines up the last ones, and
    # is no real mask: it picks the same kernel. It is imported here because that takes a second.
    from torch.nn.attention.bias import causal_lower_right

    keys = torch.cat([prompt_k, k])
    values = torch.cat([prompt_v, v])
    causal = causal_lower_right(len(q), len(keys))
    q, keys, values = by_head(q, keys, values)
    return by_token(F.scaled_dot_product_attention(q, keys, values, attn_mask=causal))


def by_head(q: Tensor, *keys_and_values: Tensor) -> list[Tensor]:
    """Each as (K, R, tokens, E). The R query heads of a key head read it through one view."""
    K = keys_and_values[0].size(1)
    q = q.unflatten(1, (K, -1)).permute(1, 2, 0, 3)
    R = q.size(1)
    once = [x.transpose(0, 1)[:, None] for x in keys_and_values]  # (K, 1, tokens, E)
    return [q] + [x.expand(K, R, -1, -1) for x in once]


def by_token(y: Tensor) -> Tensor:
    """(K, R, T, E) -> (T, K * R * E)"""
    return y.permute(2, 0, 1, 3).flatten(1)


class InTwoParts(torch.autograd.Function):
    """`attend_reply` on a CPU, where causal_lower_right would build a real mask.

    Attend to the prompt (all of it) and to the reply (causally) apart. Each part is a weighted
    average, and the kernel also returns the log of its total weight, log sum exp(scores). The
    average over both parts is the two averages, mixed in proportion to those weights.
    """

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, prompt_k: Tensor, prompt_v: Tensor
    ) -> Tensor:
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        prompt_y, prompt_log_weight = kernel(q, prompt_k, prompt_v, 0.0, False)
        own_y, own_log_weight = kernel(q, k, v, 0.0, True)  # no dropout; causal

        log_weight = torch.logaddexp(prompt_log_weight, own_log_weight)  # (K, R, T)
        own_share = (own_log_weight - log_weight).exp()[..., None]
        y = torch.lerp(prompt_y.float(), own_y.float(), own_share).to(q.dtype)
        ctx.save_for_backward(q, k, v, prompt_k, prompt_v, y, log_weight)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, ...]:
        # The kernel's backward pass rebuilds each probability as exp(score - log_weight). Given the
        # result and the weight of the whole, it yields each part's true share of the gradient.
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        q, k, v, prompt_k, prompt_v, y, log_weight = ctx.saved_tensors
        dq, dprompt_k, dprompt_v = kernel(dy, q, prompt_k, prompt_v, y, log_weight, 0.0, False)
        own_dq, dk, dv = kernel(dy, q, k, v, y, log_weight, 0.0, True)
        return dq + own_dq, dk, dv, dprompt_k, dprompt_v
