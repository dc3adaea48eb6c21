"""Our scripts beside TRL on one GPU, on a random model of Qwen2.5-1.5B's shape: `make gpu-bench`.

    python -m bench.gpu_bench [--rehearse] [R R_long S S_full D]

It downloads nothing. A random model hardly ever ends a reply, so both sides do the same work. A
figure is the last step's, after start-up and compiling. Each side has under five minutes, and a
job that it has not finished by then is reported as such. `--rehearse` runs it small, on the CPU.
"""

import argparse
import contextlib
import gc
import importlib
import json
import random
import string
import subprocess
import sys
import tempfile
import traceback
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from bench.measure import ROOT, table
from bench.random_models import QWEN_1_5B, TWO_LAYERS, random_model
from bench.workloads import variety, write_rows
from plainloop.plumbing.config import load_config
from plainloop.plumbing.launch import run_main
from plainloop.plumbing.plot import read_metrics

CUDA = torch.cuda.is_available()
SECONDS_A_SIDE = 270
STEPS = {"ours": 3, "trl": 2}  # we compile in the first step, and again once the sizes vary
GROUP = 8
TRL_TOKENS_A_PASS = 8192
PEAK_FLOPS = {"H100": 989e12, "H200": 989e12, "A100": 312e12}  # dense bfloat16, SXM cards


@dataclass
class Job:
    script: str
    rows: int  # prompts, rows or pairs in a step
    prompt: int  # tokens
    reply: int
    lora_rank: int = 16


JOBS = {
    "R": Job("grpo", 32, 128, 256),
    "R_long": Job("grpo", 8, 1024, 1024),
    "S": Job("sft", 32, 256, 768),
    "S_full": Job("sft", 32, 256, 768, lora_rank=0),
    "D": Job("lm_dpo", 32, 256, 512),
}


def rows_of(job: Job, steps: int) -> list[dict[str, str]]:
    draw = random.Random(0)

    def text(tokens: int) -> str:
        return "".join(draw.choices(string.ascii_letters, k=tokens))  # a letter is a token

    rows = [{"prompt": text(job.prompt)} for _ in range(steps * job.rows)]
    for row in rows:
        if job.script == "sft":
            row["completion"] = text(job.reply - 1)  # and the end token
        if job.script == "lm_dpo":
            row["chosen"] = text(draw.randint(job.reply // 8, job.reply - 1))
            row["rejected"] = text(draw.randint(job.reply // 8, job.reply - 1))
    return rows


def ours(job: Job, model: Path, scratch: Path) -> dict[str, float]:
    keys: dict[str, Any] = {"model": model, "lora_rank": job.lora_rank, "steps": STEPS["ours"]}
    keys |= {"data": write_rows(scratch / "rows.jsonl", rows_of(job, STEPS["ours"]))}
    keys |= {"out_dir": scratch / "run", "eval_every": 0, "show_every": 0, "lr": 1e-5}
    if job.script == "grpo":
        keys |= {"prompts_per_step": job.rows, "group_size": GROUP, "max_new_tokens": job.reply}
        keys |= {"rewards": {f"{ROOT}/bench/workloads.py:variety": 1}}
    else:
        keys["rows_per_step" if job.script == "sft" else "pairs_per_step"] = job.rows
    script = importlib.import_module(job.script)
    run_main(script.main, load_config(script.Config, [f"{job.script}_hf"], keys))
    return read_metrics(scratch / "run")[-1]


def trl(job: Job, model: Path, scratch: Path) -> dict[str, float]:
    import trl
    from datasets import Dataset
    from peft import LoraConfig

    from bench.trl_side import Stopwatch

    count = job.rows * GROUP if job.script == "grpo" else job.rows
    tokens = (job.prompt + job.reply) * (2 if job.script == "lm_dpo" else 1)
    micro = max(n for n in (1, 2, 4, 8, 16) if n <= count and n * tokens <= TRL_TOKENS_A_PASS)
    options: dict[str, Any] = {
        "output_dir": str(scratch),
        "use_cpu": not CUDA,
        "bf16": CUDA,
        "model_init_kwargs": {"dtype": "bfloat16" if CUDA and job.lora_rank else "float32"},
        "activation_checkpointing": False,
        "max_steps": STEPS["trl"],
        "learning_rate": 1e-5,
        "per_device_train_batch_size": micro,
        "gradient_accumulation_steps": count // micro,
        "save_strategy": "no",
        "report_to": "none",
    }
    watch = Stopwatch(takes_turns=False)
    parts: dict[str, Any] = {"model": str(model), "callbacks": [watch]}
    parts["train_dataset"] = Dataset.from_list(rows_of(job, STEPS["trl"]))
    if job.lora_rank:
        adapter = {"r": job.lora_rank, "lora_alpha": 32, "target_modules": "all-linear"}
        parts["peft_config"] = LoraConfig(**adapter, task_type="CAUSAL_LM")

    if job.script == "sft":
        trainer: Any = trl.SFTTrainer(args=trl.SFTConfig(**options), **parts)
    elif job.script == "lm_dpo":
        trainer = trl.DPOTrainer(args=trl.DPOConfig(**options), **parts)
    else:
        options |= {"num_generations": GROUP, "max_completion_length": job.reply}
        trainer = trl.GRPOTrainer(args=trl.GRPOConfig(**options), reward_funcs=variety, **parts)
    trainer.train()
    return dict(watch.steps[-1])


def run_side(side: str, folder: Path, jobs: dict[str, Job]) -> None:
    """All the jobs in one process, so that they share its start-up and its compiled code."""
    for name, job in jobs.items():
        gc.collect()
        if CUDA:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        try:
            with tempfile.TemporaryDirectory() as scratch:
                step = {"ours": ours, "trl": trl}[side](job, folder / "model", Path(scratch))
        except Exception:
            traceback.print_exc()
            continue
        step["gib"] = torch.cuda.max_memory_allocated() / 2**30 if CUDA else 0
        (folder / f"{side}-{name}.json").write_text(json.dumps(step))


def report(name: str, job: Job, folder: Path, weights: int) -> list[str]:
    paths = [folder / f"{side}-{name}.json" for side in STEPS]
    own, theirs = [json.loads(path.read_text()) if path.exists() else None for path in paths]
    cells = [
        f"{step['step_seconds']:.2f} s, {step['gib']:.0f} GiB" if step else "did not finish"
        for step in (own, theirs)
    ]
    ratio = f"{theirs['step_seconds'] / own['step_seconds']:.1f}x" if own and theirs else ""
    rate = ""
    if own and job.script == "grpo":
        rate = f"{job.rows * GROUP * own['tokens'] / own['generate_seconds']:,.0f} sampled tokens/s"
    if own and job.script == "sft":
        # A token costs 2 operations a weight forward, and as many for each of the two gradients.
        # Under LoRA the weights' own gradient is not taken. Attention is left out.
        operations = (4 if job.lora_rank else 6) * weights * job.rows * (job.prompt + job.reply)
        flops = operations / own["step_seconds"]
        rate = f"{flops / 1e12:.3g} TFLOP/s"
        for card, peak in PEAK_FLOPS.items():
            if CUDA and card in torch.cuda.get_device_name():
                rate += f", {flops / peak:.0%} of the peak"
    return [name, *cells, ratio, rate]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--side", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not CUDA and not args.rehearse:
        print(f"skipped: torch {torch.__version__} sees no CUDA GPU on this machine")
        return
    jobs = {name: JOBS[name] for name in args.jobs}
    if args.rehearse:
        jobs = {name: replace(job, rows=2, prompt=8, reply=16) for name, job in jobs.items()}
    if args.side:
        run_side(args.side[0], Path(args.side[1]), jobs)
        return

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        sizes = TWO_LAYERS if args.rehearse else QWEN_1_5B
        weights = random_model(folder / "model", sizes, torch.bfloat16)
        for side in STEPS:
            command = [
                sys.executable,
                "-m",
                "bench.gpu_bench",
                *sys.argv[1:],
                "--side",
                side,
                scratch,
            ]
            with contextlib.suppress(subprocess.TimeoutExpired):
                subprocess.run(command, cwd=ROOT, stdout=subprocess.DEVNULL, timeout=SECONDS_A_SIDE)
        rows = [report(name, job, folder, weights) for name, job in jobs.items()]
    print(table(["Job", "A step of ours", "Of TRL's", "Speed-up", "Our rate"], rows))
    print(f"{torch.cuda.get_device_name() if CUDA else 'CPU'}; torch {torch.__version__}")
    if any("did not finish" in row for row in rows):
        sys.exit("not every job finished")


if __name__ == "__main__":
    main()
