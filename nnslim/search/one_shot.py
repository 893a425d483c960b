"""`--time` with `--max-loss` on an expensive model: prune to a small student at once, train it, and correct its size.

Each pruning step and each evaluation of such a model costs as much as hundreds of training steps, so there are only a
few.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nnslim.search.allocation import AllocationPath
from nnslim.search.bisection import require_result
from nnslim.search.candidates import ArchiveEntry, Trial
from nnslim.search.constraints import Constraints
from nnslim.search.drop_prediction import (
    estimate_continued_factor,
    estimate_drop,
    estimate_recovery,
    find_cost_for_drop,
    get_margin,
)
from nnslim.search.int8_noise import iterate_mild_students
from nnslim.search.schedule import has_lower_setting
from nnslim.search.state import SearchState
from nnslim.search.timed_tolerance import StateUpdates, TimedToleranceStrategy
from nnslim.transforms.base import Candidate, CompressionPlan, get_setting
from nnslim.transforms.saving import create_unmodified_candidate

STUDENT_PRUNING_FACTOR = 2.0  # a student needs new statistics, so pruning it takes this many times as long
MIN_COST_CHANGE = 0.06  # a smaller correction is not worth a pruning step
ROUND_TIME_FRACTION = 0.5  # of the time left, for each round but the last
RETRAINING_LR_SCALE = 0.5  # a short round cannot regain what the full rate undoes of the earlier ones
MIN_ROUND_OVERHEADS = 1.5  # a round trains for at least this many times its pruning and evaluation
SAFE_DROP_FRACTION = 0.8  # of the tolerance, for the first round and the last
# The first student keeps recovery ** -FIRST_COST_EXPONENT of the reducible cost. It errs on the small side, because a
# large drop is measured with less noise.
MIN_FIRST_COST_FRACTION = 0.295
FIRST_COST_EXPONENT = 3
MIN_USEFUL_RECOVERY = 1.25
TRUSTED_RECOVERY_EXPONENT = 0.7  # discounts the estimate, since a failed first round costs half of the training
MAX_FEASIBLE_COST_EXCESS = 0.2  # in log cost over its target, for a first student that passes untrained
MAX_UNTRAINED_TRIALS = 4
MAX_UNTRAINED_TIME_FRACTION = 0.1
PLANNED_TRAINING_FRACTION = 2 / 3  # of `--time`, which `estimate_recovery` assumes
FALLBACK_DROP_FRACTION = 0.5  # of the tolerance, for an untrained student after every trained one has failed


@dataclass(frozen=True)
class OneShotStrategy(TimedToleranceStrategy):
    """With `--int8`, the unpruned int8 model is the result to beat."""

    def search(self, state: SearchState) -> Iterator[SearchState]:
        problem, schedule = self.problem, self._schedule
        state = problem.initialize_sensitivities(state)
        path = problem.build_path(state)
        if state.student is None and not any(trial.step_count for trial in state.history):
            if estimate_recovery(problem.context.model) > MIN_USEFUL_RECOVERY:
                state = yield from self._select_first_student(state, path)
            else:
                state = yield from self._search_untrained_students(state, path)
        if schedule.remaining_seconds > self._overhead_seconds:
            schedule.prepare_datasets()
            state = yield from self._train_students(state, path)
        fallback_cost = self._find_fallback_cost(state, path)
        if fallback_cost and schedule.remaining_seconds > 0:
            state, _ = self._evaluate_candidate(state, self._prune_original(state, path, fallback_cost))
        if not state.archive and not state.export_settings:
            state = yield from self._try_fallback_plans(state)
            state = require_result(state, problem.constraints, is_trained=True)
        yield state

    def conclude(self, state: SearchState) -> SearchState:
        """Add the unpruned int8 model as the last candidate. The final check evaluates it if it is needed."""
        if not state.export_settings:
            return state
        entry = self.problem.describe_candidate(state, create_unmodified_candidate(self.problem.context))
        archive = replace(state.archive, entries=(*state.archive, replace(entry, rank=(entry.trial.cost,))))
        return replace(state, archive=archive)

    @cached_property
    def _round_constraints(self) -> Constraints:
        """An expensive model is scored on few samples. Among several noisy students, one would pass by chance."""
        constraints = super()._round_constraints
        assert constraints.tolerance
        return replace(constraints, tolerance=replace(constraints.tolerance, limits_standard_error=True))

    @property
    def _overhead_seconds(self) -> float:
        return self._schedule.last_durations["pruning"] + self._schedule.last_durations["evaluation"]

    def _select_plan(
        self, state: SearchState, path: AllocationPath, cost: float, parent_plan: CompressionPlan | None = None
    ) -> CompressionPlan:
        """Return a plan of nearly `cost` within `parent_plan`. Finer steps replace one that would pass it by far."""

        def compute_cost(plan: CompressionPlan) -> float:
            return self.problem.compute_cost(state, _merge_plans(parent_plan or {}, plan))

        index = max(path.find_first_index(lambda plan: compute_cost(plan) <= cost), 1)
        plan = path[index]
        if compute_cost(plan) < (1 - MIN_COST_CHANGE / 2) * cost:
            fine_path = self.problem.build_path(state, extra_fixed=path.get_settings_before_step(index))
            fine_plan = fine_path[fine_path.find_first_index(lambda plan: compute_cost(plan) <= cost)]
            plan = fine_plan if compute_cost(plan) < compute_cost(fine_plan) <= cost else plan
        return _merge_plans(parent_plan or {}, plan)

    def _prune_original(self, state: SearchState, path: AllocationPath, cost: float) -> Candidate:
        return self._schedule.prune_without_training(None, self._select_plan(state, path, cost))

    def _find_cost_for_drop(self, state: SearchState, path: AllocationPath, trial: Trial, drop: float) -> float:
        return find_cost_for_drop(state.history, trial, path=path, tolerance=self._tolerance, drop=drop)

    def _get_round_seconds(self, setup_seconds: float = 0.0) -> float:
        """Return the length of a round that starts after `setup_seconds`: infinite if no other can follow it."""
        seconds = ROUND_TIME_FRACTION * (self._schedule.remaining_seconds - setup_seconds)
        durations = self._schedule.last_durations
        correction_seconds = STUDENT_PRUNING_FACTOR * durations["pruning"] + durations["evaluation"]
        return math.inf if seconds < (MIN_ROUND_OVERHEADS + 1) * correction_seconds else seconds

    def _select_first_student(self, state: SearchState, path: AllocationPath) -> StateUpdates:
        """Evaluate untrained students until one should pass after the first round. Later rounds keep its training."""
        schedule, model = self._schedule, self.problem.context.model
        assert self.problem.options.seconds
        planned_seconds = PLANNED_TRAINING_FRACTION * self.problem.options.seconds
        fraction = max(estimate_recovery(model) ** -FIRST_COST_EXPONENT, MIN_FIRST_COST_FRACTION)
        cost = path.scale_reducible_cost(path.costs[0], fraction)
        for trials_left in reversed(range(MAX_UNTRAINED_TRIALS)):
            student = self._prune_original(state, path, cost)
            state = replace(state, student=student)
            is_late = schedule.remaining_seconds < (1 - MAX_UNTRAINED_TIME_FRACTION) * schedule.total_seconds
            if state.history and (is_late or not trials_left):
                break
            state, entry = self._evaluate_candidate(state, student)
            yield state
            round_seconds = max(min(schedule.remaining_seconds, self._get_round_seconds()), 0)
            recovery = estimate_recovery(model, round_seconds / planned_seconds) ** TRUSTED_RECOVERY_EXPONENT
            cost = self._find_cost_for_drop(state, path, entry.trial, SAFE_DROP_FRACTION * recovery * self._max_drop)
            # A student that is too large is pruned further after its round. One that is too small wastes the round.
            max_excess = MAX_FEASIBLE_COST_EXCESS if entry.trial.is_feasible else 2 * MIN_COST_CHANGE * recovery
            is_near_target = -max_excess < math.log(cost / entry.trial.cost) < MIN_COST_CHANGE
            if is_near_target or schedule.remaining_seconds < 2 * self._overhead_seconds:
                break
        yield state
        return state

    def _search_untrained_students(self, state: SearchState, path: AllocationPath) -> StateUpdates:
        """Bracket the tolerance without training, which the time allows too little of."""
        recovery = estimate_recovery(self.problem.context.model)
        cost = path.scale_reducible_cost(path.costs[0], 1 / recovery)
        for _ in range(MAX_UNTRAINED_TRIALS):
            student = self._prune_original(state, path, cost)
            state, entry = self._evaluate_candidate(replace(state, student=student), student)
            yield state
            cost = self._find_cost_for_drop(state, path, entry.trial, SAFE_DROP_FRACTION * recovery * self._max_drop)
            is_near_target = abs(math.log(cost / entry.trial.cost)) < 2 * MIN_COST_CHANGE * recovery
            if not entry.trial.is_feasible:
                if state.export_settings and len(state.history) == 1:
                    state = yield from self._try_mild_students(state, path, (entry.trial.cost + path.costs[0]) / 2)
                larger_cost = state.archive.best.trial.cost if state.archive.best else path.costs[0]
                cost = float(np.clip(cost, *np.linspace(entry.trial.cost, larger_cost, 5)[[1, 3]]))
                is_near_target = larger_cost - entry.trial.cost < MIN_COST_CHANGE / 2 * larger_cost
            if is_near_target or self._schedule.remaining_seconds < 2 * self._overhead_seconds:
                break
        return state

    def _try_mild_students(self, state: SearchState, path: AllocationPath, first_cost: float) -> StateUpdates:
        """Archive a student that adds little to the error of int8. No limit on its standard error is needed."""
        schedule, tolerance = self._schedule, self._round_constraints.tolerance
        assert tolerance
        constraints = replace(self._round_constraints, tolerance=replace(tolerance, limits_standard_error=False))

        def prune_to_cost(cost: float) -> Candidate | None:
            has_time = schedule.remaining_seconds > schedule.last_durations["pruning"]
            return self._prune_original(state, path, cost) if has_time else None

        for student in iterate_mild_students(self.problem, path, first_cost=first_cost, prune_to_cost=prune_to_cost):
            state, entry = self._evaluate_candidate(state, student, constraints)
            yield state
            if entry.trial.is_feasible:
                break
        return state

    def _train_students(self, state: SearchState, path: AllocationPath) -> StateUpdates:
        schedule = self._schedule
        while state.student and schedule.remaining_seconds > 0:
            seconds = self._get_round_seconds()
            is_last = seconds == math.inf
            if is_last and self._find_fallback_cost(state, path):
                seconds = schedule.remaining_seconds - self._overhead_seconds
                if seconds <= 0:
                    break
            lr_scale = RETRAINING_LR_SCALE if state.student.step_count else 1.0
            for student in schedule.iterate_round(state.student, {}, seconds, lr_scale):
                yield replace(state, student=student)
            state, entry = self._evaluate_candidate(replace(state, student=None), student)
            yield state
            if not is_last:
                state = replace(state, student=self._select_next_student(state, path, entry))
                yield state
        return state

    def _find_fallback_cost(self, state: SearchState, path: AllocationPath) -> float | None:
        """Return a size that should pass untrained, if the result would otherwise be the unpruned int8 model."""
        untrained_trials = [trial for trial in state.history if not trial.step_count]
        if state.archive or not (state.export_settings and untrained_trials):
            return None
        largest = max(untrained_trials, key=lambda trial: trial.cost)
        cost = self._find_cost_for_drop(state, path, largest, FALLBACK_DROP_FRACTION * self._max_drop)
        return cost if largest.cost < cost < (1 - MIN_COST_CHANGE) * path.costs[0] else None

    def _select_next_student(self, state: SearchState, path: AllocationPath, last: ArchiveEntry) -> Candidate | None:
        """Return the student to train next: `last` itself, or a smaller or larger one, as its drop suggests."""
        best = state.archive.best
        has_trained_result = best is not None and best.trial.step_count > 0
        can_retry = has_trained_result and self._get_round_seconds(self._overhead_seconds) < math.inf
        target_drop = self._max_drop * (1 if can_retry else SAFE_DROP_FRACTION)
        continued_factor = estimate_continued_factor(state.history, last.trial)
        cost = self._find_cost_for_drop(state, path, last.trial, target_drop / (continued_factor if can_retry else 1))
        if last.trial.is_feasible:
            return self._prune_student(state, path, last.candidate, min(cost, (1 - MIN_COST_CHANGE) * last.trial.cost))
        margin = get_margin(last.trial, self._tolerance)
        if margin + (estimate_drop(state.history, last.trial) - margin) * continued_factor <= self._max_drop:
            return last.candidate
        if best and has_trained_result:  # it is larger, and its training carries over
            cost = min(cost, math.sqrt(best.trial.cost * last.trial.cost))
            return self._prune_student(state, path, best.candidate, cost)
        # A new student starts untrained, and has no more time than `last` had.
        cost = self._find_cost_for_drop(state, path, last.trial, target_drop)
        return last.candidate if best and cost >= best.trial.cost else self._prune_original(state, path, cost)

    def _prune_student(
        self, state: SearchState, path: AllocationPath, parent: Candidate, cost: float
    ) -> Candidate | None:
        """Return `parent` pruned to nearly `cost`, or None if nothing is left to prune."""
        plan = self._select_plan(state, path, cost, parent.plan)
        return self._schedule.prune_without_training(parent, plan) if has_lower_setting(plan, parent.plan) else None


def _merge_plans(first: CompressionPlan, second: CompressionPlan) -> CompressionPlan:
    """Return the plan that has the lower setting of each dimension."""
    return {item: min(get_setting(first, item), get_setting(second, item)) for item in {**first, **second}}
