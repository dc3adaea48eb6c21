"""Hooks that let a model of transformers read our flat list of tokens (rows.py), and use our cache.

Only two kinds of layer mix tokens. Attention has a hook of transformers' own. A layer with a state
(Qwen3.5's linear attention, LFM2's convolution, Mamba) gets a subclass that does the like. Both
find the list in the argument `flat_tokens`, which transformers hands down to them.

Shapes: B rows, T tokens, N tokens in the list, D hidden width, H heads, E head width.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .attention import Variant
from .messages import require
from .rows import State, Tokens

KNOWN_LAYERS = {"full_attention", "sliding_attention", "linear_attention", "conv", "mlp", "moe"}


def may_fit(hf: Any) -> bool:
    """By its config. The probe's few tokens would not show attention in chunks of 8,192."""
    settings = hf.config.get_text_config()
    kinds = set(getattr(settings, "layer_types", None) or ())
    has_chunks = not kinds and getattr(settings, "attention_chunk_size", None)
    # transformers does not vouch for the hook in a model with linear attention, but it is there.
    has_hook = hf.is_backend_compatible() or "linear_attention" in kinds
    return kinds <= KNOWN_LAYERS and not has_chunks and has_hook


def install(hf: Any) -> None:
    require("transformers", "hf").AttentionInterface.register("plainloop_flat", flat_attention)
    hf.set_attn_implementation("plainloop_flat")
    for layer in hf.modules():
        # Every such layer that we know of begins with a short convolution along the row.
        has_convolution = any(isinstance(part, nn.Conv1d) for part in layer.children())
        if has_convolution and hasattr(layer, "layer_idx"):
            layer.__class__ = on_flat_rows(layer.__class__)


# --------------------------------------------------------------------------------------------------
# Attention


def flat_attention(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Any,
    flat_tokens: Tokens,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """What a layer calls in place of its own attention: (1, H, N, E) each -> (1, N, H, E)."""
    harmless = ("dropout", "position_ids", "use_cache", "cache_position")
    for name, value in (options | {"a mask": attention_mask}).items():
        if name not in harmless and value is not None and value is not False:
            raise NotImplementedError(f"attention with {name}")
    if bool(sliding_window) != has_window(module):  # it keeps its window in the mask alone
        raise NotImplementedError("attention that is not told its window")

    q, k, v = [x[0].transpose(0, 1).to(v.dtype).contiguous() for x in (q, k, v)]
    variant = Variant(scaling, sliding_window, softcap, s_aux)
    return flat_tokens.attend(module.layer_idx, q, k, v, variant)[None], None


def has_window(module: Any) -> bool:
    """By the config, from which transformers would make the mask."""
    if kinds := getattr(module.config, "layer_types", None):
        return kinds[module.layer_idx] == "sliding_attention"
    return bool(getattr(module.config, "sliding_window", None))


# --------------------------------------------------------------------------------------------------
# Layers with a state


@functools.cache
def on_flat_rows(own_class: Any) -> type:
    class OnFlatRows(own_class):
        def forward(self, hidden_states: Tensor, *args: Any, **options: Any) -> Tensor:
            if "flat_tokens" not in options:
                return super().forward(hidden_states, *args, **options)
            tokens = options["flat_tokens"]
            return tokens.scan(self.layer_idx, self.recurrence, hidden_states[0])[None]

        def recurrence(self, x: Tensor, mask: Tensor | None, state: State) -> tuple[Tensor, State]:
            cache = LayerCache(state)
            return super().forward(x, cache=cache, attention_mask=mask), cache.state

    OnFlatRows.__name__ = own_class.__name__
    return OnFlatRows


class LayerCache:
    """One layer's state, behind the methods of transformers' `Cache` that such a layer calls.

    Theirs writes each new state over the old one, which a backward pass would still need.
    """

    def __init__(self, state: State) -> None:
        self.state = dict(state)

    def get_conv_state(self, layer: int, state_idx: int = 0) -> Tensor | None:
        return self.state.get(f"conv {state_idx}")

    def update_conv_state(
        self, x: Tensor, layer: int, conv_kernel_size: int, state_idx: int = 0
    ) -> Tensor:
        """x (B, channels, T), after the inputs that came just before it. The last few are kept."""
        before = self.get_conv_state(layer, state_idx)
        x = F.pad(x, (conv_kernel_size, 0)) if before is None else torch.cat([before, x], dim=2)
        self.state[f"conv {state_idx}"] = x[:, :, -conv_kernel_size:].contiguous()
        return x

    def get_recurrent_state(self, layer: int, state_idx: int = 0) -> Tensor | None:
        return self.state.get(f"recurrent {state_idx}")

    def update_recurrent_state(self, new: Tensor, layer: int, state_idx: int = 0) -> Tensor:
        self.state[f"recurrent {state_idx}"] = new
        return new

    # The rest is for speculative decoding, which keeps earlier states to go back to.

    def is_recording_past(self, layer: int) -> bool:
        return False

    def get_recurrent_states_to_keep(self, layer: int) -> int:
        return 0

    def increase_count(self, layer: int, state_idx: int) -> None:
        pass
