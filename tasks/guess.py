"""Guess the number: a game of several turns, small enough for a char model.

The prompt gives a range of seven numbers. After a wrong guess the game says which way to go:

    40-46?   43   >   45   <   44        ">" means that the secret is greater

Three guesses always suffice for a player who halves the range each time. One who ignores the
feedback wins three games in seven at best. The warm start imitates a careless player.
"""

import random
from typing import Any

CHOICES = 7
GUESSES = 3
LOWEST_NUMBERS = range(10, 100 - CHOICES + 1)  # of the ranges; every number has two digits
HELD_OUT = [low for low in LOWEST_NUMBERS if low % 7 == 3]  # whole ranges, never trained on
TRAINED = [low for low in LOWEST_NUMBERS if low not in HELD_OUT]

HEED = 0.3  # how often the warm start's player keeps to the numbers that are still possible

REWARDS = {"accuracy": 1.0}


class Game:
    """One rollout's game. grpo.py makes a new one for each."""

    def reset(self, secret: int, **columns: Any) -> None:
        self.secret = secret
        self.won = False

    def step(self, text: str) -> str | None:
        """Read a guess, and return the feedback, or None if the game is over."""
        guess = text.strip()
        if not (guess.isascii() and guess.isdigit()):
            return None  # not a number: the game is lost
        if int(guess) == self.secret:
            self.won = True
            return None
        return ">" if self.secret > int(guess) else "<"


ENVIRONMENT = Game


def accuracy(environments: list[Game]) -> list[float]:
    return [float(game.won) for game in environments]


def prompt_for(low: int) -> str:
    return f"{low}-{low + CHOICES - 1}?"


def rows(split: str) -> list[dict[str, Any]]:
    """One game for each secret of each range."""
    games = []
    lowest_numbers = TRAINED if split == "train" else HELD_OUT
    for low in lowest_numbers:
        for secret in range(low, low + CHOICES):
            games.append({"prompt": prompt_for(low), "secret": secret})
    return games


def demonstration(draw: random.Random) -> list[str]:
    """A careless player's game. The pieces alternate: the environment's, the model's."""
    low = draw.choice(TRAINED)
    numbers = list(range(low, low + CHOICES))
    game = Game()
    game.reset(secret=draw.choice(numbers))

    pieces = [prompt_for(low)]
    possible = numbers
    for turn in range(1, GUESSES + 1):
        heeds_feedback = draw.random() < HEED
        guess = draw.choice(possible if heeds_feedback else numbers)
        feedback = game.step(str(guess))
        if feedback is None or turn == GUESSES:
            return [*pieces, str(guess)]  # the warm start adds the last end token
        pieces += [f"{guess}<eos>", feedback]
        if feedback == ">":
            possible = [n for n in possible if n > guess]
        else:
            possible = [n for n in possible if n < guess]
    return pieces
