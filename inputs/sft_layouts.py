"""The layouts that sft.py learns from. Each gives a row its `prompt` and its `completion`.

a pair                     the chosen reply is taught
text                       all of it is taught
a conversation             every assistant turn is taught, with its tool calls and end token
a prompt and a reply       the reply is taught
"""

import json
from typing import Any

from plainloop.inputs.chat_messages import (
    as_calling_turn,
    as_messages,
    read_dialogue,
    structured,
    text_or_messages,
    untaught,
)
from plainloop.inputs.column_layouts import (
    ANSWER_COLUMNS,
    DIALOGUE_COLUMNS,
    JUDGED_COLUMNS,
    QUESTION_COLUMNS,
    Columns,
    Form,
    Layout,
    answer_column,
    check_verdict,
    ends_with_reply,
    not_blank,
    open_verdicts,
    prompt_sources,
    question_column,
    read_answer,
    whole_dialogue,
)
from plainloop.inputs.pair_layouts import has_pairs, pair_layout
from plainloop.inputs.row import Row

# A worked solution teaches more than its bare answer, so it comes before the answer columns.
REPLY_COLUMNS = ("completion", "response", "output", "solution")
LABEL_COLUMNS = "labels category class intent sentiment summary".split()


def example_layout(columns: Columns) -> Layout:
    keys = columns.keys
    names_a_reply = keys.completion_template or keys.answer_column not in ("", "chosen")
    if has_pairs(columns) and not names_a_reply:
        return chosen_layout(columns)
    if columns.first("text") and not columns.first(*QUESTION_COLUMNS):
        return Layout("text", {"text": ["text"]}, plain_text)
    has_keys = keys.prompt_template or keys.completion_template or keys.answer_column
    if not has_keys and has_whole_conversations(columns):
        return conversation_layout(columns)
    return reply_layout(columns)


def chosen_layout(columns: Columns) -> Layout:
    pairs = pair_layout(columns)

    def convert(row: Row) -> Form:
        pair = pairs.convert(row)
        prompt = not_blank(row, "the pair's prompt", pair["prompt"])
        return {"prompt": untaught(prompt), "completion": pair["chosen"]}

    sources = dict(pairs.sources)
    sources["reply"] = sources.pop("chosen")
    not_taught = [*sources.pop("rejected"), *sources.pop("weight"), *pairs.also_reads]
    return Layout("completion", sources, convert, not_taught)


def plain_text(row: Row) -> Form:
    if not row.first("text") or not isinstance(row["text"], str):
        raise row.unusable("text is empty, or is not text")
    if label := row.first(*REPLY_COLUMNS, *ANSWER_COLUMNS, *LABEL_COLUMNS):
        row.faults.append(
            f'to teach {label} as the reply to text, set prompt_template="{{text}}" '
            f"answer_column={label}. To teach the text itself, set ignore_columns=[{label}]"
        )
    return {"prompt": row["text"], "completion": ""}


def has_whole_conversations(columns: Columns) -> bool:
    """Beside a column of replies or answers, the messages may be only what comes before those."""
    column = columns.first(*DIALOGUE_COLUMNS)
    if not column:
        return False
    if columns.first(*REPLY_COLUMNS):
        return columns.mostly(lambda row: ends_with_reply(row, column))
    if answer_column(columns):
        return columns.mostly(lambda row: reply_places(text_or_messages(row, column)))
    return True


def reply_places(dialogue: Any) -> list[int]:
    return [i for i, turn in enumerate(as_messages(dialogue)) if turn["role"] == "assistant"]


def conversation_layout(columns: Columns) -> Layout:
    """A conversation is cut before its last reply. It wins over a question beside it."""
    column = columns.first(*DIALOGUE_COLUMNS)
    question = columns.first(*QUESTION_COLUMNS)
    rival = columns.first(*REPLY_COLUMNS) if question != column else ""
    verdicts = open_verdicts(columns)

    def convert(row: Row) -> Form:
        dialogue = not_blank(row, column, whole_dialogue(row, column))
        del row[column]  # the prompt and the reply hold all of it: the cache need not have it twice
        replies = reply_places(dialogue)
        if not replies:
            if columns.keys.needs_reply:
                row.faults.append(
                    f"no reply to teach: {column} has no turn of the assistant's. "
                    "answer_column or completion_template can name a reply in another column"
                )
            return {"prompt": dialogue, "completion": ""}

        messages = as_messages(dialogue)
        if row.first(rival) and str(row[rival]).strip() != messages[-1]["content"].strip():
            row.faults.append(
                f"{column} and {rival} hold different replies. Leave one out, with "
                f"ignore_columns=[{rival}] or ignore_columns=[{column}]"
            )
        check_verdict(row, verdicts)
        prompt = not_blank(row, f"the start of {column}", messages[: replies[-1]])
        return {"prompt": prompt, "completion": messages[replies[-1] :]}

    sources = prompt_sources(column)
    sources = {"messages": sources.pop("prompt")} | sources
    return Layout("completion", sources, convert, also_reads=[question])


def reply_layout(columns: Columns) -> Layout:
    question = question_column(columns)
    column = reply_column(columns)
    verdicts = open_verdicts(columns)

    def convert(row: Row) -> Form:
        if row.first(*JUDGED_COLUMNS):
            check_verdict(row, verdicts)
        prompt = not_blank(row, question, whole_dialogue(row, question))
        reply = read_reply(row, column) if columns.keys.needs_reply else ""
        return {"prompt": untaught(prompt) if question == "prompt" else prompt, "completion": reply}

    return Layout("completion", prompt_sources(question) | {"reply": [column]}, convert)


def reply_column(columns: Columns) -> str:
    keys = columns.keys
    if keys.answer_column and not keys.completion_template:
        return "answer"
    column = columns.first(*REPLY_COLUMNS) or answer_column(columns, REPLY_COLUMNS)
    column = column or columns.first_named(*REPLY_COLUMNS)
    if not column and keys.needs_reply:
        raise columns.error(
            "no reply to teach: a completion, response, output or answer must have text",
            "answer_column or completion_template can name another",
        )
    return column


def read_reply(row: Row, column: str) -> Any:
    """Text or messages, and "" if the cell is blank."""
    reply = structured(row, column) if column in REPLY_COLUMNS else read_answer(row, column)
    if calling_turn := as_calling_turn(row, reply):
        return calling_turn
    if isinstance(reply, list) and reply and not isinstance(reply[0], dict):
        if len(reply) > 1:
            row.faults.append(
                f"the reply is a list. Pick an item, as in answer_column={column}.0, "
                "or save the list as text to teach all of it"
            )
        reply = reply[0]
    if reply is None or reply == []:
        return ""
    if isinstance(reply, list | dict):
        return read_dialogue(row, column, reply)
    return json.dumps(reply) if isinstance(reply, bool) else str(reply)
