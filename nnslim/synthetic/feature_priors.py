"""The plausible distributions of a layer's input features, inferred from its weights and from the graph before it.

Features may be standardized, or raw with a scaler folded into the layer, or raw and positive with no scaler at all. The
first two show in the weights. The last does not, so it stays plausible unless the graph itself centers its inputs.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.optimize import lsq_linear

from nnslim.formats.base import ModelGraph
from nnslim.formats.inputs import Feed
from nnslim.graph.dependency_graph import Layer
from nnslim.synthetic.distribution import InputDistribution, compute_saturation

MAX_MOMENT_INFERENCE_WIDTH = 1024
SAMPLE_SCALE_RANGE = (0.1, 3.0)  # of the log-uniform factor on each sample's deviation from the mean
MAX_EXCESS_SATURATION = 0.5  # over that of the best prior; a prior that saturates more is implausible
FOLDED_MEAN_DAMPING = 1e-6
# Positive features, as: the standard deviation of the layer's output, the ratio of a feature's mean to its standard
# deviation, and `FeaturePrior.log_scale_spread`.
POSITIVE_FEATURE_MOMENTS = ((0.4, 2.5, 0.0), (3.0, 2.5, 0.0), (2.0, 4.0, 0.4))
POSITIVE_PRIOR_WEIGHT = 0.4
UNIT_INTERVAL_MOMENTS = (0.4, 0.2)  # the mean and standard deviation of min-max scaled features


@dataclass(frozen=True)
class FeaturePrior:
    """Independent Gaussian features. `mean` and `std` are scalars, or have one value per column of the layer."""

    mean: np.ndarray | float = 0.0
    std: np.ndarray | float = 1.0
    varies_scale: bool = True  # whether each sample has its own factor from SAMPLE_SCALE_RANGE
    # The log standard deviation of a factor on each feature, drawn once per call of `fill_feeds`. Held-out samples
    # then have other feature scales than the calibration samples, as real data does.
    log_scale_spread: float = 0.0
    weight: float = 1.0

    def fill_feeds(self, network: ModelGraph, layer: Layer, feeds: list[Feed], rng: np.random.Generator) -> list[Feed]:
        """Return `feeds` with samples of this prior as the input of `layer`."""
        examples = network.run(feeds, [layer.input])
        factors = rng.lognormal(0, self.log_scale_spread, np.shape(self.std)) if self.log_scale_spread else 1.0
        prior = replace(self, mean=factors * self.mean, std=factors * self.std)
        return [
            feed | {layer.input: prior._generate_samples(layer, values[layer.input], rng)}
            for feed, values in zip(feeds, examples, strict=True)
        ]

    def _generate_samples(self, layer: Layer, example: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        trailing_axes = range(-len(layer.input_axes), 0)
        shape = np.moveaxis(example, layer.input_axes, trailing_axes).shape
        samples = rng.standard_normal(shape, np.float32)
        if self.varies_scale:
            scale_shape = (len(samples), *[1] * (samples.ndim - 1))
            min_log_scale, max_log_scale = np.log(SAMPLE_SCALE_RANGE)
            samples *= np.exp(rng.uniform(min_log_scale, max_log_scale, scale_shape))
        rows = self.mean + self.std * samples.reshape(-1, np.size(self.std))
        return np.ascontiguousarray(np.moveaxis(rows.reshape(shape), trailing_axes, layer.input_axes), example.dtype)


def find_feature_distributions(network: ModelGraph, layer: Layer, scoring_feeds: list[Feed]) -> list[InputDistribution]:
    """Return the plausible distributions of the input of `layer`. `scoring_feeds` hold random model inputs."""
    priors = _list_priors(network, layer, scoring_feeds)
    return [InputDistribution(prior.weight, partial(prior.fill_feeds, network, layer)) for prior in priors]


def _list_priors(network: ModelGraph, layer: Layer, scoring_feeds: list[Feed]) -> list[FeaturePrior]:
    is_dense = layer.block_count == 1 and layer.shape[2] == 1
    if is_dense and (batch_norm_prior := _infer_batch_norm_prior(network, layer)):
        return [batch_norm_prior]
    standardized = FeaturePrior()
    if _centers_inputs(network, layer, scoring_feeds[0]):
        unit_interval = FeaturePrior(*UNIT_INTERVAL_MOMENTS, varies_scale=False)  # a min-max scaler also subtracts
        standardized_saturation, unit_saturation = (
            _measure_output_saturation(network, prior.fill_feeds(network, layer, scoring_feeds, rng))
            for prior, rng in zip((standardized, unit_interval), np.random.default_rng(0).spawn(2), strict=True)
        )
        is_unit_plausible = unit_saturation < standardized_saturation + MAX_EXCESS_SATURATION
        return [standardized, unit_interval] if is_unit_plausible else [standardized]
    if not is_dense:
        return [standardized, *_list_positive_priors(1.0)]
    weight = layer.read_matrix(network.read_tensor)[..., 0].astype(float)
    bias = _read_bias(network, layer)
    # Standardized features have weights of similar size, so a column's norm is inverse to the scale of its feature.
    column_norms = np.sqrt(np.square(weight).mean(axis=0) * weight.shape[1])
    std = np.divide(1, column_norms, out=np.ones_like(column_norms), where=column_norms > 1e-12)
    scaled_weight = weight * std
    scaled_mean = _solve_threshold_mean(scaled_weight, bias)
    folded = FeaturePrior(scaled_mean * std, std)
    standardized_saturation = compute_saturation(bias, np.square(weight).sum(axis=1) + 1e-20)
    folded_saturation = compute_saturation(scaled_weight @ scaled_mean + bias, np.square(scaled_weight).sum(1) + 1e-20)
    if standardized_saturation > folded_saturation + MAX_EXCESS_SATURATION:
        return [folded]
    return [standardized, folded, *_list_positive_priors(std)]


def _list_positive_priors(std: np.ndarray | float) -> list[FeaturePrior]:
    """Return priors for positive features. With the standard deviation `std`, the layer's output has unit variance."""
    return [
        FeaturePrior(
            mean=scale * ratio * std,
            std=scale * std,
            varies_scale=False,
            log_scale_spread=spread,
            weight=POSITIVE_PRIOR_WEIGHT,
        )
        for scale, ratio, spread in POSITIVE_FEATURE_MOMENTS
    ]


def _solve_threshold_mean(weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """Return the smallest input at which the units are nearest to their thresholds, as they are at the true mean."""
    rows = slice(None, None, -(-len(weight) // MAX_MOMENT_INFERENCE_WIDTH))
    weight, bias = weight[rows], bias[rows]
    gram = weight @ weight.T + FOLDED_MEAN_DAMPING * np.eye(len(weight))
    return -weight.T @ np.linalg.solve(gram, bias)


def _read_bias(network: ModelGraph, layer: Layer) -> np.ndarray:
    bias = layer.bias.apply_to(network.read_tensor(layer.bias.tensor)) / layer.bias_gain if layer.bias else 0
    return np.zeros(layer.shape[0]) + bias


def _centers_inputs(network: ModelGraph, layer: Layer, feed: Feed) -> bool:
    """Return whether the graph before `layer` subtracts an offset, so that an input of zeros becomes negative."""
    zero_feed = {name: np.zeros_like(array) if array.dtype.kind in "fu" else array for name, array in feed.items()}
    return bool((network.run([zero_feed], [layer.input])[0][layer.input] < 0).any())


@np.errstate(all="ignore")
def _measure_output_saturation(network: ModelGraph, feeds: list[Feed]) -> float:
    """Return the saturation of the last layer, which is low on the training data: no class or value dominates there."""
    layer = network.structure.layers[-1]
    channel_axis = layer.input_axes[0] if layer.window else -1
    arrays = (np.moveaxis(values[layer.output], channel_axis, -1) for values in network.run(feeds, [layer.output]))
    rows = np.concatenate([array.reshape(-1, array.shape[-1]) for array in arrays], dtype=float)
    return compute_saturation(rows.mean(axis=0), rows.var(axis=0) + 1e-20)


def _infer_batch_norm_prior(network: ModelGraph, layer: Layer) -> FeaturePrior | None:
    """Return the prior that best explains the statistics of a batch norm after `layer`, if they determine one."""
    batch_norms = network.structure.batch_norm_statistics
    statistic_names = next((names for input_name, *names in batch_norms if input_name == layer.output), None)
    if statistic_names is None:
        return None
    running_mean, running_variance = (network.read_tensor(name).astype(float) for name in statistic_names)
    if not len(layer.column_units) <= len(layer.row_units) == len(running_mean) <= MAX_MOMENT_INFERENCE_WIDTH:
        return None
    running_std = np.sqrt(running_variance + 1e-10)
    weight = layer.read_matrix(network.read_tensor)[..., 0] / running_std[:, None]
    input_variance = lsq_linear(weight**2, np.ones(len(weight)), bounds=(0, np.inf), method="bvls").x
    input_std = np.sqrt(input_variance.clip(1e-2 * np.median(input_variance)))
    input_mean = np.linalg.lstsq(weight, (running_mean - _read_bias(network, layer)) / running_std)[0]
    return FeaturePrior(input_mean, input_std)
