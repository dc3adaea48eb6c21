"""Writing to disk so that a kill or a full disk leaves the old version whole. Nothing is a pickle.

Skip this file on a first reading.
"""

import fcntl
import json
import os
import shutil
import weakref
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from plumbing import split_tensors

# --------------------------------------------------------------------------------------------------
# Files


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


class WriteError(OSError):
    def __init__(self, path: Path, cause: Exception) -> None:
        super().__init__(f"could not write {path}: {cause}. What was saved before is unharmed")


@contextmanager
def scratch_for(path: Path) -> Iterator[Path]:
    """A name beside `path` to build it under. Whatever is left there is removed."""
    scratch = path.with_name(f".{path.name}.new")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        remove(scratch)  # left by a killed process
        yield scratch
    except (OSError, SafetensorError) as error:
        cause = error.__cause__ if isinstance(error, WriteError) else error
        raise WriteError(path, cause) from cause  # type: ignore[arg-type]
    finally:
        if scratch.exists():
            remove(scratch)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Fill a scratch file or folder. It becomes `path` by a rename, which cannot half happen."""
    path = path.resolve()  # a symbolic link stays one
    old = path.with_name(f".{path.name}.old")
    with scratch_for(path) as new:
        yield new
        for written in [*new.rglob("*"), new]:
            flush(written)
        if path.is_dir():  # a rename cannot replace a folder, so the old one steps aside first
            remove(old)
            path.rename(old)
        new.replace(path)
        remove(old)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def as_lines(records: Sequence[dict[str, Any]]) -> str:
    return "".join(json.dumps(record, default=str) + "\n" for record in records)


def write_lines(path: Path, records: Sequence[dict[str, Any]]) -> None:
    write_text(path, as_lines(records))


def append_lines(path: Path, records: Sequence[dict[str, Any]]) -> None:
    try:
        with path.open("a") as file:
            file.write(as_lines(records))
    except OSError as error:
        raise WriteError(path, error) from error


def write_tensors(
    path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None
) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    on_cpu = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    save_file(on_cpu, path, metadata or {"format": "pt"})


held_locks: weakref.WeakSet[IO[str]] = weakref.WeakSet()


def lock(path: Path, wait: bool) -> IO[str]:
    """Hold `path` until the returned file is closed. A process that dies lets go of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    file = path.open("a")
    try:
        fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        file.close()
        raise
    held_locks.add(file)
    return file


def drop_inherited_locks() -> None:
    """A reward's child process may outlive the run, and must not keep the folder locked."""
    for file in list(held_locks):
        file.close()


os.register_at_fork(after_in_child=drop_inherited_locks)


# --------------------------------------------------------------------------------------------------
# Checkpoints: one safetensors file, with the run's state and a checksum in its header


def trainable(model: nn.Module) -> dict[str, Tensor]:
    return {f"model/{name}": p for name, p in model.named_parameters() if p.requires_grad}


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """In the order that numbers them in a checkpoint."""
    return [p for group in optimizer.param_groups for p in group["params"]]


def is_8bit(optimizer: torch.optim.Optimizer) -> bool:
    return type(optimizer).__module__.startswith("bitsandbytes")


def optimizer_tensors(optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    tensors = {}
    for index, p in enumerate(parameters_of(optimizer)):
        for key, value in optimizer.state.get(p, {}).items():
            if is_8bit(optimizer):  # its step is a plain number, and its parameters share tables
                value = torch.as_tensor(value).to("cpu", copy=True)
            tensors[f"optimizer/{index}/{key}"] = value
    return tensors


@torch.no_grad()
def restore(
    saved: Mapping[str, Tensor],
    live: dict[str, Tensor],
    optimizer: torch.optim.Optimizer | None = None,
) -> None:
    for name, tensor in live.items():
        value = saved.get(name)
        if value is None or value.shape != tensor.shape:
            raise OSError(f"the saved weights do not fit this model at {name}")
        tensor.copy_(split_tensors.like(value, tensor))
    if optimizer:
        restore_optimizer(saved, optimizer)


def restore_optimizer(saved: Mapping[str, Tensor], optimizer: torch.optim.Optimizer) -> None:
    params = parameters_of(optimizer)
    states: dict[int, dict[str, Any]] = {}
    for name in saved:
        if name.startswith("optimizer/"):
            _, index, key = name.split("/")
            value = split_tensors.like(saved[name], params[int(index)])
            states.setdefault(int(index), {})[key] = value

    if not is_8bit(optimizer):
        optimizer.load_state_dict(optimizer.state_dict() | {"state": states})
        return
    for number, state in states.items():
        p = params[number]
        optimizer.state[p] = {key: value.to(p.device) for key, value in state.items()}
        optimizer.state[p]["step"] = int(state["step"])


def checksum(tensors: Mapping[str, Tensor], text: str) -> str:
    crc = zlib.crc32(text.encode())
    for name in sorted(tensors):
        crc = zlib.crc32(name.encode(), crc)
        crc = zlib.crc32(split_tensors.raw_bytes(tensors[name]), crc)
    return str(crc)


def write_checkpoint(path: Path, tensors: dict[str, Tensor], state: dict[str, Any]) -> None:
    """If the tensors are split, the other ranks must be in `split_tensors.send` meanwhile."""
    text = json.dumps(state)
    with atomic(path) as scratch:
        if split_tensors.any_split(tensors):
            split_tensors.write(scratch, tensors, {"state": text}, zlib.crc32(text.encode()))
        else:
            write_tensors(scratch, tensors, {"state": text, "crc32": checksum(tensors, text)})


class Saved(Mapping[str, Tensor]):
    """A file's tensors, each read when it is asked for. The whole may not fit in memory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with safe_open(path, "pt") as file:
            self.header = file.metadata() or {}
            self.names = dict.fromkeys(file.keys())

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.names:
            raise KeyError(name)
        with safe_open(self.path, "pt") as file:
            return file.get_tensor(name).clone()

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


def open_checkpoint(path: Path) -> tuple[Mapping[str, Tensor], dict[str, Any]] | None:
    """What `write_checkpoint` was given, or None if the file is damaged."""
    try:
        saved = Saved(path)
        is_whole = saved.header.get("crc32") == checksum(saved, saved.header.get("state", ""))
    except SafetensorError:
        return None
    return (saved, json.loads(saved.header["state"])) if is_whole else None


def read_checkpoint(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
    """`open_checkpoint`, with every tensor in memory."""
    found = open_checkpoint(path)
    return None if found is None else (dict(found[0]), found[1])
