"""Preference files as they are published, brought to one of three forms, and pairs as token ids.

a pair        prompt, chosen, rejected, and perhaps weight
responses     prompt, responses, and perhaps scores: a pool to make pairs from
a prompt      prompt alone: the model samples the pool
"""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from plainloop.inputs.chat_formats import as_messages, text_or_messages
from plainloop.inputs.column_layouts import (
    DIALOGUE_COLUMNS,
    QUESTION_COLUMNS,
    SYSTEM_COLUMNS,
    find_prompt,
    prompt_row,
    template_columns,
    with_system,
)
from plainloop.inputs.encoding import Dropped, Encoder, show_first_row
from plainloop.inputs.reply_spans import shared_length
from plainloop.inputs.row import Row
from plainloop.models.tokenizer import Messages, Tokenizer, split_reasoning
from plainloop.plumbing.messages import warn

OPENAI = {"chosen": "preferred_output", "rejected": "non_preferred_output"}
SWIFT = ("rejected_response", "rejected_messages")
# hh-rlhf's rows are two whole transcripts: "\n\nHuman: ...\n\nAssistant: ...".
HUMAN = "\n\nHuman:"
ASSISTANT = "\n\nAssistant:"


def preference_row(row: Row) -> Row:
    """Bring a row to one of the three forms."""
    if is_pair(row):
        return pair_row(row)
    if row.first("weight"):
        raise row.error("weight belongs to a pair, but this row has no chosen and rejected")
    read_responses(row)
    return prompt_row(row)


def is_pair(row: Row) -> bool:
    return not row.keys().isdisjoint([*OPENAI, *OPENAI.values(), *SWIFT])


def pair_row(row: Row) -> Row:
    if row.keys().isdisjoint(OPENAI):
        rename_columns(row)
    for side in OPENAI:
        if side not in row:
            raise row.error(f"{side} is missing")
    chosen = text_or_messages(row, "chosen")
    rejected = text_or_messages(row, "rejected")
    prompt = find_prompt(row) or text_or_messages(row, "input")
    # An empty prompt cell is a gap in the data. Only a file with no such column means "look in
    # the replies".
    is_implicit = not prompt and row.keys().isdisjoint(QUESTION_COLUMNS)
    is_transcript = isinstance(chosen, str) and chosen.startswith(HUMAN)

    if isinstance(chosen, list) and isinstance(rejected, list):
        prompt, chosen, rejected = split_dialogues(prompt, chosen, rejected)
        if chosen[-1]["role"] != "assistant" or rejected[-1]["role"] != "assistant":
            raise row.error("chosen and rejected must end with a message of the assistant's")
    elif isinstance(chosen, str) and isinstance(rejected, str) and (is_transcript or is_implicit):
        prompt = implicit_prompt(chosen, rejected)
        chosen = chosen.removeprefix(prompt)
        rejected = rejected.removeprefix(prompt)
        row.put(guessed_prompt=bool(prompt) and not prompt.endswith(ASSISTANT))
    if is_transcript:
        row.take(*SYSTEM_COLUMNS)  # a transcript stays text, and the encoder puts this before it
    else:
        prompt = with_system(row, prompt)
    row.put(prompt=prompt, chosen=chosen, rejected=rejected)

    row.used.update(("chosen_ids", "rejected_ids"))
    template_columns(row)
    if row.take("weight"):
        row["weight"] = row.number("weight", row["weight"])
        if row["weight"] < 0:
            raise row.error(f"weight must not be negative, but is {row['weight']}")
    return row


def rename_columns(row: Row) -> None:
    """OpenAI's and ms-swift's names for the two sides."""
    if row.keys().isdisjoint(SWIFT):
        for side, column in OPENAI.items():
            if column in row:
                row[side] = text_or_messages(row, column)
        given = row.decoded("input")
        if isinstance(given, dict):
            row.put(input=given.get("messages"), tools=given.get("tools") or row.get("tools"))
        return

    # ms-swift's row is a good dialogue, with a worse ending or a worse dialogue beside it.
    worse = row.first(*SWIFT)
    row["rejected"] = text_or_messages(row, worse)
    if column := row.take("response", "output"):
        row["chosen"] = row[column]
    elif column := row.first(*DIALOGUE_COLUMNS):
        row["chosen"] = good = as_messages(text_or_messages(row, column))
        if worse != "rejected_messages":  # it stands for all that follows the user's last message
            asked = max((i + 1 for i, turn in enumerate(good) if turn["role"] == "user"), default=0)
            row["rejected"] = good[:asked] + as_messages(row["rejected"], "assistant")


def split_dialogues(
    prompt: str | Messages, chosen: Messages, rejected: Messages
) -> tuple[Messages, Messages, Messages]:
    """The two sides may be replies alone, or whole dialogues whose shared start is the prompt."""
    shared = shared_length(chosen[:-1], rejected[:-1])
    before = as_messages(prompt) if prompt else []
    if shared and chosen[0]["role"] != "assistant":
        # Whole dialogues. A prompt column only repeats their start, but may add a system message.
        before = [turn for turn in before if turn["role"] == "system" != chosen[0]["role"]]
    return before + chosen[:shared], chosen[shared:], rejected[shared:]


def implicit_prompt(chosen: str, rejected: str) -> str:
    """The prompt of two whole texts. It is less than all they share: replies often start alike."""
    shared = os.path.commonprefix([chosen, rejected])
    if ASSISTANT in shared:
        return shared[: shared.rindex(ASSISTANT) + len(ASSISTANT)]
    last_break = max(shared.rfind(" "), shared.rfind("\n"), 0)
    return shared[:last_break]


def read_responses(row: Row) -> None:
    """Set `responses` and `scores`, from two lists or from one response with its score."""
    scored_by = row.first("scores", "rewards", "score", "reward")
    if column := row.take("responses", "completions"):
        texts = row.decoded(column)
        scores = row.decoded(scored_by)
    elif "response" in row or (scored_by and "completion" in row):
        column = "response" if "response" in row else "completion"
        texts = [row[column] or ""]
        scores = [row.get(scored_by)]
    else:
        return

    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        raise row.error(f"{column} must be {'a list of texts' if column[-1] == 's' else 'text'}")
    row.used.update((column, scored_by))
    row.put(responses=texts, scores=None)
    if scored_by:
        if not isinstance(scores, list) or len(scores) != len(texts):
            raise row.error(f"{scored_by} must list a number for each of {len(texts)} responses")
        row["scores"] = [row.number(scored_by, value) for value in scores]


def refuse_mixed_forms(rows: Sequence[Row]) -> None:
    """All the rows of one file must have the same form."""
    for column in ("chosen", "responses", "weight", "scores"):
        # An empty reply is dropped later, and counted.
        has = [column in row if column == "chosen" else bool(row.first(column)) for row in rows]
        if any(has) and not all(has):
            example = rows[has.index(True)]
            raise rows[has.index(False)].error(
                f"{column} is missing, though {example.where} has it"
            )


# --------------------------------------------------------------------------------------------------
# Token ids


@dataclass
class Pair:
    row: Row
    prompt: list[int]
    chosen: list[int]
    rejected: list[int]
    weight: float = 1.0


def encode_pairs(encoder: Encoder, rows: Sequence[Row], split: str) -> list[Pair]:
    """Pairs that cannot be learned from are dropped, and long replies are cut. Both are counted."""
    if guessed := next((row for row in rows if row.get("guessed_prompt")), None):
        start = as_messages(guessed["prompt"])[-1]["content"]
        warn(f"{guessed.where}: no prompt column, so the shared start is used: {start!r:.60}")
    pairs = encoder.each(rows, f"{split} pairs", functools.partial(encode_pair, encoder))
    if split == "training" and pairs:
        first = pairs[0]
        chosen = encoder.with_reply(first.prompt, first.chosen)
        show_first_row(
            first.row, f"{chosen}\nis chosen over\n{encoder.with_reply([], first.rejected)}"
        )
    return pairs


def encode_pair(encoder: Encoder, row: Row) -> Pair:
    if row["chosen"] == row["rejected"]:
        raise Dropped("chosen equals rejected")
    if not row["prompt"]:
        raise Dropped("there is no prompt")
    prompt = encoder.prompt(row)
    chosen = sampled_ids(encoder.tokenizer, row, "chosen")
    rejected = sampled_ids(encoder.tokenizer, row, "rejected")
    if not (chosen and rejected):
        chosen = encode_side(encoder, row, row["chosen"])
        rejected = encode_side(encoder, row, row["rejected"])
        # A token may lie across the join, as when a prompt ends in a space. So the replies start
        # where the ids part ways. The first token is always prompt: nothing predicts it.
        shared = max(min(shared_length(prompt, chosen), shared_length(prompt, rejected)), 1)
        prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]

    room = encoder.limit - len(prompt)
    if room < 1:
        raise Dropped(f"the prompt alone fills {encoder.bound}")
    if not chosen or not rejected or chosen[:room] == rejected[:room]:
        raise Dropped(f"the replies do not differ within {encoder.bound}")
    if max(len(chosen), len(rejected)) > room:
        encoder.events.add(f"cut to {encoder.bound}")
    weight = row["weight"] if row.first("weight") else 1.0
    return Pair(row, prompt, chosen[:room], rejected[:room], weight)


def encode_side(encoder: Encoder, row: Row, reply: Any) -> list[int]:
    """The ids of the prompt followed by one of its two replies."""
    last = as_messages(reply)[-1]
    if not (last["content"].strip() or last.get("tool_calls") or split_reasoning(last)[0]):
        raise Dropped("a reply is empty")
    text, _ = encoder.dialogue(row, reply, find=False)
    return encoder.tokenizer.encode_formatted(text, encoder.prepared(row))


def sampled_ids(tokenizer: Tokenizer, row: Row, side: str) -> list[int]:
    """The ids that a reply was sampled as, if the row has them and they still spell its text.

    They are better than the text encoded afresh, which may split differently, and which would
    gain an end token even if the reply was cut off.
    """
    ids = row.decoded(f"{side}_ids")
    if not isinstance(ids, list) or not all(
        type(i) is int and 0 <= i < tokenizer.size for i in ids
    ):
        return []
    text = tokenizer.decode(ids)
    if text != row[side]:
        for token in tokenizer.special:  # the text may have been saved without these
            text = text.replace(token, "")
    return ids if text == row[side] else []
