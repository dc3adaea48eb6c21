"""Rows made ready for sft.py: token ids, and which of them are taught.

a conversation             every assistant turn is taught, with its tool calls and end token
a prompt and a reply       the reply is taught
text                       all of it is taught
a task's demonstration     the pieces that the model writes are taught
"""

import json
import random
from functools import partial
from types import SimpleNamespace
from typing import Any

from plainloop.inputs import column_layouts as layouts
from plainloop.inputs.cache import Table
from plainloop.inputs.dpo_pairs import is_pair, pair_row
from plainloop.inputs.encoding import Encoder, untaught
from plainloop.inputs.row import Dropped, Row, as_messages, text_or_messages
from plainloop.inputs.splits import Data, has_new_rows, hold_out, prompt_key

# A worked solution teaches more than its bare answer, so it comes before the answer columns.
REPLY_COLUMNS = ("completion", "response", "output", "solution")
LABEL_COLUMNS = "labels category class intent sentiment summary".split()
DEMONSTRATIONS = 8192  # how many are drawn from a task
TEXT_OPENING = 16  # the most tokens of a text row that serve as a prompt to sample from


def load_examples(encoder: Encoder) -> Data:
    cfg = encoder.cfg
    task = encoder.task
    has_chats = encoder.tokenizer.template and hasattr(task, "rows")
    if not cfg.data and hasattr(task, "demonstration") and not has_chats:
        task = demonstrations_as_rows(task, cfg.eval_size)
    data = Data(
        cfg,
        task,
        parse=partial(example_row, cfg),
        encode=partial(encode_example, encoder),
        ask=partial(encode_opening, encoder),
        made_with=encoder.tokenizer.identity,
        # A line of plain text is text to learn, unless mode=sample is given it to answer.
        lines_as="prompt" if cfg.mode == "sample" and has_new_rows(cfg) else "text",
    )
    data.check_columns()
    encoder.show(data.train)
    return data


def demonstrations_as_rows(task: Any, eval_size: int) -> Any:
    """A stand-in for the task, whose rows are its demonstrations: the same ones for every seed."""
    draw = random.Random(0)
    rows = []
    for _ in range(DEMONSTRATIONS):
        prompt, *pieces = task.demonstration(draw)
        values = {"prompt": prompt, "completion": "".join(pieces), "reply_pieces": pieces}
        rows.append(Row(values, task.__file__))
    train, held_out = hold_out(Table.of(rows, prompt_key), eval_size)
    return SimpleNamespace(rows={"train": train, "eval": held_out}.get, __file__=task.__file__)


def example_row(cfg: Any, row: Row) -> Row:
    """Give the row a `prompt` and a `taught_reply`, and the reply's text as `completion`."""
    names_a_reply = cfg.completion_template or cfg.answer_column not in ("", "chosen")
    if is_pair(row) and not names_a_reply:  # a preference file: teach the better reply
        prompt = untaught(pair_row(row)["prompt"])
        reply = row["chosen"]
    elif not row.first(*layouts.QUESTION_COLUMNS) and row.take("text"):
        return text_row(row)
    else:
        prompt, reply = conversation(cfg, row) or prompt_and_reply(cfg, row)
    layouts.put_prompt(row, prompt)
    row.put(taught_reply=reply, completion=as_messages(reply)[0]["content"])
    return row


def text_row(row: Row) -> Row:
    if not isinstance(row["text"], str):
        raise row.error("text must be text")
    if label := row.first(*REPLY_COLUMNS, *layouts.ANSWER_COLUMNS, *LABEL_COLUMNS):
        row.faults.append(
            f'to teach {label} as the reply to text, set prompt_template="{{text}}" '
            f"answer_column={label}. To teach the text itself, set ignore_columns=[{label}]"
        )
    row.put(prompt=row["text"], completion="", taught_reply=None)
    return row


def conversation(cfg: Any, row: Row) -> tuple[Any, Any] | None:
    """A whole conversation, cut before its last reply. It wins over a question beside it."""
    column = row.first(*layouts.DIALOGUE_COLUMNS)
    if not column or cfg.prompt_template or cfg.completion_template or cfg.answer_column:
        return None
    dialogue = as_messages(layouts.find_dialogue(row, column))
    replies = [i for i, message in enumerate(dialogue) if message["role"] == "assistant"]
    rival = row.first(*REPLY_COLUMNS)
    if not replies or (rival and replies[-1] < len(dialogue) - 1):
        return None  # it is only what comes before the reply

    question = row.take(*layouts.QUESTION_COLUMNS)
    if rival and question != column and str(row[rival]).strip() != dialogue[-1]["content"].strip():
        row.faults.append(
            f"{column} and {rival} hold different replies. Leave one out, with "
            f"ignore_columns=[{rival}] or ignore_columns=[{column}]"
        )
    row["completion"] = dialogue[replies[-1] :]
    layouts.refuse_labelled_replies(row)
    del row[column]  # the prompt and the reply hold all of it, and the cache need not have it twice
    return dialogue[: replies[-1]], row["completion"]


def prompt_and_reply(cfg: Any, row: Row) -> tuple[Any, Any]:
    layouts.refuse_labelled_replies(row)
    prompt = layouts.find_dialogue(row)
    if row.first("prompt"):
        prompt = untaught(prompt)
    column = "" if cfg.answer_column and not cfg.completion_template else row.take(*REPLY_COLUMNS)
    reply = row.structured(column) if column else layouts.find_answer(row, REPLY_COLUMNS)
    if isinstance(reply, list) and reply and not isinstance(reply[0], dict):
        if len(reply) > 1 and cfg.mode != "sample":
            row.faults.append(
                f"the reply is a list. Pick an item, as in answer_column={column or 'answer'}.0, "
                "or save the list as text to teach all of it"
            )
        reply = reply[0]
    if isinstance(reply, list | dict):
        row.put(completion=reply)
        return prompt, text_or_messages(row, "completion")
    if reply is not None:
        return prompt, json.dumps(reply) if isinstance(reply, bool) else str(reply)
    if prompt and cfg.mode != "sample" and not row.has(*layouts.ANSWER_COLUMNS, *REPLY_COLUMNS):
        raise row.error(
            "no reply to teach: the messages need one of the assistant's, or the row a completion, "
            f"response, output or answer. It has {', '.join(list(row)[:20])}; answer_column or "
            "completion_template can name another"
        )
    return prompt, ""


def encode_example(encoder: Encoder, row: Row) -> None:
    tokenizer = encoder.tokenizer
    reply = row.pop("taught_reply")
    if "reply_pieces" in row:
        prompt, rest, taught = tokenizer.demonstration([row["prompt"], *row["reply_pieces"]])
        ids = prompt + rest
        taught = [False] * len(prompt) + taught
    elif reply is None:  # plain text
        text = row["prompt"]
        if not text.rstrip().endswith((tokenizer.eos, tokenizer.turn_end)):
            text += tokenizer.end_after(text)
        ids, taught = tokenizer.tokenize(["", text])
    elif str(reply).strip():
        ids, taught = encoder.with_reply(row, reply, teaches_prompt=True)
    else:
        raise Dropped("the reply is empty")

    taught[0] = False  # nothing comes before the first token to predict it from
    if not any(taught):
        raise Dropped("no reply is taught")
    first = taught.index(True)
    end = len(taught) - taught[::-1].index(True)
    row.prompt_ids = ids[:first]
    row.replies = [ids[first:end]]
    encoder.cut(row)
    row.taught = list(bytes(taught[first : first + len(row.replies[0])]))  # as 0 and 1


def encode_opening(encoder: Encoder, row: Row) -> None:
    """For mode=sample: the prompt, or the first words of a plain text."""
    if row["taught_reply"] is not None:
        return encoder.problem(row)
    ids = encoder.tokenizer.prompt_ids(row["prompt"], {})
    row.prompt_ids = ids[: min(TEXT_OPENING, len(ids) // 2 + 1)]
