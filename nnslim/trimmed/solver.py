"""Minimizes loss(θ) + α Σ w·|θ| by alternating between θ and the trimming weights w.

The free set is the h entries with w = 0, which are unpenalized.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator
from numbers import Integral, Real
from typing import NamedTuple, Protocol

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_scalar

from nnslim.trimmed.penalty import TrimmingWeights

RELAXED_STEP_SIZES = (1.0, 1.0)  # the steps on w before it is rounded, with norms relative to the h-th largest


def iterate_alternating_steps(
    theta: np.ndarray,
    trimming: TrimmingWeights,
    update_theta: Callable[[np.ndarray, np.ndarray], np.ndarray],
    rates: Iterable[float],
    compute_norms: Callable[[np.ndarray], np.ndarray] = np.abs,
) -> Iterator[np.ndarray]:
    """Run one iteration of Yun et al. (2019) for each step size in `rates`, and yield θ.

    `update_theta(θ, w)` decreases the objective in θ, and then `trimming` takes a step on `compute_norms(θ)`.
    """
    for rate in rates:
        theta = update_theta(theta, trimming.weights)
        trimming.step(compute_norms(theta), rate)
        yield theta


class ConvexLoss(Protocol):
    """A convex loss of the penalized vector θ."""

    def solve_lasso(self, initial_theta: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
        """Return the θ that minimizes the loss plus Σ thresholds·|θ|."""

    def score_entries(self, theta: np.ndarray) -> np.ndarray:
        """Return scores that rank the entries of the solution `theta` by the gain from leaving them unpenalized."""

    def find_improving_swap(
        self, theta: np.ndarray, free_indices: np.ndarray, alpha: float, tol: float
    ) -> np.ndarray | None:
        """Return a θ with a different free set and a lower objective, or None if none is found."""


class Solution(NamedTuple):
    """A local minimum of the trimmed objective."""

    theta: np.ndarray
    free_indices: np.ndarray  # the h unpenalized entries
    iteration_count: int


def validate_hyperparameters(alpha: float, h: int, tol: float, max_iter: int) -> None:
    """Raise TypeError or ValueError unless `alpha`, `tol` and `h` are finite and non-negative, and `max_iter` ≥ 1."""
    for name, value in (("alpha", alpha), ("tol", tol)):
        if not np.isfinite(check_scalar(value, name, Real, min_val=0)):
            raise ValueError(f"{name} must be finite, not {value}.")
    check_scalar(h, "h", Integral, min_val=0)
    check_scalar(max_iter, "max_iter", Integral, min_val=1)


def minimize_trimmed_objective(
    loss: ConvexLoss, initial_theta: np.ndarray, alpha: float, h: int, tol: float, max_iter: int
) -> Solution:
    """Return a local minimum. w starts uniform, so the first step is convex and `initial_theta` is a warm start."""
    size = len(initial_theta)
    h = min(h, size)
    if h in (0, size):
        return Solution(loss.solve_lasso(initial_theta, np.full(size, 0.0 if h else alpha)), np.arange(h), 1)

    def compute_relative_norms(theta: np.ndarray) -> np.ndarray:
        top_norms = np.sort(np.abs(theta))[-h:]
        return np.abs(theta) / top_norms[top_norms > 0].min() if top_norms.any() else np.abs(theta)

    *_, theta = iterate_alternating_steps(
        initial_theta,
        trimming=TrimmingWeights(size, h),
        update_theta=lambda current_theta, weights: loss.solve_lasso(current_theta, alpha * weights),
        rates=RELAXED_STEP_SIZES,
        compute_norms=compute_relative_norms,
    )
    # From here on w is binary. A gradient step would leave it fractional on zero entries, which is not a minimum.
    free_indices = np.arange(0)
    for iteration in range(max_iter):
        top_indices = _select_top_entries(theta, h, loss)
        if free_indices.size and np.abs(theta[top_indices]).sum() <= np.abs(theta[free_indices]).sum():
            swapped_theta = loss.find_improving_swap(theta, free_indices, alpha=alpha, tol=tol)
            if swapped_theta is None:
                return Solution(theta, free_indices, len(RELAXED_STEP_SIZES) + iteration)
            theta = swapped_theta
            top_indices = _select_top_entries(theta, h, loss)
        free_indices = top_indices
        thresholds = np.full(size, float(alpha))
        thresholds[free_indices] = 0
        theta = loss.solve_lasso(theta, thresholds)
    warnings.warn("The unpenalized set was still changing. Raise max_iter.", ConvergenceWarning, stacklevel=3)
    return Solution(theta, free_indices, len(RELAXED_STEP_SIZES) + max_iter)


def _select_top_entries(theta: np.ndarray, h: int, loss: ConvexLoss) -> np.ndarray:
    """Return the sorted indices of the `h` largest |theta|. Ties among zeros are broken by `loss.score_entries`."""
    sort_keys = [np.abs(theta)] if np.count_nonzero(theta) >= h else [loss.score_entries(theta), np.abs(theta)]
    return np.sort(np.lexsort(sort_keys)[-h:])
