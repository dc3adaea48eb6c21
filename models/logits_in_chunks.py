"""Log-probabilities without ever holding all the logits. Skip this file on a first reading.

`token_logprobs` in prefix.py has the plain version. Taking a chunk of tokens at a time is not
enough to save memory, because autograd would keep every chunk's softmax for the backward pass.
Here are three ways to keep none.

Shapes: N tokens, D hidden width, V vocabulary.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from models import matmul

Head = Callable[[Tensor], Tensor]  # hidden states (N, D) -> logits (N, V)
WORDS_IN_SLAB = 1024


def logprobs(head: Head, hidden: Tensor, targets: Tensor, chunk_size: int) -> Tensor:
    """log softmax(head(hidden))[target]: (N, D) and (N,) -> (N,)."""
    # Run the head on no tokens at all, to learn whether its weights are being trained.
    head_is_frozen = hidden.requires_grad and not head(hidden[:0].detach()).requires_grad
    one_chunk = with_slope if head_is_frozen else recomputed
    chunks = zip(hidden.split(chunk_size), targets.split(chunk_size), strict=True)
    return torch.cat([one_chunk(head, *chunk) for chunk in chunks])


def recomputed(head: Head, hidden: Tensor, targets: Tensor) -> Tensor:
    """Forget the logits, and compute them again in the backward pass."""

    def plain(hidden: Tensor) -> Tensor:
        return head(hidden).log_softmax(dim=-1).gather(1, targets[:, None])[:, 0]

    return checkpoint(plain, hidden, use_reentrant=False)


def with_slope(head: Head, hidden: Tensor, targets: Tensor) -> Tensor:
    """For a frozen head, as under LoRA: take the gradient now, while the logits are at hand.

    A token's log-probability depends on its own hidden state alone. So its gradient is one vector
    of D numbers, which the backward pass only has to scale.
    """
    leaf = hidden.detach().requires_grad_()
    logits = head(leaf)
    table = logits.detach().log_softmax(dim=-1)  # (N, V)
    chosen = (torch.arange(len(hidden), device=hidden.device), targets)
    logp = table[chosen]

    # The gradient of -logp in the logits is p - onehot(target). Build it in the table's memory,
    # and carry it back through the head.
    table.exp_()
    table[chosen] -= 1
    (slope,) = torch.autograd.grad(logits, leaf, table)  # (N, D)

    return with_gradient(logp, hidden, -slope)


def by_slabs(weight: Tensor, hidden: Tensor, targets: Tensor) -> Tensor:
    """For a frozen head of `weight` (V, D) on a CPU: all tokens at once, but a few words at a time.

    A slab's logits stay in the processor's cache, and each weight is read once. With z the logits,

        logp = z[target] - log sum exp(z)
        slope = weight[target] - the mean of the weight's rows under softmax(z)

    Both are sums over the words, so they can be built up slab by slab.
    """
    x = hidden.detach()
    top = x.new_full((len(x), 1), -math.inf)  # the largest logit so far; exp(z - top) is at most 1
    total = torch.zeros_like(top)  # the sum of exp(z - top)
    row_sum = torch.zeros_like(x)  # the sum of exp(z - top) * the word's row
    target_logit = torch.zeros_like(top)

    for start in range(0, len(weight), WORDS_IN_SLAB):
        slab = weight[start : start + WORDS_IN_SLAB]
        if matmul.suits_onednn(x, slab):
            slab = slab.clone()  # a slice may have gaps in memory
            logits = matmul.product(x, slab)
        else:
            logits = x @ slab.T  # (N, words)
        place = targets[:, None] - start
        found = logits.gather(1, place.clamp(0, len(slab) - 1))
        target_logit = torch.where(place >= 0, found, target_logit)  # its own slab writes last

        new_top = torch.maximum(top, logits.amax(dim=1, keepdim=True))
        shrink = (top - new_top).exp()  # the sums so far were measured from the old top
        top = new_top
        shares = logits.sub_(top).exp_()
        total = total * shrink + shares.sum(dim=1, keepdim=True)
        if hidden.requires_grad:
            matmul.add_product(row_sum.mul_(shrink), shares, slab)

    logp = (target_logit - top - total.log())[:, 0]
    if not hidden.requires_grad:
        return logp
    return with_gradient(logp, hidden, weight[targets] - row_sum / total)


def with_gradient(logp: Tensor, hidden: Tensor, slope: Tensor) -> Tensor:
    """`logp` (N,), tied into autograd so that its gradient in `hidden` is `slope` (N, D)."""
    zero = ((hidden - hidden.detach()) * slope).sum(dim=1)  # it changes no value
    return logp + zero
