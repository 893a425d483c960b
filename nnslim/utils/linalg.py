"""Factorization of covariance matrices that carry float32 rounding errors."""

import torch

RELATIVE_JITTERS = (1e-5, 1e-4, 1e-3, 1e-2)


def factorize_covariance(covariance: torch.Tensor) -> torch.Tensor:
    """Return the lower Cholesky factor of `covariance`, a damped Gram matrix.

    With collinear columns, the rounding errors of a float32 sum can exceed the damping and leave an eigenvalue below
    zero. The diagonal is then increased by the smallest of `RELATIVE_JITTERS` that makes the matrix positive definite.
    """
    damped = covariance
    for jitter in RELATIVE_JITTERS:
        decomposition = torch.linalg.cholesky_ex(damped)
        if not decomposition.info:
            return decomposition.L
        damped = covariance + torch.diag(jitter * covariance.diagonal())
    return torch.linalg.cholesky(damped)
