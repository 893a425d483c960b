"""Relate a regression output to the inputs, which shows how accurate the model is where there are no labels."""

import math

import numpy as np

from nnslim.data.samples import SampleSet
from nnslim.tasks.base import decode_input

MIN_RECONSTRUCTION_R2 = 0.8  # of an output against an input, for the model to count as an autoencoder
MIN_CORRELATION_SAMPLES = 32  # with fewer, one of many input values correlates by chance
MAX_CORRELATION_PAIRS = 1 << 20
MIN_UNEXPLAINED_FRACTION = 1e-4  # an output that only rescales an input would otherwise tolerate no change


def find_reconstructed_input(output: np.ndarray, samples: SampleSet) -> str | None:
    """Return the input that `output` reproduces on `samples`, as an autoencoder's does, or None."""
    if output.dtype.kind != "f" or samples.is_ragged or output[0].size == 1:
        return None
    for name, stored in samples.inputs.items():
        if stored.dtype.kind in "fiu" and math.prod(stored.shape[1:]) == output[0].size:
            values = decode_input(samples, name).astype(np.float64)
            if values.size != output.size:
                continue
            squared_error = np.square(values.reshape(output.shape) - output).mean()
            if squared_error < (1 - MIN_RECONSTRUCTION_R2) * values.var(axis=0).mean():
                return name
    return None


def compute_unexplained_fractions(output: np.ndarray, samples: SampleSet) -> np.ndarray | None:
    """Return the fraction of each column's variance that the best linear function of one input value leaves.

    For a forecaster, that baseline repeats the last value or the last season. Returns None if `samples` cannot show it.
    """
    if samples.is_ragged or samples.is_lazy or len(samples) < MIN_CORRELATION_SAMPLES:
        return None
    matrices = [
        decode_input(samples, name).reshape(len(samples), -1)
        for name, stored in samples.inputs.items()
        if stored.dtype.kind == "f" and len(stored) > 1
    ]
    if not 0 < output[0].size * sum(matrix.shape[1] for matrix in matrices) <= MAX_CORRELATION_PAIRS:
        return None
    correlations = _normalize_columns(np.hstack(matrices)).T @ _normalize_columns(output.reshape(len(samples), -1))
    return np.maximum(1 - np.square(correlations).max(axis=0), MIN_UNEXPLAINED_FRACTION)


def _normalize_columns(matrix: np.ndarray) -> np.ndarray:
    """Center each column and scale it to norm 1. A constant column, or one with missing values, becomes zero."""
    centered = np.nan_to_num(matrix - matrix.mean(axis=0, dtype=np.float64), posinf=0, neginf=0)
    return centered / np.linalg.norm(centered, axis=0).clip(1e-300)
