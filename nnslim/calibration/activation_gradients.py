"""Measure the derivative of each fully connected layer's activation function by finite differences."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch

from nnslim.calibration.layer_inputs import to_float_tensor
from nnslim.formats.base import ModelGraph
from nnslim.formats.inputs import Feed
from nnslim.formats.tensor_executor import TensorExecutor
from nnslim.graph.dependency_graph import Layer

MAX_LAYER_WIDTH = 2048
SAMPLE_COUNT = 1024  # few are enough: slopes only guide the swap search, where they reduce divergence by 10%


@dataclass(frozen=True)
class ActivationGradient:
    """The derivative of one layer's activation with respect to the layer's output."""

    slopes: torch.Tensor  # (samples, units)
    threshold: torch.Tensor | None  # a unit is inactive where weight @ input is below this, as with a ReLU


def measure_activation_gradients(
    network: ModelGraph, candidate_layers: Iterable[Layer], feeds: list[Feed], device: str
) -> dict[Layer, ActivationGradient]:
    """Measure the prunable `candidate_layers` that have an activation and one input row per sample."""
    structure = network.structure
    layers = [
        layer
        for layer in candidate_layers
        if layer.activation
        and layer.groups
        and len(layer.row_units) <= MAX_LAYER_WIDTH
        and len(structure.shapes[layer.input]) <= 2
        and structure.is_last_axis_linear(layer)
    ]
    if not layers:
        return {}
    value_names = [name for layer in layers for name in (layer.input, layer.output, str(layer.activation))]
    run_feeds = TensorExecutor(network, device).run_to_host
    first_output = layers[0].output
    batch_size = len(np.atleast_2d(run_feeds(feeds[:1], [first_output])[0][first_output]))
    feed_count = -(-SAMPLE_COUNT // batch_size)
    baseline = run_feeds(feeds[:feed_count], list(dict.fromkeys(value_names)))
    deltas = {layer.output: np.float32(1e-3 * np.abs(baseline[0][layer.output]).mean() + 1e-12) for layer in layers}
    perturbed_feeds = [{name: values[name] + delta for name, delta in deltas.items()} for values in baseline]
    perturbed = run_feeds(perturbed_feeds, [str(layer.activation) for layer in layers])

    def stack_values(batches: list[Feed], name: str) -> torch.Tensor:
        return to_float_tensor(np.vstack([values[name] for values in batches]), device)

    gradients = {}
    for layer in layers:
        activation = str(layer.activation)
        difference = stack_values(perturbed, activation) - stack_values(baseline, activation)
        slopes = difference / float(deltas[layer.output])
        weight = to_float_tensor(layer.read_matrix(network.read_tensor)[..., 0], device)
        preactivations = stack_values(baseline, layer.input) @ weight.T
        min_active = preactivations.masked_fill(slopes == 0, torch.inf).amin(0)
        is_inactive = preactivations < min_active
        threshold = None
        if is_inactive.float().mean() > 0.02:
            threshold = preactivations.masked_fill(~is_inactive, -torch.inf).amax(0)
        gradients[layer] = ActivationGradient(slopes.nan_to_num(0, 0, 0), threshold)
    return gradients
