"""Estimate a speed-up and its confidence interval from paired runs."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

CONFIDENCE = 0.99
MAX_INTERVAL_RATIO = 10  # an interval whose ends are further than this factor from the estimate is not reported
MIN_LOG_MARGIN = 0.005  # a smaller relative change is never reported as significant


@dataclass(frozen=True)
class Speedup:
    """The ratio of the baseline's latency to another model's, with its confidence interval."""

    value: float
    low: float | None  # None if there are too few runs
    high: float | None
    runs: int = field(default=1, repr=False)

    @property
    def verdict(self) -> str:
        """Whether the interval shows a significant change, as text."""
        if self.low is None or self.high is None:
            return "one run only" if self.runs < 2 else "too few runs to tell"
        if self.low > 1:
            return "faster"
        return "slower" if self.high < 1 else "no measurable change"


def compute_speedup(baseline: Sequence[float], other: Sequence[float]) -> Speedup:
    """Return the geometric mean of the paired latency ratios `baseline` / `other`, with a Student's t interval."""
    log_ratios = np.log(np.divide(baseline, other))
    run_count = len(log_ratios)
    mean = log_ratios.mean()
    if run_count < 2:
        return Speedup(float(np.exp(mean)), low=None, high=None)
    from scipy.special import stdtrit

    t_quantile = stdtrit(run_count - 1, (1 + CONFIDENCE) / 2)
    margin = max(t_quantile * log_ratios.std(ddof=1) / np.sqrt(run_count), MIN_LOG_MARGIN)
    if margin > np.log(MAX_INTERVAL_RATIO):
        return Speedup(float(np.exp(mean)), low=None, high=None, runs=run_count)
    value, low, high = np.exp(mean + np.array([0, -margin, margin])).tolist()
    return Speedup(value, low, high)
