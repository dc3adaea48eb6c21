"""The prompts that a model has been trained on, so that no later stage holds one of them out.

A run keeps their hashes in its folder, with those of the run whose result it started from.
"""

from pathlib import Path

import numpy as np

from plainloop.models import disk
from plainloop.models.disk import read_json
from plainloop.models.messages import told_as
from plainloop.plumbing.keys import RunConfig

SEEN_FILE = "trained_prompts.npy"


def source_folder(cfg: RunConfig) -> Path | None:
    """The run's own folder once it has begun, and until then the earlier stage's."""
    if cfg.run_folder.has_run():
        return cfg.folder
    for name in (vars(cfg).get("adapter"), vars(cfg).get("model")):
        if name and Path(name).is_dir() and (Path(name).parent / "run.json").exists():
            return Path(name).parent
    return None


def splits_by_prompt(cfg: RunConfig) -> bool:
    """False for a stored run, and for one chained from it, which so holds out what that did."""
    folder = source_folder(cfg)
    return folder is None or read_json(folder / "run.json").get("splits_by_prompt", False)


def load_seen(cfg: RunConfig) -> np.ndarray:
    folder = source_folder(cfg)
    if folder is None or not (folder / SEEN_FILE).exists():
        return np.zeros(0, np.int64)
    with told_as(f"cannot read {folder / SEEN_FILE}"):
        return np.load(folder / SEEN_FILE)


def save_seen(cfg: RunConfig, seen: np.ndarray) -> None:
    with disk.atomic(cfg.folder / SEEN_FILE) as scratch, scratch.open("wb") as file:
        np.save(file, seen)
