"""Rows made ready for a script that samples replies. Skip this file on a first reading."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from models.chat_template import Messages, opens_thinking, without_think_tag
from models.tokenizer import Tokenizer
from tasks.kit.chats import text_or_messages
from tasks.kit.guards import Tally, marked, show_first_row, warn_of_unread_columns
from tasks.kit.layouts import template_columns
from tasks.kit.prompts import encode_row_prompt, prepared, template_arguments
from tasks.kit.row import Row
from tasks.kit.turns import reply_spans


@dataclass
class Problem:
    """A prompt to sample replies to."""

    row: Row  # its columns go to the rewards
    prompt: list[int]
    gold: list[int] | None = None  # a known good reply, with its end token
    level: float = 0  # for a curriculum


def make_problems(
    cfg: Any,
    train_rows: Sequence[Row],
    held_out_rows: Sequence[Row],
    tokenizer: Tokenizer,
    rewards: Any,
    gold: bool = False,  # read each training row's `completion`
    levels: bool = False,  # read each training row's `level`
    also_read: Collection[str] = (),  # other columns that the caller reads
) -> tuple[list[Problem], list[Problem]]:
    """(training problems, held-out problems). Only mode=train gets any of the first kind."""
    read = {"level", *also_read}  # accuracy is reported by level, with or without a curriculum
    if gold:
        read.add("completion")
    warn_of_unread_columns(cfg, [*train_rows, *held_out_rows], rewards, read)
    if cfg.mode != "train":
        return [], encode_problems(held_out_rows, tokenizer, cfg, "held-out")

    train = encode_problems(train_rows, tokenizer, cfg, "training", gold)
    if gold and not any(problem.gold for problem in train):
        raise train_rows[0].error("inject_gold needs a completion column")
    for problem in train:
        if levels and problem.row.first("level"):
            problem.level = problem.row.number("level", problem.row["level"])
    if train:
        show_first_problem(train[0], tokenizer)
    return train, encode_problems(held_out_rows, tokenizer, cfg, "held-out")


def encode_problems(
    rows: Sequence[Row], tokenizer: Tokenizer, cfg: Any, split: str, gold: bool = False
) -> list[Problem]:
    """A prompt that leaves no room for its reply is dropped and counted. It is never cut."""
    context = f"the model's context of {tokenizer.context}"
    tally = Tally(rows, f"{split} rows")
    problems = []
    for row in tally.progress():
        problem = Problem(row, encode_row_prompt(row, tokenizer, cfg, tally))
        if not has_room(row, problem.prompt, tokenizer, cfg, tally):
            continue
        if gold and row.first("completion"):
            problem.gold = tokenizer.encode(gold_text(problem, tokenizer, cfg))
            if len(problem.prompt) + len(problem.gold) > tokenizer.context:
                tally.note(row, f"dropped: prompt and completion do not fit in {context}")
                continue
        problems.append(problem)
    tally.report(kept=len(problems))
    return problems


def has_room(row: Row, prompt: list[int], tokenizer: Tokenizer, cfg: Any, tally: Tally) -> bool:
    if len(prompt) + cfg.max_new_tokens <= tokenizer.context:
        return True
    cap = f"max_new_tokens={cfg.max_new_tokens}"
    context = f"the model's context of {tokenizer.context}"
    tally.note(row, f"dropped: the prompt and {cap} do not fit in {context}")
    return False


def rows_with_room(rows: Sequence[Row], tokenizer: Tokenizer, cfg: Any, split: str) -> list[Row]:
    """The rows that `encode_problems` keeps."""
    problems = encode_problems(rows, tokenizer, cfg, split)
    if problems and split == "training":
        show_first_problem(problems[0], tokenizer)
    return [problem.row for problem in problems]


def check_questions(
    cfg: Any,
    splits: list[list[Row]],  # training, held-out and test rows
    tokenizer: Tokenizer,
    rewards: Any,
    longest_prompt: Callable[[Row], list[int]],
) -> list[list[Row]]:
    """For reinforce.py, whose prompts are built as it goes: the rows that are sure to fit."""
    warn_of_unread_columns(cfg, [row for rows in splits for row in rows], rewards, ["kind"])
    room = tokenizer.context - cfg.token_budget - cfg.max_new_tokens
    context = f"the context of {tokenizer.context}"
    too_long = f"dropped: prompt, token_budget and max_new_tokens exceed {context}"

    kept: list[list[Row]] = []
    for name, rows in zip(("training", "held-out", "test"), splits, strict=True):
        if name == "training" and cfg.mode != "train":
            rows = []
        tally = Tally(rows, f"{name} rows")
        kept.append([])
        for row in tally.progress():
            ids = longest_prompt(row)
            if len(ids) > room:
                tally.note(row, too_long)
                continue
            row.thinking = opens_thinking(tokenizer.decode(ids, keep_special=True))
            for column in template_columns(row):
                tally.note(row, f"with {column} unused: reinforce.py writes its own prompts")
            kept[-1].append(row)
        tally.report(kept=len(kept[-1]))
    return kept


def gold_text(problem: Problem, tokenizer: Tokenizer, cfg: Any = None) -> str:
    """The row's own completion as the model would have had to write it, with its end token."""
    reply = text_or_messages(problem.row, "completion")
    prompt = problem.row["prompt"] if cfg is None else prepared(problem.row, tokenizer, cfg)
    if cfg is not None and tokenizer.template is not None and not isinstance(prompt, str):
        if written := as_the_template_writes(problem.row, prompt, reply, tokenizer, cfg):
            return written

    text = reply if isinstance(reply, str) else reply[-1]["content"]
    prompt_text = tokenizer.decode(problem.prompt, keep_special=True)
    if opens_thinking(prompt_text):
        text = without_think_tag(text)
    end = tokenizer.end_after(prompt_text)
    return text.removesuffix(tokenizer.eos).removesuffix(end) + end


def as_the_template_writes(
    row: Row, prompt: Messages, reply: str | Messages, tokenizer: Tokenizer, cfg: Any
) -> str:
    """The reply with its tool calls and reasoning. "" if the prompt does not lead up to that."""
    arguments = template_arguments(row, cfg)
    try:
        opened = tokenizer.prompt_text(prompt, **arguments)
        text, spans = reply_spans(tokenizer, tokenizer.with_reply(prompt, reply), arguments)
    except ValueError as error:
        raise row.error(str(error)) from None
    ends = [end for _, end in spans if end > len(opened)]
    return text[len(opened) : ends[0]] if ends and text.startswith(opened) else ""


def gold_ids(problem: Problem, tokenizer: Tokenizer) -> list[int]:
    """The ids of the row's own completion, which must fit after its prompt."""
    ids = tokenizer.encode(gold_text(problem, tokenizer))
    if len(problem.prompt) + len(ids) > tokenizer.context:
        raise problem.row.error(
            f"prompt and completion do not fit in the model's context of {tokenizer.context}"
        )
    return ids


def show_first_problem(problem: Problem, tokenizer: Tokenizer) -> None:
    gold = problem.gold or []
    trained = [False] * len(problem.prompt) + [True] * len(gold)
    text = marked(tokenizer, problem.prompt + gold, trained)
    show_first_row(problem.row, text if gold else text + "[[the sampled reply]]")


def show_first_question(row: Row, tokenizer: Tokenizer, ids: list[int]) -> None:
    """For reinforce.py: the prompt of an answer that no step has led up to."""
    text = tokenizer.decode(ids, keep_special=True)
    show_first_row(row, text + "[[nothing: the LM is frozen]]")
