"""One row of a user's data: its columns, where it came from, and ways to read a column.

A CSV cell is always text. It becomes a list or a number only when the code that knows what the
column means asks for one, so that an answer of 007 never turns into 7.
"""

import ast
import io
import itertools
import json
import math
import re
import tokenize
from typing import Any

from plumbing.messages import UserError

# Columns that hold a list whenever their text opens with a bracket. So do those that end in _ids.
LIST_COLUMNS = ("responses", "completions", "scores", "rewards", "gold_paths", "history")
# In other columns a bracket may just open a prompt, as in "[INST] ...". There we look for a list
# of messages or of sound phrases, which opens like  [{"role": ...
RECORD_KEYS = "role|content|from|value|tool_calls|reasoning_content|phrase|segments"
OPENS_RECORDS = re.compile(rf"""\s*\[\s*\{{\s*["']({RECORD_KEYS})["']""")
OPENS_STRINGS = re.compile(r"""\s*\[\s*["']""")


def column_name(name: str) -> str:
    """The name that we know a column by: " Final Answer" is final_answer."""
    return "_".join(str(name).lower().split())


class Row(dict[str, Any]):
    """A row's columns, under their lower-case names."""

    __slots__ = ("where", "spelled", "from_table", "thinking", "used")

    def __init__(self, values: dict[str, Any], where: str) -> None:
        self.where = where  # such as "mine.csv, line 7", for messages
        self.from_table = False  # were the values cells of a CSV or TSV file?
        self.thinking = False  # does the prompt, as the model reads it, end inside <think>?
        self.used: set[str] = set()  # the columns that went into the prompt, replies or answer
        # (as written, our name) for each column that we renamed: a reward may ask for testCases.
        self.spelled: list[tuple[str, str]] = []
        for written, value in values.items():
            name = column_name(written)
            if name in self:
                raise self.error(f"the column {name} appears twice")
            self[name] = value
            if written.strip() != name:
                self.spelled.append((written.strip(), name))

    def error(self, message: str) -> UserError:
        return UserError(f"{self.where}: {message}")

    def first(self, *names: str) -> str | None:
        """The first of these columns that has a value here."""
        for name in names:
            if self.get(name) not in (None, "", []):
                return name
        return None

    def decoded(self, name: str) -> Any:
        """A column that is meant to be a list or a mapping, also if it was saved as text."""
        value = self.get(name)
        if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
            return value
        parsed = parse_literal(value)
        if parsed is None:
            kind = "list" if value.lstrip().startswith("[") else "mapping"
            raise self.error(f"{name} looks like a {kind} but is not valid JSON")
        if lacks_commas(value):
            raise self.error(
                f"{name} is a list with no commas, as numpy prints an array. "
                "Save the data as JSONL or Parquet, or call tolist() on each cell first"
            )
        return parsed

    def structured(self, name: str) -> Any:
        """A column that may be plain text or a list, such as a prompt or its messages."""
        value = self.get(name)
        if not isinstance(value, str):
            return value
        holds_lists = name in LIST_COLUMNS or name.endswith("_ids")
        if (holds_lists and value.lstrip().startswith("[")) or OPENS_RECORDS.match(value):
            return self.decoded(name)
        return value

    def text_or_list(self, name: str) -> Any:
        """An answer. The cell ['Paris', 'City of Light'] is two answers; [0, 1] is an interval.

        JSON and Parquet have lists of their own, so a string from them is meant as a string.
        """
        value = self.get(name)
        if not (self.from_table and isinstance(value, str) and OPENS_STRINGS.match(value)):
            return value
        parsed = parse_literal(value)
        if isinstance(parsed, list) and all(isinstance(item, str) for item in parsed):
            return self.decoded(name)
        return value

    def number(self, name: str, value: Any) -> float:
        """`value`, which came from the column `name`, as a finite number."""
        try:
            number = float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if math.isfinite(number) and not isinstance(value, bool):
            return number
        message = f"{name} must be a finite number, not {str(value)[:40]!r}"
        if "," in str(value):
            message += " (a comma is ambiguous: write 0.5, or 1000)"
        raise self.error(message)


def parse_literal(text: str) -> Any:
    """Read JSON, or Python's spelling as pandas writes it. None if it is neither."""
    # literal_eval reads constants and runs nothing.
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text.strip())
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue
    return None


def lacks_commas(text: str) -> bool:
    """Does one string follow another? Python would read ['good' 'bad'] as ['goodbad']."""
    if not re.search(r"""["']\s+["']""", text):  # the usual case, and far quicker to rule out
        return False
    tokens = tokenize.generate_tokens(io.StringIO(text.strip()).readline)
    kinds = [token.type for token in tokens if token.type != tokenize.NL]
    return (tokenize.STRING, tokenize.STRING) in itertools.pairwise(kinds)
