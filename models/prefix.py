"""What the scripts ask of a language model, and the trick built on it: a prompt is computed once.

Eight completions of one 200-token prompt do not need eight passes over those 200 tokens. Run the prompt once, keep the
state it leaves (keys and values, or an LSTM's memory), and let every completion continue from a copy. The copy is an
indexing operation, so in the backward pass the completions' gradients add up and flow through the prompt once too.

Shapes: P distinct prompts, B rows, T tokens, D hidden width, V vocabulary.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

CHUNK = 1 << 23  # logits held at once: 32 MiB of float32
Padded = tuple[Tensor, Tensor]  # values and mask, (B, T) each


class LM(nn.Module):
    """The interface of the transformer, the LSTM and the transformers wrapper."""

    vocab_size: int
    config: dict[str, Any]  # the contents of config.json
    compute_dtype = torch.float32
    checkpointing = False  # recompute activations in the backward pass instead of keeping them

    def forward(
        self, ids: Tensor, mask: Tensor | None = None, state: Any = None
    ) -> tuple[Tensor, Any]:
        """Read `ids` (B, T) after what `state` has read. Returns hidden states (B, T, D) and the new state.

        `mask` is False on padding, which goes left of a prompt and right of a continuation, so the two meet.
        """
        raise NotImplementedError

    def select(self, state: Any, rows: Tensor, room: int = 0) -> Any:
        """The state of these rows, which may repeat. `room` says how many more tokens will be decoded."""
        raise NotImplementedError

    def fan_out(self, prompts: Padded, owners: Tensor, replies: Padded) -> Tensor:
        """Read P prompts, then B replies, each after prompt `owners[b]`.

        Returns (B, 1 + T, D): the hidden state at the end of the reply's prompt, and after each of its tokens.
        """
        hidden, state = self(*prompts)
        following, _ = self(*replies, self.select(state, owners))
        return torch.cat([hidden[:, -1:].index_select(0, owners), following], dim=1)

    def head(self, hidden: Tensor) -> Tensor:
        """(N, D) -> logits (N, V). It stands apart so that it runs only where logits are needed."""
        raise NotImplementedError

    @property
    def network(self) -> nn.Module:
        """The module whose parameter names are those of the checkpoint."""
        return self

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device


def pad(rows: Sequence[Sequence[Any]], device: torch.device, left: bool = False) -> Padded:
    """Lists of ids, floats or booleans as one (B, T) tensor, and its mask. Only the mask says what is padding."""
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    mask = mask[:, ::-1].copy() if left else mask
    flat = np.array([value for row in rows for value in row])
    values = np.zeros(mask.shape, np.float32 if flat.dtype.kind == "f" else flat.dtype)
    values[mask] = flat
    return torch.from_numpy(values).to(device), torch.from_numpy(mask).to(device)


def distinct(prompts: Sequence[Sequence[int]], device: torch.device) -> tuple[Padded, Tensor]:
    """The P distinct prompts, and which of them each row has: (B,)."""
    seen: dict[tuple[int, ...], int] = {}
    owners = torch.tensor([seen.setdefault(tuple(p), len(seen)) for p in prompts], device=device)
    return pad(list(seen), device, left=True), owners


def prefill(model: LM, prompts: Sequence[Sequence[int]], room: int = 0) -> tuple[Tensor, Any]:
    """Run each distinct prompt once. Returns every row's last hidden state (B, D) and the state to continue from."""
    padded, owners = distinct(prompts, model.device)
    hidden, state = model(*padded)  # (P, T, D)
    return hidden[:, -1].index_select(0, owners), model.select(state, owners, room)


def token_logprobs(model: LM, hidden: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
    """log softmax(head(hidden) / temperature)[target]: (N, D) and (N,) -> (N,).

    All the logits of 8 x 1,024 tokens over a vocabulary of 150,000 are 5 GB. So take a chunk of tokens at a time, and
    keep none of its logits for the backward pass.
    """

    def scaled_logits(hidden: Tensor) -> Tensor:
        logits = model.head(hidden).float()  # bfloat16 is too coarse for a softmax
        return logits if temperature == 1 else logits / temperature

    def chunk(hidden: Tensor, targets: Tensor) -> Tensor:
        return scaled_logits(hidden).log_softmax(dim=-1).gather(1, targets[:, None])[:, 0]

    def chunk_with_slope(hidden: Tensor, targets: Tensor) -> Tensor:
        """A token's log-probability depends on its own hidden state alone, so its gradient can be taken at once."""
        leaf, chosen = (
            hidden.detach().requires_grad_(),
            (torch.arange(len(hidden), device=hidden.device), targets),
        )
        logits = scaled_logits(leaf)
        table = logits.detach().log_softmax(dim=-1)
        logp = table[chosen]
        table.exp_()[chosen] -= (
            1  # p - onehot(target), which is minus the gradient of logp in the logits
        )
        (slope,) = torch.autograd.grad(
            logits, leaf, table
        )  # (N, D): all that the backward pass needs
        return logp - ((hidden - leaf.detach()) * slope).sum(
            dim=1
        )  # takes away 0, but has that gradient

    size = max(
        CHUNK // model.vocab_size, 128
    )  # fewer tokens than this make the matrix product inefficient
    if len(hidden) <= size:
        return chunk(hidden, targets)
    pieces = zip(hidden.split(size), targets.split(size), strict=True)
    if (
        hidden.requires_grad and not model.head(hidden[:0].detach()).requires_grad
    ):  # a frozen head, as under LoRA
        return torch.cat([chunk_with_slope(h, t) for h, t in pieces])
    return torch.cat(
        [checkpoint(chunk, h, t, use_reentrant=False) for h, t in pieces]
    )  # computes the logits again


def completion_logprobs(
    model: LM,
    prompts: Sequence[Sequence[int]],
    completions: Sequence[Sequence[int]],
    temperature: float = 1.0,
) -> Tensor:
    """The log-probability of every completion token given all before it: (B, T), 0 on padding."""
    ids, mask = pad(completions, model.device)
    # The prompt's last position predicts the completion's first token, and each token the next: the last is not fed in.
    if ids.size(1) > 1:
        hidden = model.fan_out(
            *distinct(prompts, model.device), (ids[:, :-1], mask[:, 1:])
        )  # (B, T, D)
    else:
        hidden = prefill(model, prompts)[0][:, None]
    logp = token_logprobs(model, hidden[mask], ids[mask], temperature)
    return logp.new_zeros(mask.shape).masked_scatter(mask, logp)
