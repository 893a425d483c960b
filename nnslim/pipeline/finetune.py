"""Builds a candidate with the training that `--epochs` and `--method` ask for, and selects its best checkpoint."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial

from nnslim.config.options import PENALTIES, PruneOptions
from nnslim.errors import UsageError
from nnslim.evaluation.targets import DistillationTarget, find_token_state_targets
from nnslim.formats.base import ModelGraph
from nnslim.pipeline.builder import CandidateBuilder
from nnslim.pipeline.regularization import prune_with_penalty
from nnslim.pipeline.timed_calibration import get_timed_calibration_limit
from nnslim.pruning.calibration_samples import MAX_CALIBRATION_SAMPLES
from nnslim.pruning.config import PruningConfig
from nnslim.training.augmentation import MIN_MIXUP_FEATURES, Augmenter
from nnslim.training.dataset import BatchSource, DistillationDataset, Teacher
from nnslim.training.generated_text import GeneratedTextDataset, can_generate_text
from nnslim.training.student import Student
from nnslim.training.trainer import Regularizer, TrainingSchedule, train_student, use_torch_seed
from nnslim.transforms.base import Candidate, CompressionContext, CompressionPlan, SearchDimension, get_widths
from nnslim.utils.clock import measure_stage
from nnslim.utils.hooks import load_hook
from nnslim.utils.progress import log_info

PENALTY_EPOCH_FRACTION = 0.6  # of the epochs; the rest fine-tune the pruned model
PENALTY_STEPS = 4000  # the default number of epochs aims for this many steps
UNTRAINED_MARGIN = 1.0  # points by which the untrained model must lead, where the validation samples favor it
MIN_AUGMENTATION_EPOCHS = 10  # a shorter run has not exhausted the real samples


def compute_penalty_epochs(sample_count: int) -> int:
    """Return the default `--epochs` of a penalty method."""
    return min(max(round(PENALTY_STEPS * 128 / sample_count), 3), 30)


class FineTuner:
    """Turns plans over `dimensions` into candidates, as `options` ask."""

    def __init__(
        self,
        context: CompressionContext,
        options: PruneOptions,
        dimensions: Sequence[SearchDimension],
        builder_cache: dict[object, CandidateBuilder] | None = None,
    ) -> None:
        """Tuners that get the same `builder_cache` share their calibration statistics."""
        self.context = context
        self.options = options
        self.epochs = options.epochs or 0
        samples = context.calibration_samples
        is_penalty_method = options.method in PENALTIES
        if is_penalty_method and options.epochs is None and samples is not None and not options.prunes_gradually:
            self.epochs = compute_penalty_epochs(len(samples))
        self.uses_penalty = is_penalty_method and self.epochs > 0
        config = self._create_pruning_config()
        builder_cache = {} if builder_cache is None else builder_cache
        self.builder = builder_cache.setdefault(config, CandidateBuilder(context, dimensions, config))
        if self.epochs or options.prunes_gradually:
            self._require_trainable()

    def _create_pruning_config(self) -> PruningConfig:
        options = self.options
        importance = options.method
        if options.method in PENALTIES and (self.uses_penalty or options.prunes_gradually):
            importance = "recon"
        elif options.method in PENALTIES:
            log_info("With no training, units are ranked by their trimmed-group weights as the model stands.")
            importance = "trimmed"
        is_metric_driven = options.searches or options.limits_metric_drop or options.prunes_gradually
        max_sample_count = MAX_CALIBRATION_SAMPLES
        if options.prunes_gradually:
            max_sample_count = get_timed_calibration_limit(self.context.model)
        return PruningConfig(
            importance=importance,
            update_weights=options.repair,
            preserve_logits=not is_metric_driven or bool(options.filter_requirements(("max-error", "p99-error"))),
            max_sample_count=max_sample_count,
            reduced_budget=options.prunes_gradually or options.needs_confidence_bound,
        )

    def _require_trainable(self) -> None:
        options, model, outputs = self.options, self.context.model, self.builder.outputs
        samples = self.context.calibration_samples
        if samples is None:
            raise UsageError("Training needs samples to train on. Pass --data; labels are optional.")
        has_labels = outputs and (
            outputs[0].predicts_input_tokens or (outputs[0].labelled and samples.target is not None)
        )
        if not has_labels and (options.loss or not options.distill):
            raise UsageError("--loss and --no-distill need labels. Pass --target.")
        if not options.distill and any(output.output_spec != outputs[0].output_spec for output in outputs):
            raise UsageError("With --no-distill, nothing would teach the outputs that have no labels. Leave it out.")
        if not outputs:
            raise UsageError("No scored output has a gradient. Prune without training.")
        # This raises an error that names any operator without a gradient.
        model.network.to_differentiable([output.output_spec.value_name for output in outputs], model.device, False)

    def run_plan(self, plan: CompressionPlan) -> Candidate:
        """Return the best checkpoint for `plan`."""
        return deque(self.iterate_best_checkpoints(plan), maxlen=1).pop()

    def iterate_best_checkpoints(self, plan: CompressionPlan) -> Iterator[Candidate]:
        """Yield each checkpoint that beats the earlier ones. The untrained model competes, except with `--retrain`."""
        if not self.epochs:
            yield self.builder.build_candidate(plan)
            return
        evaluator = self.context.evaluator
        assert evaluator
        drop_to_beat = None
        for candidate in self.iterate_checkpoints(plan):
            evaluation = evaluator.evaluate_model(self.context.model.create_predictor(candidate.network))
            drop = evaluation.max_drop if self.options.max_loss is None else evaluation.drop_upper_bound
            if drop_to_beat is None or drop <= drop_to_beat:
                drop_to_beat = drop + (0 if candidate.epoch else self._untrained_margin)
                yield candidate

    @property
    def _untrained_margin(self) -> float:
        """Inherited weights have memorized the original's training labels, and a penalty removes that advantage."""
        evaluator = self.context.evaluator
        is_memorized = evaluator is not None and evaluator.seen_in_training and self.builder.outputs[0].labelled
        return UNTRAINED_MARGIN if self.uses_penalty and is_memorized and not self.options.limits_metric_drop else 0

    def iterate_checkpoints(self, plan: CompressionPlan) -> Iterator[Candidate]:
        """Yield the candidate for `plan` before training, after any penalty phase, and after each further epoch."""
        remaining_epochs = float(self.epochs)
        reinitialize = self.options.retrain
        with use_torch_seed(self.context.seed):
            start = self.builder.build_candidate(plan, reconstruct=not reinitialize)
            if not reinitialize:
                yield start
            if self.uses_penalty and get_widths(plan):
                penalty_epochs = PENALTY_EPOCH_FRACTION * remaining_epochs
                if 0 < round(penalty_epochs) < remaining_epochs:
                    penalty_epochs = round(penalty_epochs)
                train = partial(self._train_with_penalty, epochs=penalty_epochs)
                trimmed = prune_with_penalty(self.builder, start.mask, plan, self.options, train)
                start = replace(self.builder.finalize_candidate(trimmed), epoch=math.ceil(penalty_epochs))
                yield start
                remaining_epochs -= penalty_epochs
            student = self.create_student(start.network, start.added_parameters, reinitialize)
            for epoch, network in enumerate(self._train_epochs(student, remaining_epochs), 1):
                yield replace(start, network=network, epoch=min(start.epoch + epoch, self.epochs))

    def _train_with_penalty(self, network: ModelGraph, regularizer: Regularizer, epochs: float) -> ModelGraph:
        return deque(self._train_epochs(self.create_student(network, ()), epochs, regularizer), maxlen=1).pop()

    def _train_epochs(
        self, student: Student, epochs: float, regularizer: Regularizer | None = None
    ) -> Iterator[ModelGraph]:
        options = self.options
        with measure_stage("training"):
            schedule = TrainingSchedule.from_epochs(
                self.datasets[0], epochs, options.batch_size, options.lr, self.context.seed
            )
            yield from train_student(student, self.datasets, schedule, regularizer)

    @cached_property
    def token_state_targets(self) -> list[DistillationTarget]:
        """What a sentence encoder's student learns besides the scored outputs."""
        return find_token_state_targets(self.context.model) if self.options.distill else []

    def create_student(
        self, network: ModelGraph, added_parameters: Sequence[str], reinitialize: bool = False
    ) -> Student:
        """Return `network` in trainable form. `added_parameters` names those that the original does not have."""
        model = self.context.model
        output_specs = [output.output_spec for output in (*self.builder.outputs, *self.token_state_targets)]
        return Student(
            network,
            model.batching,
            output_specs,
            model.device,
            reinitialize=reinitialize,
            added_tensors=added_parameters,
        )

    def create_teacher(self, extra_targets: Sequence[DistillationTarget] = ()) -> Teacher:
        """Return the original as a teacher of its outputs and of `extra_targets`."""
        samples, options = self.context.calibration_samples, self.options
        assert samples is not None
        label_loss = load_hook(options.loss) if isinstance(options.loss, str) else options.loss
        targets = [*self.builder.outputs, *self.token_state_targets, *extra_targets]
        return Teacher.from_model(
            self.context.model,
            targets,
            samples,
            use_distillation=options.distill,
            loss=label_loss,
            use_min_temperature=options.prunes_gradually,
        )

    def create_generated_datasets(self, teacher: Teacher) -> list[BatchSource]:
        """Return a dataset of the language model's own text, or none if it cannot generate any."""
        samples = self.context.calibration_samples
        assert samples is not None
        return [GeneratedTextDataset(samples, teacher, self.context.seed)] if can_generate_text(teacher.model) else []

    @property
    def uses_augmentation(self) -> bool:
        """Whether training may use samples that have no labels but the teacher's."""
        return self.options.distill and not self.options.loss

    @cached_property
    def datasets(self) -> list[BatchSource]:
        """The real samples, with a language model's own text, or with augmented samples in a long run."""
        samples = self.context.calibration_samples
        assert samples is not None
        real = DistillationDataset(samples, self.create_teacher())
        if not self.uses_augmentation:
            return [real]
        if self.builder.outputs[0].predicts_input_tokens:
            return [real, *self.create_generated_datasets(real.teacher)]
        if self.epochs < MIN_AUGMENTATION_EPOCHS:
            return [real]
        augmenter = Augmenter(samples, real.teacher, self.context.seed)
        if augmenter.bytes_per_sample < 4 * MIN_MIXUP_FEATURES:  # with few features, real samples are dense enough
            return [real]
        batch_count = math.ceil(len(samples) * self.epochs / 2 / augmenter.batch_size)
        augmented = augmenter.build_dataset(min(batch_count, augmenter.max_batch_count))
        return [real, augmented] if augmented else [real]
