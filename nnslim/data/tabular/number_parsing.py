"""Parse locale-formatted numbers: either decimal mark, thousands separators and typographic minus signs."""

import contextlib
import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

MISSING_MARKERS = pa.array(pyarrow.csv.ConvertOptions().null_values)  # NA, NULL, #N/A and similar
OTHER_MARK = {".": ",", ",": "."}
_MINUS_SIGNS = "\u2212\u2013"
_GROUP_SEPARATORS = " \u00a0\u2009\u202f'\u2019"  # never decimal marks


def _build_number_pattern(decimal_mark: str) -> str:
    grouped = "|".join(  # groups of three digits, or Indian grouping: groups of two and a last group of three
        f"[1-9]([0-9]{{0,2}}([{separator}][0-9]{{3}})*|[0-9]?([{separator}][0-9]{{2}})+)[{separator}][0-9]{{3}}"
        for separator in (OTHER_MARK[decimal_mark], _GROUP_SEPARATORS)
    )
    sign = f"[-+{_MINUS_SIGNS}]?"
    mantissa = f"(([0-9]+|{grouped})([{decimal_mark}][0-9]*)?|[{decimal_mark}][0-9]+)"
    return f"{sign}{mantissa}([eE]{sign}[0-9]+)?"


_NUMBER_PATTERN = re.compile("|".join(map(_build_number_pattern, OTHER_MARK)))


def is_number(cell: str) -> bool:
    """Return whether `cell` is a number with either decimal mark."""
    return _NUMBER_PATTERN.fullmatch(cell) is not None


def mask_missing_values(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Replace each of `MISSING_MARKERS` with null."""
    return pc.if_else(pc.is_in(column, MISSING_MARKERS), pa.scalar(None, pa.string()), column)


def match_pattern(column: pa.ChunkedArray, pattern: str) -> np.ndarray:
    """Return a mask of the cells that contain a match of the regular expression `pattern`."""
    return pc.match_substring_regex(column, pattern).fill_null(False).to_numpy()


def match_number_format(column: pa.ChunkedArray, decimal_mark: str) -> np.ndarray:
    """Return a mask of the cells that are missing or are numbers with `decimal_mark`."""
    is_numeric = match_pattern(column, f"^({_build_number_pattern(decimal_mark)})$")
    return is_numeric | mask_missing_values(column).is_null().to_numpy()


@dataclass(frozen=True)
class NumberFormat:
    """The evidence that a string column gives about its decimal mark."""

    valid_decimal_marks: list[str]  # the decimal marks with which every cell is a number
    observed_marks: list[str]  # the marks that occur in the column

    @classmethod
    def from_column(cls, column: pa.ChunkedArray) -> "NumberFormat":
        """Inspect `column`, skipping the full pass if its first 100 cells are not numeric."""
        if not any(match_number_format(column[:100], mark).all() for mark in OTHER_MARK):
            return cls([], [])
        observed_marks = [mark for mark in OTHER_MARK if pc.any(pc.match_substring(column, mark)).as_py()]
        valid_marks = [mark for mark in OTHER_MARK if match_number_format(column, mark).all()]
        return cls(valid_marks, observed_marks)

    @property
    def is_ambiguous(self) -> bool:
        return len(self.valid_decimal_marks) > 1 and bool(self.observed_marks)

    def is_decimal_mark(self, mark: str) -> bool:
        """Return whether `mark` occurs and can only be the decimal mark."""
        return self.valid_decimal_marks == [mark] and mark in self.observed_marks

    def is_thousands_separator(self, mark: str) -> bool:
        """Return whether `mark` occurs and can only be a thousands separator."""
        return self.valid_decimal_marks == [OTHER_MARK[mark]] and mark in self.observed_marks


def parse_numbers(column: pa.ChunkedArray, decimal_mark: str | None = None) -> pa.ChunkedArray | None:
    """Return `column` as numbers, or None if a cell is not a number. Without `decimal_mark`, accept no separators.

    Integers are returned as int64, since float64 would round large ones.
    """
    if decimal_mark:
        column = pc.replace_substring_regex(column, f"[{OTHER_MARK[decimal_mark]}{_GROUP_SEPARATORS}]", "")
        column = pc.replace_substring_regex(column, f"[{_MINUS_SIGNS}]", "-")
        column = pc.replace_substring(column, decimal_mark, ".")
    numbers = None
    with contextlib.suppress(pa.ArrowInvalid):
        for data_type in (pa.float64(), pa.int64()):
            column[:100].cast(data_type)  # a failing cast is slow, so try a prefix first
            numbers = column.cast(data_type)
    return numbers
