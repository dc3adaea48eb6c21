"""The rows of one file, folder of shards or task, with the layout that its first rows give it."""

import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from plainloop.inputs.column_layouts import Columns, FileLayout, Layouts, usual_answer
from plainloop.inputs.column_templates import ColumnKeys, answers_are_indices, option_count
from plainloop.inputs.row import Row
from plainloop.models.messages import UserError, say

FIRST_ROWS = 1000
FIRST_CHARACTERS = 32 << 20  # fewer rows will do if they are this long: they are held in memory


@dataclass
class Source:
    read: Callable[[], Iterator[Row]]
    layouts: Layouts
    keys: ColumnKeys
    of_task: bool
    is_formatted: Callable[[str], bool] | None = None

    # These are decided when `rows` gives its first.
    layout: FileLayout = field(init=False)
    is_plain: bool = field(init=False)

    def rows(self, if_none: str) -> Iterator[Row]:
        """Nothing is read until the first is asked for, since the cache may have them all."""
        rest = self.read()
        first = first_rows(rest)
        if not first and if_none:
            raise UserError(if_none)
        if first:
            self.choose_layout(first)
        yield from itertools.chain(first, rest)

    def choose_layout(self, first: list[Row]) -> None:
        readable = [row for row in first if not row.dropped]
        if not readable:
            raise first[0].unusable(first[0].dropped, first[0].detail)
        if path := self.index_column(Columns(readable, self.keys)):
            say("the answers are indices of the options, so 0 is read as A, 1 as B, and so on")
            self.keys = replace(self.keys, index_column=path)
        self.layout = FileLayout(self.layouts, Columns(readable, self.keys, self.of_task))
        self.is_plain = not self.is_mostly_formatted(readable)

    def is_mostly_formatted(self, first: list[Row]) -> bool:
        """The file decides, since a single prompt may only be quoting a template's marker."""
        if not self.is_formatted or self.layout.layout.form == "tokens":
            return False
        rows = [self.layout.apply(copy.deepcopy(row)) for row in first]
        prompts = [row["prompt"] for row in rows if not row.dropped]
        texts = [prompt for prompt in prompts if isinstance(prompt, str)]
        return 2 * sum(map(self.is_formatted, texts)) > len(prompts)

    def index_column(self, columns: Columns) -> str:
        """Where the answers are, if prompt_template lists options and they are indices of those."""
        template = self.keys.prompt_template
        path = self.keys.answer_column or usual_answer(columns)
        if not (template and path and self.keys.needs_reply):
            return ""
        has_options = columns.mostly(lambda row: option_count(row, template))
        return path if has_options and answers_are_indices(self.read(), template, path) else ""

    def lay_out(self, row: Row) -> Row:
        row.among_plain = self.is_plain
        if not self.keys.needs_reply:  # its answer is written beside its columns
            as_written = {ours: written for written, ours in row.spelled.items()}
            row.given = {as_written.get(name, name): value for name, value in row.items()}
        return self.layout.apply(row)


def first_rows(rows: Iterator[Row]) -> list[Row]:
    first = []
    characters = 0
    for row in itertools.islice(rows, FIRST_ROWS):
        first.append(row)
        characters += len(str(row))
        if characters > FIRST_CHARACTERS:
            break
    return first
