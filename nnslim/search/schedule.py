"""The pruning and learning-rate schedule of a timed run.

A round selects its plan on the student's own allocation path, reaches it in small pruning steps with training between
them, and then decays the learning rate. Only then is the student evaluated.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from nnslim.pipeline.step import PruneDistillStep, StepSchedule
from nnslim.search.candidates import ArchiveEntry
from nnslim.search.constraints import Constraints
from nnslim.search.problem import SearchProblem
from nnslim.search.state import SearchState
from nnslim.transforms.base import Candidate, CompressionPlan, SearchDimension, get_changed_settings, get_setting
from nnslim.transforms.registry import get_shape_settings
from nnslim.utils import clock
from nnslim.utils.progress import track_progress

AUGMENTATION_TIME_FRACTION = 0.1  # of the run
PRUNING_PHASE_FRACTION = 0.5  # of a round; the learning rate decays in the rest
MAX_PRUNING_TIME_FRACTION = 0.3  # of the pruning phase, for pruning and reconstruction themselves
MIN_PRUNING_RATIO = 0.03  # the smallest pruning step, as a fraction of the parameters
DECAY_LR_FRACTIONS = tuple(round(0.95 - index / 10, 2) for index in range(10))


class PruningSchedule:
    """Runs the operations of a timed search, and sizes them by their measured durations and the time left."""

    def __init__(self, problem: SearchProblem) -> None:
        self.problem = problem
        self.last_durations = {"pruning": 0.0, "planning": 0.0, "evaluation": 0.0}
        self.total_seconds = self.remaining_seconds
        self._step = PruneDistillStep(problem.tuner, problem.dimensions_by_name)
        self._augmented_batch_count = 0
        self._progress = track_progress(range(100), "Distilling (% of the time)")
        self._reported_percent = 0

    @property
    def remaining_seconds(self) -> float:
        """The time that is left if one more evaluation must fit before the deadline."""
        return self.problem.deadline - clock.get_time() - self.last_durations["evaluation"]

    @contextmanager
    def _record_duration(self, operation: str) -> Iterator[None]:
        start_time = clock.get_time()
        yield
        self.last_durations[operation] = clock.get_time() - start_time

    def prepare_datasets(self) -> None:
        """Compute the teacher's outputs and the augmented samples. Call this once, before any training."""
        self._augmented_batch_count = self._step.prepare_datasets(AUGMENTATION_TIME_FRACTION * self.remaining_seconds)

    def prune_without_training(self, student: Candidate | None, plan: CompressionPlan) -> Candidate:
        """Return `student`, or the original, pruned to `plan` and reconstructed."""
        with self._record_duration("pruning"):
            return self._step.start_stage(student, get_shape_settings(plan))

    def evaluate_candidate(
        self, state: SearchState, candidate: Candidate, constraints: Constraints | None = None
    ) -> ArchiveEntry:
        """Like `SearchProblem.evaluate_candidate`, and timed."""
        with self._record_duration("evaluation"):
            return self.problem.evaluate_candidate(state, candidate, constraints)

    def iterate_round(
        self, student: Candidate | None, plan: CompressionPlan, seconds: float, lr_scale: float = 1.0
    ) -> Iterator[Candidate]:
        """Prune gradually to `plan`, then decay the learning rate. Yields the student as it changes.

        `lr_scale` multiplies the peak learning rate.
        """
        seconds = min(seconds, self.remaining_seconds)
        end_time = clock.get_time() + seconds
        if not student or has_lower_setting(plan, student.plan):
            for pruned in self.iterate_pruning(student, plan, PRUNING_PHASE_FRACTION * seconds, lr_scale):
                student = pruned
                yield student
        assert student
        schedule = self._create_step_schedule(DECAY_LR_FRACTIONS, lr_scale, end_time)
        schedule = replace(
            schedule,
            min_seconds=(1 - PRUNING_PHASE_FRACTION) * seconds,
            deadline=clock.get_time() + self.remaining_seconds,
        )
        yield from self._step.iterate_training(self._step.start_stage(student, {}), schedule)

    def train_for_steps(self, student: Candidate, step_counts: Sequence[int], lr_scale: float) -> Candidate:
        """Return `student` after the learning-rate decay of a round, with one of `step_counts` for each rate."""
        schedule = replace(self._create_step_schedule(DECAY_LR_FRACTIONS, lr_scale, None), step_counts=step_counts)
        *_, trained = self._step.iterate_training(self._step.start_stage(student, {}), schedule)
        return trained

    def iterate_pruning(
        self, student: Candidate | None, plan: CompressionPlan, seconds: float, lr_scale: float = 1.0
    ) -> Iterator[Candidate]:
        """Reach `plan` in as many steps as `seconds` allow, large ones first. Yields the student after each."""
        end_time = clock.get_time() + seconds
        plan = get_shape_settings(plan)
        mapping = self._step.get_index_mapping(student)
        start_plan = {
            item: min(mapping.get_setting(item), mapping.student_dimensions.get(item, item).size) for item in plan
        }
        student_plan = student.plan if student else {}
        size_ratio = self.problem.count_parameters(student_plan) / self.problem.count_parameters(
            {**student_plan, **plan}
        )
        max_step_count = math.log(size_ratio) / MIN_PRUNING_RATIO
        progress = 0.0
        while progress < 1:
            now = clock.get_time()
            step_seconds = max(self.last_durations["pruning"] + self._step.min_setup_seconds, 1e-3)
            affordable_count = int(MAX_PRUNING_TIME_FRACTION * (end_time - now) / step_seconds)
            step_count = max(1, min(math.ceil(max_step_count * (1 - progress)), affordable_count))
            progress = 1.0 if step_count == 1 else progress + (1 - progress) / step_count
            step_plan = interpolate_plans(start_plan, plan, 1 - (1 - progress) ** 1.5)
            if student and not has_lower_setting(step_plan, student.plan):
                continue
            schedule = self._create_step_schedule((1.0,), lr_scale, now + (end_time - now) / step_count)
            with self._record_duration("pruning"):
                pruned = self._step.start_stage(student, step_plan, schedule)
            *_, student = self._step.iterate_training(pruned, schedule)
            yield student

    def select_next_plan(
        self,
        state: SearchState,
        student: Candidate | None,
        *,
        cost_fraction: float = 1.0,
        max_parameter_count: int | None = None,
    ) -> CompressionPlan:
        """Return the plan on the path of `student` within `max_parameter_count`, or else at `cost_fraction`."""
        problem = self.problem
        mapping = self._step.get_index_mapping(student)
        student_plan = student.plan if student else {}
        dimensions = {
            item: mapping.student_dimensions[item]
            for item in problem.search_space.free
            if item in mapping.student_dimensions
        }
        with self._record_duration("planning"):
            allocator, sensitivities = problem.allocator, state.sensitivities
            assert sensitivities is not None
            if student:
                allocator = allocator.clone_for_student(mapping.context, dimensions)
                sensitivities = allocator.get_default_sensitivities()
            current_plan = allocator.search_space.fixed | mapping.map_plan_to_student(student_plan)
            cost = allocator.bind_cost(state.cost_model).compute_cost(current_plan)
            if allocator.is_full_search:
                path = allocator.build_path(sensitivities, state.cost_model)
                sensitivities = allocator.refine_sensitivities(
                    sensitivities, path[path.find_index_within_cost(0.9 * cost)]
                )
            elif student:
                sensitivities = allocator.refine_sensitivities(sensitivities, {})
            path = allocator.build_path(sensitivities, state.cost_model)

        def map_to_original(plan: CompressionPlan) -> dict[SearchDimension, int]:
            settings = {
                item: min(plan[student_item], mapping.get_setting(item))
                for item, student_item in dimensions.items()
                if student_item in plan
            }
            return {**problem.search_space.fixed, **student_plan, **get_changed_settings(settings)}

        if max_parameter_count is None:
            return map_to_original(path[path.find_index_at_fraction(cost, cost_fraction)])
        index = path.find_first_index(
            lambda plan: problem.count_parameters(map_to_original(plan)) <= max_parameter_count
        )
        return map_to_original(path[index])

    def _create_step_schedule(
        self, lr_fractions: tuple[float, ...], lr_scale: float, end_time: float | None
    ) -> StepSchedule:
        return StepSchedule(
            lr_fractions=[
                max(round(fraction * lr_scale, 3), 0.001) for fraction in lr_fractions
            ],  # as a recipe stores them
            end_time=end_time,
            augmented_batch_count=self._augmented_batch_count,
            on_step=self._update_progress,
        )

    def _update_progress(self) -> None:
        used_percent = min(100, 100 * (1 - self.remaining_seconds / max(self.total_seconds, 1e-9)))
        while self._reported_percent < used_percent:
            next(self._progress)
            self._reported_percent += 1


def has_lower_setting(plan: CompressionPlan, current_plan: CompressionPlan) -> bool:
    """Return whether `plan` prunes anything that `current_plan` does not."""
    return any(setting < get_setting(current_plan, item) for item, setting in get_shape_settings(plan).items())


def interpolate_plans(start: CompressionPlan, end: CompressionPlan, progress: float) -> dict[SearchDimension, int]:
    """Return the geometric interpolation of each setting, for `progress` from 0 at `start` to 1 at `end`."""
    if progress >= 1:
        return dict(end)
    return {
        dimension: max(setting, dimension.round_width(start[dimension] * (setting / start[dimension]) ** progress))
        for dimension, setting in end.items()
    }
