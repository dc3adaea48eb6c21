"""Writing to disk so that a kill or a full disk leaves the old version whole. Nothing here is a pickle."""

import fcntl
import json
import os
import shutil
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def flush(path: Path) -> int:
    """Wait until `path` is on the disk, and return its size."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        return os.fstat(descriptor).st_size
    finally:
        os.close(descriptor)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch name for a file or folder. It becomes `path` by a rename, which cannot half happen."""
    new, old = path.with_name(f".{path.name}.new"), path.with_name(f".{path.name}.old")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        remove(new)  # left by a killed process
        yield new
        for written in [*new.rglob("*"), new]:
            flush(written)
        if path.is_dir():  # a rename cannot replace a folder, so the old one steps aside first
            remove(old)
            path.rename(old)
        new.replace(path)
        remove(old)
    except (OSError, SafetensorError) as error:
        raise OSError(
            f"could not write {path}: {error}. What was saved before is unharmed"
        ) from error
    finally:
        remove(new)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def write_lines(path: Path, records: Sequence[dict[str, Any]]) -> None:
    write_text(path, "".join(json.dumps(record) + "\n" for record in records))


def append_lines(path: Path, records: Sequence[dict[str, Any]]) -> None:
    try:
        with path.open("a") as file:
            file.writelines(json.dumps(record, default=str) + "\n" for record in records)
    except OSError as error:
        raise OSError(
            f"could not write {path}: {error}. What was saved before is unharmed"
        ) from error


def write_tensors(
    path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None
) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(
        {name: t.detach().cpu().contiguous() for name, t in tensors.items()},
        path,
        metadata or {"format": "pt"},
    )


def lock(path: Path, wait: bool) -> IO[str]:
    """Hold `path` until the returned file is closed. The system lets go when a process dies, so no lock goes stale."""
    path.parent.mkdir(parents=True, exist_ok=True)
    file = path.open("a")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError:
        file.close()
        raise
    return file


def trainable(model: nn.Module) -> dict[str, Tensor]:
    return {f"model/{name}": p for name, p in model.named_parameters() if p.requires_grad}


def optimizer_tensors(optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    states = optimizer.state_dict()["state"].items()
    return {
        f"optimizer/{index}/{key}": value for index, state in states for key, value in state.items()
    }


@torch.no_grad()
def restore(
    saved: dict[str, Tensor],
    live: dict[str, Tensor],
    optimizer: torch.optim.Optimizer | None = None,
) -> None:
    for name, tensor in live.items():
        if name not in saved or saved[name].shape != tensor.shape:
            raise OSError(f"the saved weights do not fit this model at {name}")
        tensor.copy_(saved[name])
    if optimizer:
        state: dict[int, dict[str, Tensor]] = {}
        for name in saved:
            if name.startswith("optimizer/"):
                _, index, key = name.split("/")
                state.setdefault(int(index), {})[key] = saved[name]
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})


def checksum(tensors: dict[str, Tensor], text: str) -> str:
    crc = zlib.crc32(text.encode())
    for name in sorted(tensors):
        raw = tensors[name].detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
        crc = zlib.crc32(raw.data, zlib.crc32(name.encode(), crc))
    return str(crc)


def write_checkpoint(path: Path, tensors: dict[str, Tensor], state: dict[str, Any]) -> None:
    """One file: the tensors, with `state` as JSON and a checksum of both in its header."""
    text = json.dumps(state)
    with atomic(path) as scratch:
        write_tensors(scratch, tensors, {"state": text, "crc32": checksum(tensors, text)})


def read_checkpoint(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
    """What `write_checkpoint` was given, or None if the file is damaged."""
    try:
        with safe_open(path, "pt") as file:
            header = file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}
    except SafetensorError:
        return None
    if header.get("crc32") != checksum(tensors, header.get("state", "")):
        return None
    return tensors, json.loads(header["state"])
