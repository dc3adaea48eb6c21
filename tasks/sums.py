"""Small sums for a real chat model. It can add already; it has to learn to answer and then stop."""

from typing import Any

REWARDS = {"answer": 0.5, "answer_and_stop": 0.5}


def rows(split: str) -> list[dict[str, Any]]:
    made = []
    for a in range(1, 16):
        for b in range(1, 16):
            # a + b and b + a fall on the same side, so no held-out sum is a trained one reversed.
            held_out = (a * b + a + b) % 7 == 3
            if held_out == (split != "train"):
                made.append({"prompt": f"What is {a} + {b}?", "answer": str(a + b)})
    return made
