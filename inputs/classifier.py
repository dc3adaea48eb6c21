"""A sequence classifier as a reward: `rewards={ORG/NAME: 1}`, a folder, or either with #LABEL.

One that reward_model.py wrote runs on our own loader, and reads a row as it did in training. Any
other runs on transformers: in its chat template if it has one, and else on the prompt and the
reply.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from plainloop.inputs.encoding import Encoder, PromptKeys
from plainloop.inputs.hub_classifier import HubClassifier
from plainloop.inputs.row import Row
from plainloop.models import batching, hub, loading, saving
from plainloop.models.batching import PassKeys
from plainloop.models.decoder import LM
from plainloop.models.devices import compute_dtype
from plainloop.models.disk import read_json
from plainloop.models.messages import UserError
from plainloop.models.recovery import retried_if_out_of_memory


@retried_if_out_of_memory
@torch.no_grad()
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
        ids = ids[-encoder.tokenizer.context :]
        texts.append([ids[:1], ids[1:]])
    scores = []
    for places in batching.lone_micro_batches(keys, model, texts):
        own = [texts[i] for i in places]
        hidden = batching.last_hidden_states(model, own, encoder.tokenizer.pad_id)
        scores += saving.network(model).score(hidden.float()).flatten().tolist()
    return scores


def as_reward(
    name: str,
    keys: PassKeys,
    device: torch.device,
    dtype: str,
    trained: dict[str, Any] | None = None,  # its keys, if they are more than it carries
    quantised: dict[str, Any] | None = None,  # as for `load_model`
) -> Callable[..., list[float]]:
    """The reward function for such a name. Its model is loaded once."""
    source, _, label = name.partition("#")
    with hub.named_by("rewards"):
        folder = hub.find(source)
        config = read_json(folder / "config.json", optional=True)
        adapter = read_json(folder / "adapter_config.json", optional=True)
        is_ours = (folder / hub.PROMPT_FILE).exists()
        if not loading.is_classifier(config) and not (is_ours and "SEQ_CLS" in adapter.values()):
            raise UserError(f"{source} is no sequence classifier with whole weights")
        labels = config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
        column = 0 if is_ours and not label else label_number(source, labels, label)
        if not is_ours:
            products = compute_dtype(dtype, device, tiny=False)
            classifier = HubClassifier(source, column if label else None, device, products)
            return lambda rows, texts: classifier.score([row["prompt"] for row in rows], texts)

        base, own_adapter = hub.base_and_adapter(source)
        # It reads a prompt as it did in training. The policy's prompt_template is applied already.
        trained = trained or hub.prompt_keys(source)
        names = {"chat", "system_prompt", "chat_template_kwargs"} & trained.keys()
        prompts = PromptKeys(**{key: trained[key] for key in names})
        encoder = Encoder(prompts, loading.load_tokenizer(base, own_adapter))
        model = loading.load_model(
            base,
            device,
            adapter=own_adapter,
            dtype=dtype,
            with_score=True,
            only_scores=True,
            quantised=quantised,
        )

    def reward(rows: list[Row], texts: list[str]) -> list[float]:
        for row in rows:
            row.filled = {}
        return score_replies(keys, encoder, model, rows, texts)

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
