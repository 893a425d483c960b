"""Collect and cache the inputs of each layer on the calibration set."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch

from nnslim.calibration.layer_inputs import LayerInputView, RowSampler, has_same_padding
from nnslim.calibration.moments import ActivationBatch
from nnslim.calibration.sequential import SequentialRunner
from nnslim.config.compute_budget import get_compute_budget
from nnslim.data.calibration_set import CalibrationSet
from nnslim.formats.base import ModelGraph
from nnslim.formats.tensor_executor import TensorExecutor, Values
from nnslim.graph.dependency_graph import Layer, PruningGroup
from nnslim.graph.masks import PruningMask
from nnslim.synthetic.distribution import group_feeds_by_distribution
from nnslim.utils import distributed

MAX_ROWS_PER_LAYER = 32_768  # one sample can contribute many rows: one per token or pixel
MERGED_BATCH_ROWS = 1024  # smaller batches are merged to amortize the overhead of each matrix product
MAX_CACHE_BYTES = 512 << 20
MIN_RELATIVE_VARIANCE = 1e-7  # of a synthetic distribution, relative to the largest; bounds its weight
WEIGHT_SMOOTHING = 0.1  # fraction of the mean weight that is added to every sample, position and output direction


@dataclass(frozen=True)
class ErrorWeights:
    """Weights of each layer's reconstruction errors. Missing entries mean uniform weights.

    The integer keys are feed indices. `fisher_matrices` holds the Fisher information of each layer's output.
    """

    sample_weights: Mapping[int, torch.Tensor] = field(default_factory=dict)
    position_weights: Mapping[Layer, Mapping[int, torch.Tensor]] = field(default_factory=dict)
    fisher_matrices: Mapping[Layer, torch.Tensor] = field(default_factory=dict)
    # The factors of a following batch norm. Smoothing is uniform after them, since the raw scale of a row is arbitrary.
    output_gains: Mapping[Layer, torch.Tensor] = field(default_factory=dict)

    def compute_fisher_factor(self, layer: Layer, rows: np.ndarray | slice = slice(None)) -> torch.Tensor | None:
        """Return the upper Cholesky factor of the Fisher matrix of `layer` restricted to `rows`, if there is one.

        The factor maps errors in those output rows to errors in the model's output.
        """
        if layer not in self.fisher_matrices:
            return None
        fisher = self.fisher_matrices[layer][rows][:, rows].double()
        scales = self.output_gains[layer][rows].double().square() + 1e-30 if layer in self.output_gains else 1.0
        fisher.diagonal().add_(WEIGHT_SMOOTHING * (fisher.diagonal() / scales).mean() * scales + 1e-30)
        return torch.linalg.cholesky(fisher).T


def create_input_views(
    network: ModelGraph, groups: Sequence[PruningGroup], extra_layers: Iterable[Layer], device: str
) -> dict[Layer, LayerInputView]:
    """Create a view for each consumer of `groups` and each of `extra_layers`, in execution order."""
    selected_layers = {*extra_layers, *(layer for group in groups for layer in group.consumers)}
    group_starts = {group.start for group in groups}
    input_views = {}
    for layer in network.structure.layers:
        if layer in selected_layers:
            selects_columns = layer.selection_units is not None and layer.selection_units[0] in group_starts
            input_views[layer] = LayerInputView(layer, selects_columns, device)
    return input_views


def get_max_column_count(network: ModelGraph) -> int:
    """Return the largest input matrix width of any non-embedding layer.

    Layers outside the search space count too, so that a recipe reconstructs exactly as its search did.
    """
    layers = [layer for layer in network.structure.layers if layer.kind != "embedding"]
    return max((len(LayerInputView(layer, False, "cpu").columns) for layer in layers), default=0)


class ActivationCache:
    """Collects layer inputs on `calibration_set`, and caches those of the original `network`."""

    def __init__(
        self,
        network: ModelGraph,
        calibration_set: CalibrationSet,
        input_views: Mapping[Layer, LayerInputView],
        error_weights: ErrorWeights,
        device: str,
    ) -> None:
        self.network = network
        self.calibration_set = calibration_set
        self.input_views = input_views
        self.error_weights = error_weights
        self.device = device
        self._cache: dict[Layer, list[ActivationBatch]] = {}
        self._weight_matrices: dict[Layer, torch.Tensor] = {}
        self._inverse_gains: dict[Layer, torch.Tensor] = {}
        self._samplers: dict[tuple[int, int], RowSampler] = {}  # each holds its row indices on the device
        self._free_bytes = get_compute_budget().scale_memory(MAX_CACHE_BYTES)

    @cached_property
    def _feeds(self) -> list[Values]:
        feeds = distributed.shard_items(self.calibration_set.feeds)
        return TensorExecutor(self.network, self.device).upload_feeds(feeds)

    def create_runner(self, network: ModelGraph) -> SequentialRunner:
        """Create a runner of `network` over this process's shard of the calibration feeds."""
        return SequentialRunner(network, self._feeds, self.device)

    def get_weight_matrix(self, layer: Layer) -> torch.Tensor:
        """Return the original weight matrix of `layer`, cached on an accelerator. The caller must not modify it."""
        weight = self._weight_matrices.get(layer)
        if weight is None:
            weight = self.input_views[layer].read_weight_matrix(self.network.read_tensor)
            if not weight.is_cpu and weight.nbytes < self._free_bytes:
                self._weight_matrices[layer] = weight
                self._free_bytes -= weight.nbytes
        return weight

    def get_scaled_weight(self, layer: Layer) -> torch.Tensor:
        """Return the weight matrix of `layer` scaled by its Fisher factor, or by its gain if it has no such factor."""
        view = self.input_views[layer]
        weight = self.get_weight_matrix(layer)
        fisher_factor = self.error_weights.compute_fisher_factor(layer)
        if fisher_factor is None:
            return view.apply_gain(weight, self.network.read_tensor)
        # A folded view has several consecutive rows for each output.
        return (fisher_factor @ weight.double().reshape(len(fisher_factor), -1)).float().reshape(weight.shape)

    def iter_original_activations(self, layers: Sequence[Layer]) -> Iterator[list[ActivationBatch]]:
        """Yield the original network's activations for each of `layers`, caching up to `MAX_CACHE_BYTES`."""
        runner = self.create_runner(self.network)
        for layer in layers:
            batches = self._cache.get(layer)
            if batches is None:
                batches = self.collect_activations(runner, layer, None)
                byte_count = sum(batch.x.nbytes + (0 if batch.y is None else batch.y.nbytes) for batch in batches)
                if byte_count < self._free_bytes:
                    self._cache[layer] = batches
                    self._free_bytes -= byte_count
            yield batches

    def collect_activations(
        self, runner: SequentialRunner, layer: Layer, pruning_mask: PruningMask | None
    ) -> list[ActivationBatch]:
        """Advance `runner` to `layer` and return the layer's input rows as `x`.

        If the layer's output is added to a residual stream, `y` holds the matching rows of that stream.
        `pruning_mask` is the mask that the runner's network was pruned with, or None for the original.
        """
        view = self.input_views[layer]
        padding_masks = self.calibration_set.masks
        feed_count = len(self.calibration_set.feeds)
        residual_name = self._find_residual_input(layer)
        feed_values = runner.run_until(layer.output, layer.input, *filter(None, [residual_name]))
        max_rows_per_feed = -(-max(MAX_ROWS_PER_LAYER, 4 * len(view.columns)) // feed_count)
        inverse_gain = self._get_inverse_gain(layer, pruning_mask) if residual_name else None
        batches = []
        for feed_index, values in zip(distributed.shard_items(range(feed_count)), feed_values, strict=True):
            padding_mask = padding_masks[feed_index] if padding_masks else None
            sampler = self._samplers.setdefault(
                (feed_index, max_rows_per_feed), RowSampler(padding_mask, max_rows_per_feed, seed=feed_index)
            )
            input_rows = view.extract_input_rows(values[layer.input], pruning_mask, sampler)
            residual_rows = None
            if residual_name:
                residual_rows = view.extract_residual_rows(values[residual_name], sampler)
                residual_rows = residual_rows if inverse_gain is None else residual_rows * inverse_gain
            batch = ActivationBatch(
                x=input_rows,
                y=residual_rows,
                weights=self._get_row_weights(layer, feed_index, sampler),
                held_out_mask=input_rows.new_full([len(input_rows)], feed_index % 4 == 1, dtype=torch.bool),
            )
            batches.append(batch)
        if len(feed_groups := group_feeds_by_distribution(self.calibration_set)) > 1:
            batch_by_feed = dict(zip(distributed.shard_items(range(feed_count)), batches, strict=True))
            return ActivationBatch.merge_batches(_balance_distributions(batch_by_feed, feed_groups), MERGED_BATCH_ROWS)
        return _normalize_row_weights(ActivationBatch.merge_batches(batches, MERGED_BATCH_ROWS))

    def _get_inverse_gain(self, layer: Layer, pruning_mask: PruningMask | None) -> torch.Tensor | None:
        """Return the factors that scale the residual stream to the kept outputs of `layer`; None if it has no gain."""
        if layer.gain is None:
            return None
        if layer not in self._inverse_gains:
            self._inverse_gains[layer] = self.input_views[layer].compute_inverse_gain(self.network.read_tensor)
        inverse_gain = self._inverse_gains[layer]
        return inverse_gain[pruning_mask.keep_mask[layer.row_units]] if pruning_mask else inverse_gain

    def _get_row_weights(self, layer: Layer, feed_index: int, sampler: RowSampler) -> torch.Tensor | None:
        """Return the weight of each row that `sampler` draws from one feed, or None for uniform weights."""
        if layer in self.error_weights.position_weights:
            position_weights = self.error_weights.position_weights[layer][feed_index]
            return sampler.sample_rows(position_weights[..., None], position_weights.ndim)[:, 0]
        structure = self.network.structure
        sample_weights = self.error_weights.sample_weights.get(feed_index)
        has_one_row_per_sample = layer.position_count == structure.shapes[structure.layers[-1].input][0]
        is_folded = self.input_views[layer].fold_indices is not None
        if sample_weights is None or is_folded or not has_one_row_per_sample:
            return None
        return replace(sampler, padding_mask=None).sample_rows(sample_weights[:, None], 1)[:, 0]

    def _find_residual_input(self, layer: Layer) -> str | None:
        """Return the residual value of `layer` if it is computed before the layer and has matching rows."""
        structure = self.network.structure
        producer_index = self.network.flow.producer_index
        is_available = layer.residual and producer_index.get(layer.residual, -1) <= producer_index[layer.output]
        is_aligned = structure.is_last_axis_linear(layer) or has_same_padding(
            layer, structure.shapes[layer.input], structure.shapes[layer.output]
        )
        return layer.residual if is_available and is_aligned and self.input_views[layer].fold_indices is None else None


def _normalize_row_weights(batches: list[ActivationBatch]) -> list[ActivationBatch]:
    """Scale the row weights to mean 1 and add `WEIGHT_SMOOTHING`; drop them unless every row has one.

    The weights are norms, not squared norms, which would make the effective row count too small.
    """
    if any(batch.weights is None or len(batch.weights) != len(batch.x) for batch in batches):
        return [replace(batch, weights=None) for batch in batches]
    local_weight = sum(float(batch.row_weights.sum()) for batch in batches)
    local_row_count = sum(len(batch.x) for batch in batches)
    total_weight, row_count = distributed.sum_across_processes(torch.tensor([local_weight, local_row_count])).tolist()
    mean_weight = max(total_weight / row_count, 1e-30)
    return [replace(batch, weights=batch.row_weights / mean_weight + WEIGHT_SMOOTHING) for batch in batches]


def _balance_distributions(
    batch_by_feed: Mapping[int, ActivationBatch], feed_groups: Sequence[Sequence[int]]
) -> list[ActivationBatch]:
    """Weight the rows of each of `feed_groups` by their inverse variance, so that the fit minimizes relative errors.

    Unweighted, the distribution with the largest scale would decide the fit alone.
    """
    first_rows = next(iter(batch_by_feed.values())).x
    sums = first_rows.new_zeros(len(feed_groups), 2, first_rows.shape[1], dtype=torch.float64)
    row_counts = sums.new_zeros(len(feed_groups))
    group_by_feed = {feed_index: index for index, group in enumerate(feed_groups) for feed_index in group}
    for feed_index, batch in batch_by_feed.items():
        sums[group_by_feed[feed_index]] += torch.stack([batch.x.sum(0), batch.x.square().sum(0)])
        row_counts[group_by_feed[feed_index]] += len(batch.x)
    row_counts = distributed.sum_across_processes(row_counts)
    means, mean_squares = (distributed.sum_across_processes(sums) / row_counts[:, None, None]).unbind(1)
    variances = (mean_squares - means.square()).mean(1)
    weights = 1 / variances.clamp_min(MIN_RELATIVE_VARIANCE * mean_squares.mean(1).max() + 1e-30)
    group_weights = (weights * row_counts.sum() / (weights @ row_counts)).tolist()
    return [
        replace(batch, weights=batch.x.new_full([len(batch.x)], group_weights[group_by_feed[feed_index]]))
        for feed_index, batch in batch_by_feed.items()
    ]
