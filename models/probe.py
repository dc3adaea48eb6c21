"""Checks, as a transformers model loads, that our way of running it is right.

Skip this file on a first reading. There are hundreds of architectures, and each may do something to
its logits or its cache that models/wrapper.py knows nothing of. A few tokens, run both our way and
the model's own, find that out before any training is done on wrong numbers.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from models.prefix import distinct, pad, prefill
from plumbing.messages import UserError, first_line

# Prompts of two lengths, so that one is padded, and one of them twice, so that it is shared.
PROMPTS = [[1, 2, 3], [4, 5], [1, 2, 3]]
REPLIES = [[6, 7], [8, 9], [7, 6]]
LOUD = 100.0  # a cap on the logits is 30 or 50, and shows only in logits that are larger


def check(model: Any) -> None:
    """Refuse a Wrapper that gets its model wrong, and decide whether it may share prompts."""
    require_that(logits_agree, model, "it does something to its logits that we do not")
    require_that(sampling_agrees, model, "it cannot continue from a cached prompt")

    with torch.no_grad():
        _, state = prefill(model, PROMPTS)
    model.shares_prompts = model.has_appending_cache(state)
    if torch.is_inference_mode_enabled():
        return  # a model that is loaded in this mode can never have a gradient
    if model.shares_prompts and failure_of(gradients_agree, model) is None:
        return
    model.shares_prompts = False
    require_that(gradients_agree, model, "its gradient differs when rows are batched")


def require_that(agrees: Callable[[Any], bool], model: Any, reason: str) -> None:
    failure = failure_of(agrees, model)
    if failure is not None:
        raise UserError(
            f"model: {model.config.get('model_type')} is unsupported: {reason}{failure}"
        )


def failure_of(agrees: Callable[[Any], bool], model: Any) -> str | None:
    """None if the check passes, and otherwise what more there is to say."""
    try:
        return None if agrees(model) else ""
    except torch.OutOfMemoryError:
        raise
    except (AttributeError, TypeError, ValueError, IndexError, RuntimeError) as error:
        return f" ({first_line(error)})"


@torch.no_grad()
def logits_agree(model: Any) -> bool:
    """Both ways run the very same operations here, so even in bfloat16 the check can be tight."""
    ids = torch.tensor(PROMPTS[:1], device=model.device)
    head = model.hf.get_output_embeddings()
    with changing_output(head, lambda logits: logits * (LOUD / logits.abs().max())):
        loud = our_logits(model, ids), their_logits(model, ids)
    plain = our_logits(model, ids), their_logits(model, ids)
    return close(*loud, 0.02) and close(*plain, 0.02)


@torch.no_grad()
def sampling_agrees(model: Any) -> bool:
    """Read padded prompts and then a token at a time, as the sampler does."""
    replies = torch.tensor(REPLIES, device=model.device)
    _, state = prefill(model, PROMPTS)
    steps = []
    for t in range(replies.size(1)):
        hidden, state = model(replies[:, t : t + 1], None, state)
        steps.append(model.head(hidden[:, 0]))
    tolerance = 1e-3 if model.compute_dtype == torch.float32 else 0.1
    return close(torch.stack(steps, dim=1), their_reply_logits(model), tolerance)


@torch.enable_grad()
def gradients_agree(model: Any) -> bool:
    """Score the rows as the loss does, and follow the gradient back through every layer.

    It is taken in a vector that is added to all embeddings. The gradients of the weights would
    need as much memory as the model.
    """
    embedding = model.hf.get_input_embeddings()
    shift = torch.zeros_like(embedding.weight[0], requires_grad=True)
    replies = pad(REPLIES, model.device)

    def gradient(logits: Tensor) -> Tensor:
        logp = logits.float().log_softmax(dim=-1).gather(2, replies[0][:, :, None])
        return torch.autograd.grad(logp.sum(), shift)[0]

    with changing_output(embedding, lambda vectors: vectors + shift):
        hidden = model.fan_out(*distinct(PROMPTS, model.device), replies)
        ours = gradient(model.head(hidden[:, 1:]))
        theirs = gradient(their_reply_logits(model))
    # In bfloat16, rounding moves a deep model's gradient so much that only a gross error shows.
    return close(ours, theirs, 1e-2 if model.compute_dtype == torch.float32 else 0.5)


def our_logits(model: Any, ids: Tensor) -> Tensor:
    hidden, _ = model.run_body(input_ids=ids, use_cache=False)
    return model.head(hidden)


def their_logits(model: Any, ids: Tensor) -> Tensor:
    with model.autocast():
        return model.hf(input_ids=ids, use_cache=False).logits


def their_reply_logits(model: Any) -> Tensor:
    """The logits after each reply token, (B, T, V), with every row read alone and whole."""
    rows = []
    for prompt, reply in zip(PROMPTS, REPLIES, strict=True):
        ids = torch.tensor([prompt + reply], device=model.device)
        rows.append(their_logits(model, ids)[0, len(prompt) :])
    return torch.stack(rows)


def close(ours: Tensor, theirs: Tensor, tolerance: float) -> bool:
    gap = (ours.float() - theirs.float()).abs().max()
    return bool(gap <= tolerance * theirs.float().abs().max())


@contextmanager
def changing_output(layer: nn.Module, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    with layer.register_forward_hook(lambda _layer, _inputs, output: change(output)):
        yield
