"""Turn target widths into a pruned, reconstructed network. Statistics and rankings are shared by all plans."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from nnslim.calibration.activation_cache import ActivationCache, create_input_views, get_max_column_count
from nnslim.calibration.activation_gradients import ActivationGradient, measure_activation_gradients
from nnslim.data.calibration_set import CalibrationSet
from nnslim.evaluation.targets import DistillationTarget
from nnslim.formats.base import ModelGraph
from nnslim.formats.inputs import count_feed_samples
from nnslim.graph.dependency_graph import GroupWidths, Layer, PruningGroup
from nnslim.graph.masks import PruningMask
from nnslim.graph.unit_selection import select_kept_units
from nnslim.model import TracedModel
from nnslim.pruning.config import PruningConfig, select_reconstruction_config
from nnslim.pruning.importance import MAGNITUDE_CRITERIA, UnitRanking, compute_incoming_norms
from nnslim.pruning.local_search import SwapSearch
from nnslim.pruning.low_rank import compute_errors_by_rank
from nnslim.pruning.reconstruction import LayerReconstructor, PendingReconstruction
from nnslim.pruning.statistics import CalibrationStatistics
from nnslim.training.data_free import distill_on_synthetic_data, get_data_free_step_count
from nnslim.utils import distributed
from nnslim.utils.progress import track_progress
from nnslim.utils.tensors import require_device

MIN_RANKING_SAMPLES = 4096
RANKING_SAMPLES_PER_COLUMN = 8
# Thresholds on the fraction of a layer's variance that pruning removes. Below the first, swaps and target relaxation
# recover under 0.1 percentage points; below the second, so does using more samples than the ranking subset.
REFINEMENT_THRESHOLD = 0.003
FULL_CALIBRATION_THRESHOLD = 0.01


class Pruner:
    """Ranks the units of `groups`, selects pruning masks, and reconstructs the affected layers.

    `extra_layers` may be reconstructed although they consume none of `groups`, and `factorized_layers` may be given a
    lower rank.
    """

    def __init__(
        self,
        model: TracedModel,
        config: PruningConfig,
        *,
        groups: Sequence[PruningGroup],
        extra_layers: Iterable[Layer],
        calibration_set: CalibrationSet,
        targets: list[DistillationTarget],
        factorized_layers: Sequence[Layer] = (),
    ) -> None:
        require_device(model.device)
        self.model = model
        self.network = model.network
        self.groups = groups
        self.calibration_set = calibration_set
        self._targets = targets
        self._requested_config = config
        self._factorized_layers = factorized_layers
        self.input_views = create_input_views(
            model.network, groups=groups, extra_layers=extra_layers, device=model.device
        )
        self.config = select_reconstruction_config(
            model,
            calibration_set=calibration_set,
            input_views=self.input_views,
            targets=targets,
            config=config,
        )

    @cached_property
    def _full_statistics(self) -> CalibrationStatistics:
        return self._create_statistics(self.calibration_set)

    @cached_property
    def _subset_statistics(self) -> CalibrationStatistics:
        """Statistics of the first feeds only: enough to compare plans, and to reconstruct after light pruning."""
        calibration_set = self.calibration_set
        sample_count = max(MIN_RANKING_SAMPLES, RANKING_SAMPLES_PER_COLUMN * get_max_column_count(self.network))
        batch_size = count_feed_samples(self.model.specs, calibration_set.feeds[0])
        feed_count = max(-(-sample_count // batch_size), distributed.get_world_size())
        needs_all_feeds = (
            calibration_set.masks
            or not calibration_set.is_real_data
            or self.config.weighting == "Fisher"
            or self.config.importance != "recon"
        )
        if needs_all_feeds or 2 * feed_count > len(calibration_set.feeds):
            return self._full_statistics
        return self._create_statistics(replace(calibration_set, feeds=calibration_set.feeds[:feed_count]))

    def _create_statistics(self, calibration_set: CalibrationSet) -> CalibrationStatistics:
        error_weights = self.config.compute_error_weights(
            self.model,
            calibration_set=calibration_set,
            input_views=self.input_views,
            ranked_layers=[*self._factorized_layers, *(layer for group in self.groups for layer in group.consumers)],
            targets=self._targets,
        )
        activation_cache = ActivationCache(
            self.network,
            calibration_set=calibration_set,
            input_views=self.input_views,
            error_weights=error_weights,
            device=self.model.device,
        )
        return CalibrationStatistics(activation_cache, self.groups, self.config.update_weights)

    def _select_statistics(self, relative_error: float) -> CalibrationStatistics:
        return self._subset_statistics if relative_error <= FULL_CALIBRATION_THRESHOLD else self._full_statistics

    @property
    def activation_cache(self) -> ActivationCache:
        """The activations of the full calibration set."""
        return self._full_statistics.activation_cache

    @cached_property
    def rankings(self) -> dict[PruningGroup, UnitRanking]:
        """The ranking of each group. A group with no consumer to reconstruct is ranked by weight magnitude."""
        criterion = MAGNITUDE_CRITERIA.get(self.config.importance)
        obs_rankings = {} if criterion else self._subset_statistics.rankings
        compute_scores = criterion or compute_incoming_norms
        magnitude_rankings = {
            group: UnitRanking.from_scores(compute_scores(group, self.network.read_tensor))
            for group in self.groups
            if group not in obs_rankings
        }
        return obs_rankings | magnitude_rankings

    @cached_property
    def activation_gradients(self) -> Mapping[Layer, ActivationGradient]:
        """The activation derivatives of the layers; empty without real data."""
        if not self.config.has_real_data:
            return {}
        return measure_activation_gradients(
            self.network, candidate_layers=self.input_views, feeds=self.calibration_set.feeds, device=self.model.device
        )

    def select_mask(self, widths: GroupWidths) -> PruningMask:
        """Select the units to keep in each group of `widths`."""
        structure = self.network.structure
        rankings = self.rankings
        statistics = None
        if self.config.importance == "recon":
            relative_error = self._estimate_relative_error(widths)
            if relative_error > REFINEMENT_THRESHOLD:
                statistics = self._select_statistics(relative_error)
                rankings = rankings | statistics.rankings
        kept_units = select_kept_units(structure, {group: rankings[group].order for group in widths}, widths)
        if statistics and statistics.covariances and self.config.has_real_data:
            swap_search = SwapSearch(
                activation_cache=statistics.activation_cache,
                covariances=statistics.covariances,
                activation_gradients=self.activation_gradients,
                kept_units=kept_units,
            )
            kept_units = swap_search.refine_selection()
        return PruningMask(structure, kept_units)

    def _estimate_relative_error(self, widths: GroupWidths) -> float:
        """Return the largest fraction of any layer's variance that `widths` removes, or infinity if it is unknown."""
        if not (
            self.config.importance == "recon" and self.config.has_real_data and self._subset_statistics.covariances
        ):
            return math.inf
        relative_errors = []
        for group, width in widths.items():
            errors = self.rankings[group].compute_errors_by_width()
            relative_errors.append(errors[width] / max(errors[0], 1e-300))
        return max(relative_errors, default=0)

    def reconstruct_layers(self, pending: PendingReconstruction) -> ModelGraph:
        """Reconstruct `pending.network` layer by layer, then distill on the synthetic samples if there is no data."""
        config = self.config
        if not config.update_weights:
            return pending.network
        if pending.affected_layers or pending.constraints:
            relative_error = math.inf
        else:
            relative_error = self._estimate_relative_error(pending.mask.widths)
        relax_targets = relative_error > REFINEMENT_THRESHOLD
        reconstructor = LayerReconstructor(
            activation_cache=self._select_statistics(relative_error).activation_cache,
            activation_gradients=self.activation_gradients if relax_targets else {},
            logits_layer=config.logits_layer if relax_targets else None,
            validate_damping=config.validate_damping,
        )
        network = reconstructor.reconstruct_layers(pending)
        if config.has_real_data:
            return network
        feeds = self.calibration_set.feeds
        step_count = get_data_free_step_count(
            self.network, mask=pending.mask, batching=self.model.batching, feeds=feeds
        )
        if not step_count:
            return network
        return distill_on_synthetic_data(
            teacher=self.network,
            student=network,
            mask=pending.mask,
            calibration_set=self.calibration_set,
            step_count=step_count,
            device=self.model.device,
        )

    def apply_mask(self, mask: PruningMask) -> ModelGraph:
        """Return a copy of the network, pruned by `mask` and reconstructed."""
        return self.reconstruct_layers(PendingReconstruction(mask, self.network.prune_units(mask)))

    def clone_for_network(self, network: ModelGraph) -> "Pruner":
        """Return a pruner with the same settings for `network`, which has the same structure but other weights."""
        return Pruner(
            replace(self.model, network=network),
            self._requested_config,
            groups=self.groups,
            extra_layers=self.input_views,
            calibration_set=self.calibration_set,
            targets=self._targets,
            factorized_layers=self._factorized_layers,
        )

    @cached_property
    def rank_errors(self) -> dict[Layer, tuple[np.ndarray, bool]]:
        """For each factorized layer, its error at every rank and whether that is measured at the model's outputs."""
        cache = self._subset_statistics.activation_cache
        covariances = self._subset_statistics.iter_covariances(self._factorized_layers)
        rank_errors = {}
        for layer, covariance in track_progress(covariances, "Computing low-rank errors", len(self._factorized_layers)):
            errors = compute_errors_by_rank(covariance, cache.get_scaled_weight(layer))
            rank_errors[layer] = (errors, layer in cache.error_weights.fisher_matrices)
        return rank_errors
