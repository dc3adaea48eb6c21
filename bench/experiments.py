"""The experiments behind docs/results.md, and running one on a core of its own."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.measure import ROOT

FOLDER = ROOT / "runs/results"


@dataclass
class Suite:
    """One table."""

    metrics: list[str]
    runs: dict[str, str]  # {name: a shipped config, and overrides}
    seeds: tuple[int, ...] = (0, 1, 2)


TINY = {
    "sft": Suite(
        ["loss", "exact_match"],
        {"spelling": "sft_char", "spelling, lr ten times higher": "sft_char lr=5e-2"},
    ),
    "grpo": Suite(
        ["accuracy"],
        {
            "tools": "grpo_char",
            "tools, nearly greedy": "grpo_char temperature=0.1",
            "tools, format reward alone": "grpo_char rewards='{well_formed: 1}'",
            "gold": "grpo_gold",
            "no gold": "grpo_gold inject_gold=false",
        },
    ),
    "distill_demo": Suite(["teacher_kl", "reward"], {"distilled spelling": "distill_char"}, (0, 1)),
    "guess": Suite(["accuracy", "turns"], {"guess": "grpo_guess"}),
    "lm_dpo": Suite(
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
    "sounds": Suite(
        ["reward", "distortion", "variety"],
        {
            "DPO, online": "flow_dpo_online",
            "DPO, offline": "flow_dpo_offline",
            "more guidance, no training": "flow_dpo_online guidance=4.5 mode=eval",
            "DPO, random labels": "flow_dpo_online rewards='{coin_flip: 1}'",
            "DPO, no anchor": "flow_dpo_online anchor_weight=0",
            "Flow-GRPO": "flow_grpo_tiny",
            "DPO, as many reward calls": "flow_dpo_online steps=60",
        },
    ),
    "reinforce": Suite(
        ["accuracy", "tokens"],
        {
            "controller": "reinforce_char",
            "no entropy bonus": "reinforce_char entropy_weight=0",
            "loose budget": "reinforce_char token_budget=64",
        },
    ),
}

GUIDANCES = (3, 4.5, 7)
KL_WEIGHTS = (0, 0.04, 0.4, 4)
REAL = {
    "sentiment": Suite(
        ["sequence_kl"],
        {"sentiment, GRPO": "grpo_sentiment", "sentiment, DPO": "lm_dpo_sentiment"},
        seeds=(0, 1),
    ),
    "speech": Suite(
        ["reward", "judge_accuracy", "variety"],
        {
            "speech, DPO": "flow_dpo_speech",
            **{
                f"speech, guidance {guidance}": f"flow_dpo_speech guidance={guidance} mode=eval"
                for guidance in GUIDANCES
            },
            "speech, random labels": (
                "flow_dpo_speech rewards='{tasks/sounds.py:coin_flip: 1}' eval_every=0"
            ),
        },
    ),
    "speech_kl": Suite(
        ["reward", "judge_accuracy", "variety"],
        {f"speech, Flow-GRPO {b}": f"flow_grpo_speech beta={b} eval_every=0" for b in KL_WEIGHTS},
        seeds=(0, 1),
    ),
}
SUITES = TINY | REAL


def folder_of(name: str, seed: int) -> Path:
    return FOLDER / f"{re.sub(r'[^a-zA-Z0-9.]+', '_', name)}-{seed}"


def python(*arguments: str) -> tuple[str, float]:
    """Run Python on one core: (its output, its processor seconds). A failure ends the command."""
    env = os.environ | {"OMP_NUM_THREADS": "1", "PLAINLOOP_CACHE": str(FOLDER / "cache")}
    with tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, *arguments]
        process = subprocess.Popen(command, cwd=ROOT, env=env, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        log.seek(0)
        output = log.read()
    if status != 0 and "made no update" not in output:  # an ablation may well have no signal
        sys.exit(f"{shlex.join(arguments)} failed: {output[-2000:]}")
    return output, usage.ru_utime + usage.ru_stime


def run(name: str, words: str, seed: int, data_keys: list[str]) -> None:
    folder = folder_of(name, seed)
    if (folder / "result.json").exists():
        return
    shutil.rmtree(folder, ignore_errors=True)
    script = next(path.name for path in ROOT.glob("*.py") if words.startswith(f"{path.stem}_"))
    overrides = [*data_keys, f"seed={seed}", f"out_dir={folder}"]
    _, seconds = python(script, *shlex.split(words), *overrides)
    result: dict[str, Any] = {"seconds": seconds}

    if "coin_flip" in words or "eval_every=0" in words:  # judge it by the task's own reward
        python(script, str(folder), "mode=eval", "rewards={}")
    if (folder / "eval.json").exists():
        result["after"] = json.loads((folder / "eval.json").read_text())
    else:
        result |= json.loads((folder / "report.json").read_text())
    (folder / "result.json").write_text(json.dumps(result))
    print(f"{name}, seed {seed}: {result['seconds']:.0f} s", flush=True)


def results(name: str) -> list[dict[str, Any]]:
    """One for each seed."""
    seeds = next(suite.seeds for suite in SUITES.values() if name in suite.runs)
    return [json.loads((folder_of(name, seed) / "result.json").read_text()) for seed in seeds]


def span(values: list[Any], digits: int = 2) -> str:
    """The lowest and the highest seed."""
    known = sorted(value for value in values if value is not None)
    ends = dict.fromkeys(f"{value:.{digits}f}" for value in known[:1] + known[-1:])
    has_a_sign = bool(known) and known[0] < 0
    return (" to " if has_a_sign else "-").join(ends) or "none"
