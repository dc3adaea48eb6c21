"""Calling the user's functions, async or not, with one event loop. Skip on a first reading.

A client or a semaphore belongs to the loop that first used it. With a new loop for each step, a
judge that keeps one at module level would fail from the second step on.
"""

import asyncio
import functools
import inspect
import threading
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

IN_USE = threading.Lock()  # any thread may run the loop, but only one at a time


@functools.cache
def the_loop() -> asyncio.AbstractEventLoop:
    return asyncio.new_event_loop()


def wait_for(awaitables: Sequence[Awaitable[Any]]) -> list[Any]:
    """Run them all at once, for their results. The first error is raised when all are done."""
    if a_loop_is_running():
        # A notebook runs its own loop on this thread, and a thread can run only one.
        with ThreadPoolExecutor(1) as other_thread:
            return other_thread.submit(wait_for, awaitables).result()

    async def together() -> list[Any]:
        return await asyncio.gather(*awaitables, return_exceptions=True)

    with IN_USE:
        try:
            results = the_loop().run_until_complete(together())
        except BaseException:
            # Ctrl-C or exit() broke in. What it left unfinished must not go on in the next call.
            for task in asyncio.all_tasks(the_loop()):
                task.cancel()
            raise
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results


def a_loop_is_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


@dataclass
class Failure:
    """What the user's function raised, in place of its result. That may be a call of exit()."""

    error: BaseException

    def __str__(self) -> str:
        if isinstance(self.error, SystemExit):
            return f"exit({self.error.code!r}) was called"
        return str(self.error)


def attempt(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The function's result or a Failure. For an async function, `settle` gives it later."""

    async def later(pending: Awaitable[Any]) -> Any:
        try:
            return await pending
        except (Exception, SystemExit) as error:
            return Failure(error)

    try:
        result = function(*args, **kwargs)
    except (Exception, SystemExit) as error:
        return Failure(error)
    return later(result) if inspect.isawaitable(result) else result


def settle(attempts: list[Any]) -> list[Any]:
    """Wait for the attempts that are async, all at once."""
    pending = [i for i, result in enumerate(attempts) if inspect.isawaitable(result)]
    results = list(attempts)
    if pending:
        for i, result in zip(pending, wait_for([attempts[i] for i in pending]), strict=True):
            results[i] = result
    return results
