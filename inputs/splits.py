"""From a config to its training rows and its held-out rows. Every script's rows take this path:

read       a file, a dataset or the task gives rows of columns           file_formats.py
lay out    the file's one layout finds the prompt, replies and answer    column_layouts.py
encode     the script makes token ids of those                           encoding.py
count      unusable rows are dropped, and too many refuse the file       dropped_rows.py
split      a tenth of the problems is held out                           below
"""

import inspect
import json
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from plainloop.common import batches, rng
from plainloop.inputs import stored_runs
from plainloop.inputs.cache import EARLIER, NO_PROBLEM, PROBLEM, Key, Table, cached
from plainloop.inputs.column_layouts import Columns, FileLayout, Layouts, prompt_layout
from plainloop.inputs.column_templates import KEY_OF, ColumnKeys, fields_of, fill
from plainloop.inputs.dropped_rows import Tally, unread_fault
from plainloop.inputs.file_formats import read_hub_rows, read_rows
from plainloop.inputs.row import Dropped, Row
from plainloop.inputs.source import Source
from plainloop.models.messages import UserError, say, warn
from plainloop.plumbing.config import RunConfig
from plainloop.plumbing.folder import files_named, fingerprint
from plainloop.plumbing.plugins import ROOT, users_code
from plainloop.plumbing.settings import marked

A_FEW = 4  # the rows that mode=sample answers, if it is given none
KEYS = {"train": "data", "eval": "eval_data", "test": "test_data"}  # that name each split's rows


def prompt_key(row: Row) -> str:
    return json.dumps(row["prompt"])  # a list of messages cannot be hashed, but this can


def as_it_is(row: Row) -> None:
    """For a script that needs no token ids."""


class Data:
    """A script's rows: `train`, `held_out` and, if it asks for one, `test`."""

    def __init__(
        self,
        cfg: RunConfig,
        task: Any,
        layouts: Layouts = prompt_layout,
        encode: Callable[[Row], None] = as_it_is,
        ask: Callable[[Row], None] | None = None,  # in its place, for a row that is to be answered
        made_with: Any = None,  # whatever else those depend on, such as the tokenizer
        lines_as: str = "prompt",  # the column that a line of plain text becomes
        same: Key = prompt_key,
        with_test: bool = False,
    ) -> None:
        self.cfg = cfg
        self.task = task
        self.layouts = layouts
        self.only_asks = cfg.mode == "sample"
        self.encode = as_it_is if self.only_asks else encode
        self.made_with = made_with
        self.lines_as = lines_as
        self.same = same
        # Not every script has all of these keys.
        given = vars(cfg)
        self.names: dict[str, str] = {split: given.get(key, "") for split, key in KEYS.items()}
        named = {key: given.get(key, "") for key in KEY_OF.values()}
        self.keys = ColumnKeys(**named, needs_reply=not self.only_asks)

        self.train = Table.of([], same)
        self.held_out: list[Row] = []
        self.test: list[Row] = []
        self.examples: list[Row] = []  # the first usable row of each kind, for all of that kind
        self.tally = Tally(cfg.cuts_on_purpose)
        self.counts = self.tally.counts  # for the run folder
        self.counted: dict[str, Table] = {}  # all the rows of each source whose losses matter
        self.differences: list[str] = []  # see stored_runs.py
        if self.only_asks:
            self.asked = [self.finish(row, ask or encode) for row in self.to_ask()]
            self.held_out = self.examples = [row for row in self.asked if not row.dropped]
            self.count("rows to answer", Table.of(self.asked, same), most=1)
        elif cfg.mode != "export":
            train, held_out = self.split()
            if with_test and (held_out or self.names["test"]):
                train, test = self.split_test(train, held_out)
                self.test = list(test.usable())
            self.train = train.usable()
            self.held_out = list(held_out.usable())
            self.check_sizes()

    # ----------------------------------------------------------------------------------------------
    # Splitting. Every row with a prompt takes part, so that no limit changes which are held out.

    def split(self) -> tuple[Table, Table]:
        cfg = self.cfg
        train = self.table("train")
        if cfg.data and not cfg.eval_data:
            if cfg.run_folder.has_job_defaults():  # a stored run keeps the split that it had
                train = with_chats_joined(train)
            return hold_out(train, cfg.eval_size if cfg.eval_every else 0)
        held_out = self.table("eval")
        if cfg.eval_data:
            warn_of_leaks(train, held_out, "eval_data")
        return train, held_out

    def split_test(self, train: Table, held_out: Table) -> tuple[Table, Table]:
        """(training rows, test rows), for a run whose held-out rows choose its weights."""
        cfg = self.cfg
        if cfg.mode == "eval" and has_new_rows(cfg):
            return train, held_out  # they are the ones that the user asks about
        if self.names["test"]:
            test = self.table("test")
            warn_of_leaks(train, test, "test_data")
            return train, test
        if not cfg.data:
            # A task may have only one held-out set, and return that again for "test".
            test = self.table("test")
            if test := test[~is_among(test, train) & ~is_among(test, held_out)]:
                return train, test
        train, test = hold_out(train, cfg.eval_size, "test")
        if not test:
            warn(
                "there is no prompt to spare for a test set, so the report uses the validation set"
            )
        return train, test

    def check_sizes(self) -> None:
        if not self.train and self.cfg.mode == "train":
            raise UserError("no row is left to train on")
        if not self.held_out and self.cfg.mode == "eval":
            raise UserError("no rows were held out from this run; name some with eval_data")
        if not self.held_out and self.cfg.eval_every:
            warn("there is no prompt to spare for evaluation; name some with eval_data")
        say(f"{len(self.train)} rows to train on, {len(self.held_out)} held out")

    def to_ask(self) -> Sequence[Row]:
        """For mode=sample: `prompt`, or all of eval_data, or a few held-out rows."""
        cfg = self.cfg
        if cfg.prompt:  # it fills a template that has only one gap
            template = self.keys.prompt_template
            gaps = dict.fromkeys(fields_of(template), cfg.prompt)
            row = Row(gaps if len(gaps) == 1 else {}, "prompt")
            row.put(prompt=fill(template, row) if row else cfg.prompt)
            columns = Columns([row], replace(self.keys, prompt_template=""))
            return [FileLayout(self.layouts, columns).apply(row)]
        if cfg.eval_data:
            return self.table("eval")
        train, held_out = self.split()
        return (held_out or train)[:A_FEW]

    # ----------------------------------------------------------------------------------------------
    # Reading and encoding

    def table(self, split: str) -> Table:
        """The "train", "eval" or "test" rows: those of its file, or else the task's."""
        cfg = self.cfg
        key = KEYS[split]
        name = self.names[split]
        source = Source(partial(self.read, split), self.layouts, self.keys, of_task=not name)
        lay_out = source.lay_out
        if cfg.predates_row_rules:
            lay_out = partial(stored_runs.lay_out_alone, source)

        def prepare(row: Row) -> Row:
            return self.finish(lay_out(row), self.encode)

        if name:
            rows = source.rows(if_none=f"{key}: {name} has no rows")
            table = cached(self.recipe(split), rows, prepare, self.same)
            say(f"{key}: {table[0].layout}")
        else:
            rows = source.rows(if_none="task: rows('train') is empty" if split == "train" else "")
            table = Table.of(list(map(prepare, rows)), self.same)
        self.examples += [row for row, _ in table.kinds() if not row.dropped]
        if cfg.mode == "train" or (cfg.mode == "eval" and split != "train"):
            noun = f"rows of {key}" if name else f"{split} rows"
            self.counted[noun] = table
            self.count(noun, table, cfg.max_dropped)
        return table

    def recipe(self, split: str) -> list[Any]:
        """All that decides a file's encoded rows. If any of it changes, they are encoded again."""
        cfg = self.cfg
        name = self.names[split]
        source = [split, name, files_named(name), fingerprint(name), cfg.run_folder.revision(name)]
        script = inspect.getfile(type(cfg))
        code = [str(ROOT / "inputs/*.py"), str(ROOT / "models/tokenizer.py"), script]
        keys = {key: vars(cfg)[key] for key in sorted(marked(cfg, "shaping"))}
        options = [self.made_with, self.lines_as, self.only_asks, cfg.predates_row_rules]
        return [source, list(map(fingerprint, code)), keys, options]

    def read(self, split: str) -> Iterator[Row]:
        cfg = self.cfg
        key = KEYS[split]
        name = self.names[split]
        is_stored = cfg.predates_row_rules
        if name.startswith("hub:"):
            revision = cfg.run_folder.revision(name)
            return read_hub_rows(name, key, revision, cfg.ignore_columns, is_stored)
        if name:
            named = self.keys.columns()
            return read_rows(name, key, named, self.lines_as, cfg.ignore_columns, is_stored)

        if not hasattr(self.task, "rows"):
            raise UserError("there is nothing to train on: set data, or a task with a rows()")
        with users_code(f"task: rows({split!r}) failed:"):
            made = enumerate(self.task.rows(split), start=1)
            rows = [Row(values, f"{self.task.__file__}, {split} row {n}") for n, values in made]
        return iter(rows if split == "train" else rows[: cfg.eval_size])

    def finish(self, row: Row, encode: Callable[[Row], None]) -> Row:
        """Encode a row. Whatever is wrong with it, here it is dropped."""
        drops_faulty = not self.cfg.predates_row_rules
        is_lost = row.dropped or (row.faults and drops_faulty)
        try:
            if not is_lost:
                encode(row)
        except Dropped as why:
            row.drop(why)
        except ValueError as error:  # from the chat template
            row.dropped = str(error)
        if row.faults and drops_faulty and not row.dropped:
            row.dropped = row.faults[0]
        return row

    # ----------------------------------------------------------------------------------------------
    # Dropping and counting

    def count(self, noun: str, table: Table, most: float) -> None:
        """Tell of the rows that were dropped or cut. Over a share of `most` is refused."""
        if self.cfg.predates_row_rules:  # its losses were accepted when it began
            self.differences += stored_runs.differences(table)
            most = 1
        self.tally.count(noun, table, most)

    def drop(self, why: Callable[[Row], str]) -> None:
        """Drop more rows, for a cause that shows only once the rewards are known.

        `why` gives the reason or "". It may ask which columns a row fills, but not with what.
        """
        if not any(map(why, self.examples)):
            return
        for noun, table in self.counted.items():
            self.counted[noun] = table.dropping(why)
            self.count(noun, self.counted[noun], self.cfg.max_dropped)
        self.train = self.train.dropping(why).usable()
        for rows in (self.held_out, self.test, self.examples):
            rows[:] = [row for row in rows if not why(row)]
        self.check_sizes()

    def check_columns(self, also_read: Collection[str] = ()) -> None:
        """Name the columns that nothing reads. A row whose reply depends on one is dropped."""
        if self.only_asks:
            return
        unread: dict[str, Row] = {}  # with the first row that has each
        for row in self.examples:
            read = {*also_read, *map(row.spelled.get, also_read)}
            for name in row.unread:
                if name not in read:
                    unread.setdefault(name, row)

        has_template = bool(self.keys.prompt_template)
        faults = {name: unread_fault(row, name, has_template) for name, row in unread.items()}
        faults = {name: fault for name, fault in faults.items() if fault}
        if self.cfg.predates_row_rules:
            self.differences += [f"{unread[name].where}: {faults[name]}" for name in faults]
        else:
            self.drop(lambda row: next((faults[name] for name in row.unread if name in faults), ""))
            unread = {name: row for name, row in unread.items() if name not in faults}
        if unread:
            warn(
                f"{unread[min(unread)].where}: nothing reads the column "
                f"{' or '.join(sorted(unread))}. prompt_template can show a column to the model"
            )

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


def has_new_rows(cfg: RunConfig) -> bool:
    """Does eval_data name other rows than those that the run held out?"""
    is_the_runs = cfg.run_folder.has_run() and "eval_data" not in cfg.run_folder.changed_keys()
    return bool(cfg.eval_data) and not is_the_runs


def is_held_out(text: str) -> bool:
    """For tasks that make up their rows: a tenth of all texts, the same ones in every run."""
    return zlib.crc32(text.encode()) % 10 == 0


def with_chats_joined(rows: Table) -> Table:
    """A log may save a chat again after every reply. Make one problem of all those rows.

    Otherwise the longer rows would teach the very reply that a shorter one holds out. A prompt
    that goes on in several ways, such as "Hi", is only a common opening, and joins nothing.
    """
    index = np.array(rows.index)
    has_prompt = index[:, PROBLEM] != NO_PROBLEM
    goes_on = np.isin(index[:, EARLIER], index[has_prompt, PROBLEM])
    earlier = dict(index[goes_on][:, [PROBLEM, EARLIER]].tolist())
    ways_on = Counter(earlier.values())

    def first_of_chat(problem: int) -> int:
        while ways_on[earlier.get(problem)] == 1:
            problem = earlier[problem]
        return problem

    index[goes_on, PROBLEM] = list(map(first_of_chat, index[goes_on, PROBLEM]))
    return Table(rows.read, index)


def hold_out(rows: Table, most: int, purpose: str = "held out") -> tuple[Table, Table]:
    """(the rest, a tenth of the problems). The seed has no say, so that runs can be compared.

    Rows that share a prompt stay together, or the held-out ones would have been trained on.
    """
    rows = rows[rows.index[:, PROBLEM] != NO_PROBLEM]
    problems = rows.index[:, PROBLEM]
    _, firsts = np.unique(problems, return_index=True)
    distinct = problems[np.sort(firsts)]  # in the file's order
    a_tenth = max(len(distinct) // 10, 1)
    count = min(most, a_tenth, max(len(distinct) - 1, 0))
    picked = rng(0, purpose).permutation(len(distinct))[:count]
    is_held = np.isin(problems, distinct[picked])
    return rows[~is_held], rows[is_held]


def is_among(rows: Table, others: Table) -> np.ndarray:
    return np.isin(rows.index[:, PROBLEM], others.index[:, PROBLEM])


def warn_of_leaks(train: Table, held: Table, key: str) -> None:
    if leaked := len(set(held.index[is_among(held, train), PROBLEM]) - {NO_PROBLEM}):
        warn(f"{leaked} prompts of {key} are also trained on, so its scores will flatter the model")
