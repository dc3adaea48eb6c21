"""Rewards that were written for verl. Skip this file on a first reading.

    def compute_score(data_source, solution_str, ground_truth, extra_info=None): ...

Such a function scores one reply. It returns a number, or a dict with that number under "score".
"""

import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any

from plumbing.event_loop import wait_for
from tasks.kit.row import Row


def is_compute_score(function: Callable[..., Any], offered: Collection[str]) -> bool:
    takes_a_reply = "solution_str" in inspect.signature(function).parameters
    return takes_a_reply and "solution_str" not in offered


def ground_truth(row: Row) -> Any:
    judge = row.decoded("reward_model")
    if isinstance(judge, dict) and "ground_truth" in judge:
        return judge["ground_truth"]
    return row.get("answer")


def for_lists(compute_score: Callable[..., Any], rows: Sequence[Row]) -> Callable[..., Any]:
    """The same reward, in the form that takes a list of samples."""
    parameters = inspect.signature(compute_score).parameters
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    if "ground_truth" in parameters and rows and ground_truth(rows[0]) is None:
        raise rows[0].error("the reward needs reward_model.ground_truth, or an answer column")

    def score_one(row: Row, text: str) -> Any:
        arguments = {
            "data_source": row.get("data_source"),
            "solution_str": text,
            "ground_truth": ground_truth(row),
            "extra_info": row.decoded("extra_info") or {},
        }
        return compute_score(**{k: v for k, v in arguments.items() if takes_all or k in parameters})

    def reward(rows: list[Row], texts: list[str], log_metric: Any, log_extra: Any) -> list[Any]:
        results = [score_one(row, text) for row, text in zip(rows, texts, strict=True)]
        if all(map(inspect.isawaitable, results)):
            results = wait_for(results)
        dicts = [result if isinstance(result, dict) else {"score": result} for result in results]

        for key in sorted({key for result in dicts for key in result} - {"score"}):
            values = [result.get(key) for result in dicts]
            all_numbers = all(value is None or hasattr(value, "__float__") for value in values)
            log = log_metric if all_numbers else log_extra
            log(f"score/{key}", values)
        return [result["score"] for result in dicts]

    vars(reward)["columns_read"] = ("data_source", "extra_info", "reward_model")
    return reward
