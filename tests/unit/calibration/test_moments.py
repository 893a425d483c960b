"""Activation covariances and their damped solver."""

import pytest
import torch

from nnslim.calibration.moments import ActivationBatch, InputMoments


@pytest.mark.parametrize("sample_count", [10, 200])
def test_solver_inverts_damped_covariance(sample_count):
    torch.manual_seed(0)
    moments = InputMoments(
        [ActivationBatch(torch.randn(sample_count, 60) + 1, None, torch.rand(sample_count))], centered=True
    )
    right = torch.randn(60, 3, dtype=torch.float64)
    assert torch.allclose(
        moments.compute_damped_covariance(1e-3) @ moments.create_solver(1e-3)(right), right, atol=1e-5
    )
