"""A lossless cache of preprocessed samples: in memory within the compute budget, and beyond that on disk."""

import math
import shutil
import tempfile
import threading
import weakref
from dataclasses import dataclass, replace

import numpy as np

from nnslim.config.compute_budget import get_compute_budget

SampleInputs = dict[str, np.ndarray]
MAX_MEMORY_BYTES = 128 << 20  # at the reference budget
MAX_DISK_FRACTION = 0.25  # of the free temporary space
LEVEL_COUNT = 256
MAX_CHANNELS = 4


@dataclass(frozen=True, kw_only=True)
class EncodedArray:
    """An array's bytes. With `has_levels`, a table of each channel's values and then one index byte for each pixel."""

    content: bytes
    dtype: np.dtype
    shape: tuple[int, ...]
    has_levels: bool


def encode_array(array: np.ndarray) -> EncodedArray:
    """Encode `array` exactly. A normalized 8-bit image takes one byte for each value."""
    is_image = array.dtype.kind == "f" and array.ndim in (2, 3) and array.size >= MAX_CHANNELS * LEVEL_COUNT
    content = _encode_levels(_to_channel_rows(array)) if is_image else None
    return EncodedArray(
        content=content or array.tobytes(), dtype=array.dtype, shape=array.shape, has_levels=content is not None
    )


def decode_array(content: bytes, layout: EncodedArray) -> np.ndarray:
    """Return the array that was encoded as `content`, with the dtype, shape and encoding of `layout`."""
    if not layout.has_levels:
        return np.frombuffer(content, layout.dtype).reshape(layout.shape)
    array = np.empty(layout.shape, layout.dtype)
    channels = _to_channel_rows(array)
    levels = np.frombuffer(content, layout.dtype, len(channels) * LEVEL_COUNT).reshape(len(channels), -1)
    codes = np.frombuffer(content, np.uint8, offset=levels.nbytes).reshape(channels.shape)
    for channel, channel_levels, channel_codes in zip(channels, levels, codes, strict=True):
        channel[:] = channel_levels.take(channel_codes)
    return array


def _to_channel_rows(array: np.ndarray) -> np.ndarray:
    """Return a matrix with one row for each channel. It is a view if `array` is contiguous."""
    if array.shape[0] <= MAX_CHANNELS:
        return array.reshape(array.shape[0], -1)
    return array.reshape(-1, array.shape[-1] if array.shape[-1] <= MAX_CHANNELS else 1).T


def _encode_levels(channels: np.ndarray) -> bytes | None:
    """Return the level tables and indices of `channels`, or None if they do not reproduce every value."""
    levels = np.zeros((len(channels), LEVEL_COUNT), channels.dtype)
    codes = np.empty(channels.shape, np.uint8)
    for channel, channel_levels, channel_codes in zip(channels, levels, codes, strict=True):
        values = channel.astype(np.float64)
        minimum = values.min()
        value_range = float(values.max()) - float(minimum)
        if not math.isfinite(value_range):
            return None
        # An affine function of 8-bit pixels has values at least 1/255 of their range apart, so they round distinctly.
        indices = np.rint((values - minimum) / (value_range or 1) * (LEVEL_COUNT - 1)).astype(np.intp)
        channel_levels[indices] = channel
        if not np.array_equal(channel_levels.take(indices), channel):
            return None
        channel_codes[:] = indices
    return levels.tobytes() + codes.tobytes()


class SampleCache:
    """Stores samples by index until the temporary space is used up. It is thread-safe."""

    def __init__(self) -> None:
        memory_bytes = get_compute_budget().scale_memory(MAX_MEMORY_BYTES)
        self._max_bytes = max(memory_bytes, MAX_DISK_FRACTION * shutil.disk_usage(tempfile.gettempdir()).free)
        self._file = tempfile.SpooledTemporaryFile(memory_bytes)  # noqa: SIM115 (the finalizer closes it)
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._entries: dict[int, dict[str, tuple[int, int, EncodedArray]]] = {}  # offset, byte count and layout
        self._stored_bytes = 0

    def __contains__(self, index: int) -> bool:
        return index in self._entries

    @property
    def is_full(self) -> bool:
        return self._stored_bytes >= self._max_bytes

    def store_sample(self, index: int, sample: SampleInputs) -> None:
        """Store `sample` under `index`, unless the cache is full."""
        if self.is_full:
            return
        encoded_arrays = {name: encode_array(array) for name, array in sample.items()}
        with self._lock:
            try:
                self._entries[index] = {name: self._append_array(array) for name, array in encoded_arrays.items()}
            except OSError:  # the disk is full, and the file may be incomplete; samples are decoded on each access
                self._entries.clear()
                self._max_bytes = 0

    def load_sample(self, index: int) -> SampleInputs | None:
        """Return the sample stored under `index`, if there is one."""
        contents = {}
        with self._lock:
            for name, (offset, byte_count, layout) in self._entries.get(index, {}).items():
                self._file.seek(offset)
                contents[name] = (self._file.read(byte_count), layout)
        return {name: decode_array(content, layout) for name, (content, layout) in contents.items()} or None

    def _append_array(self, array: EncodedArray) -> tuple[int, int, EncodedArray]:
        offset = self._file.seek(self._stored_bytes)
        self._stored_bytes += self._file.write(array.content)
        self._file.flush()
        return offset, len(array.content), replace(array, content=b"")
