"""Latency measurements of plans, which calibrate the cost model and the channel alignment."""

from dataclasses import replace

import numpy as np

from nnslim.benchmark.comparison import LatencyBenchmark
from nnslim.config.options import PruneOptions
from nnslim.formats.base import ModelHandler
from nnslim.graph.counters import create_mac_counter
from nnslim.graph.masks import PruningMask
from nnslim.graph.unit_selection import select_kept_units
from nnslim.search.problem import SearchProblem
from nnslim.search.state import SearchState
from nnslim.transforms.base import (
    Candidate,
    CompressionContext,
    CompressionPlan,
    SearchDimension,
    get_changed_settings,
    get_widths,
)
from nnslim.transforms.registry import get_export_settings, get_rules
from nnslim.transforms.saving import save_temporary_model
from nnslim.transforms.search_space import SearchSpace

CALIBRATION_COST_FRACTIONS = (0.4, 0.2)
MIN_CONFIRMING_SECONDS = 180
MAX_TIMING_RATIO = 1.04  # two timings that differ by more are decided by a third


def measure_speedup(problem: SearchProblem, state: SearchState, plan: CompressionPlan) -> tuple[SearchState, float]:
    """Return the speed-up of `plan` over the original, and `state` with that measurement.

    Latency does not depend on the weights, so the timed model is not reconstructed.
    """
    for measured_plan, speedup in (({}, 1.0), *state.speedups):
        if measured_plan == plan:
            return state, speedup
    assert problem.benchmark
    builder = problem.tuner.builder
    mask = _create_arbitrary_mask(problem.context, plan)
    candidate = builder.finalize_candidate(builder.apply_plan(plan, reconstruct=False, mask=mask))
    with save_temporary_model(candidate, problem.context) as handler:
        speedup = _estimate_speedup(problem.benchmark, handler, problem.options.seconds)
    return replace(state, speedups=(*state.speedups, (plan, speedup))), speedup


def _estimate_speedup(benchmark: LatencyBenchmark, handler: ModelHandler, seconds: float | None) -> float:
    """Return the speed-up of `handler`. A run of many `seconds` stakes them on it, and so confirms it."""
    speedups = [benchmark.estimate_speedup(handler)]
    if (seconds or 0) >= MIN_CONFIRMING_SECONDS:
        speedups.append(benchmark.estimate_speedup(handler))
        if max(speedups) > MAX_TIMING_RATIO * min(speedups):
            speedups.append(benchmark.estimate_speedup(handler))
    return float(np.median(speedups))


def fit_cost_model(problem: SearchProblem, state: SearchState) -> SearchState:
    """Return `state` with its cost model fitted to its speed-up measurements."""
    structure = problem.context.model.network.structure
    # The float original is no sample of the int8 plans' latency, so the unpruned model is timed in their precision.
    unpruned_plan = get_export_settings(problem.search_space.fixed)
    state, unpruned_speedup = measure_speedup(problem, state, unpruned_plan)
    speedups = [(unpruned_plan, unpruned_speedup), *(item for item in state.speedups if item[0] != unpruned_plan)]
    return replace(state, cost_model=state.cost_model.fit(speedups, structure, problem.search_space.dimensions))


def calibrate_cost_model(problem: SearchProblem, state: SearchState) -> SearchState:
    """Time a few plans and fit the cost model, for a search that does not time its own trials.

    Plans on one path save multiply-adds and activations in nearly one proportion, which would leave the fit to the
    noise. So one plan keeps every block, and the other removes blocks first.
    """
    state = problem.initialize_sensitivities(state)
    coarse_dimensions = [item for item in problem.search_space.free if get_rules(item).is_coarse]
    assert state.sensitivities is not None
    first_fraction, second_fraction = CALIBRATION_COST_FRACTIONS
    narrow_path = problem.build_path(state, extra_fixed={item: item.size for item in coarse_dimensions})
    shallow_sensitivities = {**state.sensitivities, **dict.fromkeys(coarse_dimensions, 0.0)}
    shallow_path = problem.build_path(replace(state, sensitivities=shallow_sensitivities))
    for path, fraction in ((shallow_path, first_fraction), (narrow_path, second_fraction)):
        plan = get_changed_settings(path[path.find_index_within_cost(fraction * path.costs[0])])
        state, _ = measure_speedup(problem, state, plan)
    return fit_cost_model(problem, state)


def adjust_alignment(
    space: SearchSpace, context: CompressionContext, benchmark: LatencyBenchmark, options: PruneOptions
) -> SearchSpace:
    """Double the alignment of `space` if the runtime pads to twice the usual block, so that odd blocks save nothing.

    Integer kernels always do: they compute 16 output channels at a time (`KernelChannelCount` in ONNX Runtime's MLAS).
    """
    aligned = [item for item in space.free if 1 < space.multiples[item] == get_rules(item).alignment]
    if not aligned:
        return space
    if not options.int8:
        plan: dict[SearchDimension, int] = {item: item.size - space.multiples[item] for item in aligned}
        mask = _create_arbitrary_mask(context, plan)
        macs = create_mac_counter(context.model.network.structure)
        with save_temporary_model(Candidate(plan, mask, context.model.network.prune_units(mask)), context) as handler:
            speedup = _estimate_speedup(benchmark, handler, options.seconds)
        if speedup**2 >= macs.count_for_plan({}) / macs.count_for_plan(plan):
            return space
    doubled = {item: 2 * space.multiples[item] for item in aligned}
    free = [item for item in space.free if item not in doubled or item.size > doubled[item]]
    return replace(space, free=free or space.free, multiples={**space.multiples, **doubled})


def _create_arbitrary_mask(context: CompressionContext, plan: CompressionPlan) -> PruningMask:
    structure = context.model.network.structure
    widths = get_widths(plan)
    orders = {group: np.arange(group.size) for group in widths}
    return PruningMask(structure, select_kept_units(structure, orders, widths))
