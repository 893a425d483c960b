"""The size at which a student is expected to reach a drop."""

import pytest

from nnslim.evaluation.tolerance import AccuracyTolerance
from nnslim.search.allocation import AllocationPath
from nnslim.search.candidates import Trial
from nnslim.search.drop_prediction import find_cost_for_drop


class SteepPath(AllocationPath):
    """Costs from 100 to 0. The error falls tenfold from 20 to 22, and from 80 to 82."""

    def __init__(self):
        self.costs = [100, 82, 80, 22, 20, 0]
        self.errors = [0, 1, 10, 11, 110, 200]


@pytest.mark.parametrize(("cost", "min_expected", "max_expected"), [(20, 26, 27), (80, 80.5, 82)])
def test_only_small_student_grows_by_power_law_where_path_is_steep(cost, min_expected, max_expected):
    trial = Trial(plan={}, parameter_count=1, cost=cost, metric_drop=2, drop_upper_bound=2, divergence=0.1)
    predicted_cost = find_cost_for_drop([trial], trial, path=SteepPath(), tolerance=AccuracyTolerance(1, 0.5), drop=1)
    assert min_expected < predicted_cost < max_expected
