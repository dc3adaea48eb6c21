"""The path for a model of transformers that cannot take a flat list. Skip this on a first reading.

None of the tested families needs it. It serves what has no hook for its attention (BLOOM, GPT-Neo),
or mixes tokens in a way that flat_layers.py does not know. Such a model reads padded rows, and the
loss reads a prompt once for each of its replies.

Shapes: B rows, T tokens, N reply tokens, D hidden width.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves

from . import sizes
from .messages import require
from .rows import Ids, pad, rectangles


def read(model: Any, prompts: Sequence[Ids], replies: Sequence[Ids]) -> Tensor:
    """`LM.read`, on padded rows: (N, D)."""
    rows = [[*prompt, *reply[:-1]] for prompt, reply in zip(prompts, replies, strict=True)]
    predictors = {}
    for group in rectangles([len(row) for row in rows]):
        ids, _ = pad([rows[i] for i in group], model.device)
        for i, hidden in zip(group, model.read_whole(ids), strict=True):
            predictors[i] = hidden[len(prompts[i]) - 1 : len(rows[i])]
    return torch.cat([predictors[i] for i in range(len(rows))])


class PaddedCache:
    """The sampler's KVCache, on a cache of transformers' own."""

    def __init__(self, model: Any, prompts: list[Ids], max_new_tokens: int) -> None:
        self.model = model
        self.prompts = [tuple(prompt) for prompt in prompts]
        self.room = max(map(len, prompts)) + max_new_tokens

    def prefill(self) -> Tensor:
        self.state = self.empty_state()
        # Pad on the left, so that every prompt ends where its reply begins. Padding takes up no
        # position, or a short prompt would seem to begin in mid-text.
        distinct = {prompt: n for n, prompt in enumerate(dict.fromkeys(self.prompts))}
        backwards, mask = pad([prompt[::-1] for prompt in distinct], self.model.device)
        ids = backwards.flip(1)
        mask = mask.flip(1)
        positions = (mask.cumsum(dim=1) - 1).clamp(min=0)
        self.mask = mask.long()
        hidden = self.read(ids, positions)
        if self.model.is_recordable:  # the mask has its final size too. Causality hides the rest
            self.mask = F.pad(self.mask, (0, self.room - ids.size(1)), value=1)
        self.positions = positions[:, -1:]

        owners = torch.tensor([distinct[prompt] for prompt in self.prompts], device=ids.device)
        self.keep(owners)
        return hidden[owners]

    def empty_state(self) -> Any:
        """Of fixed size, as a CUDA graph needs it. But a few models take only one that grows."""
        caches = require("transformers.cache_utils", "hf")
        if not self.model.is_recordable:
            return caches.DynamicCache(config=self.model.hf.config)
        state = caches.StaticCache(self.model.hf.config, self.room)
        for i, layer in enumerate(state.layers):
            # A layer with a window counts in Python, which a graph cannot replay. A plain one will
            # do, since the mask has the window too.
            if type(layer) is caches.StaticSlidingWindowLayer:
                state.layers[i] = caches.StaticLayer(self.room)
        return state

    def feed(self, tokens: Tensor) -> Tensor:
        if not self.model.is_recordable:
            self.mask = F.pad(self.mask, (0, 1), value=1)
        self.positions += 1
        return self.read(tokens[:, None], self.positions)

    def read(self, ids: Tensor, positions: Tensor) -> Tensor:
        inputs = {"attention_mask": self.mask, "cache": self.state}
        return self.model.run_body(ids, positions, self.room - 1, **inputs)[:, -1]

    def keep(self, rows: Tensor) -> None:
        self.state.reorder_cache(rows)
        self.mask = self.mask[rows]
        self.positions = self.positions[rows]

    def parts(self) -> list[tuple[int, float]]:
        """As KVCache's, for a cache of one row."""
        # All prompts are read in one pass, so count what a block makes of each token as well.
        blocks = self.model.config["num_hidden_layers"]
        parts = [(int(sizes.cost_of(self.model).token / blocks), math.inf)]
        for layer in self.state.layers:
            for name, value in vars(layer).items():
                held = sum(x.nbytes for x in tree_leaves(value) if isinstance(x, Tensor))
                is_by_token = name in ("keys", "values")
                parts.append((held // self.mask.size(1), math.inf) if is_by_token else (held, 1))
        return parts
