"""Chat templates: the small jinja programs that turn a list of messages into a model's own format.

Skip this file on a first reading. It runs a template as transformers does, without transformers.
"""

import json
import re
from datetime import datetime
from pathlib import Path
from typing import Any

from plumbing.messages import UserError, first_line, require

Message = dict[str, Any]  # {"role": "user", "content": "..."}, perhaps with tool_calls
Messages = list[Message]

# Data sets keep an assistant's reasoning under any of these names, or inside <think> tags.
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
THINK, END_THINK = "<think>", "</think>"


def compile_template(source: str, folder: Path, now: datetime | None = None) -> Any:
    """A template is a stranger's program, so it runs in jinja's sandbox.

    Some templates print today's date. They are told that it is `now`, so that a run which is
    resumed tomorrow sees the prompts that it saw today.
    """
    sandbox = require("jinja2.sandbox", "hf")

    def raise_exception(message: str) -> None:
        raise ValueError(message)

    def tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # jinja's own escapes < >

    jinja = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = tojson
    jinja.globals["raise_exception"] = raise_exception
    jinja.globals["strftime_now"] = (now or datetime.now()).strftime

    # {% generation %} only marks the assistant's text for transformers. It renders as nothing.
    source = re.sub(r"({%[-+]?\s*)generation(\s*[-+]?%})", r"\1if true\2", source)
    source = re.sub(r"({%[-+]?\s*)endgeneration(\s*[-+]?%})", r"\1endif\2", source)
    try:
        return jinja.from_string(source)
    except Exception as error:
        message = f"model: the chat template in {folder} is broken: {first_line(error)}"
        raise UserError(message) from error


def run_template(template: Any, messages: Messages, variables: dict[str, Any]) -> str:
    """Raises ValueError, to which the caller can add the row that it failed on."""
    messages = [standard_fields(message) for message in messages]
    try:
        return template.render(variables, messages=messages)
    except Exception as error:
        failure = error
    # Most templates want the arguments of a tool call as a mapping. DeepSeek's want JSON text.
    try:
        return template.render(variables, messages=[arguments_as_text(m) for m in messages])
    except Exception:
        raise ValueError(f"the model's chat template failed: {first_line(failure)}") from failure


def standard_fields(message: Message) -> Message:
    """Leave out null fields, and offer the reasoning under both names that templates look for."""
    fields = {name: value for name, value in message.items() if value is not None}
    for name in REASONING_FIELDS:
        if name in fields:
            return {"thinking": fields[name], **fields, "reasoning_content": fields[name]}
    return fields


def arguments_as_text(message: Message) -> Message:
    calls = []
    for call in message.get("tool_calls") or []:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls} if calls else message


def content_as_parts(message: Message) -> Message:
    """The form that the templates of some vision-language models insist on."""
    if not isinstance(message.get("content"), str):
        return message
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def split_reasoning(message: Message) -> tuple[str, str]:
    """(what the assistant thought, what it then said), from either way of storing the two."""
    content = message.get("content") or ""
    if END_THINK in content:
        thought, _, said = content.rpartition(END_THINK)
        return thought.strip().removeprefix(THINK).strip(), said
    return str(standard_fields(message).get("reasoning_content", "")).strip(), content


def opens_thinking(prompt_text: str) -> bool:
    """R1's and Qwen3.5's templates write <think> themselves, so the reply starts inside it."""
    return prompt_text.rstrip().endswith(THINK)


def without_think_tag(reply: str) -> str:
    """The reply as it goes on after a prompt that has written <think> already."""
    if not reply.lstrip().startswith(THINK):
        return reply
    return reply.lstrip().removeprefix(THINK).lstrip("\n")
