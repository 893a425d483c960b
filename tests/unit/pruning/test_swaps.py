"""Local search by swapping kept and removed columns."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnslim.pruning.swaps import swap_columns
from tests.helpers.least_squares import compute_residual, make_problem, seeds, to_covariance_and_weight


@given(seeds, st.integers(4, 30), st.floats(0.1, 0.9))
def test_swaps_never_increase_error_or_move_fixed_columns(seed, size, fraction):
    x, weight = make_problem(seed, size)
    rng = np.random.default_rng(seed)
    start, movable = rng.permutation(size)[: max(1, int(fraction * size))], rng.random(size) < 0.8
    kept, fitted = swap_columns(*to_covariance_and_weight(x, weight), start, movable)
    assert len(set(kept)) == len(start) and movable[np.setxor1d(kept, start)].all()
    error = np.square(x @ weight.T - x[:, kept] @ fitted.numpy().T).sum() / len(x)
    assert error == pytest.approx(compute_residual(x, weight, kept)) and error <= compute_residual(x, weight, start) * (
        1 + 1e-9
    )


def test_swaps_select_nonzero_columns():
    x, weight = make_problem(0, 20)
    weight[:, :16] = 0
    assert swap_columns(*to_covariance_and_weight(x, weight), np.arange(4), np.ones(20, bool))[0].tolist() == [
        16,
        17,
        18,
        19,
    ]
