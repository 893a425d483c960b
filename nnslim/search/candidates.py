"""Evaluated candidates, and the archive of those that may be written."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from nnslim.evaluation.evaluator import EvaluationResult
from nnslim.search.constraints import Constraints
from nnslim.transforms.base import Candidate, CompressionPlan


@dataclass(frozen=True, kw_only=True)
class Trial:
    """The measurements of one candidate, without its weights. Drops are in percentage points."""

    plan: CompressionPlan
    parameter_count: int
    cost: float  # under the search's goal
    step_count: int = 0
    is_feasible: bool = True
    metric_drop: float = 0.0
    drop_upper_bound: float = 0.0  # what `--max-loss` is compared with
    divergence: float = 0.0
    worst_metric: str = ""  # the metric and output that determine `drop_upper_bound`
    required_sample_count: int | None = None  # validation samples with which the bound would be within the tolerance

    def add_evaluation(self, evaluation: EvaluationResult, constraints: Constraints) -> Self:
        """Return this trial with the figures of `evaluation`, and its feasibility under `constraints`."""
        return replace(
            self,
            is_feasible=constraints.is_feasible(evaluation),
            metric_drop=float(evaluation.max_drop),
            drop_upper_bound=float(evaluation.drop_upper_bound),
            divergence=float(evaluation.divergence),
            worst_metric=evaluation.worst_metric,
            required_sample_count=evaluation.required_sample_count,
        )

    def is_dominated_by(self, other: "Trial") -> bool:
        """Return whether `other` is no worse in both cost and metric drop, and better in one."""
        is_no_worse = other.cost <= self.cost and other.metric_drop <= self.metric_drop
        return is_no_worse and (other.cost, other.metric_drop) != (self.cost, self.metric_drop)


@dataclass(frozen=True)
class ArchiveEntry:
    candidate: Candidate
    trial: Trial
    rank: tuple[float, ...] = ()  # lower is better


@dataclass(frozen=True, kw_only=True)
class CandidateArchive:
    """The best `capacity` candidates in order of rank, plus the Pareto front if `keeps_pareto_front`."""

    entries: tuple[ArchiveEntry, ...] = ()
    capacity: int = 3
    keeps_pareto_front: bool = False

    def __iter__(self) -> Iterator[ArchiveEntry]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    @property
    def best(self) -> ArchiveEntry | None:
        return self.entries[0] if self.entries else None

    def add_entry(self, entry: ArchiveEntry) -> Self:
        """Return an archive that includes `entry`, unless `capacity` better entries displace it."""
        ranked = replace(self, entries=tuple(sorted([*self.entries, entry], key=lambda item: item.rank)))
        kept = [*ranked.entries[: self.capacity], *(ranked.get_pareto_front() if self.keeps_pareto_front else ())]
        kept_ids = set(map(id, kept))
        return replace(self, entries=tuple(item for item in ranked.entries if id(item) in kept_ids))

    def get_pareto_front(self) -> list[ArchiveEntry]:
        """Return the feasible entries that no other dominates, in ascending order of cost."""
        feasible = [entry for entry in self.entries if entry.trial.is_feasible]
        front = [entry for entry in feasible if not any(entry.trial.is_dominated_by(other.trial) for other in feasible)]
        return sorted(front, key=lambda entry: entry.trial.cost)
