"""Detect exact and near-duplicate samples."""

import zlib
from collections.abc import Sequence

import numpy as np

from nnslim.data.samples import SampleSet

PROJECTION_DIMENSIONS = 12  # of the random projection in which distances are measured
MAX_ESTIMATION_SAMPLES = 1500  # used to estimate the feature scales and the noise radius
RELATIVE_RADII = 0.3 / 2 ** np.arange(0, 10, 0.5)  # as fractions of the median distance between two samples
# Doubling the radius at least doubles the pair count among distinct samples, but adds no pairs among duplicates.
MAX_PLATEAU_GROWTH = 1.3


def compute_duplicate_ids(points: np.ndarray) -> np.ndarray:
    """Return an id for each row of `points`, which is a result of `project_samples`; duplicates share an id.

    Ids increase in order of first appearance.
    """
    _, first_indices, ids = np.unique(points[:, 0].round(9), return_index=True, return_inverse=True)
    if radius := _estimate_noise_radius(points[first_indices]):
        ids = _find_connected_components(points[first_indices], radius)[ids]
    _, first_indices, ids = np.unique(ids, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first_indices))[ids]


def project_samples(sample_sets: Sequence[SampleSet]) -> np.ndarray:
    """Return a random projection of the standardized inputs, with one row for each sample."""
    points_by_set = [np.zeros((len(samples), PROJECTION_DIMENSIONS)) for samples in sample_sets]
    rng = np.random.default_rng(0)
    subset_size = min(MAX_ESTIMATION_SAMPLES, 4 * sample_sets[0].get_default_batch_size())
    projections = {}
    for name, array in sample_sets[0].draw_subset(subset_size).get_arrays().items():
        std = _to_float_matrix(array).std(axis=0)
        std = std.clip(0.1 * np.median(std[std > 0])) if std.any() else std + 1
        projections[name] = rng.standard_normal((len(std), PROJECTION_DIMENSIONS)) / std[:, None]
    for samples, points in zip(sample_sets, points_by_set, strict=True):
        batch_size = samples.get_default_batch_size()
        for batch_index, batch in enumerate(samples.iter_batches(batch_size)):
            start = batch_index * batch_size
            for name, array in batch.get_arrays().items():
                if name in projections:
                    # Two text files may be padded to different lengths.
                    values = _to_float_matrix(array)[:, : len(projections[name])]
                    points[start : start + batch_size] += values @ projections[name][: values.shape[1]]
    return np.concatenate(points_by_set)


def _to_float_matrix(array: np.ndarray) -> np.ndarray:
    """Flatten each sample to finite float64 values. Strings are hashed to [0, 1)."""
    matrix = array.reshape(len(array), -1)
    if matrix.dtype.kind == "f":
        return np.nan_to_num(matrix.astype(np.float64), copy=False)
    if matrix.dtype.kind in "iub":
        return matrix.astype(np.float64)
    strings, inverse_indices = np.unique(matrix.astype(str), return_inverse=True)
    hashes = np.array([zlib.crc32(string.encode()) / 2**32 for string in strings])
    return hashes[inverse_indices].reshape(matrix.shape)


def _estimate_noise_radius(points: np.ndarray) -> float:
    """Return the largest radius at which the count of close pairs has a plateau, or 0 if it has none."""
    points = points[np.random.default_rng(0).permutation(len(points))[:MAX_ESTIMATION_SAMPLES]]
    points = points - points.mean(axis=0)
    squared_norms = np.square(points).sum(axis=1)
    squared_distances = squared_norms[:, None] + squared_norms - 2 * points @ points.T
    median_square = np.median(squared_distances[:64])
    close_squares = np.sort(squared_distances[squared_distances < median_square * RELATIVE_RADII[0] ** 2])
    pair_counts = np.searchsorted(close_squares, median_square * RELATIVE_RADII**2) - len(points)
    is_plateau = (pair_counts[2:] > 0) & (pair_counts[:-2] <= MAX_PLATEAU_GROWTH * pair_counts[2:])
    if not is_plateau.any():
        return 0.0
    return float(np.sqrt(median_square) * RELATIVE_RADII[is_plateau.argmax() + 1])


def _find_connected_components(points: np.ndarray, radius: float) -> np.ndarray:
    """Return each point's component in the graph that links nearest neighbors within `radius`."""
    from scipy.sparse import coo_array, csgraph
    from scipy.spatial import KDTree

    distances, neighbors = KDTree(points).query(points, 6, eps=1, distance_upper_bound=radius)
    is_near = np.isfinite(distances)
    edges = (is_near.nonzero()[0], neighbors[is_near])
    adjacency = coo_array((is_near[is_near], edges), (len(points),) * 2)
    return csgraph.connected_components(adjacency, directed=False)[1]
