"""The named columns of a table file or a data frame.

Skipped rows and index columns are logged; ambiguous content raises an error.
"""

import contextlib
import csv
import json
import re
from collections.abc import Callable, Collection
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nnslim.data.samples import MissingValues
from nnslim.data.tabular.delimited import create_empty_table_error
from nnslim.data.tabular.number_parsing import (
    OTHER_MARK,
    NumberFormat,
    is_number,
    mask_missing_values,
    match_number_format,
    match_pattern,
    parse_numbers,
)
from nnslim.data.tabular.sources import JSON_TYPE, read_source
from nnslim.errors import NnslimError, UsageError, format_names, summarize_error
from nnslim.utils.progress import log_info

_UNNAMED_PATTERN = re.compile(r"|unnamed: \d+|\.\.\.\d+|__index_level_\d+__", re.IGNORECASE)
_TEXT_TYPE_PREDICATES = (
    pa.types.is_string,
    pa.types.is_large_string,
    pa.types.is_string_view,
    pa.types.is_dictionary,
    pa.types.is_binary,
)
_AMBIGUOUS_MESSAGE = "can be read in two ways. Use one decimal mark, and no thousands separator"
_EMPTY_MESSAGE = "is empty. Fill it in or remove the row"
_NON_FINITE_MESSAGE = "is not a finite number. Fix it or remove the row"


class Table:
    """The columns of one table. Errors about a cell give its row number in the file and its column name."""

    def __init__(self, source: Any, expected_names: Collection[str] = ()) -> None:
        """`source` is a `Path` or a data frame. `expected_names` are columns that the user has named."""
        is_file = isinstance(source, Path)
        self.name = str(source) if is_file else "the DataFrame"
        self.short_name = source.name if is_file else self.name
        self.directory = source.parent if is_file else Path()
        try:
            table, row_numbers, self._delimiter = read_source(source, expected_names)
            columns = [_strip_whitespace(column) for column in table.columns]
        except UnicodeError:
            raise NnslimError(
                f"{self.name} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet, CSV UTF-8)."
            ) from None
        except (pa.ArrowException, csv.Error, OSError, ValueError) as error:
            raise NnslimError(
                f"Cannot read {self.name} as a table: {summarize_error(error)}. Fix or export it again."
            ) from error
        # Only a delimited file has blank rows as layout; elsewhere an empty row is missing data.
        keep_mask = np.full(len(table), not self._delimiter)
        for column in columns:
            keep_mask |= column.is_valid().to_numpy()
        if not keep_mask.any():
            raise create_empty_table_error(self.name)
        if not keep_mask.all():
            log_info(f"Skipping blank rows of {self.name}: {format_names(row_numbers[~keep_mask], 5)}.")
            columns = [column.filter(keep_mask) for column in columns]
        self._row_numbers = row_numbers[keep_mask]
        self.columns: dict[str, pa.ChunkedArray] = {}
        for position, (name, column) in enumerate(zip(table.column_names, columns, strict=True), 1):
            self._add_column(name.strip(), column, position)

    def _add_column(self, name: str, column: pa.ChunkedArray, position: int) -> None:
        """Add `column` unless it is unnamed and either empty or an index. An empty name defaults to `position`."""
        if _UNNAMED_PATTERN.fullmatch(name):
            if column.null_count == len(column):
                return
            if not self.columns or name.startswith("__"):
                log_info(f"Ignoring the unnamed index column of {self.name}.")
                return
        name = name or str(position)
        if name in self.columns:
            raise NnslimError(f'{self.name} has two columns called "{name}". Rename one.')
        self.columns[name] = column

    def find_column(self, name: str) -> str | None:
        """Return the column name that equals `name`, or else the only one that matches it case-insensitively."""
        if name in self.columns:
            return name
        matches = [candidate for candidate in self.columns if candidate.casefold() == name.strip().casefold()]
        return matches[0] if len(matches) == 1 else None

    def require_column(self, name: str) -> str:
        """Like `find_column`, but raise `UsageError` if there is no match."""
        if (column_name := self.find_column(name)) is None:
            raise UsageError(f'{self.name} has no column "{name}". Its columns: {format_names(self.columns, 12)}.')
        return column_name

    def create_cell_locator(self, name: str) -> Callable[[int], str]:
        """Return a function from a row index to the cell's location in the file. It does not keep the table alive."""
        table_name = self.name
        row_numbers = self._row_numbers
        return lambda index: f'{table_name}, row {row_numbers[index]}, column "{name}"'

    def is_index(self, name: str) -> bool:
        """Return whether the column has a conventional index name and unique values."""
        column = self.columns[name]
        return name.lower() in ("index", "id", "row", "level_0") and len(column.unique()) == len(column)

    def is_nested(self, name: str) -> bool:
        """Return whether the column holds lists or objects."""
        return pa.types.is_nested(self.columns[name].type)

    def is_text(self, name: str) -> bool:
        """Return whether the column holds strings that are not all numbers."""
        return pa.types.is_string(self.columns[name].type) and self._parse_column(name, allow_missing=True) is None

    def read_cells(self, name: str) -> list[Any]:
        """Return the column as Python strings, numbers or lists."""
        self._require_no_nulls(name)
        cells = self.columns[name].to_pylist()
        return [json.loads(cell["json"]) for cell in cells] if self.columns[name].type == JSON_TYPE else cells

    def read_array(self, name: str) -> np.ndarray:
        """Return a column of scalars, or of numeric lists that all have one shape, as an array."""
        if not self.is_nested(name):
            return self.read_scalars(name)
        rows = [_to_numeric_array(cell) for cell in self.read_cells(name)]
        is_invalid = [row is None or rows[0] is None or row.shape != rows[0].shape for row in rows]
        if any(is_invalid):
            problem = "is not a list of numbers like the first row's. Fix it, or --drop the column"
            raise self.create_cell_error(name, is_invalid, problem)
        return np.array(rows)

    def read_strings(self, name: str, allow_missing: bool = False) -> np.ndarray:
        """Return the column as strings. With `allow_missing`, an empty cell becomes an empty string."""
        cells = self._get_scalar_column(name, allow_missing).to_pylist()
        return np.array(["" if cell is None else str(cell) for cell in cells], object)

    def read_scalars(self, name: str) -> np.ndarray:
        """Return the column as numbers if every cell is a number, else as strings."""
        array = self._try_read_numbers(name, allow_missing=False)
        return self.read_strings(name).astype(str) if array is None else array

    def read_numbers(self, name: str, allow_missing: bool = False) -> np.ndarray:
        """Return the column as numbers or booleans. With `allow_missing`, a missing value becomes NaN."""
        if (array := self._try_read_numbers(name, allow_missing)) is not None:
            return array
        strings = self.columns[name].cast(pa.string())
        is_missing = mask_missing_values(strings).is_null().to_numpy() & allow_missing
        if (match_pattern(strings, "(?i)^(true|false)$") | is_missing).all():
            booleans = match_pattern(strings, "(?i)^true$")
            return np.where(is_missing, np.nan, booleans) if is_missing.any() else booleans
        is_invalid = np.array([not is_number(cell or "") for cell in strings.to_pylist()]) & ~is_missing
        if is_invalid.any():
            problem = "is not a plain number. Fix it, or name the column in --drop or --target"
            raise self.create_cell_error(name, is_invalid, problem)
        has_majority_format = max((match_number_format(strings, mark) for mark in OTHER_MARK), key=np.count_nonzero)
        problem = "has another decimal mark than the rest of its column. Use one mark"
        raise self.create_cell_error(name, ~has_majority_format, problem)

    def create_missing_values(self, name: str, missing_mask: np.ndarray) -> MissingValues:
        """Return a record of the cells in `missing_mask`, with an error message for each."""
        column = self.columns[name]
        locate_cell = self.create_cell_locator(name)

        def format_error(row: int) -> str:
            problem = _NON_FINITE_MESSAGE if column[row].is_valid else _EMPTY_MESSAGE
            return f"{locate_cell(row)}: {_format_cell(column, row)} {problem}."

        return MissingValues(missing_mask, format_error)

    def create_cell_error(self, name: str, invalid_mask: np.ndarray | list[bool], problem: str) -> NnslimError:
        """Return an error that gives the location and value of the first cell in `invalid_mask`, then `problem`."""
        row = int(np.argmax(invalid_mask))
        location = self.create_cell_locator(name)(row)
        return NnslimError(f"{location}: {_format_cell(self.columns[name], row)} {problem}.")

    def _require_no_nulls(self, name: str) -> None:
        if self.columns[name].null_count:
            raise self.create_cell_error(name, self.columns[name].is_null().to_numpy(), _EMPTY_MESSAGE)

    def _get_scalar_column(self, name: str, allow_missing: bool) -> pa.ChunkedArray:
        if not allow_missing:
            self._require_no_nulls(name)
        if self.is_nested(name):
            raise NnslimError(f'{self.name}: column "{name}" holds lists, not single values. Name another.')
        return self.columns[name]

    def _try_read_numbers(self, name: str, allow_missing: bool) -> np.ndarray | None:
        """Return the column as numbers, or None if it is not numeric. Raise for a non-finite value."""
        column = self._get_scalar_column(name, allow_missing)
        if pa.types.is_string(column.type):
            column = self._parse_column(name, allow_missing)
        elif pa.types.is_decimal(column.type) or (column.null_count and column.type in (pa.bool_(), pa.null())):
            column = column.cast(pa.float64())
        if column is None or (array := column.to_numpy()).dtype.kind not in "fiub":
            return None
        if array.dtype.kind == "f":
            is_invalid = np.isinf(array) if allow_missing else ~np.isfinite(array)
            if is_invalid.any():
                raise self.create_cell_error(name, is_invalid, _NON_FINITE_MESSAGE)
        return array

    def _parse_column(self, name: str, allow_missing: bool) -> pa.ChunkedArray | None:
        strings = self.columns[name]
        numbers = parse_numbers(strings)
        if numbers is not None and (numbers.type == pa.int64() or not match_number_format(strings[:100], ",").all()):
            return numbers
        number_format = NumberFormat.from_column(strings)
        decimal_mark = next(iter(number_format.valid_decimal_marks), None)
        if number_format.is_ambiguous:
            decimal_mark = self._infer_decimal_mark(name, number_format.observed_marks)
        return parse_numbers(mask_missing_values(strings) if allow_missing else strings, decimal_mark)

    @cached_property
    def _number_formats(self) -> list[NumberFormat]:
        return [NumberFormat.from_column(column) for column in self.columns.values() if pa.types.is_string(column.type)]

    def _infer_decimal_mark(self, name: str, observed_marks: list[str]) -> str:
        """Resolve an ambiguous column, such as 1,250 or 1.250, from the other columns.

        In a semicolon-delimited file, a comma is the decimal mark unless a column shows otherwise.
        """
        formats = self._number_formats
        decimal_marks: set[str] = set()
        thousands_separators: set[str] = set()
        for number_format in formats:
            decimal_marks.update(filter(number_format.is_decimal_mark, ".,"))
            thousands_separators.update(filter(number_format.is_thousands_separator, ".,"))
        has_ambiguous_comma = any(
            number_format.is_ambiguous and "," in number_format.observed_marks for number_format in formats
        )
        if self._delimiter == ";" and has_ambiguous_comma and "," not in thousands_separators:
            decimal_marks.add(",")
        if len(observed_marks) == 1:
            mark = observed_marks[0]
            if mark not in decimal_marks and mark in thousands_separators:
                return OTHER_MARK[mark]
            if (mark == ",") == ("," in decimal_marks):
                return mark
        raise self.create_cell_error(name, match_pattern(self.columns[name], "[.,]"), _AMBIGUOUS_MESSAGE)


def _format_cell(column: pa.ChunkedArray, row: int) -> str:
    cell = column[row].as_py()
    if cell is None:
        return "the cell"
    text = str(cell["json"] if column.type == JSON_TYPE else cell)
    return f'"{text[:40]}"'


def _to_numeric_array(cell: Any) -> np.ndarray | None:
    with contextlib.suppress(ValueError, TypeError):
        array = np.array(cell)
        if array.dtype.kind != "U":
            return array.astype(float) if array.dtype.kind == "O" else array  # null becomes NaN
    return None


def _strip_whitespace(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Strip the cells of a text column, and replace empty strings with null."""
    if not any(is_text_type(column.type) for is_text_type in _TEXT_TYPE_PREDICATES):
        return column
    strings = pc.utf8_trim_whitespace(column.cast(pa.string()))
    is_nonempty = pc.binary_length(strings).cast(pa.bool_())
    if pc.all(is_nonempty).as_py():
        return strings
    return pc.if_else(is_nonempty, strings, pa.nulls(len(strings), pa.string()))
