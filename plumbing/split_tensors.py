"""Saving and loading tensors that are split over the ranks. Skip this file on a first reading.

With shard=true no rank has room for the whole of a checkpoint. So the ranks put one tensor together
at a time, and the first appends it to the file. The result is a plain safetensors file, which any
number of ranks can read.
"""

import importlib
import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

DTYPE_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16"}
ROOM_FOR_CHECKSUM = 32  # bytes of the header


def is_split(tensor: Any) -> bool:
    return hasattr(tensor, "full_tensor")


def any_split(tensors: Mapping[str, Tensor]) -> bool:
    return any(map(is_split, tensors.values()))


def whole(tensor: Any) -> Tensor:
    """Every rank must call this, for the same tensors in the same order."""
    return tensor.detach().full_tensor() if is_split(tensor) else tensor


def like(value: Tensor, model_tensor: Any) -> Tensor:
    """This rank's part of `value`, if `model_tensor` is split and has its shape."""
    if not is_split(model_tensor) or value.shape != model_tensor.shape:
        return value
    tensors = importlib.import_module("torch.distributed.tensor")
    layout = (model_tensor.device_mesh, model_tensor.placements)
    # The part is a view of the whole, and would keep it alive.
    return tensors.distribute_tensor(value, *layout, src_data_rank=None).clone()


def raw_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def write(
    path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str], crc: int | None = None
) -> None:
    """A safetensors file: the header's length, the header as JSON, and then each tensor's bytes.

    With `crc`, the checksum goes on from that value, and ends up in the header.
    """
    header: dict[str, Any] = {"__metadata__": dict(metadata)}
    end = 0
    for name, tensor in sorted(tensors.items()):
        start = end
        end += tensor.numel() * tensor.element_size()
        dtype = DTYPE_NAMES[tensor.dtype]
        header[name] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": [start, end]}
    length = len(json.dumps(header)) + ROOM_FOR_CHECKSUM
    length += -length % 8  # the tensors start at a multiple of 8

    with path.open("wb") as file:
        file.seek(8 + length)
        for name in sorted(tensors):
            data = raw_bytes(whole(tensors[name]))
            file.write(data)
            if crc is not None:
                crc = zlib.crc32(data, zlib.crc32(name.encode(), crc))
        if crc is not None:
            header["__metadata__"]["crc32"] = str(crc)
        file.seek(0)
        file.write(length.to_bytes(8, "little"))
        file.write(json.dumps(header).ljust(length).encode())


def send(tensors: Mapping[str, Tensor]) -> None:
    """What the other ranks do while the first is in `write`."""
    for name in sorted(tensors):
        whole(tensors[name])
