"""The training loop, its learning-rate schedule and its regularizer hooks."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import torch

from nnslim.errors import NnslimError
from nnslim.formats.base import ModelGraph
from nnslim.training.dataset import BatchSource, TrainingBatch
from nnslim.training.ddp import wrap_data_parallel
from nnslim.training.losses import DistillationObjective
from nnslim.training.optimizers import Adam, Optimizer
from nnslim.training.recording import RecordedFunction
from nnslim.training.student import Student, TensorDict
from nnslim.utils import distributed
from nnslim.utils.progress import track_progress

WARMUP_FRACTION = 0.1  # of the step count

Batch = TypeVar("Batch")


@dataclass(frozen=True, kw_only=True)
class TrainingSchedule:
    """A fixed number of steps with linear learning-rate warmup and linear decay."""

    step_count: int
    batch_size: int
    checkpoint_interval: int  # in steps
    lr: float | None = None  # the peak learning rate; None derives it from the parameter count
    seed: int = 0

    @classmethod
    def from_epochs(
        cls, dataset: BatchSource, epochs: float, batch_size: int | None, lr: float | None, seed: int
    ) -> "TrainingSchedule":
        """Create a schedule with one checkpoint per epoch.

        The default `batch_size` is between 32 and 128 and aims at 2000 steps, since short runs are limited by steps.
        """
        batch_size = batch_size or int(np.clip(len(dataset.samples) * epochs / 2000, 32, 128))
        steps_per_epoch = max(1, len(dataset.samples) // batch_size)
        return cls(
            step_count=max(1, round(epochs * steps_per_epoch)),
            batch_size=batch_size,
            checkpoint_interval=steps_per_epoch,
            lr=lr,
            seed=seed,
        )

    def get_peak_lr(self, student: Student) -> float:
        """Return `lr`, or a default of 5e-3 up to 200,000 parameters that falls to about 1e-4 at 50 million."""
        parameter_count = sum(weight.numel() for weight in student.weights.values())
        return self.lr or 5e-3 * min(1, 200_000 / max(parameter_count, 1)) ** 0.7

    def get_lr_fraction(self, step: int) -> float:
        """Return the fraction of the peak learning rate at `step`, which counts from 1."""
        warmup = step / WARMUP_FRACTION
        decay = (self.step_count - step + 1) / (1 - WARMUP_FRACTION)
        return min(warmup, decay, self.step_count) / self.step_count


class Regularizer:
    """Hooks that run before training and around each step. The base class does nothing."""

    def start_training(
        self, student: Student, step_count: int, peak_lr: float, sample_count: int
    ) -> list[torch.Tensor]:
        """Initialize the regularizer, and return any additional tensors to optimize."""
        return []

    def prepare_step(self, weights: TensorDict) -> tuple[TensorDict, torch.Tensor | None]:
        """Return the weights for this forward pass, and a penalty to add to the loss or None."""
        return weights, None

    def finish_step(self, lr: float) -> None:
        """Run after the optimizer has updated the weights with the learning rate `lr`."""


@contextlib.contextmanager
def use_torch_seed(seed: int) -> Iterator[None]:
    """Seed torch's random number generators with `seed`, and restore their state on exit."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        yield


@contextlib.contextmanager
def flush_denormals() -> Iterator[None]:
    """Flush denormals to zero. The values of inactive units decay into denormals, which are many times slower."""
    was_enabled = not (torch.tensor(1e-30) * 1e-10).item()  # torch has no getter for this setting
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_enabled)


class Trainer(Generic[Batch]):
    """The training loop: minimizes `compute_loss` on `batches` over the tensors of `optimizer`."""

    def __init__(
        self,
        *,
        optimizer: Optimizer,
        batches: Iterator[Batch],
        compute_loss: Callable[[Batch], torch.Tensor],
        finish_step: Callable[[float], None] = lambda lr: None,
        use_recording: bool = False,
    ) -> None:
        """`finish_step` runs after each update, and receives its learning rate.

        `use_recording` requires a `compute_loss` that depends on no state other than tensors.
        """
        self._optimizer = optimizer
        self._batches = batches
        self._compute_loss = compute_loss
        self._finish_step = finish_step
        self._gradient_function: Callable[[Batch], list[torch.Tensor]] = self._compute_gradients
        if use_recording:
            self._gradient_function = RecordedFunction(self._compute_gradients, optimizer.tensors[0].device)

    def run_steps(self, learning_rates: Iterable[float]) -> int:
        """Take one step with each of `learning_rates`, and return the step count."""
        step_count = 0
        with flush_denormals(), torch.enable_grad():
            for lr in learning_rates:
                self._optimizer.step(self._gradient_function(next(self._batches)), lr)
                self._finish_step(lr)
                step_count += 1
        return step_count

    def _compute_gradients(self, batch: Batch) -> list[torch.Tensor]:
        tensors = self._optimizer.tensors
        loss = self._compute_loss(batch)
        if not loss.requires_grad:
            raise NnslimError("No scored output has a gradient. Prune without training.")
        loss.backward()
        gradients = [torch.zeros_like(tensor) if tensor.grad is None else tensor.grad for tensor in tensors]
        for tensor in tensors:
            tensor.grad = None
        return gradients


def create_distillation_trainer(
    student: Student,
    datasets: Sequence[BatchSource],
    *,
    objective: DistillationObjective,
    optimizer: Optimizer,
    batch_size: int,
    seed: int | Sequence[int],
    regularizer: Regularizer | None = None,
    use_recording: bool = False,
) -> Trainer[TrainingBatch]:
    """Return a trainer of `student` on batches drawn round-robin from `datasets`."""
    hooks = regularizer or Regularizer()

    def compute_loss(batch: TrainingBatch) -> torch.Tensor:
        inputs, sample_count, targets = batch
        weights, penalty = hooks.prepare_step(student.weights)
        loss = objective.compute_loss(student(inputs, sample_count, weights), targets)
        return loss if penalty is None else loss + penalty

    rng = np.random.default_rng(seed)
    iterators = {dataset: dataset.iter_batches(student, batch_size, rng) for dataset in dict.fromkeys(datasets)}
    is_distributed = distributed.get_world_size() > 1
    return Trainer(
        optimizer=optimizer,
        batches=(next(iterators[dataset]) for dataset in itertools.cycle(datasets)),
        compute_loss=wrap_data_parallel(compute_loss, optimizer.tensors) if is_distributed else compute_loss,
        finish_step=hooks.finish_step,
        use_recording=use_recording and not is_distributed,
    )


def train_student(
    student: Student,
    datasets: Sequence[BatchSource],
    schedule: TrainingSchedule,
    regularizer: Regularizer | None = None,
) -> Iterator[ModelGraph]:
    """Train `student` with Adam according to `schedule`, and yield the model at each checkpoint."""
    step_count = schedule.step_count
    peak_lr = schedule.get_peak_lr(student)
    tensors = [*student.weights.values()]
    if regularizer:
        tensors += regularizer.start_training(
            student, step_count=step_count, peak_lr=peak_lr, sample_count=len(datasets[0].samples)
        )
    trainer = create_distillation_trainer(
        student,
        datasets,
        objective=datasets[0].teacher.objective,
        optimizer=Adam(tensors),
        batch_size=schedule.batch_size,
        seed=schedule.seed,
        regularizer=regularizer,
    )
    steps = track_progress(range(1, step_count + 1), "Training")
    learning_rates = (peak_lr * schedule.get_lr_fraction(step) for step in steps)
    while trainer.run_steps(itertools.islice(learning_rates, schedule.checkpoint_interval)):
        yield student.create_snapshot()
