"""From a config to its training rows and its held-out rows."""

import json
import zlib
from collections.abc import Callable, Sequence
from typing import Any

from plainloop.common import rng
from plainloop.inputs.column_layouts import apply_keys, fields_of, fill, prompt_row
from plainloop.inputs.file_formats import read_rows
from plainloop.inputs.row import Row
from plainloop.plumbing.messages import UserError, say, warn
from plainloop.plumbing.plugins import users_code

Parse = Callable[[Row], Row]  # checks a row, and gives it the columns that a script needs
Key = Callable[[Row], str]  # rows with one key are one problem

A_FEW = 4  # the rows that mode=sample answers, if it is given none


def prompt_key(row: Row) -> str:
    return json.dumps(row["prompt"])  # a list of messages cannot be a key of a dict, but this can


def load_rows(
    cfg: Any,
    task: Any,
    parse: Parse = prompt_row,
    lines_as: str = "prompt",  # the column that a line of plain text becomes
    same: Key = prompt_key,
) -> tuple[list[Row], list[Row]]:
    """(training rows, held-out rows), from the user's files or else from the task."""
    if cfg.mode == "export":
        return [], []
    if cfg.mode == "sample" and cfg.prompt:
        return [], [parse(typed_prompt(cfg))]
    if cfg.mode == "sample" and cfg.eval_data:
        return [], split_rows(cfg, task, "eval", parse, lines_as)

    train = split_rows(cfg, task, "train", parse, lines_as)
    held_out = []
    if cfg.eval_data or not cfg.data:
        held_out = split_rows(cfg, task, "eval", parse, lines_as)
    elif cfg.eval_every:
        train, held_out = hold_out(train, cfg.eval_size, same=same)
    if cfg.eval_data:
        warn_of_leaks(train, held_out, "eval_data", same)

    if not train:
        raise UserError("task: rows('train') is empty")
    if not held_out and cfg.mode == "eval":
        raise UserError("no rows were held out from this run; name some with eval_data")
    if not held_out and cfg.eval_every:
        warn("there is no prompt to spare for evaluation; name some with eval_data")
    say(f"{len(train)} rows to train on, {len(held_out)} held out")
    if cfg.mode == "sample":
        return [], (held_out or train)[:A_FEW]
    return train, held_out


def split_rows(
    cfg: Any, task: Any, split: str, parse: Parse = prompt_row, lines_as: str = "prompt"
) -> list[Row]:
    """The "train", "eval" or "test" rows: those of its file, or else the task's."""
    template = getattr(cfg, "prompt_template", "")  # the audio scripts have neither key
    answer_column = getattr(cfg, "answer_column", "")
    key = "data" if split == "train" else f"{split}_data"
    if name := getattr(cfg, key):
        named = [path.split(".")[0] for path in [*fields_of(template), answer_column] if path]
        rows = read_rows(name, key, named, lines_as)
    elif hasattr(task, "rows"):
        with users_code(f"task: rows({split!r}) failed:"):
            made = enumerate(task.rows(split), start=1)
            rows = [Row(values, f"{task.__file__}, {split} row {n}") for n, values in made]
        rows = rows if split == "train" else rows[: cfg.eval_size]
        for row in rows:
            row.used.update(row)  # a task knows what its own columns are for
    else:
        raise UserError("there is nothing to train on: set data, or a task with a rows() function")
    apply_keys(rows, template, answer_column)
    return list(map(parse, rows))


def typed_prompt(cfg: Any) -> Row:
    """The row for `prompt=` on the command line. It fills a template that has only one gap."""
    template = getattr(cfg, "prompt_template", "")
    gaps = dict.fromkeys(fields_of(template), cfg.prompt)
    prompt = fill(template, Row(gaps, "prompt")) if len(gaps) == 1 else cfg.prompt
    return Row({"prompt": prompt}, "prompt")


def load_test_rows(
    cfg: Any, task: Any, train: list[Row], held_out: list[Row]
) -> tuple[list[Row], list[Row]]:
    """(training rows, test rows), for a run that uses its held-out rows to choose its weights."""
    if cfg.mode == "sample" or not held_out:
        return train, []
    if cfg.mode == "eval" and has_new_rows(cfg):
        return train, held_out  # they are the ones that the user asks about
    if cfg.test_data:
        test = split_rows(cfg, task, "test")
        warn_of_leaks(train, test, "test_data", prompt_key)
        return train, test

    if not cfg.data:
        # A task may have only one held-out set, and return that again for "test".
        seen = set(map(prompt_key, train + held_out))
        if test := [row for row in split_rows(cfg, task, "test") if prompt_key(row) not in seen]:
            return train, test
    train, test = hold_out(train, cfg.eval_size, "test")
    if not test:
        warn("there is no prompt to spare for a test set, so the report uses the validation set")
    return train, test


def has_new_rows(cfg: Any) -> bool:
    """Does eval_data name other rows than those that the run held out?"""
    is_the_runs = cfg.run_folder.has_run() and "eval_data" not in cfg.run_folder.changed_keys()
    return bool(cfg.eval_data) and not is_the_runs


def is_held_out(text: str) -> bool:
    """For tasks that make up their rows: a tenth of all texts, the same ones in every run."""
    return zlib.crc32(text.encode()) % 10 == 0


def by_prompt(rows: Sequence[Row], same: Key = prompt_key) -> list[list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(same(row), []).append(row)
    return list(groups.values())


def hold_out(
    rows: list[Row], most: int, purpose: str = "held out", same: Key = prompt_key
) -> tuple[list[Row], list[Row]]:
    """(the rest, a tenth of the prompts). The seed has no say, so that runs can be compared.

    Rows that share a prompt stay together, or the held-out ones would have been trained on.
    """
    groups = by_prompt(rows, same)
    a_tenth = max(len(groups) // 10, 1)
    count = min(most, a_tenth, len(groups) - 1)
    picked = rng(0, purpose).permutation(len(groups))[:count]
    held = {id(row) for i in picked for row in groups[i]}
    rest = [row for row in rows if id(row) not in held]
    return rest, [row for row in rows if id(row) in held]


def warn_of_leaks(train: list[Row], held: list[Row], key: str, same: Key) -> None:
    if leaked := set(map(same, train)) & set(map(same, held)):
        warn(
            f"{len(leaked)} prompts of {key} are also trained on, "
            "so its scores will flatter the model"
        )
