"""The one way in which the user's rewards, tools and environments are called, async or not."""

import asyncio
import functools
import inspect
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from plainloop.models.sampler import FREE
from plainloop.models.tokenizer import Tokenizer


def call_all(calls: Iterable[Callable[[], Any]]) -> list[Any]:
    """Each call's result, or in its place what it raised, even exit(). Async ones run together."""
    results: list[Any] = []
    for call in calls:
        try:
            results.append(call())
        except (Exception, SystemExit) as error:
            results.append(error)

    pending = [i for i, result in enumerate(results) if inspect.isawaitable(result)]
    if pending:
        for i, result in zip(pending, wait_for([results[i] for i in pending]), strict=True):
            results[i] = result
    return results


async def outcome(result: Awaitable[Any]) -> Any:
    try:
        return await result
    except (Exception, SystemExit) as error:
        return error


@functools.cache
def the_loop() -> asyncio.AbstractEventLoop:
    """One loop for good, since a client or a semaphore belongs to the loop that first used it."""
    return asyncio.new_event_loop()


def wait_for(awaitables: list[Awaitable[Any]]) -> list[Any]:
    if asyncio._get_running_loop():  # a notebook runs its own on this thread, which can run one
        with ThreadPoolExecutor(1) as other_thread:
            return other_thread.submit(wait_for, awaitables).result()
    tasks = [the_loop().create_task(outcome(one)) for one in awaitables]
    try:
        return the_loop().run_until_complete(asyncio.gather(*tasks))
    finally:
        for task in tasks:
            task.cancel()  # what Ctrl-C has broken into must not go on in the next call


def as_text(result: Any) -> str:
    """A result or an error, for the model to read. A tokenizer would refuse a lone surrogate."""
    text = f"exit({result.code!r}) was called" if isinstance(result, SystemExit) else str(result)
    return text.encode(errors="replace").decode()


def wanted_by(function: Callable[..., Any], offered: dict[str, Any]) -> dict[str, Any]:
    """Those of the offered arguments that the function names, or all if it takes **kwargs."""
    parameters = inspect.signature(function).parameters
    if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return offered
    return {name: value for name, value in offered.items() if name in parameters}


class Session:
    """A task's tools, for one row, in the middle of batched generation.

    The model writes a tool's marker, a payload and the stop marker. The sampler then feeds in the
    tool's result and a second stop, one token a step, while the other rows go on sampling:

        <calc>12+30<stop>42<stop>42
        '---- model ----''-tool-''-model

    Markers are found in the decoded text, so it does not matter how many tokens they take.
    """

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
            told = as_text(result)
            if isinstance(result, BaseException):
                told = f"error: {told}"
            self.calls.append((marker, payload, told))
            # The result stays text, so only the model can end its reply.
            ids = self.tokenizer.encode(self.tokenizer.as_text(told) + self.stop)
            self.queue.extend(i for i in ids if i not in self.tokenizer.eos_ids)
