"""The tiny models of the demos, which are made on the spot: a char transformer and a char LSTM.

A random model never earns a reward, so it first imitates a task's demonstrations, much as a real
model is pretrained. This "warm start" is done once, and the result is a checkpoint folder like any
other. The tiny audio models are made in the same way. Shapes: B rows, T tokens, D hidden width.
"""

import hashlib
import random
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import disk, fast_path, tensor_files
from .decoder import LM, Decoder
from .disk import digest
from .key_types import Count, Positive, Whole
from .messages import UserError, progress, write_line
from .rows import State, Tokens, pad
from .soap import SOAP, param_groups
from .tokenizer import CharTokenizer

# Of width, layers and warm_steps. An LSTM is slow to learn to copy from its prompt.
DEFAULTS = {"transformer": (64, 2, 800), "lstm": (128, 1, 2000)}


@dataclass
class TinyKeys:
    """The size and the warm start of a tiny language model."""

    # hidden size of a tiny model, a multiple of 8; null: 64, or 128 for the lstm
    width: Count | None = None
    layers: Count | None = None  # its depth; null: 2, or 1 for the lstm
    # supervised steps that make a tiny model, once; null: 800, or 2000 for the lstm
    warm_steps: Whole | None = None
    warm_batch: Count = 32  # examples in each step of a tiny model's warm start
    warm_lr: Positive = 5e-3  # the peak learning rate of that warm start, which always uses SOAP


class LSTM(LM):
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

    def forward(self, tokens: Tokens) -> Tensor:
        hidden = tokens.scan(0, self.recurrence, self.embed_tokens(tokens.ids))
        return hidden if tokens.predictors is None else hidden[tokens.predictors]

    def recurrence(self, x: Tensor, mask: Tensor | None, state: State) -> tuple[Tensor, State]:
        # The LSTM has no biases, so the zeros that pad a prompt on the left leave its state at 0.
        # It wants that state as (layers, B, D), where the cache has the rows first.
        before = [state[name].transpose(0, 1).contiguous() for name in state]
        hidden, (h, c) = self.lstm(x, tuple(before) or None)
        return hidden, {"h": h.transpose(0, 1), "c": c.transpose(0, 1)}

    def head(self, hidden: Tensor) -> Tensor:
        return self.lm_head(F.gelu(self.out_proj(hidden)))


def build(config: dict[str, Any]) -> LM:
    """One of our own networks with random weights, from the contents of a config.json."""
    return LSTM(config) if config["model_type"] == "char_lstm" else Decoder(config)


def new_tokenizer(task: Any) -> CharTokenizer:
    return CharTokenizer(getattr(task, "SPECIAL_TOKENS", ()))


def new_config(kind: str, keys: TinyKeys, task: Any) -> dict[str, Any]:
    """The config.json of a tiny model that is yet to be made, if it can be made."""
    if not hasattr(task, "demonstration"):
        raise UserError(
            f"model: {kind} needs a task with a demonstration() to warm-start on, "
            "or name a checkpoint"
        )
    default_width, default_layers, _ = DEFAULTS[kind]
    width = keys.width or default_width
    if width % 8 != 0:
        raise UserError(f"width must be a multiple of 8, not {width}")
    return {
        "model_type": "llama" if kind == "transformer" else "char_lstm",
        "vocab_size": new_tokenizer(task).size,
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_hidden_layers": keys.layers or default_layers,
        "num_attention_heads": 4,
    }


def warm_started(kind: str, keys: TinyKeys, task: Any, task_args: Any, seed: int) -> Path:
    """Teach a new model to imitate the task's demonstrations. Returns its folder."""
    config = new_config(kind, keys, task)
    tokenizer = new_tokenizer(task)
    steps = DEFAULTS[kind][2] if keys.warm_steps is None else keys.warm_steps

    def make(folder: Path) -> None:
        model = build(config)
        draw = random.Random(seed)

        def next_loss() -> Tensor:
            """The mean of -log p over the tokens that the model itself should write."""
            batch = [task.demonstration(draw) for _ in range(keys.warm_batch)]
            prompts, replies, taught = zip(*map(tokenizer.demonstration, batch), strict=True)
            mask, _ = pad(taught, torch.device("cpu"))
            return -model.logprobs(prompts, replies)[mask].mean()

        fit(model, next_loss, steps, keys.warm_lr)
        tensor_files.write_tensors(folder / "model.safetensors", model.state_dict())
        disk.write_json(folder / "config.json", config)
        special_tokens = {"special_tokens": tokenizer.special_tokens}
        disk.write_json(folder / "char_tokenizer.json", special_tokens)

    settings = [config, steps, keys.warm_batch, keys.warm_lr, task_args]
    return cached_start(kind, task, settings, seed, make)


# --------------------------------------------------------------------------------------------------
# The warm start of any tiny model

RISING_STEPS = 20  # the learning rate rises over these, stays level, and falls over the last third


def fit(model: nn.Module, next_loss: Callable[[], Tensor], steps: int, lr: float) -> None:
    """Train `model` on the losses that `next_loss` computes, each from a new batch."""
    optimizer = SOAP(param_groups(model), lr=lr, betas=(0.9, 0.95))
    write_line(f"warm start (once): {steps} steps", sys.stderr)  # any one rank may be doing it
    for step in progress(range(steps), "warm start"):
        rising = (step + 1) / RISING_STEPS
        falling = 3 * (1 - step / steps)
        for group in optimizer.param_groups:
            group["lr"] = lr * min(rising, 1, falling)
        optimizer.zero_grad()
        next_loss().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


def cached_start(
    kind: str, task: Any, settings: Any, seed: int, make: Callable[[Path], None]
) -> Path:
    """The folder in the cache that `make` fills.

    It is made anew when anything that decides it has changed: the settings, any file of models/,
    the task's file, or a neighbour that this names.
    """
    task_file = Path(task.__file__)
    words = set(re.findall(r"\w+", task_file.read_text(encoding="utf-8")))
    files = [task_file, *sorted(Path(__file__).parent.rglob("*.py"))]
    files += sorted(path for path in task_file.parent.glob("*.py") if path.stem in words)
    files += task.recording_files() if hasattr(task, "recording_files") else []
    name = hashlib.sha256(str([settings, seed]).encode() + digest(files)).hexdigest()[:16]

    folder = disk.cache_folder() / f"{kind}-{name}"
    # Under torchrun the first rank here does the work. The others wait on the lock.
    with disk.lock(folder.with_suffix(".lock"), wait=True):
        if not folder.exists():
            # How a sum rounds depends on the number of threads, and torchrun changes that number.
            threads = torch.get_num_threads()
            torch.set_num_threads(1)
            torch.manual_seed(seed)
            try:
                with disk.atomic(folder) as scratch, fast_path.using(False, False):
                    make(scratch)
            finally:
                torch.set_num_threads(threads)
    return folder
