"""The keys that name a dataset's columns, for a layout that is none of the usual ones.

prompt_template: "{passage}\\n{question}\\n{choices}"
answer_column: gold.index
completion_template: "It is {gold.index}."
"""

import contextlib
import json
import re
import string
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from plainloop.inputs.row import EMPTY, Dropped, Row, column_name, parse_literal
from plainloop.models.messages import UserError

# A doubled brace, or {column}. Any other brace is text, so that \boxed{} needs no escaping.
FIELD = re.compile(r"\{\{|\}\}|\{(\w[\w .-]*)\}")
# A table's cell that may be a list, a mapping, a number or a truth value. 1,234 and 1_0 are text.
SPELLED_OUT = re.compile(r"\s*(\[.*\]|\{.*\}|-?[\d.]+(e[-+]?\d+)?|true|false)\s*\Z", re.I | re.S)
OPENS_JSON = re.compile(r'\s*[\[{][\[{\s]*"')
LETTERS = string.ascii_uppercase


@dataclass(frozen=True)
class ColumnKeys:
    prompt_template: str = ""
    completion_template: str = ""
    answer_column: str = ""
    score_column: str = ""  # pair_layouts.py reads it

    # These two are no config keys.
    needs_reply: bool = True  # False for rows that are only to be answered
    index_column: str = ""  # where the answers are, if they are indices of the prompt's options

    def __post_init__(self) -> None:
        for key in ("prompt_template", "completion_template"):
            template = vars(self)[key]
            if template and not fields_of(template):
                raise UserError(f"{key} must name a column, as in {{question}}")

    def paths(self) -> dict[str, list[str]]:
        """For each column that the keys make, the paths that it is made from."""
        made = {"prompt": fields_of(self.prompt_template)}
        if self.needs_reply:
            answer = self.answer_column or self.index_column
            made["completion"] = fields_of(self.completion_template)
            made["answer"] = [answer] if answer else []
        return {name: paths for name, paths in made.items() if paths}

    def columns(self) -> set[str]:
        """All that those paths may start at. A dot may also be part of a column's name."""
        paths = [column_name(path) for own in self.paths().values() for path in own]
        paths += [column_name(self.score_column)] if self.score_column else []
        return {*paths, *(path.split(".")[0] for path in paths)}


KEY_OF = {
    "prompt": "prompt_template",
    "completion": "completion_template",
    "answer": "answer_column",
}
COLUMN_KEYS = [*KEY_OF.values(), "score_column"]


def apply_keys(keys: ColumnKeys, row: Row) -> None:
    """Set the row's `prompt`, `completion` and `answer` as the keys say, if they say anything."""
    made: dict[str, Any] = {}  # set last, since a template may name a column that we replace
    if keys.prompt_template:
        made["prompt"] = fill(keys.prompt_template, row)
    if keys.index_column:
        made["answer"] = letter_of(row, keys)
        # The reply names an option as the prompt does.
        if keys.completion_template:
            row[column_name(keys.index_column)] = made["answer"]
    elif keys.answer_column and keys.needs_reply:
        made["answer"] = look_up(row, keys.answer_column, "answer_column")
    if keys.completion_template and keys.needs_reply:
        made["completion"] = fill(keys.completion_template, row, "completion_template")
    if keys.answer_column and keys.needs_reply and made["answer"] in EMPTY:
        row.faults.append(f"answer_column: {keys.answer_column} is empty")
    row.put(**made)


def fields_of(template: str) -> list[str]:
    return [name for name in FIELD.findall(template) if name]


def look_up(row: Row, path: str, key: str) -> Any:
    """The value at "column" or "column.field.0". `key` is the config key that asked for it."""
    column, *inner = [path] if column_name(path) in row else path.split(".")
    column = column_name(column)
    if column not in row:
        raise row.unusable(f"{key} names the column {column}, which the row lacks")
    value = row.decoded(column) if inner else row.text_or_list(column)
    for name in inner:
        if isinstance(value, list):
            value = {str(place): item for place, item in enumerate(value)}
        if not isinstance(value, dict) or name not in value:
            raise row.unusable(f"{key} names {path}, but there is no {name} in it", str(value))
        value = value[name]
    return value


def fill(template: str, row: Row, key: str = "prompt_template") -> str:
    """The template with the row's columns in its gaps."""
    if key == "completion_template" and OPENS_JSON.match(template):
        return fill_json(template, row, key)
    if "\n" not in template:  # from a shell, a line break is a backslash and an n
        template = re.sub(r"\\([n\\])", lambda match: match[1].replace("n", "\n"), template)

    texts = {path: shown(look_up(row, path, key)) for path in fields_of(template)}
    if not any(texts.values()):
        row.faults.append(f"every column that {key} names is empty")
    if key == "prompt_template":
        row.filled = {column_name(path): text for path, text in texts.items()}

    def filling(gap: re.Match[str]) -> str:
        return texts[gap[1]] if gap[1] else gap[0][0]  # a doubled brace stands for one

    return FIELD.sub(filling, template)


def fill_json(template: str, row: Row, key: str) -> str:
    """A cell with a quote or a line break in it must not break the JSON that is being taught."""

    def filling(gap: re.Match[str]) -> str:
        if not gap[1]:  # a doubled brace, which in plain JSON just closes two objects
            return gap[0][0] if "{{" in template else gap[0]
        value = look_up(row, gap[1], key)
        quotes_before = re.findall(r'(?<!\\)"', template[: gap.start()])
        if len(quotes_before) % 2 == 1:  # the gap is inside a string
            return json.dumps(shown(value), ensure_ascii=False)[1:-1]
        return as_json(value, row.from_table or isinstance(value, Decimal))

    return FIELD.sub(filling, template)


def as_json(value: Any, is_cell: bool) -> str:
    """A table's cell is text, unless it spells a value that JSON has too."""
    parsed = parse_literal(str(value)) if is_cell and SPELLED_OUT.match(str(value)) else None
    if parsed is not None:
        with contextlib.suppress(TypeError, ValueError):  # such as the set {1, 2}
            return json.dumps(parsed, ensure_ascii=False, allow_nan=False)
    return json.dumps(value, ensure_ascii=False, default=str)


def shown(value: Any) -> str:
    """A column as it appears in a prompt. A list becomes the options of a multiple choice."""
    if isinstance(value, list) and len(value) <= len(LETTERS):
        return "\n".join(f"{LETTERS[i]}. {shown(item)}" for i, item in enumerate(value))
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)


# --------------------------------------------------------------------------------------------------
# Multiple choice


def option_count(row: Row, prompt_template: str) -> int:
    """How many options the row's prompt lists. 0 if it lists none."""
    values = [look_up(row, path, "prompt_template") for path in fields_of(prompt_template)]
    lists = [value for value in values if isinstance(value, list)]
    return min(len(lists[-1]), len(LETTERS)) if lists else 0


def written_answer(row: Row, path: str) -> str:
    """A gap in the column makes pandas write 1 as 1.0."""
    return shown(look_up(row, path, "answer_column")).removesuffix(".0")


def letter_of(row: Row, keys: ColumnKeys) -> str:
    index = written_answer(row, keys.index_column)
    if not option_count(row, keys.prompt_template):
        row.faults.append("the answer is an index, but the row lists no options")
        return index
    return LETTERS[int(index)] if index else ""


def answers_are_indices(rows: Iterable[Row], prompt_template: str, path: str) -> bool:
    """Is every answer the index of one of its prompt's options?

    The whole file decides, since a single answer of 2 could as well be the number two.
    """
    mistake = None
    has_any = False
    for row in rows:
        try:
            count = option_count(row, prompt_template)
            index = written_answer(row, path)
        except Dropped:
            continue
        if not count or not index:
            continue  # a blank cell says nothing about the others
        has_any = True
        if not re.fullmatch(r"\d\d?", index) or int(index) > count:
            return False
        if int(index) == count and not mistake:
            mistake = row.error(
                f"{path} is {index}, but the {index} options count from 0. "
                "Give the answers as letters"
            )
    if mistake:
        raise mistake
    return has_any
