"""Rows made ready for sft.py: token ids, and which are taught. Skip this file on a first reading.

a conversation             every assistant turn is taught, with its tool calls and end token
a prompt and a reply       the reply is taught
text                       all of it is taught
a task's demonstration     the pieces that the model writes are taught
"""

import functools
import itertools
import json
import random
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from models.chat_template import Messages
from models.tokenizer import Tokenizer
from tasks.kit.chats import text_or_messages
from tasks.kit.guards import Tally, marked, show_first_row, template_losses, warn_of_unread_columns
from tasks.kit.layouts import (
    DIALOGUE_COLUMNS,
    QUESTION_COLUMNS,
    as_messages,
    find_answer,
    find_dialogue,
    no_prompt_error,
    put,
    refuse_labelled_replies,
    take,
    template_columns,
)
from tasks.kit.preferences import is_pair, pair_row
from tasks.kit.problems import has_room
from tasks.kit.prompts import encode_row_prompt, hold_out, load_rows, prepared, template_arguments
from tasks.kit.row import Row
from tasks.kit.turns import encode_spans, reply_spans

# A worked solution teaches more than its bare answer, so it comes before the answer columns.
REPLY_COLUMNS = ("completion", "response", "output", "solution")
DEMONSTRATIONS = 8192  # how many are drawn from a task
TEXT_OPENING = 16  # the most tokens of a text row that serve as a prompt to sample from


@dataclass
class Example:
    row: Row
    ids: list[int]
    taught: list[bool]  # taught[t]: is the model trained to predict ids[t]? Never for t = 0
    prompt_length: int  # where the last reply starts

    @property
    def prompt(self) -> list[int]:
        """The ids to sample from, to see what the model would have replied."""
        return self.ids[: self.prompt_length]


def load_examples(cfg: Any, task: Any, tokenizer: Tokenizer) -> tuple[list[Example], list[Example]]:
    """(training examples, held-out examples). Only mode=train gets any of the first kind."""
    use_demonstrations = tokenizer.template is None or not hasattr(task, "rows")
    if not cfg.data and hasattr(task, "demonstration") and use_demonstrations:
        task = demonstrations_as_rows(task, cfg.eval_size)
    parse = functools.partial(example_row, cfg=cfg)
    # A line of plain text is text to learn, unless the file is a new one for mode=sample to answer.
    is_asked = cfg.mode == "sample" and (not cfg.has_run() or "eval_data" in cfg.changes("keys"))
    train_rows, held_out_rows = load_rows(cfg, task, parse, "prompt" if is_asked else "text")
    warn_of_unread_columns(cfg, train_rows + held_out_rows, rewards=None)

    train = []
    if cfg.mode == "train":
        train = encode_examples(train_rows, tokenizer, cfg, "training")
        show_first_row(train[0].row, marked(tokenizer, train[0].ids, train[0].taught))
    return train, encode_examples(held_out_rows, tokenizer, cfg, "held-out")


def demonstrations_as_rows(task: Any, eval_size: int) -> Any:
    """A stand-in for the task, whose rows are its demonstrations: the same ones for every seed."""

    @functools.cache
    def splits() -> tuple[list[Row], list[Row]]:
        draw = random.Random(0)
        rows = []
        for _ in range(DEMONSTRATIONS):
            prompt, *pieces = task.demonstration(draw)
            values = {"prompt": prompt, "completion": "".join(pieces), "reply_pieces": pieces}
            rows.append(Row(values, task.__file__))
        return hold_out(rows, eval_size)

    def rows(split: str) -> list[Row]:
        train, held_out = splits()
        return train if split == "train" else held_out

    return SimpleNamespace(rows=rows, __file__=task.__file__)


# --------------------------------------------------------------------------------------------------
# Layouts


def example_row(row: Row, cfg: Any) -> Row:
    """Give the row a `prompt` and a `taught_reply`, and the reply's text as `completion`."""
    if is_pair(row):  # a preference file: teach the better reply
        pair_row(row)
        prompt, reply = untaught(row["prompt"]), row["chosen"]
    elif not row.first(*QUESTION_COLUMNS) and take(row, "text"):
        if not isinstance(row["text"], str):
            raise row.error("text must be text")
        put(row, prompt=row["text"], completion="", is_plain_text=True)
        return row
    else:
        prompt, reply = prompt_and_reply(row, cfg)
    if not prompt:
        raise no_prompt_error(row, "instruction, messages or text")
    text = reply if isinstance(reply, str) else reply[0]["content"]
    put(row, prompt=prompt, taught_reply=reply, completion=text)
    template_columns(row)
    return row


def prompt_and_reply(row: Row, cfg: Any) -> tuple[str | Messages, str | Messages]:
    column = row.first(*QUESTION_COLUMNS)
    dialogue = find_dialogue(row)
    if not dialogue:
        return "", ""
    if column in DIALOGUE_COLUMNS and isinstance(dialogue, list) and not cfg.answer_column:
        replies = [i for i, message in enumerate(dialogue) if message["role"] == "assistant"]
        ends_in_reply = dialogue[-1]["role"] == "assistant"
        if replies and (ends_in_reply or not row.first(*REPLY_COLUMNS)):
            row["completion"] = dialogue[replies[-1]]["content"] or "(a tool call)"
            refuse_labelled_replies(row)
            return dialogue[: replies[-1]], dialogue[replies[-1] :]

    refuse_labelled_replies(row)
    reply = find_reply(row, cfg)
    if reply is None and cfg.mode != "sample":
        raise row.error(
            "no reply to teach: the messages need one of the assistant's, or the row a completion, "
            f"response, output or answer. It has {', '.join(list(row)[:20])}; answer_column can "
            "name another"
        )
    # What a file calls the prompt is given, even the assistant's earlier turns in it.
    return untaught(dialogue) if column == "prompt" else dialogue, reply or ""


def find_reply(row: Row, cfg: Any) -> str | Messages | None:
    """None if the row has no column for a reply, and "" if that column is empty."""
    column = None if cfg.answer_column else take(row, *REPLY_COLUMNS)
    if column is not None:
        value = row.structured(column)
    else:
        column, value = "answer", find_answer(row)
    if value is None:
        return "" if row.keys() & {"answer", *REPLY_COLUMNS} else None
    if isinstance(value, list) and value and not isinstance(value[0], dict):
        value = value[0]  # any one of several right answers
    if isinstance(value, list | dict):
        put(row, **{column: value})
        return text_or_messages(row, column)
    return value if isinstance(value, str) else json.dumps(value, default=str)


def untaught(prompt: str | Messages) -> str | Messages:
    if isinstance(prompt, str):
        return prompt
    return [m | {"weight": 0} if m["role"] == "assistant" else m for m in prompt]


# --------------------------------------------------------------------------------------------------
# Encoding


def encode_examples(
    rows: Sequence[Row], tokenizer: Tokenizer, cfg: Any, split: str
) -> list[Example]:
    """Long rows are cut, and rows with nothing to teach are dropped. Both are counted."""
    limit = min(cfg.max_length, tokenizer.context)
    bound = f"max_length={limit}" if limit == cfg.max_length else f"the model's context of {limit}"
    tally = Tally(rows, f"{split} rows")
    examples = []
    for row in tally.progress():
        if cfg.mode == "sample" and not row.get("is_plain_text"):
            ids = encode_row_prompt(row, tokenizer, cfg, tally)
            if has_room(row, ids, tokenizer, cfg, tally):
                examples.append(Example(row, ids, [False] * len(ids), len(ids)))
            continue
        if isinstance(row.get("taught_reply"), str) and not row["taught_reply"].strip():
            tally.note(row, "dropped: the reply is empty")
            continue
        ids, taught = encode_example(row, tokenizer, cfg, tally)
        taught[0] = False  # nothing comes before the first token to predict it from
        if not any(taught):
            tally.note(row, "dropped: no reply is taught")
            continue
        if not any(taught[:limit]):
            tally.note(row, f"dropped: the prompt alone fills {bound}")
            continue
        if any(taught[limit:]):
            # A cut reply gets no end token: the model must not learn to stop in mid-sentence.
            tally.note(row, f"cut to {bound}")
        ids, taught = ids[:limit], taught[:limit]
        examples.append(Example(row, ids, taught, prompt_length(row, taught)))
    tally.report(kept=len(examples))
    return examples


def prompt_length(row: Row, taught: list[bool]) -> int:
    if row.get("is_plain_text"):
        return min(TEXT_OPENING, len(taught) // 2)
    starts = [t for t in range(1, len(taught)) if taught[t] and not taught[t - 1]]
    return starts[0] if "reply_pieces" in row else starts[-1]


def encode_example(
    row: Row, tokenizer: Tokenizer, cfg: Any, tally: Tally
) -> tuple[list[int], list[bool]]:
    """(ids, taught) for the whole row, however long."""
    if "reply_pieces" in row:
        return encode_demonstration([row["prompt"], *row["reply_pieces"]], tokenizer)
    if row.get("is_plain_text"):
        text = row["prompt"]
        if not text.rstrip().endswith((tokenizer.eos, tokenizer.turn_end)):
            text += tokenizer.end_after(text)
        ids = tokenizer.encode_formatted(text, templated=False)
        return ids, [True] * len(ids)

    prompt = prepared(row, tokenizer, cfg)
    reply = row["taught_reply"]
    arguments = template_arguments(row, cfg)
    if isinstance(prompt, str) and isinstance(reply, str):
        text = tokenizer.dialogue_text(prompt, reply)
        tally.note(row, *template_losses(tokenizer, cfg, prompt, text, arguments))
        return encode_spans(tokenizer, text, [(len(prompt), len(text))], templated=False)

    messages = tokenizer.with_reply(as_messages(prompt), reply)
    try:
        text, spans = reply_spans(tokenizer, messages, arguments)
    except ValueError as error:
        raise row.error(str(error)) from None
    tally.note(row, *template_losses(tokenizer, cfg, messages, text, arguments))
    return encode_spans(tokenizer, text, spans, templated=True)


def encode_demonstration(pieces: list[str], tokenizer: Tokenizer) -> tuple[list[int], list[bool]]:
    """The pieces alternate: given (the prompt, a tool's output), then written by the model."""
    ids: list[int] = []
    taught: list[bool] = []
    for piece, is_written in zip(pieces, itertools.cycle([False, True])):
        piece_ids = tokenizer.encode(piece, add_special=not ids)
        ids += piece_ids
        taught += [is_written] * len(piece_ids)
    return ids + tokenizer.eos_ids[:1], taught + [True]
