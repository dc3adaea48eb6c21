"""LoRA: fine-tune a large model by learning a small correction to each of its matrices.

(Hu et al. 2021, arXiv 2106.09685.) This file needs only torch and safetensors. Copy it anywhere.

The idea. Fine-tuning turns a layer's weight W into W + D. Instead of learning all of D, learn two
thin matrices whose product stands in for it, and leave W frozen:

    y = W x + (alpha / rank) B A x        W is (out, in), A is (rank, in), B is (out, rank)

A and B together are the "adapter". For a 4096 x 4096 layer at rank 16 they hold 131,072 numbers
where W holds 16.8 million, which is less than 1%.

What it saves. A trained weight costs 16 bytes: itself, its gradient and Adam's two averages, all in
float32. A frozen weight costs 2, in bfloat16. LoRA saves less time than memory, since the backward
pass must still go through every layer to reach the adapters of the first.

Use it on any PyTorch model, such as one from transformers:

    model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    add_lora(model, rank=16, alpha=32)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4)
    ...                                   # train as usual
    save_adapter(model, "adapter")        # a folder that load_adapter and the peft library read

The first two sections are the whole method. The others serve the training scripts.
"""

import copy
import json
import math
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

# --------------------------------------------------------------------------------------------------
# One adapted layer


class LoRA(nn.Module):
    """A frozen linear layer, `base`, with a trainable adapter beside it."""

    def __init__(self, base: Any, rank: int, alpha: float) -> None:
        super().__init__()
        self.base = base
        self.rank = rank
        self.alpha = alpha
        outputs, inputs = base.weight.T.shape if is_transposed(base) else shape_of(base.weight)

        # B starts at zero, so B A is zero and training starts from the very model that was loaded.
        # A must then be random: the gradient of each is a product with the other, so if both were
        # zero neither would ever move. It is drawn as nn.Linear draws its weights, and on the CPU,
        # so that a seed gives the same adapter on every device.
        a = (torch.rand(rank, inputs) * 2 - 1) / math.sqrt(inputs)
        b = torch.zeros(outputs, rank)

        # Both stay float32 on a bfloat16 model. bfloat16 keeps under three digits, so adding a step
        # of 0.00001 to a weight of 0.01 would give 0.01 again.
        self.lora_A = nn.Parameter(a.to(base.weight.device))
        self.lora_B = nn.Parameter(b.to(base.weight.device))
        self.keep: Tensor | None = None  # (in,) the dropout mask, while `set_dropout` has drawn one

    def forward(self, x: Tensor) -> Tensor:
        """(..., in) -> (..., out)"""
        y = self.base(x)

        # Compute B (A x), never (B A) x: B A is as large as W, while A x is `rank` numbers a token.
        low = F.linear(x, self.masked_a().to(x.dtype)).to(y.dtype)  # (..., rank)
        b = self.lora_B.to(y.dtype)

        # B A x is a sum of `rank` terms. Dividing by the rank keeps a larger one from also acting
        # as a larger learning rate. Alpha is then a plain knob for the adapter's strength.
        scale = self.alpha / self.rank

        # y + scale * low B^T. addmm does that in one operation, with no tensor for the product.
        if y.dim() == 2:
            return y.addmm_(low, b.T, alpha=scale)
        # It takes only matrices. And this y may be a view, which autograd forbids us to overwrite.
        y_rows = y.reshape(-1, y.size(-1))
        low_rows = low.reshape(-1, self.rank)
        return torch.addmm(y_rows, low_rows, b.T, alpha=scale).view_as(y)

    def masked_a(self) -> Tensor:
        """A, after dropout. Dropping input i is the same as zeroing column i of A."""
        return self.lora_A if self.keep is None else self.lora_A * self.keep

    def merged_weight(self) -> Tensor:
        """W + (alpha / rank) B A, in float32. A plain layer with this weight computes the same."""
        weight = self.base.weight.to(torch.float32, copy=True)
        scale = self.alpha / self.rank
        if is_transposed(self.base):
            return weight.addmm_(self.masked_a().T, self.lora_B.T, alpha=scale)
        return weight.addmm_(self.lora_B, self.masked_a(), alpha=scale)

    @property
    def weight(self) -> Tensor:
        """The frozen W. Some models look at a layer's weight to learn its dtype or device."""
        return self.base.weight


def shape_of(weight: Any) -> torch.Size:
    """QLoRA's W is in bitsandbytes' 4 bits: a list of bytes, with its shape beside it."""
    return getattr(weight, "quant_state", weight).shape


def is_transposed(layer: nn.Module) -> bool:
    """GPT-2 has a linear layer of its own, misnamed Conv1D, that stores W as (in, out)."""
    return type(layer).__name__ == "Conv1D"


# --------------------------------------------------------------------------------------------------
# Adapting a model

# The output layer is not adapted. It often shares its weight with the input embedding, and merging
# an adapter into one would change the other too. A reward model's, `score`, is trained whole.
LM_HEADS = ("lm_head", "embed_out")
HEADS = (*LM_HEADS, "score")


def add_lora(
    model: nn.Module,
    rank: int,
    alpha: float,
    targets: Sequence[str] = (),
    spared: Sequence[str] = (),  # submodules to leave alone, such as a vision tower
) -> None:
    """Freeze `model`, and replace its linear layers by adapted ones, in place.

    `targets` picks layers by the end of their names, as in ["q_proj", "v_proj"], the paper's
    choice. With none, every linear layer is adapted. What was frozen beforehand is left alone.
    """
    names = [name for name, layer in linear_layers(model).items() if is_trainable(layer)]
    for part in spared:
        names = [name for name in names if not f"{name}.".startswith(f"{part}.")]
    for target in targets:
        if not any(matches(name, target) for name in names):
            known = ", ".join(sorted({last_part(name) for name in names}))
            raise ValueError(f"{target} matches no layer that can be adapted; those are: {known}")
    if not names:
        raise ValueError("the model has no trainable linear layer to adapt")
    if targets:
        names = [name for name in names if any(matches(name, target) for target in targets)]
    adapt(model, names, rank, alpha)


def adapt(model: nn.Module, names: Sequence[str], rank: int, alpha: float) -> None:
    """Freeze first and adapt second, so that only the new A and B have requires_grad."""
    model.requires_grad_(False)
    switch_off_fused_encoders(model)
    for name in names:
        model.set_submodule(name, LoRA(model.get_submodule(name), rank, alpha))
    for weight in score_weights(model).values():
        weight.requires_grad_(True)


def switch_off_fused_encoders(model: nn.Module) -> None:
    """PyTorch's own encoder has a fast path that reads its layers' weights, past any adapter."""
    for layer in model.modules():
        if isinstance(layer, nn.TransformerEncoderLayer):
            layer.activation_relu_or_gelu = 0  # only that path reads this, and needs it to be set
        if isinstance(layer, nn.TransformerEncoder):
            layer.use_nested_tensor = False


def score_weights(model: Any) -> dict[str, Tensor]:
    has_one = isinstance(getattr(model, "score", None), nn.Linear)
    return {f"{PREFIX}score.weight": model.score.weight} if has_one else {}


def linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    """The layers that can take an adapter, by name, as in "model.layers.0.self_attn.q_proj"."""
    layers = {}
    for name, layer in model.named_modules():
        is_linear = isinstance(layer, nn.Linear) or is_transposed(layer)
        # nn.MultiheadAttention only reads this layer's weight, so it would bypass an adapter.
        is_bypassed = type(layer).__name__ == "NonDynamicallyQuantizableLinear"
        if is_linear and not is_bypassed and last_part(name) not in HEADS:
            layers[name] = layer
    return layers


def lora_layers(model: nn.Module) -> dict[str, LoRA]:
    """The layers that have an adapter, by name."""
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, LoRA)}


def is_trainable(module: nn.Module) -> bool:
    """A 4-bit weight never has a gradient, but nobody has chosen to freeze it."""
    return any(p.requires_grad or hasattr(p, "quant_state") for p in module.parameters())


def matches(name: str, target: str) -> bool:
    return name == target or name.endswith("." + target)


def last_part(name: str) -> str:
    return name.split(".")[-1]


# --------------------------------------------------------------------------------------------------
# During training: dropout, the reference, and sampling


def set_dropout(model: nn.Module, p: float, seed: int = 0) -> None:
    """Hide a share p of each adapter's inputs until the next call. p = 0 shows them all again.

    Ordinary dropout draws a new mask in every pass. The model that is scored would then differ from
    the one that sampled, and the gradient would depend on how the batch is split. So a script draws
    one mask a layer, and keeps it for a whole step.
    """
    generator = torch.Generator().manual_seed(seed)
    for layer in lora_layers(model).values():
        if p == 0:
            layer.keep = None
            continue
        kept = torch.rand(layer.lora_A.size(1), generator=generator) >= p
        # The inputs that stay are scaled up, so that on average the output is unchanged.
        layer.keep = kept.to(layer.lora_A) / (1 - p)


def frozen_copy(model: Any, keep_adapter: bool = False) -> Any:
    """The model as it is now, which later training will not change: the reference of DPO and GRPO.

    Frozen weights are shared, not copied, so under LoRA this takes almost no memory. Switching the
    adapter off would be as cheap, but is the wrong reference for a run that starts from a trained
    adapter. `keep_adapter` is for a copy whose adapter the caller will write to.
    """
    # deepcopy's second argument lists the objects that it has copied already, by id. Listing an
    # object as its own copy makes the two models share it.
    shared = [p for p in model.parameters() if not p.requires_grad] + frozen_parts(model)
    # weight_norm leaves a computed weight on its layer, which deepcopy refuses. Every pass makes
    # it anew, so it too can be shared.
    attributes = [value for layer in model.modules() for value in vars(layer).values()]
    shared += [value for value in attributes if isinstance(value, Tensor) and not value.is_leaf]
    twin = copy.deepcopy(model, {id(part): part for part in shared})
    twin.requires_grad_(False)

    for name, layer in lora_layers(twin).items():
        adds_nothing = not layer.lora_B.any()
        if adds_nothing and not keep_adapter:
            twin.set_submodule(name, layer.base)  # spare every pass the work of adding zero
    return twin


def frozen_parts(model: nn.Module) -> list[nn.Module]:
    """The submodules that training never touches, such as a text encoder or an autoencoder."""
    parts = []
    for child in model.children():
        if isinstance(child, LoRA):
            continue
        has_weights = len(list(child.parameters())) > 0
        if has_weights and not is_trainable(child) and not lora_layers(child):
            parts.append(child)
        else:
            parts += frozen_parts(child)
    return parts


def factors(layer: Any) -> tuple[Tensor, Tensor]:
    """A^T and B^T, with the dropout and the scale in them. A plain layer has those of rank 0."""
    if isinstance(layer, LoRA):
        return layer.masked_a().T, layer.lora_B.T * (layer.alpha / layer.rank)
    outputs, inputs = layer.weight.shape
    return layer.weight.new_empty(inputs, 0), layer.weight.new_empty(0, outputs)


# --------------------------------------------------------------------------------------------------
# After training: merge the adapter into the weights, or save it alone


@torch.no_grad()
def merge(model: nn.Module) -> None:
    """Add each adapter into its layer for good. The model is a plain one again, and as fast."""
    for name, layer in lora_layers(model).items():
        layer.base.weight.data = layer.merged_weight().to(layer.weight.dtype)
        model.set_submodule(name, layer.base)


@torch.no_grad()
def merged_weights(model: nn.Module) -> dict[str, Tensor]:
    """The state dict that the model would have after `merge`. The model itself is not changed."""
    weights = model.state_dict()
    for name, layer in lora_layers(model).items():
        del weights[f"{name}.lora_A"]
        del weights[f"{name}.lora_B"]
        for key in layer.base.state_dict():  # the weight, and perhaps a bias
            weights[f"{name}.{key}"] = weights.pop(f"{name}.base.{key}")
        weights[f"{name}.weight"] = layer.merged_weight()
    return weights


# Adapters are stored as the peft library stores them, since other tools read that layout: a folder
# with adapter_config.json and adapter_model.safetensors. The rest of this file is that format.

PREFIX = "base_model.model."  # peft puts this before every layer's name


def adapter_weights(model: nn.Module) -> dict[str, Tensor]:
    """Every A and B, under the name that it has in the file."""
    weights = score_weights(model)
    for name, layer in lora_layers(model).items():
        weights[f"{PREFIX}{name}.lora_A.weight"] = layer.lora_A
        weights[f"{PREFIX}{name}.lora_B.weight"] = layer.lora_B
    return weights


def save_adapter(model: nn.Module, folder: str | Path, base: str = "", **settings: Any) -> None:
    """Write the adapter. `base` is the checkpoint that it belongs on, and `settings` are peft's.

    Names are relative to `model`, so pass the very module that the adapter will be loaded on.
    """
    layers = list(lora_layers(model).values())
    if not layers:
        raise ValueError("the model has no adapter to save: call add_lora first")
    config = {
        "peft_type": "LORA",
        "task_type": None,
        # A model from transformers knows where it was loaded from.
        "base_model_name_or_path": base or getattr(model, "name_or_path", ""),
        "r": layers[0].rank,
        "lora_alpha": layers[0].alpha,
        "target_modules": target_modules(model),
        "fan_in_fan_out": is_transposed(layers[0].base),
    }
    weights = {name: weight.detach().cpu() for name, weight in adapter_weights(model).items()}

    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config | settings, indent=2) + "\n")
    save_file(weights, folder / "adapter_model.safetensors", {"format": "pt"})


def target_modules(model: nn.Module) -> list[str] | str:
    """The shortest way to tell peft which layers have an adapter, and which have none."""
    adapted = list(lora_layers(model))
    others = [name for name, _ in model.named_modules() if name not in adapted]
    short_names = sorted({last_part(name) for name in adapted})
    for targets in (short_names, adapted):
        # peft matches a list against the ends of names, so a target can catch too much.
        endings = tuple("." + target for target in targets)
        if not any(f".{name}".endswith(endings) for name in others):
            return targets
    return "|".join(re.escape(name) for name in adapted)  # a string must match a whole name


@torch.no_grad()
def load_adapter(
    model: nn.Module,
    folder: str | Path,
    rename: Callable[[str], str] | None = None,
    skip: Collection[str] = (),  # tensors of the file that the caller loads itself
) -> None:
    """Add a saved adapter, ours or peft's, ready for more training. It brings its rank and alpha.

    `rename` turns a layer's name in the file into its name in `model`, where the two differ.
    """
    config = json.loads((Path(folder) / "adapter_config.json").read_bytes())
    refuse_variants(config)
    rank = config["r"]
    alpha = config["lora_alpha"]
    if config.get("use_rslora"):
        alpha *= math.sqrt(rank)  # this variant divides by sqrt(rank) where we divide by the rank

    layers = linear_layers(model)
    saved = {}
    names = set()
    for key, tensor in load_file(Path(folder) / "adapter_model.safetensors").items():
        if key in skip:
            continue
        if key in score_weights(model):
            saved[key] = tensor
            continue
        name, _, matrix = key.removeprefix(PREFIX).partition(".lora_")
        if rename:
            name = rename(name)
        if name not in layers:
            raise ValueError(f"{key} belongs to no layer of this model that can be adapted")
        saved[f"{PREFIX}{name}.lora_{matrix}"] = tensor
        names.add(name)
    if not names:
        raise ValueError("adapter_model.safetensors holds no weights")

    adapt(model, sorted(names), rank, alpha)
    weights = adapter_weights(model)
    saved = score_weights(model) | saved  # a reward model may start from a policy's adapter
    for key in sorted(saved.keys() | weights.keys()):
        if key not in saved or key not in weights or saved[key].shape != weights[key].shape:
            raise ValueError(f"{key} does not fit this model")
        weights[key].copy_(saved[key])


# Settings of peft's under which an adapter is more than the equation at the top of this file.
VARIANTS = """
    use_dora use_qalora use_bdlora rank_pattern alpha_pattern layer_replication lora_bias
    trainable_token_indices target_parameters alora_invocation_tokens arrow_config kasa_config
""".split()
# Ways to start A and B that leave W as it was. Others, such as PiSSA and OLoRA, move a part of W
# into the adapter, which then gives wrong results on the original W.
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


def refuse_variants(config: dict[str, Any]) -> None:
    """Loading one of these as plain LoRA would give a different model, with no error."""
    found = [key for key in VARIANTS if config.get(key)]
    trained_whole = set(config.get("modules_to_save") or ())
    if trained_whole - {"score", "classifier"} and config.get("task_type") != "SEQ_CLS":
        found.append("modules_to_save")
    if config.get("peft_type") != "LORA":
        found.append(f"peft_type={config.get('peft_type')}")
    if config.get("init_lora_weights", True) not in PLAIN_STARTS:
        found.append(f"init_lora_weights={config['init_lora_weights']}")
    if config.get("bias", "none") != "none":
        found.append(f"bias={config['bias']}")
    if found:
        raise ValueError(
            f"only plain LoRA is supported, not {' and '.join(found)}. "
            "Merge it with peft's merge_and_unload(), and start from the merged model"
        )
