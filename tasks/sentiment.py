"""Go on with a film review, and make it a happy one. A classifier is the judge.

    Movie review: The ending was| a joy, and I would gladly watch it again.

This follows the first experiment of the DPO paper (Rafailov et al. 2023, arXiv 2305.18290). There
the openings come from real reviews. Here they are made up, so there is no data to fetch.

The judge reads only the mood, so "great great great" would please it. What keeps the text English
is the pull towards the starting model, which `beta` sets. docs/results.md shows the trade.
"""

import functools
import itertools
import random
from typing import Any

import torch

from plainloop.common import batches
from plainloop.inputs.splits import is_held_out
from plainloop.models.hub import LOADING_RULES
from plainloop.models.messages import require

JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
JUDGE_BATCH = 32  # texts that it reads at once
REWARDS = {"positive": 1.0}

# An opening is one word from each list. None of them gives the mood away.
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
def load_judge() -> tuple[Any, Any]:
    """(tokenizer, classifier), loaded on first use. It is small, so it stays on the CPU."""
    transformers = require("transformers", "hf", "the sentiment task's judge")
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(JUDGE)
    auto_class = transformers.AutoModelForSequenceClassification
    classifier = auto_class.from_pretrained(JUDGE, **LOADING_RULES)
    return tokenizer, classifier.eval()


@torch.no_grad()
def positive(prompts: list[str], texts: list[str]) -> list[float]:
    """The judge's probability that each review, its opening included, is a positive one."""
    tokenizer, classifier = load_judge()
    reviews = [prompt + text for prompt, text in zip(prompts, texts, strict=True)]
    scores = []
    for batch in batches(reviews, JUDGE_BATCH):
        inputs = tokenizer(list(batch), padding=True, truncation=True, return_tensors="pt")
        probabilities = classifier(**inputs).logits.softmax(dim=-1)  # (B, 2)
        scores += probabilities[:, classifier.config.label2id["POSITIVE"]].tolist()
    return scores
