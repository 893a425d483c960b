"""Read each table format, and data frames, as an Arrow table with a row number for each row."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from nnslim.data.file_formats import get_format_suffix, open_text
from nnslim.data.tabular.delimited import create_empty_table_error, read_delimited
from nnslim.errors import NnslimError
from nnslim.utils.limits import check_unpacked_size

JSON_TYPE = pa.struct({"json": pa.string()})  # a serialized list or object from JSON Lines
ARROW_FILE_SIGNATURE = b"ARROW1"


def read_source(source: Any, expected_names: Collection[str]) -> tuple[pa.Table, np.ndarray, str]:
    """Return the table in a `Path` or a data frame, its row numbers, and the delimiter of a delimited file."""
    if not isinstance(source, Path):
        return *_convert_data_frame(source, expected_names), ""
    if source.suffix.lower() in (".parquet", ".pq"):
        return *_read_parquet(source), ""
    if source.suffix.lower() in (".arrow", ".feather"):
        return *_read_arrow(source), ""
    if get_format_suffix(source) in (".jsonl", ".ndjson", ".json"):
        return *_read_json_lines(source), ""
    return read_delimited(source, expected_names)


def _convert_data_frame(frame: Any, expected_names: Collection[str]) -> tuple[pa.Table, np.ndarray]:
    """Rows are numbered from 0. A pandas index is a column only if it is in `expected_names`."""
    table = pa.table(frame)
    index_names = (table.schema.pandas_metadata or {}).get("index_columns", [])
    kept_indices = [
        index for index, name in enumerate(table.column_names) if name not in index_names or name in expected_names
    ]
    return table.select(kept_indices), np.arange(len(table))


def _read_arrow(path: Path) -> tuple[pa.Table, np.ndarray]:
    """Read the IPC file format (Feather), or the IPC stream format that Hugging Face datasets are saved in."""
    with path.open("rb") as file:
        open_reader = pa.ipc.open_file if file.peek().startswith(ARROW_FILE_SIGNATURE) else pa.ipc.open_stream
        table = open_reader(file).read_all()
    return table, np.arange(len(table)) + 1


def _read_parquet(path: Path) -> tuple[pa.Table, np.ndarray]:
    import pyarrow.parquet

    with path.open("rb") as file:
        reader = pyarrow.parquet.ParquetFile(file)
        check_unpacked_size(4 * reader.metadata.num_rows * reader.metadata.num_columns, path.stat().st_size, path)
        table = reader.read()
    return table, np.arange(len(table)) + 1


def _read_json_lines(path: Path) -> tuple[pa.Table, np.ndarray]:
    """Read one object per line. Cells become strings, as in a CSV, since a field's type may differ between lines."""
    columns: dict[str, dict[int, Any]] = {}
    line_numbers = []
    with open_text(path) as file:
        for line_number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                record = None
            if not isinstance(record, dict):
                raise NnslimError(
                    f"{path}, line {line_number} is not a JSON object. Write one complete object on each line."
                )
            for name, cell in record.items():
                columns.setdefault(name, {})[line_number] = cell
            line_numbers.append(line_number)
    if not columns:
        raise create_empty_table_error(path)
    arrays = {
        name: _build_json_column([cells.get(line_number) for line_number in line_numbers])
        for name, cells in columns.items()
    }
    return pa.table(arrays), np.array(line_numbers)


def _build_json_column(cells: list[Any]) -> pa.Array:
    if any(isinstance(cell, list | dict) for cell in cells):
        return pa.array([None if cell is None else {"json": json.dumps(cell)} for cell in cells], JSON_TYPE)
    if all(isinstance(cell, float) for cell in cells):
        return pa.array(cells, pa.float64())
    return pa.array([cell if isinstance(cell, str | None) else json.dumps(cell) for cell in cells], pa.string())
