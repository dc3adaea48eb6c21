"""Rows that come from Python are kept as a file, so that their run can resume."""

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from plainloop.inputs.file_formats import dataset_rows
from plainloop.models import disk
from plainloop.models.messages import UserError


def as_names(given: Any, key: str) -> Any:
    """What plainloop.run was handed as `data`, as a path or a list of paths."""
    if isinstance(given, str | os.PathLike | None):
        return given
    if isinstance(given, list | tuple) and given and all(map(is_source, given)):
        return [as_names(source, key) for source in given]
    return as_file(given, key)


def is_source(item: Any) -> bool:
    """A row is a mapping. A bare list of messages is a mistaken row too, and no source."""
    if isinstance(item, list | tuple):
        return not any(isinstance(one, dict) and "role" in one for one in item[:1])
    return isinstance(item, str | os.PathLike) or hasattr(item, "with_format")


def as_file(rows: Any, key: str) -> Path:
    """Rows that were handed to plainloop.run, as a JSONL file that the run's config can name."""
    if isinstance(rows, dict) or not (isinstance(rows, Sequence) or hasattr(rows, "with_format")):
        raise UserError(f"{key} must be a path, a list of rows or one split of a Dataset")
    folder = disk.cache_folder() / "given"
    folder.mkdir(parents=True, exist_ok=True)
    contents = hashlib.sha256()

    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else str(value)

    with tempfile.NamedTemporaryFile(dir=folder) as file:  # which only its owner can read
        for row in rows if isinstance(rows, Sequence) else dataset_rows(rows):
            line = json.dumps(row, default=plain).encode() + b"\n"
            contents.update(line)
            file.write(line)
        file.flush()
        path = folder / f"{contents.hexdigest()[:16]}.jsonl"
        with contextlib.suppress(FileExistsError):  # then it has these very rows
            os.link(file.name, path)
    return path
