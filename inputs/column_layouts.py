"""Which of a row's columns hold its prompt and its answer.

The lists of usual names are short on purpose: a wrong guess would train on the wrong text in
silence. For any other layout the user says so:

    prompt_template: "{passage}\\n{question}\\n{choices}"
    answer_column: gold.index
"""

import contextlib
import json
import re
import string
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any

from plainloop.inputs.row import (
    Row,
    as_functions,
    as_list,
    as_messages,
    column_name,
    parse_literal,
    text_or_messages,
    without_nulls,
)
from plainloop.models.messages import nearest
from plainloop.models.tokenizer import Messages, said, split_reasoning

DIALOGUE_COLUMNS = ("messages", "conversations")
QUESTION_COLUMNS = ("prompt", "question", "problem", "instruction", "query", *DIALOGUE_COLUMNS)
SURE_ANSWERS = ("answer", "final_answer", "ground_truth", "solution", "target")
ANSWER_COLUMNS = (*SURE_ANSWERS, "label", "output")
SYSTEM_COLUMNS = ("system", "system_prompt")
# For kto.py: a reply, and what was thought of it.
JUDGED_COLUMNS = ("completion", "response", "output")
VERDICT_COLUMNS = ("label", "kto_tag")
GOOD = ("true", "1", "yes", "good")
BAD = ("false", "0", "no", "bad")

# --------------------------------------------------------------------------------------------------
# The usual layouts


def prompt_row(row: Row) -> Row:
    """Give the row a `prompt`, and an `answer` if it has one. Its other columns stay."""
    put_prompt(row, find_prompt(row))
    if (answer := find_answer(row)) is not None:
        row.put(answer=answer)
    return row


def put_prompt(row: Row, prompt: str | Messages) -> None:
    if not prompt or not str(prompt).strip():
        raise row.error(
            f"no prompt: one of {', '.join(QUESTION_COLUMNS)} must have text. The row has "
            f"{', '.join(list(row)[:20])}; prompt_template can build a prompt from any of these"
        )
    row.put(prompt=prompt)
    template_columns(row)  # so that a mistake in them shows now


def find_dialogue(row: Row, column: str = "") -> Any:
    """The row's prompt, or its whole conversation, with all that belongs before it. Or ""."""
    column = column or row.first(*QUESTION_COLUMNS)
    dialogue = text_or_messages(row, column)
    if column == "instruction" and isinstance(dialogue, str):
        for more in filter(row.take, ["input", "context"]):  # Alpaca's and Dolly's
            dialogue = f"{dialogue}\n\n{row[more]}"
    if column and isinstance(dialogue, str) and row.take("history"):
        earlier = []
        for turn in as_list(row.decoded("history")):
            if not isinstance(turn, list) or len(turn) != 2:
                raise row.error("history must be a list of [question, reply] pairs")
            earlier += [said("user", str(turn[0])), said("assistant", str(turn[1]))]
        dialogue = earlier + as_messages(dialogue) if earlier else dialogue
    return with_system(row, dialogue)


def find_prompt(row: Row) -> Any:
    """The row's prompt. The last reply of a whole conversation becomes its `completion`."""
    prompt = find_dialogue(row)
    is_conversation = row.first(*QUESTION_COLUMNS) in DIALOGUE_COLUMNS and isinstance(prompt, list)
    if is_conversation and prompt[-1]["role"] == "assistant":
        reply = prompt.pop()
        is_plain = reply.keys() == {"role", "content"}  # with no tool call or reasoning field
        if not row.first("completion"):
            row.put(completion=reply["content"] if is_plain else [reply])
    return prompt


def system_text(row: Row) -> str:
    text = row.get(row.first(*SYSTEM_COLUMNS))
    return text if isinstance(text, str) else ""


def with_system(row: Row, prompt: str | Messages) -> str | Messages:
    """Put the row's system column first, unless the prompt has a system message of its own."""
    system = system_text(row)
    if not system or not prompt:
        return prompt
    row.was_text |= isinstance(prompt, str)
    messages = as_messages(prompt)
    if messages[0]["role"] != "system":
        messages = [said("system", system), *messages]
    if messages[0]["content"] == system:
        row.take(*SYSTEM_COLUMNS)
    return messages


def usual_answer(row: Row, rivals: Sequence[str] = ()) -> str:
    """The column that has the row's answer, or "". `rivals` are more that come before a label."""
    column = row.first(*ANSWER_COLUMNS)
    if column == "label" and row.has(*rivals, *SURE_ANSWERS):
        return ""  # one of those is blank. The label beside it is a category, and no stand-in
    return column


def find_answer(row: Row, rivals: Sequence[str] = ()) -> Any:
    if "answer" not in row.used and (truth := verls_answer(row)) is not None:
        return truth  # it wins over any column but the one that answer_column names
    if row.first(*ANSWER_COLUMNS) in ("label", "output"):
        refuse_labelled_replies(row)
    if column := row.take(usual_answer(row, rivals)):
        return row.text_or_list(column)
    if row.first(*DIALOGUE_COLUMNS) and row.take("completion"):
        reply = row["completion"]
        is_messages = isinstance(reply, list) and isinstance(reply[-1], dict)
        return split_reasoning(reply[-1])[1] if is_messages else reply
    return None


def verls_answer(row: Row) -> Any:
    judge = row.decoded("reward_model")
    is_verls = isinstance(judge, dict) and row.take("reward_model")
    return judge.get("ground_truth") if is_verls else None


def verdict_in(row: Row, column: str) -> str:
    """A label as GOOD and BAD spell it, whatever a spreadsheet or pandas has made of it."""
    return str(row.get(column)).strip().lower().removesuffix(".0")


def refuse_labelled_replies(row: Row) -> None:
    """KTO's files mark each reply as good or bad. The mark is no answer, nor the reply a model."""
    label = row.first(*VERDICT_COLUMNS)
    is_judged = verdict_in(row, label) in GOOD + BAD and row.first(*JUDGED_COLUMNS)
    if is_judged and row.used.isdisjoint([label, "answer"]):
        row.faults.append(
            f"{label} marks this row's reply as good or bad, and such rows are for kto.py. "
            f"If it is the answer to the prompt, set answer_column={label}. "
            f"To do without, set ignore_columns=[{label}]"
        )


def template_columns(row: Row) -> dict[str, Any]:
    """The row's own `tools` and `chat_template_kwargs`, if it has them."""
    columns: dict[str, Any] = {}
    tools = row.decoded(row.first("tools"))
    if without_nulls(tools, but="default") != tools:  # a schema has no other nulls of its own
        tools = without_nulls(tools)
    if isinstance(tools, list) and (schemas := as_functions(tools)):  # it may hold something else
        columns["tools"] = schemas
    if row.first("chat_template_kwargs"):
        columns["chat_template_kwargs"] = arguments = row.decoded("chat_template_kwargs")
        if not isinstance(arguments, dict):
            raise row.error('chat_template_kwargs must be like {"enable_thinking": false}')
    row.used.update(columns)
    return columns


# --------------------------------------------------------------------------------------------------
# prompt_template, completion_template and answer_column

# A doubled brace, or {column}. Any other brace is text, so that \boxed{} needs no escaping.
FIELD = re.compile(r"\{\{|\}\}|\{(\w[\w .-]*)\}")
# A table's cell that may be a list, a mapping, a number or a truth value. 1,234 and 1_0 are text.
SPELLED_OUT = re.compile(r"\s*(\[.*\]|\{.*\}|-?[\d.]+(e[-+]?\d+)?|true|false)\s*\Z", re.I | re.S)
LETTERS = string.ascii_uppercase


def fields_of(template: str) -> list[str]:
    return [name for name in FIELD.findall(template) if name]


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
        if isinstance(value, list):
            value = {str(place): item for place, item in enumerate(value)}
        if not isinstance(value, dict) or name not in value:
            raise row.error(f"{key} names {path}, but there is no {name} in {str(value)[:60]}")
        value = value[name]
    return value


def fill(template: str, row: Row, key: str = "prompt_template") -> str:
    """The template with the row's columns in its gaps."""
    is_json = key == "completion_template" and re.match(r'\s*[\[{][\[{\s]*"', template)
    if "\n" not in template and not is_json:  # from a shell, a line break is a backslash and an n
        template = re.sub(r"\\([n\\])", lambda match: match[1].replace("n", "\n"), template)

    def filling(gap: re.Match[str]) -> str:
        if not gap[1]:  # a doubled brace, which in plain JSON just closes two objects
            return gap[0] if is_json and "{{" not in template else gap[0][0]
        value = look_up(row, gap[1], key)
        if not is_json:
            if key == "prompt_template":
                row.filled[column_name(gap[1])] = shown(value)
            return shown(value)
        # A cell with a quote or a line break in it must not break the JSON that is being taught.
        is_quoted = len(re.findall(r'(?<!\\)"', template[: gap.start()])) % 2 == 1
        if is_quoted:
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


def written_answer(row: Row, answer_column: str) -> tuple[str, str]:
    """Where a row has its answer, and its text. A gap in the column makes pandas write 1 as 1.0."""
    path = answer_column or usual_answer(row)
    value = look_up(row, path, "answer_column") if path else None
    return path, shown(value).removesuffix(".0")


def answers_are_indices(rows: Iterable[Row], template: str, answer_column: str) -> bool:
    """Does the prompt list options, and is every answer an option's index?

    The whole file decides, since a single answer of 2 could as well be the number two.
    """
    mistake = None
    has_any = False
    for row in rows:
        values = [look_up(row, path, "prompt_template") for path in fields_of(template)]
        counts = [min(len(value), len(LETTERS)) for value in values if isinstance(value, list)]
        if not counts:
            return False
        column, index = written_answer(row, answer_column)
        if not index:
            continue  # a blank cell says nothing about the others
        has_any = True
        if not re.fullmatch(r"\d\d?", index) or int(index) > counts[-1]:
            return False
        if int(index) == counts[-1]:
            mistake = mistake or row.error(
                f"{column} is {index}, but the {index} options count from 0. "
                "Give the answers as letters"
            )
    if mistake:
        raise mistake
    return has_any


def apply_keys(cfg: Any, row: Row, as_letter: bool) -> None:
    """Set the row's `prompt`, `completion` and `answer` as those keys say, if they say anything."""
    made: dict[str, Any] = {}  # set last, since a template may name a column that we replace
    if cfg.prompt_template:
        made["prompt"] = fill(cfg.prompt_template, row)
    path, index = written_answer(row, cfg.answer_column) if as_letter else ("", "")
    if index:
        made["answer"] = LETTERS[int(index)]
    if getattr(cfg, "completion_template", "") and cfg.mode != "sample":
        if index:
            row[column_name(path)] = made["answer"]  # the reply names an option as the prompt does
        made["completion"] = fill(cfg.completion_template, row, "completion_template")
    # Rows that are only to be answered need not have an answer.
    is_there = row.has(column_name(cfg.answer_column.split(".")[0]))
    if cfg.answer_column and (is_there or cfg.mode != "sample"):
        row.put(answer=look_up(row, cfg.answer_column, "answer_column"))
        if not row.first("answer") and cfg.mode != "sample":
            raise row.error(f"answer_column: {cfg.answer_column} is empty")
    row.put(**made)


# --------------------------------------------------------------------------------------------------
# The columns that nothing has read

# A reply that was written with one of these in view makes no sense without it.
PART_OF_THE_QUESTION = "context contexts input passage choices options".split()
PART_OF_THE_LOSS = "weight loss_mask".split()
MEDIA_COLUMNS = "image images video videos audio audios".split()
MEDIA_FILE = re.compile(r"\.(png|jpe?g|webp|gif|bmp|tiff?|mp[34]|wav|flac)\b['\"\]} ]*$", re.I)


def unread_fault(cfg: Any, row: Row, name: str) -> str:
    """Why leaving this column out would teach the wrong thing. "" if it would not."""
    if name in MEDIA_COLUMNS or MEDIA_FILE.search(str(row[name])):
        return f"the model reads only text, so it would not see the column {name}. To do without"
    if name in PART_OF_THE_LOSS:
        return f"the column {name} has no effect in this script. To do without"
    if name in PART_OF_THE_QUESTION and not cfg.prompt_template:
        question = row.first(*QUESTION_COLUMNS[1:]) or "prompt"
        return (
            f"the model would not see the column {name}. To show it, set "
            f'prompt_template="{{{name}}}\\n\\n{{{question}}}". To do without'
        )
    return ""
