"""Depth pruning: bypasses the residual blocks with the lowest output divergence per unit of cost."""

import math
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING

import numpy as np

from nnslim.config.compute_budget import get_compute_budget
from nnslim.formats.base import ModelGraph
from nnslim.graph.blocks import ResidualBlock, find_residual_blocks
from nnslim.graph.dependency_graph import Layer
from nnslim.transforms.base import (
    CompressionContext,
    CompressionPlan,
    KindRules,
    SearchDimension,
    Transform,
    TransformDimension,
)
from nnslim.utils.progress import track_progress

if TYPE_CHECKING:
    from nnslim.pruning.pruner import Pruner
    from nnslim.pruning.reconstruction import PendingReconstruction

# Blocks that can only be removed together, such as those of one layer in a Hugging Face config.
BlockGroup = tuple[ResidualBlock, ...]

MAX_RANKING_ROUNDS = 4  # each round measures every remaining block group
MAX_RANKING_MACS = 1.6e12  # for all rounds together
# Output width of a layer. Reconstructing a vocabulary projection needs too many samples and too much memory.
MAX_RECONSTRUCTED_WIDTH = 16_384


@dataclass(frozen=True, eq=False)
class DepthDimension(TransformDimension):
    """The depth of a model. The setting is the number of block groups that are kept."""

    kind = "blocks"

    block_groups: Sequence[BlockGroup]
    context: CompressionContext
    inherited_divergences: Mapping[BlockGroup, float] | None = None  # in a student, the original's ranking

    @property
    def tensors(self) -> Iterable[str]:
        return self._block_group_by_tensor

    @cached_property
    def _block_group_by_tensor(self) -> dict[str, BlockGroup]:
        return {
            name: group
            for group in self.block_groups
            for block in group
            for name in (*block.tensors, *(layer.output for layer in block.layers))
        }

    def get_cost_fraction(self, tensor: str, shape: Sequence[float], setting: int) -> float:
        is_removed = any(self._block_group_by_tensor[tensor] is group for group in self.get_removed_groups(setting))
        return 0.0 if is_removed else 1.0

    def get_removed_groups(self, setting: int) -> Sequence[BlockGroup]:
        """Return the block groups that are removed at `setting`, in order of removal."""
        if setting >= self.size:
            return []
        return list(self.divergence_increases)[: self.size - setting]

    def get_removed_blocks(self, setting: int) -> list[ResidualBlock]:
        """Return the blocks that are removed at `setting`, in execution order."""
        removed = self.get_removed_groups(setting)
        return [block for group in self.block_groups if group in removed for block in group]

    def map_to_student(self, student_dimension: TransformDimension, setting: int) -> "DepthDimension | None":
        """Give the student this removal order, so that it ends with the shape whose latency was measured."""
        if not isinstance(student_dimension, DepthDimension) or student_dimension.size != setting:
            return None
        student_groups = {_get_first_output(group): group for group in student_dimension.block_groups}
        divergences = {
            student_groups[_get_first_output(group)]: increase
            for group, increase in self.divergence_increases.items()
            if _get_first_output(group) in student_groups
        }
        if len(divergences) != student_dimension.size:
            return None
        return replace(student_dimension, inherited_divergences=divergences)

    @cached_property
    def divergence_increases(self) -> Mapping[BlockGroup, float]:
        """The increase in output divergence from bypassing each block group, in order of removal.

        Blocks are partly redundant, so removing two can cost more than the sum of removing each. Every round but the
        last therefore removes only a sixth of the groups, and the next round measures the others again.
        """
        if self.inherited_divergences:
            return self.inherited_divergences
        macs_per_round = self.size * self.context.proxy_evaluator.macs_per_evaluation / 2
        max_macs = get_compute_budget().scale_work(MAX_RANKING_MACS)
        round_count = int(np.clip(max_macs / macs_per_round, 1, min(MAX_RANKING_ROUNDS, self.size - 1)))
        removed: dict[BlockGroup, float] = {}
        for remaining_rounds in reversed(range(round_count)):
            increases = self._measure_divergence_increases(removed)
            ranked = sorted(increases.items(), key=lambda item: item[1] / self._compute_cost(item[0]))
            removed |= ranked[: max(1, self.size // 6)] if remaining_rounds else ranked
        return removed

    def _measure_divergence_increases(self, removed: Container[BlockGroup]) -> dict[BlockGroup, float]:
        """Return the divergence that each remaining group adds when it is bypassed in addition to `removed`."""
        from nnslim.calibration.sequential import SequentialRunner

        proxy = self.context.proxy_evaluator
        original = self.context.model.network

        def bypass_groups(*additional: BlockGroup) -> ModelGraph:
            groups = [group for group in self.block_groups if group in removed or group in additional]
            return original.bypass_blocks([block for group in groups for block in group])

        network = bypass_groups() if removed else original
        runner = SequentialRunner(network, proxy.feeds, self.context.model.device)
        baseline = proxy.compute_divergence(network) if removed else 0.0
        remaining = [group for group in self.block_groups if group not in removed]
        increases = {}
        for group in track_progress(remaining, "Ranking blocks"):
            outputs = (layer.output for layer in group[0].layers)
            activations = runner.run_until(min(outputs, key=network.flow.producer_index.__getitem__))
            feeds = [feed | values for feed, values in zip(proxy.feeds, activations, strict=True)]
            divergence = proxy.compute_divergence(bypass_groups(group), feeds)
            increases[group] = max(divergence - baseline, 0.0)
        return increases

    def _compute_cost(self, group: BlockGroup) -> float:
        """Return the multiply-adds of `group` for a latency goal, and otherwise its weight count."""
        counts_macs = self.context.goal == "latency"
        layers = [layer for block in group for layer in block.layers]
        return sum(math.prod(layer.shape) * (layer.position_count if counts_macs else 1) for layer in layers) or 1


class DepthTransform(Transform):
    """Bypasses residual blocks, and reconstructs the layers downstream of them."""

    # In training, the other blocks soon take over the function of a removed one.
    kinds = MappingProxyType({"blocks": KindRules(residual_error_factor=0.2, is_coarse=True)})

    def find_dimensions(self, context: CompressionContext) -> list[TransformDimension]:
        blocks = _find_model_blocks(context)
        groups = context.export_format.get_removable_blocks(blocks) or [(block,) for block in blocks]
        return [DepthDimension("blocks", len(groups), groups, context)] if len(groups) > 1 else []

    def get_unsupported_reason(self, context: CompressionContext) -> str | None:
        if context.export_format.get_removable_blocks(_find_model_blocks(context)):
            return None
        return "its class does not support removing a block; add -o model.onnx or -o model.pt2"

    def get_reconstructed_layers(self, dimension: SearchDimension, context: CompressionContext) -> Iterable[Layer]:
        assert isinstance(dimension, DepthDimension)
        return _find_downstream_layers([block for group in dimension.block_groups for block in group], context)

    def get_removed_blocks(self, plan: CompressionPlan) -> list[ResidualBlock]:
        return [
            block
            for dimension, setting in plan.items()
            if isinstance(dimension, DepthDimension)
            for block in dimension.get_removed_blocks(setting)
        ]

    def estimate_errors(self, dimension: SearchDimension, pruner: "Pruner") -> tuple[np.ndarray, bool]:
        assert isinstance(dimension, DepthDimension)
        cumulative = np.cumsum(list(dimension.divergence_increases.values()))
        errors = np.append(cumulative[::-1], 0)
        return errors / max(errors[0], 1e-300), False

    def prepare_reconstruction(
        self, pending: "PendingReconstruction", plan: CompressionPlan, pruner: "Pruner"
    ) -> "PendingReconstruction":
        ((dimension, setting),) = plan.items()
        assert isinstance(dimension, DepthDimension)
        blocks = dimension.get_removed_blocks(setting)
        affected_layers = {*pending.affected_layers, *_find_downstream_layers(blocks, dimension.context)}
        return replace(pending, network=pending.network.bypass_blocks(blocks), affected_layers=affected_layers)


def _get_first_output(group: BlockGroup) -> str:
    """Return the output name of the first layer, which identifies `group` in both the original and a student."""
    return group[0].layers[0].output


def _find_model_blocks(context: CompressionContext) -> list[ResidualBlock]:
    network = context.model.network
    return find_residual_blocks(network.flow, network.structure)


def _find_downstream_layers(blocks: Sequence[ResidualBlock], context: CompressionContext) -> list[Layer]:
    """Return the layers whose inputs depend on `blocks`. Those that write the residual stream can partly restore it."""
    network = context.model.network
    downstream_values = network.flow.find_downstream_values(block.exit for block in blocks)
    return [
        layer
        for layer in network.structure.layers
        if layer.input in downstream_values
        and layer.mixes_inputs
        and layer.kind != "embedding"
        and layer.shape[0] <= MAX_RECONSTRUCTED_WIDTH
    ]
