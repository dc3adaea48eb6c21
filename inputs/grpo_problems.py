"""Rows made ready for a script that samples replies: each with its prompt as token ids."""

from collections.abc import Sequence
from dataclasses import dataclass

from plainloop.inputs.chat_formats import as_messages, text_or_messages
from plainloop.inputs.encoding import Dropped, Encoder, show_first_row
from plainloop.inputs.reply_spans import without_think_tag
from plainloop.inputs.row import Row


@dataclass
class Problem:
    """A prompt to sample replies to."""

    row: Row  # its columns go to the rewards
    prompt: list[int]
    gold: list[int] | None = None  # a known good reply, with its end token
    level: float = 0  # for a curriculum


def make_problems(
    encoder: Encoder,
    rows: Sequence[Row],
    split: str,
    gold: bool = False,  # read each row's `completion`
    levels: bool = False,  # read each row's `level`
) -> list[Problem]:
    """A prompt that leaves no room for its reply is dropped and counted."""

    def encode(row: Row) -> Problem:
        problem = Problem(row, encoder.prompt(row, encoder.cfg.max_new_tokens))
        if levels and row.first("level"):
            problem.level = row.number("level", row["level"])
        if gold and row.first("completion"):
            problem.gold = encoder.tokenizer.encode(gold_text(encoder, row))
            if len(problem.prompt + problem.gold) > encoder.tokenizer.context:
                raise Dropped(f"prompt and completion do not fit in {encoder.context}")
        return problem

    problems = encoder.each(rows, f"{split} rows", encode)
    if gold and not any(problem.gold for problem in problems):
        raise rows[0].error("inject_gold needs a completion column")
    if split == "training":
        first = problems[0]
        shown = encoder.with_reply(first.prompt, first.gold or [])
        show_first_row(first.row, shown if first.gold else shown + "[[the sampled reply]]")
    return problems


def gold_text(encoder: Encoder, row: Row) -> str:
    """The row's own completion as the model would have had to write it, with its end token."""
    tokenizer = encoder.tokenizer
    reply = text_or_messages(row, "completion")
    prompt = encoder.prepared(row)
    opened = tokenizer.prompt_text(prompt, encoder.arguments(row))
    if tokenizer.template and isinstance(
        prompt, list
    ):  # it knows how to write tool calls and reasoning
        text, spans = encoder.dialogue(row, reply)
        ends = [end for _, end in spans if end > len(opened)]
        if ends and text.startswith(opened):
            return text[len(opened) : ends[0]]

    text = as_messages(reply)[-1]["content"]
    text = without_think_tag(text) if row.thinking else text
    end = tokenizer.end_after(opened)
    return text.removesuffix(tokenizer.eos).removesuffix(end) + end
