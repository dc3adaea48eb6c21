"""Load a checkpoint through transformers, and tell from its config.json what kind it is."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from . import four_bits
from .hub import LOADING_RULES
from .messages import UserError, require, say, told_as


def from_pretrained(
    folder: Path,
    config: dict[str, Any],
    dtype: torch.dtype,
    device: torch.device,
    nf4: bool = False,
    nf4_experts: bool = False,
    is_headless: bool = False,  # a classifier's files, with no output layer of a language model
) -> Any:
    """The checkpoint as a language model."""
    transformers = require("transformers", "hf")
    transformers.logging.disable_progress_bar()
    options = LOADING_RULES | {"dtype": dtype, "use_safetensors": True}
    if nf4 or device.type == "cuda":
        # Each weight goes straight to the device. Otherwise every rank would first hold the whole
        # model in the host's memory.
        require("accelerate", "hf", "loading a model onto a GPU")
        options["device_map"] = {"": device}

    with told_as(f"model: transformers cannot load {folder}"):
        settings = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        auto_class = transformers.AutoModelForCausalLM
        with_images = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        if "text_config" in config and type(settings) in with_images:
            auto_class = transformers.AutoModelForImageTextToText
        # The class needs an output layer, though no score does. The embedding costs no memory.
        is_tied = getattr(settings, "tie_word_embeddings", False)
        if is_headless:
            settings.tie_word_embeddings = True
            options["config"] = settings

        if is_mxfp4(config):
            say(f"{folder} is stored in MXFP4, which cannot be trained, so it is being dequantised")
            options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
        elif nf4 and not is_4bit(config):
            with torch.device("meta"):  # only to learn the names of its parts
                outline = auto_class.from_config(settings)
            options["quantization_config"] = four_bits.settings(outline, towers(outline), dtype)
        experts = four_bits.quantising_experts() if nf4_experts else contextlib.nullcontext()
        report = without_load_report() if is_headless else contextlib.nullcontext()
        with experts, report:
            model, found = auto_class.from_pretrained(folder, output_loading_info=True, **options)
    missing = set(found["missing_keys"])
    if is_headless:
        model.config.tie_word_embeddings = is_tied
        missing -= head_weights(model)
    if missing:
        raise UserError(f"model: {folder} lacks the weight {min(missing)}")
    if nf4:
        four_bits.prepare(model, dtype)
    return model.to(device)


@contextlib.contextmanager
def without_load_report() -> Iterator[None]:
    """transformers prints a table of the weights that it missed or left over, such as `score`."""
    logging = require("transformers", "hf").logging
    before = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(before)


def head_weights(hf: Any) -> set[str]:
    """The names of the output layer's weight, and of its bias if it has one."""
    head = hf.get_output_embeddings()
    [name] = [name for name, layer in hf.named_modules() if layer is head]
    return {f"{name}.{key}" for key in head.state_dict()}


def body_of(hf: Any) -> nn.Module:
    """The network from token ids to hidden states."""
    return hf.get_decoder().base_model if has_towers(hf) else hf.base_model


def has_towers(hf: Any) -> bool:
    return hasattr(hf.config, "text_config")


def towers(hf: Any) -> list[str]:
    """The names of the parts that read images or sound: all but the body and the head."""
    return parts_beside(hf, [body_of(hf), hf.get_output_embeddings()]) if has_towers(hf) else []


def parts_beside(module: nn.Module, wanted: list[nn.Module]) -> list[str]:
    """The names of the largest submodules that hold none of `wanted`."""
    names = []
    for name, child in module.named_children():
        if child in wanted:
            continue
        if any(part in wanted for part in child.modules()):
            names += [f"{name}.{inner}" for inner in parts_beside(child, wanted)]
        else:
            names.append(name)
    return names


def renamer(names: Sequence[str]) -> Callable[[str], str]:
    """A function that finds which of `names` is meant by a name from another class of one model.

    One layer is model.layers.0 in a class for text alone, model.language_model.layers.0 in the
    class with towers, and language_model.model.layers.0 in older files.
    """

    def bare(name: str) -> str:
        return ".".join(part for part in name.split(".") if not part.endswith("model"))

    known = set(names)
    by_bare_name = {bare(name): name for name in names}
    return lambda name: name if name in known else by_bare_name.get(bare(name), name)


def is_causal(config: dict[str, Any]) -> bool:
    """Does a token read only those before it? In BERT or T5 it also reads those that follow."""
    text = config | (config.get("text_config") or {})
    if text.get("is_causal") is False or text.get("use_bidirectional_attention") in (True, "all"):
        return False
    if config.get("is_decoder"):
        return True
    auto = require("transformers.models.auto.modeling_auto", "hf")
    is_masked = config.get("model_type") in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return not is_masked and not config.get("is_encoder_decoder")


def is_mxfp4(config: dict[str, Any]) -> bool:
    """The 4-bit format that gpt-oss is published in. bfloat16 holds its values exactly."""
    return (config.get("quantization_config") or {}).get("quant_method") == "mxfp4"


def is_4bit(config: dict[str, Any]) -> bool:
    """Is it stored in bitsandbytes' 4 bits?"""
    return bool((config.get("quantization_config") or {}).get("load_in_4bit"))


def longrope_limit(config: dict[str, Any]) -> int:
    """The length beyond which LongRoPE (Phi) changes its frequencies, or 0 if there is none.

    It changes them for all earlier tokens and for all rows of the batch. A token's probability then
    depends on what comes after it, so the loss could not score what the sampler drew.
    """
    config = config | (config.get("text_config") or {})
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if rope.get("short_factor") == rope.get("long_factor"):
        return 0
    key = "original_max_position_embeddings"
    return config.get(key) or rope.get(key) or 0
