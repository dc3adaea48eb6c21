"""A prompt as one number, so that a million rows can be split and compared without being read."""

import hashlib
import json
from typing import Any

from plainloop.inputs.chat_messages import as_messages
from plainloop.inputs.row import Row


def hashed(text: str) -> int:
    return as_integer(hashlib.sha256(text.encode()))


def as_integer(digest: Any) -> int:
    return int.from_bytes(digest.digest()[:7], "little")


def prompt_key(row: Row) -> str:
    return json.dumps(row["prompt"])  # a list of messages cannot be hashed, but this can


def question_key(row: Row) -> str:
    """The same, but a question is one problem whether a file has it as text or as a message."""
    return json.dumps([[turn["role"], turn["content"]] for turn in as_messages(row["prompt"])])


def prompts_within(row: Row) -> list[int]:
    """For each reply within a row's prompt, the hashed `question_key` of what it answered.

    Training on a chat shows the model all those replies, and not only the last. Each key is the one
    before it with more turns, so one running hash serves them all, in linear time.
    """
    hashes = []
    so_far = hashlib.sha256(b"[")
    for i, turn in enumerate(as_messages(row.get("prompt") or [])):
        if i > 0 and turn["role"] == "assistant":
            closed = so_far.copy()
            closed.update(b"]")
            hashes.append(as_integer(closed))
        comma = ", " if i > 0 else ""
        so_far.update((comma + json.dumps([turn["role"], turn["content"]])).encode())
    return hashes
