"""Weights of the rows of an embedding table, from how often the calibration data looks each up."""

from collections.abc import Sequence

import numpy as np

from nnslim.data.calibration_set import CalibrationSet
from nnslim.formats.base import ModelGraph
from nnslim.graph.dependency_graph import Layer

# The fraction of the weight that all rows share equally, in addition to the estimated frequency of unseen rows.
# It bounds the error of rows that the calibration data lacks, such as the words of another domain.
UNIFORM_WEIGHT_FRACTION = 0.2


def count_lookups(
    network: ModelGraph, layers: Sequence[Layer], calibration_set: CalibrationSet
) -> dict[Layer, np.ndarray]:
    """Return, for each embedding in `layers`, the number of lookups of each row, excluding padding positions."""
    feed_values = network.run(calibration_set.feeds, list(dict.fromkeys(layer.input for layer in layers)))
    counts = {}
    for layer in layers:
        index_arrays = []
        for feed_index, values in enumerate(feed_values):
            padding_mask = calibration_set.masks[feed_index] if calibration_set.masks else None
            indices = np.asarray(values[layer.input], np.int64)
            is_padded = padding_mask is not None and padding_mask.shape == indices.shape
            index_arrays.append(indices[padding_mask] if is_padded else indices.ravel())
        row_count = len(layer.column_units)
        counts[layer] = np.bincount(np.concatenate(index_arrays) % row_count, minlength=row_count)  # -1 is the last row
    return counts


def compute_row_weights(lookup_counts: np.ndarray) -> np.ndarray:
    """Return a positive weight for each row, with sum 1: a mixture of its frequency and a uniform distribution.

    The uniform part grows with the Good-Turing estimate of the probability that new data looks up an unseen row.
    """
    total_count = lookup_counts.sum()
    if not total_count:
        return np.full(len(lookup_counts), 1 / len(lookup_counts))
    unseen_probability = np.count_nonzero(lookup_counts == 1) / total_count
    frequency_fraction = (1 - UNIFORM_WEIGHT_FRACTION) * (1 - unseen_probability)
    return frequency_fraction * lookup_counts / total_count + (1 - frequency_fraction) / len(lookup_counts)
