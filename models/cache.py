"""The keys and values of the tokens read so far. Skip this file on a first reading.

The plain cache is torch.cat([past, new]) for every token, which copies all of it every time. This
one has spare room at its end to write into. The room is added a chunk at a time, because most
completions end long before their cap.

Shapes: B rows, S tokens seen, K key/value heads, E head width.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

KeysValues = tuple[Tensor, Tensor]
GROWTH = 128  # tokens of room that are added at a time


@dataclass
class Cache:
    layers: list[KeysValues]  # (B, K, S + spare room, E) each
    mask: Tensor  # (B, S) False on padding
    limit: int = 0  # the most tokens that it may grow to hold; 0 if nobody has asked for room

    def select(self, rows: Tensor, room: int, consume: bool = False) -> "Cache":
        """A copy of these rows, which may repeat, that can take `room` more tokens.

        With `consume`, this cache gives up each layer once it is copied, and is left empty. Then
        there are never two whole caches in memory.
        """
        seen = self.mask.size(1)
        size = seen + min(room, GROWTH)
        remaining = self.layers if consume else list(self.layers)
        copied = []
        while remaining:
            keys, values = remaining.pop(0)
            keys = resized(keys, size).index_select(0, rows)
            values = resized(values, size).index_select(0, rows)
            copied.append((keys, values))
        return Cache(copied, self.mask[rows], limit=seen + room)

    def make_room(self, needed: int) -> None:
        """Grow to hold `needed` tokens and a chunk more, one layer at a time."""
        held = self.layers[0][0].size(2)
        if held < needed <= self.limit:
            size = min(needed + GROWTH, self.limit)
            for i, (keys, values) in enumerate(self.layers):
                self.layers[i] = (resized(keys, size), resized(values, size))


def resized(x: Tensor, size: int) -> Tensor:
    """Keys or values, cut or padded with zeros to `size` tokens."""
    if x.size(2) >= size:
        return x[:, :, :size]
    return F.pad(x, (0, 0, 0, size - x.size(2)))


def append(past: Tensor, new: Tensor, seen: int) -> Tensor:
    """Add keys or values, so that `seen` are held."""
    start = seen - new.size(2)
    if past.size(2) < seen:  # training makes no room: autograd needs a new tensor
        return torch.cat([past[:, :, :start], new], dim=2)
    past[:, :, start:seen] = new
    return past
