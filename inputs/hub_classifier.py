"""A sequence classifier that transformers loads, as a scorer of replies."""

from collections.abc import Sequence

import torch
from torch import Tensor

from plainloop.common import batches
from plainloop.inputs.chat_messages import as_messages
from plainloop.models import hub
from plainloop.models.messages import require, told_as
from plainloop.models.tokenizer import Messages

BATCH_SIZE = 16


class HubClassifier:
    """`source` is a hub id or a folder.

    A reply's score is the probability of the class `label_id`, or with None the only logit.
    """

    def __init__(
        self, source: str, label_id: int | None, device: torch.device, dtype: torch.dtype
    ) -> None:
        transformers = require("transformers", "hf", "a classifier as a reward")
        transformers.logging.disable_progress_bar()
        folder = hub.weight_files(source)[0].parent
        with told_as(f"transformers cannot load {source}"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            model = transformers.AutoModelForSequenceClassification.from_pretrained(
                folder, dtype=dtype, **hub.LOADING_RULES
            )
        tokenizer.truncation_side = "left"  # the reply matters more than the prompt's start
        self.tokenizer = tokenizer
        self.model = model.eval().to(device)
        self.label_id = label_id

        positions = getattr(model.config, "max_position_embeddings", 512)
        embeddings = getattr(model.base_model, "embeddings", None)
        padding_id = getattr(embeddings, "padding_idx", None)
        if padding_id is not None:  # RoBERTa counts its positions from one past this id
            positions -= padding_id + 1
        self.max_length = min(tokenizer.model_max_length, positions)

        # A decoder finds a text's last token by the padding. With no pad token, batches are of one.
        is_known = tokenizer.pad_token_id == model.config.pad_token_id
        self.can_pad = bool(tokenizer.pad_token) and is_known

    @torch.no_grad()
    def score(self, prompts: Sequence[str | Messages], replies: Sequence[str]) -> list[float]:
        texts = [self.format(*pair) for pair in zip(prompts, replies, strict=True)]
        scores = []
        for batch in batches(texts, BATCH_SIZE if self.can_pad else 1):
            inputs = self.tokenizer(
                batch,
                padding=self.can_pad,
                truncation=True,
                max_length=self.max_length,
                add_special_tokens=not self.tokenizer.chat_template,  # a template adds its own
                return_tensors="pt",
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

    def format(self, prompt: str | Messages, reply: str) -> str:
        """The prompt and the reply as one text, in the classifier's chat template if it has one."""
        turns = [*as_messages(prompt), *as_messages(reply, "assistant")]
        turns = [turn | {"content": self.escape(turn["content"])} for turn in turns]
        if self.tokenizer.chat_template:
            return self.tokenizer.apply_chat_template(turns, tokenize=False)
        separator = "" if isinstance(prompt, str) else "\n\n"
        return separator.join(turn["content"] for turn in turns)

    def escape(self, text: str) -> str:
        """A policy must not be able to write the classifier's special tokens."""
        for token in self.tokenizer.added_tokens_decoder.values():
            if token.special:
                text = text.replace(token.content, f"{token.content[0]} {token.content[1:]}")
        return text
