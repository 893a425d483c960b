"""The trimmed l1 penalty and the projection onto the capped simplex."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nnslim.trimmed.penalty import TrimmingWeights, compute_shrink_factors, project_capped_simplex

seeded = settings(derandomize=True, deadline=None, max_examples=300)
tied = st.sampled_from([-1.0, 0.0, 0.5, 1.0, 2.0])


@seeded
@given(st.lists(st.floats(-5, 5) | tied, min_size=1, max_size=30), st.floats(0, 1), st.booleans())
def test_projection_is_nearest_feasible_point(values, fraction, integer_total):
    values, total = np.array(values), fraction * len(values)
    total = round(total) if integer_total else total
    weights = project_capped_simplex(values, total)
    assert weights.min() >= 0 and weights.max() <= 1
    assert weights.sum() == pytest.approx(total, abs=1e-9)
    # Moving mass from a positive weight to a weight below 1 must not reduce the distance.
    gradient = values - weights
    assert gradient[weights < 1].max(initial=-np.inf) <= gradient[weights > 0].min(initial=np.inf) + 1e-9
    np.testing.assert_allclose(project_capped_simplex(weights, total), weights, atol=1e-9)


def test_projection_keeps_precision_with_huge_values():
    weights = project_capped_simplex(np.array([1e300, 0.5, 0.25, -1e18]), 2)
    np.testing.assert_allclose(weights, [1, 0.625, 0.375, 0])


@pytest.mark.parametrize("values, total", [([1, 2], 3), ([1, 2], -1), ([np.nan, 1], 1)])
def test_infeasible_projection_raises(values, total):
    with pytest.raises(ValueError):
        project_capped_simplex(np.array(values), total)


@pytest.mark.parametrize("array", [np.array, torch.tensor])
def test_shrinkage_is_soft_thresholding(array):
    norms, thresholds = array([4.0, 1.0, 0.0, 0.0, 2.0]), array([1.0, 2.0, 1.0, 0.0, 0.0])
    assert (norms * compute_shrink_factors(norms, thresholds)).tolist() == [3, 0, 0, 0, 2]


def test_steps_unpenalize_largest_norms():
    norms, trimming = np.array([3.0, 0.1, 5.0, 0.2, 1.0]), TrimmingWeights(5, 2)
    assert trimming.weights == pytest.approx([0.6] * 5)
    for _ in range(50):
        trimming.step(norms, 0.05)
    assert trimming.weights.tolist() == [0, 1, 0, 1, 1]
    assert trimming.compute_penalty(norms) == pytest.approx(1.3)


def test_kept_orders_by_weights_then_norms():
    trimming = TrimmingWeights(4, 2, start=np.array([0.5, 0.5, 1, 0]))
    assert trimming.get_kept_indices(np.array([1.0, 2.0, 9.0, 0.0])).tolist() == [1, 3]


def test_zero_h_is_plain_penalty():
    norms, trimming = np.array([3.0, 1.0]), TrimmingWeights(2, 0)
    trimming.step(norms, 10)
    assert trimming.compute_penalty(norms) == 4
    assert trimming.get_kept_indices(norms).size == 0


@pytest.mark.parametrize("arguments", [(3, 4), (3, -1), (3, 1, np.zeros(2))])
def test_invalid_sizes_raise(arguments):
    with pytest.raises(ValueError, match="must"):
        TrimmingWeights(*arguments)


def test_penalty_imports_no_framework():
    code = "import sys, nnslim.trimmed.penalty; sys.exit('torch' in sys.modules or 'sklearn' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
