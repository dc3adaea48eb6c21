"""The messages of a chat, and the places in them where an assistant's reasoning may be."""

from collections.abc import Sequence
from typing import Any

Message = dict[str, Any]  # {"role": "user", "content": "..."}, perhaps with tool_calls
Messages = list[Message]
Arguments = dict[str, Any]  # for a chat template: `tools`, `enable_thinking` and so on

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
THINK_TAGS = ["<think>", "</think>"]


def said(role: str, content: Any) -> Message:
    return {"role": role, "content": content}


def is_only_text(message: Message) -> bool:
    """It has no tool call, no field of reasoning and no mark for the loss."""
    return message.keys() == {"role", "content"}


def without_opening(reply: str, opening: str) -> str:
    """For a reply whose prompt has opened its thought already."""
    return reply.lstrip().removeprefix(opening).lstrip("\n")


def split_reply_start(prompt: Messages) -> tuple[Messages, str]:
    """A last message of the assistant's is the start of the reply, which the model continues."""
    if prompt[-1]["role"] == "assistant" and not prompt[-1].get("tool_calls"):
        return prompt[:-1], prompt[-1]["content"]
    return prompt, ""


def reasoning_field(message: Message) -> Any:
    """Datasets keep an assistant's reasoning under any of these names, or inside <think> tags."""
    return next((message[name] for name in REASONING_FIELDS if name in message), None)


def split_reasoning(message: Message, tags: Sequence[str] = ()) -> tuple[str, str]:
    """(what the assistant thought, what it then said), however the two are stored."""
    for opening, closing in (tags or THINK_TAGS, THINK_TAGS):
        thought, found, words = message["content"].rpartition(closing)
        if found:
            return thought.strip().removeprefix(opening).strip(), words
    return str(reasoning_field(message) or "").strip(), words
