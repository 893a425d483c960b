"""One step of gradual pruning: prune the student a little, then distill into what is left.

A timed run and its replay both use this. Only the number of training steps in each learning-rate segment and the number
of batches that the teacher has labelled depend on the clock, and the candidate's stages record both.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from nnslim.config.options import PENALTIES
from nnslim.config.recipe import RecipeStage
from nnslim.evaluation.targets import get_pruned_task
from nnslim.formats.base import ModelGraph
from nnslim.graph.counters import SizeCounter, create_mac_counter
from nnslim.pipeline.finetune import FineTuner
from nnslim.pipeline.index_mapping import IndexMapping
from nnslim.pipeline.regularization import prune_with_penalty
from nnslim.pipeline.training_data import TrainingData, create_training_data
from nnslim.training.config import COMPUTE_BOUND_MACS, TrainingConfig, compute_lr_factor, find_large_embeddings
from nnslim.training.soap import Soap
from nnslim.training.student import Student
from nnslim.training.trainer import (
    Regularizer,
    Trainer,
    TrainingSchedule,
    create_distillation_trainer,
    train_student,
    use_torch_seed,
)
from nnslim.transforms.base import (
    Candidate,
    CompressionPlan,
    SearchDimension,
    get_setting,
    get_transform_dimensions,
    get_widths,
)
from nnslim.transforms.saving import create_unmodified_candidate
from nnslim.utils import clock
from nnslim.utils.progress import track_progress

PENALTY_STEPS = 200  # before each pruning step; fewer for a compute-bound model
MIN_SNAPSHOT_INTERVAL_SECONDS = 2.0


@dataclass(frozen=True, kw_only=True)
class StepSchedule:
    """The training of one stage: one segment for each learning rate, with either `step_counts` or `end_time`."""

    lr_fractions: Sequence[float]  # of the default peak learning rate; they may exceed 1
    step_counts: Sequence[int] = ()
    end_time: float | None = None  # the segments share the time until then equally
    min_seconds: float = 0.0  # of training, even if setting up has taken the time until `end_time`
    deadline: float = math.inf  # overrides `min_seconds`
    augmented_batch_count: int = 0
    is_replay: bool = False  # whether `augmented_batch_count` comes from a recipe
    on_step: Callable[[], None] = lambda: None

    def iterate_segments(self) -> Iterator[Iterable[object]]:
        """Yield, for each segment, an iterable with one item for each of its training steps."""
        if self.end_time is None:
            yield from (self._report_steps(range(count)) for count in self.step_counts)
            return
        start_time = clock.get_time()
        last_end_time = max(self.end_time, min(start_time + self.min_seconds, self.deadline))
        for end_time in np.linspace(start_time, last_end_time, len(self.lr_fractions) + 1)[1:]:
            yield self._report_steps(_count_until(float(end_time)))

    def _report_steps(self, steps: Iterable[int]) -> Iterator[int]:
        for step in steps:
            yield step
            self.on_step()


def _count_until(end_time: float) -> Iterator[int]:
    return itertools.takewhile(lambda _: clock.get_time() < end_time, itertools.count())


class PruneDistillStep:
    """Prunes and trains the students of one original. It caches their training data."""

    def __init__(self, tuner: FineTuner, dimensions_by_name: Mapping[str, SearchDimension]) -> None:
        self.tuner = tuner
        self.builder = tuner.builder
        self.context = tuner.context
        self.options = tuner.options
        self._dimensions_by_name = dimensions_by_name
        self._names = {dimension: name for name, dimension in dimensions_by_name.items()}
        self.min_setup_seconds = 0.0  # of a trainer; 0 before the first
        self._index_mapping = IndexMapping(self.builder, None)

    @cached_property
    def _data(self) -> TrainingData:
        return create_training_data(self.tuner)

    def prepare_datasets(self, augmentation_seconds: float) -> int:
        """Label the real samples with a cheap teacher, then augment for `augmentation_seconds`.

        Returns the `augmented_batch_count` for each `StepSchedule`. An expensive teacher runs during training instead,
        in at most a third of its work.
        """
        with clock.measure_stage("training"):
            return self._data.prepare_batches(augmentation_seconds)

    def get_index_mapping(self, student: Candidate | None) -> IndexMapping:
        """Return the mapping from `student` to the original. None stands for the original."""
        if self._index_mapping.candidate is not student:
            self._index_mapping = IndexMapping(self.builder, student)
        return self._index_mapping

    def replay_stages(self, stages: Sequence[RecipeStage]) -> Candidate:
        """Return the candidate that a recipe's `stages` produce."""
        candidate = None
        for stage in track_progress(stages, "Distilling"):
            plan = {self._dimensions_by_name[name]: setting for name, setting in stage.settings.items()}
            schedule = StepSchedule(
                lr_fractions=[lr_fraction for _, lr_fraction in stage.segments],
                step_counts=[step_count for step_count, _ in stage.segments],
                augmented_batch_count=stage.augmented_batch_count,
                is_replay=True,
            )
            candidate = self.start_stage(candidate, plan, schedule if stage.segments else None)
            if stage.segments:
                candidate = deque(self.iterate_training(candidate, schedule), maxlen=1).pop()
        assert candidate
        return candidate

    def start_stage(
        self, parent: Candidate | None, plan: CompressionPlan, schedule: StepSchedule | None = None
    ) -> Candidate:
        """Return `parent`, or the original, pruned to `plan` and reconstructed, with a new stage that has no training.

        `schedule` is the training that will follow, if any. A penalty method trains before it prunes only then.
        """
        parent_plan, stages = (parent.plan, parent.stages) if parent else ({}, ())
        plan = {item: setting for item, setting in plan.items() if setting < get_setting(parent_plan, item)}
        with use_torch_seed(self.context.seed + len(stages)):
            candidate = self._prune_candidate(parent, plan, schedule) if plan or not parent else parent
        settings = {self._names[dimension]: setting for dimension, setting in plan.items()}
        return replace(candidate, stages=[*stages, RecipeStage(settings)])

    def iterate_training(self, candidate: Candidate, schedule: StepSchedule) -> Iterator[Candidate]:
        """Train a result of `start_stage`. Yields it at the end, and between segments every few seconds."""
        *earlier_stages, stage = candidate.stages
        segments: list[tuple[int, float]] = []
        with use_torch_seed(self.context.seed + len(earlier_stages)), clock.measure_stage("training"):
            batch_count = schedule.augmented_batch_count
            if not schedule.is_replay:
                batch_count = self._data.get_available_batch_count(batch_count)
            start_time = clock.get_time()
            student, trainer, config = self._create_trainer(candidate, batch_count)
            self.min_setup_seconds = min(self.min_setup_seconds or math.inf, clock.get_time() - start_time)
            peak_lr = self.options.lr or config.peak_lr
            warmup_factors = (min(1, step / config.warmup_steps) for step in itertools.count(1))
            snapshot_time = clock.get_time()
            for lr_fraction, steps in zip(schedule.lr_fractions, schedule.iterate_segments(), strict=True):
                step_count = trainer.run_steps(peak_lr * lr_fraction * next(warmup_factors) for _ in steps)
                segments.append((step_count, lr_fraction))
                is_last = len(segments) == len(schedule.lr_fractions)
                if is_last or clock.get_time() > snapshot_time + MIN_SNAPSHOT_INTERVAL_SECONDS:
                    stages = [*earlier_stages, RecipeStage(stage.settings, [*segments], batch_count)]
                    yield replace(candidate, network=student.create_snapshot(), stages=stages)
                    snapshot_time = clock.get_time()

    def _prune_candidate(
        self, parent: Candidate | None, plan: CompressionPlan, schedule: StepSchedule | None
    ) -> Candidate:
        mapping = self.get_index_mapping(parent)
        plan = {item: setting for item, setting in plan.items() if item in mapping.student_dimensions}
        student_plan = mapping.map_plan_to_student({**(parent.plan if parent else {}), **plan})
        builder = self.builder.clone_for_model(mapping.context, [*student_plan]) if parent else self.builder
        pruned = builder.apply_plan(student_plan) if student_plan else create_unmodified_candidate(mapping.context)
        if self.options.method in PENALTIES and schedule and get_widths(student_plan):
            train = partial(self._train_with_penalty, augmented_batch_count=schedule.augmented_batch_count)
            pruned = prune_with_penalty(builder, pruned.mask, student_plan, self.options, train)
        return self.builder.finalize_candidate(mapping.compose_candidate(plan, pruned))

    def _train_with_penalty(
        self, network: ModelGraph, regularizer: Regularizer, augmented_batch_count: int
    ) -> ModelGraph:
        step_count = max(8, int(PENALTY_STEPS * min(1, COMPUTE_BOUND_MACS / self.context.model.macs_per_sample)))
        schedule = TrainingSchedule(
            step_count=step_count, batch_size=128, checkpoint_interval=step_count, seed=self.context.seed
        )
        student = self.tuner.create_student(network, ())
        checkpoints = train_student(
            student, self._data.get_penalty_datasets(augmented_batch_count), schedule, regularizer
        )
        return deque(checkpoints, maxlen=1).pop()

    def _create_trainer(self, candidate: Candidate, batch_count: int) -> tuple[Student, Trainer, TrainingConfig]:
        model, options, teacher = self.context.model, self.options, self._data.teacher
        mask, plan = candidate.mask, candidate.plan
        dimensions = get_transform_dimensions(plan)
        frozen = find_large_embeddings(mask.structure)
        macs = create_mac_counter(mask.structure, dimensions).count_for_mask(mask, plan) / model.example_batch_size
        matrices = {layer.weight.tensor: 1.0 for layer in mask.structure.layers if layer.weight.tensor not in frozen}
        weight_count = SizeCounter(mask.structure, matrices, dimensions).count_for_mask(mask, plan)
        config = TrainingConfig.from_model_size(
            macs_per_sample=max(macs, 1),
            weight_count=max(weight_count, 1),
            input_size=self._data.input_size,
            batch_size=self._data.batch_size,
        )
        lr_factor = compute_lr_factor(model, macs_per_sample=macs, weight_count=weight_count)
        config = replace(config, peak_lr=lr_factor * config.peak_lr)
        output_specs = [output.output_spec for output in teacher.outputs]
        student = Student(
            candidate.network,
            model.batching,
            output_specs,
            model.device,
            added_tensors=candidate.added_parameters,
            frozen_tensors=frozen,
            config=teacher.execution,
            prefix_key=mask,
        )
        objective = replace(teacher.objective, tasks=[get_pruned_task(output, mask) for output in teacher.outputs])
        optimizer = Soap(
            [*student.weights.values()],
            max_preconditioner_dim=config.max_preconditioner_dim,
            macs_per_step=config.macs_per_step,
            relative_lr=options.lr is None,
            use_recording=teacher.execution.use_recording,
        )
        trainer = create_distillation_trainer(
            student,
            self._data.get_datasets(batch_count, config),
            objective=objective,
            optimizer=optimizer,
            batch_size=config.batch_size,
            seed=[self.context.seed, len(candidate.stages) - 1],
            use_recording=teacher.execution.use_recording and not options.loss,
        )
        return student, trainer, config
