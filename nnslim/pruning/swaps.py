"""Improve a column subset by swapping kept columns for removed ones."""

import numpy as np
import torch

from nnslim.config.compute_budget import get_compute_budget
from nnslim.utils.linalg import factorize_covariance

MAX_FLOPS = 1e9  # for one call of `swap_columns`
MAX_ROUNDS = 16  # without swaps, heavily pruned unseen networks diverge 20% more, and up to 2.5 times as much


def swap_columns(
    covariance: torch.Tensor, weight: torch.Tensor, kept_columns: np.ndarray, swappable_mask: np.ndarray
) -> tuple[np.ndarray, torch.Tensor]:
    """Return columns that reconstruct `weight @ x` at least as well as `kept_columns`, and the weight refitted on them.

    `covariance` is that of x. Only columns in `swappable_mask` may enter or leave the subset.
    """
    cross_covariance = covariance @ weight.T
    explained_variance, coefficients, inverse = _fit_subset(covariance, cross_covariance, kept_columns)
    kept_count = len(kept_columns)
    max_swap_count = max(1, kept_count // 8)
    is_fixed = torch.from_numpy(~swappable_mask).to(covariance.device)
    flops_per_round = 2 * len(covariance) * kept_count * (kept_count + 2 * len(weight))
    for _ in range(min(MAX_ROUNDS, int(get_compute_budget().scale_work(MAX_FLOPS) / flops_per_round))):
        kept_rows = covariance[kept_columns]
        projections = inverse @ kept_rows
        residual = cross_covariance - kept_rows.T @ coefficients
        residual_variance = (covariance.diagonal() - (kept_rows * projections).sum(0)).clamp_min(1e-30)
        pivots = inverse.diagonal()[:, None]
        squared_norms = coefficients.square().sum(1, keepdim=True)
        ratio = projections / pivots
        # gain[i, j]: the variance that column j explains after kept column i is removed, minus the cost of removing i.
        gain = residual.square().sum(1) + ratio * (2 * coefficients @ residual.T + ratio * squared_norms)
        gain = gain / (residual_variance + ratio * projections) - squared_norms / pivots
        gain[:, kept_columns] = -1
        gain[:, is_fixed] = -1
        gain[is_fixed[kept_columns]] = -1
        best_gains, replacements = (tensor.cpu().numpy() for tensor in gain.max(1))
        swap_indices = np.argsort(-best_gains)[: np.count_nonzero(best_gains > 1e-9 * explained_variance)]
        first_occurrences = np.unique(replacements[swap_indices], return_index=True)[1]
        swap_indices = swap_indices[np.sort(first_occurrences)]
        # Simultaneous swaps interact, so halve their number until the fit improves.
        while len(swap_indices := swap_indices[:max_swap_count]):
            candidate_columns = kept_columns.copy()
            candidate_columns[swap_indices] = replacements[swap_indices]
            candidate_fit = _fit_subset(covariance, cross_covariance, candidate_columns)
            if candidate_fit[0] > explained_variance:
                kept_columns = candidate_columns
                explained_variance, coefficients, inverse = candidate_fit
                break
            max_swap_count = len(swap_indices) // 2
        else:
            break
    order = np.argsort(kept_columns)
    return kept_columns[order], coefficients[order].T


def _fit_subset(
    covariance: torch.Tensor, cross_covariance: torch.Tensor, columns: np.ndarray
) -> tuple[float, torch.Tensor, torch.Tensor]:
    """Return the explained variance, the coefficients and the inverse covariance of a regression on `columns`."""
    inverse = torch.cholesky_inverse(factorize_covariance(covariance[columns][:, columns]))
    coefficients = inverse @ cross_covariance[columns]
    return float((coefficients * cross_covariance[columns]).sum()), coefficients, inverse
