"""`--time` with `--max-loss` and `--pareto` on a small model: the gradual search, then more sizes for the front."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from nnslim.search.gradual import GradualPruningStrategy
from nnslim.search.schedule import PruningSchedule, has_lower_setting
from nnslim.search.state import SearchState
from nnslim.transforms.base import Candidate, CompressionPlan, get_setting, get_widths
from nnslim.utils import clock

REFINEMENT_TIME_FRACTION = 0.15  # of the search
MAX_REFINEMENT_SECONDS = 10.0  # a longer search has better use for the rest
MAX_FRONT_SIZE = 6  # a front with this many candidates is not refined
MAX_GAP_ATTEMPTS = 4
LOWER_END_WIDTH_FRACTION = 0.85  # of the cheapest candidate's widths; untrained, that is beyond most tolerances


@dataclass(frozen=True, kw_only=True)
class _Gap:
    """The interval below one member of the front."""

    parent: Candidate | None  # None stands for the original
    parent_cost: float
    lower_plan: CompressionPlan
    drop_difference: float  # in percentage points


@dataclass(frozen=True)
class ParetoStrategy(GradualPruningStrategy):
    """Bisects the gaps of the front, by pruning its members further without training.

    The rounds alone leave few candidates, because a longer-trained student often dominates all the earlier ones.
    """

    @cached_property
    def _schedule(self) -> PruningSchedule:
        deadline = self.problem.deadline
        reserved_seconds = REFINEMENT_TIME_FRACTION * max(deadline - clock.get_time(), 0)
        reserved_seconds = min(reserved_seconds, MAX_REFINEMENT_SECONDS)
        return PruningSchedule(replace(self.problem, deadline=deadline - reserved_seconds))

    def search(self, state: SearchState) -> Iterator[SearchState]:
        for state in super().search(state):  # noqa: B020
            yield state
        if state.archive.get_pareto_front():
            yield from self._refine_front(state)

    def _has_time(self) -> bool:
        durations = self._schedule.last_durations
        return clock.get_time() + durations["pruning"] + durations["evaluation"] < self.problem.deadline

    def _refine_front(self, state: SearchState) -> Iterator[SearchState]:
        """Try the gap with the largest difference in drop. Each further attempt at one gap halves its step."""
        attempt_counts: Counter[float] = Counter()  # by the parent's cost
        while self._has_time() and len(state.archive.get_pareto_front()) < MAX_FRONT_SIZE:
            gaps = [
                gap
                for gap in self._find_gaps(state)
                if gap.drop_difference > 0 and attempt_counts[gap.parent_cost] < MAX_GAP_ATTEMPTS
            ]
            if not gaps:
                return
            gap = max(gaps, key=lambda gap: gap.drop_difference / 2 ** attempt_counts[gap.parent_cost])
            attempt_counts[gap.parent_cost] += 1
            parent_plan = gap.parent.plan if gap.parent else {}
            plan = self._interpolate_widths(parent_plan, gap.lower_plan, 0.5 ** attempt_counts[gap.parent_cost])
            if has_lower_setting(plan, parent_plan):
                parent = gap.parent if gap.parent and gap.parent.step_count else None  # its statistics are cached
                state, _ = self._evaluate_candidate(state, self._schedule.prune_without_training(parent, plan))
                yield state

    def _find_gaps(self, state: SearchState) -> Iterator[_Gap]:
        front = state.archive.get_pareto_front()
        cheapest, costliest = front[0], front[-1]
        free_widths = {
            group: width
            for group, width in get_widths(cheapest.trial.plan).items()
            if group in self.problem.search_space.free
        }
        yield _Gap(
            parent=cheapest.candidate,
            parent_cost=cheapest.trial.cost,
            lower_plan={group: math.floor(LOWER_END_WIDTH_FRACTION * width) for group, width in free_widths.items()},
            drop_difference=self._max_drop - cheapest.trial.drop_upper_bound,
        )
        for lower, upper in itertools.pairwise(front):
            yield _Gap(
                parent=upper.candidate,
                parent_cost=upper.trial.cost,
                lower_plan=lower.trial.plan,
                drop_difference=lower.trial.metric_drop - upper.trial.metric_drop,
            )
        yield _Gap(
            parent=None,
            parent_cost=self.problem.compute_cost(state, {}),
            lower_plan=costliest.trial.plan,
            drop_difference=costliest.trial.metric_drop,
        )

    def _interpolate_widths(self, start: CompressionPlan, end: CompressionPlan, progress: float) -> CompressionPlan:
        """Return `start` with its widths moved geometrically toward `end`, to values that the search space allows."""
        space = self.problem.search_space
        plan = {**space.fixed, **start}
        for group, end_width in get_widths(end).items():
            width = get_setting(plan, group)
            if end_width < width and group not in space.allowed_values:
                rounded = group.round_width(
                    width * (max(end_width, 1) / width) ** progress, space.multiples.get(group, 1)
                )
                plan[group] = min(width, rounded)
        return plan
