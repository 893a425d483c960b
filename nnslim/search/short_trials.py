"""Short training trials that choose the plan and the learning rate of an expensive student.

The error of an untrained model says little about how well a mix of depth and width recovers, so each option trains for
a small part of the time and is compared by the proxy evaluator. The winner's training is kept. The options of one
comparison take equally many steps, so that the load of the machine cannot decide it.
"""

import math
from collections.abc import Generator, Sequence
from dataclasses import replace

from nnslim.errors import NnslimError, TrainingDivergedError
from nnslim.search.schedule import PruningSchedule
from nnslim.search.state import SearchState
from nnslim.search.target_plan import select_target_plan
from nnslim.transforms.base import Candidate, get_setting
from nnslim.transforms.registry import get_rules

TRIAL_TIME_FRACTION = 0.03  # of the run, for the training of one option
MAX_PLAN_TIME_FRACTION = 0.3  # of the run, after which no further plan is tried
MIN_TRIAL_SECONDS = 2.0
MIN_TRIAL_STEPS = 20  # fewer show nothing of a learning rate but its warm-up
DEPTH_SENSITIVITY_FACTOR = 3.0  # between the plans that are compared
LR_FACTOR = 2.0
HIGHER_LR_ALLOWANCE = 1.1  # a short trial favors low rates, so the higher one wins up to this ratio of divergences


def has_time_for_trials(schedule: PruningSchedule) -> bool:
    """Return whether a trial would be long enough to repay setting up its optimizer."""
    return TRIAL_TIME_FRACTION * schedule.total_seconds >= MIN_TRIAL_SECONDS


def compare_plans(
    schedule: PruningSchedule, state: SearchState, speedup_margin: float
) -> Generator[SearchState, None, SearchState]:
    """Return `state` with the best of its plan and plans that meet the same limits with more or fewer blocks."""
    problem = schedule.problem
    assert state.student
    student, divergence = _train_briefly(schedule, state.student)
    step_counts = _get_step_counts(student)
    state = replace(state, student=student)
    yield state
    coarse_dimensions = [item for item in problem.search_space.free if get_rules(item).is_coarse]
    if not coarse_dimensions:
        return state
    tried_depths = [[get_setting(student.plan, item) for item in coarse_dimensions]]
    factor = DEPTH_SENSITIVITY_FACTOR
    has_improved = False
    while _has_time_for_plan(schedule):
        assert state.sensitivities
        scaled = {item: state.sensitivities[item] * factor for item in coarse_dimensions}
        try:
            variant = replace(state, sensitivities={**state.sensitivities, **scaled})
            variant, plan = select_target_plan(problem, variant, speedup_margin)
        except NnslimError:  # the limits are out of reach on this path
            break
        state = replace(state, speedups=variant.speedups)
        depths = [get_setting(plan, item) for item in coarse_dimensions]
        if depths not in tried_depths:
            tried_depths.append(depths)
            student = schedule.prune_without_training(None, plan)
            student, plan_divergence = _train_briefly(schedule, student, step_counts=step_counts)
            if plan_divergence < divergence:
                state = replace(variant, student=student, target_plan=plan)
                divergence, has_improved = plan_divergence, True
                yield state
                continue
        if has_improved or factor < 1:
            break
        factor = 1 / factor
    return state


def compare_learning_rates(schedule: PruningSchedule, state: SearchState) -> Generator[SearchState, None, SearchState]:
    """Return `state` with the better of two multiples of the default rate. `--lr` is used as given."""
    assert state.student
    if schedule.problem.options.lr or state.student.step_count < MIN_TRIAL_STEPS:
        return replace(state, lr_scale=1.0)
    low_scale, high_scale = LR_FACTOR**-0.5, LR_FACTOR**0.5
    low_student, low_divergence = _train_briefly(schedule, state.student, lr_scale=low_scale)
    high_student, high_divergence = _train_briefly(
        schedule, state.student, lr_scale=high_scale, step_counts=_get_step_counts(low_student)
    )
    if high_divergence <= HIGHER_LR_ALLOWANCE * low_divergence:
        state = replace(state, student=high_student, lr_scale=high_scale)
    else:
        state = replace(state, student=low_student, lr_scale=low_scale)
    yield state
    return state


def _has_time_for_plan(schedule: PruningSchedule) -> bool:
    needed_seconds = schedule.last_durations["pruning"] + TRIAL_TIME_FRACTION * schedule.total_seconds
    return schedule.remaining_seconds - needed_seconds > (1 - MAX_PLAN_TIME_FRACTION) * schedule.total_seconds


def _get_step_counts(student: Candidate) -> list[int]:
    return [step_count for step_count, _ in student.stages[-1].segments]


def _train_briefly(
    schedule: PruningSchedule, student: Candidate, *, lr_scale: float = 1.0, step_counts: Sequence[int] = ()
) -> tuple[Candidate, float]:
    """Return `student` after one short learning-rate decay, and its divergence from the original.

    `step_counts`, one for each learning rate, replace the time limit.
    """
    try:
        if step_counts:
            trained = schedule.train_for_steps(student, step_counts, lr_scale)
        else:
            *_, trained = schedule.iterate_round(student, {}, TRIAL_TIME_FRACTION * schedule.total_seconds, lr_scale)
    except TrainingDivergedError:
        return student, math.inf
    return trained, schedule.problem.context.proxy_evaluator.compute_divergence(trained.network)
