"""The KV cache: what the sampler keeps of each row, so that it need feed in only the newest token.

Attention keeps a key and a value for every token. A layer with a sliding window keeps only the
window, as a ring: token p goes to place p % window, over the token that has just slid out. Their
order does not matter, since a key carries its own position. A layer with a state keeps that.

Every tensor has its final size from the start, and is written in place. So a step can be recorded
as a CUDA graph: see fast_path.py.

Shapes: B rows, D hidden width, H query heads, K key/value heads, E head width.
"""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .attention import PLAIN, Variant, flash, has_flash, shares
from .rows import Ids, PackedBatch, Recurrence, State, joined, select
from .sizes import micro_batches


class KVCache:
    """Each row has `room` places for keys and values, of which it has filled the first few."""

    def __init__(self, model: Any, prompts: list[Ids], max_new_tokens: int) -> None:
        self.model = model
        self.prompts = list(map(tuple, prompts))
        lengths = list(map(len, prompts))
        self.room = max(lengths) + max_new_tokens
        self.lengths = torch.tensor(lengths, device=model.device).int()
        # Each layer adds itself when it first runs.
        self.layers: dict[int, Tensor] = {}  # keys and values: (2, K, B, the layer's room, E)
        self.windows: dict[int, int | None] = {}
        self.states: dict[int, State] = {}

    def prefill(self) -> Tensor:
        """Read the prompts. Returns the hidden state at the end of each: (B, D)."""
        batches = micro_batches(self.model, {b: [p] for b, p in enumerate(self.prompts)})
        return torch.cat([self.model(Prefill(self, batch)) for batch in batches])

    def feed(self, tokens: Tensor) -> Tensor:
        """Read one more token for each row: (B,) -> (B, D)."""
        self.lengths += 1
        return self.model(Step(self, tokens))

    def write(self, layer: int, places: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Returns the layer's cache as a flat list of places: (2, B * the layer's room, K, E)."""
        flat = self.layers[layer].flatten(2, 3).transpose(1, 2)
        return flat.index_copy_(1, places, torch.stack([k, v]))

    def keep(self, rows: Tensor) -> None:
        """Go on with these rows alone. Copying a layer at a time never needs two whole caches."""
        for layer in self.layers:
            self.layers[layer] = self.layers[layer].index_select(2, rows)
        for layer in self.states:
            self.states[layer] = select(self.states[layer], rows)
        self.lengths = self.lengths[rows]

    def parts(self) -> list[tuple[int, float]]:
        """What a row takes, as (bytes for each token, the most tokens that are kept)."""
        parts = []
        for layer, cache in self.layers.items():
            parts.append((cache[:, :, 0, 0].nbytes, self.windows[layer] or np.inf))
        for state in self.states.values():
            parts += [(tensor[0].nbytes, 1) for tensor in state.values()]
        return parts


class Prefill(PackedBatch):
    """Some of the prompts. Each is read once, and what it leaves is copied to each of its rows."""

    def __init__(self, cache: KVCache, batch: list[int]) -> None:
        self.cache = cache
        self.prompts = {b: cache.prompts[b] for b in batch}
        replies = [[0]] * len(batch)  # a reply's only token is never fed in
        super().__init__(list(self.prompts.values()), replies, cache.model.device)
        self.copies: dict[int, tuple[Tensor, Tensor]] = {}  # by a layer's room

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, variant: Variant = PLAIN
    ) -> Tensor:
        cache = self.cache
        room = min(variant.window or cache.room, cache.room)
        if layer not in cache.layers:
            _, K, E = k.shape
            cache.layers[layer] = k.new_zeros(2, K, len(cache.prompts), room, E)
            cache.windows[layer] = variant.window
        if room not in self.copies:
            self.copies[room] = self.copies_into(room)
        sources, places = self.copies[room]
        cache.write(layer, places, k[sources], v[sources])
        return super().attend(layer, q, k, v, variant)

    def copies_into(self, room: int) -> tuple[Tensor, Tensor]:
        """Each row's last `room` tokens: where they are in the list, and where they go."""
        sources = []
        places = []
        for b, prompt in self.prompts.items():
            positions = np.arange(len(prompt))[-room:]
            sources.append(self.prompt_places[prompt][positions])
            places.append(b * room + positions % room)
        return joined(sources, self.ids.device), joined(places, self.ids.device)

    def scan(self, layer: int, recurrence: Recurrence, x: Tensor) -> Tensor:
        y, after_prompts = self.in_rectangles.scan(recurrence, x)
        rows, owners = self.rows_and_owners
        states = self.cache.states.setdefault(layer, {})
        for name, tensor in select(after_prompts, owners).items():
            if name not in states:
                states[name] = tensor.new_zeros(len(self.cache.prompts), *tensor.shape[1:])
            states[name].index_copy_(0, rows, tensor)
        return y

    @functools.cached_property
    def rows_and_owners(self) -> Tensor:
        owners = [self.in_rectangles.order[prompt] for prompt in self.prompts.values()]
        return torch.tensor([list(self.prompts), owners], device=self.ids.device)


class Step:
    """One new token for each row."""

    predictors = None

    def __init__(self, cache: KVCache, tokens: Tensor) -> None:
        self.cache = cache
        self.ids = tokens
        self.positions = cache.lengths - 1
        self.longest = cache.room - 1  # the last token is drawn, but never fed in
        rooms = {layer.size(3) for layer in cache.layers.values()}
        self.rings = {room: Ring(cache.lengths, room) for room in rooms}

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, variant: Variant = PLAIN
    ) -> Tensor:
        ring = self.rings[self.cache.layers[layer].size(3)]
        keys, values = self.cache.write(layer, ring.places, k, v)
        variant = variant._replace(window=None)  # the ring holds nothing else
        if has_flash(q, variant):
            sizes = (ring.q_starts, ring.k_starts, 1, ring.room)
            return flash(q, keys, values, *sizes, variant, ring.filled)

        keys, values = self.cache.layers[layer][..., : ring.mask.size(2), :]  # (K, B, places, E)
        # The heads that share a key act as its queries: (K, B, H / K, E).
        K = k.size(1)
        grouped = q.unflatten(1, (K, -1)).transpose(0, 1)
        y = shares(grouped, keys, ring.mask, variant, heads=(K, 1, -1)) @ values
        return y.transpose(0, 1).flatten(1, 2)

    def scan(self, layer: int, recurrence: Recurrence, x: Tensor) -> Tensor:
        state = self.cache.states[layer]
        y, new_state = recurrence(x[:, None], None, state)
        for name, tensor in new_state.items():
            state[name].copy_(tensor)
        return y[:, 0]


class Ring:
    """Where this step writes and reads, in the layers that have `room` places for each row."""

    def __init__(self, lengths: Tensor, room: int) -> None:
        self.room = room
        self.q_starts = torch.arange(len(lengths) + 1, dtype=torch.int32, device=lengths.device)
        self.k_starts = self.q_starts * room
        self.places = (self.k_starts[:-1] + (lengths - 1) % room).long()  # of the new tokens
        self.filled = lengths.clamp(max=room)

    @functools.cached_property
    def mask(self) -> Tensor:
        """Without FlashAttention, this hides the empty places: (B, 1, places) of 0 or -inf."""
        # Only a CPU may look how many of them are empty in every row.
        places = int(self.filled.max()) if self.filled.is_cpu else self.room
        is_filled = torch.arange(places, device=self.filled.device) < self.filled.view(-1, 1, 1)
        return is_filled.log()
