"""Read CSV and TSV files as string cells, detecting the delimiter, quoting, title lines and header."""

import codecs
import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from nnslim.data.file_formats import get_format_suffix, read_text_bytes
from nnslim.data.tabular.number_parsing import is_number
from nnslim.errors import NnslimError, format_names
from nnslim.utils.progress import log_info

SNIFF_LINE_COUNT = 60  # enough to detect the delimiter, a title and the header
MAX_ROW_BYTES = 1 << 27
MIN_AXIS_LENGTH = 3  # numbers in a header such as 400, 402, 404
MIN_LONG_AXIS_LENGTH = 10  # independent values are in order with a probability below one in a million
Records = list[list[str]]


@dataclass(frozen=True)
class Dialect:
    """The syntax of a delimited file."""

    delimiter: str
    uses_quoting: bool  # whether a quote at the start of a cell encloses the cell


def create_empty_table_error(source: Path | str) -> NnslimError:
    """Return the error for a table without data rows."""
    return NnslimError(f"{source} has no rows. Pass a file that contains data.")


def read_delimited(path: Path, expected_names: Collection[str]) -> tuple[pa.Table, np.ndarray, str]:
    """Return a table of strings, the 1-based number of each of its rows in the file, and the delimiter."""
    content = read_text_bytes(path).removeprefix(codecs.BOM_UTF8)
    dialect, records, column_count = _detect_dialect(content, path)
    column_names, skipped_count = _parse_header(records, column_count, path=path, expected_names=expected_names)
    invalid_rows = []

    def handle_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
        """Skip a row of the wrong width only if it is blank."""
        invalid_rows.append(row)
        return "error" if row.text.strip(f" \t{dialect.delimiter}") else "skip"

    read_options = pyarrow.csv.ReadOptions(
        column_names=column_names, skip_rows_after_names=skipped_count, use_threads=False, block_size=MAX_ROW_BYTES
    )
    parse_options = pyarrow.csv.ParseOptions(
        delimiter=dialect.delimiter,
        quote_char=dialect.uses_quoting and '"',
        newlines_in_values=True,
        ignore_empty_lines=False,
        invalid_row_handler=handle_invalid_row,
    )
    convert_options = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(column_names, pa.string()))
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(content),
            read_options=read_options,
            parse_options=parse_options,
            convert_options=convert_options,
        )
    except pa.ArrowInvalid:
        if invalid_rows and handle_invalid_row(row := invalid_rows[-1]) == "error":
            raise NnslimError(
                f"{path}, row {row.number}: {row.actual_columns} cells, where the table has {len(column_names)} "
                f"columns ({format_names(filter(None, column_names), 5)}). Fix or remove the row."
            ) from None
        raise
    all_row_numbers = np.arange(len(table) + len(invalid_rows)) + skipped_count + 1
    row_numbers = np.setdiff1d(all_row_numbers, [row.number for row in invalid_rows], assume_unique=True)
    return table, row_numbers, dialect.delimiter


def _detect_dialect(content: bytes, path: Path) -> tuple[Dialect, Records, int]:
    """Return the dialect, the first records and the column count."""
    lines = list(itertools.islice(io.TextIOWrapper(io.BytesIO(content), "utf-8", newline=""), SNIFF_LINE_COUNT))
    is_tsv = get_format_suffix(path) == ".tsv"
    delimiters = [delimiter for delimiter in "\t;|," if any(delimiter in line for line in lines)]
    if is_tsv and lines and not any(delimiter in lines[0] for delimiter in ";|,"):
        delimiters = []  # commas in later lines are cell content
    for delimiter in [*delimiters, "\t" if is_tsv else ","]:
        unmatched_offset = _find_unmatched_quote(content, delimiter, allow_multiline=True)
        if delimiter == "\t":
            # Many programs write TSV without quoting, so quotes on different lines do not count as a pair.
            has_balanced_quotes = _find_unmatched_quote(content, delimiter, allow_multiline=False) is None
        else:
            has_balanced_quotes = unmatched_offset is None
        uses_quoting = has_balanced_quotes or not _has_one_row_per_line(content, delimiter, unmatched_offset)
        dialect = Dialect(delimiter, uses_quoting)
        records = _parse_records(lines, dialect)
        width_counts = Counter(len(record) for record in reversed(records) if any(record))
        if not width_counts:
            raise create_empty_table_error(path)
        column_count = width_counts.most_common(1)[0][0]
        if column_count > 1:
            break
    if not dialect.uses_quoting:
        log_info(f"The quotes in {path} do not enclose cells, so they are read as text.")
    elif unmatched_offset is not None:
        line_number = len(content[: unmatched_offset + 1].splitlines())
        raise NnslimError(
            f"{path}, line {line_number}: a quote opens a cell and does not close it. "
            'Remove it, or put the cell in quotes and write each quote inside it as "".'
        )
    return dialect, records, column_count


def _find_unmatched_quote(content: bytes, delimiter: str, allow_multiline: bool) -> int | None:
    """Return the byte offset of the first quote that opens a cell without a closing quote at the cell's end."""
    if b'"' not in content:
        return None
    terminators = f"{delimiter}\r\n"
    cell_character = '[^"]' if allow_multiline else '[^"\r\n]'
    interior_quote = f'(?<=[^{terminators}])"'
    quoted_cell = f'"(?:{cell_character}++|"")*+"(?= *+(?:[{terminators}]|\\Z))'
    valid_prefix = re.match(f'(?:[^"]++|{interior_quote}|{quoted_cell})*+'.encode(), content)
    return valid_prefix.end() if valid_prefix and valid_prefix.end() < len(content) else None


def _has_one_row_per_line(content: bytes, delimiter: str, unmatched_offset: int | None) -> bool:
    """Return whether all lines below the title have the same delimiter count.

    A single column has no delimiters, so there an unmatched quote decides.
    """
    delimiter_counts = [line.count(delimiter.encode()) for line in content.splitlines() if line.strip()]
    counts_below_title = set(itertools.dropwhile(lambda count: not count, delimiter_counts))
    return len(counts_below_title) == 1 if counts_below_title else unmatched_offset is not None


def _parse_records(lines: list[str], dialect: Dialect) -> Records:
    rows = csv.reader(
        lines, delimiter=dialect.delimiter, quoting=csv.QUOTE_MINIMAL if dialect.uses_quoting else csv.QUOTE_NONE
    )
    previous_limit = csv.field_size_limit(MAX_ROW_BYTES)
    try:
        return [[cell.strip() for cell in row] for row in rows]
    finally:
        csv.field_size_limit(previous_limit)


def _parse_header(
    records: Records, column_count: int, *, path: Path, expected_names: Collection[str]
) -> tuple[list[str], int]:
    """Return the column names and the number of rows above the data."""
    start = _find_first_table_row(records, column_count)
    if any(any(record) for record in records[:start]):
        log_info(f"Skipping the title above row {start + 1} of {path}.")
    names = records[start]
    later_records = [record for record in records[start + 1 :] if any(record)]
    if not later_records and not any(map(is_number, names)):
        raise create_empty_table_error(path)
    body = [record for record in later_records if len(record) == column_count]
    empty_names = [""] * (column_count - len(names))
    # A short header means that each row ends in a delimiter, or that R omitted the name of its index column.
    header = empty_names + names if any(record[-1] for record in body) else names + empty_names
    if not _is_header(header, body) and not _is_numeric_header(header, body, expected_names):
        log_info(f"{path} has no header, so its columns are called 1 to {column_count}.")
        return [str(number) for number in range(1, column_count + 1)], start
    return header, start + 1


def _find_first_table_row(records: Records, column_count: int) -> int:
    """Return the index of the first record that is not a title: one with few filled cells and at most one number."""
    filled_counts = [sum(map(bool, record)) for record in records]
    modal_count = Counter(count for count in filled_counts if count).most_common(1)[0][0]
    min_filled_count = max(modal_count - 1, min(modal_count, 2))
    for index, record in enumerate(records):
        numeric_count = sum(is_number(cell) for cell in record)
        if filled_counts[index] >= min_filled_count or numeric_count > 1 or (column_count == 2 and any(record[1:])):
            return index
    return 0


def _is_header(first_record: list[str], body: Records) -> bool:
    numeric_cells = [cell for cell in first_record if is_number(cell)]
    is_range = len(numeric_cells) > 1 and numeric_cells == [str(index) for index in range(len(numeric_cells))]
    has_named_numeric_column = any(
        cell and cell not in numeric_cells and all(map(is_number, column))
        for cell, column in zip(first_record, zip(*body, strict=True), strict=False)
    )
    return not numeric_cells or is_range or has_named_numeric_column


def _is_numeric_header(first_record: list[str], body: Records, expected_names: Collection[str]) -> bool:
    """Return whether `first_record` is a header although it has numbers, such as wavelengths or years.

    It is one if it has one of `expected_names`, or if its numbers are in order and unlike those of the `body`.
    """
    columns = list(zip(first_record, zip(*body, strict=True), strict=False))
    folded_names = {name.casefold() for name in expected_names}
    if any(cell.casefold() in folded_names and not is_number(cell) and cell not in cells for cell, cells in columns):
        return True
    numeric_columns = [(cell, *cells) for cell, cells in columns if all(map(is_number, (cell, *cells)))]
    try:
        values = np.array([[float(cell.replace(",", ".")) for cell in column] for column in numeric_columns]).T
    except ValueError:  # thousands separators
        return False
    if len(numeric_columns) < MIN_AXIS_LENGTH:
        return False
    steps = np.diff(values, axis=1)
    is_monotonic = np.abs(np.sign(steps).sum(axis=1)) == steps.shape[1]
    if not is_monotonic[0] or is_monotonic[1:].mean() >= 0.5:
        return False
    is_outlier = np.abs(values[0] - values[1:].mean(axis=0)) > 2 * np.ptp(values[1:], axis=0)
    return len(numeric_columns) >= MIN_LONG_AXIS_LENGTH or (len(body) >= 5 and bool(is_outlier.all()))
