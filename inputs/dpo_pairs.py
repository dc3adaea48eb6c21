"""Pairs as token ids."""

import copy

import numpy as np

from plainloop.inputs.cache import PLACE, Table
from plainloop.inputs.encoding import Encoder
from plainloop.inputs.row import Dropped, Row
from plainloop.models.tokenizer import Tokenizer


def encode_pair(encoder: Encoder, row: Row, as_text: bool = False) -> None:
    """The row's `replies` become the chosen and the rejected one.

    `as_text` passes over the ids that they were sampled as. A reward model will be asked about
    text, so it must learn at the token where such text ends. It scores a whole reply, with no mask.
    """
    if row["chosen"] == row["rejected"]:
        raise Dropped("chosen equals rejected")
    sampled = [sampled_ids(encoder.tokenizer, row, side) for side in ("chosen", "rejected")]
    if all(sampled) and row["prompt"] and not as_text:
        encoder.prompt(row)
        row.replies = sampled
        encoder.cut(row)
    else:
        encoder.finished(row, [row["chosen"], row["rejected"]], uses_loss_masks=not as_text)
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


def unpaired(rows: Table) -> Table:
    """Each pair as a good row and a bad row. Other rows stay as they are."""
    is_there = np.ones((len(rows), 2), bool)  # each row's first reply, and its second
    for row, numbers in rows.kinds():
        is_there[numbers, 1] = len(row.replies) == 2

    def read(place: int) -> Row:
        number, side = divmod(place, 2)
        row = copy.copy(rows[number])
        if len(row.replies) == 2:
            row.replies = [row.replies[side]]
            row.loss_masks = row.loss_masks[side : side + 1]
            row["label"] = side == 0
        return row

    index = rows.index.repeat(2, axis=0)
    index[:, PLACE] = np.arange(len(index))
    return Table(read, index[is_there.flatten()])
