"""A prompt as one number, so that a million rows can be split and compared without being read."""

import hashlib
import itertools
import json
from typing import Any

from plainloop.inputs.chat_messages import as_messages
from plainloop.inputs.row import Row
from plainloop.models.chat import Messages


def hashed(text: str) -> int:
    return as_integer(hashlib.sha256(text.encode()))


def as_integer(digest: Any) -> int:
    return int.from_bytes(digest.digest()[:7], "little")


def prompt_key(row: Row) -> str:
    return json.dumps(row["prompt"])  # a list of messages cannot be hashed, but this can


def question_key(row: Row) -> str:
    """The same, but a question is one problem whether a file has it as text or as a message."""
    return turns_key(as_messages(row["prompt"]))


def turns_key(turns: Messages) -> str:
    return json.dumps([[turn["role"], turn["content"]] for turn in turns])


def prompts_within(row: Row) -> list[int]:
    """For each reply within a row's prompt, the hashed `question_key` of what it answered.

    Training on a chat shows the model all those replies, and not only the last. Each key is the one
    before it with more turns, so one running hash serves them all, in linear time.
    """
    turns = as_messages(row.get("prompt") or [])
    replies = [i for i in range(1, len(turns)) if turns[i]["role"] == "assistant"]
    hashes = []
    so_far = hashlib.sha256()
    for start, end in itertools.pairwise([0, *replies]):
        opening = "[" if start == 0 else ", "
        new_turns = turns_key(turns[start:end])[1:-1]  # without the list's brackets
        so_far.update((opening + new_turns).encode())
        closed = so_far.copy()
        closed.update(b"]")
        hashes.append(as_integer(closed))
    return hashes
