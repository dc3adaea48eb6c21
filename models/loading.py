"""From the `model` key to a tokenizer and a language model.

    load_tokenizer   first, because it is quick and makes every check that needs no weights
    load_model       the model that training starts from, or in another mode what it has learned
    load_reference   the model as it was at step 0
    load_named       a second model, such as a teacher, that `another_model` has made a config for

Llama, Qwen2, Qwen3 and the tiny transformer run on our own decoder, and any other architecture on
transformers. So does a model whose weights are quantised.
"""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from plainloop.plumbing.config import RunConfig

from . import (
    checkpoints,
    cpu,
    four_bits,
    hub,
    lora,
    saving,
    sharding,
    tensor_files,
    tiny,
    transformers_loading,
)
from .decoder import LM, Decoder, rope_settings
from .devices import compute_dtype
from .disk import read_json
from .key_types import (
    Count,
    Fraction,
    Free,
    Positive,
    Sampling,
    Shaping,
    Training,
    Weights,
    Whole,
)
from .memory import CPU_MEMORY
from .messages import UserError, first_line, refuse_any, require, say, warn
from .probe import probe
from .ranks import world_size
from .tokenizer import CharTokenizer, HFTokenizer, Tokenizer
from .transformers_lm import TransformersLM


@dataclass
class LMConfig(RunConfig):
    """The keys of every script that reads a language model."""

    # transformer or lstm (tiny, made on the spot), a folder, or a hub id, perhaps as NAME@REVISION
    model: Weights = "transformer"
    # a peft LoRA adapter to start from; it brings its own rank, alpha and targets
    adapter: Weights = ""
    # hidden size of a tiny model, a multiple of 8; null: 64, or 128 for the lstm
    width: Count | None = None
    layers: Count | None = None  # its depth; null: 2, or 1 for the lstm
    # supervised steps that make a tiny model, once; null: 800, or 2000 for the lstm
    warm_steps: Whole | None = None
    warm_batch: Count = 32  # examples in each step of a tiny model's warm start
    warm_lr: Positive = 5e-3  # the peak learning rate of that warm start, which always uses SOAP
    # wrap a plain string in the chat template
    chat: Shaping[Literal["auto", "true", "false"]] = "auto"
    system_prompt: Shaping[Sampling[str]] = ""  # put before every prompt that has none of its own
    # builds the prompt from a row's columns, as in "{context}\n{question}"
    prompt_template: Shaping[str] = ""
    answer_column: Shaping[str] = ""  # the column that holds the answer, with dots for nesting
    # arguments for the chat template, as in {enable_thinking: false}; a row's own column wins
    chat_template_kwargs: Shaping[dict[str, Any]] = field(default_factory=dict)
    micro_batch: Free[Count] = 1024  # the most rows in one pass on each rank; it only bounds memory
    # the most tokens in one pass on each rank; it only bounds memory. null: as many as are
    # measured to fill 45% of a GPU's spare memory, or 0.9 GiB on a CPU
    micro_tokens: Free[Count | None] = None
    # torch.compile; auto is true on CUDA in a run of 100 steps or more. false also turns off the
    # sampler's CUDA graphs
    compile: Free[Literal["auto", "true", "false"]] = "auto"

    # A script sets these. They are no keys.
    usual_rates = (1e-5, 1e-5)  # for a real model: with all its weights trained, and with LoRA
    gives_scores = False  # a reward model has a `score` layer

    @property
    def is_tiny(self) -> bool:
        return self.model in tiny.DEFAULTS

    def starting_weights(self) -> dict[str, Any]:
        return hub.starting_weights(self)

    def job_defaults(self, given: dict[str, Any]) -> dict[str, Any]:
        defaults: dict[str, Any] = {}
        is_real = not self.is_tiny
        with contextlib.suppress(UserError):  # `load_tokenizer` will say what is wrong
            base, adapter = hub.sources(self)
            is_real = is_real and not (hub.find(base) / "char_tokenizer.json").exists()
            if adapter or not self.is_tiny:
                defaults |= hub.prompt_keys(adapter or base)
            if adapter and "lora_rank" not in given:  # go on training it
                saved = read_json(hub.find(adapter, "adapter") / "adapter_config.json")
                defaults["lora_rank"] = saved.get("r", 1)
        if is_real:
            defaults |= self.real_model_defaults(defaults | given)
        return {key: value for key, value in defaults.items() if hasattr(type(self)(), key)}

    def real_model_defaults(self, given: dict[str, Any]) -> dict[str, Any]:
        full_rate, lora_rate = self.usual_rates
        defaults = {"lr": lora_rate if given.get("lora_rank") else full_rate, "max_length": None}
        if self.has_fixed_rows and self.data and "steps" not in given:
            defaults["epochs"] = 1.0
        return defaults


@dataclass
class TuningKeys:
    """More keys, for the scripts that also train one."""

    lora_rank: Whole = 0  # 0 trains every weight; an adapter that is started from brings its own
    lora_alpha: Positive = 32.0  # the adapter's output is scaled by alpha / rank
    # layer names; empty means all linear layers but the head
    lora_targets: list[str] = field(default_factory=list)
    # share of the adapter's inputs that is dropped, with one mask a step
    lora_dropout: Fraction = 0.0
    # nf4 is QLoRA: the frozen weights are kept in 4 bits; needs LoRA and the bitsandbytes extra
    quantize: Literal["none", "nf4"] = "none"
    # with quantize=nf4, a mixture's experts are kept in 4 bits too; false is faster, if they fit
    quantize_experts: bool = True
    # recompute activations in the backward pass: slower, far less memory
    activation_checkpointing: Training[bool] = False
    # the most completions decoded at once on each rank; fewer are, if their KV cache would not fit
    sample_batch: Free[Count] = 1024
    # split the weights, their gradients and Adam's state over the ranks; needs lora_rank=0
    shard: Training[bool] = False


# --------------------------------------------------------------------------------------------------
# The tokenizer, and what can be refused before any weights are read


def load_tokenizer(cfg: LMConfig, task: Any) -> Tokenizer:
    base, adapter = hub.sources(cfg)
    is_scorer = False
    if adapter:
        settings = read_json(hub.find(adapter, "adapter") / "adapter_config.json")
        is_scorer = settings.get("task_type") == "SEQ_CLS"
        try:
            lora.refuse_variants(settings)
        except ValueError as error:
            raise UserError(f"adapter {adapter}: {error}") from None

    if base in tiny.DEFAULTS:
        config = tiny.new_config(cfg, task)
        tokenizer: Tokenizer = tiny.new_tokenizer(task)
    else:
        config = read_config(base, adapter)
        tokenizer = read_tokenizer(cfg, base, adapter)
        for key, value in hub.prompt_keys(adapter or base).items():
            if getattr(cfg, key, None) == value and cfg.kept_as != "teacher":
                say(f"keeping the {key} that {cfg.adapter or cfg.model} was trained with")
    if (is_classifier(config) or is_scorer) and not cfg.gives_scores:
        raise UserError(
            f"model: {cfg.model} is a classifier, and writes no text. Name it in rewards"
        )
    if in_4_bits(cfg, config):
        refuse_with_4_bits(cfg, base, config)
    if 0 < (limit := transformers_loading.longrope_limit(config)) < tokenizer.context:
        say(f"{cfg.model} is held to {limit} tokens, because of LongRoPE: see docs/models.md")
        tokenizer.context = limit

    if cfg.chat == "true" and not tokenizer.template:
        raise UserError(f"chat is true, but {cfg.model} has no chat template")
    if cfg.warm_steps and not cfg.is_tiny and cfg.mode == "train":
        warn(
            f"warm_steps only makes a tiny model, so {cfg.model} gets none. "
            "To teach it your examples first, run sft.py and start from that run's final/"
        )
    if getattr(cfg, "shard", False) and cfg.mode == "train":
        refuse_with_shards(cfg, adapter, config)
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
    return config


def is_classifier(config: dict[str, Any]) -> bool:
    return "ForSequenceClassification" in str(config.get("architectures"))


def in_4_bits(cfg: Any, config: dict[str, Any]) -> bool:
    return getattr(cfg, "quantize", "") == "nf4" or transformers_loading.is_4bit(config)


def refuse_with_4_bits(cfg: Any, base: str, config: dict[str, Any]) -> None:
    keys = vars(cfg)  # a frozen model's config has few of them
    is_tiny = cfg.is_tiny or config["model_type"] == "char_lstm"
    needs = {
        "LoRA, since 4-bit weights cannot be trained: set lora_rank=16": keys.get("lora_rank") == 0,
        "shard=false": keys.get("shard"),
        "a real checkpoint, not a tiny model": is_tiny,
        "empty vllm_urls: the servers would sample from other weights": keys.get("vllm_urls"),
        "weights that are not in MXFP4": transformers_loading.is_mxfp4(config),
    }
    if transformers_loading.is_4bit(config):
        refuse_any(f"model: {base} is stored in 4 bits, and needs", needs)
    refuse_any("quantize=nf4 needs", needs)
    for package in ("bitsandbytes", "accelerate"):
        require(package, "bitsandbytes", "a model in 4 bits")


def refuse_with_shards(cfg: Any, adapter: str, config: dict[str, Any]) -> None:
    needs = {
        "lora_rank=0: an adapter has next to nothing to split": cfg.lora_rank > 0,
        "whole weights: merge the adapter with mode=export, and name export/": adapter,
        "torch 2.9 or later": torch.__version__ < "2.9",
        "optimizer=adamw, since the others need whole tensors": cfg.optimizer != "adamw",
        f"Llama, Qwen2 or Qwen3, but this model has {unsupported(config)}": unsupported(config),
    }
    refuse_any("shard=true needs", needs)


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
    return ""


def read_tokenizer(cfg: LMConfig, base: str, adapter: str) -> Tokenizer:
    if chars := read_json(hub.find(base) / "char_tokenizer.json", optional=True):
        return CharTokenizer(chars["special_tokens"])
    # Read the very files that a result would get: the base's, and over them the adapter's.
    with tempfile.TemporaryDirectory() as scratch:
        saving.copy_tokenizer(base, adapter, Path(scratch))
        shutil.copy(hub.find(base) / "config.json", scratch)
        return HFTokenizer(Path(scratch), cfg.run_folder.started())


# --------------------------------------------------------------------------------------------------
# The model


def load_model(cfg: LMConfig, task: Any, device: torch.device) -> LM:
    """To train: the starting policy. In another mode: its result, or else the last checkpoint."""
    final = cfg.folder / cfg.result
    if cfg.mode == "train":
        return starting_model(cfg, task, device)
    if not cfg.run_folder.has_result():
        model = starting_model(cfg, task, device)
        cfg.run_folder.load_unfinished(checkpoints.trainable(model))
        return model
    if (final / "config.json").exists():  # whole weights, which need no base
        return assemble(cfg, str(final), "", device)
    hub.check_weights(cfg)
    base, _ = hub.sources(cfg)  # the base may have moved since final/ wrote down its place
    return assemble(cfg, base, str(final), device)


def load_reference(cfg: LMConfig, task: Any, model: LM) -> Any:
    """Call this before the training loop, which restores a checkpoint into `model`."""
    if cfg.mode == "train":
        return sharding.frozen_copy(model)
    return starting_model(cfg, task, model.device) if cfg.mode == "eval" else None


def starting_model(cfg: LMConfig, task: Any, device: torch.device) -> LM:
    hub.check_weights(cfg)
    return load_named(cfg, task, device)


@contextlib.contextmanager
def another_model(cfg: LMConfig, name: str, key: str) -> Iterator[LMConfig]:
    """The config of a second model in the run, which `key` names. Errors then name that key too."""
    if not name:
        raise UserError(f"{key} must name a model: a folder or a hub id")
    shared = "mode out_dir seed device dtype compile task_args micro_batch micro_tokens".split()
    other = LMConfig(model=name, **{one: getattr(cfg, one) for one in shared})
    other = replace(other, **other.job_defaults({}))
    other.kept_as = key
    other.gives_scores = key == "rewards"
    try:
        yield other
    except UserError as error:
        message = str(error).removeprefix("model: ").replace("model=NEW_PATH", f"{key}=NEW_PATH")
        raise UserError(f"{key}: {message}") from None


def load_named(cfg: LMConfig, task: Any, device: torch.device) -> LM:
    """What `model` and `adapter` name. It stays frozen unless the config has TuningKeys."""
    base, adapter = hub.sources(cfg)
    if base in tiny.DEFAULTS:
        base = str(tiny.warm_started(cfg, task))
    return assemble(cfg, base, adapter, device)


def assemble(cfg: Any, base: str, adapter: str, device: torch.device) -> LM:
    """A checkpoint, with a saved adapter or a new one. What is to train has requires_grad."""
    files = hub.weight_files(base)
    folder = hub.find(base)
    config = read_json(folder / "config.json")
    is_tuned = isinstance(cfg, TuningKeys)
    trains_all = is_tuned and cfg.lora_rank == 0
    is_lstm = config.get("model_type") == "char_lstm"
    is_sharded = is_tuned and cfg.shard and cfg.mode == "train" and world_size() > 1

    # Two dtypes: the matrix products have one, and the weights may be stored in another. Weights
    # that are trained must be float32, because bfloat16 would round a step of 1e-6 away.
    products = compute_dtype(cfg.dtype, device, tiny=(folder / "char_tokenizer.json").exists())
    if cfg.mode == "export" or is_lstm:
        products = torch.float32
    stored = torch.float32 if trains_all else products

    is_4bit = in_4_bits(cfg, config)
    if is_4bit:
        sharding.map_large_tensors(device)

    model: Any
    if is_4bit or (unsupported(config) and not is_lstm):
        nf4_experts = is_tuned and cfg.quantize == "nf4" and cfg.quantize_experts
        hf = transformers_loading.from_pretrained(
            folder, config, stored, device, is_4bit, nf4_experts
        )
        if is_4bit and cfg.mode == "export":
            hf = four_bits.dequantised(hf, stored)  # the adapter was trained on these values
        model = TransformersLM(hf, config, products)
        probe(model)
        model.follow_stored_run(cfg.run_folder.checkpoints().values())
    elif is_lstm:  # it keeps a list of its own weights, so they cannot be swapped
        model = tiny.build(config)
        for param, tensor in weights_for(model, files):
            param.data.copy_(tensor)
    else:
        model = empty_network(folder, config)
        if is_sharded:
            model.compute_dtype = products
            model.checkpointing = cfg.activation_checkpointing
            sharding.load(model, weights_for(model, files), device)
            return model
        # Each weight goes straight to the device, so the host never holds the whole model.
        for placeholder, tensor in weights_for(model, files):
            torch.utils.swap_tensors(placeholder, nn.Parameter(tensor.to(device, stored)))
    model.compute_dtype = products
    model.checkpointing = is_tuned and cfg.activation_checkpointing

    if cfg.gives_scores:
        add_score(model, files)
    if adapter:
        load_adapter(saving.network(model), adapter)
    if trains_all:
        lora.merge(model)
    if trains_all or not is_tuned:
        model.requires_grad_(trains_all)
    towers = getattr(model, "towers", [])
    for tower in towers:
        saving.network(model).get_submodule(tower).requires_grad_(False)
    if is_tuned and not trains_all and not adapter:
        add_adapter(cfg, saving.network(model), towers)

    if device.type == "cpu" and isinstance(model, TransformersLM) and products == torch.float32:
        cpu.speed_up(model)
    if device.type == "cpu" and isinstance(model, Decoder) and cfg.compile != "true":
        cpu.speed_up(model)
        if cfg.mode != "export":
            store_as_published(model, only_scores=cfg.kept_as != "base")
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
        # Old checkpoints store what the config says, and `add_score` reads a reward model's head.
        if not name.endswith(("rotary_emb.inv_freq", "score.weight")):
            raise UserError(f"model: {name} does not fit {files[0].parent}'s config")


def store_as_published(model: Decoder, only_scores: bool) -> None:
    """Frozen weights that were published in bfloat16 go back to it, and are widened for each use.

    That costs little in a pass of many tokens, so a model that only scores, such as a teacher, does
    it with all its blocks. One that samples does it with attention alone, to make room for the
    sampler's copy, and not at all if it is too large to get such a copy.
    """
    blocks = model.model.layers
    gets_a_copy = sum(weight.nbytes for weight in blocks.parameters()) < CPU_MEMORY // 2
    for name, weight in blocks.named_parameters():
        is_spare = only_scores or (gets_a_copy and ".self_attn." in name)
        if is_spare and not weight.requires_grad and torch.equal(weight.bfloat16().float(), weight):
            weight.data = weight.bfloat16()


@torch.no_grad()
def add_score(model: LM, files: list[Path]) -> None:
    """A reward model's head: one number from a hidden state. A new one starts at 0."""
    hidden = model.read([[0]], [[0]])
    score = nn.Linear(hidden.size(1), 1, bias=False, device=hidden.device)
    saving.network(model).score = score
    score.weight.zero_()
    for saved in map(tensor_files.Saved, files):
        if "score.weight" in saved:
            if saved["score.weight"].shape != score.weight.shape:
                raise UserError(f"model: {files[0].parent} has several labels, and not one score")
            score.weight.copy_(saved["score.weight"])


def add_adapter(cfg: Any, network: nn.Module, towers: Sequence[str] = ()) -> None:
    torch.manual_seed(cfg.seed)  # every rank must draw the same adapter
    try:
        lora.add_lora(network, cfg.lora_rank, cfg.lora_alpha, cfg.lora_targets, spared=towers)
    except ValueError as error:
        raise UserError(f"lora_targets: {error}") from error


def load_adapter(network: nn.Module, adapter: str) -> None:
    [file] = hub.weight_files(adapter, "adapter")
    rename = transformers_loading.renamer(list(lora.linear_layers(network)))
    try:
        lora.load_adapter(network, file.parent, rename)
    except (KeyError, ValueError, SafetensorError) as error:
        raise UserError(f"adapter {adapter}: {first_line(error)}") from error
    say(f"loaded the adapter {adapter}")
