"""Pad token sequences of different lengths as the model expects."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from nnslim.data.reader_config import ReaderConfig
from nnslim.data.samples import SampleSet
from nnslim.errors import NnslimError
from nnslim.formats.inputs import InputSpec

INPUT_IDS = "input_ids"
ATTENTION_MASK = "attention_mask"
RaggedTokens = Sequence[Sequence[int]]


def has_token_input(specs: Sequence[InputSpec]) -> bool:
    """Return whether the model has an `input_ids` input."""
    return any(spec.name == INPUT_IDS for spec in specs)


def get_fixed_length(specs: Sequence[InputSpec]) -> int | None:
    """Return the sequence length of `input_ids`, or None if it is dynamic."""
    shape = next(spec.sample_shape for spec in specs if spec.name == INPUT_IDS)
    return shape[-1] if shape and isinstance(shape[-1], int) else None


def build_attention_mask(sequences: RaggedTokens, width: int | None = None, pad_left: bool = False) -> np.ndarray:
    """Return a boolean matrix that is False at padding. `width` defaults to the longest sequence, and at least 2."""
    lengths = np.array([len(sequence) for sequence in sequences])
    mask = np.arange(width or max(lengths.max(), 2)) < lengths[:, None]
    return mask[:, ::-1] if pad_left else mask


def pad_sequences(sequences: RaggedTokens, mask: np.ndarray, pad_id: int) -> np.ndarray:
    """Return a matrix with `sequences` where `mask` is True and `pad_id` elsewhere."""
    padded = np.full(mask.shape, pad_id, np.int32)
    padded[mask] = np.concatenate(sequences)
    return padded


def build_padded_samples(encoded: Mapping[str, RaggedTokens], config: ReaderConfig) -> SampleSet:
    """Pad the tokenizer output `encoded` and add the model's other inputs."""
    specs = config.encoder_specs
    mask = build_attention_mask(encoded[INPUT_IDS], get_fixed_length(specs), _should_pad_left(encoded, config))
    if not mask.all() and not any(spec.is_mask for spec in specs):
        raise NnslimError(
            "The model has no attention mask, so it cannot take sequences of different lengths. Pass a .txt file."
        )
    return _pad_to_mask(encoded, mask, config)


def _pad_to_mask(encoded: Mapping[str, RaggedTokens], mask: np.ndarray, config: ReaderConfig) -> SampleSet:
    arrays = {ATTENTION_MASK: mask}
    for name, sequences in encoded.items():
        arrays[name] = pad_sequences(sequences, mask, config.pad_id if name == INPUT_IDS else 0)
    if not mask[:, 0].all():
        arrays["position_ids"] = (mask.cumsum(axis=1, dtype=np.int32) - 1).clip(0)
    return replace(build_token_samples(arrays, config.encoder_specs), lengths=mask.sum(axis=1))


def _should_pad_left(encoded: Mapping[str, RaggedTokens], config: ReaderConfig) -> bool:
    """Return whether left padding preserves the model's output better than right padding.

    Many tokenizers pad on the left only for generation; in a plain forward pass that would shift the positions.
    """
    if config.tokenizer.padding_side != "left" or config.has_decoder:
        return False
    if config.handler is None or get_fixed_length(config.specs):
        return True
    example = {name: [sequences[0][-8:]] for name, sequences in encoded.items()}
    length = len(example[INPUT_IDS][0])

    def run_padded(width: int, pad_left: bool) -> np.ndarray:
        mask = build_attention_mask(example[INPUT_IDS], width, pad_left)
        return config.run_sample(_pad_to_mask(example, mask, config))[1]

    unpadded = run_padded(length, pad_left=False)
    right_padded = run_padded(length + 3, pad_left=False)
    left_padded = run_padded(length + 3, pad_left=True)
    if unpadded.shape != right_padded.shape:  # the model has an output for each position
        return False
    left_error = np.abs(left_padded - unpadded).max()
    right_error = np.abs(right_padded - unpadded).max()
    return bool(left_error < right_error and right_error > 1e-4 * np.abs(unpadded).max())


def build_token_samples(arrays: Mapping[str, np.ndarray], specs: Sequence[InputSpec]) -> SampleSet:
    """Complete `arrays` with the model's other inputs: mask, position ids, token types and an empty KV cache."""
    length = arrays[INPUT_IDS].shape[1]
    inputs = {}
    for spec in specs:
        sample_shape = spec.sample_shape or ()
        dynamic_axes = [size for size in sample_shape if isinstance(size, str)]
        if spec.name in arrays:
            inputs[spec.name] = arrays[spec.name]
        elif spec.is_mask or spec.name in ("position_ids", "token_type_ids"):
            values = np.arange(length) if spec.name == "position_ids" else np.full(length, int(spec.is_mask))
            inputs[spec.name] = np.broadcast_to(values, arrays[INPUT_IDS].shape)
        elif "past" in spec.name and len(dynamic_axes) == 1:
            empty_shape = (1, *(0 if isinstance(size, str) else size for size in sample_shape))
            inputs[spec.name] = np.zeros(empty_shape, spec.dtype)
        elif spec.name == "use_cache_branch":
            inputs[spec.name] = np.zeros(1, bool)
        elif not spec.optional:
            raise NnslimError(f'Text provides no value for the input "{spec.name}". Pass every input in an npz file.')
    return SampleSet(inputs)
