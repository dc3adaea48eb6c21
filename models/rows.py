"""Rows of tokens as one flat list: attention over it, log-probabilities, and micro-batches.

The textbook batch is a rectangle, (rows, tokens), with padding and a mask to hide it. But only
attention cares which row a token is in. So the decoder takes a flat list of the real tokens, and
`Rows` tells attention who reads from whom. A prompt is in the list once, however many replies it
has. For the prompt "a b c" with the replies "d e ." and "f g .":

    ids           a  b  c  d  e  f  g       a reply's last token is predicted, but never fed in
    positions     0  1  2  3  4  3  4
    row 0         a b c d e   read from   a b c d e
    row 1               f g   read from   a b c f g

Row 1 gets the prompt's keys and values by indexing. So in the backward pass the replies' gradients
add up, and flow through the prompt once too.

Shapes: B rows, N tokens in the list, T queries and S keys of one row, D hidden width, V vocabulary,
H query heads, K key/value heads, E head width.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .lora import shape_of

Ids = Sequence[int]


class Rows:
    """Prompts and their replies as one flat list, as drawn above. Neither may be empty."""

    def __init__(self, prompts: Sequence[Ids], replies: Sequence[Ids], device: torch.device):
        ids: list[int] = []
        positions = []
        keys = []
        predictors = []
        self.prompt_places: dict[Ids, np.ndarray] = {}  # where each prompt stands in the list

        for prompt, reply in zip(map(tuple, prompts), replies, strict=True):
            # A row adds what the list does not hold yet: its reply, and its prompt if that is new.
            shared = self.prompt_places.get(prompt, np.arange(0))
            added = [*prompt[len(shared) :], *reply[:-1]]
            places = np.concatenate([shared, len(ids) + np.arange(len(added))])  # of the whole row
            ids += added
            self.prompt_places[prompt] = places[: len(prompt)]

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
        # Where each row's queries and keys start, and where the last row's end: (2, rows + 1).
        lengths = torch.tensor([[0, *self.q_lengths], [0, *self.k_lengths]], device=device)
        self.starts = lengths.cumsum(dim=1).int()

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Queries (N, H, E) read from the keys and values (N, K, E) of their rows: (N, H, E)."""
        k = k.index_select(0, self.keys)
        v = v.index_select(0, self.keys)
        if has_flash(q):
            return flash(q, k, v, *self.starts, max(self.q_lengths), max(self.k_lengths))  # type: ignore

        # The same sum, a row at a time.
        if q.is_cuda:  # CUDA's float32 kernel has no grouped heads, and its fallback is quadratic
            copies = q.size(1) // k.size(1)
            k = k.repeat_interleave(copies, dim=1)
            v = v.repeat_interleave(copies, dim=1)
        each_q = by_row(q, self.q_lengths)
        ys = map(attend_row, each_q, by_row(k, self.k_lengths), by_row(v, self.k_lengths))
        return torch.cat([y.transpose(1, 2) for y in ys], dim=1)[0]


def joined(parts: Sequence[Any], device: torch.device) -> Tensor:
    return torch.as_tensor(np.concatenate(parts), device=device)


def by_row(x: Tensor, lengths: list[int]) -> Sequence[Tensor]:
    """(N, heads, E) -> (1, heads, the row's tokens, E) for each row."""
    return x.transpose(0, 1)[None].split(lengths, dim=2)


def pad(rows: Sequence[Sequence[Any]], device: torch.device) -> tuple[Tensor, Tensor]:
    """Lists of ids, floats or booleans as one (B, T) tensor, and a mask that is False on padding.

    A loss wants this rectangle. Padding holds 0, which is also a real token.
    """
    values = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
    mask = torch.arange(values.size(1)) < torch.tensor([[len(row)] for row in rows])
    return values.to(device), mask.to(device)


# --------------------------------------------------------------------------------------------------
# Attention: softmax(q k^T / sqrt(E)) v in each head, where no query sees a key that comes after it

MOST_MASKED = 256  # queries in a mask. With a bound on them, a mask is linear in the row's length


def attend_row(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """(1, H, T, E) reads from (1, K, S, E). The queries are the row's last T tokens."""
    T = q.size(2)
    S = k.size(2)
    shared = S - T  # tokens of a prompt that has had its own queries already
    if T < min(shared, MOST_MASKED):
        mask = torch.ones(T, S, dtype=torch.bool, device=q.device).tril(shared)
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    # `is_causal` needs no mask, but lines the first query up with the first key. So put blank
    # queries in the place of any shared prompt, and drop their results.
    q = F.pad(q, (0, 0, shared, 0))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)[:, :, shared:]


def has_flash(q: Tensor) -> bool:
    """FlashAttention needs 16 bits, a GPU from the A100 on, and a usual head width."""
    if not q.is_cuda or q.dtype != torch.bfloat16:
        return False
    generation, _ = torch.cuda.get_device_capability(q.device)
    return generation >= 8 and q.size(-1) in range(8, 257, 8)


def flash(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_starts: Tensor,  # (B + 1,) row b's queries are q[q_starts[b] : q_starts[b + 1]]
    k_starts: Tensor,  # (B + 1,) the same for its keys and values
    most_q: int,  # in any row
    most_k: int,
    k_lengths: Tensor | None = None,  # (B,) if only a row's first keys are filled in
) -> Tensor:
    """`attend_row` for all rows in one launch: PyTorch's variable-length FlashAttention."""
    rows = (q_starts, k_starts, most_q, most_k)
    if torch.__version__ >= "2.13":  # a TorchVersion, which compares as a version and not as text
        from torch.nn.attention.varlen import varlen_attn

        causal = (-1, 0)  # a window of all keys to the left, and none to the right
        return varlen_attn(  # type: ignore[return-value]
            q, k, v, *rows, window_size=causal, enable_gqa=True, seqused_k=k_lengths
        )
    # The operator behind that function: no dropout, causal, and no mask returned.
    return torch.ops.aten._flash_attention_forward(
        q, k, v, *rows, 0.0, True, False, seqused_k=k_lengths
    )[0]


# --------------------------------------------------------------------------------------------------
# Log-probabilities


def target_logprobs(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """log softmax(logits / temperature)[target]: (N, V) and (N,) -> (N,)."""
    logits = logits.float()  # bfloat16 is too coarse for a softmax
    if temperature != 1:
        logits = logits / temperature
    return -F.cross_entropy(logits, targets, reduction="none")


def chunked_logprobs(model: Any, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """target_logprobs(model.head(hidden), targets, temperature), in far less memory.

    For 8 x 1,024 tokens and a vocabulary of 150,000, the logits alone would take 5 GB. So take a
    chunk of tokens at a time, and keep no chunk's logits for the backward pass.
    """
    head = model.head_for_chunks()
    pick = compiled(target_logprobs, model.compiles)

    def plain(hidden: Tensor, targets: Tensor) -> Tensor:
        return pick(head(hidden), targets, temperature)

    def with_slope(hidden: Tensor, targets: Tensor) -> Tensor:
        # With a frozen head, a log p depends on its own hidden state alone. So take that gradient
        # now, and return the tangent line: it has the same value and the same gradient.
        point = hidden.detach().requires_grad_()
        logp = plain(point, targets)
        [slope] = torch.autograd.grad(logp.sum(), point)
        return logp.detach() + ((hidden - hidden.detach()) * slope).sum(dim=1)

    # If the head is trained too, the backward pass computes each chunk's logits again.
    one_chunk: Any = functools.partial(checkpoint, plain, use_reentrant=False)
    head_is_frozen = not head(hidden[:0].detach()).requires_grad
    if hidden.requires_grad and head_is_frozen:
        one_chunk = with_slope

    # A chunk's logits, in float32, fill a 128th of the spare memory.
    size = max(spare_memory(model.device) // 128 // (4 * model.vocab_size), FEWEST_TOKENS)
    return torch.cat(list(map(one_chunk, hidden.split(size), targets.split(size))))


@functools.cache
def compiled(function: Callable[..., Any], wanted: bool) -> Callable[..., Any]:
    """`function` through torch.compile, which fuses its small operations into a few kernels."""
    if not wanted:
        return function
    # A function is compiled anew for the policy, the reference and the sampler, and once more when
    # it sees that the number of tokens varies. The usual limit is 8 versions.
    torch._dynamo.config.recompile_limit = 64
    return torch.compile(function)


# --------------------------------------------------------------------------------------------------
# Sizes. Memory follows tokens, not rows: 8 replies of 4,000 tokens take as much as 1,000 of 32.
# How the work is cut up changes a result only by rounding.

CPU_MEMORY = 2 << 30  # bytes to work in. More would not make a CPU faster
FEWEST_TOKENS = 128  # fewer make a matrix product inefficient
MOST_TOKENS = 16384  # and more make it no faster
KEYS_IN_A_TOKEN = 16  # a token's activations take as much as the keys and values of this many
LONG = 512  # past this many tokens in a row, padding others to its length is worth avoiding


def spare_memory(device: torch.device) -> int:
    """The bytes that the weights, the optimizer and the rest have left. All sizes follow it."""
    if device.type != "cuda":
        return CPU_MEMORY
    total = torch.cuda.get_device_properties(device).total_memory
    return total - torch.cuda.memory_allocated(device)


def tokens_in_a_pass(model: Any) -> int:
    """As many as have activations that fill a third of the spare memory."""
    # For each token, the backward pass keeps about one input and one output of every matrix.
    numbers = 1
    for name, weight in model.named_parameters():
        if weight.dim() == 2 and "lora_" not in name and model.vocab_size not in weight.shape:
            numbers += sum(shape_of(weight))
    tokens = spare_memory(model.device) // 3 // (numbers * model.compute_dtype.itemsize)
    if model.checkpointing:  # then it keeps only each block's input, and one block whole
        tokens *= 6
    return min(max(tokens, FEWEST_TOKENS), MOST_TOKENS)


def micro_batches(
    model: Any,
    rows: dict[int, Any],  # by number: a row's prompt, and then its replies
    most_rows: int = MOST_TOKENS,
    most_tokens: int | None = None,
) -> list[list[int]]:
    """Cut the rows, in order, into forward passes. A row over the bound gets a pass to itself."""
    most_tokens = most_tokens or tokens_in_a_pass(model)
    batches: list[list[int]] = []
    held = 0  # tokens in the last batch
    for i, (prompt, *replies) in rows.items():
        alone = len(prompt) + sum(map(len, replies))
        held += alone
        if batches and model.is_flat and prompt == rows[batches[-1][-1]][0]:
            held -= len(prompt) - len(prompt) // KEYS_IN_A_TOKEN  # it copies only keys and values

        if batches and len(batches[-1]) < most_rows and held <= most_tokens:
            batches[-1].append(i)
        else:
            batches.append([i])
            held = alone
    return batches


def rectangles(lengths: list[int], most_tokens: float) -> list[list[int]]:
    """Where rows must be padded after all, as in a KV cache: group them by length, as numbers."""
    groups: list[list[int]] = [[]]
    real = 0  # tokens in the last group
    for i in sorted(range(len(lengths)), key=lengths.__getitem__):
        real += lengths[i]
        padded = (len(groups[-1]) + 1) * lengths[i]
        mostly_padding = lengths[i] > LONG and padded > 2 * real
        if padded > most_tokens or mostly_padding:
            groups.append([])
            real = lengths[i]
        groups[-1].append(i)
    return [group for group in groups if group]
