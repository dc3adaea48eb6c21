"""What a name such as `data=` stands for: files, or a dataset on the hub. And their fingerprint."""

import functools
import glob
import os
import re
from contextlib import suppress
from pathlib import Path

from plainloop.models.disk import digest, read_json
from plainloop.models.key_types import Names
from plainloop.models.messages import UserError, require

# What lies beside the data in a folder of shards.
NOT_DATA = re.compile(r"(readme|licen[cs]e)(\..*)?|_[^.]*", re.IGNORECASE)


def each(names: Names) -> list[str]:
    """The sources that a key such as `data` names: none, one or several."""
    if isinstance(names, list):
        return names
    return [names] if names else []


def check_sources(key: str, names: list[str]) -> None:
    """Before the first of several is encoded: is each there, and is no file among them twice?"""
    named_by: dict[str, str] = {}
    for name in names:
        is_on_hub = name.startswith("hub:")  # its splits may share one folder
        files = [name] if is_on_hub else list(map(os.path.realpath, files_named(name)))
        if not files:
            raise UserError(f"{key}: no file is named by {name}")
        if repeated := named_by.keys() & files:
            file = min(repeated)
            raise UserError(
                f"{key}: {file} is named twice, by {named_by[file]} and by {name}. "
                "To repeat its rows on purpose, name a copy of it"
            )
        named_by |= dict.fromkeys(files, name)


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


def files_named(name: str | Path, with_hidden: bool = False) -> list[Path]:
    """One file, the files under a folder, or the matches of a pattern such as data/train-*."""
    if str(name).startswith("hub:"):  # it may name a folder that is laid out as a dataset
        source, *_ = hub_parts(str(name))
        if with_hidden:  # a stored run counted what lies in folders such as .git
            return sorted(filter(Path.is_file, Path(source).glob("**/[!.]*")))
        return sorted(filter(Path.is_file, visible_in(Path(source))))
    path = Path(name)
    if os.path.isfile(path):  # first, since a real name may have brackets or a star
        return [path]
    if name and os.path.isdir(path):
        found = [file for file in visible_in(path) if not NOT_DATA.fullmatch(file.name)]
        found = saved_shards(path) or found
    else:
        found = [Path(match) for match in glob.glob(str(name), recursive=True)]
    return sorted(file for file in found if file.is_file())


def visible_in(folder: Path) -> list[Path]:
    """glob leaves out hidden files, and all that is in hidden folders."""
    return [folder / match for match in glob.glob("**", root_dir=folder, recursive=True)]


def saved_shards(folder: Path) -> list[Path]:
    """If `datasets` wrote the folder with save_to_disk, the files that hold its rows."""
    if not (folder / "dataset_info.json").exists():
        return []
    listed = read_json(folder / "state.json", optional=True).get("_data_files", [])
    shards = [folder / entry["filename"] for entry in listed]
    if missing := [shard for shard in shards if not shard.is_file()]:
        raise UserError(f"{missing[0]} is missing, though {folder / 'state.json'} lists it")
    return shards


def fingerprint(name: str | Path, with_hidden: bool = False) -> str:
    """A short name for the contents of a file, or of the files of a folder or a pattern."""
    if not name:
        return ""
    if str(name).startswith("hub:"):
        source, *rest = hub_parts(str(name))
        if files := files_named(name, with_hidden):
            source = digest(files).hex()[:16]
        return ":".join([source, *rest])
    return digest(files_named(name)).hex()[:16]


def is_captioned(name: str) -> bool:
    """Is it a folder of audio, of which a flow script reads only the files of captions?"""
    return bool(name) and any(Path(name).glob("t*_metadata.jsonl"))
