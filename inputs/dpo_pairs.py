"""Preference files as they are published, brought to one of three forms, and pairs as token ids.

a pair        prompt, chosen, rejected, and perhaps weight
responses     prompt, responses, and perhaps scores: a pool to make pairs from
a prompt      prompt alone: the model samples the pool

kto.py also reads a fourth: a prompt, a completion, and a label that says if it is good.
"""

import copy
import os
from collections.abc import Sequence

import numpy as np

from plainloop.inputs.cache import PLACE, Table
from plainloop.inputs.column_layouts import (
    BAD,
    DIALOGUE_COLUMNS,
    GOOD,
    JUDGED_COLUMNS,
    QUESTION_COLUMNS,
    SYSTEM_COLUMNS,
    VERDICT_COLUMNS,
    find_prompt,
    prompt_row,
    put_prompt,
    template_columns,
    verdict_in,
    with_system,
)
from plainloop.inputs.conversations import shared_length
from plainloop.inputs.encoding import Encoder
from plainloop.inputs.row import Dropped, Row, as_messages, text_or_messages
from plainloop.models.tokenizer import Messages, Tokenizer

OPENAI = {"chosen": "preferred_output", "rejected": "non_preferred_output"}
SWIFT = ("rejected_response", "rejected_messages")
# hh-rlhf's rows are two whole transcripts: "\n\nHuman: ...\n\nAssistant: ...".
HUMAN = "\n\nHuman:"
ASSISTANT = "\n\nAssistant:"
SCORE_COLUMNS = ("scores", "rewards", "score", "reward")


def preference_row(row: Row) -> Row:
    """Bring a row to one of the three forms."""
    if is_pair(row):
        return pair_row(row)
    if row.first("weight"):
        raise row.error("weight belongs to a pair, but this row has no chosen and rejected")
    if isinstance(row.text_or_list(row.first("output")), list) and "answer" not in row.used:
        raise row.error(
            "output is a list. If it is a better and a worse reply, save them as chosen and "
            "rejected. If it lists right answers, set answer_column=output"
        )
    read_responses(row)
    return prompt_row(row)


def labelled_row(row: Row) -> Row:
    """The same, or else give the row its `prompt`, its `completion` and `is_good`."""
    label = next(filter(row.has, VERDICT_COLUMNS), "")
    if not label or is_pair(row) or "answer" in row.used:
        if row.first("completion", "response") and not row.has(*SCORE_COLUMNS, "answer"):
            raise row.error("label is missing: it must say whether the reply is good or bad")
        return preference_row(row)
    verdict = verdict_in(row, label)
    if verdict not in GOOD + BAD:
        raise row.error(
            f"{label} is {row[label]!r:.40}, which is neither good ({', '.join(GOOD)}) "
            f"nor bad ({', '.join(BAD)})"
        )
    row.used.add(label)
    put_prompt(row, find_prompt(row))
    if not row.has(*JUDGED_COLUMNS):
        raise row.error(f"there is a {label}, but no {' or '.join(JUDGED_COLUMNS)} for it to judge")
    row.put(completion=text_or_messages(row, row.first(*JUDGED_COLUMNS)), is_good=verdict in GOOD)
    return with_weight(row)


def unpaired(rows: Table) -> Table:
    """Each pair as a good row and a bad row. Other rows stay as they are."""
    if not rows or len(rows[0].replies) == 1:
        return rows

    def read(place: int) -> Row:
        pair, side = divmod(place, 2)
        row = copy.copy(rows[pair])
        row.replies = [row.replies[side]]
        row["is_good"] = side == 0
        return row

    index = rows.index.repeat(2, axis=0)
    index[:, PLACE] = np.arange(len(index))
    return Table(read, index)


def is_pair(row: Row) -> bool:
    return row.has(*OPENAI, *OPENAI.values(), *SWIFT)


def pair_row(row: Row) -> Row:
    if row.keys().isdisjoint(OPENAI):
        rename_columns(row)
    for side in OPENAI:
        if side not in row:
            raise row.error(f"{side} is missing")
    chosen = text_or_messages(row, "chosen")
    rejected = text_or_messages(row, "rejected")
    prompt = asked = find_prompt(row) or text_or_messages(row, "input")
    # An empty prompt cell is a gap in the data. Only a file with no such column means "look in
    # the replies".
    is_implicit = not prompt and not row.has(*QUESTION_COLUMNS)
    is_transcript = isinstance(chosen, str) and chosen.startswith(HUMAN)

    if isinstance(chosen, list) and isinstance(rejected, list):
        prompt, chosen, rejected = split_dialogues(prompt, chosen, rejected)
        if chosen[-1]["role"] != "assistant" or rejected[-1]["role"] != "assistant":
            raise row.error("chosen and rejected must end with a message of the assistant's")
    elif isinstance(chosen, str) and isinstance(rejected, str) and (is_transcript or is_implicit):
        prompt = implicit_prompt(chosen, rejected)
        chosen = chosen.removeprefix(prompt)
        rejected = rejected.removeprefix(prompt)
        if prompt and not prompt.endswith(ASSISTANT):
            row.notes.append("with no prompt column, so the start that both share is the prompt")
    if row.filled and asked and as_messages(asked)[-1] not in as_messages(prompt):
        row.faults.append("chosen and rejected bring their own prompt, so set prompt_template=")
    if is_transcript:
        row.take(*SYSTEM_COLUMNS)  # a transcript stays text, and the encoder puts this before it
    else:
        prompt = with_system(row, prompt)
    row.put(prompt=prompt, chosen=chosen, rejected=rejected)

    row.used.update(("chosen_ids", "rejected_ids"))
    template_columns(row)
    return with_weight(row)


def with_weight(row: Row) -> Row:
    if not row.take("weight"):
        row.put(weight=None)
    else:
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
    scored_by = row.first(*SCORE_COLUMNS)
    if column := row.take("responses", "completions"):
        texts = row.decoded(column)
        scores = row.decoded(scored_by)
    elif row.has("response") or (scored_by and "completion" in row):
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


def encode_pair(encoder: Encoder, row: Row) -> None:
    """The row's `replies` become the chosen and the rejected one."""
    if row["chosen"] == row["rejected"]:
        raise Dropped("chosen equals rejected")
    sampled = [sampled_ids(encoder.tokenizer, row, side) for side in ("chosen", "rejected")]
    # A reward model will be asked about text, so it must learn at the token where such text ends.
    if all(sampled) and row["prompt"] and not encoder.cfg.gives_scores:
        encoder.prompt(row)
        row.replies = sampled
        encoder.cut(row)
    else:
        encoder.finished(row, [row["chosen"], row["rejected"]])
    if not all(row.replies) or row.replies[0] == row.replies[1]:
        raise Dropped(f"the replies do not differ within {encoder.bound}")


def sampled_ids(tokenizer: Tokenizer, row: Row, side: str) -> list[int]:
    """The ids that a reply was sampled as, if the row has them and they still spell its text.

    They are better than the text encoded afresh, which may split differently, and which would
    gain an end token even if the reply was cut off.
    """
    ids = row.decoded(f"{side}_ids")
    if not isinstance(ids, list):
        return []
    if not all(type(i) is int and 0 <= i < tokenizer.size for i in ids):
        return []
    text = tokenizer.decode(ids)
    if text != row[side]:
        for token in tokenizer.special:  # the text may have been saved without these
            text = text.replace(token, "")
    return ids if text == row[side] else []
