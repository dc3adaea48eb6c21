"""Prompts that give their answers away, so that a built-in reward pays for copying.

    Using 3, 7 and 9, write an equation that equals 30.        target: 30

The reward compares only the result, so "= 30" earns 1 whatever comes before it. That the prompt
holds the answer proves nothing: so does a multiple choice, a list of labels or a passage to read.
But there the answer's place varies from row to row. Here one place always holds it.

A place is named by the two tokens before it: "after the first `that equals`". So a file may have
several phrasings, and numbers before the place may differ.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from plainloop.inputs.answer_forms import as_number
from plainloop.inputs.chat_messages import as_messages
from plainloop.inputs.row import Row
from plainloop.models.messages import UserError, warn
from plainloop.tasks.answers import gold_answers

TOKEN = re.compile(r"\d+(?:\.\d+)?(?!\w)|\w+|\S")
ROWS_READ = 200  # about this many, evenly spaced
RAREST_PLACE = 0.05  # in a smaller share of the prompts, a place could hold the answer by chance
FEWEST_ROWS = 4  # and so it could in fewer rows than this

Place = tuple[tuple[str, ...], int]  # two tokens, and how often they have come so far


def check_given_away(rows: Sequence[Row], most: float) -> None:
    """Refuse rows of which most give their answers away, unless a share of `most` may be faulty."""
    rows = [row for row in rows if row.first("answer") and row.get("prompt")]
    rows = rows[:: len(rows) // ROWS_READ + 1]
    faulty = given_away(rows)
    if 2 * len(faulty) <= len(rows):
        return
    message = (
        f"{len(faulty)} of {len(rows)} prompts state their answer, always in the same place, so a "
        f"reply that only copies it earns the full reward. The first is at {faulty[0].where}: "
        f"{str(faulty[0]['answer'])[:60]!r}. Name `rewards` that check the work, as "
        "file.py:function, or another answer_column"
    )
    if len(faulty) > most * len(rows):
        raise UserError(f"{message}. If copying is the task, set max_dropped=1")
    warn(message)


def given_away(rows: Sequence[Row]) -> list[Row]:
    """The rows with a place that holds the answer in every prompt that has such a place."""
    found: dict[Place, dict[int, str]] = defaultdict(dict)  # by row: its answer there, or ""
    for i, row in enumerate(rows):
        for place, answer in answers_by_place(row).items():
            found[place][i] = answer

    faulty: set[int] = set()
    for by_row in found.values():
        answers = set(by_row.values())
        if "" in answers or len(by_row) < max(RAREST_PLACE * len(rows), FEWEST_ROWS):
            continue
        # The same word in each prompt may be an option or a label that happens to be right in all.
        if len(answers) > 1 or as_number(min(answers)) is not None:
            faulty.update(by_row)
    return [rows[i] for i in sorted(faulty)]


def answers_by_place(row: Row) -> dict[Place, str]:
    """For each place in the prompt, the answer if it stands there, and else ""."""
    text = "\n".join(message["content"] for message in as_messages(row["prompt"]))
    tokens = tokens_of(text)
    golds = [tokens_of(gold) for gold in gold_answers(row["answer"])]
    shapes = ["", "", *("0" if token[0].isdigit() else token for token in tokens)]
    seen: Counter[tuple[str, ...]] = Counter()
    places = {}
    for i in range(len(tokens)):
        before = tuple(shapes[i : i + 2])
        seen[before] += 1
        here = [gold for gold in golds if tokens[i : i + len(gold)] == gold]
        places[before, seen[before]] = "".join(here[0]) if here else ""
    return places


def tokens_of(text: str) -> list[str]:
    """Numbers, words and signs. A gap in a column makes pandas write 30 as 30.0."""
    return [token.removesuffix(".0") for token in TOKEN.findall(text.casefold())]
