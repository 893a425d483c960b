"""The size of the calibration set of a timed run, which reconstructs many times and then trains."""

from nnslim.config.compute_budget import MIN_TIME_FACTOR, get_compute_budget
from nnslim.data.padding import has_token_input
from nnslim.model import TracedModel
from nnslim.pruning.calibration_samples import MIN_CALIBRATION_SAMPLES

MAX_SAMPLE_COUNT = 4096
ROWS_PER_COLUMN = 1.5  # in the least-squares problem of each layer
# Multiply-adds of one pass over the samples. The statistics and reconstructions of a run take about 25 such passes.
MIN_PASS_MACS, MAX_PASS_MACS = 1e11, 2.5e11
LONG_TEXT_PASS_MACS = 1.2e12
MAX_EXTRA_WINDOWS = 48


def get_timed_calibration_limit(model: TracedModel) -> int:
    """Return the number of samples that determines every layer's fit, within what the compute budget allows."""
    required_counts = (
        ROWS_PER_COLUMN * layer.shape[1] * layer.shape[2] * model.example_batch_size / layer.position_count
        for layer in model.network.structure.layers
        if layer.position_count > model.example_batch_size
    )
    budget = get_compute_budget()
    min_count = budget.scale_work(MIN_PASS_MACS) / model.macs_per_sample
    max_count = budget.scale_work(MAX_PASS_MACS) / model.macs_per_sample
    count = min(max(max(required_counts, default=0), min_count), max_count, MAX_SAMPLE_COUNT)
    if model.has_dense_predictions and has_token_input(model.specs):
        # Such a model takes only dozens of training steps, so calibration repays the time better.
        extra_work = budget.work - MIN_TIME_FACTOR * budget.speed
        count += min(extra_work * LONG_TEXT_PASS_MACS / model.macs_per_sample, MAX_EXTRA_WINDOWS)
    return max(int(count), MIN_CALIBRATION_SAMPLES)
