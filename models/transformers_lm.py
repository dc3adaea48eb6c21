"""Any other language model that transformers knows.

We call the model's body and its output layer apart, so that logits are made only where they are
needed. Most models take padding-free batches and our KV cache, through flat_layers.py. The
others take the path of padded.py. probe.py decides which.

A checkpoint that also reads images or sound has "towers" in front of its language model. We load
it whole, under its own class, so that adapters and exports have the names that its users expect.
Text never passes through a tower, so the towers stay frozen.

Shapes: B rows, T tokens, N tokens in a flat list, D hidden width.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from . import padded
from .decoder import LM
from .four_bits import is_experts
from .memory import recomputed
from .messages import UserError
from .rows import Ids, Tokens
from .transformers_loading import body_of, longrope_limit, renamer, towers


class TransformersLM(LM):
    is_flat = False  # until the probe has seen that it can be

    def __init__(self, hf: Any, config: dict[str, Any], dtype: torch.dtype) -> None:
        super().__init__()
        self.hf = hf
        self.settings = self.hf.config.get_text_config()  # with the class's defaults and aliases
        self.limit = longrope_limit(config)
        self.config = {
            "num_hidden_layers": self.setting("num_hidden_layers") or 1,
            "max_position_embeddings": self.limit or self.setting("max_position_embeddings"),
        }
        self.vocab_size = len(self.hf.get_output_embeddings().weight)
        self.compute_dtype = dtype
        self.eval()  # dropout stays off: the policy that is scored must be the policy that sampled

        body = body_of(hf)
        self.body_name = next(name for name, part in self.hf.named_modules() if part is body)
        self.towers = towers(hf)
        self.stored_name: Callable[[str], str] = str  # see `follow_stored_run`
        spare_questions(body)
        self.is_recordable = not has_experts_that_ask(body)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        """Each parameter under the name that it has in the run's checkpoints."""
        for name, param in super().named_parameters(*args, **kwargs):
            yield self.stored_name(name), param

    def setting(self, key: str) -> Any:
        return getattr(self.settings, key, None)

    def autocast(self) -> torch.autocast:
        is_bfloat16 = self.compute_dtype == torch.bfloat16
        return torch.autocast(self.device.type, torch.bfloat16, enabled=is_bfloat16)

    def read(self, prompts: Sequence[Ids], replies: Sequence[Ids]) -> Tensor:
        if self.is_flat:
            return super().read(prompts, replies)
        return padded.read(self, prompts, replies)

    def new_cache(self, prompts: list[Ids], max_new_tokens: int) -> Any:
        if self.is_flat:
            return super().new_cache(prompts, max_new_tokens)
        return padded.PaddedCache(self, prompts, max_new_tokens)

    def forward(self, tokens: Tokens) -> Tensor:
        """transformers sees one long row. It hands `flat_tokens` on to each of its layers."""
        ids = tokens.ids[None]
        hidden = self.run_body(ids, tokens.positions[None], tokens.longest, flat_tokens=tokens)[0]
        return hidden if tokens.predictors is None else hidden.index_select(0, tokens.predictors)

    def read_whole(self, ids: Tensor) -> Tensor:
        """(B, T) -> (B, T, D). Padding is on the right, where no real token sees it."""
        positions = torch.arange(ids.size(1), device=ids.device).expand_as(ids)
        return self.run_body(ids, positions, ids.size(1))

    def run_body(self, ids: Tensor, positions: Tensor, longest: int, **more: Any) -> Tensor:
        if self.limit and longest > self.limit:
            raise UserError(
                f"model: a row has more than {self.limit} tokens, where LongRoPE changes the "
                "encoding of every position. Shorten the rows, or see docs/models.md"
            )
        body = self.hf.get_submodule(self.body_name)
        inputs = {"input_ids": ids, "position_ids": positions, "use_cache": "cache" in more}
        with self.autocast(), recomputing_blocks(body, self.recomputes):
            return body(**inputs, **more).last_hidden_state

    def head(self, hidden: Tensor) -> Tensor:
        with self.autocast():
            logits = self.hf.get_output_embeddings()(hidden)

        # What some architectures do to their logits afterwards.
        if cap := self.setting("final_logit_softcapping"):  # Gemma
            logits = cap * torch.tanh(logits / cap)
        multiplier = self.setting("logit_scale") or 1  # Cohere
        divisor = self.setting("logits_scaling") or 1  # Granite
        if multiplier != divisor:
            logits = logits * (multiplier / divisor)
        return logits

    def follow_stored_run(self, checkpoints: Iterable[Path]) -> None:
        """Take the names and trainable weights of the run that is about to be resumed.

        A stored run may have these weights under the names of the class without towers. Or it may
        have trained the towers too, to no effect, and the optimizer's state is stored by position.
        """
        stored = []
        for path in checkpoints if self.towers else []:
            with contextlib.suppress(SafetensorError), safe_open(path, "pt") as file:
                stored = [key[len("model/") :] for key in file.keys() if key.startswith("model/")]
        self.stored_name = renamer(stored)
        prefixes = tuple(f"hf.{tower}." for tower in self.towers)
        if any(name.startswith(prefixes) for name in stored):
            self.towers = []


def has_experts_that_ask(body: nn.Module) -> bool:
    """PyTorch runs all experts in one kernel only in bfloat16, on an H100 or a B200.

    Elsewhere it asks the GPU which tokens each expert has. To be recorded, transformers would
    instead copy an expert's weights for each of its tokens, which is slower than no graph at all.
    """
    for layer in body.modules():
        for weight in layer.parameters(recurse=False):
            if weight.device.type == "cuda" and is_experts(layer, weight):
                generation, _ = torch.cuda.get_device_capability(weight.device)
                dtype = getattr(weight, "quant_state", weight).dtype
                return dtype != torch.bfloat16 or generation not in (9, 10)
    return False


def spare_questions(body: Any) -> None:
    """Some models ask the GPU something in every step, which a CUDA graph cannot do."""
    # GPT-2 asks whether a row is padded but has no mask. None of ours is.
    body.warn_if_padding_and_no_attention_mask = lambda *_: None
    for layer in body.modules():
        # These kinds of RoPE ask whether a row has passed some length. We allow none to.
        if getattr(layer, "rope_type", "") in ("longrope", "dynamic"):
            layer.rope_type = "default"


@contextlib.contextmanager
def recomputing_blocks(body: nn.Module, wanted: bool) -> Iterator[None]:
    """Activation checkpointing. transformers' own needs training mode, and so dropout."""
    blocks: Any = []
    if wanted:
        blocks = next(part for part in body.modules() if isinstance(part, nn.ModuleList))
    for block in blocks:
        block.forward = functools.partial(recomputed, block.forward)
    try:
        yield
    finally:
        for block in blocks:
            del block.forward  # the class's own method shows again
