"""Run every tiny experiment afresh on three seeds, and redraw the tables and figures of docs/results.md.

    python -m bench.results [--jobs 2] [--keep]

Each run gets one core. --keep reuses the runs that runs/results already holds.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import soundfile

from bench.measure import ROOT, table
from bench.plot import curve, pyplot, read_metrics
from tasks import mod10

FOLDER, SEEDS = ROOT / "runs/results", (0, 1, 2)
# script: (the metrics of its table, {name: config and overrides}). The first to need a warm start pays for it.
EXPERIMENTS = {
    "grpo": (
        ["accuracy"],
        {
            "tools": "grpo_char",
            "tools, no curriculum": "grpo_char curriculum_steps=0",
            "tools, SOAP": "grpo_char optimizer=soap lr=1e-3",
            "tools, nearly greedy": "grpo_char temperature=0.1",
            "tools, format reward alone": "grpo_char rewards='{well_formed: 1}'",
            "tools, LSTM": "grpo_char model=lstm",
            "gold": "grpo_gold",
            "no gold": "grpo_gold inject_gold=false",
        },
    ),
    "lm_dpo": (
        ["quality", "diversity", "preference_accuracy"],
        {
            "plain": "lm_dpo_plain",
            "weighted": "lm_dpo_weighted",
            "DivPO": "lm_dpo_divpo",
            "multi-positive, no weights": "lm_dpo_weighted weighting=none",
            "plain, pass/fail judge": "lm_dpo_plain rewards='{valid: 1}'",
            "plain, no NLL term": "lm_dpo_plain nll_weight=0",
        },
    ),
    "flow_dpo": (
        ["reward", "distortion", "variety"],
        {
            "online": "flow_dpo_online",
            "offline": "flow_dpo_offline",
            "more guidance, no training": "flow_dpo_online guidance=4.5 mode=eval",
            "random labels": "flow_dpo_online rewards='{coin_flip: 1}'",
            "no anchor": "flow_dpo_online anchor_weight=0",
        },
    ),
    "reinforce": (
        ["accuracy", "tokens"],
        {
            "controller": "reinforce_char",
            "no entropy bonus": "reinforce_char entropy_weight=0",
            "loose budget": "reinforce_char token_budget=64",
        },
    ),
}


def folder_of(name: str, seed: int) -> Path:
    return FOLDER / f"{re.sub(r'[^a-zA-Z]+', '_', name)}-{seed}"


def run(script: str, name: str, words: str, seed: int) -> None:
    folder = folder_of(name, seed)
    if (folder / "result.json").exists():
        return
    env = os.environ | {"OMP_NUM_THREADS": "1", "PLAINLOOP_CACHE": str(FOLDER / "cache")}

    def call(*arguments: str) -> str:
        done = subprocess.run(
            [sys.executable, f"{script}.py", *arguments],
            cwd=ROOT,
            env=env,
            capture_output=True,
            text=True,
        )
        return (
            done.stderr
            if done.returncode == 0
            else sys.exit(f"{name}, seed {seed}: {done.stderr[-2000:]}")
        )

    shutil.rmtree(folder, ignore_errors=True)
    start = time.perf_counter()
    log = call(*shlex.split(words), f"seed={seed}", f"out_dir={folder}")
    result = {"seconds": time.perf_counter() - start, "warm": "warm start" in log}
    if "coin_flip" in words:  # judge it by the task's own reward
        call(str(folder / "config.yaml"), "mode=eval", "rewards={}")
    evaluated = folder / "eval.json"
    result |= (
        {"after": json.loads(evaluated.read_text())}
        if evaluated.exists()
        else json.loads((folder / "report.json").read_text())
    )
    (folder / "result.json").write_text(json.dumps(result))
    print(f"{name}, seed {seed}: {result['seconds']:.0f} s", flush=True)


def results(name: str) -> list[dict[str, Any]]:
    return [json.loads((folder_of(name, seed) / "result.json").read_text()) for seed in SEEDS]


def span(values: list[float | None], digits: int = 2) -> str:
    """The lowest and the highest seed."""
    known = sorted(value for value in values if value is not None)
    return (
        "-".join(dict.fromkeys(f"{value:.{digits}f}" for value in known[:1] + known[-1:])) or "none"
    )


def tables() -> dict[str, str]:
    made = {}
    for script, (keys, experiments) in EXPERIMENTS.items():
        rows = []
        for name, words in experiments.items():
            runs, row = results(name), [name, f"`{words}`"]
            for key in keys:
                row += [
                    " → ".join(
                        span([r[w].get(key) for r in runs])
                        for w in ("before", "after")
                        if w in runs[0]
                    )
                ]
            row += [span([r["baselines"][b] for r in runs]) for b in runs[0].get("baselines", ())]
            rows.append([*row, span([r["seconds"] for r in runs], 0) + " (w)" * runs[0]["warm"]])
        made[script] = table(
            ["Run", "Config", *keys, *runs[0].get("baselines", ()), "Seconds"], rows
        )

    kinds: dict[str, list[str]] = {}  # what the controller chose, by the form of the problem
    kind_of = {row["prompt"]: row["kind"] for row in mod10.rows("test")}
    for seed in SEEDS:
        samples = map(
            json.loads, (folder_of("controller", seed) / "samples.jsonl").read_text().splitlines()
        )
        tested = [sample for sample in samples if sample["split"] == "test"]
        for kind in mod10.FORMS:
            mine = [sample for sample in tested if kind_of[sample["prompt"]] == kind]
            usual = statistics.mode(
                ", ".join(re.findall(r"^\[\d\] (\w+) of", s["graph"], re.MULTILINE)) for s in mine
            )
            kinds.setdefault(kind, []).append(
                f"{usual} ({statistics.mean(s['accuracy'] for s in mine):.2f})"
            )
    made["choices"] = table(
        ["Kind", *(f"Seed {seed}" for seed in SEEDS)], [[k, *v] for k, v in kinds.items()]
    )
    return made


def learning_curves() -> Any:
    figure, panels = pyplot().subplots(1, 4, figsize=(15, 3.6), layout="constrained")
    plans = [  # title, metric, curves, flat baselines
        ("grpo.py", "accuracy", ["tools", "gold", "no gold"], {}),
        ("lm_dpo.py (dotted: diversity)", "quality", ["plain", "weighted", "DivPO"], {}),
        (
            "flow_dpo.py",
            "reward",
            ["online", "offline"],
            {
                n: [r["after"]["reward"] for r in results(n)]
                for n in ("more guidance, no training", "random labels")
            },
        ),
        (
            "reinforce.py",
            "accuracy",
            ["controller"],
            {
                b: [r["baselines"][b] for r in results("controller")]
                for b in ("best_fixed", "random", "direct")
            },
        ),
    ]
    for axes, (title, key, names, flat) in zip(panels, plans, strict=True):
        for n, name in enumerate(names):
            for seed in SEEDS:
                metrics = read_metrics(folder_of(name, seed))
                axes.plot(*curve(metrics, key, "eval"), color=f"C{n}", label=None if seed else name)
                axes.plot(*curve(metrics, "diversity", "eval"), ":", color=f"C{n}")
        for n, (name, values) in enumerate(flat.items(), start=len(names)):
            axes.axhline(statistics.mean(values), color=f"C{n}", linestyle="--", label=name)
        axes.set(title=title, xlabel="step", ylabel=f"held-out {key}", ylim=(-0.03, 1.03))
        axes.legend(fontsize="small", loc="lower left" if key != "accuracy" else "center right")
    return figure


def spectrograms() -> Any:
    """The first four held-out prompts, from the same noise before and after."""
    folder = folder_of("online", 0) / "audio"
    clips = [json.loads(line) for line in (folder / "metadata.jsonl").read_text().splitlines()]
    clips = [
        clip
        for clip in clips
        if clip["split"] == "eval" and clip["file_name"].endswith("sample0.wav")
    ]
    figure, panels = pyplot().subplots(
        2, 4, figsize=(15, 6), layout="constrained", sharex=True, sharey=True
    )
    for row, when, step in zip(panels, ("before", "after"), (0, clips[-1]["step"]), strict=True):
        for axes, clip in zip(row, [clip for clip in clips if clip["step"] == step], strict=False):
            wave, rate = soundfile.read(folder / clip["file_name"])
            axes.specgram(wave, NFFT=1024, Fs=rate, noverlap=768, vmin=-75, vmax=-35, cmap="magma")
            axes.set_title(f"{clip['prompt']}\n{when}: reward {clip['reward']:.2f}", fontsize=9)
            axes.set(yscale="log", ylim=(80, 8000), xlabel="seconds" if step else "")
            axes.set_yticks(
                [170, 500, 980, 1600, 2630, 5200],
                ["hum", "wind", "beep", "chime", "whistle", "hiss"],
            )
            axes.minorticks_off()
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--keep", action="store_true")
    args = parser.parse_args()
    if not args.keep:
        shutil.rmtree(FOLDER, ignore_errors=True)
    jobs = [
        (script, *item, seed)
        for script, (_, named) in EXPERIMENTS.items()
        for item in named.items()
        for seed in SEEDS
    ]
    with ThreadPoolExecutor(args.jobs) as pool:
        list(pool.map(lambda job: run(*job), jobs))

    page = ROOT / "docs/results.md"
    text = page.read_text()
    for name, made in tables().items():
        text = re.sub(
            rf"(?s)(<!-- {name} -->\n).*?(<!-- end -->)",
            lambda match: match[1] + made + match[2],
            text,
        )
    page.write_text(text)
    learning_curves().savefig(ROOT / "docs/curves.png", dpi=90)
    spectrograms().savefig(ROOT / "docs/spectrograms.png", dpi=80)


if __name__ == "__main__":
    main()
