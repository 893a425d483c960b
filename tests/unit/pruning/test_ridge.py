"""Ridge regression and the selection of its damping."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nnslim.calibration.moments import ActivationBatch
from nnslim.pruning.damping import select_damping
from nnslim.pruning.ridge import solve_ridge
from tests.helpers.least_squares import seeds


@given(seeds, st.booleans())
def test_ridge_with_many_samples_matches_least_squares(seed, centred):
    torch.manual_seed(seed)
    x, weight, bias = torch.randn(2000, 6) + 1, torch.randn(3, 6), torch.randn(3) * centred
    actual, shift = solve_ridge(
        [*map(ActivationBatch, x.split(700), (x @ weight.T + bias).split(700))], torch.zeros(3, 6), centred, 1e-6
    )
    assert torch.allclose(actual, weight, atol=1e-3) and torch.allclose(shift, bias, atol=1e-3)


@pytest.mark.parametrize("sample_count", [2, 8, 30, 32, 34, 64])
def test_ridge_with_few_samples_beats_slicing(sample_count):
    """Near 32 samples for 32 columns, plain least squares is many times worse than slicing."""
    torch.manual_seed(0)
    ratios = []
    for _ in range(10):
        x, weight = (torch.randn(1000, 10) @ torch.randn(10, 64)).relu(), torch.randn(4, 64)
        target, x, prior = x @ weight.T, x[:, :32], weight[:, :32]
        actual, shift = solve_ridge([ActivationBatch(x[:sample_count], target[:sample_count])], prior, True, 2e-5)
        ratios.append(
            (x @ actual.T + shift - target)[sample_count:].norm() / (x @ prior.T - target)[sample_count:].norm()
        )
    assert np.mean(ratios) < 1


@given(seeds, st.booleans())
def test_damping_is_high_for_noise_and_low_for_signal(seed, centred):
    torch.manual_seed(seed)
    x, validation = torch.randn(400, 60), torch.arange(400) % 4 == 1
    assert (
        select_damping([ActivationBatch(x, torch.randn(400, 20), None, validation)], torch.zeros(20, 60), centred, 1e-5)
        >= 2
    )
    assert (
        select_damping(
            [ActivationBatch(x, x @ torch.randn(60, 20), None, validation)], torch.zeros(20, 60), centred, 1e-5
        )
        == 1e-5
    )
