"""`mode=eval rewards=...` in a script that learns from given replies: score what the model writes.

The held-out rows are read as in training, so they are the same ones. Each then becomes a problem
as grpo.py would pose it: a prompt to reply to, and columns for the rewards.
"""

import copy
from dataclasses import replace

from plainloop import common
from plainloop.common import Record, Writer
from plainloop.inputs.cache import Table
from plainloop.inputs.chat_messages import as_messages
from plainloop.inputs.column_layouts import (
    JUDGED_COLUMNS,
    VERDICT_COLUMNS,
    Columns,
    FileLayout,
    Layout,
    answer_column,
    prompt_layout,
    read_answer,
)
from plainloop.inputs.dataset import Data, Reader
from plainloop.inputs.examples import as_example
from plainloop.inputs.row import Row
from plainloop.models.decoder import LM
from plainloop.models.messages import UserError
from plainloop.plumbing.language import LanguageJob

NOUN = "prompts to score"


def or_prompts(reader: Reader) -> Reader:
    """The same reader, but it also takes a file that has prompts and no replies."""

    def layouts(columns: Columns) -> Layout:
        try:
            own = FileLayout(reader.layouts, columns)
        except UserError:
            return prompt_layout(columns)
        rows = map(own.apply, copy.deepcopy(columns.rows))
        with_replies = [row for row in rows if not (row.dropped or row.faults)]
        return own.layout if 2 * len(with_replies) >= len(columns.rows) else prompt_layout(columns)

    def encode(row: Row) -> None:
        if row.form != "prompt":
            reader.encode(row)

    made_with = [reader.made_with, "or prompts"]
    return replace(reader, layouts=layouts, encode=encode, made_with=made_with, lines_as="prompt")


class Scorer:
    """Make one before the model loads, so that a mistake in the rewards or the rows shows at once.

    It checks the rows' columns, since only it knows which of them the rewards read.
    """

    def __init__(self, job: LanguageJob) -> None:
        self.job = job
        data = job.data
        self.answer_columns = answer_columns(data)

        problems = Data(data.keys, data.reader)
        rows = [problems.finish(copy.deepcopy(row), self.pose) for row in data.held_out]
        problems.counted[NOUN] = table = Table.of(rows, data.same)
        problems.count(NOUN, table, job.cfg.max_dropped)
        problems.held_out = list(table.usable())
        self.rewards = job.rewards_for(problems)

        data.check_columns({*self.rewards.columns_read, *self.answer_columns.values()})
        kept = {row.where for row in data.held_out}
        self.problems = distinct([row for row in problems.held_out if row.where in kept])

    def pose(self, row: Row) -> None:
        """From a row with replies to a prompt alone, with the `answer` that rewards ask for."""
        reader = self.job.data.reader
        row.cut_to = ""
        row.notes = []
        (reader.ask or reader.encode)(row)
        row.replies = ()
        if row.form == "text" or row.is_all_in_loss:  # the model continues its first words
            row["prompt"] = self.job.tokenizer.decode(row.prompt_ids)
        if column := self.answer_columns[row.source]:
            row.put(answer=read_answer(row, column))
        if row.form == "completion":
            reply = row.calling_turns or as_messages(row["completion"], "assistant")
            row.setdefault("messages", as_messages(row["prompt"]) + reply)
        if row.form in ("completion", "tokens") and row["completion"]:
            row.setdefault("answer", row["completion"])

    def replies(self, keys: common.LanguageKeys, model: LM, write: Writer) -> list[Record]:
        """A reply to each prompt, with its scores. The ranks share the work, and each gets all."""
        mine = {i: as_example(self.problems[i]) for i in common.shard(len(self.problems))}
        replies = list(common.sample(keys, model, write, mine, ("tokens", 0)).values())
        asked = list(mine.values())
        scores = self.rewards(asked, replies, list(mine), 0)
        return common.gather(list(map(common.as_record, asked, replies, scores)))


def answer_columns(data: Data) -> dict[str, str]:
    """For each source of held-out rows, the column of its answers, or ""."""
    found = {}
    for source in {row.source for row in data.held_out}:
        rows = [row for row in data.held_out if row.source == source]
        column = answer_column(Columns(rows, data.columns))
        is_judged = rows[0].form == "labelled" and column in VERDICT_COLUMNS + JUDGED_COLUMNS
        found[source] = "" if is_judged else column
    return found


def distinct(rows: list[Row]) -> list[Row]:
    """A prompt that several pairs or labelled replies share gets one reply."""
    firsts: dict[tuple[str, str], Row] = {}
    for row in rows:
        firsts.setdefault((str(row.prompt_ids), str(row.get("answer"))), row)
    return list(firsts.values())
