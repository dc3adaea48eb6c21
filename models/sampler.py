"""Sampling from a language model: a KV cache, and one CUDA graph for each decoding step.

The plain sampler runs the model on the whole text so far, draws a token, and starts again. But the
keys and values of earlier tokens never change. So keep them, in a "KV cache", and there are two
phases:

    prefill    read the prompts, each once, and put their keys and values in the cache
    decode     feed in one token for each row, and draw the next

On a GPU a decoding step is recorded once and then replayed, so it must obey the two rules of
fast_path.py. That is why even the count of steps, t, is a tensor.

Read `generate`, then `decode`. Shapes: B rows, D hidden width, V vocabulary.
"""

import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from . import fast_path, memory, sizes
from .decoder import LM
from .fast_path import compiled, switches
from .rows import Ids, joined, rectangles
from .sampling_copy import sampling_copy

FREE = -1  # in place of a token that a tool has written: the model may choose
TOKENS_PER_LOOK = 16  # asking a GPU which rows have ended makes us wait for it, so ask seldom


@dataclass
class Completion:
    """What the model wrote after one prompt."""

    # The loss reads these ids, end token included. `text` might encode to other ids.
    ids: list[int]
    logprobs: list[float]  # of each token, after temperature and noise but before the top_p cut
    sampled: list[bool]  # False where a tool or an environment wrote the token
    text: str  # what the rewards read
    finished: bool  # it ended by itself, before the length cap
    entropy: float = 0.0  # in nats, averaged over the sampled tokens
    tool_calls: Sequence[Sequence[str]] = ()  # (tool, input, result)
    prompt: Ids = ()  # the ids that it continues
    server: str = ""  # the URL of the server that sampled it, if one did


class Request(NamedTuple):
    """One row to sample, with all of its randomness, so that a second attempt draws the same."""

    prompt: Ids
    offsets: np.ndarray | None  # (1, V) what it adds to its logits
    seed: int


@torch.inference_mode()
def generate(
    model: LM,
    tokenizer: Any,  # it needs only `eos_ids`, the tokens that end a reply, and `decode(ids)`
    prompts: Sequence[Ids],
    rngs: Sequence[np.random.Generator],  # one for each row, so no row depends on its batch
    max_new_tokens: int,
    temperature: float = 1.0,  # 0 is greedy
    top_p: float = 1.0,
    noise: float = 0.0,  # the std of a random offset that a row adds to its logits throughout
    tools: Any = None,  # makes a row's session, through which it can call tools
) -> list[Completion]:
    """Continue each prompt, until an end token or the length cap."""
    requests = []
    for prompt, rng in zip(prompts, rngs, strict=True):
        offsets = noise * rng.standard_normal((1, model.vocab_size), np.float32) if noise else None
        requests.append(Request(prompt, offsets, int(rng.integers(1 << 32))))
    lengths = [len(prompt) + max_new_tokens for prompt in prompts]
    measure(model)
    policy = sampling_copy(model)

    completions: dict[int, Completion] = {}
    while len(completions) < len(prompts):
        waiting = [i for i in range(len(prompts)) if i not in completions]
        batch = next_batch(model, {i: lengths[i] for i in waiting})
        own = [requests[i] for i in batch]
        start = partial(Decoding, policy, own, max_new_tokens, temperature, top_p)
        try:
            if model not in switches.checked and max_new_tokens >= CHECKED_TOKENS:
                check_fast_path(model, start)
            completions.update(zip(batch, decode(start(), tokenizer, tools), strict=True))
            continue
        except Exception as error:
            if not memory.is_out_of_memory(error):
                raise
        if len(batch) == 1 and policy is not model:
            policy = model  # the copy's memory is all that is left to give up
        else:
            sizes.halve_cache(model, len(batch), lengths[batch[-1]])
        del start
        switches.latest_graph = None
        memory.release(model.device)
    return [completions[i] for i in range(len(prompts))]


def measure(model: LM) -> None:
    """Find out, once, what a token takes in the prefill and what a row takes in the cache."""
    sizes.cost_of(model)
    if not model.sizes.cache_parts:
        cache = model.new_cache([[0]], 1)
        cache.prefill()
        logits = (4 * 4 * model.vocab_size, 1)  # `choose` holds about four copies, in float32
        model.sizes.cache_parts = [*cache.parts(), logits]


def next_batch(model: LM, lengths: dict[int, int]) -> list[int]:
    """Usually all rows make one batch. A very long one goes apart, to spare the rest padding."""
    budget = sizes.cache_budget(model)
    batches = rectangles(
        list(lengths.values()), fits=lambda *size: sizes.cache_bytes(model, *size) <= budget
    )
    numbers = list(lengths)
    return [numbers[n] for n in batches[0]]


class Decoding:
    """A batch of rows that are being written, and all the tensors that a step reads and writes."""

    def __init__(
        self, model: LM, rows: list[Request], max_new_tokens: int, temperature: float, top_p: float
    ) -> None:
        B = len(rows)
        device = model.device
        self.model = model
        self.prompts = [row.prompt for row in rows]
        self.temperature = temperature
        self.top_p = top_p
        self.cache = model.new_cache(self.prompts, max_new_tokens)
        self.offsets = None
        if rows[0].offsets is not None:
            self.offsets = joined([row.offsets for row in rows], device)
        self.seeds = torch.tensor([row.seed for row in rows], device=device)
        self.forced = torch.full_like(self.seeds, FREE)
        self.live = torch.arange(B, device=device)  # the rows that are still in the cache
        self.t = self.live.new_zeros(1)  # how many tokens each row has written
        # These three are filled in a column at a time.
        self.ids = torch.full((B, max_new_tokens), FREE, device=device)
        self.logprobs, self.entropies = torch.zeros(2, B, max_new_tokens, device=device)

    @property
    def records(self) -> bool:
        is_worth_it = self.ids.size(1) >= CHECKED_TOKENS
        return switches.records and self.ids.is_cuda and is_worth_it and self.model.is_recordable

    def prefill(self) -> None:
        self.write_next(self.cache.prefill())

    def step(self) -> None:
        self.write_next(self.cache.feed(self.ids[self.live, self.t - 1]))

    def write_next(self, hidden: Tensor) -> None:
        live = self.live
        t = self.t
        logits = self.model.head(hidden)
        if self.offsets is not None:
            logits = logits + self.offsets[live]
        drawn = choose(logits, self.forced[live], self.seeds[live], t, self.temperature, self.top_p)
        self.ids[live, t], self.logprobs[live, t], self.entropies[live, t] = drawn
        t.add_(1)

    def keep(self, rows: Tensor) -> None:
        self.cache.keep(rows)
        self.live = self.live[rows]


def decode(batch: Decoding, tokenizer: Any, tools: Any) -> list[Completion]:
    """The decoding loop: one token for every row at a time."""
    ids = batch.ids
    max_new_tokens = ids.size(1)
    end_ids = torch.tensor(tokenizer.eos_ids, device=ids.device)
    sessions: Any = [tools() if tools else None for _ in batch.prompts]

    batch.prefill()
    replay = None
    for written in range(1, max_new_tokens + 1):
        # 1. A row's session sees each token, and calls a tool if it is time to. The tool's result
        # is then fed in, a token a step, in place of the row's own draws.
        if tools:
            latest = zip(sessions, ids[:, written - 1].tolist(), strict=True)
            batch.forced.copy_(torch.tensor([session.next(token) for session, token in latest]))

        # 2. Stop at the cap, or when every row has ended. Dropping the rows that have ended copies
        # the cache and needs a new graph, so wait for a third of them. Until then they go on
        # drawing tokens that nobody reads.
        if written == max_new_tokens:
            break
        if ids.is_cpu or written % TOKENS_PER_LOOK == 0:
            ended = torch.isin(ids[batch.live, :written], end_ids).any(dim=1)
            going = (~ended).nonzero()[:, 0]
            if not len(going):
                break
            if len(going) <= len(batch.live) * 2 / 3:
                batch.keep(going)
                replay = None

        # 3. One step. With new shapes it runs as written, which compiles it, and is then recorded.
        if replay:
            replay()
        else:
            batch.step()
            replay = recorded(batch) if batch.records else batch.step

    columns = (ids.tolist(), batch.logprobs.tolist(), batch.entropies.tolist(), sessions)
    return [completion(tokenizer, *row) for row in zip(batch.prompts, *columns, strict=True)]


def recorded(batch: Decoding) -> Callable[[], None]:
    """The step as a CUDA graph, or as it is if that fails."""
    try:
        return fast_path.record(batch.step)
    except Exception as error:
        if memory.is_out_of_memory(error):
            raise
        fast_path.stop_recording(error)
        return batch.step


def completion(
    tokenizer: Any,
    prompt: Ids,
    ids: list[int],
    logprobs: list[float],
    entropies: list[float],
    session: Any = None,
) -> Completion:
    """One row of the results, up to its first end token."""
    end_ids = set(tokenizer.eos_ids)
    ends = [t for t, token in enumerate(ids) if token in end_ids]
    finished = bool(ends)
    if finished:
        ids = ids[: ends[0] + 1]  # the end token stays: the loss must teach the model to stop
    text = tokenizer.decode(ids[:-1] if finished else ids)  # but a reward should not see it

    sampled = session.sampled[: len(ids)] if session else [True] * len(ids)
    calls = session.calls if session else []
    entropy = statistics.fmean(itertools.compress(entropies, sampled))
    return Completion(ids, logprobs[: len(ids)], sampled, text, finished, entropy, calls, prompt)


# --------------------------------------------------------------------------------------------------
# The check. A graph or a compiled kernel that is wrong raises no error, and just samples from
# another policy. So a run writes the first few tokens of its first batch both ways, and compares.

# One from the prefill, two from steps that run as written, and two from a graph. It takes a second
# replay to show what a graph has frozen, such as a count that was kept in Python.
CHECKED_TOKENS = 5
# The mean gap in log p that rounding can explain, by the dtype of the products.
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}


def check_fast_path(model: LM, start: Callable[[], Decoding]) -> None:
    """Switch off whatever does not give the eager step's results."""
    fast = start()
    if not (switches.compiles or fast.records):
        return
    with fast_path.using(compiles=False, records=False):
        eager = start()
        hidden = eager.cache.prefill()
        eager.write_next(hidden)
        for _ in range(CHECKED_TOKENS - 1):
            eager.step()
    del eager.cache  # there may be room for only one

    def write(t: int, step: Callable[[], None]) -> None:
        fast.forced.copy_(eager.ids[:, t])  # or rounding could tip a draw, and the rows would part
        step()

    write(0, fast.prefill)
    write(1, fast.step)
    replay = fast.step
    if fast.records:
        try:
            with fast_path.forbidding_syncs():
                write(2, fast.step)
            replay = fast_path.record(fast.step)
            write(3, replay)
        except Exception as error:
            if memory.is_out_of_memory(error):
                raise
            return fast_path.stop_recording(error)
    else:
        write(2, replay)
        write(3, replay)
    write(4, replay)

    gaps = (fast.logprobs - eager.logprobs).abs() + (fast.entropies - eager.entropies).abs()
    gap = gaps[:, :CHECKED_TOKENS].mean(dim=0).max().item()  # at the worst of the steps
    gap *= min(fast.temperature or 1, 1)  # a low temperature magnifies rounding
    if not (gap <= TOLERANCE[model.compute_dtype] and torch.equal(fast.ids, eager.ids)):
        fast_path.stop_both(f"the fast decoding step differs from the eager one by {gap:.2g} nats")
    elif not draws_alike(fast, fast.model.head(hidden)):
        fast_path.stop_both("the compiled sampler draws other tokens than the eager one")
    else:
        switches.checked.add(model)


def draws_alike(batch: Decoding, logits: Tensor) -> bool:
    """Forced tokens leave the draw itself unchecked. From the same logits, it is nearly exact."""
    free = torch.full_like(batch.forced, FREE)
    inputs = (logits, free, batch.seeds, batch.t, batch.temperature, batch.top_p)
    fast, _, _ = choose(*inputs)
    with fast_path.using(compiles=False, records=False):
        eager, _, _ = choose(*inputs)
    return bool((fast == eager).float().mean() > 0.5)


# --------------------------------------------------------------------------------------------------
# From logits to tokens. It is torch.multinomial, but a row's draw never depends on its batch.
#
# The plain version is a race. Each token gets a "clock", an exponential random number, and finishes
# at time clock / p. A token comes first with probability p, so this is an exact draw:
#
#     token = (probs / clocks).argmax()
#
# A rounding error in p hardly ever changes the winner. One race needs V clocks. Two need only
# 2 sqrt(V): a race of blocks of tokens, and then one within the block that won.


@compiled
def choose(
    logits: Tensor,  # (B, V)
    forced: Tensor,  # (B,) a token that must come next, or FREE
    seeds: Tensor,  # (B,)
    t: Tensor,  # (1,) how many tokens each row has written
    temperature: float,
    top_p: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's next token, its log-probability, and the entropy of the choice: (B,) each."""
    # A softmax, taken a block at a time. The race needs the blocks' sums anyway. And compiled, this
    # only reads the logits, where a softmax of whole rows would write them out again in float32.
    V = logits.size(1)
    size = math.ceil(V**0.5)
    padded = F.pad(logits, (0, size * size - V), value=-math.inf).unflatten(1, (size, size))
    top = padded.amax(dim=2).amax(dim=1).view(-1, 1, 1)
    scores = (padded.float() - top) / (temperature or 1)  # (B, blocks, size), all 0 or less
    weights = scores.exp()  # p = weight / total
    total = weights.sum(dim=2).sum(dim=1)
    # The entropy is the mean of -log p = log total - score. Padding gives 0 * inf, which is NaN.
    entropy = total.log() - (weights * scores).nansum(dim=2).sum(dim=1) / total

    if temperature == 0:
        tokens = logits.argmax(dim=1)
    elif top_p < 1:
        kept = keep_likeliest(weights.flatten(1) / total[:, None], top_p)
        tokens = race(kept.view_as(weights), seeds, t)
    else:
        tokens = race(weights, seeds, t)
    tokens = tokens.where(forced == FREE, forced)
    return tokens, scores.flatten(1).gather(1, tokens[:, None])[:, 0] - total.log(), entropy


def race(blocks: Tensor, seeds: Tensor, t: Tensor) -> Tensor:
    """Draw in proportion to the weights in `blocks`: (B, size, size) -> (B,)."""
    B, size, _ = blocks.shape
    between, within = clocks(seeds, t, size).unbind(1)
    block = (blocks.sum(dim=-1) / between).argmax(dim=-1)  # (B,)
    in_block = blocks.take_along_dim(block.view(B, 1, 1), dim=1)[:, 0]  # (B, size)
    return block * size + (in_block / within).argmax(dim=-1)


def keep_likeliest(probs: Tensor, top_p: float) -> Tensor:
    """Keep the likeliest tokens until they hold `top_p` of the probability. The rest get 0."""
    ordered, order = probs.sort(dim=-1, descending=True)
    mass_before = ordered.cumsum(dim=-1) - ordered
    kept = ordered.where(mass_before < top_p, 0.0)
    return probs.scatter(1, order, kept)  # back in the vocabulary's order


def clocks(seeds: Tensor, t: Tensor, size: int) -> Tensor:
    """Exponential random numbers, (B, 2, size). Each is a hash of (its row's seed, t, its place).

    A generator has a state, which a graph could not advance and a batch would have to share.
    """
    places = torch.arange(1, 2 * size + 1, device=seeds.device).view(2, size)
    bits = scramble(scramble(seeds ^ scramble(t)).view(-1, 1, 1) ^ scramble(places))
    uniform = ((bits >> 9) + 0.5) / (1 << 23)  # float32 holds this exactly, so it is never 0 or 1
    return -uniform.log()


def scramble(x: Tensor) -> Tensor:
    """A hash of 32-bit numbers: each bit of x flips about half of the result's."""
    for _ in range(2):
        x = ((x ^ (x >> 16)) * 0x45D9F3B) & 0xFFFFFFFF
    return x ^ (x >> 16)
