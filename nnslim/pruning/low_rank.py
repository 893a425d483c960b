"""Reduced-rank regression: keep the principal directions of a layer's outputs on the data, not those of its weight."""

import numpy as np
import torch

from nnslim.pruning.ridge import WeightConstraint
from nnslim.utils.linalg import factorize_covariance
from nnslim.utils.tensors import to_torch


def compute_errors_by_rank(covariance: torch.Tensor, weight: torch.Tensor) -> np.ndarray:
    """Return the squared output error at each rank from 0 up, for a layer with this input `covariance`."""
    outputs = weight.double() @ factorize_covariance(covariance)
    gram = outputs @ outputs.T if len(outputs) < outputs.shape[1] else outputs.T @ outputs
    return torch.linalg.eigvalsh(gram).clamp_min(0).cumsum(0).flip(0).cpu().numpy()


def create_rank_constraint(rank: int, fisher_factor: torch.Tensor | None) -> WeightConstraint:
    """Return a projection onto weights of at most `rank`. `fisher_factor`, if given, weights the output errors."""

    def project_weight(input_cholesky: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        scaled_weight = weight if fisher_factor is None else weight @ fisher_factor.T
        directions = _compute_top_singular_vectors(input_cholesky.T @ scaled_weight, rank)
        unscaled_directions = directions
        if fisher_factor is not None:
            unscaled_directions = torch.linalg.solve_triangular(fisher_factor, directions, upper=True)
        return scaled_weight @ directions @ unscaled_directions.T

    return project_weight


def factorize_matrix(matrix: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """Return (basis, outer) with `matrix ≈ outer @ basis`, balanced in scale so that both train and quantize well."""
    weight = to_torch(matrix).double()
    basis = _compute_top_singular_vectors(weight, rank)
    outer = weight @ basis
    scales = outer.norm(dim=0).sqrt().clamp_min(1e-6)
    return (basis * scales).T.float().numpy(), (outer / scales).float().numpy()


def _compute_top_singular_vectors(matrix: torch.Tensor, count: int) -> torch.Tensor:
    """Return the top `count` right singular vectors as columns, using the smaller of the two Gram matrices."""
    if len(matrix) >= matrix.shape[1]:
        return torch.linalg.eigh(matrix.T @ matrix).eigenvectors[:, -count:]
    vectors = matrix.T @ torch.linalg.eigh(matrix @ matrix.T).eigenvectors[:, -count:]
    return torch.linalg.qr(vectors.flip(1)).Q
