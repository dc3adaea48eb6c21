"""The tiny language models of the demos: a transformer and an LSTM that read characters.

Skip this file on a first reading. Each is made on the spot, by imitating a task's demonstrations,
and is then a checkpoint folder like any other.
"""

import inspect
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from models import warm_start
from models.decoder import LM, Decoder
from models.lstm import LSTM
from models.origin import OriginConfig
from models.rows import pad
from models.tokenizer import CharTokenizer
from plumbing import storage
from plumbing.messages import UserError
from plumbing.settings import Count, Positive, Whole

# The defaults of width, layers and warm_steps. An LSTM is slow to learn to copy from its prompt.
TINY = {"transformer": (64, 2, 800), "lstm": (128, 1, 2000)}


@dataclass
class TinyConfig(OriginConfig):
    """The keys of a tiny model."""

    # hidden size of a tiny model, a multiple of 8; null: 64, or 128 for the lstm
    width: Count | None = None
    layers: Count | None = None  # its depth; null: 2, or 1 for the lstm
    # supervised steps that make it, once; null: 800, or 2000 for the lstm
    warm_steps: Whole | None = None
    warm_batch: Count = 32  # examples in each of those steps
    warm_lr: Positive = 5e-3  # their learning rate


def tiny_tokenizer(cfg: TinyConfig, task: Any) -> CharTokenizer:
    """The tokenizer of a tiny model that is yet to be made, if it can be made."""
    if not hasattr(task, "demonstration"):
        raise UserError(
            f"model: {cfg.model} needs a task with a demonstration() to warm-start on, "
            "or name a checkpoint"
        )
    if cfg.width and cfg.width % 8 != 0:
        raise UserError(f"width must be a multiple of 8, not {cfg.width}")
    return CharTokenizer(getattr(task, "SPECIAL_TOKENS", ()))


def build(config: dict[str, Any]) -> LM:
    """One of our own networks with random weights, from the contents of a config.json."""
    if config["model_type"] == "char_lstm":
        return LSTM(config)
    return Decoder(config)


def imitation_loss(model: LM, tokenizer: CharTokenizer, demonstrations: list[Any]) -> Tensor:
    """The mean of -log p over the tokens that the model itself should write."""
    prompts = []
    replies = []
    taught = []
    for prompt, *pieces in demonstrations:
        reply: list[int] = []
        is_written: list[bool] = []
        # The pieces alternate: one is written by the model, and the next is a tool's output.
        for n, piece in enumerate(pieces):
            piece_ids = tokenizer.encode(piece)
            reply += piece_ids
            is_written += [n % 2 == 0] * len(piece_ids)
        prompts.append(tokenizer.encode(prompt) or tokenizer.eos_ids)
        replies.append(reply + tokenizer.eos_ids)
        taught.append(is_written + [True])
    mask, _ = pad(taught, model.device)
    return -model.logprobs(prompts, replies)[mask].mean()


def tiny_model(cfg: TinyConfig, task: Any) -> Path:
    """Teach a new model to imitate the task's demonstrations. Returns its folder in the cache."""
    tokenizer = tiny_tokenizer(cfg, task)
    default_width, default_layers, default_steps = TINY[cfg.model]
    width = cfg.width or default_width
    steps = default_steps if cfg.warm_steps is None else cfg.warm_steps
    config = {
        "model_type": "llama" if cfg.model == "transformer" else "char_lstm",
        "vocab_size": tokenizer.size,
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_hidden_layers": cfg.layers or default_layers,
        "num_attention_heads": 4,
    }

    def make(folder: Path) -> None:
        torch.manual_seed(cfg.seed)
        model = build(config)
        draw = random.Random(cfg.seed)

        def next_loss() -> Tensor:
            batch = [task.demonstration(draw) for _ in range(cfg.warm_batch)]
            return imitation_loss(model, tokenizer, batch)

        warm_start.fit(model, next_loss, steps, cfg.warm_lr)
        storage.write_tensors(folder / "model.safetensors", model.state_dict())
        storage.write_json(folder / "config.json", config)
        special_tokens = {"special_tokens": tokenizer.special_tokens}
        storage.write_json(folder / "char_tokenizer.json", special_tokens)

    settings = {
        "model": cfg.model,
        "seed": cfg.seed,
        "steps": steps,
        "batch": cfg.warm_batch,
        "lr": cfg.warm_lr,
        "task_args": cfg.task_args,
    }
    network = Decoder if cfg.model == "transformer" else LSTM
    sources = [inspect.getfile(part) for part in (task, network, CharTokenizer)]
    return warm_start.cached(settings | config, sources, make)
