"""What a benchmark asks of both sides, and its rows: made-up text of an exact length."""

import json
import random
import string
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
GROUP = 8  # GRPO's replies to each prompt
LEARNING_RATE = 1e-5
LORA_ALPHA = 32
WORDS = [
    ["The baker", "A sailor", "The judge", "A nurse", "The tailor", "A farmer"],
    ["bought", "sold", "found", "painted", "repaired", "counted"],
    list("23456789"),
    ["apples", "books", "chairs", "lamps", "boxes", "maps"],
    ["at the market.", "at the library.", "by the harbour.", "in the garden."],
]

Row = dict[str, Any]


@dataclass(frozen=True)
class Script:
    rows_key: str  # its config key for the size of a step
    replies: tuple[str, ...] = ()  # the columns that hold them; none if the model writes its own
    is_labelled: bool = False


SCRIPTS = {
    "sft": Script("rows_per_step", ("completion",)),
    "kto": Script("rows_per_step", ("completion",), is_labelled=True),
    "lm_dpo": Script("pairs_per_step", ("chosen", "rejected")),
    "reward_model": Script("pairs_per_step", ("chosen", "rejected")),
    "grpo": Script("prompts_per_step"),
    "distill": Script("prompts_per_step"),
}


@dataclass(frozen=True)
class Workload:
    title: str
    script: str
    rows: int  # prompts, rows or pairs in a step
    prompt: tuple[int, int]  # the fewest and the most tokens
    reply: tuple[int, int]  # the same; where the model writes its own, the second is the cap
    trl_micro: int  # TRL's micro-batch
    model: str = MODEL
    shape: dict[str, Any] = field(default_factory=dict)  # the config of a random model to use
    beta: float = 0.0  # the weight of GRPO's KL term
    lora_rank: int = 16
    quantize: str = "none"
    steps: int = 3

    @property
    def samples(self) -> bool:
        return not SCRIPTS[self.script].replies

    @property
    def examples(self) -> int:
        """What TRL divides into micro-batches: a step's rows, or in GRPO its replies."""
        return self.rows * (GROUP if self.script == "grpo" else 1)


def variety(completions: list[str], **_: Any) -> list[float]:
    """A reward that costs nothing and differs within a group, so that no group is skipped."""
    return [len(set(text)) / 30 + len(text) / 1000 for text in completions]


class Prose:
    """Text for a real model. A prompt is already in SmolLM2's chat template."""

    HEAD = "<|im_start|>user\n"
    TAIL = "\nWrite a long story about this.<|im_end|>\n<|im_start|>assistant\n"

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def prompt(self, draw: random.Random, tokens: int) -> str:
        frame = len(self.tokenizer.encode(self.HEAD + self.TAIL)) + 1
        return self.HEAD + self.sentences(draw, tokens - frame) + self.TAIL

    def reply(self, draw: random.Random, tokens: int) -> str:
        return self.sentences(draw, tokens - 1) + self.tokenizer.eos

    def sentences(self, draw: random.Random, tokens: int) -> str:
        text = " ".join(draw.choice(words) for _ in range(tokens // 6 + 2) for words in WORDS)
        return self.tokenizer.decode(self.tokenizer.encode(text)[:tokens]).strip()


class Letters:
    """Text for a random model, to which each letter is a token."""

    def prompt(self, draw: random.Random, tokens: int) -> str:
        return "".join(draw.choices(string.ascii_letters, k=tokens))

    def reply(self, draw: random.Random, tokens: int) -> str:
        return self.prompt(draw, tokens - 1)  # both sides add the end token


def make_rows(workload: Workload, text: Prose | Letters) -> list[Row]:
    """Enough for one epoch, so that neither side can reuse what it computed for a row."""
    draw = random.Random(0)
    script = SCRIPTS[workload.script]
    rows: list[Row] = [
        {"prompt": text.prompt(draw, draw.randint(*workload.prompt))}
        for _ in range(workload.rows * workload.steps)
    ]
    for number, row in enumerate(rows):
        for column in script.replies:
            row[column] = text.reply(draw, draw.randint(*workload.reply))
        if script.is_labelled:
            row["label"] = number % 2 == 0
    return rows


def write_rows(path: Path, rows: list[Row]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
