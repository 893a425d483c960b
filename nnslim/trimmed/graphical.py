"""Sparse inverse covariance estimation with the trimmed ℓ1 penalty."""

import warnings
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.covariance import EmpiricalCovariance, empirical_covariance
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import validate_data

from nnslim.errors import format_names
from nnslim.trimmed.penalty import compute_shrink_factors
from nnslim.trimmed.solver import minimize_trimmed_objective, validate_hyperparameters


class _GaussianLoss:
    """The ConvexLoss (trace(SΘ) − log det Θ) / 2 of the strict upper triangle of Θ, minimized over the diagonal.

    It is solved by ADMM on the correlation matrix. Each solve is warm-started from the state of the previous one.
    """

    def __init__(self, covariance: np.ndarray, tol: float, max_iter: int) -> None:
        self.edges = np.triu_indices(len(covariance), 1)
        self.converged = False
        self._scales = np.sqrt(np.outer(covariance.diagonal(), covariance.diagonal()))
        self._correlation = covariance / self._scales
        self._tol = tol
        self._max_iter = max_iter
        self._sparse = np.eye(len(covariance))
        self._dense = self._sparse
        self._dual = np.zeros_like(covariance)
        self._rho = 1.0

    def get_precision(self) -> np.ndarray:
        """Return Θ. Before convergence, only the dense iterate is guaranteed to be positive definite."""
        is_positive_definite = np.linalg.eigvalsh(self._sparse)[0] > 0
        return (self._sparse if is_positive_definite else self._dense) / self._scales

    def solve_lasso(self, initial_theta: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
        """Return the edges that minimize the loss plus Σ thresholds·|θ|. `initial_theta` is not used."""
        threshold_matrix = np.zeros_like(self._scales)
        threshold_matrix[self.edges] = thresholds
        threshold_matrix = (threshold_matrix + threshold_matrix.T) / self._scales
        for iteration in range(self._max_iter):
            rho = self._rho
            previous_sparse = self._sparse
            eigenvalues, eigenvectors = np.linalg.eigh(rho * previous_sparse - self._dual - self._correlation)
            factor = eigenvectors * np.sqrt((eigenvalues + np.sqrt(eigenvalues**2 + 4 * rho)) / (2 * rho))
            self._dense = factor @ factor.T
            over_relaxed = 1.7 * self._dense - 0.7 * previous_sparse + self._dual / rho
            self._sparse = over_relaxed * compute_shrink_factors(np.abs(over_relaxed), threshold_matrix / rho)
            self._dual = rho * (over_relaxed - self._sparse)
            primal_residual = np.abs(self._dense - self._sparse).max()
            # Θ·Θ is the inverse Hessian, which converts the gradient error to an error in Θ, like the primal residual.
            gradient_error = rho * (self._sparse - previous_sparse)
            dual_residual = np.abs(self._dense @ gradient_error @ self._dense).max()
            self.converged = max(primal_residual, dual_residual) <= self._tol
            if self.converged:
                break
            if iteration % 10 == 9:
                self._rho *= np.clip(np.sqrt(primal_residual / max(dual_residual, 1e-300)), 0.2, 5)
        return (self._sparse / self._scales)[self.edges]

    def score_entries(self, theta: np.ndarray) -> np.ndarray:
        """Return the absolute dual variable of each edge."""
        return np.abs(self._dual[self.edges])

    def find_improving_swap(self, theta: np.ndarray, free_indices: np.ndarray, alpha: float, tol: float) -> None:
        """Return None: this loss has no swap search."""
        return


class TrimmedGraphicalLasso(EmpiricalCovariance):
    """Minimizes trace(SΘ) − log det Θ + alpha · Σ|Θij| over i ≠ j, excluding the h largest edges {i, j}.

    With h = 0 it equals scikit-learn's `GraphicalLasso`. `tol` bounds the residuals of Θ for standardized features.
    Fitted attributes: `precision_`, `covariance_`, `location_`, `free_` (the unpenalized pairs) and `n_iter_`.
    """

    def __init__(
        self, alpha: float = 0.01, h: int = 0, *, tol: float = 1e-6, max_iter: int = 2000, assume_centered: bool = False
    ) -> None:
        super().__init__(assume_centered=assume_centered)
        self.alpha = alpha
        self.h = h
        self.tol = tol
        self.max_iter = max_iter

    def fit(self, X: ArrayLike, y: None = None) -> Self:
        """Estimate the precision matrix of the samples `X`. `y` is ignored."""
        validate_hyperparameters(alpha=self.alpha, h=self.h, tol=self.tol, max_iter=self.max_iter)
        samples = validate_data(self, X, dtype=np.float64, ensure_min_samples=2, ensure_min_features=2)
        is_constant = (samples == (0 if self.assume_centered else samples[0])).all(axis=0)
        if is_constant.any():
            raise ValueError(f"Columns {format_names(is_constant.nonzero()[0])} of X never vary. Remove them.")
        self.location_ = np.zeros(samples.shape[1]) if self.assume_centered else samples.mean(axis=0)
        covariance = empirical_covariance(samples, assume_centered=self.assume_centered)
        loss = _GaussianLoss(covariance, self.tol, self.max_iter)
        solution = minimize_trimmed_objective(
            loss, np.zeros(len(loss.edges[0])), alpha=self.alpha, h=self.h, tol=self.tol, max_iter=self.max_iter
        )
        self.n_iter_ = solution.iteration_count
        if not loss.converged:
            warnings.warn(
                "The precision matrix did not converge. Raise max_iter or alpha, or lower h: "
                "there is no minimum when collinear columns are joined by unpenalized edges.",
                ConvergenceWarning,
                stacklevel=2,
            )
        self.free_ = np.transpose(loss.edges)[solution.free_indices]
        self.precision_ = loss.get_precision()
        self.covariance_ = np.linalg.inv(self.precision_)
        return self
