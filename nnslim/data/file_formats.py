"""List data files, read text files that may be compressed, and name the binary formats that no reader takes."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nnslim.errors import NnslimError, format_names, summarize_error
from nnslim.utils.limits import check_unpacked_size

TOOL_DIRECTORIES = ("__MACOSX", "__pycache__", "@eaDir")  # written by archivers, Python and Synology's indexer
CHUNK_BYTES = 1 << 24
SIGNATURE_BYTES = 1 << 12
CONTROL_BYTES = bytes(range(9))
MAX_CONTROL_FRACTION = 0.01  # text can have a stray NUL; 3.5% of random bytes are CONTROL_BYTES
_SAVE_AS_CSV = "Save the sheet as CSV UTF-8"
_EXPORT_DATA = "Export the data as CSV, Parquet or npz"
_FORMATS_BY_SUFFIX = {
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls"), ("an Excel workbook", _SAVE_AS_CSV)),
    **dict.fromkeys((".ods", ".numbers"), ("a spreadsheet", _SAVE_AS_CSV)),
    **dict.fromkeys((".pt", ".pth"), ("a PyTorch file", "Save the tensors with numpy.savez")),
    **dict.fromkeys((".tar", ".tgz", ".7z", ".rar"), ("an archive", "Extract it")),
}
_FORMATS_BY_SIGNATURE = {
    b"PK\x03\x04": ("a zip archive or an Excel workbook", "Extract it, or save the sheet as CSV UTF-8"),
    b"\xd0\xcf\x11\xe0": ("an Excel workbook", _SAVE_AS_CSV),
    b"\x1f\x8b": ("gzip-compressed", "Add .gz to its name"),
    b"PAR1": ("a Parquet file", "Give it the suffix .parquet"),
    b"ARROW1": ("an Arrow file", "Give it the suffix .arrow"),
    b"\x93NUMPY": ("a NumPy file", "Give it the suffix .npy"),
    b"\x89HDF": ("an HDF5 file", _EXPORT_DATA),
    b"MATLAB": ("a MATLAB file", _EXPORT_DATA),
    b"SQLite format 3": ("an SQLite database", _EXPORT_DATA),
    b"\x80": ("a Python pickle, which can run code", _EXPORT_DATA),
}


def _open_zstandard(path: Path) -> Any:
    import pyarrow

    return pyarrow.input_stream(path, compression="zstd")


def _open_zip_member(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
        if len(names) != 1:
            raise NnslimError(f"{path} is a zip archive of {len(names)} files ({format_names(names, 3)}). Extract it.")
        return archive.open(names[0])


_DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstandard,
    ".zip": _open_zip_member,
}


def list_files(directory: Path) -> list[str]:
    """Return the sorted relative paths below `directory`, without the hidden files of editors and archivers."""
    paths = []
    visited = set()
    for parent, subdirectories, file_names in os.walk(directory, followlinks=True):
        visited.add(os.path.realpath(parent))
        subdirectories[:] = [
            name
            for name in subdirectories
            if not name.startswith(".")
            and name not in TOOL_DIRECTORIES
            and os.path.realpath(os.path.join(parent, name)) not in visited
        ]
        visible_names = [name for name in file_names if not name.startswith(".")]
        paths += [Path(parent, name).relative_to(directory).as_posix() for name in visible_names]
    return sorted(paths)


def get_format_suffix(path: Path) -> str:
    """Return the lowercase suffix of `path` that precedes any compression suffix."""
    return (Path(path.stem) if path.suffix.lower() in _DECOMPRESSORS else path).suffix.lower()


def read_text_bytes(path: Path) -> bytes:
    """Return the decompressed content of the text file `path`. Raise `NnslimError` if it is a binary file."""
    content = _decompress_file(path) if path.suffix.lower() in _DECOMPRESSORS else path.read_bytes()
    prefix = content[:SIGNATURE_BYTES]
    control_count = len(prefix) - len(prefix.translate(None, CONTROL_BYTES))
    if control_count > MAX_CONTROL_FRACTION * len(prefix) and not prefix.startswith(
        (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    ):
        matches = (entry for signature, entry in _FORMATS_BY_SIGNATURE.items() if prefix.startswith(signature))
        default = ("a binary file, or UTF-16 text", _EXPORT_DATA)
        description, next_step = _FORMATS_BY_SUFFIX.get(get_format_suffix(path)) or next(matches, default)
        raise NnslimError(f"{path} is {description}. {next_step}.")
    return content


def open_text(path: Path) -> io.TextIOWrapper:
    """Return a stream of the UTF-8 text in `path`, with universal newlines."""
    return io.TextIOWrapper(io.BytesIO(read_text_bytes(path)), "utf-8-sig")


def _decompress_file(path: Path) -> bytes:
    content = io.BytesIO()
    try:
        with _DECOMPRESSORS[path.suffix.lower()](path) as stream:
            while content.write(stream.read(CHUNK_BYTES)):
                check_unpacked_size(content.tell(), path.stat().st_size, path)
    except (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise NnslimError(f"Cannot decompress {path}: {summarize_error(error)}. Copy or compress it again.") from error
    return content.getvalue()
