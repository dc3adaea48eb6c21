"""The tiny language models of the demos: a transformer and an LSTM that read characters.

Each is made on the spot, by imitating a task's demonstrations, and is then a checkpoint folder like
any other. Shapes: B rows, T tokens, D hidden width.
"""

import random
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plainloop.models import warm_start
from plainloop.models.decoder import LM, Decoder
from plainloop.models.padded import Padded
from plainloop.models.rows import pad
from plainloop.models.tokenizer import CharTokenizer
from plainloop.plumbing import storage
from plainloop.plumbing.messages import UserError

# Of width, layers and warm_steps. An LSTM is slow to learn to copy from its prompt.
DEFAULTS = {"transformer": (64, 2, 800), "lstm": (128, 1, 2000)}
State = tuple[Tensor, Tensor]  # an LSTM's h and c, (layers, B, D) each


class LSTM(Padded):
    """It has no cache that grows, and must squeeze all that it has read into its state."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.config = config
        self.vocab_size = config["vocab_size"]
        width = config["hidden_size"]
        depth = config["num_hidden_layers"]
        self.embed_tokens = nn.Embedding(self.vocab_size, width // 2)
        self.lstm = nn.LSTM(width // 2, width, depth, bias=False, batch_first=True)
        self.out_proj = nn.Linear(width, width)
        self.lm_head = nn.Linear(width, self.vocab_size)

    def read_whole(self, ids: Tensor) -> Tensor:
        hidden, _ = self.lstm(self.embed_tokens(ids))
        return hidden

    def read_on(self, ids: Tensor, mask: Tensor, state: State | None) -> tuple[Tensor, State]:
        # The LSTM has no biases, so a zero input leaves a zero state at zero. That is all it takes
        # to ignore the padding left of a prompt.
        x = self.embed_tokens(ids) * mask[:, -ids.size(1) :, None]  # (B, T, D / 2)
        hidden, state = self.lstm(x, state)
        return hidden[:, -1], state

    def select(self, state: State, rows: Tensor) -> State:
        h, c = state
        return h[:, rows], c[:, rows]

    def head(self, hidden: Tensor) -> Tensor:
        return self.lm_head(F.gelu(self.out_proj(hidden)))


def build(config: dict[str, Any]) -> LM:
    """One of our own networks with random weights, from the contents of a config.json."""
    return LSTM(config) if config["model_type"] == "char_lstm" else Decoder(config)


def new_tokenizer(task: Any) -> CharTokenizer:
    return CharTokenizer(getattr(task, "SPECIAL_TOKENS", ()))


def new_config(cfg: Any, task: Any) -> dict[str, Any]:
    """The config.json of a tiny model that is yet to be made, if it can be made."""
    if not hasattr(task, "demonstration"):
        raise UserError(
            f"model: {cfg.model} needs a task with a demonstration() to warm-start on, "
            "or name a checkpoint"
        )
    default_width, default_layers, _ = DEFAULTS[cfg.model]
    width = cfg.width or default_width
    if width % 8 != 0:
        raise UserError(f"width must be a multiple of 8, not {width}")
    return {
        "model_type": "llama" if cfg.model == "transformer" else "char_lstm",
        "vocab_size": new_tokenizer(task).size,
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_hidden_layers": cfg.layers or default_layers,
        "num_attention_heads": 4,
    }


def warm_started(cfg: Any, task: Any) -> Path:
    """Teach a new model to imitate the task's demonstrations. Returns its folder."""
    config = new_config(cfg, task)
    tokenizer = new_tokenizer(task)
    steps = DEFAULTS[cfg.model][2] if cfg.warm_steps is None else cfg.warm_steps

    def make(folder: Path) -> None:
        model = build(config)
        draw = random.Random(cfg.seed)

        def next_loss() -> Tensor:
            """The mean of -log p over the tokens that the model itself should write."""
            batch = [task.demonstration(draw) for _ in range(cfg.warm_batch)]
            prompts, replies, taught = zip(*map(tokenizer.demonstration, batch), strict=True)
            mask, _ = pad(taught, torch.device("cpu"))
            return -model.logprobs(prompts, replies)[mask].mean()

        warm_start.fit(model, next_loss, steps, cfg.warm_lr)
        storage.write_tensors(folder / "model.safetensors", model.state_dict())
        storage.write_json(folder / "config.json", config)
        special_tokens = {"special_tokens": tokenizer.special_tokens}
        storage.write_json(folder / "char_tokenizer.json", special_tokens)

    return warm_start.cached(cfg, task, [config, steps], make)
