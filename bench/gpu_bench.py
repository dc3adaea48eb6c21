"""Our scripts beside TRL on one GPU, on random models of published shapes: `make gpu-bench`.

    python -m bench.gpu_bench [JOB ...] [--no-trl] [--profile] [--seconds 270] [--rehearse]

It downloads nothing. A figure is the last step's. The time to the first step's end counts from the
start of the process, and includes compiling, with an empty cache.

Each side of each job is a process of its own, so a failure or a time-out loses only that. A line is
printed as soon as it is known. Allow about three minutes a job.
"""

import argparse
import functools
import importlib.util
import json
import os
import sys
import tempfile
import traceback
from dataclasses import asdict, replace
from pathlib import Path

import torch

from bench import random_models, sides
from bench.measure import Trainer, TrainerFailed, table, table_line, take_turns
from bench.random_models import GEMMA_3_1B, LLAMA_1_5B, QWEN_3_5_2B, QWEN_3_MOE_3B
from bench.workloads import Letters, Row, Workload, make_rows

CUDA = torch.cuda.is_available()
TRL_STEPS = 2  # we take 3: we compile in the first step, and again once the sizes vary
PEAK_FLOPS = {"H100": 989e12, "H200": 989e12, "A100": 312e12}  # dense bfloat16, SXM cards
OFFLINE = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}  # or transformers would fetch kernels
HEADER = ["Job", "A step of ours", "Of TRL's", "Speed-up", "To the first step's end", "Our rate"]
UNFINISHED = "did not finish"

# The numbers are: rows in a step, the tokens of a prompt and of a reply, and TRL's micro-batch,
# which holds up to 8,192 tokens. A random model hardly ever ends a reply.
R = Workload("GRPO", "grpo", 32, (128, 128), (1, 256), trl_micro=16, shape=LLAMA_1_5B)
S = Workload("SFT", "sft", 32, (256, 256), (768, 768), trl_micro=8, shape=LLAMA_1_5B)
# The sampler records a new graph whenever a third of its rows have ended: here, about 10 times.
OFTEN_ENDING = random_models.ending_after(100, LLAMA_1_5B)
JOBS = {
    "R": R,
    "R_long": replace(R, rows=8, prompt=(1024, 1024), reply=(1, 1024), trl_micro=4),
    "R_uneven": replace(R, reply=(1, 512), trl_micro=8, shape=OFTEN_ENDING),
    "R_gemma": replace(R, shape=GEMMA_3_1B),
    "R_qwen3_5": replace(R, shape=QWEN_3_5_2B),
    "R_moe": replace(R, shape=QWEN_3_MOE_3B),
    "R_nf4": replace(R, quantize="nf4"),
    "S": S,
    "S_full": replace(S, lora_rank=0),
    "D": Workload("DPO", "lm_dpo", 32, (256, 256), (64, 512), trl_micro=4, shape=LLAMA_1_5B),
}


def rehearsal(job: Workload) -> Workload:
    shape = random_models.shrunk(job.shape)
    if job.shape is OFTEN_ENDING:
        shape = random_models.ending_after(8, shape)
    return replace(job, rows=2, prompt=(8, 8), reply=(8, 16), shape=shape)


@functools.cache
def checkpoint(scratch: Path, shape_as_json: str) -> tuple[str, int]:
    """(its folder, its number of weights). It is built when a job first asks for it."""
    folder = tempfile.mkdtemp(dir=scratch)
    return folder, random_models.random_checkpoint_apart(Path(folder), json.loads(shape_as_json))


def finished(trainer: Trainer, seconds: float) -> Trainer | None:
    """Run it alone, so that it has all of the GPU's memory."""
    trainer.seconds = seconds
    try:
        take_turns([trainer])
    except TrainerFailed as failure:
        print(failure, file=sys.stderr, flush=True)
        return None
    return trainer


def profile(job: Workload, rows: list[Row], folder: Path, seconds: float) -> str:
    command = sides.our_command(replace(job, steps=1), rows, folder)
    trainer = Trainer(folder, ["-m", "bench.gpu_profile", json.dumps(asdict(job)), *command])
    return (folder / "profile.md").read_text() if finished(trainer, seconds) else UNFINISHED


def our_rate(job: Workload, step: dict[str, float], weights: int) -> str:
    if job.samples:
        return f"{job.examples * step['tokens'] / step['generate_seconds']:,.0f} sampled tokens/s"
    if job.script != "sft":
        return ""
    # A token costs 2 operations a weight forward, and as many for each of the two gradients.
    # Under LoRA the weights' own gradient is not taken. Attention is left out.
    tokens = job.rows * (job.prompt[1] + step["tokens"])
    flops = (4 if job.lora_rank else 6) * weights * tokens / step["step_seconds"]
    rate = f"{flops / 1e12:.3g} TFLOP/s"
    for card, peak in PEAK_FLOPS.items():
        if CUDA and card in torch.cuda.get_device_name():
            rate += f", {flops / peak:.0%} of the peak"
    return rate


def last_step(side: Trainer | None) -> str:
    if side is None:
        return UNFINISHED
    return f"{side.steps[-1]['step_seconds']:.2f} s, {side.peak_mib / 1024:.1f} GiB"


def speed_up(job: Workload, ours: Trainer, trl: Trainer) -> str:
    ratio = f"{trl.steps[-1]['step_seconds'] / ours.steps[-1]['step_seconds']:.1f}x"
    difference = sides.difference(job, ours, trl)
    return f"{ratio}, but on other work ({difference})" if difference else ratio


def run_job(name: str, scratch: Path, args: argparse.Namespace) -> tuple[list[str], str]:
    """(its line of the table, its profile or "")"""
    job = rehearsal(JOBS[name]) if args.rehearse else JOBS[name]
    model, weights = checkpoint(scratch, json.dumps(job.shape))
    job = replace(job, model=model)
    rows = make_rows(job, Letters())
    # With an earlier job's kernels, the first step would be quicker than a user's is.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(scratch / f"{name}-inductor")
    os.environ["TRITON_CACHE_DIR"] = str(scratch / f"{name}-triton")

    ours = finished(sides.ours(job, rows, scratch / f"{name}-ours"), args.seconds)
    trl = None
    if not args.no_trl:
        shorter = replace(job, steps=TRL_STEPS)
        trl = finished(sides.trl(shorter, rows, scratch / f"{name}-trl"), args.seconds)

    starts = {"ours": ours, "TRL": trl}
    line = [
        name,
        last_step(ours),
        "" if args.no_trl else last_step(trl),
        speed_up(job, ours, trl) if ours and trl else "",
        ", ".join(f"{who} {side.turns[0]:.0f} s" for who, side in starts.items() if side),
        our_rate(job, ours.steps[-1], weights) if ours else "",
    ]
    print(table_line(line), end="", flush=True)
    if not args.profile:
        return line, ""
    kernels = profile(job, rows, scratch / f"{name}-profile", args.seconds)
    print(f"\n{kernels}", flush=True)
    return line, kernels


def conditions() -> str:
    device = torch.cuda.get_device_name() if CUDA else "CPU"
    installed = "installed" if importlib.util.find_spec("fla") else "not installed"
    return (
        f"{device}; torch {torch.__version__}. TRL runs without vLLM, and both sides without hub "
        f"kernels. flash-linear-attention, for Qwen3.5, is {installed}.\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--no-trl", action="store_true", help="time only our side")
    parser.add_argument("--profile", action="store_true", help="also list our costliest kernels")
    parser.add_argument("--seconds", type=float, default=270, help="the most for a side of a job")
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes; it needs no GPU")
    args = parser.parse_args()
    if unknown := [name for name in args.jobs if name not in JOBS]:
        parser.error(f"{unknown[0]} is not one of {', '.join(JOBS)}")
    if not CUDA and not args.rehearse:
        print(f"skipped: torch {torch.__version__} sees no CUDA GPU on this machine")
        return

    os.environ.update(OFFLINE)
    # TRL would spread a model over every GPU that it sees.
    first_gpu, *_ = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")
    os.environ["CUDA_VISIBLE_DEVICES"] = first_gpu

    print(conditions(), flush=True)
    print(table(HEADER, []), end="", flush=True)
    lines, profiles = [], []
    with tempfile.TemporaryDirectory() as scratch:
        for name in dict.fromkeys(args.jobs):
            try:
                line, kernels = run_job(name, Path(scratch), args)
            except Exception:  # as when this version of transformers lacks the job's family
                traceback.print_exc()
                line, kernels = [name, UNFINISHED, UNFINISHED, "", "", ""], ""
            lines.append(line)
            profiles.append(kernels)

    is_complete = not any(UNFINISHED in cells for cells in [*lines, profiles])
    if args.profile or not is_complete:  # other output has come between the lines
        print(f"\n{table(HEADER, lines)}\n{conditions()}", end="")
    if not is_complete:
        sys.exit("not every job finished")


if __name__ == "__main__":
    main()
