"""The fixed inputs of a search, and the operations on them that every strategy uses."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from nnslim.benchmark.comparison import LatencyBenchmark
from nnslim.config.options import PruneOptions
from nnslim.graph.counters import SizeCounter, create_parameter_counter
from nnslim.pipeline.finetune import FineTuner
from nnslim.search.allocation import AllocationPath
from nnslim.search.allocator import Allocator
from nnslim.search.candidates import ArchiveEntry, Trial
from nnslim.search.constraints import Constraints
from nnslim.search.state import SearchState
from nnslim.transforms.base import Candidate, CompressionContext, CompressionPlan, SearchDimension
from nnslim.transforms.registry import get_shape_dimensions
from nnslim.transforms.saving import evaluate_candidate
from nnslim.transforms.search_space import SearchSpace

STUDENT_COST_FRACTION = 0.45  # of the reducible cost, in a typical student


@dataclass(frozen=True, kw_only=True)
class SearchProblem:
    """What is searched, and under which limits. Methods that learn something return a new `SearchState`."""

    tuner: FineTuner
    search_space: SearchSpace
    constraints: Constraints
    dimensions_by_name: Mapping[str, SearchDimension]
    benchmark: LatencyBenchmark | None = None  # present if latency is the goal or a limit
    deadline: float = math.inf  # when the search must end, by `clock.get_time`

    @property
    def context(self) -> CompressionContext:
        return self.tuner.context

    @property
    def options(self) -> PruneOptions:
        return self.tuner.options

    @cached_property
    def allocator(self) -> Allocator:
        return Allocator(
            self.tuner.builder,
            self.search_space,
            training_seconds=self.options.seconds or 0.0,
            trials_train=self.tuner.uses_penalty,
        )

    @cached_property
    def parameter_counter(self) -> SizeCounter:
        structure = self.context.model.network.structure
        return create_parameter_counter(structure, get_shape_dimensions(self.search_space.dimensions))

    @property
    def max_parameter_count(self) -> int:
        """The strictest limit from `--max-params` and `--require`, or else the original's count."""
        original_count = self.count_parameters({})
        limits = [requirement.max_value for requirement in self.options.filter_requirements(("params",))]
        return math.floor(min([self.options.resolve_max_params(original_count) or original_count, *limits]))

    def count_parameters(self, plan: CompressionPlan) -> int:
        """Return the parameter count of the model under `plan`."""
        return self.parameter_counter.count_for_plan(plan)

    def compute_cost(self, state: SearchState, plan: CompressionPlan) -> float:
        """Return the cost of `plan`, with the fixed settings added, under the cost model of `state`."""
        return self.allocator.bind_cost(state.cost_model).compute_cost({**self.search_space.fixed, **plan})

    def initialize_sensitivities(self, state: SearchState) -> SearchState:
        """Return `state` with sensitivities. A search that cannot refine them as it goes measures them now.

        They are measured around the original, or around a far smaller plan if training will follow.
        """
        if state.sensitivities is not None:
            return state
        state = replace(state, sensitivities=self.allocator.get_default_sensitivities())
        if self.allocator.is_full_search:
            return state
        if self.options.time is None:
            return self.update_sensitivities(state, {})
        path = self.build_path(state)
        return self.update_sensitivities(state, path[path.find_index_at_fraction(path.costs[0], STUDENT_COST_FRACTION)])

    def update_sensitivities(self, state: SearchState, plan: CompressionPlan) -> SearchState:
        """Return `state` with the sensitivities measured around `plan`: on the validation set if that is cheap."""
        assert state.sensitivities is not None
        return replace(
            state, sensitivities=self.allocator.refine_sensitivities(state.sensitivities, plan, self.measure_divergence)
        )

    def measure_divergence(self, plan: CompressionPlan) -> float:
        """Return the output divergence of an approximate, untrained candidate for `plan`."""
        if self.allocator.has_cheap_trials and self.context.evaluator:
            return evaluate_candidate(self.tuner.builder.build_approximate(plan), self.context).divergence
        return self.allocator.measure_proxy_divergence(plan)

    def build_path(
        self,
        state: SearchState,
        *,
        multiples: Mapping[SearchDimension, int] | None = None,
        extra_fixed: CompressionPlan | None = None,
    ) -> AllocationPath:
        """Return the original's allocation path under `state`; see `Allocator.build_path`."""
        assert state.sensitivities is not None
        return self.allocator.build_path(
            state.sensitivities, state.cost_model, multiples=multiples, extra_fixed=extra_fixed
        )

    def describe_candidate(self, state: SearchState, candidate: Candidate) -> ArchiveEntry:
        """Return `candidate` with its export settings, size and cost, but without evaluating it."""
        candidate = self.search_space.add_export_settings(candidate)
        trial = Trial(
            plan=candidate.plan,
            parameter_count=self.parameter_counter.count_for_mask(candidate.mask, candidate.plan),
            cost=self.allocator.bind_cost(state.cost_model).compute_cost(candidate.plan),
            step_count=candidate.step_count,
        )
        return ArchiveEntry(candidate, trial)

    def evaluate_candidate(
        self, state: SearchState, candidate: Candidate, constraints: Constraints | None = None
    ) -> ArchiveEntry:
        """Score `candidate`, if there is data, against `constraints`, which default to the problem's."""
        entry = self.describe_candidate(state, candidate)
        if self.context.evaluator is None:
            return entry
        constraints = constraints or self.constraints
        evaluation = evaluate_candidate(entry.candidate, self.context, constraints.tolerance)
        return replace(entry, trial=entry.trial.add_evaluation(evaluation, constraints))
