"""One or two seconds of distillation on synthetic samples, after reconstructing a small network.

Synthetic samples cover a far larger input region than real data, and linear reconstruction of one layer at a time
cannot match the original over all of it. Training all modified layers jointly can.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import softmax

from nnslim.config.compute_budget import get_compute_budget
from nnslim.data.calibration_set import CalibrationSet
from nnslim.data.predictor import BatchingPolicy
from nnslim.errors import NnslimError
from nnslim.evaluation.output_distance import compute_sample_weights, select_comparison_values
from nnslim.formats.base import ModelGraph
from nnslim.formats.inputs import Feed
from nnslim.graph.counters import create_mac_counter
from nnslim.graph.dependency_graph import Layer
from nnslim.graph.masks import PruningMask
from nnslim.synthetic.distribution import group_feeds_by_distribution
from nnslim.synthetic.image_layout import detect_image_layout
from nnslim.training.optimizers import Adam
from nnslim.training.trainer import Trainer
from nnslim.utils.progress import track_progress
from nnslim.utils.tensors import to_numpy, to_torch

MIN_STEPS = 100
MAX_STEPS = 450
WARMUP_STEPS = 20
BATCH_SIZE = 256
MIN_BATCH_COUNT = 4
HELD_OUT_INTERVAL = 8  # one batch in this many is held out
RELATIVE_LEARNING_RATE = 0.05  # relative to the RMS of a layer's weights
MAX_TRAINING_MACS = 1e11
OPERATOR_OVERHEAD_MACS = 1e6  # the overhead of calling one operator, in multiply-adds
MIN_CLASS_COUNT = 3
CLASS_WEIGHT_SHARPNESS = 1.5  # the inverse temperature, for logits with unit standard deviation
UNIFORM_CLASS_WEIGHT = 0.15
NEGLIGIBLE_LOSS = 1e-4  # squared error as a fraction of the outputs' variance


class _SyntheticBatch(NamedTuple):
    inputs: dict[str, torch.Tensor]
    targets: list[tuple[torch.Tensor, torch.Tensor]]  # (teacher output, error weights) for each compared value


def get_data_free_step_count(
    network: ModelGraph, mask: PruningMask, batching: BatchingPolicy, feeds: Sequence[Feed]
) -> int:
    """Return the number of steps that fit in `MAX_TRAINING_MACS` for `network` pruned by `mask`.

    Returns 0 if that is below `MIN_STEPS`, or if random inputs are uninformative, as they are for tokens.
    """
    structure = network.structure
    is_batch_first = all(spec.batch_axis == 0 for spec in batching.specs)
    has_embedding = any(layer.kind == "embedding" for layer in structure.layers)
    if batching.fixed_batch_size or not is_batch_first or not mask.kept_units or has_embedding:
        return 0
    if sum(map(_get_batch_size, feeds)) < BATCH_SIZE * MIN_BATCH_COUNT:
        return 0
    traced_batch_size = structure.shapes[network.flow.inputs[0]][0]
    macs_per_sample = create_mac_counter(structure).count_for_plan(mask.widths) / traced_batch_size
    macs_per_step = 3 * BATCH_SIZE * macs_per_sample + OPERATOR_OVERHEAD_MACS * len(network.flow.nodes)
    step_count = int(get_compute_budget().scale_work(MAX_TRAINING_MACS) / macs_per_step)
    if step_count < MIN_STEPS or network.find_random_values():
        return 0
    return min(step_count, MAX_STEPS)


def distill_on_synthetic_data(
    teacher: ModelGraph,
    student: ModelGraph,
    *,
    mask: PruningMask,
    calibration_set: CalibrationSet,
    step_count: int,
    device: str,
) -> ModelGraph:
    """Return a copy of `student` in which the layers that `mask` changes are trained to match `teacher`.

    Returns `student` itself if it is not differentiable or its held-out loss does not decrease.
    """
    feeds = calibration_set.feeds
    layers = [layer for group in mask.kept_units for layer in (*group.producers, *group.consumers)]
    learning_rates = _compute_learning_rates(teacher, student, layers)
    if not learning_rates:
        return student
    target_names = _select_target_names(teacher, mask=mask, trained_layers=layers, feed=feeds[0])
    if not target_names:
        return student
    try:
        forward = student.to_differentiable(target_names, device, training=False)
    except NnslimError:
        return student
    if len({len(value) for value in feeds[0].values()}) > 1:  # an injected value whose batch axis is not the first
        return student
    batches = _build_batches(
        teacher, calibration_set, input_names=forward.inputs, target_names=target_names, device=device
    )
    held_out_batches = batches[::HELD_OUT_INTERVAL]
    train_batches = [batch for index, batch in enumerate(batches) if index % HELD_OUT_INTERVAL]
    parameters = {
        name: torch.tensor(student.read_tensor(name), device=device, requires_grad=True) for name in learning_rates
    }

    def compute_loss(batch: _SyntheticBatch) -> torch.Tensor:
        outputs = forward(batch.inputs | parameters)
        losses = [
            ((output - target).square() * sample_weights).mean()
            for output, (target, sample_weights) in zip(outputs, batch.targets, strict=True)
        ]
        return torch.stack(losses).mean()

    def compute_held_out_loss() -> float:
        with torch.no_grad():
            return float(torch.stack([compute_loss(batch) for batch in held_out_batches]).mean())

    initial_loss = compute_held_out_loss()
    if not initial_loss > NEGLIGIBLE_LOSS:  # also true for NaN
        return student
    optimizer = Adam([*parameters.values()], lr_scales=[*learning_rates.values()], epsilon=1e-12)
    trainer = Trainer(optimizer=optimizer, batches=itertools.cycle(train_batches), compute_loss=compute_loss)
    steps = track_progress(range(step_count), "Distilling on synthetic samples")
    trainer.run_steps(min((step + 1) / WARMUP_STEPS, 1 - step / step_count) for step in steps)
    if not compute_held_out_loss() < initial_loss:
        return student
    trained = student.replace_tensors({})
    for name, parameter in parameters.items():
        trained.write_tensor(name, to_numpy(parameter))
    return trained


def _get_batch_size(feed: Feed) -> int:
    return len(next(iter(feed.values())))


def _compute_learning_rates(teacher: ModelGraph, student: ModelGraph, layers: Sequence[Layer]) -> dict[str, float]:
    """Return the peak learning rate of each trainable weight and bias of `layers`."""
    learning_rates = {}
    for layer in dict.fromkeys(layers):
        weight_rms = float(np.sqrt(np.mean(student.read_tensor(layer.weight.tensor) ** 2)))
        for view in (layer.weight, layer.bias):
            if view and view.tensor in teacher.structure.parameters and not teacher.is_frozen(view.tensor):
                learning_rates[view.tensor] = RELATIVE_LEARNING_RATE * weight_rms
    return learning_rates


def _select_target_names(
    network: ModelGraph, mask: PruningMask, trained_layers: Sequence[Layer], feed: Feed
) -> list[str]:
    """Return the values to match downstream of `trained_layers`, or none unless all of them are batch-first."""
    downstream_values = network.flow.find_downstream_values(layer.output for layer in trained_layers)
    output_names = [name for name in network.flow.outputs if name in downstream_values]
    names = select_comparison_values(network, output_names=output_names, mask=mask, feed=feed)
    values = network.run([feed], names)[0] if names else {}
    is_batch_first = all(np.shape(values[name])[:1] == (_get_batch_size(feed),) for name in names)
    return names if is_batch_first else []


def _compute_class_weights(logits: np.ndarray) -> np.ndarray:
    """Return a weight for each of `logits`, with mean 1, that favors each sample's likeliest classes."""
    standardized = logits / (logits.std(axis=1, keepdims=True) + 1e-12)
    probabilities = softmax(CLASS_WEIGHT_SHARPNESS * standardized, axis=1)
    return UNIFORM_CLASS_WEIGHT + (1 - UNIFORM_CLASS_WEIGHT) * logits.shape[1] * probabilities


def _build_batches(
    teacher: ModelGraph,
    calibration_set: CalibrationSet,
    *,
    input_names: list[str],
    target_names: list[str],
    device: str,
) -> list[_SyntheticBatch]:
    """Run `teacher` on `calibration_set`, and shuffle the inputs and targets into batches of `BATCH_SIZE`."""
    feeds = calibration_set.feeds
    feed_groups = group_feeds_by_distribution(calibration_set)
    injected_names = [name for name in feeds[0] if name not in teacher.flow.inputs]
    teacher_values = teacher.run(feeds, [*input_names, *target_names])
    feed_values = [feed | values for feed, values in zip(feeds, teacher_values, strict=True)]

    permutation = np.random.default_rng(0).permutation(sum(map(_get_batch_size, feeds)))

    def concatenate_by_distribution(name: str) -> list[np.ndarray]:
        return [np.concatenate([feed_values[index][name] for index in group]) for group in feed_groups]

    def shuffle_samples(arrays: list[np.ndarray], dtype: torch.dtype | None = None) -> torch.Tensor:
        return to_torch(np.concatenate(arrays)[permutation], device, dtype)

    inputs = {name: shuffle_samples(concatenate_by_distribution(name)) for name in {*input_names, *injected_names}}
    reads_images = detect_image_layout(teacher) is not None
    targets = []
    for name in target_names:
        arrays = concatenate_by_distribution(name)
        weights = [compute_sample_weights(array).reshape(-1, *[1] * (array.ndim - 1)) for array in arrays]
        if reads_images and arrays[0].ndim == 2 and arrays[0].shape[1] >= MIN_CLASS_COUNT:
            weights = [weight * _compute_class_weights(array) for weight, array in zip(weights, arrays, strict=True)]
        targets.append((shuffle_samples(arrays, torch.float32), shuffle_samples(weights, torch.float32)))
    sample_count = len(targets[0][0])
    batches = []
    for start in range(0, sample_count, BATCH_SIZE):
        batch_slice = slice(start, start + BATCH_SIZE)
        batch_inputs = {name: tensor[batch_slice] for name, tensor in inputs.items()}
        batch_targets = [(target[batch_slice], weights[batch_slice]) for target, weights in targets]
        batches.append(_SyntheticBatch(batch_inputs, batch_targets))
    return batches
