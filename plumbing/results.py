"""A run's result, such as RUN/final, when another run names it as a model, a teacher or a reward.

The earlier run may be trained further, moved or deleted. So the later one keeps a copy of the
result in its own folder, and reads that from then on. The weights of a copy are hard links, which
take no space: a run replaces a file by renaming a new one over it, so a link keeps the old bytes.
"""

import hashlib
import json
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from plainloop.models import checkpoints, disk, hub, tensor_files
from plainloop.models.disk import read_json
from plainloop.models.messages import UserError, told_as, warn

WRITTEN = re.compile(r"(final|best|export)(-before-upgrade|-step-\d+)?")  # by the run itself
KEPT = re.compile(r"start-[0-9a-f]{8}")  # its copy of another run's result
STARTING_MODELS = ("base", "teacher", "export-base")  # which the run's keys had no part in
# A run that began before one of these keys existed had this value, and not the key's default.
BEFORE_THE_KEY: dict[str, Any] = {"quantize_experts": False}


def record_of(run: Path) -> dict[str, Any]:
    """run.json, or nothing if there is none, or another program's."""
    try:
        record = read_json(run / "run.json")
    except UserError:
        return {}
    is_ours = isinstance(record.get("format"), int) and record.keys() >= {"keys", "code"}
    return record if is_ours else {}


def config_of(run: Path) -> dict[str, Any]:
    """config.yaml, or nothing if there is none."""
    path = run / "config.yaml"
    if not path.exists():
        return {}
    with told_as(f"cannot read {path}"):
        keys = yaml.safe_load(path.read_bytes())
    if not isinstance(keys, dict):
        raise UserError(f"cannot read {path}: expected lines of `key: value`")
    return keys


def folder_of(name: str) -> str:
    """A file of weights stands for its folder."""
    return os.path.dirname(name) if name.endswith(".safetensors") else name


def in_its_run(name: str) -> Path | None:
    """If `name` is a folder of weights that a run wrote, or a link to one: its path in that run."""
    for path in (Path(name), Path(name).resolve()) if name else ():
        has_our_name = WRITTEN.fullmatch(path.name) or KEPT.fullmatch(path.name)
        is_a_start = path.name in STARTING_MODELS
        if (has_our_name or is_a_start) and path.is_dir() and record_of(path.parent):
            return path
    return None


def trained_keys(name: str) -> dict[str, Any]:
    """The keys that a model was trained with, if we trained it.

    Its run folder has them all. Away from that, it has those that it carries in plainloop.json.
    """
    keys = hub.prompt_keys(name)
    result = in_its_run(name)
    if result and WRITTEN.fullmatch(result.name):
        keys = BEFORE_THE_KEY | config_of(result.parent) | keys
    # Whole weights hold the very values that the 4 bits stood for.
    is_adapter = not (hub.find(name) / "config.json").exists()
    is_qlora = is_adapter and keys.get("quantize") == "nf4"
    wanted = hub.PROMPT_KEYS + (hub.QUANTIZE_KEYS if is_qlora else [])
    return {key: keys[key] for key in wanted if key in keys}


# --------------------------------------------------------------------------------------------------
# Copies


def place_of_copy(run: Path, name: str) -> Path:
    return run / f"start-{hashlib.sha256(os.fsencode(os.path.abspath(name))).hexdigest()[:8]}"


def as_it_was(run: Path, name: str) -> str:
    """Where the weights are that `name` stood for when `run` began."""
    path = Path(name)
    if path.is_absolute() and path.suffix == ".safetensors":  # a flow script's `weights`
        return str(Path(as_it_was(run, str(path.parent)), path.name))
    places = [place_of_copy(run, name)]
    if KEPT.fullmatch(path.name) and not path.is_dir():
        # The run folder has moved, with the copy in it.
        places.append(run / path.name)
    record = record_of(run)
    began_from_it = json.dumps(name) in json.dumps(record)
    if began_from_it and not record.get("chain_rules"):  # see `RunFolder.spare_stored`
        places.append(Path(f"{name}-before-upgrade"))
    found = next(filter(Path.is_dir, places), None)
    return os.path.abspath(found) if found else name


def base_as_it_was(adapter: str, base: str) -> str:
    """The same for the base that an adapter names, if that adapter is a run's result."""
    result = in_its_run(adapter)
    return as_it_was(result.parent, base) if result else base


def keep(run: Path, name: str) -> Path | None:
    """If `name` is another run's result, give `run` a copy of it, and of its base if that is."""
    copy = place_of_copy(run, name)
    if copy.is_dir():
        return copy
    source = as_it_was(run, name)
    result = in_its_run(source)
    if not result or result.parent.samefile(run):
        return None
    with disk.atomic(copy) as scratch:
        link_files(result, scratch)
        if keys := trained_keys(source):
            disk.write_json(scratch / hub.PROMPT_FILE, keys)
        settings = read_json(scratch / "adapter_config.json", optional=True)
        if base := hub.base_named(result, settings):
            base_copy = keep(run, base_as_it_was(source, base))
            if base_copy:
                settings["base_model_name_or_path"] = f"../{base_copy.name}"
                disk.write_json(scratch / "adapter_config.json", settings)
    return copy


def link_files(source: Path, target: Path) -> None:
    """Copy a folder. Its weights become hard links, where the file system allows that."""

    def link_or_copy(old: str, new: str) -> None:
        if old.endswith(".safetensors"):
            with suppress(OSError):
                return os.link(os.path.realpath(old), new)
        shutil.copyfile(old, new)

    hidden = shutil.ignore_patterns(".*")
    shutil.copytree(source, target, ignore=hidden, copy_function=link_or_copy)


def has_moved_on(run: Path, name: str) -> bool:
    """Does `name` now hold other weights than it did when `run` began?"""
    folders = (name, as_it_was(run, name))
    now, then = (sorted(Path(folder).glob("*.safetensors")) for folder in folders)
    if len(now) == len(then) and all(map(Path.samefile, now, then)):
        return False
    return bool(now) and disk.digest(now) != disk.digest(then)


# --------------------------------------------------------------------------------------------------
# Is a result what its name says?


def refuse_changed_base(adapter: str, base: str) -> None:
    """The run that trained an adapter knows which weights it was trained on."""
    result = in_its_run(adapter)
    if not result or not WRITTEN.fullmatch(result.name):
        return
    trained_on = record_of(result.parent).get("bases", {}).get("model")
    if not isinstance(trained_on, dict):
        return
    if trained_on["weights"] != hub.weights_fingerprint(hub.weight_files(base)):
        raise UserError(
            f"model: the base's weights have changed since {adapter} was trained on "
            f"them. Name its export/, or the base that you mean: model=BASE adapter={adapter}"
        )


def steps_done(run: Path) -> int:
    """How far the run has got, by its checkpoints or its report."""
    report = read_json(run / "report.json", optional=True)
    return max([report.get("step") or 0, *checkpoints.by_step(run)])


def best_step(run: Path) -> int:
    """The step of the weights in best/. A run saves a checkpoint at every new best."""
    for path in reversed(checkpoints.by_step(run).values()):
        with suppress(UserError, KeyError, ValueError):  # it is damaged
            return json.loads(tensor_files.Saved(path).header["state"]).get("best_step", 0)
    return read_json(run / "report.json", optional=True).get("best_step") or 0


def check_best(run: Path) -> None:
    """The starting model is a run's best only once training has been tried, and did no better."""
    report = read_json(run / "report.json", optional=True)
    if best_step(run) or report.get("best_step"):
        return
    log = run / "metrics.jsonl"
    evaluations = log.read_bytes().count(b'"split": "eval"') if log.exists() else 0
    if evaluations < 2 and not report:
        raise UserError(
            f"{run} has no best weights yet: it has evaluated only its starting model. "
            "Let it go on, or read its last checkpoint with weights=final"
        )
    warn(f"{run / 'best'} is the model that the run started from, since no evaluation beat that")
