"""The one way in which the user's rewards, tools and environments are called, async or not."""

import asyncio
import functools
import inspect
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any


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
