"""Read detection data in the YOLO format: a label file for each image, and optionally a dataset YAML."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from nnslim.data.file_formats import list_files, open_text
from nnslim.data.image_geometry import find_placements
from nnslim.data.images import IMAGE_SUFFIXES, read_image_size
from nnslim.data.lazy_samples import build_lazy_samples
from nnslim.data.preprocessing import create_preprocessor
from nnslim.data.reader_config import ReaderConfig
from nnslim.data.samples import PADDING_CLASS, SampleSet
from nnslim.data.ultralytics import parse_class_names, read_class_names
from nnslim.errors import NnslimError, UsageError, summarize_error
from nnslim.utils.progress import log_info

YAML_SUFFIXES = (".yaml", ".yml")
COORDINATE_TOLERANCE = 0.01  # beyond the range 0 to 1, as in Ultralytics


@dataclass(frozen=True, kw_only=True)
class YoloSplit:
    """The images of one split, and how to interpret their label files."""

    directory: Path
    files: Sequence[str]  # relative to `directory`, or absolute
    class_names: Mapping[int, str] = field(default_factory=dict)
    has_keypoints: bool = False


def is_dataset_yaml(source: object) -> bool:
    """Return whether `source` is the path of an existing YAML file."""
    return (
        isinstance(source, str | os.PathLike)
        and Path(source).suffix.lower() in YAML_SUFFIXES
        and os.path.isfile(source)
    )


def read_dataset_yaml(path: Path) -> tuple[YoloSplit, YoloSplit | None]:
    """Return the training split, and the validation split if it differs. A `download` script is never run."""
    try:
        settings = yaml.safe_load(open_text(path))
    except (yaml.YAMLError, ValueError, OSError) as error:
        raise NnslimError(f"Cannot read {path} as YAML: {summarize_error(error)}. Fix the file.") from error
    settings = settings if isinstance(settings, dict) else {}
    entries = [entry for entry in (settings.get("train"), settings.get("val") or settings.get("validation")) if entry]
    if not entries:
        raise UsageError(f'{path} is not a YOLO dataset file. Give it the keys "train" and "val".')
    splits = [
        YoloSplit(
            directory=path.parent,
            files=[
                file
                for item in (entry if isinstance(entry, list) else [entry])
                for file in _list_split_images(str(item), settings, path)
            ],
            class_names=parse_class_names(settings.get("names")),
            has_keypoints="kpt_shape" in settings,
        )
        for entry in entries
    ]
    return splits[0], None if splits[-1] == splits[0] else splits[-1]


def _list_split_images(entry: str, settings: Mapping[str, Any], yaml_path: Path) -> list[str]:
    """Return the absolute paths of the images in `entry`: a directory, an image, or a text file that lists images."""
    declared_root = Path(str(settings.get("path") or "."))
    roots = (yaml_path.parent / declared_root, declared_root, yaml_path.parent)
    # Roboflow writes "../train/images" for a directory beside the YAML file.
    candidates = [root / name for root in roots for name in (entry, entry.removeprefix("../"))]
    location = next((Path(os.path.abspath(path)) for path in candidates if os.path.exists(path)), None)
    if location is None:
        raise UsageError(f'{yaml_path} names {candidates[0]}, which does not exist. Fix its "path", "train" or "val".')
    if location.is_dir():
        paths = [location / file for file in list_files(location)]
    elif location.suffix.lower() == ".txt":
        lines = filter(None, map(str.strip, _read_lines(location)))
        paths = [
            Path(line).absolute() if not line.startswith("./") and os.path.exists(line) else location.parent / line
            for line in lines
        ]
    else:
        paths = [location]
    if not (files := [str(path) for path in paths if path.suffix.lower() in IMAGE_SUFFIXES]):
        raise UsageError(f"{location}, which {yaml_path} names, has no images. Add some, or remove the entry.")
    return files


def get_label_path(image_path: Path) -> Path:
    """Return `image_path` with the suffix .txt and with its last "images" directory, if any, replaced by "labels"."""
    parts = list(Path(os.path.abspath(image_path)).with_suffix(".txt").parts)
    if "images" in parts:
        parts[len(parts) - 1 - parts[::-1].index("images")] = "labels"
    return Path(*parts)


def has_box_labels(directory: Path, files: Sequence[str]) -> bool:
    """Return whether the first nonempty label file of the images in `files` starts with at least five numbers."""
    for file in files:
        label_path = get_label_path(directory / file)
        if not file.lower().endswith(IMAGE_SUFFIXES) or not os.path.isfile(label_path):
            continue
        if fields := label_path.read_text("utf-8-sig", errors="replace").split(maxsplit=5)[:5]:
            return len(_parse_numbers(fields)) == 5
    return False


def read_yolo_split(split: YoloSplit, config: ReaderConfig) -> SampleSet:
    """Return the images of `split`, with their boxes in input pixels as the target if they have label files."""
    preprocessor = create_preprocessor(config, is_audio=False)
    samples = build_lazy_samples(split.directory, split.files, config, preprocessor)
    if config.selection.drop:
        return samples
    image_paths = [split.directory / file for file in split.files]
    label_paths = [get_label_path(path) for path in image_paths]
    has_keypoints = split.has_keypoints or config.metadata.get("task") == "pose"
    labels_by_index = {
        index: labels
        for index, path in enumerate(label_paths)
        if os.path.isfile(path) and len(labels := _read_label_file(path, has_keypoints))
    }
    if not labels_by_index:
        return samples
    image_sizes = [read_image_size(image_paths[index]) for index in labels_by_index]
    placements = find_placements(preprocessor, image_sizes)
    if placements is None:
        log_info("The preprocessing does more than scale, pad and crop each image, so the box labels are not used.")
        return samples
    class_indices = _match_class_names(split.class_names, read_class_names(config.metadata))
    target = np.zeros((len(samples), max(map(len, labels_by_index.values())), 5), np.float32)
    target[..., 0] = PADDING_CLASS
    for (index, labels), size in zip(labels_by_index.items(), image_sizes, strict=True):
        boxes = placements[size].map_boxes(labels[:, 1:])
        classes = np.array([class_indices.get(int(label), label) for label in labels[:, 0]], float)
        is_visible = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
        target[index, : is_visible.sum()] = np.column_stack([classes, boxes])[is_visible]
    box_count = np.count_nonzero(target[..., 0] != PADDING_CLASS)
    log_info(f"The YOLO label files have {box_count:,} boxes in {len(labels_by_index):,} of {len(samples):,} images.")
    return replace(
        samples,
        target=target,
        label_kind="boxes",
        is_target_inferred=True,
        describe_location=lambda index: str(label_paths[index]),
    )


def _match_class_names(dataset_names: Mapping[int, str], model_names: Mapping[int, str]) -> dict[int, int]:
    """Map the dataset's class indices to the model's, if each dataset name occurs exactly once in the model."""
    index_by_name = {name.casefold(): index for index, name in model_names.items()}
    if len(index_by_name) < len(model_names) or not all(
        name.casefold() in index_by_name for name in dataset_names.values()
    ):
        return {}
    return {index: index_by_name[name.casefold()] for index, name in dataset_names.items()}


def _read_label_file(path: Path, has_keypoints: bool) -> np.ndarray:
    """Return the distinct rows of class, x1, y1, x2, y2, in fractions of the image. A polygon gives its bounds."""
    rows = []
    for line_number, line in enumerate(_read_lines(path), 1):
        if not line.strip():
            continue
        values = _parse_numbers(line.split())
        is_polygon = len(values) > 6 and len(values) % 2 == 1 and not has_keypoints
        coordinates = values[1:] if is_polygon else values[1:5]
        has_valid_class = len(values) >= 5 and values[0] >= 0 and values[0].is_integer()
        if not has_valid_class or not all(abs(value - 0.5) <= 0.5 + COORDINATE_TOLERANCE for value in coordinates):
            raise NnslimError(
                f'{path}, line {line_number}: "{line.strip()[:40]}" is not a YOLO label. '
                "Write the class index, then the box's center and size as fractions of the image."
            )
        if is_polygon:
            xs, ys = coordinates[::2], coordinates[1::2]
            rows.append((values[0], min(xs), min(ys), max(xs), max(ys)))
        else:
            x, y, width, height = coordinates
            rows.append((values[0], x - width / 2, y - height / 2, x + width / 2, y + height / 2))
    return np.array(list(dict.fromkeys(rows))).reshape(-1, 5)


def _parse_numbers(fields: Sequence[str]) -> list[float]:
    """Return `fields` as numbers, or an empty list if one is not a number."""
    try:
        return [float(text) for text in fields]
    except ValueError:
        return []


def _read_lines(path: Path) -> list[str]:
    try:
        return path.read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise NnslimError(f"Cannot read {path}: {summarize_error(error)}. Fix or remove the file.") from error
