"""Linear regression with the trimmed ℓ1 penalty."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.model_selection import check_cv
from sklearn.utils.validation import check_is_fitted, validate_data

from nnslim.trimmed.least_squares import LeastSquares
from nnslim.trimmed.solver import minimize_trimmed_objective, validate_hyperparameters

DEFAULT_HS = (0, 1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 48, 64)


class _TrimmedRegressor(RegressorMixin, BaseEstimator):
    fit_intercept: bool
    tol: float
    max_iter: int

    def _validate_training_data(self, X: ArrayLike, y: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        features, targets = validate_data(self, X, y, dtype=np.float64, y_numeric=True)
        return features, targets.astype(np.float64)

    def _create_centered_loss(self, X: np.ndarray, y: np.ndarray) -> tuple[LeastSquares, np.ndarray, float]:
        """Return the loss with the intercept eliminated, and the means of `X` and `y` that restore it."""
        if not self.fit_intercept:
            return LeastSquares(X, y), np.zeros(X.shape[1]), 0.0
        centered = X - X[0]  # before the mean, so that a constant column becomes exactly zero
        mean_offset = np.ones(len(X)) @ centered / len(X)
        centered -= mean_offset
        return LeastSquares(centered, y - y.mean()), X[0] + mean_offset, y.mean()

    def _fit_coefficients(self, X: np.ndarray, y: np.ndarray, alpha: float, h: int) -> Self:
        loss, x_mean, y_mean = self._create_centered_loss(X, y)
        self.coef_, self.free_, self.n_iter_ = minimize_trimmed_objective(
            loss, np.zeros(X.shape[1]), alpha=alpha, h=h, tol=self.tol, max_iter=self.max_iter
        )
        self.intercept_ = float(y_mean - x_mean @ self.coef_)
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return `X @ coef_ + intercept_`."""
        check_is_fitted(self)
        return validate_data(self, X, reset=False) @ self.coef_ + self.intercept_


class TrimmedLasso(_TrimmedRegressor):
    """Minimizes ‖y − Xθ − b‖² / 2n + alpha · (the sum of all but the h largest |θ|).

    With h = 0 it equals scikit-learn's `Lasso`; with h at or above the feature count, no feature is penalized. The
    solver stops when no swap of a free feature decreases the loss by more than the fraction `tol`.
    Fitted attributes: `coef_`, `intercept_`, `free_` (the unpenalized features) and `n_iter_`.
    """

    def __init__(
        self, alpha: float = 1.0, h: int = 0, *, tol: float = 1e-4, max_iter: int = 1000, fit_intercept: bool = True
    ) -> None:
        self.alpha = alpha
        self.h = h
        self.tol = tol
        self.max_iter = max_iter
        self.fit_intercept = fit_intercept

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fit the coefficients to the features `X` and the targets `y`."""
        validate_hyperparameters(alpha=self.alpha, h=self.h, tol=self.tol, max_iter=self.max_iter)
        X, y = self._validate_training_data(X, y)
        return self._fit_coefficients(X, y, alpha=self.alpha, h=self.h)


class TrimmedLassoCV(_TrimmedRegressor):
    """`TrimmedLasso` with the h and alpha that minimize the cross-validated mean squared error.

    `alphas` is a list, or the size of a geometric grid from the smallest alpha that zeroes the lasso to `eps` times it.
    `hs` defaults to a grid from 0 to 64, limited to the feature count and to a third of the sample count.
    Additional fitted attributes: `alpha_`, `h_`, `alphas_`, `hs_` and `mse_path_` (indexed by h, alpha and fold).
    """

    def __init__(
        self,
        alphas: int | Sequence[float] = 16,
        hs: Sequence[int] | None = None,
        *,
        eps: float = 1e-3,
        cv: Any = None,
        tol: float = 1e-4,
        max_iter: int = 1000,
        fit_intercept: bool = True,
    ) -> None:
        self.alphas = alphas
        self.hs = hs
        self.eps = eps
        self.cv = cv
        self.tol = tol
        self.max_iter = max_iter
        self.fit_intercept = fit_intercept

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Select h and alpha by cross-validation, and refit on all of `X` and `y`."""
        X, y = self._validate_training_data(X, y)
        self.alphas_, self.hs_ = self._build_grid(X, y)
        fold_errors = [
            self._compute_fold_errors(X_train=X[train], y_train=y[train], X_test=X[test], y_test=y[test])
            for train, test in check_cv(self.cv).split(X, y)
        ]
        self.mse_path_ = np.stack(fold_errors, axis=-1)
        mean_errors = self.mse_path_.mean(axis=-1)
        # All alphas that zero every penalized entry tie up to rounding error. The first tie is the sparsest.
        h_index, alpha_index = np.argwhere(mean_errors <= mean_errors.min() * (1 + 1e-9))[0]
        self.h_ = int(self.hs_[h_index])
        self.alpha_ = float(self.alphas_[alpha_index])
        return self._fit_coefficients(X, y, alpha=self.alpha_, h=self.h_)

    def _build_grid(self, X: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the validated alphas in descending order and the values of h in ascending order."""
        if not 0 < self.eps <= 1:
            raise ValueError(f"eps must be above 0 and at most 1, not {self.eps}.")
        alphas: Any = self.alphas
        if isinstance(alphas, Integral):
            loss, _, _ = self._create_centered_loss(X, y)
            max_alpha = np.abs(loss.correlations).max()
            alphas = max_alpha * np.geomspace(1, self.eps, int(alphas))
        hs = [h for h in DEFAULT_HS if h <= min(X.shape[1], len(X) // 3)] if self.hs is None else self.hs
        if np.ndim(alphas) != 1 or np.ndim(hs) != 1 or not len(alphas) or not len(hs):
            raise ValueError("alphas and hs must each list at least one value.")
        for alpha in alphas:
            for h in hs:
                validate_hyperparameters(alpha=alpha, h=h, tol=self.tol, max_iter=self.max_iter)
        return np.unique(alphas)[::-1].astype(float), np.unique(hs)

    def _compute_fold_errors(
        self, X_train: np.ndarray, y_train: np.ndarray, X_test: np.ndarray, y_test: np.ndarray
    ) -> np.ndarray:
        """Return the held-out mean squared error of one fold, indexed by h and alpha."""
        loss, x_mean, y_mean = self._create_centered_loss(X_train, y_train)
        X_test = X_test - x_mean
        y_test = y_test - y_mean
        errors = np.empty((len(self.hs_), len(self.alphas_)))
        lasso_theta = np.zeros(X_train.shape[1])
        for alpha_index, alpha in enumerate(self.alphas_):
            lasso_theta = loss.solve_lasso(lasso_theta, np.full(len(lasso_theta), alpha))
            for h_index, h in enumerate(self.hs_):
                solution = minimize_trimmed_objective(
                    loss, lasso_theta, alpha=alpha, h=h, tol=self.tol, max_iter=self.max_iter
                )
                errors[h_index, alpha_index] = np.mean((y_test - X_test @ solution.theta) ** 2)
        return errors
