"""From a checkpoint's folder or hub id to a tokenizer and a language model.

    tokenizer = load_tokenizer("ORG/NAME")
    model = load_model("ORG/NAME", device, TuningKeys(lora_rank=16))

Llama, Qwen2, Qwen3 and the tiny transformer run on our own decoder, and any other architecture on
transformers. So does a model whose weights are quantised.
"""

import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from . import (
    cpu,
    fast_path,
    four_bits,
    hub,
    lora,
    saving,
    scorers,
    sharding,
    template_files,
    tensor_files,
    tiny,
    transformers_loading,
)
from .decoder import LM, Decoder, rope_settings
from .devices import compute_dtype
from .disk import read_json
from .key_types import Positive, Training, Whole
from .messages import UserError, first_line, say
from .probe import probe
from .ranks import world_size
from .sampling_copy import has_room_for_a_copy
from .scorers import is_classifier
from .tokenizer import CharTokenizer, HFTokenizer, Tokenizer
from .transformers_lm import TransformersLM


@dataclass
class LoRAKeys:
    """The keys of a new adapter."""

    lora_rank: Whole = 0  # 0 trains every weight; an adapter that is started from brings its own
    lora_alpha: Positive = 32.0  # the adapter's output is scaled by alpha / rank
    # layer names; empty, or all-linear, means all linear layers but a language model's head and
    # frozen ones
    lora_targets: list[str] = field(default_factory=list)


@dataclass
class TuningKeys(LoRAKeys):
    """Which weights of a language model are trained, and how they are held in memory."""

    # nf4 is QLoRA: the frozen weights are kept in 4 bits; needs LoRA and the bitsandbytes extra
    quantize: Literal["none", "nf4"] = "none"
    # with quantize=nf4, a mixture's experts are kept in 4 bits too; false is faster, if they fit
    quantize_experts: bool = True
    # recompute activations in the backward pass: slower, far less memory
    activation_checkpointing: Training[bool] = False
    # split the weights, their gradients and Adam's state over the ranks; needs lora_rank=0
    shard: Training[bool] = False


def load_tokenizer(
    base: str,
    adapter: str = "",
    today: str = "",  # for a chat template that prints the date, as YYYY-MM-DD
    template: str = "",  # the source of a chat template, in place of the checkpoint's
) -> Tokenizer:
    """It is quick, and reads no weights."""
    config = read_config(base, adapter)
    if chars := read_json(hub.find(base) / "char_tokenizer.json", optional=True):
        return CharTokenizer(chars["special_tokens"])
    # Read the very files that a result would get: the base's, and over them the adapter's.
    with tempfile.TemporaryDirectory() as scratch:
        saving.copy_tokenizer(base, adapter, Path(scratch))
        shutil.copy(hub.find(base) / "config.json", scratch)
        if template:
            template_files.write_template(Path(scratch), template)
        tokenizer = HFTokenizer(Path(scratch), today)
    if scorers.is_scorer(base, adapter):
        tokenizer.pad_id = scorers.pad_id(base, adapter, tokenizer)
    if 0 < (limit := transformers_loading.longrope_limit(config)) < tokenizer.context:
        say(f"{base} is held to {limit} tokens, because of LongRoPE: see docs/models.md")
        tokenizer.context = limit
    return tokenizer


def read_config(name: str, adapter: str = "") -> dict[str, Any]:
    path = hub.find(name) / "config.json"
    if not path.exists():
        raise UserError(
            f"model: {name} has no config.json. For a run's result, name its final/ or export/"
        )
    config = read_json(path)
    is_readable = transformers_loading.is_mxfp4(config) or transformers_loading.is_4bit(config)
    if config.get("quantization_config") and not is_readable:
        how = f": model=BASE adapter={adapter}" if adapter else ""
        raise UserError(
            f"model: {name} is quantised, and not in bitsandbytes' 4 bits. Use the original "
            f"weights, which are often published under a name that ends in BF16{how}"
        )
    is_tiny = (path.parent / "char_tokenizer.json").exists()  # it must load without transformers
    if unsupported(config) and not is_tiny and not transformers_loading.is_causal(config):
        raise UserError(
            f"model: {name} is an encoder, and only causal language models can be trained. "
            "An encoder classifier can still be named in rewards"
        )
    return config


def unsupported(config: dict[str, Any]) -> str:
    """Why our own decoder would compute the checkpoint wrongly, or "" if it would not."""
    rope = rope_settings(config)
    if config.get("model_type") not in ("llama", "qwen2", "qwen3"):
        return f"model_type {config.get('model_type')}"
    if rope["rope_type"] not in ("default", "llama3"):
        return f"RoPE type {rope['rope_type']}"
    if (config | rope).get("partial_rotary_factor", 1) != 1:
        return "partial_rotary_factor"
    if config.get("use_sliding_window", config.get("sliding_window")):
        return "a sliding window"
    if config.get("hidden_act", "silu") != "silu":
        return f"hidden_act {config['hidden_act']}"
    if config.get("is_causal") is False:
        return "bidirectional attention"
    return ""


def load_model(
    base: str,
    device: torch.device,
    tuning: TuningKeys | None = None,  # with None, it stays frozen
    adapter: str = "",  # a saved one to put on it. Otherwise `tuning` may ask for a new one
    *,
    dtype: str = "auto",  # of the matrix products
    seed: int = 0,  # of a new adapter
    with_score: bool = False,  # give it a reward model's head
    exact: bool = False,  # keep every weight in float32, to be merged and written out
    only_scores: bool = False,  # it will read text, and never sample
    checkpoints: Iterable[Path] = (),  # those that may be restored into it
    quantised: dict[str, Any] | None = None,  # quantize and quantize_experts, for a frozen model
) -> LM:
    """The parameters that are to be trained have requires_grad."""
    files = hub.weight_files(base)
    folder = hub.find(base)
    config = read_json(folder / "config.json")
    is_tuned = tuning is not None
    tuning = tuning or TuningKeys(**quantised or {})
    trains_all = is_tuned and tuning.lora_rank == 0
    is_lstm = config.get("model_type") == "char_lstm"
    score = scorers.saved_score(base, adapter) if with_score else None
    is_headless = is_classifier(config) and not scorers.has_lm_head(files)

    # Two dtypes: the matrix products have one, and the weights may be stored in another. Weights
    # that are trained must be float32, because bfloat16 would round a step of 1e-6 away.
    products = compute_dtype(dtype, device, tiny=(folder / "char_tokenizer.json").exists())
    if exact or is_lstm:
        products = torch.float32
    stored = torch.float32 if trains_all else products

    is_4bit = tuning.quantize == "nf4" or transformers_loading.is_4bit(config)
    if is_4bit:
        sharding.map_large_tensors(device)

    model: Any
    if is_4bit or (unsupported(config) and not is_lstm):
        nf4_experts = tuning.quantize == "nf4" and tuning.quantize_experts
        hf = transformers_loading.from_pretrained(
            folder, config, stored, device, is_4bit, nf4_experts, is_headless
        )
        if is_4bit and exact:
            hf = four_bits.dequantised(hf, stored)  # the adapter was trained on these values
        model = TransformersLM(hf, config, products)
        model.lacks_head = is_headless and not hf.config.tie_word_embeddings
        probe(model)
        model.follow_stored_run(checkpoints)
    elif is_lstm:  # it keeps a list of its own weights, so they cannot be swapped
        model = tiny.build(config)
        for param, tensor in weights_for(model, files):
            param.data.copy_(tensor)
    else:
        model = empty_network(folder, config)
        if is_headless and not config.get("tie_word_embeddings"):
            model.lm_head.weight = model.model.embed_tokens.weight
            model.lacks_head = True
        if tuning.shard and world_size() > 1:
            model.compute_dtype = products
            model.checkpointing = tuning.activation_checkpointing
            sharding.load(model, weights_for(model, files), device)
            return model
        # Each weight goes straight to the device, so the host never holds the whole model.
        for placeholder, tensor in weights_for(model, files):
            torch.utils.swap_tensors(placeholder, nn.Parameter(tensor.to(device, stored)))
    model.compute_dtype = products
    model.checkpointing = tuning.activation_checkpointing

    if with_score:
        add_score(model, score)
    if adapter:
        load_adapter(saving.network(model), adapter)
    if trains_all:
        lora.merge(model)
    if trains_all or not is_tuned:
        model.requires_grad_(trains_all)
    towers = getattr(model, "towers", [])
    for tower in towers:
        saving.network(model).get_submodule(tower).requires_grad_(False)
    if tuning.lora_rank > 0 and not adapter:
        add_adapter(tuning, saving.network(model), seed, towers)

    if device.type == "cpu" and isinstance(model, TransformersLM) and products == torch.float32:
        cpu.speed_up(model)
    if device.type == "cpu" and isinstance(model, Decoder) and not fast_path.switches.compiles:
        cpu.speed_up(model)
        if not exact:
            store_as_published(model, only_scores)
    return model.to(device)


def empty_network(folder: Path, config: dict[str, Any]) -> LM:
    """On the meta device tensors have only shapes, so no random weights are drawn in vain."""
    try:
        with torch.device("meta"):
            return Decoder(config)
    except KeyError as error:
        raise UserError(f"model: {folder / 'config.json'} lacks the key {error}") from None


def weights_for(model: LM, files: list[Path]) -> Iterator[tuple[nn.Parameter, Tensor]]:
    """Each parameter with its value, one at a time, so that the model is never held twice.

    This is strict: a weight that is left over or left out means that we built the wrong model.
    """
    saved = {name: file for file in map(tensor_files.Saved, files) for name in file}
    # A tied weight is one parameter under two names, and the files may hold either or both.
    names_of: dict[nn.Parameter, list[str]] = {}
    for name, param in model.named_parameters(remove_duplicate=False):
        names_of.setdefault(param, []).append(name)

    for param, names in names_of.items():
        values = [saved.pop(name)[name] for name in names if name in saved]
        if not values:
            raise UserError(f"model: {files[0].parent} lacks the weight {names[0]}")
        if values[0].shape != param.shape or not torch.equal(values[0], values[-1]):
            raise UserError(f"model: {' = '.join(names)} does not fit {files[0].parent}'s config")
        yield param, values[0]
    for name in saved:
        # Old checkpoints store what the config says, and scorers.py reads a reward model's head.
        if not name.endswith(("rotary_emb.inv_freq", "score.weight")):
            raise UserError(f"model: {name} does not fit {files[0].parent}'s config")


def store_as_published(model: Decoder, only_scores: bool) -> None:
    """Frozen weights that were published in bfloat16 go back to it, and are widened for each use.

    That costs little in a pass of many tokens, so a model that only scores, such as a teacher, does
    it with all its blocks. One that samples does it with attention alone, to make room for the
    sampler's copy, and not at all if it is too large to get such a copy.
    """
    gets_a_copy = has_room_for_a_copy(model)
    for name, weight in model.model.layers.named_parameters():
        is_spare = only_scores or (gets_a_copy and ".self_attn." in name)
        if is_spare and not weight.requires_grad and torch.equal(weight.bfloat16().float(), weight):
            weight.data = weight.bfloat16()


@torch.no_grad()
def add_score(model: LM, saved: Tensor | None) -> None:
    """A reward model's head: one number from a hidden state. A new one starts at 0."""
    hidden = model.read([[0]], [[0]])
    score = nn.Linear(hidden.size(1), 1, bias=False, device=hidden.device)
    saving.network(model).score = score
    if saved is None:
        score.weight.zero_()
    elif saved.shape == score.weight.shape:
        score.weight.copy_(saved)
    else:
        raise UserError(f"model: its width is {hidden.size(1)}, which score.weight does not fit")


def add_adapter(keys: LoRAKeys, network: nn.Module, seed: int, towers: Sequence[str] = ()) -> None:
    torch.manual_seed(seed)  # every rank must draw the same adapter
    targets = [] if keys.lora_targets == ["all-linear"] else keys.lora_targets  # as peft says it
    try:
        lora.add_lora(network, keys.lora_rank, keys.lora_alpha, targets, spared=towers)
    except ValueError as error:
        raise UserError(f"lora_targets: {error}") from error


def load_adapter(network: nn.Module, adapter: str, skip: Sequence[str] = ()) -> None:
    [file] = hub.weight_files(adapter, "adapter")
    rename = transformers_loading.renamer(list(lora.linear_layers(network)))
    try:
        lora.load_adapter(network, file.parent, rename, skip)
    except (KeyError, ValueError, SafetensorError) as error:
        raise UserError(f"adapter {adapter}: {first_line(error)}") from error
    say(f"loaded the adapter {adapter}")
