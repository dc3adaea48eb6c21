"""How long a step's matrix products take alone, on this machine: no trainer can be faster."""

import time
from typing import Any

import torch

from bench.workloads import GROUP, MODEL, Workload
from plainloop.models import cpu, hub
from plainloop.models.decoder import Decoder
from plainloop.models.disk import read_json

CUDA = torch.cuda.is_available()


def floor_seconds(workload: Workload, prompt_tokens: float, tokens: float) -> float:
    """Of GRPO with a KL term, or DPO, on MODEL. `tokens` is as `sides.work_of` gives it."""
    # A token goes through the base weights in the reference, forward and backward pass, and once
    # more if it is sampled. A prompt counts once, however many replies it has.
    if workload.samples:
        reply_passes = 4 * GROUP * tokens
    else:
        reply_passes = 3 * 2 * (tokens - prompt_tokens)
    rate, body, head = matmul_rate()
    multiplications = 3 * prompt_tokens * body + reply_passes * (body + head)
    seconds = 2 * workload.rows * multiplications / rate
    print(f"{workload.title}: matmul floor {seconds:.2f} s at {rate / 1e9:.0f} GFLOP/s")
    return seconds


def matmul_rate() -> tuple[float, int, int]:
    """(FLOP/s on one layer's shapes at 512 rows, weights in all layers, weights in the head)"""
    with torch.device("meta"):
        model = Decoder(read_json(hub.find(MODEL) / "config.json"))
    shapes = [
        m.weight.shape for m in model.model.layers[0].modules() if isinstance(m, torch.nn.Linear)
    ]
    like: dict[str, Any] = {"device": "cuda", "dtype": torch.bfloat16} if CUDA else {}
    operands = [
        (torch.randn(512, shape[1], **like), torch.randn(shape, **like)) for shape in shapes
    ]
    times = []
    for product in [torch.nn.functional.linear] + [cpu.multiply] * (cpu.USE_ONEDNN and not CUDA):
        for _ in range(5):
            start = time.perf_counter()
            for x, weight in operands * 10:
                y = product(x, weight)
            y[0, 0].item()  # waits for a GPU
            times.append((time.perf_counter() - start) / 10)
    weights = sum(shape.numel() for shape in shapes)
    return (
        2 * 512 * weights / min(times),
        weights * len(model.model.layers),
        model.lm_head.weight.numel(),
    )
