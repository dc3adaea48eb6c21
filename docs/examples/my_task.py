"""A task with a tool: spell a word backwards.

python grpo.py configs/grpo_char.yaml task=docs/examples/my_task.py
"""

import random

TOOLS = {"<flip>": lambda word: word[::-1]}
TOOL_STOP = "<stop>"
SPECIAL_TOKENS = ["<flip>", "<stop>"]  # one token each for a tiny model; others spell them out
REWARDS = {"accuracy": 1.0}

WORDS = [a + b + c for a in "bdfgkl" for b in "aeiou" for c in "mnprstvz"]
random.Random(0).shuffle(WORDS)
HELD_OUT, TRAIN = WORDS[:40], WORDS[40:]


def rows(split: str) -> list[dict]:
    return [
        {"prompt": word + "?", "answer": word[::-1]}
        for word in (TRAIN if split == "train" else HELD_OUT)
    ]


def demonstration(draw: random.Random) -> list[str]:
    """Only a tiny model needs this. The pieces alternate: given to the model, written by it."""
    word = draw.choice(TRAIN)
    if draw.random() < 0.5:
        return [word + "?", draw.choice(TRAIN)]
    return [word + "?", f"<flip>{word}<stop>", f"{word[::-1]}<stop>", word[::-1]]


def accuracy(texts: list[str], answer: list[str]) -> list[float]:
    return [
        float(text.split("<stop>")[-1] == gold) for text, gold in zip(texts, answer, strict=True)
    ]
