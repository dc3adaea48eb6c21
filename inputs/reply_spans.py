"""A finished conversation as text, and which parts of that text are the assistant's.

    <|im_start|>user\\nHi<|im_end|>\\n<|im_start|>assistant\\n[[Hello!<|im_end|>]]\\n

The plain way is to render the messages up to a reply, then with it, and take what was added. That
fails for Qwen3 and R1, whose templates write a turn differently once another one follows it.

So we render the whole conversation, with a mark hidden in each message that the model only reads.
A reply lies between two marks. It starts after whatever the template writes to open a reply, and
runs through the first token at which sampling would stop.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from plainloop.models.tokenizer import (
    MARK,
    Arguments,
    Message,
    Messages,
    Tokenizer,
    split_reasoning,
)

Span = tuple[int, int]  # text[start:end]


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The number of items that both sequences start with."""
    length = min(len(first), len(second))
    if first[:length] == second[:length]:
        return length
    return next(i for i in range(length) if first[i] != second[i])


def opens_thinking(prompt_text: str) -> bool:
    """R1's and Qwen3.5's templates write <think> themselves, so the reply starts inside it."""
    return prompt_text.rstrip().endswith("<think>")


def without_think_tag(reply: str) -> str:
    """The reply as it goes on after a prompt that has written <think> already."""
    before, tag, rest = reply.partition("<think>")
    return rest.lstrip("\n") if tag and not before.strip() else reply


def render_finished(tokenizer: Tokenizer, messages: Messages, arguments: Arguments) -> str:
    """A conversation to train on. Unlike `render`, this keeps the last reply's reasoning.

    R1's template was written for chatting: it takes every assistant message for history, and cuts
    out its reasoning. Trained on that, a model would learn to stop thinking.
    """
    text = tokenizer.render(messages, False, arguments)
    *earlier, last = messages
    thought, said = split_reasoning(last)
    in_content = "</think>" in last["content"]
    if last["role"] != "assistant" or not earlier or not (thought or in_content):
        return text
    opened = tokenizer.render(earlier, True, arguments)
    if (thought or "</think>") in text[shared_length(opened, text) :]:
        return text  # the template kept it

    # Let the template lay out a stand-in, and put the whole reply in its place.
    stand_in = tokenizer.render([*earlier, last | {"content": MARK}], False, arguments)
    before, _, after = stand_in.partition(MARK)
    if opens_thinking(opened):
        reply = last["content"] if in_content else f"{thought}\n</think>\n\n{said}"
        return opened + without_think_tag(reply) + after
    if thought and in_content:
        return before + last["content"] + after
    return text  # this model has no place for reasoning


def with_mark(message: Message) -> Message:
    """The mark goes in the middle, because templates trim and inspect a message's two ends."""
    content = message["content"]
    if message["role"] == "assistant" or not content.strip():
        return message
    middle = len(content.rstrip()) - (len(content.strip()) + 1) // 2
    return message | {"content": content[:middle] + MARK + content[middle:]}


def reply_spans(
    tokenizer: Tokenizer, messages: Messages, arguments: Arguments
) -> tuple[str, list[Span]]:
    """The conversation as text, and where in it each taught reply stands."""
    marked = list(map(with_mark, messages))
    stretches = render_finished(tokenizer, marked, arguments).split(MARK)
    text = "".join(stretches)
    if text != render_finished(tokenizer, messages, arguments):
        raise ValueError("cannot tell where the model's chat template puts the replies")
    # Stretch k is text[bounds[k]:bounds[k + 1]], which is what follows the k-th mark.
    bounds = [0, *itertools.accumulate(map(len, stretches))]
    stops = tokenizer.stop_pattern()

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
        alone = tokenizer.render(marked[: i + 1], False, arguments).split(MARK)[-1]
        return bounds[k] + shared_length(alone, stretches[k])

    spans = []
    end = 0
    for i, message in enumerate(messages):
        if message["role"] != "assistant" or i == 0:  # nothing prompts an opening greeting
            continue
        opened = tokenizer.render(marked[:i], True, arguments).split(MARK)
        k = min(len(opened), len(stretches)) - 1
        start = max(bounds[k] + shared_length(opened[-1], stretches[k]), end)
        end = max(end_of_reply(i, start, k), start)
        if i == len(messages) - 1 and not stops.search(text, start):
            # GLM's template writes nothing after the last reply, but the model must learn to stop.
            text += tokenizer.turn_end
            end = len(text)
        # OpenAI's files leave a reply out with "weight": 0, and ms-swift's with "loss": false.
        if message.get("weight") != 0 and message.get("loss") is not False:
            spans.append((start, end))
    return text, spans


def tokens_inside(tokenizer: Tokenizer, text: str, ids: list[int], spans: list[Span]) -> list[bool]:
    """For each of the text's ids: does its last character lie in one of the spans?"""
    ends = tokenizer.token_ends(text)
    if len(ends) != len(ids):
        ends = tokenizer.token_ends(text, add_special=True)
    inside = [False] * (len(text) + 1)
    for start, end in spans:
        inside[start + 1 : end + 1] = [True] * (end - start)
    return [inside[end] for end in ends]
