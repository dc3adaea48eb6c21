"""Which replies score, under the built-in matcher and under math-verify."""

import random
import sys

import pytest
from helpers import refusal

from plainloop.inputs.row import Row
from plainloop.tasks import answers, trec
from plainloop.tasks.answers import check_golds, matches, math_answer

# (reply, a gold that it gives, a gold that it does not give)
RIGHT = [
    ("It costs 1,234 dollars", "1234", "1235"),
    ("7 - 12 = -5", "-5", "5"),
    ("12-7", 7, -7),
    ("She pays $18.00.", "2 * 9 = <<2*9=18>>18\n#### 18", "#### 19"),
    ("18.", 18.0, 19),
    ("about 1/2", "0.5", "3/2"),
    (r"so \boxed{\frac{1}{2}} of the 8", "1/2", "8"),
    (r"\boxed{\sqrt{x^{2}}}", r"Thus $\boxed{\sqrt{x^{2}}}$.", "2"),
    (r"\boxed{18 \text{ eggs}}", "18", "19"),
    ("The answer is 42. That took 3 steps.", "42", "3"),
    ("The answer is 3 + 4 = 7", "7", "3"),
    ("The answer is 7, since 9 - 7 = 2", "7", "2"),
    ("#### 1,000\nHope that helps 2 you", "1,000", "1001"),
    ("#### Step 1\n3 * 6\n#### Step 2\nThat makes 18.", "18", "2"),
    ("Answer:\n3+4=7\n7*2=14", "14", "7"),
    ("Answer: She has 3 bags of 6, so 18.", "18", "3"),
    (r"\boxed{90^\circ}", "90", "91"),
    (r"\boxed{\frac12}", "0.5", "12"),
    (r"\boxed{5x}", "5x", "5"),
    ("<think>maybe 5</think>6", "6", "5"),
    ("I would pick (B) here.", "B", "C"),
    ("Answer: C", "(C)", "A"),
    ("The answer is A because of gravity", "A", "B"),
    ("The answer is a planet, option D", "D", "A"),
    ("D. Paris", "D", "A"),
    ("The answer is Paris.", "paris", "Rome"),
    ("Paris", ["Lutetia", "Paris"], ["Lutetia", "Rome"]),
    # Mixed numbers, and other spellings of a fraction or a box.
    (r"\boxed{2\frac{3}{4}}", "2.75", "23/4"),
    (r"\boxed{-1 \tfrac14}", "-1.25", "-3/4"),
    ("It takes 2 1/4 hours", "9/4", "1/4"),
    (r"\boxed{\frac{9}{4}}", r"2\dfrac{1}{4}", r"2\frac{1}{2}"),
    (r"\fbox{31}, in 4 steps", "31", "4"),
    (r"\boxed{3/8}", r"\frac 38", "38"),
    # Golds with more in them than the answer.
    ("There are 14.", "14 (marbles)", "15 (marbles)"),
    (r"\boxed{9}", r"9\text{ cm}^2", r"8\text{ cm}^2"),
    ("#### 35", "Five rows of 7.\n5 * 7 = 35\nA: 35", "Five rows of 7.\nA: 7"),
    ("The answer is 5 million", "5,000,000", "5"),
    (r"\boxed{1.2 \text{ billion}}", "1200 million", "1.2"),
    ("The answer is 1/2.5", "0.4", "0.5"),
    ("The answer is 2.5 Million", "2.5 million", "2.5"),
    ("The answer is 3:00 PM", "3", "4"),
    ("She earns $5/hour", "5", "6"),
    ("The answer is 7, not 8", "7", "8"),
    # An "or" that is no hedge.
    ("The answer is 0.25 or 1/4", "0.25", "4"),
    (r"Either 3 or 4 works, so there are \boxed{2}", "2", "4"),
    ("It is not 3 or 4. It is 5.", "5", "4"),
    ("B. 3 or 4", "B", "C"),
]
# (reply, golds that it mentions but does not give)
WRONG = [
    (r"The answer is $7\sqrt{3}$.", ["7", "3"]),
    (r"So we get $4\pi$", ["4"]),
    (r"That leaves $x^2$.", ["2"]),
    (r"The answer is \frac{x}{2}", ["2"]),
    (r"so $\frac{3}{\pi}$", ["3"]),
    ("The answer is x/2", ["2"]),
    ("The answer is 3/x", ["3"]),
    ("The answer is 3:45", ["3", "45"]),
    ("The answer is not 7", ["7"]),
    ("<answer>8 * 3</answer>", ["8", "3"]),
    ("Answer: 8+3", ["8", "3"]),
    ("The answer is 4x", ["4"]),
    ("<answer>21 or 22 or 23</answer>", ["21", "22", "23"]),
    ("<answer>21, 22, 23</answer>", ["21", "22", "23"]),
    ("The answer is 21, or maybe 22.", ["21", "22"]),
    ("It is either 21 apples or 22 apples.", ["21", "22"]),
    ("The answer is $21$ or $22$.", ["21", "22"]),
    (r"\boxed{21} or \boxed{22}", ["21", "22"]),
    (r"\boxed{21 \text{ or 22}}", ["21", "22"]),
    (r"\boxed{x=21 \text{ or } x=22}", ["21", "22"]),
    (r"\boxed{21, 22}", ["21", "22"]),
    (r"\boxed{\sqrt{2}} \text{ or } \boxed{\sqrt{3}}", [r"\sqrt{2}", r"\sqrt{3}"]),
    (r"The answer is $\sqrt{2}$, $\sqrt{3}$", [r"\sqrt{2}", r"\sqrt{3}"]),
    ("Answer: A or C", ["A", "C"]),
    ("(A) or (C)", ["A", "C"]),
    ("<answer>A, B, C and D</answer>", ["A", "B", "D"]),
    ("<think>So far I have 17", ["17"]),
    (r"<think>a</think>b<think>Perhaps \boxed{17}", ["17"]),
    (r"We had $5$ and now have 7", ["5"]),
    ("12", ["12 Angry Men"]),
    (r"\boxed{act}", ["cat"]),
    ("", ["$", r"\boxed{}", "."]),
]


@pytest.mark.parametrize(("text", "gold", "other"), RIGHT)
def test_a_right_reply_scores(text, gold, other):
    assert matches(text, gold)
    assert not matches(text, other)


@pytest.mark.parametrize(("text", "golds"), WRONG)
def test_a_wrong_reply_does_not(text, golds):
    assert [gold for gold in golds if matches(text, gold)] == []


def test_leading_zeros_are_part_of_a_name():
    assert [matches("007", gold) for gold in ("007", "07")] == [True, False]
    assert not matches("7", "007")


def test_any_number_matches_itself_and_not_the_next():
    draw = random.Random(0)
    forms = ["{}", "{:,}", "It is {:,}.", "\\boxed{{{}}}", "#### {}", "**{}** apples"]
    for _ in range(300):
        n = draw.randint(-(10 ** draw.randint(1, 20)), 10 ** draw.randint(1, 20))
        text = draw.choice(forms).format(n)
        assert matches(text, n) and not matches(text, n + 1), text


def test_the_three_plain_rewards():
    texts, golds = ["4", "4", "5", "4"], ["4", "4", "4", None]
    assert answers.answer(texts, golds) == [1, 1, 0, None]
    assert answers.signed_answer(texts, golds) == [1, 1, -1, None]
    assert answers.answer_and_stop(texts, golds, [True, False, True, False]) == [1, 0, 0, None]


def test_thinking_that_the_prompt_opened_must_end_too():
    row = Row({}, "here")
    row.thinking = True
    texts = ["It may be 17", "Hmm.</think>17"]
    assert answers.answer(texts, ["17", "17"], [row, row]) == [0, 1]


@pytest.mark.slow
def test_math_answer_keeps_the_guards():
    for text, gold, other in RIGHT:
        assert math_answer([text, text], [gold, other]) == [1, 0], text
    for text, golds in WRONG:
        assert not any(math_answer([text] * len(golds), golds)), text


@pytest.mark.slow
def test_math_answer_knows_equal_forms():
    for text, gold, other in [
        (r"\boxed{\sqrt{12}}", r"2\sqrt{3}", r"3\sqrt{2}"),
        (r"The answer is $(x+1)^2$, by squaring.", "x^2+2x+1", "x^2+1"),
        (r"That gives \(\frac{\pi}{2}\).", r"\pi/2", r"\pi"),
        (r"<answer>\frac{1}{\sqrt2}</answer>", r"So $\boxed{\frac{\sqrt{2}}{2}}$.", "2"),
        (r"\boxed{73}", "073", "074"),
        (r"\boxed{3 \text{ or } -2}", "-2, 3", "2, 3"),
        (r"\boxed{(1, \frac12)}", "(1,0.5)", "(0.5,1)"),
        (r"\boxed{[0, \infty)}", r"$[0,\infty)$", r"(0,\infty)"),
    ]:
        assert math_answer([text, text], [gold, other]) == [1, 0], text


def warnings(capsys, golds, function=answers.answer):
    rows = [Row({"answer": gold}, f"line {n}") for n, gold in enumerate(golds, start=1)]
    check_golds(rows, [function], 1)
    return capsys.readouterr().err


def test_golds_that_no_reply_could_match_are_counted_at_the_start(capsys):
    essay = "Add the two numbers, then halve what you get, and you are left with nine."
    assert warnings(capsys, [gold for _, gold, _ in RIGHT if "sqrt" not in str(gold)]) == ""
    shown = warnings(capsys, ["4", essay, essay, {"value": 4}, "$", "073", r"\sqrt2"])
    assert "2 of 7 answers are long texts" in shown and "line 2: 'Add the two" in shown
    assert "1 of 7 answers are mappings" in shown
    assert "1 of 7 answers can be matched by no reply" in shown
    assert "2 of 7 answers are formulas" in shown and "math_answer" in shown
    assert warnings(capsys, [essay], function=len) == ""  # a user's reward may want an essay


def test_math_answer_names_its_extra_at_the_start(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    assert ".[math]" in refusal(check_golds, [], [math_answer], 1)


def test_a_rare_right_answer_pays_one_over_its_share():
    gold = ["place"] * 4
    assert trec.rare_answer([" place", " thing", " thing", " a"], gold) == [4, 0, 0, 0]
    assert trec.rare_answer([" place", " place", " thing", " a"], gold) == [2, 2, 0, 0]
    assert trec.rare_answer([" thing"] * 4, gold) == [0, 0, 0, 0]
