"""One rule for the run folder: we replace or delete only what we wrote. Skip on a first reading.

The logs and checkpoints are ours if the folder has our run.json, which is written first. For all
else there is a note in .written/: which files of final/ are ours, and which step they hold.
"""

import fnmatch
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from plumbing import released, storage
from plumbing.config import RunConfig
from plumbing.identity import read_record
from plumbing.messages import UserError, read_json
from plumbing.shards import files_named

NOTES = ".written"
COMPLETE = "complete"  # a file among the notes: all that is ours has one


def note_on(cfg: RunConfig, name: str) -> dict[str, Any] | None:
    """What we wrote under this name, or None if nothing."""
    path = cfg.folder / NOTES / f"{name}.json"
    if path.exists():
        return read_json(path)
    if not (cfg.folder / name).exists():
        return None

    # Version 0.1 kept no notes, and a run that was copied may have lost its hidden files.
    record = read_record(cfg.folder)
    if name == "eval.json":  # it wrote this for an untrained model too, in a folder with no run
        text = (cfg.folder / name).read_bytes()
        return {} if record or b'"reward"' in text or b'"preference_accuracy"' in text else None
    if record is None or (cfg.folder / NOTES / COMPLETE).exists():
        return None
    if name in (*cfg.OUTPUTS, "eval_samples.jsonl") and cfg.has_run():
        return {}
    if name not in ("final", "export", "base"):
        return None
    names = [file.name for file in (cfg.folder / name).iterdir()]
    files = [file for known in released.RESULT_FILES for file in fnmatch.filter(names, known)]
    report = cfg.folder / "report.json"
    step = read_json(report)["step"] if report.exists() else cfg.saved_step()
    was_cut_off = (cfg.folder / f".{name}.new").exists()
    return {"files": files, "step": None if was_cut_off else step}


def write_note(cfg: RunConfig, name: str, note: dict[str, Any]) -> None:
    storage.write_json(cfg.folder / NOTES / f"{name}.json", note)


def in_the_way(path: Path) -> UserError:
    return UserError(
        f"out_dir: {path} is not a plainloop run's, and would be written over. "
        "Move it, or choose another out_dir"
    )


def refuse_inputs(cfg: RunConfig, names: Sequence[str]) -> None:
    """No output may be one of the inputs, by whatever path or link."""
    outputs = [cfg.folder / name for name in names if (cfg.folder / name).exists()]
    for key in sorted(cfg.CONTENTS):
        for file in files_named(getattr(cfg, key)) if getattr(cfg, key) else []:
            if any(file.samefile(output) for output in outputs):
                raise UserError(
                    f"out_dir: the run would write over {file}, which is its {key}; choose another"
                )


def check_free(cfg: RunConfig, names: Sequence[str]) -> None:
    """Refuse to go on if writing these files would destroy one of the user's."""
    refuse_inputs(cfg, names)
    for name in names:
        if (cfg.folder / name).exists() and note_on(cfg, name) is None:
            raise in_the_way(cfg.folder / name)


def claim(cfg: RunConfig, name: str) -> Path:
    """The path of a file that we are about to write."""
    check_free(cfg, [name])
    if not (cfg.folder / NOTES / f"{name}.json").exists():
        write_note(cfg, name, {})
    return cfg.folder / name


def check_training_folder(cfg: RunConfig, logs: Sequence[str]) -> None:
    names = ["run.json", "config.yaml", "report.json", *logs]
    refuse_inputs(cfg, names)
    check_free(cfg, sorted(cfg.OUTPUTS))
    if read_record(cfg.folder) is None:
        for name in names:
            if os.path.lexists(cfg.folder / name):
                raise in_the_way(cfg.folder / name)

    data = Path(cfg.data).resolve()
    is_shards = cfg.data and data.is_dir() and not any(data.glob("*_metadata.*"))
    if is_shards and cfg.folder.resolve().is_relative_to(data):
        raise UserError(
            f"out_dir: the run's logs would be read as data from {data}; choose another"
        )


def take_over(cfg: RunConfig) -> None:
    """Make the folder that of this run, by writing run.json."""
    for name in ("final", "export", "base", *sorted(cfg.OUTPUTS)):
        note = note_on(cfg, name)
        if note is not None and not (cfg.folder / NOTES / f"{name}.json").exists():
            write_note(cfg, name, note)
    (cfg.folder / NOTES).mkdir(exist_ok=True)
    (cfg.folder / NOTES / COMPLETE).touch()

    # An attempt that ended before its first checkpoint may have had other settings.
    record = read_record(cfg.folder) or {}
    identity = cfg.identity()
    if not cfg.has_run() and record | {"started": ""} != identity | {"started": ""}:
        for name in cfg.OUTPUTS:
            (cfg.folder / name).unlink(missing_ok=True)
    storage.write_json(cfg.folder / "run.json", identity)


def has_final(cfg: RunConfig) -> bool:
    """Is final/ whole, and the latest? A finished run may have been continued, and then stopped."""
    weights = list(cfg.folder.glob("final/*.safetensors"))
    if not weights:
        return False
    note = note_on(cfg, "final")
    if note is not None and note["step"] is None:
        return False
    if note is not None and note["step"] >= cfg.saved_step():
        return True

    # A script that was copied from version 0.1 may write final/ by itself, and leave no note.
    note_file = cfg.folder / NOTES / "final.json"
    noted_at = note_file.stat().st_mtime if note_file.exists() else 0
    noted_at = max([noted_at, *(path.stat().st_mtime for path in cfg.checkpoints())])
    is_newer = all(file.stat().st_mtime >= noted_at for file in weights)
    report = cfg.folder / "report.json"
    return is_newer and report.exists() and read_json(report)["step"] >= cfg.saved_step()


@contextmanager
def writing(cfg: RunConfig, name: str) -> Iterator[Path]:
    """`with writing(cfg, "final") as folder:` fills a scratch folder, which becomes the result."""
    before = (note_on(cfg, name) or {}).get("files", [])
    target = (cfg.folder / name).resolve()  # through a symbolic link, if it is one
    with storage.scratch_for(cfg.folder / name) as scratch:
        yield scratch
        files = sorted(str(p.relative_to(scratch)) for p in scratch.rglob("*") if p.is_file())
        for file in files:
            if file not in before and os.path.lexists(target / file):
                raise in_the_way(cfg.folder / name / file)
            storage.flush(scratch / file)

        # While the files change places, the note says that the folder holds no step.
        write_note(cfg, name, {"files": sorted({*before, *files}), "step": None})
        for file in files:
            move(scratch / file, target / file)
        for file in set(before) - set(files):
            (target / file).unlink(missing_ok=True)
        write_note(cfg, name, {"files": files, "step": cfg.saved_step()})


def move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.stat().st_dev == target.parent.stat().st_dev:
        source.replace(target)
    else:  # a rename cannot cross to another disk
        with storage.atomic(target) as scratch:
            shutil.copyfile(source, scratch)
