"""From a dataset's name to its training and held-out rows. Every script's rows take this path:

read       a file, a dataset or the task gives rows of columns           file_formats.py
lay out    the file's one layout finds the prompt, replies and answer    column_layouts.py
encode     the script makes token ids of those                           encoding.py
join       several files become one table, each with its own layout      cache.py
count      unusable rows are dropped, and too many refuse the file       dropped_rows.py
split      a tenth of the problems is held out                           splits.py
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from plainloop.common import batches
from plainloop.inputs import stored_runs
from plainloop.inputs.cache import PLACE, PROBLEM, Check, Key, Table, cached, objection
from plainloop.inputs.column_layouts import Columns, FileLayout, Layouts, prompt_layout
from plainloop.inputs.column_templates import ColumnKeys, fields_of, fill
from plainloop.inputs.dropped_rows import Tally, unread_fault
from plainloop.inputs.file_formats import read_hub_rows, read_rows
from plainloop.inputs.hash_sets import is_in, union
from plainloop.inputs.locations import check_sources, each, files_named, fingerprint
from plainloop.inputs.prompt_hashes import prompt_key, question_key
from plainloop.inputs.row import Dropped, Row
from plainloop.inputs.source import Source
from plainloop.inputs.splits import (
    hold_out,
    hold_out_by_place,
    is_among,
    problems_of,
    prompts_in,
    with_chats_joined,
)
from plainloop.models.key_types import Names
from plainloop.models.messages import UserError, say, warn
from plainloop.plumbing.plugins import users_code

A_FEW = 4  # the rows that are answered, if none are named
KEYS = {"train": "data", "eval": "eval_data", "test": "test_data"}  # that name each split's rows


@dataclass
class DataKeys:
    """Which rows to read, and how many may be lost."""

    names: dict[str, Names]  # for each of KEYS: a file, several, or "" for the task's rows
    columns: ColumnKeys = field(default_factory=ColumnKeys)
    ignore_columns: Sequence[str] = ()
    eval_size: int = 256
    holds_out: bool = True  # are rows held out from `data`, if no others are named?
    max_dropped: float = 0.1
    cuts_on_purpose: bool = False  # is a row that max_length cuts what was asked for?
    revisions: dict[str, str] = field(default_factory=dict)  # of the names that are on the hub
    cache_key: Any = None  # all else that decides the encoded rows
    # The hashes of the problems that were trained on, by this run or by those it was chained from
    seen: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    # A stored run keeps the split and the rows that it had.
    splits_by_prompt: bool = True
    joins_chats: bool = True
    predates_row_rules: bool = False


def as_it_is(row: Row) -> None:
    """For a script that needs no token ids."""


@dataclass
class Reader:
    """How a script turns rows into token ids."""

    task: Any  # it supplies the rows that no file does
    layouts: Layouts = prompt_layout
    encode: Callable[[Row], None] = as_it_is
    ask: Callable[[Row], None] | None = None  # in its place, for a row that is to be answered
    made_with: Any = None  # whatever else those depend on, such as the tokenizer
    lines_as: str = "prompt"  # the column that a line of plain text becomes
    same: Key | None = None  # rows with one such key are one problem. By default, their prompt
    varies: bool = False  # can one row give a new problem each time, as an environment's can?
    is_formatted: Callable[[str], bool] | None = None  # is a text the chat template's output?


class Data:
    """A script's rows: `train`, `held_out` and `test`. One of the `read_` methods fills them."""

    def __init__(self, keys: DataKeys, reader: Reader) -> None:
        self.keys = keys
        self.reader = reader
        self.columns = keys.columns
        self.same = reader.same or (question_key if keys.splits_by_prompt else prompt_key)
        self.seen = keys.seen  # with this run's own training problems, once they are known
        self.leaked = 0  # held-out prompts that are scored although they are trained on
        self.train = self.unjoined = Table.of([], self.same)
        self.held_out: list[Row] = []
        self.test: list[Row] = []
        self.examples: list[Row] = []  # the first usable row of each kind, for all of that kind
        self.tally = Tally(keys.cuts_on_purpose)
        self.counts = self.tally.counts  # for the report
        self.used: Collection[str] = ()  # the splits whose losses matter
        self.counted: dict[str, Table] = {}  # all the rows of those
        self.differences: list[str] = []  # see stored_runs.py
        self.fingerprints: dict[tuple[str, str], str] = {}  # by (split, name), before reading

    @property
    def only_asks(self) -> bool:
        return not self.columns.needs_reply

    def read_splits(self, used: Collection[str], with_test: bool = False) -> None:
        """`used` names the splits that will be trained on or scored."""
        self.used = used
        # Only its training rows can tell what a stored run was trained on.
        has_files = any(map(files_named, each(self.keys.names["train"])))
        is_stored = self.keys.predates_row_rules and has_files
        if "train" in used or with_test or is_stored or not self.keys.names["eval"]:
            train, held_out = self.split()
        else:  # scoring eval_data takes no training rows
            train = self.train
            held_out = self.not_trained_on("eval", self.table("eval"), train)
        if with_test and (held_out or self.keys.names["test"]):
            train, test = self.split_test(train, held_out)
            self.test = list(test.usable())
        # A chat's later turns count too, which the split has joined to its first.
        own = self.unjoined[is_in(self.unjoined.index[:, PLACE], train.index[:, PLACE])]
        self.seen = union(self.keys.seen, problems_of(train), prompts_in(own))
        self.train = train.usable()
        self.held_out = list(held_out.usable())
        self.announce()

    def read_questions(self, prompt: str = "") -> None:
        """Rows to answer, as `held_out`: `prompt`, or all of eval_data, or a few held-out rows."""
        self.columns = replace(self.columns, needs_reply=False)
        rows: Sequence[Row]
        if prompt:
            rows = [self.typed(prompt)]
        elif self.keys.names["eval"]:
            rows = self.table("eval")
        else:
            train, held_out = self.split()
            rows = (held_out or train)[:A_FEW]
        self.asked = [self.finish(row, self.reader.ask or self.reader.encode) for row in rows]
        self.held_out = self.examples = [row for row in self.asked if not row.dropped]
        self.count("rows to answer", Table.of(self.asked, self.same), most=1)

    def typed(self, prompt: str) -> Row:
        """A prompt from the command line. It fills a template that has only one gap."""
        template = self.columns.prompt_template
        gaps = dict.fromkeys(fields_of(template), prompt)
        row = Row(gaps if len(gaps) == 1 else {}, "prompt")
        row.put(prompt=fill(template, row) if row else prompt)
        columns = Columns([row], replace(self.columns, prompt_template=""))
        return FileLayout(self.reader.layouts, columns).apply(row)

    def announce(self) -> None:
        if "train" in self.used and not self.train:
            raise UserError("no row is left to train on")
        if "train" not in self.used and not self.held_out:
            raise UserError("no rows were held out from this run; name some with eval_data")
        if not self.held_out and self.keys.holds_out:
            warn("there is no prompt to spare for evaluation; name some with eval_data")
        say(f"{len(self.train)} rows to train on, {len(self.held_out)} held out")
        trained = {source: len(rows) for source, rows in self.train.by_source().items()}
        held_out = Counter(row.source for row in self.held_out)
        for source in filter(None, trained | held_out):
            say(f"    {source}: {trained.get(source, 0)} to train on, {held_out[source]} held out")

    # ----------------------------------------------------------------------------------------------
    # Splitting. Every row with a prompt takes part, so that no limit changes which are held out.

    def split(self) -> tuple[Table, Table]:
        """(training rows, held-out rows)"""
        keys = self.keys
        train = self.unjoined = self.table("train")
        if keys.names["train"] and not keys.names["eval"]:
            if keys.joins_chats:
                train = with_chats_joined(train)
            return self.set_aside(train, keys.eval_size if keys.holds_out else 0, "held out")
        return train, self.not_trained_on("eval", self.table("eval"), train)

    def split_test(self, train: Table, held_out: Table) -> tuple[Table, Table]:
        """(training rows, test rows), for a run whose held-out rows choose its weights."""
        if self.keys.names["test"]:
            return train, self.not_trained_on("test", self.table("test"), train)
        if not self.keys.names["train"]:
            # A task may have only one held-out set, and return that again for "test".
            test = self.table("test")
            if test := test[~is_among(test, train) & ~is_among(test, held_out)]:
                return train, test
        train, test = self.set_aside(train, self.keys.eval_size, "test")
        if not test:
            warn(
                "there is no prompt to spare for a test set, so the report uses the validation set"
            )
        return train, test

    def set_aside(self, rows: Table, most: int, purpose: str) -> tuple[Table, Table]:
        if not self.keys.splits_by_prompt:
            rest, held = hold_out_by_place(rows, most, purpose)
            return rest, self.not_trained_on("train", held, rest)
        return hold_out(rows, most, self.keys.seen, tenth=1 if purpose == "test" else 0)

    def not_trained_on(self, split: str, held: Table, train: Table) -> Table:
        """`held`, less the prompts that this run or an earlier stage trains on.

        If nothing would be left, the user means to score training rows. They stay, as `leaked`.
        """
        name = KEYS[split] if self.keys.names[split] else f"the task's {split} rows"
        if self.reader.varies and not self.keys.names[split]:
            return held
        is_seen = is_in(held.index[:, PROBLEM], union(prompts_in(train), self.keys.seen))
        seen = len(problems_of(held[is_seen]))
        if seen == 0 or self.only_asks:
            return held
        if not self.keys.predates_row_rules and held[~is_seen].usable():
            self.counts[f"prompts of {name}"] = {"left out, since they are trained on": seen}
            warn(f"{seen} prompts of {name} are trained on, so they are left out of its scores")
            return held[~is_seen]
        self.leaked += seen
        say(f"{seen} prompts of {name} are trained on, so its scores are not held-out scores")
        return held

    # ----------------------------------------------------------------------------------------------
    # Reading and encoding

    def table(self, split: str) -> Table:
        """The "train", "eval" or "test" rows: those of its files, or else the task's."""
        key = KEYS[split]
        names = each(self.keys.names[split])
        if len(names) > 1:
            check_sources(key, names)
        table = Table.joined({name: self.encoded(split, name) for name in names or [""]})
        if names:
            for source, rows in table.by_source().items():
                size = f"{source} has {len(rows)} rows: " if source else ""
                say(f"{key}: {size}{rows[0].layout}")

        self.examples += [row for row, _ in table.kinds() if not row.dropped]
        if split in self.used:
            noun = f"rows of {key}" if names else f"{split} rows"
            self.counted[noun] = table
            self.count_each(noun, table)
        return table

    def encoded(self, split: str, name: str) -> Table:
        """One source's rows, in its own layout. With no `name`, they are the task's."""
        reader = self.reader
        read = partial(self.read, split, name)
        source = Source(read, reader.layouts, self.columns, not name, reader.is_formatted)
        lay_out = source.lay_out
        if self.keys.predates_row_rules:
            lay_out = partial(stored_runs.lay_out_alone, source)

        def prepare(row: Row) -> Row:
            return self.finish(lay_out(row), as_it_is if self.only_asks else reader.encode)

        if not name:
            rows = source.rows(if_none="task: rows('train') is empty" if split == "train" else "")
            return Table.of(list(map(prepare, rows)), self.same)
        self.fingerprints[split, name] = fingerprint(name)
        rows = self.unchanged(source.rows(if_none=f"{KEYS[split]}: {name} has no rows"))
        return cached(self.recipe(split, name), rows, prepare, self.same)

    def unchanged(self, rows: Iterator[Row]) -> Iterator[Row]:
        """The rows. If their file has changed by the last, they never reach the cache."""
        yield from rows
        self.refuse_changed_files()

    def refuse_changed_files(self) -> None:
        """A run must not train on one file's rows under another's fingerprint."""
        for (split, name), before in self.fingerprints.items():
            if fingerprint(name) != before:
                raise UserError(
                    f"{KEYS[split]}: {name} changed while it was being read. "
                    "Start again once it is complete"
                )

    def recipe(self, split: str, name: str) -> list[Any]:
        """All that decides a file's encoded rows. If any of it changes, they are encoded again."""
        keys = self.keys
        revision = keys.revisions.get(name)
        source = [split, name, files_named(name), self.fingerprints[split, name], revision]
        options = [self.reader.lines_as, self.only_asks, keys.predates_row_rules]
        options.append(keys.splits_by_prompt)
        return [source, keys.cache_key, self.reader.made_with, options]

    def read(self, split: str, name: str) -> Iterator[Row]:
        keys = self.keys
        key = KEYS[split]
        is_stored = keys.predates_row_rules
        if name.startswith("hub:"):
            revision = keys.revisions.get(name, "")
            return read_hub_rows(name, key, revision, keys.ignore_columns, is_stored)
        if name:
            named = self.columns.columns()
            return read_rows(name, key, named, self.reader.lines_as, keys.ignore_columns, is_stored)

        task = self.reader.task
        if not hasattr(task, "rows"):
            raise UserError("there is nothing to train on: set data, or a task with a rows()")
        with users_code(f"task: rows({split!r}) failed:"):
            made = enumerate(task.rows(split), start=1)
            rows = [Row(values, f"{task.__file__}, {split} row {n}") for n, values in made]
        return iter(rows if split == "train" else rows[: keys.eval_size])

    def finish(self, row: Row, encode: Callable[[Row], None]) -> Row:
        """Encode a row. Whatever is wrong with it, here it is dropped."""
        drops_faulty = not self.keys.predates_row_rules
        is_lost = row.dropped or (row.faults and drops_faulty)
        try:
            if not is_lost:
                encode(row)
        except Dropped as why:
            row.drop(why)
        except ValueError as error:  # from the chat template
            row.dropped = str(error)
        if row.cut_to and not row.is_cut_by_key and drops_faulty:
            row.faults.append(
                f"it is longer than {row.cut_to}. To cut it, set max_length within that"
            )
        if row.faults and drops_faulty and not row.dropped:
            row.dropped = row.faults[0]
        return row

    # ----------------------------------------------------------------------------------------------
    # Dropping and counting

    def count(self, noun: str, table: Table, most: float) -> None:
        """Tell of the rows that were dropped or cut. Over a share of `most` is refused."""
        if self.keys.predates_row_rules:  # its losses were accepted when it began
            self.differences += stored_runs.differences(table)
            most = 1
        self.tally.count(noun, table, most)

    def count_each(self, noun: str, table: Table) -> None:
        """The same under max_dropped, by source: a large good file must not hide a broken one."""
        for source, rows in table.by_source().items():
            self.count(f"{noun} in {source}" if source else noun, rows, self.keys.max_dropped)

    def drop(self, why: Callable[[Row], str]) -> None:
        """Drop more rows, for a cause that shows only once the rewards are known.

        `why` gives the reason or "". It may ask which columns a row fills, but not with what.
        """
        if not any(map(why, self.examples)):
            return
        for noun, table in self.counted.items():
            self.counted[noun] = table.dropping(why)
            self.count_each(noun, self.counted[noun])
        self.train = self.train.dropping(why).usable()
        for rows in (self.held_out, self.test, self.examples):
            rows[:] = [row for row in rows if not why(row)]
        self.announce()

    def drop_failing(self, check: Check) -> None:
        """The same for a cause that lies in a row's values. Every row is read."""
        if self.only_asks:
            self.held_out[:] = [row for row in self.held_out if not objection(check, row)]
            self.count("rows to answer", Table.of(self.asked, self.same), most=1)
            return
        before = len(self.train) + len(self.held_out)
        for noun, table in self.counted.items():
            self.counted[noun] = table.checked(check)
            self.count_each(noun, self.counted[noun])
        self.train = self.train.checked(check).usable()
        for rows in (self.held_out, self.test):
            rows[:] = [row for row in rows if not objection(check, row)]
        if len(self.train) + len(self.held_out) < before:
            self.announce()

    def check_columns(self, also_read: Collection[str] = ()) -> None:
        """Name the columns that nothing reads. A row whose reply depends on one is dropped."""
        if self.only_asks:
            return
        for source in dict.fromkeys(row.source for row in self.examples):
            self.check_columns_of(source, also_read)

    def check_columns_of(self, source: str, also_read: Collection[str]) -> None:
        has_template = bool(self.columns.prompt_template)

        def unread_in(row: Row) -> list[str]:
            read = {*also_read, *map(row.spelled.get, also_read)}
            return [name for name in row.unread if name not in read and row.source == source]

        def why(row: Row) -> str:
            faults = [unread_fault(row, name, has_template) for name in unread_in(row)]
            return next(filter(None, faults), "")

        if self.keys.predates_row_rules:
            self.differences += [f"{row.where}: {why(row)}" for row in self.examples if why(row)]
        else:
            self.drop(why)

        unread: dict[str, Row] = {}  # with the first row that has each
        for row in self.examples:
            for name in unread_in(row):
                unread.setdefault(name, row)
        if unread:
            warn(
                f"{unread[min(unread)].where}: nothing reads the column "
                f"{' or '.join(sorted(unread))}. prompt_template can show a column to the model"
            )

    def spaced(self, about: int) -> list[Row]:
        """About so many evenly spaced training rows of each source, and all the held-out rows."""
        sources = self.train.by_source().values()
        return [row for rows in sources for row in rows[:: len(rows) // about + 1]] + self.held_out

    def answers(self, samples: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        """For answers.jsonl: every row that was asked, in order, with its columns and its reply."""
        by_row = iter(batches(samples, len(samples) // len(self.held_out)))
        lines = []
        for row in self.asked:
            unanswered = [{"completion": None, "dropped": row.dropped}]
            for sample in unanswered if row.dropped else next(by_row):
                # A column of the user's that has one of our names is kept under another.
                line = dict(row.given)
                for key, value in row.given.items():
                    if sample.get(key, value) != value:
                        line[f"row_{key}"] = value
                lines.append(line | sample)
        return lines
