"""What a name such as `data=` stands for: files, or a dataset on the hub. And their fingerprint."""

import functools
import glob
import re
from contextlib import suppress
from pathlib import Path

from plainloop.models.disk import digest
from plainloop.models.messages import UserError, require

# What lies beside the data in a folder of shards.
NOT_DATA = re.compile(r"(readme|licen[cs]e)(\..*)?|_[^.]*", re.IGNORECASE)


def hub_parts(name: str) -> list[str]:
    """hub:NAME[:CONFIG][:SPLIT] -> NAME, and what follows. A split may be sliced: train[:10%]."""
    source, *rest = re.split(r":(?![^\[]*\])", name.removeprefix("hub:"))
    if not source:
        raise UserError(f"{name} names no dataset: write hub:NAME[:CONFIG][:SPLIT]")
    return [source, *rest]


@functools.cache
def newest_commit(source: str) -> str:
    hub = require("huggingface_hub", "datasets", f"hub:{source}")
    with suppress(Exception):  # `datasets` will use its own cache, or say what is wrong
        return hub.dataset_info(source).sha
    return ""


def files_named(name: str | Path) -> list[Path]:
    """One file, the files under a folder, or the matches of a pattern such as data/train-*."""
    if str(name).startswith("hub:"):  # it may name a folder that is laid out as a dataset
        source, *_ = hub_parts(str(name))
        return sorted(filter(Path.is_file, Path(source).glob("**/[!.]*")))
    path = Path(name)
    if path.is_file():  # first, since a real name may have brackets or a star
        return [path]
    if name and path.is_dir():
        # glob leaves hidden files out.
        found = [path / match for match in glob.glob("**", root_dir=path, recursive=True)]
        found = [file for file in found if not NOT_DATA.fullmatch(file.name)]
    else:
        found = [Path(match) for match in glob.glob(str(name), recursive=True)]
    return sorted(file for file in found if file.is_file())


def fingerprint(name: str | Path) -> str:
    """A short name for the contents of a file, or of the files of a folder or a pattern."""
    if not name:
        return ""
    if str(name).startswith("hub:"):
        source, *rest = hub_parts(str(name))
        if files := files_named(name):
            source = digest(files).hex()[:16]
        return ":".join([source, *rest])
    return digest(files_named(name)).hex()[:16]


def is_captioned(name: str) -> bool:
    """Is it a folder of audio, of which a flow script reads only the files of captions?"""
    return bool(name) and any(Path(name).glob("t*_metadata.jsonl"))
