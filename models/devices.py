"""The device that this rank computes on, and the dtype of its matrix products."""

import os
import re

import torch

from .messages import UserError


def available_devices() -> list[str]:
    """The best first."""
    available = ["cuda"] if torch.cuda.is_available() else []
    if torch.backends.mps.is_available() and "RANK" not in os.environ:  # gloo cannot sum on mps
        available.append("mps")
    return [*available, "cpu"]


def pick_device(name: str) -> torch.device:
    """This rank's device. A GPU also becomes the one that "cuda" means in this process."""
    available = available_devices()
    if name == "auto":
        name = available[0]
    if name not in available:
        raise UserError(f"device must be auto or {' or '.join(available)} here, not {name}")
    if name != "cuda":
        return torch.device(name)

    index = int(os.environ.get("LOCAL_RANK", 0))
    gpus = torch.cuda.device_count()
    if index >= gpus:
        raise UserError(f"device: there are more ranks than the {gpus} GPUs; set device=cpu")
    # Recent builds of torch leave out old GPUs, such as the V100, and fail only at first use.
    major, minor = torch.cuda.get_device_capability(index)
    built_for = map(int, re.findall(r"sm_(\d+)", str(torch.cuda.get_arch_list())))
    if 10 * major + minor < min(built_for, default=0):
        raise UserError(
            f"device: torch {torch.__version__} has no kernels for the "
            f"{torch.cuda.get_device_name(index)}. Install an older torch, or set device=cpu"
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def compute_dtype(wanted: str, device: torch.device, tiny: bool) -> torch.dtype:
    """`auto` is bfloat16 only where that is faster: a real model on a GPU that has it."""
    if wanted == "auto" and device.type == "cuda" and not tiny:
        has_it = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_it else torch.float32
    return torch.bfloat16 if wanted == "bfloat16" else torch.float32
