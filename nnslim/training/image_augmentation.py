"""Mixup, CutMix, shifts and flips of a batch of images, computed on the device that holds the batch."""

from dataclasses import dataclass

import numpy as np
import torch

from nnslim.utils.tensors import to_torch

MAX_MIXUP_WEIGHT = 0.4  # the weight of the partner sample
MAX_SHIFT_FRACTION = 1 / 8  # of the image height or width


@dataclass(frozen=True, kw_only=True)
class ImageAugmentation:
    """Random values are drawn on the host and applied on the device, so every device sees the same images."""

    spatial_axes: tuple[int, int]  # height and width, counting the batch axis
    allow_flip: bool
    use_cutmix: bool = False  # for the images that mixup leaves unchanged

    def __call__(self, batch: np.ndarray, partners: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        parameters = to_torch(self.draw_parameters(len(batch), rng))
        return self.transform_images(to_torch(batch), to_torch(partners), parameters).numpy()

    def draw_parameters(self, image_count: int, rng: np.random.Generator) -> np.ndarray:
        """Return, for each image: the mixup weight, two shifts, the flip flag, and the CutMix box's size and origin.

        Shifts and the box are fractions of the height and the width.
        """
        parameters = np.zeros((image_count, 7), np.float32)
        parameters[:, 0] = MAX_MIXUP_WEIGHT * rng.random(image_count) * rng.integers(2, size=image_count)
        parameters[:, 1:3] = MAX_SHIFT_FRACTION * rng.uniform(-1, 1, (image_count, 2))
        if self.allow_flip:
            parameters[:, 3] = rng.integers(2, size=image_count)
        if self.use_cutmix:
            parameters[:, 4] = np.sqrt(0.5 * rng.random(image_count)) * (parameters[:, 0] == 0)
            parameters[:, 5:] = rng.random((image_count, 2)) * (1 - parameters[:, 4:5])
        return parameters

    def transform_images(self, images: torch.Tensor, partners: torch.Tensor, parameters: torch.Tensor) -> torch.Tensor:
        """Mix `partners` into `images`, then shift with edge padding and flip. The dtype is unchanged."""
        columns = parameters.T.reshape(-1, len(images), *[1] * (images.ndim - 1))
        weights, shifts, is_flipped, box_size, box_origins = (
            columns[0],
            columns[1:3],
            columns[3],
            columns[4],
            columns[5:],
        )
        positions = [_create_positions(images, axis) for axis in self.spatial_axes]
        if self.use_cutmix:
            rows, cols = (
                position / position.numel() - origin for position, origin in zip(positions, box_origins, strict=True)
            )
            is_in_box = ((rows >= 0) & (rows < box_size)) & ((cols >= 0) & (cols < box_size))
            weights = torch.where(is_in_box, 1.0, weights)
        mixed = images.float()
        mixed = mixed + weights * (partners.float() - mixed)
        for axis, position, shift in zip(self.spatial_axes, positions, shifts, strict=True):
            size = images.shape[axis]
            if axis == self.spatial_axes[1]:
                position = torch.where(is_flipped > 0, size - 1 - position, position)
            sources = (position + (size * shift).round().long()).clamp(0, size - 1)
            mixed = mixed.gather(axis, sources.expand_as(mixed))
        return (mixed if images.is_floating_point() else mixed.round()).to(images.dtype)


def _create_positions(images: torch.Tensor, axis: int) -> torch.Tensor:
    """Return the indices along `axis`, in a shape that broadcasts against `images`."""
    return torch.arange(images.shape[axis], device=images.device).view(-1, *[1] * (images.ndim - 1 - axis))
