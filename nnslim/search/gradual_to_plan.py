"""`--time` with a fixed amount, size or speed-up: prune to a known plan while distilling."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nnslim.search.candidates import ArchiveEntry
from nnslim.search.problem import SearchProblem
from nnslim.search.schedule import PRUNING_PHASE_FRACTION, PruningSchedule, has_lower_setting, interpolate_plans
from nnslim.search.short_trials import compare_learning_rates, compare_plans, has_time_for_trials
from nnslim.search.state import SearchState
from nnslim.search.strategy import SearchStrategy
from nnslim.search.target_plan import select_target_plan
from nnslim.transforms.base import CompressionPlan
from nnslim.transforms.registry import get_shape_settings

INITIAL_SIZE_FACTOR = 4  # gradual pruning starts at this many times the final size
REPLAN_COUNT = 4  # how often a run with a size limit allocates its widths again
SPEEDUP_MARGINS = (1.05, 1.15)  # by attempt: the plan must exceed the goal by this, since benchmarks are noisy


@dataclass(frozen=True)
class GradualToPlanStrategy(SearchStrategy):
    """Trains one student. Where evaluation is cheap, the untrained model competes with it."""

    problem: SearchProblem
    max_attempts = len(SPEEDUP_MARGINS)

    @cached_property
    def _schedule(self) -> PruningSchedule:
        return PruningSchedule(self.problem)

    def search(self, state: SearchState) -> Iterator[SearchState]:
        if state.target_plan is None:
            state = self._select_target_plan(state)
        if state.attempt:  # the time is spent, so `conclude` prunes the trained student a little further
            yield state
            return
        schedule = self._schedule
        assert state.target_plan is not None
        if state.student is None:
            state = yield from self._start_student(state, state.target_plan)
        if schedule.remaining_seconds <= 0:
            return
        schedule.prepare_datasets()
        assert state.student and state.target_plan is not None
        if self._max_parameter_count and has_lower_setting(state.target_plan, state.student.plan):
            state = yield from self._prune_with_replanning(state, self._max_parameter_count)
        if not self.problem.allocator.has_cheap_trials and state.lr_scale is None and has_time_for_trials(schedule):
            state = yield from compare_plans(schedule, state, SPEEDUP_MARGINS[0])
            state = yield from compare_learning_rates(schedule, state)
        assert state.target_plan is not None
        seconds, lr_scale = schedule.remaining_seconds, state.lr_scale or 1.0
        for student in schedule.iterate_round(state.student, state.target_plan, seconds, lr_scale):
            yield replace(state, student=student)

    def conclude(self, state: SearchState) -> SearchState:
        student = state.student
        if student is None or state.target_plan is None or (state.archive and not student.step_count):
            return state
        if has_lower_setting(state.target_plan, student.plan):
            student = self._schedule.prune_without_training(student, state.target_plan)
        if state.archive:
            entry = self._schedule.evaluate_candidate(state, student)
        else:
            entry = self.problem.describe_candidate(state, student)
        return state.archive_entry(self._rank_entry(entry))

    @property
    def _max_parameter_count(self) -> int | None:
        """The size limit, if the student may choose its own widths within it."""
        problem = self.problem
        return problem.max_parameter_count if problem.options.searches and not problem.benchmark else None

    def _select_target_plan(self, state: SearchState) -> SearchState:
        problem = self.problem
        if not problem.options.searches:
            return replace(state, target_plan=problem.search_space.fixed)
        margin = SPEEDUP_MARGINS[state.attempt]
        state, plan = select_target_plan(problem, problem.initialize_sensitivities(state), margin)
        if problem.allocator.is_full_search and not state.attempt:
            state, plan = select_target_plan(problem, problem.update_sensitivities(state, plan), margin)
        return replace(state, target_plan=plan)

    def _start_student(self, state: SearchState, plan: CompressionPlan) -> Generator[SearchState, None, SearchState]:
        schedule = self._schedule
        state = replace(state, student=schedule.prune_without_training(None, plan))
        yield state
        # An expensive model gains more from training steps than from the pruning steps that would take their time.
        if schedule.remaining_seconds <= 0 or not self.problem.allocator.has_cheap_trials:
            return state
        assert state.student
        state = state.archive_entry(self._rank_entry(schedule.evaluate_candidate(state, state.student)))
        if schedule.remaining_seconds > 4 * schedule.last_durations["pruning"]:
            state = replace(state, student=schedule.prune_without_training(None, self._find_initial_plan(plan)))
            schedule.last_durations["pruning"] /= INITIAL_SIZE_FACTOR  # later steps prune a far smaller model
        yield state
        return state

    def _find_initial_plan(self, target_plan: CompressionPlan) -> CompressionPlan:
        """Return the smallest plan between the original and `target_plan` with `INITIAL_SIZE_FACTOR` times its size."""
        end = get_shape_settings(target_plan)
        start = {dimension: dimension.size for dimension in end}
        min_count = INITIAL_SIZE_FACTOR * self.problem.count_parameters(target_plan)
        plans = (interpolate_plans(start, end, progress) for progress in np.linspace(1, 0, 65))
        return next((plan for plan in plans if self.problem.count_parameters(plan) >= min_count), {})

    def _prune_with_replanning(self, state: SearchState, max_count: int) -> Generator[SearchState, None, SearchState]:
        """Approach `max_count` parameters, allocating the widths again on the student as it trains."""
        schedule = self._schedule
        seconds = PRUNING_PHASE_FRACTION * schedule.total_seconds / REPLAN_COUNT
        for rounds_left in range(REPLAN_COUNT, 0, -1):
            assert state.student
            count = self.problem.count_parameters(state.student.plan)
            round_count = max(max_count, int(count * (max_count / count) ** (1 / rounds_left)))
            plan = schedule.select_next_plan(state, state.student, max_parameter_count=round_count)
            if rounds_left == 1:
                state = replace(state, target_plan=plan)
            for student in schedule.iterate_pruning(state.student, plan, seconds):
                state = replace(state, student=student)
                yield state
        return state

    def _rank_entry(self, entry: ArchiveEntry) -> ArchiveEntry:
        max_count = self._max_parameter_count
        is_too_large = max_count is not None and self.problem.count_parameters(entry.trial.plan) > max_count
        return replace(entry, rank=(is_too_large, entry.trial.metric_drop, -entry.trial.step_count))
