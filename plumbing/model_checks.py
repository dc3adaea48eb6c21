"""What can be refused about a language model from its config.json, before any weights are read."""

from collections.abc import Collection
from typing import Any

import torch

from plainloop.models import hub, lora, tensor_files, transformers_loading
from plainloop.models.disk import read_json
from plainloop.models.loading import LoRAKeys, TuningKeys, is_classifier, unsupported
from plainloop.models.messages import UserError, refuse_any, require, say, warn


def adapter_settings(adapter: str) -> dict[str, Any]:
    """Its adapter_config.json, unless it is a variant of LoRA that we would compute wrongly."""
    if not adapter:
        return {}
    settings = read_json(hub.find(adapter, "adapter") / "adapter_config.json")
    try:
        lora.refuse_variants(settings)
    except ValueError as error:
        raise UserError(f"adapter {adapter}: {error}") from None
    return settings


def check_lora_keys(
    keys: LoRAKeys, adapter: str, typed: Collection[str], given: Collection[str]
) -> None:
    """An adapter keeps its shape. A config may serve new adapters too, but a typed key is meant."""
    settings = adapter_settings(adapter)
    own = {"lora_rank": settings.get("r"), "lora_alpha": settings.get("lora_alpha")}
    clashing = [key for key in own if key in given and vars(keys)[key] != own[key]]
    own["lora_targets"] = settings.get("target_modules")
    if keys.lora_targets == ["all-linear"]:  # its files cannot tell whether those are all
        say(f"the adapter {adapter} keeps its own lora_targets: {own['lora_targets']}")
    elif keys.lora_targets and not adapts_just(adapter, keys.lora_targets):
        clashing.append("lora_targets")
    for key in clashing:
        clash = f"{key} is {vars(keys)[key]}, but the adapter {adapter} has {own[key]}"
        if key in typed:
            raise UserError(
                f"{clash}. Leave {key} out to go on training it. For a new adapter, merge that one "
                "with mode=export, and start from the export"
            )
        warn(f"the config's {clash}, and keeps that")


def adapts_just(adapter: str, targets: list[str]) -> bool:
    [file] = hub.weight_files(adapter, "adapter")
    layers = {name.partition(".lora_")[0] for name in tensor_files.Saved(file) if ".lora_" in name}
    picked = [{layer for layer in layers if lora.matches(layer, target)} for target in targets]
    return all(picked) and set().union(*picked) == layers


def refuse_classifier(name: str, config: dict[str, Any], adapter: dict[str, Any]) -> None:
    if is_classifier(config) or adapter.get("task_type") == "SEQ_CLS":
        raise UserError(f"model: {name} is a classifier, and writes no text. Name it in rewards")


def check_4_bits(
    name: str, config: dict[str, Any], tuning: TuningKeys | None, is_tiny: bool
) -> None:
    is_stored_so = transformers_loading.is_4bit(config)
    if not is_stored_so and not (tuning and tuning.quantize == "nf4"):
        return
    trains_all = tuning and tuning.lora_rank == 0
    needs = {
        "LoRA, since 4-bit weights cannot be trained: set lora_rank=16": trains_all,
        "shard=false": tuning and tuning.shard,
        "a real checkpoint, not a tiny model": is_tiny or config["model_type"] == "char_lstm",
        "weights that are not in MXFP4": transformers_loading.is_mxfp4(config),
    }
    if is_stored_so:
        refuse_any(f"model: {name} is stored in 4 bits, and needs", needs)
    refuse_any("quantize=nf4 needs", needs)
    for package in ("bitsandbytes", "accelerate"):
        require(package, "bitsandbytes", "a model in 4 bits")


def check_sharding(
    config: dict[str, Any], tuning: TuningKeys, adapter: str, optimizer: str
) -> None:
    needs = {
        "lora_rank=0: an adapter has next to nothing to split": tuning.lora_rank > 0,
        "whole weights: merge the adapter with mode=export, and name export/": adapter,
        "torch 2.9 or later": torch.__version__ < "2.9",
        "optimizer=adamw, since the others need whole tensors": optimizer != "adamw",
        f"Llama, Qwen2 or Qwen3, but this model has {unsupported(config)}": unsupported(config),
    }
    refuse_any("shard=true needs", needs)
