"""The calibration and validation split."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import lfilter

from nnslim.data.dataset import Dataset
from nnslim.data.samples import SampleSet
from nnslim.data.splits import split_dataset


@given(counts=st.lists(st.integers(2, 200), min_size=1, max_size=5), seed=st.integers(0, 99))
def test_split_is_deterministic_stratified_partition(counts, seed):
    labels = np.repeat(np.arange(len(counts)), counts)
    samples = SampleSet({"x": np.arange(len(labels))[:, None]}, labels[:, None])
    parts, repeated = (split_dataset(Dataset(samples, None), seed) for _ in range(2))
    calibration, validation = parts.calibration, parts.validation
    assert sorted([*calibration.indices, *validation.indices]) == list(range(len(labels)))
    assert len(validation) == max(1, len(labels) // 5)
    even = np.array(counts) * len(validation) / len(labels)
    assert np.abs(np.bincount(validation.labels.ravel(), minlength=len(counts)) - even).max() <= 1
    np.testing.assert_array_equal(repeated.validation.indices, validation.indices)


def sample_series(shape, correlation, seed=0):
    noise = np.random.default_rng(seed).normal(size=shape)
    return lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], noise, axis=0)


@pytest.mark.parametrize(("correlation", "series_count"), [(0.8, 1), (0.99, 1), (0.95, 12)])
def test_time_series_is_split_into_separated_blocks(correlation, series_count):
    x = sample_series((6000 // series_count, series_count, 6), correlation).reshape(-1, 6)
    split = split_dataset(Dataset(SampleSet({"x": x}), None), seed=0, require_unseen=True)
    calibration_steps, validation_steps = (
        np.unique(samples.indices // series_count) for samples in (split.calibration, split.validation)
    )
    assert correlation ** np.abs(calibration_steps[:, None] - validation_steps).min() < 0.6
    mean_block_length = len(split.validation) / len(set(split.block_ids))
    assert 0.05 < correlation**mean_block_length < 0.6
    assert len(split.calibration) > len(x) / 3


@pytest.mark.parametrize("order", ["shuffled", "class", "unlabelled class", "cyclic class", "feature", "only feature"])
def test_sorted_independent_samples_are_split_at_random(order):
    rng = np.random.default_rng(0)
    labels = np.arange(3000) % 20
    x = 3 * rng.normal(size=(20, 6))[labels] + rng.normal(size=(3000, 6))
    keys = {"shuffled": rng.random(3000), "cyclic class": np.arange(3000), "class": labels, "unlabelled class": labels}
    indices = np.argsort(keys.get(order, x[:, 0]), kind="stable")
    x = x[indices, :1] if order == "only feature" else x[indices]
    samples = SampleSet({"x": x}, None if order == "unlabelled class" else labels[indices, None])
    split = split_dataset(Dataset(samples, None), seed=0, require_unseen=True)
    assert split.block_ids is None and len(split.calibration) + len(split.validation) == len(x)


def test_each_class_of_sorted_recordings_is_held_out():
    labels = np.repeat(np.arange(8), 400)
    samples = SampleSet({"x": sample_series((3200, 6), 0.95) + labels[:, None]}, labels[:, None])
    split = split_dataset(Dataset(samples, None), seed=0, require_unseen=True)
    assert split.block_ids is not None
    assert set(split.validation.labels.ravel()) == set(split.calibration.labels.ravel()) == set(range(8))
