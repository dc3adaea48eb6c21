"""GRPO against DPO on the sentiment task: redraw the figure and tables of docs/sentiment.md.

    python -m bench.sentiment [--jobs 2] [--keep]

Each run gets one core. --keep reuses the finished runs in runs/sentiment.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.measure import ROOT, table
from plumbing.messages import require

FOLDER = ROOT / "runs/sentiment"
PAGE = ROOT / "docs/sentiment.md"
SEEDS = (0, 1)


@dataclass
class Method:
    name: str
    script: str
    reward: str  # what the script calls the held-out mean reward

    def folder(self, seed: int) -> Path:
        return FOLDER / f"{self.script}-{seed}"

    def evaluations(self, seed: int) -> list[dict[str, Any]]:
        return held_out_lines(self.folder(seed) / "metrics.jsonl")


METHODS = [Method("GRPO", "grpo", "reward"), Method("DPO", "lm_dpo", "quality")]


def held_out_lines(path: Path) -> list[dict[str, Any]]:
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    return [line for line in lines if line["split"] == "eval"]


def train(method: Method, seed: int) -> None:
    folder = method.folder(seed)
    if (folder / "final").exists():
        return
    words = [f"{method.script}.py", f"{method.script}_sentiment", f"seed={seed}"]
    done = subprocess.run(
        [sys.executable, *words, f"out_dir={folder}", "device=cpu"],
        cwd=ROOT,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    if done.returncode != 0:
        sys.exit(f"{method.name}, seed {seed}: {done.stderr[-2000:]}")
    print(f"{method.name}, seed {seed}: done", flush=True)


def figure() -> Any:
    require("matplotlib", "plot", "plotting").use("Agg")
    pyplot = require("matplotlib.pyplot", "plot")
    drawing, axes = pyplot.subplots(figsize=(6.4, 4), layout="constrained")
    for colour, method in enumerate(METHODS):
        for seed, style in zip(SEEDS, ("o-", "s--"), strict=True):
            lines = method.evaluations(seed)
            axes.errorbar(
                [line["sequence_kl"] for line in lines],
                [line[method.reward] for line in lines],
                yerr=[line[f"{method.reward}_se"] for line in lines],
                fmt=style,
                color=f"C{colour}",
                elinewidth=0.6,
                label=f"{method.name}, seed {seed}",
            )
    axes.set(xlabel="KL to the starting model (nats a reply)", ylabel="held-out P(positive)")
    axes.set_ylim(top=1)
    axes.legend(loc="lower right")
    return drawing


def figures_table() -> str:
    """A row for each evaluation, with the seeds side by side."""
    header = ["Method", "Step"]
    for seed in SEEDS:
        header += [f"Seed {seed}: reward", "KL"]
    rows = []
    for method in METHODS:
        for lines in zip(*(method.evaluations(seed) for seed in SEEDS), strict=True):
            row = [method.name, lines[0]["step"]]
            for line in lines:
                reward = f"{line[method.reward]:.2f} ± {line[f'{method.reward}_se']:.2f}"
                row += [reward, f"{line['sequence_kl']:.1f}"]
            rows.append(row)
    return table(header, rows)


def samples_table() -> str:
    """Not a selection: seed 0's first reply to each of the first three held-out openings."""
    grpo, dpo = METHODS
    stages = [("Start", grpo, 0), ("GRPO", grpo, -1), ("DPO", dpo, -1)]
    rows = []
    for name, method, which in stages:
        step = method.evaluations(0)[which]["step"]
        first_replies: dict[str, dict[str, Any]] = {}
        for sample in held_out_lines(method.folder(0) / "samples.jsonl"):
            if sample["step"] == step:
                first_replies.setdefault(sample["prompt"], sample)
        for sample in list(first_replies.values())[:3]:
            opening = sample["prompt"].removeprefix("Movie review: ")
            text = f"**{opening}**{in_a_cell(sample['completion'])}"
            rows.append([name, text, f"{sample['reward']:.2f}"])
    return table(["Model", "Review", "Reward"], rows)


def in_a_cell(text: str) -> str:
    """A model's text on one line, with nothing that Markdown would act on."""
    return re.sub(r"([\\`*_\[\]<>|])", r"\\\1", re.sub(r"\s+", " ", text))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--keep", action="store_true")
    args = parser.parse_args()
    if not args.keep:
        shutil.rmtree(FOLDER, ignore_errors=True)
    with ThreadPoolExecutor(args.jobs) as pool:
        jobs = [pool.submit(train, method, seed) for seed in SEEDS for method in METHODS]
        for job in jobs:
            job.result()

    text = PAGE.read_text()
    for name, made in (("figures", figures_table()), ("samples", samples_table())):
        before, mark, rest = text.partition(f"<!-- {name} -->\n")
        text = before + mark + made + rest[rest.index("<!-- end -->") :]
    PAGE.write_text(text)
    figure().savefig(PAGE.with_suffix(".png"), dpi=90)


if __name__ == "__main__":
    main()
