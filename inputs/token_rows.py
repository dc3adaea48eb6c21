"""Rows that are token ids already, for sft.py. No chat template or end token is added to them.

    input_ids         5     9     4     7     2     0
    labels         -100  -100     4     7     2  -100      not shifted, as in transformers
    attention_mask    1     1     1     1     1     0      padding is taken off

    prompt            5     9
    reply                         4     7     2

The loss mask has the tokens that none of labels, completion_mask and assistant_masks leaves out.
"""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

from plainloop.inputs.column_layouts import Columns, Form, Layout
from plainloop.inputs.encoding import Encoder
from plainloop.inputs.row import Dropped, Row
from plainloop.models.tokenizer import Tokenizer

NOT_IN_LOSS = -100
LOSS_COLUMNS = ("labels", "completion_mask", "assistant_masks")
OPTIONAL_COLUMNS = (*LOSS_COLUMNS, "attention_mask", "position_ids", "seq_lengths")


def has_tokens(columns: Columns) -> bool:
    """Ids win over the text beside them, unless a key asks for that, or a stored run read it."""
    is_text_wanted = columns.keys.columns() or columns.rows[0].is_stored
    return bool(columns.first("input_ids")) and not is_text_wanted


def token_layout(tokenizer: Tokenizer, columns: Columns) -> Layout:
    in_every_row = [name for name in LOSS_COLUMNS if columns.first_named(name)]
    sources = {"tokens": ["input_ids"], "loss mask": list(LOSS_COLUMNS)}
    return Layout("tokens", sources, partial(convert, tokenizer, in_every_row), OPTIONAL_COLUMNS)


def convert(tokenizer: Tokenizer, in_every_row: Sequence[str], row: Row) -> Form:
    """Set the row's ids and loss mask. Its text is for the logs, and for holding it out."""
    ids = numbers_in(row, "input_ids")
    mask = loss_mask(row, ids, in_every_row)
    unpadded = without_padding(row, len(ids))
    if sum(mask[unpadded]) < sum(mask) and row.first(*LOSS_COLUMNS):
        row.notes.append("with padding that is marked for the loss, and is left out even so")
    ids = ids[unpadded]
    mask = mask[unpadded]
    check_vocabulary(tokenizer, row, ids)
    check_unpacked(row, unpadded)
    for name in filter(row.first, ["input_ids", *OPTIONAL_COLUMNS]):
        del row[name]  # the cache need not have them twice

    mask[0] = False  # nothing comes before the first token to predict it from
    never_predicted = max(len(tokenizer.start_ids), 1)
    row.is_all_in_loss = all(mask[never_predicted:])
    places = [place for place, is_in_loss in enumerate(mask) if is_in_loss]
    start, end = (places[0], places[-1] + 1) if places else (len(ids), len(ids))
    row.prompt_ids = ids[:start]
    row.replies = [ids[start:end]]
    row.taught = list(map(int, mask[start:end]))
    if row.is_all_in_loss:  # as with a row of plain text, the whole is its prompt
        return {"prompt": tokenizer.decode(ids, keep_special=True), "completion": ""}
    first_reply = [ids[t] for t in itertools.takewhile(mask.__getitem__, range(start, end))]
    prompt = tokenizer.decode(row.prompt_ids, keep_special=True)
    return {"prompt": prompt, "completion": tokenizer.decode(first_reply)}


def numbers_in(row: Row, name: str, length: int = 0) -> list[Any]:
    """With a `length`, the column must have so many."""
    numbers = row.decoded(name)
    if not row.first(name) or numbers == []:
        raise row.unusable(f"{name} is empty")
    allowed = {int} if name in ("input_ids", "labels") else {int, bool, float}
    if not isinstance(numbers, list) or not allowed.issuperset(map(type, numbers)):
        raise row.unusable(f"{name} must be a flat list of whole numbers", repr(numbers))
    if length and len(numbers) != length:
        detail = f"{len(numbers)} and {length}"
        raise row.unusable(f"the lengths of {name} and input_ids differ", detail)
    return numbers


def flags_in(row: Row, name: str, length: int) -> list[bool]:
    numbers = numbers_in(row, name, length)
    if others := set(numbers) - {0, 1}:
        raise row.unusable(f"{name} must hold only 0 and 1", str(max(others)))
    return list(map(bool, numbers))


def loss_mask(row: Row, ids: list[int], in_every_row: Sequence[str]) -> list[bool]:
    masks = [[True] * len(ids)]
    for name in LOSS_COLUMNS:
        if name in in_every_row or row.first(name):
            masks.append(labelled(row, ids) if name == "labels" else flags_in(row, name, len(ids)))
    return list(map(all, zip(*masks, strict=True)))


def labelled(row: Row, ids: list[int]) -> list[bool]:
    """The loss is on the token that comes next, so a label cannot ask for another."""
    labels = numbers_in(row, "labels", len(ids))
    for place, (label, token) in enumerate(zip(labels, ids, strict=True)):
        if label not in (token, NOT_IN_LOSS):
            raise row.unusable(
                "each of labels must be -100 or the id at the same place, and not shifted",
                f"labels[{place}] is {label}, but input_ids[{place}] is {token}",
            )
    return [label != NOT_IN_LOSS for label in labels]


def without_padding(row: Row, length: int) -> slice:
    if not row.first("attention_mask"):
        return slice(length)
    is_read = flags_in(row, "attention_mask", length)
    if not any(is_read):
        raise row.unusable("attention_mask is all 0")
    start = is_read.index(True)
    unpadded = slice(start, start + sum(is_read))
    if not all(is_read[unpadded]):
        raise row.unusable("attention_mask has a 0 between its 1s. Only the ends can be padding")
    return unpadded


def check_vocabulary(tokenizer: Tokenizer, row: Row, ids: list[int]) -> None:
    size = min(tokenizer.size, tokenizer.embedded)
    for extreme in (max(ids), min(ids)):
        if extreme not in range(size):
            reason = f"input_ids has an id outside the model's vocabulary, 0 to {size - 1}"
            raise row.unusable(reason, str(extreme))


def check_unpacked(row: Row, unpadded: slice) -> None:
    """A row is read as one sequence, so examples that were packed into it would see each other."""
    do_without = "To read it as one sequence, set ignore_columns"
    if row.first("seq_lengths") and len(numbers_in(row, "seq_lengths")) > 1:
        raise row.unusable(f"the row is packed from several examples. {do_without}=[seq_lengths]")
    if row.first("position_ids"):
        positions = numbers_in(row, "position_ids")[unpadded]
        if positions != list(range(len(positions))):
            raise row.unusable(f"position_ids do not count up from 0. {do_without}=[position_ids]")


def fit_tokens(encoder: Encoder, row: Row) -> None:
    """All the encoding that such a row needs."""
    if not row.taught:
        raise Dropped("no token is in the loss")
    if encoder.keys.system_prompt:
        row.notes.append("of token ids, to which system_prompt is not added")
    encoder.cut(row)
    row.taught = row.taught[: len(row.replies[0])]
