"""The run folder: whose it is, which run it holds, and what may be written into it.

One rule: a folder is ours if it has our run.json, and in it we replace our own files, one at a
time. run.json is written first, and says what makes this run this run:

    "format"      the version of this file and of the checkpoints
    "keys"        every key that may not change. A data file counts by its contents, and a Python
                  file by its name alone, so that either may move
    "code"        fingerprints of those Python files. If one changes, the starting model is scored
                  again, so that before and after are comparable
    "revisions"   the commit of each dataset that came from the hub
    "bases"       the weights that the run began from
    "started"     the day on which it began
    "end_tokens"  in distill.py, the student's and the teacher's, for the modes that load no teacher

The rest are false or missing in a stored run, which is one that an earlier release began:

    "job_defaults"      defaults follow from the model and the other keys
    "row_rules"         a file has one layout
    "splits_by_prompt"  rows are held out by their prompt, and not by their place
    "chain_rules"       a run keeps a copy of the result that it starts from, and takes its keys
    "stated_answers"    the scores come from answer rewards that pay only a stated answer
"""

import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from plainloop.inputs.locations import each, files_named, hub_parts, is_captioned, newest_commit
from plainloop.models import checkpoints, disk
from plainloop.models.checkpoints import FORMAT
from plainloop.models.disk import read_json
from plainloop.models.messages import UserError, warn
from plainloop.plumbing import results
from plainloop.plumbing.identity import code_of, keys_of
from plainloop.plumbing.settings import field_types, marked

if TYPE_CHECKING:
    from plainloop.plumbing.keys import RunConfig

SEEN_FILE = "trained_prompts.npy"
TRAINING_FILES = ["run.json", "config.yaml", "report.json", "metrics.jsonl", "samples.jsonl"]
TRAINING_FILES += [SEEN_FILE]
WRITTEN_BY = {"eval": ["eval.json", "eval_samples.jsonl"], "sample": ["answers.jsonl"]}
OTHER_FILES = WRITTEN_BY["eval"] + WRITTEN_BY["sample"]
RESULTS = ["final/*", "best/*", "export/*", "base/*"]
WEIGHT_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
# What else an attempt with another model, or with or without LoRA, may have left in best/.
LEFT_OVER = re.compile(r"(config|adapter_config|adapter_model|chat_template|char_tokenizer)\.\w+")
# A run that began without these keys read its rows as if they had these values.
BEFORE_JOB_DEFAULTS: dict[str, Any] = {"max_dropped": 1.0, "ignore_columns": ["context"]}


def unknown_keys(record: dict[str, Any], cls: type) -> set[str]:
    """Those that a run recorded and a script's Config lacks. Any makes it another script's run."""
    keys = set(record.get("keys", {}))
    if "rows_per_step" in keys and "job_defaults" not in record:
        keys.add("completion_template")  # so old a run of sft.py has no key that kto.py lacks
    return keys - field_types(cls).keys()


def refuse_another_script(run: Path, record: dict[str, Any], cls: type) -> None:
    if unknown := unknown_keys(record, cls):
        raise UserError(
            f"{run} holds another script's run: this script has no key {min(unknown)}. Use the "
            "script that made it, or start from its weights in a new out_dir"
        )


class RunFolder:
    """The folder that a config's out_dir names, and how the run in it compares with that config."""

    def __init__(self, cfg: "RunConfig") -> None:
        self.cfg = cfg
        self.path = cfg.folder

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    def checkpoints(self) -> dict[int, Path]:
        """By step, oldest first."""
        return checkpoints.by_step(self.path)

    def saved_step(self) -> int:
        return max(self.checkpoints(), default=0)

    def has_run(self) -> bool:
        return bool(self.checkpoints()) or self.has_weights_in("final")

    def latest_report(self) -> dict[str, Any]:
        """report.json, unless the run has been continued since, or was cut off while it ended."""
        # It is written after final/. Stored runs may have it the other way round, and then say in
        # a note of their own which step final/ holds.
        report = read_json(self / "report.json", optional=True)
        report |= read_json(self / ".written/final.json", optional=True)
        was_continued = self.saved_step() > (report.get("step") or 0)
        was_cut_off = (self / ".final.new").exists()
        if was_continued or was_cut_off:
            return {}
        return {"step": 0} | report

    def has_final(self) -> bool:
        report = self.latest_report()
        return bool(report) and "failed" not in report and self.has_weights_in("final")

    def has_weights_in(self, name: str) -> bool:
        return any(self.path.glob(f"{name}/*.safetensors"))

    def has_result(self) -> bool:
        """Is there a best/ or a final/, whichever `weights` asks for?"""
        return self.has_weights_in("best") if self.cfg.result == "best" else self.has_final()

    def is_finished(self) -> bool:
        return self.has_final() or "failed" in self.latest_report()

    def planned(self) -> dict[str, Any]:
        """The run's own config, which has the length that it set out for."""
        return results.config_of(self.path)

    def has_same_length(self) -> bool:
        if self.cfg.epochs:
            return self.planned().get("epochs") == self.cfg.epochs
        return self.planned().get("steps") == self.cfg.steps

    def can_go_on(self) -> bool:
        """Is the config's length the one that the run set out for, or more than it has done?"""
        if self.cfg.epochs:
            return 0 < self.planned().get("epochs", 0) <= self.cfg.epochs
        return self.has_same_length() or self.cfg.steps > self.saved_step()

    def open_newest(self) -> tuple[Mapping[str, Tensor], dict[str, Any]]:
        """(tensors, state) of the newest whole checkpoint. Both are empty if there is no run."""
        self.refuse_without_checkpoint()
        return checkpoints.open_newest(self.path)

    def refuse_without_checkpoint(self) -> None:
        if self.has_run() and not self.checkpoints():
            raise UserError(
                f"{self.path} has no whole checkpoint to go on from. To start again, change out_dir"
            )

    def load_unfinished(self, live: dict[str, Tensor]) -> dict[str, Any]:
        """For a run with no final/: load its last checkpoint, if any. Returns that one's state."""
        tensors, state = self.open_newest()
        if state:
            checkpoints.restore(tensors, live)
        weights = "its last checkpoint" if state else self.starting_name()
        warn(f"{self.path} holds no finished run, so this reads {weights}")
        return state

    def starting_name(self) -> str:
        return " with ".join(self.cfg.starting_names())

    def weights_read(self) -> tuple[str, int]:
        """The weights that the modes other than train read, and how far this run trained them."""
        if self.cfg.result == "base":
            return self.starting_name(), 0
        if self.has_result():
            is_best = self.cfg.result == "best"
            step = results.best_step(self.path) if is_best else self.latest_report()["step"]
            return os.path.abspath(self / self.cfg.result), step
        if step := self.open_newest()[1].get("step"):
            return os.path.abspath(self.checkpoints()[step]), step
        return self.starting_name(), 0

    # ----------------------------------------------------------------------------------------------
    # Which run is it?

    def read_record(self) -> dict[str, Any]:
        """run.json, or nothing if there is none, or another program's."""
        record = results.record_of(self.path)
        if record and record["format"] > FORMAT:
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

    def is_another_scripts(self) -> bool:
        return bool(unknown_keys(self.record(), type(self.cfg)))

    def refuse_another_script(self) -> None:
        refuse_another_script(self.path, self.record(), type(self.cfg))

    def is_available(self) -> bool:
        """May a command that names no out_dir, and matches no run, write here?"""
        if self.has_run():
            return False
        record = results.record_of(self.path)
        has_outputs = any((self / name).exists() for name in OTHER_FILES)
        if not record or (self.cfg.mode == "train" and not has_outputs):
            return True
        has_same_keys = record["keys"] == keys_of(self.cfg)
        return has_same_keys and record.get("bases") == self.cfg.starting_weights()

    def has_begun_training(self) -> bool:
        """True even before the first checkpoint."""
        return self.has_run() or (self / SEEN_FILE).exists()

    def started(self) -> str:
        return self.record().get("started", date.today().isoformat())

    def has_job_defaults(self) -> bool:
        """False for a stored run that began with the plain defaults, and so must keep them."""
        return self.record().get("job_defaults", not self.has_run())

    def has_row_rules(self) -> bool:
        """False for a stored run whose rows were read one by one: see inputs/stored_runs.py."""
        return self.record().get("row_rules", not self.has_run())

    def has_chain_rules(self) -> bool:
        """False for a stored run, which took only an adapter and prompt keys from its start."""
        return self.record().get("chain_rules", not self.has_run())

    def values_before_keys(self) -> dict[str, Any]:
        """What a stored run had in place of the keys that it does not name."""
        record = self.record()
        if not record:
            return {}
        lacking = field_types(self.cfg).keys() - record["keys"].keys()
        return {key: value for key, value in results.BEFORE_THE_KEY.items() if key in lacking}

    def revision(self, name: str) -> str:
        """The commit of a dataset on the hub: the one that the run began with. "" for a file."""
        if not name.startswith("hub:") or files_named(name):
            return ""
        return self.record().get("revisions", {}).get(name) or newest_commit(hub_parts(name)[0])

    def changed_keys(self) -> list[str]:
        record = self.record()
        if not record:
            return []
        now = keys_of(self.cfg)
        # A key that is newer than the run had, in effect, its default.
        before = {} if self.has_job_defaults() else BEFORE_JOB_DEFAULTS
        defaults = type(self.cfg)(**self.cfg.tiny_defaults() | before)
        saved = keys_of(defaults) | self.values_before_keys() | record["keys"]
        changed = []
        for key, value in saved.items():
            if key not in now or key in record.get("bases", {}):
                continue
            spellings = [now[key]]
            if "started" not in record and key not in marked(self.cfg, "contents"):
                # In so old a record, any text that looked like a .py path has lost its folders.
                text = json.dumps(vars(self.cfg)[key])
                spellings.append(json.loads(re.sub(r'"[^"]*/([^"/]+\.py[:"])', r'"\1', text)))
            if value not in spellings:
                changed.append(key)
        if "bases" not in record:
            return [key for key in changed if not self.has_moved(key, saved[key])]
        return changed + self.changed_weights()

    def refuse_another_run(self) -> None:
        self.refuse_another_script()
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

    def refuse_other_weights(self) -> None:
        if changed := self.changed_weights():
            raise UserError(f"{self.cfg.out_dir} holds a run with a different {', '.join(changed)}")

    def changed_code(self) -> list[str]:
        saved = self.record().get("code", {})
        now = code_of(self.cfg) if saved else {}
        if "started" not in self.record():  # of files with one name, so old a record has the last
            now = {name.partition("#")[0]: contents for name, contents in now.items()}
        return [name for name in saved if now.get(name, saved[name]) != saved[name]]

    def recorded_code(self) -> dict[str, str]:
        """`code_of`, as it was when training made its scores."""
        saved = self.read_record().get("code", {})
        return {name: saved.get(name, now) for name, now in code_of(self.cfg).items()}

    # ----------------------------------------------------------------------------------------------
    # Other runs' results that the config names

    def named_folders(self) -> list[str]:
        """Every local folder that a key names. A file of weights stands for its folder."""
        names: list[str] = []
        for key in sorted(marked(self.cfg, "path")):
            value = vars(self.cfg)[key]
            names += [one.partition("#")[0] for one in value] if key == "rewards" else [value]
        paths = [name for name in names if isinstance(name, str) and os.path.isabs(name)]
        return [results.folder_of(path) for path in paths]

    def as_it_was(self, name: str) -> str:
        """The run's own copy of `name`, if it has one, and otherwise `name`."""
        return results.as_it_was(self.path, name) if name and self.has_run() else name

    def moved_on(self) -> list[str]:
        """Those that have been trained further since this run began."""
        copied = [name for name in self.named_folders() if self.as_it_was(name) != name]
        return [name for name in copied if results.has_moved_on(self.path, name)]

    def keep_starts(self) -> None:
        """After `claim`, and before any weights are loaded."""
        for path in self.path.iterdir():
            if results.KEPT.fullmatch(path.name) and not self.has_run():
                disk.remove(path)  # an attempt that saved nothing has left it
        for name in self.named_folders():
            results.keep(self.path, name)

    # ----------------------------------------------------------------------------------------------
    # Writing

    def check_free(self, written: Sequence[str], later: list[str]) -> None:
        """Refuse to write over an input, or to take a folder in which others have our names."""
        outputs = [self / name for name in written if (self / name).exists()]
        for key, source in self.sources():
            for file in files_named(source):
                if any(map(file.samefile, outputs)):  # by whatever path or link
                    raise UserError(
                        f"out_dir: the run would write over {file}, which is its {key}; "
                        "choose another"
                    )

        if not self.read_record() and not (self / ".written").exists():
            for name in TRAINING_FILES + OTHER_FILES + RESULTS + later:
                if found := list(self.path.glob(name)):
                    raise UserError(
                        f"out_dir: {found[0]} is not a plainloop run's, and would be written over. "
                        "Move it, or choose another out_dir"
                    )
        for source in each(self.cfg.data):
            data = Path(source).resolve()
            is_shards = not (self.cfg.makes_audio and is_captioned(source))
            if is_shards and self.path.resolve().is_relative_to(data):
                raise UserError(f"out_dir: the run's logs would be read as data from {data}")

    def sources(self) -> list[tuple[str, str]]:
        """(key, name) for all that counts by its contents."""
        keys = sorted(marked(self.cfg, "contents"))
        return [(key, name) for key in keys for name in each(vars(self.cfg)[key])]

    def claim(self, made_early: Sequence[str] = (), splits_by_prompt: bool = True) -> None:
        """Write run.json. The script writes the files `made_early` before its first checkpoint."""
        record: dict[str, Any] = {"format": FORMAT, "keys": keys_of(self.cfg)}
        record["code"] = self.record().get("code", code_of(self.cfg))  # see `accept_code`
        record["bases"] = self.cfg.starting_weights()
        sources = [name for _, name in self.sources()]
        record["revisions"] = {name: self.revision(name) for name in filter(self.revision, sources)}
        record["job_defaults"] = self.has_job_defaults()
        record["stated_answers"] = self.record().get("stated_answers", not self.has_run())
        record["splits_by_prompt"] = splits_by_prompt
        record["row_rules"] = self.has_row_rules()
        record["chain_rules"] = self.has_chain_rules()
        before = self.read_record()
        if not self.has_run() and any(before.get(part) != record[part] for part in record):
            for name in made_early:  # an attempt with other settings has left them
                (self / name).unlink(missing_ok=True)
        disk.write_json(self / "run.json", self.record() | record | {"started": self.started()})

    def accept_code(self) -> None:
        """Note that the run's scores now come from the code as it is today."""
        self.note(code=code_of(self.cfg), stated_answers=True)

    def note(self, **entries: Any) -> None:
        disk.write_json(self / "run.json", self.read_record() | entries)

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """`with folder.writing("final") as scratch:` fills a folder, whose files then move in."""
        target = (self / name).resolve()  # through a symbolic link, if it is one
        with disk.scratch_for(self / name) as scratch:
            yield scratch
            self.spare_stored(name)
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
        (self / f".written/{name}.json").unlink(missing_ok=True)  # see `latest_report`

    def spare_stored(self, name: str) -> None:
        """Other stored runs may have begun from a stored run's result, and they have no copy."""
        spared = self / f"{name}-before-upgrade"
        is_at_risk = results.WRITTEN.fullmatch(name) and self.has_weights_in(name)
        if is_at_risk and not self.has_chain_rules() and not spared.exists():
            with disk.atomic(spared) as scratch:
                results.link_files(self / name, scratch)
