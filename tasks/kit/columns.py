"""`prompt_template` and `answer_column`: the way in for a layout that we do not know.

    prompt_template: "{passage}\\n{question}\\n{choices}"
    answer_column: gold.index

Skip this file on a first reading.
"""

import json
import re
import string
from collections.abc import Sequence
from typing import Any

from plumbing.messages import UserError, say
from plumbing.settings import nearest
from tasks.kit.layouts import ANSWER_COLUMNS, put
from tasks.kit.row import Row, column_name

# A doubled brace, or {column}. Any other brace is text, so that \boxed{} needs no escaping.
FIELD = re.compile(r"\{\{|\}\}|\{(\w[\w .-]*)\}")
LETTERS = string.ascii_uppercase


def fields_of(template: str) -> list[str]:
    return [name for name in FIELD.findall(template) if name]


def columns_named(cfg: Any) -> list[str]:
    """The columns that the two keys name. Audio configs have neither key."""
    paths = [*fields_of(getattr(cfg, "prompt_template", "")), getattr(cfg, "answer_column", "")]
    return [column_name(path.split(".")[0]) for path in paths if path]


def look_up(row: Row, path: str, key: str) -> Any:
    """The value at "column" or "column.field.0". `key` is the config key that asked for it."""
    column, *inner = [path] if column_name(path) in row else path.split(".")
    column = column_name(column)
    if column not in row:
        raise row.error(
            f"{key} names the column {column}{nearest(column, row)}, "
            f"but the row has {', '.join(list(row)[:20])}"
        )
    row.used.add(column)
    value = row.decoded(column) if inner else row.text_or_list(column)
    for name in inner:
        if isinstance(value, list) and name.isdecimal() and int(name) < len(value):
            value = value[int(name)]
        elif isinstance(value, dict) and name in value:
            value = value[name]
        else:
            raise row.error(f"{key} names {path}, but there is no {name} in {str(value)[:60]}")
    return value


def as_text(value: Any) -> str:
    """A column as it appears in a prompt. A list becomes the options of a multiple choice."""
    if value is None:
        return ""
    if isinstance(value, list) and len(value) <= len(LETTERS):
        return "\n".join(f"{LETTERS[i]}. {as_text(item)}" for i, item in enumerate(value))
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return str(value)


def fill(template: str, row: Row) -> str:
    if "\n" not in template:  # typed in a shell, a line break arrives as a backslash and an n
        template = re.sub(r"\\([n\\])", lambda m: "\n" if m[1] == "n" else "\\", template)

    def replace(match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0][0]
        return as_text(look_up(row, match[1], "prompt_template"))

    return FIELD.sub(replace, template)


def indices_to_letters(rows: Sequence[Row], template: str) -> None:
    """If the prompt lists options, and every answer is an option's index, use their letters.

    The whole file decides, since a single answer of 2 could as well be the number two.
    """
    answers = []  # (row, the answer's column, the answer as a number, how many options)
    for row in rows:
        values = [look_up(row, path, "prompt_template") for path in fields_of(template)]
        lists = [value for value in values if isinstance(value, list)]
        column = row.first(*ANSWER_COLUMNS)
        if not lists or column is None or not re.fullmatch(r"\d\d?", str(row[column])):
            return
        answers.append((row, column, int(row[column]), min(len(lists[-1]), len(LETTERS))))
    if not answers or any(index > count for _, _, index, count in answers):
        return
    for row, column, index, count in answers:
        if index == count:
            raise row.error(
                f"{column} is {index}, but the {count} options count from 0. "
                "Give the answers as letters"
            )
        row.used.add(column)
        put(row, answer=LETTERS[index])
    say("the answers are indices of the options, so 0 is read as A, 1 as B, and so on")


def apply_column_keys(rows: Sequence[Row], cfg: Any) -> None:
    """Set each row's `prompt` and `answer` as the config says, if it says anything."""
    template = getattr(cfg, "prompt_template", "")
    answer_column = getattr(cfg, "answer_column", "")
    if template and not fields_of(template):
        raise UserError(f"prompt_template must name a column, as in {{question}}: {template!r}")
    # Fill the prompts first: the template may name a column that we are about to set.
    prompts = [fill(template, row) for row in rows] if template else []
    if answer_column:
        for row in rows:
            put(row, answer=look_up(row, answer_column, "answer_column"))
            if not row.first("answer"):
                raise row.error(f"answer_column: {answer_column} is empty")
    if template:
        indices_to_letters(rows, template)
        for row, prompt in zip(rows, prompts, strict=True):
            put(row, prompt=prompt)


def typed_prompt(cfg: Any) -> Row:
    """The row for `prompt=` on the command line. It fills a template that has only one gap."""
    template = getattr(cfg, "prompt_template", "")
    fields = set(fields_of(template))
    prompt = cfg.prompt
    if len(fields) == 1:
        prompt = fill(template, Row({fields.pop(): prompt}, "prompt"))
    return Row({"prompt": prompt}, "prompt")
