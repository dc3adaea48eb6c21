"""A pretend CUDA or MPS device, to catch device mistakes where there is no GPU.

All arithmetic is the CPU's. A tensor that was moved to the device has a tag on its storage, and
mixing tagged and untagged tensors raises, as it would on a GPU. So do .numpy(), and float64 on MPS.
It cannot see kernels, or inside backward().
"""

import contextlib
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from plainloop.models import devices, fast_path

CPU = torch.device("cpu")
FOLLOW_THE_FIRST = {"copy_", "view_as", "expand_as"}
MAY_MIX = FOLLOW_THE_FIRST | {"_has_compatible_shallow_copy_type", "__set__", "_foreach_copy_"}


def tensors_in(value):
    tensors = [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]
    return [t for t in tensors if type(t).__name__ != "CausalBias"]  # only a flag, on no device


def is_tagged(tensor):
    return getattr(tensor.untyped_storage(), "on_device", False)


def tag(value):
    for tensor in tensors_in(value):
        tensor.untyped_storage().on_device = True
    return value


class Pretend(TorchFunctionMode):
    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = getattr(func, "__name__", "")
        if name == "__get__":
            return self.attribute(func, args[0])
        if name == "_parse_to":
            return func(*args, **kwargs)
        if name == "__deepcopy__":
            return tag(func(*args)) if is_tagged(args[0]) else func(*args)
        if name in ("to", "cpu"):
            result, on_device = self.move(name, args[0], [*args[1:], *kwargs.values()], kwargs)
        else:
            on_device = self.check(name, args, kwargs)
            result = func(*args, **kwargs)
        if on_device and self.device.type == "mps" and getattr(result, "dtype", 0) == torch.float64:
            raise TypeError(f"float64 on mps in {name}")
        return tag(result) if on_device else result

    def attribute(self, getter, tensor):
        name, value = getter.__self__.__name__, getter(tensor)
        if not is_tagged(tensor):
            return value
        if name in ("grad", "data"):
            return tag(value)
        pretended = {"device": self.device, "is_cpu": False, "is_mps": self.device.type == "mps"}
        return pretended.get(name, value)

    def move(self, name, tensor, options, kwargs):
        on_device = name == "to" and is_tagged(tensor)
        dtype = tensor.dtype
        for option in options:
            if isinstance(option, torch.Tensor):
                on_device, dtype = is_tagged(option), option.dtype
            elif isinstance(option, torch.device | str):
                on_device = torch.device(option).type == self.device.type
            elif isinstance(option, torch.dtype):
                dtype = option
        copies = on_device != is_tagged(tensor) or kwargs.get("copy", False)
        return tensor.to(dtype, copy=copies), on_device

    def check(self, name, args, kwargs):
        """Raise where a GPU would, and say whether the result is on the device."""
        tensors = tensors_in((args, kwargs))
        on_device = any(map(is_tagged, tensors))
        if on_device and name not in MAY_MIX:
            strays = [tensor for tensor in tensors if not is_tagged(tensor) and tensor.dim()]
            if name in ("__getitem__", "__setitem__") and is_tagged(args[0]):
                # Indices may be on the CPU. So may a value, unless a tensor picks its places.
                values = tensors_in(args[2:]) if tensors_in(args[1]) else []
                strays = [value for value in values if not is_tagged(value) and value.dim()]
            if strays or name in ("numpy", "__array__"):
                raise RuntimeError(f"device mismatch in {name}")
        if name in FOLLOW_THE_FIRST:
            on_device = is_tagged(args[0])
        if kwargs.get("device") is not None:
            on_device = torch.device(kwargs["device"]).type == self.device.type
            if on_device:
                kwargs["device"] = CPU
        return on_device


@contextlib.contextmanager
def pretend(kind, capability=(7, 5)):
    """By default the GPU is a T4, which has neither FlashAttention nor bfloat16."""
    device = torch.device(kind, 0)
    autocast = torch.autocast
    with (
        mock.patch.object(devices, "available_devices", lambda: [kind, "cpu"]),
        mock.patch("torch.cuda.device_count", lambda: 1),
        mock.patch("torch.cuda.get_device_capability", lambda _: capability),
        mock.patch("torch.cuda.mem_get_info", lambda _: (15 << 30, 15 << 30)),
        mock.patch("torch.cuda.memory_reserved", lambda _: 0),
        mock.patch("torch.cuda.memory_allocated", lambda _: 0),
        mock.patch("torch.compile", lambda function: function),
        mock.patch("torch.cuda.set_device"),
        mock.patch("torch.cuda.is_bf16_supported", lambda **_: capability >= (8, 0)),
        mock.patch("torch.autocast", lambda _, *args, **keys: autocast("cpu", *args, **keys)),
        Pretend(device),
    ):
        try:
            yield
        finally:
            fast_path.through_compiler.cache_clear()
