"""Confidence intervals and verdicts for speed-ups."""

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from nnslim.benchmark.speedup import compute_speedup


def test_two_runs_give_bounded_interval_or_none():
    stable, noisy = compute_speedup([2.0, 2.01], [1.0, 1.0]), compute_speedup([2.0, 3.0], [1.0, 1.0])
    assert 1 < stable.low < stable.value < stable.high < 3
    assert (noisy.low, noisy.high, noisy.verdict) == (None, None, "too few runs to tell")


RUNS = st.lists(st.tuples(st.floats(0.01, 100), st.floats(0.01, 100)), min_size=2, max_size=20)


@given(RUNS)
def test_swapping_models_inverts_interval(pairs):
    first, second = zip(*pairs, strict=True)
    forward, backward = compute_speedup(first, second), compute_speedup(second, first)
    if forward.low is None:  # the interval is too wide to report
        assert backward.high is None and forward.value == pytest.approx(1 / backward.value)
        return
    assert forward.low < forward.value < forward.high
    assert (forward.value, forward.low) == pytest.approx((1 / backward.value, 1 / backward.high))


def test_interval_matches_paired_t_interval():
    first, second = np.random.default_rng(0).lognormal(0, 0.2, (2, 10))
    expected = scipy.stats.ttest_rel(np.log(first), np.log(second)).confidence_interval(0.99)
    gain = compute_speedup(first, second)
    assert (gain.low, gain.high) == pytest.approx(np.exp(expected))


@pytest.mark.parametrize(("cost", "verdict"), [(1, "no measurable change"), (1.2, "slower"), (0.8, "faster")])
def test_verdicts_hold_under_noise_and_shared_drift(cost, verdict):
    rng = np.random.default_rng(0)
    trials = rng.lognormal(0, 0.5, (200, 1, 10)) * rng.lognormal(0, 0.05, (200, 2, 10))
    assert sum(compute_speedup(first, cost * second).verdict == verdict for first, second in trials) >= 194


def test_single_run_or_tiny_change_is_inconclusive():
    assert compute_speedup([2], [1]).verdict == "one run only"
    assert compute_speedup([1.001] * 10, [1] * 10).verdict == "no measurable change"
