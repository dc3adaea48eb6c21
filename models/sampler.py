"""Sampling from a language model: a KV cache, and one CUDA graph for each decoding step.

The plain sampler runs the model on the whole text so far, draws a token, and starts again. But the
keys and values of earlier tokens never change. So keep them, in a "KV cache", and there are two
phases:

    prefill    read the prompts, each once, and put their keys and values in the cache
    decode     feed in one token for each row, and draw the next

A decoding step is a thousand small operations, and a GPU does each faster than Python can launch
it. A CUDA graph records the launches once, and replays them all with one call. It replays nothing
else, so a step must obey two rules: write only into tensors that exist already, and never ask the
device for a value. That is why even the count of steps, t, is a tensor.

Read `generate`, then `decode`. Shapes: B rows, D hidden width, V vocabulary, H query heads,
K key/value heads, E head width.
"""

import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import lora
from .decoder import LM, Decoder, RMSNorm, head_sizes
from .rows import (
    Ids,
    Rows,
    compiled,
    flash,
    has_flash,
    joined,
    micro_batches,
    rectangles,
    spare_memory,
)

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


@torch.inference_mode()
def generate(
    model: LM,
    tokenizer: Any,  # it needs only `eos_ids`, the tokens that end a reply, and `decode(ids)`
    prompts: Sequence[Ids],
    rngs: Sequence[np.random.Generator],  # one for each row, so no row depends on its batch
    max_new_tokens: int,
    **options: Any,  # temperature, top_p, noise and tools: see `decode`
) -> list[Completion]:
    """Continue each prompt, until an end token or the length cap."""
    model = sampling_copy(model)
    # The cache has a key and a value for each token in each layer. It may fill a third of memory.
    _, K, E = head_sizes(model.config)
    bytes_a_token = 2 * model.config["num_hidden_layers"] * K * E * model.compute_dtype.itemsize
    most_tokens = spare_memory(model.device) // 3 // bytes_a_token

    # Usually all rows make one batch. A very long prompt goes apart, to spare the rest padding.
    completions: dict[int, Completion] = {}
    for batch in rectangles([len(prompt) + max_new_tokens for prompt in prompts], most_tokens):
        own = [prompts[i] for i in batch]
        drawn = decode(model, tokenizer, own, [rngs[i] for i in batch], max_new_tokens, **options)
        completions.update(zip(batch, drawn, strict=True))
    return [completions[i] for i in range(len(prompts))]


def decode(
    model: Any,
    tokenizer: Any,
    prompts: list[Ids],
    rngs: list[np.random.Generator],
    max_new_tokens: int,
    temperature: float = 1.0,  # 0 is greedy
    top_p: float = 1.0,
    noise: float = 0.0,  # the std of a random offset that a row adds to its logits throughout
    tools: Any = None,  # makes a row's session, through which it can call tools
) -> list[Completion]:
    """The decoding loop: one token for every row at a time."""
    B = len(prompts)
    device = model.device
    cache = (KVCache if model.is_flat else model.own_cache)(model, prompts, max_new_tokens)
    sessions: Any = [tools() if tools else None for _ in prompts]

    # All the tensors that a step reads and writes.
    offsets = torch.zeros(B, 1, device=device)
    if noise:
        normal = [rng.standard_normal((1, model.vocab_size), np.float32) for rng in rngs]
        offsets = noise * joined(normal, device)
    seeds = torch.tensor([rng.integers(1 << 32) for rng in rngs], device=device)
    end_ids = torch.tensor(tokenizer.eos_ids, device=device)
    forced = torch.full_like(seeds, FREE)
    live = torch.arange(B, device=device)  # the rows that are still in the cache
    t = live.new_zeros(1)
    ids = torch.full((B, max_new_tokens), FREE, device=device)  # filled in a column at a time
    logprobs, entropies = torch.zeros(2, B, max_new_tokens, device=device)
    pick = compiled(choose, model.compiles)

    def write_next(hidden: Tensor) -> None:
        logits = model.head(hidden) + offsets[live]  # which also makes them float32
        drawn = pick(logits, forced[live], seeds[live], t, temperature, top_p)
        ids[live, t], logprobs[live, t], entropies[live, t] = drawn
        t.add_(1)

    def step() -> None:
        write_next(cache.feed(ids[live, t - 1]))

    write_next(cache.prefill())
    replay = None
    for written in range(1, max_new_tokens + 1):
        # 1. A row's session sees each token, and calls a tool if it is time to. The tool's result
        # is then fed in, a token a step, in place of the row's own draws.
        if tools:
            latest = zip(sessions, ids[:, written - 1].tolist(), strict=True)
            forced.copy_(torch.tensor([session.next(token) for session, token in latest]))

        # 2. Stop at the cap, or when every row has ended. Dropping the rows that have ended copies
        # the cache and needs a new graph, so wait for a third of them. Until then they go on
        # drawing tokens that nobody reads.
        if written == max_new_tokens:
            break
        if ids.is_cpu or written % TOKENS_PER_LOOK == 0:
            ended = torch.isin(ids[live, :written], end_ids).any(dim=1)
            going = (~ended).nonzero()[:, 0]
            if not len(going):
                break
            if len(going) <= len(live) * 2 / 3:
                cache.keep(going)
                live = live[going]
                replay = None

        # 3. One step. With new shapes it runs as written, which compiles it, and is then recorded.
        if replay:
            replay()
        else:
            step()
            replay = record(step) if ids.is_cuda and model.compiles and model.recordable else step

    rows = zip(prompts, ids.tolist(), logprobs.tolist(), entropies.tolist(), sessions, strict=True)
    return [completion(tokenizer, *row) for row in rows]


latest_graph: list[Any] = []  # a new graph takes over its memory; else each would take more


def record(step: Callable[[], None]) -> Callable[[], None]:
    """A function that launches what `step` does. Recording launches nothing."""
    graph = torch.cuda.CUDAGraph()
    pool = latest_graph[0].pool() if latest_graph else None
    # "thread_local" lets other threads, such as NCCL's, go on using the GPU meanwhile.
    with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
        step()
    latest_graph[:] = [graph]
    return graph.replay


def completion(
    tokenizer: Any,
    prompt: Ids,
    ids: list[int],
    logprobs: list[float],
    entropies: list[float],
    session: Any = None,
) -> Completion:
    """One row of the results, up to its first end token."""
    ends = [t for t, token in enumerate(ids) if token in tokenizer.eos_ids]
    finished = bool(ends)
    if finished:
        ids = ids[: ends[0] + 1]  # the end token stays: the loss must teach the model to stop
    text = tokenizer.decode(ids[:-1] if finished else ids)  # but a reward should not see it

    sampled = session.sampled[: len(ids)] if session else [True] * len(ids)
    calls = session.calls if session else []
    entropy = statistics.fmean(itertools.compress(entropies, sampled))
    return Completion(ids, logprobs[: len(ids)], sampled, text, finished, entropy, calls, prompt)


# --------------------------------------------------------------------------------------------------
# The KV cache


class KVCache:
    """Each row has `room` places for keys and values, of which it has filled the first few."""

    def __init__(self, model: LM, prompts: list[Ids], max_new_tokens: int) -> None:
        self.model = model
        self.prompts = prompts
        lengths = list(map(len, prompts))
        self.room = max(lengths) + max_new_tokens
        self.layers: dict[int, Tensor] = {}  # keys and values: (2, K, B, room, E)
        self.lengths = torch.tensor(lengths, device=model.device).int()

    def write(self, layer: int, places: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Returns the layer's cache as a flat list of places: (2, B * room, K, E)."""
        flat = self.layers[layer].flatten(2, 3).transpose(1, 2)
        return flat.index_copy_(1, places, torch.stack([k, v]))

    def prefill(self) -> Tensor:
        """Read the prompts. Returns the hidden state at the end of each: (B, D)."""
        batches = micro_batches(self.model, {b: [p] for b, p in enumerate(self.prompts)})
        return torch.cat([self.read_prompts(batch) for batch in batches])

    def read_prompts(self, batch: list[int]) -> Tensor:
        device = self.model.device
        prompts = [tuple(self.prompts[b]) for b in batch]
        rows = Rows(prompts, [[0]] * len(batch), device)  # a reply's only token is never fed in
        # A prompt is read once, and its keys and values are copied to each of its rows.
        sources = joined([rows.prompt_places[prompt] for prompt in prompts], device)
        own_places = [b * self.room + np.arange(len(self.prompts[b])) for b in batch]
        places = joined(own_places, device)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            if layer not in self.layers:
                _, K, E = k.shape
                self.layers[layer] = k.new_zeros(2, K, len(self.prompts), self.room, E)
            self.write(layer, places, k[sources], v[sources])
            return rows.attend(layer, q, k, v)

        return self.model(rows.ids, rows.positions, attend, rows.predictors)

    def feed(self, tokens: Tensor) -> Tensor:
        """Read one more token for each row: (B,) -> (B, D)."""
        B = len(tokens)
        self.lengths += 1
        positions = self.lengths - 1
        q_starts = torch.arange(B + 1, device=tokens.device).int()
        k_starts = q_starts * self.room
        places = (k_starts[:-1] + positions).long()

        # Without FlashAttention, a mask hides the empty places. Only a CPU may look how many of
        # them are empty in every row.
        seen = int(self.lengths.max()) if tokens.is_cpu else self.room
        is_filled = torch.arange(seen, device=tokens.device) < self.lengths.view(B, 1, 1)
        mask = is_filled.log()  # 0, or -inf

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            keys, values = self.write(layer, places, k, v)
            if has_flash(q):
                return flash(q, keys, values, q_starts, k_starts, 1, self.room, self.lengths)

            keys, values = self.layers[layer][..., :seen, :]  # (K, B, seen, E)
            # The heads that share a key act as its queries: (K, B, H / K, E).
            grouped = q.unflatten(1, (k.size(1), -1)).transpose(0, 1)
            scores = (grouped / q.size(2) ** 0.5) @ keys.mT
            shares = scores.add_(mask).softmax(dim=-1)
            return (shares @ values).transpose(0, 1).flatten(1, 2)

        return self.model(tokens, positions, attend, q_starts[:-1])

    def keep(self, rows: Tensor) -> None:
        """Go on with these rows alone. Copying a layer at a time never needs two whole caches."""
        for layer in self.layers:
            self.layers[layer] = self.layers[layer].index_select(2, rows)
        self.lengths = self.lengths[rows]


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


def choose(
    logits: Tensor,  # (B, V)
    forced: Tensor,  # (B,) a token that must come next, or FREE
    seeds: Tensor,  # (B,)
    t: Tensor,  # (1,) how many tokens each row has written
    temperature: float,
    top_p: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's next token, its log-probability, and the entropy of the choice: (B,) each."""
    logp = (logits / (temperature or 1)).log_softmax(dim=-1)
    probs = logp.exp()
    entropy = -(probs * logp).nansum(dim=-1)
    if top_p < 1:
        probs = keep_likeliest(probs, top_p)
    tokens = race(probs, seeds, t) if temperature > 0 else logp.argmax(dim=-1)
    tokens = tokens.where(forced == FREE, forced)
    return tokens, logp.gather(1, tokens[:, None])[:, 0], entropy


def race(probs: Tensor, seeds: Tensor, t: Tensor) -> Tensor:
    B, V = probs.shape
    size = math.ceil(V**0.5)
    between, within = clocks(seeds, t, size).unbind(1)
    blocks = F.pad(probs, (0, size * size - V)).view(B, size, size)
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


# --------------------------------------------------------------------------------------------------
# The sampling copy. A decoding step has little arithmetic, so what the loss never notices takes
# most of its time: casting float32 weights for every token, and launching many small products.


def sampling_copy(model: LM) -> LM:
    """The same policy, with its weights cast once, and four products a block instead of seven."""
    # Only a plain decoder gets one. FSDP makes a subclass of it, which is short of memory already.
    if type(model) is not Decoder:
        return model
    dtype = model.compute_dtype
    weights = sum(map(torch.numel, model.model.layers.parameters()))
    if weights * dtype.itemsize > spare_memory(model.device) * 2 / 3:
        return model  # there is no room, and so large a model has large products as it is

    with torch.device("meta"):  # only shapes: all that it uses comes from `model`
        twin: Any = Decoder(model.config)
    twin.compute_dtype = dtype
    twin.compiles = model.compiles
    for name, layer in model.named_modules():
        if isinstance(layer, RMSNorm | nn.Embedding):
            twin.get_submodule(name).weight = layer.weight
    for own, block in zip(twin.model.layers, model.model.layers, strict=True):
        attention = block.self_attn
        qkv = [attention.q_proj, attention.k_proj, attention.v_proj]
        own.self_attn.project = Joined(qkv, dtype).apart
        own.self_attn.o_proj = Joined([attention.o_proj], dtype)
        own.mlp.project = Joined([block.mlp.gate_proj, block.mlp.up_proj], dtype).apart
        own.mlp.down_proj = Joined([block.mlp.down_proj], dtype)
    twin.lm_head = Joined([model.lm_head], dtype)
    return twin


class Joined(nn.Module):
    """Linear layers that read the same input, as one product. Their outputs lie side by side."""

    def __init__(self, layers: list[Any], dtype: torch.dtype) -> None:
        super().__init__()
        bases = [getattr(layer, "base", layer) for layer in layers]  # under any adapter
        self.widths = [base.out_features for base in bases]
        self.product = bases[0].stacked([base.weight for base in bases], dtype)
        self.bias = None
        if bases[0].bias is not None:
            self.bias = torch.cat([base.bias for base in bases]).to(dtype)

        # An adapter stays apart: merged into 16-bit weights, it would be rounded away. The As all
        # read the input, so they join too. Each B must write to its own layer's outputs only.
        each_a, each_b = zip(*map(lora.factors, layers), strict=True)
        self.a = torch.cat(each_a, dim=1).to(dtype)  # (inputs, all ranks)
        self.b = torch.block_diag(*each_b).to(dtype)  # (all ranks, all outputs)

    def forward(self, x: Tensor) -> Tensor:
        y = self.product(x)
        if self.bias is not None:
            y += self.bias
        return y.addmm_(x @ self.a, self.b) if len(self.b) else y

    def apart(self, x: Tensor) -> Sequence[Tensor]:
        return self(x).split(self.widths, dim=1)
