"""Answer matching, and the rewards built on it. Text is only ever searched, in time linear in its length."""

import re
from fractions import Fraction
from typing import Any

# 1,234.5 or .5 or 1e3, perhaps over a denominator. A minus counts as a sign unless it follows a digit, as in 7-5.
NUMBER = re.compile(
    r"(?:(?<![\w)])(-))?[$€£]?(?<![\d.])(\d{1,3}(?:,\d{3}){1,9}(?!\d)|\d+|(?=\.\d))(\.\d+)?(e[-+]?\d\d?(?!\d))?"
    r"(?: ?/ ?(\d+))?"
)
MARKER = re.compile(r"####|<answer>|\banswer(?: is\b:?|\**:)", re.IGNORECASE)


def last_boxed(text: str) -> str | None:
    start, depth = text.rfind("\\boxed{"), 0
    for brace in re.finditer(r"[{}]", text[start:]) if start >= 0 else ():
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return text[start + len("\\boxed{") : start + brace.start()]
    return None


def stated(text: str) -> str | None:
    """What the text itself marks as its answer: a \\boxed{}, or the line after ####, <answer> or "answer is"."""
    if (boxed := last_boxed(text)) is not None:
        return boxed
    text, found = text.rstrip(), None
    for marker in MARKER.finditer(text):
        line, more, _ = (
            text[marker.end() : marker.end() + 1000].split("</answer>")[0].strip().partition("\n")
        )
        # With more lines to come, #### may be a Markdown heading, and "Answer:" the title of the working.
        heading = marker[0] == "####" or text[marker.end() : marker.end() + 3].lstrip(
            "* "
        ).startswith("\n")
        if not (more and heading) or NUMBER.fullmatch(tidy(line).removesuffix(".")):
            found = line
    return found


def tidy(text: str) -> str:
    """Take off the LaTeX and Markdown that do not change a value."""
    text = re.sub(
        r"\\[dt]?frac\{(-?\d{1,30})\}\{(\d{1,30})\}", r"\1/\2", text.replace("\u2212", "-")
    )
    text = re.sub(r"\\[dt]?frac(\d)(\d)", r"\1/\2", text).replace("\\ ", " ")
    text = re.sub(r"\\(?:text|textbf|mathrm)\{([^{}]{0,200})\}", r"\1", text.replace("{,}", ","))
    return (
        re.sub(r"\^\{?\\circ\}?|\\[,!$%()]|\\left|\\right|\*\*|\$", "", text)
        .replace("\\dfrac", "\\frac")
        .strip()
    )


def value(match: re.Match[str]) -> Fraction | None:
    sign, whole, decimals, exponent, below = match.groups("")
    if len(match[0]) > 200 or (below and not int(below)):
        return None
    return Fraction(sign + (whole.replace(",", "") or "0") + decimals + exponent) / int(below or 1)


def matches(text: str, gold: Any) -> bool:
    """Does a reply give the gold answer? The gold's own form says whether it is a number, a letter or words."""
    if isinstance(gold, list):  # any one of several
        return any(matches(text, one) for one in gold)
    gold = tidy(stated(str(gold)) or str(gold)).removesuffix(".")
    text = text.rpartition("</think>")[2]
    marked = stated(text)
    said = tidy(text if marked is None else marked)

    number = NUMBER.fullmatch(gold.removesuffix("%"))
    if (
        number and not re.match(r"0\d", gold) and value(number) is not None
    ):  # 007 is a name, not seven
        if last_boxed(text) is not None:  # a number and perhaps its unit: 2\pi and 2x are not 2
            found = NUMBER.match(said := said.rpartition("=")[2].strip())
            return bool(
                found
                and re.fullmatch(r"%?( +[A-Za-z .]+)?", said[found.end() :])
                and value(found) == value(number)
            )
        if (
            marked is not None
        ):  # "7, since ..." and "3 + 4 = 7, since ..." lead with it; other sentences end on it
            said = re.split(r"\.\s", said)[0]
            clause = re.split(r"[,;]\s", said)[0].rpartition("=")[2].strip()
            said = found[0] if (found := NUMBER.match(clause)) else said
        numbers = list(NUMBER.finditer(said))
        return bool(numbers) and value(numbers[-1]) == value(number)
    if letter := re.fullmatch(r"\(?([A-J])\)?", gold):
        alone = re.match(r"\(?([A-Ja-j])(?:[).:,]|$)", said)
        named = re.findall(r"\(([A-J])\)|\b(?:[Oo]ption|[Cc]hoice|is) ([A-J])\b", said)
        lead = re.match(
            r"([B-HJ])\s" if marked is None else r"([A-HJ])\s", said
        )  # not "A dog" or "I think"
        picked = (
            alone[1].upper()
            if alone
            else lead[1]
            if lead
            else "".join(named[-1])
            if named
            else None
        )
        return picked == letter[1]
    said, gold = ("".join(words.casefold().split()).strip(".!\"'") for words in (said, gold))
    return said == gold


def answer(texts: list[str], answer: list[Any]) -> list[float | None]:
    """1 for the right answer."""
    return [
        None if gold in (None, "") else float(matches(text, gold))
        for text, gold in zip(texts, answer, strict=True)
    ]


def signed_answer(texts: list[str], answer: list[Any]) -> list[float | None]:
    """+1 for the right answer, -1 for a wrong one."""
    return [
        None if gold in (None, "") else 2.0 * matches(text, gold) - 1
        for text, gold in zip(texts, answer, strict=True)
    ]


def answer_and_stop(
    texts: list[str], answer: list[Any], finished: list[bool]
) -> list[float | None]:
    """1 for the right answer in a reply that then ends. Stopping alone earns nothing, or silence would pay."""
    rows = zip(texts, answer, finished, strict=True)
    return [
        None if gold in (None, "") else float(ended and matches(text, gold))
        for text, gold, ended in rows
    ]
