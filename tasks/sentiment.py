"""Go on with a film review, and make it a happy one. A classifier is the judge.

    Movie review: The ending was| a joy, and I would gladly watch it again.

This follows the first experiment of the DPO paper (Rafailov et al. 2023, arXiv 2305.18290). There
the openings come from real reviews. Here they are made up, so there is no data to fetch.

The judge reads only the sentiment, so "great great great" would please it. What keeps the text
English is the KL penalty, which `beta` weights. docs/results.md shows the trade-off.
"""

import functools
import itertools
import random
from typing import Any

import torch

from plainloop.inputs.hub_classifier import HubClassifier
from plainloop.inputs.splits import is_held_out

JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
POSITIVE = 1  # the judge's id for that class
REWARDS = {"positive": 1.0}

# An opening is one word from each list. None of them gives the sentiment away.
DETERMINERS = ["The", "This", "Its"]
NOUNS = """film movie story plot script cast ending opening music acting
dialogue sequel drama comedy thriller hero villain finale premise soundtrack""".split()
VERBS = ["is", "was", "has", "feels", "seems", "looks", "gets", "makes"]


def rows(split: str) -> list[dict[str, Any]]:
    openings = [" ".join(words) for words in itertools.product(DETERMINERS, NOUNS, VERBS)]
    random.Random(0).shuffle(openings)  # so that the first few are a fair sample
    held_out = [opening for opening in openings if is_held_out(opening)]
    training = [opening for opening in openings if not is_held_out(opening)]
    chosen = training[:192] if split == "train" else held_out
    return [{"prompt": f"Movie review: {opening}"} for opening in chosen]


@functools.cache
def load_judge() -> HubClassifier:
    """Loaded on first use. It is small, so it stays on the CPU."""
    return HubClassifier(JUDGE, POSITIVE, torch.device("cpu"), torch.float32)


def positive(prompts: list[str], texts: list[str]) -> list[float]:
    """The judge's probability that each review, its opening included, is a positive one."""
    return load_judge().score(prompts, texts)
