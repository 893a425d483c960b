"""The accuracy tolerance that `--max-loss` and `--confidence` define."""

from dataclasses import dataclass

from nnslim.evaluation.bootstrap import MetricDrop

# Samples that the original was trained on understate the drop, so they may use only this fraction of the tolerance.
TRAINING_DATA_TOLERANCE_FACTOR = 0.7
PROBABILITY_TOLERANCE_MULTIPLIER = 2.0  # a wrong prediction costs twice as much in Brier score as in accuracy
MSE_INCREASE_PER_POINT = 0.1  # of the original's mean squared error; stricter than R² where that exceeds 0.9


@dataclass(frozen=True)
class AccuracyTolerance:
    """The requirement that the drop on unseen data is at most `max_drop` percentage points, at `confidence`."""

    max_drop: float
    confidence: float
    seen_in_training: bool = False  # whether the original was probably trained on the validation samples
    limits_standard_error: bool = False  # without a margin, whether the drop counts as at least its standard error

    @property
    def has_margin(self) -> bool:
        """Whether a confidence margin is added to the measured drop."""
        return self.confidence > 0.5

    def compute_drop_upper_bound(self, drop: MetricDrop) -> float:
        """Return the value to compare with `max_drop`. A drop above 3 * `max_drop` is returned without resampling."""
        measured_drop = drop.worst_column_points / drop.bootstrap.tolerance_multiplier
        if measured_drop > 3 * self.max_drop or not (self.has_margin or self.limits_standard_error):
            return measured_drop
        if not self.has_margin:
            return max(measured_drop, drop.standard_error / drop.bootstrap.tolerance_multiplier)
        bound = drop.compute_upper_bound(self.confidence) / drop.bootstrap.tolerance_multiplier
        return bound / self._get_tolerance_factor(drop) if bound > 0 else bound

    def is_clearly_exceeded(self, drop: MetricDrop) -> bool:
        """Return whether `drop` is above `max_drop` by more than its sampling error can explain."""
        limit = self.max_drop * drop.bootstrap.tolerance_multiplier
        return drop.worst_column_points > limit and drop.compute_lower_bound() > limit + 1e-6

    def _get_tolerance_factor(self, drop: MetricDrop) -> float:
        """Return the fraction of the tolerance that `drop` may use.

        On its training samples a model is more confident and fits the labels better, but its regression outputs are
        no less sensitive to pruning. Held-out text comes from the same documents as the calibration samples.
        """
        bootstrap = drop.bootstrap
        is_optimistic = (
            bootstrap.labelled
            or bootstrap.task.self_labelled
            or bootstrap.metric.step_fraction
            or bootstrap.task.checks_probabilities
        )
        return TRAINING_DATA_TOLERANCE_FACTOR if self.seen_in_training and is_optimistic else 1

    def allows_drop(self, points: float) -> bool:
        """Return whether `points` is at most `max_drop`, ignoring rounding errors."""
        return round(points - self.max_drop, 9) <= 0

    def estimate_required_samples(self, drop: MetricDrop, upper_bound: float, sample_count: int) -> int | None:
        """Estimate how many samples reduce `upper_bound` to `max_drop`; None if the measured drop already reaches it.

        The margin is proportional to 1 / sqrt(`sample_count`). The result has two significant digits.
        """
        factor = self._get_tolerance_factor(drop)
        measured_drop = max(drop.worst_column_points, 0) / drop.bootstrap.tolerance_multiplier / factor
        if measured_drop >= self.max_drop:
            return None
        margin_ratio = (upper_bound - measured_drop) / (self.max_drop - measured_drop)
        return int(float(f"{1.5 * sample_count * margin_ratio**2:.2g}"))
