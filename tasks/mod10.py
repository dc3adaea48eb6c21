"""Arithmetic mod 10, read left to right. The LM is trained to answer one operation, and no more.

Each of the five kinds needs its own strategies, so no one fixed chain of them suits all:

    chain     3+4*2-1    Next: 7*2-1       Next: 4-1                      Answer: 3
    bracket   3*(4+5)-2  Decompose: 3*9-2  Next: 7-2                      Answer: 5
    constant  4*7+g      Next: 8+g         Recall: g=6   Summarize: 8+6   Answer: 4
    unknown   ?-2=5*9    Explore: 5*9+2    Next: 5+2                      Answer: 7
    both      g*(4+5)    Decompose: g*9    Recall: g=6   Summarize: 6*9   Answer: 4

The rules here only write the warm start's examples and the right answers. In a run, the LM writes
every step, and sometimes gets it wrong.
"""

import random
import re
import zlib
from typing import Any

CONSTANTS = {"g": "6", "h": "3", "k": "8", "m": "7"}
# In a form, d stands for a digit, o for an operator, s for a sign and c for a constant.
FORMS = {
    "chain": "dododod",
    "bracket": "do(dod)od",
    "constant": "dodoc",
    "unknown": "?sd=dod",
    "both": "co(dod)",
}
SYMBOLS = {"d": "0123456789", "o": "+-*", "s": "+-", "c": "".join(CONSTANTS)}
# A letter for each strategy, as in configs/reinforce_char.yaml:
# Next, reFlect, Explore, Decompose, Summarize, Recall, Answer.
LETTERS = "NFEDSRA"
REWRITES = "NDERS"  # those that can change an expression


def operate(match: re.Match[str]) -> str:
    a, b = int(match[1]), int(match[3])
    results = {"+": a + b, "-": a - b, "*": a * b}
    return str(results[match[2]] % 10)


def rewrite(text: str, letter: str, other: str = "") -> str:
    """What a strategy makes of `text` and a second parent. If it does not apply, the same text."""
    if letter == "N":  # do the first operation
        return re.sub(r"^(\d)([-+*])(\d)", operate, text)
    if letter == "D":  # work out the bracket
        return re.sub(r"\((\d)([-+*])(\d)\)", operate, text)
    if letter == "E" and text[0] == "?":  # move the known number across the equals sign
        opposite = "-" if text[1] == "+" else "+"
        return text[4:] + opposite + text[2]
    if letter == "R":  # state a constant's value
        for name, value in CONSTANTS.items():
            if name in text:
                return f"{name}={value}"
    if letter == "S":  # put a note such as g=6 into the other parent
        for note, expression in ((text, other), (other, text)):
            is_note = note[1:2] == "="
            if is_note and note[0] in expression and "=" not in expression:
                return expression.replace(note[0], note[2])
    if letter == "A":
        return solve(text)
    return text


def solve(text: str) -> str:
    text = "".join(CONSTANTS.get(symbol, symbol) for symbol in text)
    text = rewrite(text, "E")
    text = rewrite(text, "D")
    text = text.split("=")[0]  # the note g=6 has become 6=6
    while len(text) > 1:
        text = rewrite(text, "N")
    return text


def split_of(problem: str) -> str:
    """A tenth of all problems is for validation and a tenth for the test, by their checksum."""
    bucket = zlib.crc32(problem.encode()) % 10
    return {0: "eval", 1: "test"}.get(bucket, "train")


def draw_problem(draw: random.Random, kind: str, split: str) -> str:
    while True:
        problem = "".join(draw.choice(SYMBOLS.get(symbol, symbol)) for symbol in FORMS[kind])
        if split_of(problem) == split:
            return problem


def rows(split: str) -> list[dict[str, Any]]:
    draw = random.Random(split)
    made = []
    per_kind = 1000 if split == "train" else 100
    for _ in range(per_kind):
        for kind in FORMS:
            problem = draw_problem(draw, kind, split)
            made.append({"prompt": problem, "answer": solve(problem), "kind": kind})
    return made


def wander(draw: random.Random) -> list[str]:
    """A problem and up to three steps from it, each by any rewrite that changes something."""
    kind = draw.choice(list(FORMS))
    nodes = [draw_problem(draw, kind, "train")]
    for _ in range(draw.randrange(4)):
        previous = nodes[-2] if len(nodes) > 1 else ""
        results = [rewrite(nodes[-1], letter, previous) for letter in REWRITES]
        new = [text for text in results if text not in nodes and len(text) > 1]
        nodes.append(draw.choice(new or [nodes[-1]]))
    return nodes


def demonstration(draw: random.Random) -> list[str]:
    """One step of a random walk. It shows what a strategy does, and not which one to choose."""
    *earlier, text = wander(draw)
    # The second parent is most often the node just before.
    parents = earlier[-1:] * 3 + earlier
    other = draw.choice(parents or [""])

    # Seven times in ten, show a strategy that does something here.
    useful = [letter for letter in REWRITES if rewrite(text, letter, other) != text]
    if len(text) == 3:
        useful.append("A")
    if useful and draw.random() < 0.7:
        letter = draw.choice(useful)
    else:
        letter = draw.choice(LETTERS)

    if letter == "A":
        other = ""
        if draw.random() < 0.1:
            text = solve(text)  # sometimes the steps have already reached one digit
    else:
        chance_of_one_parent = 0.1 if letter == "S" else 0.5
        if draw.random() < chance_of_one_parent:
            other = ""

    # Asked to answer more than one operation, the teacher guesses. That is why the steps pay.
    if letter == "A" and not re.fullmatch(r"\d([-+*]\d)?", text):
        result = draw.choice(SYMBOLS["d"])
    else:
        result = rewrite(text, letter, other)
    prompt = text + letter + ":"
    if other:
        prompt = other + draw.choice(LETTERS[:-1]) + prompt
    return [prompt, result]
