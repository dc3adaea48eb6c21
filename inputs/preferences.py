"""Rows for the scripts that learn from preferences, and making pairs where a file has none.

    a prompt -> a pool of replies, given or sampled -> their scores -> (chosen, rejected, weight)

Pairs are made once, before the first step, by the starting model. The run folder keeps them, in a
form that `data=` can read too. Which replies of a pool to pair is the script's choice.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from plainloop.common import Record, averages, batches, gather, pass_at_k, shard, standard_errors
from plainloop.inputs import batching
from plainloop.inputs.cache import Table
from plainloop.inputs.chat_messages import template_columns
from plainloop.inputs.column_layouts import Layouts, in_form
from plainloop.inputs.dpo_pairs import encode_pair
from plainloop.inputs.encoding import Encoder
from plainloop.inputs.file_formats import read_rows
from plainloop.inputs.pair_layouts import pair_layout, preference_layout
from plainloop.inputs.rewards import Rewards
from plainloop.inputs.row import Row
from plainloop.inputs.splits import Data, prompt_key
from plainloop.models import disk
from plainloop.models.decoder import LM
from plainloop.models.key_types import Count, NonNegative, Sampling, Shaping, Share
from plainloop.models.messages import UserError, progress, say, warn
from plainloop.models.ranks import rank
from plainloop.models.sampler import Completion
from plainloop.plumbing.folder import SCRIPT, UNKNOWN, code_of

Pool = Sequence[Record]  # one prompt's replies: {"completion": text, "reward": number or None}
Picks = list[tuple[int, int, float]]  # (index of the chosen text, of the rejected text, weight)

PAIR_FILES = {"training": "pairs.jsonl", "held-out": "eval_pairs.jsonl"}


@dataclass
class PairKeys:
    """More keys, for the scripts that learn from preferences."""

    # tokens of prompt plus reply; a longer reply is cut. null, a real model's default: its context
    max_length: Shaping[Count | None] = 1024
    pool_size: Sampling[Count] = 16  # replies sampled for a prompt that comes with none
    max_new_tokens: Shaping[Sampling[Count]] = 128  # the most tokens in a sampled reply
    temperature: Sampling[NonNegative] = 1.0  # for sampling; 0 is greedy
    # sample only from the likeliest tokens that hold this much probability
    top_p: Sampling[Share] = 1.0
    # for held-out samples; null: `temperature`
    eval_temperature: Sampling[NonNegative | None] = None

    has_fixed_rows = True


def best_against_worst(rewards: list[float]) -> tuple[int, int]:
    """The usual way to make a pair from scores: the places of the highest and of the lowest."""
    return rewards.index(max(rewards)), rewards.index(min(rewards))


def one_pair(texts: list[str], rewards: list[float]) -> Picks:
    return [(*best_against_worst(rewards), 1.0)]


def by_prompt(rows: Sequence[Row]) -> list[list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[prompt_key(row)].append(row)
    return list(groups.values())


def own_replies(row: Row) -> list[Any]:
    named = [row[name] for name in ("chosen", "rejected", "completion") if row.first(name)]
    return row.get("responses") or named[:2]


def needs_scoring(row: Row) -> bool:
    return not row.replies and not row.dropped and not row.get("scores")


def weights_of(rows: Table) -> torch.Tensor:
    """The pairs' weights, scaled to a mean of 1 so that the loss keeps its size: (rows,)."""
    if all(row.get("weight") is None for row, _ in rows.kinds()):
        return torch.ones(len(rows))
    # Scale once, over the data set. Scaled within each batch, a batch of one would always weigh 1.
    weights = torch.tensor([row["weight"] for row in rows], dtype=torch.float64)
    if not weights.any():
        raise UserError("every pair's weight is 0")
    return (weights / weights.mean()).float()


class Preferences:
    """All that the config names, but the model. It is read first, so that mistakes show at once."""

    def __init__(self, cfg: Any, layouts: Layouts = preference_layout) -> None:
        self.cfg = cfg
        self.encoder = encoder = Encoder(cfg)
        identity = encoder.tokenizer.identity
        self.data = data = Data(cfg, encoder.task, layouts, self.encode, self.ask, identity)
        self.rewards = Rewards(cfg, encoder.task, data, scores=needs_scoring)
        data.check_columns(self.rewards.columns_read)

        # The held-out prompts, each once, if there is a reward to judge new replies to them.
        self.prompts = data.held_out if cfg.mode == "sample" else []
        if self.rewards.parts:
            self.prompts = [group[0] for group in by_prompt(data.held_out) if not group[0].replies]

        # A function with no source always counts as changed, which proves nothing.
        unknown = {name for name, code in code_of(cfg).items() if code.startswith(UNKNOWN)}
        edited = set(cfg.run_folder.changed_code()) - unknown - {SCRIPT}
        if edited and cfg.mode == "train" and (cfg.folder / PAIR_FILES["training"]).exists():
            raise UserError(
                f"{min(edited)} has changed, but the pairs in {cfg.out_dir} were made by the old "
                "code. Undo that, or change out_dir"
            )

    def ask(self, row: Row) -> None:
        """For mode=sample. A reward model scores the replies that a row has, and needs no room."""
        if not (self.cfg.gives_scores and own_replies(row)):
            self.encoder.problem(row)

    def encode(self, row: Row) -> None:
        if row.form == "pair":
            encode_pair(self.encoder, row)
        elif row.form == "labelled":  # kto.py's
            self.encoder.finished(row, [row["completion"]])
        elif not row.get("scores"):
            self.encoder.problem(row)

    def pairs(self, split: str, model: Any, pick: Callable[..., Picks] = one_pair) -> Table:
        """The "training" or "held-out" rows with their replies, which `model` may have to write."""
        cfg = self.cfg
        is_training = split == "training"
        rows = self.data.train if is_training else Table.of(self.data.held_out, prompt_key)
        if cfg.mode != "train" and (is_training or cfg.mode != "eval"):
            return rows[:0]
        if rows and not rows[0].replies:
            is_from_file = is_training and rows[0].form == "responses"
            made = self.kept_or_made(split, rows, model, pick)
            rows = Table.of([self.data.finish(row, self.encode) for row in made], prompt_key)
            self.data.count(f"{split} pairs", rows, cfg.max_dropped if is_from_file else 1)
            rows = rows.usable()
        if is_training:
            self.encoder.show(rows)
        return rows

    def kept_or_made(
        self, split: str, rows: Table, model: LM, pick: Callable[..., Picks]
    ) -> list[Row]:
        cfg = self.cfg
        folder = cfg.run_folder
        path = folder / PAIR_FILES[split]
        is_same_run = folder.has_run() and not folder.changed_keys() + folder.changed_code()
        # No rank may look while another writes it.
        if all(gather([path.exists()])) and (cfg.mode == "train" or is_same_run):
            return in_form(list(read_rows(path)), pair_layout)

        say(f"making {split} pairs")
        if rows[0].form == "responses":
            groups = by_prompt(rows)  # one prompt's responses may be spread over several rows
            prompts = [group[0] for group in groups]
            mine = progress(shard(len(groups)), "scoring")
            pools = gather([self.given_pool(groups[n]) for n in mine])
        else:
            prompts = list(rows)
            pools = self.sample_pools(cfg, model, prompts, split)
        of_each = [pair_up(row, pool, pick) for row, pool in zip(prompts, pools, strict=True)]
        pairs = [pair for own in of_each for pair in own]
        if not pairs and split == "training":
            raise UserError(
                "no pairs, so no signal: every prompt's rewards were tied, "
                "or all on one side of quality_gate"
            )
        alone = sum(len(pool) < 2 for pool in pools)
        if split == "training" and alone > cfg.max_dropped * len(pools):
            raise UserError(
                f"{alone} of {len(pools)} prompts have only one reply, and so no pair. "
                "Raise max_dropped, or label the replies for kto.py"
            )
        if lost := of_each.count([]):
            warn(f"{lost} of {len(pools)} {split} prompts gave no pair")
        if pairs and cfg.mode == "train" and rank() == 0:
            disk.write_lines(path, pairs)
        return pairs

    def given_pool(self, group: list[Row]) -> Pool:
        """A pool of the user's own responses, from all the rows that have one prompt."""
        texts = [text for row in group for text in row["responses"]]
        scores = [{"reward": score} for row in group for score in row["scores"] or []]
        if not scores:  # the file has none, so ask `rewards`
            rows = [row for row in group for _ in row["responses"]]
            encode = self.encoder.tokenizer.encode
            replies = [Completion(encode(text), [], [], text, True) for text in texts]
            scores = self.rewards.score_text(rows, replies)
        scored = zip(texts, scores, strict=True)
        return [{"completion": text} | score for text, score in scored if text.strip()]

    def sample_pools(
        self, cfg: Any, model: LM, prompts: list[Row], purpose: str, reference: LM | None = None
    ) -> list[Pool]:
        """Sample and score N replies to each prompt. Reply i answers prompt i // N.

        Given a `reference`, each reply also gets its log p - log p_ref.
        """
        N = cfg.pool_size
        rows = [row for row in prompts for _ in range(N)]
        mine = shard(len(rows), together=N)
        tokenizer = self.encoder.tokenizer
        replies = batching.sample_replies(cfg, model, tokenizer, rows, mine, (purpose,))
        records = []
        size = max(cfg.sample_batch // N, 1) * N  # a reward gets a few whole pools at a time
        for numbers, own in zip(batches(mine, size), batches(replies, size), strict=True):
            asked = [rows[i] for i in numbers]
            scores = self.rewards.score_text(asked, own, groups=[i // N for i in numbers])
            for row, reply, score in zip(asked, own, scores, strict=True):
                record = {"prompt": row["prompt"], "completion": reply.text, "ids": reply.ids}
                records.append(record | score)
        if reference is not None:
            distances = batching.sequence_kl(cfg, model, reference, replies, cfg.temperature)
            for record, distance in zip(records, distances, strict=True):
                record["sequence_kl"] = distance
        return batches(gather(records), N)

    def sample(self, model: LM, reference: LM | None = None) -> list[Record]:
        """New replies to the held-out prompts, always with the same random numbers."""
        cfg = self.cfg
        if cfg.eval_temperature is not None:  # at 0 a prompt has only one reply
            pool_size = cfg.pool_size if cfg.eval_temperature else 1
            cfg = replace(cfg, temperature=cfg.eval_temperature, pool_size=pool_size)
        if cfg.mode == "sample" and (cfg.prompt or not cfg.eval_data):  # a few, to look at
            cfg = replace(cfg, pool_size=min(cfg.pool_size, 4))
        pools = self.sample_pools(cfg, model, self.prompts, "eval", reference)
        samples = [reply for pool in pools for reply in pool]
        for one in samples:
            del one["ids"]
        return samples

    def judge(self, model: LM, reference: LM) -> tuple[Record, list[Record]]:
        """A model can rank replies well and still write badly. How good are its new ones?"""
        samples = self.sample(model, reference)
        N = len(samples) // len(self.prompts)
        figures = [{"quality": one["reward"], "sequence_kl": one["sequence_kl"]} for one in samples]
        metrics = averages(figures) | standard_errors(figures, N, ["quality"])
        return metrics | pass_at_k(samples, N), samples

    def as_text(self, row: Row) -> Record:
        """A pair as the model saw it: after the chat template and any cut."""
        decode = self.encoder.tokenizer.decode
        prompt, chosen, rejected = map(decode, [row.prompt_ids, *row.replies])
        return {"prompt": prompt, "chosen": chosen, "rejected": rejected}

    def ranking(self, rows: Table, records: list[Record]) -> tuple[Record, list[Record]]:
        """From this rank's records of its share of the pairs to (metrics, every pair's record)."""
        ranked = [self.as_text(row) | one for row, one in zip(rows, gather(records), strict=True)]
        return averages(ranked) | standard_errors(ranked, 1, ["preference_accuracy"]), ranked


def pair_up(row: Row, pool: Pool, pick: Callable[..., Picks]) -> list[Row]:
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
