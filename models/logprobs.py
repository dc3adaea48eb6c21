"""From hidden states to log-probabilities and entropies, without ever holding all logits.

Shapes: N tokens, D hidden width, V vocabulary.
"""

import functools
from collections.abc import Callable, Sequence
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


@compiled
def entropy_of(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """-sum of p log p over the vocabulary, in nats: (N, V) -> (N,). The targets have no say."""
    logp = (logits.float() / temperature).log_softmax(dim=-1)
    return -(logp.exp() * logp).sum(dim=-1)


def per_token(
    model: Any,
    hidden: Tensor,  # (N, D)
    targets: Tensor,  # (N,)
    temperature: float,
    measures: Sequence[Callable[[Tensor, Tensor, float], Tensor]],  # such as `target_logprobs`
) -> Tensor:
    """measure(model.head(hidden), targets, temperature) for each measure, in far less memory.

    For 8 x 1,024 tokens and a vocabulary of 150,000, the logits alone would take 5 GB. So take a
    chunk of tokens at a time, and keep no chunk's logits for the backward pass. (N, measures)
    """
    head = model.head_for_chunks()

    def plain(hidden: Tensor, targets: Tensor) -> Tensor:
        logits = head(hidden)
        return torch.stack([measure(logits, targets, temperature) for measure in measures], dim=1)

    def with_slope(hidden: Tensor, targets: Tensor) -> Tensor:
        # With a frozen head, a token's value depends on its own hidden state alone. So take that
        # gradient now, and return the tangent line: it has the same value and the same gradient.
        point = hidden.detach().requires_grad_()
        logits = head(point)
        tangents = []
        for measure in measures:
            value = measure(logits, targets, temperature)
            is_last = measure is measures[-1]
            [of_logits] = torch.autograd.grad(value.sum(), logits)
            [slope] = torch.autograd.grad(logits, point, of_logits, retain_graph=not is_last)
            tangents.append(value.detach() + ((hidden - hidden.detach()) * slope).sum(dim=1))
        return torch.stack(tangents, dim=1)

    # If the head is trained too, the backward pass computes each chunk's logits again.
    one_chunk: Any = functools.partial(recomputed, plain)
    head_is_frozen = not head(hidden[:0].detach()).requires_grad
    if hidden.requires_grad and head_is_frozen:
        one_chunk = with_slope

    size = tokens_in_a_chunk(model)
    return torch.cat(list(map(one_chunk, hidden.split(size), targets.split(size))))
