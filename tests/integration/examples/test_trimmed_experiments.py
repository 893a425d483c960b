"""The quick mode of each experiment in examples/papers reproduces the paper's effect and writes its plot."""

import importlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from torch.utils._python_dispatch import TorchDispatchMode

from tests.helpers.builders import compute_relative_error
from tests.helpers.paths import REPOSITORY_ROOT

PAPERS = REPOSITORY_ROOT / "examples" / "papers"


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.syspath_prepend(PAPERS)

    def run(name, argument=True, plot=True):
        result = importlib.import_module(name).main(argument)
        assert not plot or Path(f"results/{name}.png").read_bytes().startswith(b"\x89PNG")
        return result

    return run


def check_fit_time(quick, monkeypatch):
    """Assert that each column reports the time of its own estimator, on a clock that only `fit` advances.

    The timed trimmed fits must also recover the true coefficients.
    """
    script = importlib.import_module("fit_time")
    clock = SimpleNamespace(seconds=0.0)
    clock.perf_counter = lambda: clock.seconds
    monkeypatch.setattr(script, "time", clock)
    trimmed_coefficients = []

    def set_fit_duration(estimator_class, seconds):
        original_fit = estimator_class.fit

        def fit(estimator, X, y):
            clock.seconds += seconds
            original_fit(estimator, X, y)
            if estimator_class is script.TrimmedLasso:
                trimmed_coefficients.append(estimator.coef_)
            return estimator

        monkeypatch.setattr(estimator_class, "fit", fit)

    set_fit_duration(script.TrimmedLasso, 0.003)
    set_fit_duration(script.MCPRegression, 0.007)
    milliseconds = quick("fit_time", plot=False)
    assert set(milliseconds) == {("incoherent", 0.3), ("non-incoherent", 0.3)}
    np.testing.assert_allclose(list(milliseconds.values()), [[3, 7], [3, 7]])
    for design, coefficients in zip(script.DESIGNS, trimmed_coefficients, strict=True):
        *_, true_coefficients = script.simulate_problem(design, 1000, 512, 32, 0)
        assert np.count_nonzero(coefficients) == 32
        assert compute_relative_error(coefficients, true_coefficients) < 0.015


@pytest.mark.slow
def test_skglm_experiments_reproduce_paper_effects(quick, monkeypatch):
    """These share one test so that only one process waits for numba to compile."""
    pytest.importorskip("skglm")
    trimmed, *baselines = np.mean([rates[0] for rates in quick("support_recovery").values()], axis=0)
    assert trimmed > max(baselines)

    scores = quick("choice_of_h")
    for design in ("incoherent", "non-incoherent"):
        assert scores[design, 16][2] < min(scores[design, 8][2], scores[design, 26][2])

    errors = quick("stationary_points")
    assert errors["incoherent", "trimmed"].max() < errors["incoherent", "lasso"].min()

    ends = quick("convergence")[20][0, :, -1]
    assert ends[1] == pytest.approx(ends[2], rel=1e-3)  # the alternating algorithm and DC

    check_fit_time(quick, monkeypatch)


def test_trimmed_graphical_lasso_beats_plain(quick):
    means = quick("graphical")
    assert means[1600, "trimmed"][0] > means[1600, "plain"][0]
    assert means[1600, "trimmed"][2] < means[1600, "plain"][2]


def test_trimming_recovers_input_structure(quick):
    scores = quick("input_structure")
    (true, false, error), plain = scores["near-true", "trimmed"][0], scores["near-true", "plain"][0]
    assert (true, false) == (16, 0) and error < 0.1 * plain[2]


def test_lenet_300_100_reaches_target_widths_with_low_error(quick):
    outcomes = quick("lenet_300_100", None)
    assert {runs[0].widths for runs in outcomes.values()} == {"32-8-8"}
    assert outcomes["trimmed", 0.3][0].error < 10


@pytest.mark.slow
def test_bayesian_lenet_meets_size_with_low_error(quick):
    _, (bayes,), (half,), (planned,) = quick("bayesian_lenet_300_100", None).values()
    assert bayes.widths == "32-20-12" and max(half.params, planned.params) <= 900
    assert max(bayes.error, half.error, planned.error) < 10


@pytest.mark.slow
def test_lenet_5_reaches_target_widths_with_low_error(quick):
    (original,), (pruned,) = quick("lenet_5", None).values()
    assert pruned.widths == "5-10-25-16"
    assert pruned.error < original.error + 4


def test_compared_methods_have_equal_size(quick):
    outcomes = quick("compare_methods", None)
    assert len({runs[0].params for runs in outcomes.values()}) == 1
    assert outcomes["digits", "trimmed"][0].error < 15


class OperatorCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        return func(*args, **kwargs or {})


def test_epoch_time_reports_overhead_of_each_penalty(quick, monkeypatch):
    """The clock counts torch operator calls, so the ratios are deterministic."""
    with OperatorCounter() as counter:
        clock = SimpleNamespace(process_time=lambda: counter.count)
        monkeypatch.setattr(importlib.import_module("epoch_time"), "time", clock)
        ratios = quick("epoch_time", plot=False)
    expected = {"--method trimmed": 1.9, "--method trimmed-bayes": 2.9, "TrimmedPenalty.step": 2.1}
    assert {name: ratio.item() for name, ratio in ratios.items()} == pytest.approx(expected, rel=0.2)
