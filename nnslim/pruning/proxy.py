"""A cheap proxy for the metric drop: the divergence from the original's outputs on a few calibration samples."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from nnslim.calibration.layer_inputs import to_float_tensor
from nnslim.config.compute_budget import get_compute_budget
from nnslim.data.calibration_set import CalibrationSet
from nnslim.data.predictor import OutputSpec
from nnslim.data.samples import SampleSet
from nnslim.evaluation.output_distance import MAX_ERROR, compute_relative_error, select_comparison_values
from nnslim.evaluation.targets import DistillationTarget
from nnslim.formats.base import ModelGraph
from nnslim.formats.inputs import count_feed_samples
from nnslim.formats.tensor_executor import TensorExecutor, Values
from nnslim.graph.masks import PruningMask
from nnslim.model import TracedModel
from nnslim.pruning.calibration_samples import create_calibration_set, generate_synthetic_calibration_set
from nnslim.synthetic.distribution import group_feeds_by_distribution
from nnslim.tasks.base import join_outputs
from nnslim.utils.tensors import to_torch

MAX_MACS_PER_EVALUATION = 3e10
MIN_SAMPLE_COUNT = 4
MIN_SYNTHETIC_SAMPLE_COUNT = 12
MAX_SAMPLE_COUNT = 2048
MAX_VALUES_PER_SAMPLE = 4096  # larger outputs are subsampled for the relative error


def get_proxy_sample_count(model: TracedModel) -> int:
    """Return the number of samples that `ProxyEvaluator` runs `model` on."""
    min_count = 1 if model.has_dense_predictions else MIN_SAMPLE_COUNT
    max_macs = get_compute_budget().scale_work(MAX_MACS_PER_EVALUATION)
    return int(np.clip(max_macs / model.macs_per_sample, min_count, MAX_SAMPLE_COUNT))


class ProxyEvaluator:
    """Measures how far a network's outputs are from those of the original `model`.

    With `samples`, the divergence is the distillation loss of `targets`. Without, the tasks are unknown, so it is the
    relative error on synthetic samples, under the worst of the plausible input distributions. If every network to be
    measured is pruned by one `mask`, passing it lets that error be taken before any softmax.
    """

    def __init__(
        self,
        model: TracedModel,
        samples: SampleSet | None,
        targets: Sequence[DistillationTarget],
        seed: int,
        *,
        mask: PruningMask | None = None,
    ) -> None:
        sample_count = get_proxy_sample_count(model)
        if samples is None:
            calibration_set = generate_synthetic_calibration_set(
                model,
                groups=list(mask.kept_units) if mask else [],
                sample_count=max(sample_count, MIN_SYNTHETIC_SAMPLE_COUNT),
                seed=seed,
                equal_counts=True,
            )
        else:
            sample_count = min(sample_count if targets else max(sample_count, MIN_SAMPLE_COUNT), len(samples))
            calibration_set = create_calibration_set(model, samples, groups=[], sample_count=sample_count, seed=seed)
        self.macs_per_evaluation = sample_count * model.macs_per_sample
        self.feeds = TensorExecutor(model.network, model.device).upload_feeds(calibration_set.feeds)
        self._measure: _DistillationLoss | _RelativeError
        if samples is not None and targets:
            self._measure = _DistillationLoss(model, calibration_set, targets)
        else:
            self._measure = _RelativeError(model, calibration_set, mask)

    def compute_divergence(self, network: ModelGraph, feeds: Sequence[Values] | None = None) -> float:
        """Return the divergence of `network` under the worst distribution, or 0 if the samples show none.

        `feeds` may replace `self.feeds` with intermediate values of the same samples, to skip the start of the graph.
        """
        return float(np.nan_to_num(self.compute_divergences(network, feeds)[:, 0]).max())

    def compute_divergences(self, network: ModelGraph, feeds: Sequence[Values] | None = None) -> np.ndarray:
        """Return the divergence of `network` under each distribution, in column 0. NaN marks an uninformative one.

        For the relative error, column 1 holds the error that remains if the gain of the outputs is ignored.
        """
        return self._measure.compute_divergences(network, feeds or self.feeds)


class _DistillationLoss:
    """The mean loss per feed, in excess of the original's."""

    def __init__(
        self, model: TracedModel, calibration_set: CalibrationSet, targets: Sequence[DistillationTarget]
    ) -> None:
        self._device = model.device
        self._padding_masks = [to_torch(mask, model.device) for mask in calibration_set.masks or ()]
        self._targets = targets
        self._teacher_outputs = self._compute_outputs(model.network, calibration_set.feeds)
        self._loss_scales = [
            target.task.compute_loss_scale(output.to(model.device), None)
            for target, output in zip(targets, self._teacher_outputs[0], strict=True)
        ]
        self._teacher_loss = self._compute_total_loss(self._teacher_outputs)

    def compute_divergences(self, network: ModelGraph, feeds: Sequence[Values]) -> np.ndarray:
        excess_loss = self._compute_total_loss(self._compute_outputs(network, feeds)) - self._teacher_loss
        return np.nan_to_num([[max(excess_loss, 0) / len(feeds)]], nan=MAX_ERROR)

    def _compute_outputs(self, network: ModelGraph, feeds: Sequence[Values]) -> list[list[torch.Tensor]]:
        """Return the batch-first value of each target, for each of `feeds`."""
        specs = [target.output_spec for target in self._targets]

        def convert_output(values: Values, spec: OutputSpec) -> torch.Tensor:
            tensor = to_torch(values[spec.value_name]).float()  # on the host if the device had no memory for it
            return torch.atleast_1d(tensor).movedim(spec.batch_axis or 0, 0)

        feed_values = TensorExecutor(network, self._device).run(feeds, [spec.value_name for spec in specs])
        tasks = [target.task for target in self._targets]
        return [join_outputs(tasks, [convert_output(values, spec) for spec in specs]) for values in feed_values]

    def _compute_total_loss(self, student_outputs: list[list[torch.Tensor]]) -> float:
        total_loss = 0.0
        for feed_index, (students, teachers) in enumerate(zip(student_outputs, self._teacher_outputs, strict=True)):
            padding_mask = self._padding_masks[feed_index] if self._padding_masks else None
            for target, scale, student, teacher in zip(
                self._targets, self._loss_scales, students, teachers, strict=True
            ):
                student, teacher = (to_float_tensor(output, self._device) for output in (student, teacher))
                soft_target = target.task.compute_soft_target(teacher, scale)
                total_loss += float(target.task.compute_distillation_loss(student, soft_target, padding_mask, scale))
        return total_loss


class _RelativeError:
    """The relative error of the worst output."""

    def __init__(self, model: TracedModel, calibration_set: CalibrationSet, mask: PruningMask | None) -> None:
        self._device = model.device
        feeds = calibration_set.feeds
        names = [spec.value_name for spec in model.original.output_specs.values() if not spec.is_batch_aggregate]
        self._names = select_comparison_values(model.network, output_names=names, mask=mask, feed=feeds[0])
        self._sample_counts = [count_feed_samples(model.specs, feed) for feed in feeds]
        self._feed_groups = group_feeds_by_distribution(calibration_set)
        self._expected = self._collect_rows(model.network, feeds)

    def compute_divergences(self, network: ModelGraph, feeds: Sequence[Values]) -> np.ndarray:
        actual = self._collect_rows(network, feeds)
        errors = np.full((len(self._feed_groups), 2), math.nan)
        for index, (expected_rows, actual_rows) in enumerate(zip(self._expected, actual, strict=True)):
            for name in self._names:
                errors[index] = np.fmax(errors[index], _compare_rows(expected_rows[name], actual_rows[name]))
        return errors

    def _collect_rows(self, network: ModelGraph, feeds: Sequence[Values]) -> list[dict[str, list[np.ndarray]]]:
        """Return one subsampled row per sample, by distribution and value name.

        Feeds run one at a time, because outputs over a vocabulary or a spatial map are large.
        """
        executor = TensorExecutor(network, self._device)
        rows_by_distribution = []
        for feed_indices in self._feed_groups:
            rows: dict[str, list[np.ndarray]] = {name: [] for name in self._names}
            for feed_index in feed_indices if self._names else ():
                sample_count = self._sample_counts[feed_index]
                values = executor.run_to_host([feeds[feed_index]], self._names)[0]
                for name in self._names:
                    if values[name].size % sample_count == 0:
                        matrix = OutputSpec(name).to_batch_first(values[name], sample_count).reshape(sample_count, -1)
                        odd_stride = (matrix.shape[1] // MAX_VALUES_PER_SAMPLE) | 1
                        rows[name] += list(matrix[:, ::odd_stride].astype(np.float64))
            rows_by_distribution.append(rows)
        return rows_by_distribution


def _compare_rows(expected_rows: list[np.ndarray], actual_rows: list[np.ndarray]) -> list[float]:
    """Return the relative error with and without the gain. An output's length may depend on the input's values."""
    if [len(row) for row in expected_rows] != [len(row) for row in actual_rows]:
        return [1.0, 1.0]
    width = min(map(len, expected_rows), default=0)
    expected, actual = (np.array([row[:width] for row in rows]) for rows in (expected_rows, actual_rows))
    return [compute_relative_error(expected, actual, ignores_gain=ignores_gain) for ignores_gain in (False, True)]
