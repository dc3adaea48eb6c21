"""From a row to its token ids, with nothing lost on the way in silence.

A chat template skips what it has no place for, such as a tool call. That raises no error, and the
run would look healthy. So we look for each part of a row in its rendering, and show the first row
as the model will read it.
"""

import copy
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from plainloop.inputs.chat_messages import as_messages, reply_in, template_columns, untaught
from plainloop.inputs.column_layouts import system_text
from plainloop.inputs.column_templates import fill
from plainloop.inputs.conversations import is_taught, read_and_taught, shared_length
from plainloop.inputs.examples import as_example
from plainloop.inputs.row import Dropped, Row
from plainloop.models.chat import (
    Arguments,
    Message,
    Messages,
    is_only_text,
    said,
    split_reasoning,
    split_reply_start,
    without_opening,
)
from plainloop.models.key_types import Sampling, Shaping
from plainloop.models.messages import say
from plainloop.models.tokenizer import Tokenizer

SHOWN = 400  # characters from each end of a long stretch of the first row
NOW_ONLY_READ = "a turn in a reply that the assistant does not write is now out of the loss"


@dataclass
class PromptKeys:
    """The keys that decide how a row's prompt is put to the model."""

    # wrap a plain string in the chat template
    chat: Shaping[Literal["auto", "true", "false"]] = "auto"
    system_prompt: Shaping[Sampling[str]] = ""  # put before every prompt that has none of its own
    # builds the prompt from a row's columns, as in "{context}\n{question}"
    prompt_template: Shaping[str] = ""
    # arguments for the chat template, as in {enable_thinking: false}; a row's own column wins
    chat_template_kwargs: Shaping[dict[str, Any]] = field(default_factory=dict)


class Encoder:
    """For a bad row, its methods raise Dropped or ValueError."""

    def __init__(
        self,
        keys: PromptKeys,
        tokenizer: Tokenizer,
        max_length: int | None = None,  # of a row that is trained on
        max_new_tokens: int = 0,  # the room that a prompt must leave, if it is to be answered
    ) -> None:
        self.keys = keys
        self.tokenizer = tokenizer
        self.max_length = max_length
        self.max_new_tokens = max_new_tokens
        # The most tokens in a row that is trained on, and how to name that limit.
        self.limit = min(self.max_length or tokenizer.context, tokenizer.context)
        self.context = f"the model's context of {tokenizer.context}"
        self.bound = self.context if self.limit == tokenizer.context else f"max_length={self.limit}"

    def prepared(self, row: Row) -> str | Messages:
        """The prompt with its system text: as messages, if it is to go through the template."""
        tokenizer = self.tokenizer
        prompt = row["prompt"]
        if isinstance(prompt, list) and self.keys.chat != "true":
            text = prompt[-1]["content"]
            is_formatted = tokenizer.header in text and tokenizer.is_formatted(text)
            if len(prompt) == 1 and is_formatted:
                advice = "set prompt_template={prompt.0.content} to use it as it is, or chat=true"
                row.faults.append(f"the one message is already formatted: {advice}")
            if row.was_text and (is_formatted or self.keys.chat == "false"):
                row.faults.append(
                    "the prompt is to be read as it is, but its system column would make a chat of "
                    "it. Name that column in ignore_columns, or set chat=true"
                )
        # A template's markers count, but no column's. A template of one gap only renames a column.
        if row.filled and isinstance(prompt, str) and prompt not in row.filled.values():
            columns = Row(tokenizer.as_text(row.filled), row.where)
            prompt = fill(self.keys.prompt_template, columns)
        chat = "true" if self.only_quotes_markers(row, prompt) else self.keys.chat
        return tokenizer.prepare(prompt, system_text(row) or self.keys.system_prompt, chat)

    def only_quotes_markers(self, row: Row, prompt: str | Messages) -> bool:
        """Among plain prompts, one that looks formatted is a user's text like the others."""
        is_undecided = self.keys.chat == "auto" and self.tokenizer.template and row.among_plain
        if not (is_undecided and isinstance(prompt, str) and self.tokenizer.is_formatted(prompt)):
            return False
        if not row.takes_rule("most of the file's prompts are plain, so this one now is too"):
            return False
        row.notes.append("with turn markers that stay text, since most of the prompts are plain")
        return True

    def arguments(self, row: Row) -> Arguments:
        """What the chat template gets beside the messages. The row's own arguments win."""
        columns = self.tokenizer.as_text(template_columns(row))
        own = columns.pop("chat_template_kwargs", {})
        # Parquet fills in a null for an argument that only other rows have.
        own = {name: value for name, value in own.items() if value is not None}
        arguments = self.keys.chat_template_kwargs | own | columns
        # transformers would act on these itself, and a row must not bring a template of its own.
        if reserved := arguments.keys() & {"chat_template", "continue_final_message"}:
            raise ValueError(f"chat_template_kwargs cannot set {min(reserved)}")
        return arguments

    def prompt(self, row: Row) -> None:
        """Set the row's `prompt_ids`. A prompt is never cut: its end says whose turn it is."""
        prompt = self.prepared(row)
        arguments = self.arguments(row)
        row.prompt_ids = self.tokenizer.prompt_ids(prompt, arguments)
        text = self.tokenizer.prompt_text(prompt, arguments)
        self.check_rendering(row, untaught(prompt), arguments, text)
        self.note_thinking(row, text)

    def note_thinking(self, row: Row, prompt_text: str) -> None:
        """Tell the built-in rewards how this model marks a thought, and if one is open already."""
        row.thought_tags = self.tokenizer.thought_tags
        row.thinking = prompt_text.rstrip().endswith(row.thought_tags[0])
        if row.thinking:
            row.thought_start = prompt_text[prompt_text.rindex(row.thought_tags[0]) :]

    def problem(self, row: Row) -> None:
        """The same for a row to sample a reply to, which must leave room for one."""
        self.prompt(row)
        self.check_room(row)

    def check_room(self, row: Row) -> None:
        room = self.max_new_tokens
        if len(row.prompt_ids) + room > self.tokenizer.context:
            raise Dropped(f"the prompt and max_new_tokens={room} do not fit in {self.context}")

    def with_reply(
        self, row: Row, reply: str | Messages, teaches_prompt: bool = False
    ) -> tuple[list[int], list[bool]]:
        """The ids of the prompt and a finished reply, and their loss mask."""
        tokenizer = self.tokenizer
        prompt = self.prepared(row)
        arguments = self.arguments(row)
        turns = as_messages(reply, "assistant")
        if isinstance(prompt, str) and not any("tool_calls" in turn for turn in turns):
            if not all(map(is_taught, turns)):
                row.faults.append(
                    "the reply has a turn that is only read, but the prompt is plain text, which "
                    "has no turns. Save the prompt as messages, or set chat=true"
                )
            words = self.following(prompt, "".join(turn["content"] for turn in turns))
            guarded = tokenizer.as_text(words, is_reply=True)
            if guarded != words and row.takes_rule("a special token in the reply now stays text"):
                words = guarded
            self.check_rendering(row, prompt, arguments, prompt)
            return tokenizer.tokenize([prompt, words + tokenizer.end_after(prompt)])

        messages = as_messages(prompt if teaches_prompt else untaught(prompt))
        start = ""
        if isinstance(reply, str):
            messages, start = split_reply_start(messages)
            turns = [said("assistant", tokenizer.unended(reply))]  # the template ends it
        turns = tokenizer.as_text(turns)
        turns[0]["content"] = start + turns[0]["content"]
        pieces = read_and_taught(tokenizer, messages + turns, arguments)
        self.check_rendering(row, messages + turns, arguments, "".join(pieces))
        return tokenizer.tokenize(pieces, is_whole=bool(tokenizer.template))

    def finished(
        self, row: Row, replies: Sequence[str | Messages], uses_loss_masks: bool = True
    ) -> None:
        """Set the row's `prompt_ids` and its `replies`: one, or a pair. A long reply is cut."""
        if not row["prompt"]:
            raise Dropped("there is no prompt")
        for reply in replies:
            if is_empty(as_messages(reply)[-1]):
                raise Dropped("a reply is empty")
            check_turns(row, as_messages(reply))
        self.prompt(row)
        wholes, masks = zip(*[self.with_reply(row, reply) for reply in replies], strict=True)
        # A token may lie across the join, as when a prompt ends in a space. So the replies start
        # where the ids part ways. The first token is always prompt: nothing predicts it.
        shared = min(shared_length(row.prompt_ids, ids) for ids in wholes)
        shared = max(shared, 1)
        row.prompt_ids = wholes[0][:shared]
        row.replies = [ids[shared:] for ids in wholes]
        # A reply may be several turns, such as a call, the tool's result and an answer.
        is_all_taught = [all(map(is_taught, as_messages(one, "assistant"))) for one in replies]
        if uses_loss_masks and not all(is_all_taught) and row.takes_rule(NOW_ONLY_READ):
            row.loss_masks = [mask[shared:] for mask in masks]
        self.cut(row)
        if not all(map(any, row.loss_masks)):
            raise Dropped(f"a reply has no token in the loss within {self.bound}")

    def cut(self, row: Row) -> None:
        """A cut reply gets no end token: the model must not learn to stop in mid-sentence."""
        room = self.limit - len(row.prompt_ids)
        if room < 1:
            raise Dropped(f"the prompt alone fills {self.bound}")
        if max(map(len, row.replies)) > room:
            row.cut_to = self.bound
            row.is_cut_by_key = self.limit == self.max_length
        row.replies = [ids[:room] for ids in row.replies]
        if row.loss_masks:
            row.loss_masks = [mask[:room] for mask in row.loss_masks]

    def gold(self, row: Row) -> list[int]:
        """The row's own `completion`, as the model would have had to write it after the prompt."""
        first = as_messages(reply_in(row, "completion"), "assistant")[0]
        ids, taught = self.with_reply(row, first["content"] if is_only_text(first) else [first])
        start = len(row.prompt_ids)
        if ids[:start] == row.prompt_ids:
            return list(itertools.compress(ids[start:], taught[start:]))
        # A token lies across the join, and the model would have had to begin a new one.
        tokenizer = self.tokenizer
        prompt = tokenizer.decode(row.prompt_ids, keep_special=True)
        words = tokenizer.as_text(self.following(prompt, first["content"]), is_reply=True)
        return tokenizer.encode(words + tokenizer.end_after(prompt))

    def following(self, prompt: str, reply: str) -> str:
        """The reply without its end token, and without opening a thought that the prompt opened."""
        opening = self.tokenizer.thought_tags[0]
        if prompt.rstrip().endswith(opening) and reply.lstrip().startswith(opening):
            reply = without_opening(reply, opening)
        return self.tokenizer.unended(reply)

    def check_rendering(
        self, row: Row, dialogue: str | Messages, arguments: Arguments, text: str
    ) -> None:
        """It is a fault if `text`, the rendering of `dialogue`, leaves something out."""
        tokenizer = self.tokenizer
        is_plain = isinstance(dialogue, str)
        if is_plain and tokenizer.template and self.keys.chat == "auto":
            row.notes.append("taken as already formatted, so the chat template is not applied")
        for name in sorted(arguments.keys() - {"tools"}):
            if is_plain or name not in tokenizer.template:
                row.notes.append(f"with the argument {name}, which the chat template does not read")

        # Every template spells calls and schemas in its own way, but all keep their names.
        messages = [] if isinstance(dialogue, str) else dialogue
        if not all(survives(name, text) for name in function_names(arguments.get("tools", []))):
            row.faults.append(lost("tools"))
        if not self.writes_calls(messages, arguments):
            row.faults.append(lost("tool_calls"))
        for message in messages:
            if is_only_text(message) and message["content"] in text:  # the usual case
                continue
            thought, words = split_reasoning(message, tokenizer.thought_tags)
            if not survives(words, text):
                row.faults.append(lost(f"message of the role {message['role']}"))
            if is_taught(message) and not survives(thought, text):
                do_without = "To do without, set ignore_columns=[reasoning_content]"
                row.faults.append(f"{lost('reasoning_content')}. {do_without}")

    def writes_calls(self, messages: Messages, arguments: Arguments) -> bool:
        """A tool's name may stand elsewhere in the text, so each call gets one that does not."""
        if not any("tool_calls" in message for message in messages):
            return True
        renamed = copy.deepcopy(messages)
        calls = [call for message in renamed for call in message.get("tool_calls", [])]
        for n, call in enumerate(calls):
            call["function"]["name"] = f"plainloop_call_{n}_"
        text = self.tokenizer.render(renamed, False, arguments)
        return all(name in text for name in function_names(calls))

    def show(self, rows: Sequence[Row], otherwise: str = "the sampled reply") -> None:
        """Print the first training row with its replies, or with `otherwise` if it has none."""
        row = rows[0]
        masks = [row.taught] if row.taught else as_example(row).masks
        replies = list(map(self.marked, row.replies, masks))
        text = self.marked(row.prompt_ids, [False] * len(row.prompt_ids))
        text += "\nis chosen over\n".join(replies) or f"[[{otherwise}]]"
        say(f"the first row ({row.where}) as the model reads it, with the trained part in [[ ]]:")
        say("    " + text.replace("\n", "\n    "))

    def marked(self, ids: Sequence[int], trained: Sequence[int]) -> str:
        """The text of `ids`, special tokens and all, with each trained stretch in [[ ]]."""
        stretches = []
        for is_trained, places in itertools.groupby(range(len(ids)), trained.__getitem__):
            text = self.tokenizer.spell([ids[t] for t in places])
            if len(text) > 3 * SHOWN:
                text = f"{text[:SHOWN]} [{len(text) - 2 * SHOWN} more characters] {text[-SHOWN:]}"
            stretches.append(f"[[{text}]]" if is_trained else text)
        return "".join(stretches)


def lost(part: str) -> str:
    return (
        f"the chat template leaves out its {part}. Name one that can write that, "
        "with chat_template=FILE.jinja or chat_template=MODEL"
    )


def is_empty(turn: Message) -> bool:
    return not (turn["content"].strip() or turn.get("tool_calls") or split_reasoning(turn)[0])


def check_turns(row: Row, turns: Messages) -> None:
    """An empty turn in the loss would teach the model to say nothing."""
    if any(is_taught(turn) and is_empty(turn) for turn in turns):
        fault = "a turn of the assistant's is empty"
        if "tool_calls" in row.ignored:
            fault += ". Take tool_calls out of ignore_columns, and set chat_template=FILE.jinja"
        row.faults.append(fault)


def function_names(entries: list[Any]) -> list[str]:
    return [entry["function"]["name"] for entry in entries]


def survives(piece: str, text: str) -> bool:
    """Templates may trim a message, and some write a tool's result as a JSON string."""
    piece = piece.strip()
    return piece in text or json.dumps(piece, ensure_ascii=False)[1:-1] in text
