"""The folders of the row cache: making one, and removing those that are no longer wanted.

A process holds a shared lock on the rows of each folder that it reads or writes, and the lock ends
with the process. So a folder that can be locked exclusively is in nobody's use.
"""

import fcntl
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from plainloop.models import disk
from plainloop.models.messages import UserError

ROWS = "rows.jsonl"
ENTRY = re.compile(r"[0-9a-f]{32}")
DEFAULT_GB = "20"


def root() -> Path:
    return disk.cache_folder() / "rows"


def in_use(folder: Path, how: str) -> IO[bytes]:
    """The folder's rows, opened. It stays while the file, or a memory map of it, is open."""
    file = (folder / ROWS).open(how)
    with suppress(OSError):  # a file system that has no locks lets nothing be removed either
        fcntl.flock(file, fcntl.LOCK_SH)
    return file


def taking_turns() -> IO[str]:
    """Keeps `tidy` away from a new folder until that is marked as in use."""
    return disk.lock(disk.cache_folder() / "rows.lock", wait=True)


@contextmanager
def scratch() -> Iterator[Path]:
    """A new folder, which is removed afterwards. Only its owner can read it: rows are private."""
    tidy()
    root().mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        with taking_turns():
            made = tempfile.TemporaryDirectory(prefix="unfinished-", dir=root())
            folder = Path(stack.enter_context(made))
            stack.enter_context(in_use(folder, "w+b"))
        yield folder


def tidy() -> None:
    """Remove what killed processes left, and the least recently used entries past the limit."""
    limit = limit_in_bytes()
    with suppress(OSError), taking_turns():  # a cache that is read-only can still be read
        for folder in root().glob("unfinished-*"):
            remove_if_idle(folder)

        entries = [folder for folder in root().iterdir() if ENTRY.fullmatch(folder.name)]
        entries.sort(key=lambda folder: folder.stat().st_mtime_ns)
        sizes = {folder: size_of(folder) for folder in entries}
        total = sum(sizes.values())
        for folder in entries:
            if total > limit and remove_if_idle(folder):
                total -= sizes[folder]


def limit_in_bytes() -> float:
    text = os.environ.get("PLAINLOOP_CACHE_GB") or DEFAULT_GB
    try:
        return float(text) * 1e9
    except ValueError:
        raise UserError(f"PLAINLOOP_CACHE_GB must be a number, like 20, and not {text}") from None


def size_of(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.glob("*"))


def remove_if_idle(folder: Path) -> bool:
    try:
        with (folder / ROWS).open("ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder, ignore_errors=True)
    except OSError:
        return False
    return True
