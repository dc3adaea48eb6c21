"""Write a language model as a folder that transformers or peft reads."""

import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import disk, hub, lora, tensor_files, transformers_loading
from .decoder import LM
from .disk import read_json
from .template_files import templates_in
from .tokenizer import Tokenizer


def network(model: Any) -> Any:
    """The module whose parameter names are those of the checkpoint."""
    return getattr(model, "hf", model)


def save_model(
    model: LM,
    tokenizer: Tokenizer,
    folder: Path,
    base: str,  # the checkpoint that it was loaded from
    adapter: str = "",  # and the adapter, if any. The tokenizer's files come from these two
    *,
    merged: bool = False,  # write whole weights, even if the model has an adapter
    dtype: str = "float32",  # of whole weights
    base_as: str = "",  # how an adapter is to name its base, if not as `base`
) -> None:
    """Write the model's adapter, or whole weights. The other ranks call `send_parts` meanwhile."""
    if merged or not lora.lora_layers(model):
        write_weights(model, folder, dtype)
        if has_score(model):
            call_it_a_classifier(folder / "config.json", tokenizer.pad_id)
    else:
        write_adapter(model, folder, base_as or base, "" if base_as else hub.commit(base))
    copy_tokenizer(base, adapter, folder)
    if has_score(model):
        name_the_padding(folder, tokenizer.spell([tokenizer.pad_id]))

    # A base model names only the end of a document, but this one has learned to end its turn.
    settings = folder / "generation_config.json"
    ends = {"eos_token_id": tokenizer.eos_ids}
    disk.write_json(settings, read_json(settings, optional=True) | ends)


def send_parts(model: LM) -> None:
    """With shard=true, each rank holds a part of the weights that the first rank is writing."""
    if model.is_sharded:
        tensor_files.send(own_weights(model))


def has_score(model: LM) -> bool:
    return hasattr(network(model), "score")


def write_adapter(model: LM, folder: Path, base: str, commit: str) -> None:
    """With all that peft needs to find the base, and to load it under the right class."""
    settings: dict[str, Any] = {"task_type": "CAUSAL_LM"}
    if has_score(model):
        settings = {"task_type": "SEQ_CLS", "modules_to_save": ["score"]}
    elif getattr(model, "towers", []):  # the class for text alone has other names for its layers
        own_class = type(network(model))
        mapping = {"base_model_class": own_class.__name__, "parent_library": own_class.__module__}
        settings = {"auto_mapping": mapping}
    if commit:
        base = base.partition("@")[0]
        settings["revision"] = commit
    lora.save_adapter(network(model), folder, base, **settings)


def call_it_a_classifier(path: Path, pad_id: int) -> None:
    """So that AutoModelForSequenceClassification reads a reward model's one score."""
    config = read_json(path)
    family = config.get("architectures", ["Llama"])[0].partition("For")[0]
    config["architectures"] = [family.removesuffix("LMHeadModel") + "ForSequenceClassification"]
    config |= {"id2label": {0: "LABEL_0"}, "label2id": {"LABEL_0": 0}, "pad_token_id": pad_id}
    if "text_config" in config:  # with towers, transformers looks for it here
        config["text_config"]["pad_token_id"] = pad_id
    disk.write_json(path, config)


def name_the_padding(folder: Path, pad_token: str) -> None:
    """So that a reward model's tokenizer pads a batch with the token that the model passes over.

    It pads on the right: on the left, padding would shift the positions of a short text.
    """
    settings = folder / "tokenizer_config.json"
    if (folder / "tokenizer.json").exists():  # a tiny model has none
        padding = {"pad_token": pad_token, "padding_side": "right"}
        disk.write_json(settings, read_json(settings, optional=True) | padding)
    older = folder / "special_tokens_map.json"
    if older.exists():
        disk.write_json(older, read_json(older) | {"pad_token": pad_token})


def write_weights(model: Any, folder: Path, dtype: str) -> None:
    """All the weights, with any adapter merged in, and config.json."""
    if not hasattr(model, "hf"):
        tensor_files.write_tensors(folder / "model.safetensors", cast(own_weights(model), dtype))
        config = model.config
    else:  # transformers renames and fuses some weights as it reads them, so it must write them too
        always_float32 = model.hf._keep_in_fp32_modules_strict or ()
        weights = cast(lora.merged_weights(model.hf), dtype, always_float32)
        if model.lacks_head:
            for name in transformers_loading.head_weights(model.hf):
                del weights[name]
        model.hf.save_pretrained(folder, state_dict=weights)
        config = read_json(folder / "config.json")
    if dtype != "float32":
        config = {"dtype": dtype} | config  # a config that names no dtype means float32
    disk.write_json(folder / "config.json", with_dtype(config, dtype))


def own_weights(model: LM) -> dict[str, Tensor]:
    weights = lora.merged_weights(model)
    if model.config.get("tie_word_embeddings") or model.lacks_head:
        del weights["lm_head.weight"]  # it is the embedding, and a file holds each tensor once
    return weights


def cast(weights: dict[str, Tensor], dtype: str, spared: Any = ()) -> dict[str, Tensor]:
    """The weights in `dtype`, but for those with one of `spared` in their names."""
    copies: dict[tuple[int, torch.Size], Tensor] = {}  # tied weights must stay one tensor
    for name, weight in weights.items():
        is_spared = not weight.is_floating_point() or any(word in name for word in spared)
        if dtype == "bfloat16" and not is_spared:
            weights[name] = copies.setdefault((weight.data_ptr(), weight.shape), weight.bfloat16())
    return weights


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
    sources = [hub.find(name) for name in (base, adapter) if name]
    # A template has several possible homes, so all of it must come from one source.
    templated = [source for source in sources if has_template(source)] or sources
    for source in sources:
        for pattern in hub.TOKENIZER_FILES:
            if source == templated[-1] or pattern not in hub.TEMPLATE_FILES:
                for path in source.glob(pattern):
                    copy = folder / path.relative_to(source)
                    copy.parent.mkdir(exist_ok=True)
                    shutil.copyfile(path, copy)

    # The adapter's tokenizer_config.json may have replaced the only home of the base's template.
    if has_template(templated[-1]) and not has_template(folder):
        template = read_json(templated[-1] / "tokenizer_config.json")["chat_template"]
        settings = folder / "tokenizer_config.json"
        disk.write_json(settings, read_json(settings) | {"chat_template": template})


def has_template(folder: Path) -> bool:
    return any(templates_in(folder).values())
