"""The keys that every script has on the command line, beside those of its training loop.

`--help` prints the keys, with the comments that stand here.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, cast

from plainloop.common import TrainingKeys
from plainloop.models.key_types import (
    Code,
    Count,
    Files,
    Free,
    NonNegative,
    Sampling,
    Shaping,
    Training,
)
from plainloop.plumbing.folder import RunFolder


@dataclass
class RunConfig(TrainingKeys):
    """What to do, with which dataset and rewards, and where to keep the results."""

    # what to do. All but train read final/, or best/ or the starting model: weights=best or base
    mode: Free[Literal["train", "eval", "sample", "export"]] = "train"
    # the run folder; empty names one under runs/ after the config and the overrides
    out_dir: Free[str] = ""
    epochs: Training[NonNegative] = 0.0  # times through the dataset; above 0, it sets `steps`
    device: Free[str] = "auto"  # auto, cpu, cuda or mps
    # auto is bfloat16 for a real model on CUDA
    dtype: Sampling[Literal["auto", "float32", "bfloat16"]] = "auto"
    task: Code[str] = ""  # a file in tasks/ by name, or your own .py file
    # for the task's configure(**args)
    task_args: Sampling[dict[str, Any]] = field(default_factory=dict)
    # your training dataset, in place of the task's: a file, a folder, a pattern, or
    # hub:NAME[:CONFIG][:SPLIT]; or several of those, as [A,B]
    data: Files = ""
    eval_data: Sampling[Files] = ""  # your held-out rows; without it a tenth of `data` is held out
    # the largest share of a file's rows that may be dropped, or cut without your setting max_length
    max_dropped: Free[NonNegative] = 0.1
    # columns that are no part of a prompt or a reply, whatever they are called
    ignore_columns: Shaping[list[str]] = field(default_factory=list)
    # the most prompts to hold out from `data` or take from the task
    eval_size: Sampling[Count] = 256
    # {name: weight}, where a name is built in, file.py:function, package.module:function, or a
    # sequence classifier's hub id or folder; empty: the task's
    rewards: Sampling[Code[dict[str, float]]] = field(default_factory=dict)
    # always hand rewards their prompts and completions as messages
    reward_messages: Sampling[bool] = False
    keep_checkpoints: Training[Count] = 2  # older checkpoints are deleted
    prompt: Free[str] = ""  # for mode=sample; empty takes eval_data, or a few held-out prompts
    export_dtype: Free[Literal["float32", "bfloat16"]] = "float32"  # of the weights in export/
    wandb_project: Training[str] = ""  # also send the metrics to this Weights & Biases project
    tensorboard: Training[bool] = False  # also write them as event files, under tensorboard/

    # These are no keys. The command line sets the first four, and a script the others.
    result = "final"  # or "best" or "base": what the other modes read. `weights` sets it
    cuts_on_purpose = False  # max_length was typed, so a row that it cuts is not lost
    typed_keys = frozenset[str]()  # those on the command line
    given_keys = frozenset[str]()  # those, and the ones in the config file
    gives_scores = False  # a reward model has a `score` layer
    has_fixed_rows = False  # it learns from given replies, and not from its own samples
    makes_audio = False

    # Some scripts have these keys. In the others they keep these values.
    eval_temperature = cast(float | None, None)
    max_length = cast(int | None, None)
    max_new_tokens = 0

    @property
    def folder(self) -> Path:
        return Path(self.out_dir).expanduser()

    @property
    def run_folder(self) -> RunFolder:
        return RunFolder(self)

    @property
    def compile_setting(self) -> str:
        return "false"

    def starting_names(self) -> list[str]:
        """The model that the run starts from, and then what is loaded on top of it."""
        return []

    def starting_weights(self) -> dict[str, Any]:
        """For `model` and `adapter`: a fingerprint of the weights that they name now."""
        return {}

    def job_defaults(self, given: dict[str, Any]) -> dict[str, Any]:
        """Defaults that follow from the keys that were given, such as LoRA's learning rate."""
        return {}

    @classmethod
    def tiny_defaults(cls) -> dict[str, Any]:
        """Where a tiny model's defaults differ from the fields', which are a real model's."""
        return {"lr": 1e-5, "epochs": 0.0}
