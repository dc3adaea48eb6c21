"""Does a reply give the gold answer? The built-in rewards, and the matching that they share.

Training finds any wrong reply that scores, and then gives it again and again. So these score 0:

    <think>It may be 36             the thinking never ended, so there is no answer yet
    The answer is 35 or 36          a hedge
    The answer is 36\\sqrt{2}        36 is only a part of what it says

`matches` knows numbers, option letters and exact words, in time linear in the reply's length.
It knows no algebra: `math_answer` leaves that to the math-verify package. No text is ever run.
"""

import contextlib
import math
import re
from collections.abc import Callable, Collection, Sequence
from fractions import Fraction
from typing import Any

from plainloop.inputs.row import Row
from plainloop.models.messages import UserError, printable, require, warn

# --------------------------------------------------------------------------------------------------
# The rewards. Each gives None, "not scored", for a row that has no gold.


def answer(
    texts: list[str], answer: list[Any], rows: Sequence[Row] | None = None
) -> list[float | None]:
    """1 for the right answer."""
    return score_all(matches, texts, answer, rows)


def signed_answer(
    texts: list[str], answer: list[Any], rows: Sequence[Row] | None = None
) -> list[float | None]:
    """+1 for the right answer, -1 for a wrong one."""
    scores = score_all(matches, texts, answer, rows)
    return [-1.0 if score == 0 else score for score in scores]


def answer_and_stop(
    texts: list[str], answer: list[Any], finished: list[bool], rows: Sequence[Row] | None = None
) -> list[float | None]:
    """1 for the right answer in a reply that then ends.

    Stopping alone earns nothing, or silence would pay.
    """
    scores = score_all(matches, texts, answer, rows)
    for i, ended in enumerate(finished):
        if scores[i] is not None and not ended:
            scores[i] = 0.0
    return scores


def math_answer(
    texts: list[str], answer: list[Any], rows: Sequence[Row] | None = None
) -> list[float | None]:
    """1 for the right answer in any equal form, such as \\sqrt{8} for 2\\sqrt{2}."""
    return score_all(matches_in_any_form, texts, answer, rows)


BUILT_IN: dict[str, Callable[..., Any]] = {
    "answer": answer,
    "signed_answer": signed_answer,
    "answer_and_stop": answer_and_stop,
    "math_answer": math_answer,
}


def score_all(
    is_right: Callable[[str, Any], bool],
    texts: list[str],
    golds: list[Any],
    rows: Sequence[Row] | None,
) -> list[float | None]:
    scores: list[float | None] = []
    for i, (text, gold) in enumerate(zip(texts, golds, strict=True)):
        row = rows[i] if rows else None
        opening, closing = getattr(row, "thought_tags", Row.thought_tags)  # the model's own
        text = text.replace(opening, "<think>").replace(closing, "</think>")
        # Some chat templates end the prompt with <think>, so the reply starts inside the block.
        if getattr(row, "thinking", False):
            text = "<think>" + text
        scores.append(None if gold in (None, "") else float(is_right(text, gold)))
    return scores


# --------------------------------------------------------------------------------------------------
# Finding the answer in a text

NUMBER = re.compile(
    r"""
    (?: (?<![\w)]) (-) )?                   # a minus, unless it subtracts, as in 7-5
    [$€£]?
    (?<![\d.])
    ( \d{1,3} (?:,\d{3}){1,9} (?!\d)        # the whole part: 1,234
      | \d+                                 # or 1234
      | (?=\.\d) )                          # or nothing, as in .5
    ( \.\d+ )?                              # decimals
    ( e[-+]?\d\d? (?!\d) )?                 # an exponent
    (?: [ ]?/[ ]? (\d+ (?:\.\d+)?) )?       # a denominator
    """,
    re.VERBOSE,
)
MARKER = re.compile(r"####|<answer>|\banswer(?: is\b:?|\**:)", re.IGNORECASE)
BOX = re.compile(r"\\(?:boxed|fbox) ?\{")
SCALES = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
LONGEST_ANSWER = 1000  # characters


def after_thinking(text: str) -> str:
    """The reply proper. It is empty if a think block is still open."""
    reply = text.rpartition("</think>")[2]
    return "" if "<think>" in reply else reply


def last_boxed(text: str) -> str | None:
    """What the last \\boxed{} holds. None if there is none, or if it is never closed."""
    boxes = list(BOX.finditer(text))
    if not boxes:
        return None
    inside = text[boxes[-1].end() :]
    depth = 1
    for brace in re.finditer(r"[{}]", inside):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return inside[: brace.start()]
    return None


def stated(text: str) -> str | None:
    """What a text marks as its answer: a box, or the line after ####, <answer> or "answer is"."""
    boxed = last_boxed(text)
    if boxed is not None:
        # In "\boxed{3} or \boxed{4}" the answer is both, so that it can be seen to be a hedge.
        before = text[: list(BOX.finditer(text))[-1].start()]
        if re.search(r"\}\W*(\\text\{ ?)?or\W*$", before[-30:]) and (other := last_boxed(before)):
            return f"{other} or {boxed}"
        return boxed

    text = text.rstrip()
    found = None
    for marker in MARKER.finditer(text):
        rest = text[marker.end() : marker.end() + LONGEST_ANSWER].split("</answer>")[0]
        line, _, later_lines = rest.strip().partition("\n")
        # With more lines to come, #### may be a Markdown heading, and "Answer:" on a line of its
        # own may be the title of the working. We believe those only before a bare number.
        may_be_title = marker[0] == "####" or rest[:3].lstrip("* ").startswith("\n")
        if may_be_title and later_lines and not NUMBER.fullmatch(tidy(line).removesuffix(".")):
            continue
        found = line
    return found


def gold_answer(gold: Any) -> str:
    """The answer itself, out of a gold that may be a whole worked solution or have a unit."""
    text = str(gold).strip()
    last_line = re.search(r"(?:\n|[.!?\d] +)A: ?(.+)$", text)
    text = stated(text) or (last_line[1] if last_line else text)
    # A unit is set apart, as in "11 (pears)" or "48\text{ cm}". "12 Angry Men" is no number.
    with_unit = re.fullmatch(r"([-\d.,/$\\]+) ?(\([a-z ]{2,}\)|\\text\{[a-z ]+\}(\^2|\^3)?)", text)
    if with_unit and not re.search(r"illion|thousand|hundred|dozen|\b[ap]m\b", with_unit[2]):
        return with_unit[1]
    return text


def tidy(text: str) -> str:
    """Take off the LaTeX and Markdown that do not change a value."""
    text = text.replace("\u2212", "-").replace("\\ ", " ").replace("{,}", ",")
    text = re.sub(r"\\[dt]frac", r"\\frac", text)
    text = re.sub(r"\\(?:text|textbf|mathrm)\{([^{}]{0,200})\}", r"\1", text)
    text = re.sub(r"\^\{?\\circ\}?|\\[,!$%()]|\\left|\\right|\*\*|\$", "", text)
    for word, power in SCALES.items():  # 5 million is 5e6, and so is not 5
        text = re.sub(rf"(?<=\d) +{word}\b", f"e{power}", text, flags=re.IGNORECASE)

    # \frac{2}{7} and \frac 27 become 2/7. A space keeps the 3 of 3\frac{1}{2} out of the fraction.
    text = re.sub(r"(?<=\d)\\frac", r" \\frac", text)
    argument = r" ?(?:\{(-?\d{1,30})\}|(\d))"
    text = re.sub(r"\\frac" + argument + argument, r"\1\2/\3\4", text)

    def improper(mixed: re.Match[str]) -> str:  # 3 1/2 becomes 7/2
        whole, above, below = map(int, mixed.groups())
        return f"{whole * below + above}/{below}" if above < below else mixed[0]

    return re.sub(r"(?<![\w.,/^])(\d{1,30}) (\d{1,30})/(\d{1,30})\b", improper, text).strip()


def value(match: re.Match[str]) -> Fraction | None:
    """The exact value of a match of NUMBER. None if it is absurdly long or divides by zero."""
    sign, whole, decimals, exponent, below = match.groups("")
    if len(match[0]) > 200 or Fraction(below or 1) == 0:
        return None
    whole = whole.replace(",", "") or "0"
    return Fraction(sign + whole + decimals + exponent) / Fraction(below or 1)


# --------------------------------------------------------------------------------------------------
# Comparing it with the gold


def matches(text: str, gold: Any) -> bool:
    """The gold's own form says whether to look for a number, an option letter or words."""
    if isinstance(gold, list):  # any one of several
        return any(matches(text, one) for one in gold)
    gold = tidy(gold_answer(gold)).removesuffix(".")
    reply = after_thinking(text)
    marked = stated(reply)
    said = tidy(reply if marked is None else marked)

    number = as_number(gold)
    if number is not None:
        if last_boxed(reply) is not None:
            return number == boxed_number(said)
        return number == number_in_prose(said, is_marked=marked is not None)
    if letter := re.fullmatch(r"\(?([A-J])\)?", gold):
        return letter[1] == chosen_letter(said, is_marked=marked is not None)
    return said != "" and bare_words(said) == bare_words(gold)


def as_number(gold: str) -> Fraction | None:
    number = NUMBER.fullmatch(gold.removesuffix("%"))
    if number is None or re.match(r"0\d", gold):  # 007 is a name, not seven
        return None
    return value(number)


def bare_words(text: str) -> str:
    return "".join(text.casefold().split()).strip(".!\"'") or text


def boxed_number(said: str) -> Fraction | None:
    """A box must end on a number and perhaps its unit. 2\\pi and 2x are not 2."""
    result = said.rpartition("=")[2].strip()
    number = NUMBER.match(result)
    if number is None or not re.fullmatch(r"%?( +[A-Za-z .]+)?", result[number.end() :]):
        return None
    numbers = list(NUMBER.finditer(said))
    return None if is_hedged(said, numbers, numbers[-1], value) else value(number)


# What stands just before or just after a number that is denied, or is only a part of a formula, a
# time or a ratio.
OPERATOR = r"\^|√|\\(times|cdot|div|pm|ln|log)"
FORMULA_BEFORE = re.compile(
    rf"([\d)] [-+*×÷] |({OPERATOR}|sqrt|frac)[ {{(]?|\}}\{{|[\w)]/|\d:|\b(not|isn't) )$"
)
FORMULA_AFTER = re.compile(
    rf" ?[-+*×÷/] ?([\d(\\]|[xyz]\b)|[xyz]\b|:(?!00)\d| ?({OPERATOR}|π|\\(sqrt|pi|frac))"
)


def number_in_prose(said: str, is_marked: bool) -> Fraction | None:
    """The last number, unless a marked answer leads with one: "7, since", "3 + 4 = 7, since"."""
    if is_marked:
        said = re.split(r"\.\s", said)[0]
    numbers = list(NUMBER.finditer(said))
    if not numbers:
        return None
    picked = numbers[-1]
    if is_marked:
        first_clause = re.split(r"[,;]\s", said)[0]
        result = first_clause.rpartition("=")[2].lstrip()
        result_start = len(first_clause) - len(result)
        picked = next((number for number in numbers if number.start() == result_start), picked)

    before = said[: picked.start()][-20:]
    if FORMULA_BEFORE.search(before) or FORMULA_AFTER.match(said, picked.end()):
        return None
    return None if is_hedged(said, numbers, picked, value) else value(picked)


def chosen_letter(said: str, is_marked: bool) -> str | None:
    """The option that the text opens with, or else the last one that it names."""
    alone = re.match(r"\(?([A-Ja-j])(?:[).:,]|$)", said)
    # "I think" opens with no option, and nor does "A dog" unless it follows "the answer is".
    leading = re.match(r"([A-HJ])\s" if is_marked else r"([B-HJ])\s", said)
    named = list(re.finditer(r"(?:\((?=.\))|\b(?:[Oo]ption|[Cc]hoice|is) )([A-J])\b", said))
    found = alone or leading or (named[-1] if named else None)
    if found is None:
        return None
    letters = list(re.finditer(r"\b[A-J]\b" if found[1].isupper() else r"\b[a-j]\b", said))
    picked = next(letter for letter in letters if letter.start() == found.start(1))
    return None if is_hedged(said, letters, picked, lambda letter: letter[0]) else found[1].upper()


NEARBY_OR = re.compile(r"[^.\d]{0,15}\bor\b[^.\d]{0,15}", re.IGNORECASE)


def is_hedged(
    said: str,
    candidates: list[re.Match[str]],  # all the numbers in `said`, or all its option letters
    picked: re.Match[str],
    meaning: Callable[[re.Match[str]], Any],
) -> bool:
    """Is another answer offered beside the picked one? "0.5 or 1/2" is one answer, said twice."""
    rivals = [other for other in candidates if meaning(other) != meaning(picked)]
    for rival in rivals:
        start = min(rival.end(), picked.end())
        end = max(rival.start(), picked.start())
        if NEARBY_OR.fullmatch(said, start, end):
            return True
    # A bare list, such as "10, 11 and 12", is a hedge too.
    the_rest = picked.re.sub("", said)
    return bool(rivals) and re.fullmatch(r"([\s,;/&().]|and)*", the_rest) is not None


# --------------------------------------------------------------------------------------------------
# Equal forms, by math-verify

IN_DOLLARS = re.compile(r"\$+([^$]+)\$+")
OR = re.compile(r"\bor\b", re.IGNORECASE)


def matches_in_any_form(text: str, gold: Any) -> bool:
    """We pick out the one formula that the reply offers, and math-verify compares it.

    Left to search a whole reply, math-verify would also find answers in hedges and in thinking.
    """
    math_verify = require("math_verify", "math", "math_answer")
    if isinstance(gold, list):
        return any(matches_in_any_form(text, one) for one in gold)
    if matches(text, gold):
        return True
    gold = gold_answer(gold)
    if re.fullmatch(r"[A-Za-z .'-]{3,}|\(?[A-J]\)?", tidy(gold)):  # as algebra, "cat" equals "act"
        return False
    has_several = re.search(r",|\bor\b|\band\b|\\pm|\\cup", gold) and not as_number(tidy(gold))
    formula = offered_formula(after_thinking(text), allow_or=bool(has_several))
    # math-verify prints a formula that takes it too long, so it gets no control characters.
    if not formula or len(formula) > LONGEST_ANSWER or printable(formula) != formula:
        return False

    def parse(latex: str) -> Any:
        # Words between the values of one answer become commas, which math-verify reads as a set.
        latex = re.sub(r",? *(\\text\{ *(or|and) *\}|\b(or|and)\b)", ",", latex)
        latex = re.sub(r"(?<!\\)\$", "", latex)
        for word, power in SCALES.items():  # it would drop the word, as it drops a unit
            in_words = rf"(?i)\\text\{{ *{word} *\}}|\b{word}\b"
            latex = re.sub(in_words, rf"\\times 10^{{{power}}}", latex)
        latex = re.sub(r"^(-?\d\.\d+)[eE]([-+]?\d+)$", r"\1 \\times 10^{\2}", latex)  # no Euler's e
        return math_verify.parse(f"\\boxed{{{latex}}}", [math_verify.LatexExtractionConfig()])

    # It rounds to six places, which would make all tiny numbers equal. So round further down.
    golds = parse(gold)
    places = 6
    with contextlib.suppress(TypeError, ValueError, IndexError, OverflowError):  # it is no number
        places -= min(math.floor(math.log10(abs(float(golds[0])))) + 1, 0)
    precision = {"float_rounding": places, "numeric_precision": max(places, 15)}
    return bool(math_verify.verify(golds, parse(formula), **precision))


def offered_formula(reply: str, allow_or: bool) -> str | None:
    """The box; or the first formula of a marked answer; or the formula that the reply ends on."""
    marked = stated(reply)
    text = reply[-LONGEST_ANSWER:] if marked is None else marked
    sentences = re.split(r"\.\s", text.strip())
    sentence = sentences[-1] if marked is None else sentences[0]
    if last_boxed(reply) is not None:
        sentence = text
    if OR.search(sentence) and not allow_or:
        return None

    sentence = re.sub(r"(?<!\\)\\[][()]", "$", sentence)  # \( \) and \[ \] are dollars too
    sentence = re.sub(r"\$(,|,? or|,? and) \$", ", ", sentence)  # "$1$ and $2$" is one formula
    formulas = list(IN_DOLLARS.finditer(sentence))
    if not formulas:
        return sentence.removesuffix(".")
    if marked is None:
        formula, passed_over = formulas[-1], sentence[formulas[-1].end() :]
    else:
        formula, passed_over = formulas[0], sentence[: formulas[0].start()]
    return None if re.search(r"\d", passed_over) else formula[1]


# --------------------------------------------------------------------------------------------------
# Before training


def check_golds(rows: Sequence[Row], functions: Collection[Any], most: float) -> None:
    """Tell of rows that no reply would get right. Over a share of `most` is refused."""
    used = [function for function in BUILT_IN.values() if function in functions]
    if not used:
        return
    if math_answer in used:
        require("math_verify", "math", "math_answer")
    by_fault: dict[str, list[Row]] = {}
    for row in rows:
        if row.first("answer") and (fault := gold_fault(row["answer"], math_answer in used)):
            by_fault.setdefault(fault, []).append(row)
    for fault, faulty in by_fault.items():
        example = f"{faulty[0].where}: {str(faulty[0]['answer'])[:60]!r}"
        message = f"{len(faulty)} of {len(rows)} answers {fault}. The first is at {example}"
        if len(faulty) > most * len(rows) and fault != MUST_BE_SPELLED:
            raise UserError(f"{message}. To train on them even so, raise max_dropped")
        warn(message)


MUST_BE_SPELLED = (
    "are formulas or have leading zeros, so a reply must spell them exactly; "
    "rewards={math_answer: 1} accepts any equal form"
)


def gold_fault(gold: Any, knows_algebra: bool) -> str | None:
    """Why a right reply would not match this gold, as the end of a sentence. None if it would."""
    if isinstance(gold, list):
        faults = [gold_fault(one, knows_algebra) for one in gold]
        return faults[0] if faults and all(faults) else None
    if isinstance(gold, dict):
        return "are mappings, which no reply can match; name the field with answer_column"
    text = tidy(gold_answer(gold))
    if as_number(text.removesuffix(".")) is not None:
        return None
    if len(re.findall(r"(?<![\\\w])[^\W\d]{2,}", text)) > 8 or text.count("\n") > 1:
        return (
            "are long texts with no marked result, which a reply must repeat word for word; "
            "end them with #### and the result, or name other `rewards`"
        )
    if not text or not matches(f"<answer>{text}</answer>", gold):
        return "can be matched by no reply, not even by a copy of them"
    if not knows_algebra and re.search(r"[\\^=]|^0\d+$", text):
        return MUST_BE_SPELLED
    return None
