"""Data augmentation for distillation, which keeps a small student from overfitting the real samples.

The augmentation depends on the input type: token replacement for text; shifts, flips and mixup for images; mixup for
long vectors; and Gaussian jitter at the nearest-neighbor distance for tabular features. Binary and one-hot columns are
left unchanged, discrete columns keep their observed values, and missing values stay missing.
"""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
import torch

from nnslim.config.compute_budget import get_compute_budget
from nnslim.data.padding import INPUT_IDS
from nnslim.data.samples import SampleSet
from nnslim.errors import RunError
from nnslim.formats.inputs import InputSpec
from nnslim.training.dataset import DistillationDataset, Teacher, limit_probe_samples
from nnslim.training.image_augmentation import MAX_MIXUP_WEIGHT, ImageAugmentation

MIN_MIXUP_FEATURES = 100  # from this many features, samples are too far apart for jitter to cover the space between
JITTER_SCALE = 0.7  # standard deviation, as a fraction of the mean absolute difference between nearest neighbors
TOKEN_REPLACEMENT_RATE = 0.2
MAX_DISCRETE_VALUES = 64  # a column with more distinct values is continuous
STATISTICS_SAMPLE_COUNT = 2048  # samples for selecting and calibrating the augmentations
MAX_AUGMENTED_SAMPLES = 400_000
MAX_AUGMENTED_BYTES = 512 << 20

# (batch, an equally large batch of random partner samples, rng) -> augmented batch
Augmentation = Callable[[np.ndarray, np.ndarray, np.random.Generator], np.ndarray]


class Augmenter:
    """Generates batches of augmented `samples` with soft targets, each determined by `seed` and its index."""

    def __init__(self, samples: SampleSet, teacher: Teacher, seed: int, *, use_cutmix: bool = False) -> None:
        self.samples = samples
        self.teacher = teacher
        self.seed = seed
        self._use_cutmix = use_cutmix
        self.bytes_per_sample = 4 * sum(array.size for array in samples.take_first(1).get_arrays().values())
        self._batches: list[tuple[SampleSet, list[torch.Tensor]]] = []
        self._dataset: DistillationDataset | None = None
        self._dataset_batch_count = 0

    @property
    def batch_size(self) -> int:
        """The number of samples in one generated batch."""
        return 4 * self.samples.get_default_batch_size()

    @property
    def max_batch_count(self) -> int:
        """The number of batches within MAX_AUGMENTED_SAMPLES and MAX_AUGMENTED_BYTES; at least 1."""
        max_bytes = get_compute_budget().scale_memory(MAX_AUGMENTED_BYTES)
        return max(1, min(MAX_AUGMENTED_SAMPLES, max_bytes // self.bytes_per_sample) // self.batch_size)

    @property
    def has_images(self) -> bool:
        """Whether an input is augmented as an image."""
        return any(isinstance(augmentation, ImageAugmentation) for augmentation in self.augmentations.values())

    @cached_property
    def is_usable(self) -> bool:
        """Whether an augmentation applies, and the teacher has finite outputs on a few of its results."""
        if not self.augmentations:
            return False
        sample_count = limit_probe_samples(self.teacher.model, self.batch_size)
        return self._compute_finite_targets(self._generate_batch(0, sample_count)) is not None

    def generate_batches(self, batch_count: int) -> bool:
        """Generate batches until there are `batch_count`.

        Return False if no augmentation applies, or if the teacher fails or returns non-finite outputs.
        """
        while len(self._batches) < batch_count and self.augmentations:
            batch = self._generate_batch(len(self._batches), self.batch_size)
            soft_targets = self._compute_finite_targets(batch)
            if soft_targets is None:
                return False
            self._batches.append((batch, soft_targets if self.teacher.can_cache_outputs(batch, soft_targets) else []))
        return bool(self.augmentations)

    def build_dataset(self, batch_count: int) -> DistillationDataset | None:
        """Return a dataset of the first `batch_count` batches, or None if that is 0 or they cannot be generated."""
        if not batch_count or not self.generate_batches(batch_count):
            return None
        if self._dataset_batch_count != batch_count:
            batches, targets_by_batch = zip(*self._batches[:batch_count], strict=True)
            arrays = {name: np.concatenate([batch.inputs[name] for batch in batches]) for name in batches[0].inputs}
            lengths = None if self.samples.lengths is None else np.concatenate([batch.lengths for batch in batches])
            soft_targets = [torch.cat(output_targets) for output_targets in zip(*targets_by_batch, strict=False)]
            samples = SampleSet(arrays, None, self.samples.columns, lengths=lengths)
            self._dataset = DistillationDataset(samples, self.teacher, soft_targets)
            self._dataset_batch_count = batch_count
        return self._dataset

    def _compute_finite_targets(self, batch: SampleSet) -> list[torch.Tensor] | None:
        try:
            soft_targets = self.teacher.compute_soft_targets(batch)
        except RunError:
            return None
        return soft_targets if all(torch.isfinite(target).all() for target in soft_targets) else None

    def _generate_batch(self, index: int, sample_count: int) -> SampleSet:
        rng = np.random.default_rng([self.seed, index])
        batch = self.samples.select_indices(rng.integers(len(self.samples), size=sample_count))
        partners = self.samples.select_indices(rng.integers(len(self.samples), size=sample_count))
        return self.augment_samples(batch, partners, rng)

    def augment_samples(self, batch: SampleSet, partners: SampleSet, rng: np.random.Generator) -> SampleSet:
        """Return an augmented, unlabelled copy of `batch`. `partners` are as many random samples to mix into it."""
        arrays = batch.get_arrays()
        partner_arrays = partners.get_arrays()
        for name, augment in self.augmentations.items():
            arrays[name] = augment(arrays[name], partner_arrays[name], rng)
        return SampleSet(arrays, None, self.samples.columns, lengths=batch.sequence_lengths)

    @cached_property
    def augmentations(self) -> dict[str, Augmentation]:
        """The augmentation of each input that can be augmented."""
        sample_count = int(np.clip((32 << 20) // self.bytes_per_sample, 8, STATISTICS_SAMPLE_COUNT))
        subset = self.samples.draw_subset(sample_count, self.seed)
        assert self.teacher.predictor
        arrays = subset.get_arrays()
        specs = [
            spec
            for spec in self.teacher.predictor.batching.specs
            if spec.name in arrays and spec.batch_axis is not None
        ]
        if INPUT_IDS in arrays and subset.lengths is not None:
            return {INPUT_IDS: partial(_replace_tokens, special_tokens=_find_special_tokens(arrays[INPUT_IDS]))}
        if subset.is_lazy and not any(array.ndim == 4 for array in arrays.values()):
            return {}  # audio: a mix of two recordings would not match the transcript
        numeric_names = [spec.name for spec in specs if _is_numeric_input(spec, arrays[spec.name])]
        tabular_names = [name for name in numeric_names if arrays[name][0].size < MIN_MIXUP_FEATURES]
        augmentations = _create_jitter_augmentations({name: arrays[name] for name in tabular_names})
        for name in numeric_names:
            if name in tabular_names:
                continue
            if spatial_axes := _find_spatial_axes(arrays[name]):
                allow_flip = self._is_flip_invariant(subset, name, spatial_axes[1])
                augmentations[name] = ImageAugmentation(
                    spatial_axes=spatial_axes, allow_flip=allow_flip, use_cutmix=self._use_cutmix
                )
            else:
                augmentations[name] = partial(_apply_mixup, constraints=_ColumnConstraints(arrays[name]))
        return augmentations

    def _is_flip_invariant(self, samples: SampleSet, name: str, axis: int) -> bool:
        """Return whether flipping input `name` along `axis` changes the teacher output far less than another image."""
        arrays = samples.draw_subset(limit_probe_samples(self.teacher.model, 64)).get_arrays()
        flipped_images = np.flip(arrays[name], axis).copy()
        targets = self.teacher.compute_soft_targets(SampleSet(dict(arrays)))[0]
        flipped_targets = self.teacher.compute_soft_targets(SampleSet(arrays | {name: flipped_images}))[0]
        flip_distance = (targets - flipped_targets).abs().mean()
        between_sample_distance = (targets - targets.roll(1, 0)).abs().mean()
        return bool(flip_distance < 0.3 * between_sample_distance)


def _is_numeric_input(spec: InputSpec, array: np.ndarray) -> bool:
    """Return whether `array` can be interpolated. Integer model inputs are categorical, except for uint8 images."""
    if array.dtype.kind not in "fiu" or spec.is_mask:
        return False
    if spec.to_model_layout(array[:1]).dtype.kind == "f":
        return True
    return array.dtype == np.uint8 and bool(_find_spatial_axes(array))


def _find_spatial_axes(array: np.ndarray) -> tuple[int, int] | None:
    """Return the height and width axes: two axes of size 8 or more along which adjacent values are correlated."""
    axes = [axis for axis in range(1, array.ndim) if array.shape[axis] >= 8]
    if len(axes) != 2 or array.ndim > 4:
        return None
    values = array[:32].astype(np.float32)
    is_smooth = all(np.diff(values, axis=axis).var() < values.var() for axis in axes)
    return (axes[0], axes[1]) if is_smooth else None


class _ColumnConstraints:
    """The valid values of each column of a flattened input, inferred from `samples`."""

    def __init__(self, samples: np.ndarray) -> None:
        table = samples.reshape(len(samples), -1).astype(np.float64)
        column_values = [np.unique(column[np.isfinite(column)]) for column in table.T]
        max_discrete_values = min(MAX_DISCRETE_VALUES, len(table) // 8)
        is_image = (
            len(column_values) >= MIN_MIXUP_FEATURES
            and max(map(len, column_values)) > max_discrete_values
            and len(np.unique(table[np.isfinite(table)])) <= 256
        )
        self.is_binary = np.array([len(values) <= 2 and not is_image for values in column_values])
        self.is_integer = np.array([(values % 1 == 0).all() for values in column_values])
        self.discrete_values = {
            column: values
            for column, values in enumerate(column_values)
            if 2 < len(values) <= max_discrete_values and not is_image
        }

    def project_samples(self, batch: np.ndarray, augmented: np.ndarray) -> np.ndarray:
        """Round the 2-D `augmented` to valid values, and return it with the shape and dtype of the original `batch`."""
        flat_batch = batch.reshape(len(batch), -1)
        augmented = np.where(self.is_integer, augmented.round(), augmented)
        for column, values in self.discrete_values.items():
            midpoints = (values[1:] + values[:-1]) / 2
            augmented[:, column] = values[np.searchsorted(midpoints, augmented[:, column])]
        keep_original = self.is_binary | ~np.isfinite(augmented) | ~np.isfinite(flat_batch)
        return np.where(keep_original, flat_batch, augmented).astype(batch.dtype).reshape(batch.shape)


def _apply_mixup(
    batch: np.ndarray, partners: np.ndarray, rng: np.random.Generator, *, constraints: _ColumnConstraints
) -> np.ndarray:
    flat_batch = batch.reshape(len(batch), -1).astype(np.float32)
    flat_partners = partners.reshape(len(batch), -1).astype(np.float32)
    mixup_weights = MAX_MIXUP_WEIGHT * rng.random((len(batch), 1), np.float32)
    return constraints.project_samples(batch, flat_batch + mixup_weights * (flat_partners - flat_batch))


def _create_jitter_augmentations(arrays: dict[str, np.ndarray]) -> dict[str, Augmentation]:
    """Return a jitter for each of `arrays`, scaled per column by the differences between nearest neighbors."""
    if not arrays:
        return {}
    table = np.hstack([array.reshape(len(array), -1) for array in arrays.values()]).astype(np.float64)
    table = np.ma.masked_invalid(table)
    standardized = torch.from_numpy(((table - table.mean(0)) / (table.std(0) + 1e-30)).filled(0))
    distances = torch.cdist(standardized, standardized)
    neighbor_indices = distances.masked_fill(distances < 1e-6, torch.inf).argmin(1).numpy()
    noise_std = JITTER_SCALE * np.abs(table - table[neighbor_indices]).mean(0).filled(0)
    column_statistics = np.stack([noise_std, table.min(0).filled(0), table.max(0).filled(0)])
    split_indices = np.cumsum([array[0].size for array in arrays.values()])[:-1]
    return {
        name: partial(_apply_jitter, constraints=_ColumnConstraints(arrays[name]), column_statistics=statistics)
        for name, statistics in zip(arrays, np.split(column_statistics, split_indices, axis=1), strict=True)
    }


def _apply_jitter(
    batch: np.ndarray,
    _partners: np.ndarray,
    rng: np.random.Generator,
    *,
    constraints: _ColumnConstraints,
    column_statistics: np.ndarray,
) -> np.ndarray:
    """Add Gaussian noise. `column_statistics` holds each column's noise standard deviation, minimum and maximum."""
    noise_std, minimum, maximum = column_statistics
    flat_batch = batch.reshape(len(batch), -1)
    jittered = flat_batch + noise_std * rng.standard_normal(flat_batch.shape)
    clipped = jittered.clip(np.fmin(minimum, flat_batch), np.fmax(maximum, flat_batch))
    return constraints.project_samples(batch, clipped)


def _find_special_tokens(token_ids: np.ndarray) -> np.ndarray:
    """Return the tokens that occur in over 90% of the sequences, and the most frequent token, usually the padding."""
    sequence_token_pairs = np.unique(np.arange(len(token_ids))[:, None] * (1 << 32) + token_ids)
    tokens, sequence_counts = np.unique(sequence_token_pairs % (1 << 32), return_counts=True)
    return np.union1d(tokens[sequence_counts > 0.9 * len(token_ids)], np.bincount(token_ids.ravel()).argmax())


def _replace_tokens(
    batch: np.ndarray, partners: np.ndarray, rng: np.random.Generator, *, special_tokens: np.ndarray
) -> np.ndarray:
    """Replace random tokens of `batch` with tokens of `partners`, excluding `special_tokens` on both sides."""
    candidate_tokens = partners[~np.isin(partners, special_tokens)]
    should_replace = ~np.isin(batch, special_tokens) & (rng.random(batch.shape) < TOKEN_REPLACEMENT_RATE)
    if not len(candidate_tokens):
        return batch
    return np.where(should_replace, rng.choice(candidate_tokens, batch.shape), batch)
