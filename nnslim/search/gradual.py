"""`--time` with `--max-loss` on a small model: prune and distill in rounds, until the student reaches the tolerance."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from nnslim.errors import TrainingDivergedError
from nnslim.search.bisection import require_result
from nnslim.search.candidates import ArchiveEntry, Trial
from nnslim.search.drop_prediction import estimate_drop
from nnslim.search.schedule import MIN_PRUNING_RATIO, PRUNING_PHASE_FRACTION, has_lower_setting
from nnslim.search.state import SearchState
from nnslim.search.timed_tolerance import StateUpdates, TimedToleranceStrategy
from nnslim.transforms.base import Candidate, CompressionPlan
from nnslim.utils.progress import log_info

FAR_COST_FRACTION, NEAR_COST_FRACTION = 0.15, 0.4  # kept by each untrained step, far from the tolerance and near it
MAX_RECOVERABLE_DROP_RATIO = 2.5  # of an untrained drop to the tolerance
COARSE_ROUND_COUNT = 30  # rounds that would fill the time, far from the tolerance
FINE_ROUND_COUNT = 7  # the same, once the stride is below FINE_STRIDE
FINE_STRIDE = 0.3
NEAR_MISS_RATIO, FIRST_NEAR_MISS_RATIO = 1.08, 1.5  # of a drop to the tolerance
MAX_PLAN_ATTEMPTS = 3
MIN_DIVERGENCE_GAIN = 0.03  # relative; a plan whose last round gained less is limited by its size
FINAL_ROUND_FRACTION = 0.55  # of the time left, at most, for a round that is not the last
MIN_ROUND_FRACTION = 0.02  # of the whole time
MAX_STRIDE = math.log(2)


@dataclass(frozen=True)
class GradualPruningStrategy(TimedToleranceStrategy):
    """Finds the smallest student within the tolerance. A stride is a fall in the logarithm of the reducible cost."""

    def search(self, state: SearchState) -> Iterator[SearchState]:
        state = self.problem.initialize_sensitivities(state)
        cost_floor = self.problem.build_path(state).cost_floor
        if state.stride is None:
            state = yield from self._prune_without_training(state)
            state = replace(state, stride=MAX_STRIDE)
        if self._schedule.remaining_seconds > 0:
            self._schedule.prepare_datasets()
            state = yield from self._prune_with_training(state, cost_floor)
        if not state.archive:
            state = yield from self._try_fallback_plans(state)
        yield require_result(state, self.problem.constraints, is_trained=True)

    def _prune_without_training(self, state: SearchState) -> StateUpdates:
        """Bracket the tolerance with untrained models, since nothing shrinks a model faster.

        A model that fails by little becomes the first student: training recovers that much.
        """
        schedule, path = self._schedule, self.problem.build_path(state)
        fraction = FAR_COST_FRACTION
        feasible_cost = path.costs[0]
        tried_indices = set()
        while (index := path.find_index_at_fraction(feasible_cost, fraction)) not in tried_indices:
            tried_indices.add(index)
            state, entry = self._evaluate_candidate(state, schedule.prune_without_training(None, path[index]))
            drop_ratio = entry.trial.drop_upper_bound / max(self._max_drop, 1e-9)
            if 1 < drop_ratio <= MAX_RECOVERABLE_DROP_RATIO:
                state = replace(state, student=entry.candidate)
            yield state
            if entry.trial.is_feasible:
                feasible_cost = path.costs[index]
                fraction = max(fraction, NEAR_COST_FRACTION) if drop_ratio > 0.2 else fraction
            elif state.student or fraction >= NEAR_COST_FRACTION:
                break
            else:
                fraction = NEAR_COST_FRACTION
            if schedule.remaining_seconds < schedule.last_durations["pruning"]:
                break
        return state

    def _prune_with_training(self, state: SearchState, cost_floor: float) -> StateUpdates:
        schedule = self._schedule
        pruned_students: dict[float, Candidate] = {}  # of the last pruning phase, by log cost
        while schedule.remaining_seconds > 2 * sum(schedule.last_durations.values()):
            assert state.stride is not None
            best = state.archive.best
            start = state.student or (best.candidate if best else None)
            full_seconds = self._get_round_seconds(state)
            seconds = self._shorten_near_deadline(full_seconds)
            # A short round cannot regain what a high learning rate undoes.
            lr_scale = round(min(1.0, seconds / full_seconds) ** 0.5, 2)
            plan: CompressionPlan = {}
            if state.student is None:
                plan = schedule.select_next_plan(state, start, cost_fraction=math.exp(-state.stride))
                if not has_lower_setting(plan, start.plan if start else {}):
                    break
                pruned_students = {}
            try:
                for student in schedule.iterate_round(start, plan, seconds, lr_scale):
                    if plan:
                        pruned_students.setdefault(self._get_log_cost(state, student.plan, cost_floor), student)
                    yield replace(state, student=student)
            except TrainingDivergedError as error:
                if not best:
                    raise
                log_info(f"{error} The best model so far is kept.")
                break
            state, entry = self._evaluate_candidate(replace(state, student=None), student)
            if entry.trial.is_feasible:
                state = self._lengthen_stride(state, entry)
            else:
                state = self._shorten_stride(state, entry, pruned_students, cost_floor)
            yield state
        return state

    def _get_round_seconds(self, state: SearchState) -> float:
        schedule = self._schedule
        assert state.stride is not None
        round_count = FINE_ROUND_COUNT if state.stride < FINE_STRIDE else COARSE_ROUND_COUNT
        total_seconds = state.elapsed_seconds + schedule.total_seconds
        seconds = max(total_seconds / round_count, 3 * sum(schedule.last_durations.values()))
        return seconds * (1 - PRUNING_PHASE_FRACTION) if state.student else seconds

    def _shorten_near_deadline(self, seconds: float) -> float:
        """Let the last rounds shrink geometrically, so that the slack that one leaves can still be used."""
        schedule = self._schedule
        shortened = min(seconds, FINAL_ROUND_FRACTION * schedule.remaining_seconds)
        min_seconds = max(3 * sum(schedule.last_durations.values()), MIN_ROUND_FRACTION * schedule.total_seconds)
        return schedule.remaining_seconds if schedule.remaining_seconds - shortened < min_seconds else shortened

    def _lengthen_stride(self, state: SearchState, feasible: ArchiveEntry) -> SearchState:
        """Set the stride that would use the rest of the tolerance."""
        slack = self._max_drop - estimate_drop(state.history, feasible.trial)
        if state.slope:
            stride = np.clip(slack / state.slope, MIN_PRUNING_RATIO, MAX_STRIDE)
        else:
            stride = np.clip(0.7 * slack / max(self._max_drop, 1e-9), 0.2, MAX_STRIDE)
        return replace(state, stride=float(stride))

    def _shorten_stride(
        self, state: SearchState, failure: ArchiveEntry, pruned_students: dict[float, Candidate], cost_floor: float
    ) -> SearchState:
        """Interpolate between the best trial and `failure`, and continue from the student nearest to that cost.

        `pruned_students` has the failed round's students by log cost. One of them needs only a new learning-rate decay.
        """
        best = state.archive.best
        best_drop = min(estimate_drop(state.history, best.trial), self._max_drop) if best else 0.0
        best_log_cost = self._get_log_cost(state, best.trial.plan if best else {}, cost_floor)
        failed_stride = max(best_log_cost - self._get_log_cost(state, failure.trial.plan, cost_floor), 1e-3)
        slope = max(estimate_drop(state.history, failure.trial) - best_drop, 1e-3) / failed_stride
        stride = float(np.clip((self._max_drop - best_drop) / slope, 0.3 * failed_stride, 0.8 * failed_stride))
        strides = {best_log_cost - log_cost: student for log_cost, student in pruned_students.items()}
        shorter_strides = [value for value in strides if 0 < value < failed_stride - 1e-6]
        student = strides[min(shorter_strides, key=lambda value: abs(value - stride))] if shorter_strides else None
        # A near miss may need only more training, above all after the short rounds that precede the first failure.
        max_ratio = NEAR_MISS_RATIO if state.slope or failed_stride < FINE_STRIDE else FIRST_NEAR_MISS_RATIO
        is_near_miss = estimate_drop(state.history, failure.trial) < max_ratio * self._max_drop
        if is_near_miss and _is_improving(state, failure.trial):
            student = failure.candidate
        return replace(state, stride=stride, slope=slope, student=student)

    def _get_log_cost(self, state: SearchState, plan: CompressionPlan, cost_floor: float) -> float:
        return math.log(max(self.problem.compute_cost(state, plan) - cost_floor, 1.0))


def _is_improving(state: SearchState, last: Trial) -> bool:
    """Return whether the plan of `last`, the latest trial, deserves another round of training."""
    divergences = [trial.divergence for trial in state.history if trial.cost == last.cost]
    has_gained = len(divergences) < 2 or last.divergence < (1 - MIN_DIVERGENCE_GAIN) * divergences[-2]
    return has_gained and len(divergences) < MAX_PLAN_ATTEMPTS
