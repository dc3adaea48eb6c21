"""The job of a script that learns from preferences.

If its rows are not pairs yet, the starting model makes the pairs once, before the first step. The
run folder keeps them, in a form that `data=` can read too.
"""

import functools
from dataclasses import dataclass
from typing import Any

from plainloop.common import Record, best_against_worst, gather, writer
from plainloop.inputs.cache import Table
from plainloop.inputs.column_layouts import Layouts, in_form
from plainloop.inputs.dataset import Data, Reader
from plainloop.inputs.dpo_pairs import encode_pair
from plainloop.inputs.file_formats import read_rows
from plainloop.inputs.pair_layouts import pair_layout, preference_layout
from plainloop.inputs.preferences import (
    Pick,
    PoolKeys,
    Pools,
    by_prompt,
    needs_scoring,
    own_replies,
    pair_up,
    pool_key,
    refuse_mixed,
)
from plainloop.inputs.prompt_hashes import prompt_key
from plainloop.inputs.rewards import Rewards
from plainloop.inputs.row import Row
from plainloop.models import disk
from plainloop.models.decoder import LM
from plainloop.models.key_types import Count, NonNegative, Shaping, Training
from plainloop.models.loading import TuningKeys
from plainloop.models.messages import UserError, say, warn
from plainloop.models.ranks import rank
from plainloop.plumbing.language import LanguageJob, LMConfig
from plainloop.plumbing.scoring import Scorer

PAIR_FILES = {"training": "pairs.jsonl", "held-out": "eval_pairs.jsonl"}
A_FEW = 4  # replies to look at, in mode=sample
NO_PAIR = (
    "its prompt gave no pair, since it has only one reply, or its scores are tied or all on one "
    "side of quality_gate"
)


@dataclass
class PairConfig(PoolKeys, TuningKeys, LMConfig):
    """The keys of every script that learns from preferences."""

    # how many times to go through `data`. It sets `steps`, unless that key is given
    epochs: Training[NonNegative] = 1.0
    # tokens of prompt plus reply; a longer reply is cut. null: the model's context
    max_length: Shaping[Count | None] = None
    # the column that rates each reply, with dots for nesting; a higher number is better
    score_column: Shaping[str] = ""

    has_fixed_rows = True


class PairJob(LanguageJob):
    cfg: PairConfig
    made_early = tuple(PAIR_FILES.values())
    scorer: Scorer | None = None  # for mode=eval with rewards, where the rows bring their replies

    def read_preferences(self, layouts: Layouts = preference_layout) -> Data:
        cfg = self.cfg
        data = self.read(Reader(self.task, layouts, self.encode, self.ask, self.tokenizer.identity))
        if not data.only_asks:
            refuse_mixed("data", [row for row, _ in data.train.kinds()])
            refuse_mixed("eval_data" if cfg.eval_data else "data", data.held_out)
        self.pools = Pools(cfg, self.tokenizer, self.pool_rewards())
        if cfg.scores_replies and not self.judge():
            self.scorer = Scorer(self)
        else:
            data.check_columns(self.pools.rewards.columns_read)

        edited = self.folder.changed_code()
        if edited and cfg.mode == "train" and (self.folder / PAIR_FILES["training"]).exists():
            raise UserError(
                f"{min(edited)} has changed, but the pairs in {cfg.out_dir} were made by the old "
                "code. Undo that, or change out_dir"
            )
        return data

    def pool_rewards(self) -> Rewards:
        """If the rows cannot be scored, they may have scores under a name that we do not know."""
        unscored = [row for row in self.data.examples if needs_scoring(row)]
        unread = dict.fromkeys(name for row in unscored for name in row.unread)
        try:
            return self.rewards(scores=needs_scoring)
        except UserError as error:
            if self.cfg.rewards or not unread:
                raise
            raise UserError(
                f"{error}. If a column rates the replies, set score_column=NAME. "
                f"Nothing reads {', '.join(unread)}"
            ) from None

    def ask(self, row: Row) -> None:
        """For mode=sample. A reward model scores the replies that a row has, and needs no room."""
        if not (self.cfg.gives_scores and own_replies(row)):
            self.encoder.problem(row)

    def encode(self, row: Row) -> None:
        if row.form == "pair":
            encode_pair(self.encoder, row, as_text=self.cfg.gives_scores)
        elif row.form == "labelled":  # kto.py's
            self.encoder.finished(row, [row["completion"]])
        elif not row.get("scores"):
            self.encoder.problem(row)

    def judge(self) -> Any:
        """A function that scores new replies to the held-out prompts, if there is a reward."""
        if not self.pools.rewards.parts:
            return None
        prompts = [group[0] for group in by_prompt(self.data.held_out) if not group[0].replies]
        return functools.partial(self.pools.judge, prompts) if prompts else None

    def report_on(self, model: LM, metrics: Record, samples: list[Record]) -> Record:
        """mode=eval: the script's own evaluation, and new replies if they are yet to be scored."""
        cfg = self.cfg
        if self.scorer:
            temperature = cfg.temperature if cfg.eval_temperature is None else cfg.eval_temperature
            write = writer(
                model, self.tokenizer, cfg.max_new_tokens, temperature=temperature, top_p=cfg.top_p
            )
            samples = self.scorer.replies(cfg, model, write)
        return self.report(metrics, samples)

    def answer(self, model: LM) -> list[Record]:
        """For mode=sample: a pool of replies to each row of eval_data, or else a few to look at."""
        cfg = self.cfg
        is_a_glance = cfg.prompt or not cfg.eval_data
        N = min(cfg.pool_size, A_FEW) if is_a_glance else cfg.pool_size
        return [
            reply for pool in self.pools.held_out(model, self.data.held_out, N) for reply in pool
        ]

    def training_pairs(self, model: LM, pick: Pick = best_against_worst) -> Table:
        pairs = self.with_replies("training", self.data.train, model, pick)
        self.encoder.show(pairs)
        return pairs

    def held_out_pairs(self, model: LM) -> Table:
        """Always best against worst, so that every way of pairing is judged on the same pairs."""
        rows = Table.of(self.data.held_out, prompt_key)
        return self.with_replies("held-out", rows, model, best_against_worst)

    def with_replies(self, split: str, rows: Table, model: LM, pick: Pick) -> Table:
        """The rows themselves if they have replies to learn from, and else pairs made for them."""
        if not rows or rows[0].replies:
            return rows
        first = rows[0]
        # Replies that the user gave are data to lose. A sampled pool that ties only has no signal.
        is_from_file = split == "training" and first.form == "responses"
        count = self.data.count_each if is_from_file else functools.partial(self.data.count, most=1)
        made = self.kept_pairs(split) or self.new_pairs(split, rows, model, pick)
        if made:
            count(f"{split} rows to pair", without_unpaired(rows, made))
        else:
            warn(f"none of the {len(rows)} {split} rows gave a pair")

        origins = {pool_key(row): (row.source, row.among_plain) for row in reversed(rows)}
        for pair in made:  # its prompt is read as it was in its file
            pair.source, pair.among_plain = origins.get(pool_key(pair), ("", first.among_plain))
            pair.is_stored = first.is_stored
        pairs = Table.of([self.data.finish(row, self.encode) for row in made], prompt_key)
        count(f"{split} pairs", pairs)
        return pairs.usable()

    def kept_pairs(self, split: str) -> list[Row]:
        folder = self.folder
        path = folder / PAIR_FILES[split]
        is_same_run = folder.has_run() and not folder.changed_keys() and not folder.changed_code()
        is_there = all(gather([path.exists()]))  # no rank may look while another writes it
        if is_there and (self.cfg.mode == "train" or is_same_run):
            return in_form(list(read_rows(path)), pair_layout)
        return []

    def new_pairs(self, split: str, rows: Table, model: LM, pick: Pick) -> list[Row]:
        cfg = self.cfg
        say(f"making {split} pairs")
        prompts, pools = self.pools.for_pairs(rows, model, split)
        pairs = []
        for row, pool in zip(prompts, pools, strict=True):
            pairs += pair_up(row, pool, pick)
        if not pairs and split == "training":
            raise UserError(
                "no pairs, so no signal: every prompt has only one reply, or its rewards were "
                "tied, or all on one side of quality_gate. Single replies with labels suit kto.py"
            )
        if pairs and cfg.mode == "train" and rank() == 0:
            disk.write_lines(self.folder / PAIR_FILES[split], pairs)
        return pairs


def without_unpaired(rows: Table, pairs: list[Row]) -> Table:
    """The rows, with those dropped whose prompt is in none of the pairs."""
    paired = set(map(pool_key, pairs))

    def check(row: Row) -> None:
        if pool_key(row) not in paired:
            raise row.unusable(NO_PAIR)

    return rows.checked(check)
