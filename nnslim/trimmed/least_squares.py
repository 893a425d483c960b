"""The loss ‖y − Xθ‖² / 2n, with an exact active-set solver for its weighted lasso."""

import warnings

import numpy as np
from scipy.linalg.lapack import dposv
from sklearn.exceptions import ConvergenceWarning

DAMPING = 1e-11  # relative to the diagonal; with collinear columns, a step follows their null space until one is zero
KKT_TOLERANCE = 1e-10  # for the optimality conditions, relative to the RMS of y


class LeastSquares:
    """The least-squares ConvexLoss. A row of the Gram matrix is computed and cached when its column becomes active."""

    def __init__(self, X: np.ndarray, y: np.ndarray) -> None:
        self._X = X
        self._sample_count, feature_count = X.shape
        self.correlations = y @ X / self._sample_count
        self._target_mean_square = y @ y / self._sample_count
        diagonal = np.einsum("ij,ij->j", X, X) / self._sample_count
        self._diagonal = np.where(diagonal > 0, diagonal, 1)
        self._column_rms = np.sqrt(self._diagonal)
        self._gram_cache = np.empty((min(feature_count, 512), feature_count))
        self._cache_indices = np.full(feature_count, -1)  # the cache row of each column, or -1
        self._cached_count = 0

    def _cache_gram_rows(self, columns: np.ndarray) -> np.ndarray:
        """Compute the missing Gram rows of `columns`, and return the indices of all their rows in the cache."""
        new_columns = columns[self._cache_indices[columns] < 0]
        if new_columns.size:
            start = self._cached_count
            stop = start + len(new_columns)
            if stop > len(self._gram_cache):
                feature_count = len(self._cache_indices)
                resized_cache = np.empty((min(2 * stop, feature_count), feature_count))
                resized_cache[:start] = self._gram_cache[:start]
                self._gram_cache = resized_cache
            scaled_columns = self._X.take(new_columns, axis=1).T / self._sample_count
            if len(new_columns) > 6:
                self._gram_cache[start:stop] = scaled_columns @ self._X
            else:  # BLAS repacks X for a matrix product, which costs more than a few vector products
                self._gram_cache[start:stop] = [column @ self._X for column in scaled_columns]
            self._cache_indices[new_columns] = np.arange(start, stop)
            self._cached_count = stop
        return self._cache_indices[columns]

    def _get_gram_rows(self, columns: np.ndarray) -> np.ndarray:
        cache_indices = self._cache_gram_rows(columns)  # may reallocate _gram_cache, so it must run first
        return self._gram_cache[cache_indices]

    def compute_gradient(self, theta: np.ndarray) -> np.ndarray:
        """Return the gradient of the loss at `theta`."""
        support = theta.nonzero()[0]
        theta_by_cache_row = np.bincount(self._cache_gram_rows(support), theta[support])
        return theta_by_cache_row @ self._gram_cache[: len(theta_by_cache_row)] - self.correlations

    def compute_loss(self, theta: np.ndarray) -> float:
        """Return the loss at `theta`."""
        return float(self._target_mean_square + theta @ (self.compute_gradient(theta) - self.correlations)) / 2

    def score_entries(self, theta: np.ndarray) -> np.ndarray:
        """Return the absolute gradient at `theta`, relative to the RMS of each column."""
        return np.abs(self.compute_gradient(theta)) / self._column_rms

    def solve_lasso(self, initial_theta: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
        """Return the θ that minimizes the loss plus Σ thresholds·|θ|, starting from `initial_theta`."""
        theta = initial_theta.copy()
        for _ in range(100 + 10 * len(theta)):
            gradient = self.compute_gradient(theta)
            signs = np.sign(theta)
            active = signs.nonzero()[0]
            violations = (np.abs(gradient + thresholds * signs) - thresholds * (signs == 0)) / self._column_rms
            is_violated = violations > KKT_TOLERANCE * np.sqrt(self._target_mean_square)
            if not is_violated.any():
                return theta
            entering = (is_violated & (signs == 0)).nonzero()[0]
            max_entering = max(8, min(max(32, len(active)), (self._sample_count - len(active)) // 4))
            entering = entering[np.argsort(-violations[entering])[:max_entering]]
            signs[entering] = -np.sign(gradient[entering])
            working_set = np.concatenate([active, entering])
            theta[working_set] = _minimize_on_orthant(
                gram=self._get_gram_rows(working_set).take(working_set, axis=1),
                theta=theta[working_set],
                gradient=(gradient + thresholds * signs)[working_set],
                signs=(signs * (thresholds > 0))[working_set],
            )
        warnings.warn("The lasso step did not converge: X is too ill-conditioned.", ConvergenceWarning, stacklevel=2)
        return theta

    def find_improving_swap(
        self, theta: np.ndarray, free_indices: np.ndarray, alpha: float, tol: float
    ) -> np.ndarray | None:
        """Return θ after the best swap of a free and a penalized column, with the other free columns refitted.

        Return None if that decreases the objective by no more than `tol` times the loss.
        """
        gram_rows = self._get_gram_rows(free_indices)
        gradient = self.compute_gradient(theta)
        inverse = _solve_damped(gram_rows[:, free_indices], np.eye(len(free_indices)))
        coefficients = inverse @ gram_rows  # of each column, regressed on the free columns
        residual_variances = self._diagonal - np.einsum("ij,ij->j", coefficients, gram_rows)
        inverse_diagonal = inverse.diagonal()[:, None]
        removal_multipliers = theta[free_indices, None] / inverse_diagonal
        # The following matrices are indexed by [removed free column, added column].
        gradients = gradient - coefficients * removal_multipliers
        curvatures = residual_variances + coefficients**2 / inverse_diagonal
        curvatures = curvatures.clip(min=1e-8 * self._diagonal)
        gains = gradients**2 / curvatures - theta[free_indices, None] * removal_multipliers + 2 * alpha * np.abs(theta)
        gains[:, free_indices] = -np.inf
        removed, added = np.unravel_index(gains.argmax(), gains.shape)
        step = -gradients[removed, added] / curvatures[removed, added]
        swapped_theta = theta.copy()
        swapped_theta[free_indices] -= step * coefficients[:, added]
        swapped_theta[free_indices] -= (
            inverse[removed] * swapped_theta[free_indices[removed]] / inverse_diagonal[removed]
        )
        swapped_theta[free_indices[removed]] = 0
        swapped_theta[added] = theta[added] + step
        # Recompute the gain from the loss: with collinear free columns, rounding error dominates the estimate.
        initial_loss = self.compute_loss(theta)
        gain = initial_loss - self.compute_loss(swapped_theta) + alpha * abs(theta[added])
        return swapped_theta if gain > max(tol * initial_loss, KKT_TOLERANCE * self._target_mean_square) else None


def _solve_damped(gram: np.ndarray, right_hand_side: np.ndarray) -> np.ndarray:
    """Solve by Cholesky factorization of the damped `gram`, or by least squares if that fails."""
    damped = gram.copy()
    damped.flat[:: len(gram) + 1] = gram.diagonal() * (1 + DAMPING) + (gram.diagonal() == 0)
    _, solution, error_code = dposv(damped.T, right_hand_side, lower=True, overwrite_a=True)
    return np.linalg.lstsq(gram, right_hand_side)[0] if error_code else solution


def _minimize_on_orthant(gram: np.ndarray, theta: np.ndarray, gradient: np.ndarray, signs: np.ndarray) -> np.ndarray:
    """Minimize a quadratic with Newton steps, in place. An entry that would violate `signs` is fixed at zero."""
    active = np.arange(len(theta))
    while active.size:
        current = theta[active]
        step = -_solve_damped(gram, gradient)
        crosses_zero = signs * (current + step) < 0
        if not crosses_zero.any():
            theta[active] += step
            break
        is_blocked = crosses_zero & (current == 0)
        if not is_blocked.any():
            step_limits = np.where(crosses_zero, -current / np.where(crosses_zero, step, 1), np.inf)
            # The projected step can zero many entries at once, but only the truncated step guarantees descent.
            projected_step = np.where(crosses_zero, -current, step)
            truncated_step = np.where(step_limits == step_limits.min(), -current, step_limits.min() * step)
            step = min(projected_step, truncated_step, key=lambda delta: delta @ (gradient + gram @ delta / 2))
            theta[active] = current + step
            gradient = gradient + gram @ step
            is_blocked = crosses_zero & (theta[active] == 0)
        remaining = (~is_blocked).nonzero()[0]
        active = active[remaining]
        signs = signs[remaining]
        gradient = gradient[remaining]
        gram = gram[remaining].take(remaining, axis=1)
    return theta
