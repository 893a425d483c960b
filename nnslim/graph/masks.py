"""Pruning masks: the kept units of each group, and the kept indices of every tensor that follow from them."""

from collections.abc import Mapping

import numpy as np

from nnslim.graph.dependency_graph import DependencyGraph, Layer, PruningGroup, Shape


class PruningMask:
    """The units of `structure` that remain after pruning. Groups that are not in `kept_units` keep every unit."""

    def __init__(self, structure: DependencyGraph, kept_units: Mapping[PruningGroup, np.ndarray]) -> None:
        self.structure = structure
        self.kept_units = {group: np.sort(units) for group, units in kept_units.items() if len(units) < group.size}
        self.keep_mask = np.ones(structure.unit_count + 1, bool)  # the last entry is indexed by UNPRUNABLE (-1)
        for group, units in self.kept_units.items():
            self.keep_mask[group.start : group.start + group.size] = False
            self.keep_mask[group.start + units] = True

    @property
    def widths(self) -> dict[PruningGroup, int]:
        """The number of kept units in each pruned group."""
        return {group: len(units) for group, units in self.kept_units.items()}

    def get_axis_masks(self, name: str) -> dict[int, np.ndarray]:
        """Return a boolean keep mask for each pruned axis of the value `name`."""
        masks = {axis: self.keep_mask[units] for axis, units in self.structure.units.get(name, {}).items()}
        if name in self.structure.selections:
            axis, units = self.structure.selections[name]
            masks[axis] = masks.get(axis, True) & self.keep_mask[units]
        return {axis: mask for axis, mask in masks.items() if not mask.all()}

    def get_pruned_shape(self, name: str) -> Shape:
        """Return the traced shape of the value `name` after pruning."""
        masks = self.get_axis_masks(name)
        return tuple(
            size * int(masks[axis].sum()) // len(masks[axis]) if axis in masks else size
            for axis, size in enumerate(self.structure.shapes[name])
        )

    def has_repeated_units(self, name: str, axis: int) -> bool:
        """Return whether `axis` of the value `name` is merged with another dimension, such as a dynamic batch."""
        units = self.structure.units[name][axis]
        return len(np.unique(units)) < len(units)

    def slice_array(self, name: str, array: np.ndarray) -> np.ndarray:
        """Return `array`, the contents of the value `name`, without its pruned indices."""
        masks = self.get_axis_masks(name)
        if 1 in masks and len(masks[1]) > array.shape[1]:  # a grouped convolution weight has one mask per block
            block_masks = masks.pop(1).reshape(-1, array.shape[1])
            blocks = np.split(array, len(block_masks))
            array = np.concatenate([block[:, mask] for block, mask in zip(blocks, block_masks, strict=True)])
        for axis, mask in masks.items():
            array = array.compress(mask, axis)
        return array

    def get_slice_bounds(self, name: str, axis: int, span: slice) -> tuple[int, int] | None:
        """Return the start and stop of `span` on `axis` of the value `name` after pruning, or None if unchanged."""
        mask = self.get_axis_masks(name).get(axis % len(self.structure.shapes[name]))
        if mask is None:
            return None
        if not span.start and (span.stop is None or span.stop > len(mask)):
            return None  # an open-ended slice remains valid, also on an axis that is merged with the batch
        start, stop, step = span.indices(len(mask))
        if step < 0:  # a reversed slice is prunable only if it covers the entire axis
            return -1, -1 - int(mask.sum())
        offset = start % step
        return int(mask[: start - offset].sum()) + offset, int(mask[:stop].sum())

    def get_column_mask(self, layer: Layer) -> np.ndarray:
        """Return a boolean mask of the original columns that `layer` keeps."""
        mask = self.keep_mask[layer.column_units]
        return mask if layer.selection_units is None else mask & self.keep_mask[layer.selection_units]

    def get_selected_columns(self, layer: Layer) -> np.ndarray | None:
        """Return the indices that `layer` gathers from its pruned input, or None if it reads every column."""
        is_selected = self.get_column_mask(layer)[self.keep_mask[layer.column_units]]
        return None if is_selected.all() else np.flatnonzero(is_selected)

    def get_consumers(self) -> list[Layer]:
        """Return the layers that lose columns, in execution order."""
        consumers = {layer for group in self.kept_units for layer in group.consumers}
        return [layer for layer in self.structure.layers if layer in consumers]
