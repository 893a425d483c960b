"""The input distributions that a model may have been trained on, and samples drawn from several of them."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from nnslim.data.calibration_set import CalibrationSet
from nnslim.formats.inputs import Feed


@dataclass(frozen=True)
class InputDistribution:
    """One plausible distribution of a model's inputs."""

    weight: float  # proportional to its number of calibration samples
    fill_feeds: Callable[[list[Feed], np.random.Generator], list[Feed]]  # injects its samples into random feeds


@dataclass(frozen=True)
class SyntheticCalibrationSet(CalibrationSet):
    """Samples of several distributions, whose scales may differ by orders of magnitude. No feed mixes two of them."""

    distribution_indices: list[int] = field(default_factory=list)  # one per feed


def group_feeds_by_distribution(calibration_set: CalibrationSet) -> list[list[int]]:
    """Return the feed indices of each distribution in `calibration_set`. Real data is a single distribution."""
    if not isinstance(calibration_set, SyntheticCalibrationSet):
        return [list(range(len(calibration_set.feeds)))]
    groups: dict[int, list[int]] = {}
    for feed_index, distribution_index in enumerate(calibration_set.distribution_indices):
        groups.setdefault(distribution_index, []).append(feed_index)
    return list(groups.values())


def compute_saturation(mean: np.ndarray, variance: np.ndarray) -> float:
    """Return how far units with these moments are from zero, relative to their spread. Trained units are close."""
    return float(np.log1p(mean**2 / variance).mean())
