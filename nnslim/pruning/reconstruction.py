"""Layer-wise reconstruction: refit each layer to map the pruned network's inputs to the original's outputs."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from nnslim.calibration.activation_cache import ActivationCache
from nnslim.calibration.activation_gradients import ActivationGradient
from nnslim.calibration.layer_inputs import LayerInputView, to_float_tensor
from nnslim.calibration.moments import ActivationBatch
from nnslim.formats.base import ModelGraph
from nnslim.graph.dependency_graph import Layer
from nnslim.graph.masks import PruningMask
from nnslim.pruning.damping import select_damping
from nnslim.pruning.ridge import LinearFit, WeightConstraint, solve_ridge
from nnslim.pruning.target_relaxation import TargetRelaxation, create_relu_relaxation, create_softmax_relaxation
from nnslim.utils.progress import track_progress


@dataclass(frozen=True)
class PendingReconstruction:
    """A transformed network whose layers have not been reconstructed yet."""

    mask: PruningMask
    network: ModelGraph
    affected_layers: Collection[Layer] = ()  # reconstructed even if they lose no column
    constraints: Mapping[Layer, WeightConstraint] = field(default_factory=dict)


@dataclass(frozen=True)
class LayerReconstructor:
    """Solves one ridge regression per layer on the activations in `activation_cache`."""

    activation_cache: ActivationCache
    activation_gradients: Mapping[Layer, ActivationGradient]
    logits_layer: Layer | None  # a layer whose output feeds only a softmax
    validate_damping: bool  # whether each layer's damping is selected on held-out rows

    def reconstruct_layers(self, pending: PendingReconstruction) -> ModelGraph:
        """Update the weights of `pending.network` in place, in execution order, and return it."""
        cache = self.activation_cache
        mask = pending.mask
        layers_by_weight: dict[str, list[Layer]] = defaultdict(list)
        for layer in mask.structure.layers:
            layers_by_weight[layer.weight.tensor].append(layer)
        affected_layers = {*mask.get_consumers(), *pending.affected_layers, *pending.constraints}
        layers = [
            layer
            for layer in cache.input_views
            if layer in affected_layers
            and layer.output in pending.network.flow.producer_index
            and _can_refit(cache.network, layers_by_weight[layer.weight.tensor])
        ]
        runner = cache.create_runner(pending.network)
        accumulated_batches: dict[str, list[ActivationBatch]] = {}
        original_activations = zip(layers, cache.iter_original_activations(layers), strict=True)
        for layer, original_batches in track_progress(original_activations, "Reconstructing layers", len(layers)):
            view = cache.input_views[layer]
            tied_layers = layers_by_weight[layer.weight.tensor]
            if layer.is_feedback:
                # A recurrent matrix produces its own input, which is invalid until it is reconstructed.
                batches = [replace(batch, x=batch.x[:, mask.get_column_mask(layer)]) for batch in original_batches]
            else:
                batches = cache.collect_activations(runner, layer, mask)
            batches = self._attach_targets(batches, original_batches=original_batches, view=view, mask=mask)
            batches = accumulated_batches.pop(layer.weight.tensor, []) + batches
            if layer is not tied_layers[-1]:  # a shared weight is fitted over all its uses so far
                accumulated_batches[layer.weight.tensor] = batches
            centered = has_exclusive_bias(cache.network, view, len(tied_layers))
            weight, bias_shift = self._solve_layer(
                view, pending=pending, batches=batches, centered=centered, is_shared=len(tied_layers) > 1
            )
            self._write_parameters(view, pending=pending, weight=weight, bias_shift=bias_shift if centered else None)
        return pending.network

    def _attach_targets(
        self,
        pruned_batches: list[ActivationBatch],
        original_batches: list[ActivationBatch],
        view: LayerInputView,
        mask: PruningMask,
    ) -> list[ActivationBatch]:
        """Return `pruned_batches` with `y` set to the original layer's kept outputs, without the bias."""
        row_mask = mask.keep_mask[view.layer.row_units][view.rows]
        weight = self.activation_cache.get_weight_matrix(view.layer)[row_mask].T
        batches = []
        for original, pruned in zip(original_batches, pruned_batches, strict=True):
            target = original.x @ weight
            if original.y is not None and pruned.y is not None:  # compensate for the error in the residual stream
                target += original.y[:, row_mask] - pruned.y
            batches.append(replace(pruned, y=target))
        return batches

    def _solve_layer(
        self,
        view: LayerInputView,
        pending: PendingReconstruction,
        batches: list[ActivationBatch],
        centered: bool,
        is_shared: bool,
    ) -> LinearFit:
        """Return the full-size weight with its kept rows and columns refitted, and the bias shift.

        Each diagonal block of a grouped layer is a separate regression.
        """
        layer = view.layer
        row_mask = pending.mask.keep_mask[layer.row_units][view.rows]
        column_mask = pending.mask.get_column_mask(layer)[view.columns]
        weight = self.activation_cache.get_weight_matrix(layer).clone()
        bias_shift = weight.new_zeros(len(weight))
        row_blocks, column_blocks = view.get_block_indices()
        constraint = pending.constraints.get(layer)
        relaxation = None
        if is_shared:
            batches = [replace(batch, weights=None) for batch in batches]
        elif view.fold_indices is None:
            relaxation = self._create_relaxation(layer, row_mask)
        for block_index in range(layer.block_count):
            rows = np.flatnonzero(row_mask & (row_blocks == block_index))
            columns = np.flatnonzero(column_mask & (column_blocks == block_index))
            block_batches = batches
            if layer.block_count > 1:
                input_mask = column_blocks[column_mask] == block_index
                target_mask = row_blocks[row_mask] == block_index
                block_batches = [
                    replace(batch, x=batch.x[:, input_mask], y=batch.target[:, target_mask]) for batch in batches
                ]
            prior = weight[rows][:, columns]
            damping = self.activation_cache.calibration_set.damping
            if self.validate_damping and not is_shared:
                damping = select_damping(block_batches, prior=prior, centered=centered, min_damping=damping)
            block_weight, block_shift = solve_ridge(block_batches, prior, centered, damping, relaxation, constraint)
            weight[rows[:, None], columns] = block_weight
            bias_shift[rows] = block_shift
        return weight, bias_shift

    def _create_relaxation(self, layer: Layer, row_mask: np.ndarray) -> TargetRelaxation | None:
        cache = self.activation_cache
        if layer is self.logits_layer:
            if not layer.bias:
                return create_softmax_relaxation(0)
            bias = layer.bias.apply_to(cache.network.read_tensor(layer.bias.tensor))
            return create_softmax_relaxation(to_float_tensor(bias, cache.device))
        threshold = self.activation_gradients[layer].threshold if layer in self.activation_gradients else None
        return None if threshold is None else create_relu_relaxation(threshold[row_mask])

    def _write_parameters(
        self,
        view: LayerInputView,
        pending: PendingReconstruction,
        weight: torch.Tensor,
        bias_shift: torch.Tensor | None,
    ) -> None:
        """Slice the full-size `weight` and the shifted bias by `pending.mask`, and store them in `pending.network`."""
        layer = view.layer
        read_original = self.activation_cache.network.read_tensor
        updates = [(layer.weight, view.restore_weight_layout(weight))]
        if bias_shift is not None and layer.bias:
            bias_delta = layer.bias_gain * np.bincount(view.rows, bias_shift.cpu().numpy())
            updates.append((layer.bias, layer.bias.apply_to(read_original(layer.bias.tensor)) + bias_delta))
        for tensor_view, values in updates:
            name = tensor_view.tensor
            full_array = tensor_view.write_back(read_original(name), values)
            pending.network.write_tensor(name, pending.mask.slice_array(name, full_array))


def _can_refit(network: ModelGraph, tied_layers: list[Layer]) -> bool:
    """Return False if the weight of `tied_layers` has another role (transposed, embedding) and can only be sliced."""
    first = tied_layers[0]
    is_consistent = all(
        (layer.weight, layer.bias, layer.mixes_inputs) == (first.weight, first.bias, True) for layer in tied_layers
    )
    return is_consistent and network.flow.use_counts[first.weight.tensor] <= len(tied_layers)


def has_exclusive_bias(network: ModelGraph, view: LayerInputView, use_count: int = 1) -> bool:
    """Return whether the layer has a bias that can absorb a mean shift and has at most `use_count` uses."""
    layer = view.layer
    # The kernel positions of a transposed convolution contribute to different outputs.
    is_transposed_convolution = layer.window is None and layer.shape[2] > 1
    if layer.bias is None or is_transposed_convolution:
        return False
    return network.flow.use_counts[layer.bias.tensor] <= use_count
