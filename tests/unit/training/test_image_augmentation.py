"""Image augmentation against shifts, flips and mixes that are computed by hand."""

import numpy as np
import pytest
import torch

from nnslim.training.image_augmentation import ImageAugmentation


@pytest.mark.parametrize("channel_axis", [1, 3])
def test_parameters_select_shift_flip_mixup_and_cutmix(channel_axis):
    images = np.random.default_rng(0).integers(100, size=(4, 3, 8, 16)).astype(np.uint8)
    parameters = torch.zeros(4, 7)
    parameters[0, 1:3] = torch.tensor([1 / 8, -1 / 8])
    parameters[1, 3] = 1
    parameters[2, 0] = 0.25
    parameters[3, 4:] = torch.tensor([0.5, 0.25, 0.5])
    expected = images.copy()
    expected[0] = np.pad(images[0], [(0, 0), (0, 1), (2, 0)], "edge")[:, 1:, :-2]
    expected[1] = images[1, :, :, ::-1]
    expected[2] = np.round(0.75 * images[2] + 50)
    expected[3, :, 2:6, 8:] = 200

    spatial_axes = (2, 3) if channel_axis == 1 else (1, 2)
    augmentation = ImageAugmentation(spatial_axes=spatial_axes, allow_flip=True, use_cutmix=True)
    batch = torch.from_numpy(images).movedim(1, channel_axis)
    actual = augmentation.transform_images(batch, torch.full_like(batch, 200), parameters)
    np.testing.assert_array_equal(actual.movedim(channel_axis, 1), expected)
