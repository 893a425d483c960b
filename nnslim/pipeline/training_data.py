"""The training data that the students of one timed run share."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Protocol

from nnslim.evaluation.targets import find_hidden_state_targets
from nnslim.pipeline.finetune import FineTuner
from nnslim.training.augmentation import Augmenter
from nnslim.training.config import (
    TrainingConfig,
    has_expensive_teacher,
    select_execution_config,
    select_stream_batch_size,
)
from nnslim.training.dataset import BatchSource, DistillationDataset, Teacher
from nnslim.training.streams import create_streams
from nnslim.training.teacher_cache import StreamedDataset
from nnslim.utils import clock


class TrainingData(Protocol):
    """A teacher and its labelled batches. Their count is the only state that a recipe must record."""

    teacher: Teacher
    batch_size: int | None  # None if each student selects its own
    input_size: int  # the values that a step gathers for each sample

    def prepare_batches(self, seconds: float) -> int:
        """Label batches in advance for about `seconds`, and return their count."""

    def get_available_batch_count(self, prepared_count: int) -> int:
        """Return the count for a stage that starts now, given the result of `prepare_batches`."""

    def get_datasets(self, batch_count: int, config: TrainingConfig) -> list[BatchSource]:
        """Return the datasets that a student with `config` draws from in turn."""

    def get_penalty_datasets(self, prepared_count: int) -> list[BatchSource]:
        """Return the datasets for the short training under a sparsity penalty."""


def create_training_data(tuner: FineTuner) -> TrainingData:
    """Return the data for the model of `tuner`."""
    return _StreamedData(tuner) if has_expensive_teacher(tuner.context.model) else _PrecomputedData(tuner)


class _PrecomputedData:
    """For a cheap teacher, which labels the real samples and a fixed set of augmented ones before training."""

    def __init__(self, tuner: FineTuner) -> None:
        samples = tuner.context.calibration_samples
        assert samples
        self._tuner = tuner
        self.teacher = replace(tuner.create_teacher(), execution=select_execution_config(tuner.context.model))
        self._real_dataset = DistillationDataset(samples, self.teacher)
        self._augmenter = Augmenter(samples, self.teacher, tuner.context.seed)
        self._is_language_model = self.teacher.outputs[0].predicts_input_tokens
        self.batch_size = tuner.options.batch_size
        self.input_size = self._augmenter.bytes_per_sample // 4

    def prepare_batches(self, seconds: float) -> int:
        """Return 0 if the augmented samples would be far fewer than the real ones."""
        self._real_dataset.cached_targets  # noqa: B018 (computed now, and not in the time of a segment)
        if self._is_language_model or not self._tuner.uses_augmentation:
            return 0
        augmenter = self._augmenter
        end_time = clock.get_time() + seconds
        min_count = min(len(augmenter.samples) / augmenter.batch_size, augmenter.max_batch_count) / 2
        count = 0
        while count < augmenter.max_batch_count and (start_time := clock.get_time()) < end_time:
            if not augmenter.generate_batches(count + 1):
                break
            count += 1
            # The second batch shows the rate; the first also computes statistics of the data.
            if count == 2 and min_count * (clock.get_time() - start_time) > 2 * seconds:
                break
        return count if count >= min_count else 0

    def get_available_batch_count(self, prepared_count: int) -> int:
        return prepared_count

    def get_datasets(self, batch_count: int, config: TrainingConfig) -> list[BatchSource]:
        return self.get_penalty_datasets(batch_count)

    def get_penalty_datasets(self, prepared_count: int) -> list[BatchSource]:
        if self._is_language_model and self._tuner.uses_augmentation:
            return [self._real_dataset, *self._generated_datasets]
        augmented = self._augmenter.build_dataset(prepared_count)
        return [self._real_dataset, augmented, augmented] if augmented else [self._real_dataset]

    @cached_property
    def _generated_datasets(self) -> list[BatchSource]:
        return self._tuner.create_generated_datasets(self.teacher)


class _StreamedData:
    """For an expensive teacher, which labels batches during training, and also teaches its hidden states."""

    input_size = 0

    def __init__(self, tuner: FineTuner) -> None:
        model, samples, options = tuner.context.model, tuner.context.calibration_samples, tuner.options
        assert samples
        are_redundant = all(output.task.outputs_determine_hidden_states for output in tuner.builder.outputs)
        uses_hidden_states = options.distill and not are_redundant and not tuner.token_state_targets
        hidden_targets = find_hidden_state_targets(model) if uses_hidden_states else []
        self.teacher = replace(tuner.create_teacher(hidden_targets), execution=select_execution_config(model))
        streams = create_streams(
            samples,
            self.teacher,
            batch_size=options.batch_size,
            use_augmentation=tuner.uses_augmentation,
            seed=tuner.context.seed,
        )
        self._dataset = StreamedDataset(samples, self.teacher, streams)
        self.batch_size: int | None = options.batch_size or select_stream_batch_size(model)

    def prepare_batches(self, seconds: float) -> int:
        return 0

    def get_available_batch_count(self, prepared_count: int) -> int:
        return int(self._dataset.labelled_count)

    def get_datasets(self, batch_count: int, config: TrainingConfig) -> list[BatchSource]:
        teacher_macs = config.batch_size * self.teacher.model.macs_per_sample
        return [self._dataset.create_reader(start_count=batch_count, step_cost=config.macs_per_step / teacher_macs)]

    def get_penalty_datasets(self, prepared_count: int) -> list[BatchSource]:
        return [self._dataset.create_reader(start_count=0, step_cost=math.inf)]
