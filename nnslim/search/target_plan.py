"""Selects the first plan on the allocation path that meets the limits on size and latency."""

import math
from collections.abc import Mapping

from nnslim.config.requirements import TIME_QUANTITIES
from nnslim.errors import NnslimError
from nnslim.search.allocation import AllocationPath, Bisection
from nnslim.search.latency import fit_cost_model, measure_speedup
from nnslim.search.problem import SearchProblem
from nnslim.search.state import SearchState
from nnslim.transforms.base import CompressionPlan, SearchDimension

RELATIVE_TOLERANCE = 0.03  # relative cost difference at which the bisection for a speed-up stops
MIN_ALIGNED_COST_RATIO = 1.5  # an alignment is used only if the plan costs this many times its smallest plan
ALIGNMENTS = (16, 8, 1)  # the largest that reaches the goal is used


def select_target_plan(
    problem: SearchProblem, state: SearchState, speedup_margin: float
) -> tuple[SearchState, CompressionPlan]:
    """Return the plan, and `state` with any new timings. A speed-up goal is multiplied by `speedup_margin`."""
    options = problem.options
    path = problem.build_path(state)
    _require_reachable_size(problem, path)
    if problem.benchmark and (options.speedup or options.filter_requirements(TIME_QUANTITIES)):
        return _select_fast_plan(problem, state, speedup_margin)
    return state, path[_find_index_within_size(problem, path)]


def _find_index_within_size(problem: SearchProblem, path: AllocationPath) -> int:
    max_count = problem.max_parameter_count
    return path.find_first_index(lambda plan: problem.count_parameters(plan) <= max_count)


def _require_reachable_size(problem: SearchProblem, path: AllocationPath) -> None:
    original_count = problem.count_parameters({})
    max_count = problem.options.resolve_max_params(original_count)
    if max_count is None:
        return
    if max_count >= original_count:
        raise NnslimError(f"That would remove nothing: the model has {original_count:,} parameters. Ask for fewer.")
    min_count = problem.count_parameters(path[path.last_index])
    if min_count > max_count:
        raise NnslimError(
            f"--max-params {max_count:,} is out of reach: these layers go down to {min_count:,} parameters. "
            "Allow more, or widen the choice with --kind, --layer or --inputs."
        )


def _get_min_speedup(problem: SearchProblem) -> float:
    assert problem.benchmark
    options = problem.options
    speedups = [options.speedup or 1, *(limit.min_value for limit in options.filter_requirements(("speedup",)))]
    if max_latencies := [limit.max_value for limit in options.filter_requirements(("latency",))]:
        speedups.append(problem.benchmark.measure_original_ms() / max(min(max_latencies), 1e-9))
    return max(speedups)


def _select_fast_plan(problem: SearchProblem, state: SearchState, margin: float) -> tuple[SearchState, CompressionPlan]:
    min_speedup = _get_min_speedup(problem)
    goal = min_speedup * margin
    requested_multiple = problem.options.round_to
    # Extrapolate from the timing that is nearest to the goal.
    start_plan, speedup = min([({}, 1.0), *state.speedups], key=lambda timing: abs(math.log(timing[1] / goal)))
    start_cost = problem.compute_cost(state, start_plan) * speedup / goal
    for multiple in [requested_multiple] if requested_multiple else ALIGNMENTS:
        multiples = {dimension: max(multiple, own) for dimension, own in problem.search_space.multiples.items()}
        path = problem.build_path(state, multiples=multiples)
        state, index = _find_index_at_speedup(problem, state, path, goal=goal, start_cost=start_cost)
        if index > path.last_index:
            continue
        leaves_choices = path.costs[index] > MIN_ALIGNED_COST_RATIO * path.costs[-1]
        if requested_multiple or multiple == 1 or leaves_choices:
            state, plan = _reduce_overshoot(problem, state, path, index=index, multiples=multiples, goal=goal)
            return fit_cost_model(problem, state), plan
    if not problem.options.speedup:  # the final check reports the missed requirement
        return state, path[_find_index_within_size(problem, path)]
    _, max_speedup = measure_speedup(problem, state, path[path.last_index])
    raise NnslimError(
        f"{min_speedup:g}x is out of reach: with these layers at their narrowest the model is {max_speedup:.2f}x "
        "faster, and the rest is fixed overhead. Ask for less, time a larger --batch, or widen --kind."
    )


def _find_index_at_speedup(
    problem: SearchProblem, state: SearchState, path: AllocationPath, *, goal: float, start_cost: float
) -> tuple[SearchState, int]:
    """Return the first index that reaches the speed-up `goal` and the size limit; `len(path)` if none does."""
    bisection = Bisection(path, RELATIVE_TOLERANCE, start_cost)
    for index in bisection.iterate_indices():
        state, speedup = measure_speedup(problem, state, path[index])
        bisection.record_outcome(index, speedup < goal)
    return state, max(bisection.high, _find_index_within_size(problem, path))


def _reduce_overshoot(
    problem: SearchProblem,
    state: SearchState,
    path: AllocationPath,
    *,
    index: int,
    multiples: Mapping[SearchDimension, int],
    goal: float,
) -> tuple[SearchState, CompressionPlan]:
    """Return the plan at `index`. If a coarse last step passed `goal` by far, replace that step by finer ones."""
    plan = path[index]
    if not index or path.costs[index - 1] < (1 + RELATIVE_TOLERANCE) * path.costs[index]:
        return state, plan
    state, speedup = measure_speedup(problem, state, plan)
    overshoot = speedup / goal
    if overshoot < 1 + RELATIVE_TOLERANCE:
        return state, plan
    cost = path.costs[index]
    fine_path = problem.build_path(state, multiples=multiples, extra_fixed=path.get_settings_before_step(index))
    if fine_path.costs[-1] > cost:
        return state, plan
    state, fine_index = _find_index_at_speedup(problem, state, fine_path, goal=goal, start_cost=overshoot * cost)
    is_larger = fine_index < len(fine_path) and fine_path.costs[fine_index] > cost
    return state, fine_path[fine_index] if is_larger else plan
