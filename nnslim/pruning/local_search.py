"""Swap kept and removed units from the last layer to the first, weighting errors by their effect on later layers."""

from collections.abc import Mapping

import numpy as np
import torch

from nnslim.calibration.activation_cache import ActivationCache
from nnslim.calibration.activation_gradients import ActivationGradient
from nnslim.graph.dependency_graph import UNPRUNABLE, Layer, PruningGroup
from nnslim.graph.masks import PruningMask
from nnslim.pruning.swaps import swap_columns
from nnslim.utils.linalg import factorize_covariance


class SwapSearch:
    """A local search over `kept_units` that leaves every group's width unchanged."""

    def __init__(
        self,
        activation_cache: ActivationCache,
        covariances: Mapping[Layer, torch.Tensor],
        activation_gradients: Mapping[Layer, ActivationGradient],
        kept_units: Mapping[PruningGroup, np.ndarray],
    ) -> None:
        self._cache = activation_cache
        self._covariances = covariances
        self._activation_gradients = activation_gradients
        self._kept_units = dict(kept_units)
        self._mask = PruningMask(activation_cache.network.structure, kept_units)
        self._consumers = self._mask.get_consumers()
        use_counts = activation_cache.network.flow.use_counts
        self._layers_by_activation = {
            layer.activation: layer for layer in activation_gradients if use_counts[layer.activation or ""] == 1
        }
        # If two groups prune the columns of one layer, only the later can change: it selects among the other's units.
        groups = sorted(self._mask.kept_units, key=lambda group: group.start)
        last_groups = {group.consumers[0]: group for group in groups if group.consumers}
        self._swappable_groups = {
            layer: group
            for layer, group in last_groups.items()
            if len(group.consumers) == 1 and not group.part_indices.any()
        }
        # Each factor maps errors in a layer's kept rows to errors in the next layer.
        self._error_factors: dict[Layer, torch.Tensor] = {}

    def refine_selection(self) -> dict[PruningGroup, np.ndarray]:
        """Return the kept units of each group after the swaps."""
        # Only the consumers of pruned groups take part, so the result is independent of the rest of the search space.
        for layer in reversed(self._consumers):
            is_folded = self._cache.input_views[layer].fold_indices is not None
            if not is_folded and layer.shape[2] == 1 and layer.block_count == 1:
                columns, weight = self._swap_units(layer, self._compute_scaled_weight(layer))
                self._backpropagate_error_factor(layer, columns, weight)
        return self._kept_units

    def _compute_scaled_weight(self, layer: Layer) -> torch.Tensor:
        """Return the kept rows of the weight of `layer`, scaled by their effect on later layers."""
        row_mask = self._mask.keep_mask[layer.row_units]
        if row_mask.all() and layer not in self._error_factors:
            return self._cache.get_scaled_weight(layer).double()
        view = self._cache.input_views[layer]
        read_tensor = self._cache.network.read_tensor
        weight = self._cache.get_weight_matrix(layer)[row_mask].double()
        if layer in self._error_factors:
            return self._error_factors.pop(layer) @ weight
        return view.apply_gain(weight, read_tensor, row_mask)

    def _swap_units(self, layer: Layer, weight: torch.Tensor) -> tuple[np.ndarray, torch.Tensor]:
        """Swap the units that `layer` consumes, if possible. Return its kept columns and the weight on them."""
        mask = self._mask
        group = self._swappable_groups.get(layer)
        columns = np.flatnonzero(mask.get_column_mask(layer))
        if not group or layer not in self._covariances:
            return columns, weight[:, columns]
        column_units = self._cache.input_views[layer].get_column_units(group)
        is_prunable = column_units != UNPRUNABLE
        if np.count_nonzero(is_prunable) != group.size:
            return columns, weight[:, columns]
        swappable_mask = is_prunable & group.get_candidate_mask(mask.keep_mask)[column_units]
        columns, weight = swap_columns(
            self._covariances[layer], weight, kept_columns=columns, swappable_mask=swappable_mask
        )
        kept_units = column_units[columns][is_prunable[columns]]
        self._kept_units[group] = kept_units
        mask.keep_mask[group.start : group.start + group.size] = np.isin(np.arange(group.size), kept_units)
        return columns, weight

    def _backpropagate_error_factor(self, layer: Layer, columns: np.ndarray, weight: torch.Tensor) -> None:
        """Backpropagate the error weighting to the previous layer, through `weight` and the activation slopes."""
        previous = self._layers_by_activation.get(layer.input)
        if previous is None or previous not in self._consumers:
            return
        if np.array_equal(np.flatnonzero(self._mask.keep_mask[previous.row_units]), columns):
            slopes = self._activation_gradients[previous].slopes[:, columns].double()
            gram = (weight.T @ weight) * (slopes.T @ slopes / len(slopes))
            gram.diagonal().add_(1e-6 * gram.diagonal().mean() + 1e-30)
            self._error_factors[previous] = factorize_covariance(gram).T
