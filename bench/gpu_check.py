"""Does plainloop work on this machine's GPUs? `make gpu-check`. It downloads nothing.

It checks the decoder's flash kernel, compiled code and CUDA graphs against float32 on the CPU.
Then it checks every script in bfloat16, resuming, NCCL, sharding if there are two GPUs, and a long
sequence. `--rehearse` goes through all of it on the CPU, with compile=true, to check the check.
"""

import argparse
import contextlib
import copy
import importlib.util
import io
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from bench.measure import ROOT
from bench.random_models import TWO_LAYERS, random_model
from bench.workloads import write_rows
from plainloop import common
from plainloop.models import lora, sampler
from plainloop.models.decoder import Decoder
from plainloop.models.rows import pad
from plainloop.plumbing.config import load_config
from plainloop.plumbing.launch import run_main
from plainloop.plumbing.plot import read_metrics

VARIETY = f"rewards={{{ROOT}/bench/workloads.py:variety: 1}}"
TINY = {
    "sft": ["sft_char"],
    "lm_dpo": ["lm_dpo_plain", "pool_size=4", "quality_gate=null", VARIETY],
    "grpo": ["grpo_char", "beta=0.1", VARIETY],
    "kto": ["kto_char", "pool_size=4", VARIETY],
    "reward_model": ["reward_model_char", VARIETY],
    "distill": ["distill_char"],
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
            run_main(module.main, load_config(module.Config, [*words, f"out_dir={folder}"]))
        return training_steps(folder)

    def decoder(self, dtype: torch.dtype, compiles: bool) -> str:
        """Rows end at different times, so the sampler drops some and records several graphs."""
        torch.manual_seed(0)
        plain = Decoder({"model_type": "qwen3", "vocab_size": 2048} | TWO_LAYERS)
        lora.add_lora(plain, rank=4, alpha=8)
        for layer in lora.lora_layers(plain).values():
            torch.nn.init.normal_(layer.lora_B, std=0.05)
        model = copy.deepcopy(plain).to(self.device)
        model.compute_dtype = dtype
        model.compiles = compiles

        prompts = [torch.randint(2048, (n,)).tolist() for n in (1, 37, 300)]
        prompts = [prompt for prompt in prompts for _ in range(8)]
        tokenizer = SimpleNamespace(eos_ids=list(range(60)), decode=str)

        def draw(policy: Decoder) -> list[sampler.Completion]:
            rngs = [common.rng(0, "check", i) for i in range(len(prompts))]
            return sampler.generate(
                policy, tokenizer, prompts, rngs, 80, temperature=0.8, top_p=0.9
            )

        def score(policy: Decoder) -> tuple[torch.Tensor, torch.Tensor]:
            logp = policy.logprobs(prompts, [reply.ids for reply in drawn], 0.8)
            params = [p for p in policy.parameters() if p.requires_grad]
            gradient = torch.cat([g.flatten() for g in torch.autograd.grad(logp.sum(), params)])
            return logp.detach().cpu(), gradient.cpu()

        drawn = draw(model)
        same = sum(a.ids == b.ids for a, b in zip(drawn, draw(plain), strict=True))
        (logp, gradient), (plain_logp, plain_gradient) = score(model), score(plain)
        recorded, mask = pad([reply.logprobs for reply in drawn], torch.device("cpu"))
        errors = {
            "the sampler's log p": (recorded - plain_logp)[mask].abs().mean().item(),
            "the loss's": (logp - plain_logp)[mask].abs().mean().item(),
            "the gradient": ((gradient - plain_gradient).norm() / plain_gradient.norm()).item(),
        }
        said = ", ".join(f"{name} is off by {error:.1g}" for name, error in errors.items())
        said += f"; {same} of {len(prompts)} samples are the CPU's"
        tolerance = 1e-4 if dtype == torch.float32 else 0.03
        expect(all(error < tolerance for error in errors.values()), said)
        expect(same >= len(prompts) - 1 or dtype == torch.bfloat16, said)
        return said

    def bfloat16_and_resume(self, script: str) -> str:
        words = [*TINY[script], *SHORT]
        on_cpu = self.train(script, "cpu", *words, "steps=2", "device=cpu")
        words += [f"device={self.device}", "dtype=bfloat16"]
        words += [] if script.startswith("flow") else ["compile=true"]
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
        done = subprocess.run(command, capture_output=True, text=True, timeout=300)
        expect(done.returncode == 0, done.stderr[-2000:])
        return same_norms(training_steps(folder), alone, tolerance=0.01)

    def grpo_on(self, sizes: dict[str, Any], prompt_tokens: int, *words: str) -> dict[str, Any]:
        name = f"{sizes['hidden_size']}-{prompt_tokens}"
        random_model(self.scratch / name, sizes, torch.bfloat16)
        rows = [{"prompt": letter * prompt_tokens} for letter in "abcdefgh"]
        data = write_rows(self.scratch / "rows.jsonl", rows)
        words += (f"model={self.scratch / name}", f"data={data}", f"device={self.device}")
        words += ("steps=2", "eval_every=0", "show_every=0", "dtype=bfloat16", VARIETY)
        words += ("max_new_tokens=16",)
        if self.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        step = self.train("grpo", name, "grpo_hf", *words)[-1]
        expect(bool(step["grad_norm"]), "the gradient is 0, or not finite")
        return step

    def qlora(self) -> str:
        """Through bitsandbytes. 4-bit weights give another gradient, but not a far other one."""
        if not importlib.util.find_spec("bitsandbytes"):
            return "but not run: it needs the bitsandbytes extra"
        plain = self.grpo_on(TWO_LAYERS, 20)
        shutil.rmtree(self.scratch / f"grpo-{TWO_LAYERS['hidden_size']}-20")
        return same_norms([self.grpo_on(TWO_LAYERS, 20, "quantize=nf4")], [plain], tolerance=0.5)

    def long_sequence(self, tokens: int) -> str:
        step = self.grpo_on(TWO_LAYERS, tokens, "prompts_per_step=1", "group_size=2")
        mib = step.get("gpu_mib", 0)
        expect(mib < 1024, f"{mib:.0f} MiB: attention seems to keep a dense matrix")
        return f"{mib:.0f} MiB of GPU memory for {tokens} tokens"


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
        todo: dict[str, Callable[[], str]] = {}
        for dtype in (torch.float32, torch.bfloat16):
            for compiles in (False, True):
                name = f"the decoder in {dtype}, compile={compiles}"
                todo[name] = partial(checks.decoder, dtype, compiles)
        for script in TINY:
            todo[f"{script} in bfloat16, resumed"] = partial(checks.bfloat16_and_resume, script)
        todo[f"{ranks} ranks under torchrun"] = partial(checks.ranks, ranks, shard=False)
        if ranks > 1:
            todo["sharding"] = partial(checks.ranks, ranks, shard=True)
        todo["QLoRA"] = checks.qlora
        todo["a long sequence"] = partial(checks.long_sequence, 2000 if rehearse else 16000)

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
