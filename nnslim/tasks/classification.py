"""Classification tasks: multi-label, one class per sample or position, and discrete outputs."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal

import numpy as np

from nnslim.data.samples import IGNORE_INDEX, SampleSet, has_tag
from nnslim.tasks.base import ScoreDetails, Task, apply_position_mask
from nnslim.tasks.labels import encode_class_indices, normalize_label
from nnslim.tasks.metrics import (
    ACCURACY,
    AGREEMENT,
    AUC,
    AVERAGE_PRECISION,
    BALANCED_AGREEMENT,
    F1,
    LOG_LOSS,
    MULTI_LABEL_F1,
    Metric,
)

if TYPE_CHECKING:
    from torch import Generator, Tensor

OutputActivation = Literal["logits", "probabilities", "log-probabilities"]
MIN_TEMPERATURE = 2.0
MAX_TEMPERATURE = 8.0
TARGET_LOGIT_MARGIN = 2.5  # the teacher's median gap between its top two logits, after division by the temperature
MAX_SPARSE_LABEL_FRACTION = 0.1
MAX_TAG_COUNT = 512  # a larger vocabulary is max-pooled to this many columns, so that its scores fit in memory


def softmax(logits: np.ndarray) -> np.ndarray:
    """Return the softmax of `logits` over the last axis."""
    exponentials = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


def has_rare_class(target: np.ndarray, class_count: int) -> bool:
    """Return whether a class in `target` has less than a fifth of the uniform frequency."""
    _, counts = np.unique(target, return_counts=True)
    return bool(counts.min() < len(target) / class_count / 5)


@dataclass(frozen=True)
class MultiLabelTask(Task):
    """Independent binary labels, one per column."""

    name = "labels"
    metrics = tuple(
        replace(metric, estimate_item_drops=None)
        for metric in (LOG_LOSS, ACCURACY, AUC, AVERAGE_PRECISION, MULTI_LABEL_F1)
    )
    checks_probabilities = True

    activation: OutputActivation = "logits"

    def to_probabilities(self, output: np.ndarray) -> np.ndarray:
        output = output.astype(np.float64)
        if self.activation == "probabilities":
            return output
        log_probabilities = -np.logaddexp(0, -output) if self.activation == "logits" else output
        return np.exp(log_probabilities)

    def to_predictions(self, output: np.ndarray) -> np.ndarray:
        return self.to_probabilities(output) > 0.5

    def select_agreement_metric(self, predictions: np.ndarray) -> Metric:
        """Use F1 if few labels are positive, because a model that predicts none would still agree on most."""
        is_sparse = 0 < predictions.mean() < MAX_SPARSE_LABEL_FRACTION
        return MULTI_LABEL_F1 if is_sparse else replace(AGREEMENT, estimate_item_drops=None)

    def estimate_expected_drops(self, reference: np.ndarray, output: np.ndarray, population: np.ndarray) -> np.ndarray:
        is_changed = self.to_predictions(reference) != self.to_predictions(output)
        return (is_changed * np.abs(2 * self.to_probabilities(reference) - 1)).mean(axis=1)

    def fit_constant_predictor(self, target: np.ndarray, metric: Metric) -> tuple[Task, np.ndarray]:
        return replace(self, activation="probabilities"), self.to_indicators(target).mean(axis=0)

    def compute_divergence(self, reference: np.ndarray, output: np.ndarray) -> float:
        p = self.to_probabilities(reference)
        q = self.to_probabilities(output)
        return _compute_squared_hellinger(p, q) + _compute_squared_hellinger(1 - p, 1 - q)

    def to_logits(self, output: "Tensor") -> "Tensor":
        """Invert the model's final activation."""
        if self.activation == "log-probabilities":
            return output - output.clamp_max(-1e-7).expm1().neg().log()
        return output.logit(1e-7) if self.activation == "probabilities" else output

    def compute_margins(self, logits: "Tensor") -> "Tensor":
        """Return the signed distance of `logits` from the decision boundary."""
        return logits

    def compute_loss_scale(self, teacher: "Tensor | None", labels: np.ndarray | None) -> float:
        """Return a temperature that grows with the teacher's margin, so that soft targets differ from hard labels."""
        median_margin = 0.0
        if teacher is not None:
            logits = self.to_logits(self.flatten_items(teacher, None))
            median_margin = float(self.compute_margins(logits).abs().median())
        return float(np.clip(median_margin / TARGET_LOGIT_MARGIN, MIN_TEMPERATURE, MAX_TEMPERATURE))

    def get_min_loss_scale(self, scale: "Tensor | float") -> float:
        return MIN_TEMPERATURE

    def compute_soft_target(self, teacher: "Tensor", scale: "Tensor | float") -> "Tensor":
        logits = self.to_logits(self.flatten_items(teacher, None))
        return (logits / scale).sigmoid()

    def compute_distillation_loss(
        self, output: "Tensor", target: "Tensor", mask: "Tensor | None", scale: "Tensor | float"
    ) -> "Tensor":
        from torch.nn import functional

        logits = self.to_logits(self.flatten_items(output, mask))
        return scale**2 * functional.binary_cross_entropy_with_logits(logits / scale, target)

    def compute_supervised_loss(
        self, output: "Tensor", labels: "Tensor", mask: "Tensor | None", scale: "Tensor | float"
    ) -> "Tensor":
        return self.compute_distillation_loss(output, labels, mask, scale=1.0)


@dataclass(frozen=True)
class ClassificationTask(MultiLabelTask):
    """One class per sample. An output with a single column scores the second of two classes."""

    name = "classes"
    metrics = (ACCURACY, AUC, AVERAGE_PRECISION, LOG_LOSS, F1)

    classes: list[str] = field(default_factory=list)

    def to_probabilities(self, output: np.ndarray) -> np.ndarray:
        if self.activation == "logits" and output.shape[1] > 1:
            return softmax(output.astype(np.float64))
        probabilities = super().to_probabilities(output)
        return np.hstack([1 - probabilities, probabilities]) if output.shape[1] == 1 else probabilities

    def to_predictions(self, output: np.ndarray) -> np.ndarray:
        scores = output if output.shape[1] > 1 else self.to_probabilities(output)
        return scores.argmax(axis=1)

    def to_indicators(self, target: np.ndarray) -> np.ndarray:
        return target[:, None] == np.arange(len(self.classes))

    def encode_labels(self, labels: np.ndarray) -> np.ndarray:
        return labels.argmax(axis=1) if labels.shape[1] > 1 else encode_class_indices(labels[:, 0], self.classes)

    def select_default_metric(self, target: np.ndarray) -> Metric:
        return AVERAGE_PRECISION if has_rare_class(target, len(self.classes)) else ACCURACY

    def select_agreement_metric(self, predictions: np.ndarray) -> Metric:
        return BALANCED_AGREEMENT if has_rare_class(predictions, len(self.classes)) else AGREEMENT

    def compute_divergence(self, reference: np.ndarray, output: np.ndarray) -> float:
        return _compute_squared_hellinger(self.to_probabilities(reference), self.to_probabilities(output))

    def estimate_expected_drops(self, reference: np.ndarray, output: np.ndarray, population: np.ndarray) -> np.ndarray:
        probabilities = self.to_probabilities(reference)
        return probabilities.max(axis=1) - probabilities[np.arange(len(output)), self.to_predictions(output)]

    def compute_details(
        self, reference: np.ndarray, output: np.ndarray, target: np.ndarray, include_expensive: bool
    ) -> ScoreDetails:
        counts = np.bincount(target)
        correct_counts = np.bincount(target, self.to_predictions(output) == target)
        recall = {self.classes[index]: float(correct_counts[index] / counts[index]) for index in np.flatnonzero(counts)}
        return ScoreDetails(recall=recall, rare_class=has_rare_class(target, len(self.classes)))

    def compute_sample_sensitivity(self, output: np.ndarray) -> np.ndarray:
        """Return the square root of the trace of each sample's softmax Jacobian at temperature 2."""
        softened = self.to_probabilities(output.reshape(-1, output.shape[-1])) ** 0.5
        softened = softened / softened.sum(1, keepdims=True)
        return np.sqrt((1 - np.square(softened).sum(1)).clip(0))

    def sample_perturbation(self, output: "Tensor", mask: "Tensor | None", generator: "Generator") -> "Tensor":
        noise = super().sample_perturbation(output, None, generator)
        if self.activation != "probabilities" and output.shape[-1] > 1:
            # At temperature 1, only the few samples near a decision boundary would contribute.
            noise = apply_fisher_covariance(noise, output / 4)
        return apply_position_mask(noise, mask)

    def to_logits(self, output: "Tensor") -> "Tensor":
        from torch.nn import functional

        if output.shape[-1] == 1:
            return functional.pad(super().to_logits(output), (1, 0))
        return output.clamp_min(1e-30).log() if self.activation == "probabilities" else output

    def compute_margins(self, logits: "Tensor") -> "Tensor":
        return logits.topk(2).values.diff()

    def compute_soft_target(self, teacher: "Tensor", scale: "Tensor | float") -> "Tensor":
        logits = self.to_logits(self.flatten_items(teacher, None))
        return (logits / scale).softmax(-1)

    def compute_distillation_loss(
        self, output: "Tensor", target: "Tensor", mask: "Tensor | None", scale: "Tensor | float"
    ) -> "Tensor":
        from torch.nn import functional

        logits = self.to_logits(self.flatten_items(output, mask))
        return scale**2 * functional.cross_entropy(logits / scale, target)


@dataclass(frozen=True)
class TokenClassificationTask(ClassificationTask):
    """One class per position: the tokens of a text, or the pixels of a segmentation map."""

    name = "tokens"

    has_tag_labels: bool = False  # whether the labels belong to this output; if so, untagged positions are ignored

    def get_position_mask(self, output: np.ndarray, samples: SampleSet) -> np.ndarray:
        position_mask = super().get_position_mask(output, samples)
        assert position_mask is not None
        if self.has_tag_labels and samples.labels is not None:
            return position_mask & has_tag(samples.labels)[:, : position_mask.shape[1]]
        return position_mask

    def extract_items(self, output: np.ndarray, samples: SampleSet) -> np.ndarray:
        items = super().extract_items(output, samples)
        if items.shape[1] <= len(self.classes):
            return items
        padded = np.pad(items, [(0, 0), (0, -items.shape[1] % MAX_TAG_COUNT)], constant_values=items.min())
        return padded.reshape(len(items), -1, MAX_TAG_COUNT).max(axis=1)

    def encode_labels(self, labels: np.ndarray) -> np.ndarray:
        target = np.full(labels.shape, IGNORE_INDEX)
        is_tagged = has_tag(labels)
        target[is_tagged] = encode_class_indices(labels[is_tagged], self.classes)
        return target

    def select_default_metric(self, target: np.ndarray) -> Metric:
        """Use F1 if one tag covers most positions, because accuracy would then hide errors on the other tags."""
        majority_fraction = np.bincount(target).max() / len(target)
        return F1 if 0.5 < majority_fraction < 1 else ACCURACY

    def select_agreement_metric(self, predictions: np.ndarray) -> Metric:
        return F1 if self.select_default_metric(predictions) is F1 else AGREEMENT

    def compute_soft_target(self, teacher: "Tensor", scale: "Tensor | float") -> "Tensor":
        assert self.channel_axis
        logits = self.to_logits(teacher.movedim(self.channel_axis, -1))
        return (logits / scale).softmax(-1)

    def compute_distillation_loss(
        self, output: "Tensor", target: "Tensor", mask: "Tensor | None", scale: "Tensor | float"
    ) -> "Tensor":
        target_items = replace(self, channel_axis=-1).flatten_items(target, mask)
        return super().compute_distillation_loss(output, target_items, mask, scale)

    def compute_supervised_loss(
        self, output: "Tensor", labels: "Tensor", mask: "Tensor | None", scale: "Tensor | float"
    ) -> "Tensor":
        from torch.nn import functional

        logits = self.to_logits(self.flatten_items(output, None))
        target = labels[:, : len(logits) // len(labels)].flatten()
        total_loss = functional.cross_entropy(logits, target, reduction="sum")
        return total_loss / (target != IGNORE_INDEX).sum().clamp_min(1)


@dataclass(frozen=True)
class DiscreteOutputTask(Task):
    """An integer or string output, such as a label or an action. Each element is an item, scored by exact match."""

    name = "classes"
    metrics = (replace(ACCURACY, estimate_item_drops=None),)

    classes: list[str] = field(default_factory=list)  # the names of the values 0, 1, ..., from `--classes`

    def get_position_mask(self, output: np.ndarray, samples: SampleSet) -> np.ndarray | None:
        if output.size <= len(output):
            return None
        return Task(channel_axis=-1).get_position_mask(output[..., None], samples)

    def extract_items(self, output: np.ndarray, samples: SampleSet) -> np.ndarray:
        values = output.reshape(len(output), -1)
        position_mask = self.get_position_mask(output, samples)
        if position_mask is not None:
            values = values[position_mask][:, None]
        return self.encode_labels(values)[:, None]

    def to_predictions(self, output: np.ndarray) -> np.ndarray:
        return output[:, 0]

    def encode_labels(self, labels: np.ndarray) -> np.ndarray:
        index_by_name = {normalize_label(name): str(index) for index, name in enumerate(self.classes)}
        unique_labels, inverse = np.unique(labels[:, 0].astype(str), return_inverse=True)
        encoded = [index_by_name.get(name, name) for name in map(normalize_label, unique_labels)]
        return np.array(encoded, str)[inverse]

    def select_agreement_metric(self, predictions: np.ndarray) -> Metric:
        unique_count = len(np.unique(predictions))
        is_categorical = unique_count**2 < len(predictions)  # many distinct values are indices or counts
        is_imbalanced = is_categorical and has_rare_class(predictions, unique_count)
        return replace(BALANCED_AGREEMENT if is_imbalanced else AGREEMENT, estimate_item_drops=None)

    def fit_constant_predictor(self, target: np.ndarray, metric: Metric) -> tuple[Task, np.ndarray]:
        unique_values, counts = np.unique(target, return_counts=True)
        return self, unique_values[[counts.argmax()]]

    def compute_divergence(self, reference: np.ndarray, output: np.ndarray) -> float:
        return float((reference != output).mean())

    def estimate_expected_drops(self, reference: np.ndarray, output: np.ndarray, population: np.ndarray) -> np.ndarray:
        return (reference != output).mean(axis=1)

    def compute_absolute_errors(self, reference: np.ndarray, output: np.ndarray) -> None:
        return None


def apply_fisher_covariance(noise: "Tensor", logits: "Tensor") -> "Tensor":
    """Transform white `noise` in place, so that its covariance is the Fisher information of softmax(`logits`)."""
    probabilities = logits.softmax(-1)
    noise *= probabilities.sqrt()
    return noise.sub_(probabilities.mul_(noise.sum(-1, keepdim=True)))


def _compute_squared_hellinger(p: np.ndarray, q: np.ndarray) -> float:
    return float(np.square(np.sqrt(p.clip(0)) - np.sqrt(q.clip(0))).sum(axis=1).mean())
