"""Divide a table's columns between a categorical and a continuous input, by their values and by running the model."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from nnslim.data.input_mapping import count_features, reshape_to_spec
from nnslim.data.reader_config import ReaderConfig
from nnslim.data.samples import SampleSet
from nnslim.errors import NnslimError
from nnslim.formats.inputs import InputSpec

if TYPE_CHECKING:
    from nnslim.data.tabular.tables import Table

ColumnSplit = tuple[tuple[str, ...], tuple[str, ...]]  # the columns of the first and of the second input
MAX_TEST_ROWS = 64


def split_columns(table: "Table", config: ReaderConfig) -> dict[str, list[str]] | None:
    """Return the columns of each of two inputs, if exactly one plausible division runs; otherwise None.

    Divisions in file order take precedence, since that is the documented mapping.
    """
    specs = [spec for spec in config.encoder_specs if not spec.optional]
    dtype_kinds = {spec.dtype.kind if spec.dtype else "" for spec in specs}
    if len(specs) != 2 or dtype_kinds not in ({""}, {"f", "i"}) or not config.handler:
        return None
    names = config.selection.select_input_columns(table)
    if any(map(table.is_text, names)) or all(table.find_column(spec.name) for spec in specs):
        return None
    columns = {name: table.read_numbers(name, allow_missing=True) for name in names}
    # The rows with each column's largest value test the embedding tables' sizes.
    rows = np.unique([0, *(column.argmax() for column in columns.values() if _is_code_column(column))])[:MAX_TEST_ROWS]
    test_columns = {name: np.nan_to_num(column[np.resize(rows, max(len(rows), 2))]) for name, column in columns.items()}
    input_names = [spec.name for spec in specs]
    categorical_inputs = [spec.name for spec in specs if spec.dtype is None or spec.dtype.kind == "i"]
    has_index = bool(names) and table.is_index(names[0])
    for first_index in (1, 0) if has_index else (0,):
        used_columns = {name: columns[name] for name in names[first_index:]}
        code_names = {name for name, column in used_columns.items() if _is_code_column(column)}
        for splits in (_iter_ordered_splits(list(used_columns)), _iter_typed_splits(used_columns, code_names)):
            valid_splits = []
            for split in dict.fromkeys(splits):
                code_inputs = [
                    name for name in categorical_inputs if code_names.issuperset(split[input_names.index(name)])
                ]
                if (
                    code_inputs
                    and _has_declared_widths(split, specs)
                    and _can_run(split, specs, columns=test_columns, config=config)
                ):
                    valid_splits.append(split)
                    categorical_inputs = code_inputs  # after one run, a module casts any other values to integers
            if len(valid_splits) == 1:
                return {spec.name: list(part) for spec, part in zip(specs, valid_splits[0], strict=True)}
    return None


def _is_code_column(column: np.ndarray) -> bool:
    """Return whether `column` could hold category indices, including a negative one for an unknown category."""
    return column.dtype.kind != "f" or not (column % 1).any()


def _iter_ordered_splits(names: list[str]) -> Iterator[ColumnSplit]:
    for count in range(1, len(names)):
        yield tuple(names[:count]), tuple(names[count:])


def _iter_typed_splits(columns: dict[str, np.ndarray], code_names: set[str]) -> Iterator[ColumnSplit]:
    """Yield the divisions with the inputs in reverse file order, and those that select categorical columns by value."""
    yield from ((second, first) for first, second in _iter_ordered_splits(list(columns)))
    integer_names = {name for name in code_names if columns[name].dtype.kind != "f"}
    dense_names = {  # label encoders number from 0 or 1 without gaps, unlike an age or a price
        name
        for name in code_names
        if abs(float(columns[name].min())) <= 1 and 2 * len(np.unique(columns[name])) > columns[name].max()
    }
    for categorical_names in (code_names, integer_names, dense_names, dense_names & integer_names):
        categorical = tuple(name for name in columns if name in categorical_names)
        continuous = tuple(name for name in columns if name not in categorical_names)
        yield categorical, continuous
        yield continuous, categorical


def _has_declared_widths(split: ColumnSplit, specs: Sequence[InputSpec]) -> bool:
    return all(part and count_features(spec) in (None, len(part)) for spec, part in zip(specs, split, strict=True))


def _can_run(
    split: ColumnSplit, specs: Sequence[InputSpec], *, columns: dict[str, np.ndarray], config: ReaderConfig
) -> bool:
    matrices = [np.stack([columns[name] for name in part], axis=1, dtype=np.float32) for part in split]
    try:
        inputs = {spec.name: reshape_to_spec(matrix, spec, "") for spec, matrix in zip(specs, matrices, strict=True)}
        config.run_sample(SampleSet(inputs), sample_count=len(matrices[0]))
    except NnslimError:
        return False
    return True
