"""A device's memory: how much is spare, how to keep less in it, and when it has run out."""

import gc
import os
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

CPU_MEMORY = 2 << 30  # bytes to work in. More costs memory, and gains a CPU little speed


def spare_memory(device: torch.device) -> int:
    """The bytes that the weights, the optimizer and other processes have left."""
    if device.type != "cuda":
        return CPU_MEMORY
    free, _ = torch.cuda.mem_get_info(device)
    ours_but_idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return free + ours_but_idle


def usable_memory(device: torch.device) -> int:
    """The same, but a CPU can go far beyond CPU_MEMORY when a single row needs it."""
    if device.type == "cuda":
        return spare_memory(device)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def recomputed(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Activation checkpointing: keep only the arguments, and run it again in the backward pass."""
    # Our models draw no random numbers, and a CUDA graph may not read the generator's state.
    return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=False, **options)


class DoesNotFit(MemoryError):
    """There is nothing left to halve. The message says what to change."""


def is_out_of_memory(error: BaseException) -> bool:
    """A GPU's error has a class of its own, but not that of a CPU, of cuBLAS or of the compiler."""
    signs = ("out of memory", "can't allocate memory", "ALLOC_FAILED")
    has_a_sign = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return has_a_sign or isinstance(error, torch.OutOfMemoryError | MemoryError)


def release(device: torch.device) -> None:
    """Give back what a failed attempt held. Call this after the `except`, which still holds it."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
