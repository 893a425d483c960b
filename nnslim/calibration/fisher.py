"""Fisher weights: the sensitivity of the model's outputs to each position and direction of a layer's output.

In a transformer these differ by orders of magnitude: a classifier reads one token, and normalization suppresses the
largest activations. One backward pass turns each layer's squared error into an estimate of the error at the model's
outputs, which also makes the pruning costs of different layers comparable.
"""

from collections.abc import Container, Sequence

import torch

from nnslim.calibration.activation_cache import ErrorWeights
from nnslim.calibration.moments import accumulate_gram, fill_lower_triangle
from nnslim.data.calibration_set import CalibrationSet
from nnslim.evaluation.targets import DistillationTarget
from nnslim.formats.base import ModelGraph
from nnslim.formats.tensor_executor import TensorExecutor
from nnslim.graph.dependency_graph import Layer
from nnslim.tasks.base import join_outputs
from nnslim.utils import distributed
from nnslim.utils.progress import track_progress
from nnslim.utils.tensors import run_in_float32, to_torch


def compute_fisher_weights(
    network: ModelGraph,
    layers: Sequence[Layer],
    ranked_layers: Container[Layer],
    calibration_set: CalibrationSet,
    targets: Sequence[DistillationTarget],
    device: str,
) -> ErrorWeights:
    """Compute position weights for `layers`, and Fisher matrices for those also in `ranked_layers`.

    A Fisher matrix is quadratic in the layer's width, and least-squares reconstruction does not need one. The output
    of a convolution must have its channels on axis 1.
    """
    output_names = [target.output_spec.value_name for target in targets]
    forward = network.to_differentiable(output_names, device, training=False)
    # The weights require gradients only so that autograd records the graph; their own are never computed.
    weights = {
        layer.weight.tensor: to_torch(network.read_tensor(layer.weight.tensor), device).requires_grad_()
        for layer in layers
    }
    grams = {
        layer: torch.zeros(len(layer.row_units), len(layer.row_units), device=device)
        for layer in layers
        if layer in ranked_layers
    }
    gradient_norms: dict[Layer, dict[int, torch.Tensor]] = {layer: {} for layer in layers}
    feed_indices = distributed.shard_items(range(len(calibration_set.feeds)))
    for feed_index in track_progress(feed_indices, "Computing Fisher weights"):
        inputs = network.run([calibration_set.feeds[feed_index]], forward.inputs)[0]
        captured: dict[str, torch.Tensor] = dict.fromkeys((layer.output for layer in layers), torch.empty(0))
        padding_mask = to_torch(calibration_set.masks[feed_index], device) if calibration_set.masks else None
        generator = torch.Generator().manual_seed(feed_index)
        with run_in_float32(), torch.enable_grad():
            outputs = forward({name: to_torch(array, device) for name, array in inputs.items()} | weights, captured)
            outputs = join_outputs([target.task for target in targets], outputs)
            pairs = [(output, target) for output, target in zip(outputs, targets, strict=True) if output.requires_grad]
            perturbations = [
                target.task.sample_perturbation(output.detach(), padding_mask, generator) for output, target in pairs
            ]
            gradients = torch.autograd.grad(
                outputs=[output for output, _ in pairs],
                inputs=[captured[layer.output] for layer in layers],
                grad_outputs=perturbations,
                materialize_grads=True,
            )
        for layer, output_gradient in zip(layers, gradients, strict=True):
            gradient = output_gradient.movedim(1, -1) if layer.window else output_gradient
            gradient_rows = gradient.nan_to_num(0, 0, 0).flatten(0, -2)
            if layer in grams:
                accumulate_gram(grams[layer], gradient_rows)
            gradient_norms[layer][feed_index] = gradient_rows.norm(dim=1).reshape(gradient.shape[:-1])
    fisher_matrices = {
        layer: distributed.sum_across_processes(fill_lower_triangle(gram)) for layer, gram in grams.items()
    }
    return ErrorWeights(position_weights=gradient_norms, fisher_matrices=fisher_matrices)


def shrink_to_diagonal(fisher_matrix: torch.Tensor, sample_count: int) -> torch.Tensor:
    """Return a matrix that few samples can support: the gradients of one image are nearly parallel at all positions."""
    diagonal = fisher_matrix.diagonal().diag()
    return torch.lerp(diagonal, fisher_matrix, sample_count / (sample_count + len(fisher_matrix)))


def compute_margin_weights(
    network: ModelGraph, calibration_set: CalibrationSet, target: DistillationTarget, device: str
) -> ErrorWeights:
    """Weight each sample by its closeness to a decision boundary; a confident prediction tolerates a large error.

    With many calibration samples, this makes pruned classifiers up to 10% smaller.
    """
    feed_indices = distributed.shard_items(range(len(calibration_set.feeds)))
    output_name = target.output_spec.value_name
    feeds = [calibration_set.feeds[index] for index in feed_indices]
    outputs = TensorExecutor(network, device).run_to_host(feeds, [output_name])
    weights = [
        torch.as_tensor(target.task.compute_sample_sensitivity(values[output_name])).to(device, torch.float32)
        for values in outputs
    ]
    return ErrorWeights(sample_weights=dict(zip(feed_indices, weights, strict=True)))
