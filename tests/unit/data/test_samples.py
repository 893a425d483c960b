"""Inference batch sizes."""

import numpy as np
import pytest

from nnslim.config.compute_budget import ComputeBudget, use_compute_budget
from nnslim.data.predictor import BatchingPolicy, Predictor
from nnslim.data.samples import SampleSet
from nnslim.formats.inputs import InputSpec

GPU_BUDGET = ComputeBudget(speed=64, work=64, memory=2)


@pytest.mark.parametrize(("budget", "expected"), [(ComputeBudget(), 1), (GPU_BUDGET, 27)])
def test_image_batch_size_follows_compute_budget(budget, expected):
    with use_compute_budget(budget):
        assert SampleSet({"x": np.zeros((1, 3, 224, 224), np.float32)}).get_default_batch_size() == expected


@pytest.mark.parametrize(
    ("budget", "output_width", "expected"), [(ComputeBudget(), 768, 8), (GPU_BUDGET, 768, 128), (GPU_BUDGET, 50257, 16)]
)
def test_token_batch_size_is_limited_by_output_memory(budget, output_width, expected):
    def run_feeds(feeds, _):
        return [{"y": np.broadcast_to(0.0, (*feed["input_ids"].shape, output_width))} for feed in feeds]

    samples = SampleSet({"input_ids": np.zeros((4, 128), np.int64)})
    batching = BatchingPolicy([InputSpec("input_ids", None, None)], None)
    with use_compute_budget(budget):
        predictor = Predictor.from_example(run_feeds, batching, {"y": "y"}, samples)
        assert predictor.batching.get_batch_size(samples) == expected
