"""The interface of an output type. All behaviour that depends on the type is implemented in a `Task` subclass."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from nnslim.data.samples import SampleSet
from nnslim.tasks.metrics import Metric

if TYPE_CHECKING:
    from torch import Generator, Tensor

MAX_VALUES_PER_SAMPLE = 4096  # a larger feature map is subsampled by position before it is scored


@dataclass(frozen=True)
class ScoreDetails:
    """The task-specific fields of a `Score`."""

    recall: dict[str, float] | None = None  # per class
    rare_class: bool = False
    neighbour_overlap: float | None = None
    detection_counts: tuple[int, int] | None = None


@dataclass(frozen=True)
class Task:
    """Postprocessing, metrics and training losses for one output type.

    Metrics are computed over *items*. An item is a sample or, if `channel_axis` is set, one position of a sample.
    """

    name: ClassVar[str]
    metrics: ClassVar[tuple[Metric, ...]]  # the values that `--metric` accepts; the first is the default
    self_labelled: ClassVar[bool] = False  # whether the inputs contain the labels
    checks_probabilities: ClassVar[bool] = False  # whether `--max-loss` also bounds the drop in Brier skill
    trains_on_labels: ClassVar[bool] = True
    # Whether the outputs give a student all the information of the residual stream, so that no feature loss is needed.
    outputs_determine_hidden_states: ClassVar[bool] = False

    channel_axis: int | None = field(default=None, kw_only=True)
    # Whether the losses receive the previous distillation target's value, concatenated with this one's.
    joins_previous_output: bool = field(default=False, kw_only=True)

    # Evaluation

    def get_output_names(self, name: str) -> tuple[str, ...]:
        """Return the outputs that scoring the output `name` reads."""
        return (name,)

    def collect_batch_items(
        self,
        outputs: Mapping[str, np.ndarray],
        name: str,
        samples: SampleSet,
        predict: Callable[[SampleSet], np.ndarray],
    ) -> np.ndarray:
        """Return the items of the output `name`. A task that reads several `outputs` overrides this."""
        return self.collect_items(outputs[name], samples, predict)

    def get_position_mask(self, output: np.ndarray, samples: SampleSet) -> np.ndarray | None:
        """Return the (samples, positions) mask of the items in `output`, or None if each sample is one item."""
        if self.channel_axis is None:
            return None
        channel_count = output.shape[self.channel_axis]
        position_count = math.prod(output.shape[1:]) // channel_count
        attention_mask = get_attention_mask(samples)
        if attention_mask is not None and self.channel_axis == -1 and position_count <= attention_mask.shape[1]:
            return attention_mask[:, :position_count]
        # An odd stride does not hit the same few columns of an image in every row.
        stride = (position_count * channel_count // MAX_VALUES_PER_SAMPLE) | 1
        return np.broadcast_to(np.arange(position_count) % stride == 0, (len(output), position_count))

    def extract_items(self, output: np.ndarray, samples: SampleSet) -> np.ndarray:
        """Return the scored part of a batch's `output`, with shape (items, values)."""
        if self.channel_axis is None:
            return output.reshape(len(output), -1)
        channels_last = np.moveaxis(output, self.channel_axis, -1)
        by_position = channels_last.reshape(len(output), -1, output.shape[self.channel_axis])
        return by_position[self.get_position_mask(output, samples)]

    def collect_items(
        self, output: np.ndarray, samples: SampleSet, predict: Callable[[SampleSet], np.ndarray]
    ) -> np.ndarray:
        """Return the items of `output`. A task that needs another forward pass overrides this and calls `predict`."""
        return self.extract_items(output, samples)

    def to_predictions(self, output: np.ndarray) -> np.ndarray:
        """Convert items to the encoding that `encode_labels` returns."""
        return output

    def to_probabilities(self, output: np.ndarray) -> np.ndarray:
        """Convert items to one probability per class or label."""
        raise NotImplementedError

    def to_indicators(self, target: np.ndarray) -> np.ndarray:
        """Convert `target` to booleans with the shape of the probabilities."""
        return target > 0.5

    def encode_labels(self, labels: np.ndarray) -> np.ndarray:
        """Convert the `labels` of a sample set to the target array of the metrics."""
        return labels.astype(np.float64)

    def create_target(self, labels: np.ndarray, reference: np.ndarray) -> np.ndarray:
        """Return the target of the metrics, from the encoded `labels` and the original's items."""
        return labels

    def select_default_metric(self, target: np.ndarray) -> Metric:
        """Return the metric for `target` when `--metric` is not set."""
        return self.metrics[0]

    def select_agreement_metric(self, predictions: np.ndarray) -> Metric:
        """Return the metric for comparing a model with the original's `predictions`."""
        return self.metrics[0]

    def fit_constant_predictor(self, target: np.ndarray, metric: Metric) -> tuple["Task", np.ndarray] | None:
        """Return the task that decodes the best constant output, and that output; None if there is no such baseline."""
        return self, target.mean(axis=0)

    def compute_divergence(self, reference: np.ndarray, output: np.ndarray) -> float:
        """Return a distance from `reference` to `output` that is continuous even where the metric is discrete."""
        raise NotImplementedError

    def compute_absolute_errors(self, reference: np.ndarray, output: np.ndarray) -> np.ndarray | None:
        """Return the maximum absolute error of each item, or None if the output is not numeric."""
        return np.abs(np.subtract(output, reference, dtype=np.float64)).max(axis=1)

    def estimate_expected_drops(
        self, reference: np.ndarray, output: np.ndarray, population: np.ndarray
    ) -> np.ndarray | None:
        """Return each item's expected drop of the default metric if `reference` is calibrated; None if undefined.

        `population` holds the original's items on the whole validation set.
        """
        return None

    def compute_details(
        self, reference: np.ndarray, output: np.ndarray, target: np.ndarray, include_expensive: bool
    ) -> ScoreDetails:
        """Return the task-specific statistics; those that are slow to compute only if `include_expensive`."""
        return ScoreDetails()

    # Calibration and training

    def compute_sample_sensitivity(self, output: np.ndarray) -> np.ndarray | None:
        """Return the weight of an error in each sample, or None if all samples are equally sensitive."""
        return None

    def sample_perturbation(self, output: "Tensor", mask: "Tensor | None", generator: "Generator") -> "Tensor":
        """Draw a random vector with the shape of `output` whose covariance is the curvature of the divergence."""
        import torch

        noise = torch.randn(output.shape, generator=generator).to(output.device)
        return apply_position_mask(noise, mask)

    def extract_labels_from_inputs(self, inputs: "Mapping[str, Tensor]") -> "Tensor | None":
        """Return the labels that `inputs` contain, or None if the task is not self-labelled."""
        return None

    def compute_loss_scale(self, teacher: "Tensor | None", labels: np.ndarray | None) -> "Tensor | float":
        """Return the divisor of the losses: a temperature, or the standard deviation of each column.

        `teacher` is the teacher's output on a subset of the samples.
        """
        return 1.0

    def get_min_loss_scale(self, scale: "Tensor | float") -> "Tensor | float":
        """Return the scale for a minimal student, which has no capacity for the teacher's unlikely classes."""
        return scale

    def compute_soft_target(self, teacher: "Tensor", scale: "Tensor | float") -> "Tensor":
        """Convert the `teacher` output to the `target` of `compute_distillation_loss`, keeping the batch axis."""
        return teacher

    def compute_distillation_loss(
        self, output: "Tensor", target: "Tensor", mask: "Tensor | None", scale: "Tensor | float"
    ) -> "Tensor":
        """Return the loss of `output` against the soft `target`, over the positions where `mask` is true."""
        raise NotImplementedError

    def compute_supervised_loss(
        self, output: "Tensor", labels: "Tensor", mask: "Tensor | None", scale: "Tensor | float"
    ) -> "Tensor":
        """Return the loss of `output` against the encoded `labels`."""
        return self.compute_distillation_loss(output, labels, mask, scale)

    def flatten_items(self, output: "Tensor", mask: "Tensor | None") -> "Tensor":
        """Reshape `output` to (items, values), differentiably, keeping every position that is not padding."""
        if self.channel_axis is None:
            return output if output.ndim == 2 else output.reshape(len(output), -1)
        channels_last = output.movedim(self.channel_axis, -1)
        if mask is not None and channels_last.shape[:-1] == mask.shape:
            return channels_last[mask]
        return channels_last.flatten(0, -2)


def join_outputs(tasks: Sequence[Task], outputs: "Sequence[Tensor]") -> "list[Tensor]":
    """Return the tensor that the losses of each of `tasks` take, from one of `outputs` for each."""
    import torch

    return [
        torch.cat([outputs[index - 1], output], -1) if task.joins_previous_output else output
        for index, (task, output) in enumerate(zip(tasks, outputs, strict=False))
    ]


def decode_input(samples: SampleSet, name: str) -> np.ndarray:
    """Return the input `name` as an array, without decoding the other inputs."""
    return replace(samples, inputs={name: samples.inputs[name]}).get_arrays()[name]


def get_attention_mask(samples: SampleSet, name: str = "attention_mask") -> np.ndarray | None:
    """Return the non-padding positions, from the 2-D input with the shortest name that contains `name`; else None."""
    matches = [key for key, values in samples.inputs.items() if name in key.lower() and values.ndim == 2]
    if not matches:
        return None
    return decode_input(samples, min(matches, key=len)) != 0


def apply_position_mask(values: "Tensor", mask: "Tensor | None") -> "Tensor":
    """Multiply each position of `values` by `mask`, if `mask` matches all axes but the last."""
    if mask is not None and values.shape[:-1] == mask.shape:
        return values * mask[..., None]
    return values
