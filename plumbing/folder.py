"""The run folder: whose it is, which run it holds, and what may be written into it.

One rule: a folder is ours if it has our run.json, and in it we replace our own files, one at a
time. run.json is written first, and says what makes this run this run:

    "keys"       every key that may not change. A data file counts by its contents, and a Python
                 file by its name alone, so that either may move
    "code"       the contents of those Python files, and of the script. A run goes on with changed
                 code only if out_dir names it
    "revisions"  the commit of each data set that came from the hub
    "bases"      the weights that the run began from
    "started"    the day on which it began
"""

import dataclasses
import functools
import glob
import hashlib
import inspect
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import date
from pathlib import Path
from typing import Any

from torch import Tensor

from plainloop.models import checkpoints, disk
from plainloop.models.disk import digest, read_json
from plainloop.models.messages import UserError, require, warn
from plainloop.plumbing import plugins
from plainloop.plumbing.settings import marked

FORMAT = 1  # of run.json and the checkpoints
TRAINING_FILES = ["run.json", "config.yaml", "report.json", "metrics.jsonl", "samples.jsonl"]
OTHER_FILES = ["eval.json", "eval_samples.jsonl", "answers.jsonl"]
RESULTS = ["final/*", "best/*", "export/*", "base/*"]
# What lies beside the data in a folder of shards.
NOT_DATA = re.compile(r"(readme|licen[cs]e)(\..*)?|_[^.]*", re.IGNORECASE)
WEIGHT_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
# What else an attempt with another model, or with or without LoRA, may have left in best/.
LEFT_OVER = re.compile(r"(config|adapter_config|adapter_model|chat_template|char_tokenizer)\.\w+")
SCRIPT = "the script"
UNKNOWN = "?"  # begins the fingerprint of a function that cannot be compared
# A run that began without these keys read its rows as if they had these values.
BEFORE_JOB_DEFAULTS: dict[str, Any] = {"max_dropped": 1.0, "ignore_columns": ["context"]}
# A run that began before one of these keys existed had this value, and not the key's default.
BEFORE_THE_KEY: dict[str, Any] = {"quantize_experts": False}


class RunFolder:
    """The folder that a config's out_dir names, and how the run in it compares with that config."""

    def __init__(self, cfg: Any) -> None:
        self.cfg = cfg
        self.path = cfg.folder

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    def checkpoints(self) -> dict[int, Path]:
        """By step, oldest first."""
        paths = sorted(self.path.glob(f"checkpoints/step-{'[0-9]' * 8}.safetensors"))
        return {int(path.stem.removeprefix("step-")): path for path in paths}

    def saved_step(self) -> int:
        return max(self.checkpoints(), default=0)

    def has_run(self) -> bool:
        return bool(self.checkpoints()) or any(self.path.glob("final/*.safetensors"))

    def has_result(self) -> bool:
        """Is there a best/ or a final/, whichever `weights` asks for?

        final/ must be whole, and the latest: a finished run may have been continued, and stopped.
        """
        if self.cfg.result == "best":
            return any(self.path.glob("best/*.safetensors"))
        # report.json is written after final/. Stored runs may have it the other way round, and
        # then say in a note of their own which step final/ holds.
        record = read_json(self / "report.json", optional=True)
        record |= read_json(self / ".written/final.json", optional=True)
        is_latest = (record.get("step") or 0) >= self.saved_step() and "failed" not in record
        was_cut_off = (self / ".final.new").exists()
        return is_latest and not was_cut_off and any(self.path.glob("final/*.safetensors"))

    def open_newest(self) -> tuple[Mapping[str, Tensor], dict[str, Any]]:
        """(tensors, state) of the newest whole checkpoint. Both are empty if there is none."""
        for path in reversed(self.checkpoints().values()):
            if found := checkpoints.open_checkpoint(path):
                return found
            warn(f"{path} is damaged; trying the checkpoint before it")
        if self.has_run():
            raise UserError(
                f"{self.path} has no whole checkpoint to go on from. To start again, change out_dir"
            )
        return {}, {}

    def load_unfinished(self, live: dict[str, Tensor]) -> dict[str, Any]:
        """For a run with no final/: load its last checkpoint, if any. Returns that one's state."""
        tensors, state = self.open_newest()
        if state:
            checkpoints.restore(tensors, live)
        weights = "last checkpoint" if state else "untrained model"
        warn(f"{self.path} holds no finished run, so this is the {weights}")
        return state

    # ----------------------------------------------------------------------------------------------
    # Which run is it?

    def read_record(self) -> dict[str, Any]:
        """run.json, or nothing if there is none, or another program's."""
        try:
            record = read_json(self / "run.json")
        except UserError:
            return {}
        if not isinstance(record.get("format"), int) or not record.keys() >= {"keys", "code"}:
            return {}
        if record["format"] > FORMAT:
            raise UserError(
                f"{self.path} has format {record['format']}: it needs a newer plainloop"
            )
        return record

    def record(self) -> dict[str, Any]:
        """That of the run in the folder. An attempt that saved nothing binds nobody."""
        if not self.has_run():
            return {}
        if record := self.read_record():
            return record
        raise UserError(f"out_dir: {self.path} has no readable run.json of a plainloop run")

    def started(self) -> str:
        return self.record().get("started", date.today().isoformat())

    def has_job_defaults(self) -> bool:
        """False for a stored run that began with the plain defaults, and so must keep them."""
        return self.record().get("job_defaults", not self.has_run())

    def has_row_rules(self) -> bool:
        """False for a stored run whose rows were read one by one: see inputs/stored_runs.py."""
        return self.record().get("row_rules", not self.has_run())

    def values_before_keys(self) -> dict[str, Any]:
        """What a stored run had in place of the keys that it does not name."""
        record = self.record()
        lacking = (BEFORE_THE_KEY.keys() & vars(self.cfg)) - record["keys"].keys() if record else ()
        return {key: BEFORE_THE_KEY[key] for key in lacking}

    def revision(self, name: str) -> str:
        """The commit of a data set on the hub: the one that the run began with. "" for a file."""
        if not name.startswith("hub:") or files_named(name):
            return ""
        return self.record().get("revisions", {}).get(name) or newest_commit(hub_parts(name)[0])

    def changed_keys(self) -> list[str]:
        record = self.record()
        if not record:
            return []
        now = keys_of(self.cfg)
        # A key that is newer than the run had, in effect, its default.
        defaults = type(self.cfg)(**{} if self.has_job_defaults() else BEFORE_JOB_DEFAULTS)
        saved = keys_of(defaults) | self.values_before_keys() | record["keys"]
        changed = []
        for key, value in saved.items():
            spellings = [now.get(key)]
            if "started" not in record and key not in marked(self.cfg, "contents"):
                # In so old a record, any text that looked like a .py path has lost its folders.
                text = json.dumps(getattr(self.cfg, key, None))
                spellings.append(json.loads(re.sub(r'"[^"]*/([^"/]+\.py[:"])', r'"\1', text)))
            if key in now and value not in spellings and key not in record.get("bases", {}):
                changed.append(key)
        if "bases" not in record:
            return [key for key in changed if not self.has_moved(key, saved[key])]
        return changed + self.changed_weights()

    def refuse_another_run(self) -> None:
        if changed := self.changed_keys():
            raise UserError(
                f"{self.cfg.out_dir} holds a run with a different {', '.join(changed)}. "
                "Undo that, or change out_dir"
            )

    def has_moved(self, key: str, old: Any) -> bool:
        """A run with no record of its weights, whose folder of them is gone: trust the user."""
        if key in ("model", "adapter") and os.path.isabs(old) and not os.path.exists(old):
            warn(f"{old} is gone, and the run has no record of its weights: trusting {key}")
            return True
        return False

    def changed_weights(self) -> list[str]:
        """`model` and `adapter` count by the weights that they name, not by their text."""
        saved = self.record().get("bases", {})
        now = self.cfg.starting_weights() if saved else {}
        changed = []
        for key in sorted(saved.keys() | now.keys()):
            both = [bases.get(key) for bases in (saved, now)]
            then, today = [base["weights"] if isinstance(base, dict) else base for base in both]
            if then != today:
                changed.append(f"{key} (its weights are not those it began from)")
        return changed

    def changed_code(self, saved: dict[str, str] | None = None) -> list[str]:
        saved = saved or self.record().get("code", {})
        now = code_of(self.cfg) if saved else {}
        if "started" not in self.record():  # of files with one name, so old a record has the last
            now = {name.partition("#")[0]: contents for name, contents in now.items()}
        return [name for name in saved if now.get(name, saved[name]) != saved[name]]

    # ----------------------------------------------------------------------------------------------
    # Writing

    def check_free(self, written: list[str], later: list[str]) -> None:
        """Refuse to write over an input, or to take a folder in which others have our names."""
        inputs = {key: files_named(getattr(self.cfg, key)) for key in marked(self.cfg, "contents")}
        outputs = [self / name for name in written if (self / name).exists()]
        for key, files in inputs.items():
            for file in files:
                if any(map(file.samefile, outputs)):  # by whatever path or link
                    raise UserError(
                        f"out_dir: the run would write over {file}, which is its {key}; "
                        "choose another"
                    )

        if not self.read_record() and not (self / ".written").exists():
            for name in TRAINING_FILES + OTHER_FILES + RESULTS + later:
                for path in self.path.glob(name):
                    raise UserError(
                        f"out_dir: {path} is not a plainloop run's, and would be written over. "
                        "Move it, or choose another out_dir"
                    )
        data = Path(self.cfg.data).resolve()
        is_shards = self.cfg.data and not is_captioned(self.cfg, self.cfg.data)
        if is_shards and self.path.resolve().is_relative_to(data):
            raise UserError(f"out_dir: the run's logs would be read as data from {data}")

    def claim(self, made_early: Sequence[str] = ()) -> None:
        """Write run.json. The script writes the files `made_early` before its first checkpoint."""
        record = {"format": FORMAT, "keys": keys_of(self.cfg), "code": code_of(self.cfg)}
        record["bases"] = self.cfg.starting_weights()
        sources = [getattr(self.cfg, key) for key in marked(self.cfg, "contents")]
        record["revisions"] = {name: self.revision(name) for name in filter(self.revision, sources)}
        record["job_defaults"] = self.has_job_defaults()
        record["row_rules"] = self.has_row_rules()
        before = self.read_record()
        if not self.has_run() and any(before.get(part) != record[part] for part in record):
            for name in made_early:  # an attempt with other settings has left them
                (self / name).unlink(missing_ok=True)
        disk.write_json(self / "run.json", record | {"started": self.started()})

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """`with folder.writing("final") as scratch:` fills a folder, whose files then move in."""
        target = (self / name).resolve()  # through a symbolic link, if it is one
        with disk.scratch_for(self / name) as scratch:
            yield scratch
            files = [path.relative_to(scratch) for path in scratch.rglob("*") if path.is_file()]
            for file in files:
                with disk.atomic(target / file) as new:
                    shutil.move(scratch / file, new)
            # An earlier result may have been cut into other shards.
            for old in target.iterdir():
                is_left_over = LEFT_OVER.fullmatch(old.name) and not self.has_run()
                is_ours = is_left_over or WEIGHT_FILE.fullmatch(old.name)
                if is_ours and Path(old.name) not in files:
                    old.unlink()
        (self / f".written/{name}.json").unlink(missing_ok=True)  # see `has_result`


# --------------------------------------------------------------------------------------------------
# Fingerprints


def hub_parts(name: str) -> list[str]:
    """hub:NAME[:CONFIG][:SPLIT] -> NAME, and what follows. A split may be sliced: train[:10%]."""
    source, *rest = re.split(r":(?![^\[]*\])", name.removeprefix("hub:"))
    if not source:
        raise UserError(f"{name} names no data set: write hub:NAME[:CONFIG][:SPLIT]")
    return [source, *rest]


@functools.cache
def newest_commit(source: str) -> str:
    hub = require("huggingface_hub", "datasets", f"hub:{source}")
    with suppress(Exception):  # `datasets` will use its own cache, or say what is wrong
        return hub.dataset_info(source).sha
    return ""


def files_named(name: str | Path) -> list[Path]:
    """One file, the files under a folder, or the matches of a pattern such as data/train-*."""
    if str(name).startswith("hub:"):  # it may name a folder that is laid out as a data set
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


def is_captioned(cfg: Any, name: str) -> bool:
    """Is it a folder of audio, of which a flow script reads only the files of captions?"""
    return cfg.makes_audio and bool(name) and any(Path(name).glob("t*_metadata.jsonl"))


def contents_of(cfg: Any, name: str) -> str:
    """The fingerprint of a key's files, as run.json has it."""
    captions = sorted(Path(name).glob("*_metadata.*")) if name else []
    # Stored runs of any script may have counted only these.
    if captions and (is_captioned(cfg, name) or not cfg.run_folder.has_job_defaults()):
        return digest(captions).hex()[:16]
    return fingerprint(name)


def function_fingerprint(function: Any) -> str:
    """For one that was handed to plainloop.run: its source, and the values of the names it uses.

    What has no source, such as a partial or an object, cannot be compared. So it is always new.
    """
    try:
        parts = [inspect.getsource(function)]
        if not inspect.isclass(function):
            outside = inspect.getclosurevars(function)
            parts += [repr((outside.nonlocals, outside.globals, function.__defaults__))]
            parts += [repr(vars(function.__self__))] if inspect.ismethod(function) else []
    except (OSError, TypeError):
        return UNKNOWN + os.urandom(8).hex()
    text = re.sub(r" at 0x\w+", "", str(parts))  # where an object lies in memory says nothing
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def numbered(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A mapping in which a repeated name gets a number: r.py, r.py#2."""
    mapping = {}
    for i, (name, value) in enumerate(pairs):
        earlier = [other for other, _ in pairs[:i]].count(name)
        mapping[f"{name}#{earlier + 1}" if earlier else name] = value
    return mapping


def without_folder(name: str) -> str:
    return Path(name).name if re.search(r"\.py(:\w+)?$", name) else name


def keys_of(cfg: Any) -> dict[str, Any]:
    free = marked(cfg, "free")
    keys = {key: value for key, value in dataclasses.asdict(cfg).items() if key not in free}
    if cfg.data and not cfg.eval_data:
        keys.setdefault("eval_every", cfg.eval_every > 0)  # it decides whether rows are held out
    for key in marked(cfg, "contents"):
        keys[key] = contents_of(cfg, keys[key])
    for key in marked(cfg, "code"):
        if isinstance(keys[key], dict):
            keys[key] = numbered([(without_folder(name), item) for name, item in keys[key].items()])
        else:
            keys[key] = without_folder(keys[key])
    return json.loads(json.dumps(keys))


def code_of(cfg: Any) -> dict[str, str]:
    names: list[str] = []
    for key in sorted(marked(cfg, "code")):
        value = getattr(cfg, key)
        names += value if isinstance(value, dict) else [value]
    files = dict.fromkeys(filter(None, map(plugins.file_named, names)))
    code = numbered([(file.name, fingerprint(file)) for file in files])
    for name, file in zip(list(code), files, strict=True):
        code[f"a module that {name} imports"] = digest(plugins.neighbours_of(file)).hex()[:16]
    for name in filter(os.path.isabs, cfg.rewards):  # a classifier's weights count as its code
        if weights := sorted(Path(name.partition("#")[0]).glob("*.safetensors")):
            code[name] = digest(weights).hex()[:16]
    code[SCRIPT] = fingerprint(inspect.getfile(type(cfg)))
    return code | {name: function_fingerprint(f) for name, f in plugins.given.items()}
