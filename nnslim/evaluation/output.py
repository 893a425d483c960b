"""The metrics of one model output, and the scores that are reported for it."""

from dataclasses import dataclass, replace

import numpy as np

from nnslim.errors import NnslimError, UsageError
from nnslim.evaluation.bootstrap import PairedBootstrap
from nnslim.evaluation.tolerance import MSE_INCREASE_PER_POINT, PROBABILITY_TOLERANCE_MULTIPLIER
from nnslim.tasks import metrics
from nnslim.tasks.base import Task
from nnslim.tasks.metrics import Metric
from nnslim.tasks.regression import RegressionTask

# Labels that are this close to the original's outputs, relative to their magnitude, were computed by the original.
MAX_ROUNDING_ERROR = 1e-5


@dataclass(frozen=True)
class Score:
    """The metric of one output for the original (`before`) and the compared model (`after`)."""

    metric: str
    before: float
    after: float
    loss: float  # in percentage points; negative for an improvement
    loss_interval: tuple[float, float] | None = None  # paired, 95%
    rows: int = 0
    agreement: float | None = None
    max_error: float | None = None
    p99_error: float | None = None
    recall: dict[str, float] | None = None  # per class
    rare_class: bool = False
    neighbour_overlap: float | None = None  # for embeddings: the fraction of the ten nearest neighbours that is kept
    detection_counts: tuple[int, int] | None = None  # confident detections of the original and of the compared model
    rmse_before: float | None = None  # for a regression; 0 if the original's outputs are the reference
    rmse_after: float | None = None


@dataclass(frozen=True)
class OutputScore:
    """The summary of one output in a report."""

    name: str
    task: str
    metric: str
    loss: float  # the drop of the worst column
    before: float
    after: float


@dataclass(frozen=True)
class ReferenceItems:
    """The original's items for one output on the validation samples."""

    reference: np.ndarray
    sample_indices: np.ndarray  # the sample that each item belongs to
    target: np.ndarray | None  # the encoded labels
    reconstructed_input: np.ndarray | None = None  # the items of the input that an autoencoder's output reproduces
    unexplained_fractions: np.ndarray | None = None  # without labels; see `compute_unexplained_fractions`


@dataclass(frozen=True)
class OutputEvaluator:
    """The metrics of one output under one task."""

    name: str
    task: Task
    bootstraps: list[PairedBootstrap]  # one per metric; only the first is reported
    sample_count: int
    sample_indices: np.ndarray  # the sample that each item belongs to
    regression_target: np.ndarray | None = None  # what the RMSE is measured against
    agreement: PairedBootstrap | None = None
    is_reported: bool = True  # False for the alternative tasks of an output whose task is ambiguous
    is_derived: bool = False  # True if it only renames another output's predictions, whose bound then covers it

    @property
    def reference(self) -> np.ndarray:
        """The original's items."""
        return self.bootstraps[0].reference

    def select_samples(self, sample_mask: np.ndarray) -> "OutputEvaluator":
        """Return the evaluator of the samples where `sample_mask` is true."""
        mask = sample_mask[self.sample_indices]
        return replace(
            self,
            bootstraps=[bootstrap.select_items(mask) for bootstrap in self.bootstraps],
            sample_count=int(sample_mask.sum()),
            sample_indices=(np.cumsum(sample_mask) - 1)[self.sample_indices[mask]],
            regression_target=None if self.regression_target is None else self.regression_target[mask],
            agreement=self.agreement and self.agreement.select_items(mask),
        )

    def conform_items(self, items: np.ndarray, strict: bool) -> np.ndarray:
        """Pad or truncate variable-length `items`, such as detections, to the shape of `reference`.

        Raises `NnslimError` if `items` is not finite, or if the shapes differ and `strict` is true.
        """
        if items.shape != self.reference.shape:
            if strict:
                raise NnslimError("The models' outputs differ in shape. Compare models for the same task.")
            padded = np.zeros(self.reference.shape, items.dtype)
            overlap = tuple(slice(min(sizes)) for sizes in zip(items.shape, padded.shape, strict=True))
            padded[overlap] = items[overlap]
            items = padded
        if items.dtype.kind == "f" and not np.isfinite(items).all():
            raise NnslimError("The model gives NaN or infinite outputs on this data. Try a smaller pruning ratio.")
        return items


def create_output_evaluator(
    name: str,
    task: Task,
    items: ReferenceItems,
    duplicate_ids: np.ndarray,
    block_ids: np.ndarray | None = None,
    metric_name: str | None = None,
    is_reported: bool = True,
    is_derived: bool = False,
) -> OutputEvaluator:
    """Create the evaluator that scores an output against `items.target`, or against the original if that is None.

    `duplicate_ids` holds one value per sample, equal for duplicates, and `block_ids` likewise for dependent samples.
    If `metric_name` is set, it is the only metric.
    """
    reference = items.reference
    labelled = items.target is not None
    if reference.dtype.kind == "f" and not np.isfinite(reference).all():
        raise NnslimError(
            f'The original gives NaN or infinite values in "{name}" on this data. Check both, or use --ignore-output.'
        )
    _, cluster_ids = np.unique(duplicate_ids, return_inverse=True)
    cluster_sizes = np.bincount(cluster_ids)[cluster_ids]
    if block_ids is not None:
        cluster_ids = block_ids

    def create_bootstrap(
        metric: Metric, target: np.ndarray, labelled: bool, tolerance_multiplier: float = 1.0
    ) -> PairedBootstrap:
        return PairedBootstrap(
            metric=metric,
            task=task,
            reference=reference,
            target=target,
            cluster_ids=cluster_ids[items.sample_indices],
            cluster_sizes=cluster_sizes[items.sample_indices],
            labelled=labelled,
            tolerance_multiplier=tolerance_multiplier,
            has_blocks=block_ids is not None,
        )

    predictions = task.to_predictions(reference)
    agreement = None
    if not task.self_labelled:
        agreement = create_bootstrap(task.select_agreement_metric(predictions), predictions, labelled=False)
    target = predictions if items.target is None else task.create_target(items.target, reference)
    if metric_name:
        metric = _resolve_metric(metric_name, task, labelled)
        is_agreement = not labelled and metric.name in ("accuracy", "r2", "map")
        primary = agreement if is_agreement and agreement else create_bootstrap(metric, target, labelled)
    elif labelled or agreement is None:
        primary = create_bootstrap(task.select_default_metric(target), target, labelled)
    elif not is_reported and agreement.metric.name == metrics.BALANCED_AGREEMENT.name:
        # A class that is rare only under an alternative task must not make the validation set too small.
        primary = create_bootstrap(metrics.AGREEMENT, predictions, labelled=False)
    elif not is_reported and agreement.metric is metrics.MULTI_LABEL_F1:
        primary = create_bootstrap(replace(metrics.AGREEMENT, estimate_item_drops=None), predictions, labelled=False)
    else:
        primary = agreement
    bootstraps = [primary]
    if task.checks_probabilities and is_reported and not metric_name:
        bootstraps.append(
            create_bootstrap(
                metric=metrics.BRIER_SKILL if labelled else metrics.PROBABILITY_SKILL,
                target=target if labelled else reference,
                labelled=labelled,
                tolerance_multiplier=PROBABILITY_TOLERANCE_MULTIPLIER,
            )
        )
    regression_target = None
    if type(task) is RegressionTask:
        regression_target = target if items.reconstructed_input is None else items.reconstructed_input
        if not metric_name and (mse_metric := _create_mse_limit(reference, regression_target)):
            bootstraps.append(create_bootstrap(mse_metric, regression_target, labelled=True))
        elif not metric_name and (mse_metric := _create_baseline_limit(reference, items.unexplained_fractions)):
            bootstraps.append(create_bootstrap(mse_metric, target, labelled=False))
    return OutputEvaluator(
        name=name,
        task=task,
        bootstraps=bootstraps,
        sample_count=len(duplicate_ids),
        sample_indices=items.sample_indices,
        regression_target=regression_target,
        agreement=agreement,
        is_reported=is_reported,
        is_derived=is_derived,
    )


def _create_mse_limit(reference: np.ndarray, target: np.ndarray) -> Metric | None:
    """Return the metric that limits the rise of the mean squared error, or None if R² is stricter in every column."""
    errors = np.square(np.subtract(reference, target, dtype=np.float64)).mean(axis=0)
    scales = errors * MSE_INCREASE_PER_POINT * 100
    is_exact = errors <= MAX_ROUNDING_ERROR**2 * np.square(target, dtype=np.float64).mean(axis=0)
    columns = np.flatnonzero((scales < target.var(axis=0, dtype=np.float64)) & ~is_exact)
    return metrics.create_mse_metric(columns, scales[columns]) if len(columns) else None


def _create_baseline_limit(reference: np.ndarray, unexplained_fractions: np.ndarray | None) -> Metric | None:
    """Return the metric that limits the change by the original's distance from a one-input baseline, or else None."""
    if unexplained_fractions is None or len(unexplained_fractions) != reference.shape[1]:
        return None
    scale_fractions = unexplained_fractions * MSE_INCREASE_PER_POINT * 100
    scales = scale_fractions * reference.var(axis=0, dtype=np.float64)
    columns = np.flatnonzero((scale_fractions < 1) & (scales > 0))
    return metrics.create_mse_metric(columns, scales[columns]) if len(columns) else None


def _resolve_metric(name: str, task: Task, labelled: bool) -> Metric:
    normalized_name = metrics.normalize_metric_name(name)
    metric = next((metric for metric in task.metrics if metric.name == normalized_name), None)
    if metric is None or (metric.lower_is_better and not (labelled or task.self_labelled)):
        reason = "does not suit this model's output" if metric is None else "needs labels"
        raise UsageError(f"--metric {name} {reason}. Check --target, or leave --metric out.")
    return metric
