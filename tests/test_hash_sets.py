"""The sorted sets of hashes, against NumPy's own set routines."""

import numpy as np
import pytest

from plainloop.inputs.hash_sets import is_in, union


@pytest.mark.parametrize("step", [1, 2**49 + 1])  # places in a file are close, and hashes far apart
def test_they_agree_with_numpy_on_repeats_and_on_empty_arrays(step):
    draw = np.random.default_rng(0)
    for first_size in (0, 1, 7, 300):
        for second_size in (0, 1, 7, 300):
            first = draw.integers(-1, 100, first_size) * step
            second = draw.integers(-1, 100, second_size) * step

            joined = union(first, second)
            assert joined.dtype == np.int64  # a float would round a hash
            assert joined.tolist() == np.union1d(first, second).tolist()
            assert is_in(first, second).tolist() == np.isin(first, second).tolist()
