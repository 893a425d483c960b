"""The measurements of a Pareto front."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class ParetoPoint:
    """One model as reloaded from its file. The fields without `repr` are for the report only."""

    name: str
    output: str | None = None  # None for a baseline, which is not written
    recipe: str | None = None
    params: int
    file_bytes: int
    score: float  # of the primary output
    loss: float  # the largest drop of any output, in percentage points
    latency_ms: float = 0.0
    speedup: float = 1.0
    recalls: Mapping[str, float] = field(default_factory=dict, repr=False)  # by class
    layer_settings: Mapping[str, tuple[int, int]] = field(default_factory=dict, repr=False)  # before and after
    removed_blocks: Mapping[str, Sequence[str]] = field(default_factory=dict, repr=False)  # with their layers


@dataclass(frozen=True, kw_only=True)
class ParetoFront:
    """The candidates in ascending order of cost, and the baselines that they are compared with."""

    model: str
    metric: str
    sample_count: int
    timing_conditions: str
    original: ParetoPoint
    int8: ParetoPoint | None  # the unpruned model with every layer in int8
    int8_note: str  # why `int8` is None
    candidates: Sequence[ParetoPoint]

    @property
    def baselines(self) -> list[ParetoPoint]:
        return [self.original, *([self.int8] if self.int8 else [])]
