"""Which replies score, under the built-in matcher and under math-verify."""

import random
import re
import sys

import pytest
from helpers import ROOT, data_of, refusal

from plainloop.inputs.rewards import Rewards
from plainloop.inputs.row import Row
from plainloop.models.sampler import Completion
from plainloop.plumbing.config import RunConfig
from plainloop.plumbing.plugins import load_task
from plainloop.tasks import answers, trec
from plainloop.tasks.answers import check_golds, last_number, math_answer

# (reply, a gold that it states, a gold that it does not)
RIGHT = [
    # Boxed.
    (r"so \boxed{\frac{1}{2}} of the 8", "1/2", "8"),
    (r"\boxed{\sqrt{x^{2}}}", r"Thus $\boxed{\sqrt{x^{2}}}$.", "2"),
    (r"\fbox{31}, in 4 steps", "31", "4"),
    (r"Either 3 or 4 works, so there are \boxed{2}", "2", "4"),
    ("\\boxed{3}\nNo, that was a slip.\n\\boxed{4}", "4", "3"),
    (r"It goes in \boxed{}: \boxed{4}, yes, \boxed{4}", "4", "3"),
    (r"\boxed{x = 5}", "5", "6"),
    (r"\boxed{y = 2x}", "y=2x", "z=3x"),
    (r"\boxed{5} The answer is 6", "5", "6"),
    # After a marker.
    ("#### 1,000\nHope that helps 2 you", "1,000", "1001"),
    ("Nine twos. #### 18", "2 * 9 = <<2*9=18>>18\n#### 18", "#### 19"),
    ("<answer>\n12\n</answer> for 3 of them", "12", "3"),
    ("<answer>The answer is 12</answer>", "12", "3"),
    ("The answer is 42. Check: 42 / 2 = 21", "42", "21"),
    ("**The answer is 42!** That took 3 steps.", "42", "3"),
    ("The answer is 5. No: the answer is 6.", "6", "5"),
    ("The answer is 3 + 4 = 7", "7", "3"),
    ("**Final Answer:** 18", "18", "19"),
    ("Answer:\n3+4=7\n7*2=14", "14", "7"),
    ("The answer is St. Louis.", "st. louis", "Louis"),
    # After the last equals sign.
    ("7 - 12 = -5", "-5", "5"),
    ("First 3 + 4 = 7. Then she has $7 * 2 = 14$. That took 2 steps.", "14", "7"),
    ("#### Step 1\n3 * 6 = 18", "18", "1"),
    ("\\[\n3 + 4 = 7\n\\]", "7", "4"),
    # The whole reply.
    (" 18.\n", 18.0, 19),
    ("<think>The answer is 5</think>6", "6", "5"),
    ("Paris", ["Lutetia", "Paris"], ["Lutetia", "Rome"]),
    # Ways to write a number.
    ("1,234 dollars", "1234", "1235"),
    ("$18.00", "18", "1800"),
    (r"\boxed{18 \text{ eggs}}", "18", "19"),
    (r"\boxed{90^\circ}", "90", "91"),
    (r"\boxed{\frac12}", "0.5", "12"),
    (r"\boxed{5x}", "5x", "5"),
    (r"\boxed{2\frac{3}{4}}", "2.75", "23/4"),
    (r"\boxed{-1 \tfrac14}", "-1.25", "-3/4"),
    ("2 1/4 hours", "9/4", "1/4"),
    (r"\boxed{\frac{9}{4}}", r"2\dfrac{1}{4}", r"2\frac{1}{2}"),
    (r"\boxed{3/8}", r"\frac 38", "38"),
    ("The answer is 5 million", "5,000,000", "5"),
    (r"\boxed{1.2 \text{ billion}}", "1200 million", "1.2"),
    ("The answer is 1/2.5", "0.4", "0.5"),
    ("The answer is 2.5 Million", "2.5 million", "2.5"),
    # Options.
    ("Answer: C", "(C)", "A"),
    ("The answer is (b) Paris", "B", "A"),
    ("D. Paris", "D", "A"),
    ("B. 3 or 4", "B", "C"),
    # Golds with more in them than the answer.
    ("14", "14 (marbles)", "15 (marbles)"),
    (r"\boxed{9}", r"9\text{ cm}^2", r"8\text{ cm}^2"),
    ("#### 35", "Five rows of 7.\n5 * 7 = 35\nA: 35", "Five rows of 7.\nA: 7"),
]
# (reply, golds that it mentions but does not state)
WRONG = [
    # It is only mentioned.
    ("She has 7 apples.", ["7"]),
    ("I would pick (B) here.", ["B"]),
    ("The capital is Paris", ["Paris"]),
    ("1. Add them up", ["1"]),
    ("#### 1. Add them up\nThen halve it.", ["1"]),
    ("Answer:\n1. Add them up\n2. Halve it", ["1", "2"]),
    ("The answer is a planet", ["A"]),
    ("12", ["12 Angry Men"]),
    # It is denied, or only a bound.
    ("It cannot be 7", ["7"]),
    ("The answer is not 7", ["7"]),
    ("The answer isn't 7", ["7"]),
    ("The answer is less than 7", ["7"]),
    ("The answer is 7 or more", ["7"]),
    (r"\boxed{7 \text{ or more}}", ["7"]),
    ("The answer is 7? No.", ["7"]),
    ("x != 7", ["7"]),
    ("x <= 7", ["7"]),
    ("x >= 7", ["7"]),
    (r"x \not= 7", ["7"]),
    # It is a part of a formula.
    (r"The answer is $7\sqrt{3}$.", ["7", "3"]),
    (r"The answer is \frac{x}{2}", ["2"]),
    (r"\boxed{4 \pi}", ["4"]),
    ("The answer is 3/x", ["3"]),
    ("The answer is 3:45", ["3", "45"]),
    ("<answer>8 * 3</answer>", ["8", "3"]),
    ("12-7", ["7", "-7", "12"]),
    ("The answer is 4x", ["4"]),
    # Several answers are offered.
    ("21 22", ["21", "22"]),
    ("21\n22", ["21", "22"]),
    ("<answer>21\n22</answer>", ["21", "22"]),
    ("<answer>21 or 22 or 23</answer>", ["21", "22", "23"]),
    ("<answer>21, 22, 23</answer>", ["21", "22", "23"]),
    ("The answer is 21, or maybe 22.", ["21", "22"]),
    ("The answer is 21 apples or 22 apples.", ["21", "22"]),
    ("The answer is $21$ or $22$.", ["21", "22"]),
    ("The answer is 21" + " " * 2000 + "or 22", ["21", "22"]),
    ("The answer is 7, since 9 - 7 = 2", ["7", "2"]),
    (r"\boxed{21} or \boxed{22}", ["21", "22"]),
    (r"\boxed{21}, failing that \boxed{22}", ["21", "22"]),
    (r"\boxed{21 \text{ or 22}}", ["21", "22"]),
    (r"\boxed{x=21 \text{ or } x=22}", ["21", "22"]),
    (r"\boxed{x=21, x=22}", ["21", "22"]),
    (r"\boxed{\sqrt{2}} \text{ or } \boxed{\sqrt{3}}", [r"\sqrt{2}", r"\sqrt{3}"]),
    (r"The answer is $\sqrt{2}$, $\sqrt{3}$", [r"\sqrt{2}", r"\sqrt{3}"]),
    ("Answer: A or C", ["A", "C"]),
    ("(A) or (C)", ["A", "C"]),
    ("(a) or (c)", ["A", "C"]),
    ("<answer>A, B, C and D</answer>", ["A", "B", "D"]),
    # It is unfinished.
    ("<think>The answer is 17", ["17"]),
    (r"<think>a</think>b<think>Perhaps \boxed{17}", ["17"]),
    (r"\boxed{17", ["17"]),
    ("3 + 4 = 7. The answer is", ["7"]),
    (r"\boxed{act}", ["cat"]),
    ("", ["$", r"\boxed{}", "."]),
]


def pays(text, gold, reward=answers.answer):
    return reward([text], [gold]) == [1]


@pytest.mark.parametrize(("text", "gold", "other"), RIGHT)
def test_a_stated_answer_is_paid(text, gold, other):
    assert pays(text, gold)
    assert not pays(text, other)


@pytest.mark.parametrize(("text", "golds"), WRONG, ids=lambda value: str(value)[:50])
def test_all_else_is_not(text, golds):
    assert [gold for gold in golds if pays(text, gold)] == []


def test_no_reply_is_paid_for_two_numbers():
    """However a policy joins its guesses, it has made at most one."""
    draw = random.Random(0)
    forms = ["{}", r"\boxed{{{}}}", "#### {}", "<answer>{}</answer>", "The answer is {}", "x = {}"]
    joints = [" ", ", ", ". ", "\n", " or ", " = ", "! "]
    paid = []
    for _ in range(1000):
        text = "".join(draw.choice(forms).format(n) + draw.choice(joints) for n in (3, 4, 5))
        paid.append(sum(answers.answer([text] * 3, [3, 4, 5])))
    assert set(paid) == {0, 1}


def test_the_table_in_the_docs():
    page = (ROOT / "docs/rewards.md").read_text()
    table = re.findall(r"^\| (`.*) \| ([01]) \| ([01]) \|$", page, re.MULTILINE)
    assert table
    for cell, strict, lenient in table:
        for text in re.findall(r"`(.*?)`", cell):
            assert answers.answer([text], ["7"]) == [int(strict)], text
            assert last_number([text], ["7"]) == [int(lenient)], text


@pytest.mark.parametrize(
    ("text", "gold", "other"),
    [
        ("It costs 1,234 dollars", "1234", "234"),
        ("She pays $18.00.", "2 * 9 = <<2*9=18>>18\n#### 18", "#### 19"),
        ("It cannot be 7", "7", "8"),
        (r"\boxed{6} or 7", "7", "6"),
        ("12-7", 7, -7),
        ("It falls to -7", -7, 7),
        (r"about \frac{1}{2}", ["3", "0.5"], ["2", "1"]),
        ("6<think>maybe 5</think> 4", "4", "5"),
    ],
)
def test_last_number_reads_no_words(text, gold, other):
    assert last_number([text, text], [gold, other]) == [1, 0]


def test_last_number_needs_a_number_on_both_sides():
    assert last_number(["Paris", "none", "4"], ["Paris", "4", None]) == [0, 0, None]


def scored(weights, task=None, text="It is 7.", finished=True):
    rows = [Row({"prompt": "3+4?", "answer": "7"}, "here")]
    rewards = Rewards(RunConfig(rewards=weights), task, data_of(rows), rows)
    return rewards.score_text(rows, [Completion([], [], [], text, finished)])[0]


def test_accuracy_is_the_match_that_is_rewarded():
    assert scored({"answer": 1})["accuracy"] == 0
    assert scored({"last_number": 1})["accuracy"] == 1
    both = scored({"answer": 1, "last_number": 0.25})
    assert (both["reward"], both["accuracy"]) == (0.25, 0)


def test_the_sums_task_pays_a_sentence_and_half_for_one_that_is_cut_off():
    task = load_task("sums")
    assert scored({}, task)["reward"] == 1
    assert scored({}, task, "It is 8.")["reward"] == 0
    cut_off = scored({}, task, finished=False)
    assert (cut_off["reward"], cut_off["accuracy"]) == (0.5, 1)


def test_leading_zeros_are_part_of_a_name():
    assert [pays("007", gold) for gold in ("007", "07")] == [True, False]
    assert not pays("7", "007")


@pytest.mark.parametrize("reward", [answers.answer, last_number])
def test_any_number_matches_itself_and_not_the_next(reward):
    draw = random.Random(0)
    forms = ["{}", "{:,}", "The answer is {:,}.", "\\boxed{{{}}}", "#### {}", "**{}** apples"]
    for _ in range(300):
        n = draw.randint(-(10 ** draw.randint(1, 20)), 10 ** draw.randint(1, 20))
        text = draw.choice(forms).format(n)
        assert pays(text, n, reward) and not pays(text, n + 1, reward), text


def test_the_three_plain_rewards():
    texts, golds = ["4", "4", "5", "4"], ["4", "4", "4", None]
    assert answers.answer(texts, golds) == [1, 1, 0, None]
    assert answers.signed_answer(texts, golds) == [1, 1, -1, None]
    assert answers.answer_and_stop(texts, golds, [True, False, True, False]) == [1, 0, 0, None]


def test_thinking_that_the_prompt_opened_must_end_too():
    row = Row({}, "here")
    row.thinking = True
    texts = ["The answer is 17", "Hmm.</think>17"]
    assert answers.answer(texts, ["17", "17"], [row, row]) == [0, 1]


@pytest.mark.slow
def test_math_answer_follows_the_same_rule():
    for text, gold, other in RIGHT:
        assert math_answer([text, text], [gold, other]) == [1, 0], text
    for text, golds in WRONG:
        assert not any(math_answer([text] * len(golds), golds)), text


@pytest.mark.slow
def test_math_answer_knows_equal_forms():
    for text, gold, other in [
        (r"\boxed{\sqrt{12}}", r"2\sqrt{3}", r"3\sqrt{2}"),
        (r"The answer is $(x+1)^2$. That is by squaring.", "x^2+2x+1", "x^2+1"),
        (r"That gives \(x = \frac{\pi}{2}\).", r"\pi/2", r"\pi"),
        (r"<answer>\frac{1}{\sqrt2}</answer>", r"So $\boxed{\frac{\sqrt{2}}{2}}$.", "2"),
        (r"\boxed{73}", "073", "074"),
        (r"\boxed{3 \text{ or } -2}", "-2, 3", "2, 3"),
        (r"\boxed{3} and \boxed{-2}", "-2, 3", "-2"),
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
    plain = [gold for _, gold, _ in RIGHT if not re.search("sqrt|y=", str(gold))]
    assert warnings(capsys, plain) == ""
    shown = warnings(capsys, ["4", essay, essay, {"value": 4}, "$", "073", r"\sqrt2"])
    assert "2 of 7 answers are long texts" in shown and "line 2: 'Add the two" in shown
    assert "1 of 7 answers are mappings" in shown
    assert "1 of 7 answers can be matched by no reply" in shown
    assert "1 of 7 answers are formulas" in shown and "math_answer" in shown
    assert "1 of 7 answers have leading zeros" in shown
    assert warnings(capsys, [essay], function=len) == ""  # a user's reward may want an essay
    shown = warnings(capsys, ["4", "#### 5", "Paris"], function=last_number)
    assert "1 of 3 answers are not plain numbers" in shown


def rewards_for(problems, is_stored=False, **keys):
    rows = [Row({"prompt": prompt, "answer": gold}, "a line") for prompt, gold in problems]
    data = data_of(rows)
    data.keys.predates_row_rules = is_stored
    return Rewards(RunConfig(**keys), None, data, rows)


def puzzles(count, *phrasings):
    """Countdown: some numbers, and a target to make of them."""
    rng = random.Random(0)
    made = []
    for i in range(count):
        numbers = rng.sample(range(1, 100), 3 + i % 2)
        target = rng.randrange(10, 100)
        made.append((phrasings[i % len(phrasings)].format(numbers, target), target))
    return made


COUNTDOWN = "Using the numbers {}, create an equation that equals {}. Show your work."
GIVEN_AWAY = {
    "Countdown": puzzles(500, COUNTDOWN),
    "few rows": puzzles(4, COUNTDOWN),
    "several phrasings": puzzles(60, COUNTDOWN, "{1} from {0}?", "Numbers: {}\nTarget: {}"),
    "after an example": puzzles(30, "An equation that equals 5 is 2 + 3. " + COUNTDOWN),
    "messages": [([{"role": "user", "content": p}], f"{n}.0") for p, n in puzzles(9, COUNTDOWN)],
    "one target": [(f"Make 24 from {n}, {n + 1} and 2.", "24") for n in range(30)],
    "words": [
        (f"Find a ladder from cold to {word}.", word) for word in ("warm", "cord", "bold", "card")
    ],
}
CITIES = ["Paris", "Rome", "Oslo", "Bern"]
NOT_GIVEN_AWAY = {
    "letters": [(f"Question {n}?\nA. a\nB. b\nC. c\nD. d", "ABCD"[n % 4]) for n in range(40)],
    "one letter": [(f"Question {n}?\nA. yes\nB. no", "B") for n in range(5)],
    "labels": [(f"Text {n}. Is it good or bad?", "good" if n else "bad") for n in range(40)],
    "numbered labels": [(f"Text x{n}. Answer 0 or 1.", int(n == 3)) for n in range(40)],
    "options": [(f"Land {n}: {', '.join(CITIES)}?", CITIES[n % 4]) for n in range(40)],
    "the larger": [(f"Larger: {a} or {7 - a}?", max(a, 7 - a)) for a in range(8)],
    "too few to tell": [("Which is even, 4 or 7?", 4)],
    "sums": [(f"What is {a} + {b}?", a + b) for a in range(4) for b in range(4)],
}


@pytest.mark.parametrize("kind", GIVEN_AWAY)
def test_prompts_that_give_their_answers_away_are_refused(kind):
    assert "a reply that only copies" in refusal(rewards_for, GIVEN_AWAY[kind])


@pytest.mark.parametrize("kind", NOT_GIVEN_AWAY)
def test_prompts_may_hold_their_answer_among_others(kind, capsys):
    rewards_for(NOT_GIVEN_AWAY[kind])
    assert capsys.readouterr().err == ""


def test_countdown_runs_with_a_reward_of_its_own_or_if_asked_for_or_if_stored():
    problems = GIVEN_AWAY["Countdown"]
    assert "only copies" in refusal(lambda: rewards_for(problems, rewards={"last_number": 1}))
    rewards_for(problems, rewards={f"{ROOT}/tests/rewards.py:varied": 1})
    rewards_for(problems, max_dropped=1)
    rewards_for(problems, is_stored=True)


def test_formulas_need_a_reward_that_was_chosen_for_them():
    problems = [("The diagonal?", r"\sqrt{2}")]
    assert "math_answer" in refusal(rewards_for, problems)
    rewards_for(problems, rewards={"answer": 1})
    rewards_for(problems, is_stored=True)
    rewards_for([("Which agent?", "007")])


def test_math_answer_names_its_extra_at_the_start(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    assert ".[math]" in refusal(check_golds, [], [math_answer], 1)


def test_a_rare_right_answer_pays_one_over_its_share():
    gold = ["place"] * 4
    assert trec.rare_answer([" place", " thing", " thing", " a"], gold) == [4, 0, 0, 0]
    assert trec.rare_answer([" place", " place", " thing", " a"], gold) == [2, 2, 0, 0]
    assert trec.rare_answer([" thing"] * 4, gold) == [0, 0, 0, 0]
