"""Rows made ready for sft.py: their token ids, and the loss mask.

sft_layouts.py finds a row's prompt and reply, and token_rows.py reads a row that is ids already. Of
a task's demonstration, the pieces that the model writes are in the loss.
"""

import json
import random
from functools import partial
from types import SimpleNamespace
from typing import Any

from plainloop.inputs.cache import Table
from plainloop.inputs.chat_messages import as_messages
from plainloop.inputs.column_layouts import Columns, Layout
from plainloop.inputs.dataset import Reader
from plainloop.inputs.encoding import Encoder, check_turns
from plainloop.inputs.prompt_hashes import prompt_key
from plainloop.inputs.row import Dropped, Row
from plainloop.inputs.sft_layouts import example_layout
from plainloop.inputs.splits import hold_out_by_place
from plainloop.inputs.token_rows import fit_tokens, has_tokens, token_layout
from plainloop.models.chat import Message
from plainloop.models.tokenizer import Tokenizer

DEMONSTRATIONS = 8192  # how many are drawn from a task
TEXT_OPENING = 16  # the most tokens of a text row that serve as a prompt to sample from


def sft_reader(encoder: Encoder, task: Any, eval_size: int) -> Reader:
    """Of a task, a model that has no chat template learns the demonstrations."""
    has_chats = encoder.tokenizer.template and hasattr(task, "rows")
    if hasattr(task, "demonstration") and not has_chats:
        task = demonstrations_as_rows(task, eval_size)
    return Reader(
        task,
        layouts=partial(sft_layout, encoder.tokenizer),
        encode=partial(encode_example, encoder),
        ask=partial(encode_opening, encoder),
        made_with=encoder.tokenizer.identity,
        lines_as="text",
    )


def sft_layout(tokenizer: Tokenizer, columns: Columns) -> Layout:
    return token_layout(tokenizer, columns) if has_tokens(columns) else example_layout(columns)


def demonstrations_as_rows(task: Any, eval_size: int) -> Any:
    """A stand-in for the task, whose rows are its demonstrations: the same ones for every seed."""
    draw = random.Random(0)
    rows = []
    for _ in range(DEMONSTRATIONS):
        prompt, *pieces = task.demonstration(draw)
        values = {"prompt": prompt, "completion": "".join(pieces), "reply_pieces": pieces}
        rows.append(Row(values, task.__file__))
    train, held_out = hold_out_by_place(Table.of(rows, prompt_key), eval_size)
    return SimpleNamespace(rows={"train": train, "eval": held_out}.get, __file__=task.__file__)


def encode_example(encoder: Encoder, row: Row) -> None:
    if row.form == "tokens":
        return fit_tokens(encoder, row)
    tokenizer = encoder.tokenizer
    reply = row["completion"]
    row["completion"] = for_the_logs(as_messages(reply)[0])
    if "tool_calls" in as_messages(reply)[0]:
        row.calling_turns = reply
    if "reply_pieces" in row:
        prompt, rest, taught = tokenizer.demonstration([row["prompt"], *row["reply_pieces"]])
        ids = prompt + rest
        taught = [False] * len(prompt) + taught
    elif row.form == "text":
        text = row["prompt"]
        if not text.rstrip().endswith((tokenizer.eos, tokenizer.turn_end)):
            text += tokenizer.end_after(text)
        ids, taught = tokenizer.tokenize(["", text])
    elif str(reply).strip():
        check_turns(row, as_messages(row["prompt"])[1:] + as_messages(reply, "assistant"))
        ids, taught = encoder.with_reply(row, reply, teaches_prompt=True)
    else:
        raise Dropped("the reply is empty")

    taught[0] = False  # nothing comes before the first token to predict it from
    if not any(taught):
        raise Dropped("no reply is taught")
    first = taught.index(True)
    after_the_last = taught[::-1].index(True)
    end = len(taught) - after_the_last
    row.prompt_ids = ids[:first]
    row.replies = [ids[first:end]]
    encoder.cut(row)
    row.taught = taught[first : first + len(row.replies[0])]


def for_the_logs(turn: Message) -> str:
    """Its text, or else its tool calls."""
    calls = [call["function"] for call in turn.get("tool_calls", [])]
    return turn["content"] or "".join(json.dumps(call, ensure_ascii=False) for call in calls)


def encode_opening(encoder: Encoder, row: Row) -> None:
    """For a row that is to be answered: the prompt, or the first words of a plain text."""
    if row.form == "text":
        row.prompt_ids = opening_of(encoder.tokenizer.prompt_ids(row["prompt"], {}))
    elif row.form != "tokens":
        encoder.problem(row)
    elif row.is_all_in_loss:
        row.prompt_ids = opening_of([*row.prompt_ids, *row.replies[0]])
    else:
        encoder.check_room(row)


def opening_of(ids: list[int]) -> list[int]:
    return ids[: min(TEXT_OPENING, len(ids) // 2 + 1)]
