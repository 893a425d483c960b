"""Width pruning: fewer neurons, channels, attention heads or recurrent units in a layer."""

from dataclasses import replace
from types import MappingProxyType
from typing import TYPE_CHECKING

import numpy as np

from nnslim.graph.dependency_graph import PruningGroup
from nnslim.transforms.base import CompressionPlan, KindRules, SearchDimension, Transform, get_widths

if TYPE_CHECKING:
    from nnslim.pruning.pruner import Pruner
    from nnslim.pruning.reconstruction import PendingReconstruction

LAYER_KINDS = ("fc", "conv", "heads", "recurrent")


class WidthTransform(Transform):
    """Removes the units of a pruning group. Input features are units too; see `InputColumnGroup`."""

    kinds = MappingProxyType(
        {
            "fc": KindRules(),
            # Runtimes process channels in blocks, and most other widths are slower than the original.
            "conv": KindRules(alignment=8, can_slow_down=True, max_slowdown_per_mac=3),
            "heads": KindRules(),
            "recurrent": KindRules(),
            "embedding": KindRules(is_selectable=False),
            # Training cannot recover the information of a removed input feature.
            "inputs": KindRules(is_selectable=False, residual_error_factor=4, adds_operator=True),
        }
    )

    def estimate_errors(self, dimension: SearchDimension, pruner: "Pruner") -> tuple[np.ndarray, bool]:
        assert isinstance(dimension, PruningGroup)
        ranking = pruner.rankings[dimension]
        return ranking.compute_errors_by_width(), ranking.is_output_error

    def prepare_reconstruction(
        self, pending: "PendingReconstruction", plan: CompressionPlan, pruner: "Pruner"
    ) -> "PendingReconstruction":
        mask = pruner.select_mask(get_widths(plan))
        return replace(pending, mask=mask, network=pending.network.prune_units(mask))
