"""Read directories of images or WAV files, with labels from subdirectory names or a metadata table."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from nnslim.data.file_formats import list_files
from nnslim.data.images import IMAGE_SUFFIXES
from nnslim.data.input_mapping import LABEL_NAMES, ColumnSelection, attach_target
from nnslim.data.lazy_samples import build_lazy_samples
from nnslim.data.preprocessing import AUDIO_SUFFIX
from nnslim.data.reader_config import ReaderConfig
from nnslim.data.readers import decoder_inputs, yolo
from nnslim.data.samples import SampleSet
from nnslim.errors import NnslimError, UsageError, format_names
from nnslim.utils.progress import log_info

if TYPE_CHECKING:
    from nnslim.data.tabular.tables import Table

MEDIA_SUFFIXES = (*IMAGE_SUFFIXES, AUDIO_SUFFIX)
SPLIT_NAMES = {"train", "val", "valid", "validation", "test"}
FILE_NAME_COLUMN = "file_name"
METADATA_FILES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
DEFAULT_TARGET_COLUMNS = (*LABEL_NAMES, "text", "transcription", "transcript", "sentence")


def read_media_directory(directory: Path, config: ReaderConfig) -> SampleSet:
    """Read the files that the metadata table of `directory` lists, or else all media files below it."""
    if metadata_path := next((directory / name for name in METADATA_FILES if (directory / name).is_file()), None):
        from nnslim.data.tabular.tables import Table

        return read_media_metadata(Table(metadata_path), config)
    all_files = list_files(directory)
    if subsets := [Path(file).parent for file in all_files if Path(file).name in METADATA_FILES]:
        raise UsageError(
            f"{directory} contains separate datasets ({format_names(subsets)}). "
            f"Name one, such as {directory / subsets[0]}."
        )
    files = [file for file in all_files if file.lower().endswith(MEDIA_SUFFIXES)]
    if not files:
        raise UsageError(f"{directory} has no images and no WAV files. Name a file, or a directory that has some.")
    if yolo.has_box_labels(directory, files) and not _has_class_directories(directory, files):
        return yolo.read_yolo_split(yolo.YoloSplit(directory=directory, files=files), config)
    if skipped := [file for file in all_files if not file.lower().endswith(MEDIA_SUFFIXES)]:
        log_info(f"Skipping the files in {directory} that are neither images nor WAV: {format_names(skipped, 3)}.")
    labels = None if config.selection.drop or config.has_decoder else _infer_directory_labels(directory, files)
    if labels is None and config.selection.target:
        raise UsageError(
            f"{directory} has no labels. Add a metadata.csv with {FILE_NAME_COLUMN}, or leave out --target."
        )
    samples = build_lazy_samples(directory, files, config)
    if labels is None:
        return samples
    log_info(f"The labels are the names of the subdirectories: {format_names(np.unique(labels), 5)}.")
    return replace(
        samples,
        target=labels[:, None],
        is_target_inferred=not config.selection.target,
        describe_location=lambda index: f"The directory of {directory / files[index]}",
    )


def is_media_metadata(table: "Table") -> bool:
    """Return whether `table` has a `file_name` column whose first cell names a media file."""
    column = table.find_column(FILE_NAME_COLUMN)
    return column is not None and str(table.columns[column][0]).lower().endswith(MEDIA_SUFFIXES)


def read_media_metadata(table: "Table", config: ReaderConfig) -> SampleSet:
    """Read the files in the `file_name` column of `table`, with labels or references from its other columns."""
    file_column = table.require_column(FILE_NAME_COLUMN)
    directory = table.directory
    files = [file.replace("\\", "/") for file in table.read_strings(file_column)]
    is_missing = [not os.path.isfile(directory / file) for file in files]
    if any(is_missing):
        problem = f"is not a file in {directory}. Fix the name or remove the row"
        raise table.create_cell_error(file_column, is_missing, problem)
    samples = build_lazy_samples(directory, files, config)
    targets = _select_target_columns(table, file_column, config.selection)
    if not targets or (table.is_nested(targets[0]) and not config.selection.target):
        log_info(f"No column of {table.name} is used as the label; --target names one.")
        return samples
    if not config.has_decoder and _is_free_text(table, targets[0]):
        log_info(f"The model has no decoder to read {targets[0]} of {table.name}, so it is compared with the original.")
        return samples
    log_info(f"The labels are {format_names(targets)} of {table.name}.")
    if config.has_decoder:
        return decoder_inputs.add_reference_decoder_inputs(samples, table.read_strings(targets[0]), config)
    samples = attach_target(samples, table, ColumnSelection(targets))
    return replace(samples, is_target_inferred=not config.selection.target)


def _select_target_columns(table: "Table", file_column: str, selection: ColumnSelection) -> list[str]:
    """Return `selection.target`, else the first column with a default target name, else the only other column."""
    remaining_columns = ColumnSelection(drop=selection.drop).select_input_columns(table)
    candidates = [column for column in remaining_columns if column != file_column]
    if selection.target:
        return [table.require_column(column) for column in selection.target]
    for column in map(table.find_column, DEFAULT_TARGET_COLUMNS):
        if column and column in candidates:
            return [column]
    return candidates if len(candidates) == 1 else []


def _is_free_text(table: "Table", column: str) -> bool:
    """Return whether `column` holds transcripts or captions, which unlike class names are long and mostly unique."""
    if not table.is_text(column):
        return False
    cells = table.read_strings(column, allow_missing=True)
    return len(set(cells)) > 0.9 * len(cells) and bool(np.mean([len(cell.split()) for cell in cells]) > 4)


def _has_class_directories(directory: Path, files: Sequence[str]) -> bool:
    """Return whether `files` are in several directories with any label files beside them, as in ImageNet's layout."""
    first_path = Path(os.path.abspath(directory / files[0]))
    directory_names = {Path(file).parent.name for file in files}
    return yolo.get_label_path(first_path).parent == first_path.parent and len(directory_names - SPLIT_NAMES) > 1


def _infer_directory_labels(directory: Path, files: Sequence[str]) -> np.ndarray | None:
    """Return each file's directory name at the deepest level where the names differ, or None if there is none."""
    parents = [file.split("/")[:-1] for file in files]
    if len(set(map(len, parents))) > 1:
        shallowest_file = min(files, key=lambda file: file.count("/"))
        raise NnslimError(
            f"{directory / shallowest_file} is not in a subdirectory as the other files are, so it has no label. "
            "Move it, or pass --drop label to use no labels."
        )
    for names in reversed(list(zip(*parents, strict=True))):
        if len(set(names)) > 1:
            return np.array(names).astype(np.int64) if all(map(str.isdecimal, names)) else np.array(names)
    return None
