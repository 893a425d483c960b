"""Prepare images as Ultralytics does, for a model that carries its metadata."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import yaml
from PIL import Image

from nnslim.data.reader_config import ReaderConfig
from nnslim.data.sample_cache import SampleInputs

DEFAULT_IMAGE_SIZE = 640
PADDING_LEVEL = 114
Size = tuple[int, int]  # width and height


def has_ultralytics_metadata(metadata: Mapping[str, str]) -> bool:
    """Return whether the model has the metadata keys that Ultralytics' YOLOv5 and later exporters write."""
    return {"stride", "names"} <= metadata.keys()


def read_class_names(metadata: Mapping[str, str]) -> dict[int, str]:
    """Return the model's class names by index; empty if its metadata has none."""
    try:
        return parse_class_names(yaml.safe_load(metadata.get("names", "")))
    except yaml.YAMLError:
        return {}


def parse_class_names(names: object) -> dict[int, str]:
    """Convert a `names` entry, which is a list or a mapping from indices."""
    items = names.items() if isinstance(names, dict) else enumerate(names if isinstance(names, list) else ())
    return {int(index): str(name) for index, name in items if str(index).isdecimal()}


@dataclass(frozen=True, kw_only=True)
class UltralyticsTransform:
    """Resizes an image to `input_size`, centers it, and scales its pixels to the range 0 to 1."""

    input_size: Size
    resize_mode: Literal["letterbox", "stretch", "crop"]
    is_grayscale: bool = False
    is_channels_last: bool = False

    @classmethod
    def from_config(cls, config: ReaderConfig) -> Self:
        """Take each size from the model's input, else from its `imgsz` metadata, else Ultralytics' default."""
        metadata = config.metadata
        shape = config.specs[0].sample_shape or ()
        shape = shape if len(shape) == 3 else ("", "", "")
        is_channels_last = shape[2] in (1, 3)
        channels, height, width = (shape[2], *shape[:2]) if is_channels_last else shape
        stored_sizes = [int(size) for size in re.findall(r"\d+", metadata.get("imgsz", ""))] or [DEFAULT_IMAGE_SIZE]
        is_rt_detr = "RTDETR" in (metadata.get("head") or metadata.get("description", "")).upper().replace("-", "")
        return cls(
            input_size=(
                width if isinstance(width, int) else stored_sizes[-1],
                height if isinstance(height, int) else stored_sizes[0],
            ),
            resize_mode="crop" if metadata.get("task") == "classify" else "stretch" if is_rt_detr else "letterbox",
            is_grayscale=channels == 1 or metadata.get("channels") == "1",
            is_channels_last=is_channels_last,
        )

    def locate_image(self, image_size: Size) -> tuple[int, int, int, int]:
        """Return x1, y1, x2 and y2 of a whole image of `image_size`, in input pixels."""
        ratios = [input_side / side for input_side, side in zip(self.input_size, image_size, strict=True)]
        is_square = self.input_size[0] == self.input_size[1]
        if self.resize_mode == "letterbox":
            width, height = (max(round(side * min(ratios)), 1) for side in image_size)
        elif self.resize_mode == "crop" and is_square:
            width, height = (side * self.input_size[0] // min(image_size) for side in image_size)
        else:
            width, height = self.input_size
        left = (self.input_size[0] - width) // 2
        top = (self.input_size[1] - height) // 2
        return left, top, left + width, top + height

    def convert_image(self, image: Image.Image, source: object = None) -> SampleInputs:
        """Return the model's input for an RGB `image`."""
        left, top, right, bottom = self.locate_image(image.size)
        size = (right - left, bottom - top)
        if self.resize_mode != "crop" and (size[0] < image.width or size[1] < image.height):
            # Detectors are trained on OpenCV's bilinear resizing, which does not antialias as `Image.resize` does.
            matrix = (image.width / size[0], 0, 0, 0, image.height / size[1], 0)
            resized = image.transform(size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)
        else:
            resized = image.resize(size, Image.Resampling.BILINEAR)
        padded_image = Image.new("RGB", self.input_size, (PADDING_LEVEL,) * 3)
        padded_image.paste(resized, (left, top))
        pixels = np.atleast_3d(np.asarray(padded_image.convert("L") if self.is_grayscale else padded_image))
        pixels = pixels if self.is_channels_last else pixels.transpose(2, 0, 1)
        return {"x": pixels.astype(np.float32, order="C") / 255}
