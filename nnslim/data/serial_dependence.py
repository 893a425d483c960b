"""Detect samples that resemble their neighbors in file order, such as the rows of a time series."""

from dataclasses import dataclass

import numpy as np

WINDOW_COUNT = 100
MIN_WINDOW_LENGTH = 8
MAX_VON_NEUMANN_RATIO = 0.95  # its expected value is 1 for independent samples
MIN_DEPENDENT_WINDOW_FRACTION = 0.75
MIN_SIGN_TEST_Z_SCORE = 3.5
# An AR(1) variogram grows by this factor from lag k to lag 4k where the autocorrelation at lag k is 0.3.
MAX_VARIOGRAM_GROWTH = 1.4
MAX_VARIOGRAM_PAIRS = 20_000
MIN_INTERLEAVED_LENGTH = 50  # time steps
MIN_INTERLEAVED_AUTOCORRELATION = 0.3


@dataclass(frozen=True)
class SerialDependence:
    """`series_count` interleaved series, each of which is correlated over `block_length` time steps."""

    series_count: int
    block_length: int

    def compute_block_ids(self, indices: np.ndarray) -> np.ndarray:
        """Return an id for the sample at each of `indices`, equal within one block of one series."""
        time_steps, series = np.divmod(indices, self.series_count)
        return time_steps // self.block_length * self.series_count + series


def find_sorted_classes(labels: np.ndarray | None) -> np.ndarray | None:
    """Return each sample's class index if the samples of every class are contiguous, and otherwise None."""
    if labels is None or labels.size != len(labels):
        return None
    labels = labels.ravel()
    run_indices = np.append(0, np.cumsum(labels[1:] != labels[:-1]))
    run_count = run_indices[-1] + 1
    return run_indices if run_count <= len(labels) / 2 and run_count == len(np.unique(labels)) else None


def detect_serial_dependence(points: np.ndarray, class_indices: np.ndarray | None = None) -> SerialDependence | None:
    """Return the dependence among the rows of `points`, or None if they are independent, even if sorted.

    `class_indices` is the result of `find_sorted_classes`.
    """
    steps = np.diff(points, axis=0)
    if ((steps >= 0).all(axis=0) | (steps <= 0).all(axis=0)).all():  # one sorted feature
        return None
    if class_indices is not None:
        class_sums = np.zeros((class_indices[-1] + 1, points.shape[1]))
        np.add.at(class_sums, class_indices, points)
        points = points - (class_sums / np.bincount(class_indices)[:, None])[class_indices]
    for series_count in dict.fromkeys([_estimate_series_count(points), 1]):
        series = points[: len(points) // series_count * series_count].reshape(-1, series_count, points.shape[1])
        if _has_similar_neighbors(series):
            return SerialDependence(series_count, _estimate_block_length(series))
    return None


def _estimate_series_count(points: np.ndarray) -> int:
    """Return the lag of the autocorrelation's peak if it is well above the autocorrelation at lag 1; else 1."""
    points = points[:MAX_VARIOGRAM_PAIRS]
    max_lag = len(points) // MIN_INTERLEAVED_LENGTH
    if max_lag < 2:
        return 1
    spectrum = np.fft.rfft(points - points.mean(axis=0), 2 * len(points), axis=0)
    autocovariance = np.fft.irfft(np.square(np.abs(spectrum)).sum(axis=1))[: max_lag + 1]
    lag = int(autocovariance[1:].argmax()) + 1
    is_peak = autocovariance[lag] - autocovariance[1] > MIN_INTERLEAVED_AUTOCORRELATION * autocovariance[0]
    return lag if is_peak else 1


def _has_similar_neighbors(series: np.ndarray) -> bool:
    """Apply a sign test to the von Neumann ratios of short windows of `series`, with shape (time, series, values).

    Sorting leaves the samples within most windows independent, whereas a time series is correlated in all of them.
    """
    length, series_count, width = series.shape
    window_length = min(max(length * series_count // WINDOW_COUNT, MIN_WINDOW_LENGTH), length)
    windows = series[: length // window_length * window_length].swapaxes(0, 1).reshape(-1, window_length, width)
    variances = windows.var(axis=1, ddof=1).sum(axis=1)
    squared_steps = np.square(np.diff(windows, axis=1)).mean(axis=1).sum(axis=1)
    ratios = (squared_steps + 1e-12) / (2 * variances + 1e-12)
    min_fraction = max(MIN_DEPENDENT_WINDOW_FRACTION, 0.5 + MIN_SIGN_TEST_Z_SCORE / 2 / np.sqrt(len(ratios)))
    return bool((ratios < 1).mean() > min_fraction and np.median(ratios) < MAX_VON_NEUMANN_RATIO)


def _estimate_block_length(series: np.ndarray) -> int:
    """Return the lag at which the variogram of `series` levels off.

    The median is used, so that the boundaries between concatenated recordings do not count as correlation.
    """
    length, series_count, _ = series.shape
    stride = -(-length * series_count // MAX_VARIOGRAM_PAIRS)

    def compute_variogram(lag: int) -> float:
        return float(np.median(np.square(series[lag::stride] - series[:-lag:stride]).sum(axis=2)))

    nugget = compute_variogram(1)
    lag = 2
    while 6 * lag <= length:
        if compute_variogram(4 * lag) - nugget <= MAX_VARIOGRAM_GROWTH * (compute_variogram(lag) - nugget):
            break
        lag += max(1, lag // 5)
    return lag
