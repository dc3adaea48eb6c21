"""Samples and tables of figures, on the terminal."""

import math
import sys
from typing import Any

from plainloop.models.messages import say


def show_sample(sample: dict[str, Any], limit: int = sys.maxsize) -> None:
    """Show a sample's texts, each cut at `limit` characters, and its reward."""
    for key, value in sample.items():
        if key == "prompt" and isinstance(value, list):
            value = value[-1]["content"]
        if key == "reward" and value is not None:
            value = f"{value:.3f}"
        if isinstance(value, str):
            if len(value) > limit:
                value = value[:limit] + "..."
            say(f"{key:>12}: " + value.replace("\n", "\n" + " " * 14))


def show_table(columns: dict[str, dict[str, float]]) -> None:
    """Show {heading: {metric: value}}, with a line for each metric."""
    say(f"{'held-out':<28}" + "".join(f"{heading:>10}" for heading in columns))
    for metric in dict.fromkeys(metric for column in columns.values() for metric in column):
        values = [column.get(metric) for column in columns.values()]
        cells = [f"{math.nan if value is None else value:>10.3f}" for value in values]
        say(f"{metric:<28}" + "".join(cells))
