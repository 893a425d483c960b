"""Builds a candidate from a plan without training: applies the transforms, reconstructs layers, and finalizes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from nnslim.calibration.layer_inputs import LayerInputView
from nnslim.config.compute_budget import get_compute_budget
from nnslim.evaluation.targets import DistillationTarget, has_raw_logits
from nnslim.graph.dependency_graph import Layer, PruningGroup
from nnslim.graph.masks import PruningMask
from nnslim.pruning.calibration_samples import (
    MAX_CALIBRATION_SAMPLES,
    MIN_CALIBRATION_SAMPLES,
    create_calibration_set,
    get_calibration_sample_limit,
)
from nnslim.pruning.config import PruningConfig, find_logits_layer
from nnslim.pruning.drop_estimate import create_held_out_proxy
from nnslim.pruning.logit_correction import LogitShiftCorrector
from nnslim.pruning.proxy import get_proxy_sample_count
from nnslim.pruning.pruner import Pruner
from nnslim.pruning.reconstruction import PendingReconstruction, has_exclusive_bias
from nnslim.transforms.base import (
    Candidate,
    CompressionContext,
    CompressionPlan,
    SearchDimension,
    get_changed_settings,
    get_transform_dimensions,
    get_widths,
)
from nnslim.transforms.registry import get_transform, group_by_transform
from nnslim.utils.progress import log_info

APPROXIMATE_ROWS_PER_COLUMN = 3  # in the least-squares problems of an approximate reconstruction
ERROR_TOLERANCE = 1e-4  # a difference in relative error that counts as a tie
# With `reduced_budget`, the multiply-adds of one pass over the calibration samples.
REDUCED_BUDGET_MACS = 5e11
REDUCED_BUDGET_APPROXIMATE_MACS = 4e10


class CandidateBuilder:
    """Builds candidates for plans over `dimensions`, from calibration statistics that are collected once."""

    def __init__(
        self,
        context: CompressionContext,
        dimensions: Sequence[SearchDimension],
        config: PruningConfig | None = None,
    ) -> None:
        self.context = context
        self.dimensions = dimensions
        self.config = config or PruningConfig()
        self.model = context.model

    def clone_for_model(self, context: CompressionContext, dimensions: Sequence[SearchDimension]) -> "CandidateBuilder":
        """Return a builder with the same `config` for another model."""
        return CandidateBuilder(context, dimensions, self.config)

    @property
    def outputs(self) -> list[DistillationTarget]:
        return self.context.outputs

    @cached_property
    def pruner(self) -> Pruner:
        config = self.config
        uses_samples = config.update_weights or config.importance == "recon" or self.context.calibration_samples
        return self._create_pruner(self._sample_count if uses_samples else 1, self.context.seed)

    @cached_property
    def _approximate_pruner(self) -> Pruner:
        """A pruner with fewer samples, or `pruner` itself if that would not halve the sample count."""
        batch_size = self.model.example_batch_size
        required_counts = (
            APPROXIMATE_ROWS_PER_COLUMN * layer.shape[1] * layer.shape[2] * batch_size / layer.position_count
            for layer in self.pruner.input_views
            if layer.position_count > 0
        )
        required_count = max(required_counts, default=0)
        if self.config.reduced_budget:
            max_macs = get_compute_budget().scale_work(REDUCED_BUDGET_APPROXIMATE_MACS)
            required_count = min(required_count, max_macs / self.model.macs_per_sample)
        sample_count = max(math.ceil(required_count), get_proxy_sample_count(self.model), 2)
        if 2 * sample_count > self._sample_count:
            return self.pruner
        pruner = self._create_pruner(sample_count, self.context.seed + 1)
        pruner.config = replace(pruner.config, ranks_channels_by_fisher=False)  # it ranks nothing
        if self.config.reduced_budget:  # selecting the damping takes most of the time of so small a problem
            pruner.config = replace(pruner.config, validate_damping=False)
        return pruner

    @property
    def _sample_count(self) -> int:
        sample_count = min(get_calibration_sample_limit(self.model), self.config.max_sample_count)
        if not self.config.reduced_budget or self.config.max_sample_count < MAX_CALIBRATION_SAMPLES:
            return sample_count
        budget_count = int(get_compute_budget().scale_work(REDUCED_BUDGET_MACS) / self.model.macs_per_sample)
        return min(sample_count, max(MIN_CALIBRATION_SAMPLES, budget_count))

    def _create_pruner(self, sample_count: int, seed: int) -> Pruner:
        context = self.context
        groups = [dimension for dimension in self.dimensions if isinstance(dimension, PruningGroup)]
        reconstructed_layers: list[Layer] = []
        factorized_layers: list[Layer] = []
        for dimension in self.dimensions:
            transform = get_transform(dimension)
            reconstructed_layers.extend(transform.get_reconstructed_layers(dimension, context))
            factorized_layers.extend(transform.get_factorized_layers(dimension))
        calibration_set = create_calibration_set(self.model, context.calibration_samples, groups, sample_count, seed)
        if context.evaluator and context.calibration_samples and not calibration_set.masks:
            flag_sets = context.evaluator.flag_samples
            flag_feeds = [feed for samples in flag_sets for feed in self.model.batching.build_feeds(samples)]
            first_feed, *other_feeds = calibration_set.feeds  # the first one sets the batch size
            calibration_set = replace(calibration_set, feeds=[first_feed, *flag_feeds, *other_feeds])
        return Pruner(
            self.model,
            self.config,
            groups=groups,
            extra_layers=reconstructed_layers,
            calibration_set=calibration_set,
            targets=self.outputs,
            factorized_layers=factorized_layers,
        )

    @property
    def trial_macs(self) -> float:
        """The multiply-adds of one pass of the original over the calibration and validation samples of a trial."""
        samples = self.context.calibration_samples
        evaluator = self.context.evaluator
        calibration_count = min(self._sample_count, len(samples)) if samples else self._sample_count
        validation_count = len(evaluator.samples) if evaluator and evaluator.samples else 0
        return (calibration_count + validation_count) * self.model.macs_per_sample

    def estimate_errors(self, dimension: SearchDimension) -> tuple[np.ndarray, bool]:
        """Return the estimated error at each setting of `dimension`; see `Transform.estimate_errors`."""
        return get_transform(dimension).estimate_errors(dimension, self.pruner)

    def build_candidate(
        self, plan: CompressionPlan, reconstruct: bool = True, pruner: Pruner | None = None
    ) -> Candidate:
        """Apply `plan` and finalize the result. Without data, a reconstruction is kept only if it is never worse."""
        candidate = self.finalize_candidate(self.apply_plan(plan, reconstruct, pruner))
        config = (pruner or self.pruner).config
        if reconstruct and config.update_weights and not config.has_real_data and candidate.plan:
            return self._select_safer_candidate(candidate, self._baseline_builder.build_candidate(plan))
        return candidate

    @cached_property
    def _baseline_builder(self) -> "CandidateBuilder":
        """A builder that assumes nothing about the inputs: it ranks by weight magnitude and reconstructs nothing."""
        importance = "l2" if self.config.importance == "recon" else self.config.importance
        config = replace(self.config, importance=importance, update_weights=False)
        return CandidateBuilder(self.context, self.dimensions, config)

    def _select_safer_candidate(self, reconstructed: Candidate, baseline: Candidate) -> Candidate:
        """Return `reconstructed`, unless `baseline` has a lower error under some plausible input distribution."""
        proxy = create_held_out_proxy(self.model, reconstructed.mask, self.context.seed)
        errors, baseline_errors = (proxy.compute_divergences(item.network) for item in (reconstructed, baseline))
        if not (errors > baseline_errors + ERROR_TOLERANCE).any():
            return reconstructed
        log_info("Reconstruction was worse on some plausible inputs, so the weights are unchanged. --data improves it.")
        return replace(baseline, repair=str(self._baseline_builder.pruner.config))

    def build_approximate(self, plan: CompressionPlan) -> Candidate:
        """Keep the same units as `build_candidate`, but reconstruct on few samples: enough to compare plans."""
        mask = self.pruner.select_mask(get_widths(get_changed_settings(plan)))
        return self.finalize_candidate(self.apply_plan(plan, pruner=self._approximate_pruner, mask=mask))

    def apply_plan(
        self,
        plan: CompressionPlan,
        reconstruct: bool = True,
        pruner: Pruner | None = None,
        mask: PruningMask | None = None,
    ) -> Candidate:
        """Return a candidate that is not finalized, so that each of its tensors has a counterpart in the original.

        `pruner` defaults to `self.pruner`. `mask`, if given, replaces the widths of `plan`.
        """
        pruner = pruner or self.pruner
        network = pruner.network
        remaining_plan = plan
        if mask:
            pending = PendingReconstruction(mask, network.prune_units(mask))
            remaining_plan = {dimension: plan[dimension] for dimension in get_transform_dimensions(plan)}
        else:
            pending = PendingReconstruction(PruningMask(network.structure, {}), network.replace_tensors({}))
        for transform, settings in group_by_transform(remaining_plan).items():
            pending = transform.prepare_reconstruction(pending, settings, pruner)
        return Candidate(
            plan=get_changed_settings(plan) | pending.mask.widths,
            mask=pending.mask,
            network=pruner.reconstruct_layers(pending) if reconstruct else pending.network,
        )

    def finalize_candidate(self, candidate: Candidate) -> Candidate:
        """Apply the changes that follow reconstruction, such as factorization."""
        for transform, settings in group_by_transform(candidate.plan).items():
            candidate = transform.finalize_candidate(candidate, settings, self.context)
        return candidate

    def correct_logit_shift(self, candidate: Candidate, drifted: bool) -> Candidate:
        """Restore the common offset of the logits if reconstruction or training matched only their softmax.

        `drifted` is True if training did so.
        """
        original = self.model.network
        if candidate.network is original:
            return candidate
        pruner_config = self.pruner.config
        is_shifted = drifted or (pruner_config.logits_layer and pruner_config.update_weights)
        if not (has_raw_logits(self.outputs) and is_shifted):
            return candidate
        layer = pruner_config.logits_layer or find_logits_layer(self.model, self.outputs, False)
        if layer is None or original.flow.use_counts[layer.weight.tensor] > 1:
            return candidate
        tensor = layer.weight.tensor
        is_unfactorized = layer.column_axis is not None and candidate.network.read_tensor(
            tensor
        ).shape == candidate.mask.get_pruned_shape(tensor)
        has_bias = has_exclusive_bias(original, LayerInputView(layer, False, "cpu"))
        network = candidate.network.replace_tensors({})
        output_name = self.outputs[0].output_spec.value_name
        feeds = self.pruner.calibration_set.feeds
        if self.config.reduced_budget:
            max_macs = get_compute_budget().scale_work(REDUCED_BUDGET_MACS / 4)
            feeds = feeds[:: math.ceil(self._sample_count * self.model.macs_per_sample / max_macs)]
        corrector = LogitShiftCorrector(original, layer, output_name, feeds=feeds, device=self.model.device)
        corrector.correct_shift(network, candidate.mask, is_unfactorized, has_bias)
        return replace(candidate, network=network)
