"""Synthetic images with pixel values in [0, 1]. Overlapping ellipses give the edges and flat areas of real images."""

from collections.abc import Callable

import numpy as np

ImageSize = tuple[int, int, int]  # channels, height, width
ImageGenerator = Callable[[int, ImageSize, np.random.Generator], np.ndarray]  # takes the image count first
SHAPES_PER_SCENE = 24
SHAPES_PER_FIGURE = 6
STROKES_PER_IMAGE = 4


def generate_scenes(count: int, size: ImageSize, rng: np.random.Generator) -> np.ndarray:
    """Generate `count` photograph-like images: shapes of all sizes, whose colors differ mostly in brightness."""

    def sample_colors() -> np.ndarray:
        tint = 0.08 * rng.standard_normal((count, size[0], 1, 1), np.float32)
        return 0.22 * rng.standard_normal((count, 1, 1, 1), np.float32) + tint * (size[0] > 1)

    base_color = 0.47 + 0.6 * sample_colors()
    images = np.broadcast_to(base_color + sample_colors(), (count, *size)).copy()
    for index in range(SHAPES_PER_SCENE):
        radii = 0.9 / (1 + index) ** 0.6 * rng.lognormal(0, 0.5, (2, count))
        centers = rng.uniform(-1, 1, (2, count))
        coverage = _render_ellipses(centers, radii, size=size, rng=rng)
        images += coverage * (base_color + sample_colors() - images)
    images += 0.015 * rng.standard_normal((count, 1, *size[1:]), np.float32)
    return images.clip(0, 1)


def generate_figures(count: int, size: ImageSize, rng: np.random.Generator) -> np.ndarray:
    """Generate `count` images like symbols or product photos: a bright, centered object on a black background."""
    images = np.zeros((count, *size), np.float32)
    for index in range(SHAPES_PER_FIGURE):
        radii = np.exp(rng.uniform(-2.3, -0.1 * (1 + index), (2, count)))
        brightness = np.sqrt(rng.random((count, 1, 1, 1), np.float32)) * (rng.random((count, 1, 1, 1)) > 0.15)
        centers = rng.normal(0, 0.3, (2, count))
        images += _render_ellipses(centers, radii, size=size, rng=rng) * (brightness - images)
    return images


def generate_strokes(count: int, size: ImageSize, rng: np.random.Generator) -> np.ndarray:
    """Generate `count` images like handwriting: a few bright lines on a black background."""
    images = np.zeros((count, *size), np.float32)
    stroke_widths = rng.uniform(0.06, 0.16, count)
    for _ in range(STROKES_PER_IMAGE):
        radii = np.stack([rng.uniform(0.15, 0.6, count), stroke_widths])
        centers = rng.normal(0, 0.22, (2, count))
        images = np.maximum(images, _render_ellipses(centers, radii, size=size, rng=rng))
    return images


def _render_ellipses(centers: np.ndarray, radii: np.ndarray, size: ImageSize, rng: np.random.Generator) -> np.ndarray:
    """Return the antialiased pixel coverage of one randomly rotated ellipse per image.

    `centers` and `radii` have shape (2, image count), in coordinates that span -1 to 1.
    """
    angles = rng.uniform(0, np.pi, centers.shape[1])
    parameters = np.array([*centers, *radii, np.cos(angles), np.sin(angles)], np.float32)
    center_x, center_y, radius_u, radius_v, cos, sin = parameters[..., None, None, None]
    x = np.linspace(-1, 1, size[2], dtype=np.float32) - center_x
    y = np.linspace(-1, 1, size[1], dtype=np.float32)[:, None] - center_y
    u = x * (cos / radius_u) + y * (sin / radius_u)
    v = y * (cos / radius_v) - x * (sin / radius_v)
    distance = np.sqrt(np.square(u) + np.square(v))
    minor_radius_pixels = np.minimum(radius_u, radius_v) * min(size[1:]) / 2
    return ((1 - distance) * minor_radius_pixels + 0.5).clip(0, 1)
