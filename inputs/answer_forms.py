"""Is an answer equal to the gold one, however each is written?

`is_equal` knows numbers, option letters and exact words, in time linear in the text's length.
It knows no algebra: `is_equivalent` leaves that to the math-verify package. No text is ever run.
tasks/answers.py decides which part of a reply is its answer.
"""

import contextlib
import math
import re
from fractions import Fraction

from plainloop.models.messages import printable, require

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
SCALES = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
OPTION = re.compile(r"\(?([A-J])\)?")
LONGEST_FORMULA = 1000  # characters


def is_equal(said: str, gold: str) -> bool:
    """The gold's own form says whether to compare numbers, option letters or words."""
    said = tidy(said).removesuffix(".")
    gold = tidy(gold).removesuffix(".")
    number = as_number(gold)
    if number is not None:
        return number == number_with_unit(said)
    if option := OPTION.fullmatch(gold):
        return option[1] == option_letter(said)
    return said != "" and bare_words(said) == bare_words(gold)


def tidy(text: str) -> str:
    """Take off the LaTeX and Markdown that do not change a value."""
    text = text.replace("\u2212", "-").replace("\\ ", " ").replace("{,}", ",")
    text = re.sub(r"\\[dt]frac", r"\\frac", text)
    text = re.sub(r"\\(?:text|textbf|mathrm)\{([^{}]{0,200})\}", r"\1", text)
    text = re.sub(r"\^\{?\\circ\}?|°|\\[,!$%()\[\]]|\\left|\\right|\*\*|\$", "", text)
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


def value(number: re.Match[str]) -> Fraction | None:
    """The exact value of a match of NUMBER. None if it is absurdly long or divides by zero."""
    sign, whole, decimals, exponent, below = number.groups("")
    if len(number[0]) > 200 or Fraction(below or 1) == 0:
        return None
    whole = whole.replace(",", "") or "0"
    return Fraction(sign + whole + decimals + exponent) / Fraction(below or 1)


def as_number(text: str) -> Fraction | None:
    """The value of a tidied text that is a number and nothing else. 007 is a name, not seven."""
    number = NUMBER.fullmatch(text.removesuffix(".").removesuffix("%"))
    if number is None or re.match(r"0\d", text):
        return None
    return value(number)


def number_with_unit(text: str) -> Fraction | None:
    """A number may have one word after it, its unit. "18 eggs" is 18; 2x and "2 or 3" are not 2."""
    number = NUMBER.match(text)
    if number is None:
        return None
    rest = text[number.end() :]
    return value(number) if re.fullmatch(r" ?%?| +[A-Za-z]+", rest) else None


def last_number_in(text: str) -> Fraction | None:
    numbers = list(NUMBER.finditer(tidy(text)))
    return value(numbers[-1]) if numbers else None


def option_letter(text: str) -> str | None:
    """B, for "B", "(b)" or "B) Paris". What follows the letter may not name another one."""
    label = re.match(r"\(?([A-Ja-j])(?:\)|[.:]\s|$)", text)
    if label is None or re.search(r"\b[A-J]\b|\b[a-j]\)", text[label.end() :]):
        return None
    return label[1].upper()


def bare_words(text: str) -> str:
    """Without case, spaces, or the quotes and punctuation around it."""
    return "".join(text.casefold().split()).strip(".!\"'") or text


def is_equivalent(said: str, gold: str) -> bool:
    """Equal as mathematics, such as \\sqrt{8} and 2\\sqrt{2}."""
    math_verify = require("math_verify", "math", "math_answer")
    if is_equal(said, gold):
        return True
    is_words = re.fullmatch(r"[A-Za-z .'-]{3,}", tidy(gold))  # as algebra, "cat" would equal "act"
    if is_words or OPTION.fullmatch(tidy(gold)):
        return False
    # math-verify prints a formula that takes it too long, so it gets no control characters.
    if not said or len(said) > LONGEST_FORMULA or printable(said) != said:
        return False
    if said.count("{") != said.count("}"):  # it was cut off, or would close our box early
        return False

    # It drops any \text{} after a number as a unit, even "or more". A unit here is one word.
    said = re.sub(r"\\(?:text\w*|mathrm|mbox)\{( *\w+ +\w[^{}]*)\}", r" \1", said)
    as_latex = [math_verify.LatexExtractionConfig()]
    parsed_gold = math_verify.parse(one_formula(gold), as_latex)
    parsed_said = math_verify.parse(one_formula(said), as_latex)

    # It rounds to six places, which would make all tiny numbers equal. So round further down.
    places = 6
    with contextlib.suppress(TypeError, ValueError, IndexError, OverflowError):  # it is no number
        magnitude = math.floor(math.log10(abs(float(parsed_gold[0]))))
        places -= min(magnitude + 1, 0)
    precision = {"float_rounding": places, "numeric_precision": max(places, 15)}
    return bool(math_verify.verify(parsed_gold, parsed_said, **precision))


def one_formula(latex: str) -> str:
    """The text in a box, so that math-verify reads all of it, and does not search it."""
    latex = re.sub(r"(?<!\\)(\$|\\[][()])", "", latex).strip().removesuffix(".")
    # Words between the values of one answer become commas, which math-verify reads as a set.
    latex = re.sub(r",? *(\\text\{ *(or|and) *\}|\b(or|and)\b)", ",", latex)
    for word, power in SCALES.items():  # it would drop the word, as it drops a unit
        in_words = rf"(?i)\\text\{{ *{word} *\}}|\b{word}\b"
        latex = re.sub(in_words, rf"\\times 10^{{{power}}}", latex)
    latex = re.sub(r"^(-?\d\.\d+)[eE]([-+]?\d+)$", r"\1 \\times 10^{\2}", latex)  # no Euler's e
    return f"\\boxed{{{latex}}}"
