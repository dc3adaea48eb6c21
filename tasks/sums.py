"""Small sums for a real chat model. It can add already; it has to learn to answer and then stop.

The prompts ask for no format, and a reply is most often a sentence. So its last number is scored.
"""

from typing import Any

from plainloop.inputs.row import Row
from plainloop.tasks import answers

REWARDS = {"last_number": 0.5, "last_number_and_stop": 0.5}
accuracy = answers.last_number


def last_number_and_stop(
    texts: list[str], answer: list[Any], finished: list[bool], rows: list[Row]
) -> list[float | None]:
    """As `last_number`, but a reply that was cut off at the length limit earns 0."""
    return answers.zero_if_truncated(answers.last_number(texts, answer, rows), finished)


def rows(split: str) -> list[dict[str, Any]]:
    held_out = split != "train"
    made = []
    for a in range(1, 16):
        for b in range(1, 16):
            # a + b and b + a fall on the same side, so no held-out sum is a trained one reversed.
            is_held_out = (a * b + a + b) % 7 == 3
            if is_held_out == held_out:
                made.append({"prompt": f"What is {a} + {b}?", "answer": str(a + b)})
    return made
