"""The prompts of the flow scripts: captions, or phrases with the times at which they sound."""

from typing import Any

from plainloop.inputs.column_layouts import Columns, Form, Layout
from plainloop.inputs.dataset import Data
from plainloop.inputs.row import Row
from plainloop.models.messages import warn

PHRASES_EXAMPLE = '[{"phrase": "beep", "segments": [[0.5, 1.2]]}]'


def timed_prompt(phrases: list[dict[str, Any]]) -> str:
    """Write timed phrases as one prompt.

    [{"phrase": "beep", "segments": [[0.5, 1.2], [3, 4]]}]
    becomes "beep: from 0.50s to 1.20s, from 3.00s to 4.00s."
    """
    sentences = []
    for phrase in phrases:
        spans = []
        for start, end in phrase["segments"]:
            if not 0 <= start < end:
                raise ValueError(f"a segment cannot run from {start} to {end}")
            spans.append(f"from {start:.2f}s to {end:.2f}s")
        times = ": " + ", ".join(spans) if spans else ""
        sentences.append(phrase["phrase"] + times + ".")
    return " ".join(sentences)


def caption_layout(columns: Columns) -> Layout:
    """The prompts are in whichever of the three columns the file has."""
    column = columns.first("prompt", "caption", "phrases")
    if not column:
        problem = "no prompt: one of prompt, caption or phrases must have text"
        raise columns.error(problem, "Rename the one that has the prompts")

    def convert(row: Row) -> Form:
        prompt = row.get(column)
        if column == "phrases":
            row["phrases"] = row.decoded("phrases")
            try:
                prompt = timed_prompt(row["phrases"])
            except (KeyError, TypeError, ValueError):
                raise row.unusable(f"phrases must be like {PHRASES_EXAMPLE}, in seconds") from None
        if not isinstance(prompt, str) or not prompt.strip():
            raise row.unusable(f"no prompt: {column} is empty, or is not text")
        return {"prompt": prompt}

    return Layout("prompt", {"prompt": [column]}, convert)


def check_words(model: Any, data: Data) -> None:
    """A tiny model says which prompts it cannot follow. Those rows are dropped."""
    if not hasattr(model, "unknown_words"):
        return
    unknown: dict[str, str] = {}  # with the first place of each such word

    def check(row: Row) -> None:
        try:
            words = model.unknown_words(row["prompt"])
        except ValueError as error:
            raise row.unusable("the model cannot follow the prompt", str(error)) from None
        for word in words:
            unknown.setdefault(word, row.where)

    data.drop_failing(check)
    if words := list(unknown):
        warn(
            f"the model ignores words it does not know ({len(words)}): "
            f"{', '.join(words[:20])} ({unknown[words[0]]})"
        )
