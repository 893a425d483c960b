"""Limits on the memory that a small file can request. Each is far above real use and checked before allocation."""

import math
from collections.abc import Iterable
from zipfile import ZipFile

from nnslim.errors import NnslimError

MAX_TENSOR_ELEMENTS = 1 << 32  # unless the file actually stores them
MAX_UNPACKED_BYTES = 16 << 30  # unless the file is that large itself


def check_tensor_size(shape: Iterable[int], name: str, origin: object) -> None:
    """Raise if the tensor `name` in the file `origin` declares over `MAX_TENSOR_ELEMENTS` elements."""
    if (element_count := math.prod(shape)) > MAX_TENSOR_ELEMENTS:
        raise NnslimError(
            f'{origin} declares {element_count:,} values for "{name}", over the limit of {MAX_TENSOR_ELEMENTS:,}. '
            "The file is probably damaged; export or copy it again."
        )


def check_unpacked_size(unpacked_bytes: int, packed_bytes: int, origin: object) -> None:
    """Raise if the file `origin` decompresses to more than both `MAX_UNPACKED_BYTES` and `packed_bytes`."""
    if unpacked_bytes > max(packed_bytes, MAX_UNPACKED_BYTES):
        raise NnslimError(
            f"{origin} unpacks to over {MAX_UNPACKED_BYTES >> 30} GiB. Save it uncompressed, or save a part of it."
        )


def check_archive_size(archive: ZipFile, origin: object) -> None:
    """Apply `check_unpacked_size` to the total size that the members of `archive` declare."""
    members = archive.infolist()
    check_unpacked_size(sum(member.file_size for member in members), archive.start_dir, origin)
