"""Lossless encoding of cached samples."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from nnslim.data.sample_cache import SampleCache, encode_array


@given(
    seed=st.integers(0, 999),
    max_level=st.integers(0, 255),
    is_channels_first=st.booleans(),
    noise=st.sampled_from([0, 1e-3]),
    dtype=st.sampled_from([np.float16, np.float32, np.float64]),
)
def test_samples_round_trip_and_8_bit_images_are_compact(seed, max_level, is_channels_first, noise, dtype):
    rng = np.random.default_rng(seed)
    pixels = rng.integers(max_level + 1, size=(40, 50, 3)) + noise * rng.normal(size=(40, 50, 3))
    image = ((pixels / 255 - rng.random(3)) / rng.uniform(0.2, 1, 3)).astype(dtype)
    sample = {"image": image.transpose(2, 0, 1) if is_channels_first else image, "mask": np.ones((40, 50), bool)}
    cache = SampleCache()
    cache.store_sample(5, sample)
    for name, array in cache.load_sample(5).items():
        np.testing.assert_array_equal(array, sample[name], strict=True)
    assert cache.load_sample(4) is None
    if not noise and dtype != np.float16:
        assert len(encode_array(sample["image"]).content) == image.size + 3 * 256 * image.itemsize
