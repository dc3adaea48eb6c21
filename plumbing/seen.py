"""The prompts that a model has been trained on, so that no later stage holds one of them out.

A run keeps their hashes in its folder, with those of the runs whose results it started from.
"""

from pathlib import Path

import numpy as np

from plainloop.inputs.hash_sets import union
from plainloop.models import disk
from plainloop.models.disk import read_json
from plainloop.models.messages import told_as
from plainloop.plumbing.folder import SEEN_FILE
from plainloop.plumbing.keys import RunConfig
from plainloop.plumbing.results import folder_of, in_its_run


def source_folders(cfg: RunConfig) -> list[Path]:
    """The run's own folder once it has begun, and until then those of the earlier stages."""
    if cfg.run_folder.has_run():
        return [cfg.folder]
    results = [in_its_run(folder_of(name)) for name in cfg.starting_names()]
    return [result.parent for result in results if result]


def splits_by_prompt(cfg: RunConfig) -> bool:
    """False for a stored run, and for one chained from it, which so holds out what that did."""
    folders = source_folders(cfg)
    return not folders or read_json(folders[-1] / "run.json").get("splits_by_prompt", False)


def load_seen(cfg: RunConfig) -> np.ndarray:
    seen = np.zeros(0, np.int64)
    for folder in source_folders(cfg):
        if (folder / SEEN_FILE).exists():
            with told_as(f"cannot read {folder / SEEN_FILE}"):
                seen = union(seen, np.load(folder / SEEN_FILE))
    return seen


def save_seen(cfg: RunConfig, seen: np.ndarray) -> None:
    with disk.atomic(cfg.folder / SEEN_FILE) as scratch, scratch.open("wb") as file:
        np.save(file, seen)
