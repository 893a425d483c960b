"""Select the importance criterion and the error weighting for pruning a model."""

import math
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from nnslim.calibration.activation_cache import ErrorWeights
from nnslim.calibration.fisher import compute_fisher_weights, compute_margin_weights, shrink_to_diagonal
from nnslim.calibration.layer_inputs import LayerInputView, to_float_tensor
from nnslim.config.compute_budget import get_compute_budget
from nnslim.data.calibration_set import CalibrationSet
from nnslim.errors import NnslimError
from nnslim.evaluation.targets import DistillationTarget, is_softmax_only_output
from nnslim.formats.inputs import count_feed_samples
from nnslim.graph.dependency_graph import Layer
from nnslim.model import TracedModel
from nnslim.pruning.calibration_samples import MAX_CALIBRATION_SAMPLES, MIN_CALIBRATION_SAMPLES
from nnslim.utils import distributed
from nnslim.utils.progress import log_info

MAX_FISHER_PARAMETERS = 400_000_000  # a backward pass holds all weights in memory
MAX_CHANNEL_FISHER_MACS = 6e10  # of the forward pass over the images
MAX_FISHER_MATRIX_SIZE = 8192  # a layer's output width; a vocabulary is far larger


@dataclass(frozen=True, kw_only=True)
class PruningConfig:
    """How units are ranked and layers are reconstructed, as the options ask."""

    importance: str = "recon"  # the criterion that ranks units
    update_weights: bool = True  # whether the kept weights are reconstructed
    preserve_logits: bool = True  # if False, a classifier's very low logits may change to preserve its probabilities
    max_sample_count: int = MAX_CALIBRATION_SAMPLES
    reduced_budget: bool = False  # calibrate a large model on fewer samples, to leave time for training or trials


@dataclass(frozen=True)
class ReconstructionConfig:
    """How units are ranked and layers reconstructed. Its string form is the `repair` field of a prune result."""

    importance: str
    update_weights: bool
    has_real_data: bool  # synthetic samples show neither where units are inactive nor which are redundant
    weighting: str = "even"  # or "close calls" (by classification margin), or "Fisher"
    ranks_channels_by_fisher: bool = False  # Fisher matrices for convolutions, with no position weights
    validate_damping: bool = False  # whether each layer's damping is selected on held-out rows
    logits_layer: Layer | None = None  # the last layer, if only the softmax of its output must be preserved

    def __str__(self) -> str:
        reconstruction = f"refit with {self.weighting} weights" if self.update_weights else "no refit"
        return f"{self.importance} ranking, {reconstruction}, on {'data' if self.has_real_data else 'probes'}"

    def compute_error_weights(
        self,
        model: TracedModel,
        calibration_set: CalibrationSet,
        input_views: Mapping[Layer, LayerInputView],
        ranked_layers: Iterable[Layer],
        targets: Sequence[DistillationTarget],
    ) -> ErrorWeights:
        """Compute the weights that `weighting` names. Only `ranked_layers` get Fisher matrices."""
        if self.weighting == "Fisher":
            return compute_fisher_weights(
                model.network,
                layers=_find_upstream_linear_layers(model, input_views, targets),
                ranked_layers={layer for layer in ranked_layers if len(layer.row_units) <= MAX_FISHER_MATRIX_SIZE},
                calibration_set=calibration_set,
                targets=targets,
                device=model.device,
            )
        weights = ErrorWeights()
        if self.weighting == "close calls":
            weights = compute_margin_weights(model.network, calibration_set, targets[0], model.device)
        if self.ranks_channels_by_fisher:
            matrices = _compute_channel_fisher_matrices(model, calibration_set, {*ranked_layers}, targets)
            gains = {
                layer: to_float_tensor(layer.gain.compute_values(model.network.read_tensor), model.device)
                for layer in matrices
                if layer.gain
            }
            weights = replace(weights, fisher_matrices=matrices, output_gains=gains)
        return weights


def _compute_channel_fisher_matrices(
    model: TracedModel,
    calibration_set: CalibrationSet,
    ranked_layers: Container[Layer],
    targets: Sequence[DistillationTarget],
) -> dict[Layer, torch.Tensor]:
    """Return the Fisher matrices of a convolutional network's `ranked_layers`, from the first calibration feeds."""
    layers = [
        layer
        for layer in find_upstream_layers(model, targets)
        if layer in ranked_layers
        and (model.network.structure.is_last_axis_linear(layer) or _is_channels_first_convolution(model, layer))
        and len(layer.row_units) <= MAX_FISHER_MATRIX_SIZE
    ]
    if not layers:
        return {}
    batch_size = count_feed_samples(model.specs, calibration_set.feeds[0])
    affordable_count = get_compute_budget().scale_work(MAX_CHANNEL_FISHER_MACS) / model.macs_per_sample
    feed_count = math.ceil(max(affordable_count, MIN_CALIBRATION_SAMPLES) / batch_size)
    feeds = calibration_set.feeds[: max(feed_count, distributed.get_world_size())]
    weights = compute_fisher_weights(
        model.network,
        layers=layers,
        ranked_layers=layers,
        calibration_set=replace(calibration_set, feeds=feeds),
        targets=targets,
        device=model.device,
    )
    sample_count = batch_size * len(feeds)
    return {layer: shrink_to_diagonal(matrix, sample_count) for layer, matrix in weights.fisher_matrices.items()}


def _is_channels_first_convolution(model: TracedModel, layer: Layer) -> bool:
    output_shape = model.network.structure.shapes[layer.output]
    return layer.window is not None and layer.input_axes == (1,) and output_shape[1] == len(layer.row_units)


def select_reconstruction_config(
    model: TracedModel,
    calibration_set: CalibrationSet,
    input_views: Mapping[Layer, LayerInputView],
    targets: list[DistillationTarget],
    config: PruningConfig,
) -> ReconstructionConfig:
    """Select the weighting and damping strategy that `model` and `calibration_set` support."""
    importance, update_weights = config.importance, config.update_weights
    if not calibration_set.is_real_data or not targets:
        return ReconstructionConfig(importance, update_weights, has_real_data=calibration_set.is_real_data)
    logits_layer = find_logits_layer(model, targets, config.preserve_logits)
    weighting = "close calls" if logits_layer and len(targets) == 1 else "even"
    linear_layers = _find_upstream_linear_layers(model, input_views, targets)
    has_multiple_positions = any(layer.position_count > model.example_batch_size for layer in linear_layers)
    if has_multiple_positions and (update_weights or importance == "recon"):
        if reason := _get_fisher_unsupported_reason(model, targets):
            log_info(f"Reconstruction weights all positions equally, which reduces its quality: {reason}")
        else:
            weighting = "Fisher"
    has_convolutions = any(_is_channels_first_convolution(model, layer) for layer in input_views)
    ranks_channels_by_fisher = has_convolutions and weighting != "Fisher" and importance == "recon"
    return ReconstructionConfig(
        importance=importance,
        update_weights=update_weights,
        has_real_data=True,
        weighting=weighting,
        ranks_channels_by_fisher=ranks_channels_by_fisher and not _get_fisher_unsupported_reason(model, targets),
        validate_damping=bool(calibration_set.masks) and len(calibration_set.feeds) > 1,
        logits_layer=logits_layer,
    )


def _find_upstream_linear_layers(
    model: TracedModel, input_views: Mapping[Layer, LayerInputView], targets: Sequence[DistillationTarget]
) -> list[Layer]:
    """Return the unfolded last-axis linear layers in `input_views` that `targets` depend on."""
    upstream_layers = set(find_upstream_layers(model, targets))
    return [
        layer
        for layer, view in input_views.items()
        if view.fold_indices is None and model.network.structure.is_last_axis_linear(layer) and layer in upstream_layers
    ]


def find_upstream_layers(model: TracedModel, targets: Sequence[DistillationTarget]) -> list[Layer]:
    """Return the layers that `targets` depend on, in execution order."""
    flow = model.network.flow
    required_nodes = set(flow.find_required_nodes(target.output_spec.value_name for target in targets))
    return [layer for layer in model.network.structure.layers if flow.producer_index[layer.output] in required_nodes]


def _get_fisher_unsupported_reason(model: TracedModel, targets: Sequence[DistillationTarget]) -> str | None:
    structure = model.network.structure
    parameter_count = sum(math.prod(structure.shapes[name]) for name in structure.parameters)
    max_count = get_compute_budget().scale_memory(MAX_FISHER_PARAMETERS)
    if parameter_count > max_count:
        return f"Fisher weights need a backward pass, and the model has over {max_count:,} parameters."
    output_names = [target.output_spec.value_name for target in targets]
    try:
        model.network.to_differentiable(output_names, model.device, training=False)
    except NnslimError as error:
        return str(error).partition(". ")[0] + "."
    return None


def find_logits_layer(model: TracedModel, targets: list[DistillationTarget], preserve_logits: bool) -> Layer | None:
    """Return the last layer if only the softmax of its output matters. With `preserve_logits`, raw logits do too."""
    network = model.network
    layer = network.structure.layers[-1]
    output_name = targets[0].output_spec.value_name
    other_dependents = network.flow.find_downstream_values([layer.output]) - {output_name}
    feeds_other_target = any(target.output_spec.value_name in other_dependents for target in targets)
    if layer.kind != "fc" or layer.window or layer.groups or layer.block_count > 1 or feeds_other_target:
        return None
    values = network.run([model.verification_feed], [layer.input, output_name])[0]
    weight = layer.read_matrix(network.read_tensor)[..., 0]
    bias = layer.bias.apply_to(network.read_tensor(layer.bias.tensor)) if layer.bias else 0
    logits = values[layer.input].reshape(-1, len(layer.column_units)) @ weight.T + bias
    return layer if is_softmax_only_output(targets, logits, values[output_name], preserve_logits) else None
