"""Did the model get better? The change in a held-out score, and how much of it could be noise.

The noise is that of the choice of held-out prompts. We draw as many prompts again from those that
we have, with replacement, and see how far the change moves: the bootstrap. A prompt brings all its
records along, from before and from after, since they are not independent.

Shapes: N prompts, K means that make up a score.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from plainloop.common import Record, rng, sign_of

FEWEST_PROMPTS = 10  # with fewer, their spread says too little about the noise
RESAMPLES = 2000
NUMBERS_AT_ONCE = 1 << 21


@dataclass(frozen=True)
class Score:
    """How a held-out metric is made from the records of an evaluation: as a mean over them."""

    metric: str
    field: str = ""  # the one that is averaged, if it has another name than the metric
    weight: str = ""  # a field to weight each record by, such as its count of tokens
    # A field that is true or false. The score is then the mean where it is true, less the other.
    between: str = ""
    scale: float = 1.0
    # If the records do not say which prompt they are of: how many in a row belong together.
    group_size: int = 0

    @property
    def factors(self) -> np.ndarray:
        """What each of the K means is multiplied by."""
        return self.scale * np.array([1.0, -1.0] if self.between else [1.0])

    def sums(self, records: Sequence[Record]) -> dict[str, np.ndarray]:
        """For each prompt and each mean, the weighted sum and the sum of the weights: (K, 2)."""
        sums: dict[str, np.ndarray] = {}
        for place, record in enumerate(records):
            prompt = str(place // self.group_size if self.group_size else record.get("prompt"))
            own = sums.setdefault(prompt, np.zeros((len(self.factors), 2)))
            value = record.get(self.field or self.metric)
            if value is not None:
                weight = record.get(self.weight, 1)
                which = 1 if self.between and not record.get(self.between) else 0
                own[which] += (weight * value, weight)
        return sums


@dataclass
class Change:
    """From one evaluation to another of the same prompts."""

    before: float
    after: float
    prompts: int
    noise: float  # the 95% interval is the change, plus or minus this. inf if nothing can be said

    @property
    def is_beyond_noise(self) -> bool:
        return abs(self.after - self.before) > self.noise


def estimate(
    sums: np.ndarray,  # (N, K, 2)
    factors: np.ndarray,  # (K,)
    counts: np.ndarray,  # (resamples, N) how often each prompt is drawn
) -> tuple[np.ndarray, np.ndarray]:
    """The score and its standard error in each resample. NaN where a mean has no records."""
    values, weights = sums[..., 0], sums[..., 1]  # (N, K) each
    with np.errstate(all="ignore"):
        totals = counts @ weights  # (resamples, K)
        means = counts @ values / totals
        # How far each prompt pulls the score. For a plain mean, this is (its value - the mean) / N.
        pulls = (factors / totals) @ values.T - (factors * means / totals) @ weights.T
        return means @ factors, np.sqrt((counts * pulls**2).sum(axis=1))


def compare(score: Score, before: Sequence[Record], after: Sequence[Record]) -> Change | None:
    """None if the two evaluations are not of the same prompts."""
    old, new = score.sums(before), score.sums(after)
    if not old or old.keys() != new.keys():
        return None
    prompts = sorted(old)  # so that the order of the rows has no say
    N = len(prompts)
    as_it_is = np.ones((1, N))
    ends = [np.stack([sums[prompt] for prompt in prompts]) for sums in (old, new)]
    first, last = (estimate(sums, score.factors, as_it_is)[0].item() for sums in ends)
    if N < FEWEST_PROMPTS:
        return Change(first, last, N, math.inf)

    # The change is a score too, with the means from before counted against it.
    both = np.concatenate(ends, axis=1)
    factors = np.concatenate([-score.factors, score.factors])
    change, error = estimate(both, factors, as_it_is)

    # Each resample's distance from the change is measured in its own standard errors: the
    # "bootstrap-t". Plain percentiles give too narrow an interval on few or uneven prompts.
    draw = rng(0, "bootstrap")
    size = max(NUMBERS_AT_ONCE // N, 1)
    distances = []
    for start in range(0, RESAMPLES, size):
        drawn = draw.integers(N, size=(min(size, RESAMPLES - start), N))
        counts = np.stack([np.bincount(one, minlength=N) for one in drawn])
        changes, errors = estimate(both, factors, counts.astype(float))
        with np.errstate(all="ignore"):
            distances.append(np.abs(changes - change) / errors)
    # If every prompt changed alike, all distances are 0 / 0, and there is no noise at all.
    if error.item() <= 1e-9 * max(abs(first), abs(last)):
        return Change(first, last, N, 0.0)
    ranked = np.sort(np.nan_to_num(np.concatenate(distances), nan=math.inf, posinf=math.inf))
    noise = ranked[int(0.95 * RESAMPLES)] * error.item()
    return Change(first, last, N, noise if math.isfinite(noise) else math.inf)


def outcome(metric: str, change: Change) -> str:
    """The change, in a sentence."""
    gain = sign_of(metric) * (change.after - change.before)
    direction = "better" if gain > 0 else "worse"
    if gain == 0:
        return "Nothing changed"
    if change.prompts < FEWEST_PROMPTS:
        return (
            f"It looks {direction}, but there are too few held-out prompts to tell that from "
            f"noise: {change.prompts}, where it takes {FEWEST_PROMPTS}"
        )
    if not math.isfinite(change.noise):
        return f"It looks {direction}, but too few held-out prompts show that to tell it from noise"
    if change.is_beyond_noise:
        return f"The model got {direction}, beyond noise (±{change.noise:.3f})"
    return f"The change is within noise (±{change.noise:.3f})"
