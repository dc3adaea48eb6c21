"""Any sequence classifier under transformers' own class, frozen, perhaps with a peft adapter.

This serves what `load_model` does not: encoders such as BERT, and heads with several labels.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import hub, loading, lora
from .messages import UserError, require, told_as
from .tensor_files import Saved
from .transformers_loading import without_load_report


def load_classifier(base: str, adapter: str, dtype: torch.dtype) -> tuple[Any, Any]:
    """transformers' tokenizer and model."""
    transformers = require("transformers", "hf", "a classifier as a reward")
    transformers.logging.disable_progress_bar()
    folder = hub.weight_files(base)[0].parent
    whole = whole_weights(adapter) if adapter else {}
    has_own_tokenizer = adapter and (hub.find(adapter) / "tokenizer_config.json").exists()
    tokenizer_folder = hub.find(adapter) if has_own_tokenizer else folder

    with told_as(f"transformers cannot load {base}"), without_load_report():
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            tokenizer_folder, trust_remote_code=False
        )
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if labels := label_count(folder, whole):
            config.num_labels = labels
        model, found = transformers.AutoModelForSequenceClassification.from_pretrained(
            folder,
            config=config,
            dtype=dtype,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **hub.LOADING_RULES,
        )
    # transformers draws these at random, and every score would be noise.
    drawn = {*found["missing_keys"], *(name for name, *_ in found["mismatched_keys"])}
    if missing := drawn - whole.keys():
        raise UserError(f"{adapter or base} lacks the weight {min(missing)}")

    if adapter:
        put_weights(model, whole, adapter)
        loading.load_adapter(model, adapter, skip=[lora.PREFIX + name for name in whole])
        text = model.config.get_text_config()
        if text.pad_token_id is None:  # as in `scorers.pad_id`
            text.pad_token_id = tokenizer.pad_token_id
    return tokenizer, model.eval().requires_grad_(False)


def whole_weights(adapter: str) -> dict[str, Tensor]:
    """What peft saves beside A and B: the head, and any other of its `modules_to_save`."""
    [file] = hub.weight_files(adapter, "adapter")
    saved = Saved(file)
    return {key.removeprefix(lora.PREFIX): saved[key] for key in saved if ".lora_" not in key}


def label_count(folder: Path, whole: dict[str, Tensor]) -> int:
    """How many labels an adapter's head has, which peft does not write down. 0 if it has none."""
    if not whole:
        return 0
    transformers = require("transformers", "hf")

    def outline(labels: int) -> dict[str, Tensor]:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        config.num_labels = labels
        with torch.device("meta"):
            return transformers.AutoModelForSequenceClassification.from_config(config).state_dict()

    # The last layer is the one whose shape depends on the number of labels.
    one = outline(1)
    two = outline(2)
    last = [name for name in whole if name in one and one[name].shape != two[name].shape]
    return len(whole[last[0]]) if last else 0


def put_weights(model: Any, whole: dict[str, Tensor], adapter: str) -> None:
    """An embedding may have more rows than the base's, for tokens that were added."""
    params = dict(model.named_parameters())
    for name, weight in whole.items():
        if ".original_module." in name:  # peft may also save the layer as it was before training
            continue
        param = params.get(name.replace(".base_layer.", ".").replace(".modules_to_save.", "."))
        if param is None or param.shape[1:] != weight.shape[1:]:
            raise UserError(f"adapter {adapter}: {name} does not fit this model")
        param.data = weight.to(param.dtype)
