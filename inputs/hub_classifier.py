"""A sequence classifier that others published: the text that it reads, and its scores."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from plainloop.common import batches
from plainloop.inputs.chat_messages import as_messages
from plainloop.models import hub
from plainloop.models.chat import Messages
from plainloop.models.classifiers import load_classifier

BATCH_SIZE = 16


class HubClassifier:
    """It runs under transformers' own class. `source` is a hub id or a folder.

    A reply's score is the probability of the class `label_id`, or with None the only logit.
    """

    def __init__(
        self, source: str, label_id: int | None, device: torch.device, dtype: torch.dtype
    ) -> None:
        tokenizer, model = load_classifier(*hub.base_and_adapter(source), dtype)
        self.tokenizer = tokenizer
        self.model = model.to(device)
        self.label_id = label_id

        positions = getattr(model.config, "max_position_embeddings", 512)
        embeddings = getattr(model.base_model, "embeddings", None)
        padding_id = getattr(embeddings, "padding_idx", None)
        if padding_id is not None:  # RoBERTa counts its positions from one past this id
            positions -= padding_id + 1
        self.positions = positions

        # A decoder finds a text's last token by the padding. With no pad token, batches are of one.
        is_known = tokenizer.pad_token_id == model.config.get_text_config().pad_token_id
        self.can_pad = bool(tokenizer.pad_token) and is_known

    @torch.no_grad()
    def score(self, prompts: Sequence[str | Messages], replies: Sequence[str]) -> list[float]:
        pairs = zip(prompts, replies, strict=True)
        texts = [tokenized(self.tokenizer, *pair, self.positions) for pair in pairs]
        scores = []
        for batch in batches(texts, BATCH_SIZE if self.can_pad else 1):
            # On the left, padding would shift the positions of a short text.
            inputs = self.tokenizer.pad(
                batch, self.can_pad, padding_side="right", return_tensors="pt"
            )
            logits = self.model(**inputs.to(self.model.device)).logits.float()
            scores += self.from_logits(logits).tolist()
        return scores

    def from_logits(self, logits: Tensor) -> Tensor:
        """(texts, classes) -> (texts,)"""
        if self.label_id is None:
            return logits[:, 0]
        if self.model.config.problem_type == "multi_label_classification":
            return logits.sigmoid()[:, self.label_id]
        return logits.softmax(dim=1)[:, self.label_id]


def tokenized(tokenizer: Any, prompt: str | Messages, reply: str, positions: int) -> Any:
    """The prompt and the reply as one text, in the classifier's chat template if it has one."""
    turns = [*as_messages(prompt), *as_messages(reply, "assistant")]
    turns = [turn | {"content": escaped(tokenizer, turn["content"])} for turn in turns]
    if tokenizer.chat_template:
        text = tokenizer.apply_chat_template(turns, tokenize=False)
    else:
        separator = "" if isinstance(prompt, str) else "\n\n"
        text = separator.join(turn["content"] for turn in turns)
    tokenizer.truncation_side = "left"  # the reply matters more than the prompt's start
    return tokenizer(
        text,
        truncation=True,
        max_length=min(tokenizer.model_max_length, positions),
        add_special_tokens=not tokenizer.chat_template,  # a template adds its own
    )


def escaped(tokenizer: Any, text: str) -> str:
    """A policy must not be able to write the classifier's special tokens."""
    for token in tokenizer.added_tokens_decoder.values():
        if token.special:
            text = text.replace(token.content, f"{token.content[0]} {token.content[1:]}")
    return text
