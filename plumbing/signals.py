"""Ctrl-C, SIGTERM and a closed terminal. Skip this file on a first reading."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
replaced: list[dict[signal.Signals, Any]] = []  # the handlers from before each open `handled_by`


class Stopped(KeyboardInterrupt):
    """A signal that did not wait for the step to end. `except Exception` lets it pass."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number


def stop_now(number: int) -> None:
    raise Stopped(number)


@contextmanager
def handled_by(handler: Callable[[int], None]) -> Iterator[None]:
    before = {}
    if threading.current_thread() is threading.main_thread():  # no other may set a handler
        for number in STOPS:
            ignores_hangup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if not ignores_hangup:  # as under nohup
                before[number] = signal.signal(number, lambda number, _: handler(number))
    replaced.append(before)
    try:
        yield
    finally:
        replaced[:] = [other for other in replaced if other is not before]
        put_back(before)


def put_back(handlers: dict[signal.Signals, Any]) -> None:
    for number, handler in handlers.items():
        signal.signal(number, handler or signal.SIG_DFL)


def reset_in_child() -> None:
    """A reward may fork a child and terminate it at a time limit. That child must die at once."""
    if replaced:
        put_back(replaced[0])
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked_before_fork.pop())


def block_for_fork() -> None:
    """A signal that reaches the child before it has reset its handlers must wait."""
    blocked_before_fork.append(signal.pthread_sigmask(signal.SIG_BLOCK, STOPS))


def unblock_in_parent() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked_before_fork.pop())


blocked_before_fork: list[Any] = []
os.register_at_fork(
    before=block_for_fork, after_in_parent=unblock_in_parent, after_in_child=reset_in_child
)
