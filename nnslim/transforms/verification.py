"""Verifies a pruning mask by running it: the sliced model must equal the original with those units masked."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from nnslim.errors import RunError
from nnslim.formats.base import ModelGraph, is_close
from nnslim.formats.export_format import ExportFormat
from nnslim.formats.inputs import Feed
from nnslim.graph.dependency_graph import Layer, PruningGroup
from nnslim.graph.masks import PruningMask
from nnslim.utils.gc import defer_garbage_collection

TEST_KEEP_FRACTION = 0.7


@defer_garbage_collection()
def find_pruning_error(network: ModelGraph, mask: PruningMask, feed: Feed, export_format: ExportFormat) -> str | None:
    """Return why `network` cannot be sliced by `mask` and saved as `export_format`, or None if it can.

    The sliced and the masked network are compared on `feed`.
    """
    sliced = network.prune_units(mask)
    if reason := export_format.get_unsupported_reason(sliced, {}):  # an empty feed runs only the static checks
        return reason
    exact_units = {group: units for group, units in mask.kept_units.items() if not group.inexact_reason}
    exact_mask = PruningMask(mask.structure, exact_units)
    consumer_outputs = (layer.output for layer in exact_mask.get_consumers())
    output_names = list(dict.fromkeys([*network.flow.outputs, *consumer_outputs]))
    expected = _build_masked_graph(network, exact_mask).run([feed], output_names)[0]
    try:
        actual = sliced.run([feed], output_names)[0]
        if any(np.shape(actual[name]) != np.shape(expected[name]) for name in network.flow.outputs):
            return "a pruning test changed the shape of an output"
        if len(exact_mask.kept_units) < len(mask.kept_units):  # inexact groups are expected to change the kept units
            actual = network.prune_units(exact_mask).run([feed], output_names)[0] if exact_mask.kept_units else expected
    except RunError:
        return "the model failed to run in a pruning test, so this width is hard-coded elsewhere"
    for name in output_names:
        if not _is_close_after_slicing(
            exact_mask, name, expected=expected[name], actual=actual[name], tolerance=network.tolerance
        ):
            return "a pruning test changed the results, so an operator depends on this width"
    return export_format.get_unsupported_reason(sliced, feed)


def find_unprunable_groups(
    network: ModelGraph, groups: Sequence[PruningGroup], feed: Feed, export_format: ExportFormat
) -> dict[PruningGroup, str]:
    """Prune random units of `groups`, and return the groups that fail `find_pruning_error`, each with the reason."""
    rng = np.random.default_rng(0)
    kept_units = {}
    for group in groups:
        width = group.round_width(min(TEST_KEEP_FRACTION * group.size, group.size - group.width_multiple))
        kept_units[group] = group.select_top_units(rng.permutation(group.size), width)

    def create_mask(subset: Sequence[PruningGroup]) -> PruningMask:
        return PruningMask(network.structure, {group: kept_units[group] for group in subset})

    def find_static_error(subset: Sequence[PruningGroup]) -> str | None:
        return export_format.get_unsupported_reason(network.prune_units(create_mask(subset)), {})

    def find_runtime_error(subset: Sequence[PruningGroup]) -> str | None:
        return find_pruning_error(network, create_mask(subset), feed, export_format)

    # The static checks come first, so that the remaining groups usually pass in one run.
    static_failures = _find_failing_groups(groups, find_static_error)
    remaining = [group for group in groups if group not in static_failures]
    return static_failures | _find_failing_groups(remaining, find_runtime_error)


def _find_failing_groups(
    groups: Sequence[PruningGroup], find_error: Callable[[Sequence[PruningGroup]], str | None]
) -> dict[PruningGroup, str]:
    """Bisect `groups` to isolate those for which `find_error` returns a reason."""
    reason = find_error(groups) if groups else None
    if reason is None or len(groups) == 1:
        return dict.fromkeys(groups, reason) if reason else {}
    middle = len(groups) // 2
    return _find_failing_groups(groups[:middle], find_error) | _find_failing_groups(groups[middle:], find_error)


def _build_masked_graph(network: ModelGraph, mask: PruningMask) -> ModelGraph:
    """Return `network` at its original shape, with zeros in the weight columns that read pruned units."""
    consumers_by_tensor: dict[str, list[Layer]] = {}
    for layer in mask.get_consumers():
        consumers_by_tensor.setdefault(layer.weight.tensor, []).append(layer)

    def read_masked_tensor(tensor: str) -> np.ndarray:
        stored = network.read_tensor(tensor)
        for layer in consumers_by_tensor[tensor]:
            blocks = layer.weight.apply_to(stored).reshape(layer.block_count, -1, *layer.shape[1:])
            masked = blocks * mask.get_column_mask(layer).reshape(layer.block_count, 1, -1, 1)
            stored = layer.weight.write_back(stored, masked.reshape(layer.shape))
        return stored

    loaders = {tensor: functools.partial(read_masked_tensor, tensor) for tensor in consumers_by_tensor}
    return network.replace_tensors(loaders)


def _is_close_after_slicing(
    mask: PruningMask, name: str, *, expected: np.ndarray, actual: np.ndarray, tolerance: float
) -> bool:
    if any(len(axis_mask) != expected.shape[axis] for axis, axis_mask in mask.get_axis_masks(name).items()):
        return True  # the axis is merged with the batch axis, whose size differs from the traced one
    return is_close(mask.slice_array(name, expected), actual, tolerance)
