"""Detect whether a network's first layer reads an image, and in which layout."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from nnslim.formats.base import ModelGraph
from nnslim.graph.dependency_graph import Layer
from nnslim.synthetic.images import ImageSize

MIN_SIDE_LENGTH = 8
MAX_CHANNELS = 4
MAX_ASPECT_RATIO = 2.5
MIN_SPATIAL_CORRELATION = 0.03  # how much more the weights of adjacent pixels must correlate than those of distant ones


@dataclass(frozen=True)
class ImageLayout:
    """The size and axis order of the images that `layer` reads."""

    layer: Layer
    size: ImageSize
    channels_last: bool = False

    def flatten_images(self, images: np.ndarray) -> np.ndarray:
        """Flatten each of the channels-first `images` in the order that the layer reads."""
        return (np.moveaxis(images, 1, -1) if self.channels_last else images).reshape(len(images), -1)

    def reshape_to_images(self, rows: np.ndarray) -> np.ndarray:
        """Reshape flat `rows` to channels-first images: the inverse of `flatten_images`."""
        if self.channels_last:
            return np.moveaxis(rows.reshape(-1, *self.size[1:], self.size[0]), -1, 1)
        return rows.reshape(-1, *self.size)

    def extract_templates(self, network: ModelGraph) -> np.ndarray | None:
        """Return a fully connected layer's weights as images, blurred to remove the initialization noise."""
        if self.layer.window:
            return None
        weight = self.layer.read_matrix(network.read_tensor)[..., 0]
        return ndimage.gaussian_filter(self.reshape_to_images(weight), (0, 0, 1, 1))


def detect_image_layout(network: ModelGraph) -> ImageLayout | None:
    """Return the image layout of the first layer's input, or None if it does not look like an image."""
    if not network.structure.layers:
        return None
    layer = network.structure.layers[0]
    shape = network.structure.shapes[layer.input][1:]
    if layer.window and len(shape) == 3 and layer.input_axes in ((1,), (3,)):
        channels_last = layer.input_axes == (3,)
        size = (shape[2], shape[0], shape[1]) if channels_last else (shape[0], shape[1], shape[2])
        if size[0] <= MAX_CHANNELS and min(size[1:]) >= MIN_SIDE_LENGTH:
            return ImageLayout(layer, size, channels_last)
    elif layer.kind == "fc" and not layer.window and layer.shape[1:] == (math.prod(shape), 1):
        return _detect_flattened_layout(layer, layer.read_matrix(network.read_tensor)[..., 0])
    return None


def _detect_flattened_layout(layer: Layer, weight: np.ndarray) -> ImageLayout | None:
    """Find the layout in which adjacent pixels have correlated weights, as they do after training on images."""
    input_size = weight.shape[1]
    layouts = [
        ImageLayout(layer, (channels, input_size // (channels * width), width), channels_last)
        for channels, channels_last in ((1, False), (3, False), (3, True))
        for width in range(MIN_SIDE_LENGTH, input_size // (channels * MIN_SIDE_LENGTH) + 1)
        if input_size % (channels * width) == 0
        and 1 / MAX_ASPECT_RATIO <= input_size / (channels * width**2) <= MAX_ASPECT_RATIO
    ]

    def compute_spatial_correlation(layout: ImageLayout) -> float:
        images = layout.reshape_to_images(weight[:256])
        half_width = layout.size[2] // 2
        horizontal = np.mean(images[..., 1:] * images[..., :-1])
        vertical = np.mean(images[..., 1:, :] * images[..., :-1, :])
        distant = np.mean(images[..., half_width:] * images[..., :-half_width])
        weaker, stronger = np.sort([horizontal, vertical]) - distant
        is_smooth_in_both_axes = weaker > stronger / 3  # a spectrum is smooth along one axis only
        return float(weaker / (np.mean(images * images) + 1e-30)) if is_smooth_in_both_axes else 0

    best_layout = max(layouts, key=compute_spatial_correlation, default=None)
    return best_layout if best_layout and compute_spatial_correlation(best_layout) > MIN_SPATIAL_CORRELATION else None
