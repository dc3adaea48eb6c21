"""What a reward model's checkpoint holds, whoever saved it: we, transformers or peft.

A reward model is a causal language model with one more weight, `score.weight`, of shape (1, D).
It turns the hidden state of the last token that is not padding into the score. The weight is in the
adapter, or else in the base. `load_model(with_score=True)` loads all of these.
"""

from pathlib import Path
from typing import Any

from torch import Tensor

from . import hub, lora
from .disk import read_json
from .messages import UserError
from .tensor_files import Saved
from .tokenizer import HFTokenizer


def is_classifier(config: dict[str, Any]) -> bool:
    return "ForSequenceClassification" in str(config.get("architectures"))


def is_scorer(base: str, adapter: str) -> bool:
    """Is the base a sequence classifier, or was the adapter trained on one?"""
    if is_classifier(read_json(hub.find(base) / "config.json", optional=True)):
        return True
    if not adapter:
        return False
    settings = read_json(hub.find(adapter, "adapter") / "adapter_config.json")
    trained_on = str(settings.get("auto_mapping"))  # peft names the class if it was told no task
    return settings.get("task_type") == "SEQ_CLS" or "ForSequenceClassification" in trained_on


def saved_score(base: str, adapter: str) -> Tensor | None:
    """Its `score.weight`. None for a language model, which has yet to get one."""
    head: dict[str, Tensor] = {}
    files = hub.weight_files(base) + (hub.weight_files(adapter, "adapter") if adapter else [])
    for saved in map(Saved, files):  # the adapter's comes last, and wins
        for key in saved:
            name = key.removeprefix(lora.PREFIX)
            if name.startswith("score."):
                head[name] = saved[key]
    if not head and not is_scorer(base, adapter):
        return None
    if list(head) != ["score.weight"]:
        raise UserError(
            f"model: {adapter or base} is a classifier, but its head is not the one weight "
            "score.weight, so reward_model.py cannot train it"
        )
    if len(head["score.weight"]) != 1:
        raise UserError(
            f"model: {adapter or base} has several labels, and not one score, so reward_model.py "
            "cannot train it. As a reward it needs #LABEL"
        )
    return head["score.weight"]


def has_lm_head(files: list[Path]) -> bool:
    """transformers saves a classifier without the language model's output layer."""
    names = [name for saved in map(Saved, files) for name in saved]
    return any(part in lora.LM_HEADS for name in names for part in name.split("."))


def pad_id(base: str, adapter: str, tokenizer: HFTokenizer) -> int:
    """The token that a saved reward model passes over, to find the last token of a text."""
    if (hub.find(adapter or base) / hub.PROMPT_FILE).exists():
        return tokenizer.pad_id  # ours: the tokenizer beside it says
    config = read_json(hub.find(base) / "config.json")
    stated: Any = (config.get("text_config") or config).get("pad_token_id")
    if stated in range(tokenizer.size):
        return stated
    # peft saves no config.json. To be trained in batches, the model was told its tokenizer's token.
    if adapter and tokenizer.hf.pad_token:
        return tokenizer.pad_id
    # With none, transformers reads the very last token. So pad with one that never ends a text.
    candidates = [tokenizer.pad_id, *tokenizer.hf.convert_tokens_to_ids(tokenizer.special)]
    spare = [i for i in candidates if i not in tokenizer.eos_ids and i < tokenizer.embedded]
    return spare[0] if spare else tokenizer.pad_id
