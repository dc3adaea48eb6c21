"""A file has one layout. It is chosen once, from the file's columns and the keys, and printed.

A layout is one small function from a row to TRL's form, which is all that the scripts see:

    prompt        prompt, and perhaps answer         below
    completion    prompt, completion                 sft_layouts.py
    text          prompt, which is all taught
    tokens        prompt, completion, and their ids  token_rows.py
    pair          prompt, chosen, rejected, weight   pair_layouts.py
    labelled      prompt, completion, label, weight
    responses     prompt, responses, scores

A prompt or a reply is text, or a list of messages. The row's other columns stay, for rewards.

The lists of usual names are short on purpose: a wrong guess would train on the wrong text. For
any other layout the user names the columns: see column_templates.py.
"""

import contextlib
import copy
import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from plainloop.inputs.chat_messages import (
    as_list,
    as_messages,
    read_dialogue,
    template_columns,
    text_or_messages,
)
from plainloop.inputs.column_templates import KEY_OF, ColumnKeys, apply_keys
from plainloop.inputs.row import Dropped, Row, column_name, parse_literal
from plainloop.models.chat import Messages, is_only_text, said, split_reasoning
from plainloop.models.messages import UserError, nearest

DIALOGUE_COLUMNS = ("messages", "conversations")
QUESTION_COLUMNS = ("prompt", "question", "problem", "instruction", "query", *DIALOGUE_COLUMNS)
SURE_ANSWERS = ("answer", "final_answer", "ground_truth", "solution", "target")
ANSWER_COLUMNS = (*SURE_ANSWERS, "label", "output")
SYSTEM_COLUMNS = ("system", "system_prompt")
AFTER_INSTRUCTION = ("input", "context")  # Alpaca's and Dolly's
# For kto.py: a reply, and what was thought of it.
JUDGED_COLUMNS = ("completion", "response", "output")
VERDICT_COLUMNS = ("label", "kto_tag")
GOOD = ("true", "1", "yes", "good")
BAD = ("false", "0", "no", "bad")
MEDIA_FILE = re.compile(r"\.(png|jpe?g|webp|gif|bmp|tiff?|mp[34]|wav|flac)\b['\"\]} ]*$", re.I)

Form = dict[str, Any]


class Columns:
    """A file's columns: those that have a value in over a tenth of its first rows.

    So JSONL that omits its empty keys has the columns that it would have as a table, and a few
    stray rows cannot change how the others are read.
    """

    def __init__(self, first_rows: Sequence[Row], keys: ColumnKeys, of_task: bool = False) -> None:
        self.rows = first_rows
        self.keys = keys
        self.of_task = of_task
        named = Counter(name for row in first_rows for name in row if name not in row.ignored)
        filled = Counter(name for row in first_rows for name in filter(row.first, row))
        made = set(keys.paths())
        self.named = made | {name for name in named if 10 * named[name] > len(first_rows)}
        self.filled = made | {name for name in filled if 10 * filled[name] > len(first_rows)}
        self.ever_filled = made | set(filled)
        self.all_names = list(dict.fromkeys(name for row in first_rows for name in row))

    def first(self, *names: str) -> str:
        """The first of these that is a column, or ""."""
        return next((name for name in names if name in self.filled), "")

    def first_named(self, *names: str) -> str:
        """The same, but failing that, the first that the file has and leaves empty."""
        return self.first(*names) or next((name for name in names if name in self.named), "")

    def has_start_of(self, path: str) -> bool:
        """Is there the column of "column.field"? A dot may also be part of a column's name."""
        path = column_name(path)
        return path in self.all_names or path.split(".")[0] in self.all_names

    def is_spoken_for(self, name: str) -> bool:
        """Has a key, or the task that made the rows, already said what this column is for?"""
        if name == "answer" and (self.keys.answer_column or self.keys.index_column):
            return True
        return name in self.keys.columns() or (self.of_task and name in self.named)

    def mostly(self, holds: Callable[[Row], Any]) -> bool:
        """For a column whose name does not say what is in it. Does this hold for half the rows?"""
        count = 0
        for row in self.rows:
            trial = copy.copy(row)
            trial.faults = []
            with contextlib.suppress(Dropped):
                count += bool(holds(trial))
        return 2 * count >= len(self.rows)

    def error(self, problem: str, advice: str) -> UserError:
        """For a file that fits no layout."""
        row = self.rows[0]
        found = f"The columns are {', '.join(self.all_names[:20]) or 'none'}"
        if row.from_table:
            found += " (the header is the first line that is as wide as the table)"
        return row.error(f"{problem}. {found}. {advice}")


@dataclass(frozen=True)
class Layout:
    form: str  # one of those above
    sources: dict[str, list[str]]  # for each part of the form, the columns that it is read from
    convert: Callable[[Row], Form]  # raises Dropped for a row that does not fit
    also_reads: Sequence[str] = ()  # columns that are accounted for, but are no part of the form


Layouts = Callable[[Columns], Layout]  # a script's choice among the layouts that it can learn from


class FileLayout:
    """The one layout of a file, of a folder of shards, or of a task's rows."""

    def __init__(self, layouts: Layouts, columns: Columns) -> None:
        check_named_columns(columns)
        self.keys = columns.keys
        self.layout = layouts(columns)
        self.reads = self.keys.columns().union(
            self.layout.also_reads, *self.layout.sources.values()
        )
        if columns.of_task:  # a task knows what its own columns are for
            self.reads.update(columns.all_names)

        self.text = described(self.layout, columns)

    def apply(self, row: Row) -> Row:
        """Bring the row to the form. One that does not fit is dropped, and keeps no column."""
        row.form = self.layout.form
        row.layout = self.text
        if row.dropped:
            return row
        row.unread = [name for name in row if name not in self.reads and row.first(name)]
        if media := [name for name in row.unread if MEDIA_FILE.search(str(row[name]))]:
            row.unread_media = media
        try:
            apply_keys(self.keys, row)
            row.put(**self.layout.convert(row))
        except Dropped as why:
            row.clear()
            row.drop(why)
        return row


def described(layout: Layout, columns: Columns) -> str:
    """Such as "prompt = instruction + input, reply = output"."""
    made = columns.keys.paths()
    parts = []
    for part, names in layout.sources.items():
        present = [name for name in names if name in columns.ever_filled]
        paths = [path for name in present for path in made.get(name, [name])]
        if paths:
            parts.append(f"{part} = {' + '.join(dict.fromkeys(paths))}")
    return ", ".join(parts)


def check_named_columns(columns: Columns) -> None:
    """A key that names a column which no row has is a mistake in the key."""
    for made, paths in columns.keys.paths().items():
        for path in paths:
            check_named(columns, path, KEY_OF[made])


def check_named(columns: Columns, path: str, key: str) -> None:
    if columns.has_start_of(path):
        return
    column = column_name(path).split(".")[0]
    problem = f"{key} names the column {column}{nearest(column, columns.all_names)}"
    raise columns.error(problem, "Name one of those")


def in_form(rows: Sequence[Row], layouts: Layouts) -> list[Row]:
    """For rows that are in memory, and that no key applies to."""
    layout = FileLayout(layouts, Columns(rows, ColumnKeys()))
    return list(map(layout.apply, rows))


# --------------------------------------------------------------------------------------------------
# A prompt, and perhaps its answer


def prompt_layout(columns: Columns, if_blank: Messages | None = None) -> Layout:
    """For a script that samples replies. `if_blank` stands in for a prompt that is left out."""
    question = columns.first(*QUESTION_COLUMNS) if if_blank else question_column(columns)
    answer = answer_column(columns)
    verdicts = open_verdicts(columns) if answer in ("label", "output") else []
    sources = prompt_sources(question) | {"answer": [answer]}
    # With no column for it, the answer is what a whole conversation ends with.
    ends_in_answer = not answer and bool(columns.first(*DIALOGUE_COLUMNS))
    if ends_in_answer and columns.first("completion"):
        sources["answer"] = ["completion"]
    elif ends_in_answer and columns.mostly(lambda row: ends_with_reply(row, question)):
        sources["answer"] = [question]

    def convert(row: Row) -> Form:
        prompt = read_prompt(row, question)
        if not if_blank:
            prompt = not_blank(row, question, prompt)
        elif not prompt:
            prompt = with_system(row, copy.deepcopy(if_blank))
        form = {"prompt": prompt}
        if row.first(*JUDGED_COLUMNS):
            check_verdict(row, verdicts)
        if answer:
            form["answer"] = read_answer(row, answer)
        elif ends_in_answer and row.first("completion"):
            form["answer"] = spoken_part(row, "completion")
        return form

    return Layout("prompt", sources, convert)


def question_column(columns: Columns) -> str:
    if column := columns.first(*QUESTION_COLUMNS):
        return column
    raise columns.error(
        f"no prompt: one of the columns {', '.join(QUESTION_COLUMNS)} must have text",
        "prompt_template can build a prompt from any of them",
    )


def prompt_sources(question: str) -> dict[str, list[str]]:
    """The question's column, and those that belong with it in any row that has them."""
    after = AFTER_INSTRUCTION if question == "instruction" else ()
    history = [] if question in DIALOGUE_COLUMNS else ["history"]
    return {
        "prompt": [*SYSTEM_COLUMNS, *history, question, *after],
        "tools": ["tools"],
        "chat_template_kwargs": ["chat_template_kwargs"],
    }


def whole_dialogue(row: Row, column: str) -> Any:
    """The prompt, or the whole conversation, with all that belongs before it. "" if it is blank."""
    has_schemas = "tools" in template_columns(row)
    if row.first("tools") and not has_schemas:
        check_other_tools(row)

    dialogue = text_or_messages(row, column)
    if not dialogue:
        return ""
    after = list(filter(row.first, AFTER_INSTRUCTION)) if column == "instruction" else []
    if isinstance(dialogue, str):
        dialogue = "\n\n".join([dialogue, *(as_words(row, row[name]) for name in after)])
        dialogue = with_history(row, dialogue)
    elif after:
        row.faults.append(
            f"{column} is a list of messages, so the model would not see {after[0]}. "
            f"To do without, set ignore_columns=[{after[0]}]"
        )
    elif row.first("history"):
        row.faults.append(
            f"{column} is a list of messages, so the model would not see history. "
            "To do without, set ignore_columns=[history]"
        )
    return with_system(row, dialogue)


def as_words(row: Row, value: Any) -> str:
    """A list or a mapping is shown to the model as JSON, and not as Python would print it."""
    if isinstance(value, list | dict) and row.takes_rule(
        "a list or a mapping is now shown as JSON"
    ):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def check_other_tools(row: Row) -> None:
    """A column of that name may list hammers. But mappings in it were meant as schemas."""
    entries = map(parse_literal, as_list(row.decoded("tools")))
    if any(isinstance(entry, dict) for entry in entries):
        row.faults.append(
            "tools must be a list of JSON schemas that each have a name, or the model would not "
            "see it. To do without, set ignore_columns=[tools]"
        )
    else:
        row.notes.append("with tools that are no list of JSON schemas, and so are not read")


def read_prompt(row: Row, column: str) -> Any:
    """The same, but the last reply of a whole conversation becomes the row's `completion`."""
    prompt = whole_dialogue(row, column)
    is_conversation = column in DIALOGUE_COLUMNS and isinstance(prompt, list)
    if is_conversation and prompt[-1]["role"] == "assistant":
        reply = prompt.pop()
        if not row.first("completion"):
            row.put(completion=reply["content"] if is_only_text(reply) else [reply])
    return prompt


def not_blank(row: Row, column: str, prompt: str | Messages) -> str | Messages:
    if not prompt or (isinstance(prompt, str) and not prompt.strip()):
        raise row.unusable(f"no prompt: {column} is empty")
    questions = [turn["content"] for turn in as_messages(prompt) if turn["role"] == "user"]
    if questions and not any(map(str.strip, questions)):
        row.faults.append(f"no prompt: {column} has no text of the user's")
    return prompt


def ends_with_reply(row: Row, column: str) -> bool:
    return as_messages(text_or_messages(row, column))[-1]["role"] == "assistant"


def with_history(row: Row, question: str) -> str | Messages:
    if not row.first("history"):
        return question
    earlier = []
    for turn in as_list(row.decoded("history")):
        if not isinstance(turn, list) or len(turn) != 2:
            raise row.unusable("history must be a list of [question, reply] pairs", str(turn))
        if None in turn:
            row.faults.append("a question or a reply in history is null")
        asked, replied = [as_words(row, part) for part in turn]
        earlier += [said("user", asked), said("assistant", replied)]
    return earlier + as_messages(question) if earlier else question


def system_text(row: Row) -> str:
    """The row's system column. Like a message's content, it may be a list of parts of text."""
    column = row.first(*SYSTEM_COLUMNS)
    content = row[column] if column else ""
    if isinstance(content, str):
        return content
    if not row.takes_rule(f"{column} is no string, and is now read even so"):
        return ""
    [message] = read_dialogue(row, column, said("system", content))
    return message["content"]


def with_system(row: Row, prompt: str | Messages) -> str | Messages:
    """Put the row's system column first, unless the prompt has a system message of its own."""
    system = system_text(row)
    if not system or not prompt:
        return prompt
    row.was_text |= isinstance(prompt, str)
    messages = as_messages(prompt)
    if messages[0]["role"] != "system":
        return [said("system", system), *messages]
    if messages[0]["content"] != system:
        column = row.first(*SYSTEM_COLUMNS)
        row.faults.append(
            f"{column} differs from the prompt's own system message, so the model would not see "
            f"it. To do without, set ignore_columns=[{column}]"
        )
    return messages


def usual_answer(columns: Columns, rivals: Sequence[str] = ()) -> str:
    """The column that has the answers, or "". `rivals` are more that come before a label."""
    column = columns.first(*ANSWER_COLUMNS)
    if column == "label" and columns.first_named(*rivals, *SURE_ANSWERS):
        column = ""  # one of those was left empty. The label beside it is only a category
    return column or columns.first_named(*SURE_ANSWERS)


def answer_column(columns: Columns, rivals: Sequence[str] = ()) -> str:
    """verl's ground truth wins over any column but the one that a key names."""
    may_be_verls = columns.first("reward_model") and not columns.is_spoken_for("answer")
    if may_be_verls and columns.mostly(lambda row: verls_answer(row) is not None):
        return "reward_model"
    return usual_answer(columns, rivals)


def read_answer(row: Row, column: str) -> Any:
    return verls_answer(row) if column == "reward_model" else row.text_or_list(column)


def verls_answer(row: Row) -> Any:
    judge = row.decoded(row.first("reward_model"))
    return judge.get("ground_truth") if isinstance(judge, dict) else None


def spoken_part(row: Row, column: str) -> Any:
    """A column's value. Of a list of messages, the last one's text without its reasoning."""
    reply = row[column]
    if not isinstance(reply, list) or not isinstance(reply[-1], dict):
        return reply
    [last] = read_dialogue(row, column, reply[-1])
    _, words = split_reasoning(last)
    return words


def verdict_in(row: Row, column: str) -> str:
    """A label as GOOD and BAD spell it, whatever a spreadsheet or pandas has made of it."""
    return str(row.get(column)).strip().lower().removesuffix(".0")


def open_verdicts(columns: Columns) -> list[str]:
    """The columns that may mark a reply as good or bad, since no key says otherwise."""
    if columns.is_spoken_for("answer"):
        return []
    return [name for name in VERDICT_COLUMNS if not columns.is_spoken_for(name)]


def check_verdict(row: Row, verdicts: Sequence[str]) -> None:
    """KTO's files mark each reply as good or bad. The mark is no answer, nor the reply a model."""
    label = row.first(*verdicts)
    if label and verdict_in(row, label) in GOOD + BAD:
        row.faults.append(
            f"{label} marks the reply as good or bad, and such rows are for kto.py. "
            f"If it is the answer to the prompt, set answer_column={label}. "
            f"To do without, set ignore_columns=[{label}]"
        )
