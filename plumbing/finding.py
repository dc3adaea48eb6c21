"""Which run a command means, when it names no out_dir.

A run is its keys, its data and its starting weights. A command that trains resumes the unfinished
run that matches, and otherwise starts a new folder. A command in another mode reads the closest
run: see `trained_run`. Another script's run never matches.
"""

import glob
import itertools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from plainloop.models.messages import UserError
from plainloop.plumbing.keys import RunConfig

Config = TypeVar("Config", bound=RunConfig)


def folder_name(stem: str, changed: dict[str, Any], left_out: set[str]) -> str:
    """grpo_char with lr=0.01 -> runs/grpo_char-lr=0.01"""
    words = [stem]
    for key in sorted(changed.keys() - left_out):
        value = changed[key]
        parts = value if isinstance(value, dict | list) else [value]
        text = "+".join(Path(str(part)).name for part in parts)
        text = re.sub(r"[^\w.+-]+", "_", text.lower() if isinstance(value, bool) else text)
        words.append(f"{key}={text[:40]}")
    # A file system counts a name's bytes, and allows 255.
    return "runs/" + "-".join(words)[:120].encode()[:240].decode(errors="ignore")


def runs_named(name: str, ending: str) -> list[str]:
    """The run folders whose names are `name` and then the pattern `ending`, newest first."""
    records = [Path(path) for path in glob.glob(f"{glob.escape(name)}*/run.json")]
    records.sort(key=lambda path: path.stat().st_mtime_ns, reverse=True)
    folders = [str(path.parent) for path in records]
    return [folder for folder in folders if re.fullmatch(ending, folder.removeprefix(name))]


def unfinished_run(config_at: Callable[[str], Config], name: str) -> Config | None:
    """At `name`, name-2, name-3 ... `config_at` gives the command's config with an out_dir."""
    for out_dir in runs_named(name, r"(-\d+)?"):
        cfg = config_at(out_dir)
        folder = cfg.run_folder
        if folder.is_another_scripts():
            continue
        is_unfinished = folder.has_run() and not folder.is_finished()
        is_resumable = is_unfinished and folder.can_go_on()
        if is_resumable and not folder.changed_keys() and not folder.moved_on():
            return cfg
    return None


def new_run(config_at: Callable[[str], Config], name: str) -> Config:
    """At the first of `name`, name-2, name-3 ... that holds no run, nor results of other keys."""
    names = itertools.chain([name], (f"{name}-{n}" for n in itertools.count(2)))
    return next(cfg for cfg in map(config_at, names) if cfg.run_folder.is_available())


def trained_run(
    config_at: Callable[[str], Config], stem: str, may_differ: set[str]
) -> Config | None:
    """Among the runs of the config file `stem`, the newest of those that differ in the fewest keys.

    Only its length and the keys `may_differ` can: another temperature, say, still means the run
    that was trained without it.
    """
    matches = []
    for out_dir in runs_named(f"runs/{stem}", r"(-.*)?"):
        cfg = config_at(out_dir)
        if cfg.run_folder.is_another_scripts():
            continue
        changed = cfg.run_folder.changed_keys()
        if cfg.run_folder.has_run() and may_differ.issuperset(changed):
            differences = len(changed) + (not cfg.run_folder.has_same_length())
            matches.append((differences, cfg))
    return min(matches, key=lambda match: match[0])[1] if matches else None


def refuse_changed_run(cfg: RunConfig) -> None:
    """The run that a command named has changed under it. Do not read an untrained model instead."""
    if cfg.run_folder.is_another_scripts():
        return
    if differences := cfg.run_folder.changed_keys():
        raise UserError(
            f"{cfg.out_dir} holds a run with a different {', '.join(differences)}. To read "
            f"it, add out_dir={cfg.out_dir}. For the untrained model, name a new out_dir"
        )
