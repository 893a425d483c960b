"""Endless sequences of input batches for an expensive teacher. The seed and its index determine each batch."""

import math
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
import torch

from nnslim.config.compute_budget import get_compute_budget
from nnslim.data.padding import INPUT_IDS
from nnslim.data.samples import SampleSet
from nnslim.model import TracedModel
from nnslim.tasks.base import decode_input
from nnslim.training.augmentation import Augmenter
from nnslim.training.config import select_stream_batch_size
from nnslim.training.dataset import Teacher, create_padding_mask, encode_labels
from nnslim.training.generated_text import TextGenerator, can_generate_text
from nnslim.training.image_augmentation import ImageAugmentation
from nnslim.training.student import TensorDict
from nnslim.utils.tensors import to_torch

MAX_DEVICE_IMAGE_BYTES = 1 << 30


class InputBatch(NamedTuple):
    """A batch on the training device, before the teacher has run on it."""

    inputs: TensorDict
    sample_count: int
    mask: torch.Tensor | None = None  # False at padding positions; None without padding
    labels: torch.Tensor | None = None


class BatchStream(Protocol):
    """A sequence of batches with random access."""

    @property
    def epoch_length(self) -> int:
        """The number of batches that show each sample once."""

    @property
    def repeats_epochs(self) -> bool:
        """Whether every epoch has the same samples."""

    @property
    def relative_cost(self) -> float:
        """The cost of creating a batch and running the teacher on it, in teacher passes."""

    def create_batch(self, index: int) -> InputBatch:
        """Return the batch at `index`."""


class SampleStream:
    """Shuffled `samples` in the first epoch, and augmented ones after it. Images are augmented from the start.

    Sequences are grouped by length, and a batch has as many tokens as `batch_size` sequences of `reference_length`.
    """

    relative_cost = 1.0

    def __init__(
        self,
        samples: SampleSet,
        teacher: Teacher,
        *,
        augmenter: Augmenter | None,
        batch_size: int,
        reference_length: int | None,
        seed: int,
    ) -> None:
        """With a `reference_length` of None, each batch has about `batch_size` samples, whatever their length."""
        self._samples = _unpair_samples(samples)
        self._teacher = teacher
        self._augmenter = augmenter if augmenter and augmenter.is_usable else None
        self._seed = seed
        self._labels = encode_labels(teacher.outputs[0], self._samples)
        self._lengths = _get_lengths(self._samples, teacher)
        self._batch_ends = _plan_batch_ends(np.sort(self._lengths), batch_size, reference_length)
        self._epoch = -1
        self._epoch_batches: list[np.ndarray] = []
        self.epoch_length = len(self._batch_ends)
        self.repeats_epochs = self._augmenter is None

    def create_batch(self, index: int) -> InputBatch:
        """Return the batch at `index`."""
        epoch, position = divmod(index, self.epoch_length)
        indices = self._get_epoch_batches(epoch)[position]
        rng = np.random.default_rng([self._seed, epoch, position])
        if self._device_images:
            return self._device_images.create_batch(indices, rng)
        samples = self._samples.select_indices(indices)
        if self._augmenter and (epoch or self._augmenter.has_images):
            partners = self._samples.select_indices(rng.integers(len(self._samples), size=len(indices)))
            return _prepare_batch(self._augmenter.augment_samples(samples, partners, rng), self._teacher)
        batch = _prepare_batch(samples, self._teacher)
        labels = self._teacher.extract_token_labels(batch.inputs)
        if self._labels is not None:
            labels = self._teacher.forward.to_input_tensor(self._labels[indices])
        return batch._replace(labels=labels)

    def _get_epoch_batches(self, epoch: int) -> list[np.ndarray]:
        if epoch != self._epoch:
            rng = np.random.default_rng([self._seed, epoch])
            order = rng.permutation(len(self._samples))
            batches = np.split(order[np.argsort(self._lengths[order], kind="stable")], self._batch_ends[:-1])
            self._epoch_batches = [batches[index] for index in rng.permutation(len(batches))]
            self._epoch = epoch
        return self._epoch_batches

    @cached_property
    def _device_images(self) -> "_DeviceImages | None":
        """Present if images are the only input and fit in the device's memory."""
        forward = self._teacher.forward
        if not self._augmenter or forward.batching.fixed_batch_size or len(forward.function.inputs) > 1:
            return None
        (name,) = forward.function.inputs
        augmentation = self._augmenter.augmentations.get(name)
        is_batch_first = all(spec.batch_axis == 0 for spec in forward.batching.specs)
        if not (isinstance(augmentation, ImageAugmentation) and is_batch_first):
            return None
        first_image = to_torch(decode_input(self._samples.take_first(1), name), forward.device)
        if first_image.nbytes * len(self._samples) > get_compute_budget().scale_memory(MAX_DEVICE_IMAGE_BYTES):
            return None
        return _DeviceImages(self._samples, name=name, augmentation=augmentation, first_image=first_image)


class _DeviceImages:
    """The input `name` of `samples` on the device. Each image is decoded and copied there on its first use."""

    def __init__(
        self, samples: SampleSet, *, name: str, augmentation: ImageAugmentation, first_image: torch.Tensor
    ) -> None:
        self._samples = samples
        self._name = name
        self._augmentation = augmentation
        self._images = first_image.new_empty((len(samples), *first_image.shape[1:]))
        self._is_loaded = np.zeros(len(samples), bool)

    def create_batch(self, indices: np.ndarray, rng: np.random.Generator) -> InputBatch:
        missing_indices = indices[~self._is_loaded[indices]]
        if len(missing_indices):
            decoded = decode_input(self._samples.select_indices(missing_indices), self._name)
            self._images[self._upload_array(missing_indices)] = self._upload_array(decoded)
            self._is_loaded[missing_indices] = True
        images = self._images[self._upload_array(indices)]
        parameters = self._upload_array(self._augmentation.draw_parameters(len(indices), rng))
        augmented = self._augmentation.transform_images(images, images.roll(1, 0), parameters)
        return InputBatch({self._name: augmented}, len(indices))

    def _upload_array(self, array: np.ndarray) -> torch.Tensor:
        return to_torch(array).to(self._images.device, non_blocking=True)


class GeneratedTextStream:
    """Text that the teacher samples from itself, in batches of about `token_count` tokens."""

    epoch_length = 0
    repeats_epochs = False

    def __init__(self, generator: TextGenerator, teacher: Teacher, token_count: int) -> None:
        self._generator = generator
        self._teacher = teacher
        self._batch_size = max(1, round(token_count / generator.text_length))
        self.relative_cost = 1 + generator.relative_cost

    def create_batch(self, index: int) -> InputBatch:
        """Return the batch at `index`."""
        start = index * self._batch_size
        return _prepare_batch(self._generator.get_samples(range(start, start + self._batch_size)), self._teacher)


def create_streams(
    samples: SampleSet, teacher: Teacher, *, batch_size: int | None, use_augmentation: bool, seed: int
) -> list[BatchStream]:
    """Return the streams to train on. A `batch_size` of None selects it, and keeps the tokens of a batch constant."""
    model = teacher.model
    is_language_model = teacher.outputs[0].predicts_input_tokens
    augmenter = Augmenter(samples, teacher, seed, use_cutmix=True) if use_augmentation else None
    stream_batch_size = batch_size or select_stream_batch_size(model)
    sample_stream = SampleStream(
        samples,
        teacher,
        augmenter=None if is_language_model else augmenter,
        batch_size=stream_batch_size,
        reference_length=None if batch_size else _get_reference_length(model),
        seed=seed,
    )
    if not (is_language_model and use_augmentation and can_generate_text(model)):
        return [sample_stream]
    token_count = stream_batch_size * model.example_feed[INPUT_IDS].shape[-1]
    return [sample_stream, GeneratedTextStream(TextGenerator(model, seed), teacher, token_count)]


def _get_reference_length(model: TracedModel) -> int | None:
    """Return the length of the example's sequences, or None unless the model's cost depends on their length."""
    mask_name = model.batching.get_dynamic_mask_name(model.example)
    if mask_name is None:
        return None
    return max(1, int(np.count_nonzero(model.example_feed[mask_name], axis=1).max()))


def _prepare_batch(samples: SampleSet, teacher: Teacher) -> InputBatch:
    forward = teacher.forward
    return InputBatch(forward.prepare_inputs(samples), len(samples), create_padding_mask(samples, forward))


def _unpair_samples(samples: SampleSet) -> SampleSet:
    """Return the distinct texts of both sides of a set of pairs, or else `samples` itself."""
    if not samples.paired_inputs:
        return samples
    sides = samples.get_arrays(), samples.swap_pair_inputs().get_arrays()
    arrays = {name: np.concatenate([side[name] for side in sides]) for name in samples.inputs}
    rows = np.hstack([array.reshape(len(array), -1) for array in arrays.values()])
    distinct_indices = np.sort(np.unique(rows, axis=0, return_index=True)[1])
    lengths = None if samples.lengths is None else np.tile(samples.sequence_lengths, 2)  # type: ignore[arg-type]
    return replace(SampleSet(arrays, lengths=lengths), indices=distinct_indices)


def _get_lengths(samples: SampleSet, teacher: Teacher) -> np.ndarray:
    """Return the unpadded length of each sample, or zeros if the samples are not padded sequences."""
    batching = teacher.forward.batching
    mask_name = batching.get_mask_name(samples)
    mask = samples.inputs[mask_name] if mask_name else None
    if mask_name and isinstance(mask, np.ndarray) and mask.ndim == 2:
        return np.count_nonzero(decode_input(samples, mask_name), axis=1)
    lengths = samples.sequence_lengths
    return np.zeros(len(samples), int) if lengths is None else lengths


def _plan_batch_ends(sorted_lengths: np.ndarray, batch_size: int, reference_length: int | None) -> np.ndarray:
    """Return the end index of each batch. A length shares a batch with the next only if it cannot fill half of one."""
    lengths, counts = np.unique(sorted_lengths, return_counts=True)
    ends: list[int] = []
    start = 0
    for length, end in zip(lengths, np.cumsum(counts), strict=True):
        batch_count = (end - start) / batch_size * (length / reference_length if length and reference_length else 1)
        if batch_count >= 0.5 or end == len(sorted_lengths):
            split_count = int(np.clip(math.floor(batch_count + 0.5), 1, end - start))
            ends += np.linspace(start, end, split_count + 1)[1:].round().astype(int).tolist()
            start = end
    return np.array(ends)
