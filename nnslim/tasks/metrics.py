"""The metrics. Each is a function of the item weights, so that all bootstrap resamples take one matrix product."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

# Maps weights of shape (resamples, items) to metric values of shape (resamples, columns).
WeightedStatistic = Callable[[np.ndarray], np.ndarray]

# Prediction flips are estimated from the items with the smallest margins: at least this count, and this fraction.
MIN_LOW_MARGIN_COUNT = 30
MIN_LOW_MARGIN_FRACTION = 0.05


class OutputDecoder(Protocol):
    """The methods of `Task` that the metrics use."""

    def to_predictions(self, output: np.ndarray) -> np.ndarray: ...

    def to_probabilities(self, output: np.ndarray) -> np.ndarray: ...

    def to_indicators(self, target: np.ndarray) -> np.ndarray: ...


StatisticFactory = Callable[[OutputDecoder, np.ndarray, np.ndarray], WeightedStatistic]  # (task, output, target)


def _compute_uniform_weights(task: OutputDecoder, target: np.ndarray) -> np.ndarray:
    return np.ones(len(target))


@dataclass(frozen=True)
class Metric:
    """A metric, with the properties that its confidence bound depends on."""

    name: str
    create_statistic: StatisticFactory
    lower_is_better: bool = False
    relative: bool = False  # if true, one point is 1% of the original's value instead of 0.01
    value_range: tuple[float, float] = (0, 1)
    reduce_columns: Callable[[np.ndarray], float] = np.mean
    # Maps (task, target) to the influence of each item on the metric, with mean 1.
    compute_item_weights: Callable[[OutputDecoder, np.ndarray], np.ndarray] = _compute_uniform_weights
    # For a discrete metric, the change that one item causes, as a fraction of its weight; 0 for a continuous metric.
    step_fraction: float = 0
    # Maps (task, reference, output, target) to each item's expected drop. Uses only the distribution of the target.
    estimate_item_drops: Callable[[OutputDecoder, np.ndarray, np.ndarray, np.ndarray], np.ndarray] | None = None

    def compute_drop(self, before: np.ndarray | float, after: np.ndarray | float) -> np.ndarray:
        """Return the drop from `before` to `after` in percentage points. An improvement is negative."""
        sign = 1 if self.lower_is_better else -1
        drop = np.subtract(after, before) * sign + 0.0  # the addition converts -0.0 to 0.0
        return 100 * drop / (np.abs(before).clip(1e-12) if self.relative else 1)

    def compute_columns(self, task: OutputDecoder, output: np.ndarray, target: np.ndarray) -> np.ndarray:
        """Return the metric of each column, with unit item weights."""
        statistic = self.create_statistic(task, output, target)
        return statistic(np.ones((1, len(output))))[0]

    def compute_value(self, task: OutputDecoder, output: np.ndarray, target: np.ndarray) -> float:
        """Return the metric of `output` against `target`, reduced over the columns."""
        return float(self.reduce_columns(self.compute_columns(task, output, target)))


def create_weighted_mean(
    item_values: np.ndarray, transform: Callable[[np.ndarray], np.ndarray] = lambda means: means
) -> WeightedStatistic:
    """Return the statistic that applies `transform` to the weighted column means of `item_values`."""
    item_values = item_values.reshape(len(item_values), -1).astype(np.float64, copy=False)
    return lambda weights: transform(weights @ item_values / weights.sum(axis=1, keepdims=True))


def _compute_item_accuracy(task: OutputDecoder, output: np.ndarray, target: np.ndarray) -> np.ndarray:
    return (task.to_predictions(output) == target).reshape(len(target), -1).mean(axis=1)


def _create_accuracy(task: OutputDecoder, output: np.ndarray, target: np.ndarray) -> WeightedStatistic:
    return create_weighted_mean(_compute_item_accuracy(task, output, target))


def _compute_class_weights(task: OutputDecoder, target: np.ndarray) -> np.ndarray:
    """Return the inverse class frequency of each item, scaled to mean 1."""
    _, class_indices, counts = np.unique(target, return_inverse=True, return_counts=True)
    return len(target) / len(counts) / counts[class_indices]


def _create_balanced_accuracy(task: OutputDecoder, output: np.ndarray, target: np.ndarray) -> WeightedStatistic:
    return create_weighted_mean(_compute_item_accuracy(task, output, target) * _compute_class_weights(task, target))


def _estimate_flip_probabilities(
    task: OutputDecoder, reference: np.ndarray, output: np.ndarray, target: np.ndarray
) -> np.ndarray:
    """Return the probability that each prediction changes, assuming that the smallest margins are uniform."""
    reference_scores = np.log(task.to_probabilities(reference).clip(1e-300))
    output_scores = np.log(task.to_probabilities(output).clip(1e-300))
    is_predicted = reference_scores.argmax(axis=1)[:, None] == np.arange(reference_scores.shape[1])

    def compute_margins(scores: np.ndarray) -> np.ndarray:
        return scores[is_predicted] - np.where(is_predicted, -np.inf, scores).max(axis=1)

    before = compute_margins(reference_scores)
    after = compute_margins(output_scores)
    quantile = min(max(MIN_LOW_MARGIN_COUNT / len(before), MIN_LOW_MARGIN_FRACTION), 1)
    max_margin = max(float(np.quantile(before, quantile)), 1e-9)
    is_low = before <= max_margin
    # A common scale factor on the margins changes no prediction, so it is estimated and removed.
    scale = np.clip(before[is_low] @ after[is_low] / max(before[is_low] @ before[is_low], 1e-30), 0.5, 2)
    return np.where(is_low, ((before - after / scale) / max_margin).clip(0, 1), after < 0)


def _is_foreground(target: np.ndarray, tags: np.ndarray) -> np.ndarray:
    """Return where `tags` differ from the background tag, which is the most frequent tag in `target`."""
    return tags != np.bincount(target).argmax()


def _create_f1(task: OutputDecoder, output: np.ndarray, target: np.ndarray) -> WeightedStatistic:
    predictions = task.to_predictions(output)
    is_positive = _is_foreground(target, target)
    is_predicted_positive = _is_foreground(target, predictions)
    numerators = 2 * (is_positive & (predictions == target))
    denominators = is_positive + is_predicted_positive.astype(int)
    terms = np.stack([numerators, denominators], axis=1)
    return create_weighted_mean(terms, lambda means: means[:, :1] / means[:, 1:].clip(1e-30))


def _create_multi_label_f1(task: OutputDecoder, output: np.ndarray, target: np.ndarray) -> WeightedStatistic:
    predictions = task.to_predictions(output)
    indicators = task.to_indicators(target)
    terms = np.stack([2 * (predictions & indicators).sum(axis=1), predictions.sum(axis=1) + indicators.sum(axis=1)], 1)
    return create_weighted_mean(terms, lambda means: means[:, :1] / means[:, 1:].clip(1e-30))


def _compute_label_count_weights(task: OutputDecoder, target: np.ndarray) -> np.ndarray:
    counts = task.to_indicators(target).sum(axis=1)
    return counts / max(counts.mean(), 1e-30)


def _compute_foreground_weights(task: OutputDecoder, target: np.ndarray) -> np.ndarray:
    is_positive = _is_foreground(target, target)
    return is_positive / max(is_positive.mean(), 1e-30)


def _select_scored_columns(task: OutputDecoder, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indicators of `target`, and the indices of their non-constant columns.

    In binary classification, only the column of the minority class is selected.
    """
    indicators = task.to_indicators(target)
    counts = indicators.sum(axis=0)
    columns = np.flatnonzero((counts > 0) & (counts < len(indicators)))
    if target.ndim == 1 and len(counts) == len(columns) == 2:
        columns = columns[[counts.argmin()]]
    return indicators, columns


def _compute_positive_weights(task: OutputDecoder, target: np.ndarray) -> np.ndarray:
    indicators, columns = _select_scored_columns(task, target)
    weights = indicators[:, columns] / indicators[:, columns].mean(axis=0)
    return weights.mean(axis=1) if len(columns) else np.ones(len(target))


def _create_curve_area_factory(
    compute_area: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray],
) -> StatisticFactory:
    """Return the factory of a macro-averaged area under a threshold curve.

    `compute_area` receives the weighted true and false positives at each threshold, and the total negative weight.
    """

    def create_statistic(task: OutputDecoder, output: np.ndarray, target: np.ndarray) -> WeightedStatistic:
        probabilities = task.to_probabilities(output)
        indicators, columns = _select_scored_columns(task, target)
        curves = []
        for scores, is_positive in zip(probabilities.T[columns], indicators.T[columns], strict=True):
            order = np.flatnonzero(scores >= scores[is_positive].min())  # items below the last positive add no area
            order = order[np.argsort(-scores[order], kind="stable")]
            threshold_indices = np.flatnonzero(np.diff(scores[order], append=-1))
            curves.append((order, is_positive[order], threshold_indices))

        def compute_mean_area(weights: np.ndarray) -> np.ndarray:
            total_weight = weights.sum(axis=1)
            area_sum = np.zeros(len(weights))
            curve_count = np.zeros(len(weights))
            for order, is_positive, threshold_indices in curves:
                sorted_weights = weights[:, order]
                true_positives = (sorted_weights * is_positive).cumsum(axis=1)[:, threshold_indices]
                false_positives = (sorted_weights * ~is_positive).cumsum(axis=1)[:, threshold_indices]
                positive_weight = true_positives[:, -1]
                area = compute_area(true_positives, false_positives, total_weight - positive_weight)
                area_sum += area / positive_weight.clip(1e-30)
                curve_count += positive_weight > 0
            return (area_sum / curve_count.clip(1))[:, None]

        return compute_mean_area

    return create_statistic


def _compute_precision_recall_area(
    true_positives: np.ndarray, false_positives: np.ndarray, negative_weight: np.ndarray
) -> np.ndarray:
    predicted_positives = (true_positives + false_positives).clip(1e-30)
    return (np.diff(true_positives, prepend=0) * true_positives / predicted_positives).sum(axis=1)


def _compute_roc_area(
    true_positives: np.ndarray, false_positives: np.ndarray, negative_weight: np.ndarray
) -> np.ndarray:
    negatives_ranked_higher = false_positives - np.diff(false_positives, prepend=0) / 2  # a tie counts as half
    specificity = 1 - negatives_ranked_higher / negative_weight.clip(1e-30)[:, None]
    return (np.diff(true_positives, prepend=0) * specificity).sum(axis=1)


def _create_log_loss(task: OutputDecoder, output: np.ndarray, target: np.ndarray) -> WeightedStatistic:
    probabilities = task.to_probabilities(output)
    item_count = len(probabilities)
    if target.ndim == 1:
        likelihoods = probabilities[np.arange(item_count), target]
    else:
        likelihoods = np.where(target > 0.5, probabilities, 1 - probabilities)
    return create_weighted_mean(-np.log(likelihoods.clip(1e-15)).reshape(item_count, -1).mean(axis=1))


def _compute_normalized_brier(indicators: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return each item's squared distance from `first` to `second`, over a constant's Brier score on `indicators`."""
    frequencies = indicators.mean(axis=0)
    return np.square(first - second).sum(axis=1) / max(frequencies @ (1 - frequencies), 1e-3)


def _create_brier_skill(task: OutputDecoder, output: np.ndarray, target: np.ndarray) -> WeightedStatistic:
    indicators = task.to_indicators(target)
    return create_weighted_mean(1 - _compute_normalized_brier(indicators, indicators, task.to_probabilities(output)))


def _create_probability_skill(task: OutputDecoder, output: np.ndarray, reference: np.ndarray) -> WeightedStatistic:
    expected = task.to_probabilities(reference)
    return create_weighted_mean(1 - _compute_normalized_brier(expected, expected, task.to_probabilities(output)))


def _estimate_brier_drops(
    task: OutputDecoder, reference: np.ndarray, output: np.ndarray, target: np.ndarray
) -> np.ndarray:
    indicators = task.to_indicators(target)
    return _compute_normalized_brier(indicators, task.to_probabilities(reference), task.to_probabilities(output))


def _compute_normalized_squared_errors(first: np.ndarray, second: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return (`first` - `second`) squared over the variance of `target`, for each non-constant column."""
    variances = target.var(axis=0, dtype=np.float64)
    is_varying = variances > 1e-12 * variances.max()
    if not is_varying.any():
        return np.ones((len(first), 1))
    return np.square(np.subtract(first, second, dtype=np.float64)[:, is_varying]) / variances[is_varying]


def _create_r2(task: OutputDecoder, output: np.ndarray, target: np.ndarray) -> WeightedStatistic:
    return create_weighted_mean(1 - _compute_normalized_squared_errors(output, target, target))


def _estimate_r2_drops(
    task: OutputDecoder, reference: np.ndarray, output: np.ndarray, target: np.ndarray
) -> np.ndarray:
    return _compute_normalized_squared_errors(reference, output, target)


def create_mse_metric(columns: np.ndarray, scales: np.ndarray) -> Metric:
    """Return R² of `columns`, with `scales` in place of their variances. A point is 1% of a column's scale."""

    def compute_errors(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.square(np.subtract(first[:, columns], second[:, columns], dtype=np.float64)) / scales

    return Metric(
        "mean squared error",
        lambda task, output, target: create_weighted_mean(1 - compute_errors(output, target)),
        value_range=(-np.inf, 1),
        estimate_item_drops=lambda task, reference, output, target: compute_errors(reference, output),
    )


def _create_mae(task: OutputDecoder, output: np.ndarray, target: np.ndarray) -> WeightedStatistic:
    return create_weighted_mean(np.abs(output - target))


def _create_log_mae(task: OutputDecoder, output: np.ndarray, target: np.ndarray) -> WeightedStatistic:
    return create_weighted_mean(np.abs(output - target), lambda means: np.log(means.clip(1e-9)))


def _compute_centered_ranks(values: np.ndarray) -> np.ndarray:
    from scipy.stats import rankdata

    return rankdata(values, axis=0) - (len(values) + 1) / 2


def _create_spearman(task: OutputDecoder, output: np.ndarray, target: np.ndarray) -> WeightedStatistic:
    output_ranks = _compute_centered_ranks(task.to_predictions(output))
    target_ranks = _compute_centered_ranks(target)
    covariance = create_weighted_mean(output_ranks * target_ranks)
    output_variance = create_weighted_mean(output_ranks**2)
    target_variance = create_weighted_mean(target_ranks**2)

    def compute_correlation(weights: np.ndarray) -> np.ndarray:
        return covariance(weights) / np.sqrt(output_variance(weights) * target_variance(weights)).clip(1e-30)

    return compute_correlation


def compute_cosine_similarities(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the cosine similarity of each row of `first` with the same row of `second`."""
    norm_products = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    return (first * second).sum(axis=1) / norm_products.clip(1e-30)


def _create_cosine(task: OutputDecoder, output: np.ndarray, target: np.ndarray) -> WeightedStatistic:
    return create_weighted_mean(compute_cosine_similarities(output, target))


def _create_perplexity(task: OutputDecoder, output: np.ndarray, target: np.ndarray) -> WeightedStatistic:
    return create_weighted_mean(-output, np.exp)


ACCURACY = Metric("accuracy", _create_accuracy, step_fraction=1, estimate_item_drops=_estimate_flip_probabilities)
AGREEMENT = Metric("agreement", _create_accuracy, step_fraction=1, estimate_item_drops=_estimate_flip_probabilities)
BALANCED_AGREEMENT = Metric(
    "balanced-agreement",
    _create_balanced_accuracy,
    compute_item_weights=_compute_class_weights,
    step_fraction=1,
    estimate_item_drops=_estimate_flip_probabilities,
)
F1 = Metric("f1", _create_f1, compute_item_weights=_compute_foreground_weights, step_fraction=0.5)
MULTI_LABEL_F1 = Metric(
    "f1", _create_multi_label_f1, compute_item_weights=_compute_label_count_weights, step_fraction=0.5
)
AVERAGE_PRECISION = Metric(
    "average-precision",
    _create_curve_area_factory(_compute_precision_recall_area),
    compute_item_weights=_compute_positive_weights,
    step_fraction=0.3,
)
AUC = Metric(
    "auc",
    _create_curve_area_factory(_compute_roc_area),
    compute_item_weights=_compute_positive_weights,
    step_fraction=0.1,
)
LOG_LOSS = Metric("log-loss", _create_log_loss, lower_is_better=True, relative=True, value_range=(0, np.inf))
BRIER_SKILL = Metric(
    "probabilities", _create_brier_skill, value_range=(-np.inf, 1), estimate_item_drops=_estimate_brier_drops
)
PROBABILITY_SKILL = Metric("probabilities", _create_probability_skill, value_range=(-np.inf, 1))
R2 = Metric("r2", _create_r2, value_range=(-np.inf, 1), estimate_item_drops=_estimate_r2_drops)
WORST_R2 = Metric("worst-r2", _create_r2, value_range=(-np.inf, 1), reduce_columns=np.min)
MAE = Metric("mae", _create_mae, lower_is_better=True, relative=True, value_range=(0, np.inf))
LOG_MAE = Metric("log-mae", _create_log_mae, lower_is_better=True, value_range=(-np.inf, np.inf))
SPEARMAN = Metric("spearman", _create_spearman, value_range=(-1, 1))
COSINE = Metric("cosine", _create_cosine, value_range=(-1, 1))
PERPLEXITY = Metric("perplexity", _create_perplexity, lower_is_better=True, relative=True, value_range=(1, np.inf))

METRIC_ALIASES = {"ap": "average-precision", "logloss": "log-loss", "roc-auc": "auc", "acc": "accuracy"}


def normalize_metric_name(name: str) -> str:
    """Return the canonical form of a `--metric` value."""
    normalized = name.lower().replace("_", "-").replace(" ", "-").replace("²", "2")
    return METRIC_ALIASES.get(normalized, normalized)
