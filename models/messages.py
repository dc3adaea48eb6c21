"""What the user is told: errors that need no traceback, warnings and progress."""

import difflib
import importlib
import os
import re
import sys
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from tqdm import tqdm

T = TypeVar("T")

# Control characters, marks that reverse the text, and halves of a surrogate pair.
UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
QUIET_SECONDS = 30  # between two lines of progress, when output goes to a file


class UserError(Exception):
    """Bad input. `launch` shows the message, with no traceback."""


def refuse_any(opening: str, cases: dict[str, Any]) -> None:
    """`cases` maps each ending of the message to whether it is the case."""
    endings = [ending for ending, is_the_case in cases.items() if is_the_case]
    if endings:
        raise UserError(f"{opening} {endings[0]}")


@contextmanager
def told_as(what: str) -> Iterator[None]:
    """A library's error inside this becomes one line, which begins with `what`."""
    try:
        yield
    except Exception as error:
        raise UserError(f"{what}: {first_line(error)}") from error


def say(text: str, file: Any = None) -> None:
    """Print once, not once a rank."""
    if is_first_rank():
        write_line(text, file or sys.stdout)


def warn(text: str) -> None:
    say(f"warning: {text}", sys.stderr)


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def write_line(text: str, file: Any) -> None:
    """Print at once, on any rank. A run must not end because a line could not be shown."""
    encoding = getattr(file, "encoding", None) or "utf-8"
    text = printable(text).encode(encoding, "backslashreplace").decode(encoding)
    try:
        tqdm.write(text, file=file)
        file.flush()
    except OSError:
        # The pipe or the terminal has closed. From now on, what is written to it is thrown away.
        os.dup2(os.open(os.devnull, os.O_WRONLY), file.fileno())


def printable(text: str) -> str:
    """Spell out control characters: a model's text must not be able to command the terminal."""
    return UNSAFE.sub(lambda match: ascii(match[0]).strip("'"), text)


def progress(
    items: Iterable[T], description: str, figures: dict[str, str] | None = None
) -> Generator[T, None, None]:
    """Iterate with a bar on rank 0's terminal. A file cannot be redrawn, so it gets whole lines.

    The caller may keep `figures` up to date. They are shown after the bar.
    """
    on_terminal = is_first_rank() and sys.stderr.isatty()
    bar: Any = tqdm(items, description, leave=False, disable=not on_terminal, delay=1)
    started = last_line = time.monotonic()
    for done, item in enumerate(bar, start=1):
        yield item
        shown = ", ".join(f"{key} {value}" for key, value in (figures or {}).items())
        bar.set_postfix_str(shown, refresh=False)
        is_time = time.monotonic() - last_line >= QUIET_SECONDS
        if is_time and not on_terminal and done != bar.total:
            last_line = time.monotonic()
            counts = (done, bar.total, last_line - started)
            say(tqdm.format_meter(*counts, ncols=0, prefix=description, postfix=shown), sys.stderr)


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".split("\n")[0][:300]


def nearest(name: Any, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(str(name).lower(), list(known), n=1, cutoff=0.5)
    return f" (did you mean {close[0]}?)" if close else ""


def require(module: str, extra: str, what: str = "this") -> Any:
    """Import an optional package, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        package = module.split(".")[0]
        raise UserError(
            f'{what} needs the package {package}. In the plainloop folder: pip install ".[{extra}]"'
        ) from None
