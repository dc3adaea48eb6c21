"""What the user is told: errors that need no traceback, warnings, samples and tables."""

import importlib
import json
import math
import os
import re
import sys
from pathlib import Path
from typing import Any

from tqdm import tqdm


class UserError(Exception):
    """Bad input. `common.launch` shows the message, with no traceback."""


def say(text: str, file: Any = None) -> None:
    """Print once, not once a rank."""
    if os.environ.get("RANK", "0") == "0":
        tqdm.write(printable(text), file=file)


def warn(text: str) -> None:
    say(f"warning: {text}", sys.stderr)


def printable(text: str) -> str:
    """Spell out control characters: a model's text must not be able to command the terminal."""
    unsafe = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(unsafe, lambda match: ascii(match[0])[1:-1], text)


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".split("\n")[0][:300]


def require(module: str, extra: str, what: str = "this") -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        command = f'pip install ".[{extra}]"'
        raise UserError(
            f"{what} needs the package {module.split('.')[0]}. In the plainloop folder: {command}"
        ) from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"cannot read {path}: {first_line(error)}") from None


def show_sample(sample: dict[str, Any], limit: int = 1 << 30) -> None:
    for key, value in sample.items():
        value = value[-1]["content"] if key == "prompt" and isinstance(value, list) else value
        if isinstance(value, str) or (key == "reward" and value is not None):
            text = (
                value[:limit] + "..." * (len(value) > limit)
                if isinstance(value, str)
                else f"{value:.3f}"
            )
            say(f"{key:>12}: " + text.replace("\n", "\n" + " " * 14))


def show_table(columns: dict[str, dict[str, float]]) -> None:
    say(f"{'held-out':<28}" + "".join(f"{name:>10}" for name in columns))
    for key in dict.fromkeys(key for column in columns.values() for key in column):
        say(
            f"{key:<28}"
            + "".join(
                f"{math.nan if c.get(key) is None else c[key]:>10.3f}" for c in columns.values()
            )
        )
