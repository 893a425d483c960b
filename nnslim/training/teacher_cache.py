"""Training batches for an expensive teacher, whose outputs are computed on demand and reused.

A student that is nearly as expensive as its teacher gets a new batch at every step. A cheaper one gets as many as the
teacher can label in its fraction of the work, and cached batches in the other steps. That fraction is counted in
multiply-adds and not timed, so a replay draws the same batches.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch.utils import _pytree as pytree

from nnslim.config.compute_budget import get_compute_budget
from nnslim.data.samples import SampleSet
from nnslim.training.dataset import Teacher, TrainingBatch
from nnslim.training.losses import BatchTargets
from nnslim.training.recording import RecordedFunction
from nnslim.training.streams import BatchStream, InputBatch
from nnslim.training.student import Student, TensorDict

MAX_CACHE_BYTES = 1 << 30
MIN_HALF_PRECISION_SIZE = 4096  # elements per sample; a smaller target saves little memory, and may need its digits
TEACHER_WORK_FRACTION = 1 / 3  # of the training, until every real sample has been labelled
AUGMENTED_WORK_FRACTION = 1 / 5  # after that
REUSE_CANDIDATE_COUNT = 8  # of this many random cached batches, the least used one is drawn


@dataclass(frozen=True)
class _StoredTarget:
    """A soft target. With a `scale`, `values` is float16 and the target is their product, so it cannot overflow."""

    values: torch.Tensor
    scale: torch.Tensor | None = None

    @classmethod
    def from_target(cls, target: torch.Tensor) -> "_StoredTarget":
        if target.dtype != torch.float32 or target[:1].numel() < MIN_HALF_PRECISION_SIZE:
            return cls(target.clone())
        scale = target.abs().amax().clamp_min(1e-30) / 1024
        return cls((target / scale).half(), scale)

    def restore_target(self) -> torch.Tensor:
        return self.values if self.scale is None else self.values.float().mul_(self.scale)


class TeacherCache:
    """The most recently labelled batches of `stream`, on the training device, within `max_bytes`."""

    def __init__(self, stream: BatchStream, teacher: Teacher, *, max_bytes: int) -> None:
        self.stream = stream
        self._max_bytes = max_bytes
        self._entries: dict[int, tuple[InputBatch, list[_StoredTarget]]] = {}
        self._compute_targets: Callable[[TensorDict, int], list[torch.Tensor]] = teacher.compute_batch_targets
        if teacher.execution.use_recording:
            self._compute_targets = RecordedFunction(teacher.compute_batch_targets, teacher.device)

    @cached_property
    def capacity(self) -> int:
        """The number of batches that fit, estimated from the first."""
        batch, targets = self._entries[0] = self._create_entry(0)
        tensors = pytree.tree_leaves((batch, [target.values for target in targets]))
        return max(1, self._max_bytes // sum(tensor.nbytes for tensor in tensors if isinstance(tensor, torch.Tensor)))

    def get_batch(self, index: int) -> TrainingBatch:
        """Return the batch of the stream at `index`, running the teacher unless its outputs are cached."""
        capacity = self.capacity
        if index not in self._entries:
            if len(self._entries) >= capacity:
                del self._entries[min(self._entries)]
            self._entries[index] = self._create_entry(index)
        batch, targets = self._entries[index]
        soft_targets = [target.restore_target() for target in targets]
        return batch.inputs, batch.sample_count, BatchTargets(soft_targets, batch.labels, batch.mask)

    def _create_entry(self, index: int) -> tuple[InputBatch, list[_StoredTarget]]:
        batch = self.stream.create_batch(index)
        targets = self._compute_targets(batch.inputs, batch.sample_count)
        return batch, [_StoredTarget.from_target(target) for target in targets]


class StreamedDataset:
    """Batches from each of `streams` in turn. Every student of one teacher reads the same caches.

    `labelled_count` is the teacher's work so far, in batches of the first stream; each other stream gets as much work.
    """

    def __init__(self, samples: SampleSet, teacher: Teacher, streams: Sequence[BatchStream]) -> None:
        self.samples = samples
        self.teacher = teacher
        self.labelled_count = 0.0
        max_bytes = get_compute_budget().scale_memory(MAX_CACHE_BYTES) // len(streams)
        self._caches = [TeacherCache(stream, teacher, max_bytes=max_bytes) for stream in streams]

    def create_reader(self, *, start_count: int, step_cost: float) -> "StreamReader":
        """Return the dataset of a student whose step costs `step_cost` teacher passes; see `StreamReader`."""
        return StreamReader(self, self._caches, start_count=start_count, step_cost=step_cost)


class StreamReader:
    """One student's order of batches, which depends only on `start_count`, `step_cost` and the random generator."""

    def __init__(
        self, dataset: StreamedDataset, caches: Sequence[TeacherCache], *, start_count: int, step_cost: float
    ) -> None:
        """`start_count` is the `labelled_count` to start from: those batches are reused, and later ones are new."""
        self.samples = dataset.samples
        self.teacher = dataset.teacher
        self._dataset = dataset
        self._caches = caches
        self._start_count = start_count
        self._step_cost = step_cost if dataset.teacher.predictor else math.inf

    def iter_batches(self, student: Student, batch_size: int, rng: np.random.Generator) -> Iterator[TrainingBatch]:
        """Yield batches without end. The streams have set their size already, and they suit every student."""
        labelled_count = float(self._start_count)
        ends = [self._get_end_index(cache, labelled_count) for cache in self._caches]
        use_counts: list[Counter[int]] = [Counter() for _ in self._caches]
        for position, cache in itertools.cycle(enumerate(self._caches)):
            if position == 0:
                labelled_count += self._get_labelling_rate(labelled_count)
                self._dataset.labelled_count = max(self._dataset.labelled_count, labelled_count)
            end = ends[position]
            if end < max(1, self._get_end_index(cache, labelled_count)):
                index = end
                ends[position] += 1
            else:
                candidates = rng.integers(max(0, end - cache.capacity), end, REUSE_CANDIDATE_COUNT).tolist()
                index = min(candidates, key=use_counts[position].__getitem__)
            use_counts[position][index] += 1
            yield cache.get_batch(index)

    def _get_labelling_rate(self, labelled_count: float) -> float:
        """Return the number of new batches for each step."""
        is_first_epoch = labelled_count < self._caches[0].stream.epoch_length
        fraction = TEACHER_WORK_FRACTION if is_first_epoch else AUGMENTED_WORK_FRACTION
        return min(1.0, self._step_cost * fraction / (1 - fraction))

    @staticmethod
    def _get_end_index(cache: TeacherCache, labelled_count: float) -> int:
        """Return how many batches of `cache` are available. An epoch that repeats and fits is labelled only once."""
        stream = cache.stream
        end = int(labelled_count / stream.relative_cost)
        return min(end, stream.epoch_length) if stream.repeats_epochs and stream.epoch_length <= cache.capacity else end
