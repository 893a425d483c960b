"""Map table columns and named arrays to a model's inputs, and validate their shapes and values."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from nnslim.data.samples import MissingValues, SampleSet
from nnslim.errors import NnslimError, UsageError, format_names
from nnslim.formats.inputs import InputSpec
from nnslim.utils.progress import log_info

if TYPE_CHECKING:
    from nnslim.data.tabular.tables import Table

LABEL_NAMES = ("y", "labels", "label", "target")


@dataclass(frozen=True)
class ColumnSelection:
    """`--target`, `--features` and `--drop`, as table columns or npz keys."""

    target: Sequence[str] = ()
    features: Sequence[str] = ()
    drop: Sequence[str] = ()

    @property
    def names(self) -> list[str]:
        return [*self.target, *self.features, *self.drop]

    def select_input_columns(self, table: "Table") -> list[str]:
        """Return `features` (by default all columns of `table`) without `target` and `drop`."""
        excluded = {*map(table.require_column, (*self.target, *self.drop))}
        return [name for name in map(table.require_column, self.features or table.columns) if name not in excluded]

    def select_array_keys(
        self, arrays: Collection[str], specs: Sequence[InputSpec], source_name: str
    ) -> tuple[list[str], list[str]]:
        """Return the candidate input keys and the target keys of `arrays`. Errors name `source_name`."""
        key_lookup = _build_key_lookup(arrays)

        def require_key(name: str) -> str:
            if (key := _find_key(key_lookup, name)) is None:
                raise UsageError(f'{source_name} has no array "{name}". Its arrays: {format_names(arrays)}.')
            return key

        input_names = {spec.name.casefold() for spec in specs}
        default_targets = [key for key in LABEL_NAMES if key in key_lookup and key not in input_names]
        target_keys = [require_key(name) for name in self.target or default_targets[:1]]
        excluded = {*target_keys, *map(require_key, self.drop)}
        input_keys = [key for key in map(require_key, self.features or arrays) if key not in excluded]
        return input_keys, target_keys


def _build_key_lookup(keys: Collection[str]) -> dict[str, str]:
    """Map the exact and the case-folded spelling of each key to the key."""
    return {key.casefold(): key for key in keys} | {key: key for key in keys}


def _find_key(key_lookup: Mapping[str, str], name: str) -> str | None:
    return key_lookup.get(name) or key_lookup.get(name.casefold())


def map_table_to_inputs(
    table: "Table",
    specs: Sequence[InputSpec],
    selection: ColumnSelection,
    *,
    column_split: Mapping[str, list[str]] | None = None,
) -> SampleSet:
    """Assign columns to inputs by name if every input has a column of its name; else by `column_split` or in order."""
    column_names = selection.select_input_columns(table)
    specs = [
        spec
        for spec in specs
        if not spec.optional or (not column_split and table.find_column(spec.name) in column_names)
    ]
    columns_by_input = {
        spec.name: [name]
        for spec in specs
        if (name := table.find_column(spec.name)) in column_names and count_features(spec) == 1
    }
    is_matched_by_name = len(columns_by_input) == len(specs)
    if not is_matched_by_name:
        columns_by_input = dict(column_split or {}) or _assign_columns_in_order(table, specs, column_names)
    inputs = {}
    missing_values = []
    for spec in specs:
        names = columns_by_input[spec.name]
        if column_split:
            log_info(f'Input "{spec.name}" takes {format_names(names, 12)} of {table.short_name}.')
        elif not is_matched_by_name:
            log_info(f'Input "{spec.name}" takes {_format_column_range(names)} of {table.short_name}.')
        dtype_kind = spec.dtype.kind if spec.dtype is not None else "f"
        read_column = table.read_strings if dtype_kind == "O" else table.read_numbers
        columns = [read_column(name, allow_missing=dtype_kind in "Of") for name in names]
        for name, column in zip(names, columns, strict=True):
            missing_mask = column == "" if dtype_kind == "O" else np.isnan(column)
            if missing_mask.any():
                missing_values.append(table.create_missing_values(name, missing_mask))
        use_float32 = spec.dtype is None or (spec.dtype.kind == "f" and spec.dtype.itemsize <= 4)
        if column_split and spec.dtype is None and all(column.dtype.kind == "i" for column in columns):
            use_float32 = False  # category indices stay integers, so that augmentation does not jitter them
        with np.errstate(over="ignore"):  # convert_to_spec reports an overflow with its index
            array = np.stack(columns, axis=1, dtype=np.float32 if use_float32 else None, casting="unsafe")
        inputs[spec.name] = convert_to_spec(array, spec, table.name)
    used_columns = [name for spec in specs for name in columns_by_input[spec.name]]
    return attach_target(SampleSet(inputs, columns=used_columns, missing_values=missing_values), table, selection)


def attach_target(samples: SampleSet, table: "Table", selection: ColumnSelection) -> SampleSet:
    """Return `samples` with the `selection.target` columns of `table` as its target, if there are any."""
    names = [table.require_column(name) for name in selection.target]
    if not names:
        return samples
    read_column = table.read_array if len(names) == 1 else table.read_numbers
    target = np.stack([read_column(name) for name in names], axis=1)
    target = target.reshape(len(target), -1)
    return replace(samples, target=target, describe_location=table.create_cell_locator(names[0]))


def _format_column_range(names: list[str]) -> str:
    return f"column {names[0]}" if len(names) == 1 else f"{len(names)} columns, {names[0]} to {names[-1]},"


def count_features(spec: InputSpec) -> int | None:
    """Return the element count of one sample, or None if its shape is unknown or dynamic."""
    if spec.sample_shape is None:
        return None
    static_sizes = [size for size in spec.sample_shape if isinstance(size, int)]
    return math.prod(static_sizes) if len(static_sizes) == len(spec.sample_shape) else None


def _assign_columns_in_order(table: "Table", specs: Sequence[InputSpec], names: list[str]) -> dict[str, list[str]]:
    widths = [count_features(spec) or 0 for spec in specs]
    if widths == [0] and names:
        return {specs[0].name: names}
    if 0 in widths:
        input_names = format_names(spec.name for spec in specs)
        raise UsageError(
            f"The model does not declare how many columns each input takes ({input_names}). "
            "Pass --input-shape NAME=1,WIDTH for each, or an npz file with one key for each."
        )
    expected_count = sum(widths)
    if len(names) == expected_count + 1 and table.is_index(names[0]):
        index_column = names.pop(0)
        log_info(f'Ignoring the index column "{index_column}" of {table.name}.')
    if len(names) != expected_count:
        if len(names) > expected_count:
            advice = "Name the label with --target, and exclude other columns with --drop or --features."
        else:
            advice = "Pass the columns that the model was trained on."
        raise NnslimError(
            f"The model takes {expected_count} columns, but {table.name} has {len(names)} "
            f"({format_names(names, 5)}). {advice}"
        )
    stops = np.cumsum(widths)
    return {spec.name: names[stop - width : stop] for spec, width, stop in zip(specs, widths, stops, strict=True)}


def map_arrays_to_inputs(
    arrays: Mapping[str, np.ndarray], specs: Sequence[InputSpec], selection: ColumnSelection, source_name: str
) -> SampleSet:
    """Assign arrays to inputs by name, then by the key "x", then in order. Messages name `source_name`."""
    key_lookup = _build_key_lookup(arrays)
    input_keys, target_keys = selection.select_array_keys(arrays, specs, source_name)
    key_by_input = {spec.name: key for spec in specs if (key := _find_key(key_lookup, spec.name)) in input_keys}
    unmatched_inputs = [spec.name for spec in specs if spec.name not in key_by_input and not spec.optional]
    unused_keys = [key for key in input_keys if key not in key_by_input.values()]
    if len(unmatched_inputs) == 1 and key_lookup.get("x") in unused_keys:
        key_by_input[unmatched_inputs[0]] = key_lookup["x"]
    elif len(unmatched_inputs) == len(unused_keys):
        key_by_input |= zip(unmatched_inputs, unused_keys, strict=True)
        for name in unmatched_inputs:
            log_info(f'Input "{name}" takes {key_by_input[name]} of {source_name}.')
    elif unmatched_inputs:
        raise NnslimError(
            f"{source_name} has no array for the input {format_names(unmatched_inputs)} "
            f"(it has {format_names(arrays)}). Name each array after its input, or call it x if there is one input."
        )
    inputs = {
        spec.name: convert_to_spec(arrays[key_by_input[spec.name]], spec, source_name)
        for spec in specs
        if spec.name in key_by_input
    }
    target = build_target([arrays[key] for key in target_keys], source_name) if target_keys else None
    _check_sample_counts(inputs, target, specs=specs, source_name=source_name)
    missing_values = [
        missing
        for name, array in inputs.items()
        if (missing := _find_missing_values(array, _describe_input(name, source_name)))
    ]
    return SampleSet(inputs, target, missing_values=missing_values)


def _check_sample_counts(
    inputs: Mapping[str, np.ndarray], target: np.ndarray | None, specs: Sequence[InputSpec], source_name: str
) -> None:
    """Raise unless all arrays have one nonzero length. One scalar or unbatched value is broadcast to all samples."""
    unbatched_names = {spec.name for spec in specs if spec.batch_axis is None}
    counts = {
        len(array)
        for name, array in inputs.items()
        if len(array) != 1 or (array.ndim > 1 and name not in unbatched_names)
    } or {1}
    if target is not None:
        counts.add(len(target))
    if len(counts) > 1 or 0 in counts:
        raise NnslimError(
            f"The arrays of {source_name} have {format_names(sorted(counts))} samples. "
            "Give each the same number, above 0."
        )


def _describe_input(name: str, source_name: str) -> str:
    return f'The data for "{name}" in {source_name}'


def _find_missing_values(array: np.ndarray, description: str) -> MissingValues | None:
    if array.dtype.kind != "f" or not array.size or not np.isnan(array.min()):
        return None
    mask = np.isnan(array.min(axis=tuple(range(1, array.ndim))))
    return MissingValues(mask, lambda index: f"{description} has a NaN at index {index}. Fix it or remove the sample.")


def build_target(arrays: list[np.ndarray], source_name: str) -> np.ndarray:
    """Return `arrays` as one matrix with a row for each sample."""
    if len({array.shape[:1] for array in arrays}) > 1 or any(array.ndim == 0 or not array.size for array in arrays):
        raise NnslimError(f"The target of {source_name} needs one entry for each sample. Save it again.")
    target = np.concatenate([array.reshape(len(array), -1) for array in arrays], axis=1)
    if target.dtype.kind == "f":
        _raise_if_any(~np.isfinite(target), f"The target of {source_name} has a NaN or infinite value")
    return target.astype(str) if target.dtype.kind not in "fiub" else target


def reshape_to_spec(array: np.ndarray, spec: InputSpec, source_name: str) -> np.ndarray:
    """Reshape each sample to `spec.sample_shape`.

    Samples may be flattened or differ in axes of size 1; axes are never transposed.
    """
    expected_shape = spec.sample_shape
    actual_shape = array.shape[1:]
    if expected_shape is None or _is_compatible_shape(actual_shape, expected_shape):
        return array
    actual_squeezed = [size for size in actual_shape if size != 1]
    expected_squeezed = [size for size in expected_shape if size != 1]
    has_one_axis = min(len(actual_squeezed), len(expected_squeezed)) <= 1
    is_flattened = has_one_axis and count_features(spec) == math.prod(actual_shape)
    if not is_flattened and not _is_compatible_shape(actual_squeezed, expected_squeezed):
        expected_text = ", ".join(str(size or "any") for size in expected_shape)
        raise NnslimError(
            f"{_describe_input(spec.name, source_name)} has samples of shape ({format_names(actual_shape)}), "
            f"but the model takes ({expected_text}). Reshape the data."
        )
    sizes = iter(expected_squeezed if is_flattened else actual_squeezed)
    return array.reshape(len(array), *(1 if size == 1 else int(next(sizes)) for size in expected_shape))


def convert_to_spec(array: np.ndarray, spec: InputSpec, source_name: str) -> np.ndarray:
    """Return `array` batch-first, reshaped and validated for `spec`. Floats are cast only when a feed is built."""
    if spec.shape is not None and array.ndim == len(spec.shape):
        array = array[None] if spec.batch_axis is None else np.moveaxis(array, spec.batch_axis, 0)
    return validate_values(reshape_to_spec(np.atleast_1d(array), spec, source_name), spec, source_name)


def validate_values(array: np.ndarray, spec: InputSpec, source_name: str) -> np.ndarray:
    """Raise unless `spec.dtype` can represent `array`. Return `array`, cast if that dtype is an integer."""
    description = _describe_input(spec.name, source_name)
    dtype = spec.dtype
    if dtype is not None and dtype.kind == "O":
        return array
    if array.dtype.kind not in "fiub":
        raise NnslimError(f"{description} is not numeric. Save it as numbers.")
    # fmax and fmin ignore NaN, which the model may impute.
    max_magnitude = max(float(np.fmax.reduce(array, None, initial=0)), -float(np.fmin.reduce(array, None, initial=0)))
    if math.isinf(max_magnitude):
        _raise_if_any(np.isinf(array), f"{description} has an infinite value")
    if dtype is None:
        return array
    if dtype.kind == "f" and max_magnitude > float(np.finfo(dtype).max):
        raise NnslimError(
            f"{description} reaches {max_magnitude:.3g}, too large for the model's type {dtype}. Scale it."
        )
    if dtype.kind != "f" and (missing := _find_missing_values(array, description)):
        raise NnslimError(missing.format_error(int(missing.mask.argmax())))
    if dtype.kind in "iu" and array.dtype != dtype:
        with np.errstate(invalid="ignore"):
            integers = array.astype(dtype)
        if (integers != array).any():
            raise NnslimError(f"{description} does not fit the model's type {dtype}. Pass integers in its range.")
        return integers
    return array


def _is_compatible_shape(actual: Sequence[int], expected: Sequence[int | str]) -> bool:
    return len(actual) == len(expected) and all(
        isinstance(expected_size, str) or expected_size == actual_size
        for actual_size, expected_size in zip(actual, expected, strict=True)
    )


def _raise_if_any(invalid_mask: np.ndarray, message: str) -> None:
    if invalid_mask.any():
        raise NnslimError(f"{message} at index {np.argwhere(invalid_mask)[0, 0]}. Fix it or remove the sample.")
