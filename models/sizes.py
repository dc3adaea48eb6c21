"""How much a model is given at once: tokens in a forward pass, and rows in the sampler's cache.

Memory follows tokens, not rows: 8 replies of 4,000 tokens take as much as 1,000 of 32. What a token
takes differs sixfold between models of one size, so it is measured. If memory runs out all the
same, the size is halved. A row that is too long to fit alone has its activations recomputed.
None of this changes a result by more than rounding.
"""

import contextlib
import itertools
import logging
import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from . import fast_path
from .memory import DoesNotFit, spare_memory, usable_memory

log = logging.getLogger("plainloop")

# Of the spare memory. The rest is for what is held only briefly, such as a block's gradients.
PASS_SHARE = 0.45  # for the activations that a pass keeps
CACHE_SHARE = 1 / 3  # for the sampler's cache
FEWEST_TOKENS = 128  # fewer make a matrix product inefficient
MOST_TOKENS = 16384  # and more make it no faster
KEYS_IN_A_TOKEN = 16  # a token's activations take as much as the keys and values of this many
MEASURED_TOKENS = 256  # a layer with a state works in chunks, and this is a whole number of them


class Cost(NamedTuple):
    """The bytes that a forward pass keeps for the backward pass."""

    token: float
    row: float  # beside its tokens: a layer's state, and the rest of its last chunk


class Pass(NamedTuple):
    rows: int = 0
    tokens: int = 0
    recomputes: bool = False  # as under activation_checkpointing=true


@dataclass
class Sizes:
    """What a model has found out about its own memory."""

    costs: dict[Any, Cost] = field(default_factory=dict)  # by the settings that they depend on
    # What a row takes in the sampler's cache, as (bytes for each token, the most tokens kept).
    cache_parts: list[tuple[int, float]] = field(default_factory=list)
    # Running out of memory lowers these three, for the rest of the run.
    most_tokens: float = math.inf  # in a pass
    most_kept_tokens: float = math.inf  # a longer pass recomputes its activations
    most_cache_bytes: float = math.inf
    now: Pass = Pass()  # the one that is being made


# --------------------------------------------------------------------------------------------------
# Measuring


@torch.inference_mode(False)
@torch.enable_grad()
def kept_bytes(model: Any, prompts: list[list[int]], reply_tokens: int) -> int:
    """Read a reply to each prompt, and add up what autograd asks to keep. Nothing is kept."""
    storages = {}  # several tensors may be views of one

    def note(tensor: Tensor) -> None:
        storages[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()

    def with_gradient(layer: nn.Module, inputs: Any, vectors: Tensor) -> Tensor:
        return vectors + vectors.new_zeros((), requires_grad=True)

    noting = torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0))
    with noting, fast_path.using(compiles=False, records=False), contextlib.ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, nn.Embedding):  # so that a frozen model can be measured too
                hooks.enter_context(layer.register_forward_hook(with_gradient))
        model.read(prompts, [[0] * reply_tokens] * len(prompts))
    return sum(storages.values())


def measure(model: Any) -> Cost:
    """Compare three small passes. What each of them keeps, such as weights, cancels."""
    context = model.config.get("max_position_embeddings")
    added = min(MEASURED_TOKENS, context - 2) if context else MEASURED_TOKENS
    least = kept_bytes(model, [[0]], 2)
    longer = kept_bytes(model, [[0]], 2 + added)
    two_rows = kept_bytes(model, [[0], [1]], 2)
    token = (longer - least) / added
    return Cost(token, row=max(two_rows - least - 2 * token, 0))


def cost_of(model: Any) -> Cost:
    """It is measured once, and with nothing compiled: compiled code only keeps less."""
    settings = (model.compute_dtype, model.checkpointing)
    if settings not in model.sizes.costs:
        cost = measure(model)
        if model.checkpointing:  # then the backward pass also holds one block whole
            model.checkpointing = False
            try:
                whole = measure(model)
            finally:
                model.checkpointing = True
            blocks = model.config["num_hidden_layers"]
            cost = Cost(cost.token + whole.token / blocks, cost.row + whole.row / blocks)
        model.sizes.costs[settings] = cost
    return model.sizes.costs[settings]


# --------------------------------------------------------------------------------------------------
# Sizes


def tokens_in_a_pass(model: Any) -> int:
    spare = spare_memory(model.device)
    if model.device.type == "cuda" and not model.is_sharded:
        # A pass also makes a float32 gradient for each trained weight, and a 16-bit copy of it.
        spare -= 6 * sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    tokens = int(PASS_SHARE * spare / cost_of(model).token)
    return min(max(tokens, FEWEST_TOKENS), MOST_TOKENS)


def tokens_in_a_chunk(model: Any) -> int:
    """As many as have logits that, in float32, fill a 128th of the spare memory."""
    tokens = spare_memory(model.device) // 128 // (4 * model.vocab_size)
    return min(max(tokens, FEWEST_TOKENS), model.sizes.most_tokens)


def micro_batches(
    model: Any,
    rows: dict[int, Any],  # by number: a row's prompt, and then its replies
    most_rows: int = MOST_TOKENS,
    most_tokens: int | None = None,  # by default, what fits
) -> Iterator[list[int]]:
    """Cut the rows, in order, into even forward passes. A row over the bound gets a pass to itself.

    Make each pass as it is yielded: `model.sizes.now` describes it, for `LM.recomputes` and for
    `shrink_pass`.
    """
    lengths = {i: sum(map(len, row)) for i, row in rows.items()}
    for_a_reply = 0  # what it costs beside its tokens, counted in tokens
    most_kept = model.sizes.most_kept_tokens
    if not most_tokens and sum(lengths.values()) > FEWEST_TOKENS:
        cost = cost_of(model)
        most_tokens = tokens_in_a_pass(model)
        for_a_reply = int(cost.row / cost.token)
        most_kept = min(most_kept, PASS_SHARE * usable_memory(model.device) / cost.token)
    bound = int(min(most_tokens or FEWEST_TOKENS, model.sizes.most_tokens))

    alone = [lengths[i] + for_a_reply * len(replies) for i, (_, *replies) in rows.items()]
    added = list(alone)  # what a row costs in a pass that holds the row before it
    prompts = [prompt for prompt, *_ in rows.values()]
    for n, prompt in enumerate(prompts):
        if n > 0 and model.is_flat and prompt == prompts[n - 1]:
            added[n] -= len(prompt) - len(prompt) // KEYS_IN_A_TOKEN  # it copies keys and values

    numbers = iter(rows)
    for one in even_passes(alone, added, most_rows, bound):
        model.sizes.now = one._replace(recomputes=one.tokens > most_kept)
        yield list(itertools.islice(numbers, one.rows))
    model.sizes.now = Pass()


def even_passes(alone: list[int], added: list[int], most_rows: int, most_tokens: int) -> list[Pass]:
    """As few passes as the bounds allow, with the largest of them as small as it can be.

    Two groups of 500 tokens under a bound of 800 are cut into 500 and 500. Filling the first pass
    would keep 800 in memory, and make the second pass read its group's prompt again.
    """

    def filled_to(bound: int) -> list[Pass]:
        rows: list[int] = []  # in each pass
        tokens: list[int] = []
        for as_first, as_next in zip(alone, added, strict=True):
            if rows and rows[-1] < most_rows and tokens[-1] + as_next <= bound:
                rows[-1] += 1
                tokens[-1] += as_next
            else:
                rows.append(1)
                tokens.append(as_first)
        return list(map(Pass, rows, tokens))

    fewest = len(filled_to(most_tokens))
    # A higher bound never needs more passes, so a binary search finds the lowest that is enough.
    lowest = bisect_left(range(most_tokens), True, key=lambda n: len(filled_to(n)) == fewest)
    return filled_to(lowest)


def cache_bytes(model: Any, rows: int, length: int) -> float:
    """What the sampler holds for this many rows of this many tokens."""
    return rows * sum(size * min(length, most) for size, most in model.sizes.cache_parts)


def cache_budget(model: Any) -> float:
    return min(CACHE_SHARE * spare_memory(model.device), model.sizes.most_cache_bytes)


# --------------------------------------------------------------------------------------------------
# After running out of memory


def shrink_pass(model: Any) -> bool:
    """Halve the pass that has failed, or if it was one row, recompute it. False if none has."""
    rows, tokens, recomputes = model.sizes.now
    if rows > 1:
        model.sizes.most_tokens = half = max(tokens // 2, 1)
        log.warning(f"out of memory, so going on with at most {half:,} tokens in a forward pass")
    elif rows == 1 and not (recomputes or model.checkpointing):
        model.sizes.most_kept_tokens = tokens - 1
        log.warning(f"out of memory, so recomputing the activations of rows of {tokens:,} tokens")
    elif rows == 1:
        raise DoesNotFit(
            f"out of memory on a single row of about {tokens:,} tokens. Shorten the rows with "
            "max_length or max_new_tokens, or make room with lora_rank=16 or quantize=nf4"
        )
    return rows > 0


def halve_cache(model: Any, rows: int, length: int) -> None:
    if rows == 1:
        raise DoesNotFit(
            f"out of memory while sampling a single row of up to {length:,} tokens. "
            "Lower max_new_tokens, or shorten the prompts"
        )
    half = math.ceil(rows / 2)
    model.sizes.most_cache_bytes = cache_bytes(model, half, length)
    log.warning(f"out of memory, so going on with {half:,} such rows sampled at once")
