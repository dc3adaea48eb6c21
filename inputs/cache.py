"""Encoded rows, kept on disk. A file is encoded once, and a rank reads only the rows that it uses.

An entry of the cache is a folder, named by a hash of all that decided its contents:

    rows.jsonl    each row with its token ids, on a line
    index.npy     for each row, four numbers: where its line starts, and hashes of its problem, of
                  the same chat one reply earlier (unless within.npy has that), and of its kind.
                  Rows of one kind have the same source, the same columns and the same fate
    within.npy    for each reply within a row's prompt, two numbers: where the row's line starts,
                  and the hash of the prompt that this reply answered

Those numbers are enough to hold rows out, to count what was dropped, and to find an example.
cache_folders.py keeps the cache within its size.
"""

import contextlib
import copy
import hashlib
import itertools
import json
import mmap
import os
import shutil
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from plainloop.common import gather, shard
from plainloop.inputs import cache_folders
from plainloop.inputs.chat_messages import as_messages
from plainloop.inputs.hash_sets import is_in
from plainloop.inputs.prompt_hashes import hashed, prompts_within, question_key
from plainloop.inputs.row import Dropped, Row
from plainloop.models import disk
from plainloop.models.messages import UserError, progress
from plainloop.models.ranks import world_size

Key = Callable[[Row], str]  # rows with one key are one problem
Check = Callable[[Row], Any]  # raises Dropped for a row that fails it
PLACE, PROBLEM, EARLIER, KIND = COLUMNS = range(4)  # the columns of an index
NO_PROBLEM = -1  # for a row in which no prompt could be found
CHUNK = 64  # rows that each rank encodes before they are gathered
hashed_kind = lru_cache(hashed)  # a file has only a few kinds of row


def earlier_prompt(row: Row) -> Any:
    """What the last reply within the row's prompt answered. [] if there is no such reply."""
    messages = as_messages(row["prompt"])
    replies = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    earlier = messages[: max(replies, default=0)]
    if len(earlier) == 1 and row.first("history"):  # a row with no history yet has plain text
        return earlier[0]["content"]
    return earlier


def hashes(row: Row, same: Key) -> list[int]:
    columns = [list(row), list(filter(row.first, row)), row.unread, row.unread_media]
    fate = [row.notes, row.faults, row.dropped, row.cut_to, len(row.replies)]
    kind = hashed_kind(str([columns, fate, row.source]))
    if "prompt" not in row:
        return [NO_PROBLEM, NO_PROBLEM, kind]
    earlier = NO_PROBLEM
    # Under question_key, `prompts_within` has this hash already, and those of all earlier turns.
    if same is not question_key and (prompt := earlier_prompt(row)):
        one_reply_earlier = copy.copy(row)
        one_reply_earlier["prompt"] = prompt
        earlier = hashed(same(one_reply_earlier))
    return [hashed(same(row)), earlier, kind]


def objection(check: Check, row: Row) -> str:
    """Why the row fails the check, or "". A row that fails is marked as dropped."""
    try:
        check(row)
    except Dropped as why:
        row.drop(why)
    return row.dropped


class Table(Sequence[Row]):
    """A list of rows that holds only an index. `read` gives the row at a place."""

    def __init__(self, read: Callable[[int], Row], index: np.ndarray, within: Any = ()) -> None:
        self.read = read
        self.index: Any = index
        self.within = np.asarray(within, np.int64).reshape(-1, 2)  # it may cover other rows too

    @classmethod
    def of(cls, rows: Sequence[Row], same: Key) -> "Table":
        """Of rows that are in memory already."""
        index = [[place, *hashes(row, same)] for place, row in enumerate(rows)]
        within = [[place, one] for place, row in enumerate(rows) for one in prompts_within(row)]
        return cls(rows.__getitem__, np.array(index, np.int64).reshape(-1, len(COLUMNS)), within)

    @classmethod
    def joined(cls, sources: dict[str, "Table"]) -> "Table":
        """The rows of several sources, one after another. Only their indexes are copied."""
        names = list(sources)
        if len(names) == 1:
            return sources[names[0]]

        def read(joint_place: int) -> Row:
            place, number = divmod(joint_place, len(names))
            row = sources[names[number]].read(place)
            row.source = names[number]
            return row

        indexes = [np.array(table.index) for table in sources.values()]
        withins = [np.array(table.within) for table in sources.values()]
        for number, (index, within) in enumerate(zip(indexes, withins, strict=True)):
            index[:, PLACE] = index[:, PLACE] * len(names) + number
            within[:, PLACE] = within[:, PLACE] * len(names) + number
            index[:, KIND] += number
        return cls(read, np.concatenate(indexes), np.concatenate(withins))

    def by_source(self) -> dict[str, "Table"]:
        """The reverse. Rows that were never joined to others are under ""."""
        if not self or not self[0].source:
            return {"": self}
        masks: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(self), bool))
        for row, numbers in self.kinds():
            masks[row.source][numbers] = True
        return {source: self[mask] for source, mask in masks.items()}

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, which: Any) -> Any:
        """A number gives a row. A slice or a mask gives a smaller table."""
        if isinstance(which, slice | np.ndarray):
            return Table(self.read, self.index[which], self.within)
        return self.read(int(self.index[which, PLACE]))

    def prompts_within(self) -> tuple[np.ndarray, np.ndarray]:
        """For each reply within a row's prompt, in order: the row's number and what it answered."""
        places = self.index[:, PLACE]
        own = self.within[is_in(self.within[:, PLACE], places)]
        order = np.argsort(places)
        numbers = order[np.searchsorted(places, own[:, PLACE], sorter=order)]
        return numbers, own[:, PROBLEM]

    def kinds(self) -> list[tuple[Row, np.ndarray]]:
        """For each kind of row, in the file's order: the first such row, and all their numbers."""
        order = np.argsort(self.index[:, KIND], kind="stable")
        starts = np.flatnonzero(np.diff(self.index[order, KIND], prepend=-1))
        groups = sorted(np.split(order, starts)[1:], key=lambda numbers: numbers[0])
        return [(self[numbers[0]], numbers) for numbers in groups]

    def dropping(self, why: Callable[[Row], str]) -> "Table":
        """With more rows dropped. `why` gives the reason or "", alike for all rows of a kind."""

        def read(place: int) -> Row:
            row = self.read(place)
            row.dropped = row.dropped or why(row)
            return row

        return Table(read, self.index)

    def checked(self, check: Check) -> "Table":
        """The same for a cause that lies in a row's values, so that every row must be read."""
        copies = Table(lambda place: copy.copy(self.read(place)), np.array(self.index))
        table = copies.dropping(partial(objection, check))
        for number, row in enumerate(table):
            if row.dropped:
                table.index[number, KIND] = hashed(row.dropped + row.source)
        return table

    def usable(self) -> "Table":
        """Without the rows that were dropped."""
        is_kept = np.ones(len(self), bool)
        for row, numbers in self.kinds():
            is_kept[numbers] = not row.dropped
        return self[is_kept]


def cached(
    recipe: Any,  # all that decides the result
    rows: Iterable[Row],  # read only if the cache lacks them
    prepare: Callable[[Row], Row],
    same: Key,
) -> Table:
    """Every rank must call this. They share the work, and one on each machine writes."""
    name = hashlib.sha256(json.dumps(recipe, default=str).encode()).hexdigest()[:32]
    folder = cache_folders.root() / name
    table = opened(folder)
    if not all(gather([table is not None])):
        lines = encoded_together(iter(rows), prepare, same)
        if os.environ.get("LOCAL_RANK", "0") == "0":
            write(folder, lines)
        for _ in lines:  # the other ranks only do their share
            pass
        gather([])
        table = opened(folder)
    if table is None:
        raise UserError(f"cannot read the encoded rows in {folder}. Remove it, and start again")

    with contextlib.suppress(OSError):
        os.utime(folder)  # it is now the most recently used
    cache_folders.tidy()
    return table


def opened(folder: Path) -> Table | None:
    """None if the entry is not there, or was cut short."""
    try:
        with cache_folders.in_use(folder, "rb") as file:
            text = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        index = np.load(folder / "index.npy", mmap_mode="r")
        within = np.load(folder / "within.npy")
    except (OSError, ValueError, EOFError):
        return None
    last_row_ends = text.find(b"\n", int(index[-1, PLACE]))
    if last_row_ends != len(text) - 1:
        return None

    def read(start: int) -> Row:
        return Row.from_line(text[start : text.find(b"\n", start)])

    return Table(read, index, within)


def encoded_together(
    rows: Iterator[Row], prepare: Callable[[Row], Row], same: Key
) -> Iterator[Any]:
    """[line, its hashes, the prompts within it] for every row in order, on every rank."""
    chunks = iter(lambda: list(itertools.islice(rows, CHUNK * world_size())), [])
    for chunk in progress(chunks, f"encoding rows, {CHUNK * world_size()} at a time"):
        mine: list[Any] = []
        try:
            for i in shard(len(chunk)):
                row = prepare(chunk[i])
                mine.append([row.as_line(), hashes(row, same), prompts_within(row)])
        except UserError as error:  # all ranks must name the same row: the first that is bad
            mine.append(str(error))
        for entry in gather(mine):
            if isinstance(entry, str):
                raise UserError(entry)
            yield entry


def write(folder: Path, lines: Iterator[Any]) -> None:
    """The entry is made under another name and then renamed, so it is whole or is not there."""
    try:
        with cache_folders.scratch() as scratch:
            index = array("q")
            within = array("q")
            place = 0  # where the next line starts. file.tell() would be a system call a row
            with (scratch / cache_folders.ROWS).open("wb", buffering=2**20) as file:
                for line, its_hashes, its_prompts in lines:
                    index.extend([place, *its_hashes])
                    for prompt in its_prompts:
                        within.extend([place, prompt])
                    place += file.write(line.encode())
            np.save(scratch / "index.npy", np.asarray(index).reshape(-1, len(COLUMNS)))
            np.save(scratch / "within.npy", np.asarray(within))
            for path in scratch.iterdir():
                disk.flush(path)
            if folder.exists() and opened(folder) is None:
                shutil.rmtree(folder)
            scratch.rename(folder)
    except OSError as error:
        if opened(folder) is None:  # otherwise another run has just written the very same
            raise UserError(
                f"could not write the encoded rows to {folder.parent}: {error}. "
                "Make room there, or set PLAINLOOP_CACHE to another folder"
            ) from error
