"""Decode image files of any pixel format to upright 8-bit RGB."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from nnslim.errors import NnslimError, summarize_error
from nnslim.utils.progress import log_info

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".jp2", ".png", ".bmp", ".gif", ".webp", ".avif", ".tif", ".tiff"),
    *(".pbm", ".pgm", ".ppm", ".pnm", ".pfm"),
)
WHITE_LEVELS = {"I": (255, 65535), "F": (1, 255, 65535)}  # the conventions for integer and floating-point pixels
RANGE_TOLERANCE = 0.1  # resampling overshoots black and white by up to this fraction of the white level
MAX_RANGE_FILES = 64  # the files from which a white level is inferred
MIN_LIGHT_LEVEL = 224  # content with no darker gray level would vanish on a white background
TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)


class ImageReader:
    """Reads the images of one dataset.

    Pillow's `convert` clips pixels of more than 8 bits at 255, so they are scaled here. All files share one white
    level, so that a dark image stays dark.
    """

    def __init__(self, paths: Sequence[Path]) -> None:
        self._range_paths = paths[:: -(-len(paths) // MAX_RANGE_FILES)]
        self._white_levels: dict[str, int] = {}

    def read_image(self, path: Path) -> Image.Image:
        """Return the image at `path` in RGB mode, with its EXIF orientation applied."""
        with _open_image(path) as file:
            image = ImageOps.exif_transpose(file)
            if image.mode[0] in WHITE_LEVELS:
                image = self._scale_to_8_bits(image, _get_declared_white_level(file), path)
            return _composite_on_background(image) if image.has_transparency_data else image.convert("RGB")

    def _scale_to_8_bits(self, image: Image.Image, declared_level: int | None, path: Path) -> Image.Image:
        pixels = np.asarray(image, np.float32)
        white_level = declared_level or self._infer_white_level(image.mode[0], pixels)
        margin = RANGE_TOLERANCE * white_level
        if not -margin <= pixels.min() <= pixels.max() <= white_level + margin:
            raise NnslimError(
                f"{path} has pixel values from {pixels.min():g} to {pixels.max():g}, outside the range 0 to "
                f"{white_level}. Save it with 8 or 16 unsigned bits, or pass the model's inputs in an npz file."
            )
        return Image.fromarray(np.rint(pixels * (255 / white_level)).clip(0, 255).astype(np.uint8))

    def _infer_white_level(self, pixel_kind: str, pixels: np.ndarray) -> int:
        """Return the lowest conventional level that covers the dataset's images of `pixel_kind`, such as `pixels`."""
        if pixel_kind not in self._white_levels:
            maxima = []
            for path in self._range_paths:
                with _open_image(path) as file:
                    if file.mode[0] == pixel_kind:
                        maxima.append(np.asarray(file).max())
            maximum = max(maxima, default=pixels.max())
            levels = WHITE_LEVELS[pixel_kind]
            level = next((level for level in levels if maximum <= level * (1 + RANGE_TOLERANCE)), levels[-1])
            self._white_levels[pixel_kind] = level
            log_info(f"Pixel values from 0 to {level} are scaled to 8 bits.")
        return self._white_levels[pixel_kind]


def read_image_size(path: Path) -> tuple[int, int]:
    """Return the width and height of the upright image at `path`."""
    with _open_image(path) as file:
        if file.format == "TIFF":  # whether `size` includes the orientation depends on the Pillow version
            return ImageOps.exif_transpose(file).size
        is_transposed = file.getexif().get(ExifTags.Base.Orientation) in TRANSPOSING_ORIENTATIONS
        return (file.height, file.width) if is_transposed else file.size


@contextmanager
def _open_image(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as file:
            yield file
    except NnslimError:
        raise
    except Exception as error:  # decoders have no common exception type
        raise NnslimError(
            f"Cannot read {path} as an image: {summarize_error(error)}. Fix or remove the file."
        ) from error


def _get_declared_white_level(file: Image.Image) -> int | None:
    """Return the white level of a PGM file, which Pillow scales to 16 bits, or of a 12-bit TIFF file."""
    if file.format == "PPM" and file.mode != "F":
        return 65535
    return 4095 if getattr(file, "tag_v2", {}).get(ExifTags.Base.BitsPerSample) == (12,) else None


def _composite_on_background(image: Image.Image) -> Image.Image:
    """Composite `image` on white, or on black if all of its visible pixels are nearly white."""
    image = image.convert("RGBA")
    visible_levels = np.asarray(image.convert("L"))[np.asarray(image.getchannel("A")) > 0]
    is_light = visible_levels.size and visible_levels.min() >= MIN_LIGHT_LEVEL
    background = Image.new("RGBA", image.size, "black" if is_light else "white")
    return Image.alpha_composite(background, image).convert("RGB")
