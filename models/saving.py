"""Write a language model as a folder that transformers or peft reads. Skip on a first reading."""

import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from models import hf, lora, sharding
from models.decoder import LM
from models.transformers_lm import TransformersLM
from plumbing import split_tensors, storage
from plumbing.messages import read_json


def write_adapter(model: LM, folder: Path, base: str) -> None:
    """The adapter alone. It names its base, and for a hub model the very commit."""
    commit = "" if base.startswith("..") else hf.commit(base)
    if commit:
        base = base.partition("@")[0]
    lora.save_adapter(model.network, folder, base, "CAUSAL_LM", commit)


def write_weights(model: LM, folder: Path, dtype: str) -> None:
    """All the weights, with any adapter merged in, and config.json."""
    if isinstance(model, TransformersLM):
        # transformers renames and fuses some weights as it reads them, so it must write them too.
        always_float32 = getattr(model.hf, "_keep_in_fp32_modules_strict", None) or ()
        weights = cast(lora.merged_weights(model.hf), dtype, tuple(always_float32))
        model.hf.save_pretrained(folder, state_dict=weights)
        config = read_json(folder / "config.json")
    elif sharding.is_sharded(model):
        folder.mkdir(parents=True, exist_ok=True)
        split_tensors.write(folder / "model.safetensors", own_weights(model), {"format": "pt"})
        config = model.config
    else:
        storage.write_tensors(folder / "model.safetensors", cast(own_weights(model), dtype))
        config = model.config

    if dtype != "float32":
        config = {"dtype": dtype} | config  # a config that names no dtype means float32
    storage.write_json(folder / "config.json", with_dtype(config, dtype))


def send_shards(model: LM) -> None:
    """What the other ranks do while the first is in `write_weights`."""
    if sharding.is_sharded(model):
        split_tensors.send(own_weights(model))


def own_weights(model: LM) -> dict[str, Tensor]:
    weights = lora.merged_weights(model)
    if model.config.get("tie_word_embeddings"):
        del weights["lm_head.weight"]  # it is the embedding, and a file holds each tensor once
    return weights


def cast(weights: dict[str, Tensor], dtype: str, spared: tuple[str, ...] = ()) -> dict[str, Tensor]:
    """The weights in `dtype`, but for those with one of `spared` in their names."""
    if dtype == "float32":
        return weights
    copies: dict[tuple[int, torch.Size], Tensor] = {}  # tied weights must stay one tensor
    result = dict(weights)
    for name, weight in weights.items():
        if weight.is_floating_point() and not any(word in name for word in spared):
            place = (weight.data_ptr(), weight.shape)
            result[name] = copies.setdefault(place, weight.to(getattr(torch, dtype)))
    return result


def with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """The config, saying `dtype` wherever it or a config inside it names one."""
    result = dict(config)
    for key, value in config.items():
        if key in ("dtype", "torch_dtype"):
            result[key] = dtype
        elif isinstance(value, dict) and key.endswith("_config"):
            result[key] = with_dtype(value, dtype)
    return result


def copy_tokenizer(base: str, adapter: str, folder: Path) -> None:
    """Copy the tokenizer, template and processor files. Those beside the adapter win."""
    files = files_in(hf.find(base), hf.TOKENIZER_FILES)
    if adapter:
        adapter_folder = hf.find(adapter, "adapter")
        if has_template(adapter_folder):
            # A template has several possible homes, and the base's must not hide the adapter's.
            for name in files_in(hf.find(base), hf.TEMPLATE_FILES):
                del files[name]
        files |= files_in(adapter_folder, hf.TOKENIZER_FILES)

    for name, path in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, folder / name)

    # The adapter's tokenizer_config.json may have replaced the only home of the base's template.
    template = template_in_settings(hf.find(base))
    if template and not has_template(folder):
        settings = folder / "tokenizer_config.json"
        storage.write_json(settings, read_json(settings) | {"chat_template": template})


def files_in(folder: Path, patterns: list[str]) -> dict[Path, Path]:
    """The files that match, by their names within the folder."""
    paths = [path for pattern in patterns for path in folder.glob(pattern)]
    return {path.relative_to(folder): path for path in paths}


def has_template(folder: Path) -> bool:
    return bool(files_in(folder, hf.TEMPLATE_FILES) or template_in_settings(folder))


def template_in_settings(folder: Path) -> Any:
    settings = folder / "tokenizer_config.json"
    return read_json(settings).get("chat_template") if settings.exists() else None
