"""Does plainloop work on this machine's GPUs? `make gpu-check`. It needs no network.

    python -m bench.gpu_check [--rehearse] [WORD ...]      only the checks whose names have a WORD

It checks a small model of each kind against float32 on the CPU: the flash kernel, compiled code and
CUDA graphs. Then it checks every script, resuming, NCCL, sharding if there are two GPUs, a long
sequence, and running out of memory. A run that falls back to the eager step counts as a failure.
`--rehearse` goes through all of it on the CPU, to check the check.
"""

import argparse
import contextlib
import importlib.util
import io
import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

import grpo
from bench import random_models
from bench.measure import ROOT
from bench.random_models import TINY, TWO_LAYERS, random_checkpoint, shrunk
from bench.workloads import write_rows
from plainloop import common
from plainloop.models import fast_path, loading, lora, sampler
from plainloop.models.decoder import LM
from plainloop.models.rows import pad
from plainloop.plumbing.config import load_config
from plainloop.plumbing.launch import run_main
from plainloop.plumbing.plot import read_metrics

SMALL = TWO_LAYERS | {"vocab_size": TINY["vocab_size"], "head_dim": 16}
WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {  # between them, every way in which a layer mixes tokens
    "Qwen3, our decoder": SMALL | {"model_type": "qwen3"},
    "Gemma 3": shrunk(random_models.GEMMA_3_1B),
    "Gemma 4": SMALL  # its global heads are 512 wide, which FlashAttention does not take
    | WINDOWS
    | {"model_type": "gemma4_text", "vocab_size_per_layer_input": TINY["vocab_size"]},
    "Qwen3.5": shrunk(random_models.QWEN_3_5_2B),
    "LFM2": SMALL | {"model_type": "lfm2", "layer_types": ["conv", "full_attention"]},
    "Qwen3-MoE": shrunk(random_models.QWEN_3_MOE_3B),
    "gpt-oss": SMALL
    | WINDOWS
    | {"model_type": "gpt_oss", "num_local_experts": 8, "max_position_embeddings": 131072},
}
VARIETY = f"rewards={{{ROOT}/bench/workloads.py:variety: 1}}"
DEMOS = {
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
ON_FIXED_ROWS = ("sft", "lm_dpo", "kto", "reward_model")  # given pairs, these sample nothing


class Skipped(Exception):
    """The check could not be made here, which is not the same as passing it."""


class Checks:
    def __init__(self, scratch: Path, device: str) -> None:
        self.scratch = scratch
        self.device = device

    def train(self, script: str, name: str, *words: str) -> list[dict[str, Any]]:
        """Run a script in this process, and return the metrics of its training steps."""
        module = importlib.import_module(script)
        folder = self.scratch / f"{script}-{name}"
        with contextlib.redirect_stdout(io.StringIO()), no_falling_back():
            run_main(module.main, load_config(module.Config, [*words, f"out_dir={folder}"]))
        return training_steps(folder)

    def checkpoint(self, name: str) -> Path:
        folder = self.scratch / name
        if not folder.exists():
            random_checkpoint(folder, MODELS[name], torch.bfloat16)
        return folder

    def load(self, name: str, device: str, **keys: Any) -> LM:
        """With an adapter that has learned something, and the same one on every device."""
        cfg = grpo.Config(model=str(self.checkpoint(name)), lora_rank=4, lora_alpha=8, **keys)
        model = loading.load_model(cfg.model, torch.device(device), cfg, dtype=cfg.dtype)
        torch.manual_seed(0)
        for layer in lora.lora_layers(model).values():
            layer.lora_B.data.copy_(0.05 * torch.randn(layer.lora_B.shape))
        if name == "Gemma 4":
            # It does not scale its scores, and learns small norms instead. Left at 1, they would
            # make attention so sharp that rounding decides it.
            for key, weight in model.named_parameters():
                weight.data *= 1 / 16 if "k_norm" in key else 1
        return model

    def model(self, name: str, dtype: str, compiles: bool = False, quantize: str = "none") -> str:
        """Rows end at different times, so the sampler drops some and records several graphs."""
        if quantize == "nf4" and not importlib.util.find_spec("bitsandbytes"):
            raise Skipped("it needs the bitsandbytes extra")
        plain = self.load(name, "cpu", dtype="float32", quantize=quantize)
        wanted = str(compiles).lower()
        model = self.load(name, self.device, dtype=dtype, quantize=quantize, compile=wanted)
        expect(model.is_flat, "the probe has put it on padded rows")

        prompts = [torch.randint(2048, (n,)).tolist() for n in (1, 37, 300)]
        prompts = [prompt for prompt in prompts for _ in range(8)]
        tokenizer = SimpleNamespace(eos_ids=list(range(60)), decode=str)

        def draw(policy: LM) -> list[sampler.Completion]:
            rngs = [common.rng(0, "check", i) for i in range(len(prompts))]
            return sampler.generate(policy, tokenizer, prompts, rngs, 80, 0.8, top_p=0.9)

        def score(policy: LM) -> tuple[torch.Tensor, torch.Tensor]:
            logp = policy.logprobs(prompts, [reply.ids for reply in drawn], 0.8)
            params = [p for p in policy.parameters() if p.requires_grad]
            gradient = torch.cat([g.flatten() for g in torch.autograd.grad(logp.sum(), params)])
            return logp.detach().cpu(), gradient.cpu()

        started = time.perf_counter()
        with fast_path.using(compiles, records=True), no_falling_back():
            drawn = draw(model)
            logp, gradient = score(model)
        seconds = time.perf_counter() - started
        same = sum(a.ids == b.ids for a, b in zip(drawn, draw(plain), strict=True))
        plain_logp, plain_gradient = score(plain)

        recorded, mask = pad([reply.logprobs for reply in drawn], torch.device("cpu"))
        errors = {
            "the sampler's log p": (recorded - plain_logp)[mask].abs().mean().item(),
            "the loss's": (logp - plain_logp)[mask].abs().mean().item(),
            "the gradient": ((gradient - plain_gradient).norm() / plain_gradient.norm()).item(),
        }
        said = ", ".join(f"{name} is off by {error:.1g}" for name, error in errors.items())
        said += f"; {same} of {len(prompts)} samples are the CPU's; first step in {seconds:.1f} s"
        expect(all(error < tolerance_for(name, dtype) for error in errors.values()), said)
        expect(same >= len(prompts) - 1 or dtype == "bfloat16", said)
        return said

    def script(self, script: str) -> str:
        """Against the CPU's gradient, on the very same rows. Then in bfloat16, with resuming."""
        words = [*DEMOS[script], *SHORT]
        if script in ON_FIXED_ROWS:
            words = [word for word in words if word != VARIETY] + [f"data={self.pairs()}"]
        on_cpu = self.train(script, "cpu", *words, "steps=1", "device=cpu")

        words += [f"device={self.device}"]
        compiling = [] if script.startswith("flow") else ["compile=true"]
        self.train(script, "gpu", *words, *compiling, "dtype=bfloat16", "steps=2")
        resumed = self.train(script, "gpu", *words, *compiling, "dtype=bfloat16", "steps=4")
        expect([line["step"] for line in resumed] == [1, 2, 3, 4], "resuming lost a step")
        expect(all(line["grad_norm"] is not None for line in resumed), "a gradient is not finite")

        if script in ON_FIXED_ROWS:
            said = f"in bfloat16, {same_norms(resumed[:1], on_cpu, tolerance=0.03)}"
        else:  # bfloat16 would tip a few draws, and the gradient would be that of other samples
            in_float32 = self.train(script, "float32", *words, "dtype=float32", "steps=1")
            said = f"in float32, {same_norms(in_float32, on_cpu, tolerance=0.01)}"
        return f"{said}; first step in {resumed[0]['step_seconds']:.1f} s"

    def pairs(self) -> Path:
        draw = random.Random(0)
        sums = [(draw.randrange(100), draw.randrange(100)) for _ in range(200)]
        rows = [{"prompt": f"{a}+{b}=", "chosen": f"{a + b}", "rejected": "no"} for a, b in sums]
        return write_rows(self.scratch / "pairs.jsonl", rows)

    def ranks(self, count: int, shard: bool) -> str:
        if shard and count < 2:
            raise Skipped("it needs two GPUs")
        words = [*DEMOS["sft"], *SHORT, "steps=4", f"device={self.device}"]
        alone = self.train("sft", "alone", *words)
        folder = self.scratch / f"ranks-{shard}"
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        command += [f"--nproc_per_node={count}", str(ROOT / "sft.py"), *words]
        command += [f"shard={shard}", f"out_dir={folder}"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300)
        expect(done.returncode == 0, done.stderr[-2000:])
        return same_norms(training_steps(folder), alone, tolerance=0.01)

    def grpo_on(self, name: str, prompt_tokens: int, run: str, *words: str) -> dict[str, Any]:
        """The second step of grpo.py on a small checkpoint."""
        rows = [{"prompt": letter * prompt_tokens} for letter in "abcdefgh"]
        data = write_rows(self.scratch / "rows.jsonl", rows)
        words += (f"model={self.checkpoint(name)}", f"data={data}", f"device={self.device}")
        words += ("steps=2", "eval_every=0", "show_every=0", "max_new_tokens=16", VARIETY)
        if self.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        step = self.train("grpo", f"{name}-{run}", "grpo_hf", *words)[-1]
        expect(bool(step["grad_norm"]), "the gradient is 0, or not finite")
        return step

    def long_sequence(self, name: str, tokens: int) -> str:
        words = ["prompts_per_step=1", "group_size=2", "dtype=bfloat16"]
        mib = self.grpo_on(name, tokens, "long", *words).get("gpu_mib", 0)
        expect(mib < 1024, f"{mib:.0f} MiB: attention seems to keep a dense matrix")
        return f"{mib:.0f} MiB of GPU memory for {tokens} tokens"

    def running_out(self) -> str:
        """Allow the process half of the memory that a step took, which our sizes cannot see."""
        if self.device != "cuda":
            raise Skipped("only a GPU's memory can be capped")
        job = ("Qwen3, our decoder", 2000)
        words = ["prompts_per_step=8", "group_size=8", "dtype=float32"]
        roomy = self.grpo_on(*job, "roomy", *words)
        torch.cuda.empty_cache()
        in_use = torch.cuda.memory_reserved()
        cap = (in_use + roomy["gpu_mib"] * 2**20) / 2 + (64 << 20)  # it reserves in large pieces
        torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
        try:
            tight = self.grpo_on(*job, "tight", *words)
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        expect(tight["gpu_mib"] < roomy["gpu_mib"], "it never ran out")
        return same_norms([tight], [roomy], tolerance=0.01)


@contextlib.contextmanager
def no_falling_back() -> Iterator[None]:
    """A user's run would go on eagerly, and be right. Here that would hide a fault."""
    reasons: list[str] = []

    def note(record: Any) -> bool:
        reasons.append(record.getMessage())
        return False  # it is not printed

    fast_path.log.addFilter(note)
    try:
        yield
    finally:
        fast_path.log.removeFilter(note)
    faults = [reason for reason in reasons if not reason.startswith("out of memory")]
    expect(not faults, "; ".join(faults))


def tolerance_for(name: str, dtype: str) -> float:
    if dtype == "float32":
        return 1e-4
    # Our decoder sums its blocks in float32. transformers rounds those sums too, and in a mixture
    # that now and then sends a token to another expert.
    return 0.03 if "our decoder" in name else 0.1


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


def all_checks(checks: Checks, rehearse: bool) -> dict[str, Callable[[], str]]:
    todo: dict[str, Callable[[], str]] = {}
    ours, *others = MODELS
    for dtype in ("float32", "bfloat16"):
        todo[f"{ours}, {dtype}"] = partial(checks.model, ours, dtype)
        todo[f"{ours}, {dtype}, compiled"] = partial(checks.model, ours, dtype, compiles=True)
    for name in others:
        todo[f"{name}, bfloat16"] = partial(checks.model, name, "bfloat16")
    todo["Gemma 3, float32"] = partial(checks.model, "Gemma 3", "float32")
    for name in ("Gemma 3", "Qwen3-MoE"):
        todo[f"{name}, nf4"] = partial(checks.model, name, "bfloat16", quantize="nf4")
    for script in DEMOS:
        todo[f"{script}.py"] = partial(checks.script, script)

    ranks = 2 if rehearse else min(torch.cuda.device_count(), 2)
    todo[f"{ranks} ranks under torchrun"] = partial(checks.ranks, ranks, shard=False)
    todo["sharding"] = partial(checks.ranks, ranks, shard=True)
    for name in (ours, "Gemma 3"):
        tokens = 2000 if rehearse else 16000
        todo[f"{name}, a long sequence"] = partial(checks.long_sequence, name, tokens)
    todo["running out of memory"] = checks.running_out
    return todo


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--rehearse", action="store_true")
    args = parser.parse_args()
    if not args.rehearse and not torch.cuda.is_available():
        print(f"skipped: torch {torch.__version__} sees no CUDA GPU on this machine")
        return

    outcomes: dict[str, list[str]] = {"ok": [], "skipped": [], "FAILED": []}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"PLAINLOOP_CACHE": f"{scratch}/cache", "HF_HUB_OFFLINE": "1"}
        checks = Checks(Path(scratch), "cpu" if args.rehearse else "cuda")
        for name, check in all_checks(checks, args.rehearse).items():
            if not any(word in name for word in args.words):
                continue
            start = time.perf_counter()
            try:
                outcome, details = "ok", check()
            except Skipped as reason:
                outcome, details = "skipped", str(reason)
            except Exception as error:
                outcome, details = "FAILED", f"{type(error).__name__}: {error}"
            outcomes[outcome].append(name)
            print(f"{name} ({time.perf_counter() - start:.0f} s): {outcome}, {details}", flush=True)
    print(", ".join(f"{len(names)} {outcome}" for outcome, names in outcomes.items()))
    if outcomes["FAILED"]:
        sys.exit(f"failed: {'; '.join(outcomes['FAILED'])}")


if __name__ == "__main__":
    main()
