"""The measurements of a sweep."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SweepPoint:
    """The result of one arm at one pruning ratio."""

    arm: str  # repair, A1, or tune or A2 followed by a number of epochs
    cut: float  # the pruning ratio
    params: int
    latency_ms: float
    speedup: float
    score: float  # the mean over the seeds
    score_min: float
    score_max: float
    scores: list[float]


@dataclass
class SweepMeasurements:
    """All points of a sweep, with the original's score and size."""

    model: str
    metric: str
    original_score: float
    original_params: int
    batch: int
    points: list[SweepPoint]

    def group_points_by_arm(self) -> dict[str, list[SweepPoint]]:
        """Return the points of each arm, in order of first occurrence."""
        points_by_arm: dict[str, list[SweepPoint]] = {}
        for point in self.points:
            points_by_arm.setdefault(point.arm, []).append(point)
        return points_by_arm


def format_arm_title(arm: str) -> str:
    """Return the legend label of a `SweepPoint.arm` value."""
    name, _, count = arm.partition(" ")
    epochs = f"{count} epoch{'' if count == '1' else 's'}"
    titles = {"repair": "repair, no training", "tune": f"repair + {epochs}", "A1": "A1: from scratch"}
    return titles.get(name, f"A2: L2 + {epochs}")
