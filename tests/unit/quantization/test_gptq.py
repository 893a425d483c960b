"""Error-compensated weight rounding."""

import hypothesis
import numpy as np
from hypothesis import strategies as st

from nnslim.quantization.gptq import compute_row_scales, quantize_matrix
from tests.helpers.builders import compute_relative_error, sample_normal


@hypothesis.given(row_count=st.integers(1, 9), columns=st.integers(40, 150), limit=st.sampled_from([64, 127]))
def test_gptq_has_lower_error_than_round_to_nearest(row_count, columns, limit):
    weight, x = sample_normal(row_count, columns), sample_normal(500, 8, seed=1) @ sample_normal(8, columns, seed=2)
    scales = compute_row_scales(weight, limit)
    nearest, fitted = (quantize_matrix(weight, scales, limit, gram) for gram in (None, x.T @ x))
    assert np.abs(fitted.astype(int)).max() <= limit
    errors = [compute_relative_error(x @ (levels.T * scales), x @ weight.T) for levels in (nearest, fitted)]
    assert errors[1] < errors[0]
