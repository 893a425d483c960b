"""The feasibility test that every strategy and the final check share."""

from collections.abc import Sequence
from dataclasses import dataclass

from nnslim.config.requirements import Requirement
from nnslim.evaluation.evaluator import EvaluationResult
from nnslim.evaluation.tolerance import AccuracyTolerance


@dataclass(frozen=True, kw_only=True)
class Constraints:
    """The limits on a candidate's quality."""

    tolerance: AccuracyTolerance | None = None  # from --max-loss
    requirements: Sequence[Requirement] = ()  # the --require limits on scores

    def is_within_tolerance(self, drop_upper_bound: float) -> bool:
        """Return whether `--max-loss`, if it was given, allows `drop_upper_bound`."""
        return self.tolerance is None or self.tolerance.allows_drop(drop_upper_bound)

    def is_feasible(self, evaluation: EvaluationResult | None) -> bool:
        """Return whether `evaluation` meets every limit. It is None for a candidate that was not scored."""
        if evaluation is None:
            return True
        if not self.is_within_tolerance(evaluation.drop_upper_bound):
            return False
        return all(requirement.check_measurements(evaluation.measurements).passed for requirement in self.requirements)
