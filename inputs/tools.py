"""Tool calls in the middle of batched generation.

The model writes a tool's marker, a payload and the stop marker. The sampler then feeds in the
tool's result and a second stop, one token a step, while the other rows go on sampling:

    <calc>12+30<stop>42<stop>42
    '---- model ----''-tool-''-model

Markers are found in the decoded text, so it does not matter how many tokens they take.
"""

from collections import deque
from typing import Any

from plainloop.inputs.calls import as_text, call_all
from plainloop.models.sampler import FREE
from plainloop.models.tokenizer import Tokenizer


class Session:
    """The tool calls of one row."""

    def __init__(self, task: Any, tokenizer: Tokenizer) -> None:
        self.functions = task.TOOLS  # by the marker that opens a call
        self.stop = getattr(task, "TOOL_STOP", "<stop>")
        self.tokenizer = tokenizer
        self.written: list[int] = []  # by the model, since the last result
        self.queue: deque[int] = deque()  # a result's tokens that are still to be fed in
        self.sampled: list[bool] = []  # for each token so far: did the model choose it?
        self.calls: list[tuple[str, str, str]] = []  # (marker, payload, result)
        self.ended = False

    def next(self, token: int) -> int:
        """Take the row's latest token. Returns the one that must follow it, or FREE."""
        self.sampled.append(not self.queue)
        self.ended |= token in self.tokenizer.eos_ids
        if self.queue:
            self.queue.popleft()
        elif not self.ended:
            self.written.append(token)
            latest = self.written[-len(self.stop.encode()) :]  # a token is a byte at least
            if self.stop in self.tokenizer.decode(latest):
                self.call(self.tokenizer.decode(self.written).rpartition(self.stop)[0])
                self.written = []
        return self.queue[0] if self.queue else FREE

    def call(self, text: str) -> None:
        marker = max(self.functions, key=text.rfind)
        if marker in text:
            payload = text.rpartition(marker)[2]
            [result] = call_all([lambda: self.functions[marker](payload)])
            # A bad call is the model's mistake, so it reads about it.
            told = (
                "error: " + as_text(result)
                if isinstance(result, BaseException)
                else as_text(result)
            )
            self.calls.append((marker, payload, told))
            # Only the model may end its reply.
            ids = self.tokenizer.encode(told + self.stop)
            self.queue.extend(i for i in ids if i not in self.tokenizer.eos_ids)
