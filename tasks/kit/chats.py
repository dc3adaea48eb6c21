"""Chat messages as data sets spell them, brought to the one form that chat templates read.

    {"role": "user", "content": "How deep is the well?"}
    {"role": "assistant", "content": "", "tool_calls": [
        {"type": "function", "function": {"name": "gauge", "arguments": {"unit": "m"}}}]}
    {"role": "tool", "content": "37"}

Skip this file on a first reading.
"""

import json
from typing import Any

from models.chat_template import Message, Messages
from tasks.kit.row import Row, parse_literal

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


def text_or_messages(row: Row, column: str) -> str | Messages:
    """A column's value as text or as chat messages."""
    value = row.structured(column)
    if isinstance(value, str):
        return value
    try:
        return read_messages(value if isinstance(value, list) else [value])
    except ValueError as error:
        raise row.error(f"{column} {error}") from None


def read_messages(turns: list[Any]) -> Messages:
    messages: Messages = []
    for turn in turns:
        message = read_message(turn)
        if message["role"] not in CALL_ROLES:
            messages.append(message)
            continue
        # A call belongs to the assistant's turn, with whatever it said or called just before.
        if not messages or messages[-1]["role"] != "assistant":
            messages.append(message | {"role": "assistant", "content": ""})
        earlier_calls = messages[-1].get("tool_calls", [])
        messages[-1]["tool_calls"] = earlier_calls + read_calls(message["content"])
    return messages


def read_message(turn: Any) -> Message:
    """One turn, from role and content or from ShareGPT's from and value. Other fields stay."""
    fields = turn if isinstance(turn, dict) else {}
    # Parquet gives every message the fields of all the others, filled with nulls.
    message = {name: value for name, value in fields.items() if value is not None}
    role = message.pop("from", None)
    role = message.get("role") or role
    content = message.pop("value", None)
    content = message.get("content", content)

    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if calls:
        message["tool_calls"] = read_calls(calls)
        content = content or ""
    if not isinstance(role, str) or content is None:
        raise ValueError("must be text, or a list of messages that each have a role and content")
    role = ROLES.get(role.lower(), role.lower())
    return message | {"role": role, "content": read_content(content, role)}


def read_content(content: Any, role: str) -> str:
    if isinstance(content, str):
        return content
    is_list = isinstance(content, list) and all(isinstance(part, dict) for part in content)
    if is_list and all(part.get("text") is not None for part in content):
        return "".join(str(part["text"]) for part in content)
    if role == "tool" or role in CALL_ROLES:  # a result or a call may be any JSON value
        return json.dumps(content, ensure_ascii=False)
    if is_list:
        kind = next(part.get("type") for part in content if part.get("text") is None)
        raise ValueError(f"has a message with a part of type {kind}, but only text is supported")
    raise ValueError(f"has a message whose content is not text: {str(content)[:40]}")


def read_calls(value: Any) -> list[dict[str, Any]]:
    """One call or a list of them, perhaps saved as text."""
    parsed = parse_literal(value) if isinstance(value, str) else value
    calls = []
    for entry in parsed if isinstance(parsed, list) else [parsed]:
        call = as_function(entry)
        if call is None:
            raise ValueError(f"has a tool call that is not JSON with a name: {str(value)[:60]}")
        arguments = call["function"].get("arguments") or {}
        if isinstance(arguments, str):
            # OpenAI saves them as JSON text, which most templates would quote a second time.
            # Text that is not JSON stays: a rejected reply may be wrong in just that way.
            decoded = parse_literal(arguments)
            arguments = decoded if isinstance(decoded, dict) else arguments
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return calls


def as_function(entry: Any) -> dict[str, Any] | None:
    """A call or a schema as {"type": "function", "function": {"name": ...}}. None if neither."""
    if not isinstance(entry, dict):
        return None
    if not isinstance(entry.get("function"), dict):
        entry = {"function": {name: value for name, value in entry.items() if name != "type"}}
    if not isinstance(entry["function"].get("name"), str):
        return None
    # A template prints a schema as it stands, so its keys keep their order.
    return entry if "type" in entry else {"type": "function", **entry}


def read_tools(row: Row) -> list[dict[str, Any]] | None:
    """The schemas in the row's `tools` column. None if that holds something else."""
    listed = row.decoded("tools")
    if not isinstance(listed, list):
        return None
    schemas = []
    for entry in listed:
        schema = as_function(parse_literal(entry) if isinstance(entry, str) else entry)
        if schema is None:
            return None
        schemas.append(schema)
    return schemas
