"""Tool calls in the middle of batched generation. Skip this file on a first reading.

The model writes a tool's marker, a payload and the stop marker. The sampler then feeds in the
tool's result and a second stop, one token a step, while the other rows go on sampling:

    <calc>12+30<stop>42<stop>42
    '---- model ----''-tool-''-model

Markers are found in the decoded text, so it does not matter how many tokens they take.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from models.sampler import FREE
from models.tokenizer import Tokenizer
from plumbing.event_loop import Failure, attempt, settle


@dataclass
class Tools:
    functions: dict[str, Callable[[str], Any]]  # by the marker that opens a call
    stop: str

    def session(self, tokenizer: Tokenizer) -> "Session":
        return Session(self, tokenizer)


def tools_of(task: Any) -> Tools | None:
    if not getattr(task, "TOOLS", None):
        return None
    return Tools(task.TOOLS, getattr(task, "TOOL_STOP", "<stop>"))


def as_text(value: Any) -> str:
    """A result as text that a tokenizer accepts, which a lone surrogate is not."""
    return str(value).encode(errors="replace").decode()


class Session:
    """The tool calls of one row."""

    def __init__(self, tools: Tools, tokenizer: Tokenizer) -> None:
        self.tools = tools
        self.tokenizer = tokenizer
        self.written: list[int] = []  # by the model, since the last result
        self.queue: deque[int] = deque()  # a result's tokens that are still to be fed in
        self.sampled: list[bool] = []  # for each token so far: did the model choose it?
        self.calls: list[tuple[str, str, str]] = []  # (marker, payload, result)
        self.ended = False

    def next(self, token: int) -> int:
        """Take the row's latest token. Returns the one that must follow it, or FREE."""
        self.sampled.append(not self.queue)
        if self.queue:
            self.queue.popleft()
        else:
            self.read(token)
        return self.queue[0] if self.queue else FREE

    def read(self, token: int) -> None:
        self.written.append(token)
        if token in self.tokenizer.eos_ids:
            self.ended = True
        if not self.ended and self.has_written_stop():
            text = self.tokenizer.decode(self.written, keep_special=True)
            self.written = []
            before_stop = text.rpartition(self.tools.stop)[0]
            last_marker = max(self.tools.functions, key=before_stop.rfind)
            if last_marker in before_stop:
                self.call(last_marker, payload=before_stop.rpartition(last_marker)[2])

    def has_written_stop(self) -> bool:
        most_tokens = len(self.tools.stop.encode())  # a token is a byte at least
        latest = self.tokenizer.decode(self.written[-most_tokens:], keep_special=True)
        return self.tools.stop in latest

    def call(self, marker: str, payload: str) -> None:
        [result] = settle([attempt(self.tools.functions[marker], payload)])
        if isinstance(result, Failure):  # a bad call is the model's mistake, so it reads about it
            result = f"error: {result}"
        result = as_text(result)
        self.calls.append((marker, payload, result))
        ids = self.tokenizer.encode(result + self.tools.stop)
        # Only the model may end its reply.
        self.queue.extend(i for i in ids if i not in self.tokenizer.eos_ids)
