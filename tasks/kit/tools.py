"""Tool calls in the middle of batched generation.

The model writes a tool's marker, a payload and the stop marker. The sampler then feeds in the tool's result and a
second stop, one token a step, while the other rows go on sampling:

    <calc>12+30<stop>42<stop>42
    '---- model ----''-tool-''-model

Markers are found in the decoded text, so it does not matter how many tokens they take.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from models.tokenizer import Tokenizer


@dataclass
class Tools:
    functions: dict[str, Callable[[str], Any]]  # by the marker that opens a call
    stop: str

    def session(self, tokenizer: Tokenizer) -> "Session":
        return Session(self, tokenizer)


def tools_of(task: Any) -> Tools | None:
    return (
        Tools(task.TOOLS, getattr(task, "TOOL_STOP", "<stop>"))
        if getattr(task, "TOOLS", None)
        else None
    )


class Session:
    """The tool calls of one row."""

    def __init__(self, tools: Tools, tokenizer: Tokenizer) -> None:
        self.tools, self.tokenizer = tools, tokenizer
        self.written: list[int] = []  # by the model, since the last result
        self.queue: deque[int] = deque()  # a result's tokens that are still to be fed in
        self.sampled: list[bool] = []
        self.calls: list[tuple[str, str, str]] = []
        self.ended = False

    def next(self, token: int) -> int:
        """Given the token that the model drew, return the one that goes into the sequence."""
        self.sampled.append(not self.queue)
        if self.queue:
            return self.queue.popleft()
        self.ended |= token in self.tokenizer.eos_ids
        self.written.append(token)
        stop, decode = self.tools.stop, self.tokenizer.decode
        if not self.ended and stop in decode(
            self.written[-len(stop.encode()) :], keep_special=True
        ):
            before, self.written = decode(self.written, keep_special=True).rpartition(stop)[0], []
            marker = max(self.tools.functions, key=before.rfind)
            if marker in before:
                self.call(marker, before.rpartition(marker)[2])
        return token

    def call(self, marker: str, payload: str) -> None:
        try:
            result = str(self.tools.functions[marker](payload))
        except (
            Exception
        ) as error:  # a bad call is the model's mistake, and it gets to read about it
            result = f"error: {error}"
        self.calls.append((marker, payload, result))
        ids = self.tokenizer.encode(result + self.tools.stop)
        self.queue.extend(
            i for i in ids if i not in self.tokenizer.eos_ids
        )  # only the model may end its reply
