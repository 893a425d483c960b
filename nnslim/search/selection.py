"""Derives the search problem and its strategy from the options and the current state."""

from collections.abc import Generator
from dataclasses import dataclass, replace
from functools import cached_property

from nnslim.benchmark.comparison import LatencyBenchmark
from nnslim.config.options import PruneOptions
from nnslim.pipeline.finetune import FineTuner
from nnslim.search.bisection import BestWithinLimitStrategy, SmallestFeasibleStrategy
from nnslim.search.constraints import Constraints
from nnslim.search.drop_prediction import estimate_recovery
from nnslim.search.fixed import FixedPlanStrategy, RecipeReplayStrategy
from nnslim.search.gradual import GradualPruningStrategy
from nnslim.search.gradual_to_plan import GradualToPlanStrategy
from nnslim.search.latency import adjust_alignment, calibrate_cost_model
from nnslim.search.mixed_precision import select_export_settings
from nnslim.search.one_shot import MIN_USEFUL_RECOVERY, OneShotStrategy
from nnslim.search.pareto import ParetoStrategy
from nnslim.search.problem import SearchProblem
from nnslim.search.state import SearchState
from nnslim.search.strategy import SearchStrategy
from nnslim.transforms.layer_index import LayerIndex
from nnslim.transforms.low_rank import RankDimension
from nnslim.transforms.registry import get_export_settings, get_rules
from nnslim.transforms.search_space import SearchSpace, resolve_stage_dimensions


@dataclass(frozen=True, kw_only=True)
class SearchRequest:
    """What the user asked of one `prune`."""

    layer_index: LayerIndex
    search_space: SearchSpace
    options: PruneOptions
    constraints: Constraints
    benchmark: LatencyBenchmark | None
    deadline: float

    @property
    def _optimizes_latency(self) -> bool:
        return self.benchmark is not None and self.options.cost_objective == "latency"

    @cached_property
    def _aligned_space(self) -> SearchSpace:
        if not self._optimizes_latency or self.options.round_to:
            return self.search_space
        assert self.benchmark
        return adjust_alignment(self.search_space, self.layer_index.context, self.benchmark, self.options)

    def has_dimensions_without_slowdown(self) -> bool:
        """Return whether a search remains once the kinds that can slow a model down are excluded."""
        return any(not get_rules(dimension).can_slow_down for dimension in self.search_space.free)

    def select_int8_layers(self, state: SearchState) -> SearchState:
        """Return `state` with the int8 layers of `--int8`, unless it has them or `--layer` names them."""
        if state.export_settings is not None or not self.options.int8 or get_export_settings(self.search_space.fixed):
            return state
        benchmark = self.benchmark if self._optimizes_latency else None
        settings = select_export_settings(self.layer_index.context, self.constraints.tolerance, benchmark)
        return replace(state, export_settings=settings)

    def create_problem(self, state: SearchState) -> SearchProblem:
        """Return the problem that is left to solve in `state`."""
        space, options = self._aligned_space, self.options
        space = replace(space, fixed={**space.fixed, **(state.export_settings or {})})
        if state.excludes_slow_kinds:
            space = replace(space, free=[item for item in space.free if not get_rules(item).can_slow_down])
            options = options if options.time is None else options.disable_training()  # the time is spent
        problem = self._bind_problem(space, options)
        if options.time is None or options.kind or options.layer or problem.allocator.has_cheap_trials:
            return problem
        # The decompositions of an expensive model's layers would take most of the time that training needs.
        free = [item for item in space.free if type(item) is not RankDimension]
        if self.constraints.tolerance and estimate_recovery(problem.context.model) < MIN_USEFUL_RECOVERY:
            free = [item for item in free if not get_rules(item).is_coarse]  # only training replaces a whole block
        return self._bind_problem(replace(space, free=free), options) if 0 < len(free) < len(space.free) else problem

    def _bind_problem(self, space: SearchSpace, options: PruneOptions) -> SearchProblem:
        stage_dimensions = resolve_stage_dimensions(options.replayed_stages, self.layer_index, space)
        dimensions = list(dict.fromkeys([*space.dimensions, *stage_dimensions]))
        return SearchProblem(
            tuner=FineTuner(self.layer_index.context, options, dimensions),
            search_space=space,
            constraints=self.constraints,
            dimensions_by_name=self.layer_index.dimensions_by_name,
            benchmark=self.benchmark,
            deadline=self.deadline,
        )


def select_strategy(problem: SearchProblem) -> SearchStrategy:
    """Return the strategy that the options of `problem` call for."""
    options = problem.options
    has_tolerance = problem.constraints.tolerance is not None
    if options.replayed_stages:
        return RecipeReplayStrategy(problem)
    if options.time is not None:
        if not has_tolerance:
            return GradualToPlanStrategy(problem)
        if not problem.allocator.has_cheap_trials:
            return OneShotStrategy(problem)
        return GradualPruningStrategy(problem) if options.pareto is None else ParetoStrategy(problem)
    if not options.searches:
        return FixedPlanStrategy(problem)
    return SmallestFeasibleStrategy(problem) if has_tolerance else BestWithinLimitStrategy(problem)


def iterate_states(
    problem: SearchProblem, strategy: SearchStrategy, state: SearchState
) -> Generator[SearchState, None, None]:
    """Yield the states of `strategy`.

    The latency model is fitted first if the search times no trials of its own, or stakes its training time on them.
    An expensive model under a tolerance gains more from training for that time.
    """
    needs_calibration = problem.constraints.tolerance or (problem.options.searches and problem.options.time is not None)
    needs_calibration = needs_calibration and not isinstance(strategy, OneShotStrategy)
    if needs_calibration and problem.options.cost_objective == "latency" and not state.speedups:
        state = calibrate_cost_model(problem, state)
    yield from strategy.search(state)
