"""Choose how a model of transformers reads its rows, by trying it.

There are hundreds of architectures, and each may do something that we know nothing of. So as one
loads, `probe` runs a few tokens both our way and its own. That chooses the path, or refuses it.
"""

from typing import Any

import torch
from torch import Tensor

from . import flat_layers
from .memory import is_out_of_memory
from .messages import UserError, first_line, warn
from .rows import Ids
from .sampling_copy import sampling_copy
from .transformers_lm import TransformersLM

# Prompts of two lengths, so that one is padded, and one of them twice, so that it is shared.
PROMPTS: list[Ids] = [[1, 2, 3], [4, 5], [1, 2, 3]]
REPLIES = [[6, 7, 8], [8, 9, 5], [7, 6, 4]]
LOUD = 100.0  # a cap on the logits is 30 or 50, and shows only in logits that are larger


@torch.no_grad()
def probe(model: TransformersLM) -> None:
    """Use padding-free batches if they give the model's own logits. Refuse it if no path does."""
    refusal = f"model: {model.hf.config.model_type} is unsupported"

    def reply_logits(prompt: Ids, reply: Ids) -> Tensor:
        return own_logits(model, [*prompt, *reply[:-1]])[-len(reply) :]

    try:
        if not head_agrees(model):
            raise UserError(f"{refusal}: it does something to its logits that we do not")
        expected = torch.stack(list(map(reply_logits, PROMPTS, REPLIES)))
        if flat_layers.may_fit(model.hf):
            fault = fault_on_flat_rows(model, expected)
            if not fault:
                return
            warn(f"{model.hf.config.model_type} reads padded batches, which is slower: {fault}")
        if model.is_recordable and not fault_on_path(model, expected):
            return
        model.is_recordable = False  # try a cache that grows, in place of one of fixed size
        if fault := fault_on_path(model, expected):
            raise UserError(f"{refusal}: {fault}")
    except (AttributeError, TypeError, ValueError, LookupError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        raise UserError(f"{refusal}: {first_line(error)}") from error


def fault_on_flat_rows(model: TransformersLM, expected: Tensor) -> str:
    """If there is none, the model stays on them."""
    own_attention = model.hf.config._attn_implementation
    flat_layers.install(model.hf)
    model.is_flat = True
    if fault := fault_on_path(model, expected):
        model.hf.set_attn_implementation(own_attention)
        model.is_flat = False
    return fault


def fault_on_path(model: TransformersLM, expected: Tensor) -> str:
    """What goes wrong on the path that the model is set to, or "" if nothing does."""
    try:
        is_right = path_agrees(model, expected)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return first_line(error)
    return "" if is_right else "its logits change when rows are batched or cached"


def head_agrees(model: TransformersLM) -> bool:
    """Both ways run the very same operations here, so even in bfloat16 the check can be tight."""

    def agrees() -> bool:
        hidden = model.read_whole(torch.tensor(PROMPTS[:1], device=model.device))[0]
        return close(model.head(hidden), own_logits(model, PROMPTS[0]), 0.02)

    def louder(layer: Any, inputs: Any, logits: Tensor) -> Tensor:
        return logits * (LOUD / logits.abs().max())

    with model.hf.get_output_embeddings().register_forward_hook(louder):
        agrees_when_loud = agrees()
    return agrees_when_loud and agrees()


def path_agrees(model: TransformersLM, expected: Tensor) -> bool:
    """Read the rows as the loss does, and then a token at a time as the sampler does."""
    at_once = model.read(PROMPTS, REPLIES).unflatten(0, (len(PROMPTS), -1))
    cache = sampling_copy(model).new_cache(PROMPTS, len(REPLIES[0]))
    steps = [cache.prefill()]
    for tokens in torch.tensor(REPLIES, device=model.device).T[:-1]:
        steps.append(cache.feed(tokens))
    tolerance = 0.1
    if model.compute_dtype == torch.float32:  # which some GPU kernels round to TF32's 10 bits
        tolerance = 1e-2 if model.device.type == "cuda" else 1e-3
    ours = (at_once, torch.stack(steps, dim=1))
    return all(close(model.head(hidden), expected, tolerance) for hidden in ours)


def own_logits(model: TransformersLM, ids: Ids) -> Tensor:
    with model.autocast():
        row = torch.tensor([ids], device=model.device)
        return model.hf(input_ids=row, use_cache=False).logits[0]


def close(ours: Tensor, theirs: Tensor, tolerance: float) -> bool:
    gap = (ours.float() - theirs.float()).abs().max()
    return bool(gap <= tolerance * theirs.float().abs().max())
