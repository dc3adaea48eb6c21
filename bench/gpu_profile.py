"""The costliest kernels of one decoding step and of one training pass: `gpu_bench --profile`.

    python -m bench.gpu_profile WORKLOAD_AS_JSON SCRIPT CONFIG ...

The real script loads the model and trains it. That model is then profiled, into profile.md in the
run's folder. With no GPU, PyTorch's operations stand in for kernels.
"""

import json
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from bench.measure import table
from bench.our_side import TimedRun, run_script
from bench.random_models import END
from bench.workloads import GROUP, SCRIPTS, Workload
from plainloop.models import sampler

CUDA = torch.cuda.is_available()
KERNELS_SHOWN = 20
TOKENS_IN_A_PASS = 8192
FEW_TOKENS, MORE_TOKENS = 8, 40  # of two rollouts, whose difference is decoding steps alone


@dataclass
class Cost:
    clock_ms: float  # with the profiler off
    kernel_ms: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    launches: dict[str, float] = field(default_factory=lambda: defaultdict(float))


def cost_of(work: Callable[[], Any]) -> Cost:
    def to_its_end() -> None:
        work()
        if CUDA:
            torch.cuda.synchronize()

    for _ in range(2):  # new sizes may be compiled for
        to_its_end()
    start = time.perf_counter()
    to_its_end()
    cost = Cost(clock_ms=1000 * (time.perf_counter() - start))

    with profile(activities=[ProfilerActivity.CUDA if CUDA else ProfilerActivity.CPU]) as profiler:
        to_its_end()
    for event in profiler.key_averages():
        if CUDA and event.device_type != DeviceType.CUDA:
            continue  # the processor's call that launched a kernel, and not the kernel
        microseconds = event.self_device_time_total if CUDA else event.self_cpu_time_total
        cost.kernel_ms[event.key] += microseconds / 1000
        cost.launches[event.key] += event.count
    return cost


def letters(tokens: int, seed: int) -> list[int]:
    return np.random.default_rng(seed).integers(ord("a"), ord("z"), tokens).tolist()


def decoding(model: Any, workload: Workload) -> str:
    """Taking a short rollout from a longer one leaves out the prefill, and recording the graph."""
    tokenizer = SimpleNamespace(eos_ids=[END], decode=lambda ids: "")
    cached = workload.prompt[1] + workload.reply[1] // 2  # as half-way through a reply
    prompts = [letters(cached, seed=row // GROUP) for row in range(workload.examples)]

    def rollout(tokens: int) -> None:
        rngs = [np.random.default_rng(row) for row in range(len(prompts))]
        sampler.generate(model, tokenizer, prompts, rngs, tokens)

    few = cost_of(partial(rollout, FEW_TOKENS))
    more = cost_of(partial(rollout, MORE_TOKENS))
    steps = MORE_TOKENS - FEW_TOKENS
    step = Cost((more.clock_ms - few.clock_ms) / steps)
    for name in more.kernel_ms:
        step.kernel_ms[name] = (more.kernel_ms[name] - few.kernel_ms[name]) / steps
        step.launches[name] = (more.launches[name] - few.launches[name]) / steps

    once_ms = few.clock_ms - FEW_TOKENS * step.clock_ms
    text = as_text(f"One decoding step of {len(prompts)} rows, after {cached} tokens", step)
    return text + f"\nBesides its steps, a rollout takes {once_ms:.0f} ms, with the prefill.\n"


def training(model: Any, workload: Workload) -> str:
    """Forward and backward, on replies that share their prompts as the script's do."""
    prompt, reply = workload.prompt[1], workload.reply[1]
    sharing = len(SCRIPTS[workload.script].replies) or GROUP
    fitting = max(TOKENS_IN_A_PASS // (prompt + sharing * reply), 1)
    count = sharing * min(fitting, workload.rows)
    prompts = [letters(prompt, seed=row // sharing) for row in range(count)]
    replies = [letters(reply, seed=count + row) for row in range(count)]
    cost = cost_of(lambda: model.logprobs(prompts, replies).mean().backward())
    return as_text(f"One training pass of {count} rows of {prompt} + {reply} tokens", cost)


def as_text(title: str, cost: Cost) -> str:
    total = sum(cost.kernel_ms.values())
    if not total:
        return f"{title}: {cost.clock_ms:.2f} ms. The profiler saw no kernels; is CUPTI there?\n"
    costliest = sorted(cost.kernel_ms.items(), key=lambda item: -item[1])[:KERNELS_SHOWN]
    rows = [
        [f"{ms:.3f}", f"{ms / total:.0%}", f"{cost.launches[name]:.0f}", short_name(name)]
        for name, ms in costliest
    ]
    launches = sum(cost.launches.values())
    summary = f"{title}: {cost.clock_ms:.2f} ms, and {total:.2f} in {launches:.0f} kernels.\n\n"
    return summary + table(["ms", "Share", "Launches", "Kernel"], rows)


def short_name(kernel: str) -> str:
    """A C++ template's name can fill a screen."""
    for noise in ("void ", "at::native::", "(anonymous namespace)::"):
        kernel = kernel.replace(noise, "")
    return kernel[:110]


def main(workload: Workload, words: list[str]) -> None:
    class ProfiledRun(TimedRun):
        def finish(self, model: Any, more: Any = None) -> Any:
            parts = [decoding(model, workload)] if workload.samples else []
            parts.append(training(model, workload))
            (self.folder / "profile.md").write_text("\n".join(parts))
            return {}

    run_script(words, ProfiledRun)


if __name__ == "__main__":
    main(Workload(**json.loads(sys.argv[1])), sys.argv[2:])
