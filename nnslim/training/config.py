"""Training hyperparameters for gradual pruning, derived from the size of the student and from the device.

Costs are in multiply-adds (MACs); an overhead is expressed as the MAC count that takes the same time.
"""

import math
from dataclasses import dataclass

import numpy as np

from nnslim.config.compute_budget import get_compute_budget
from nnslim.graph.dependency_graph import DependencyGraph
from nnslim.model import TracedModel
from nnslim.training.student import ExecutionConfig
from nnslim.utils.tensors import has_bfloat16

COMPUTE_BOUND_MACS = 1e7  # per sample; from here on, arithmetic dominates the call overhead of a step
STEP_OVERHEAD_MACS = 2e7  # the call overhead of one step
TARGET_FORWARD_MACS = 4e9  # of an expensive teacher on one batch
MIN_BATCH_POSITIONS = 512  # tokens or pixels for each weight, so that the optimizer is the smaller part of a step
MAX_CUDA_GRAPH_WEIGHTS = 2e8  # a larger model keeps the GPU busy without a graph, which doubles the gradients' memory
GATHER_MACS_PER_VALUE = 150  # fetching and scaling one input value
MAX_BATCH_SIZE = 512
BASE_LR = 0.04  # up to 20,000 weights; training diverges at three times this value
FULL_LR_PRUNING_RATIO = 0.5  # an expensive student that has lost less than this trains at a lower rate
FULL_LR_POSITIONS_PER_WEIGHT = 0.12  # likewise one that trains on fewer tokens or pixels than this for each weight
TRAINING_MACS = 2.5e12  # of the student's forward passes in a whole run
MIN_LR_FACTOR = 0.1
MAX_PRECONDITIONER_DIM = 1024
WARMUP_STEP_RANGE = (4, 20)
WARMUP_MACS = 3e11  # limits the warmup of large models, which train for only dozens of steps
MAX_TRAINABLE_EMBEDDING_SIZE = 1 << 20  # elements; a step changes few rows of a larger one but processes them all


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """The batch size, learning rate and SOAP settings of one student."""

    batch_size: int
    peak_lr: float  # relative to the RMS of each tensor
    warmup_steps: int
    max_preconditioner_dim: int  # the largest matrix dimension that SOAP preconditions
    macs_per_step: float

    @classmethod
    def from_model_size(
        cls, *, macs_per_sample: float, weight_count: float, input_size: int, batch_size: int | None
    ) -> "TrainingConfig":
        """Derive a config from the student's size. A `batch_size` of None selects one for a cheap student.

        `weight_count` counts the elements of the weight matrices, and `input_size` the input values of one sample.
        """
        budget = get_compute_budget()
        uses_per_weight = max(macs_per_sample / weight_count, 1)  # per sample
        is_compute_bound = macs_per_sample >= COMPUTE_BOUND_MACS
        # About as much arithmetic as call overhead.
        target_batch_size = 2 * STEP_OVERHEAD_MACS / (macs_per_sample + GATHER_MACS_PER_VALUE * input_size)
        batch_size = batch_size or int(np.clip(target_batch_size, 128, MAX_BATCH_SIZE))
        # Preconditioning a dimension as large as the batch doubles a step's MACs; only call overhead can absorb that.
        preconditioner_limit = batch_size * uses_per_weight * (0.5 if is_compute_bound else 2)
        macs_per_step = 3 * batch_size * macs_per_sample + budget.scale_speed(STEP_OVERHEAD_MACS)
        return cls(
            batch_size=batch_size,
            peak_lr=BASE_LR * min(1, 20_000 / weight_count) ** 0.35,
            warmup_steps=int(np.clip(budget.scale_work(WARMUP_MACS) / macs_per_step, *WARMUP_STEP_RANGE)),
            max_preconditioner_dim=int(min(MAX_PRECONDITIONER_DIM, preconditioner_limit)),
            macs_per_step=macs_per_step,
        )


def has_expensive_teacher(model: TracedModel) -> bool:
    """Return whether `model` is too slow to label its samples, and augmentations of them, before training starts."""
    return model.macs_per_sample >= COMPUTE_BOUND_MACS


def compute_lr_factor(model: TracedModel, *, macs_per_sample: float, weight_count: float) -> float:
    """Return the factor on the peak learning rate of a student of `model` with the given size.

    An expensive student takes few steps. If it is still close to `model`, or sees few positions for each weight, the
    noise of the full rate costs more than those steps recover.
    """
    if not has_expensive_teacher(model):
        return 1.0
    kept_fraction = min(macs_per_sample / model.macs_per_sample, weight_count / _count_trainable_weights(model), 1)
    pruning_factor = ((1 - kept_fraction) / FULL_LR_PRUNING_RATIO) ** 1.5
    positions_per_weight = get_compute_budget().scale_work(TRAINING_MACS) / max(weight_count, 1) ** 2
    return float(np.clip(min(pruning_factor, positions_per_weight / FULL_LR_POSITIONS_PER_WEIGHT), MIN_LR_FACTOR, 1))


def select_stream_batch_size(model: TracedModel) -> int:
    """Return the batch size for the students of an expensive `model`, in samples of the size of its example."""
    budget = get_compute_budget()
    uses_per_weight = max(model.macs_per_sample / _count_trainable_weights(model), 1)
    min_positions = MIN_BATCH_POSITIONS * max(1, min(math.sqrt(budget.speed), budget.memory))
    batch_size = max(budget.scale_speed(TARGET_FORWARD_MACS) / model.macs_per_sample, min_positions / uses_per_weight)
    return min(math.ceil(batch_size), MAX_BATCH_SIZE)


def select_execution_config(model: TracedModel) -> ExecutionConfig:
    """Return how `model` and its students run in a timed run."""
    if not has_expensive_teacher(model):
        return ExecutionConfig(use_recording=not model.batching.fixed_batch_size)
    return ExecutionConfig(
        use_bfloat16=has_bfloat16(model.device),
        use_channels_last=any(layer.kind == "conv" for layer in model.network.structure.layers),
        use_recording=model.device != "cpu" and _count_trainable_weights(model) <= MAX_CUDA_GRAPH_WEIGHTS,
    )


def _count_trainable_weights(model: TracedModel) -> int:
    structure = model.network.structure
    frozen_names = find_large_embeddings(structure)
    names = {layer.weight.tensor for layer in structure.layers if layer.weight.tensor not in frozen_names}
    return max(1, sum(math.prod(structure.shapes[name]) for name in names))


def find_large_embeddings(graph: DependencyGraph) -> list[str]:
    """Return the names of the embedding tensors with more than MAX_TRAINABLE_EMBEDDING_SIZE elements."""
    return [
        layer.weight.tensor
        for layer in graph.layers
        if layer.kind == "embedding" and math.prod(layer.shape) > MAX_TRAINABLE_EMBEDDING_SIZE
    ]
