"""Regression and ranking tasks."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from nnslim.tasks.base import Task
from nnslim.tasks.metrics import LOG_MAE, MAE, R2, SPEARMAN, WORST_R2, Metric

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class RegressionTask(Task):
    """Real-valued outputs on the scale of the labels."""

    name = "values"
    metrics: ClassVar[tuple[Metric, ...]] = (R2, MAE, LOG_MAE)

    ensemble_size: int = 1  # the number of output columns that predict the same target column

    def encode_labels(self, labels: np.ndarray) -> np.ndarray:
        return super().encode_labels(labels).repeat(self.ensemble_size, axis=1)

    def select_agreement_metric(self, predictions: np.ndarray) -> Metric:
        return WORST_R2

    def fit_constant_predictor(self, target: np.ndarray, metric: Metric) -> tuple[Task, np.ndarray]:
        constant = np.median(target, axis=0) if metric in (MAE, LOG_MAE) else target.mean(axis=0)
        return self, constant

    def compute_divergence(self, reference: np.ndarray, output: np.ndarray) -> float:
        return 1 - R2.compute_value(self, output, reference)

    def estimate_expected_drops(self, reference: np.ndarray, output: np.ndarray, population: np.ndarray) -> np.ndarray:
        variances = population.var(axis=0, dtype=np.float64)
        squared_errors = np.square(np.subtract(output, reference, dtype=np.float64))
        return (squared_errors / variances.clip(1e-12 * variances.max() + 1e-30)).mean(axis=1)

    def compute_loss_scale(self, teacher: "Tensor | None", labels: np.ndarray | None) -> "Tensor":
        """Return the standard deviation of each column, which makes the loss independent of the units."""
        import torch

        if labels is None and teacher is not None:
            values = self.flatten_items(teacher, None)
        else:
            values = torch.as_tensor(labels)
        column_std = values.std(0, correction=0).float()
        return column_std.clamp_min(1e-3 * column_std.mean() + 1e-12)

    def compute_distillation_loss(
        self, output: "Tensor", target: "Tensor", mask: "Tensor | None", scale: "Tensor | float"
    ) -> "Tensor":
        residuals = self.flatten_items(output, mask) - self.flatten_items(target, mask)
        return (residuals / scale).square().mean()


@dataclass(frozen=True)
class RankingTask(RegressionTask):
    """Scores of which only the order matters. The labels may be on a different scale."""

    name = "ranking"
    metrics = (SPEARMAN,)

    def select_agreement_metric(self, predictions: np.ndarray) -> Metric:
        return SPEARMAN

    def compute_loss_scale(self, teacher: "Tensor | None", labels: np.ndarray | None) -> "Tensor":
        return super().compute_loss_scale(teacher, labels if teacher is None else None)

    def compute_supervised_loss(
        self, output: "Tensor", labels: "Tensor", mask: "Tensor | None", scale: "Tensor | float"
    ) -> "Tensor":
        """Return 1 minus the Pearson correlation of `output` and `labels` in the batch."""
        from torch.nn import functional

        scores = self.flatten_items(output, mask)
        return 1 - functional.cosine_similarity(scores - scores.mean(0), labels - labels.mean(0), dim=0).mean()
