"""Rows of tokens as one flat list: a padding-free batch, in which a prompt stands once.

The textbook batch is a rectangle, (rows, tokens), with padding and a mask to hide it. But most of a
model works on each token alone. So a model takes a flat list of the real tokens, and a
`PackedBatch` tells the few layers that mix tokens who reads from whom. A prompt is in the list
once, however many replies it has. For the prompt "a b c" with the replies "d e ." and "f g .":

    ids           a  b  c  d  e  f  g       a reply's last token is predicted, but never fed in
    positions     0  1  2  3  4  3  4
    row 0         a b c d e   read from   a b c d e
    row 1               f g   read from   a b c f g

Row 1 gets the prompt's keys and values by indexing. So in the backward pass the replies' gradients
add up, and flow through the prompt once too.

Some layers carry a state from token to token in place of keys and values: an LSTM, Mamba, or the
linear attention of Qwen3.5. Such a layer reads "a b c" first. Then it reads "d e" and "f g", each
from a copy of the state that "a b c" left.

Shapes: B rows, N tokens in the list, T tokens of one row, D hidden width, H query heads,
K key/value heads, E head width.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from .attention import PLAIN, Variant, attend_row, flash, has_flash

Ids = Sequence[int]
State = dict[str, Tensor]  # what a layer has kept of each row so far. Empty before the first token
# A layer with a state: (x (B, T, D), mask (B, T) or None, state) -> (y (B, T, D), the new state).
# The mask is False on padding that lies left of a row.
Recurrence = Callable[[Tensor, Tensor | None, State], tuple[Tensor, State]]


class Tokens(Protocol):
    """What a model reads: `PackedBatch` in training, and one step of the KV cache in sampling."""

    ids: Tensor  # (N,)
    positions: Tensor  # (N,) of each token in its row
    predictors: Any  # the places whose hidden states are wanted, or None for all
    longest: int  # no row has more tokens

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, variant: Variant = ...) -> Tensor:
        """Queries (N, H, E) read from the keys and values (N, K, E) of their rows: (N, H, E)."""

    def scan(self, layer: int, recurrence: Recurrence, x: Tensor) -> Tensor:
        """Run a layer with a state along each row: (N, D) -> (N, D)."""


class PackedBatch:
    """Prompts and their replies as one flat list, as drawn above. Neither may be empty."""

    def __init__(self, prompts: Sequence[Ids], replies: Sequence[Ids], device: torch.device):
        ids: list[int] = []
        positions = []
        keys = []
        predictors = []
        self.prompt_places: dict[Ids, np.ndarray] = {}  # where each prompt stands in the list
        self.reply_places: list[tuple[Ids, np.ndarray]] = []  # each with the prompt that it follows

        for prompt, reply in zip(map(tuple, prompts), replies, strict=True):
            # A row adds what the list does not hold yet: its reply, and its prompt if that is new.
            shared = self.prompt_places.get(prompt, np.arange(0))
            added = [*prompt[len(shared) :], *reply[:-1]]
            places = np.concatenate([shared, len(ids) + np.arange(len(added))])  # of the whole row
            ids += added
            self.prompt_places[prompt] = places[: len(prompt)]
            if len(reply) > 1:
                self.reply_places.append((prompt, places[len(prompt) :]))

            # The shift: the prompt's last token predicts the reply's first, and so on.
            predictors.append(places[len(prompt) - 1 :])
            if added:  # a reply of one token to a known prompt adds nothing
                positions.append(np.arange(len(shared), len(places)))
                keys.append(places)

        self.ids = torch.tensor(ids, device=device)  # (N,)
        self.positions = joined(positions, device)  # (N,)
        self.keys = joined(keys, device)  # each row's places, one row after another
        self.predictors = joined(predictors, device)  # a place for each reply token
        self.q_lengths = list(map(len, positions))
        self.k_lengths = list(map(len, keys))
        self.longest = max(self.k_lengths)
        # Where each row's queries and keys start, and where the last row's end: (2, rows + 1).
        lengths = torch.tensor([[0, *self.q_lengths], [0, *self.k_lengths]], device=device)
        self.starts = lengths.cumsum(dim=1).int()

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, variant: Variant = PLAIN
    ) -> Tensor:
        k = k.index_select(0, self.keys)
        v = v.index_select(0, self.keys)
        if has_flash(q, variant):
            q_starts, k_starts = self.starts
            return flash(q, k, v, q_starts, k_starts, max(self.q_lengths), self.longest, variant)

        # The same sum, a row at a time.
        if q.is_cuda and not variant.changes_scores:
            # CUDA's other kernel has no grouped heads, and its fallback is quadratic.
            copies = q.size(1) // k.size(1)
            k = k.repeat_interleave(copies, dim=1)
            v = v.repeat_interleave(copies, dim=1)
        each_q = by_row(q, self.q_lengths)
        each_row = zip(each_q, by_row(k, self.k_lengths), by_row(v, self.k_lengths), strict=True)
        ys = [attend_row(*row, variant).transpose(1, 2) for row in each_row]
        return torch.cat(ys, dim=1)[0]

    def scan(self, layer: int, recurrence: Recurrence, x: Tensor) -> Tensor:
        y, _ = self.in_rectangles.scan(recurrence, x)
        return y

    @functools.cached_property
    def in_rectangles(self) -> "InRectangles":
        return InRectangles(self)


def joined(parts: Sequence[Any], device: torch.device) -> Tensor:
    return torch.as_tensor(np.concatenate(parts), device=device)


def by_row(x: Tensor, lengths: list[int]) -> Sequence[Tensor]:
    """(N, heads, E) -> (1, heads, the row's tokens, E) for each row."""
    return x.transpose(0, 1)[None].split(lengths, dim=2)


# --------------------------------------------------------------------------------------------------
# Rectangles, for what cannot do without them


def pad(rows: Sequence[Sequence[Any]], device: torch.device) -> tuple[Tensor, Tensor]:
    """Lists of ids, floats or booleans as one (B, T) tensor, and a mask that is False on padding.

    A loss wants this rectangle. Padding holds 0, which is also a real token.
    """
    if not rows:  # a rank may have none
        return torch.zeros(0, 0, device=device), torch.zeros(0, 0, device=device).bool()
    values = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
    mask = torch.arange(values.size(1)) < torch.tensor([[len(row)] for row in rows])
    return values.to(device), mask.to(device)


def rectangles(
    lengths: list[int],
    short: int = 512,  # tokens in a row. Up to this many, padding is not worth avoiding
    most_waste: float = 2.0,  # a longer rectangle's area, over its real tokens
    fits: Callable[[int, int], bool] = lambda rows, length: True,
) -> list[list[int]]:
    """Group rows of similar length, by their numbers. A row that fits nowhere stands alone."""
    groups: list[list[int]] = [[]]
    real = 0  # tokens in the last group
    for i in sorted(range(len(lengths)), key=lengths.__getitem__):
        real += lengths[i]
        rows = len(groups[-1]) + 1
        is_wasteful = lengths[i] > short and rows * lengths[i] > most_waste * real
        if is_wasteful or not fits(rows, lengths[i]):
            groups.append([])
            real = lengths[i]
        groups[-1].append(i)
    return [group for group in groups if group]


class InRectangles:
    """The flat list as a layer with a state needs it: rectangles of prompts, and then of replies.

    A rectangle holds places in the list. Prompts are padded on the left, so that each ends where
    its state is taken. Replies are padded on the right, where no real token sees it.
    """

    def __init__(self, rows: PackedBatch) -> None:
        device = rows.ids.device
        self.order: dict[Ids, int] = {}  # of the prompts' states
        self.prompts = []  # (places, mask): (B, T) each
        self.replies = []  # (places (B, T), the number of each row's prompt (B,))
        cells = []  # every rectangle's places, one after another, with -1 as padding

        prompts = list(rows.prompt_places)
        for group in self.grouped(list(map(len, prompts))):
            places = self.padded([rows.prompt_places[prompts[i]][::-1] for i in group])[:, ::-1]
            on_device = torch.as_tensor(places.copy(), device=device)
            self.prompts.append((on_device.clamp(min=0), on_device >= 0))
            cells.append(places.flatten())
            for i in group:
                self.order[prompts[i]] = len(self.order)

        for group in self.grouped([len(places) for _, places in rows.reply_places]):
            owners, each_reply = zip(*[rows.reply_places[i] for i in group], strict=True)
            places = self.padded(each_reply)
            numbers = torch.tensor([self.order[prompt] for prompt in owners], device=device)
            self.replies.append((torch.as_tensor(places, device=device).clamp(min=0), numbers))
            cells.append(places.flatten())

        # The way back: for each place in the list, its cell. Sorting puts the padding first.
        back = np.concatenate(cells).argsort()[-len(rows.ids) :]
        self.back = torch.as_tensor(back, device=device)

    @staticmethod
    def grouped(lengths: list[int]) -> list[list[int]]:
        return rectangles(lengths, short=64, most_waste=1.25)

    @staticmethod
    def padded(each_row: Sequence[np.ndarray]) -> np.ndarray:
        # A layer would take a single column for a decoding step, which has no backward pass.
        width = max(2, *map(len, each_row))
        places = np.full((len(each_row), width), -1)
        for b, row in enumerate(each_row):
            places[b, : len(row)] = row
        return places

    def scan(self, recurrence: Recurrence, x: Tensor) -> tuple[Tensor, State]:
        """The layer's output for every token (N, D), and its state after each prompt."""
        ys = []
        states = []
        for places, mask in self.prompts:
            y, state = recurrence(self.take(x, places) * mask[..., None], mask, {})
            ys.append(y.flatten(0, 1))
            states.append(state)
        after_prompts = {name: torch.cat([state[name] for state in states]) for name in states[0]}

        for places, owners in self.replies:
            y, _ = recurrence(self.take(x, places), None, select(after_prompts, owners))
            ys.append(y.flatten(0, 1))
        return torch.cat(ys).index_select(0, self.back), after_prompts

    @staticmethod
    def take(x: Tensor, places: Tensor) -> Tensor:
        return x.index_select(0, places.flatten()).unflatten(0, places.shape)


def select(state: State, rows: Tensor) -> State:
    """The state of these rows, which may repeat."""
    return {name: tensor.index_select(0, rows) for name, tensor in state.items()}
