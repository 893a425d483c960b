"""The greedy allocation path and per-layer sensitivities."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnslim.graph.dependency_graph import PruningGroup
from nnslim.pruning.importance import UnitRanking
from nnslim.search.allocation import AllocationPath
from nnslim.search.allocator import measure_sensitivities


class Chain:
    """Counts the weights of an MLP whose hidden layers are `groups`."""

    def __init__(self, groups):
        self.groups = groups

    def compute_cost(self, widths):
        return sum(a * b for a, b in pairwise([5, *(widths.get(group, group.size) for group in self.groups), 3]))

    def compute_partial_cost(self, group, widths):
        return self.compute_cost(widths)


def make_group(size, step=1):
    return PruningGroup("fc", "fc", 0, size, [], [], np.zeros(size, int), step)


def make_error_curves(groups, seed=0):
    rng = np.random.default_rng(seed)
    return {
        group: UnitRanking.from_scores(rng.lognormal(0, 2, group.size)).compute_errors_by_width() for group in groups
    }


@st.composite
def draw_paths(draw):
    shapes = draw(st.lists(st.tuples(st.integers(1, 60), st.sampled_from([1, 2, 3])), min_size=1, max_size=4))
    groups, multiple = [make_group(count * step, step) for count, step in shapes], draw(st.sampled_from([1, 4, 8]))
    sensitivities = {group: draw(st.floats(0.01, 100)) for group in groups}
    return (
        AllocationPath(
            make_error_curves(groups, draw(st.integers(0, 99))),
            Chain(groups),
            sensitivities=sensitivities,
            multiples=dict.fromkeys(groups, multiple),
            fixed={},
        ),
        groups,
        multiple,
    )


@given(draw_paths())
def test_costs_decrease_and_match_widths(drawn):
    path, groups, _ = drawn
    assert path.costs == [Chain(groups).compute_cost(path[index]) for index in range(len(path))]
    assert (np.diff(path.costs) < 0).all()


@given(draw_paths())
def test_widths_are_allowed_and_end_at_minimum(drawn):
    path, groups, multiple = drawn
    for index in range(len(path)):
        assert all(width == group.round_width(width, multiple) < group.size for group, width in path[index].items())
    assert all(path[len(path) - 1].get(group, group.size) == group.round_width(0, multiple) for group in groups)


@given(draw_paths(), st.floats(0, 1))
def test_first_index_within_cost_matches_linear_scan(drawn, fraction):
    path = drawn[0]
    cost = round(fraction * path.costs[0])
    assert path.find_index_within_cost(cost) == next(
        (index for index, path_cost in enumerate(path.costs) if path_cost <= cost), len(path) - 1
    )


@given(draw_paths(), st.floats(0, 1), st.sampled_from([0, 0.02, 0.15]), st.none() | st.floats(0, 1.5))
def test_bisection_brackets_boundary_without_repeating_indices(drawn, fraction, relative_tolerance, initial_fraction):
    path, tried = drawn[0], []
    last = int(fraction * (len(path) - 1))
    low, high = path.bisect_path(
        lambda index: tried.append(index) or index <= last,
        relative_tolerance,
        initial_fraction and initial_fraction * path.costs[0],
    )
    assert low <= last < high and len(set(tried)) == len(tried) <= 24
    assert high == low + 1 or path.costs[low] <= (1 + relative_tolerance) * path.costs[high]


def test_less_sensitive_layer_narrows_first_and_fixed_width_stays():
    insensitive, fixed, sensitive = groups = [make_group(40), make_group(40), make_group(40)]
    errors = dict.fromkeys([insensitive, sensitive], make_error_curves([insensitive])[insensitive])
    path = AllocationPath(
        errors, Chain(groups), sensitivities={insensitive: 1, sensitive: 100}, multiples={}, fixed={fixed: 7}
    )
    middle = path[len(path) // 2]
    assert middle[insensitive] < middle[sensitive] and middle[fixed] == 7


def test_measured_sensitivities_match_true_values():
    groups = [make_group(40), make_group(60), make_group(30)]
    errors, true = make_error_curves(groups), dict(zip(groups, [1, 5, 3], strict=True))

    def compute_divergence(widths):
        return sum(true[group] * errors[group][width] for group, width in widths.items())

    sensitivities = measure_sensitivities(
        errors, dict.fromkeys(groups, 1.0), plan=dict.fromkeys(groups, 16), measure_divergence=compute_divergence
    )
    assert sensitivities == pytest.approx(true)


def test_sensitivity_is_not_measured_on_inactive_units():
    """Half of the units are inactive: their estimated error is only damping, and removing them changes nothing."""
    group = make_group(40)
    errors = UnitRanking.from_scores(np.repeat([1.0, 1e-8], 20)).compute_errors_by_width()
    measured = measure_sensitivities(
        {group: errors}, {group: 1.0}, plan={}, measure_divergence=lambda plan: 3 * max(0, 1 - plan[group] / 20)
    )
    assert measured[group] == pytest.approx(3)


def test_underestimated_sensitivity_of_layer_with_one_unit_is_corrected():
    groups = [make_group(40), make_group(60)]
    errors, expected = make_error_curves(groups), dict(zip(groups, (5.0, 2.0), strict=True))
    measured = measure_sensitivities(
        errors,
        dict(zip(groups, (1e-6, 2.0), strict=True)),
        plan=dict(zip(groups, (1, 3), strict=True)),
        measure_divergence=lambda plan: sum(expected[group] * errors[group][plan[group]] for group in groups),
    )
    assert measured == pytest.approx(expected)


def test_sensitivity_is_measured_at_setting_that_is_applied():
    """Above 10 the setting is skipped, like a rank that saves nothing, and a trial there would show no divergence."""
    group = make_group(40)
    errors = make_error_curves([group])
    for plan in ({}, {group: 30}):
        measured = measure_sensitivities(
            errors,
            {group: 1.0},
            plan=plan,
            measure_divergence=lambda plan: 3 * errors[group][plan[group]] if plan[group] <= 10 else 0.0,
            is_applied=lambda _, setting: setting <= 10,
        )
        assert measured[group] == pytest.approx(3)
