"""Ctrl-C, SIGTERM and a closed terminal."""

import functools
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Stopped(KeyboardInterrupt):
    """A signal that did not wait for the step to end. `except Exception` lets it pass."""

    number: int


def stop_now(number: int) -> None:
    error = Stopped()
    error.number = number
    raise error


class Handler:
    """Calls `function` in the process that made it. In a forked child, the signal just kills."""

    def __init__(self, function: Callable[[int], None]) -> None:
        self.function = function
        self.owner = os.getpid()

    def __call__(self, number: int, frame: Any) -> None:
        if os.getpid() == self.owner:
            self.function(number)
        else:  # a reward may fork a child, and terminate it at a time limit
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)


@contextmanager
def signals_handled_by(function: Callable[[int], None]) -> Iterator[None]:
    before = {}
    if threading.current_thread() is threading.main_thread():  # no other may set a handler
        guard_forks()
        for number in STOPS:
            is_under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if not is_under_nohup:
                before[number] = signal.signal(number, Handler(function))
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier or signal.SIG_DFL)


@functools.cache
def guard_forks() -> None:
    """If a signal has a handler, Python drops it when it reaches a child that has only just forked.

    So block it for the length of the fork. These hooks cannot be removed, but they touch only the
    signals that have our handler, and outside a run there are none.
    """
    forking = threading.local()  # each thread has its own mask

    def block() -> None:
        ours = {number for number in STOPS if isinstance(signal.getsignal(number), Handler)}
        blocked_already = signal.pthread_sigmask(signal.SIG_BLOCK, ours)
        forking.blocked = ours - blocked_already

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, forking.blocked)

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=unblock)
