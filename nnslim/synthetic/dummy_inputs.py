"""Dummy inputs for tracing and timing a model without data. They are not suitable for evaluation."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from nnslim.data.samples import SampleSet
from nnslim.errors import NnslimError, UsageError, format_names
from nnslim.formats.inputs import Dimension, InputSpec, get_fixed_batch_size
from nnslim.utils.progress import log_info

DYNAMIC_AXIS_SIZES = (16, 28, 32, 64, 224, 256, 512)  # tried in order
MAX_INPUT_ELEMENTS = 1 << 28  # in one sample, or in a batch of fixed size
LENGTH_NAME_PATTERN = re.compile(r"(^|_)len(gth)?s?$")
FACTOR_NAME_PATTERN = re.compile(r"scale|speed|temperature")
MAX_FACTOR_ELEMENTS = 8  # a larger input is treated as data, whatever its name


def apply_input_shapes(specs: Sequence[InputSpec], shapes: Sequence[str]) -> list[InputSpec]:
    """Return `specs` with the sizes in `shapes`, which are `--input-shape` values such as `1,784` or `name=1,784`."""
    spec_by_name = {spec.name: spec for spec in specs}
    for position, argument in enumerate(shapes):
        name, _, shape_text = argument.rpartition("=")
        name = name or (specs[position].name if position < len(specs) else "")
        if name not in spec_by_name:
            raise UsageError(f"--input-shape {argument} names no input. The inputs: {format_names(spec_by_name)}.")
        size_texts = shape_text.strip("()[] ").replace("x", ",").replace(",", " ").split()
        if not all(size_text.isdecimal() for size_text in size_texts):
            raise UsageError(f"--input-shape {argument} is not a shape. Write it like 1,3,224,224.")
        spec = spec_by_name[name]
        shape = list[int | str](map(int, size_texts))
        declared_shape = spec.shape if spec.shape is not None else [""] * len(shape)
        if len(declared_shape) != len(shape) or any(
            isinstance(declared, int) and declared != size for declared, size in zip(declared_shape, shape, strict=True)
        ):
            raise UsageError(
                f'"{name}" has the shape ({format_names(declared_shape)}), so --input-shape {argument} cannot fit it.'
            )
        if spec.batch_axis is not None and shape:
            shape[spec.batch_axis] = declared_shape[spec.batch_axis]
        size_by_symbol: dict[Dimension, Dimension] = {
            symbol: size
            for symbol, size in zip(declared_shape, shape, strict=True)
            if isinstance(symbol, str) and symbol
        }
        for other in spec_by_name.values():  # axes with the same symbol have the same size in all inputs
            other_shape = other.shape and tuple(size_by_symbol.get(size, size) for size in other.shape)
            spec_by_name[other.name] = replace(other, shape=other_shape)
        spec_by_name[name] = replace(spec, shape=tuple(shape), batch_axis=spec.batch_axis if shape else None)
    return list(spec_by_name.values())


def iter_dummy_inputs(specs: Sequence[InputSpec]) -> Iterator[SampleSet]:
    """Yield four random samples for each candidate size of the dynamic axes."""
    has_dynamic_axis = any(isinstance(size, str) for spec in specs for size in _infer_sample_shape(spec) or ())
    for dynamic_size in DYNAMIC_AXIS_SIZES if has_dynamic_axis else DYNAMIC_AXIS_SIZES[:1]:
        shapes = {}
        for spec in specs:
            if spec.shape is None and spec.optional:
                continue
            sample_shape = _infer_sample_shape(spec)
            if sample_shape is None:
                raise UsageError(f'The shape of the input "{spec.name}" is unknown. Pass --input-shape or --data.')
            shapes[spec.name] = tuple(_resolve_dimension(dimension, dynamic_size) for dimension in sample_shape)
            if math.prod(shapes[spec.name]) * (get_fixed_batch_size(specs) or 1) > MAX_INPUT_ELEMENTS:
                raise NnslimError(
                    f'The input "{spec.name}" has over {MAX_INPUT_ELEMENTS:,} values. '
                    "Pass a smaller --input-shape, or export the model with a smaller input."
                )
        yield generate_random_samples(specs, shapes, 4)


def log_assumed_shapes(specs: Sequence[InputSpec], samples: SampleSet) -> None:
    """Log the shapes of the dummy `samples` that `specs` do not determine."""
    assumed_shapes = [
        f'"{spec.name}" ({format_names(samples.inputs[spec.name].shape[1:])})'
        for spec in specs
        if spec.name in samples.inputs and spec.sample_shape != samples.inputs[spec.name].shape[1:]
    ]
    if assumed_shapes:
        log_info(f"Assuming the sample shape {format_names(assumed_shapes, 3)}; --input-shape or --data overrides it.")


def _infer_sample_shape(spec: InputSpec) -> tuple[Dimension, ...] | None:
    """Return `spec.sample_shape` with its dynamic axes filled from `spec.shape_hint` where possible."""
    if spec.sample_shape is None:
        return spec.shape_hint
    if spec.shape_hint is None or len(spec.shape_hint) != len(spec.sample_shape):
        return spec.sample_shape
    pairs = zip(spec.sample_shape, spec.shape_hint, strict=True)
    return tuple(hint if isinstance(size, str) and isinstance(hint, int) else size for size, hint in pairs)


def _resolve_dimension(dimension: Dimension, dynamic_size: int) -> int:
    if isinstance(dimension, int):
        return dimension
    is_cache_length = "past" in dimension.lower() and "+" not in dimension
    return 0 if is_cache_length else dynamic_size


def generate_random_samples(
    specs: Sequence[InputSpec],
    shapes: Mapping[str, tuple[int, ...]],
    count: int,
    seed: int = 0,
    vocabularies: Mapping[str, int] | None = None,
) -> SampleSet:
    """Return `count` samples of Gaussian floats, and of integers that are valid tokens, masks, lengths or positions.

    `shapes` gives the sample shape of each input to generate; `vocabularies` the vocabulary size of each token input.
    """
    rng = np.random.default_rng(seed)
    inputs = {}
    for spec in specs:
        if spec.name not in shapes:
            continue
        shape = (count, *shapes[spec.name])
        element_count = math.prod(shapes[spec.name])
        name = spec.name.lower()
        if spec.dtype:
            dtype_kind = spec.dtype.kind
        elif vocabularies is not None and spec.name not in vocabularies:
            dtype_kind = "f"
        else:
            dtype_kind = "i"  # for an unknown dtype, zeros and ones are valid both as numbers and as tokens
        is_factor = dtype_kind == "f" and FACTOR_NAME_PATTERN.search(name) and element_count <= MAX_FACTOR_ELEMENTS
        array: np.ndarray
        if "mask" in name or is_factor:
            array = np.ones(shape, np.float32 if dtype_kind == "f" else float)
        elif dtype_kind in "iu" and LENGTH_NAME_PATTERN.search(name) and element_count == 1:
            array = np.full(shape, _infer_sequence_length(specs, shapes))
        elif dtype_kind == "f":
            array = rng.standard_normal(shape, np.float32)
        elif "position" in name and len(shape) > 1:
            array = np.broadcast_to(np.arange(shape[-1]), shape)
        elif "type" in name or dtype_kind == "O":
            array = np.zeros(shape, int).astype(str if dtype_kind == "O" else int)
        else:
            default_bound = 256 if spec.dtype == np.uint8 else 2
            array = rng.integers((vocabularies or {}).get(spec.name, default_bound), size=shape)
        inputs[spec.name] = array
    return SampleSet(inputs)


def _infer_sequence_length(specs: Sequence[InputSpec], shapes: Mapping[str, tuple[int, ...]]) -> int:
    """Return the size of the first nonempty dynamic axis other than the batch axis, or 1."""
    for spec in specs:
        for declared, size in zip(spec.sample_shape or (), shapes.get(spec.name, ()), strict=False):
            if isinstance(declared, str) and size:
                return size
    return 1
