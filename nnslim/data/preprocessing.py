"""Convert images and waveforms to model inputs, with the model's processor or a `--preprocess` function."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from nnslim.data.iterables import as_array
from nnslim.data.reader_config import ReaderConfig
from nnslim.data.sample_cache import SampleInputs
from nnslim.data.ultralytics import UltralyticsTransform, has_ultralytics_metadata
from nnslim.errors import NnslimError, UsageError, summarize_error
from nnslim.utils.hooks import is_hook, load_hook, wrap_user_errors
from nnslim.utils.progress import log_info

AUDIO_SUFFIX = ".wav"
PROCESSOR_CONFIG_FILES = ("preprocessor_config.json", "processor_config.json")


@dataclass(frozen=True, kw_only=True)
class Preprocessor:
    """Converts an RGB image, or a waveform and its sampling rate, to the model's inputs."""

    convert: Callable[[Any, object], SampleInputs]  # the second argument names the source in errors
    is_thread_safe: bool = True
    sampling_rate: int | None = None  # the rate to which clips are resampled
    ultralytics_transform: UltralyticsTransform | None = None  # set if `convert` applies it


def create_preprocessor(config: ReaderConfig, is_audio: bool) -> Preprocessor:
    """Return the preprocessor that `--preprocess` names, or else the model's own."""
    preprocess = config.preprocess
    if callable(preprocess) or is_hook(preprocess):
        function = preprocess if callable(preprocess) else load_hook(str(preprocess))
        return Preprocessor(convert=partial(_preprocess_with_function, function), is_thread_safe=False)
    if preprocess is None and not is_audio and has_ultralytics_metadata(config.metadata):
        transform = UltralyticsTransform.from_config(config)
        width, height = transform.input_size
        log_info(f"Preparing images as Ultralytics does: {transform.resize_mode} to {width} by {height} pixels.")
        return Preprocessor(convert=transform.convert_image, ultralytics_transform=transform)
    location = preprocess or find_processor_directory(config.handler.files if config.handler else ())
    if location is None:
        raise UsageError(
            f"{'Audio needs' if is_audio else 'Images need'} the model's processor, and none was found beside the "
            "model. Name its directory with --preprocess, or a function as --preprocess file.py:fn."
        )
    from nnslim.formats.huggingface import files as hub_files

    directory = hub_files.resolve_model_directory(str(location), include_weights=False)
    if not any((directory / name).is_file() for name in (*PROCESSOR_CONFIG_FILES, "config.json")):
        raise UsageError(
            f"{location} has no {PROCESSOR_CONFIG_FILES[0]}. Name a processor's directory, or a function as file.py:fn."
        )
    modality = "audio" if is_audio else "image"
    with hub_files.import_transformers(f"Loading the {modality} processor of {location}") as transformers:
        processor_class = transformers.AutoFeatureExtractor if is_audio else transformers.AutoImageProcessor
        processor = processor_class.from_pretrained(directory, trust_remote_code=False)
    sample_shape = next((spec.sample_shape or spec.shape_hint or () for spec in config.specs if not spec.optional), ())
    return Preprocessor(
        convert=partial(_preprocess_with_processor, processor, sample_shape),
        sampling_rate=processor.sampling_rate if is_audio else None,
    )


def find_processor_directory(model_files: Sequence[Path]) -> Path | None:
    """Return the model's directory or its parent, whichever first has a processor config.

    Falls back to the model's directory if `model_files` includes a config.json.
    """
    directories = [directory for file in model_files[:1] for directory in list(file.absolute().parents)[:2]]
    for directory in directories:
        if any((directory / name).is_file() for name in PROCESSOR_CONFIG_FILES):
            return directory
    return directories[0] if any(file.name == "config.json" for file in model_files) else None


def _preprocess_with_function(function: Callable[..., Any], decoded: Any, source: object) -> SampleInputs:
    with wrap_user_errors(f"Preparing {source} with --preprocess"):
        result = function(*decoded) if isinstance(decoded, tuple) else function(decoded)
        named_values = result if isinstance(result, Mapping) else {"x": result}
        return {name: as_array(value) for name, value in named_values.items()}


def _preprocess_with_processor(
    processor: Any, shape: tuple[int | str, ...], decoded: Any, source: object
) -> SampleInputs:
    is_audio = isinstance(decoded, tuple)
    is_channels_last = not is_audio and len(shape) == 3 and shape[-1] in (1, 3) and shape[0] not in (1, 3)
    options = {}
    if is_audio:
        decoded, options["sampling_rate"] = decoded
    elif len(shape) == 3 and shape[-1 if is_channels_last else 0] == 1:
        decoded = decoded.convert("L")
    try:
        result = processor(decoded, return_tensors="pt", **options)
    except Exception as error:  # processors have no common exception type
        raise NnslimError(
            f"The processor cannot prepare {source}: {summarize_error(error)}. Fix or remove the file."
        ) from error
    sample = {name: as_array(value)[0] for name, value in result.items() if hasattr(value, "shape")}
    if is_channels_last:
        return {name: np.moveaxis(array, 0, -1) if array.ndim == 3 else array for name, array in sample.items()}
    return sample


def read_wav(path: Path, target_rate: int | None = None) -> tuple[np.ndarray, int]:
    """Return a mono waveform in [-1, 1] and its sampling rate, resampled to `target_rate` if that is set."""
    from scipy import signal
    from scipy.io import wavfile

    try:
        with warnings.catch_warnings(action="ignore", category=wavfile.WavFileWarning):  # for skipped metadata chunks
            rate, frames = wavfile.read(path)
        if not frames.size or rate <= 0:
            raise ValueError("it has no samples")
    except Exception as error:  # a corrupt file also raises from struct and numpy
        raise NnslimError(
            f"Cannot read {path} as WAV: {summarize_error(error)}. Save it as PCM, or remove it."
        ) from error
    waveform = frames.reshape(len(frames), -1).mean(axis=1, dtype=np.float32)
    if frames.dtype.kind != "f":
        waveform = waveform / 2 ** (8 * frames.itemsize - 1) - (frames.dtype.kind == "u")
    if target_rate and target_rate != rate:
        divisor = math.gcd(rate, target_rate)
        waveform = signal.resample_poly(waveform, target_rate // divisor, rate // divisor)
    return waveform.astype(np.float32), target_rate or rate
