"""Chat messages, from the ways that datasets spell them to the one form that templates read:

{"role": "user", "content": "How deep is the well?"}
{"role": "assistant", "content": "", "tool_calls": [
    {"type": "function", "function": {"name": "gauge", "arguments": {"unit": "m"}}}]}
{"role": "tool", "content": "37"}
"""

import copy
import json
import re
from typing import Any

from plainloop.inputs.row import Dropped, Row, parse_literal
from plainloop.models.chat import Message, Messages, said

# A bracket may just open a prompt, as in "[INST] ...", and a reply may be any JSON. So in a column
# that may be plain text, only what opens like  [{"role": ...  and names a role counts as messages.
OPENS_MESSAGES = re.compile(
    r"""\s*(\[\s*)?\{\s*["'](role|content|from|value|tool_calls|reasoning_content)["']"""
)
NAMES_A_ROLE = re.compile(r"""["'](role|from)["']\s*:\s*["'](\w+)["']""")
MESSAGE_FIELDS = ({"role", "content"}, {"from", "value"})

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
# The fields by which datasets say whether a turn is in the loss. We keep it as `weight`.
TURN_FLAGS = "weight loss loss_mask step_loss_mask calculate_loss train training trainable".split()
YES = ("1", "true")
NO = ("0", "false")
LIKE_A_FLAG = re.compile("mask|skip|train|loss|learn|weight|ignore")


def as_messages(prompt: str | Messages, role: str = "user") -> Messages:
    return [said(role, prompt)] if isinstance(prompt, str) else prompt


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def structured(row: Row, column: str) -> Any:
    """A column's value, decoded if it is messages that were saved as text."""
    value = row.get(column)
    opening = isinstance(value, str) and OPENS_MESSAGES.match(value)
    if not opening:
        return value
    is_list = bool(opening[1])
    if not is_list:  # only a table needs to spell out a lone message
        fields = parse_literal(value) if row.from_table else None
        if not isinstance(fields, dict) or set(fields) not in MESSAGE_FIELDS:
            return value
    roles = {role.lower() for _, role in NAMES_A_ROLE.findall(str(value))}
    return value if roles.isdisjoint([*ROLES, *ROLES.values()]) else row.decoded(column)


def text_or_messages(row: Row, column: str) -> Any:
    """A column's value as text or as chat messages. One that is empty gives ""."""
    return read_dialogue(row, column, structured(row, column) if row.first(column) else "")


def reply_in(row: Row, column: str) -> Any:
    """The same for a reply, which may also be a list of tool calls."""
    return as_calling_turn(row, row.get(column)) or text_or_messages(row, column)


def as_calling_turn(row: Row, reply: Any) -> Messages:
    """In a row with tools, a reply of JSON calls is for the template to write. Any other: []."""
    tools = template_columns(row).get("tools") if row.first("tools") else None
    calls = as_functions(as_list(parse_literal(reply))) if tools else None
    if not tools or not calls:
        return []
    names = {tool["function"]["name"] for tool in tools}
    functions = [call["function"] for call in calls]
    if not all(function["name"] in names or "arguments" in function for function in functions):
        return []  # it is only JSON with a name in it
    if not row.takes_rule("the reply is now read as tool calls"):
        return []
    if any(function.keys() - {"name", "arguments", "id"} for function in functions):
        raise row.unusable("a call in the reply must have only a name and arguments", str(reply))
    return [said("assistant", "") | {"tool_calls": read_calls(copy.deepcopy(calls))}]


def read_dialogue(row: Row, column: str, value: Any) -> Any:
    """A value from this column, as text or as chat messages."""
    if isinstance(value, str):
        return value
    try:
        return read_turns(row, as_list(value))
    except Dropped as why:
        raise row.unusable(f"{column} {why.reason}", why.detail) from None


def read_turns(row: Row, turns: list[Any]) -> Messages:
    # A table gives every message and call the fields of all the others, filled with nulls. Saved
    # as JSON they are still there, and show in the user's turns, which have no nulls of their own.
    users = (turn for turn in turns if isinstance(turn, dict) and turn.get("role") == "user")
    if any(None in turn.values() for turn in users):
        turns = without_nulls(turns)

    messages: Messages = []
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
    return messages


def untaught(prompt: Any) -> Any:
    """Keep a prompt out of the loss mask, even the assistant's earlier turns in it."""
    if isinstance(prompt, str):
        return prompt
    return [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in prompt]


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
    # ignore_columns=[weight] may be meant for the row's column. A turn at 0 stays out of the loss.
    for name in message.keys() & row.ignored:
        is_marked_0 = name in TURN_FLAGS and flag_in(message, name) in NO
        if not is_marked_0 or not row.takes_rule(f"a turn's {name} of 0 is now followed"):
            del message[name]
    if not isinstance(role, str) or content is None:
        raise Dropped("must be text, or a list of messages that each have a role and content")
    role = ROLES.get(role.lower(), role.lower())
    if role == "assistant" or role in CALL_ROLES:
        read_flags(row, message)
    return message | said(role, read_content(content, role))


def flag_in(message: Message, name: str) -> str:
    return str(message.get(name)).lower().removesuffix(".0")


def read_flags(row: Row, message: Message) -> None:
    """Set `weight` to 0 on a turn that is not in the loss. An unreadable mark is a fault."""
    for name in list(filter(LIKE_A_FLAG.search, message)):
        value = flag_in(message, name)
        if name not in TURN_FLAGS or value not in YES + NO:
            row.faults.append(
                f"a turn has a {name} that we cannot follow. Keep a turn out of the loss "
                f'with "weight": 0, or set ignore_columns=[{name}]'
            )
        elif value in NO:
            message["weight"] = 0


def read_content(content: Any, role: str) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list):
        if all(isinstance(part, dict) and part.get("text") is not None for part in content):
            return "".join(str(part["text"]) for part in content)
    if role == "tool" or role in CALL_ROLES:  # a result or a call may be any JSON value
        return json.dumps(content, ensure_ascii=False)
    raise Dropped("has a message that is not text, and only text is supported", str(content))


def read_calls(value: Any) -> list[dict[str, Any]]:
    """One call or a list of them, perhaps saved as text."""
    calls = as_functions(as_list(parse_literal(value)))
    if calls is None:
        raise Dropped("has a tool call that is not JSON with a name", str(value))
    for call in calls:
        # OpenAI saves the arguments as JSON text, which most templates would quote a second time.
        # Text that is not JSON stays: a rejected reply may be wrong in just that way.
        arguments = call["function"].get("arguments") or {}
        decoded = parse_literal(arguments)
        call["function"]["arguments"] = decoded if isinstance(decoded, dict) else arguments
    return calls


def template_columns(row: Row) -> dict[str, Any]:
    """The row's own `tools` and `chat_template_kwargs`, if it has them."""
    columns: dict[str, Any] = {}
    tools = row.decoded(row.first("tools"))
    if without_nulls(tools, but="default") != tools:  # a schema has no other nulls of its own
        tools = without_nulls(tools)
    if isinstance(tools, list) and (schemas := as_functions(tools)):  # it may hold something else
        columns["tools"] = schemas
    if row.first("chat_template_kwargs"):
        columns["chat_template_kwargs"] = arguments = row.decoded("chat_template_kwargs")
        if not isinstance(arguments, dict):
            raise row.unusable('chat_template_kwargs must be like {"enable_thinking": false}')
    return columns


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
