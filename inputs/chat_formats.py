"""Chat messages as data sets spell them, brought to the one form that chat templates read.

{"role": "user", "content": "How deep is the well?"}
{"role": "assistant", "content": "", "tool_calls": [
    {"type": "function", "function": {"name": "gauge", "arguments": {"unit": "m"}}}]}
{"role": "tool", "content": "37"}
"""

import json
import re
from typing import Any

from plainloop.inputs.row import Row, parse_literal
from plainloop.models.tokenizer import Message, Messages, said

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
