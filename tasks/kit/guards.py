"""Checks that nothing in a user's rows is lost on the way to the model, whatever their layout.

Text can go missing in two places: a column that nothing reads, and a message that the chat
template skips. Neither raises an error, and the run would look healthy. So we name both, and show
the first row as the model will read it. Skip this file on a first reading.
"""

import itertools
import json
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from models.chat_template import Messages, split_reasoning
from models.tokenizer import Tokenizer
from plumbing.messages import UserError, progress, say, warn
from tasks.kit.row import Row

MEDIA_COLUMNS = ("image", "images", "video", "videos", "audio", "audios")
MANY_ROWS = 5000  # these take long enough to be announced, also where no bar is drawn
SHOWN = 400  # characters from each end of a long stretch of the first row


def warn_of_unread_columns(
    cfg: Any, rows: Sequence[Row], rewards: Any, also_read: Collection[str] = ()
) -> None:
    """Name the columns that neither the prompt, the answer nor one of the `rewards` reads."""
    if cfg.mode not in ("train", "eval"):
        return
    first_row: dict[str, Row] = {}  # for each column that some row leaves unread
    for row in rows:
        for name in row:
            if name not in row.used and name not in first_row and row.first(name):
                first_row[name] = row

    unread = []
    for name, row in first_row.items():
        spellings = [name, *(written for written, ours in row.spelled if ours == name)]
        if name in MEDIA_COLUMNS:
            warn(f"{row.where}: the model reads only text, so it will not see the column {name}")
        elif name not in also_read and not (rewards and any(map(rewards.reads, spellings))):
            unread.append(name)
    if unread:
        noun = "column" if len(unread) == 1 else "columns"
        warn(
            f"{first_row[unread[0]].where}: nothing reads the {noun} {', '.join(unread)}. If the "
            f'model should see one, name it in prompt_template, as in "{{{unread[0]}}}"'
        )


class Tally:
    """Counts what happened to a file's rows, so that 5,000 alike make one line and not 5,000."""

    def __init__(self, rows: Sequence[Row], noun: str) -> None:
        self.rows = rows
        self.noun = noun  # such as "training pairs"
        self.counts: Counter[str] = Counter()
        self.first: dict[str, Row] = {}
        self.latest: dict[str, Row] = {}  # so that a row counts once for each event

    def progress(self) -> Iterable[Row]:
        """The rows, with a progress bar."""
        if len(self.rows) >= MANY_ROWS:
            say(f"encoding {len(self.rows)} {self.noun}")
        return progress(self.rows, f"encoding {self.noun}")

    def note(self, row: Row, *events: str) -> None:
        for event in events:
            if event and self.latest.get(event) is not row:
                self.counts[event] += 1
                self.first.setdefault(event, row)
                self.latest[event] = row

    def report(self, kept: int) -> None:
        lines = [
            f"{count} {event} (the first at {self.first[event].where})"
            for event, count in self.counts.items()
        ]
        if self.rows and not kept:
            raise UserError(
                f"none of the {len(self.rows)} {self.noun} is usable: {'; '.join(lines)}"
            )
        for line in lines:
            warn(f"of {len(self.rows)} {self.noun}, {line}")


def survives(piece: str, text: str) -> bool:
    """Templates may trim a message, and some write a tool's result as a JSON string."""
    piece = piece.strip()
    return piece in text or json.dumps(piece, ensure_ascii=False)[1:-1] in text


def template_losses(
    tokenizer: Tokenizer, cfg: Any, dialogue: str | Messages, text: str, arguments: dict[str, Any]
) -> list[str]:
    """What `text`, the rendering of `dialogue`, leaves out. Each entry goes after a count."""
    if isinstance(dialogue, str):
        losses = [f"with {name} unused: the prompt is plain text" for name in arguments]
        if tokenizer.template is not None and cfg.chat == "auto":
            losses.append("taken as already formatted, so the chat template is not applied")
        return losses

    lost = []
    for message in dialogue:
        role = message["role"]
        thought, said = split_reasoning(message)
        if role != "assistant":
            said = message["content"]
        elif not survives(thought, text):
            lost.append("reasoning")
        if not survives(said, text):
            lost.append(f"a message of the role {role}")

    # Every template spells calls and schemas in its own way, so we cannot search for them.
    # Instead, take them away and see whether the text changes.
    def makes_no_difference(messages: Messages, changed: dict[str, Any]) -> bool:
        try:
            without = tokenizer.render(messages, False, **changed)
            return without == tokenizer.render(dialogue, False, **arguments)
        except ValueError:
            return False

    if any("tool_calls" in message for message in dialogue):
        no_calls = [message | {"tool_calls": None} for message in dialogue]
        if makes_no_difference(no_calls, arguments):
            lost.append("tool calls")
    if "tools" in arguments and makes_no_difference(dialogue, arguments | {"tools": None}):
        lost.append("the tools")
    for name in arguments:
        if name != "tools" and name not in tokenizer.template_source:
            lost.append(f"the argument {name}")
    return [f"with {what} left out by the chat template" for what in lost]


def marked(tokenizer: Tokenizer, ids: Sequence[int], trained: Sequence[bool]) -> str:
    """The text of `ids`, special tokens and all, with each trained stretch in [[ ]]."""
    stretches = []
    for is_trained, group in itertools.groupby(zip(ids, trained, strict=True), lambda p: p[1]):
        text = tokenizer.decode([token for token, _ in group], keep_special=True)
        if len(text) > 3 * SHOWN:
            text = f"{text[:SHOWN]} [{len(text) - 2 * SHOWN} more characters] {text[-SHOWN:]}"
        stretches.append(f"[[{text}]]" if is_trained else text)
    return "".join(stretches)


def show_first_row(row: Row, text: str) -> None:
    say(f"the first row ({row.where}) as the model reads it, with the trained part in [[ ]]:")
    say("    " + text.replace("\n", "\n    "))
