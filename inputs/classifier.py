"""A sequence classifier as a reward: `rewards={ORG/NAME: 1}`, a folder, or either with #LABEL.

A reward model runs on the loader that reward_model.py trains with, whoever saved it. What that
loader refuses, such as an encoder or a head with several labels, runs under transformers' class.

One of ours reads a row as it did in training. Any other reads it as transformers would put it: in
its chat template if it has one, and else as the prompt and the reply.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from plainloop.inputs.encoding import Encoder, PromptKeys
from plainloop.inputs.hub_classifier import HubClassifier, tokenized
from plainloop.inputs.row import Row
from plainloop.models import batching, hub, loading, saving, scorers
from plainloop.models.batching import PassKeys
from plainloop.models.decoder import LM
from plainloop.models.devices import compute_dtype
from plainloop.models.messages import UserError
from plainloop.models.recovery import retried_if_out_of_memory

Reward = Callable[[list[Row], list[str]], list[float]]


def score_replies(
    keys: PassKeys, encoder: Encoder, model: LM, rows: Sequence[Row], replies: Sequence[Any]
) -> list[float]:
    """A reward model's score of one reply to each row. A text that is too long loses its start."""
    texts = []
    for row, reply in zip(rows, replies, strict=True):
        try:
            ids, _ = encoder.with_reply(row, reply)
        except ValueError as error:
            raise row.error(str(error)) from None
        texts.append(ids[-encoder.tokenizer.context :])
    return score_ids(keys, model, texts, encoder.tokenizer.pad_id)


@retried_if_out_of_memory
@torch.no_grad()
def score_ids(keys: PassKeys, model: LM, texts: list[list[int]], pad_id: int) -> list[float]:
    rows = [[ids[:1], ids[1:]] for ids in texts]
    scores = []
    for places in batching.lone_micro_batches(keys, model, rows):
        hidden = batching.last_hidden_states(model, [rows[i] for i in places], pad_id)
        scores += saving.network(model).score(hidden.float()).flatten().tolist()
    return scores


def as_reward(
    name: str,
    keys: PassKeys,
    device: torch.device,
    dtype: str,
    trained: dict[str, Any] | None = None,  # the keys of one of ours, if not just those it carries
) -> Reward:
    """The reward function for such a name. Its model is loaded once."""
    source, _, label = name.partition("#")
    with hub.named_by("rewards"):
        if not scorers.is_scorer(*hub.base_and_adapter(source)):
            raise UserError(f"{source} is no sequence classifier, nor an adapter of one")
        if (hub.find(source) / hub.PROMPT_FILE).exists():
            label_number(source, {0: "score"}, label)
            return our_reward_model(source, keys, device, dtype, trained or hub.prompt_keys(source))
        if not label:
            with contextlib.suppress(UserError):  # transformers may load it, or will say why not
                return published_reward_model(source, keys, device, dtype)
        return any_classifier(source, label, device, dtype)


def load_reward_model(
    source: str, device: torch.device, dtype: str, **options: Any
) -> tuple[Any, LM]:
    """Its tokenizer, and the model, frozen."""
    base, adapter = hub.base_and_adapter(source)
    tokenizer = loading.load_tokenizer(base, adapter)
    model = loading.load_model(
        base, device, adapter=adapter, dtype=dtype, with_score=True, only_scores=True, **options
    )
    return tokenizer, model


def our_reward_model(
    source: str, keys: PassKeys, device: torch.device, dtype: str, trained: dict[str, Any]
) -> Reward:
    quantised = {key: trained[key] for key in hub.QUANTIZE_KEYS if key in trained}
    tokenizer, model = load_reward_model(source, device, dtype, quantised=quantised)
    # It reads a prompt as it did in training. The policy's prompt_template is applied already.
    names = {"chat", "system_prompt", "chat_template_kwargs"} & trained.keys()
    encoder = Encoder(PromptKeys(**{key: trained[key] for key in names}), tokenizer)

    def reward(rows: list[Row], texts: list[str]) -> list[float]:
        for row in rows:
            row.filled = {}
        return score_replies(keys, encoder, model, rows, texts)

    return reward


def published_reward_model(source: str, keys: PassKeys, device: torch.device, dtype: str) -> Reward:
    tokenizer, model = load_reward_model(source, device, dtype)

    def reward(rows: list[Row], texts: list[str]) -> list[float]:
        ids = []
        for row, text in zip(rows, texts, strict=True):
            ids.append(tokenized(tokenizer.hf, row["prompt"], text, tokenizer.context).input_ids)
        return score_ids(keys, model, ids, tokenizer.pad_id)

    return reward


def any_classifier(source: str, label: str, device: torch.device, dtype: str) -> Reward:
    classifier = HubClassifier(source, None, device, compute_dtype(dtype, device, tiny=False))
    classifier.label_id = label_number(source, classifier.model.config.id2label, label)
    return lambda rows, texts: classifier.score([row["prompt"] for row in rows], texts)


def label_number(source: str, labels: dict[int, str], label: str) -> int | None:
    """None for a model that has one score."""
    if len(labels) == 1 and label:
        raise UserError(f"{source} has one score and no classes, so leave out #{label}")
    if len(labels) == 1:
        return None
    for number, known in labels.items():
        if known.lower() == label.lower():
            return number
    raise UserError(
        f"{source} has several labels: {', '.join(labels.values())}. "
        f"Choose one, as in {source}#{[*labels.values()][-1]}"
    )
