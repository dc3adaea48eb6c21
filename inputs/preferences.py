"""Making pairs where a file has none, and judging a model's new replies to held-out prompts.

    a prompt -> a pool of replies, given or sampled -> their scores -> (chosen, rejected, weight)

Which replies of a pool to pair is the script's choice.
"""

import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from plainloop import common
from plainloop.common import (
    Example,
    Picks,
    Record,
    averages,
    batches,
    gather,
    pass_at_k,
    shard,
    standard_errors,
)
from plainloop.inputs.cache import Table
from plainloop.inputs.chat_messages import as_messages, template_columns
from plainloop.inputs.examples import OnDemand, as_example
from plainloop.inputs.rewards import Rewards
from plainloop.inputs.row import Row
from plainloop.models import batching
from plainloop.models.decoder import LM
from plainloop.models.key_types import Count, NonNegative, Sampling, Shaping, Share
from plainloop.models.messages import UserError, progress
from plainloop.models.sampler import Completion
from plainloop.models.tokenizer import Tokenizer

Pool = Sequence[Record]  # one prompt's replies: {"completion": text, "reward": number or None}
Pick = Callable[[list[str], list[float]], Picks]  # (a pool's texts, their rewards) -> its pairs


@dataclass
class PoolKeys(common.LanguageKeys):
    """The keys for sampling a pool of replies to a prompt that comes with none."""

    pool_size: Sampling[Count] = 16  # replies sampled for a prompt that comes with none
    max_new_tokens: Shaping[Sampling[Count]] = 128  # the most tokens in a sampled reply
    temperature: Sampling[NonNegative] = 1.0  # for sampling; 0 is greedy
    # sample only from the likeliest tokens that hold this much probability
    top_p: Sampling[Share] = 1.0
    # for held-out samples; null: `temperature`
    eval_temperature: Sampling[NonNegative | None] = None


def pool_key(row: Row) -> str:
    """The same for a prompt as text and as a message, and once it has been through pairs.jsonl."""
    return json.dumps(as_messages(row.get("prompt") or []), sort_keys=True)


def by_prompt(rows: Sequence[Row]) -> list[list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[pool_key(row)].append(row)
    return list(groups.values())


def own_replies(row: Row) -> list[Any]:
    named = [row[name] for name in ("chosen", "rejected", "completion") if row.first(name)]
    return row.get("responses") or named[:2]


def needs_scoring(row: Row) -> bool:
    return not row.replies and not row.dropped and not row.get("scores")


def refuse_mixed(key: str, rows: Sequence[Row]) -> None:
    """The sources of one key must take the same way to pairs, and all have weights or none."""
    contents = {row.source: contents_of(row, key == "data") for row in rows}
    for one, other in itertools.pairwise(contents):
        if contents[one] != contents[other]:
            raise UserError(
                f"{key}: {one} has {contents[one]}, but {other} has {contents[other]}, and this "
                "script cannot mix those. Give both the same columns, or use them in separate runs"
            )


def contents_of(row: Row, weights_count: bool) -> str:
    if row.replies:
        is_weighted = weights_count and row.get("weight") is not None
        return "preferences with a weight" if is_weighted else "preferences"
    if row.form == "responses":
        return "replies with scores" if row["scores"] else "replies with no scores"
    return "prompts alone"


def weighted_examples(rows: Table) -> Sequence[Example]:
    """The rows, with their weights scaled to a mean of 1 so that the loss keeps its size."""
    if all(row.get("weight") is None for row, _ in rows.kinds()):
        return OnDemand(len(rows), lambda i: as_example(rows[i]))
    # Scale once, over the dataset. Scaled within each batch, a batch of one would always weigh 1.
    weights = torch.tensor([row["weight"] for row in rows], dtype=torch.float64)
    if not weights.any():
        raise UserError("every pair's weight is 0")
    weights /= weights.mean()
    return OnDemand(len(rows), lambda i: as_example(rows[i], weights[i].item()))


@dataclass
class Pools:
    """Where a prompt's scored replies come from."""

    keys: PoolKeys
    tokenizer: Tokenizer
    rewards: Rewards

    def for_pairs(self, rows: Table, model: LM, purpose: str) -> tuple[list[Row], list[Pool]]:
        """(prompts, a pool for each): the rows' own responses, or else the model's."""
        if rows[0].form != "responses":
            prompts = list(rows)
            keys = self.keys
            return prompts, self.sampled(model, prompts, purpose, keys.pool_size, keys.temperature)
        groups = by_prompt(rows)  # one prompt's responses may be spread over several rows
        mine = progress(shard(len(groups)), "scoring")
        return [group[0] for group in groups], gather([self.given(groups[n]) for n in mine])

    def given(self, group: list[Row]) -> Pool:
        """A pool of the user's own responses, from all the rows that have one prompt."""
        texts = [text for row in group for text in row["responses"]]
        scores = [{"reward": score} for row in group for score in row["scores"] or []]
        if not scores:  # the file has none, so ask `rewards`
            rows = [row for row in group for _ in row["responses"]]
            encode = self.tokenizer.encode
            replies = [Completion(encode(text), [], [], text, True) for text in texts]
            scores = self.rewards.score_text(rows, replies)
        scored = zip(texts, scores, strict=True)
        return [{"completion": text} | score for text, score in scored if text.strip()]

    def sampled(
        self,
        model: LM,
        prompts: Sequence[Row],
        purpose: str,
        N: int,
        temperature: float,
        reference: LM | None = None,  # with one, each reply also gets its log p - log p_ref
    ) -> list[Pool]:
        """Sample and score N replies to each prompt. Reply i answers prompt i // N."""
        keys = self.keys
        mine = {i: as_example(prompts[i // N]) for i in shard(len(prompts) * N, together=N)}
        write = common.writer(
            model, self.tokenizer, keys.max_new_tokens, temperature=temperature, top_p=keys.top_p
        )
        replies = common.sample(keys, model, write, mine, (purpose,))

        records = []
        size = max(keys.sample_batch // N, 1) * N  # a reward gets a few whole pools at a time
        for numbers in batches(list(mine), size):
            asked = [mine[i] for i in numbers]
            own = [replies[i] for i in numbers]
            scores = self.rewards(asked, own, [i // N for i in numbers], 0)
            for example, reply, score in zip(asked, own, scores, strict=True):
                prompt = example.columns["prompt"]
                records.append(
                    {"prompt": prompt, "completion": reply.text, "ids": reply.ids} | score
                )
        if reference is not None:
            completions = list(replies.values())
            distances = batching.sequence_kl(keys, model, reference, completions, temperature)
            for record, distance in zip(records, distances, strict=True):
                record["sequence_kl"] = distance
        return batches(gather(records), N)

    def held_out(
        self, model: LM, prompts: Sequence[Row], N: int, reference: LM | None = None
    ) -> list[Pool]:
        """N new replies to each held-out prompt, always with the same random numbers."""
        temperature = self.keys.temperature
        if self.keys.eval_temperature is not None:
            temperature = self.keys.eval_temperature
            N = N if temperature > 0 else 1  # at 0 a prompt has only one reply
        pools = self.sampled(model, prompts, "eval", N, temperature, reference)
        for pool in pools:
            for reply in pool:
                del reply["ids"]
        return pools

    def judge(self, prompts: Sequence[Row], model: LM, reference: LM) -> tuple[Record, list[Pool]]:
        """A model can rank replies well and still write badly. How good are its new ones?"""
        pools = self.held_out(model, prompts, self.keys.pool_size, reference)
        N = len(pools[0])
        samples = [reply for pool in pools for reply in pool]
        figures = [{"quality": one["reward"], "sequence_kl": one["sequence_kl"]} for one in samples]
        metrics = averages(figures) | standard_errors(figures, N, ["quality"])
        return metrics | pass_at_k(samples, N), pools


def pair_up(row: Row, pool: Pool, pick: Pick) -> list[Row]:
    scored = [reply for reply in pool if reply["reward"] is not None]
    texts = [reply["completion"] for reply in scored]
    rewards = [reply["reward"] for reply in scored]
    if len(set(rewards)) < 2:
        return []  # no reply is better than another
    pairs = []
    for chosen, rejected, weight in pick(texts, rewards):
        columns = {
            "prompt": row["prompt"],
            "chosen": texts[chosen],
            "rejected": texts[rejected],
            "weight": weight,
            # Train on the very tokens that were sampled: their text may encode differently.
            "chosen_ids": scored[chosen].get("ids"),
            "rejected_ids": scored[rejected].get("ids"),
        }
        pairs.append(Row(columns | template_columns(row), row.where))
        pairs[-1].form = "pair"
    return pairs
