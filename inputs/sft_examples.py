"""Rows made ready for sft.py: token ids, and which of them are taught.

a conversation             every assistant turn is taught, with its tool calls and end token
a prompt and a reply       the reply is taught
text                       all of it is taught
a task's demonstration     the pieces that the model writes are taught
"""

import functools
import json
import random
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from plainloop.inputs import column_layouts as layouts
from plainloop.inputs.chat_formats import as_messages, text_or_messages
from plainloop.inputs.dpo_pairs import is_pair, pair_row
from plainloop.inputs.encoding import Dropped, Encoder, show_first_row, warn_of_unread_columns
from plainloop.inputs.reply_spans import tokens_inside
from plainloop.inputs.row import Row
from plainloop.inputs.splits import has_new_rows, hold_out, load_rows
from plainloop.models.tokenizer import Tokenizer

# A worked solution teaches more than its bare answer, so it comes before the answer columns.
REPLY_COLUMNS = ("completion", "response", "output", "solution")
DEMONSTRATIONS = 8192  # how many are drawn from a task
TEXT_OPENING = 16  # the most tokens of a text row that serve as a prompt to sample from


@dataclass
class Example:
    row: Row
    prompt: list[int]  # all that comes before the first taught token
    rest: list[int]  # from there on
    taught: list[bool]  # for each token of `rest`. A later turn of the user's is not


def load_examples(cfg: Any, task: Any, tokenizer: Tokenizer) -> tuple[list[Example], list[Example]]:
    """(training examples, held-out examples). Only mode=train gets any of the first kind."""
    has_chats = tokenizer.template and hasattr(task, "rows")
    if not cfg.data and hasattr(task, "demonstration") and not has_chats:
        task = demonstrations_as_rows(task, cfg.eval_size)
    # A line of plain text is text to learn, unless the file is a new one for mode=sample to answer.
    lines_as = "prompt" if cfg.mode == "sample" and has_new_rows(cfg) else "text"
    train_rows, held_out_rows = load_rows(cfg, task, functools.partial(example_row, cfg), lines_as)
    warn_of_unread_columns(cfg, train_rows + held_out_rows)

    encoder = Encoder(cfg, tokenizer)
    encode = functools.partial(encode_example, encoder)
    train = []
    if cfg.mode == "train":
        train = encoder.each(train_rows, "training rows", encode)
        first = train[0]
        shown = encoder.with_reply(first.prompt, []) + encoder.marked(first.rest, first.taught)
        show_first_row(first.row, shown)
    return train, encoder.each(held_out_rows, "held-out rows", encode)


def demonstrations_as_rows(task: Any, eval_size: int) -> Any:
    """A stand-in for the task, whose rows are its demonstrations: the same ones for every seed."""
    draw = random.Random(0)
    rows = []
    for _ in range(DEMONSTRATIONS):
        prompt, *pieces = task.demonstration(draw)
        values = {"prompt": prompt, "completion": "".join(pieces), "reply_pieces": pieces}
        rows.append(Row(values, task.__file__))
    train, held_out = hold_out(rows, eval_size)
    return SimpleNamespace(rows={"train": train, "eval": held_out}.get, __file__=task.__file__)


def example_row(cfg: Any, row: Row) -> Row:
    """Give the row a `prompt` and a `taught_reply`, and the reply's text as `completion`."""
    if is_pair(row):  # a preference file: teach the better reply
        prompt = untaught(pair_row(row)["prompt"])
        reply = row["chosen"]
    elif not row.first(*layouts.QUESTION_COLUMNS) and row.take("text"):
        if not isinstance(row["text"], str):
            raise row.error("text must be text")
        row.put(prompt=row["text"], completion="", taught_reply=None)
        return row
    else:
        prompt, reply = prompt_and_reply(cfg, row)
    layouts.put_prompt(row, prompt)
    row.put(taught_reply=reply, completion=as_messages(reply)[0]["content"])
    return row


def prompt_and_reply(cfg: Any, row: Row) -> tuple[Any, Any]:
    column = row.first(*layouts.QUESTION_COLUMNS)
    dialogue = layouts.find_dialogue(row)
    if column in layouts.DIALOGUE_COLUMNS and isinstance(dialogue, list) and not cfg.answer_column:
        replies = [i for i, message in enumerate(dialogue) if message["role"] == "assistant"]
        if replies and (replies[-1] == len(dialogue) - 1 or not row.first(*REPLY_COLUMNS)):
            row["completion"] = dialogue[replies[-1] :]
            layouts.refuse_labelled_replies(row)
            return dialogue[: replies[-1]], row["completion"]

    layouts.refuse_labelled_replies(row)
    # What a file calls the prompt is given, even the assistant's earlier turns in it.
    prompt = untaught(dialogue) if column == "prompt" else dialogue
    column = "" if cfg.answer_column else row.take(*REPLY_COLUMNS)
    reply = row.structured(column) if column else layouts.find_answer(row)
    if isinstance(reply, list) and reply and not isinstance(reply[0], dict):
        reply = reply[0]  # any one of several right answers
    if isinstance(reply, list | dict):
        row.put(completion=reply)
        return prompt, text_or_messages(row, "completion")
    if reply is not None:
        return prompt, reply if isinstance(reply, str) else json.dumps(reply, default=str)
    if prompt and cfg.mode != "sample" and row.keys().isdisjoint(["answer", *REPLY_COLUMNS]):
        raise row.error(
            "no reply to teach: the messages need one of the assistant's, or the row a completion, "
            f"response, output or answer. It has {', '.join(list(row)[:20])}; answer_column can "
            "name another"
        )
    return prompt, ""


def untaught(prompt: Any) -> Any:
    if isinstance(prompt, str):
        return prompt
    return [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in prompt]


def encode_example(encoder: Encoder, row: Row) -> Example:
    tokenizer = encoder.tokenizer
    reply = row["taught_reply"]
    if encoder.cfg.mode == "sample":
        if reply is not None:
            return Example(row, encoder.prompt(row, encoder.cfg.max_new_tokens), [], [])
        ids = tokenizer.encode_formatted(row["prompt"])
        return Example(row, ids[: min(TEXT_OPENING, len(ids) // 2 + 1)], [], [])

    if "reply_pieces" in row:
        prompt, rest, taught = tokenizer.encode_pieces([row["prompt"], *row["reply_pieces"]])
        ids = prompt + rest
        taught = [False] * len(prompt) + taught
    elif reply is None:  # plain text
        text = row["prompt"]
        if not text.rstrip().endswith((tokenizer.eos, tokenizer.turn_end)):
            text += tokenizer.end_after(text)
        ids = tokenizer.encode_formatted(text)
        taught = [True] * len(ids)
    elif str(reply).strip():
        text, spans = encoder.dialogue(row, reply)
        is_chat = isinstance(reply, list)
        ids = tokenizer.encode_formatted(text, reply if is_chat else encoder.prepared(row))
        taught = tokens_inside(tokenizer, text, ids, spans)
    else:
        raise Dropped("the reply is empty")

    taught[0] = False  # nothing comes before the first token to predict it from
    if not any(taught):
        raise Dropped("no reply is taught")
    first = taught.index(True)
    if first >= encoder.limit:
        raise Dropped(f"the prompt alone fills {encoder.bound}")
    if any(taught[encoder.limit :]):
        # A cut reply gets no end token: the model must not learn to stop in mid-sentence.
        encoder.events.add(f"cut to {encoder.bound}")
    return Example(row, ids[:first], ids[first : encoder.limit], taught[first : encoder.limit])
