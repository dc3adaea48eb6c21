"""LoRA (Hu et al. 2021) in one file that needs only torch and safetensors. Adapters are saved in peft's layout.

A frozen layer y = W x becomes y = W x + (alpha / rank) B A x, with A (rank, in) and B (out, rank). B starts at zero,
so training starts from the very model that was loaded.

    add_lora(model, rank=16, alpha=32)   # then train the parameters that have requires_grad
    save_adapter(model, "adapter")
"""

import copy
import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

PREFIX = "base_model.model."  # peft's name for the model inside its wrapper
HEADS = ("lm_head", "embed_out")  # often tied to the embedding, which merging would then change too


def is_transposed(layer: nn.Module) -> bool:
    return (
        type(layer).__name__ == "Conv1D"
    )  # GPT-2's linear layer, which stores its weight as (in, out)


class LoRA(nn.Module):
    def __init__(self, base: Any, rank: int, alpha: float) -> None:
        super().__init__()
        outputs, inputs = base.weight.shape[::-1] if is_transposed(base) else base.weight.shape
        self.base, self.rank, self.alpha = base, rank, alpha
        # float32 even on a bfloat16 base, whose 8 bits of precision would swallow a small step whole. Drawn on the
        # CPU, so that a seed gives the same adapter on every device.
        a = (torch.rand(rank, inputs) * 2 - 1) / math.sqrt(inputs)
        self.lora_A = nn.Parameter(a.to(base.weight.device))
        self.lora_B = nn.Parameter(torch.zeros(outputs, rank, device=base.weight.device))
        self.keep: Tensor | None = None  # this step's dropout mask over the inputs

    @property
    def weight(self) -> Tensor:  # some models look at a layer's weight for its dtype or device
        return self.base.weight

    def masked_a(self) -> Tensor:
        """Dropping an input is the same as zeroing its column of A."""
        return self.lora_A if self.keep is None else self.lora_A * self.keep

    def forward(self, x: Tensor) -> Tensor:
        y = self.base(x)
        a = self.masked_a()
        low, b = F.linear(x, a.to(x.dtype)).to(y.dtype), self.lora_B.to(y.dtype)
        if y.dim() == 2:  # multiply, scale and add in one operation, with no new tensor
            return y.addmm_(low, b.T, alpha=self.alpha / self.rank)
        return y + F.linear(low * (self.alpha / self.rank), b)

    def merged_weight(self) -> Tensor:
        a = self.masked_a()
        left, right = (a.T, self.lora_B.T) if is_transposed(self.base) else (self.lora_B, a)
        return self.base.weight.to(torch.float32, copy=True).addmm_(
            left, right, alpha=self.alpha / self.rank
        )


def lora_layers(model: nn.Module) -> dict[str, LoRA]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, LoRA)}


def matches(name: str, target: str) -> bool:
    return name == target or name.endswith("." + target)


def add_lora(model: nn.Module, rank: int, alpha: float, targets: Sequence[str] = ()) -> None:
    """Freeze `model` and adapt the linear layers whose names end in a target: by default all but the output head."""
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if (isinstance(layer, nn.Linear) or is_transposed(layer))
        and type(layer).__name__
        != "NonDynamicallyQuantizableLinear"  # nn.MultiheadAttention never calls this one
        and any(
            p.requires_grad for p in layer.parameters()
        )  # what was frozen beforehand is left alone
        and name.split(".")[-1] not in HEADS
    }
    for target in targets:
        if not any(matches(name, target) for name in layers):
            known = ", ".join(sorted({name.split(".")[-1] for name in layers}))
            raise ValueError(f"{target} matches no layer that can be adapted; those are: {known}")
    if not layers:
        raise ValueError("the model has no trainable linear layer to adapt")
    model.requires_grad_(False)
    for name, layer in layers.items():
        if not targets or any(matches(name, target) for target in targets):
            model.set_submodule(name, LoRA(layer, rank, alpha))


def set_dropout(model: nn.Module, p: float, seed: int = 0) -> None:
    """Draw one mask a layer, to be used until the next call; p = 0 takes the masks away.

    peft draws anew for every token. One mask a step keeps the sampler and the loss on the same policy, and keeps the
    gradient the same however the batch is split.
    """
    generator = torch.Generator().manual_seed(seed)
    for layer in lora_layers(model).values():
        kept = torch.rand(layer.lora_A.size(1), generator=generator) >= p if p else None
        layer.keep = None if kept is None else kept.to(layer.lora_A) / (1 - p)


def frozen_copy(model: Any, keep_adapter: bool = False) -> Any:
    """The model as it is now, for use as a reference. Weights that are already frozen are shared, not copied.

    "Adapter off" would be the wrong reference for a run that starts from a trained adapter. A copy is always right.
    """
    twin = copy.deepcopy(
        model, {id(p): p for p in model.parameters() if not p.requires_grad}
    ).requires_grad_(False)
    for name, layer in lora_layers(twin).items():
        if not keep_adapter and not layer.lora_B.any():
            twin.set_submodule(name, layer.base)  # a new adapter adds zero: skip the work
    return twin


@contextmanager
def merged(model: nn.Module) -> Iterator[None]:
    """Sample inside this. Each adapter is added into a copy of its layer, so a token costs one product, not three.

    Only a small float32 model gains: a large one would pay too much memory, and bfloat16 would round the adapter away.
    """
    layers = lora_layers(model)
    weights = [layer.weight for layer in layers.values()]
    if sum(w.nbytes for w in weights) > 1 << 30 or any(w.dtype != torch.float32 for w in weights):
        layers, weights = {}, []
    try:
        for name, layer in layers.items():
            layer.base.weight = nn.Parameter(layer.merged_weight().detach(), requires_grad=False)
            model.set_submodule(name, layer.base)
        yield
    finally:  # put the very same tensors back: subtracting the adapter again would leave rounding errors
        for (name, layer), weight in zip(layers.items(), weights, strict=True):
            layer.base.weight = weight
            model.set_submodule(name, layer)


@torch.no_grad()
def merged_weights(model: nn.Module) -> dict[str, Tensor]:
    """The state dict of the same function with no adapter. The live weights are not touched."""
    weights = model.state_dict()
    for name, layer in lora_layers(model).items():
        del weights[f"{name}.lora_A"], weights[f"{name}.lora_B"]
        for key in layer.base.state_dict():
            weights[f"{name}.{key}"] = weights.pop(f"{name}.base.{key}")
        weights[f"{name}.weight"] = layer.merged_weight()
    return weights


def adapter_weights(model: nn.Module) -> dict[str, Tensor]:
    layers = lora_layers(model).items()
    return {
        f"{PREFIX}{name}.{ab}.weight": getattr(layer, ab)
        for name, layer in layers
        for ab in ("lora_A", "lora_B")
    }


def save_adapter(
    model: nn.Module, folder: str | Path, base: str = "", task_type: str | None = None
) -> None:
    layers, folder = lora_layers(model), Path(folder)
    first = next(iter(layers.values()))
    short = sorted(
        {name.split(".")[-1] for name in layers}
    )  # q_proj and so on, if those pick out the same layers
    exact = {name for name, _ in model.named_modules() if name.split(".")[-1] in short} == set(
        layers
    )
    config = {
        "peft_type": "LORA",
        "task_type": task_type,
        "base_model_name_or_path": base,
        "r": first.rank,
        "lora_alpha": first.alpha,
        "target_modules": short if exact else list(layers),
        "fan_in_fan_out": is_transposed(first.base),
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")
    weights = {name: weight.detach().cpu() for name, weight in adapter_weights(model).items()}
    save_file(weights, folder / "adapter_model.safetensors", {"format": "pt"})


@torch.no_grad()
def load_adapter(model: nn.Module, folder: str | Path) -> None:
    """Add a saved adapter, ours or peft's, ready for more training. Rank, alpha and targets are the adapter's own."""
    config = json.loads((Path(folder) / "adapter_config.json").read_text(encoding="utf-8-sig"))
    variants = (
        "use_dora",
        "rank_pattern",
        "alpha_pattern",
        "layer_replication",
        "alora_invocation_tokens",
    )
    if config.get("peft_type") != "LORA" or any(config.get(key) for key in variants):
        raise ValueError(
            f"only plain LoRA is supported, not {next((k for k in variants if config.get(k)), 'this')}"
        )
    saved = load_file(Path(folder) / "adapter_model.safetensors")
    alpha = config["lora_alpha"] * (math.sqrt(config["r"]) if config.get("use_rslora") else 1)
    names = [
        key.removeprefix(PREFIX).removesuffix(".lora_A.weight")
        for key in saved
        if key.endswith(".lora_A.weight")
    ]
    add_lora(model, config["r"], alpha, names)
    weights = adapter_weights(model)
    for key in sorted(saved.keys() | weights.keys()):
        if key not in saved or key not in weights or saved[key].shape != weights[key].shape:
            raise ValueError(f"{key} does not fit this model")
        weights[key].copy_(saved[key])
