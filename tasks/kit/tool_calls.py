"""Tool calls in a chat template's own form, as in TRL's environments. A reader can skip this.

The template shows the model a JSON schema of each tool. The model answers with

    <tool_call>{"name": "add", "arguments": {"a": 2, "b": 3}}</tool_call>

and the result comes back in a turn of the role "tool". A call is only ever parsed as JSON and
looked up among the tools; nothing that the model wrote is executed.
"""

import inspect
import json
import re
from dataclasses import dataclass, field
from typing import Any

from plumbing.messages import UserError, first_line, require

NOT_TOOLS = ("reset", "get_reward", "parse_tool_calls")
CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)


@dataclass
class Call:
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    mistake: str = ""  # why it cannot be made, if it cannot

    def in_message(self) -> dict[str, Any]:
        """The call as an entry of an assistant message's `tool_calls`."""
        return {"type": "function", "function": {"name": self.name, "arguments": self.arguments}}


def tool_names(cls: type) -> list[str]:
    """Every public method is a tool. They are in alphabetical order, as in TRL."""
    methods = inspect.getmembers(cls, inspect.isfunction)
    return [name for name, _ in methods if not name.startswith("_") and name not in NOT_TOOLS]


def describe_tools(instance: Any) -> list[dict[str, Any]]:
    """A JSON schema for each tool, from its type hints and its docstring."""
    schemas = []
    for name in tool_names(type(instance)):
        utils = require("transformers.utils", "transformers", "an environment with tools")
        try:
            schemas.append(utils.get_json_schema(getattr(instance, name)))
        except Exception as error:
            raise UserError(
                f"environment: the tool {name} needs type hints and a docstring with Args, or a "
                f"name that starts with _ if it is no tool: {first_line(error)}"
            ) from error
    return schemas


def parse_calls(text: str) -> list[Call]:
    """The calls in one turn of the model's. One that it only thought about is not made."""
    calls = []
    for written in CALL.findall(text.rpartition("</think>")[2]):
        try:
            calls.append(as_call(json.loads(written)))
        except (ValueError, RecursionError) as error:
            calls.append(Call("unknown", mistake=f"the call is not valid JSON: {error}"))
    return calls


def as_call(parsed: Any) -> Call:
    """From {"name": ..., "arguments": {...}}."""
    if not isinstance(parsed, dict) or not isinstance(parsed.get("name"), str):
        return Call("unknown", mistake='a call must be {"name": ..., "arguments": {...}}')
    arguments = parsed.get("arguments", {})
    if not isinstance(arguments, dict):
        return Call(parsed["name"], mistake="the arguments must be a JSON object")
    return Call(parsed["name"], arguments)


def without_calls(text: str) -> str:
    return CALL.sub("", text).strip()
