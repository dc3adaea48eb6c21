"""safetensors files, read and written a tensor at a time. Nothing is ever pickled.

With shard=true a tensor is split over the ranks, and no rank has room for all of them. So the ranks
put one together at a time, and the first rank writes it.
"""

import json
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .messages import UserError, first_line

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
    from torch.distributed.tensor import distribute_tensor  # a slow import that few runs need

    # The part is a view of the whole, and would keep it alive.
    part = distribute_tensor(value, split.device_mesh, split.placements, src_data_rank=None)
    return part.clone()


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
        crc = zlib.crc32(state.encode())
        for name in sorted(tensors):
            data = raw_bytes(tensors[name])
            file.write(data)
            crc = extend_checksum(crc, name, data)
        if state:
            header["__metadata__"]["crc32"] = str(crc)
        file.seek(0)
        file.write(length.to_bytes(8, "little") + json.dumps(header).ljust(length).encode())


def extend_checksum(crc: int, name: str, data: memoryview) -> int:
    return zlib.crc32(data, zlib.crc32(name.encode(), crc))


def checksum(tensors: Mapping[str, Tensor], state: str) -> str:
    """What `write_tensors` puts into the header of a checkpoint with these contents."""
    crc = zlib.crc32(state.encode())
    for name in sorted(tensors):
        crc = extend_checksum(crc, name, raw_bytes(tensors[name]))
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
