"""From a workload to the two processes that train on it, and whether they did the same work."""

import json
from dataclasses import asdict
from pathlib import Path

import torch

from bench.measure import Trainer
from bench.workloads import (
    GROUP,
    LEARNING_RATE,
    LORA_ALPHA,
    SCRIPTS,
    TEACHER,
    Row,
    Workload,
    write_rows,
)
from plainloop import common

OWN_KEYS = {
    "grpo": [f"group_size={GROUP}", "rewards={bench/workloads.py:variety: 1}"],
    "distill": ["group_size=1", f"teacher={TEACHER}"],
}
IN_ANOTHER_CHECKOUT = """
import os, sys
os.chdir(sys.argv[1])
os.execv(sys.executable, [sys.executable, "-m", "bench.our_side", *sys.argv[2:]])
"""


def our_command(workload: Workload, rows: list[Row], folder: Path) -> list[str]:
    """The script, its config and its keys, with no evaluation."""
    script = workload.script
    keys = {
        "model": workload.model,
        "data": write_rows(folder.with_suffix(".jsonl"), rows),
        "out_dir": folder,
        SCRIPTS[script].rows_key: workload.rows,
        "steps": workload.steps,
        "lr": LEARNING_RATE,
        "lora_rank": workload.lora_rank,
        "lora_alpha": LORA_ALPHA,
        "quantize": workload.quantize,
        "eval_every": 0,
        "show_every": 0,
    }
    if workload.samples:
        keys["max_new_tokens"] = workload.reply[1]
    if workload.beta:
        keys["beta"] = workload.beta
    if torch.cuda.is_available():
        keys["compile"] = "true"  # a run of a few steps stands for a long one
    words = [f"{key}={value}" for key, value in keys.items()]
    return [f"{script}.py", f"configs/{script}_hf.yaml", *words, *OWN_KEYS.get(script, [])]


def ours(workload: Workload, rows: list[Row], folder: Path, *more: str) -> Trainer:
    return Trainer(folder, ["-m", "bench.our_side", *our_command(workload, rows, folder), *more])


def other_checkout(workload: Workload, rows: list[Row], folder: Path, checkout: str) -> Trainer:
    """Its own scripts, with its own configs."""
    command = our_command(workload, rows, folder)
    return Trainer(folder, ["-c", IN_ANOTHER_CHECKOUT, checkout, *command])


def trl(workload: Workload, rows: list[Row], folder: Path) -> Trainer:
    """It gets the rows in the order that our side draws them, so their steps are alike."""
    order = common.draw_rows(len(rows), len(rows), seed=0, step=1)
    data = write_rows(folder.with_suffix(".jsonl"), [rows[i] for i in order])
    described = json.dumps(asdict(workload))
    return Trainer(folder, ["-m", "bench.trl_side", described, str(data), str(folder)])


def work_of(side: Trainer) -> dict[str, float]:
    """The `trained` weights, the `dtype` of the products, and the mean number of `tokens`.

    Those are of a reply if it was sampled, and else of a prompt and one reply together.
    """
    return json.loads((side.folder / "work.json").read_text())


def difference(workload: Workload, our_side: Trainer, trl_side: Trainer) -> str:
    """How the two sides' work differed, or "" if it did not."""
    own, theirs = work_of(our_side), work_of(trl_side)
    tolerance = 0.1 if workload.samples else 0.02  # each side draws replies of its own
    is_same = {
        "trained": own["trained"] == theirs["trained"],
        "dtype": own["dtype"] == theirs["dtype"],
        "tokens": abs(own["tokens"] / theirs["tokens"] - 1) <= tolerance,
    }
    return "; ".join(
        f"{key}: {own[key]} against TRL's {theirs[key]}" for key in is_same if not is_same[key]
    )
