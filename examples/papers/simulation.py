"""The paper's regression problems, its proximal algorithm, and the methods that it compares."""

from collections.abc import Callable, Iterator
from itertools import repeat
from typing import NamedTuple

import numpy as np
from skglm.datafits import Quadratic
from skglm.penalties import L1, SCAD, MCPenalty
from skglm.solvers import AndersonCD
from sklearn.model_selection import KFold

from nnslim.trimmed.lasso import TrimmedLasso
from nnslim.trimmed.penalty import TrimmingWeights, compute_shrink_factors
from nnslim.trimmed.solver import iterate_alternating_steps

DESIGNS = ("incoherent", "non-incoherent")
BASELINES = {"SCAD": lambda alpha: SCAD(alpha, 3.0), "MCP": lambda alpha: MCPenalty(alpha, 2.5), "lasso": L1}
METHODS = ("trimmed", *BASELINES)
ALPHAS = np.logspace(1, -3, 21)
ZERO = 1e-6  # one threshold for every method
RATE = 0.01  # the step on w, which the slides do not give


class Problem(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    truth: np.ndarray

    def is_recovered(self, theta: np.ndarray) -> np.ndarray:
        """Whether an estimate, or each of a path, has exactly the true support."""
        return ((np.abs(theta) > ZERO) == (self.truth != 0)).all(axis=-1)

    def is_ordered(self, theta: np.ndarray) -> np.ndarray:
        """Whether every true feature is larger than every other."""
        return np.abs(theta[..., self.truth != 0]).min(axis=-1) > np.abs(theta[..., self.truth == 0]).max(axis=-1)

    def compute_error(self, theta: np.ndarray) -> np.ndarray:
        return np.linalg.norm(theta - self.truth, axis=-1)


def simulate_problem(design: str, n: int, p: int, k: int, trial: int, signal: float = 5) -> Problem:
    rng = np.random.default_rng([DESIGNS.index(design), n, p, trial])
    covariance = np.eye(p)
    if design == "incoherent":
        covariance = 0.3 * covariance + 0.7
    else:
        covariance[k, :k] = covariance[:k, k] = 2 / k
    X = rng.normal(size=(n, p)) @ np.linalg.cholesky(covariance).T
    truth = np.concatenate([rng.normal(0, signal, k), np.zeros(p - k)])
    return Problem(X, X @ truth + rng.normal(size=n), truth)


def fit_method(method: str, X: np.ndarray, y: np.ndarray, alpha: float, h: int, start: np.ndarray) -> np.ndarray:
    """`TrimmedLasso` takes no start, and the others take no h."""
    if method == "trimmed":
        return TrimmedLasso(alpha, h, fit_intercept=False).fit(X, y).coef_
    solver = AndersonCD(fit_intercept=False)
    return solver.solve(np.asfortranarray(X), y, Quadratic(), BASELINES[method](alpha), start.copy(), X @ start)[0]


def fit_path(method: str, X: np.ndarray, y: np.ndarray, h: int, k: int) -> np.ndarray:
    """A row for each of ALPHAS, each started from the last. Once far too dense to be the support, it stays as it is."""
    X, thetas = np.asfortranarray(X), [np.zeros(X.shape[1])]
    for alpha in ALPHAS:
        dense = np.count_nonzero(thetas[-1]) > min(5 * k, 0.8 * len(X))
        thetas.append(thetas[-1] if dense else fit_method(method, X, y, alpha, h, thetas[-1]))
    return np.array(thetas[1:])


def compute_validation_errors(method: str, problem: Problem, k: int) -> np.ndarray:
    """The five-fold squared error at each of ALPHAS."""
    X, y, _ = problem
    return sum(((fit_path(method, X[a], y[a], k, k) @ X[b].T - y[b]) ** 2).sum(axis=1) for a, b in KFold(5).split(X))


def create_proximal_step(problem: Problem, alpha: float) -> Callable[..., np.ndarray]:
    """One proximal gradient step of size 1/L, as a function of θ, w and an optional linear term of the loss."""
    X, y, _ = problem
    size = len(X) / np.linalg.norm(X, 2) ** 2

    def step(theta: np.ndarray, weights: np.ndarray, linear_term: np.ndarray | float = 0) -> np.ndarray:
        moved = theta - size * ((X @ theta - y) @ X / len(X) + linear_term)
        return moved * compute_shrink_factors(np.abs(moved), size * alpha * weights)

    return step


def iterate_alternating(
    problem: Problem, alpha: float, h: int, start: np.ndarray, rate: float = RATE
) -> Iterator[np.ndarray]:
    """The paper's algorithm: one proximal step on θ, then one projected step on w, without end."""
    return iterate_alternating_steps(
        start, TrimmingWeights(len(start), h), create_proximal_step(problem, alpha), repeat(rate)
    )
