"""Writing to disk so that a kill or a full disk leaves the old version whole. No pickles."""

import fcntl
import importlib
import json
import os
import re
import shutil
import weakref
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from plainloop.plumbing.messages import UserError, first_line

# --------------------------------------------------------------------------------------------------
# Files


def cache_folder() -> Path:
    """For warm starts and encoded rows."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("PLAINLOOP_CACHE") or caches / "plainloop").expanduser()


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


def flush(path: Path) -> None:
    """Wait until `path` is on the disk."""
    with path.open("rb") as file:
        os.fsync(file.fileno())


@contextmanager
def scratch_for(path: Path) -> Iterator[Path]:
    """A name beside `path` to build it under. Whatever is left there is removed."""
    scratch = path.with_name(f".{path.name}.new")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        remove(scratch)  # left by a killed process
        yield scratch
    except OSError as error:
        cause = error.__cause__ or error
        raise OSError(
            f"could not write {path}: {cause}. What was saved before is unharmed"
        ) from cause
    finally:
        remove(scratch)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Fill a scratch file or folder. It becomes `path` by a rename, which cannot half happen."""
    path = path.resolve()  # a symbolic link stays one
    with scratch_for(path) as new:
        yield new
        for written in filter(Path.is_file, [*new.rglob("*"), new]):
            flush(written)
        new.replace(path)


def as_bytes(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # half a surrogate pair, as JSON would spell it


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_bytes(as_bytes(text))


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def as_lines(records: Sequence[dict[str, Any]]) -> str:
    text = "".join(json.dumps(record, default=str, ensure_ascii=False) + "\n" for record in records)
    # Some readers would take these three for the end of a line.
    return re.sub("[\x85\u2028\u2029]", lambda match: json.dumps(match[0]).strip('"'), text)


def write_lines(path: Path, records: Sequence[dict[str, Any]]) -> None:
    write_text(path, as_lines(records))


def append_lines(path: Path, records: Sequence[dict[str, Any]]) -> None:
    with scratch_for(path), path.open("ab") as file:  # the first only names the file in an error
        file.write(as_bytes(as_lines(records)))


held_locks: weakref.WeakSet[IO[str]] = weakref.WeakSet()


def lock(path: Path, wait: bool) -> IO[str]:
    """Hold `path` until the returned file is closed. A process that dies lets go of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    file = path.open("a")
    fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    held_locks.add(file)
    return file


def drop_inherited_locks() -> None:
    """A reward's child process may outlive the run, and must not keep the folder locked."""
    for file in list(held_locks):
        file.close()


os.register_at_fork(after_in_child=drop_inherited_locks)


# --------------------------------------------------------------------------------------------------
# safetensors files, a tensor at a time. With shard=true a tensor is split over the ranks, and no
# rank has room for all of them. So the ranks put one together at a time, and the first writes it.

DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
ROOM_FOR_CHECKSUM = 32  # bytes of the header


def is_split(tensor: Any) -> bool:
    return hasattr(tensor, "full_tensor")


def whole(tensor: Any) -> Tensor:
    """Every rank must call this, for the same tensors in the same order."""
    return tensor.detach().full_tensor() if is_split(tensor) else tensor


def part_like(value: Tensor, split: Any) -> Tensor:
    """This rank's part of `value`, if `split` is split and has its shape."""
    if not is_split(split) or value.shape != split.shape:
        return value
    distribute = importlib.import_module("torch.distributed.tensor").distribute_tensor
    # The part is a view of the whole, and would keep it alive.
    return distribute(value, split.device_mesh, split.placements, src_data_rank=None).clone()


def raw_bytes(tensor: Tensor) -> memoryview:
    return whole(tensor).detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def write_tensors(path: Path, tensors: Mapping[str, Tensor], state: str = "") -> None:
    """The header's length, the header as JSON, and then each tensor's bytes.

    A checkpoint's `state` goes into the header, with a checksum of it and of the tensors.
    """
    header: dict[str, Any] = {"__metadata__": {"state": state} if state else {"format": "pt"}}
    end = 0
    for name, tensor in sorted(tensors.items()):
        offsets = [end, end + tensor.numel() * tensor.element_size()]
        dtype = DTYPE_NAMES[tensor.dtype]
        header[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": offsets}
        end = offsets[1]
    length = len(json.dumps(header)) + ROOM_FOR_CHECKSUM
    length += -length % 8  # the tensors start at a multiple of 8

    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.seek(8 + length)
        crc = checksum(tensors, state, also=file.write)
        if state:
            header["__metadata__"]["crc32"] = crc
        file.seek(0)
        file.write(length.to_bytes(8, "little") + json.dumps(header).ljust(length).encode())


def checksum(tensors: Mapping[str, Tensor], state: str, also: Any = len) -> str:
    """`also` is called with each tensor's bytes, while they are at hand."""
    crc = zlib.crc32(state.encode())
    for name in sorted(tensors):
        data = raw_bytes(tensors[name])
        also(data)
        crc = zlib.crc32(data, zlib.crc32(name.encode(), crc))
    return str(crc)


def send(tensors: Mapping[str, Tensor]) -> None:
    """What the other ranks do while the first is in `write_tensors`."""
    for name in sorted(tensors):
        whole(tensors[name])


class Saved(Mapping[str, Tensor]):
    """A file's tensors, each read when it is asked for. The whole may not fit in memory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with safe_open(path, "pt") as file:
                self.header = file.metadata() or {}
                self.names = dict.fromkeys(file.keys())
        except SafetensorError as error:
            raise UserError(
                f"{path} is not a whole safetensors file: {first_line(error)}"
            ) from None

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.names:
            raise KeyError(name)
        # What has been read of an open file counts as memory in use, so open it anew.
        with safe_open(self.path, "pt") as file:
            return file.get_tensor(name).clone()

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


# --------------------------------------------------------------------------------------------------
# Checkpoints: one such file, with the trained weights and the optimizer's state


def write_checkpoint(path: Path, tensors: dict[str, Tensor], state: dict[str, Any]) -> None:
    with atomic(path) as scratch:
        write_tensors(scratch, tensors, json.dumps(state))


def open_checkpoint(path: Path) -> tuple[Saved, dict[str, Any]] | None:
    """What `write_checkpoint` was given, or None if the file is damaged."""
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
