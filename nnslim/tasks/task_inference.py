"""Infer the task of an output from the options, from its labels, or else from its name and values."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnslim.data.samples import SampleSet, has_tag
from nnslim.errors import NnslimError, UsageError, format_names
from nnslim.tasks.base import Task
from nnslim.tasks.classification import (
    MAX_TAG_COUNT,
    ClassificationTask,
    DiscreteOutputTask,
    MultiLabelTask,
    OutputActivation,
    TokenClassificationTask,
    softmax,
)
from nnslim.tasks.detection import DetectionTask
from nnslim.tasks.embedding import EmbeddingTask, PairSimilarityTask
from nnslim.tasks.labels import infer_class_order
from nnslim.tasks.language_modeling import LanguageModelingTask
from nnslim.tasks.metrics import normalize_metric_name
from nnslim.tasks.regression import RankingTask, RegressionTask

TASK_TYPES: dict[str, type[Task]] = {
    task_type.name: task_type
    for task_type in (
        ClassificationTask,
        MultiLabelTask,
        RegressionTask,
        TokenClassificationTask,
        RankingTask,
        EmbeddingTask,
        LanguageModelingTask,
        DetectionTask,
    )
}
MAX_FLAT_WIDTH = 256  # values per sample; a larger feature map is scored per channel instead of per value
MAX_INSPECTED_POSITIONS = 2048
GENERIC_OUTPUT_NAME = re.compile(
    r"y|(out(put)?|result|pred\w*|dense|linear|identity|gemm|add)?[\W\d_]*|.*(logit|score).*"
)


@dataclass(frozen=True)
class OutputEvidence:
    """The information from which the task of one output is inferred."""

    name: str
    sample: np.ndarray  # the output on a few samples, batch axis first
    has_token_inputs: bool = False
    requested_task: str | None = None  # from `--task`
    metric: str | None = None  # from `--metric`
    labelled_sets: Sequence[SampleSet] = ()  # all labelled samples, if the labels belong to this output
    classes: Sequence[str] = ()  # from `--classes`
    stored_classes: Sequence[str] | None = None  # from the model's metadata

    @property
    def flat(self) -> np.ndarray:
        """`sample` as a float64 matrix with one row per sample."""
        return self.sample.reshape(len(self.sample), -1).astype(np.float64)

    @property
    def channel_axis(self) -> int:
        """The axis of the classes or quantities, in an output with positions."""
        sizes = self.sample.shape[1:]
        if self.has_token_inputs or len(sizes) <= 1:
            return -1
        is_channels_first = sizes[0] < sizes[-1] or (len(sizes) > 2 and sizes[0] == sizes[-1])
        return 1 if is_channels_first else -1

    @property
    def has_positions(self) -> bool:
        """Whether the output has a sequence or spatial axis."""
        non_singleton_axis_count = sum(size > 1 for size in self.sample.shape[1:])
        return non_singleton_axis_count > 1 or (self.has_token_inputs and self.sample.ndim == 3)

    def get_class_names(self, count: int) -> list[str]:
        """Return the stored or requested class names if there are `count` of them, else the indices as strings."""
        for names in (self.stored_classes, self.classes):
            if names and len(names) == count:
                return list(names)
        return list(map(str, range(count)))


def get_tasks_for_metric(metric: str) -> list[str]:
    """Return the names of the tasks that support `metric`. Raises `UsageError` if none does."""
    metric_name = normalize_metric_name(metric)
    task_names = [
        name
        for name, task_type in TASK_TYPES.items()
        if any(supported.name == metric_name for supported in task_type.metrics)
    ]
    if not task_names:
        known = dict.fromkeys(supported.name for task_type in TASK_TYPES.values() for supported in task_type.metrics)
        raise UsageError(
            f'There is no metric "{metric}". Choose from {format_names(known, 20)}, or give file.py:function.'
        )
    return task_names


def infer_tasks(evidence: OutputEvidence) -> list[Task]:
    """Return the tasks that are consistent with `evidence`, most likely first."""
    sample = evidence.sample
    requested_task = evidence.requested_task
    is_integer = sample.dtype.kind in "iu"
    is_quantized = is_integer and sample.dtype.itemsize == 1 and sample[0].size > 1
    is_integer_regression = is_integer and requested_task in ("values", "ranking")
    if sample.dtype.kind != "f" and not is_quantized and not is_integer_regression:
        return [DiscreteOutputTask(list(evidence.classes))]
    if requested_task is None and evidence.metric:
        task_names = get_tasks_for_metric(evidence.metric)
        is_decided_by_labels = evidence.labelled_sets and len(task_names) > 1
        if not is_decided_by_labels:
            requested_task = "tokens" if "tokens" in task_names and evidence.has_positions else task_names[0]
    if requested_task == DetectionTask.name:  # a detector's outputs are recognized together, before this
        raise UsageError(f'The output "{evidence.name}" holds no detections. Name one that does.')
    if evidence.labelled_sets:
        return [_infer_task_from_labels(evidence, requested_task)]
    task_names = [requested_task] if requested_task else _infer_task_names(evidence)
    return [_create_task(evidence, task_name) for task_name in task_names]


def _create_task(evidence: OutputEvidence, task_name: str) -> Task:
    """Create the task for a key of `TASK_TYPES`, or for "positions": an embedding per position."""
    sample = evidence.sample
    if task_name == "tokens" or (task_name == "classes" and evidence.has_positions):
        items = _extract_position_vectors(evidence)
        class_names = evidence.get_class_names(int(np.clip(items.shape[1], 2, MAX_TAG_COUNT)))
        return TokenClassificationTask(_infer_activation(items), class_names, channel_axis=evidence.channel_axis)
    if task_name == "classes":
        return ClassificationTask(_infer_activation(evidence.flat), evidence.get_class_names(max(sample[0].size, 2)))
    if task_name == "labels":
        return MultiLabelTask(_infer_binary_activation(evidence.flat))
    if task_name == "positions":
        return EmbeddingTask(channel_axis=-1)
    is_scored_per_channel = sample.ndim > 2 and (evidence.has_token_inputs or sample[0].size > MAX_FLAT_WIDTH)
    if task_name == "values" and is_scored_per_channel:
        return RegressionTask(channel_axis=evidence.channel_axis)
    return TASK_TYPES[task_name]()


def _extract_position_vectors(evidence: OutputEvidence) -> np.ndarray:
    channels_last = np.moveaxis(evidence.sample, evidence.channel_axis, -1)
    return channels_last.reshape(-1, channels_last.shape[-1])[:MAX_INSPECTED_POSITIONS]


def _infer_task_names(evidence: OutputEvidence) -> list[str]:
    """Return the plausible task names for an unlabelled output, most likely first."""
    name = evidence.name.lower()
    has_positions = evidence.has_positions
    is_per_token = evidence.has_token_inputs and has_positions
    items = _extract_position_vectors(evidence) if has_positions else evidence.flat
    width = items.shape[1]
    activation = _infer_activation(items)
    if activation == "log-probabilities" or (activation == "probabilities" and width > 1 and _is_normalized(items)):
        return ["classes"]
    if activation == "probabilities" and width == 1 and not has_positions:
        predicts_both_classes = len(set(items[:, 0] > 0.5)) > 1
        return ["classes", "values"] if predicts_both_classes else ["values"]
    if "logit" in name and width > 1:
        # Independent logits, as in a detector or a tagger, are often all negative. Their argmax ignores a common shift.
        may_be_independent = 0 < (items.max(axis=1) > 0).mean() < 0.5
        return ["classes", "values"] if may_be_independent else ["classes"]
    has_embedding_name = any(word in name for word in ("embed", "hidden", "pooler"))
    if has_embedding_name or (is_per_token and width > MAX_FLAT_WIDTH):
        return ["embedding", "positions"] if evidence.sample.ndim == 3 else ["embedding"]
    has_generic_name = GENERIC_OUTPUT_NAME.fullmatch(name)
    if "action" in name or (has_positions and not evidence.has_token_inputs and not has_generic_name):
        return ["values"]
    if width == 1:
        may_be_binary_logit = has_generic_name and not has_positions and items.min() < 0 < items.max()
        return ["values", "classes"] if may_be_binary_logit else ["values"]
    if activation == "probabilities":
        return ["values"] if has_positions else ["values", "labels"]
    # Logits have one dominant column, and a smaller magnitude than most unscaled regression outputs.
    resembles_logits = softmax(items).max(axis=1).mean() > 0.75 and np.median(np.abs(items)) < 50
    return ["classes", "values"] if resembles_logits or is_per_token else ["values", "classes"]


def _infer_task_from_labels(evidence: OutputEvidence, requested_task: str | None) -> Task:
    sample = evidence.sample
    sample_sets = evidence.labelled_sets
    targets = [samples.target for samples in sample_sets if samples.target is not None]

    def infer_classes(labels: np.ndarray, class_count: int) -> list[str]:
        return infer_class_order(
            labels,
            sample_sets,
            class_count=class_count,
            requested_classes=evidence.classes,
            stored_classes=evidence.stored_classes,
        )

    if sample_sets[0].label_kind == "pairs":
        return PairSimilarityTask()
    if requested_task == "language" or (requested_task == "embedding" and sample.ndim == 3):
        return _create_task(evidence, requested_task)
    if evidence.has_positions and requested_task in (None, "tokens") and _is_per_position_target(evidence, targets[0]):
        tags = np.concatenate([target[has_tag(target)] for target in targets])
        classes = infer_classes(tags, sample.shape[evidence.channel_axis])
        activation = _infer_activation(_extract_position_vectors(evidence))
        return TokenClassificationTask(activation, classes, has_tag_labels=True, channel_axis=evidence.channel_axis)

    output = evidence.flat
    target = np.concatenate(targets)
    width = output.shape[1]
    is_numeric = target.dtype.kind != "U"
    is_binary = is_numeric and bool(np.isin(target, (0, 1)).all())
    is_continuous = is_numeric and (
        requested_task in ("values", "ranking")
        or (not requested_task and not evidence.classes and bool((target % 1).any()))
    )
    suggests_classes = width > 1 or is_binary or not is_numeric or evidence.classes or requested_task == "classes"
    if target.shape[1] == 1 and not is_continuous and suggests_classes:
        activation = _infer_binary_activation(output) if width == 1 else _infer_activation(output)
        return ClassificationTask(activation, infer_classes(target[:, 0], max(width, 2)))
    if target.shape[1] not in (1, width) or not is_numeric:
        raise NnslimError(
            f'The output "{evidence.name}" has {width} values per sample, but the target has {target.shape[1]}. '
            "Check --target, or choose another output with --output-name."
        )
    if is_binary and not is_continuous:
        is_one_hot = (target.sum(axis=1) == 1).all() and (
            _infer_activation(output) != "probabilities" or _is_normalized(output)
        )
        is_single_label = requested_task == "classes" or (is_one_hot and not requested_task)
        return _create_task(evidence, "classes" if is_single_label else "labels")

    # A reranker's scores are on a different scale from the labels, so only their order is comparable.
    has_different_scale = (
        abs(output.mean() - target.mean()) > target.std() or not 0.3 < output.std() / max(target.std(), 1e-30) < 2
    )
    if not requested_task and evidence.has_token_inputs and width == 1 and has_different_scale:
        requested_task = "ranking"
    if requested_task == "embedding":
        return EmbeddingTask()
    task_type = RankingTask if requested_task == "ranking" else RegressionTask
    return task_type(ensemble_size=width // target.shape[1])


def _is_per_position_target(evidence: OutputEvidence, target: np.ndarray) -> bool:
    position_count = evidence.sample[0].size // evidence.sample.shape[evidence.channel_axis]
    is_discrete = target.dtype.kind in "iuU"
    return is_discrete and target.shape[1] > 1 and (evidence.has_token_inputs or target.shape[1] == position_count)


def _is_normalized(values: np.ndarray) -> bool:
    """Return whether each row of `values` sums to 1."""
    return np.allclose(values.sum(axis=1), 1, atol=2e-2)


def _infer_activation(output: np.ndarray) -> OutputActivation:
    if output.min() >= 0 and output.max() <= 1.001:
        return "probabilities"
    is_log_softmax = output.max() <= 0 and output.shape[1] > 1 and _is_normalized(np.exp(output))
    return "log-probabilities" if is_log_softmax else "logits"


def _infer_binary_activation(output: np.ndarray) -> OutputActivation:
    """Also detect a log-sigmoid, whose values concentrate just below 0; logits cross 0 or stay well below it."""
    activation = _infer_activation(output)
    is_log_sigmoid = activation == "logits" and output.max() <= 0 and (output > -0.1).mean() > 0.01
    return "log-probabilities" if is_log_sigmoid else activation
