"""Dispatch a data source (path, hook or Python object) to the reader for its format."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nnslim.data.batch_spooling import read_batches
from nnslim.data.column_splitting import split_columns
from nnslim.data.file_formats import get_format_suffix
from nnslim.data.input_mapping import ColumnSelection, build_target, map_arrays_to_inputs, map_table_to_inputs
from nnslim.data.iterables import as_array
from nnslim.data.padding import has_token_input
from nnslim.data.reader_config import ReaderConfig
from nnslim.data.readers import decoder_inputs, media, text, yolo
from nnslim.data.readers.decoder_inputs import DECODER_ATTENTION_MASK, DECODER_INPUT_IDS
from nnslim.data.samples import IGNORE_INDEX, SampleSet
from nnslim.errors import NnslimError, UsageError, summarize_error
from nnslim.formats.base import ModelHandler
from nnslim.formats.inputs import InputSpec
from nnslim.utils.hooks import is_hook, load_hook, wrap_user_errors
from nnslim.utils.limits import check_archive_size


def load_samples(
    data: object,
    specs: Sequence[InputSpec],
    selection: ColumnSelection,
    tokenizer: Callable[[], Any] = lambda: None,
    handler: ModelHandler | None = None,
    preprocess: object = None,
    will_split: bool = True,
) -> SampleSet:
    """Read `data` and map it to the inputs in `specs`.

    `tokenizer` loads the tokenizer on first use. With `will_split`, some samples will be held out, so even a short
    text is divided into several samples.
    """
    config = ReaderConfig(
        specs=specs, selection=selection, load_tokenizer=tokenizer, handler=handler, preprocess=preprocess
    )
    samples = _read_source(data, config, will_split)
    if preprocess is not None and not samples.is_lazy:
        raise UsageError("--preprocess applies to images and audio, but the data has neither. Omit it.")
    if config.has_decoder and DECODER_INPUT_IDS not in samples.inputs:
        return decoder_inputs.add_generated_decoder_inputs(samples, config)
    return samples


def _read_source(data: object, config: ReaderConfig, will_split: bool) -> SampleSet:
    if isinstance(data, yolo.YoloSplit):
        return yolo.read_yolo_split(data, config)
    if is_hook(data) or not isinstance(data, str | os.PathLike):
        source_name = data if isinstance(data, str) else "the data"
        with wrap_user_errors(f"Reading {source_name}"):
            return _read_object(load_hook(data) if isinstance(data, str) else data, config, source_name)
    path = Path(data)
    if path.is_dir():
        return media.read_media_directory(path, config)
    if not path.is_file():
        raise UsageError(f"{path} is not a file or directory. Check the data's path.")
    suffix = path.suffix.lower()
    if suffix in media.MEDIA_SUFFIXES:
        raise UsageError(f"{path} is a single image or audio clip. Pass the directory that contains the files.")
    if suffix in (".npz", ".npy"):
        return _convert_arrays(_read_numpy_file(path), config, str(path))
    if get_format_suffix(path) == ".txt" and has_token_input(config.specs):
        return text.read_text_file(path, config, will_split)
    return _read_table(path, config)


def _read_object(data: Any, config: ReaderConfig, source_name: str) -> SampleSet:
    """Read a data frame, a data frame and its target, batches, or a function that returns one of these."""
    if callable(data) and not isinstance(data, Iterable):
        data = data()
    if _is_data_frame(data):
        return _read_table(data, config)
    is_frame_with_target = isinstance(data, tuple) and len(data) == 2 and _is_data_frame(data[0])
    if is_frame_with_target and not _is_second_input(data[1], config):
        samples = _read_table(data[0], replace(config, selection=replace(config.selection, target=())))
        target = build_target([as_array(data[1])], source_name)
        if len(target) != len(samples):
            raise NnslimError(
                f"The DataFrame has {len(samples)} rows, but its target has {len(target)}. Pass one for each row."
            )
        return replace(samples, target=target)
    return read_batches(data, config, lambda arrays: _convert_arrays(arrays, config, source_name))


def _is_data_frame(data: object) -> bool:
    """Return whether `data` is a pandas, polars or Arrow table."""
    return hasattr(data, "columns") and (hasattr(data, "__arrow_c_stream__") or hasattr(data, "__dataframe__"))


def _is_second_input(value: object, config: ReaderConfig) -> bool:
    return len(getattr(value, "shape", ())) > 1 and sum(not spec.optional for spec in config.specs) == 2


def _read_table(source: Any, config: ReaderConfig) -> SampleSet:
    """Read a table file or a data frame."""
    from nnslim.data.readers import text_tables
    from nnslim.data.tabular.tables import Table

    table = Table(source, config.selection.names)
    if not has_token_input(config.specs) and media.is_media_metadata(table):
        return media.read_media_metadata(table, config)
    if has_token_input(config.specs) and (samples := text_tables.read_text_table(table, config)):
        return samples
    input_columns = config.selection.select_input_columns(table)
    if any(map(table.is_nested, input_columns)):
        target_columns = map(table.require_column, config.selection.target)
        arrays = {name: table.read_array(name) for name in [*input_columns, *target_columns]}
        return _convert_arrays(arrays, replace(config, selection=ColumnSelection(config.selection.target)), table.name)
    return map_table_to_inputs(table, config.encoder_specs, config.selection, column_split=split_columns(table, config))


def _convert_arrays(arrays: Mapping[str, np.ndarray], config: ReaderConfig, source_name: str) -> SampleSet:
    """Map `arrays` to inputs, and detect decoder references and per-token tags."""
    if config.has_decoder and DECODER_INPUT_IDS in arrays:
        arrays = {DECODER_ATTENTION_MASK: np.ones_like(arrays[DECODER_INPUT_IDS]), **arrays}
        samples = map_arrays_to_inputs(arrays, config.specs, selection=config.selection, source_name=source_name)
        inputs = dict(samples.inputs)
        if samples.target is not None and samples.target.shape == inputs[DECODER_INPUT_IDS].shape:
            # A collator pads the decoder inputs without a mask, and marks that padding only in the labels.
            is_before_padding = np.logical_or.accumulate(samples.target[:, ::-1] != IGNORE_INDEX, axis=1)[:, ::-1]
            inputs[DECODER_ATTENTION_MASK] = inputs[DECODER_ATTENTION_MASK] * is_before_padding
        return replace(samples, inputs=inputs, target=None, label_kind="text")
    specs = _resolve_input_specs(arrays, config, source_name)
    samples = map_arrays_to_inputs(arrays, specs, selection=config.selection, source_name=source_name)
    target = samples.target
    if target is None or target.dtype.kind != "i":
        return samples
    if config.has_decoder:
        return decoder_inputs.add_label_decoder_inputs(samples, config)
    has_tag_shape = any(array.shape[:2] == target.shape for array in samples.inputs.values()) and target.shape[1] > 1
    if has_tag_shape and IGNORE_INDEX in target:
        return replace(samples, label_kind="tags")
    return samples


def _resolve_input_specs(
    arrays: Mapping[str, np.ndarray], config: ReaderConfig, source_name: str
) -> Sequence[InputSpec]:
    """Return the input specs. A module whose only argument is a dict takes its input names from `arrays`."""
    specs = config.encoder_specs
    required_specs = [spec for spec in specs if not spec.optional]
    if len(required_specs) == 1 and required_specs[0].shape is None and required_specs[0].dtype is None:
        keys, _ = config.selection.select_array_keys(arrays, specs, source_name)
        input_names = {"x", *(spec.name.casefold() for spec in specs)}
        has_input_key = any(key.casefold() in input_names for key in keys)
        if (
            len(keys) > 1
            and not has_input_key
            and getattr(config.handler, "set_dict_input_keys", lambda _: False)(keys)
        ):
            return config.handler.inputs if config.handler else specs
    return specs


def _read_numpy_file(path: Path) -> dict[str, np.ndarray]:
    try:
        contents = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(contents, np.ndarray):
            return {"x": contents}
        with contents:
            check_archive_size(contents.zip, path)
            return {key: np.asarray(contents[key]) for key in contents.files}
    except NnslimError:
        raise
    except Exception as error:  # zipfile, each decompressor and the header parser raise different types
        cause = "it is corrupt or holds Python objects" if "pickle" in str(error) else summarize_error(error)
        raise NnslimError(f"Cannot read {path}: {cause}. Save plain arrays with numpy.savez.") from error
