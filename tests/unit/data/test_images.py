"""Decoding of pixel formats."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from nnslim import NnslimError
from nnslim.data.images import ImageReader, read_image_size

GRAY = np.tile(np.arange(0, 256, 17, dtype=np.uint8), (4, 1))
BLACK, WHITE = np.zeros_like(GRAY), np.full_like(GRAY, 255)


def read_gray_levels(*names):
    reader = ImageReader([Path(name) for name in names])
    return [np.asarray(reader.read_image(Path(name)).convert("L"), int) for name in names]


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("16-bit.png", GRAY.astype(np.uint16) * 257),
        ("16-bit.tif", (GRAY.astype(np.uint16) * 257).astype(">u2")),
        ("8-bit-values.png", GRAY.astype(np.uint16)),
        ("32-bit.tif", GRAY.astype(np.int32) * 257),
        ("unit-range.tif", GRAY / np.float32(255)),
        ("byte-range.tif", GRAY.astype(np.float32)),
        ("black-ink.png", np.dstack([BLACK, BLACK, BLACK, 255 - GRAY])),
        ("white-ink.png", np.dstack([WHITE, WHITE, WHITE, GRAY])),
        ("gray-alpha.png", np.dstack([BLACK, 255 - GRAY])),
        ("opaque.png", np.dstack([GRAY, GRAY, GRAY, WHITE])),
    ],
)
def test_pixel_formats_give_same_gray_levels(name, pixels):
    Image.fromarray(pixels).save(name)
    np.testing.assert_array_equal(read_gray_levels(name)[0], GRAY)


@pytest.mark.parametrize("max_value", [1023, 4095, 65535])
def test_pgm_is_scaled_by_its_declared_maximum(max_value):
    pixels = np.rint(GRAY / 255 * max_value).astype(">u2")
    Path("image.pgm").write_bytes(f"P5 16 4 {max_value}\n".encode() + pixels.tobytes())
    np.testing.assert_array_equal(read_gray_levels("image.pgm")[0], GRAY)


def test_transparent_palette_entry_becomes_white():
    Image.fromarray(GRAY).convert("P").save("image.png", transparency=0)
    np.testing.assert_array_equal(read_gray_levels("image.png")[0], np.where(GRAY == 0, 255, GRAY))


def test_dark_image_uses_the_white_level_of_its_dataset():
    Image.fromarray(GRAY / np.float32(255)).save("dark.tif")
    Image.fromarray(GRAY.astype(np.float32)).save("bright.tif")
    assert [levels.max() for levels in read_gray_levels("dark.tif", "bright.tif")] == [1, 255]


@pytest.mark.parametrize("value", [-1000, np.nan, 1e9])
def test_pixel_values_outside_every_convention_raise(value):
    Image.fromarray(np.float32([[value, 1]])).save("image.tif")
    with pytest.raises(NnslimError, match=r"image\.tif has pixel values from"):
        read_gray_levels("image.tif")


@pytest.mark.parametrize("name", ["rotated.jpg", "rotated.tif"])
def test_exif_orientation_is_applied(name):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (4, 2)).save(name, exif=exif)
    assert read_gray_levels(name)[0].shape[::-1] == read_image_size(Path(name)) == (2, 4)
