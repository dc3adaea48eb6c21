"""A row that cannot be used as written is dropped and counted. Too many of them refuse the file."""

import math
from collections import Counter

from plainloop.inputs.cache import Table
from plainloop.inputs.column_layouts import QUESTION_COLUMNS
from plainloop.inputs.row import Row
from plainloop.models.messages import UserError, warn

# A reply that was written with one of these in view makes no sense without it.
PART_OF_THE_QUESTION = "context contexts input passage choices options".split()
PART_OF_THE_LOSS = "weight loss_mask".split()
MEDIA_COLUMNS = "image images video videos audio audios".split()


class Tally:
    """What became of each source's rows. 5,000 that fared alike make one line."""

    def __init__(self, cuts_on_purpose: bool) -> None:
        self.cuts_on_purpose = cuts_on_purpose  # did the user set max_length?
        self.counts: dict[str, dict[str, int]] = {}
        self.told: set[str] = set()  # a source is counted again if more of its rows are dropped

    def count(self, noun: str, table: Table, most: float) -> None:
        """Warn of each cause. Refuse if over a share of `most` is lost, or nothing is left."""
        counts: Counter[str] = Counter()
        lines: dict[str, str] = {}
        losses: dict[str, None] = {}  # the events that count towards `most`, in the file's order
        dropped = cut = 0
        for row, numbers in table.kinds():
            for event in events_of(row):
                counts[event] += len(numbers)
                lines.setdefault(event, f"{event} (the first at {place_of(row)})")
            if row.dropped:
                dropped += len(numbers)
                losses[events_of(row)[0]] = None
            elif row.cut_to and not (row.is_cut_by_key and self.cuts_on_purpose):
                cut += len(numbers)
                losses[events_of(row)[0]] = None
        self.counts[noun] = {"read": len(table), **counts}

        causes = "; ".join(f"{counts[event]} {lines[event]}" for event in losses)
        if dropped and dropped == len(table):
            raise UserError(f"none of the {len(table)} {noun} is usable: {causes}")
        if table and (dropped + cut) / len(table) > most:
            enough = math.ceil(100 * (dropped + cut) / len(table)) / 100
            advice = "set max_length to cut on purpose, " if cut else ""
            raise UserError(
                f"of {len(table)} {noun}, {causes}. That is more than max_dropped={most:g} of "
                f"them. Fix the cause, {advice}or set max_dropped={enough:g} to accept the loss"
            )
        for event, count in counts.items():
            warning = f"of {len(table)} {noun}, {count} {lines[event]}"
            if warning not in self.told:
                self.told.add(warning)
                warn(warning)


def events_of(row: Row) -> list[str]:
    """What happened to the row. A loss comes first."""
    if row.dropped:
        return [f"dropped: {row.dropped}"]
    cuts = [f"cut to {row.cut_to}"] if row.cut_to else []
    faults = [f"with this fault: {fault}" for fault in row.faults]  # only a stored run keeps those
    return list(dict.fromkeys(cuts + row.notes + faults))


def place_of(row: Row) -> str:
    return f"{row.where}: {row.detail}" if row.detail else row.where


def unread_fault(row: Row, name: str, has_template: bool) -> str:
    """Why leaving this column out would teach the wrong thing. "" if it would not."""
    do_without = f"To do without, set ignore_columns=[{name}]"
    if name in MEDIA_COLUMNS or name in row.unread_media:
        return f"the model reads only text, so it would not see the column {name}. {do_without}"
    if name in PART_OF_THE_LOSS:
        return f"the column {name} has no effect on these rows in this script. {do_without}"
    if name in PART_OF_THE_QUESTION and not has_template:
        question = row.first(*QUESTION_COLUMNS[1:]) or "prompt"
        return (
            f"the model would not see the column {name}. To show it, set "
            f'prompt_template="{{{name}}}\\n\\n{{{question}}}". {do_without}'
        )
    return ""
