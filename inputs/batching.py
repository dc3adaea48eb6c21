"""Encoded rows in batches that fit in memory: to be read by a model, or to be answered by it."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from plainloop.common import batches, rng
from plainloop.inputs.row import Row
from plainloop.models import sampler, sharding
from plainloop.models.decoder import LM
from plainloop.models.rows import micro_batches, pad
from plainloop.models.sampler import Completion
from plainloop.plumbing.messages import progress
from plainloop.plumbing.ranks import gather, shard


def passes(cfg: Any, model: LM, tokens: dict[int, Any]) -> list[list[int]]:
    """Micro-batches. `tokens` has each row's prompt and replies under its number."""
    return micro_batches(model, tokens, cfg.micro_batch, cfg.micro_tokens)


def completion_passes(cfg: Any, model: LM, completions: Sequence[Completion]) -> list[Any]:
    """The completions in order, in lists that fit one pass of `model`."""
    tokens = {i: [one.prompt, one.ids] for i, one in enumerate(completions)}
    return [[completions[i] for i in part] for part in passes(cfg, model, tokens)]


def my_share(cfg: Any, model: LM, rows: Sequence[Row]) -> list[list[int]]:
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


@torch.no_grad()
def all_logprobs(cfg: Any, model: LM, rows: Sequence[Row]) -> Tensor:
    """The same with no gradient. The ranks share the work, and each gets the whole result."""
    computed = []
    for batch in my_batches(cfg, model, rows):
        computed += reply_logprobs(model, [rows[i] for i in batch]).tolist()
    return torch.tensor(gather(computed))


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


@torch.no_grad()
def sequence_kl(
    cfg: Any, model: LM, reference: LM, completions: Sequence[Completion], temperature: float
) -> list[float]:
    """log p(completion) - log p_ref(completion), for each. It is for the log, not for a loss.

    Averaged over completions that the model sampled, this estimates KL(p || p_ref) in nats for a
    whole completion: how far training has moved the model. Greedy text is scored at temperature 1.
    """
    parts = completion_passes(cfg, model, completions)

    def total_logprobs(scorer: LM) -> Tensor:
        totals = []
        for part in sharding.each_pass(scorer, parts):
            prompts = [one.prompt for one in part]
            logp = scorer.logprobs(prompts, [one.ids for one in part], temperature or 1)
            mask, _ = pad([one.sampled for one in part], scorer.device)
            totals += (logp * mask).sum(dim=1).tolist()
        return torch.tensor(totals)

    return (total_logprobs(model) - total_logprobs(reference)).tolist()
