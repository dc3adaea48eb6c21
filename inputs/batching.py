"""Encoded rows in batches that fit in memory: to be read by a model, or to be answered by it."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from plainloop.common import batches, gather, rng, shard
from plainloop.inputs.row import Row
from plainloop.models import sampler, sharding
from plainloop.models.decoder import LM
from plainloop.models.messages import progress
from plainloop.models.recovery import retried_if_out_of_memory
from plainloop.models.rows import pad
from plainloop.models.sampler import Completion
from plainloop.models.sizes import micro_batches


def passes(cfg: Any, model: LM, tokens: dict[int, Any]) -> Iterator[list[int]]:
    """Micro-batches. `tokens` has each row's prompt and replies under its number."""
    return micro_batches(model, tokens, cfg.micro_batch, cfg.micro_tokens)


def completion_batches(
    cfg: Any, model: LM, completions: Sequence[Completion]
) -> Iterator[list[int]]:
    """The completions by their places, in lists that fit one pass: see sharding.each_pass."""
    tokens = {i: [one.prompt, one.ids] for i, one in enumerate(completions)}
    return sharding.each_pass(model, passes(cfg, model, tokens))


def completion_logprobs(
    model: LM, completions: Sequence[Completion], batch: list[int], temperature: float
) -> Tensor:
    """log p of the tokens of `batch`: (B, T). T is that of the longest of all the completions."""
    own = [completions[i] for i in batch]
    logp = model.logprobs([one.prompt for one in own], [one.ids for one in own], temperature)
    T = max(len(one.ids) for one in completions)
    return F.pad(logp, (0, T - logp.size(1)))


@retried_if_out_of_memory
@torch.no_grad()
def scored_by(cfg: Any, model: LM, completions: Sequence[Completion], temperature: float) -> Tensor:
    """The same for all the completions, with no gradient: (completions, T)."""
    batches = completion_batches(cfg, model, completions)
    parts = [completion_logprobs(model, completions, batch, temperature) for batch in batches]
    return torch.cat(parts) if parts else torch.zeros(0, 0, device=model.device)


def my_share(cfg: Any, model: LM, rows: Sequence[Row]) -> Iterator[list[int]]:
    """This rank's share of the rows, by their places, in lists that fit one pass of `model`."""
    return passes(cfg, model, {i: [rows[i].prompt_ids, *rows[i].replies] for i in shard(len(rows))})


def my_batches(cfg: Any, model: LM, rows: Sequence[Row]) -> Iterator[list[int]]:
    """The same, for a loop that calls `model.logprobs` once a turn: see sharding.each_pass."""
    return sharding.each_pass(model, my_share(cfg, model, rows))


def reply_logprobs(model: LM, rows: Sequence[Row]) -> Tensor:
    """log p(reply | prompt) of each row's replies: (rows, replies of each)."""
    # The model notices that a pair repeats its prompt, and reads that once.
    prompts = [row.prompt_ids for row in rows for _ in row.replies]
    token_logp = model.logprobs(prompts, [reply for row in rows for reply in row.replies])
    # A reply's probability is the product of its tokens', so its log is their sum. Padding holds 0.
    return token_logp.sum(dim=1).view(len(rows), -1)


def all_logprobs(cfg: Any, model: LM, rows: Sequence[Row]) -> Tensor:
    """The same with no gradient. The ranks share the work, and each gets the whole result."""
    return torch.tensor(gather(my_logprobs(cfg, model, rows)))


@retried_if_out_of_memory
@torch.no_grad()
def my_logprobs(cfg: Any, model: LM, rows: Sequence[Row]) -> list[list[float]]:
    computed = []
    for batch in my_batches(cfg, model, rows):
        computed += reply_logprobs(model, [rows[i] for i in batch]).tolist()
    return computed


def sample_replies(
    cfg: Any,
    model: LM,
    tokenizer: Any,
    rows: Sequence[Row],
    numbers: Sequence[int],  # of the rows that this rank is to answer
    purpose: tuple[Any, ...],  # with the seed and a row's number, it decides that row's draws
) -> list[Completion]:
    """A row has a generator of its own, so it gets the same reply on any rank and in any batch."""
    options = {"temperature": cfg.temperature, "top_p": cfg.top_p}
    replies = []
    with sharding.gathered(model):  # this matters only if shard=true
        for batch in progress(batches(numbers, cfg.sample_batch), "sampling"):
            rngs = [rng(cfg.seed, *purpose, i) for i in batch]
            prompts = [rows[i].prompt_ids for i in batch]
            replies += sampler.generate(
                model, tokenizer, prompts, rngs, cfg.max_new_tokens, **options
            )
    return replies


def as_record(row: Row, reply: Completion, scores: dict[str, Any]) -> dict[str, Any]:
    """What the log says of a sampled reply."""
    return {
        "prompt": row["prompt"],
        "completion": reply.text,
        **scores,
        "tokens": sum(reply.sampled),
        "length_capped": not reply.finished,
        "entropy": reply.entropy,
    }


def answer_rows(cfg: Any, model: LM, tokenizer: Any, rows: Sequence[Row]) -> list[dict[str, Any]]:
    """mode=sample: what the model replies to each row's prompt."""
    mine = shard(len(rows))
    replies = sample_replies(cfg, model, tokenizer, rows, mine, ("tokens", 0))
    texts = zip(rows, gather([reply.text for reply in replies]), strict=True)
    return [{"prompt": row["prompt"], "completion": text} for row, text in texts]


def sequence_kl(
    cfg: Any, model: LM, reference: LM, completions: Sequence[Completion], temperature: float
) -> list[float]:
    """log p(completion) - log p_ref(completion), for each. It is for the log, not for a loss.

    Averaged over completions that the model sampled, this estimates KL(p || p_ref) in nats for a
    whole completion: how far training has moved the model. Greedy text is scored at temperature 1.
    """
    logp = scored_by(cfg, model, completions, temperature or 1)
    ref_logp = scored_by(cfg, reference, completions, temperature or 1)
    mask, _ = pad([one.sampled for one in completions], model.device)
    return ((logp - ref_logp) * mask).sum(dim=1).tolist()
