"""Say what a question asks for. A right answer pays more the more seldom the model gives it.

Suppose that the model cannot yet tell two classes apart. Under a 0-or-1 reward, it earns as much by
always saying one of them as by saying each half of the time, so it drifts until one dies out. What
is never sampled is never rewarded, and that class stays dead.

So let p be a group's accuracy, and pay 1 / p for a right answer. The group's mean reward is then
1, and with `scale=none` the advantages are

    right: 1 / p - 1        wrong: -1

The plain policy gradient estimates grad p. This one estimates grad p / p, which is grad log p. That
is SFT's gradient, and it is largest for the class that is dying. A group with no right answer still
gives no gradient.

It needs `scale=none`, as dividing by the std would undo it, and `score_by_group=true`.
"""

from typing import Any

from plainloop.models.messages import UserError
from plainloop.tasks import answers

REWARDS = {"rare_answer": 1.0}


def rows(split: str) -> list[dict[str, str]]:
    """Called only when the config names no data."""
    raise UserError(
        "set data and eval_data; configs/grpo_trec.yaml says how to fetch the questions"
    )


def rare_answer(texts: list[str], answer: list[Any]) -> list[float]:
    """Called with one group. The mean says whether any sample was right, so watch `accuracy`."""
    is_right = [score == 1 for score in answers.answer(texts, answer)]
    accuracy = sum(is_right) / len(is_right)
    return [1 / accuracy if right else 0.0 for right in is_right]
