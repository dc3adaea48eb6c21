"""Does plainloop work on this machine's GPUs? `make gpu-check`. It downloads nothing.

It checks every script in bfloat16 against the CPU's result, resuming, NCCL, sharding if there are
two GPUs, and a long sequence. Then it times GRPO on a random model of Qwen2.5-1.5B's shape.
`--rehearse` goes through all of it on the CPU with a small model, to check the check.
"""

import argparse
import contextlib
import importlib
import io
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import common
from bench.measure import ROOT
from bench.random_models import QWEN_1_5B, TWO_LAYERS, random_model
from bench.workloads import write_rows
from plumbing.launch import run_main
from plumbing.plot import read_metrics

VARIETY = f"rewards={{{ROOT}/bench/workloads.py:variety: 1}}"
TINY = {
    "sft": ["sft_char"],
    "lm_dpo": ["lm_dpo_plain", "pool_size=4", "quality_gate=null", VARIETY],
    "grpo": ["grpo_char", "beta=0.1", VARIETY],
    "flow_dpo": ["flow_dpo_online", "min_gap=0"],
    "flow_grpo": ["flow_grpo_tiny"],
    "reinforce": ["reinforce_char", "search_chains=0", VARIETY],
}
SHORT = ["warm_steps=60", "eval_size=16", "eval_every=2", "show_every=0"]


class Checks:
    def __init__(self, scratch: Path, device: str) -> None:
        self.scratch = scratch
        self.device = device

    def train(self, script: str, name: str, *words: str) -> list[dict[str, Any]]:
        """Run a script in this process, and return the metrics of its training steps."""
        module = importlib.import_module(script)
        folder = self.scratch / f"{script}-{name}"
        with contextlib.redirect_stdout(io.StringIO()):
            run_main(module.main, common.load_config(module.Config, [*words, f"out_dir={folder}"]))
        return training_steps(folder)

    def bfloat16_and_resume(self, script: str) -> str:
        words = [*TINY[script], *SHORT]
        on_cpu = self.train(script, "cpu", *words, "steps=2", "device=cpu")
        words += [f"device={self.device}", "dtype=bfloat16"]
        self.train(script, "gpu", *words, "steps=2")
        resumed = self.train(script, "gpu", *words, "steps=4")
        expect([line["step"] for line in resumed] == [1, 2, 3, 4], "resuming lost a step")
        expect(all(line["grad_norm"] is not None for line in resumed), "a gradient is not finite")
        # Rounding flips a few sampled tokens, so only a gross difference is an error.
        return same_norms(resumed[:1], on_cpu[:1], tolerance=0.3)

    def ranks(self, count: int, shard: bool) -> str:
        words = [*TINY["sft"], *SHORT, "steps=4", f"device={self.device}"]
        alone = self.train("sft", "alone", *words)
        folder = self.scratch / f"ranks-{shard}"
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        command += [f"--nproc_per_node={count}", str(ROOT / "sft.py"), *words]
        command += [f"shard={shard}", f"out_dir={folder}"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        expect(done.returncode == 0, done.stderr[-2000:])
        return same_norms(training_steps(folder), alone, tolerance=0.01)

    def grpo_on(self, sizes: dict[str, Any], prompt_tokens: int, *words: str) -> dict[str, Any]:
        name = f"{sizes['hidden_size']}-{prompt_tokens}"
        random_model(self.scratch / name, sizes, torch.bfloat16)
        rows = [{"prompt": letter * prompt_tokens} for letter in "abcdefgh"]
        data = write_rows(self.scratch / "rows.jsonl", rows)
        words += (f"model={self.scratch / name}", f"data={data}", f"device={self.device}")
        words += ("steps=2", "eval_every=0", "show_every=0", "dtype=bfloat16", VARIETY)
        if self.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        step = self.train("grpo", name, "grpo_hf", *words)[-1]
        expect(bool(step["grad_norm"]), "the gradient is 0, or not finite")
        return step

    def long_sequence(self, tokens: int) -> str:
        step = self.grpo_on(TWO_LAYERS, tokens, "prompts_per_step=1", "group_size=2")
        mib = step.get("gpu_mib", 0)
        expect(mib < 1024, f"{mib:.0f} MiB: attention seems to keep a dense matrix")
        return f"{mib:.0f} MiB of GPU memory for {tokens} tokens"

    def speed(self, sizes: dict[str, Any]) -> str:
        words = ["prompts_per_step=8", "group_size=8", "max_new_tokens=128", "micro_batch=16"]
        step = self.grpo_on(sizes, 128, *words)
        tokens = 64 * step["tokens"]
        return (
            f"{tokens / step['generate_seconds']:.0f} tokens a second sampled, "
            f"{tokens / step['update_seconds']:.0f} trained, in {step.get('gpu_mib', 0):.0f} MiB"
        )


def training_steps(folder: Path) -> list[dict[str, Any]]:
    return [line for line in read_metrics(folder) if line["split"] == "train"]


def expect(condition: bool, otherwise: str) -> None:
    if not condition:
        raise AssertionError(otherwise)


def same_norms(ours: list[Any], theirs: list[Any], tolerance: float) -> str:
    pairs = [(a["grad_norm"], b["grad_norm"]) for a, b in zip(ours, theirs, strict=True)]
    said = f"gradient norm {pairs[-1][0]:.4g} against {pairs[-1][1]:.4g}"
    expect(all(math.isclose(a, b, rel_tol=tolerance) for a, b in pairs), json.dumps(pairs))
    return said


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    rehearse = parser.parse_args().rehearse
    if not rehearse and not torch.cuda.is_available():
        print(f"skipped: torch {torch.__version__} sees no CUDA GPU on this machine")
        return

    ranks = 2 if rehearse else min(torch.cuda.device_count(), 2)
    failed = []
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["PLAINLOOP_CACHE"] = f"{scratch}/cache"
        checks = Checks(Path(scratch), "cpu" if rehearse else "cuda")
        todo: dict[str, Callable[[], str]] = {
            f"{script} in bfloat16, resumed": partial(checks.bfloat16_and_resume, script)
            for script in TINY
        }
        todo[f"{ranks} ranks under torchrun"] = partial(checks.ranks, ranks, shard=False)
        if ranks > 1:
            todo["sharding"] = partial(checks.ranks, ranks, shard=True)
        todo["a long sequence"] = partial(checks.long_sequence, 2000 if rehearse else 16000)
        todo["speed"] = partial(checks.speed, TWO_LAYERS if rehearse else QWEN_1_5B)

        for name, check in todo.items():
            start = time.perf_counter()
            try:
                outcome = f"ok, {check()}"
            except Exception as error:
                outcome = f"FAILED, {type(error).__name__}: {error}"
                failed.append(name)
            print(f"{name} ({time.perf_counter() - start:.0f} s): {outcome}", flush=True)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
