"""Low-rank factorization: replaces a fully connected layer or an embedding table by two smaller factors."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from types import MappingProxyType
from typing import TYPE_CHECKING

import numpy as np

from nnslim.formats.base import LowRankFactors, ModelGraph
from nnslim.graph.dependency_graph import Layer
from nnslim.transforms.base import (
    OPERATOR_OVERHEAD_MACS,
    Candidate,
    CompressionContext,
    CompressionPlan,
    KindRules,
    SearchDimension,
    Transform,
    TransformDimension,
)

if TYPE_CHECKING:
    from nnslim.pruning.embedding_rank import EmbeddingFactorizer
    from nnslim.pruning.pruner import Pruner
    from nnslim.pruning.reconstruction import PendingReconstruction

MAX_FACTORIZED_WIDTH = 4096  # of inputs and outputs; the statistics of wider layers are too expensive to collect


@dataclass(frozen=True, eq=False)
class RankDimension(TransformDimension):
    """The rank of `layer`. `size` is the lowest rank at which the factors are no smaller than the weight matrix."""

    kind = "rank"

    layer: Layer

    @property
    def tensors(self) -> Iterable[str]:
        return [self.layer.weight.tensor]

    @property
    def basis_name(self) -> str:
        """The name of the parameter that holds the added factor."""
        return f"{self.layer.name}.basis.weight"

    @property
    def original_setting(self) -> int:
        """The full rank of the weight matrix."""
        return min(self.layer.shape[:2])

    @property
    def is_searched_by_default(self) -> bool:
        """False if the layer is too small for its factors to save the overhead of a second operator."""
        return math.prod(self.layer.shape) >= OPERATOR_OVERHEAD_MACS / 2

    def get_cost_fraction(self, tensor: str, shape: Sequence[float], setting: int) -> float:
        return min(1.0, setting * sum(shape) / math.prod(shape))


@dataclass(frozen=True, eq=False, kw_only=True)
class EmbeddingRankDimension(RankDimension):
    """The rank of an embedding table. Its parameter keeps the large factor, and the basis is the small one."""

    get_factorizer: Callable[[], "EmbeddingFactorizer"]  # shared by the tables of one model
    goal: str
    lookup_count: int  # in the traced run

    @property
    def is_searched_by_default(self) -> bool:
        """False also if the goal is latency, since the factors add a product to the lookup."""
        return self.goal != "latency" and super().is_searched_by_default

    def count_added_macs(self, shape: Sequence[float], setting: int) -> float:
        if setting >= self.size or self.get_cost_fraction(self.layer.weight.tensor, shape, setting) == 1:
            return 0.0
        return self.lookup_count * setting * shape[1]


class LowRankTransform(Transform):
    """Reconstructs a layer under a rank constraint, then factorizes it. A table is factorized directly."""

    # Reconstruction is already optimal for a rank, so training recovers less of its error than of a width's.
    kinds = MappingProxyType(
        {"rank": KindRules(residual_error_factor=3, adds_operator=True, can_slow_down=True, needs_lookahead=True)}
    )

    def find_dimensions(self, context: CompressionContext) -> list[TransformDimension]:
        network = context.model.network
        sizes = {layer: _get_break_even_rank(layer) for layer in network.structure.layers}
        layers = [layer for layer, size in sizes.items() if size > 1]
        embeddings = [layer for layer in layers if _can_factorize_embedding(layer, network)]
        get_factorizer = cache(partial(_create_embedding_factorizer, context, embeddings))
        dimensions: list[TransformDimension] = []
        for layer in layers:
            name = f"{layer.name}.rank"
            if layer in embeddings:
                lookup_count = math.prod(network.structure.shapes[layer.input])
                dimension = EmbeddingRankDimension(
                    name,
                    sizes[layer],
                    layer,
                    get_factorizer=get_factorizer,
                    goal=context.goal,
                    lookup_count=lookup_count,
                )
                dimensions.append(dimension)
            elif _can_factorize_layer(layer, network):
                dimensions.append(RankDimension(name, sizes[layer], layer))
        return dimensions

    def get_unsupported_reason(self, context: CompressionContext) -> str | None:
        if context.export_format.stores_graph:
            return None
        return "its class does not support adding a layer; add -o model.onnx"

    def get_reconstructed_layers(self, dimension: SearchDimension, context: CompressionContext) -> Iterable[Layer]:
        assert isinstance(dimension, RankDimension)
        if isinstance(dimension, EmbeddingRankDimension):
            return []
        return [dimension.layer, *_find_exclusive_consumers(dimension.layer)]

    def get_factorized_layers(self, dimension: SearchDimension) -> Iterable[Layer]:
        assert isinstance(dimension, RankDimension)
        return [] if isinstance(dimension, EmbeddingRankDimension) else [dimension.layer]

    def estimate_errors(self, dimension: SearchDimension, pruner: "Pruner") -> tuple[np.ndarray, bool]:
        assert isinstance(dimension, RankDimension)
        if isinstance(dimension, EmbeddingRankDimension):
            return np.append(dimension.get_factorizer().estimate_errors(dimension.layer)[: dimension.size], 0), False
        errors, is_output_error = pruner.rank_errors[dimension.layer]
        scale = 1 if is_output_error else max(errors[0], 1e-300)
        return np.append(errors[: dimension.size], 0) / scale, is_output_error

    def prepare_reconstruction(
        self, pending: "PendingReconstruction", plan: CompressionPlan, pruner: "Pruner"
    ) -> "PendingReconstruction":
        from nnslim.pruning.low_rank import create_rank_constraint

        constraints = dict(pending.constraints)
        affected_layers = set(pending.affected_layers)
        for dimension, rank in _select_profitable_ranks(plan, pending).items():
            if isinstance(dimension, EmbeddingRankDimension):
                continue
            layer = dimension.layer
            error_weights = pruner.activation_cache.error_weights
            fisher_factor = error_weights.compute_fisher_factor(layer, pending.mask.keep_mask[layer.row_units])
            constraints[layer] = create_rank_constraint(rank, fisher_factor)
            affected_layers.update(_find_exclusive_consumers(layer))
        return replace(pending, affected_layers=affected_layers, constraints=constraints)

    def finalize_candidate(self, candidate: Candidate, plan: CompressionPlan, context: CompressionContext) -> Candidate:
        from nnslim.pruning.low_rank import factorize_matrix

        network = candidate.network
        ranks = _select_profitable_ranks(plan, candidate)
        factors = {}
        for dimension, rank in ranks.items():
            layer = dimension.layer
            weight = network.read_tensor(layer.weight.tensor)
            if isinstance(dimension, EmbeddingRankDimension):
                feature_mask = candidate.mask.keep_mask[layer.row_units]
                factorizer = dimension.get_factorizer()
                basis, outer = factorizer.factorize_table(layer, weight, feature_mask=feature_mask, rank=rank)
            else:
                basis, outer = factorize_matrix(layer.to_stored_layout(weight), rank)
            factors[layer] = LowRankFactors(dimension.basis_name, basis, outer)
        skipped = plan.keys() - ranks.keys()
        return replace(
            candidate,
            plan={dimension: setting for dimension, setting in candidate.plan.items() if dimension not in skipped},
            network=network.factorize_layers(factors) if factors else network,
            added_parameters=[*candidate.added_parameters, *(dimension.basis_name for dimension in ranks)],
        )

    def merge_weights(self, candidate: Candidate, plan: CompressionPlan) -> dict[str, np.ndarray]:
        weights = {}
        for dimension in plan:
            assert isinstance(dimension, RankDimension)
            layer = dimension.layer
            outer = candidate.network.read_tensor(layer.weight.tensor)
            basis = candidate.network.read_tensor(dimension.basis_name)
            if isinstance(dimension, EmbeddingRankDimension):
                weights[layer.weight.tensor] = outer @ basis
            else:
                weights[layer.weight.tensor] = layer.to_stored_layout(layer.to_stored_layout(outer) @ basis.T)
        return weights


def _get_break_even_rank(layer: Layer) -> int:
    """Return the lowest rank at which the factors of `layer` are no smaller than its weight."""
    row_count, column_count = layer.shape[:2]
    return math.ceil(row_count * column_count / max(row_count + column_count, 1))


def _can_factorize_embedding(layer: Layer, network: ModelGraph) -> bool:
    """Return whether `layer` is a plain lookup in a floating-point table that nothing else uses."""
    structure, flow = network.structure, network.flow
    tensor = layer.weight.tensor
    if layer.kind != "embedding" or layer.is_quantized or layer.determines_size:
        return False
    index_shape = structure.shapes.get(layer.input)
    return (
        tensor in structure.parameters
        and flow.use_counts[tensor] == 1
        and flow.nodes[flow.producer_index[layer.output]].inputs == (tensor, layer.input)
        and bool(index_shape)
        and structure.shapes[layer.output] == (*structure.shapes[layer.input], layer.shape[0])
        and layer.shape[0] <= MAX_FACTORIZED_WIDTH
        and network.read_tensor(tensor).dtype.kind == "f"
    )


def _create_embedding_factorizer(context: CompressionContext, layers: Sequence[Layer]) -> "EmbeddingFactorizer":
    from nnslim.pruning.embedding_rank import EmbeddingFactorizer

    return EmbeddingFactorizer(
        context.model, layers, samples=context.calibration_samples, targets=context.outputs, seed=context.seed
    )


def _can_factorize_layer(layer: Layer, network: ModelGraph) -> bool:
    """Return whether `layer` multiplies the last axis by a parameter matrix that nothing else uses."""
    structure = network.structure
    tensor = layer.weight.tensor
    return (
        tensor in structure.parameters
        and network.flow.use_counts[tensor] == 1
        and len(structure.shapes[tensor]) == 2
        and layer.column_axis is not None
        and structure.is_last_axis_linear(layer)
        and max(layer.shape) <= MAX_FACTORIZED_WIDTH
    )


def _select_profitable_ranks(
    plan: CompressionPlan, pruned: "PendingReconstruction | Candidate"
) -> dict[RankDimension, int]:
    """Return the ranks of `plan` whose layer still exists in `pruned` and is larger there than its factors."""
    ranks = {}
    for dimension, rank in plan.items():
        if isinstance(dimension, RankDimension) and dimension.layer.output in pruned.network.flow.producer_index:
            tensor = dimension.layer.weight.tensor
            if dimension.get_cost_fraction(tensor, pruned.mask.get_pruned_shape(tensor), rank) < 1:
                ranks[dimension] = rank
    return ranks


def _find_exclusive_consumers(layer: Layer) -> list[Layer]:
    """Return the consumers of the groups that only `layer` produces, which can compensate for its error."""
    return [consumer for group in layer.groups if len(group.producers) == 1 for consumer in group.consumers]
