"""From a user's files to rows: JSONL, JSON, CSV, TSV or text, gzipped or not; Parquet; Arrow.

A dataset that is named as hub:NAME comes through the `datasets` package. Rows are handed on one
by one. Text is read a bounded piece at a time, so a file past the limits is refused at once.
A line that cannot be read is handed on as a dropped row, if it is clear where the next one starts.
"""

import csv
import gzip
import io
import itertools
import json
import re
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import IO, Any

from plainloop.inputs import cache_folders
from plainloop.inputs.locations import files_named, hub_parts, saved_shards
from plainloop.inputs.row import MAX_DEPTH, TOO_DEEP, Dropped, Row, column_name
from plainloop.inputs.table_header import Header, find_header, is_spaced
from plainloop.models.disk import read_json
from plainloop.models.messages import UserError, first_line, require, say, told_as, warn

MAX_ROW = 4_000_000  # characters: about a million tokens
# Text shrinks to about a quarter. Far beyond that, a small file could fill the disk with rows.
MAX_UNPACKING = 200
SMALL = 32 << 20  # bytes, below which that is not asked
TOO_LONG = f"the row, as it is written, is longer than the limit of {MAX_ROW:,} characters"
ARROW_BATCH = 256  # rows
SPLIT_NAMES = "train training test testing validation valid val dev eval evaluation holdout".split()
CHAT_FIELDS = {"role", "from", "function", "parameters", "arguments"}
ARROW_STARTS = (b"\xff\xff\xff\xff", b"ARROW1\0\0")  # a stream, and a file

Subset = tuple[str | None, str]  # of a dataset on the hub: its config and its split


def read_rows(
    name: str | Path,
    key: str = "data",  # the config key that named it, for messages
    columns: Collection[str] = (),  # those that the keys name, by which a .txt may be a table
    lines_as: str = "prompt",  # the column that a line of plain text becomes
    ignored: Collection[str] = (),
    is_stored: bool = False,  # see stored_runs.py
) -> Iterator[Row]:
    """The rows of a file, of a folder of shards, or of the files that a pattern matches."""
    refuse_several_splits(Path(name), key)
    paths = files_named(name)
    if not paths:
        advice = f". For several, write {key}=[A,B]" if "," in str(name) else ""
        raise UserError(f"{key}: no file is named by {name}{advice}")
    if len(paths) > 1:
        say(f"{key}: reading {len(paths)} files, from {paths[0]} to {paths[-1]}")

    for path in paths:
        # A folder must hold one dataset. Reading its test split as well would go unnoticed.
        if Path(name).is_dir() and kind_of_shard(path, name) != kind_of_shard(paths[0], name):
            raise UserError(
                f"{key}: {paths[0]} and {path} do not look like shards of one set. "
                f"Name one file, or a pattern such as '{name}/train-*'"
            )
        reader = Reader(path, ignored, columns, lines_as, is_stored)
        yield from reader.rows(reader.values())


def refuse_several_splits(folder: Path, key: str) -> None:
    """save_to_disk writes a DatasetDict as a folder for each split."""
    if splits := read_json(folder / "dataset_dict.json", optional=True).get("splits"):
        others = [split for split in splits if split != "train"] or splits
        offered = "train" if key == "data" and "train" in splits else others[0]
        raise UserError(
            f"{key}: {folder} holds the splits {', '.join(splits)}. "
            f"Name one, as in {key}={folder / offered}"
        )


def read_hub_rows(
    name: str, key: str, revision: str, ignored: Collection[str], is_stored: bool = False
) -> Iterator[Row]:
    """hub:NAME[:CONFIG][:SPLIT], where NAME is a dataset on the hub, or a folder that is one."""
    datasets = require("datasets", "datasets", f"{key}={name}")
    source, *parts = hub_parts(name)
    if saved_shards(Path(source)):
        raise UserError(f"{key}: that folder was written by save_to_disk. Set {key}={source}")
    options = {"revision": revision} if revision else {}
    with ExitStack() as stack:
        with told_as(f"{key}: {name} did not load"):
            if files_named(name):  # the cache of `datasets` goes by file times, not by contents
                options["cache_dir"] = str(stack.enter_context(cache_folders.scratch()))
            load = partial(datasets.load_dataset, source, **options)
            configs = datasets.get_dataset_config_names(source, **options) if parts else []
            meanings = configs_and_splits(parts, configs, "train" if key == "data" else "test")
            config, split, found = first_that_loads(load, meanings)
            # `datasets` guesses the types of a CSV's columns, and so reads 02100 as 2100.
            is_table = found.info.builder_name == "csv" and not is_stored
            if is_table:
                texts = dict.fromkeys(found.column_names, datasets.Value("string"))
                as_text = {"features": datasets.Features(texts), "keep_default_na": False}
                found = load(config, split=split, **as_text)
        reader = Reader(Path(name), ignored, is_stored=is_stored)
        reader.is_table = is_table
        yield from reader.rows(reader.numbered(dataset_rows(found)))


def configs_and_splits(parts: list[str], configs: list[str], usual_split: str) -> list[Subset]:
    """What the parts after a dataset's name may mean, the likeliest first."""
    if not parts:
        return [(None, usual_split)]
    as_config = (parts[0], ":".join(parts[1:]) or usual_split)
    if parts[0] in configs or len(parts) > 1:
        return [as_config]
    return [(None, parts[0]), as_config]  # offline, a dataset's configs cannot be listed


def first_that_loads(load: Callable[..., Any], subsets: list[Subset]) -> tuple[Any, str, Any]:
    """(config, split, dataset)"""
    errors = []
    for config, split in subsets:
        try:
            return config, split, load(config, split=split)
        except ValueError as error:
            errors.append(error)
    raise errors[0]


def dataset_rows(dataset: Any) -> Iterator[dict[str, Any]]:
    return arrow_rows(dataset.with_format("arrow").iter(ARROW_BATCH))


def arrow_rows(batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        kinds = {column.name: column.type for column in batch.schema}
        for values in batch.to_pylist():
            yield {name: as_saved(values[name], kinds[name]) for name in kinds}


def as_saved(value: Any, kind: Any, is_chat: bool = False) -> Any:
    """An Arrow value of the type `kind`, as it was before it went into the table.

    A column has one type, so each tool call gets the arguments of all the others, filled with
    nulls. `datasets` avoids that by storing each as JSON text.
    """
    if value is not None and getattr(kind, "extension_name", "") == "arrow.json":
        return json.loads(value)
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [as_saved(item, kind.value_type, is_chat) for item in value]
    if isinstance(value, dict):
        is_chat = is_chat or not CHAT_FIELDS.isdisjoint(value)
        fields = [field for field in kind if not is_chat or value[field.name] is not None]
        return {field.name: as_saved(value[field.name], field.type, is_chat) for field in fields}
    return value


def kind_of_shard(path: Path, folder: str | Path) -> tuple[str, set[str]]:
    """Its format, and the splits that its name mentions."""
    name = str(path.relative_to(folder)).lower().removesuffix(".gz")
    return Path(name).suffix, set(re.findall("[a-z]+", name)).intersection(SPLIT_NAMES)


def size_of(value: Any, depth: int = 0) -> int:
    """The number of characters. Deep nesting and broken text raise on the way."""
    if depth > MAX_DEPTH:
        raise RecursionError
    if isinstance(value, str):
        if not value.isascii() and re.search(r"[\ud800-\udfff]", value):
            raise Dropped("the text is not valid Unicode; save the file as UTF-8")
        return len(value)
    if not isinstance(value, (dict, list)):
        return 0
    items = value.values() if isinstance(value, dict) else value
    size = 0
    for item in items:
        size += size_of(item, depth + 1)
    return size


def checked(value: Any) -> dict[str, Any]:
    if isinstance(value, Dropped):
        raise value
    if not isinstance(value, dict):
        raise Dropped('expected an object such as {"prompt": "..."}', repr(value))
    if size_of(value) > MAX_ROW:
        raise ValueError(TOO_LONG)
    return value


def no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Left to itself, a dict would keep the last of two columns and say nothing."""
    values = dict(pairs)
    if len(values) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"the column {name} appears twice")
    return values


DECODER = json.JSONDecoder(object_pairs_hook=no_repeats)
# What may stand between rows. Files that were joined may have a byte order mark or a DOS end mark.
BETWEEN_ROWS = re.compile(r"[\s,\[\]\ufeff\x1a]+")

# A .txt is most often a list of prompts. It is a table only if its header has one of these.
HEADER_NAMES = """
    prompt question problem instruction query messages conversations caption phrases chosen text
""".split()


def json_fault(error: ValueError) -> str:
    return f"not JSON: {error.msg}" if isinstance(error, json.JSONDecodeError) else str(error)


def runs_past(error: ValueError, start: int, window: int) -> bool:
    """A row that is too long for the window looks like broken JSON."""
    if not isinstance(error, json.JSONDecodeError):
        return False
    reached = window if "Unterminated" in error.msg else error.pos
    return reached - start > MAX_ROW


def are_several_rows(cells: list[str]) -> bool:
    """Many programs write TSV with no quoting, so a stray quote can swallow the rows below it."""
    lines = [line.split("\t") for line in "\t".join(cells).split("\n")]
    are_whole_rows = all(len(line) == len(cells) and line[0] for line in lines)
    return len(lines) > 1 and len(cells) > 1 and are_whole_rows


class Reader:
    """Reads one file, and knows where it is. A ValueError refuses the file at that place."""

    def __init__(
        self,
        path: Path,
        ignored: Collection[str],
        columns: Collection[str] = (),
        lines_as: str = "",
        is_stored: bool = False,
    ) -> None:
        self.path = path
        self.ignored = ignored
        self.known = {*HEADER_NAMES, *map(column_name, columns)}
        self.lines_as = lines_as
        self.is_stored = is_stored
        self.unit = "line"
        self.number = 1  # of the line on which the present row starts
        self.is_table = False

    def where(self) -> str:
        return f"{self.path}, {self.unit} {self.number}"

    def rows(self, values: Iterator[Any]) -> Iterator[Row]:
        try:
            yield from map(self.as_row, values)
        except (EOFError, zlib.error, OSError, UnicodeError) as error:
            raise UserError(
                f"{self.path} is unreadable or cut short: {first_line(error)}"
            ) from None
        except RecursionError:
            raise UserError(f"{self.where()}: {TOO_DEEP}") from None
        except (ValueError, csv.Error) as error:
            raise UserError(f"{self.where()}: {error}") from None

    def as_row(self, value: Any) -> Row:
        """`value` is a Dropped where a line could not be read."""
        try:
            row = Row(checked(value), self.where(), self.ignored)
        except Dropped as why:
            row = Row({}, self.where())
            row.drop(why)
        row.from_table = self.is_table
        row.is_stored = self.is_stored
        return row

    def values(self) -> Iterator[Any]:
        """A file's first bytes say what it is, whatever its name."""
        with self.path.open("rb") as file:
            start = file.peek()
            if start.startswith(b"PK\x03\x04"):
                raise UserError(f"{self.path} is a spreadsheet or a zip archive; save it as CSV")
            if start.startswith(b"PAR1") or self.path.suffix.lower() == ".parquet":
                yield from self.numbered(self.parquet_rows())
                return
            if start.startswith(ARROW_STARTS):
                yield from self.numbered(self.ipc_rows(file))
                return
            is_packed = start.startswith(b"\x1f\x8b")
            raw: Any = gzip.open(file) if is_packed else file
            # A bad byte is kept as a surrogate for now, so that only its own row is dropped.
            encoding = json.detect_encoding(raw.peek(4)[:4])
            text = io.TextIOWrapper(raw, encoding, errors="surrogateescape")
            for value in self.text_rows(text):
                if is_packed and raw.tell() > max(SMALL, MAX_UNPACKING * file.tell()):
                    raise ValueError(
                        f"the file unpacks to more than the limit of {MAX_UNPACKING} times its "
                        "size. If that is right, unpack it yourself"
                    )
                yield value

    def parquet_rows(self) -> Iterator[Any]:
        parquet = require("pyarrow.parquet", "parquet", str(self.path))
        yield from arrow_rows(parquet.ParquetFile(self.path).iter_batches(ARROW_BATCH))

    def ipc_rows(self, file: io.BufferedReader) -> Iterator[Any]:
        ipc = require("pyarrow.ipc", "parquet", str(self.path))
        if file.peek().startswith(b"ARROW1"):
            table = ipc.open_file(file)
            yield from arrow_rows(map(table.get_batch, range(table.num_record_batches)))
        else:
            yield from arrow_rows(ipc.open_stream(file))

    def numbered(self, rows: Iterator[Any]) -> Iterator[Any]:
        """For a source that has no lines."""
        self.unit = "row"
        for values in rows:
            yield values
            self.number += 1

    def text_rows(self, file: IO[str]) -> Iterable[Any]:
        name = self.path.name.lower()
        opening = file.read(4096)
        file.seek(0)
        is_named_table = re.search(r"\.[ct]sv", name)
        looks_like_json = not is_named_table and re.match(r'\s*(\[\s*)?\{\s*"', opening)
        if re.search(r"\.(nd)?json", name) or looks_like_json:
            return self.json_rows(file)

        def from_the_top() -> Iterator[str]:
            file.seek(0)
            return self.lines(file)

        csv.field_size_limit(MAX_ROW)
        header = find_header(from_the_top, ".tsv" in name, self.known if self.is_stored else ())
        may_be_lines = ".txt" in name and not is_named_table  # Excel gives tables that name too
        if not header:
            return []
        if may_be_lines and not header.line.names_any(self.known):
            return self.line_rows(from_the_top())
        above = header.line.above
        if header.has_title:
            say(f"{self.path}: line {above + 1} is the header; those above it are not read")
        spaced = is_spaced(itertools.islice(from_the_top(), above, None), header.delimiter)
        return self.table_rows(itertools.islice(from_the_top(), above, None), header, spaced)

    def lines(self, file: IO[str]) -> Iterator[str]:
        while line := file.readline(MAX_ROW + 1):
            if len(line) > MAX_ROW:
                raise ValueError(TOO_LONG)
            yield line.removeprefix("\ufeff")  # where two files were joined

    def line_rows(self, lines: Iterator[str]) -> Iterator[Any]:
        for line in lines:
            if line.strip():
                yield {self.lines_as: line.removesuffix("\n")}
            self.number += 1

    def json_rows(self, file: IO[str]) -> Iterator[Any]:
        """One object after another, in an array or not. An array is often one endless line, so we
        read through a window that always holds more than the longest row.
        """
        window = block = file.read(2 * MAX_ROW)
        at = 0
        is_array = window.lstrip("\ufeff").lstrip().startswith("[")
        open_arrays = 0  # in another file, a line such as "[INFO] done" is only a broken row
        while at < len(window):
            if gap := BETWEEN_ROWS.match(window, at):
                end = gap.end()
                if is_array:
                    open_arrays += gap[0].count("[") - gap[0].count("]")
            else:
                try:
                    value, end = DECODER.raw_decode(window, at)
                except ValueError as error:
                    if runs_past(error, at, len(window)):
                        raise ValueError(TOO_LONG) from None
                    if open_arrays > 0:
                        raise ValueError(json_fault(error)) from None
                    rest = io.StringIO(window[at:] + file.readline(MAX_ROW))
                    yield from self.json_lines(itertools.chain(self.lines(rest), self.lines(file)))
                    return
                if end - at > MAX_ROW:
                    raise ValueError(TOO_LONG)
                yield value
            self.number += window.count("\n", at, end)
            at = end
            if block and len(window) - at <= MAX_ROW:
                block = file.read(2 * MAX_ROW)
                window = window[at:] + block
                at = 0
        if open_arrays > 0:
            raise ValueError("the array is never closed; the file may be cut short")

    def json_lines(self, lines: Iterator[str]) -> Iterator[Any]:
        """From a broken row on, only a line's end can say where the next row starts."""
        for line in lines:
            if not BETWEEN_ROWS.fullmatch(line):
                try:
                    yield DECODER.decode(line.rstrip().removesuffix(","))
                except ValueError as error:
                    yield Dropped(json_fault(error))
            self.number += 1

    def table_rows(self, lines: Iterator[str], header: Header, spaced: bool) -> Iterator[Any]:
        """The rows under the header. Empty rows and repeats of the header are passed over."""
        self.is_table = True
        delimiter = header.delimiter
        above = header.line.above
        table = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)

        self.number = above + 1
        names = next(table)
        named = [place for place, name in enumerate(names) if name.strip()]
        no_repeats([(column_name(names[place]), place) for place in named])
        # With no name, the first column is the row numbers that pandas writes.
        nameless = set(range(1, len(names))) - set(named)

        def values_of(cells: list[str]) -> dict[str, str] | Dropped:
            if len(cells) <= named[-1] or "".join(cells[len(names) :]).strip():
                return Dropped(
                    f"{len(cells)} cells under {len(names)} columns. "
                    f"Quote text that has {delimiter!r} or a line break"
                )
            if delimiter == "\t" and are_several_rows(cells):
                raise ValueError(
                    'a " that starts a cell here joins several rows into one. '
                    "Remove it, or save the file as CSV"
                )
            if any(cell.strip() for place, cell in enumerate(cells) if place in nameless):
                warn(f"{self.where()}: a column with no name in the header is not read")
                nameless.clear()  # once is enough
            return {names[place]: cells[place] for place in named}

        self.number = above + table.line_num + 1
        for cells in table:
            if "".join(cells).strip() and cells != names:
                yield values_of(cells)
            self.number = above + table.line_num + 1  # a quoted cell may span several lines
