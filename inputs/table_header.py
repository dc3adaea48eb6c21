"""The header of a CSV or TSV file is the first line that is as wide as the table.

    Our questions,,       a title: the commas only pad it, so it is one cell wide
    ,prompt,answer        the header: three wide, with the index that pandas leaves unnamed
    0,What is 2+2?,4

The delimiter is the one that makes the most lines equally wide.
"""

import contextlib
import csv
import itertools
import re
import statistics
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from plainloop.inputs.row import column_name

T = TypeVar("T")

FIRST_LINES = 100  # that are not blank
CELL_SHOWN = 200  # characters of a cell that are kept while the header is sought


@dataclass
class Line:
    """A line of the table. With a quoted line break, that is several lines of the file."""

    above: int  # how many lines of the file come before it
    cells: list[str]

    @property
    def width(self) -> int:
        """Up to its last cell that has anything in it."""
        return max(place + 1 for place, cell in enumerate(self.cells) if cell)

    def names_any(self, names: Collection[str]) -> bool:
        return any(column_name(cell) in names for cell in self.cells)


@dataclass
class Header:
    line: Line
    delimiter: str
    has_title: bool


def find_header(
    read_lines: Callable[[], Iterator[str]],  # each call starts at the top of the file
    is_tsv: bool,
    by_names: Collection[str] = (),  # for a stored run: its header was the line with one of these
) -> Header | None:
    """None if the file has nothing in it."""
    delimiters = ",;\t|"
    if is_tsv:  # a column of prose has commas too, so another must show in the first line
        first = next(filter(str.strip, read_lines()), "")
        delimiters = "\t" + "".join(mark for mark in ",;|" if mark in first)
    splits = {mark: first_lines(read_lines(), mark) for mark in delimiters}
    delimiter = max(delimiters, key=lambda mark: evenness(splits[mark]))
    lines = splits[delimiter]
    if not lines:
        return None

    width = table_width(lines)
    wide = [line for line in lines if line.width >= width]
    named = [line for line in wide + lines if line.names_any(by_names)]
    header = (named or wide)[0]
    return Header(header, delimiter, has_title=header is not lines[0])


def first_lines(text: Iterator[str], delimiter: str) -> list[Line]:
    table = csv.reader(text, delimiter=delimiter, skipinitialspace=True)
    lines: list[Line] = []
    above = 0
    with contextlib.suppress(csv.Error):  # under the wrong delimiter, a quote may never close
        for cells in table:
            if "".join(cells).strip():
                lines.append(Line(above, [cell.strip()[:CELL_SHOWN] for cell in cells]))
            if len(lines) == FIRST_LINES:
                break
            above = table.line_num
    return lines


def lower_half(lines: Sequence[T]) -> Sequence[T]:
    """The titles are at the top, so these are rows, however few the file has."""
    return lines[(len(lines) - 1) // 2 :]


def evenness(lines: list[Line]) -> tuple[float, int]:
    """(the share of lines that have the usual number of cells, that number). 0 for one column."""
    counts = [len(line.cells) for line in lines]
    usual = statistics.median_low(lower_half(counts)) if counts else 1
    if usual == 1 or counts.count(usual) < min(2, len(counts)):
        return 0, 0
    return counts.count(usual) / len(counts), usual


def table_width(lines: list[Line]) -> int:
    widths = [line.width for line in lines]
    width = statistics.median_low(lower_half(widths))
    # A last column may be mostly empty. Still, a line with only one cell is then a title.
    has_columns = evenness(lines) > (0, 0) and max(widths) > 1
    return max(width, 2) if has_columns else width


def is_spaced(lines: Iterator[str], delimiter: str) -> bool:
    """Was it typed as "a, b"? If the header and the first row both were, the space is not data."""
    for line in itertools.islice(filter(str.strip, lines), 2):
        unquoted = re.sub(r'"[^"]*"', "x", line)
        delimiters = unquoted.count(delimiter)
        if not delimiters or unquoted.count(delimiter + " ") < delimiters:
            return False
    return True
