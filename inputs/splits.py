"""From a config to its training rows and its held-out rows. Every script's rows take this path:

read       a file, a data set or the task gives rows of columns
parse      the script finds its prompt, replies and answer among them
encode     the script makes token ids of those, or drops the row
count      what was dropped, cut or left unread is told, and too much of it is refused
split      a tenth of the problems is held out
"""

import inspect
import json
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from plainloop.common import batches, rng
from plainloop.inputs import column_layouts as layouts
from plainloop.inputs.cache import EARLIER, PROBLEM, Key, Table, cached
from plainloop.inputs.file_formats import read_hub_rows, read_rows
from plainloop.inputs.row import Dropped, Row
from plainloop.inputs.sources import files_named, fingerprint
from plainloop.models.messages import UserError, say, warn
from plainloop.plumbing.plugins import ROOT, users_code
from plainloop.plumbing.settings import marked

A_FEW = 4  # the rows that mode=sample answers, if it is given none
KEYS = {"train": "data", "eval": "eval_data", "test": "test_data"}  # that name each split's rows
TEMPLATES = ("prompt_template", "completion_template")


def prompt_key(row: Row) -> str:
    return json.dumps(row["prompt"])  # a list of messages cannot be hashed, but this can


def as_it_is(row: Row) -> None:
    """For a script that needs no token ids."""


class Data:
    """A script's rows: `train`, `held_out` and, if it asks for one, `test`."""

    def __init__(
        self,
        cfg: Any,
        task: Any,
        parse: Callable[[Row], Row] = layouts.prompt_row,
        encode: Callable[[Row], None] = as_it_is,
        ask: Callable[[Row], None] | None = None,  # in its place, for a row that is to be answered
        made_with: Any = None,  # whatever else those depend on, such as the tokenizer
        lines_as: str = "prompt",  # the column that a line of plain text becomes
        same: Key = prompt_key,
        with_test: bool = False,
    ) -> None:
        self.cfg = cfg
        self.task = task
        self.parse = parse
        self.encode = as_it_is if cfg.mode == "sample" else encode
        self.made_with = made_with
        self.lines_as = lines_as
        self.same = same

        self.train = Table.of([], same)
        self.held_out: list[Row] = []
        self.test: list[Row] = []
        self.examples: list[Row] = []  # the first row of each kind, which stands for the others
        self.counts: dict[str, dict[str, int]] = {}  # for the run folder
        if cfg.mode == "sample":
            self.asked = self.examples = [self.finish(row, ask or encode) for row in self.to_ask()]
            self.held_out = [row for row in self.asked if not row.dropped]
            self.count("rows to answer", Table.of(self.asked, same), most=1)
        elif cfg.mode != "export":
            train, held_out = self.split()
            if with_test and (held_out or cfg.test_data):
                train, test = self.split_test(train, held_out)
                self.test = list(test.usable())
            self.train = train.usable()
            self.held_out = list(held_out.usable())
            self.check_sizes()

    # ----------------------------------------------------------------------------------------------
    # Splitting. It comes before rows are dropped, so that no limit changes which are held out.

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
        if cfg.test_data:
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
            template = getattr(cfg, "prompt_template", "")
            gaps = dict.fromkeys(layouts.fields_of(template), cfg.prompt)
            row = Row(gaps if len(gaps) == 1 else {}, "prompt")
            row.put(prompt=layouts.fill(template, row) if row else cfg.prompt)
            return [self.prepare(row)]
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
        if name := getattr(cfg, key):
            table = cached(self.recipe(key), self.keyed(split), self.prepare, self.same)
        else:
            table = Table.of(list(map(self.prepare, self.keyed(split))), self.same)
        self.examples += [row for row, _ in table.kinds()]
        if cfg.mode == "train" or (cfg.mode == "eval" and split != "train"):
            self.count(f"rows of {key}" if name else f"{split} rows", table, cfg.max_dropped)
        return table

    def recipe(self, key: str) -> list[Any]:
        """All that decides a file's encoded rows. If any of it changes, they are encoded again."""
        cfg = self.cfg
        name = getattr(cfg, key)
        source = [key, name, files_named(name), fingerprint(name), cfg.run_folder.revision(name)]
        script = inspect.getfile(type(cfg))
        code = [str(ROOT / "inputs/*.py"), str(ROOT / "models/tokenizer.py"), script]
        code.append(str(ROOT / "models/chat*.py"))
        keys = {key: getattr(cfg, key) for key in sorted(marked(cfg, "shaping"))}
        options = [self.made_with, self.lines_as, cfg.mode == "sample", cfg.max_dropped < 1]
        return [source, list(map(fingerprint, code)), keys, options]

    def read(self, split: str) -> Iterator[Row]:
        cfg = self.cfg
        key = KEYS[split]
        name = getattr(cfg, key)
        if name.startswith("hub:"):
            return read_hub_rows(name, key, cfg.run_folder.revision(name), cfg.ignore_columns)
        if name:  # the columns that the config names also tell where a table's header is
            paths = layouts.fields_of("".join(getattr(cfg, key, "") for key in TEMPLATES))
            paths.append(getattr(cfg, "answer_column", ""))
            named = [path.split(".")[0] for path in paths if path]
            return read_rows(name, key, named, self.lines_as, cfg.ignore_columns)

        if not hasattr(self.task, "rows"):
            raise UserError("there is nothing to train on: set data, or a task with a rows()")
        with users_code(f"task: rows({split!r}) failed:"):
            made = enumerate(self.task.rows(split), start=1)
            rows = [Row(values, f"{self.task.__file__}, {split} row {n}") for n, values in made]
        for row in rows:
            row.used.update(row)  # a task knows what its own columns are for
        return iter(rows if split == "train" else rows[: cfg.eval_size])

    def keyed(self, split: str) -> Iterator[Row]:
        """The rows, with the config's templates and answer_column applied."""
        cfg = self.cfg
        for key in TEMPLATES:
            if getattr(cfg, key, "") and not layouts.fields_of(getattr(cfg, key)):
                raise UserError(f"{key} must name a column, as in {{question}}")
        template = getattr(cfg, "prompt_template", None)  # the audio scripts have no such keys
        as_letter = False
        if template and cfg.mode != "sample":
            as_letter = layouts.answers_are_indices(self.read(split), template, cfg.answer_column)

        row = None
        for row in self.read(split):
            if cfg.mode == "sample":
                as_written = {ours: written for written, ours in row.spelled.items()}
                row.given = {as_written.get(name, name): row[name] for name in row}
            if template is not None:
                layouts.apply_keys(cfg, row, as_letter)
            yield row
        key = KEYS[split]
        if row is None and getattr(cfg, key):
            raise UserError(f"{key}: {getattr(cfg, key)} has no rows")
        if row is None and split == "train":
            raise UserError("task: rows('train') is empty")
        if as_letter:
            say("the answers are indices of the options, so 0 is read as A, 1 as B, and so on")

    def prepare(self, row: Row) -> Row:
        return self.finish(self.parse(row), self.encode)

    def finish(self, row: Row, encode: Callable[[Row], None]) -> Row:
        try:
            encode(row)
        except Dropped as why:
            row.dropped = str(why)
        except ValueError as error:  # from the chat template
            raise row.error(str(error)) from None

        # A row that would teach something else than it says stops the run, unless that is allowed.
        if row.faults and self.cfg.max_dropped < 1:
            raise row.error(row.faults[0])
        row.notes += [f"with this fault: {fault}" for fault in row.faults]
        row.faults = []
        return row

    # ----------------------------------------------------------------------------------------------
    # What the user is told

    def count(self, noun: str, table: Table, most: float) -> None:
        """5,000 rows that have suffered alike make one line. Over a share of `most` is refused."""
        counts: Counter[str] = Counter()
        firsts: dict[str, str] = {}
        lost = 0
        for row, numbers in table.kinds():
            events = [f"dropped: {row.dropped}"] if row.dropped else dict.fromkeys(row.notes)
            for event in events:
                counts[event] += len(numbers)
                firsts.setdefault(event, row.where)
            if any(event.startswith(("dropped", "cut")) for event in events):
                lost += len(numbers)

        self.counts[noun] = {"read": len(table), **counts}
        lines = [f"{counts[event]} {event} (the first at {firsts[event]})" for event in counts]
        if table and not table.usable():
            raise UserError(f"none of the {len(table)} {noun} is usable: {'; '.join(lines)}")
        # One blank cell is a slip, however short the file is.
        if lost > most * len(table) and not (lost == 1 and "is empty (" in str(lines)):
            raise UserError(
                f"of {len(table)} {noun}, {'; '.join(lines)}. That is more than "
                f"max_dropped={most:g} of them. Mend the cause, or raise max_dropped"
            )
        for line in lines:
            warn(f"of {len(table)} {noun}, {line}")

    def check_columns(self, also_read: Collection[str] = ()) -> None:
        """Name the columns that nothing reads, and refuse if the model would need one."""
        unread: dict[str, Row] = {}  # with the first row that has each
        for row in self.examples:
            read = row.used.union(also_read, map(row.spelled.get, also_read))
            for name in filter(row.first, row.keys() - read):
                unread.setdefault(name, row)
        for name, row in sorted(unread.items()):
            fault = layouts.unread_fault(self.cfg, row, name)
            if fault and self.cfg.max_dropped < 1 and self.cfg.mode != "sample":
                raise row.error(f"{fault}, set ignore_columns=[{name}]")
        if unread and self.cfg.mode != "sample":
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


def has_new_rows(cfg: Any) -> bool:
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
    goes_on = np.isin(index[:, EARLIER], index[:, PROBLEM])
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
    problems = rows.index[:, PROBLEM]
    _, firsts = np.unique(problems, return_index=True)
    distinct = problems[np.sort(firsts)]  # in the file's order
    a_tenth = max(len(distinct) // 10, 1)
    count = min(most, a_tenth, len(distinct) - 1)
    picked = rng(0, purpose).permutation(len(distinct))[:count]
    is_held = np.isin(problems, distinct[picked])
    return rows[~is_held], rows[is_held]


def is_among(rows: Table, others: Table) -> np.ndarray:
    return np.isin(rows.index[:, PROBLEM], others.index[:, PROBLEM])


def warn_of_leaks(train: Table, held: Table, key: str) -> None:
    if leaked := len(set(held.index[is_among(held, train), PROBLEM])):
        warn(f"{leaked} prompts of {key} are also trained on, so its scores will flatter the model")
