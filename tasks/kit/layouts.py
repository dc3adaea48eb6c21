"""Where the usual data sets keep a row's prompt and its answer. Skip this file on a first reading.

These lists of names are short on purpose. A wrong guess would train on the wrong text in silence,
so any other layout is spelled out by the user (see columns.py), and every column that is read is
noted in `row.used`, so that the rest can be named in a warning (see guards.py).
"""

from typing import Any

from models.chat_template import Messages, split_reasoning
from tasks.kit.chats import read_tools, text_or_messages
from tasks.kit.row import Row

DIALOGUE_COLUMNS = ("messages", "conversations")
QUESTION_COLUMNS = ("prompt", "question", "problem", "instruction", "query", *DIALOGUE_COLUMNS)
ANSWER_COLUMNS = ("answer", "final_answer", "ground_truth", "solution", "target", "label", "output")
SYSTEM_COLUMNS = ("system", "system_prompt")


def take(row: Row, *names: str) -> str | None:
    """The first of these columns that has a value, which now counts as read."""
    column = row.first(*names)
    if column is not None:
        row.used.add(column)
    return column


def put(row: Row, **values: Any) -> None:
    """Set columns that are ours, and so need no warning."""
    row.update(values)
    row.used.update(values)


def as_messages(prompt: str | Messages) -> Messages:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def system_text(row: Row) -> str:
    column = row.first(*SYSTEM_COLUMNS)
    if column is None or not isinstance(row[column], str):
        return ""
    return row[column]


def with_system(row: Row, prompt: str | Messages) -> str | Messages:
    """Put the row's system column first, unless the prompt has a system message of its own."""
    system = system_text(row)
    if not system or not prompt:
        return prompt
    messages = as_messages(prompt)
    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    if messages[0]["content"] == system:
        take(row, *SYSTEM_COLUMNS)
    return messages


def with_history(row: Row, prompt: str) -> str | Messages:
    """Alpaca's and ms-swift's earlier turns: [[question, reply], ...]."""
    take(row, "history")
    history = row.structured("history")
    if not history:
        return prompt
    messages = []
    for turn in history if isinstance(history, list) else [history]:
        if not isinstance(turn, list) or len(turn) != 2:
            raise row.error("history must be a list of [question, reply] pairs")
        messages.append({"role": "user", "content": str(turn[0])})
        messages.append({"role": "assistant", "content": str(turn[1])})
    return [*messages, {"role": "user", "content": prompt}]


def find_dialogue(row: Row) -> str | Messages | None:
    """The row's prompt, or its whole conversation, with all that belongs before it."""
    column = take(row, *QUESTION_COLUMNS)
    if column is None:
        return None
    dialogue = text_or_messages(row, column)
    if isinstance(dialogue, str):
        if column == "instruction" and take(row, "input"):  # Alpaca
            dialogue = f"{dialogue}\n\n{row['input']}"
        dialogue = with_history(row, dialogue)
    return with_system(row, dialogue)


def find_prompt(row: Row) -> str | Messages | None:
    """The row's prompt. The last reply of a whole conversation becomes its `completion`."""
    prompt = find_dialogue(row)
    is_conversation = row.first(*QUESTION_COLUMNS) in DIALOGUE_COLUMNS
    if is_conversation and isinstance(prompt, list) and prompt:
        if prompt[-1]["role"] == "assistant":
            reply = prompt.pop()
            is_plain = reply.keys() == {"role", "content"}  # with no tool call or reasoning field
            if not row.first("completion"):
                put(row, completion=reply["content"] if is_plain else [reply])
    return prompt


def no_prompt_error(row: Row, wanted: str = "instruction or messages") -> Exception:
    return row.error(
        f"no prompt: one of prompt, question, problem, {wanted} must have text. The row has "
        f"{', '.join(list(row)[:20])}; prompt_template can build a prompt from any of these"
    )


def refuse_labelled_replies(row: Row) -> None:
    """KTO's files mark each reply as good or bad. The mark is no answer, nor the reply a model."""
    is_verdict = str(row.get("label")).lower() in ("true", "false", "0", "1")
    has_reply = row.first("completion", "response") is not None
    if is_verdict and has_reply and "answer" not in row.used:
        raise row.error(
            "label marks this row's reply as good or bad, and no script trains on such rows. "
            "Keep the good ones, without label, for sft.py, or pair them up for lm_dpo.py. "
            "If label is the answer to the prompt, set answer_column=label"
        )


def find_answer(row: Row) -> Any:
    column = row.first(*ANSWER_COLUMNS)
    if column == "label":
        refuse_labelled_replies(row)
    if column is not None:
        row.used.add(column)
        return row.text_or_list(column)
    verl = row.decoded("reward_model")
    if isinstance(verl, dict) and "ground_truth" in verl:
        row.used.add("reward_model")
        return verl["ground_truth"]
    if row.first(*DIALOGUE_COLUMNS) and take(row, "completion"):
        reply = row["completion"]
        is_messages = isinstance(reply, list) and isinstance(reply[-1], dict)
        return split_reasoning(reply[-1])[1] if is_messages else reply
    return None


def template_columns(row: Row) -> dict[str, Any]:
    """The row's own `tools` and `chat_template_kwargs`, if it has them."""
    columns: dict[str, Any] = {}
    if row.first("tools") and (tools := read_tools(row)) is not None:
        columns["tools"] = tools
    if row.first("chat_template_kwargs"):
        arguments = row.decoded("chat_template_kwargs")
        if not isinstance(arguments, dict):
            raise row.error('chat_template_kwargs must be like {"enable_thinking": false}')
        columns["chat_template_kwargs"] = arguments
    row.used.update(columns)
    return columns


def prompt_row(row: Row) -> Row:
    """Give the row a `prompt`, and an `answer` if it has one. Its other columns stay."""
    prompt = find_prompt(row)
    if not prompt or (isinstance(prompt, str) and not prompt.strip()):
        raise no_prompt_error(row)
    put(row, prompt=prompt)
    answer = find_answer(row)
    if answer is not None:
        put(row, answer=answer)
    template_columns(row)  # so that a mistake in them shows now
    return row
