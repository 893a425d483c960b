"""Split a dataset into calibration and validation samples."""

from dataclasses import dataclass, replace

import numpy as np

from nnslim.data.dataset import Dataset
from nnslim.data.deduplication import compute_duplicate_ids, project_samples
from nnslim.data.samples import SampleSet
from nnslim.data.serial_dependence import SerialDependence, detect_serial_dependence, find_sorted_classes
from nnslim.errors import NnslimError
from nnslim.utils.progress import log_info

MAX_HELD_OUT_SAMPLES = 10_000
# Below this size, the confidence margin at --max-loss 1 costs more than a smaller calibration set does.
PREFERRED_VALIDATION_SAMPLES = 600
PREFERRED_DETECTION_IMAGES = 200  # mAP averages over classes, and an image shows only a few of them
PREFERRED_VALIDATION_BLOCKS = 30  # of dependent samples
MIN_SEGMENT_BLOCKS = 12  # so that the gaps around a segment's held-out samples take at most a sixth of it
MAX_SEGMENT_COUNT = 60


@dataclass(frozen=True)
class DataSplit:
    """The samples to calibrate or train on, and the samples to evaluate on."""

    calibration: SampleSet | None
    validation: SampleSet | None
    seen_in_training: bool = False  # whether the original model was probably trained on `validation`
    duplicate_ids: np.ndarray | None = None  # one for each validation sample; duplicates share an id
    block_ids: np.ndarray | None = None  # likewise for blocks of dependent samples; None if they are independent


@dataclass(frozen=True, kw_only=True)
class _TimeSeries:
    """The order of dependent samples. Duplicates count as their first occurrence."""

    dependence: SerialDependence
    ranks: np.ndarray  # of each sample among the distinct ones
    class_indices: np.ndarray | None  # of each distinct sample, if they are sorted by class

    @property
    def block_ids(self) -> np.ndarray:
        return self.dependence.compute_block_ids(self.ranks)


def create_evaluation_split(dataset: Dataset) -> DataSplit:
    """Return a split with no calibration set, which evaluates on `dataset.val` or else on all of `dataset.data`."""
    samples = dataset.val or (dataset.data and dataset.data.sort_by_length())
    if not samples or samples.is_lazy or samples.is_ragged:
        return DataSplit(None, samples)
    series = _detect_time_series(samples, project_samples([samples]), np.arange(len(samples)))
    return DataSplit(None, samples, block_ids=series.block_ids if series else None)


def split_dataset(dataset: Dataset, seed: int, require_unseen: bool = False) -> DataSplit:
    """Validate on `dataset.val`, or else on samples held out from `dataset.data`.

    With `require_unseen`, the validation set must represent unseen data: more samples are held out, and duplicates
    of validation samples are removed from the calibration set.
    """
    data, val = dataset.data, dataset.val
    if not dataset.sample_sets or (val is not None and not require_unseen):
        return replace(create_evaluation_split(dataset), calibration=data)
    points = project_samples(dataset.sample_sets)
    duplicate_ids = compute_duplicate_ids(points)
    data_count = len(data) if data else 0
    data_ids, val_ids = np.split(duplicate_ids, [data_count])
    if val is not None:
        is_distinct = ~np.isin(data_ids, val_ids)
        if data is None or is_distinct.mean() >= 0.5:
            series = _detect_time_series(val, points[data_count:], val_ids)
            return DataSplit(
                calibration=data.select_indices(np.flatnonzero(is_distinct))
                if data and not is_distinct.all()
                else data,
                validation=val,
                seen_in_training=bool(np.isin(val_ids, data_ids).mean() > 0.5),
                duplicate_ids=val_ids,
                block_ids=series.block_ids if series else None,
            )
        log_info(
            "--val repeats most of --data, so it cannot bound the drop on unseen samples. "
            "Holding out samples of --data instead."
        )
    assert data is not None
    if not data_ids.any():
        raise NnslimError("The data has one sample, too few for both calibration and validation. Pass more, or none.")
    count = _count_held_out(data, require_unseen)
    if series := _detect_time_series(data, points[:data_count], data_ids):
        block_length = series.dependence.block_length
        log_info(f"Samples are correlated over about {block_length:,} steps, so contiguous blocks are held out.")
        if require_unseen:
            count = max(count, min(PREFERRED_VALIDATION_BLOCKS * block_length, len(data) // 2, MAX_HELD_OUT_SAMPLES))
        calibration_mask, held_out_mask = _split_time_series(series, held_out_fraction=count / len(data))
    else:
        held_out_mask = _select_held_out(data, data_ids, count=count, seed=seed)
        calibration_mask = ~held_out_mask
    held_out_indices = np.flatnonzero(held_out_mask)
    held_out_indices = held_out_indices[data.select_indices(held_out_indices).get_length_order()]
    return DataSplit(
        calibration=data.select_indices(np.flatnonzero(calibration_mask)),
        validation=data.select_indices(held_out_indices),
        seen_in_training=True,
        duplicate_ids=data_ids[held_out_indices],
        block_ids=series.block_ids[held_out_indices] if series else None,
    )


def _detect_time_series(samples: SampleSet, points: np.ndarray, duplicate_ids: np.ndarray) -> _TimeSeries | None:
    """Return None for independent samples, and for padded sequences, whose `points` mostly measure their length."""
    if samples.is_ragged:
        return None
    first_indices, ids = np.unique(duplicate_ids, return_index=True, return_inverse=True)[1:]
    distinct_indices = np.sort(first_indices)
    labels = samples.labels
    class_indices = find_sorted_classes(None if labels is None else labels[distinct_indices])
    dependence = detect_serial_dependence(points[distinct_indices], class_indices)
    if dependence is None:
        return None
    ranks = np.searchsorted(distinct_indices, first_indices[ids])
    return _TimeSeries(dependence=dependence, ranks=ranks, class_indices=class_indices)


def _split_time_series(series: _TimeSeries, held_out_fraction: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the masks of the calibration and the held-out samples, with a gap of one block between them.

    The series, or each class of a sorted one, is divided into segments, and the end of each is held out.
    """
    ranks, dependence = series.ranks, series.dependence
    class_indices = np.zeros(ranks.max() + 1, int) if series.class_indices is None else series.class_indices
    class_sizes = np.bincount(class_indices)
    class_starts = np.cumsum(class_sizes) - class_sizes
    sizes, starts = class_sizes[class_indices[ranks]], class_starts[class_indices[ranks]]
    block_size = dependence.block_length * dependence.series_count
    segment_counts = np.clip(sizes // (MIN_SEGMENT_BLOCKS * block_size), 1, MAX_SEGMENT_COUNT)
    segment_indices, phases = np.divmod((ranks - starts + 0.5) * segment_counts / sizes, 1)
    boundary = 1 - held_out_fraction
    gap = np.minimum(block_size * segment_counts / sizes, boundary / 5)
    is_calibration = (phases < boundary - gap) & ((phases >= gap) | (segment_indices == 0))
    return is_calibration, phases >= boundary


def estimate_validation_count(dataset: Dataset, require_unseen: bool) -> int:
    """Return the approximate size of the validation set that `split_dataset` would produce."""
    if dataset.val:
        return len(dataset.val)
    return _count_held_out(dataset.data, require_unseen) if dataset.data else 0


def _count_held_out(samples: SampleSet, require_unseen: bool) -> int:
    sample_count = len(samples)
    may_be_detection_data = samples.label_kind == "boxes" or (samples.is_lazy and samples.target is None)
    preferred_count = PREFERRED_DETECTION_IMAGES if may_be_detection_data else 0
    min_count = min(PREFERRED_VALIDATION_SAMPLES if require_unseen else preferred_count, sample_count // 2)
    return int(np.clip(sample_count // 5, max(min_count, 1), MAX_HELD_OUT_SAMPLES))


def limit_validation_samples(split: DataSplit, max_count: int, seed: int) -> DataSplit:
    """Return `split` with a random subset of at most `max_count` validation samples."""
    validation = split.validation
    if validation is None or len(validation) <= max_count:
        return split
    log_info(
        f"The model is expensive to run, so {max_count:,} of the {len(validation):,} samples are scored. "
        "`eval` scores them all."
    )
    indices = np.sort(np.random.default_rng(seed).choice(len(validation), max_count, replace=False))
    duplicate_ids = None if split.duplicate_ids is None else split.duplicate_ids[indices]
    block_ids = None if split.block_ids is None else split.block_ids[indices]
    return replace(
        split, validation=validation.select_indices(indices), duplicate_ids=duplicate_ids, block_ids=block_ids
    )


def _select_held_out(samples: SampleSet, duplicate_ids: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Return a mask of about `count` samples, stratified by label, that keeps duplicates together."""
    first_indices = np.unique(duplicate_ids, return_index=True)[1]
    group_count = len(first_indices)
    order = np.random.default_rng(seed).permutation(group_count)
    labels = samples.labels
    if labels is not None and labels.size == len(labels):
        order = order[np.argsort(labels.ravel()[first_indices[order]], kind="stable")]
    selected_count = max(1, count * group_count // len(samples))
    positions = ((np.arange(selected_count) + 0.5) * group_count / selected_count).astype(int)
    return np.isin(duplicate_ids, order[positions])
