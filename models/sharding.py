"""shard=true: full fine-tuning of a model that is too large for one GPU, on PyTorch's FSDP2.

Without shard=true, nothing here changes a result.

Training a weight takes 16 bytes: the weight, its gradient and Adam's two averages. Normally every
rank holds all of that. Sharded, each of n ranks holds one n-th of every tensor. Just before a block
runs, the ranks send each other their parts of it, and afterwards they drop what is not theirs. In
the backward pass, each receives the sum of all ranks' gradients for its own part.

So no rank can run a block unless all the others do too. A script allows for that in four places:

    reference = sharding.frozen_copy(model)
    for batch in each_pass(model, batches):        ranks with fewer batches make empty passes
    if not model.is_sharded: sync_gradients(...)   the backward pass has summed them already
    with sharding.gathered(model):               to sample, every rank borrows the whole model

If one rank failed in mid-pass, the others would wait for its parts for ever. So before each
exchange the ranks check in with each other, and one that has failed says so there.
"""

import atexit
import ctypes
import gc
import platform
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from . import lora, sizes
from .decoder import Decoder, rope_frequencies
from .ranks import check_in
from .tensor_files import part_like

Pass = TypeVar("Pass")
MANY_WEIGHTS = 50_000_000  # with fewer to train, their gradients' memory is not worth returning


def units(model: Any) -> list[Any]:
    """The pieces that are fetched one at a time: each block, and then the model for all the rest.

    The rest is the embedding, the last norm and the head. In one unit, those two may be tied.
    """
    return [*model.model.layers, model]


class Exchange:
    """One of FSDP's two kinds of message, sent only once every rank has checked in."""

    def __init__(self, kind: str) -> None:
        older_names = {
            "all_gather": "all_gather_into_tensor",
            "reduce_scatter": "reduce_scatter_tensor",
        }
        self.send = getattr(dist, f"{kind}_single", None) or getattr(dist, older_names[kind])

    def allocate(self, size: Sequence[int], **like: Any) -> torch.Tensor:
        return torch.empty(*size, **like)

    def __call__(self, output_tensor: Any, input_tensor: Any, **options: Any) -> Any:
        check_in()
        return self.send(output_tensor, input_tensor, **options)


def split(model: Any, device: torch.device) -> None:
    """Turn a model on the meta device into this rank's part of it, with no values yet."""
    from torch.distributed import fsdp  # a slow import that few runs need

    sizes.cost_of(model)  # now, while a pass needs no other rank
    model.frequencies = rope_frequencies(model.config)  # that pass has moved them to "meta"
    mesh = dist.device_mesh.init_device_mesh(device.type, (dist.get_world_size(),))
    atexit.register(release, mesh)
    # Weights travel in the dtype of the products, and gradients are summed in float32.
    precision = fsdp.MixedPrecisionPolicy(
        model.compute_dtype, torch.float32, cast_forward_inputs=False
    )
    for unit in units(model):
        fsdp.fully_shard(unit, mesh=mesh, mp_policy=precision)
        # Each rank has divided its loss by the global count, so we want the sum and not the mean.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
        unit.set_custom_all_gather(Exchange("all_gather"))
        unit.set_custom_reduce_scatter(Exchange("reduce_scatter"))
    fsdp.register_fsdp_forward_method(model, "logprobs")
    fsdp.register_fsdp_forward_method(model, "logprobs_and_entropy")
    model.is_sharded = True
    model.is_recordable = False  # its hooks wait on other streams
    model.to_empty(device=device)

    # FSDP takes the first unit that runs for the root, and the sampler would begin with a block.
    with torch.no_grad():
        model.logprobs([[0]], [[0]])
    model.reshard()


def release(mesh: Any) -> None:
    """torch's caches keep a mesh, and so gloo's threads, which now and then abort the exit."""
    getattr(mesh, "_pg_registry", {}).clear()
    gc.collect()


@torch.no_grad()
def load(model: Any, weights: Any, device: torch.device) -> None:
    """Split a model on the meta device, and keep this rank's part of each (parameter, value)."""
    split(model, device)
    for param, tensor in weights:
        param.copy_(part_like(tensor, param))

    # In the backward pass, whole blocks come and go between gradients that stay. On a CPU the gaps
    # would add 2 to 3 bytes a weight, so return them whenever a block's gradients have been summed.
    for block in model.model.layers:
        weight = block.input_layernorm.weight  # any one of its weights would do
        weight.register_post_accumulate_grad_hook(lambda weight: return_freed_memory(weight.device))


@torch.no_grad()
def frozen_copy(model: Any) -> Any:
    """The reference: `lora.frozen_copy`, or for a sharded model a copy that is sharded alike."""
    if not model.is_sharded:
        return lora.frozen_copy(model)
    with torch.device("meta"):
        twin = Decoder(model.config)
    # It takes no steps, so it can be stored in the dtype that its weights would travel in.
    twin.compute_dtype = model.compute_dtype
    twin.to(model.compute_dtype).requires_grad_(False)
    split(twin, model.device)
    for own, original in zip(twin.parameters(), model.parameters(), strict=True):
        own.copy_(original)
    return twin


def each_pass(model: Any, passes: Iterable[Pass]) -> Iterator[Pass]:
    """Loop over this when each turn of the loop calls `model.logprobs` once.

    Usually it is a plain loop. A sharded model's ranks lend each other their layers, so each goes
    on with empty passes until the busiest has finished too.
    """
    for one in passes:
        if model.is_sharded:
            check_in(1)  # "I have another"
        yield one
    while model.is_sharded and check_in(0):
        logp = model.logprobs([[0]], [[0, 0]])
        if logp.requires_grad:
            (0 * logp.sum()).backward()
    if model.is_sharded:
        model.reshard()  # after a pass with no backward, the last unit is still whole


def start_over(model: Any) -> None:
    """Forget a pass that was cut short, and all gradients. Every rank must call this."""
    if model.is_sharded:
        model.zero_grad()  # those of the units that are whole just now
        model.reset_iter_state()
    model.zero_grad()


def can_start_over(model: Any) -> bool:
    """FSDP has been able to since torch 2.13."""
    return not model.is_sharded or hasattr(model, "reset_iter_state")


@contextmanager
def gathered(model: Any) -> Iterator[None]:
    """Inside this, every rank has all the weights, and can run the model as often as it likes.

    Sampling needs that: it makes a pass for every token, and ranks finish at different times.
    Sharded or not, the sampler also gets the memory that the last step's gradients took.
    """
    if not model.is_sharded:
        trained_weights = sum(p.numel() for p in model.parameters() if p.requires_grad)
        if trained_weights > MANY_WEIGHTS:
            return_freed_memory(model.device)
        yield
        return

    model.zero_grad()  # the last step's gradients are spent, and their room is needed
    return_freed_memory(model.device)
    try:
        for unit in units(model):
            unit.set_reshard_after_forward(False, recurse=False)
            unit.unshard()
        yield
        # FSDP's next backward pass fetches ahead whatever ran last, so all ranks must end alike.
        with torch.no_grad():
            model.logprobs([[0]], [[0]])
    finally:
        for unit in units(model):
            unit.reshard()
            # The backward pass begins with the head, so between the two passes it stays whole.
            unit.set_reshard_after_forward(unit is not model, recurse=False)
        return_freed_memory(model.device)


def glibc(device: torch.device) -> Any:
    """The C library, if its allocator is the one that holds this device's tensors."""
    return ctypes.CDLL(None) if device.type == "cpu" and platform.libc_ver()[0] == "glibc" else None


def return_freed_memory(device: torch.device) -> None:
    """On a CPU, glibc keeps what we free, in pieces that are too small for whole weights."""
    if library := glibc(device):
        library.malloc_trim(0)


def map_large_tensors(device: torch.device) -> None:
    """From now on, glibc maps each block of 1 MiB or more apart, and returns it when it is freed.

    That is slower. But a 4-bit model makes a whole matrix for each use, between small tensors that
    stay, and on a CPU the gaps could take more memory than the 4 bits have saved.
    """
    if library := glibc(device):
        mmap_threshold = -3  # the number of that setting
        library.mallopt(mmap_threshold, 1 << 20)
