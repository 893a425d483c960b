"""`SampleSet`: batch-first input arrays and labels, with subsetting and batching."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from nnslim.config.compute_budget import get_compute_budget
from nnslim.formats.inputs import DECODER_PREFIX, Feed, InputSpec, to_feed

BATCHES_PER_BUCKET = 16  # shuffled batches whose samples are regrouped by length
PREFETCH_SAMPLES = 32  # files that are decoded together, so that small batches also use every core
MAX_BATCH_SIZE = 1024
PADDING_CLASS = -1
IGNORE_INDEX = -100  # the integer tag of an untagged token; the string equivalent is ""


def has_tag(tags: np.ndarray) -> np.ndarray:
    """Return a mask that is False where `tags` is `IGNORE_INDEX` or empty."""
    return tags != ("" if tags.dtype.kind == "U" else IGNORE_INDEX)


@dataclass(frozen=True, kw_only=True)
class LazyArray:
    """An array whose samples are decoded from their files, or from a cache, on access, to bound memory use."""

    decode: Callable[[np.ndarray], np.ndarray]  # maps sample indices to a batch
    shape: tuple[int, ...]  # uses the first sample's shape if the shapes differ
    dtype: np.dtype
    prefetch: Callable[[list[int]], None]  # decodes the samples at these indices into the cache, in parallel

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, indices: np.ndarray | slice) -> np.ndarray:
        return self.decode(np.arange(len(self))[indices] if isinstance(indices, slice) else indices)


@dataclass(frozen=True)
class MissingValues:
    """The missing values of one column or array. They are valid only for a model that imputes them."""

    mask: np.ndarray  # True for each stored sample that has a missing value
    format_error: Callable[[int], str]  # maps a stored sample's index to an error message


@dataclass(frozen=True)
class SampleSet:
    """Arrays with samples along axis 0. A subset shares the stored arrays and differs only in `indices`."""

    inputs: dict[str, Any]  # each value is an ndarray or a LazyArray
    target: np.ndarray | None = None
    columns: list[str] = field(default_factory=list)  # feature names, if the data came from a table
    indices: np.ndarray | None = None  # into the stored arrays; None selects all samples
    # Maps an index into `target` to its location in the data file.
    describe_location: Callable[[int], str] = "The target at index {}".format
    lengths: np.ndarray | None = None  # of each stored sample, if the samples are padded sequences
    missing_values: Sequence[MissingValues] = ()
    # "tags": `target` has one label per token. "text": the decoder inputs hold a reference text.
    # "pairs": `target` scores `inputs` against `paired_inputs`.
    # "boxes": `target` is (samples, boxes, 5): class, x1, y1, x2, y2 in input pixels; unused rows have PADDING_CLASS.
    label_kind: Literal["", "tags", "text", "pairs", "boxes"] = ""
    is_target_inferred: bool = False  # the labels came from a directory, without --target
    paired_inputs: dict[str, np.ndarray] = field(default_factory=dict)  # the inputs for the second text of each pair

    def __len__(self) -> int:
        return max(map(len, self.inputs.values())) if self.indices is None else len(self.indices)

    @property
    def is_lazy(self) -> bool:
        return any(isinstance(array, LazyArray) for array in self.inputs.values())

    @property
    def is_ragged(self) -> bool:
        """Whether batches can differ in sequence length, because `build_feed` trims their padding."""
        return self.lengths is not None or any("attention_mask" in name.lower() for name in self.inputs)

    @property
    def labels(self) -> np.ndarray | None:
        return None if self.target is None else self._gather(self.target)

    @property
    def sequence_lengths(self) -> np.ndarray | None:
        return None if self.lengths is None else self._gather(self.lengths)

    def swap_pair_inputs(self) -> "SampleSet":
        """Exchange `inputs` and `paired_inputs`, to embed the second text of each pair."""
        return replace(self, inputs=self.paired_inputs, paired_inputs=self.inputs)

    def select_indices(self, indices: np.ndarray) -> "SampleSet":
        """Return the subset at `indices`, which are relative to this set."""
        return replace(self, indices=indices if self.indices is None else self.indices[indices])

    def take_first(self, count: int) -> "SampleSet":
        """Return exactly `count` samples, repeating them if there are too few."""
        return self.select_indices(np.arange(count) % len(self))

    def sort_by_length(self) -> "SampleSet":
        """Sort by sequence length, which minimizes the padding of each batch."""
        return self if self.lengths is None else self.select_indices(self.get_length_order())

    def get_length_order(self) -> np.ndarray:
        """Return the indices that sort the samples stably by sequence length."""
        return np.arange(len(self)) if self.lengths is None else np.argsort(self._gather(self.lengths), kind="stable")

    def rotate_to_median_length(self) -> "SampleSet":
        """Sort by length and rotate so that the sample of median length is first."""
        return self.sort_by_length().select_indices(np.roll(np.arange(len(self)), -(len(self) // 2)))

    def shuffle_into_batches(self, batch_count: int, rng: np.random.Generator) -> list[np.ndarray]:
        """Return shuffled indices in `batch_count` batches of nearly equal size, bucketed by sequence length."""
        batches = np.array_split(rng.permutation(len(self)), batch_count)
        if self.lengths is None:
            return batches
        lengths = self._gather(self.lengths)
        bucketed_batches = []
        for start in range(0, batch_count, BATCHES_PER_BUCKET):
            bucket = np.sort(np.concatenate(batches[start : start + BATCHES_PER_BUCKET]))
            bucket = bucket[np.argsort(lengths[bucket], kind="stable")]
            bucketed_batches += np.array_split(bucket, min(BATCHES_PER_BUCKET, batch_count - start))
        return [bucketed_batches[index] for index in rng.permutation(batch_count)]

    def draw_subset(self, max_count: int, seed: int = 0) -> "SampleSet":
        """Draw at most `max_count` samples without replacement, preserving their order."""
        indices = np.random.default_rng(seed).choice(len(self), min(max_count, len(self)), replace=False)
        return self.select_indices(np.sort(indices))

    def find_incomplete_samples(self) -> np.ndarray:
        """Return the indices of the samples that have a missing input value."""
        masks = (self._gather(missing.mask) for missing in self.missing_values)
        return np.flatnonzero(sum(masks, np.zeros(len(self), int)))

    def describe_missing_value(self, index: int) -> str | None:
        """Return an error message for the first missing value of the sample at `index`, if it has one."""
        for missing in self.missing_values:
            stored_index = int(index if self.indices is None else self.indices[index]) % len(missing.mask)
            if missing.mask[stored_index]:
                return missing.format_error(stored_index)
        return None

    def get_arrays(self) -> dict[str, np.ndarray]:
        """Return each input of the selected samples as an ndarray."""
        return {name: self._gather(array) for name, array in self.inputs.items()}

    def _gather(self, array: np.ndarray) -> np.ndarray:
        """Return `array` at `indices`. An array of length 1 is broadcast to all samples."""
        return array[:] if self.indices is None else array[self.indices % len(array)]

    def build_feed(self, specs: Sequence[InputSpec]) -> Feed:
        """Return the inputs for one model call, without the positions that are padding in every sample."""
        arrays = self.get_arrays()
        mask_specs = [spec for spec in specs if spec.is_mask and spec.name in arrays and arrays[spec.name].ndim == 2]
        for spec in mask_specs:
            if not spec.shape or not isinstance(spec.shape[-1], str):
                continue
            mask = arrays[spec.name]
            used_positions = np.flatnonzero(mask.any(axis=0))
            if not used_positions.size:
                continue
            trim_left = self.lengths is not None and mask[:, -1].all()  # left padding in the user's arrays is kept
            start = max(0, min(used_positions[0], mask.shape[1] - 2)) if trim_left else 0
            stop = max(2, used_positions[-1] + 1)
            is_decoder_mask = spec.name.startswith(DECODER_PREFIX)
            for name, array in arrays.items():
                if array.shape == mask.shape and name.startswith(DECODER_PREFIX) == is_decoder_mask:
                    arrays[name] = array[:, start:stop]
        return to_feed(specs, arrays)

    def iter_batches(self, batch_size: int) -> Iterator["SampleSet"]:
        """Yield consecutive subsets of at most `batch_size` samples."""
        for start in range(0, len(self), batch_size):
            if start % PREFETCH_SAMPLES < batch_size:
                self._prefetch_samples(start, stop=start + PREFETCH_SAMPLES)
            yield self.select_indices(np.arange(start, min(start + batch_size, len(self))))

    def _prefetch_samples(self, start: int, stop: int) -> None:
        for array in self.inputs.values():
            if isinstance(array, LazyArray):
                indices = range(len(self)) if self.indices is None else self.indices
                array.prefetch([int(index) for index in indices[start:stop]])

    def get_default_batch_size(self, has_small_outputs: bool = False) -> int:
        """Return an inference batch size that saturates the device and keeps the activations within its memory.

        Without `has_small_outputs`, a token model is assumed to return a vocabulary of logits for each token.
        """
        largest_input = max(self.inputs.values(), key=lambda array: math.prod(array.shape[1:]))
        has_wide_integers = largest_input.dtype.kind == "i" and largest_input.itemsize >= 4
        # At the reference budget: the input values that saturate one core, and those whose activations fit in memory.
        if "input_ids" in self.inputs or (has_wide_integers and not self.columns):
            saturating_count, max_count = 1024, 8192 if has_small_outputs else 1024
        elif largest_input.ndim > 3:
            saturating_count, max_count = 1 << 16, 1 << 22  # the feature maps of images must fit in the CPU cache
        else:
            saturating_count, max_count = 1 << 19, 1 << 20
        budget = get_compute_budget()
        elements_per_batch = min(budget.scale_speed(saturating_count), budget.scale_memory(max_count))
        elements_per_sample = max(math.prod(largest_input.shape[1:]), 1)
        return int(np.clip(elements_per_batch // elements_per_sample, 1, MAX_BATCH_SIZE))
