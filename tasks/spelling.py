"""Numbers in words, for sft.py. Held-out numbers are never trained on, so the rule must be learned.

Spell out 417:    four hundred and seventeen
"""

import functools
import random
from typing import Any

from plainloop.inputs.splits import is_held_out

BELOW_TWENTY = """zero one two three four five six seven eight nine ten eleven twelve thirteen
fourteen fifteen sixteen seventeen eighteen nineteen""".split()
TENS = "zero ten twenty thirty forty fifty sixty seventy eighty ninety".split()
REWARDS = {"spelled_right": 1.0}


def in_words(number: int) -> str:
    """0 to 999."""
    if number < 20:
        return BELOW_TWENTY[number]
    if number < 100:
        tens, rest = divmod(number, 10)
        return f"{TENS[tens]}-{in_words(rest)}" if rest else TENS[tens]
    hundreds, rest = divmod(number, 100)
    start = f"{in_words(hundreds)} hundred"
    return f"{start} and {in_words(rest)}" if rest else start


@functools.cache
def rows(split: str) -> list[dict[str, Any]]:
    numbers = list(range(1000))
    random.Random(0).shuffle(numbers)  # so that the first few are a fair sample
    every = [{"prompt": f"Spell out {n}:", "answer": in_words(n)} for n in numbers]
    if split == "train":
        return [row for row in every if not is_held_out(row["prompt"])]
    return [row for row in every if is_held_out(row["prompt"])]


def demonstration(draw: random.Random) -> list[str]:
    """What a tiny model imitates in its warm start, if `warm_steps` is above 0."""
    row = draw.choice(rows("train"))
    return [row["prompt"], row["answer"]]


def spelled_right(texts: list[str], answer: list[str]) -> list[float]:
    """Exact match, as a reward for grpo.py or lm_dpo.py."""
    return [float(text.strip() == words) for text, words in zip(texts, answer, strict=True)]
