"""Log-probabilities without ever holding all the logits. Skip this file on a first reading.

`token_logprobs` in prefix.py has the plain version. Taking a chunk of tokens at a time is not
enough to save memory, because autograd would keep every chunk's softmax for the backward pass.
Here are two ways to keep none.

Shapes: N tokens, D hidden width, V vocabulary.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

Head = Callable[[Tensor], Tensor]  # hidden states (N, D) -> logits (N, V)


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

    # `zero` is 0, so this changes no value. But its gradient in `hidden` is the slope.
    zero = ((hidden - leaf.detach()) * slope).sum(dim=1)
    return logp - zero
