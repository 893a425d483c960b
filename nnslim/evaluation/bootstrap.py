"""The drop of one metric on one output, with paired bootstrap confidence bounds."""

import math
from functools import cached_property
from statistics import NormalDist

import numpy as np

from nnslim.tasks.base import Task
from nnslim.tasks.metrics import Metric, WeightedStatistic, create_weighted_mean

MAX_RESAMPLE_COUNT = 200
# A search selects the best of several noisy scores near the tolerance, so the z-score is multiplied by this factor.
SELECTION_BIAS_FACTOR = 1.25
# The validation set must be large enough to exclude an unobserved drop of this multiple of the tolerance.
UNOBSERVED_DROP_FACTOR = 2.0
CLEAR_FAILURE_Z_SCORE = 2.5


class PairedBootstrap:
    """Compares outputs with the original's `reference` on one metric, using the same resamples for both."""

    def __init__(
        self,
        metric: Metric,
        task: Task,
        reference: np.ndarray,
        target: np.ndarray,
        cluster_ids: np.ndarray,
        cluster_sizes: np.ndarray,
        labelled: bool,
        tolerance_multiplier: float = 1.0,
        has_blocks: bool = False,
    ) -> None:
        """Score `reference` against `target`, which holds labels if `labelled`, and else the original's predictions.

        Items with the same value in `cluster_ids` are resampled together. `cluster_sizes` holds the number of
        duplicate samples in each item's cluster. The metric may drop by `tolerance_multiplier` times `--max-loss`.
        `has_blocks` says that the clusters are blocks of dependent samples, of which there may be few.
        """
        self.metric = metric
        self.task = task
        self.reference = reference
        self.target = target
        self.labelled = labelled
        self.tolerance_multiplier = tolerance_multiplier
        self.has_blocks = has_blocks
        self._cluster_ids = np.unique(cluster_ids, return_inverse=True)[1]
        self._cluster_sizes = cluster_sizes
        self.cluster_count = int(self._cluster_ids.max()) + 1
        self._statistic = metric.create_statistic(task, reference, target)
        self._column_scores = self._statistic(np.ones((1, len(target))))[0]
        self.before = float(metric.reduce_columns(self._column_scores))
        self._item_weights = metric.compute_item_weights(task, target)
        # In percentage points.
        self.drop_per_item = float(100 * np.square(self._item_weights) @ cluster_sizes / len(target) ** 2)

    @cached_property
    def _resample_weights(self) -> np.ndarray:
        """The number of times that each item is drawn, with shape (resamples, items)."""
        cluster_count = self.cluster_count
        rng = np.random.default_rng(0)
        resample_count = int(np.clip(2e7 / self.reference.size, 30, MAX_RESAMPLE_COUNT))
        draw_counts = [
            np.bincount(rng.integers(cluster_count, size=cluster_count), minlength=cluster_count)
            for _ in range(resample_count)
        ]
        return np.array(draw_counts, np.float64)[:, self._cluster_ids] + 1e-9

    @cached_property
    def _resampled_scores(self) -> np.ndarray:
        return self._statistic(self._resample_weights)

    def select_items(self, mask: np.ndarray) -> "PairedBootstrap":
        """Return the bootstrap of the items where `mask` is true."""
        return PairedBootstrap(
            metric=self.metric,
            task=self.task,
            reference=self.reference[mask],
            target=self.target[mask],
            cluster_ids=self._cluster_ids[mask],
            cluster_sizes=self._cluster_sizes[mask],
            labelled=self.labelled,
            tolerance_multiplier=self.tolerance_multiplier,
            has_blocks=self.has_blocks,
        )

    def compute_quantile(self, probability: float) -> float:
        """Return the quantile of the drop in standard errors: Student's for blocks, and otherwise the normal one."""
        if not self.has_blocks or self.cluster_count < 2:
            return NormalDist().inv_cdf(probability)
        from scipy.special import stdtrit

        degrees_of_freedom = self.cluster_count - 1
        return float(stdtrit(degrees_of_freedom, probability)) * math.sqrt(self.cluster_count / degrees_of_freedom)

    def measure_drop(self, output: np.ndarray) -> "MetricDrop":
        """Return the drop from `reference` to `output`."""
        return MetricDrop(self, output, self.metric.create_statistic(self.task, output, self.target))

    def compute_min_bound(self, confidence: float) -> float:
        """Return the smallest tolerance that these items can support at `confidence`, even with no observed drop."""
        if confidence <= 0.5:
            return 0.0
        return -math.log(1 - confidence) * self.drop_per_item / UNOBSERVED_DROP_FACTOR

    def compute_constant_drop(self) -> float:
        """Return the drop of the best constant predictor, or infinity if the task has none."""
        constant_predictor = self.task.fit_constant_predictor(self.target, self.metric)
        if constant_predictor is None:
            return math.inf
        task, constant = constant_predictor
        after = self.metric.compute_value(task, np.tile(constant, (len(self.target), 1)), self.target)
        return float(self.metric.compute_drop(self.before, after))


class MetricDrop:
    """The drop of one metric in percentage points. Resampling is deferred until a bound or interval is requested."""

    def __init__(self, bootstrap: PairedBootstrap, output: np.ndarray, statistic: WeightedStatistic) -> None:
        self.bootstrap = bootstrap
        self._output = output
        self._statistic = statistic
        metric = bootstrap.metric
        column_scores = statistic(np.ones((1, len(output))))[0]
        self.after = float(metric.reduce_columns(column_scores))
        self._column_drops = metric.compute_drop(bootstrap._column_scores, column_scores)
        self.points = float(metric.compute_drop(bootstrap.before, self.after))
        self.worst_column_points = max(float(self._column_drops.max()), self.points)

    @cached_property
    def _resampled_scores(self) -> np.ndarray:
        return self._statistic(self.bootstrap._resample_weights)

    def compute_interval(self) -> tuple[float, float]:
        """Return the paired 95% confidence interval of the drop, clipped to the metric's range.

        For a discrete metric the half-width is at least three items, even if no prediction changed.
        """
        bootstrap = self.bootstrap
        metric = bootstrap.metric
        if np.array_equal(self._output, bootstrap.reference):
            return 0.0, 0.0
        before = np.array([metric.reduce_columns(columns) for columns in bootstrap._resampled_scores])
        after = np.array([metric.reduce_columns(columns) for columns in self._resampled_scores])
        standard_error = float(metric.compute_drop(before, after).std(ddof=1))
        margin = max(
            bootstrap.compute_quantile(0.975) * standard_error, 3 * bootstrap.drop_per_item * bool(metric.step_fraction)
        )
        extreme_drops = metric.compute_drop(bootstrap.before, np.array(metric.value_range, float))
        min_drop, max_drop = sorted(extreme_drops.tolist())
        return max(self.points - margin, min_drop), min(self.points + margin, max_drop)

    @cached_property
    def _column_variances(self) -> np.ndarray:
        bootstrap = self.bootstrap
        resampled_drops = bootstrap.metric.compute_drop(bootstrap._resampled_scores, self._resampled_scores)
        return resampled_drops.var(axis=0, ddof=1) + 1e-12

    @property
    def standard_error(self) -> float:
        """The largest standard error of a column's drop."""
        return float(np.sqrt(self._column_variances.max()))

    def compute_lower_bound(self) -> float:
        """Return a drop that the worst column almost certainly exceeds on more samples of the same distribution."""
        step = self.bootstrap.metric.step_fraction * self.bootstrap.drop_per_item
        return float((self._column_drops - CLEAR_FAILURE_Z_SCORE * np.sqrt(self._column_variances + step**2)).max())

    def compute_upper_bound(self, confidence: float) -> float:
        """Return an upper bound, at `confidence`, on the drop of the worst column on unseen data."""
        bootstrap = self.bootstrap
        metric = bootstrap.metric
        drops = self._column_drops
        z = SELECTION_BIAS_FACTOR * bootstrap.compute_quantile(confidence)
        variance = self._column_variances
        step = metric.step_fraction * bootstrap.drop_per_item
        if metric.estimate_item_drops is None:
            # The variance of a sum of rare errors grows with its mean, so a low estimate understates its own variance.
            has_labels = bootstrap.labelled or bootstrap.task.self_labelled
            skew = step or (0 if has_labels else variance / np.maximum(drops, variance**0.5))
            bounds = drops + z * np.sqrt(variance + step**2) + z**2 / 2 * skew
        else:
            # The Gaussian posterior of the drop, with the label-free estimate as its prior.
            prior_mean, prior_variance = self._estimate_prior()
            variance = np.maximum(variance, step * prior_mean)
            measurement_weight = prior_variance / (prior_variance + variance)
            posterior_mean = prior_mean + measurement_weight * (drops - prior_mean)
            bounds = posterior_mean + z * np.sqrt(measurement_weight * variance)
        return max(float(bounds.max()), self.worst_column_points)

    def _estimate_prior(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and variance of the drop, estimated from the change in the outputs without labels."""
        bootstrap = self.bootstrap
        estimate_item_drops = bootstrap.metric.estimate_item_drops
        assert estimate_item_drops
        item_drops = estimate_item_drops(bootstrap.task, bootstrap.reference, self._output, bootstrap.target)
        item_count = len(item_drops)
        statistic = create_weighted_mean(100 * item_drops.reshape(item_count, -1) * bootstrap._item_weights[:, None])
        mean = statistic(np.ones((1, item_count)))[0]
        sampling_variance = statistic(bootstrap._resample_weights).var(axis=0, ddof=1)
        # The change can correlate with the original's errors, which adds a first-order term.
        return mean, sampling_variance + (mean / 2) ** 2 + mean / 10 + 1e-12
