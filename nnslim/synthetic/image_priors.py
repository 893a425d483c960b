"""Infer the image type and pixel range that a network was trained on from its activation statistics.

On in-distribution inputs, a trained layer's units have a large variance relative to their means, and a batch norm's
input matches the running mean and variance. A wrong offset or scale saturates the units.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from nnslim.formats.base import ModelGraph
from nnslim.formats.inputs import Feed
from nnslim.graph.dependency_graph import Layer
from nnslim.synthetic.distribution import compute_saturation
from nnslim.synthetic.image_layout import ImageLayout
from nnslim.synthetic.images import ImageGenerator, generate_figures, generate_scenes, generate_strokes

COMMON_PIXEL_RANGES = ((0, 1), (-1, 1), (-0.5, 0.5), (0, 255))
PIXEL_RANGES = {  # (black, white); the last range of each generator is that of standardized images
    generate_scenes: (*COMMON_PIXEL_RANGES, (-120, 135), (-2, 2.4)),
    generate_figures: (*COMMON_PIXEL_RANGES, (1, 0), (255, 0), (-0.8, 2)),
    generate_strokes: (*COMMON_PIXEL_RANGES, (1, 0), (255, 0), (-0.4, 2.8)),
}
MAX_SCORED_LAYERS = 12
MIXTURE_TEMPERATURE = 0.1  # a prior whose mismatch score is this much higher gets a third as many samples
MAX_EXCESS_MISMATCH = 0.5  # over the best prior's score; a prior with more is implausible
MAX_EXCESS_SATURATION = 0.25  # likewise, for a prior with a smaller pixel range than the best one
MAX_PLAUSIBLE_PRIORS = 10
UNIFORM_FRACTION = 0.15  # of the samples; shared equally by the plausible priors
MAX_TEMPLATE_STRENGTH = 0.4  # as a fraction of the pixel range


class _MismatchWeights(NamedTuple):
    hidden_saturation: float  # relative to the last layer's
    typical_log_std: tuple[float, float]  # of the last layer's outputs on synthetic images in the right pixel range
    scale_error: float  # on the squared distance from that range


# In convolutions too small a scale already shows as saturation, so their outputs may be as small as a regression's.
CONVOLUTION_WEIGHTS = _MismatchWeights(0.5, (-np.inf, 1.3), 0.4)
# Fitted on 18 networks. A background other than zero saturates fully connected units even on the training data.
FULLY_CONNECTED_WEIGHTS = _MismatchWeights(0.1, (1.5, 2.2), 0.8)
MAX_SCALE_PENALTY = 1.5


@dataclass(frozen=True)
class ImagePrior:
    """An image generator and the pixel range that its output is mapped to."""

    generator: ImageGenerator
    black_value: float
    white_value: float

    @property
    def pixel_span(self) -> float:
        return abs(self.white_value - self.black_value)

    def get_penalty(self, layout: ImageLayout) -> float:
        """Return a mismatch penalty for scenes if the images are small and grayscale, since those are mostly figures.

        Zero-centered scenes never saturate a unit, so without the penalty they would match any network.
        """
        return 0.5 * (self.generator is generate_scenes and layout.size[0] == 1 and max(layout.size) <= 64)

    def generate_samples(
        self, layout: ImageLayout, templates: np.ndarray | None, count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Generate `count` flattened images. Mixing in `templates` varies them along the directions a layer learned."""
        images = self.generator(count, layout.size, rng)
        if templates is not None:
            mixtures = np.tensordot(rng.standard_normal((count, len(templates)), np.float32), templates, 1)
            strengths = MAX_TEMPLATE_STRENGTH * rng.random((count, 1, 1, 1), np.float32) ** 2
            images += mixtures * (strengths / (mixtures.std() + 1e-30))
        return self.black_value + (self.white_value - self.black_value) * layout.flatten_images(images)


def list_image_priors(layout: ImageLayout) -> list[ImagePrior]:
    """Return the candidate priors for `layout`. Three-channel images are always scenes."""
    generators = [generate_scenes] if layout.size[0] == 3 else list(PIXEL_RANGES)
    return [ImagePrior(generator, *pixel_range) for generator in generators for pixel_range in PIXEL_RANGES[generator]]


class Mismatch(NamedTuple):
    """How far the activations under a prior are from those expected on the training data. Lower is better."""

    saturation: float  # or the distance from the batch norms' statistics
    scale_penalty: float  # for outputs of an atypical size, which is weaker evidence


def compute_mixture_weights(mismatches: Mapping[ImagePrior, Mismatch]) -> dict[ImagePrior, float]:
    """Return the plausible priors, each with its fraction of the samples.

    Weights fitted at a small pixel range also hold at a large one, but not the reverse: the biases would be far too
    large. So a smaller range than the best one stays plausible whatever its scale penalty.
    """
    scores = {prior: float(np.nan_to_num(sum(pair), nan=1e9, posinf=1e9)) for prior, pair in mismatches.items()}
    best_prior, *other_priors = sorted(scores, key=scores.__getitem__)

    def is_plausible(prior: ImagePrior) -> bool:
        is_unsaturated = mismatches[prior].saturation < mismatches[best_prior].saturation + MAX_EXCESS_SATURATION
        has_smaller_range = prior.pixel_span < best_prior.pixel_span
        return scores[prior] < scores[best_prior] + MAX_EXCESS_MISMATCH or (has_smaller_range and is_unsaturated)

    priors = [best_prior, *filter(is_plausible, other_priors)][:MAX_PLAUSIBLE_PRIORS]
    softmin = softmax([-scores[prior] / MIXTURE_TEMPERATURE for prior in priors])
    weights = (1 - UNIFORM_FRACTION) * softmin + UNIFORM_FRACTION / len(priors)
    return dict(zip(priors, weights.tolist(), strict=True))


@np.errstate(all="ignore")  # a wrong scale may overflow
def compute_mismatch(network: ModelGraph, feeds: list[Feed]) -> Mismatch:
    """Score how far the activations on `feeds` are from those expected on the training data. Lower is better."""
    structure = network.structure
    *hidden_layers, last_layer = [layer for layer in structure.layers if layer.kind in ("fc", "conv")]
    stride = -(-len(hidden_layers) // MAX_SCORED_LAYERS)
    hidden_layers = hidden_layers[::stride] if hidden_layers else [last_layer]
    batch_norms = structure.batch_norm_statistics[:MAX_SCORED_LAYERS]
    value_names = [*(layer.output for layer in (*hidden_layers, last_layer)), *(name for name, *_ in batch_norms)]
    feed_values = network.run(feeds, list(dict.fromkeys(value_names)))

    def compute_moments(name: str, channel_axis: int) -> tuple[np.ndarray, np.ndarray]:
        arrays = (np.moveaxis(values[name], channel_axis, -1) for values in feed_values)
        rows = np.concatenate([array.reshape(-1, array.shape[-1]) for array in arrays])
        return rows.mean(axis=0, dtype=np.float64), rows.var(axis=0, dtype=np.float64) + 1e-20

    def compute_output_moments(layer: Layer) -> tuple[np.ndarray, np.ndarray]:
        return compute_moments(layer.output, layer.input_axes[0] if layer.window else -1)

    if batch_norms:
        mismatches = [
            _compute_batch_norm_mismatch(
                compute_moments(input_name, 1), network.read_tensor(mean_name), network.read_tensor(variance_name)
            )
            for input_name, mean_name, variance_name in batch_norms
        ]
        return Mismatch(2 * float(np.mean(mismatches)), 0.0)
    hidden_moments = [compute_output_moments(layer) for layer in hidden_layers]
    last_moments = compute_output_moments(last_layer)
    hidden_saturation = np.mean([compute_saturation(*moments) for moments in hidden_moments])
    weights = CONVOLUTION_WEIGHTS if hidden_layers[0].window else FULLY_CONNECTED_WEIGHTS
    saturation = weights.hidden_saturation * hidden_saturation + compute_saturation(*last_moments)
    # With small biases, saturation does not determine the scale, so atypical first and last outputs are penalized too.
    first_log_std, last_log_std = (np.log(variance.mean()) / 2 for _, variance in (hidden_moments[0], last_moments))
    scale_error = last_log_std - np.clip(last_log_std, *weights.typical_log_std)
    scale_penalty = 0.03 * max(first_log_std - 1, 0) ** 2 + min(weights.scale_error * scale_error**2, MAX_SCALE_PENALTY)
    return Mismatch(float(saturation), float(scale_penalty))


def _compute_batch_norm_mismatch(
    moments: tuple[np.ndarray, np.ndarray], running_mean: np.ndarray, running_variance: np.ndarray
) -> float:
    mean, variance = moments
    running_variance = running_variance + 1e-10
    mean_mismatch = compute_saturation(mean - running_mean, running_variance)
    variance_mismatch = float(np.log1p(np.log(variance / running_variance) ** 2 / 4).mean())
    return mean_mismatch + variance_mismatch
