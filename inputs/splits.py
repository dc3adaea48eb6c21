"""Which rows are held out. Rows that share a prompt stay together, or they would leak."""

import zlib
from collections import Counter

import numpy as np

from plainloop.common import rng
from plainloop.inputs.cache import EARLIER, NO_PROBLEM, PROBLEM, Table
from plainloop.inputs.hash_sets import is_in, union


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
    # A log may skip some replies. A row goes on from the longest prompt within it that a row has.
    numbers, prompts = rows.prompts_within()
    is_a_row = is_in(prompts, index[:, PROBLEM])
    longest = dict(zip(numbers[is_a_row].tolist(), prompts[is_a_row].tolist(), strict=True))
    index[list(longest), EARLIER] = list(longest.values())

    goes_on = is_in(index[:, EARLIER], index[has_prompt, PROBLEM])
    earlier = dict(index[goes_on][:, [PROBLEM, EARLIER]].tolist())
    ways_on = Counter(earlier.values())

    def first_of_chat(problem: int) -> int:
        while ways_on[earlier.get(problem)] == 1:
            problem = earlier[problem]
        return problem

    index[goes_on, PROBLEM] = list(map(first_of_chat, index[goes_on, PROBLEM]))
    return Table(rows.read, index, rows.within)


def hold_out(rows: Table, most: int, seen: np.ndarray, tenth: int = 0) -> tuple[Table, Table]:
    """(the rest, up to `most` problems whose hash ends in the digit `tenth`).

    Neither the seed, nor the order of the file, nor its other rows have a say. So a file that has
    grown holds out nothing that was trained on. Nor are the problems `seen` ever held out, or a
    common opening, whose reply the chats that go on from it would teach.
    """
    rows = rows[rows.index[:, PROBLEM] != NO_PROBLEM]
    distinct = problems_of(rows)
    numbers, within = rows.prompts_within()
    openings = within[within != rows.index[numbers, PROBLEM]]  # of another problem than their own
    unseen = distinct[~is_in(distinct, seen) & ~is_in(distinct, openings)]
    picked = unseen[unseen % 10 == tenth]
    if len(picked) == 0:  # a small file still gets one
        picked = unseen[:1]
    is_held = is_in(rows.index[:, PROBLEM], picked[: min(most, len(distinct) - 1)])
    return rows[~is_held], rows[is_held]


def problems_of(rows: Table) -> np.ndarray:
    """Their hashes, each once, the lowest first."""
    problems = union(rows.index[:, PROBLEM])
    return problems[problems != NO_PROBLEM]


def prompts_in(rows: Table) -> np.ndarray:
    """The hashes of all that training on these rows would show the model a reply to."""
    _, within = rows.prompts_within()
    return union(problems_of(rows), within)


def hold_out_by_place(rows: Table, most: int, purpose: str = "held out") -> tuple[Table, Table]:
    """(the rest, a tenth of the problems, drawn by their places). Stored runs were split so."""
    rows = rows[rows.index[:, PROBLEM] != NO_PROBLEM]
    problems = rows.index[:, PROBLEM]
    _, firsts = np.unique(problems, return_index=True)
    distinct = problems[np.sort(firsts)]  # in the file's order
    a_tenth = max(len(distinct) // 10, 1)
    count = min(most, a_tenth, max(len(distinct) - 1, 0))
    picked = rng(0, purpose).permutation(len(distinct))[:count]
    is_held = is_in(problems, distinct[picked])
    return rows[~is_held], rows[is_held]


def is_among(rows: Table, others: Table) -> np.ndarray:
    return is_in(rows.index[:, PROBLEM], others.index[:, PROBLEM])
