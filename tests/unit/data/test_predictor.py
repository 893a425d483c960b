"""How samples become feeds."""

import numpy as np
import pytest

from nnslim.data.predictor import PROBE_LENGTH, BatchingPolicy
from nnslim.data.samples import SampleSet
from nnslim.formats.inputs import InputSpec

LENGTH = 4 * PROBE_LENGTH


@pytest.mark.parametrize(
    ("declared_length", "padding_count", "expected_length"),
    [("length", 0, PROBE_LENGTH), (LENGTH, 0, LENGTH), ("length", 3, LENGTH)],
    ids=["dynamic", "fixed length", "left padding"],
)
def test_sequences_are_shortened_only_if_a_prefix_is_valid(declared_length, padding_count, expected_length):
    tokens = np.arange(2 * LENGTH).reshape(2, LENGTH)
    arrays = {"input_ids": tokens, "attention_mask": (tokens >= padding_count).astype(np.int64)}
    specs = [InputSpec(name, tokens.dtype, ("batch", declared_length)) for name in arrays]
    shortened = BatchingPolicy(specs, None).shorten_sequences(SampleSet(arrays))
    np.testing.assert_array_equal(shortened.get_arrays()["input_ids"], tokens[:, :expected_length])
