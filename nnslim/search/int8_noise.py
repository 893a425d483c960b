"""Students that differ from the original less than its int8 version does.

A few hundred samples cannot resolve a drop of one point, but they measure the divergence well, and a small drop is
proportional to it. So such a student loses little more than the unpruned int8 model, which is the result otherwise.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from nnslim.search.allocation import AllocationPath
from nnslim.search.mixed_precision import create_subset_evaluator
from nnslim.search.problem import SearchProblem
from nnslim.transforms.base import Candidate
from nnslim.transforms.saving import create_unmodified_candidate, evaluate_candidate

MAX_DIVERGENCE_FRACTION = 0.5  # of the unpruned int8 model's, for a student in float
TARGET_FRACTION = 0.8  # of that limit, which a correction of the size aims for
MIN_COST_SAVING = 0.02  # a smaller one is within the noise of a latency measurement
MAX_TRIAL_COUNT = 4


def iterate_mild_students(
    problem: SearchProblem,
    path: AllocationPath,
    *,
    first_cost: float,
    prune_to_cost: Callable[[float], Candidate | None],
) -> Iterator[Candidate]:
    """Yield untrained students within the limit, from `first_cost` upwards. `prune_to_cost` returns None to stop."""
    context = replace(problem.context, evaluator=create_subset_evaluator(problem.context) or problem.context.evaluator)
    int8_model = problem.search_space.add_export_settings(create_unmodified_candidate(context))
    max_divergence = MAX_DIVERGENCE_FRACTION * evaluate_candidate(int8_model, context).divergence
    cost = first_cost
    for _ in range(MAX_TRIAL_COUNT):
        student = prune_to_cost(cost) if cost < (1 - MIN_COST_SAVING) * path.costs[0] else None
        if student is None:
            return
        divergence = evaluate_candidate(student, context).divergence
        if divergence <= max_divergence:
            yield student
        error_ratio = TARGET_FRACTION * max_divergence / max(divergence, max_divergence, 1e-30)
        cost = path.estimate_cost(error_ratio * path.estimate_error(cost))
