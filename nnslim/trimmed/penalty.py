"""The trimmed penalty: Σ w·norm over trimming weights 0 ≤ w ≤ 1 that sum to size − h.

At the minimum over w, the h largest norms are unpenalized. A norm is the absolute value of one coefficient, or the
ℓ2 norm of a group.
"""

import math
from typing import Any

import numpy as np


def project_capped_simplex(values: np.ndarray, total: float) -> np.ndarray:
    """Return the w nearest to `values` with 0 ≤ w ≤ 1 and Σw = `total`: clip(values + shift, 0, 1) for one shift."""
    values = np.asarray(values, np.float64)
    if not 0 <= total <= len(values):
        raise ValueError(f"{len(values)} weights between 0 and 1 cannot sum to {total}.")
    if not np.isfinite(values).all():
        raise ValueError("Cannot project values that are not finite.")
    if total in (0, len(values)):
        return np.full(len(values), float(total > 0))
    # Relative to the ⌈total⌉-th largest value, the shift lies in [0, 1], so large values cause no loss of precision.
    pivot = np.partition(values, -math.ceil(total))[-math.ceil(total)]
    centered = (values - pivot).clip(-1, 1)
    # The sum is piecewise linear in the shift: its slope rises where a weight leaves 0, and falls where one reaches 1.
    breakpoints = np.concatenate([-centered, 1 - centered])
    order = np.argsort(breakpoints)
    breakpoints = breakpoints[order]
    slopes = np.where(order < len(values), 1, -1).cumsum()
    sums = np.concatenate([[0], (slopes[:-1] * np.diff(breakpoints)).cumsum()])
    weights = (centered + np.interp(total, sums, breakpoints)).clip(0, 1)
    weights[weights < 1e-12] = 0  # rounding error must not penalize a free entry
    weights[weights > 1 - 1e-12] = 1
    return weights


def compute_shrink_factors(norms: Any, thresholds: Any) -> Any:
    """Return the soft-thresholding factors max(0, 1 − thresholds / norms), for NumPy arrays or torch tensors."""
    return (norms - thresholds).clip(min=0) / (norms + (norms == 0))


class TrimmingWeights:
    """The `size` trimming weights w of one penalty. w = 0 is unpenalized; h = 0 gives w = 1, the untrimmed penalty."""

    def __init__(self, size: int, h: int, start: np.ndarray | None = None) -> None:
        """Initialize w to the projection of `start`, or uniformly if that is None."""
        if not 0 <= h <= size:
            raise ValueError(f"h must be between 0 and {size}, not {h}.")
        if start is not None and np.shape(start) != (size,):
            raise ValueError(f"start must have shape ({size},), not {np.shape(start)}.")
        self.size = size
        self.h = h
        self.weights = project_capped_simplex(np.zeros(size) if start is None else start, size - h)

    def step(self, norms: np.ndarray, rate: float) -> None:
        """Take one projected gradient step on w with the step size `rate`."""
        self.weights = project_capped_simplex(self.weights - rate * norms, self.size - self.h)

    def get_kept_indices(self, norms: np.ndarray) -> np.ndarray:
        """Return the sorted indices of the h smallest weights, breaking ties by the larger of `norms`."""
        return np.sort(np.lexsort((-norms, self.weights))[: self.h])

    def compute_penalty(self, norms: np.ndarray) -> float:
        """Return Σ w·norms."""
        return float(self.weights @ norms)
