"""A checkpoint: one safetensors file with the trained weights and the optimizer's state.

Its header holds the rest of what a run must remember, as JSON, and a checksum of it all.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .disk import atomic
from .messages import UserError, warn
from .ranks import rank
from .tensor_files import Saved, checksum, part_like, send, write_tensors

FORMAT = 1


def path_of(folder: Path, step: int) -> Path:
    return folder / f"checkpoints/step-{step:08d}.safetensors"


def by_step(folder: Path) -> dict[int, Path]:
    """The checkpoints under a folder, oldest first."""
    paths = sorted(folder.glob(f"checkpoints/step-{'[0-9]' * 8}.safetensors"))
    return {int(path.stem.removeprefix("step-")): path for path in paths}


def write_or_send(
    path: Path,
    tensors: Mapping[str, Tensor],
    state: dict[str, Any] | None = None,
    is_writer: bool | None = None,  # by default, the first rank is
) -> None:
    """One rank writes. With shard=true, the others must send it their parts of the tensors."""
    if is_writer is None:
        is_writer = rank() == 0
    if not is_writer:
        send(tensors)
        return
    with atomic(path) as scratch:
        write_tensors(scratch, tensors, json.dumps(state) if state else "")


def open_newest(folder: Path) -> tuple[Mapping[str, Tensor], dict[str, Any]]:
    """(tensors, state) of the newest whole checkpoint. Both are empty if the folder has none."""
    paths = by_step(folder).values()
    for path in reversed(paths):
        if found := open_checkpoint(path):
            return found
        warn(f"{path} is damaged; trying the checkpoint before it")
    if paths:
        raise UserError(
            f"{folder} has no whole checkpoint to go on from. To start again, change out_dir"
        )
    return {}, {}


def open_checkpoint(path: Path) -> tuple[Saved, dict[str, Any]] | None:
    """Its tensors and its state, or None if the file is damaged."""
    try:
        saved = Saved(path)
    except UserError:
        return None
    state = saved.header.get("state", "")
    is_whole = saved.header.get("crc32") == checksum(saved, state)
    return (saved, json.loads(state)) if is_whole else None


def trainable(model: nn.Module) -> dict[str, Tensor]:
    return {f"model/{name}": p for name, p in model.named_parameters() if p.requires_grad}


def parameters_of(optimizer: Any) -> list[Tensor]:
    """In the order that numbers them in a checkpoint."""
    return [p for group in optimizer.param_groups for p in group["params"]]


def optimizer_tensors(optimizer: Any) -> dict[str, Tensor]:
    tensors = {}
    for index, p in enumerate(parameters_of(optimizer)):
        for key, value in optimizer.state.get(p, {}).items():
            tensors[f"optimizer/{index}/{key}"] = torch.as_tensor(value)
    return tensors


@torch.no_grad()
def restore(saved: Mapping[str, Tensor], live: dict[str, Tensor], optimizer: Any = None) -> None:
    for name, tensor in live.items():
        value = saved.get(name)
        if value is None or value.shape != tensor.shape:
            raise UserError(f"the saved weights do not fit this model at {name}")
        tensor.copy_(part_like(value, tensor))
    if optimizer is None:
        return

    # Not load_state_dict: it would cast 8-bit Adam's state to the parameters' dtype.
    params = parameters_of(optimizer)
    for name in saved:
        if name.startswith("optimizer/"):
            _, index, key = name.split("/")
            p = params[int(index)]
            value = part_like(saved[name], p).to(p.device)
            is_count = key == "step" and not value.is_floating_point()  # 8-bit Adam's is an int
            optimizer.state[p][key] = int(value) if is_count else value
