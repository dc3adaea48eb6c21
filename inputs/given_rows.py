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
