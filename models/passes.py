"""How many rows go through the model at once. Skip this file on a first reading.

Memory follows tokens, not rows: eight replies of 4,000 tokens take as much as a thousand of 32.
So a pass of the loss is bounded by both, and a batch of the sampler by the size of its cache.
How the rows are cut changes a result only by rounding.
"""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import torch

from models.prefix import LM, LONG

Row = TypeVar("Row")
Ids = Sequence[int]

MIB = 1 << 20
CPU_ACTIVATIONS = 1024 * MIB  # what a pass may keep for its backward pass, on a CPU
FEWEST_TOKENS = 256  # a smaller pass makes the matrix products inefficient
MOST_TOKENS = 16384  # and a larger one makes them no faster


def cut(
    model: LM,
    rows: Iterable[Row],
    tokens_of: Callable[[Row], Sequence[Ids]],
    micro_batch: int,
    micro_tokens: int | None = None,
) -> list[list[Row]]:
    """Cut `rows` into passes of at most `micro_batch` rows and `micro_tokens` tokens.

    `tokens_of(row)` gives the row's prompt and then its replies, if it has any. Rows that share a
    prompt pay for it once, as they do in the model. A row over the bound gets a pass to itself.
    Short rows keep their order; if any row is long, all are sorted by length.
    """
    rows = list(rows)
    tokens = [tokens_of(row) for row in rows]
    prompts = [tuple(prompt) for prompt, *_ in tokens]
    replies = [[len(reply) for reply in rest] for _, *rest in tokens]
    lengths = [len(prompts[i]) + max(replies[i], default=0) for i in range(len(rows))]
    most_tokens = micro_tokens or default_micro_tokens(model)

    order = list(range(len(rows)))
    if max(lengths, default=0) > LONG:
        # The prompt comes first in the key, so that the rows of one prompt stay together.
        order.sort(key=lambda i: (len(prompts[i]), prompts[i], lengths[i]))

    passes: list[list[int]] = []
    held_prompts: set[tuple[int, ...]] = set()  # in the pass that is being filled
    held_tokens = 0
    for i in order:
        added = sum(replies[i])
        if prompts[i] not in held_prompts:
            added += len(prompts[i])
        fits = (
            len(passes) > 0
            and len(passes[-1]) < micro_batch
            and held_tokens + added <= most_tokens
            and not mostly_padding([lengths[j] for j in [*passes[-1], i]])
        )
        if fits:
            passes[-1].append(i)
            held_prompts.add(prompts[i])
            held_tokens += added
        else:
            passes.append([i])
            held_prompts = {prompts[i]}
            held_tokens = len(prompts[i]) + sum(replies[i])
    return [[rows[i] for i in one_pass] for one_pass in passes]


def mostly_padding(lengths: list[int]) -> bool:
    """Would one long row make these rows, padded to its length, more padding than tokens?"""
    longest = max(lengths)
    return longest > LONG and len(lengths) * longest > 2 * sum(lengths)


def default_micro_tokens(model: LM) -> int:
    """The tokens whose activations fill 1 GiB on a CPU, or an eighth of a GPU's memory."""
    # For each token, the backward pass keeps about one input and one output of every matrix.
    numbers = 0
    for name, weight in model.named_parameters():
        if weight.dim() == 2 and "lora_" not in name and model.vocab_size not in weight.shape:
            numbers += sum(weight.shape)
    bytes_a_token = max(numbers, 1) * model.compute_dtype.itemsize
    if model.checkpointing:  # then it keeps only each block's input, and one block whole
        bytes_a_token = max(bytes_a_token // 6, 1)
    elif model.is_lean():
        bytes_a_token = bytes_a_token * 4 // 5  # lean.py keeps a little less than that

    on_cpu = model.device.type == "cpu"
    budget = CPU_ACTIVATIONS if on_cpu else memory_of(model.device) // 8
    return min(max(budget // bytes_a_token, FEWEST_TOKENS), MOST_TOKENS)


def memory_of(device: torch.device) -> int:
    """Bytes in all. What is free at the moment would cut the rows differently from run to run."""
    if device.type == "cuda" and torch.cuda.is_available():
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def decoded_together(model: LM, prompts: Sequence[Ids], max_new_tokens: int) -> list[list[int]]:
    """Which of these prompts to continue in one batch, by their places in `prompts`.

    The cache pads every row to the longest, so a long prompt is kept apart from short ones. And the
    cache must fit its budget even if no row ends before the cap.
    """
    lengths = [len(prompt) for prompt in prompts]
    most_tokens = cache_budget(model) // max(model.cache_bytes_a_token(), 1)

    def fits(batch: list[int]) -> bool:
        held = [lengths[i] for i in batch]
        cached_tokens = len(batch) * (max(held) + max_new_tokens)
        return cached_tokens <= most_tokens and not mostly_padding(held)

    everyone = list(range(len(prompts)))
    if everyone and fits(everyone):
        return [everyone]

    batches: list[list[int]] = []
    for i in sorted(everyone, key=lambda i: (lengths[i], tuple(prompts[i]))):
        if batches and fits([*batches[-1], i]):
            batches[-1].append(i)
        else:
            batches.append([i])
    return batches


def cache_budget(model: LM) -> int:
    """The most bytes of keys and values that the sampler may hold."""
    budget = memory_of(model.device) // 3
    if model.device.type == "cpu":
        # A step reads the weights once and every row's cache. When the cache is several times the
        # weights, more rows in the batch cost memory and save no time.
        weights = sum(weight.nbytes for weight in model.parameters())
        budget = min(budget, max(4 * weights, 64 * MIB))
    return budget
