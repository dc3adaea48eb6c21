"""From rows to token ids, with a count of whatever is lost on the way.

Text can go missing in two places: a column that nothing reads, and a message that the chat template
skips. Neither raises an error, and the run would look healthy. So we name both, and show the first
row as the model will read it.
"""

import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

from plainloop.inputs.chat_formats import as_messages, said
from plainloop.inputs.column_layouts import system_text, template_columns
from plainloop.inputs.reply_spans import Span, opens_thinking, render_finished, reply_spans
from plainloop.inputs.row import Row
from plainloop.models.tokenizer import (
    Arguments,
    Messages,
    Tokenizer,
    split_reasoning,
    split_reply_start,
)
from plainloop.plumbing.messages import UserError, progress, say, warn

T = TypeVar("T")

MEDIA_COLUMNS = {"image", "images", "video", "videos", "audio", "audios"}
SHOWN = 400  # characters from each end of a long stretch of the first row


class Dropped(Exception):
    """This row cannot be used, and the others can. The message says why."""


class Encoder:
    def __init__(self, cfg: Any, tokenizer: Tokenizer) -> None:
        self.cfg = cfg
        self.tokenizer = tokenizer
        self.events: set[str] = set()  # what has happened to the row in hand
        # The most tokens in a row that is trained on, and how to name that limit.
        self.limit = min(getattr(cfg, "max_length", tokenizer.context), tokenizer.context)
        self.context = f"the model's context of {tokenizer.context}"
        self.bound = self.context if self.limit == tokenizer.context else f"max_length={self.limit}"

    def each(self, rows: Sequence[Row], noun: str, encode: Callable[[Row], T]) -> list[T]:
        """Encode the rows. 5,000 that have suffered alike make one warning, and not 5,000."""
        kept = []
        rows_of = defaultdict(list)
        for row in progress(rows, f"encoding {noun}"):
            self.events = set()
            try:
                kept.append(encode(row))
            except Dropped as why:
                self.events.add(f"dropped: {why}")
            except ValueError as error:  # from the chat template
                raise row.error(str(error)) from None
            for event in sorted(self.events):
                rows_of[event].append(row.where)

        lines = [f"{len(at)} {event} (the first at {at[0]})" for event, at in rows_of.items()]
        if rows and not kept:
            raise UserError(f"none of the {len(rows)} {noun} is usable: {'; '.join(lines)}")
        for line in lines:
            warn(f"of {len(rows)} {noun}, {line}")
        return kept

    def prepared(self, row: Row) -> str | Messages:
        """The prompt with its system text: as messages, if it is to go through the template."""
        system = system_text(row) or self.cfg.system_prompt
        return self.tokenizer.prepare(row["prompt"], system, self.cfg.chat)

    def arguments(self, row: Row) -> Arguments:
        """What the chat template gets beside the messages. The row's own arguments win."""
        columns = template_columns(row)
        own = columns.pop("chat_template_kwargs", {})
        # Parquet fills in a null for an argument that only other rows have.
        own = {name: value for name, value in own.items() if value is not None}
        arguments = self.cfg.chat_template_kwargs | own | columns
        # transformers would act on these itself, and a row must not bring a template of its own.
        for name in arguments.keys() & {"chat_template", "continue_final_message"}:
            raise row.error(f"chat_template_kwargs cannot set {name}")
        return arguments

    def prompt(self, row: Row, room: int = 0) -> list[int]:
        """The ids to sample from. A prompt is never cut: its end says whose turn it is."""
        prompt = self.prepared(row)
        text = self.tokenizer.prompt_text(prompt, self.arguments(row))
        self.note_losses(row, prompt, text)
        row.thinking = opens_thinking(text)
        ids = self.tokenizer.encode_formatted(text, prompt)
        if room and len(ids) + room > self.tokenizer.context:
            raise Dropped(f"the prompt and max_new_tokens={room} do not fit in {self.context}")
        return ids

    def dialogue(
        self, row: Row, reply: str | Messages, find: bool = True
    ) -> tuple[str, list[Span]]:
        """The prompt and a finished reply as one text, and if we are to `find` them, its replies.

        Encoded apart, the two could split into other tokens where they meet.
        """
        tokenizer = self.tokenizer
        prompt = self.prepared(row)
        if isinstance(prompt, str) and not (find and isinstance(reply, list)):
            reply = "".join(message["content"] for message in as_messages(reply))
            end = tokenizer.end_after(prompt)
            text = prompt + reply.removesuffix(tokenizer.eos).removesuffix(end) + end
            self.note_losses(row, prompt, text)
            return text, [(len(prompt), len(text))]

        messages = as_messages(prompt)
        if isinstance(reply, str):
            messages, start = split_reply_start(messages)
            reply = reply.removesuffix(tokenizer.eos).removesuffix(tokenizer.turn_end)
            reply = [said("assistant", start + reply)]  # the template adds the end token
        messages = messages + reply
        if find:
            text, spans = reply_spans(tokenizer, messages, self.arguments(row))
        else:
            text, spans = render_finished(tokenizer, messages, self.arguments(row)), []
        self.note_losses(row, messages, text)
        return text, spans

    def note_losses(self, row: Row, dialogue: str | Messages, text: str) -> None:
        """Note what `text`, the rendering of `dialogue`, leaves out."""
        arguments = self.arguments(row)
        if isinstance(dialogue, str):
            self.events |= {f"with {name} unused: the prompt is plain text" for name in arguments}
            if self.tokenizer.template and self.cfg.chat == "auto":
                self.events.add("taken as already formatted, so the chat template is not applied")
            return

        unknown = [
            name for name in arguments.keys() - {"tools"} if name not in self.tokenizer.template
        ]
        lost = [f"the argument {name}" for name in unknown]
        for message in dialogue:
            thought, words = split_reasoning(message)
            if message["role"] == "assistant" and not survives(thought, text):
                lost.append("reasoning")
            if not survives(words, text):
                lost.append(f"a message of the role {message['role']}")
            # Every template spells calls and schemas in its own way, but all keep their names.
            if any(call["function"]["name"] not in text for call in message.get("tool_calls", [])):
                lost.append("tool calls")
        if any(tool["function"]["name"] not in text for tool in arguments.get("tools", [])):
            lost.append("the tools")
        self.events |= {f"with {what} left out by the chat template" for what in lost}

    def marked(self, ids: Sequence[int], trained: Sequence[bool]) -> str:
        """The text of `ids`, special tokens and all, with each trained stretch in [[ ]]."""
        stretches = []
        for is_trained, places in itertools.groupby(range(len(ids)), trained.__getitem__):
            text = self.tokenizer.decode([ids[t] for t in places], keep_special=True)
            if len(text) > 3 * SHOWN:
                text = f"{text[:SHOWN]} [{len(text) - 2 * SHOWN} more characters] {text[-SHOWN:]}"
            stretches.append(f"[[{text}]]" if is_trained else text)
        return "".join(stretches)

    def with_reply(self, prompt: list[int], reply: list[int]) -> str:
        return self.marked(prompt + reply, [False] * len(prompt) + [True] * len(reply))


def survives(piece: str, text: str) -> bool:
    """Templates may trim a message, and some write a tool's result as a JSON string."""
    piece = piece.strip()
    return piece in text or json.dumps(piece, ensure_ascii=False)[1:-1] in text


def show_first_row(row: Row, text: str) -> None:
    say(f"the first row ({row.where}) as the model reads it, with the trained part in [[ ]]:")
    say("    " + text.replace("\n", "\n    "))


def warn_of_unread_columns(cfg: Any, rows: Sequence[Row], also_read: Collection[str] = ()) -> None:
    """Name the columns that neither the prompt, the answer nor anything else reads."""
    unread: dict[str, Row] = {}  # with the first row that has each
    for row in rows:
        read = row.used.union(also_read, map(row.spelled.get, also_read))
        for name in filter(row.first, row.keys() - read):
            unread.setdefault(name, row)
    if cfg.mode == "sample" or not unread:
        return

    for name in unread.keys() & MEDIA_COLUMNS:
        where = unread.pop(name).where
        warn(f"{where}: the model reads only text, so it will not see the column {name}")
    if names := sorted(unread):
        warn(
            f"{unread[names[0]].where}: nothing reads the column {' or '.join(names)}. If the "
            f'model should see one, name it in prompt_template, as in "{{{names[0]}}}"'
        )
