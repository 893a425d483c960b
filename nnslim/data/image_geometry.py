"""Infer where a preprocessor places an image in the model's input, by passing it marker images."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageOps

from nnslim.data.preprocessing import Preprocessor
from nnslim.utils.progress import track_progress

# x1, y1, x2, y2 from the image's center, in units of its shorter side, so that a center crop keeps the marker.
FITTING_MARKER = (-0.3, -0.3, 0.3, 0.3)
VERIFICATION_MARKER = (-0.3, -0.05, 0.1, 0.2)  # asymmetric, so that a flip or a transposition moves it
VERIFIED_SIZE_COUNT = 3
MAX_ERROR_PIXELS = 2.0
MAX_CHANNELS = 4


@dataclass(frozen=True)
class ImagePlacement:
    """The affine map from an image to the model's input."""

    extent: np.ndarray  # x1, y1, x2, y2 of the whole image, in input pixels
    input_size: tuple[int, int]  # width and height

    def map_boxes(self, boxes: np.ndarray) -> np.ndarray:
        """Convert x1, y1, x2, y2 from fractions of the image to input pixels, clipped to the input."""
        origin = np.tile(self.extent[:2], 2)
        return (origin + boxes * (np.tile(self.extent[2:], 2) - origin)).clip(0, np.tile(self.input_size, 2))


def find_placements(
    preprocessor: Preprocessor, image_sizes: list[tuple[int, int]]
) -> dict[tuple[int, int], ImagePlacement] | None:
    """Return the placement for each of `image_sizes`, or None if `preprocessor` does not just scale, pad and crop."""
    placements = {}
    for size in track_progress(dict.fromkeys(image_sizes), "Mapping boxes to the input"):
        if transform := preprocessor.ultralytics_transform:
            placements[size] = ImagePlacement(np.array(transform.locate_image(size), float), transform.input_size)
        elif placement := _fit_placement(preprocessor, size, should_verify=len(placements) < VERIFIED_SIZE_COUNT):
            placements[size] = placement
        else:
            return None
    return placements


def _fit_placement(preprocessor: Preprocessor, size: tuple[int, int], should_verify: bool) -> ImagePlacement | None:
    marker, response = _compute_marker_response(preprocessor, size, FITTING_MARKER)
    if (edges := _locate_marker(response)) is None:
        return None
    scale = (edges[2:] - edges[:2]) / (marker[2:] - marker[:2])
    origin = edges[:2] - scale * marker[:2]
    placement = ImagePlacement(np.concatenate([origin, origin + scale]), (response.shape[1], response.shape[0]))
    if should_verify:
        marker, response = _compute_marker_response(preprocessor, size, VERIFICATION_MARKER)
        edges = _locate_marker(response)
        if edges is None or np.abs(placement.map_boxes(marker) - edges).max() > MAX_ERROR_PIXELS:
            return None
    return placement


def _compute_marker_response(
    preprocessor: Preprocessor, size: tuple[int, int], relative_box: tuple[float, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the marker in fractions of the image, and a matrix of input pixels that is positive only inside it.

    The matrix is the difference between a white marker on black and its inverse, in which padding and any
    normalization offset cancel.
    """
    sides = np.tile(size, 2)
    box = np.rint(sides / 2 + min(size) * np.array(relative_box)).astype(int)
    image = Image.new("RGB", size)
    image.paste("white", tuple(box.tolist()))
    positive, negative = (
        max(preprocessor.convert(marker_image, "a marker image").values(), key=np.size).astype(np.float32)
        for marker_image in (image, ImageOps.invert(image))
    )
    difference = np.squeeze(positive - negative) if positive.shape == negative.shape else np.zeros(0)
    if difference.ndim == 3:
        difference = difference.sum(axis=0 if len(difference) <= MAX_CHANNELS else -1)
    return box / sides, difference


def _locate_marker(response: np.ndarray) -> np.ndarray | None:
    """Return x1, y1, x2, y2 of the positive rectangle in `response`, or None unless it lies wholly inside."""
    if response.ndim != 2 or not (is_inside := response > 0).any():
        return None
    columns = np.flatnonzero(is_inside.any(axis=0))
    rows = np.flatnonzero(is_inside.any(axis=1))
    horizontal = _find_zero_crossings(response[rows[len(rows) // 2]])
    vertical = _find_zero_crossings(response[:, columns[len(columns) // 2]])
    return np.column_stack([horizontal, vertical]).ravel() if len(horizontal) == len(vertical) == 2 else None


def _find_zero_crossings(profile: np.ndarray) -> np.ndarray:
    """Return the interpolated positions where `profile` changes sign. Pixel i is centered at i + 0.5."""
    indices = np.flatnonzero(np.diff(profile > 0))
    return indices + 0.5 + profile[indices] / (profile[indices] - profile[indices + 1])
