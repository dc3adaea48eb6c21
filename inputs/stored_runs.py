"""For a run that was stored before a file had one layout, and before every faulty row was dropped.

Such a run keeps its split and its rows, so it is evaluated on what it held out. But it only goes
on training if today's rules would give it those very rows.
"""

import copy

from plainloop.inputs.cache import Table
from plainloop.inputs.column_layouts import Columns, FileLayout, Form
from plainloop.inputs.row import EMPTY, Row
from plainloop.inputs.source import Source
from plainloop.models.messages import UserError

PARTS = "prompt answer completion chosen rejected label weight responses scores".split()


def lay_out_alone(source: Source, row: Row) -> Row:
    """Read the row by its own columns. It is a fault if the file's layout reads it otherwise."""
    row.is_stored = True
    try:
        own = FileLayout(source.layouts, Columns([row], source.keys, source.of_task))
    except UserError:
        return source.lay_out(row)
    has_lost_its_replies = own.layout.form == "prompt" and source.layout.layout.form != "prompt"
    if own.text == source.layout.text or has_lost_its_replies:
        return source.lay_out(row)

    alone = copy.deepcopy(row)
    source.lay_out(row)
    alone.given = row.given
    alone.among_plain = row.among_plain
    own.apply(alone)
    alone.layout = row.layout
    if alone.dropped or form_of(alone) == form_of(row):
        return row
    alone.faults.append(f"the row is read as {own.text}, but its file as {source.layout.text}")
    return alone


def form_of(row: Row) -> Form:
    return {part: row[part] for part in PARTS if row.get(part) not in EMPTY}


def differences(table: Table) -> list[str]:
    """The first row of each kind that a new run would drop or read otherwise, and why."""
    kept = [row for row, _ in table.kinds() if not row.dropped]
    return [f"{row.where}: {row.faults[0]}" for row in kept if row.faults]
