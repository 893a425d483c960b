"""Load `--data` and `--val` and map them to a model's inputs."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnslim.config.options import DataOptions
from nnslim.data.input_mapping import ColumnSelection
from nnslim.data.loading import load_samples
from nnslim.data.readers import text, yolo
from nnslim.data.samples import SampleSet
from nnslim.formats.base import ModelHandler
from nnslim.formats.inputs import InputSpec


@dataclass(frozen=True)
class Dataset:
    """The samples of `--data` and `--val`, before splitting."""

    data: SampleSet | None
    val: SampleSet | None

    @property
    def sample_sets(self) -> list[SampleSet]:
        return [samples for samples in (self.data, self.val) if samples is not None]

    @property
    def example_samples(self) -> SampleSet | None:
        """Samples for tracing and timing, starting at the median length."""
        return self.sample_sets[0].rotate_to_median_length() if self.sample_sets else None


def load_dataset(handler: ModelHandler, specs: Sequence[InputSpec], options: DataOptions, will_split: bool) -> Dataset:
    """Load `options.data` and `options.val`. `will_split` says whether the caller needs a validation set."""

    @functools.cache
    def load_tokenizer() -> Any:
        return text.load_tokenizer(options.tokenizer or _find_tokenizer_directory(handler.files))

    load = functools.partial(
        load_samples, specs=specs, tokenizer=load_tokenizer, handler=handler, preprocess=options.preprocess
    )
    selection = ColumnSelection(options.target, options.features, options.drop)
    data_source, val_source = _resolve_sources(options)
    data = None
    if data_source is not None:
        data = load(data_source, selection=selection, will_split=will_split and val_source is None)
    if data and data.columns:
        selection = ColumnSelection(options.target, data.columns)
    val = None if val_source is None else load(val_source, selection=selection, will_split=False)
    return Dataset(data, val and val.sort_by_length())  # sorting minimizes the padding of each batch


def _resolve_sources(options: DataOptions) -> tuple[object, object]:
    """Return the sources of `--data` and `--val`. A dataset YAML as `--data` also provides a default for `--val`."""
    data, val = options.data, options.val
    if yolo.is_dataset_yaml(val):
        train_split, val_split = yolo.read_dataset_yaml(Path(val))
        val = val_split or train_split
    if yolo.is_dataset_yaml(data):
        data, val_split = yolo.read_dataset_yaml(Path(data))
        val = val_split if val is None else val
    return data, val


def _find_tokenizer_directory(model_files: Sequence[Path]) -> Path | None:
    """Return the model's directory or its parent, whichever first contains a tokenizer."""
    directories = [directory for file in model_files[:1] for directory in list(file.absolute().parents)[:2]]
    for directory in directories:
        if (directory / "tokenizer.json").is_file() or (directory / "tokenizer_config.json").is_file():
            return directory
    return None
