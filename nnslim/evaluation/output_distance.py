"""The distance between two networks' outputs when the task is unknown: the squared error relative to the variance.

The proxy evaluator reports it, and data-free distillation minimizes it.
"""

import math
from collections.abc import Sequence

import numpy as np

from nnslim.formats.base import ModelGraph
from nnslim.formats.inputs import Feed
from nnslim.graph.masks import PruningMask

MAX_ERROR = 1e30  # stands for outputs that are NaN
MAX_SAMPLE_ERROR = 10.0  # a sample this wrong is lost anyway; without the limit, one outlier decides a comparison
DISTANCE_SMOOTHING = 0.3  # fraction of the mean squared distance that is added to each sample's


def select_comparison_values(
    network: ModelGraph, output_names: Sequence[str], mask: PruningMask | None, feed: Feed
) -> list[str]:
    """Return the floating-point outputs of the last layers, before any softmax or rescaling.

    Falls back to `output_names` if some path bypasses those layers, or if `mask` prunes their outputs or is unknown.
    """
    flow = network.flow

    def find_upstream_values(names: Sequence[str], boundary: Sequence[str] = ()) -> set[str]:
        return {name for index in flow.find_required_nodes(names, boundary) for name in flow.nodes[index].outputs}

    required_values = find_upstream_values(output_names)
    layers = [layer for layer in network.structure.layers if layer.output in required_values]
    hidden_values = find_upstream_values([layer.input for layer in layers if layer.input])
    final_outputs = [
        layer.output
        for layer in layers
        if mask and layer.output not in hidden_values and mask.keep_mask[layer.row_units].all()
    ]
    covers_all_paths = find_upstream_values(output_names, final_outputs).isdisjoint(layer.output for layer in layers)
    names = final_outputs if mask and covers_all_paths else list(output_names)
    values = network.run([feed], names)[0] if names else {}
    return [name for name in names if np.asarray(values[name]).dtype.kind == "f"]


def compute_sample_weights(expected: np.ndarray) -> np.ndarray:
    """Return the weights that turn the mean of each sample's mean squared error into the relative error.

    A sample that is far from the mean of `expected` has less weight, so that it does not dominate.
    """
    distances = np.square(expected - expected.mean(axis=0)).reshape(len(expected), -1).mean(axis=1, dtype=float)
    weights = 1 / (distances + DISTANCE_SMOOTHING * distances.mean() + 1e-30)
    return weights / (np.mean(weights * distances) + 1e-30)


def compute_relative_error(expected: np.ndarray, actual: np.ndarray, *, ignores_gain: bool = False) -> float:
    """Return the relative error of `actual`, with one row per sample, or NaN if `expected` is constant or not finite.

    It is the larger of the errors of the raw rows and of the rows centered as logits: a shift common to all logits
    inflates the variance. With `ignores_gain`, `actual` is first multiplied by the best positive factor, which would
    change no predicted class.
    """
    if not expected.size or not np.isfinite(expected).all():
        return math.nan
    min_variance = 1e-12 * np.square(expected).mean()
    centered_pair = [rows - rows.mean(axis=1, keepdims=True) for rows in (expected, actual)]
    errors = []
    for expected_rows, actual_rows in ((expected, actual), centered_pair):
        if expected_rows.var(axis=0).mean() > min_variance:
            weights = compute_sample_weights(expected_rows)[:, None]
            gain = 1.0
            if ignores_gain:
                gain = max(np.sum(weights * actual_rows * expected_rows), 0) / (
                    np.sum(weights * actual_rows**2) + 1e-300
                )
            sample_errors = np.mean(weights * np.square(gain * actual_rows - expected_rows), axis=1)
            errors.append(float(np.nan_to_num(sample_errors.clip(max=MAX_SAMPLE_ERROR).mean(), nan=MAX_ERROR)))
    return max(errors, default=math.nan)
