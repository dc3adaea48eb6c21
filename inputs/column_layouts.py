"""Which of a row's columns hold its prompt and its answer.

The lists of usual names are short on purpose: a wrong guess would train on the wrong text in
silence. For any other layout the user says so:

    prompt_template: "{passage}\\n{question}\\n{choices}"
    answer_column: gold.index
"""

import json
import re
import string
from collections.abc import Sequence
from typing import Any

from plainloop.inputs.chat_formats import (
    as_functions,
    as_list,
    as_messages,
    said,
    text_or_messages,
)
from plainloop.inputs.row import Row, column_name
from plainloop.models.tokenizer import Messages, split_reasoning
from plainloop.plumbing.messages import UserError, nearest, say

DIALOGUE_COLUMNS = ("messages", "conversations")
QUESTION_COLUMNS = ("prompt", "question", "problem", "instruction", "query", *DIALOGUE_COLUMNS)
ANSWER_COLUMNS = "answer final_answer ground_truth solution target label output".split()
SYSTEM_COLUMNS = ("system", "system_prompt")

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


def find_dialogue(row: Row) -> Any:
    """The row's prompt, or its whole conversation, with all that belongs before it. Or ""."""
    column = row.first(*QUESTION_COLUMNS)
    dialogue = text_or_messages(row, column)
    if column == "instruction" and isinstance(dialogue, str) and row.take("input"):  # Alpaca
        dialogue = f"{dialogue}\n\n{row['input']}"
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
    text = row.get(row.first(*SYSTEM_COLUMNS) or "system")
    return text if isinstance(text, str) else ""


def with_system(row: Row, prompt: str | Messages) -> str | Messages:
    """Put the row's system column first, unless the prompt has a system message of its own."""
    system = system_text(row)
    if not system or not prompt:
        return prompt
    messages = as_messages(prompt)
    if messages[0]["role"] != "system":
        messages = [said("system", system), *messages]
    if messages[0]["content"] == system:
        row.take(*SYSTEM_COLUMNS)
    return messages


def find_answer(row: Row) -> Any:
    if row.first(*ANSWER_COLUMNS) == "label":
        refuse_labelled_replies(row)
    if column := row.take(*ANSWER_COLUMNS):
        return row.text_or_list(column)
    if (truth := verls_answer(row)) is not None:
        return truth
    if row.first(*DIALOGUE_COLUMNS) and row.take("completion"):
        reply = row["completion"]
        is_messages = isinstance(reply, list) and isinstance(reply[-1], dict)
        return split_reasoning(reply[-1])[1] if is_messages else reply
    return None


def verls_answer(row: Row) -> Any:
    judge = row.decoded("reward_model")
    return (
        judge.get("ground_truth") if isinstance(judge, dict) and row.take("reward_model") else None
    )


def refuse_labelled_replies(row: Row) -> None:
    """KTO's files mark each reply as good or bad. The mark is no answer, nor the reply a model."""
    is_verdict = str(row.get("label")).lower() in ("true", "false", "0", "1")
    if is_verdict and row.first("completion", "response") and "answer" not in row.used:
        raise row.error(
            "label marks this row's reply as good or bad, and no script trains on such rows. "
            "Keep the good ones, without label, for sft.py, or pair them up for lm_dpo.py. "
            "If label is the answer to the prompt, set answer_column=label"
        )


def template_columns(row: Row) -> dict[str, Any]:
    """The row's own `tools` and `chat_template_kwargs`, if it has them."""
    columns: dict[str, Any] = {}
    tools = row.decoded("tools")
    if isinstance(tools, list) and (schemas := as_functions(tools)):  # it may hold something else
        columns["tools"] = schemas
    if row.first("chat_template_kwargs"):
        columns["chat_template_kwargs"] = arguments = row.decoded("chat_template_kwargs")
        if not isinstance(arguments, dict):
            raise row.error('chat_template_kwargs must be like {"enable_thinking": false}')
    row.used.update(columns)
    return columns


# --------------------------------------------------------------------------------------------------
# prompt_template and answer_column

# A doubled brace, or {column}. Any other brace is text, so that \boxed{} needs no escaping.
FIELD = re.compile(r"\{\{|\}\}|\{(\w[\w .-]*)\}")
LETTERS = string.ascii_uppercase


def fields_of(template: str) -> list[str]:
    return [name for name in FIELD.findall(template) if name]


def apply_keys(rows: Sequence[Row], template: str, answer_column: str) -> None:
    """Set each row's `prompt` and `answer` as the two keys say, if they say anything."""
    if template and not fields_of(template):
        raise UserError(f"prompt_template must name a column, as in {{question}}: {template!r}")
    # Fill the prompts first: the template may name a column that we are about to set.
    prompts = [fill(template, row) for row in rows]
    if answer_column:
        for row in rows:
            row.put(answer=look_up(row, answer_column, "answer_column"))
            if not row.first("answer"):
                raise row.error(f"answer_column: {answer_column} is empty")
    if template:
        indices_to_letters(rows, template)
        for row, prompt in zip(rows, prompts, strict=True):
            row.put(prompt=prompt)


def look_up(row: Row, path: str, key: str = "prompt_template") -> Any:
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


def fill(template: str, row: Row) -> str:
    if "\n" not in template:  # typed in a shell, a line break arrives as a backslash and an n
        template = re.sub(r"\\([n\\])", lambda match: match[1].replace("n", "\n"), template)
    return FIELD.sub(lambda gap: shown(look_up(row, gap[1])) if gap[1] else gap[0][0], template)


def shown(value: Any) -> str:
    """A column as it appears in a prompt. A list becomes the options of a multiple choice."""
    if isinstance(value, list) and len(value) <= len(LETTERS):
        return "\n".join(f"{LETTERS[i]}. {shown(item)}" for i, item in enumerate(value))
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return "" if value is None else str(value)


def indices_to_letters(rows: Sequence[Row], template: str) -> None:
    """If the prompt lists options, and every answer is an option's index, use their letters.

    The whole file decides, since a single answer of 2 could as well be the number two.
    """
    answers = []  # (row, its answer as a number, how many options it has)
    for row in rows:
        values = [look_up(row, path) for path in fields_of(template)]
        counts = [min(len(value), len(LETTERS)) for value in values if isinstance(value, list)]
        index = str(row.get(row.first(*ANSWER_COLUMNS)))
        if not counts or not re.fullmatch(r"\d\d?", index) or int(index) > counts[-1]:
            return
        answers.append((row, int(index), counts[-1]))
    for row, number, count in answers:
        column = row.take(*ANSWER_COLUMNS)
        if number == count:
            raise row.error(
                f"{column} is {number}, but the {count} options count from 0. "
                "Give the answers as letters"
            )
        row.put(answer=LETTERS[number])
    say("the answers are indices of the options, so 0 is read as A, 1 as B, and so on")
