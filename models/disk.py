"""Files on disk. Whatever is written here, a kill or a full disk leaves the old version whole."""

import fcntl
import functools
import hashlib
import json
import os
import re
import shutil
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from .messages import told_as


def cache_folder() -> Path:
    """For warm starts and encoded rows."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("PLAINLOOP_CACHE") or caches / "plainloop").expanduser()


def read_json(path: Path, optional: bool = False) -> dict[str, Any]:
    """An `optional` file that is not there is an empty mapping."""
    if optional and not path.exists():
        return {}
    with told_as(f"cannot read {path}"):
        return dict(json.loads(path.read_bytes()))


def digest(files: Sequence[Path]) -> bytes:
    # Files are large, so a process reads them again only when they have changed.
    return read_digest(*[(file, file.stat().st_ino, file.stat().st_ctime_ns) for file in files])


@functools.cache
def read_digest(*versions: tuple[Path, int, int]) -> bytes:
    total = hashlib.sha256()
    for path, _, _ in versions:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                total.update(block)
    return total.digest()


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


def flush(path: Path) -> None:
    """Wait until `path` is on the disk."""
    with path.open("rb") as file:
        os.fsync(file.fileno())


@contextmanager
def scratch_for(path: Path) -> Iterator[Path]:
    """A name beside `path` to build it under. Whatever is left there is removed."""
    scratch = path.with_name(f".{path.name}.new")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        remove(scratch)  # left by a killed process
        yield scratch
    except OSError as error:
        cause = error.__cause__ or error
        raise OSError(
            f"could not write {path}: {cause}. What was saved before is unharmed"
        ) from cause
    finally:
        remove(scratch)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Fill a scratch file or folder. It becomes `path` by a rename, which cannot half happen."""
    path = path.resolve()  # a symbolic link stays one
    with scratch_for(path) as new:
        yield new
        for written in filter(Path.is_file, [*new.rglob("*"), new]):
            flush(written)
        new.replace(path)


def as_bytes(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # half a surrogate pair, as JSON would spell it


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_bytes(as_bytes(text))


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def as_lines(records: Sequence[dict[str, Any]]) -> str:
    text = "".join(json.dumps(record, default=str, ensure_ascii=False) + "\n" for record in records)
    # Some readers would take these three for the end of a line.
    return re.sub("[\x85\u2028\u2029]", lambda match: json.dumps(match[0]).strip('"'), text)


def write_lines(path: Path, records: Sequence[dict[str, Any]]) -> None:
    write_text(path, as_lines(records))


def truncate(path: Path, size: int) -> None:
    """Cut a file down to `size` bytes. One that is not there is made."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.truncate(min(file.tell(), size))


def append_lines(path: Path, records: Sequence[dict[str, Any]]) -> None:
    with scratch_for(path), path.open("ab") as file:  # the first only names the file in an error
        file.write(as_bytes(as_lines(records)))


# A POSIX lock keeps out other processes only, so each process also notes the ones that it holds.
held_locks: weakref.WeakValueDictionary[tuple[int, Path], IO[str]] = weakref.WeakValueDictionary()


def lock(path: Path, wait: bool) -> IO[str]:
    """Hold `path` until the returned file is closed. A process that dies lets go of it.

    A forked child does not inherit a POSIX lock, as it would an flock. So a reward's child that
    outlives the run does not keep the folder locked.
    """
    key = (os.getpid(), path.resolve())
    if key in held_locks and not held_locks[key].closed:
        raise BlockingIOError(f"this process has locked {path} already")
    path.parent.mkdir(parents=True, exist_ok=True)
    file = path.open("a")
    try:
        fcntl.lockf(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BaseException:
        file.close()  # closed later, it would release whatever lock we then hold on this path
        raise
    held_locks[key] = file
    return file
