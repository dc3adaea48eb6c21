"""From hidden states to the log-probabilities of given tokens, without ever holding all logits.

Shapes: N tokens, D hidden width, V vocabulary.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .fast_path import compiled
from .memory import recomputed
from .sizes import tokens_in_a_chunk


@compiled
def target_logprobs(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """log softmax(logits / temperature)[target]: (N, V) and (N,) -> (N,)."""
    logits = logits.float()  # bfloat16 is too coarse for a softmax
    if temperature != 1:
        logits = logits / temperature
    return -F.cross_entropy(logits, targets, reduction="none")


def chunked_logprobs(model: Any, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """target_logprobs(model.head(hidden), targets, temperature), in far less memory.

    For 8 x 1,024 tokens and a vocabulary of 150,000, the logits alone would take 5 GB. So take a
    chunk of tokens at a time, and keep no chunk's logits for the backward pass.
    """
    head = model.head_for_chunks()

    def plain(hidden: Tensor, targets: Tensor) -> Tensor:
        return target_logprobs(head(hidden), targets, temperature)

    def with_slope(hidden: Tensor, targets: Tensor) -> Tensor:
        # With a frozen head, a log p depends on its own hidden state alone. So take that gradient
        # now, and return the tangent line: it has the same value and the same gradient.
        point = hidden.detach().requires_grad_()
        logp = plain(point, targets)
        [slope] = torch.autograd.grad(logp.sum(), point)
        return logp.detach() + ((hidden - hidden.detach()) * slope).sum(dim=1)

    # If the head is trained too, the backward pass computes each chunk's logits again.
    one_chunk: Any = functools.partial(recomputed, plain)
    head_is_frozen = not head(hidden[:0].detach()).requires_grad
    if hidden.requires_grad and head_is_frozen:
        one_chunk = with_slope

    size = tokens_in_a_chunk(model)
    return torch.cat(list(map(one_chunk, hidden.split(size), targets.split(size))))
