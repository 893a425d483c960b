"""Generate images from the priors that match a network, and keep those that it classifies most confidently."""

from dataclasses import dataclass
from functools import cached_property, partial
from weakref import WeakKeyDictionary

import numpy as np
from scipy.special import log_softmax

from nnslim.formats.base import ModelGraph
from nnslim.formats.inputs import Feed
from nnslim.synthetic.distribution import InputDistribution
from nnslim.synthetic.image_layout import ImageLayout
from nnslim.synthetic.image_priors import ImagePrior, compute_mismatch, compute_mixture_weights, list_image_priors

PIXELS_PER_CHUNK = 1 << 18
SELECTED_FRACTION = 0.25
MIN_SELECTED_COUNT = 1024  # over all priors

# Scoring the priors costs as much as a reconstruction, and calibration and validation both need the result.
_mixture_cache: WeakKeyDictionary[ModelGraph, dict[ImagePrior, float]] = WeakKeyDictionary()


def find_image_distributions(
    network: ModelGraph, layout: ImageLayout, scoring_feeds: list[Feed]
) -> list[InputDistribution]:
    """Return the plausible distributions of the images that `layout.layer` reads, as scored on `scoring_feeds`."""
    sampler = _ImageSampler(network, layout)
    if network not in _mixture_cache:
        _mixture_cache[network] = sampler.select_priors(scoring_feeds)
    return [
        InputDistribution(weight, partial(sampler.fill_feeds, prior, weight * MIN_SELECTED_COUNT))
        for prior, weight in _mixture_cache[network].items()
    ]


@dataclass(frozen=True)
class _ImageSampler:
    network: ModelGraph
    layout: ImageLayout

    @cached_property
    def _templates(self) -> np.ndarray | None:
        return self.layout.extract_templates(self.network)

    def select_priors(self, feeds: list[Feed]) -> dict[ImagePrior, float]:
        """Return the plausible priors with their weights. The seed is fixed, so every run selects the same ones."""
        shapes = self._get_input_shapes(feeds)
        mismatches = {}
        for prior in list_image_priors(self.layout):
            images = self._generate_images(prior, sum(shape[0] for shape in shapes), np.random.default_rng(0))
            mismatch = compute_mismatch(self.network, self._insert_images(feeds, shapes, images))
            mismatches[prior] = mismatch._replace(saturation=mismatch.saturation + prior.get_penalty(self.layout))
        return compute_mixture_weights(mismatches)

    def fill_feeds(
        self, prior: ImagePrior, min_selected_count: float, feeds: list[Feed], rng: np.random.Generator
    ) -> list[Feed]:
        """Return `feeds` with images of `prior`; for a convolutional classifier, a prefix with the clearest images."""
        structure = self.network.structure
        shapes = self._get_input_shapes(feeds)
        cumulative_counts = np.cumsum([shape[0] for shape in shapes])
        images = self._generate_images(prior, cumulative_counts[-1], rng)
        selected_count = max(SELECTED_FRACTION * len(images), min_selected_count)
        feed_count = int(np.searchsorted(cumulative_counts, selected_count)) + 1
        logits_name = structure.layers[-1].output
        if self.layout.layer.window and feed_count < len(feeds) and _is_logits_shape(structure.shapes[logits_name]):
            outputs = self.network.run(self._insert_images(feeds, shapes, images), [logits_name])
            logits = np.concatenate([values[logits_name] for values in outputs])
            if len(logits) == len(images):
                indices = _select_confident_samples(logits, cumulative_counts[feed_count - 1])
                return self._insert_images(feeds[:feed_count], shapes[:feed_count], images[indices])
        return self._insert_images(feeds, shapes, images)

    def _get_input_shapes(self, feeds: list[Feed]) -> list[tuple[int, ...]]:
        """Return the shape of the layer's input for each of `feeds`, of which only the last may be smaller."""
        name = self.layout.layer.input
        first_shape, last_shape = (values[name].shape for values in self.network.run([feeds[0], feeds[-1]], [name]))
        return [first_shape] * (len(feeds) - 1) + [last_shape]

    def _generate_images(self, prior: ImagePrior, count: int, rng: np.random.Generator) -> np.ndarray:
        chunk_size = max(PIXELS_PER_CHUNK // (self.layout.size[1] * self.layout.size[2]), 1)
        chunks = [
            prior.generate_samples(self.layout, self._templates, count=min(chunk_size, count - start), rng=rng)
            for start in range(0, count, chunk_size)
        ]
        return np.concatenate(chunks)

    def _insert_images(self, feeds: list[Feed], shapes: list[tuple[int, ...]], images: np.ndarray) -> list[Feed]:
        batches = np.split(images, np.cumsum([shape[0] for shape in shapes]))
        return [
            feed | {self.layout.layer.input: batch.reshape(shape)}
            for feed, shape, batch in zip(feeds, shapes, batches, strict=False)
        ]


def _is_logits_shape(shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 and shape[1] >= 2


def _select_confident_samples(logits: np.ndarray, count: int) -> np.ndarray:
    """Return `count` sorted sample indices, taking each class's most probable sample in round-robin order."""
    ranks_per_class = np.argsort(np.argsort(-log_softmax(logits, axis=1), axis=0), axis=0)
    return np.sort(np.argsort(ranks_per_class.min(axis=1), kind="stable")[:count])
