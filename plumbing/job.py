"""What a script's `main` asks for: the dataset, the rewards and the run folder of a config.

A mode comes down to which rows are read, which weights are loaded, and which function `main` calls.
language.py and audio.py add the loading and saving of each kind of model.
"""

import dataclasses
import functools
import inspect
import math
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from plainloop.common import Record, gather
from plainloop.inputs.column_templates import COLUMN_KEYS, ColumnKeys
from plainloop.inputs.dataset import Data, DataKeys, Reader
from plainloop.inputs.locations import each, fingerprint
from plainloop.inputs.rewards import Rewards
from plainloop.models import checkpoints, disk, lora
from plainloop.models.key_types import Names
from plainloop.models.messages import UserError, say
from plainloop.models.ranks import rank, world_size
from plainloop.plumbing import results, seen
from plainloop.plumbing.display import show_sample, show_table
from plainloop.plumbing.folder import TRAINING_FILES, WRITTEN_BY
from plainloop.plumbing.identity import code_of
from plainloop.plumbing.keys import RunConfig
from plainloop.plumbing.plugins import ROOT, load_task
from plainloop.plumbing.report import scored_how, trained_on
from plainloop.plumbing.run import ManagedRun
from plainloop.plumbing.settings import marked
from plainloop.plumbing.verdict import Score

SAMPLES_SHOWN = 8
# If one of these files changes, or the script does, the cache of encoded rows is out of date.
ENCODING_CODE = ["inputs/*.py", "plumbing/*.py", "models/tokenizer.py", "models/chat*.py"]


class Job:
    """Every rank makes one and calls it alike. Only the first rank writes."""

    data: Data  # once `read` has been called
    scores: Sequence[Score] = (Score("reward"),)  # the first that an evaluation has judges it
    logs: Sequence[str] = ()  # the files that training appends to, beside the usual two
    made_early: Sequence[str] = ()  # and those that it writes before its first step

    def __init__(self, cfg: RunConfig, device: torch.device) -> None:
        self.cfg = cfg
        self.device = device
        self.folder = cfg.run_folder
        self.on_exit = ExitStack()

    @functools.cached_property
    def task(self) -> Any:
        """The module that supplies rows and rewards. It is None if the user's files do."""
        return load_task(self.cfg.task, self.cfg.task_args)

    def write_weights(self, model: Any, name: str) -> None:
        """Write final/, best/ or export/. Every rank calls this."""
        raise NotImplementedError

    def keep_copy(self, warm_start: Path, name: str) -> None:
        """A run keeps its own copy of a tiny model, so that it outlives the cache."""
        if self.cfg.mode == "train" and rank() == 0:
            with self.folder.writing(name) as scratch:
                shutil.copytree(warm_start, scratch)

    def check_folder(self, written: Sequence[str]) -> None:
        if rank() == 0:
            self.folder.check_free(written, later=[*self.logs, *self.made_early])

    # ----------------------------------------------------------------------------------------------
    # The dataset and the rewards. They come before the model, so that a mistake shows at once.

    def read(self, reader: Reader, test_data: Names | None = None) -> Data:
        """The rows that the mode needs. With `test_data`, even an empty one, a test set too."""
        cfg = self.cfg
        self.check_folder(WRITTEN_BY.get(cfg.mode, [*TRAINING_FILES, *self.logs, *self.made_early]))
        self.data = data = Data(self.data_keys(test_data or ""), reader)
        with_test = test_data is not None
        if cfg.mode == "train":
            data.read_splits(used=["train", "eval", "test"], with_test=with_test)
        elif cfg.mode == "eval":  # new rows are the ones that the user asks about
            data.read_splits(["eval", "test"], with_test=with_test and not self.has_new_rows())
        else:
            data.read_questions(cfg.prompt)
        return data

    def data_keys(self, test_data: Names) -> DataKeys:
        cfg = self.cfg
        keys = vars(cfg)
        names = {"train": cfg.data, "eval": cfg.eval_data, "test": test_data}
        sources = [name for named in names.values() for name in each(named)]
        code = [str(ROOT / pattern) for pattern in ENCODING_CODE] + [inspect.getfile(type(cfg))]
        shaping = {key: keys[key] for key in sorted(marked(cfg, "shaping"))}
        return DataKeys(
            names,
            ColumnKeys(**{key: keys[key] for key in COLUMN_KEYS if key in keys}),
            cfg.ignore_columns,
            cfg.eval_size,
            holds_out=cfg.eval_every > 0,
            max_dropped=cfg.max_dropped,
            cuts_on_purpose=cfg.cuts_on_purpose,
            revisions={name: self.folder.revision(name) for name in sources},
            cache_key=[list(map(fingerprint, code)), shaping],
            seen=seen.load_seen(cfg),
            splits_by_prompt=seen.splits_by_prompt(cfg),
            joins_chats=self.folder.has_job_defaults(),
            predates_row_rules=not self.folder.has_row_rules(),
        )

    def has_new_rows(self) -> bool:
        """Does eval_data name other rows than those that the run held out?"""
        is_the_runs = self.folder.has_run() and "eval_data" not in self.folder.changed_keys()
        return bool(self.cfg.eval_data) and not is_the_runs

    def rewards(self, **options: Any) -> Rewards:
        """Those that the config or the task names. With mode=sample, nothing is scored."""
        rows = [] if self.cfg.mode == "sample" else self.data.examples
        return Rewards(self.cfg, self.task, self.data, rows, **options)

    # ----------------------------------------------------------------------------------------------
    # mode=train

    @contextmanager
    def training(self) -> Iterator[None]:
        """Inside this the run folder is ours. However it is left, the last whole step is saved."""
        with self.on_exit:
            if rank() == 0:
                self.lock_folder()
            gather([])  # nobody reads the folder until it is ours
            self.folder.refuse_another_run()  # one may have begun while we were reading the rows
            self.data.refuse_changed_files()
            if rank() == 0:
                self.folder.claim(self.made_early, self.data.keys.splits_by_prompt)
                seen.save_seen(self.cfg, self.data.seen)
                self.folder.keep_starts()
            gather([])
            yield

    def lock_folder(self) -> None:
        try:
            self.on_exit.enter_context(disk.lock(self.folder / ".lock", wait=False))
        except BlockingIOError:
            raise UserError(f"out_dir: another run is writing to {self.cfg.out_dir}") from None

    def start_run(
        self,
        model: nn.Module,  # the one that is trained
        examples: int,  # that there are to train on
        per_step: int,  # how many of them a step takes
        **options: Any,  # for ManagedRun
    ) -> ManagedRun:
        """Turn `epochs` into `cfg.steps`, say what is to be done, and open the logs."""
        cfg = self.cfg
        if self.data.differences:
            raise UserError(
                f"{cfg.out_dir} began with rows that are now dropped or read otherwise, so it "
                f"cannot go on. The first is at {self.data.differences[0]}. It still evaluates "
                "and exports. To train on from its weights, name them as model in a new out_dir"
            )
        if cfg.epochs:
            cfg.steps = math.ceil(cfg.epochs * examples / per_step)

        trained = list(checkpoints.trainable(model).values())
        adapters = list(lora.lora_layers(model).values())
        method = f"LoRA of rank {adapters[0].rank}" if adapters else "full fine-tuning"
        dtype = str(getattr(model, "compute_dtype", torch.float32)).removeprefix("torch.")
        say(f"device: {world_size()} x {self.device.type}, dtype {dtype}")
        say(f"{method}: {sum(map(torch.numel, trained)):,} trained parameters, lr {cfg.lr:g}")
        epochs = cfg.steps * per_step / examples
        say(f"{examples:,} rows, {per_step} a step: {cfg.steps:,} steps, {epochs:.3g} epochs")

        run = ManagedRun(
            cfg, self.write_weights, self.data.counts, self.data.leaked, self.scores, **options
        )
        return self.on_exit.enter_context(run)

    # ----------------------------------------------------------------------------------------------
    # The other modes. Each returns what plainloop.run does, and leaves the training's files alone.

    def report(self, metrics: Record, samples: Sequence[Record]) -> Record:
        """mode=eval"""
        show_table({"now": metrics})
        weights, step = self.weights_read()
        scored: Record = {"weights": weights, "step": step, "data": self.rows_scored()}
        if self.cfg.result != "base" and self.folder.has_run():
            scored["run_step"] = results.steps_done(self.folder.path)
        scored |= trained_on(self.data.leaked)
        scored |= scored_how(self.cfg, self.scores, metrics, code_of(self.cfg))
        scored["keys"] = dataclasses.asdict(self.cfg)
        self.write({"eval.json": metrics | scored, "eval_samples.jsonl": samples})
        return metrics

    def weights_read(self) -> tuple[str, int]:
        """Their name, and how far this run trained them."""
        return self.folder.weights_read()

    def rows_scored(self) -> str:
        names = {split: " and ".join(each(named)) for split, named in self.data.keys.names.items()}
        source = names["train"] or f"the task {self.cfg.task}"
        return names["test" if self.data.test else "eval"] or f"held out from {source}"

    def show(self, samples: Sequence[Record]) -> Record:
        """mode=sample"""
        for sample in samples[:SAMPLES_SHOWN]:
            show_sample(sample)
        if self.cfg.eval_data and not self.cfg.prompt:
            self.write({"answers.jsonl": self.data.answers(samples)})
        return {"samples": samples}

    def export(self, model: Any) -> Record:
        """mode=export"""
        self.check_folder([])
        # The starting model gets a folder of its own, so that it never replaces a trained export.
        name = "export-base" if self.cfg.result == "base" else "export"
        self.write_weights(model, name)
        say(f"wrote {self.folder / name}")
        return {}

    def write(self, files: dict[str, Any]) -> None:
        if rank() == 0:
            if not self.folder.has_begun_training():  # run.json then describes the latest command
                self.folder.claim()
            for name, contents in files.items():
                write = disk.write_json if name.endswith(".json") else disk.write_lines
                write(self.folder / name, contents)
        say(f"wrote {' and '.join(files)} in {self.cfg.out_dir}")
