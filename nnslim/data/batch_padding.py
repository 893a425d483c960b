"""Pad batches of different lengths to one length, in a way that leaves the model's outputs unchanged."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nnslim.data.padding import ATTENTION_MASK, INPUT_IDS
from nnslim.data.reader_config import ReaderConfig
from nnslim.data.samples import IGNORE_INDEX, SampleSet
from nnslim.errors import NnslimError, RunError
from nnslim.formats.inputs import DECODER_PREFIX

Batches = Mapping[str, Sequence[np.ndarray]]  # the batch-first arrays of each name
Arrays = dict[str, np.ndarray]
MAX_RELATIVE_ERROR = 1e-3  # of the outputs, for padding to count as ignored


@dataclass(frozen=True, kw_only=True)
class PaddingRule:
    """Where to pad, and with which values."""

    pad_left: bool
    mask_value: int  # a mask marks padding with 0 or with 1, depending on the model
    pad_id: int
    target_names: Sequence[str]

    def pad_batch(self, name: str, batch: np.ndarray, sample_shape: tuple[int, ...]) -> np.ndarray:
        """Return `batch` with samples of `sample_shape`."""
        if batch.shape[1:] == sample_shape:
            return batch
        value = self.pad_id if name == INPUT_IDS else self.mask_value if "mask" in name.lower() else 0
        if name in self.target_names:
            batch = batch.astype(np.int64)
            value = IGNORE_INDEX
        widths = np.subtract(sample_shape, batch.shape[1:])
        padding = [(width, 0) if self.pad_left else (0, width) for width in widths]
        return np.pad(batch, [(0, 0), *padding], constant_values=value)


def concatenate_ragged_batches(
    batches: Batches, config: ReaderConfig, convert_arrays: Callable[[Arrays], SampleSet]
) -> Arrays:
    """Pad and concatenate `batches`. `convert_arrays` maps arrays to the model's inputs, for a test run."""
    batches = _add_attention_masks(batches, config)
    _, target_names = config.selection.select_array_keys(batches, config.encoder_specs, "the data")
    ragged_names = [name for name, arrays in batches.items() if len({array.shape[1:] for array in arrays}) > 1]
    for name in ragged_names:
        has_ignore_index = name not in target_names or batches[name][0].dtype.kind in "iu"
        if not has_ignore_index or len({array.ndim for array in batches[name]}) > 1:
            raise _create_shape_error(name)
    shapes = {name: tuple(np.max([array.shape for array in arrays], axis=0)[1:]) for name, arrays in batches.items()}
    has_attention_mask = any(spec.is_mask for spec in config.specs)
    rules = [
        PaddingRule(pad_left=pad_left, mask_value=value, pad_id=config.model_pad_id or 0, target_names=target_names)
        for pad_left, value in itertools.product((False, True), (0,) if has_attention_mask else (0, 1))
    ]
    rule = rules[0]
    ragged_inputs = [name for name in ragged_names if name not in target_names]
    if ragged_inputs and config.handler and not config.has_decoder:
        sizes = [np.prod(array.shape[1:]) for array in batches[ragged_inputs[0]]]
        shortest = {name: arrays[int(np.argmin(sizes))] for name, arrays in batches.items()}
        expected = config.run_sample(convert_arrays(shortest), sample_count=2)[1]
        # Padded positions of a per-position output can be excluded from the score only by a mask or by labels.
        can_exclude_positions = has_attention_mask or (INPUT_IDS not in batches and ragged_inputs != ragged_names)

        def measure_error(rule: PaddingRule) -> float:
            padded = {name: rule.pad_batch(name, array, shapes[name]) for name, array in shortest.items()}
            try:
                actual = config.run_sample(convert_arrays(padded), sample_count=2)[1]
            except RunError:
                return np.inf
            if actual.shape != expected.shape and not can_exclude_positions:
                return np.inf
            return _compute_relative_error(expected, actual, rule.pad_left)

        errors = [max(measure_error(rule), MAX_RELATIVE_ERROR) for rule in rules]
        if min(errors) > MAX_RELATIVE_ERROR and not has_attention_mask:
            raise _create_shape_error(ragged_inputs[0])
        if min(errors) < errors[0] / 2 or min(errors) == MAX_RELATIVE_ERROR:  # an int8 model's errors are all noise
            rule = rules[int(np.argmin(errors))]
    elif ragged_inputs and not has_attention_mask:
        raise _create_shape_error(ragged_inputs[0])
    return {
        name: np.concatenate([rule.pad_batch(name, array, shapes[name]) for array in arrays])
        for name, arrays in batches.items()
    }


def _add_attention_masks(batches: Batches, config: ReaderConfig) -> Batches:
    """Add a mask of ones where the model takes one and the batches have none, so that new padding is masked."""
    batches = dict(batches)
    for spec in config.encoder_specs:
        if spec.is_mask and spec.name not in batches and (sequences := batches.get(config.specs[0].name)):
            batches[spec.name] = [np.ones(batch.shape[:2], np.int64) for batch in sequences]
    decoder_tokens = batches.get(DECODER_PREFIX + INPUT_IDS)
    if config.has_decoder and decoder_tokens:
        batches.setdefault(DECODER_PREFIX + ATTENTION_MASK, [np.ones_like(batch) for batch in decoder_tokens])
    return batches


def _compute_relative_error(expected: np.ndarray, actual: np.ndarray, pad_left: bool) -> float:
    """Compare `expected` with the positions of `actual` that are not padding."""
    actual = actual[tuple(slice(-size, None) if pad_left else slice(size) for size in expected.shape)]
    if actual.shape != expected.shape or expected.dtype.kind != "f":
        return 0 if np.array_equal(actual, expected) else np.inf
    error = np.abs(actual - expected).max(initial=0) / (np.abs(expected).max(initial=0) or 1)
    return float(error) if np.isfinite(error) else np.inf


def _create_shape_error(name: str) -> NnslimError:
    return NnslimError(
        f'The samples of "{name}" have different shapes, and padding them would change the score. '
        "Pad or crop the batches to one shape."
    )
