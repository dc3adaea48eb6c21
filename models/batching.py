"""Micro-batches: a step's sequences, cut into forward passes that fit in memory.

Shapes: B rows of a micro-batch, T tokens, D hidden width.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from . import lora, sharding, sizes
from .decoder import LM
from .key_types import Count, Free
from .recovery import retried_if_out_of_memory
from .rows import pad
from .sampler import Completion

Sequences = Sequence[Sequence[int]]  # the token ids of a prompt, and then of each reply to it


@dataclass
class PassKeys:
    """The bounds on one forward pass. They change a result only by rounding."""

    micro_batch: Free[Count] = 1024  # the most rows in one forward pass on each rank
    # the most tokens in one forward pass on each rank; null: as many as are measured to fill 45% of
    # a GPU's spare memory, or 0.9 GiB on a CPU
    micro_tokens: Free[Count | None] = None


def lone_micro_batches(keys: PassKeys, model: LM, rows: Sequence[Sequences]) -> Iterator[list[int]]:
    """The rows by their places, in lists that fit one forward pass that needs no other rank."""
    return sizes.micro_batches(model, dict(enumerate(rows)), keys.micro_batch, keys.micro_tokens)


def micro_batches(keys: PassKeys, model: LM, rows: Sequence[Sequences]) -> Iterator[list[int]]:
    """The same, for a loop that calls `model.logprobs` once a turn: see `sharding.each_pass`."""
    if torch.is_grad_enabled():
        # An adapter's gradients are many and small. Made in mid-pass, between activations that are
        # then freed, they would leave the memory in pieces.
        for weight in lora.adapter_weights(model).values():
            if weight.requires_grad and weight.grad is None:
                weight.grad = torch.zeros_like(weight)
    return sharding.each_pass(model, lone_micro_batches(keys, model, rows))


def completion_batches(
    keys: PassKeys, model: LM, completions: Sequence[Completion]
) -> Iterator[list[int]]:
    return micro_batches(keys, model, [[one.prompt, one.ids] for one in completions])


def completion_logprobs(
    model: LM, completions: Sequence[Completion], places: list[int], temperature: float
) -> Tensor:
    """log p of the tokens of those at `places`: (B, T). T is that of the longest of them all."""
    own = [completions[i] for i in places]
    logp = model.logprobs([one.prompt for one in own], [one.ids for one in own], temperature)
    T = max(len(one.ids) for one in completions)
    return F.pad(logp, (0, T - logp.size(1)))


@retried_if_out_of_memory
@torch.no_grad()
def scored_by(
    keys: PassKeys, model: LM, completions: Sequence[Completion], temperature: float
) -> Tensor:
    """The same for all the completions, with no gradient: (completions, T)."""
    batches = completion_batches(keys, model, completions)
    parts = [completion_logprobs(model, completions, places, temperature) for places in batches]
    return torch.cat(parts) if parts else torch.zeros(0, 0, device=model.device)


def sequence_kl(
    keys: PassKeys, model: LM, reference: LM, completions: Sequence[Completion], temperature: float
) -> list[float]:
    """log p(completion) - log p_ref(completion), for each. It is for the log, not for a loss.

    Averaged over completions that the model sampled, this estimates KL(p || p_ref) in nats for a
    whole completion: how far training has moved the model. Greedy text is scored at temperature 1.
    """
    logp = scored_by(keys, model, completions, temperature or 1)
    ref_logp = scored_by(keys, reference, completions, temperature or 1)
    mask, _ = pad([one.sampled for one in completions], model.device)
    return ((logp - ref_logp) * mask).sum(dim=1).tolist()


def last_hidden_states(model: LM, rows: Sequence[Sequences], pad_id: int) -> Tensor:
    """The hidden state at the last token of each reply: (B, replies, D).

    As in transformers, that is the last token that is not padding. An end token may look like it.
    """
    prompts = [prompt for prompt, *replies in rows for _ in replies]
    every_reply = [list(reply) for _, *replies in rows for reply in replies]
    for reply in every_reply:
        while reply and reply[-1] == pad_id:
            reply.pop()
        reply.append(0)  # `read` gives the state before each token, so this gets the one after all
    ends = torch.tensor(list(map(len, every_reply))).cumsum(dim=0) - 1
    return model.read(prompts, every_reply)[ends].unflatten(0, (len(rows), -1))
