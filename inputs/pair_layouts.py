"""Preference datasets as they are published, each brought to one of these forms:

pair          prompt, chosen, rejected, and perhaps weight
responses     prompt, responses, and perhaps scores: a pool to make pairs from
prompt        prompt alone: the model samples the pool
labelled      for kto.py: prompt, completion, a label that is true if it is good, perhaps weight
"""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from plainloop.inputs.chat_messages import as_messages, reply_in, text_or_messages
from plainloop.inputs.column_layouts import (
    BAD,
    DIALOGUE_COLUMNS,
    GOOD,
    JUDGED_COLUMNS,
    QUESTION_COLUMNS,
    VERDICT_COLUMNS,
    Columns,
    Form,
    Layout,
    check_named,
    ends_with_reply,
    not_blank,
    prompt_layout,
    prompt_sources,
    question_column,
    read_prompt,
    verdict_in,
    with_system,
)
from plainloop.inputs.column_templates import look_up
from plainloop.inputs.conversations import shared_length
from plainloop.inputs.row import Row, column_name
from plainloop.models.chat import Messages

TRL = ("chosen", "rejected")
OPENAI = ("preferred_output", "non_preferred_output")
SWIFT = ("rejected_response", "rejected_messages")
SCORE_COLUMNS = ("scores", "rewards", "score", "reward")
LISTS_OF_REPLIES = ("responses", "completions")
# hh-rlhf's rows are two whole transcripts: "\n\nHuman: ...\n\nAssistant: ...".
HUMAN = "\n\nHuman:"
ASSISTANT = "\n\nAssistant:"

Sides = tuple[Any, Any]  # chosen and rejected, each as text or messages


def preference_layout(columns: Columns) -> Layout:
    """For lm_dpo.py and reward_model.py."""
    if is_rated(columns):
        return rated_layout(columns)
    if has_pairs(columns):
        return pair_layout(columns)
    lists_outputs = columns.first("output") and columns.mostly(has_output_list)
    if lists_outputs and not columns.is_spoken_for("answer"):
        raise columns.error(
            "output is a list",
            "If it is a better and a worse reply, save them as chosen and rejected. "
            "If it lists right answers, set answer_column=output",
        )
    scores = columns.first(*SCORE_COLUMNS)
    replies = columns.first(*LISTS_OF_REPLIES, "response")
    if scores and not replies:
        replies = columns.first_named("response", "completion")
    return responses_layout(columns, replies, scores) if replies else prompt_layout(columns)


def kto_layout(columns: Columns) -> Layout:
    """kto.py reads all those, and single replies with a label."""
    if is_rated(columns):
        return rated_layout(columns)
    if has_pairs(columns):
        return pair_layout(columns)
    label = columns.first(*VERDICT_COLUMNS)
    if label and not columns.is_spoken_for("answer"):
        return labelled_layout(columns, label)
    can_be_scored = columns.first_named(*SCORE_COLUMNS, "answer")
    if columns.first("completion", "response") and not can_be_scored:
        raise columns.error("label is missing", "It must say whether each reply is good or bad")
    return preference_layout(columns)


def has_pairs(columns: Columns) -> bool:
    return bool(columns.first(*TRL, *OPENAI, *SWIFT))


def is_rated(columns: Columns) -> bool:
    """Does score_column apply? A run that sets it can still be evaluated on a file of pairs."""
    path = columns.keys.score_column
    if not path or not columns.keys.needs_reply:
        return False
    return columns.has_start_of(path) or not has_pairs(columns)


def has_output_list(row: Row) -> bool:
    return isinstance(row.text_or_list("output"), list)


def read_weight(row: Row, is_weighted: bool) -> float | None:
    if not is_weighted:
        if row.first("weight"):
            raise row.unusable("weight is given here, but not in the file's other rows")
        return None
    weight = row.number("weight", row.get("weight"))
    if weight < 0:
        raise row.unusable("weight must not be negative", str(weight))
    return weight


# --------------------------------------------------------------------------------------------------
# Pairs


def pair_layout(columns: Columns) -> Layout:
    good, bad, read_sides = side_columns(columns)
    question = columns.first_named(*QUESTION_COLUMNS)
    if not columns.first(question):
        question = columns.first("input") or question
    is_weighted = bool(columns.first("weight"))

    def convert(row: Row) -> Form:
        chosen, rejected = read_sides(row, good, bad)
        asked = read_prompt(row, question)
        form = split_pair(row, asked, chosen, rejected, is_implicit=not question)
        return form | {"weight": read_weight(row, is_weighted)}

    sources = prompt_sources(question or good)
    sources |= {"chosen": [good], "rejected": [bad], "weight": ["weight"]}
    return Layout("pair", sources, convert, also_reads=["chosen_ids", "rejected_ids"])


def side_columns(columns: Columns) -> tuple[str, str, Callable[[Row, str, str], Sides]]:
    """(the column of the better side, that of the worse, the function that reads them)"""
    is_trls = bool(columns.first(*TRL))
    if not is_trls and (worse := columns.first(*SWIFT)):
        if better := columns.first("response", "output"):
            return better, worse, plain_sides
        if better := columns.first(*DIALOGUE_COLUMNS):
            return better, worse, swift_sides
        raise columns.error(f"{worse} has no better side", "Add response or messages")

    good, bad = TRL if is_trls else OPENAI
    for side in (good, bad):
        if not columns.first_named(side):
            raise columns.error(f"{side} is missing", f"A pair needs {good} and {bad}")
    return good, bad, plain_sides if is_trls else openai_sides


def plain_sides(row: Row, good: str, bad: str) -> Sides:
    if "chosen_ids" in row:  # from a run's pairs.jsonl, whose text must stay as it was scored
        return text_or_messages(row, good), text_or_messages(row, bad)
    return reply_in(row, good), reply_in(row, bad)


def openai_sides(row: Row, good: str, bad: str) -> Sides:
    """OpenAI keeps the prompt's messages and its tools together, in `input`."""
    given = row.decoded("input")
    if isinstance(given, dict):
        row.put(input=given.get("messages"), tools=given.get("tools") or row.get("tools"))
    return plain_sides(row, good, bad)


def swift_sides(row: Row, good: str, bad: str) -> Sides:
    """ms-swift's row is a good dialogue, with a worse dialogue or a worse ending beside it."""
    dialogue, worse = plain_sides(row, good, bad)
    dialogue = as_messages(dialogue)
    if bad == "rejected_messages":
        return dialogue, worse
    # The ending stands for all that follows the user's last message.
    asked = max((i + 1 for i, turn in enumerate(dialogue) if turn["role"] == "user"), default=0)
    return dialogue, dialogue[:asked] + as_messages(worse, "assistant")


def split_pair(row: Row, asked: Any, chosen: Any, rejected: Any, is_implicit: bool) -> Form:
    """Each side may be a reply alone, or may begin with the prompt."""
    prompt = asked
    are_texts = isinstance(chosen, str) and isinstance(rejected, str)
    is_transcript = isinstance(chosen, str) and chosen.startswith(HUMAN)
    if isinstance(chosen, list) and isinstance(rejected, list):
        prompt, chosen, rejected = split_dialogues(asked, chosen, rejected)
        if chosen[-1]["role"] != "assistant" or rejected[-1]["role"] != "assistant":
            raise row.unusable("chosen and rejected must end with a message of the assistant's")
    elif are_texts and (is_transcript or is_implicit):
        prompt = implicit_prompt(chosen, rejected)
        chosen = chosen.removeprefix(prompt)
        rejected = rejected.removeprefix(prompt)
        if prompt and not prompt.endswith(ASSISTANT):
            row.notes.append("with no prompt column, so the start that both share is the prompt")

    if any(as_messages(side, "assistant")[0]["role"] != "assistant" for side in (chosen, rejected)):
        row.faults.append(
            "chosen and rejected do not answer the same prompt: after the start that they share, "
            "each must go on with a message of the assistant's"
        )
    if row.filled and asked and as_messages(asked)[-1] not in as_messages(prompt):
        row.faults.append("chosen and rejected bring their own prompt, so set prompt_template=")
    if not is_transcript:  # a transcript stays text, and the encoder puts the system text before it
        prompt = with_system(row, prompt)
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def split_dialogues(
    prompt: str | Messages, chosen: Messages, rejected: Messages
) -> tuple[Messages, Messages, Messages]:
    """The two sides may be replies alone, or whole dialogues whose shared start is the prompt."""
    shared = shared_length(chosen[:-1], rejected[:-1])
    before = as_messages(prompt) if prompt else []
    opener = chosen[0]["role"]
    if shared and opener == "system":
        before = []  # whole dialogues, whose start a prompt column only repeats
    elif shared and opener != "assistant":
        before = [turn for turn in before if turn["role"] == "system"]  # it may still add that
    return before + chosen[:shared], chosen[shared:], rejected[shared:]


def implicit_prompt(chosen: str, rejected: str) -> str:
    """The prompt of two whole texts. It is less than all they share: replies often start alike."""
    shared = os.path.commonprefix([chosen, rejected])
    if ASSISTANT in shared:
        return shared[: shared.rindex(ASSISTANT) + len(ASSISTANT)]
    last_break = max(shared.rfind(" "), shared.rfind("\n"), 0)
    return shared[:last_break]


# --------------------------------------------------------------------------------------------------
# Replies with scores, or with a label


def rated_layout(columns: Columns) -> Layout:
    """Replies with their scores in the column that score_column names."""
    path = columns.keys.score_column
    check_named(columns, path, "score_column")
    replies = columns.first(*LISTS_OF_REPLIES, *JUDGED_COLUMNS, "answer", *DIALOGUE_COLUMNS)
    if not replies:
        problem = "score_column rates replies, but there is no response, completion or output"
        raise columns.error(problem, "answer_column can name the column that has them")
    layout = responses_layout(columns, replies, column_name(path))

    def convert(row: Row) -> Form:
        row[column_name(path)] = look_up(row, path, "score_column")
        return layout.convert(row)

    return replace(layout, convert=convert)


def responses_layout(columns: Columns, replies: str, scores: str) -> Layout:
    """Two lists, or one reply with its score. With no column of scores, `rewards` gives them."""
    prompts = prompt_layout(columns)
    read = listed_responses if replies in LISTS_OF_REPLIES else one_response

    def convert(row: Row) -> Form:
        if replies in DIALOGUE_COLUMNS:  # reading the prompt takes the reply off the end
            return prompts.convert(row) | one_response(row, "completion", scores)
        return read(row, replies, scores) | prompts.convert(row)

    return replace(
        prompts,
        form="responses",
        sources=prompts.sources | {"responses": [replies], "scores": [scores]},
        convert=convert,
    )


def listed_responses(row: Row, replies: str, scores: str) -> Form:
    texts = row.decoded(replies)
    if not texts or not isinstance(texts, list) or not all(isinstance(t, str) for t in texts):
        raise row.unusable(f"{replies} must be a list of texts")
    if not scores:
        return {"responses": texts, "scores": None}
    values = row.decoded(scores)
    if not isinstance(values, list) or len(values) != len(texts):
        raise row.unusable(f"{scores} must list a number for each of {replies}")
    return {"responses": texts, "scores": [row.number(scores, value) for value in values]}


def one_response(row: Row, replies: str, scores: str) -> Form:
    text = row.get(replies) or ""
    if not isinstance(text, str):
        raise row.unusable(f"{replies} must be text")
    if scores and not text.strip():
        row.faults.append(f"the reply is empty: {replies} has no text")
    values = [row.number(scores, row.get(scores))] if scores else None
    return {"responses": [text], "scores": values}


def labelled_layout(columns: Columns, label: str) -> Layout:
    question = question_column(columns)
    reply = columns.first(*JUDGED_COLUMNS)
    is_in_dialogue = question in DIALOGUE_COLUMNS and reply != "completion"
    if is_in_dialogue and (not reply or columns.mostly(lambda r: ends_with_reply(r, question))):
        reply = question
    if not reply:
        problem = f"there is a {label}, but no {' or '.join(JUDGED_COLUMNS)} for it to judge"
        raise columns.error(problem, f"If it is the prompt's answer, set answer_column={label}")
    is_weighted = bool(columns.first("weight"))

    def convert(row: Row) -> Form:
        verdict = verdict_in(row, label)
        if verdict not in GOOD + BAD:
            reason = f"{label} is neither good ({', '.join(GOOD)}) nor bad ({', '.join(BAD)})"
            raise row.unusable(reason, repr(row.get(label)))
        completion = "" if reply == question else reply_in(row, reply)
        prompt = not_blank(row, question, read_prompt(row, question))
        if reply == question:  # read_prompt has taken it off the conversation's end
            completion = text_or_messages(row, "completion")
        weight = read_weight(row, is_weighted)
        return {
            "prompt": prompt,
            "completion": completion,
            "label": verdict in GOOD,
            "weight": weight,
        }

    sources = prompt_sources(question) | {"reply": [reply], "label": [label], "weight": ["weight"]}
    return Layout("labelled", sources, convert)
