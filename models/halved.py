"""Frozen weights in half the bytes, for float32 products. Skip this file on a first reading.

A decoding step reads every weight for just a few rows, so on a CPU it waits for memory. But most
checkpoints are published in 16 bits, and loading them as float32 only appends zeros. FBGEMM, which
comes with PyTorch, reads float16 weights and widens them inside the processor. Inputs, sums and
outputs stay float32, so the result is that of F.linear, up to the order of its additions.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from models.matmul import X86

AVAILABLE = (
    X86
    and torch.backends.quantized.engine in ("x86", "fbgemm")
    and hasattr(torch.ops.quantized, "linear_dynamic_fp16")
)
# Near 0, float16 has steps of 2^-24. So it moves the very smallest bfloat16 weights by up to half
# of that, which is no more than float32 itself moves a weight of 0.5.
ROUNDING = 2.0**-25

# A copy is slow to make, so it is kept for as long as its first weight lives. It takes 2 bytes a
# weight, and some more: FBGEMM rounds a layer's inputs up to a multiple of 512.
COPIES = WeakIdKeyDictionary()


def copy_of(weights: Sequence[Tensor]) -> Any:
    """These (outputs, inputs) matrices as one, for `product`. None if that would round them."""
    state = [(weight.data_ptr(), weight._version) for weight in weights]  # changes with a weight
    copied_state, copy = COPIES.get(weights[0], (None, None))
    if copied_state != state:
        copy = None
        if all(fits_float16(weight) for weight in weights):
            joined = torch.cat(list(weights)).contiguous()
            copy = torch.ops.quantized.linear_prepack_fp16(joined, None)
        COPIES[weights[0]] = (state, copy)
    return copy


def fits_float16(weight: Tensor) -> bool:
    error = weight.half().float().sub_(weight).abs_()
    return bool(error.max() <= ROUNDING)


def product(x: Tensor, copy: Any) -> Tensor:
    """x @ weights.T. It has no gradient."""
    # `_op` is the operator itself. Its wrapper searches the arguments, at 2% of a decoding step.
    return torch.ops.quantized.linear_dynamic_fp16.default._op(x, copy)
