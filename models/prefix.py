"""What the scripts ask of a language model, and the trick built on it: a prompt is computed once.

Eight completions of one 200-token prompt do not need eight passes over those 200 tokens. Run the
prompt once, keep the state it leaves (keys and values, or an LSTM's memory), and let every
completion continue from a copy. The copy is an indexing operation, so in the backward pass the
completions' gradients add up and flow through the prompt once too.

A script calls `completion_logprobs`, and the sampler `prefill`. The rest serves those two.

Shapes: P distinct prompts, B rows, T tokens, N real tokens, D hidden width, V vocabulary.
"""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from models import logits_in_chunks

CHUNK = 1 << 23  # logits held at once: 32 MiB of float32
FEWEST_IN_CHUNK = 128  # fewer tokens than this make the head's matrix product inefficient
LONG = 512  # past this many tokens in a row, its padding and its attention mask are worth avoiding
SMALL_MODEL = 1_000_000  # below this many weights, a repeated row costs next to nothing

Padded = tuple[Tensor, Tensor]  # values and mask, (B, T) each
Pass = TypeVar("Pass")


class LM(nn.Module):
    """The interface of the transformer, the LSTM and the transformers wrapper.

    A model writes `forward`, `select` and `head`. The other methods work as they stand.
    """

    vocab_size: int
    config: dict[str, Any]  # the contents of config.json
    compute_dtype = torch.float32
    checkpointing = False  # recompute activations in the backward pass instead of keeping them

    def __init__(self) -> None:
        super().__init__()
        # PyTorch prefers cuDNN's attention on recent GPUs. That builds a plan for each new shape,
        # and in decoding every token brings a new shape. The switch holds for the whole process.
        torch.backends.cuda.enable_cudnn_sdp(False)

    def forward(
        self, ids: Tensor, mask: Tensor | None = None, state: Any = None
    ) -> tuple[Tensor, Any]:
        """Read `ids` (B, T) after what `state` has read: hidden states (B, T, D) and a new state.

        `mask` is False on padding. That goes left of a prompt and right of a continuation, so that
        the two meet.
        """
        raise NotImplementedError

    def select(self, state: Any, rows: Tensor, room: int = 0) -> Any:
        """The state of these rows, which may repeat. At most `room` more tokens will be decoded."""
        raise NotImplementedError

    def head(self, hidden: Tensor) -> Tensor:
        """(N, D) -> logits (N, V). It stands apart so that it runs only where logits are needed."""
        raise NotImplementedError

    def frozen_head(self) -> Tensor | None:
        """The matrix (V, D), if `head` is no more than a product with one that is not trained."""
        return None

    def is_lean(self) -> bool:
        """Do its blocks keep less for the backward pass than autograd would? See lean.py."""
        return False

    def keep(self, state: Any, rows: Tensor, room: int = 0) -> Any:
        """`select`, for a caller that is done with `state`: a model may free it as it copies."""
        return self.select(state, rows, room)

    def fan_out(self, prompts: Padded, owners: Tensor, replies: Padded) -> Tensor:
        """Read P prompts, then B replies, each after prompt `owners[b]`.

        Returns (B, 1 + T, D): the hidden state at the end of the reply's prompt, and after each of
        the reply's tokens.
        """
        prompt_hidden, state = self(*prompts)
        reply_hidden, _ = self(*replies, self.select(state, owners))
        prompt_ends = prompt_hidden[:, -1:].index_select(0, owners)
        return torch.cat([prompt_ends, reply_hidden], dim=1)

    def logprobs(
        self,
        prompts: Sequence[Sequence[int]],
        completions: Sequence[Sequence[int]],
        temperature: float = 1.0,
    ) -> Tensor:
        """One pass of `completion_logprobs`. It is a method so that sharding can hook onto it."""
        ids, mask = pad(completions, self.device)  # (B, T)
        padded_prompts, owners = distinct(prompts, self.device)

        # The shift. The prompt's last position predicts the completion's first token, and each
        # token predicts the next. So the last token is predicted, but never fed in.
        if ids.size(1) > 1:
            hidden = self.fan_out(padded_prompts, owners, (ids[:, :-1], mask[:, 1:]))  # (B, T, D)
        else:
            prompt_hidden, _ = self.forward(*padded_prompts)
            hidden = prompt_hidden[:, -1:].index_select(0, owners)

        logp = token_logprobs(self, hidden[mask], ids[mask], temperature)  # (N,)
        return logp.new_zeros(mask.shape).masked_scatter(mask, logp)

    def each_pass(self, passes: Sequence[Pass]) -> Iterator[Pass]:
        """Loop over this when each turn of the loop calls `completion_logprobs` on this model once.

        Here it is a plain loop. A sharded model adds passes of no weight, because its ranks lend
        each other their layers and so must all make the same number of passes.
        """
        return iter(passes)

    def cache_bytes_a_token(self) -> int:
        """How much the state grows for each token of each row: a key and a value in every layer."""
        config = self.config.get("text_config", self.config)
        layers = config.get("num_hidden_layers") or config.get("n_layer", 0)
        width = config.get("hidden_size") or config.get("n_embd", 0)
        heads = config.get("num_attention_heads") or 1
        key_heads = config.get("num_key_value_heads") or heads
        head_width = config.get("head_dim") or width // heads
        return 2 * layers * key_heads * head_width * self.compute_dtype.itemsize

    @property
    def network(self) -> nn.Module:
        """The module whose parameter names are those of the checkpoint."""
        return self

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device


def completion_logprobs(
    model: LM,
    prompts: Sequence[Sequence[int]],
    completions: Sequence[Sequence[int]],
    temperature: float = 1.0,
) -> Tensor:
    """The log-probability of every completion token given all before it: (B, T), 0 on padding."""
    # Late in a run, many samples of a prompt are the same tokens. Score each once and copy the
    # result: as with a shared prompt, the copies' gradients add up in the backward pass.
    rows = [(tuple(p), tuple(c)) for p, c in zip(prompts, completions, strict=True)]
    unique, places = number_in_order(rows)
    if len(unique) == len(rows) or is_small(model):
        return model.logprobs(prompts, completions, temperature)
    unique_prompts, unique_completions = zip(*unique, strict=True)
    logp = model.logprobs(unique_prompts, unique_completions, temperature)
    return logp.index_select(0, torch.tensor(places, device=logp.device))


def is_small(model: LM) -> bool:
    return sum(weight.numel() for weight in model.parameters()) < SMALL_MODEL


def token_logprobs(model: LM, hidden: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
    """log softmax(head(hidden) / temperature)[target]: (N, D) and (N,) -> (N,)."""

    def logits_of(hidden: Tensor) -> Tensor:
        logits = model.head(hidden).float()  # bfloat16 is too coarse for a softmax
        return logits if temperature == 1 else logits / temperature

    # The plain version: a log-probability for every word at every position, then pick the targets.
    chunk_size = max(CHUNK // model.vocab_size, FEWEST_IN_CHUNK)
    if len(hidden) <= chunk_size:
        table = logits_of(hidden).log_softmax(dim=-1)  # (N, V)
        return table.gather(1, targets[:, None])[:, 0]

    # For 8 x 1,024 tokens and a vocabulary of 150,000, that table would take 5 GB. These give the
    # same numbers from a few of its columns at a time, or a few of its rows.
    weight = model.frozen_head()
    if weight is not None and weight.is_cpu and model.compute_dtype == torch.float32:
        return logits_in_chunks.by_slabs(weight, hidden / temperature, targets)
    return logits_in_chunks.logprobs(logits_of, hidden, targets, chunk_size)


def prefill(model: LM, prompts: Sequence[Sequence[int]], room: int = 0) -> tuple[Tensor, Any]:
    """Run each distinct prompt once: every row's last hidden state (B, D), and a state to go on."""
    padded, owners = distinct(prompts, model.device)
    hidden, state = model(*padded)  # (P, T, D)
    return hidden[:, -1].index_select(0, owners), model.keep(state, owners, room)


def distinct(prompts: Sequence[Sequence[int]], device: torch.device) -> tuple[Padded, Tensor]:
    """The P distinct prompts, padded on the left, and which of them each row has: (B,)."""
    unique, owners = number_in_order([tuple(prompt) for prompt in prompts])
    return pad(unique, device, left=True), torch.tensor(owners, device=device)


def number_in_order(items: list[Any]) -> tuple[list[Any], list[int]]:
    """The distinct items, and each item's place among them: a, b, a gives [a, b] and [0, 1, 0]."""
    place_of: dict[Any, int] = {}
    places = [place_of.setdefault(item, len(place_of)) for item in items]
    return list(place_of), places


def pad(rows: Sequence[Sequence[Any]], device: torch.device, left: bool = False) -> Padded:
    """Lists of ids, floats or booleans as one (B, T) tensor, and a mask that is False on padding.

    Padding holds 0, which is also a real token: only the mask tells the two apart.
    """
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max()) < lengths[:, None]  # (B, T)
    if left:
        mask = mask[:, ::-1].copy()

    flat = np.array([value for row in rows for value in row])
    dtype = np.float32 if flat.dtype.kind == "f" else flat.dtype
    values = np.zeros(mask.shape, dtype)
    values[mask] = flat
    return torch.from_numpy(values).to(device), torch.from_numpy(mask).to(device)
