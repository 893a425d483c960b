"""The input covariance of each layer and the unit ranking of each group, on one calibration set."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from nnslim.calibration.activation_cache import ActivationCache
from nnslim.calibration.activation_gradients import MAX_LAYER_WIDTH
from nnslim.calibration.moments import ActivationBatch, InputMoments
from nnslim.config.compute_budget import get_compute_budget
from nnslim.graph.dependency_graph import Layer, PruningGroup
from nnslim.pruning.blockwise_obs import ConsumerStatistics, Covariance, needs_blockwise_ranking, rank_units
from nnslim.pruning.importance import UnitRanking
from nnslim.pruning.reconstruction import has_exclusive_bias
from nnslim.utils.progress import track_progress

MAX_CACHED_COVARIANCE_BYTES = 512 << 20


class CalibrationStatistics:
    """Lazily computed covariances and rankings. `update_weights` says whether reconstruction will follow pruning."""

    def __init__(self, activation_cache: ActivationCache, groups: Sequence[PruningGroup], update_weights: bool) -> None:
        self.activation_cache = activation_cache
        self.groups = groups
        self.update_weights = update_weights
        self.covariances: dict[Layer, torch.Tensor] = {}  # cached while ranking, for the swap search

    def iter_covariances(self, layers: Container[Layer]) -> Iterator[tuple[Layer, torch.Tensor]]:
        """Yield each of `layers` with its damped input covariance, in one pass over the network."""
        ordered_layers = [layer for layer in self.activation_cache.input_views if layer in layers]
        uncached_layers = [layer for layer in ordered_layers if layer not in self.covariances]
        activations = self.activation_cache.iter_original_activations(uncached_layers)
        for layer in ordered_layers:
            if layer in self.covariances:
                yield layer, self.covariances[layer]
            else:
                yield layer, self._compute_damped_covariance(layer, next(activations))

    def _compute_damped_covariance(self, layer: Layer, batches: list[ActivationBatch]) -> torch.Tensor:
        cache = self.activation_cache
        centered = self.update_weights and has_exclusive_bias(cache.network, cache.input_views[layer])
        return InputMoments(batches, centered).compute_damped_covariance(cache.calibration_set.damping)

    @cached_property
    def rankings(self) -> dict[PruningGroup, UnitRanking]:
        """The Optimal Brain Surgeon ranking of each group that has a consumer."""
        cache = self.activation_cache
        groups_by_consumer: dict[Layer, list[PruningGroup]] = {layer: [] for layer in cache.input_views}
        for group in self.groups:
            for layer in group.consumers:
                groups_by_consumer[layer].append(group)
        layers = [layer for layer, groups in groups_by_consumer.items() if groups]
        is_output_error = all(layer in cache.error_weights.fisher_matrices for layer in layers)
        consumers: dict[PruningGroup, list[ConsumerStatistics]] = {group: [] for group in self.groups}
        rankings = {}
        activations = zip(layers, cache.iter_original_activations(layers), strict=True)
        for layer, batches in track_progress(activations, "Ranking", len(layers)):
            weight = cache.get_scaled_weight(layer)
            covariance = self._prepare_covariance(layer, batches)
            for group in groups_by_consumer[layer]:
                column_units = cache.input_views[layer].get_column_units(group)
                consumers[group].append(ConsumerStatistics(covariance, weight, column_units))
                if layer is group.consumers[-1]:
                    ranking = rank_units(consumers.pop(group), group.size)
                    rankings[group] = replace(ranking, is_output_error=is_output_error)
        return rankings

    def _prepare_covariance(self, layer: Layer, batches: list[ActivationBatch]) -> Covariance:
        """Return the full covariance or, if `layer` is too wide for it, a function that computes submatrices."""
        view = self.activation_cache.input_views[layer]
        # Only columns that reconstruction can combine may substitute for each other; other covariances are zeroed.
        block_indices = view.get_block_indices()[1] if self.update_weights else view.columns
        column_blocks = torch.from_numpy(block_indices).to(self.activation_cache.device)
        is_block_diagonal = layer.block_count > 1 or not self.update_weights

        def compute_submatrix(columns: np.ndarray | slice) -> torch.Tensor:
            column_batches = [replace(batch, x=batch.x[:, columns]) for batch in batches]
            submatrix = self._compute_damped_covariance(layer, column_batches)
            if is_block_diagonal:
                submatrix.mul_(column_blocks[columns, None] == column_blocks[columns])
            return submatrix

        if needs_blockwise_ranking(len(column_blocks), sum(len(batch.x) for batch in batches)):
            return compute_submatrix
        covariance = compute_submatrix(slice(None))
        max_bytes = get_compute_budget().scale_memory(MAX_CACHED_COVARIANCE_BYTES)
        free_bytes = max_bytes - sum(cached.nbytes for cached in self.covariances.values())
        if not is_block_diagonal and len(covariance) <= MAX_LAYER_WIDTH and covariance.nbytes < free_bytes:
            self.covariances[layer] = covariance
        return covariance
