"""The benchmarks' rows: made-up prose of an exact length, already in the chat template."""

import json
import random
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS = {"G": (184, 200), "G_short": (30, 36), "L": (30, 36), "D": (184, 200)}
REPLY_TOKENS = {"G": 32, "G_short": 32, "L": 256}
WORDS = [
    ["The baker", "A sailor", "The judge", "A nurse", "The tailor", "A farmer"],
    ["bought", "sold", "found", "painted", "repaired", "counted"],
    list("23456789"),
    ["apples", "books", "chairs", "lamps", "boxes", "maps"],
    ["at the market.", "at the library.", "by the harbour.", "in the garden."],
]


def variety(completions: list[str], **_: Any) -> list[float]:
    """A reward that costs nothing and differs within a group, so that no group is skipped."""
    return [len(set(text)) / 30 + len(text) / 1000 for text in completions]


def make_rows(workload: str, count: int, tokenizer: Any) -> list[dict[str, str]]:
    draw = random.Random(0)

    def prose(tokens: int) -> str:
        text = " ".join(draw.choice(words) for _ in range(tokens // 6 + 2) for words in WORDS)
        return tokenizer.decode(tokenizer.encode(text)[:tokens]).strip()

    head, tail = (
        "<|im_start|>user\n",
        "\nWrite a long story about this.<|im_end|>\n<|im_start|>assistant\n",
    )
    frame = len(tokenizer.encode(head + tail)) + 1
    rows = [
        {"prompt": head + prose(draw.randint(*PROMPT_TOKENS[workload]) - frame) + tail}
        for _ in range(count)
    ]
    for row in rows if workload == "D" else ():
        row |= {
            side: prose(draw.randint(16, 96) - 1) + tokenizer.eos for side in ("chosen", "rejected")
        }
    return rows


def write_rows(path: Path, rows: list[dict[str, str]]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
