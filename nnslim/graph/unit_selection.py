"""Selects the units to keep from the importance order of each pruning group."""

from collections.abc import Mapping

import numpy as np

from nnslim.graph.dependency_graph import DependencyGraph, GroupWidths, Layer, PruningGroup


def select_kept_units(
    graph: DependencyGraph, orders: Mapping[PruningGroup, np.ndarray], widths: GroupWidths
) -> dict[PruningGroup, np.ndarray]:
    """Return the kept unit indices of each group that `widths` narrows.

    `orders` lists the units of each group by descending importance. Groups are processed in unit order, so input
    columns are selected last, among those whose channels are kept.
    """
    kept_units = {}
    keep_mask = np.ones(graph.unit_count + 1, bool)
    for group in sorted(widths, key=lambda group: group.start):
        order = orders[group]
        if widths[group] < group.size:
            candidates = order[group.get_candidate_mask(keep_mask)[order]]
            kept_units[group] = group.select_top_units(candidates, widths[group])
            keep_mask[group.start : group.start + group.size] = np.isin(np.arange(group.size), kept_units[group])
    return {group: kept_units[group] for group in widths if group in kept_units}


def get_penalized_layers(group: PruningGroup) -> list[Layer]:
    """Return the layers that a group penalty applies to: producers for convolution channels, otherwise consumers."""
    return group.producers if group.kind == "conv" or not group.consumers else group.consumers
