"""Calibration inputs for a model with no data: synthetic images, Gaussian samples or random tokens.

Images and Gaussian samples are injected at a layer's input, after any scaling in the graph. The training distribution
is unknown, so the samples are drawn from every plausible one.
"""

from collections.abc import Callable, Sequence

import numpy as np

from nnslim.config.compute_budget import get_compute_budget
from nnslim.data.predictor import BatchingPolicy
from nnslim.data.samples import SampleSet
from nnslim.formats.base import ModelGraph
from nnslim.formats.inputs import Feed
from nnslim.graph.blocks import find_residual_blocks
from nnslim.graph.counters import create_mac_counter
from nnslim.graph.dependency_graph import Layer, PruningGroup
from nnslim.synthetic.distribution import InputDistribution, SyntheticCalibrationSet
from nnslim.synthetic.dummy_inputs import generate_random_samples
from nnslim.synthetic.feature_priors import find_feature_distributions
from nnslim.synthetic.image_layout import detect_image_layout
from nnslim.synthetic.image_selection import find_image_distributions

SYNTHETIC_DATA_DAMPING = 0.01
MIN_SAMPLES_PER_DISTRIBUTION = 3  # errors are relative to the variance between the samples of one distribution
MACS_PER_PRIOR = 2e10  # spent on scoring each prior, within the two sample limits below
MIN_SCORING_SAMPLES = 6
MAX_SCORING_SAMPLES = 256
RANDOM_INPUTS = InputDistribution(1.0, lambda feeds, _: feeds)

FeedGenerator = Callable[[int, int], list[Feed]]  # (sample count, seed) -> random model inputs


def generate_calibration_inputs(
    network: ModelGraph,
    groups: Sequence[PruningGroup],
    batching: BatchingPolicy,
    example: SampleSet,
    sample_count: int,
    seed: int,
    *,
    equal_counts: bool = False,
) -> SyntheticCalibrationSet:
    """Generate about `sample_count` samples shaped like `example`, for pruning `groups`.

    Likelier distributions get more samples, unless `equal_counts`. Another `seed` gives independent samples from the
    same distributions.
    """
    vocabulary_sizes = _find_vocabulary_sizes(network)
    shapes = {name: array.shape[1:] for name, array in example.inputs.items()}

    def generate_random_feeds(count: int, seed: int) -> list[Feed]:
        return batching.build_feeds(generate_random_samples(batching.specs, shapes, count, seed, vocabulary_sizes))

    distributions = [RANDOM_INPUTS]
    if sample_count > 1 and not vocabulary_sizes:
        distributions = _find_distributions(network, groups, generate_random_feeds)
    weights = np.array([1.0 if equal_counts else distribution.weight for distribution in distributions])
    counts = np.maximum(sample_count * weights / weights.sum(), min(sample_count, MIN_SAMPLES_PER_DISTRIBUTION))
    rng = np.random.default_rng(seed)
    feeds: list[Feed] = []
    distribution_indices = []
    for index, (distribution, count) in enumerate(zip(distributions, counts, strict=True)):
        distribution_feeds = distribution.fill_feeds(generate_random_feeds(round(count), seed), rng)
        feeds += distribution_feeds
        distribution_indices += [index] * len(distribution_feeds)
    return SyntheticCalibrationSet(
        feeds, SYNTHETIC_DATA_DAMPING, is_real_data=False, distribution_indices=distribution_indices
    )


def _find_distributions(
    network: ModelGraph, groups: Sequence[PruningGroup], generate_random_feeds: FeedGenerator
) -> list[InputDistribution]:
    def generate_scoring_feeds(layer: Layer) -> list[Feed]:
        structure = network.structure
        macs_per_sample = create_mac_counter(structure).count_for_plan({}) / structure.shapes[layer.input][0]
        affordable_count = get_compute_budget().scale_work(MACS_PER_PRIOR) / max(macs_per_sample, 1)
        return generate_random_feeds(int(np.clip(affordable_count, MIN_SCORING_SAMPLES, MAX_SCORING_SAMPLES)), 0)

    if layout := detect_image_layout(network):
        return find_image_distributions(network, layout, generate_scoring_feeds(layout.layer))
    if layer := _find_entry_layer(network, groups):
        return find_feature_distributions(network, layer, generate_scoring_feeds(layer))
    return [RANDOM_INPUTS]


def _find_entry_layer(network: ModelGraph, groups: Sequence[PruningGroup]) -> Layer | None:
    """Return the layer at whose input features are injected."""
    entry_kinds = {"fc", "heads", *(group.kind for group in groups)}
    if find_residual_blocks(network.flow, network.structure):  # samples injected after a block cannot show its removal
        entry_kinds |= {"conv", "recurrent"}
    return next((layer for layer in network.structure.layers if layer.kind in entry_kinds), None)


def _find_vocabulary_sizes(network: ModelGraph) -> dict[str, int]:
    """Return the size of the smallest embedding downstream of each model input that reaches one."""
    embeddings = [layer for layer in network.structure.layers if layer.kind == "embedding" and layer.input]
    vocabulary_sizes = {}
    for input_name in network.flow.inputs:
        downstream_values = network.flow.find_downstream_values([input_name])
        sizes = [layer.shape[1] for layer in embeddings if layer.input in downstream_values]
        if sizes:
            vocabulary_sizes[input_name] = min(sizes)
    return vocabulary_sizes
