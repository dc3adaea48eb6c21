"""From a record for each sample to the figures in a log."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

Record = dict[str, Any]  # what is known of one sample, as in {"completion": "42", "reward": 1.0}


def as_records(columns: dict[str, Any]) -> list[Record]:
    """From a tensor (B,) for each figure to a record for each of the B samples."""
    table = zip(*[column.tolist() for column in columns.values()], strict=True)
    return [dict(zip(columns, values, strict=True)) for values in table]


def averages(records: Sequence[Record]) -> dict[str, float]:
    """The mean of every numeric field, over the records that have a value for it."""
    columns: dict[str, list[float]] = {}
    for record in records:
        for key, value in record.items():
            if isinstance(value, int | float):
                columns.setdefault(key, []).append(value)
    return {key: sum(values) / len(values) for key, values in columns.items()}


def accuracy_by(column: str, rows: Sequence[Record], records: Sequence[Record]) -> dict[str, float]:
    """The mean accuracy for each value of a column that the rows have: accuracy/level_0, ..."""
    labelled = []
    for row, record in zip(rows, records, strict=True):
        if column in row:
            labelled.append({f"accuracy/{column}_{row[column]}": record.get("accuracy")})
    return dict(sorted(averages(labelled).items()))


def by_prompt(records: Sequence[Record], key: str, group_size: int) -> list[list[float]]:
    """The values of one field, in a list for each prompt that has any."""
    groups = []
    for start in range(0, len(records), group_size):
        group = records[start : start + group_size]
        values = [record[key] for record in group if record.get(key) is not None]
        if values:
            groups.append(values)
    return groups


def standard_errors(
    records: Sequence[Record], group_size: int, keys: Sequence[str] = ("reward", "accuracy")
) -> dict[str, float]:
    """How far each mean would move on another draw of prompts: reward_se, accuracy_se.

    `records` holds `group_size` samples of each prompt in turn. Those of one prompt are not
    independent, so the error is that of a mean over prompts.
    """
    errors = {}
    for key in keys:
        means = [statistics.fmean(group) for group in by_prompt(records, key, group_size)]
        if len(means) > 1:
            errors[f"{key}_se"] = statistics.stdev(means) / math.sqrt(len(means))
    return errors


def pass_at_k(records: Sequence[Record], k: int) -> dict[str, float]:
    """The share of prompts that have a right answer among their k samples, as {"pass@4": 0.5}."""
    solved = [max(group) >= 1 for group in by_prompt(records, "accuracy", k)]
    return {f"pass@{k}": statistics.fmean(solved)} if solved else {}
