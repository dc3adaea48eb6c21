"""The plain path, for a model that cannot take a flat list of tokens. Skip this on a first reading.

A sliding window, a cap on the scores, attention sinks and layers with a state (Mamba, linear
attention, an LSTM) all need each row by itself, from its start. So such a model reads padded rows,
and the loss reads a prompt once for each of its replies.

Shapes: B rows, T tokens, N reply tokens, D hidden width.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from plainloop.models.decoder import LM
from plainloop.models.rows import Ids, pad, rectangles


class Padded(LM):
    """A model adds `head` and the first three methods."""

    is_flat = False

    def read_whole(self, ids: Tensor) -> Tensor:
        """(B, T) -> (B, T, D). Padding is on the right, where no real token sees it."""
        raise NotImplementedError

    def read_on(self, ids: Tensor, mask: Tensor, state: Any) -> tuple[Tensor, Any]:
        """Read `ids` (B, T) after what `state` has read: the last hidden state, and a new state.

        `mask` covers all the tokens so far. It is False on padding, which is on the left.
        """
        raise NotImplementedError

    def select(self, state: Any, rows: Tensor) -> Any:
        """The state of these rows, which may repeat."""
        raise NotImplementedError

    def read(self, prompts: Sequence[Ids], replies: Sequence[Ids]) -> Tensor:
        rows = [[*prompt, *reply[:-1]] for prompt, reply in zip(prompts, replies, strict=True)]
        predictors = {}
        for group in rectangles([len(row) for row in rows], math.inf):
            ids, _ = pad([rows[i] for i in group], self.device)
            for i, hidden in zip(group, self.read_whole(ids), strict=True):
                predictors[i] = hidden[len(prompts[i]) - 1 : len(rows[i])]
        return torch.cat([predictors[i] for i in range(len(rows))])

    @property
    def own_cache(self) -> type["OwnCache"]:
        return OwnCache


class OwnCache:
    """The sampler's KVCache, but on the model's own state."""

    def __init__(self, model: Padded, prompts: list[Ids], max_new_tokens: int) -> None:
        self.model = model
        self.prompts = [tuple(prompt) for prompt in prompts]

    def prefill(self) -> Tensor:
        distinct = {prompt: n for n, prompt in enumerate(dict.fromkeys(self.prompts))}
        # Pad on the left, so that every prompt ends where its reply begins.
        ids, mask = pad([prompt[::-1] for prompt in distinct], self.model.device)
        self.mask = mask.flip(1)
        hidden, self.state = self.model.read_on(ids.flip(1), self.mask, None)
        owners = torch.tensor([distinct[prompt] for prompt in self.prompts], device=ids.device)
        self.keep(owners)
        return hidden[owners]

    def feed(self, tokens: Tensor) -> Tensor:
        self.mask = torch.cat([self.mask, self.mask[:, -1:]], dim=1)
        hidden, self.state = self.model.read_on(tokens[:, None], self.mask, self.state)
        return hidden

    def keep(self, rows: Tensor) -> None:
        self.state = self.model.select(self.state, rows)
        self.mask = self.mask[rows]
