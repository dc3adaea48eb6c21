"""Sets of hashes, kept as sorted arrays.

On a million distinct numbers, `np.unique` is many times as slow as a sort, and `np.union1d` and
`np.isin` call it. Every start of a run would pay for that.
"""

import numpy as np


def union(*arrays: np.ndarray) -> np.ndarray:
    """All their numbers, each once, the lowest first."""
    ordered = np.sort(np.concatenate(arrays))
    is_new = np.ones(len(ordered), bool)
    is_new[1:] = ordered[1:] != ordered[:-1]
    return ordered[is_new]


def is_in(numbers: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each of `numbers`, whether `others` has it."""
    distinct, places = np.unique(numbers, return_inverse=True)  # asked for places, it sorts
    return np.isin(distinct, union(others), assume_unique=True)[places]
