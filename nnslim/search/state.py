"""Everything that a search has learned so far, as one immutable value."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from nnslim.search.candidates import ArchiveEntry, CandidateArchive, Trial
from nnslim.search.cost_model import CostModel, SpeedupMeasurement
from nnslim.transforms.base import Candidate, CompressionPlan, SearchDimension


@dataclass(frozen=True, kw_only=True)
class SearchState:
    """A strategy yields a new state after each trial. `export/checkpoint.py` saves and restores it."""

    cost_model: CostModel = field(default_factory=CostModel)
    archive: CandidateArchive = field(default_factory=CandidateArchive)
    history: tuple[Trial, ...] = ()  # every fully evaluated trial, oldest first
    nearest_failure: ArchiveEntry | None = None  # the infeasible candidate that came closest
    sensitivities: Mapping[SearchDimension, float] | None = None  # None until they are first needed
    speedups: tuple[SpeedupMeasurement, ...] = ()
    export_settings: CompressionPlan | None = None  # the int8 layers; None until they are selected

    student: Candidate | None = None  # the model in training, which has not been evaluated
    target_plan: CompressionPlan | None = None  # the plan that `student` is being pruned to
    stride: float | None = None  # the next reduction in the logarithm of the cost
    slope: float = 0.0  # the measured rise of the drop per unit of stride
    lr_scale: float | None = None  # the multiple of the default peak learning rate that short trials selected

    attempt: int = 0  # how often the final check has rejected every archived candidate
    excludes_slow_kinds: bool = False  # set once a result has measured slower than the original
    elapsed_seconds: float = 0.0  # the search time of earlier, interrupted runs

    def record_trial(self, trial: Trial) -> Self:
        """Return this state with `trial` in its history."""
        return replace(self, history=(*self.history, trial))

    def archive_entry(self, entry: ArchiveEntry) -> Self:
        """Return this state with `entry` in its history and its archive, feasible or not."""
        return replace(self.record_trial(entry.trial), archive=self.archive.add_entry(entry))

    def archive_if_feasible(self, entry: ArchiveEntry, failure_distance: float) -> Self:
        """Return this state with `entry` archived by cost and divergence, or else as the nearest failure if it is.

        Failures are compared by `failure_distance`.
        """
        if entry.trial.is_feasible:
            return self.archive_entry(replace(entry, rank=(entry.trial.cost, entry.trial.divergence)))
        state = self.record_trial(entry.trial)
        failure = replace(entry, rank=(failure_distance,))
        is_nearest = self.nearest_failure is None or failure.rank < self.nearest_failure.rank
        return replace(state, nearest_failure=failure) if is_nearest else state

    def start_next_attempt(self, excludes_slow_kinds: bool) -> Self:
        """Return the state to continue from after the final check has rejected the archived candidates."""
        best = self.archive.best
        return replace(
            self,
            archive=replace(self.archive, entries=()),
            history=(),
            nearest_failure=None,
            student=None if excludes_slow_kinds or best is None else best.candidate,
            target_plan=None,
            sensitivities=None if excludes_slow_kinds else self.sensitivities,
            attempt=0 if excludes_slow_kinds else self.attempt + 1,
            excludes_slow_kinds=self.excludes_slow_kinds or excludes_slow_kinds,
        )
