"""One row of a user's data, and ways to read a column: as text, a number or a list.

A CSV cell is always text. It becomes something else only when the code that knows what the column
means asks for that, so that an answer of 007 never turns into 7.
"""

import ast
import contextlib
import functools
import io
import itertools
import json
import math
import re
import tokenize
from collections.abc import Collection, Sequence
from typing import Any

from plainloop.models.messages import UserError
from plainloop.models.tokenizer import Tokenizer
from plainloop.plumbing.settings import as_float

EMPTY: tuple[Any, ...] = (None, "", [])
AS_JSON = json.JSONEncoder(default=str, separators=(",", ":"), check_circular=False)
MAX_DEPTH = 32
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels"
QUOTED = re.compile(r""" "(?:[^"\\]+|\\.)*"? | '(?:[^'\\]+|\\.)*'? """, re.VERBOSE | re.DOTALL)


@functools.lru_cache(maxsize=1024)  # every row has the same few
def column_name(name: str) -> str:
    """The name that we know a column by: " Final Answer" is final_answer."""
    return "_".join(str(name).lower().split())


class Dropped(UserError):
    """This row cannot be used as written.

    Rows are counted by their `reason`, so it has none of their values. Those go in the `detail`.
    """

    def __init__(self, reason: str, detail: str = "", where: str = "") -> None:
        self.reason = reason
        self.detail = detail[:60]
        super().__init__(": ".join(filter(None, [where, reason, self.detail])))


class Row(dict[str, Any]):
    """A row's columns, under their lower-case names. Once it is encoded, it has token ids too."""

    # What its file's layout made of it: see column_layouts.py.
    form = ""  # "prompt", "completion", "text", "tokens", "pair", "labelled" or "responses"
    layout = ""  # as it is printed
    unread: Sequence[str] = ()  # the columns in which it has a value that the layout leaves out
    unread_media: Sequence[str] = ()  # those of them whose value names a picture, a sound or a film

    prompt_ids: Sequence[int] = ()
    replies: Sequence[list[int]] = ()  # the finished ones that it brings: none, one, or a pair
    taught: Sequence[int] = ()  # for sft.py, the loss mask: 1 for each token of the reply in it
    # For the scripts that compare replies: each one's loss mask, if a turn in one is only read.
    loss_masks: Sequence[Sequence[bool]] = ()
    calling_turns: list[Any] = []  # for sft.py, the reply as messages, if it calls tools
    is_all_in_loss = False  # for a row of token ids: is it plain text, with no prompt?

    dropped = ""  # why it is left out, if it is
    detail = ""  # the value that was at fault
    cut_to = ""  # the limit that a reply was cut to, in words
    is_cut_by_key = False  # is that limit max_length, and not the model's context?

    source = ""  # the name that it was read under, if its key names several
    from_table = False  # were the values cells of a CSV or TSV file?
    was_text = False  # was the prompt a string, before a system column made messages of it?
    among_plain = False  # are most of its file's prompts not formatted by a chat template?
    is_stored = False  # is it read for a stored run? See stored_runs.py
    thought_tags = Tokenizer.thought_tags  # how the model marks its reasoning
    thinking = False  # does the prompt, as the model reads it, end inside such a thought?
    thought_start = ""  # if so, its end from the tag on, such as "<think>\n"
    given: dict[str, Any] = {}  # for a row that is only answered: its columns as the file has them

    def __init__(self, values: dict[str, Any], where: str, ignored: Collection[str] = ()) -> None:
        self.where = where  # such as "mine.csv, line 7", for messages
        self.ignored = list(map(column_name, ignored))  # they go to rewards, and nowhere else
        self.spelled: dict[str, str] = {}  # {as written: our name}. A reward may ask for testCases
        self.filled: dict[str, str] = {}  # what prompt_template took from each column
        self.notes: list[str] = []  # warnings, in words that other rows can share
        # Ways in which the model would not learn what the row says. Any of them drops it.
        self.faults: list[str] = []
        for written, value in values.items():
            name = column_name(written)
            if name in self:
                raise self.unusable(f"the column {name} appears twice")
            is_nan = isinstance(value, float) and math.isnan(value)  # how pandas says "empty"
            self[name] = None if is_nan else value
            if written.strip() != name:
                self.spelled[written.strip()] = name

    def as_line(self) -> str:
        """All of it on one line of JSON, for the cache."""
        attributes = vars(self) | {"taught": bytes(self.taught).hex()}
        return AS_JSON.encode([self, attributes]) + "\n"

    @classmethod
    def from_line(cls, line: str | bytes) -> "Row":
        columns, attributes = json.loads(line)
        row = cls(columns, "")
        vars(row).update(attributes)
        row.taught = list(bytes.fromhex(attributes["taught"]))
        return row

    def error(self, message: str) -> UserError:
        """To raise if the run cannot go on."""
        return UserError(f"{self.where}: {message}")

    def unusable(self, reason: str, detail: str = "") -> Dropped:
        """To raise if only this row is at fault. While rows are being read, that drops it."""
        return Dropped(reason, detail, self.where)

    def drop(self, why: Dropped) -> None:
        self.dropped = why.reason
        self.detail = why.detail

    def takes_rule(self, change: str) -> bool:
        """May a rule read the row otherwise than a stored run did? If not, that is its fault."""
        if self.is_stored:
            self.faults.append(change)
        return not self.is_stored

    def first(self, *names: str) -> str:
        """The first of these columns that has a value here, or ""."""
        for name in names:
            if self.get(name) not in EMPTY and name not in self.ignored:
                return name
        return ""

    def put(self, **values: Any) -> None:
        """Set columns of our own. ignore_columns does not hide those."""
        self.update(values)
        self.ignored = [name for name in self.ignored if name not in values]

    def decoded(self, name: str) -> Any:
        """A column that is meant to be a list or a mapping, also if it was saved as text."""
        value = self.get(name)
        if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
            return value
        parsed = parse_literal(value)
        if parsed is None and is_too_deep(value):
            raise self.error(f"{name}: {TOO_DEEP}")
        if parsed is None:
            raise self.unusable(f"{name} looks like a mapping or a list, but is not valid JSON")
        if lacks_commas(value):
            raise self.unusable(
                f"{name} is a list with no commas, as numpy prints an array. "
                "Save the data as JSONL or Parquet, or call tolist() on each cell first"
            )
        return parsed

    def text_or_list(self, name: str) -> Any:
        """An answer. The cell ['Paris', 'City of Light'] is two answers; [0, 1] is an interval.

        JSON and Parquet have lists of their own, so a string from them is meant as a string.
        """
        value: Any = self.get(name)
        parsed = parse_literal(value) if self.from_table and "[" in str(value) else None
        if parsed and isinstance(parsed, list) and all(isinstance(item, str) for item in parsed):
            return self.decoded(name)
        return value

    def number(self, name: str, value: Any) -> float:
        """`value`, which came from the column `name`, as a finite number."""
        if isinstance(value, bool) or not math.isfinite(as_float(value)):
            raise self.unusable(f"{name} must be a finite number, like 0.5 or 1000", repr(value))
        return float(value)


def parse_literal(value: Any) -> Any:
    """Read JSON, or Python's spelling as pandas writes it. None if it is neither, or too deep."""
    if not isinstance(value, str):
        return value
    if is_too_deep(value):
        return None
    for parse in (json.loads, ast.literal_eval):  # literal_eval reads constants and runs nothing
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return parse(value.strip())
    return None


def is_too_deep(text: str) -> bool:
    """Counted in the text, since a parser gives up on the deepest without saying why."""
    if sum(map(text.count, "[{(")) < MAX_DEPTH:  # the usual case
        return False
    brackets = re.findall(r"[][{}()]", QUOTED.sub("", text))
    depths = itertools.accumulate(1 if bracket in "[{(" else -1 for bracket in brackets)
    return max(depths, default=0) >= MAX_DEPTH


def lacks_commas(text: str) -> bool:
    """Does one string follow another? Python would read ['good' 'bad'] as ['goodbad']."""
    if not re.search(r"""["']\s+["']""", text):  # the usual case, and far quicker to rule out
        return False
    tokens = tokenize.generate_tokens(io.StringIO(text.strip()).readline)
    kinds = [token.type for token in tokens if token.type != tokenize.NL]
    return (tokenize.STRING, tokenize.STRING) in itertools.pairwise(kinds)
