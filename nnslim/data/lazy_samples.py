"""Samples that are decoded from image or WAV files on first access, in parallel, and then cached."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from nnslim.data.images import ImageReader
from nnslim.data.input_mapping import reshape_to_spec, validate_values
from nnslim.data.preprocessing import AUDIO_SUFFIX, Preprocessor, create_preprocessor, read_wav
from nnslim.data.reader_config import ReaderConfig
from nnslim.data.sample_cache import SampleCache, SampleInputs
from nnslim.data.samples import LazyArray, SampleSet
from nnslim.errors import NnslimError, UsageError, format_names
from nnslim.formats.inputs import InputSpec
from nnslim.utils.progress import log_info

MAX_WORKERS = 16
FILES_PER_WORKER = 4  # bounds the number of decoded files that wait for a preprocessor


def build_lazy_samples(
    directory: Path, files: Sequence[str], config: ReaderConfig, preprocessor: Preprocessor | None = None
) -> SampleSet:
    """Return the samples in `files`, which are relative to `directory`. `preprocessor` defaults to that of `config`."""
    audio_flags = {file.lower().endswith(AUDIO_SUFFIX) for file in files}
    if len(audio_flags) > 1:
        raise UsageError(
            f"{directory} has both images and WAV files. Put those that the model takes in a separate directory."
        )
    is_audio = audio_flags.pop()
    decoder = _BatchDecoder(
        paths=[directory / file for file in files],
        preprocessor=preprocessor or create_preprocessor(config, is_audio),
        specs=config.encoder_specs,
        is_audio=is_audio,
    )
    first_sample = decoder.load_samples([0])[0]
    shapes = ", ".join(f"{name} of shape ({format_names(array.shape)})" for name, array in first_sample.items())
    log_info(f"{directory}: {len(files):,} {'clips' if is_audio else 'images'}; the first gives {shapes}.")
    inputs = {
        name: LazyArray(
            decode=partial(decoder.decode_input, name),
            shape=(len(files), *array.shape),
            dtype=array.dtype,
            prefetch=decoder.prefetch_samples,
        )
        for name, array in first_sample.items()
    }
    return SampleSet(inputs)


class _BatchDecoder:
    """Decodes and preprocesses each file once."""

    def __init__(
        self, *, paths: Sequence[Path], preprocessor: Preprocessor, specs: Sequence[InputSpec], is_audio: bool
    ) -> None:
        self.paths = paths
        self.preprocessor = preprocessor
        self.specs = specs
        self.is_audio = is_audio
        self._image_reader = ImageReader(paths)
        self._cache = SampleCache()
        self._unread_inputs: dict[tuple[str, bytes], np.ndarray] = {}  # the other inputs of the latest batch

    def decode_input(self, name: str, indices: np.ndarray) -> np.ndarray:
        """Return the batch of input `name` for the files at `indices`."""
        batch_key = indices.tobytes()
        if (batch := self._unread_inputs.pop((name, batch_key), None)) is not None:
            return batch
        samples = self.load_samples(indices.tolist())
        batches = {input_name: self._stack_samples(input_name, samples, indices) for input_name in samples[0]}
        batch = batches.pop(name)
        self._unread_inputs = {(input_name, batch_key): array for input_name, array in batches.items()}
        return batch

    def load_samples(self, indices: list[int]) -> list[SampleInputs]:
        """Return the inputs of the files at `indices`."""
        samples = {index: self._cache.load_sample(index) for index in indices}
        uncached_indices = [index for index, sample in samples.items() if sample is None]
        decoded_samples = dict(zip(uncached_indices, self._decode_files(uncached_indices), strict=True))
        return [samples[index] or decoded_samples[index] for index in indices]

    def prefetch_samples(self, indices: list[int]) -> None:
        """Decode the files at `indices` into the cache, while it has space."""
        if not self._cache.is_full:
            for _ in self._decode_files([index for index in dict.fromkeys(indices) if index not in self._cache]):
                pass

    def _decode_files(self, indices: list[int]) -> Iterator[SampleInputs]:
        """Decode and cache the files at `indices`. A user's function runs in order on the calling thread."""
        worker_count = min(os.cpu_count() or 1, MAX_WORKERS, len(indices))
        if worker_count <= 1:
            yield from map(self._decode_file, indices)
            return
        chunk_size = FILES_PER_WORKER * worker_count
        with ThreadPoolExecutor(worker_count) as executor:
            for start in range(0, len(indices), chunk_size):
                chunk = indices[start : start + chunk_size]
                if self.preprocessor.is_thread_safe:
                    yield from executor.map(self._decode_file, chunk)
                else:
                    yield from map(self._preprocess_file, chunk, executor.map(self._read_file, chunk))

    def _decode_file(self, index: int) -> SampleInputs:
        return self._preprocess_file(index, self._read_file(index))

    def _read_file(self, index: int) -> Any:
        if self.is_audio:
            return read_wav(self.paths[index], self.preprocessor.sampling_rate)
        return self._image_reader.read_image(self.paths[index])

    def _preprocess_file(self, index: int, decoded: Any) -> SampleInputs:
        path = self.paths[index]
        arrays = self.preprocessor.convert(decoded, path)
        required_names = [spec.name for spec in self.specs if not spec.optional and not spec.is_mask]
        if len(required_names) == 1 and required_names[0] not in arrays:
            arrays[required_names[0]] = next(iter(arrays.values()))
        sample: SampleInputs = {}
        for spec in self.specs:
            if spec.name in arrays:
                sample[spec.name] = _convert_sample(arrays[spec.name], spec, path)
            elif spec.is_mask and not spec.optional and sample:
                sample[spec.name] = np.ones(next(iter(sample.values())).shape[:1], bool)
            elif not spec.optional:
                raise NnslimError(
                    f'Preprocessing {path} gives {format_names(arrays)}, but nothing for the input "{spec.name}". '
                    "Pass --preprocess file.py:fn, with a function that returns a dict of all inputs."
                )
        self._cache.store_sample(index, sample)
        return sample

    def _stack_samples(self, name: str, samples: list[SampleInputs], indices: np.ndarray) -> np.ndarray:
        """Stack input `name`, zero-padding audio. Images of different sizes are padded only if there is a mask."""
        arrays = [sample[name] for sample in samples]
        mismatch = next((position for position, array in enumerate(arrays) if array.shape != arrays[0].shape), None)
        if mismatch is None:
            return np.stack(arrays)
        can_pad = self.is_audio or any("mask" in input_name for input_name in samples[0])
        if arrays[mismatch].ndim != arrays[0].ndim or not can_pad:
            mismatch_path = self.paths[indices[mismatch]]
            raise NnslimError(
                f"{mismatch_path} gives the shape ({format_names(arrays[mismatch].shape)}), but "
                f"{self.paths[indices[0]].name} gives ({format_names(arrays[0].shape)}). "
                "Pass --preprocess file.py:fn, with a function that resizes them to one shape."
            )
        max_shape = np.max([array.shape for array in arrays], axis=0)
        return np.stack([np.pad(array, [(0, width) for width in max_shape - array.shape]) for array in arrays])


def _convert_sample(array: np.ndarray, spec: InputSpec, path: Path) -> np.ndarray:
    if spec.shape is None and array.shape[:1] == (1,) and array.ndim > len(spec.shape_hint or "CHW"):
        array = array[0]  # remove a batch axis of size 1
    if array.dtype.kind == "f" and np.isnan(array).any():
        raise NnslimError(f"Preprocessing {path} gives NaN. Fix or remove the file.")
    batch = reshape_to_spec(array[None], spec, str(path))
    return validate_values(batch, spec, str(path))[0]
