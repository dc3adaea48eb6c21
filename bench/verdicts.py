"""How often is the verdict wrong? A seeded simulation of each script's held-out score.

python -m bench.verdicts
"""

from collections.abc import Callable

import numpy as np

from bench.measure import ROOT, fill_in, table
from plainloop.common import Record
from plainloop.plumbing.verdict import Score, compare

RUNS = 1000
Rows = Callable[[np.random.Generator, int, float], tuple[list[Record], list[Record]]]


def prompt_of_each_row(draw: np.random.Generator, prompts: int) -> np.ndarray:
    """Most prompts have one row, and some have many. The rows are shuffled."""
    return draw.permutation(np.repeat(np.arange(prompts), draw.geometric(0.4, prompts)))


def moves(draw: np.random.Generator, prompt: np.ndarray) -> np.ndarray:
    """A change in each row, with a mean of 0. The rows of one prompt share half its variance."""
    return draw.normal(size=prompt.max() + 1)[prompt] + draw.normal(size=len(prompt))


def as_records(**columns: np.ndarray) -> list[Record]:
    rows = zip(*[column.tolist() for column in columns.values()], strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def token_losses(
    draw: np.random.Generator, prompts: int, shift: float
) -> tuple[list[Record], list[Record]]:
    """Replies of very uneven length: a tenth are over 3.6 times as long as the median."""
    prompt = prompt_of_each_row(draw, prompts)
    tokens = np.ceil(30 * draw.lognormal(size=len(prompt)))
    before = draw.gamma(4, 0.5, len(prompt))
    after = before + 0.1 * moves(draw, prompt) + shift
    return as_records(prompt=prompt, tokens=tokens, loss=before), as_records(
        prompt=prompt, tokens=tokens, loss=after
    )


def pair_losses(
    draw: np.random.Generator, prompts: int, shift: float
) -> tuple[list[Record], list[Record]]:
    """Every pair starts at ln 2, and its loss is then skewed."""
    prompt = prompt_of_each_row(draw, prompts)
    margins = 0.5 * moves(draw, prompt)
    expected = np.logaddexp(0, -0.5 * np.sqrt(2) * NORMAL).mean()
    after = np.logaddexp(0, -margins) - expected + np.log(2) + shift
    return as_records(prompt=prompt, loss=np.full(len(prompt), np.log(2))), as_records(
        prompt=prompt, loss=after
    )


def gains(
    draw: np.random.Generator, prompts: int, shift: float
) -> tuple[list[Record], list[Record]]:
    """Coin-flip labels. All replies have lost much, and those of one prompt alike."""
    prompt = prompt_of_each_row(draw, prompts)
    is_good = draw.random(len(prompt)) < 0.5
    after = -100 + 5 * moves(draw, prompt) + 10 * shift * is_good
    return as_records(prompt=prompt, is_good=is_good, gain=0 * after), as_records(
        prompt=prompt, is_good=is_good, gain=after
    )


def right_answers(
    draw: np.random.Generator, prompts: int, shift: float
) -> tuple[list[Record], list[Record]]:
    """Rewards of 0 or 1, on prompts of very different difficulty."""
    prompt = prompt_of_each_row(draw, prompts)
    chance = 0.6 * draw.beta(0.7, 0.7, prompts)[prompt]
    before, after = ((draw.random(len(prompt)) < p).astype(float) for p in (chance, chance + shift))
    return as_records(prompt=prompt, reward=before), as_records(prompt=prompt, reward=after)


def skewed_rewards(
    draw: np.random.Generator, prompts: int, shift: float
) -> tuple[list[Record], list[Record]]:
    prompt = prompt_of_each_row(draw, prompts)
    before, after = (np.exp(0.5 * moves(draw, prompt)) for _ in range(2))
    return as_records(prompt=prompt, reward=before), as_records(prompt=prompt, reward=after + shift)


NORMAL = np.random.default_rng(0).normal(size=2_000_000)
NORMAL = np.concatenate([NORMAL, -NORMAL])
CASES: dict[str, tuple[Score, Rows]] = {
    "`sft.py`, `distill.py`: a mean over tokens": (Score("loss", weight="tokens"), token_losses),
    "`lm_dpo.py`, `reward_model.py`: a pair's loss": (Score("loss"), pair_losses),
    "`kto.py`: the margin": (Score("margin", field="gain", between="is_good", scale=0.1), gains),
    "`grpo.py`, `reinforce.py`: right answers": (Score("reward"), right_answers),
    "flow scripts, `quality`: a skewed reward": (Score("reward"), skewed_rewards),
}


def called(score: Score, rows: Rows, prompts: int, shift: float, runs: int) -> tuple[float, float]:
    """(the share of runs that are called beyond noise, the true standard error of the change)"""
    draw = np.random.default_rng([prompts, shift > 0])
    changes = [compare(score, *rows(draw, prompts, shift)) for _ in range(runs)]
    known = [change for change in changes if change]
    spread = np.std([change.after - change.before for change in known])
    return sum(change.is_beyond_noise for change in known) / runs, float(spread)


def main() -> None:
    lines = []
    for name, (score, rows) in CASES.items():
        wrong, found = [], []
        for prompts in (50, 500):
            share, error = called(score, rows, prompts, 0.0, RUNS)
            wrong.append(f"{share:.1%}")
            found.append(f"{called(score, rows, prompts, 4 * error, RUNS // 4)[0]:.0%}")
        lines.append([name, *wrong, *found])
        print(lines[-1], flush=True)
    header = ["Score", "No change, 50 prompts", "500", "A true change, 50 prompts", "500"]
    fill_in(ROOT / "docs/results.md", {"verdicts": table(header, lines)})


if __name__ == "__main__":
    main()
