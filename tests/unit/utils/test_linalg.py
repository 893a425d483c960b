"""Cholesky factors of covariance matrices with rounding errors."""

import pytest
import torch

from nnslim.utils.linalg import factorize_covariance


def test_positive_definite_matrix_is_factorized_without_jitter():
    covariance = torch.tensor([[4.0, 2.0], [2.0, 10.0]], dtype=torch.float64)
    assert factorize_covariance(covariance).tolist() == [[2, 0], [1, 3]]


@pytest.mark.parametrize("rounding_error", [1e-7, 5e-5, 5e-4])
def test_collinear_columns_with_rounding_error_are_factorized(rounding_error):
    scales = torch.tensor([1e-3, 1.0, 1e3], dtype=torch.float64)
    correlations = 1 + rounding_error * (1 - torch.eye(3, dtype=torch.float64))
    covariance = correlations * scales[:, None] * scales
    assert torch.linalg.cholesky_ex(covariance).info > 0
    factor = factorize_covariance(covariance)
    assert torch.allclose(factor @ factor.T, covariance, rtol=max(10 * rounding_error, 2e-5), atol=0)
