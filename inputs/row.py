"""One row of a user's data: its columns, where it came from, and ways to read a column.

A CSV cell is always text. It becomes a list or a number only when the code that knows what the
column means asks for one, so that an answer of 007 never turns into 7.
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

from plainloop.models.tokenizer import Tokenizer
from plainloop.plumbing.messages import UserError
from plainloop.plumbing.settings import as_float

# A bracket may just open a prompt, as in "[INST] ...". So in a column that may be plain text, only
# a list of messages counts as a list. It opens like  [{"role": ...
OPENS_MESSAGES = re.compile(
    r"""\s*\[\s*\{\s*["'](role|content|from|value|tool_calls|reasoning_content)["']"""
)
EMPTY: tuple[Any, ...] = (None, "", [])
AS_JSON = json.JSONEncoder(default=str, separators=(",", ":"), check_circular=False)


@functools.lru_cache(maxsize=1024)  # every row has the same few
def column_name(name: str) -> str:
    """The name that we know a column by: " Final Answer" is final_answer."""
    return "_".join(str(name).lower().split())


class Dropped(Exception):
    """This row cannot be learned from. The message says why, in words that other rows can share."""


class Row(dict[str, Any]):
    """A row's columns, under their lower-case names. Once it is encoded, it has token ids too."""

    prompt_ids: Sequence[int] = ()
    replies: Sequence[list[int]] = ()  # the finished ones that it brings: none, one, or a pair
    taught: Sequence[int] = ()  # for sft.py: 1 for each token of the reply that is learned

    dropped = ""  # why it is left out, if it is
    from_table = False  # were the values cells of a CSV or TSV file?
    thought_tags = Tokenizer.thought_tags  # how the model marks its reasoning
    thinking = False  # does the prompt, as the model reads it, end inside such a thought?
    given: dict[str, Any] = {}  # for mode=sample: the columns as the file has them

    def __init__(self, values: dict[str, Any], where: str, ignored: Collection[str] = ()) -> None:
        self.where = where  # such as "mine.csv, line 7", for messages
        self.ignored = list(map(column_name, ignored))  # they go to rewards, and nowhere else
        self.used: set[str] = set()  # the columns that went into the prompt, replies or answer
        self.spelled: dict[str, str] = {}  # {as written: our name}. A reward may ask for testCases
        self.filled: dict[str, str] = {}  # what prompt_template took from each column
        self.notes: list[str] = []  # what befell it, in words that other rows can share
        self.faults: list[str] = []  # ways in which the model would not learn what it says
        for written, value in values.items():
            name = column_name(written)
            if name in self:
                raise self.error(f"the column {name} appears twice")
            is_nan = isinstance(value, float) and math.isnan(value)  # how pandas says "empty"
            self[name] = None if is_nan else value
            if written.strip() != name:
                self.spelled[written.strip()] = name

    def as_line(self) -> str:
        """All of it on one line of JSON, for the cache."""
        attributes = vars(self) | {"used": sorted(self.used), "taught": bytes(self.taught).hex()}
        return AS_JSON.encode([self, attributes]) + "\n"

    @classmethod
    def from_line(cls, line: str | bytes) -> "Row":
        columns, attributes = json.loads(line)
        row = cls(columns, "")
        vars(row).update(attributes)
        row.used = set(attributes["used"])
        row.taught = list(bytes.fromhex(attributes["taught"]))
        return row

    def error(self, message: str) -> UserError:
        return UserError(f"{self.where}: {message}")

    def has(self, *names: str) -> bool:
        """Is one of these columns here, even if it is empty?"""
        return any(name in self and name not in self.ignored for name in names)

    def first(self, *names: str) -> str:
        """The first of these columns that has a value here, or ""."""
        for name in names:
            if self.get(name) not in EMPTY and name not in self.ignored:
                return name
        return ""

    def take(self, *names: str) -> str:
        """The same, and that column now counts as read."""
        name = self.first(*names)
        self.used.add(name)
        return name

    def put(self, **values: Any) -> None:
        """Set columns that are ours, and so count as read."""
        self.update(values)
        self.used.update(values)
        self.ignored = [name for name in self.ignored if name not in values]

    def decoded(self, name: str) -> Any:
        """A column that is meant to be a list or a mapping, also if it was saved as text."""
        value = self.get(name)
        if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
            return value
        parsed = parse_literal(value)
        if parsed is None:
            raise self.error(f"{name} looks like a mapping or a list, but is not valid JSON")
        if lacks_commas(value):
            raise self.error(
                f"{name} is a list with no commas, as numpy prints an array. "
                "Save the data as JSONL or Parquet, or call tolist() on each cell first"
            )
        return parsed

    def structured(self, name: str) -> Any:
        """A column that may be plain text or a list of messages."""
        value = self.get(name)
        is_spelled_out = isinstance(value, str) and OPENS_MESSAGES.match(value)
        return self.decoded(name) if is_spelled_out else value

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
            raise self.error(
                f"{name} must be a finite number, like 0.5 or 1000, not {str(value)[:40]!r}"
            )
        return float(value)


def parse_literal(value: Any) -> Any:
    """Read JSON, or Python's spelling as pandas writes it. None if a text is neither."""
    if not isinstance(value, str):
        return value
    for parse in (json.loads, ast.literal_eval):  # literal_eval reads constants and runs nothing
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return parse(value.strip())
    return None


def lacks_commas(text: str) -> bool:
    """Does one string follow another? Python would read ['good' 'bad'] as ['goodbad']."""
    if not re.search(r"""["']\s+["']""", text):  # the usual case, and far quicker to rule out
        return False
    tokens = tokenize.generate_tokens(io.StringIO(text.strip()).readline)
    kinds = [token.type for token in tokens if token.type != tokenize.NL]
    return (tokenize.STRING, tokenize.STRING) in itertools.pairwise(kinds)
