"""Augmented samples differ from the originals and remain valid inputs."""

from types import SimpleNamespace

import hypothesis
import numpy as np
import pytest
import torch
from hypothesis import strategies as st

from nnslim.data.samples import SampleSet
from nnslim.formats.inputs import InputSpec
from nnslim.training.augmentation import Augmenter


def augment_arrays(arrays, teacher_function=lambda x: x.reshape(len(x), -1)[:, :1] * 0, lengths=None):
    specs = [
        InputSpec(name, x.dtype if x.dtype != np.uint8 else np.dtype("f"), ("batch", *x.shape[1:]))
        for name, x in arrays.items()
    ]
    first = next(iter(arrays))
    teacher = SimpleNamespace(
        predictor=SimpleNamespace(batching=SimpleNamespace(specs=specs)),
        outputs=[SimpleNamespace(labelled=False)],
        compute_soft_targets=lambda samples: [
            torch.tensor(np.nan_to_num(teacher_function(samples.get_arrays()[first].astype("f"))))
        ],
        can_cache_outputs=lambda *_: True,
        model=SimpleNamespace(macs_per_sample=1),
    )
    dataset = Augmenter(SampleSet(arrays, lengths=lengths), teacher, 0).build_dataset(1)
    return dataset and dataset.samples.get_arrays()


@pytest.mark.parametrize("continuous_column_count", [3, 120])
@hypothesis.settings(max_examples=8)
@hypothesis.given(seed=st.integers(0, 999))
def test_table_keeps_categories_one_hot_columns_and_missing_values(continuous_column_count, seed):
    rng = np.random.default_rng(seed)
    numbers = rng.normal(size=(600, continuous_column_count))
    numbers[rng.random(600) < 0.2, 0] = np.nan
    one_hot, codes = np.eye(4)[rng.integers(4, size=600)], rng.choice([1, 5, 6, 40], (600, 1))
    table, ids = np.hstack([one_hot, codes, numbers]).astype("f"), rng.integers(1000, size=(600, 2))
    augmented = augment_arrays({"x": table, "ids": ids})
    x = augmented["x"]
    assert np.isin(x[:, :4], [0, 1]).all() and (x[:, :4].sum(axis=1) == 1).all()
    assert np.isin(x[:, 4], [1, 5, 6, 40]).all()
    assert 0.1 < np.isnan(x[:, 5]).mean() < 0.3 and np.isfinite(x[:, 6:]).all()
    assert np.isin(x[:, 6], table[:, 6]).mean() < 0.2
    assert {*map(tuple, augmented["ids"])} <= {*map(tuple, ids)}


def test_text_keeps_special_tokens_and_padding():
    rng = np.random.default_rng(0)
    lengths = rng.integers(4, 12, size=200)
    mask = (np.arange(12) < lengths[:, None]).astype(np.int64)
    tokens = rng.integers(10, 500, (200, 12)) * mask
    tokens[:, 0], tokens[range(200), lengths - 1] = 1, 2
    augmented = augment_arrays({"input_ids": tokens, "attention_mask": mask}, lengths=lengths)
    ids, real = augmented["input_ids"], augmented["attention_mask"] == 1
    assert (ids[:, 0] == 1).all() and (ids[range(len(ids)), real.sum(axis=1) - 1] == 2).all()
    assert (ids[real] > 0).all() and not ids[~real].any()
    assert np.mean([tuple(row) not in {*map(tuple, tokens)} for row in ids]) > 0.3


@pytest.mark.parametrize("flip_sensitive", [False, True])
def test_image_is_flipped_only_for_flip_invariant_model(flip_sensitive):
    brightness = np.random.default_rng(0).uniform(0.5, 1, (100, 1, 1, 1))
    images = (brightness * np.linspace(0, 200, 16) * np.ones((1, 1, 16, 1))).astype(np.uint8)
    teacher_function = (lambda x: x[:, 0, 0, -1:]) if flip_sensitive else (lambda x: x.mean(axis=(2, 3)))
    augmented = augment_arrays({"x": images}, teacher_function)["x"]
    mirrored = (augmented[:, 0, 0, 0] > augmented[:, 0, 0, -1]).mean()
    assert augmented.dtype == np.uint8 and (mirrored == 0 if flip_sensitive else 0.4 < mirrored < 0.6)


def test_categorical_ids_alone_are_not_augmented():
    assert augment_arrays({"ids": np.random.default_rng(0).integers(50, size=(100, 3))}) is None
