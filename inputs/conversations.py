"""A finished conversation as text, cut into pieces that are read and pieces that are taught.

The taught ones make the loss mask:

    <|im_start|>user\\nHi<|im_end|>\\n<|im_start|>assistant\\n[[Hello!<|im_end|>]]\\n

The plain way is to render the messages up to a reply, then with it, and take what was added. That
fails for Qwen3 and R1, whose templates write a turn differently once another one follows it.

So we render the whole conversation, with a mark hidden in each message that the model only reads.
A reply lies between two marks. It starts after whatever the template writes to open a reply, and
runs through the first token at which sampling would stop.
"""

import bisect
import functools
import itertools
import json
from collections.abc import Sequence
from typing import Any

from plainloop.models.chat import (
    REASONING_FIELDS,
    Arguments,
    Message,
    Messages,
    is_only_text,
    said,
    split_reasoning,
    without_opening,
)
from plainloop.models.chat_template import MARK
from plainloop.models.tokenizer import Tokenizer

SLOT = "\ufdd2" * 2  # stands for a message's text. Like the MARK, no real text has it


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The number of items that both sequences start with."""
    length = min(len(first), len(second))
    if first[:length] == second[:length]:
        return length
    return next(i for i in range(length) if first[i] != second[i])


def is_taught(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def with_mark(message: Message) -> Message:
    """The mark goes in the middle, because templates trim and inspect a message's two ends."""
    content = message["content"]
    if message["role"] == "assistant" or not content.strip():
        return message
    middle = len(content.rstrip()) - (len(content.strip()) + 1) // 2
    return message | {"content": content[:middle] + MARK + content[middle:]}


def read_and_taught(tokenizer: Tokenizer, messages: Messages, arguments: Arguments) -> list[str]:
    """[what is read, a taught reply, what is read, ..., whatever follows the last reply]

    `by_marks` finds that with a rendering for each reply. But plain conversations with the same
    roles are laid out alike, so fill in one layout, and see that this gives the true rendering.
    """
    contents = [message["content"] for message in messages]
    words = "".join(contents)
    has_thoughts = any(tag in words for tag in [*tokenizer.thought_tags, "think>"])
    is_plain = all(map(is_only_text, messages)) and "tools" not in arguments
    if is_plain and not has_thoughts:
        roles = tuple(message["role"] for message in messages)
        pieces = []
        for first, *rest in layout(tokenizer, roles, json.dumps(arguments)):
            pieces.append(first + "".join(contents.pop(0) + after for after in rest))
        if tokenizer.renders_as("".join(pieces), messages, arguments):
            return pieces
    return by_marks(tokenizer, messages, arguments)


@functools.lru_cache(maxsize=256)
def layout(tokenizer: Tokenizer, roles: tuple[str, ...], arguments: str) -> list[list[str]]:
    """The pieces of such a conversation, cut where its texts go. [] if one has no place."""
    pieces = by_marks(tokenizer, [said(role, SLOT) for role in roles], json.loads(arguments))
    is_whole = "".join(pieces).count(SLOT) == len(roles)
    return [piece.split(SLOT) for piece in pieces if is_whole]


class Marked:
    """A conversation with its marks, and how its rendering would end after any of its messages.

    Rendering all that comes before each reply would take time that grows with the square of the
    turns. But a template looks only at the last few turns, and at whether a turn is the first of
    its kind. So the others are left out. That is tried on the last reply before it is trusted.
    """

    LATEST = 3  # replies that are always rendered, with all that follows them

    def __init__(self, tokenizer: Tokenizer, messages: Messages, arguments: Arguments) -> None:
        self.render = functools.partial(tokenizer.render, arguments=arguments)
        self.messages = list(map(with_mark, messages))
        self.stretches = self.render(self.messages, False).split(MARK)
        self.has_mark = [MARK in message["content"] for message in self.messages]
        self.marks_before = [0, *itertools.accumulate(self.has_mark)]

        # An exchange runs from where the model begins to speak to where it next does.
        is_reply = [message["role"] == "assistant" for message in messages]
        self.replies = [i for i in range(1, len(messages)) if is_reply[i] and not is_reply[i - 1]]
        first_of_kind: dict[Any, range] = {}
        for begins, ends in itertools.pairwise([0, *self.replies]):
            kind = frozenset((message["role"], *message) for message in messages[begins:ends])
            first_of_kind.setdefault(kind, range(begins, ends))
        self.firsts = [i for exchange in first_of_kind.values() for i in exchange]

        self.leaves_out = False
        has_every_mark = self.marks_before[-1] == len(self.stretches) - 1
        if len(self.replies) > 2 * self.LATEST and has_every_mark:
            endings = [(self.replies[-1], True), (self.replies[-1] + 1, False)]
            in_full = [self.last_stretch(*ending) for ending in endings]
            self.leaves_out = True
            try:
                self.leaves_out = in_full == [self.last_stretch(*ending) for ending in endings]
            except ValueError:  # the template misses something
                self.leaves_out = False

    def rendered(self, count: int) -> Sequence[int]:
        """Which of the first `count` messages the template gets to see."""
        replies = bisect.bisect_left(self.replies, count)
        if not self.leaves_out or replies <= self.LATEST:
            return range(count)
        latest = range(self.replies[replies - self.LATEST], count)
        return [*(i for i in self.firsts if i < latest.start), *latest]

    def first(self, count: int) -> Messages:
        return [self.messages[i] for i in self.rendered(count)]

    def last_stretch(self, count: int, open_reply: bool) -> tuple[int, str]:
        """Render the first `count` messages: (its number of marks, the text after the last)."""
        left_out = self.marks_before[count] - sum(self.has_mark[i] for i in self.rendered(count))
        *earlier, last = self.render(self.first(count), open_reply).split(MARK)
        return len(earlier) + left_out, last


def by_marks(tokenizer: Tokenizer, messages: Messages, arguments: Arguments) -> list[str]:
    marked = Marked(tokenizer, messages, arguments)
    stretches = marked.stretches
    text = "".join(stretches)
    if text != tokenizer.render(messages, False, arguments):  # the marks have changed something
        raise ValueError("cannot tell where the model's chat template puts the replies")
    # Stretch k is text[bounds[k]:bounds[k + 1]], which is what follows the k-th mark.
    bounds = [0, *itertools.accumulate(map(len, stretches))]

    pieces = [""]
    end = 0  # of the reply before
    for i, message in enumerate(messages):
        if message["role"] != "assistant" or i == 0:  # nothing prompts an opening greeting
            continue
        k, opened = marked.last_stretch(i, open_reply=True)
        k = min(k, len(stretches) - 1)
        start = max(bounds[k] + shared_length(opened, stretches[k]), end)
        pieces[-1] += text[end:start]

        reply = text[start : bounds[k + 1]]
        is_last = i == len(messages) - 1
        if stop := tokenizer.stops.search(reply):
            reply = reply[: stop.end()]
        elif not is_last and messages[i + 1]["role"] == "user" and tokenizer.turn_gap in reply:
            # gpt-oss closes an earlier reply with a token that does not stop sampling.
            reply = reply.partition(tokenizer.turn_gap)[0] + tokenizer.gap_token
        elif not is_last:  # nothing closes it. It ends where it parts from the same reply as last
            as_last = marked.last_stretch(i + 1, open_reply=False)[1]
            reply = text[start : bounds[k] + shared_length(as_last, stretches[k])]
        end = start + len(reply)
        if not is_taught(message):
            pieces[-1] += reply
            continue

        # A template is written for chatting, where earlier reasoning is cut out. Trained on that,
        # a model would learn to stop thinking. So write the reply as it was when it was the last.
        has_lost_thought = not keeps_thought(tokenizer, message, reply)
        if has_lost_thought:
            as_last = with_thought(tokenizer, marked.first(i + 1), arguments, opened)
            begins = shared_length(opened, as_last)
            pieces[-1] += as_last[start - bounds[k] : begins]
            reply = as_last[begins:]
        if has_lost_thought or is_last:
            # GLM's template writes nothing after the last reply, but the model must learn to stop.
            stop = tokenizer.stops.search(reply)
            reply = reply[: stop.end()] if stop else reply + tokenizer.turn_end
        pieces += [reply, ""]
    pieces[-1] += text[end:]
    return pieces


def keeps_thought(tokenizer: Tokenizer, message: Message, text: str) -> bool:
    """Is the message's reasoning, if it has any, in this rendering of it?"""
    thought, _ = split_reasoning(message, tokenizer.thought_tags)
    is_closed = "</think>" in text or tokenizer.thought_tags[1] in text
    has_thought = bool(thought) or "</think>" in message["content"]
    return not has_thought or (thought in text and is_closed)


def with_thought(
    tokenizer: Tokenizer, messages: Messages, arguments: Arguments, opened: str
) -> str:
    """The last stretch of a conversation, with the last reply's reasoning in it.

    `opened` is that stretch as the template leaves it for the model to go on from.
    """
    *earlier, last = messages
    text = tokenizer.render(messages, False, arguments).rpartition(MARK)[2]
    thought, words = split_reasoning(last, tokenizer.thought_tags)
    has_it_unclosed = thought and thought in text and thought not in words
    if keeps_thought(tokenizer, last, text) or has_it_unclosed:
        return text

    # R1's template cuts it out even here. Let it lay out a stand-in, and write the reply ourselves.
    opening, closing = tokenizer.thought_tags
    reply = last["content"]
    if words == reply:  # the thought is in a field
        if opening == "<think>" and "</think>" not in tokenizer.template:
            return text  # this model has no place for reasoning
        reply = f"{opening}\n{thought}\n{closing}\n\n{words}"
    stand_in = {key: last[key] for key in last.keys() - REASONING_FIELDS} | {"content": MARK}
    *_, before, after = tokenizer.render([*earlier, stand_in], False, arguments).split(MARK)
    if opened.rstrip().endswith(opening):
        return opened + without_opening(reply, opening) + after
    return before + reply + after
