"""Divide a validation set into parts, so that scoring can stop after those that show a clear failure."""

import numpy as np

from nnslim.config.compute_budget import get_compute_budget
from nnslim.data.samples import SampleSet
from nnslim.model import TracedModel

MIN_EVALUATION_MACS = 2e10  # a cheaper evaluation costs little more than the extra bootstraps would
MIN_FIRST_PART_SAMPLES = 48
MAX_PART_COUNT = 5


def assign_parts(model: TracedModel, samples: SampleSet) -> np.ndarray | None:
    """Return the part of each sample, or None if `model` is cheap or `samples` are too few to divide.

    Each part doubles the number of scored samples. It consists of whole batches from all over the set, so that it
    represents sorted samples too, and each batch has the padding that it has in a single pass.
    """
    if model.macs_per_sample * len(samples) < get_compute_budget().scale_speed(MIN_EVALUATION_MACS):
        return None
    batch_size = model.batching.get_batch_size(samples)
    min_part_size = max(MIN_FIRST_PART_SAMPLES, 2 * batch_size)
    doubling_count = min(int(np.log2(len(samples) / min_part_size)), MAX_PART_COUNT - 1)
    if doubling_count < 1:
        return None
    batch_indices = np.arange(len(samples)) // batch_size
    return np.sum([batch_indices % 2**exponent > 0 for exponent in range(1, doubling_count + 1)], axis=0)
