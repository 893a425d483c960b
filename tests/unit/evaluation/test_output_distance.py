"""The relative error between two networks' outputs."""

import math

import numpy as np
import pytest

from nnslim.evaluation.output_distance import MAX_ERROR, compute_relative_error


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-3, 0), (1e4, 1e5)])
def test_relative_error_is_fraction_of_variance(scale, offset):
    expected = offset + scale * np.array([[1.0], [-1.0], [1.0], [-1.0]])
    assert compute_relative_error(expected, expected + 0.5 * scale) == pytest.approx(0.25)


def test_only_positive_gain_is_ignored():
    expected = np.random.default_rng(0).standard_normal((200, 5))
    assert compute_relative_error(expected, 0.5 * expected) == pytest.approx(0.25, rel=0.05)
    assert compute_relative_error(expected, 0.5 * expected, ignores_gain=True) == pytest.approx(0)
    assert compute_relative_error(expected, -expected, ignores_gain=True) == pytest.approx(1, rel=0.05)


def test_constant_reference_is_uninformative_and_nan_result_is_worst():
    assert math.isnan(compute_relative_error(np.ones((4, 2)), np.zeros((4, 2))))
    assert compute_relative_error(np.eye(3), np.full((3, 3), np.nan)) == MAX_ERROR
