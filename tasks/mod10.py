"""Arithmetic mod 10, read left to right, in five kinds. The LM is taught to answer one operation, not more.

    chain      3+4*2-1     Next -> 7*2-1       Next -> 4-1                          Answer -> 3
    bracket    3*(4+5)-2   Decompose -> 3*9-2  Next -> 7-2                          Answer -> 5
    constant   4*7+g       Next -> 8+g         Recall -> g=6   Summarize -> 8+6     Answer -> 4
    unknown    ?-2=5*9     Explore -> 5*9+2    Next -> 5+2                          Answer -> 7
    both       g*(4+5)     Decompose -> g*9    Recall -> g=6   Summarize -> 6*9     Answer -> 4

These rules only write the warm start's examples. In a run, the LM writes every step, and sometimes gets it wrong.
"""

import random
import re
import zlib
from typing import Any

CONSTANTS = {"g": "6", "h": "3", "k": "8", "m": "7"}
FORMS = {
    "chain": "dododod",
    "bracket": "do(dod)od",
    "constant": "dodoc",
    "unknown": "?sd=dod",
    "both": "co(dod)",
}
SYMBOLS = {"d": "0123456789", "o": "+-*", "s": "+-", "c": "".join(CONSTANTS)}
LETTERS = "NFEDSRA"  # Next, reFlect, Explore, Decompose, Summarize, Recall, Answer, as configs/reinforce_char.yaml has them


def operate(match: re.Match[str]) -> str:
    a, b = int(match[1]), int(match[3])
    return str({"+": a + b, "-": a - b, "*": a * b}[match[2]] % 10)


def rewrite(text: str, letter: str, other: str = "") -> str:
    """What a strategy makes of `text`, given a second parent. One that does not apply restates the text."""
    if letter == "N":
        return re.sub(r"^(\d)([-+*])(\d)", operate, text)
    if letter == "D":
        return re.sub(r"\((\d)([-+*])(\d)\)", operate, text)
    if letter == "E" and text[0] == "?":
        return text[4:] + {"+": "-", "-": "+"}[text[1]] + text[2]
    if letter == "R":
        return next((f"{name}={value}" for name, value in CONSTANTS.items() if name in text), text)
    if letter == "S":
        for note, expression in ((text, other), (other, text)):
            if note[1:2] == "=" and note[0] in expression and "=" not in expression:
                return expression.replace(note[0], note[2])
    return solve(text) if letter == "A" else text


def solve(text: str) -> str:
    text = rewrite(rewrite("".join(CONSTANTS.get(c, c) for c in text), "E"), "D").split("=")[0]
    while len(text) > 1:
        text = rewrite(text, "N")
    return text


def split_of(problem: str) -> str:
    return {0: "eval", 1: "test"}.get(zlib.crc32(problem.encode()) % 10, "train")


def draw_problem(draw: random.Random, kind: str, split: str) -> str:
    while (
        split_of(problem := "".join(draw.choice(SYMBOLS.get(c, c)) for c in FORMS[kind])) != split
    ):
        pass
    return problem


def rows(split: str) -> list[dict[str, Any]]:
    draw = random.Random(split)
    problems = [
        (kind, draw_problem(draw, kind, split))
        for _ in range(1000 if split == "train" else 100)
        for kind in FORMS
    ]
    return [
        {"prompt": problem, "answer": solve(problem), "kind": kind} for kind, problem in problems
    ]


def demonstration(draw: random.Random) -> list[str]:
    """One step from a random walk. It shows what each strategy does, and nothing about which one to choose."""
    nodes = [draw_problem(draw, draw.choice(list(FORMS)), "train")]
    for _ in range(draw.randrange(4)):  # wander, by any rewrite that changes something
        results = [rewrite(nodes[-1], letter, nodes[-2] if nodes[1:] else "") for letter in "NDERS"]
        nodes.append(
            draw.choice(
                [text for text in results if text not in nodes and len(text) > 1] or nodes[-1:]
            )
        )
    text, other = nodes[-1], draw.choice(nodes[-2:-1] * 3 + nodes[:-1] or [""])
    useful = [letter for letter in "NDERS" if rewrite(text, letter, other) != text] + ["A"] * (
        len(text) == 3
    )
    letter = draw.choice(useful if useful and draw.random() < 0.7 else LETTERS)
    if letter == "A" and draw.random() < 0.1:
        text = solve(text)
    if letter == "A" or draw.random() < (0.1 if letter == "S" else 0.5):
        other = ""
    can = letter != "A" or re.fullmatch(
        r"\d([-+*]\d)?", text
    )  # asked to answer more than one operation, it guesses
    result = rewrite(text, letter, other) if can else draw.choice(SYMBOLS["d"])
    return [(other and other + draw.choice(LETTERS[:-1])) + text + letter + ":", result]
