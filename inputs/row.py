"""One row of a user's data, and ways to read a column: as text, a number, a list or messages.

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
from plainloop.models.tokenizer import Message, Messages, Tokenizer, said
from plainloop.plumbing.settings import as_float

# A bracket may just open a prompt, as in "[INST] ...", and a reply may be any JSON. So in a column
# that may be plain text, only what opens like  [{"role": ...  and names a role counts as messages.
OPENS_MESSAGES = re.compile(
    r"""\s*(\[\s*)?\{\s*["'](role|content|from|value|tool_calls|reasoning_content)["']"""
)
NAMES_A_ROLE = re.compile(r"""["'](role|from)["']\s*:\s*["'](\w+)["']""")
MESSAGE_FIELDS = ({"role", "content"}, {"from", "value"})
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
    was_text = False  # was the prompt a string, before a system column made messages of it?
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
        opening = isinstance(value, str) and OPENS_MESSAGES.match(value)
        if not opening:
            return value
        if not opening[1]:  # only a table needs to spell out a lone message
            fields = parse_literal(value) if self.from_table else None
            if not isinstance(fields, dict) or set(fields) not in MESSAGE_FIELDS:
                return value
        roles = {role.lower() for _, role in NAMES_A_ROLE.findall(str(value))}
        return value if roles.isdisjoint([*ROLES, *ROLES.values()]) else self.decoded(name)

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


# --------------------------------------------------------------------------------------------------
# Messages, from the ways that data sets spell them to the one form that chat templates read:
#
#     {"role": "user", "content": "How deep is the well?"}
#     {"role": "assistant", "content": "", "tool_calls": [
#         {"type": "function", "function": {"name": "gauge", "arguments": {"unit": "m"}}}]}
#     {"role": "tool", "content": "37"}

ROLES = {
    "human": "user",
    "gpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "developer": "system",  # OpenAI
    "function": "tool",  # OpenAI, before it had tool calls
    "observation": "tool",  # ShareGPT
    "tool_response": "tool",  # ms-swift
}
# ShareGPT and ms-swift give a call a turn of its own, whose text is the call as JSON.
CALL_ROLES = ("function_call", "tool_call")
# The fields by which data sets say whether a turn is to be learned. We keep it as `weight`.
TURN_FLAGS = "weight loss loss_mask step_loss_mask calculate_loss train training trainable".split()
LIKE_A_FLAG = re.compile("mask|skip|train|loss|learn|weight|ignore")


def as_messages(prompt: str | Messages, role: str = "user") -> Messages:
    return [said(role, prompt)] if isinstance(prompt, str) else prompt


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def text_or_messages(row: Row, column: str) -> Any:
    """A column's value as text or as chat messages. One that is empty gives ""."""
    value = row.structured(column) if row.take(column) else ""
    if isinstance(value, str):
        return value
    turns = as_list(value)
    # A table gives every message and call the fields of all the others, filled with nulls. Saved
    # as JSON they are still there, and show in the user's turns, which have no nulls of their own.
    if any(isinstance(t, dict) and t.get("role") == "user" and None in t.values() for t in turns):
        turns = without_nulls(turns)
    messages: Messages = []
    try:
        for turn in turns:
            message = read_message(row, turn)
            if message["role"] not in CALL_ROLES:
                messages.append(message)
                continue
            # A call belongs to the assistant's turn, with whatever it said or called just before.
            if not messages or messages[-1]["role"] != "assistant":
                messages.append(message | said("assistant", ""))
            messages[-1].setdefault("tool_calls", []).extend(read_calls(message["content"]))
            if message.get("weight") == 0:
                messages[-1]["weight"] = 0
    except ValueError as error:
        raise row.error(f"{column} {error}") from None
    return messages


def without_nulls(value: Any, but: str = "") -> Any:
    """With no null in any mapping, at any depth, but under the one key."""
    if isinstance(value, list):
        return [without_nulls(item, but) for item in value]
    if isinstance(value, dict):
        kept = [key for key in value if value[key] is not None or key == but]
        return {key: without_nulls(value[key], but) for key in kept}
    return value


def read_message(row: Row, turn: Any) -> Message:
    """One turn, from role and content or from ShareGPT's from and value. Other fields stay."""
    fields = turn if isinstance(turn, dict) else {}
    message = {name: value for name, value in fields.items() if value is not None}
    role = message.get("role", message.pop("from", None))
    content = message.get("content", message.pop("value", None))

    if calls := message.pop("tool_calls", None) or message.pop("function_call", None):
        message["tool_calls"] = read_calls(calls)
        content = content or ""
    for name in row.ignored:
        message.pop(name, None)
    if not isinstance(role, str) or content is None:
        raise ValueError("must be text, or a list of messages that each have a role and content")
    role = ROLES.get(role.lower(), role.lower())
    if role == "assistant" or role in CALL_ROLES:
        read_flags(row, message)
    return message | said(role, read_content(content, role))


def read_flags(row: Row, message: Message) -> None:
    """Set `weight` to 0 on a turn that is not to be learned. An unreadable mark is a fault."""
    for name in list(filter(LIKE_A_FLAG.search, message)):
        value = str(message[name]).lower().removesuffix(".0")
        if name not in TURN_FLAGS or value not in ("0", "1", "false", "true"):
            row.faults.append(
                f"a turn has a {name} that we cannot follow. Mark a turn that is not to be "
                f'learned with "weight": 0, or set ignore_columns=[{name}]'
            )
        elif value in ("0", "false"):
            message["weight"] = 0


def read_content(content: Any, role: str) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list):
        if all(isinstance(part, dict) and part.get("text") is not None for part in content):
            return "".join(str(part["text"]) for part in content)
    if role == "tool" or role in CALL_ROLES:  # a result or a call may be any JSON value
        return json.dumps(content, ensure_ascii=False)
    raise ValueError(f"has a message of {str(content)[:60]}, but only text is supported")


def read_calls(value: Any) -> list[dict[str, Any]]:
    """One call or a list of them, perhaps saved as text."""
    calls = as_functions(as_list(parse_literal(value)))
    if calls is None:
        raise ValueError(f"has a tool call that is not JSON with a name: {str(value)[:60]}")
    for call in calls:
        # OpenAI saves the arguments as JSON text, which most templates would quote a second time.
        # Text that is not JSON stays: a rejected reply may be wrong in just that way.
        arguments = call["function"].get("arguments") or {}
        decoded = parse_literal(arguments)
        call["function"]["arguments"] = decoded if isinstance(decoded, dict) else arguments
    return calls


def as_functions(entries: list[Any]) -> list[dict[str, Any]] | None:
    """Calls or schemas, each as {"type": "function", "function": {"name": ...}}. Else None."""
    functions = []
    for entry in map(parse_literal, entries):
        if not isinstance(entry, dict):
            return None
        if not isinstance(entry.get("function"), dict):
            entry = {"function": {name: value for name, value in entry.items() if name != "type"}}
        if not isinstance(entry["function"].get("name"), str):
            return None
        # A template prints a schema as it stands, so its keys keep their order.
        functions.append(entry if "type" in entry else {"type": "function", **entry})
    return functions
