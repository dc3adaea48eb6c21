"""A sequence classifier as a reward: `rewards={ORG/NAME: 1}`, a folder, or either with #LABEL.

One that reward_model.py wrote runs on our own loader, and reads a row as it did in training. Any
other runs on transformers: in its chat template if it has one, and else on the prompt and the
reply.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from plainloop.common import batches
from plainloop.inputs.batching import passes
from plainloop.inputs.chat_messages import as_messages
from plainloop.inputs.encoding import Encoder
from plainloop.inputs.row import Row
from plainloop.models import hub, loading, saving
from plainloop.models.decoder import LM
from plainloop.models.devices import compute_dtype, pick_device
from plainloop.models.disk import read_json
from plainloop.models.messages import UserError, require, told_as
from plainloop.models.recovery import retried_if_out_of_memory
from plainloop.models.tokenizer import said

BATCH = 16  # texts that one of transformers' classifiers reads at once


def last_token_scores(model: LM, pad_id: int, rows: Sequence[Any]) -> Tensor:
    """A reward model's score of each row's replies: (rows, replies of each)."""
    prompts = [row.prompt_ids for row in rows for _ in row.replies]
    replies = [list(reply) for row in rows for reply in row.replies]
    for reply in replies:
        # transformers scores the last token that is not padding, and an end token may look like it.
        while reply and reply[-1] == pad_id:
            reply.pop()
        reply.append(0)  # `read` gives the state before each token, so this gets the one after all
    ends = torch.tensor(list(map(len, replies))).cumsum(dim=0) - 1
    hidden = model.read(prompts, replies)[ends]
    return saving.network(model).score(hidden.float()).view(len(rows), -1)


@retried_if_out_of_memory
@torch.no_grad()
def score_replies(encoder: Encoder, model: LM, rows: Sequence[Row], replies: Sequence[Any]) -> Any:
    """The same for one reply to each row, as text or messages. A long one loses its start."""
    read = []
    for row, reply in zip(rows, replies, strict=True):
        try:
            ids = encoder.with_reply(row, reply)[0][-encoder.tokenizer.context :]
        except ValueError as error:
            raise row.error(str(error)) from None
        read.append(Row({}, row.where))
        read[-1].prompt_ids = ids[:1]
        read[-1].replies = [ids[1:]]
    scores = []
    for batch in passes(encoder.cfg, model, {i: [[], *row.replies] for i, row in enumerate(read)}):
        own = [read[i] for i in batch]
        scores += last_token_scores(model, encoder.tokenizer.pad_id, own).flatten().tolist()
    return scores


def as_reward(cfg: Any, name: str) -> Callable[..., list[float]]:
    """The reward function for such a name. Its model is loaded once, on this rank's device."""
    source, _, label = name.partition("#")
    with loading.another_model(cfg, source, "rewards") as own:
        folder = hub.find(source)
        config = read_json(folder / "config.json", optional=True)
        adapter = read_json(folder / "adapter_config.json", optional=True)
        is_ours = (folder / hub.PROMPT_FILE).exists()
        if not loading.is_classifier(config) and not (is_ours and "SEQ_CLS" in adapter.values()):
            raise UserError(f"{source} is no sequence classifier with whole weights")
        labels = config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
        column = 0 if is_ours and not label else label_number(source, labels, label)
        if not is_ours:
            return from_transformers(cfg, source, column if label else None)
        own.prompt_template = ""  # the policy's has been applied already
        encoder = Encoder(own)
        model = loading.load_named(own, None, pick_device(cfg.device))

    def reward(rows: list[Row], texts: list[str]) -> list[float]:
        for row in rows:
            row.filled = {}
        return score_replies(encoder, model, rows, texts)

    return reward


def label_number(source: str, labels: dict[str, str], label: str) -> int:
    if len(labels) == 1 and label:
        raise UserError(f"{source} has one score and no classes, so leave out #{label}")
    for number, known in labels.items():
        if len(labels) == 1 or known.lower() == label.lower():
            return int(number)
    raise UserError(
        f"{source} has several labels: {', '.join(labels.values())}. "
        f"Choose one, as in {source}#{[*labels.values()][-1]}"
    )


def from_transformers(cfg: Any, source: str, column: int | None) -> Callable[..., list[float]]:
    """Its one score, or with a `column` that class's probability."""
    transformers = require("transformers", "hf", "a classifier as a reward")
    transformers.logging.disable_progress_bar()
    folder = hub.weight_files(source)[0].parent
    device = pick_device(cfg.device)
    with told_as(f"transformers cannot load {source}"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            folder, dtype=compute_dtype(cfg.dtype, device, False), **hub.LOADING_RULES
        )
    model.eval().to(device)
    tokenizer.truncation_side = "left"  # the reply matters more than the prompt's start
    positions = getattr(model.config, "max_position_embeddings", 512)
    # RoBERTa counts its positions from one past the id of its padding.
    padding = getattr(getattr(model.base_model, "embeddings", None), "padding_idx", None)
    context = min(tokenizer.model_max_length, positions - (0 if padding is None else padding + 1))
    # A decoder finds a row's last token by the padding. If it knows of none, rows go one by one.
    can_pad = tokenizer.pad_token and tokenizer.pad_token_id == model.config.pad_token_id

    def as_text(text: str) -> str:
        """A policy must not be able to write the classifier's control tokens."""
        for token in tokenizer.added_tokens_decoder.values():
            if token.special:
                text = text.replace(token.content, f"{token.content[0]} {token.content[1:]}")
        return text

    def whole_text(prompt: Any, reply: str) -> str:
        turns = [*as_messages(prompt), said("assistant", reply)]
        turns = [turn | {"content": as_text(turn["content"])} for turn in turns]
        if tokenizer.chat_template:
            return tokenizer.apply_chat_template(turns, tokenize=False)
        return ("" if isinstance(prompt, str) else "\n\n").join(turn["content"] for turn in turns)

    @torch.no_grad()
    def reward(rows: list[Row], texts: list[str]) -> list[float]:
        scores = []
        wholes = [whole_text(row["prompt"], text) for row, text in zip(rows, texts, strict=True)]
        for batch in batches(wholes, BATCH if can_pad else 1):
            options = {"padding": bool(can_pad), "add_special_tokens": not tokenizer.chat_template}
            inputs = tokenizer(
                batch, truncation=True, max_length=context, return_tensors="pt", **options
            )
            logits = model(**inputs.to(device)).logits.float()  # (texts, labels)
            is_each_apart = model.config.problem_type == "multi_label_classification"
            shares = logits.sigmoid() if is_each_apart else logits.softmax(dim=1)
            scores += (logits[:, 0] if column is None else shares[:, column]).tolist()
        return scores

    return reward
