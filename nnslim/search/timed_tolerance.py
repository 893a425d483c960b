"""What the timed strategies under `--max-loss` share."""

from collections.abc import Generator
from dataclasses import dataclass, replace
from functools import cached_property

from nnslim.evaluation.tolerance import AccuracyTolerance
from nnslim.search.candidates import ArchiveEntry
from nnslim.search.constraints import Constraints
from nnslim.search.problem import SearchProblem
from nnslim.search.schedule import PruningSchedule
from nnslim.search.state import SearchState
from nnslim.search.strategy import SearchStrategy
from nnslim.transforms.base import Candidate
from nnslim.utils.progress import log_info

FALLBACK_COST_FRACTIONS = (0.5, 0.7, 0.85, 0.95, 1.0)  # of the reducible cost
MULTIPLE_TESTING_FACTOR = 2  # each round near the tolerance can pass by chance, so its allowed risk is divided by this

StateUpdates = Generator[SearchState, None, SearchState]


@dataclass(frozen=True)
class TimedToleranceStrategy(SearchStrategy):
    """Base class of the strategies that train and evaluate several students against one tolerance."""

    problem: SearchProblem

    @cached_property
    def _schedule(self) -> PruningSchedule:
        return PruningSchedule(self.problem)

    @cached_property
    def _round_constraints(self) -> Constraints:
        constraints, tolerance = self.problem.constraints, self._tolerance
        if not tolerance.has_margin:
            return constraints
        confidence = 1 - (1 - tolerance.confidence) / MULTIPLE_TESTING_FACTOR
        return replace(constraints, tolerance=replace(tolerance, confidence=confidence))

    @property
    def _tolerance(self) -> AccuracyTolerance:
        assert self.problem.constraints.tolerance
        return self.problem.constraints.tolerance

    @property
    def _max_drop(self) -> float:
        return self._tolerance.max_drop

    def _evaluate_candidate(
        self, state: SearchState, candidate: Candidate, constraints: Constraints | None = None
    ) -> tuple[SearchState, ArchiveEntry]:
        entry = self._schedule.evaluate_candidate(state, candidate, constraints or self._round_constraints)
        return state.archive_if_feasible(entry, failure_distance=entry.trial.drop_upper_bound), entry

    def _try_fallback_plans(self, state: SearchState) -> StateUpdates:
        """Try larger untrained models, since a result that is only slightly pruned is better than none."""
        log_info("No trained model met the budget in this time, so milder pruning is tried untrained.")
        assert state.nearest_failure
        path = self.problem.build_path(state)
        failed_cost = self.problem.compute_cost(state, state.nearest_failure.trial.plan)
        indices = (path.find_index_at_fraction(path.costs[0], fraction) for fraction in FALLBACK_COST_FRACTIONS)
        for index in dict.fromkeys(indices):
            if not state.archive and self.problem.compute_cost(state, path[index]) >= failed_cost:
                candidate = self._schedule.prune_without_training(None, path[index])
                state, _ = self._evaluate_candidate(state, candidate, self.problem.constraints)
                yield state
        return state
