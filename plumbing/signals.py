"""Ctrl-C, SIGTERM and a closed terminal."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class Stopped(KeyboardInterrupt):
    """A signal that did not wait for the step to end. `except Exception` lets it pass."""

    number: int


def stop_now(number: int) -> None:
    error = Stopped()
    error.number = number
    raise error


@contextmanager
def signals_handled_by(handler: Callable[[int], None]) -> Iterator[None]:
    owner = os.getpid()

    def handle(number: int, frame: Any) -> None:
        if os.getpid() == owner:
            return handler(number)
        # A reward may fork a child, and terminate it at a time limit. That must die at once.
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    before = {}
    if threading.current_thread() is threading.main_thread():  # no other may set a handler
        for number in STOPS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                before[number] = signal.signal(number, handle)
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier or signal.SIG_DFL)


# Python drops a signal that reaches a forked child before it has started, so hold those back.
STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
os.register_at_fork(
    before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, STOPS),
    after_in_parent=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPS),
    after_in_child=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPS),
)
