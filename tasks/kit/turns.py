"""Which tokens of a rendered conversation are the assistant's. Skip this file on a first reading.

    <|im_start|>user\\nHi<|im_end|>\\n<|im_start|>assistant\\n[[Hello!<|im_end|>]]\\n

The plain way is to render the messages up to a reply, then with it, and take what was added. That
fails for Qwen3 and R1, whose templates write a turn differently once another one follows it.

So we render the whole conversation, with a mark hidden in each message that the model only reads.
A reply lies between two marks. It starts after whatever the template writes to open a reply, and
runs through the first token at which sampling would stop.
"""

import itertools
import re
from collections.abc import Sequence
from typing import Any

from models.chat_template import Message, Messages
from models.tokenizer import MARK, Tokenizer

Span = tuple[int, int]  # text[start:end]


def shared_length(*sequences: Sequence[Any]) -> int:
    """The number of items that all the sequences start with."""
    first = sequences[0]
    length = min(map(len, sequences))
    for other in sequences[1:]:
        if first[:length] != other[:length]:
            length = next(i for i in range(length) if first[i] != other[i])
    return length


def is_taught(message: Message) -> bool:
    """OpenAI's files leave a reply out with "weight": 0, and ms-swift's with "loss": false."""
    return message.get("weight", 1) != 0 and message.get("loss", True) is not False


def with_mark(message: Message) -> Message:
    """The mark goes in the middle, because templates trim and inspect a message's two ends."""
    content = message["content"]
    if message["role"] == "assistant" or not content.strip():
        return message
    leading_space = len(content) - len(content.lstrip())
    middle = leading_space + len(content.strip()) // 2
    return message | {"content": content[:middle] + MARK + content[middle:]}


def reply_spans(
    tokenizer: Tokenizer, messages: Messages, arguments: dict[str, Any]
) -> tuple[str, list[Span]]:
    """The conversation as text, and where in it each taught reply stands."""
    marked = [with_mark(message) for message in messages]
    stretches = tokenizer.render_finished(marked, **arguments).split(MARK)
    text = "".join(stretches)
    if text != tokenizer.render_finished(messages, **arguments):
        raise ValueError("cannot tell where the model's chat template puts the replies")
    # Stretch k is text[bounds[k]:bounds[k + 1]], which is what follows the k-th mark.
    bounds = [0, *itertools.accumulate(map(len, stretches))]
    stop_tokens = [tokenizer.decode([i], keep_special=True) for i in tokenizer.eos_ids]
    stops = re.compile("|".join(map(re.escape, stop_tokens)))

    def end_of_reply(i: int, start: int, k: int) -> int:
        rest = text[start : bounds[k + 1]]
        quoted = len(stops.findall(messages[i]["content"]))  # these are part of what it says
        if found := list(stops.finditer(rest))[quoted:]:
            return start + found[0].end()
        if i == len(messages) - 1:
            return len(text)
        # gpt-oss closes an earlier reply with a token that does not stop sampling.
        if messages[i + 1]["role"] == "user" and tokenizer.turn_gap in rest:
            return start + rest.index(tokenizer.turn_gap) + len(tokenizer.gap_token)
        # Nothing closes it. It ends where this text parts from one in which it comes last.
        alone = tokenizer.render(marked[: i + 1], False, **arguments).split(MARK)[-1]
        return bounds[k] + shared_length(alone, stretches[k])

    spans = []
    end = 0
    for i, message in enumerate(messages):
        if message["role"] != "assistant" or i == 0:  # nothing prompts an opening greeting
            continue
        opened = tokenizer.render(marked[:i], True, **arguments).split(MARK)
        k = min(len(opened), len(stretches)) - 1
        start = max(bounds[k] + shared_length(opened[-1], stretches[k]), end)
        end = max(end_of_reply(i, start, k), start)
        if i == len(messages) - 1 and not stops.search(text, start):
            # GLM's template writes nothing after the last reply, but the model must learn to stop.
            text += tokenizer.turn_end
            end = len(text)
        if is_taught(message):
            spans.append((start, end))
    return text, spans


def encode_spans(
    tokenizer: Tokenizer, text: str, spans: Sequence[Span], templated: bool
) -> tuple[list[int], list[bool]]:
    """The ids of the whole text, and for each whether it belongs to one of the spans."""
    ids = tokenizer.encode_formatted(text, templated)
    inside = [False] * len(ids)
    characters = 0  # how far we have come in the text,
    tokens = 0  # and in its ids

    def advance(to: int) -> int:
        nonlocal characters, tokens
        piece = tokenizer.encode(text[characters:to])
        if ids[tokens : tokens + len(piece)] == piece:
            tokens += len(piece)
        else:  # the piece splits differently when alone, as when a token lies across its edge
            tokens = tokens_within(tokenizer, ids, tokenizer.encode_formatted(text[:to], templated))
        characters = to
        return tokens

    for start, end in spans:
        first = advance(start)
        last = advance(end)
        inside[first:last] = [True] * (last - first)
    return ids, inside


def tokens_within(tokenizer: Tokenizer, ids: list[int], start_ids: list[int]) -> int:
    """How many of `ids` lie wholly within the text of `start_ids`, which is how theirs starts."""
    shared = shared_length(ids, start_ids)
    rest = tokenizer.decode(start_ids[shared:], keep_special=True)
    count = shared
    while count < len(ids) and rest:
        if not rest.startswith(tokenizer.decode(ids[shared : count + 1], keep_special=True)):
            break
        count += 1
    return count
