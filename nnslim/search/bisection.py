"""Untimed strategies: the smallest plan within a tolerance, and the best plan within a size or latency."""

import itertools
import math
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace

from nnslim.errors import NnslimError
from nnslim.search.allocation import AllocationPath, Bisection
from nnslim.search.allocator import SENSITIVITY_STEP_RATIO
from nnslim.search.candidates import Trial
from nnslim.search.constraints import Constraints
from nnslim.search.problem import SearchProblem
from nnslim.search.state import SearchState
from nnslim.search.strategy import SearchStrategy
from nnslim.search.target_plan import select_target_plan
from nnslim.transforms.base import CompressionPlan, get_changed_settings, get_setting, get_transform_dimensions
from nnslim.transforms.registry import get_shape_settings
from nnslim.utils.progress import track_progress

COARSE_TOLERANCE = 0.15  # relative cost difference at which a preliminary bisection stops
FINE_TOLERANCE = 0.02  # the same, for the last bisection of a full search
INITIAL_COST_REDUCTION = 0.3  # of the reducible cost, where trials are expensive; such models are seldom oversized
SENSITIVITY_ROUNDS = 2
# The search over widths alone stops at an infeasible plan that costs this many times the best result: before its
# sensitivities are measured, and after.
MAX_COST_RATIOS = (2.0, 1.25)
SPEEDUP_MARGINS = (1.03, 1.12)  # by attempt: a trial must exceed the goal by this, since benchmarks are noisy


@dataclass(frozen=True)
class SmallestFeasibleStrategy(SearchStrategy):
    """`--max-loss`: bisects the allocation path, and re-measures the sensitivities near the boundary."""

    problem: SearchProblem

    def search(self, state: SearchState) -> Iterator[SearchState]:
        progress = track_progress(itertools.count(), "Trying widths")
        state = yield from self._search_boundary(state, progress)
        if width_problem := _restrict_to_widths(self.problem):
            width_state = yield from replace(self, problem=width_problem)._search_boundary(
                replace(state, sensitivities=None), progress, _get_best_cost(state)
            )
            state = replace(width_state, sensitivities=state.sensitivities)
        if not state.history:
            raise NnslimError("No layer can be made narrower at this --round-to. Use a smaller one.")
        yield require_result(state, self.problem.constraints, is_trained=self.problem.options.trains)

    @property
    def _final_tolerance(self) -> float:
        return FINE_TOLERANCE if self.problem.allocator.is_full_search else COARSE_TOLERANCE / 3

    def _search_boundary(
        self, state: SearchState, progress: Iterator[int], cost_to_beat: float = math.inf
    ) -> Generator[SearchState, None, SearchState]:
        """Find the last feasible plan. Stop early if the boundary is far above `cost_to_beat`."""
        problem = self.problem
        is_full_search = problem.allocator.is_full_search
        max_cost, refined_max_cost = (ratio * cost_to_beat for ratio in MAX_COST_RATIOS)
        state = problem.initialize_sensitivities(state)
        path = problem.build_path(state)
        start_cost = None
        if not is_full_search:
            start_cost = path.costs[0] - INITIAL_COST_REDUCTION * (path.costs[0] - path.costs[-1])
        if not is_full_search and problem.tuner.epochs:
            start_cost = self._locate_boundary_untrained(state, path, start_cost)
        bisections: list[Bisection] = []
        for _ in range(SENSITIVITY_ROUNDS if is_full_search else 0):
            bisection = Bisection(path, COARSE_TOLERANCE, start_cost)
            state = yield from self._run_bisection(state, bisection, progress=progress, max_cost=max_cost)
            bisections.append(bisection)
            if bisection.false_cost > max_cost:
                return (yield from self._finish_bisections(state, bisections, progress))
            max_cost = refined_max_cost
            start_cost = _get_boundary_cost(path, bisection.low)
            boundary_index = min(bisection.high, path.last_index)
            boundary_plan, boundary_cost = path[boundary_index], path.costs[boundary_index]
            state = problem.update_sensitivities(state, boundary_plan)
            path = problem.build_path(state)
            if _is_within_sensitivity_step(boundary_plan, path[path.find_index_within_cost(boundary_cost)]):
                break  # the sensitivities were measured where they are used
        bisections.append(Bisection(path, self._final_tolerance, start_cost))
        return (yield from self._finish_bisections(state, bisections, progress))

    def _finish_bisections(
        self, state: SearchState, bisections: Sequence[Bisection], progress: Iterator[int]
    ) -> Generator[SearchState, None, SearchState]:
        """Narrow each bisection while it can beat the best result, since the last path is not always the best."""
        is_full_search = self.problem.allocator.is_full_search
        tolerance = self.problem.constraints.tolerance
        for bisection in reversed(bisections):
            bisection.relative_tolerance = self._final_tolerance
            max_cost = _get_best_cost(state)
            state = yield from self._run_bisection(state, bisection, progress=progress, max_cost=max_cost)
            # One step can exceed FINE_TOLERANCE. A confidence bound is smooth enough to try a plan between two steps.
            path = bisection.path
            is_adjacent = bisection.low > 0 and bisection.high == bisection.low + 1 < len(path)
            can_improve = bisection.false_cost < _get_best_cost(state)
            if is_full_search and tolerance and tolerance.has_margin and is_adjacent and can_improve:
                state, _ = self._try_plan(state, self._get_midpoint(path[bisection.low], path[bisection.high]))
                yield state
        return state

    def _run_bisection(
        self, state: SearchState, bisection: Bisection, *, progress: Iterator[int], max_cost: float
    ) -> Generator[SearchState, None, SearchState]:
        for index in bisection.iterate_indices():
            if bisection.false_cost > max_cost:
                break
            next(progress)
            state, trial = self._try_plan(state, bisection.path[index])
            bisection.record_outcome(index, trial.is_feasible)
            yield state
        return state

    def _try_plan(self, state: SearchState, plan: CompressionPlan) -> tuple[SearchState, Trial]:
        """Evaluate `plan`, unless the history has it already."""
        settings = get_changed_settings(plan)
        for trial in state.history:
            if get_changed_settings(trial.plan) == settings:
                return state, trial
        entry = self.problem.evaluate_candidate(state, self.problem.tuner.run_plan(plan))
        entry = replace(entry, trial=replace(entry.trial, plan=plan))  # a transform may drop settings that save nothing
        return state.archive_if_feasible(entry, failure_distance=entry.trial.divergence), entry.trial

    def _locate_boundary_untrained(self, state: SearchState, path: AllocationPath, start_cost: float | None) -> float:
        """Return the cost at which approximate, untrained candidates stop being feasible."""

        def is_feasible(index: int) -> bool:
            candidate = self.problem.tuner.builder.build_approximate(path[index])
            return self.problem.evaluate_candidate(state, candidate).trial.is_feasible

        low, _ = path.bisect_path(is_feasible, COARSE_TOLERANCE, start_cost)
        return _get_boundary_cost(path, low)

    def _get_midpoint(self, feasible: CompressionPlan, infeasible: CompressionPlan) -> CompressionPlan:
        space = self.problem.search_space
        unrestricted = [
            item for item in feasible if space.multiples.get(item) == 1 and item not in space.allowed_values
        ]
        midpoint = {item: item.round_width((feasible[item] + infeasible[item] + 1) // 2) for item in unrestricted}
        return {**feasible, **midpoint}


@dataclass(frozen=True)
class BestWithinLimitStrategy(SearchStrategy):
    """`--max-params` or `--speedup`: the limit fixes the index, so only the path is refined."""

    problem: SearchProblem
    max_attempts = len(SPEEDUP_MARGINS)

    def search(self, state: SearchState) -> Iterator[SearchState]:
        state = yield from self._refine_path(state)
        is_size_limited = self.problem.context.evaluator and not self.problem.benchmark
        width_problem = _restrict_to_widths(self.problem) if is_size_limited else None
        if width_problem is None:
            return
        width_state = width_problem.initialize_sensitivities(replace(state, sensitivities=None))
        path = width_problem.build_path(width_state)
        if width_problem.count_parameters(path[path.last_index]) <= width_problem.max_parameter_count:
            width_state = yield from replace(self, problem=width_problem)._refine_path(width_state)
            yield replace(width_state, sensitivities=state.sensitivities)

    def _refine_path(self, state: SearchState) -> Generator[SearchState, None, SearchState]:
        problem = self.problem
        margin = SPEEDUP_MARGINS[state.attempt]
        state = problem.initialize_sensitivities(state)
        if problem.tuner.uses_penalty:  # its trials are too expensive to repeat, but untrained ones are not
            state = self._select_sensitivities_untrained(state, margin)
        round_count = SENSITIVITY_ROUNDS + 1 if problem.allocator.is_full_search and problem.context.evaluator else 1
        for rounds_left in track_progress(range(round_count)[::-1], "Trying widths"):
            state, plan = select_target_plan(problem, state, margin)
            entry = problem.evaluate_candidate(state, problem.tuner.run_plan(plan))
            rank = (not entry.trial.is_feasible, entry.trial.metric_drop, entry.trial.divergence)
            state = state.archive_entry(replace(entry, rank=rank))
            yield state
            if rounds_left:
                state = problem.update_sensitivities(state, plan)
        return state

    def _select_sensitivities_untrained(self, state: SearchState, margin: float) -> SearchState:
        """Refine the sensitivities, and keep those whose plan measures best: a refinement can be worse."""
        problem = self.problem
        rounds = []
        for rounds_left in range(SENSITIVITY_ROUNDS + 1 if problem.allocator.has_cheap_trials else 2)[::-1]:
            state, plan = select_target_plan(problem, state, margin)
            rounds.append((problem.measure_divergence(get_shape_settings(plan)), state.sensitivities))
            if rounds_left:
                state = problem.update_sensitivities(state, plan)
        _, best_sensitivities = min(rounds, key=lambda item: item[0])
        return replace(state, sensitivities=best_sensitivities)


def require_result(state: SearchState, constraints: Constraints, *, is_trained: bool) -> SearchState:
    """Return `state` with a candidate in its archive, or raise if none is within the tolerance.

    A candidate that misses only a `--require` limit is archived, so that the miss is reported with its figures.
    """
    if state.archive:
        return state
    assert state.nearest_failure and constraints.tolerance
    trial, tolerance = state.nearest_failure.trial, constraints.tolerance
    if constraints.is_within_tolerance(trial.drop_upper_bound):
        return replace(state, archive=state.archive.add_entry(state.nearest_failure))
    summary = (
        f"No pruned model stays within {tolerance.max_drop:g} points: the nearest, with "
        f"{trial.parameter_count:,} parameters,"
    )
    if tolerance.has_margin and tolerance.allows_drop(trial.metric_drop) and trial.required_sample_count:
        raise NnslimError(
            f"{summary} lost {trial.metric_drop:.2f}, but the validation samples bound the drop in "
            f"{trial.worst_metric} only to {trial.drop_upper_bound:.2f}; about {trial.required_sample_count:,} would "
            "do. Pass more as --val, allow more, or lower --confidence."
        )
    advice = "train longer" if is_trained else "train it with --time 2m"
    raise NnslimError(
        f"{summary} counts as {trial.drop_upper_bound:.2f} in {trial.worst_metric}. Allow more, or {advice}."
    )


def _restrict_to_widths(problem: SearchProblem) -> SearchProblem | None:
    """Return `problem` with only its widths free, or None if that is no restriction or its trials are expensive.

    An allocation path never takes a step back. A low rank makes its layer's units cheap and a removed block makes them
    free, so a path that starts with those can miss a smaller network that is only narrow.
    """
    space = problem.search_space
    other_dimensions = get_transform_dimensions(space.free)
    widths = [dimension for dimension in space.free if dimension not in other_dimensions]
    if not (widths and other_dimensions and problem.allocator.is_full_search):
        return None
    return replace(problem, search_space=replace(space, free=widths))


def _get_best_cost(state: SearchState) -> float:
    return state.archive.best.trial.cost if state.archive.best else math.inf


def _get_boundary_cost(path: AllocationPath, last_feasible_index: int) -> float:
    return path.costs[min(max(last_feasible_index, 1), path.last_index)]


def _is_within_sensitivity_step(first: CompressionPlan, second: CompressionPlan) -> bool:
    """Return whether every setting of the two plans differs by no more than a sensitivity trial changes it."""
    pairs = ((get_setting(first, dimension), get_setting(second, dimension)) for dimension in {*first, *second})
    return all(SENSITIVITY_STEP_RATIO * max(pair) <= min(pair) for pair in pairs)
