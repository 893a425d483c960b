"""Predicts a student's metric drop from the trials so far: at another size, and after training."""

import math
from collections.abc import Sequence

import numpy as np

from nnslim.config.compute_budget import get_compute_budget
from nnslim.evaluation.tolerance import AccuracyTolerance
from nnslim.model import TracedModel
from nnslim.search.allocation import AllocationPath
from nnslim.search.candidates import Trial
from nnslim.search.problem import STUDENT_COST_FRACTION
from nnslim.training.config import TRAINING_MACS

# Distillation on n samples is expected to divide the untrained drop by (1 + n / RECOVERY_SAMPLES) ** RECOVERY_EXPONENT.
RECOVERY_SAMPLES = 2500
RECOVERY_EXPONENT = 0.33
MAX_RECOVERY = 8.0
MIN_CONTINUED_TRAINING_FACTOR = 0.75  # what is left of a trained student's drop after as much training again
SIMILAR_DIVERGENCE_RATIO = 2.0
MIN_COST_RATIO, MAX_COST_RATIO = 0.55, 2.0  # of the reducible cost, after and before one correction
MIN_USABLE_TOLERANCE_FRACTION = 0.15  # what a student may lose, however wide the confidence margin is
COST_EXPONENT = 2.5  # a small student's drop falls with this power of its cost, and a large one's faster
SMALL_COST_FRACTION = 0.5  # of the reducible cost; below it, the path overstates what a larger student gains
DEFAULT_DROP_EXPONENT = 1.5  # the drop grows as a power of the divergence, between 1 and 2


def estimate_recovery(model: TracedModel, work_fraction: float = 1.0) -> float:
    """Return the factor by which `work_fraction` of the run's training should divide an untrained student's drop."""
    training_macs = work_fraction * get_compute_budget().scale_work(TRAINING_MACS)
    sample_count = training_macs / (STUDENT_COST_FRACTION * model.macs_per_sample)
    return min((1 + sample_count / RECOVERY_SAMPLES) ** RECOVERY_EXPONENT, MAX_RECOVERY)


def estimate_continued_factor(history: Sequence[Trial], last: Trial) -> float:
    """Return what as much training again would leave of the drop of `last`: the root of what its last round left."""
    earlier = [trial for trial in history if trial.cost == last.cost and trial.step_count < last.step_count]
    if not (earlier and 0 < earlier[-1].divergence < math.inf):
        return MIN_CONTINUED_TRAINING_FACTOR
    return float(np.clip((last.divergence / earlier[-1].divergence) ** 0.5, MIN_CONTINUED_TRAINING_FACTOR, 1))


def estimate_drop(history: Sequence[Trial], trial: Trial) -> float:
    """Average the noisy bound of `trial` with what its smooth divergence predicts from similar trials."""
    if not math.isfinite(trial.divergence + trial.drop_upper_bound):
        return 100.0
    ratios = [
        other.drop_upper_bound / other.divergence
        for other in history
        if trial.divergence / SIMILAR_DIVERGENCE_RATIO < other.divergence < trial.divergence * SIMILAR_DIVERGENCE_RATIO
    ]
    if not ratios:
        return trial.drop_upper_bound
    return (trial.drop_upper_bound + trial.divergence * float(np.mean(ratios))) / 2


def get_margin(trial: Trial, tolerance: AccuracyTolerance) -> float:
    """Return the confidence margin of `trial`, which more size or training reduces far less than its drop."""
    margin = trial.drop_upper_bound - max(trial.metric_drop, 0)
    return max(margin, 0.0) if tolerance.has_margin and math.isfinite(margin) else 0.0


def find_cost_for_drop(
    history: Sequence[Trial], trial: Trial, *, path: AllocationPath, tolerance: AccuracyTolerance, drop: float
) -> float:
    """Return the cost on `path` at which a student with the training of `trial` is expected to reach `drop`.

    The drop is taken as a power of the path's estimated error.
    """
    margin = get_margin(trial, tolerance)
    drop *= max(1 - margin / max(tolerance.max_drop, 1e-9), MIN_USABLE_TOLERANCE_FRACTION)
    drop_ratio = drop / max(estimate_drop(history, trial) - margin, 0.1 * drop, 1e-9)
    error = path.estimate_error(trial.cost) * drop_ratio ** (1 / _fit_drop_exponent(history, tolerance.max_drop))
    max_ratio = np.clip(drop_ratio ** (-1 / COST_EXPONENT), 1, MAX_COST_RATIO) if drop else MAX_COST_RATIO
    min_cost, max_cost = (path.scale_reducible_cost(trial.cost, ratio) for ratio in (MIN_COST_RATIO, max_ratio))
    if drop_ratio < 1:
        min_cost = max(min_cost, min(max_cost, path.scale_reducible_cost(path.costs[0], SMALL_COST_FRACTION)))
    return float(np.clip(path.estimate_cost(error), min_cost, max_cost))


def _fit_drop_exponent(history: Sequence[Trial], max_drop: float) -> float:
    """Fit the power of the divergence to the trials whose drop stands out from the noise."""
    points = [
        (math.log(trial.divergence), math.log(trial.drop_upper_bound))
        for trial in history
        if 0 < trial.divergence < math.inf and max_drop / 2 < trial.drop_upper_bound < math.inf
    ]
    log_divergences, log_drops = np.array(points).reshape(-1, 2).T
    if len(points) < 2 or np.ptp(log_divergences) < math.log(1.5):
        return DEFAULT_DROP_EXPONENT
    return float(np.clip(np.polyfit(log_divergences, log_drops, 1)[0], 1, 2))
