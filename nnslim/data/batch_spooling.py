"""Read batches from Python objects once, into memory-mapped temporary files.

A single pass fixes the sample order, so a shuffling DataLoader cannot leak validation samples into training.
"""

import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nnslim.data.batch_padding import Arrays, concatenate_ragged_batches
from nnslim.data.iterables import BatchParser
from nnslim.data.reader_config import ReaderConfig
from nnslim.data.samples import SampleSet
from nnslim.errors import NnslimError
from nnslim.formats.inputs import InputSpec
from nnslim.utils.progress import track_progress

MAX_SPOOL_BYTES = 32 << 30  # for each input


def read_batches(data: Any, config: ReaderConfig, convert_arrays: Callable[[Arrays], SampleSet]) -> SampleSet:
    """Return the samples of an iterable of batches, a torch Dataset or a single batch.

    `convert_arrays` maps one array for each name in the batches to the model's inputs.
    """
    if any(base.__module__.startswith("torch") and base.__name__ == "Dataset" for base in type(data).__mro__):
        from torch.utils.data import DataLoader

        data = DataLoader(data, batch_size=256)
    parser = BatchParser(config.encoder_specs)
    if isinstance(data, Mapping | tuple) or hasattr(data, "shape"):
        return convert_arrays(parser.parse_batch(data))
    spools, batch_axes = _spool_batches(map(parser.parse_batch, track_progress(data, "Reading batches")), config.specs)
    declared_axes = {spec.name: spec.batch_axis for spec in config.specs if spec.shape is not None}
    if config.handler and any(axis for name, axis in batch_axes.items() if name not in declared_axes):
        config.handler.inputs = [
            replace(spec, batch_axis=batch_axes.get(spec.name, spec.batch_axis)) for spec in config.handler.inputs
        ]

    def convert_batch_first(arrays: Arrays) -> SampleSet:
        """`convert_arrays` expects the model's axis order wherever the model declares one."""
        axes = {name: batch_axes[name] or 0 for name in arrays if name in declared_axes and name in batch_axes}
        return convert_arrays(arrays | {name: np.moveaxis(arrays[name], 0, axis) for name, axis in axes.items()})

    if all(spool.is_uniform for spool in spools.values()):
        return convert_batch_first({name: spool.map_array() for name, spool in spools.items()})
    batches = {name: spool.map_batches() for name, spool in spools.items()}
    return convert_batch_first(concatenate_ragged_batches(batches, config, convert_batch_first))


def _spool_batches(
    batches: Iterable[Arrays], specs: Sequence[InputSpec]
) -> tuple[dict[str, "_ArraySpool"], dict[str, int | None]]:
    """Store `batches` batch-first, and return the batch axis that each array had. An unbatched input is repeated."""
    spools: dict[str, _ArraySpool] = defaultdict(_ArraySpool)
    batch_axes: dict[str, int | None] = {}
    for batch_index, arrays in enumerate(batches):
        batch_axes = batch_axes or _find_batch_axes(arrays, specs)
        if names := arrays.keys() ^ batch_axes.keys():
            raise NnslimError(
                f'Only one of the batches 0 and {batch_index} has "{min(names)}". Yield it in all or none.'
            )
        batch_size = next((arrays[name].shape[axis] for name, axis in batch_axes.items() if axis is not None), 1)
        for name, axis in batch_axes.items():
            array = arrays[name]
            is_unbatched = axis is None
            spools[name].append_batch(
                np.broadcast_to(array, (batch_size, *array.shape)) if is_unbatched else np.moveaxis(array, axis or 0, 0)
            )
    if not spools:
        raise NnslimError("The data yielded no batches. Pass a reusable iterable, such as a DataLoader.")
    return spools, batch_axes


def _find_batch_axes(arrays: Arrays, specs: Sequence[InputSpec]) -> dict[str, int | None]:
    """Return the declared batch axis of each array, else 0, or 1 for a recurrent state of (layers, batch, units)."""
    spec_by_name = {spec.name: spec for spec in specs}
    first_shape = next(
        (array.shape for array in [arrays.get(specs[0].name), *arrays.values()] if array is not None), ()
    )
    batch_axes = {}
    for name, array in arrays.items():
        spec = spec_by_name.get(name)
        if spec and spec.shape is not None and array.ndim == len(spec.shape):
            batch_axes[name] = spec.batch_axis
        elif spec and spec.shape is None and array.ndim == 3 and array.shape[:1] != first_shape[:1] == array.shape[1:2]:
            batch_axes[name] = 1
        else:
            batch_axes[name] = 0 if array.ndim else None
    return batch_axes


class _ArraySpool:
    """Accumulates the batches of one input in a temporary file."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the mapped array)
        self.max_bytes = min(MAX_SPOOL_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // 2)
        self.layouts: list[tuple[np.dtype, tuple[int, ...], int]] = []  # dtype, shape and byte offset of each batch

    @property
    def is_uniform(self) -> bool:
        """Whether all batches have one dtype and one sample shape."""
        return len({(dtype, shape[1:]) for dtype, shape, _ in self.layouts}) == 1

    def append_batch(self, array: np.ndarray) -> None:
        self.layouts.append((array.dtype, array.shape, self.file.tell()))
        self.file.write(array.tobytes())
        if self.file.tell() > self.max_bytes:
            raise NnslimError(f"The batches exceed {self.max_bytes >> 30} GiB of temporary space. Yield fewer of them.")

    def map_array(self) -> np.ndarray:
        """Close the file and return its uniform batches as one memory-mapped array."""
        dtype, first_shape, _ = self.layouts[0]
        sample_count = sum(shape[0] for _, shape, _ in self.layouts)
        return np.ndarray((sample_count, *first_shape[1:]), dtype, self._map_file())

    def map_batches(self) -> list[np.ndarray]:
        """Close the file and return each batch as a memory-mapped array."""
        buffer = self._map_file()
        return [np.ndarray(shape, dtype, buffer=buffer, offset=offset) for dtype, shape, offset in self.layouts]

    def _map_file(self) -> np.ndarray:
        with self.file:
            self.file.flush()
            return np.memmap(self.file, np.uint8, "r") if self.file.tell() else np.empty(0, np.uint8)
