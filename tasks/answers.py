"""The built-in rewards: does a reply give the gold answer?

A policy finds any wrong reply that scores, and then repeats it. So `answer` pays only an answer
that is stated, and `stated_answers` is the whole of that rule. With a gold of 36:

                                    answer    last_number
    So it is \\boxed{36}.               1          1
    4 * 9 = 36                         1          1
    She has 36 left.                   0          1
    The answer is less than 36         0          1
    <think>The answer is 36            0          0      the thinking never ended

inputs/answer_forms.py decides whether two answers are equal, such as 1/2 and 0.5.
"""

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from plainloop.inputs.answer_forms import as_number, is_equal, is_equivalent, last_number_in, tidy
from plainloop.inputs.row import Row
from plainloop.models.messages import UserError, require, warn

# --------------------------------------------------------------------------------------------------
# The rewards. Each gives None, "not scored", for a row that has no gold.


def answer(
    texts: list[str], answer: list[Any], rows: Sequence[Row] | None = None
) -> list[float | None]:
    """1 if the reply states the right answer."""
    return score_all(matches, texts, answer, rows)


def signed_answer(
    texts: list[str], answer: list[Any], rows: Sequence[Row] | None = None
) -> list[float | None]:
    """As `answer`, with -1 in place of 0."""
    scores = score_all(matches, texts, answer, rows)
    return [-1.0 if score == 0 else score for score in scores]


def answer_and_stop(
    texts: list[str], answer: list[Any], finished: list[bool], rows: Sequence[Row] | None = None
) -> list[float | None]:
    """As `answer`, but a reply that was cut off at the length limit earns 0."""
    return zero_if_truncated(score_all(matches, texts, answer, rows), finished)


def math_answer(
    texts: list[str], answer: list[Any], rows: Sequence[Row] | None = None
) -> list[float | None]:
    """As `answer`, but any equal form matches, such as \\sqrt{8} for 2\\sqrt{2}."""
    return score_all(matches_in_any_form, texts, answer, rows)


def last_number(
    texts: list[str], answer: list[Any], rows: Sequence[Row] | None = None
) -> list[float | None]:
    """1 if the reply's last number is the answer, whatever the words around it say."""
    return score_all(matches_last_number, texts, answer, rows)


BUILT_IN: dict[str, Callable[..., Any]] = {
    "answer": answer,
    "signed_answer": signed_answer,
    "answer_and_stop": answer_and_stop,
    "math_answer": math_answer,
    "last_number": last_number,
}


def accuracy_for(rewards: Collection[Any]) -> Callable[..., Any]:
    """The function that is logged as `accuracy` beside these rewards."""
    used = [function for function in BUILT_IN.values() if function in rewards]
    if math_answer in used:
        return math_answer
    return last_number if used == [last_number] else answer


def score_all(
    is_right: Callable[[str, str], bool],
    texts: list[str],
    golds: list[Any],
    rows: Sequence[Row] | None,
) -> list[float | None]:
    scores: list[float | None] = []
    for i, (text, gold) in enumerate(zip(texts, golds, strict=True)):
        if gold in (None, ""):
            scores.append(None)
            continue
        reply = after_thinking(text, rows[i] if rows else None)
        scores.append(float(any(is_right(reply, one) for one in gold_answers(gold))))
    return scores


def zero_if_truncated(scores: list[float | None], finished: list[bool]) -> list[float | None]:
    """Stopping earns nothing by itself, or an empty reply would pay."""
    pairs = zip(scores, finished, strict=True)
    return [score if ended or score is None else 0.0 for score, ended in pairs]


def after_thinking(text: str, row: Row | None) -> str:
    """The reply without its reasoning. It is empty if a think block is still open."""
    opening, closing = getattr(row, "thought_tags", Row.thought_tags)  # the model's own
    text = text.replace(opening, "<think>").replace(closing, "</think>")
    # Some chat templates end the prompt with <think>, so the reply starts inside the block.
    if getattr(row, "thinking", False):
        text = "<think>" + text
    reply = text.rpartition("</think>")[2]
    return "" if "<think>" in reply else reply


def matches(reply: str, gold: str) -> bool:
    return any(is_equal(said, gold) for said in stated_answers(reply))


def matches_in_any_form(reply: str, gold: str) -> bool:
    return any(is_equivalent(said, gold) for said in stated_answers(reply))


def matches_last_number(reply: str, gold: str) -> bool:
    number = as_number(tidy(gold))
    return number is not None and number == last_number_in(reply)


# --------------------------------------------------------------------------------------------------
# What a reply states

BOX = re.compile(r"\\(?:boxed|fbox) ?\{")
MARKER = re.compile(
    r"""
    (?! ^\#{4} [^\na-z]* [a-z] .* \n )      # not a Markdown heading: words, with more lines below
    (?<!\#) \#{4} (?!\#)
    | <answer>
    | \b answer (?: [ ]is\b | \**: )
    """,
    re.VERBOSE | re.IGNORECASE | re.MULTILINE,
)
EQUALS = re.compile(r"(?<![!<>~/=])(?<!\\not)=+")  # not a part of != or <=
SENTENCE_END = re.compile(r"[.!][*$]*(?:\s|$)")
WORD_OR_LIST = re.compile(r"(?<![\\A-Za-z])[A-Za-z]{2}|,(?!\d{3})|;")  # \pi and 1,000 are neither


def stated_answers(reply: str) -> list[str]:
    """The one statement that counts, in each way that it can be read. The rule of `answer`.

    It is the last box; or else what follows the last ####, <answer>, "answer is" or "Answer:"; or
    else what follows the last =; or else the whole reply. All of it is compared with the gold, so
    "less than 7" and "7 or 8" are simply not equal to 7.
    """
    readings = marked_answer(reply)
    if not readings:
        _, after = split_at_equals(reply)
        return [*line_and_sentence(after), reply.strip()]

    # A marked equation, such as x = 7 or 3 + 4 = 7, also states its right side.
    left, right = split_at_equals(readings[-1])
    if right and not WORD_OR_LIST.search(left):
        readings.append(right)
    return readings


def marked_answer(text: str) -> list[str]:
    """What a box or a marker states, with the longest reading first. [] if there is neither."""
    if boxed := last_boxes(text):
        return [", ".join(boxed)]  # \boxed{3} or \boxed{4} states a list, which equals neither
    markers = list(MARKER.finditer(text.rstrip()))
    if not markers:
        return []
    last = markers[-1]
    rest = text[last.end() :].partition("</answer>")[0].lstrip(":* \t\r")
    # What a tag holds is one statement. So is all that is below a marker on a line of its own.
    if last[0].lower() == "<answer>" or rest.startswith("\n"):
        return [rest.strip()]
    return line_and_sentence(rest) or [""]


def last_boxes(text: str) -> list[str]:
    """The different answers that are boxed on the last line that has a box."""
    openings = list(BOX.finditer(text))
    if not openings:
        return []
    line_start = text.rfind("\n", 0, openings[-1].start()) + 1
    text = text[line_start:]

    boxed = []
    start = depth = 0
    for brace in re.finditer(rf"({BOX.pattern})|[{{}}]", text):
        if depth > 0:
            depth += -1 if brace[0] == "}" else 1
            if depth == 0:
                boxed.append(text[start : brace.start()].strip())
        elif brace[1]:
            start = brace.end()
            depth = 1
    return [one for one in dict.fromkeys(boxed) if one]


def split_at_equals(text: str) -> tuple[str, str]:
    """(before, after) the last equals sign. With none, `after` is empty."""
    signs = list(EQUALS.finditer(text))
    if not signs:
        return text, ""
    return text[: signs[-1].start()], text[signs[-1].end() :]


def line_and_sentence(text: str) -> list[str]:
    """The text's first line, and that line's first sentence. "St. Louis" needs the whole line."""
    line = text.strip().partition("\n")[0]
    sentence = SENTENCE_END.split(line, maxsplit=1)[0]
    return [reading for reading in dict.fromkeys([line, sentence]) if reading]


# --------------------------------------------------------------------------------------------------
# The golds


def gold_answers(gold: Any) -> list[str]:
    """The answers that a row accepts. A list accepts any of its entries."""
    if isinstance(gold, list):
        return [one for entry in gold for one in gold_answers(entry)]
    text = str(gold).strip()

    # A worked solution marks its result as a reply does, or ends with "A: 18".
    marked = marked_answer(text)
    if marked and marked[0]:
        text = marked[0]
    elif ending := re.search(r"(?:\n|[.!?\d] +)A: ?(.+)$", text):
        text = ending[1]

    # A unit is set apart, as in "11 (pears)" or "48\text{ cm}". "12 Angry Men" is no number.
    with_unit = re.fullmatch(r"([-\d.,/$\\]+) ?(\([a-z ]{2,}\)|\\text\{[a-z ]+\}(\^2|\^3)?)", text)
    if with_unit and not re.search(r"illion|thousand|hundred|dozen|\b[ap]m\b", with_unit[2]):
        text = with_unit[1]
    return [text]


def check_golds(
    rows: Sequence[Row],
    functions: Collection[Any],
    most: float,
    is_chosen: bool = True,  # were the rewards named, and not left to the default?
) -> None:
    """Warn of rows that no reply would get right. Over a fraction `most` of them is an error."""
    if not any(function in functions for function in BUILT_IN.values()):
        return
    reward = accuracy_for(functions)
    if reward is math_answer:
        require("math_verify", "math", "math_answer")
    by_fault: dict[str, list[Row]] = {}
    for row in rows:
        if row.first("answer") and (fault := gold_fault(row["answer"], reward)):
            by_fault.setdefault(fault, []).append(row)
    for fault, faulty in by_fault.items():
        example = f"{faulty[0].where}: {str(faulty[0]['answer'])[:60]!r}"
        message = f"{len(faulty)} of {len(rows)} answers {fault}. The first is at {example}"
        is_many = len(faulty) > most * len(rows)
        if is_many and fault == FORMULAS and not is_chosen:  # right replies would earn 0
            raise UserError(f"{message}. To ask for the exact spelling, set rewards={{answer: 1}}")
        if is_many and fault not in (FORMULAS, LEADING_ZEROS):
            raise UserError(f"{message}. To train on them even so, raise max_dropped")
        warn(message)


SPELLED = "so a reply must spell them exactly; rewards={math_answer: 1} accepts any equal form"
FORMULAS = f"are formulas, {SPELLED}"
LEADING_ZEROS = f"have leading zeros, {SPELLED}"  # which is right for a code such as 007


def gold_fault(gold: Any, reward: Callable[..., Any]) -> str | None:
    """Why a right reply would not match this gold, as the end of a sentence. None if it would."""
    if isinstance(gold, list):
        faults = [gold_fault(one, reward) for one in gold]
        return faults[0] if faults and all(faults) else None
    if isinstance(gold, dict):
        return "are mappings, which no reply can match; name the field with answer_column"
    [result] = gold_answers(gold)
    text = tidy(result)
    if as_number(text) is not None:
        return None
    if reward is last_number:
        return "are not plain numbers, which last_number needs; rewards={answer: 1} compares text"
    words = re.findall(r"(?<![\\\w])[^\W\d]{2,}", text)
    if len(words) > 8 or text.count("\n") > 1:
        return (
            "are long texts with no marked result, which a reply must repeat word for word; "
            "end them with #### and the result, or name other `rewards`"
        )
    if not is_equal(text, result):
        return "can be matched by no reply, not even by a copy of them"
    if reward is not math_answer and re.search(r"[\\^=]", text):
        return FORMULAS
    if reward is not math_answer and re.fullmatch(r"0\d+", text):
        return LEADING_ZEROS
    return None
