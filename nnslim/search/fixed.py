"""Strategies for a plan that the options determine completely."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from nnslim.pipeline.step import PruneDistillStep
from nnslim.search.problem import SearchProblem
from nnslim.search.state import SearchState
from nnslim.search.strategy import SearchStrategy


@dataclass(frozen=True)
class FixedPlanStrategy(SearchStrategy):
    """`--pct`, `--keep` or `--layer NAME=N`: builds the plan, and keeps the best checkpoint of any `--epochs`."""

    problem: SearchProblem

    def search(self, state: SearchState) -> Iterator[SearchState]:
        for candidate in self.problem.tuner.iterate_best_checkpoints(self.problem.search_space.fixed):
            entry = self.problem.describe_candidate(state, candidate)
            yield replace(state, archive=replace(state.archive, entries=(entry,)))


@dataclass(frozen=True)
class RecipeReplayStrategy(SearchStrategy):
    """Repeats the stages of a timed run's recipe."""

    problem: SearchProblem

    def search(self, state: SearchState) -> Iterator[SearchState]:
        problem = self.problem
        step = PruneDistillStep(problem.tuner, problem.dimensions_by_name)
        candidate = step.replay_stages(problem.options.replayed_stages)
        yield state.archive_entry(problem.describe_candidate(state, candidate))
