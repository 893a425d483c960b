"""The teacher model, and shuffled training batches with their soft targets and labels."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Protocol

import numpy as np
import torch

from nnslim.config.compute_budget import get_compute_budget
from nnslim.data.predictor import Predictor
from nnslim.data.samples import SampleSet
from nnslim.evaluation.targets import DistillationTarget
from nnslim.model import TracedModel
from nnslim.training.losses import BatchTargets, DistillationObjective, LabelLoss
from nnslim.training.student import DEFAULT_EXECUTION, ExecutionConfig, ForwardPass, Student, TensorDict
from nnslim.utils import distributed
from nnslim.utils.tensors import to_torch

MAX_CACHE_BYTES = 512 << 20
MAX_GATHER_BYTES = 512 << 10  # gathered from the cached tensors in one call
MAX_CACHED_BYTES_PER_SAMPLE = 16 << 10  # larger teacher outputs are recomputed for each batch
LOSS_SCALE_SAMPLE_COUNT = 128  # samples for estimating the teacher's confidence and output standard deviation
MAX_PROBE_MACS = 1e10  # for one estimate of how the teacher behaves
MIN_PROBE_SAMPLES = 8

TrainingBatch = tuple[TensorDict, int, BatchTargets]  # inputs, sample count, targets


@dataclass(frozen=True)
class Teacher:
    """The original model, the outputs that the student is trained to match, and the loss on them."""

    predictor: Predictor | None  # None without distillation
    objective: DistillationObjective
    outputs: Sequence[DistillationTarget]
    device: str
    model: TracedModel
    execution: ExecutionConfig = DEFAULT_EXECUTION
    uses_token_labels: bool = False  # whether a language model also learns its input text as labels

    @classmethod
    def from_model(
        cls,
        model: TracedModel,
        outputs: Sequence[DistillationTarget],
        samples: SampleSet,
        *,
        use_distillation: bool = True,
        loss: LabelLoss | None = None,
        use_min_temperature: bool = False,
    ) -> "Teacher":
        """Create a teacher, estimating the loss scale of each of `outputs` on a subset of `samples`.

        `loss` replaces the supervised loss of the first output.
        """
        output_specs = {str(index): output.output_spec for index, output in enumerate(outputs)}
        predictor = replace(model.original, output_specs=output_specs)
        values_per_sample = sum(array.size for array in predictor(samples.take_first(1)).values())
        max_sample_count = LOSS_SCALE_SAMPLE_COUNT if values_per_sample > 64 else 8 * LOSS_SCALE_SAMPLE_COUNT
        sample_count = int(np.clip((1 << 22) // values_per_sample, 2, max_sample_count))
        predictions = predictor(samples.draw_subset(limit_probe_samples(model, sample_count)))
        scales = []
        for output, prediction in zip(outputs, predictions.values(), strict=True):
            scale_labels = encode_labels(output, samples)
            scale = output.task.compute_loss_scale(_to_training_tensor(prediction, "cpu"), scale_labels)
            if use_min_temperature:
                scale = output.task.get_min_loss_scale(scale)
            scales.append(scale.to(model.device) if isinstance(scale, torch.Tensor) else scale)
        return cls(
            predictor=predictor if use_distillation else None,
            objective=DistillationObjective([output.task for output in outputs], scales, loss),
            outputs=outputs,
            device=model.device,
            model=model,
            uses_token_labels=not use_distillation or loss is not None,
        )

    @cached_property
    def forward(self) -> ForwardPass:
        """The original as a function of tensors, with its weights on the device."""
        output_specs = [output.output_spec for output in self.outputs]
        return ForwardPass(self.model.network, self.model.batching, output_specs, self.device, config=self.execution)

    def compute_batch_targets(self, inputs: TensorDict, sample_count: int) -> list[torch.Tensor]:
        """Like `compute_soft_targets`, for the `inputs` of one batch, which are already on the device."""
        if self.predictor is None:
            return []
        with torch.no_grad():
            return self.objective.compute_soft_targets(self.forward(inputs, sample_count, {}))

    def extract_token_labels(self, inputs: TensorDict) -> torch.Tensor | None:
        """Return the labels that `inputs` contain, if they are to be learned."""
        return self.outputs[0].task.extract_labels_from_inputs(inputs) if self.uses_token_labels else None

    def compute_soft_targets(self, samples: SampleSet) -> list[torch.Tensor]:
        """Run the teacher on `samples`, and return one soft target per output; none without distillation."""
        predictions = self.predictor(samples).values() if self.predictor else ()
        return self.objective.compute_soft_targets([_to_training_tensor(array, self.device) for array in predictions])

    @staticmethod
    def can_cache_outputs(samples: SampleSet, soft_targets: Sequence[torch.Tensor]) -> bool:
        """Return whether `soft_targets` have the same shape in every batch and fit MAX_CACHED_BYTES_PER_SAMPLE."""
        has_fixed_shape = not samples.is_ragged or all(target.ndim <= 2 for target in soft_targets)
        return has_fixed_shape and sum(target[:1].nbytes for target in soft_targets) <= MAX_CACHED_BYTES_PER_SAMPLE


class BatchSource(Protocol):
    """What a trainer draws its batches from."""

    samples: SampleSet
    teacher: Teacher

    def iter_batches(self, student: Student, batch_size: int, rng: np.random.Generator) -> Iterator[TrainingBatch]:
        """Return an infinite iterator of batches for `student`."""


class DistillationDataset:
    """Training samples with teacher targets. Small inputs and targets of fixed shape are cached as tensors."""

    def __init__(self, samples: SampleSet, teacher: Teacher, soft_targets: list[torch.Tensor] | None = None) -> None:
        """`soft_targets` is None for real samples. For augmented samples it is precomputed, or empty if not cached."""
        self.samples = samples
        self.teacher = teacher
        self._precomputed_targets = soft_targets
        labels = encode_labels(teacher.outputs[0], samples)
        self._labels = None if labels is None else _to_training_tensor(labels, teacher.device)
        self._cached_inputs: TensorDict | None = None
        self._prefix_key: object = None
        self._prefix_outputs: TensorDict = {}

    @cached_property
    def cached_targets(self) -> list[torch.Tensor] | None:
        """The soft targets of all samples, or None if they must be computed for each batch."""
        if self._precomputed_targets:
            return self._precomputed_targets
        first_targets = self.teacher.compute_soft_targets(self.samples.take_first(1))
        fits_cache = sum(target.nbytes for target in first_targets) * len(self.samples) <= _get_max_cache_bytes()
        if fits_cache and self.teacher.can_cache_outputs(self.samples, first_targets):
            return self.teacher.compute_soft_targets(self.samples)
        return None

    def _get_cached_inputs(self, student: Student) -> TensorDict:
        """Return the inputs of all samples, or {} if they are too large or their first axis is not the batch axis."""
        if self._cached_inputs is None:
            self._cached_inputs = self._load_inputs(student) if self._can_cache_inputs(student) else {}
        return self._cached_inputs

    def _load_inputs(self, student: Student) -> TensorDict:
        """Pixels stay in uint8, a quarter of the memory, since the student casts each batch to its input type."""
        arrays = {name: self.samples.inputs.get(name) for name in student.function.inputs}
        if not all(isinstance(array, np.ndarray) and array.dtype == np.uint8 for array in arrays.values()):
            return student.prepare_inputs(self.samples)
        return {
            name: to_torch(array, student.device) for name, array in self.samples.get_arrays().items() if name in arrays
        }

    def _can_cache_inputs(self, student: Student) -> bool:
        if student.batching.fixed_batch_size or student.batching.get_mask_name(self.samples):
            return False
        batch_of_two = student.prepare_inputs(self.samples.take_first(2))
        batch_of_three = student.prepare_inputs(self.samples.take_first(3))
        is_batch_first = all(
            batch_of_two[name].shape[:1] == (2,) and batch_of_three[name].shape[:1] == (3,) for name in batch_of_two
        )
        two_sample_bytes = sum(tensor.nbytes for tensor in batch_of_two.values())
        return is_batch_first and two_sample_bytes * len(self.samples) <= 2 * _get_max_cache_bytes()

    def iter_batches(self, student: Student, batch_size: int, rng: np.random.Generator) -> Iterator[TrainingBatch]:
        """Return an infinite iterator of batches of about `batch_size`, reshuffled for each epoch.

        In distributed training, each process receives a shard of every batch.
        """
        cached_inputs = self._get_cached_inputs(student)  # eagerly, so that the first step does not include it
        has_token_labels = self.teacher.uses_token_labels and self.teacher.outputs[0].task.self_labelled
        is_single_process = distributed.get_world_size() == 1
        epochs = (self.samples.shuffle_into_batches(self.count_batches(batch_size), rng) for _ in itertools.count())
        if is_single_process and cached_inputs and not has_token_labels and self.cached_targets is not None:
            if student.prefix_key is None or student.prefix_key is not self._prefix_key:
                self._prefix_outputs = student.run_frozen_prefix(cached_inputs)
                self._prefix_key = student.prefix_key
            iterate_epoch = partial(self._iter_cached_batches, self._prefix_outputs, self.cached_targets)
            return itertools.chain.from_iterable(map(iterate_epoch, epochs))
        batches: Iterator[np.ndarray] = itertools.chain.from_iterable(epochs)
        if not is_single_process:
            batches = (np.array(distributed.shard_items(indices.tolist())) for indices in batches)
        return (self._build_batch(student, indices, cached_inputs) for indices in batches)

    def _build_batch(self, student: Student, indices: np.ndarray, cached_inputs: TensorDict) -> TrainingBatch:
        index_tensor = to_torch(indices, self.teacher.device)
        samples = self.samples.select_indices(indices)
        if cached_inputs:
            inputs = {name: tensor.index_select(0, index_tensor) for name, tensor in cached_inputs.items()}
        else:
            inputs = student.prepare_inputs(samples)
        if self.cached_targets is None:
            soft_targets = self.teacher.compute_batch_targets(inputs, len(indices))
        else:
            soft_targets = [target.index_select(0, index_tensor) for target in self.cached_targets]
        labels = None
        if self._precomputed_targets is None:
            labels = self.teacher.extract_token_labels(inputs)
        if self._labels is not None:
            labels = self._labels.index_select(0, index_tensor)
        return inputs, len(indices), BatchTargets(soft_targets, labels, create_padding_mask(samples, student))

    def _iter_cached_batches(
        self, inputs: TensorDict, soft_targets: Sequence[torch.Tensor], batches: Sequence[np.ndarray]
    ) -> Iterator[TrainingBatch]:
        """Gather several small `batches` in one call per tensor, and yield each batch as views."""
        tensors = [*inputs.values(), *soft_targets]
        if self._labels is not None:
            tensors.append(self._labels)
        bytes_per_batch = len(batches[0]) * sum(tensor[:1].nbytes for tensor in tensors)
        batches_per_gather = max(1, MAX_GATHER_BYTES // bytes_per_batch)
        for start in range(0, len(batches), batches_per_gather):
            chunk = batches[start : start + batches_per_gather]
            index_tensor = to_torch(np.concatenate(chunk), self.teacher.device)
            batch_sizes = [len(indices) for indices in chunk]
            splits = [tensor.index_select(0, index_tensor).split(batch_sizes) for tensor in tensors]
            for sample_count, *views in zip(batch_sizes, *splits, strict=True):
                labels = None if self._labels is None else views.pop()
                batch_inputs = dict(zip(inputs, views, strict=False))
                yield batch_inputs, sample_count, BatchTargets(views[len(inputs) :], labels, None)

    def count_batches(self, batch_size: int) -> int:
        """Return the number of batches in one epoch."""
        return max(1, len(self.samples) // batch_size)


def limit_probe_samples(model: TracedModel, sample_count: int) -> int:
    """Return `sample_count`, or fewer if `model` cannot run on that many within MAX_PROBE_MACS."""
    affordable_count = int(get_compute_budget().scale_speed(MAX_PROBE_MACS) / model.macs_per_sample)
    return min(sample_count, max(affordable_count, MIN_PROBE_SAMPLES))


def create_padding_mask(samples: SampleSet, forward: ForwardPass) -> torch.Tensor | None:
    """Return a mask that is False at the padding of the batch `samples`, or None if it has no padding."""
    batching = forward.batching
    mask_name = None if batching.fixed_batch_size else batching.get_mask_name(samples)
    if mask_name is None:
        return None
    mask_specs = [spec for spec in batching.specs if spec.is_mask and spec.name in samples.inputs]
    masks = replace(samples, inputs={spec.name: samples.inputs[spec.name] for spec in mask_specs})
    mask = masks.build_feed(mask_specs)[mask_name] != 0
    return None if mask.all() else to_torch(mask, forward.device)


def _get_max_cache_bytes() -> int:
    return get_compute_budget().scale_memory(MAX_CACHE_BYTES)


def encode_labels(output: DistillationTarget, samples: SampleSet) -> np.ndarray | None:
    """Return the labels of `samples` as the task of `output` encodes them, or None if `output` has no labels."""
    return output.task.encode_labels(samples.labels) if output.labelled and samples.labels is not None else None


def _to_training_tensor(array: np.ndarray, device: str) -> torch.Tensor:
    return to_torch(array, device, torch.float32 if array.dtype.kind == "f" else None)
