"""The trimmed lasso and trimmed graphical lasso estimators."""

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.covariance import GraphicalLasso
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Lasso, LinearRegression
from sklearn.model_selection import cross_val_score
from sklearn.utils.estimator_checks import check_estimator

from nnslim.trimmed.graphical import TrimmedGraphicalLasso
from nnslim.trimmed.lasso import TrimmedLasso, TrimmedLassoCV

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")


def make_regression(n, p, k, seed=0):
    """Return (X, y) with correlated, uncentred columns, of which the first `k` are relevant."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p)) + rng.normal(size=(n, 1)) + 3
    return X, X[:, :k] @ (rng.uniform(1, 4, k) * rng.choice([-1, 1], k)) + rng.normal(size=n) + 7


def sample_chain_graph(n, p):
    precision = np.eye(p) + 0.4 * (np.eye(p, k=1) + np.eye(p, k=-1))
    return np.random.default_rng(0).multivariate_normal(np.ones(p), np.linalg.inv(precision), n), precision


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "estimator",
    [
        TrimmedLasso(),
        TrimmedLasso(0.1, 8),
        TrimmedLassoCV(3, cv=3),
        TrimmedGraphicalLasso(),
        TrimmedGraphicalLasso(h=2),
    ],
    ids=repr,
)
def test_passes_scikit_learn_estimator_checks(estimator):
    check_estimator(estimator)


@pytest.mark.parametrize("n, p", [(200, 20), (40, 60)])
@pytest.mark.parametrize("alpha", [1, 0.02])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_zero_h_matches_lasso(n, p, alpha, fit_intercept):
    X, y = make_regression(n, p, 5)
    ours = TrimmedLasso(alpha, fit_intercept=fit_intercept).fit(X, y)
    theirs = Lasso(alpha, fit_intercept=fit_intercept, tol=1e-12, max_iter=10**6).fit(X, y)
    np.testing.assert_allclose([*ours.coef_, ours.intercept_], [*theirs.coef_, theirs.intercept_], atol=1e-6)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.integers(2, 30),
    st.integers(3, 40),
    st.integers(0, 45),
    st.sampled_from([0, 1e-3, 0.1, 100]),
    st.sampled_from(["plain", "twins", "constant", "scaled", "exact"]),
)
def test_fit_is_stationary_with_largest_coefficients_unpenalized(n, p, h, alpha, flaw):
    X, y = make_regression(n, p, 2, seed=[n, p, h])
    if flaw == "twins":
        X[:, 2] = X[:, 0]
    elif flaw == "constant":
        X[:, 2] = 0.1
    elif flaw == "scaled":
        X *= np.geomspace(1e-3, 1e3, p)
    elif flaw == "exact":
        y = X[:, 0]
    model = TrimmedLasso(alpha, h).fit(X, y)
    free, sizes = np.isin(np.arange(p), model.free_), np.abs(model.coef_)
    assert free.sum() == min(h, p)
    assert sizes[free].min(initial=np.inf) >= sizes[~free].max(initial=0) - 1e-9
    gradient, limit = (X - X.mean(0)).T @ (y - model.predict(X)) / n, alpha * ~free
    excess = np.where(sizes > 0, np.abs(gradient - limit * np.sign(model.coef_)), np.abs(gradient) - limit)
    assert (excess <= 1e-7 * (1 + X.std(0))).all()


def test_unpenalized_coefficients_are_not_shrunk():
    X, y = make_regression(100, 150, 6)
    model = TrimmedLasso(0.5, 6).fit(X, y)
    assert model.coef_.nonzero()[0].tolist() == model.free_.tolist() == list(range(6))
    np.testing.assert_allclose(model.coef_[:6], LinearRegression().fit(X[:, :6], y).coef_)


@pytest.mark.parametrize("seed", range(5))
def test_no_single_swap_improves_fit_at_large_alpha(seed):
    X, y = make_regression(25, 9, 6, seed)
    model = TrimmedLasso(1e6, 3, tol=0).fit(X, y)
    nearby = [list(subset) for subset in combinations(range(9), 3) if len({*subset} & {*model.free_}) >= 2]
    best = max(LinearRegression().fit(X[:, subset], y).score(X[:, subset], y) for subset in nearby)
    assert model.score(X, y) == pytest.approx(best)


def test_cross_validation_finds_support_and_matches_separate_fits():
    X, y = make_regression(120, 40, 4)
    model = TrimmedLassoCV([3, 0.1, 0.01], [0, 2, 4, 12]).fit(X, y)
    assert model.h_ == 4
    assert model.free_.tolist() == [0, 1, 2, 3]
    np.testing.assert_array_equal(model.coef_, TrimmedLasso(model.alpha_, 4).fit(X, y).coef_)
    separate = cross_val_score(TrimmedLasso(0.1, 2), X, y, scoring="neg_mean_squared_error")
    np.testing.assert_allclose(model.mse_path_[1, 1], -separate, rtol=1e-6)


@pytest.mark.parametrize("n, alpha", [(200, 0.01), (200, 0.2), (10, 0.2)])
def test_zero_h_matches_graphical_lasso(n, alpha):
    X = sample_chain_graph(n, 12)[0] * np.linspace(0.5, 2, 12)
    ours, theirs = (
        TrimmedGraphicalLasso(alpha).fit(X),
        GraphicalLasso(alpha, tol=1e-7, enet_tol=1e-10, max_iter=999).fit(X),
    )
    np.testing.assert_allclose(ours.precision_, theirs.precision_, atol=2e-5)
    np.testing.assert_allclose(ours.covariance_, theirs.covariance_, atol=1e-4)
    assert ours.score(X) == pytest.approx(theirs.score(X), abs=1e-4)


@pytest.mark.parametrize("alpha", [0.2, 100])
def test_unpenalized_edges_recover_graph_and_fit_covariance(alpha):
    X, precision = sample_chain_graph(2000, 8)
    model = TrimmedGraphicalLasso(alpha, 7).fit(X)
    assert model.free_.tolist() == [[i, i + 1] for i in range(7)]
    assert ((model.precision_ != 0) == (precision != 0)).all()
    np.testing.assert_allclose(model.covariance_[precision != 0], np.cov(X.T, bias=True)[precision != 0], atol=1e-4)


def test_unbounded_objective_warns_and_stays_positive_definite():
    X = sample_chain_graph(50, 3)[0][:, [0, 0, 1, 2]]
    with pytest.warns(ConvergenceWarning, match="collinear"):
        model = TrimmedGraphicalLasso(0.1, 1, max_iter=200).fit(X)
    assert np.linalg.eigvalsh(model.precision_).min() > 0


@pytest.mark.parametrize(
    "estimator, message",
    [
        (TrimmedLasso(alpha=-1), "alpha"),
        (TrimmedLasso(alpha=np.nan), "alpha"),
        (TrimmedLasso(h=1.5), "h must"),
        (TrimmedLassoCV(hs=[]), "hs"),
        (TrimmedLassoCV(hs=[-1]), "h =="),
        (TrimmedLassoCV(eps=0), "eps"),
        (TrimmedGraphicalLasso(max_iter=0), "max_iter"),
        (TrimmedGraphicalLasso(), "Columns 3 of X never vary"),
    ],
)
def test_invalid_parameters_are_named(estimator, message):
    X, y = make_regression(20, 4, 2)
    X[:, 3] = 1
    with pytest.raises((ValueError, TypeError), match=message):
        estimator.fit(X, y)
