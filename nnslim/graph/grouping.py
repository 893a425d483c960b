"""Converts the merged ids of a completed trace into numbered units and pruning groups."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable

import numpy as np

from nnslim.graph.dependency_graph import UNPRUNABLE, DependencyGraph, InputColumnGroup, Layer, PruningGroup
from nnslim.graph.reshape_rules import resolve_products
from nnslim.graph.tracer import AxisPartition, DependencyTracer


def build_dependency_graph(tracer: DependencyTracer, get_layer_name: Callable[[Layer], str]) -> DependencyGraph:
    """Return the graph that `tracer` recorded. `get_layer_name` returns a layer's name in the source model."""
    for name in tracer.flow.outputs:
        tracer.mark_values_unprunable([name], [], f'are the model\'s output "{name}"')
    resolve_products(tracer)
    _resolve_layer_kinds(tracer)
    _assign_layer_names(tracer.layers, get_layer_name)
    _assign_activations(tracer)
    groups, id_to_unit = _group_units(tracer)
    while _apply_partitions(tracer, groups, id_to_unit):
        groups, id_to_unit = _group_units(tracer)
    attention_units = np.concatenate([np.empty(0, int), *(id_to_unit[axis] for axis in tracer.attention_axes)])
    is_head = np.isin(np.arange(sum(group.size for group in groups)), attention_units)
    for layer in tracer.layers:  # until here, row_units and column_units hold union-find ids
        layer.width = len(np.unique(tracer.ids.find_roots(layer.row_units)))
        layer.unprunable_reason = tracer.ids.get_unprunable_reason(layer.row_units)
        layer.row_units = id_to_unit[layer.row_units]
        layer.column_units = id_to_unit[layer.column_units]
    units = _collect_value_units(tracer, id_to_unit)
    selections = _add_input_column_groups(tracer, groups)
    graph = DependencyGraph(
        layers=tracer.layers,
        groups=groups,
        shapes=tracer.shapes,
        units=units,
        parameters=tracer.parameters,
        selections=selections,
        batch_norm_statistics=tracer.batch_norm_statistics,
        residual_sums=tracer.residual_sums,
        operators=tracer.operators,
    )
    for layer in tracer.layers:
        if layer.mixes_inputs:
            for group, _ in graph.count_units_by_group(layer.column_units):
                group.consumers.append(layer)
        for group, row_count in graph.count_units_by_group(layer.row_units):
            layer.groups.append(group)
            if is_head[group.start] and row_count > group.size:
                layer.kind = group.kind = "heads"
    return graph


def _collect_value_units(tracer: DependencyTracer, id_to_unit: np.ndarray) -> dict[str, dict[int, np.ndarray]]:
    """Return value -> axis -> the unit of each index, for the axes that contain a prunable index."""
    units = {}
    for name, axes in tracer.value_axes.items():
        ids_by_axis = {index: axis for index, axis in enumerate(axes) if not isinstance(axis, str)}
        if prunable_axes := _filter_prunable_axes(ids_by_axis, id_to_unit):
            units[name] = prunable_axes
    for name, ids in tracer.grouped_weight_ids.items():
        units[name] = units.get(name, {}) | _filter_prunable_axes({1: ids}, id_to_unit)
    return units


def _filter_prunable_axes(ids_by_axis: dict[int, np.ndarray], id_to_unit: np.ndarray) -> dict[int, np.ndarray]:
    units_by_axis = {axis: id_to_unit[ids] for axis, ids in ids_by_axis.items()}
    return {axis: units for axis, units in units_by_axis.items() if units.max(initial=UNPRUNABLE) != UNPRUNABLE}


def _resolve_layer_kinds(tracer: DependencyTracer) -> None:
    """Reclassify as "conv" each convolution whose kernel covers its traced input, if that input has a dynamic size."""
    dynamic_values = set(tracer.dynamic_inputs)
    for node in tracer.flow.nodes:
        if not dynamic_values.isdisjoint(node.inputs):
            dynamic_values.update(
                name
                for name in node.outputs
                if name not in tracer.pooled_values and len(tracer.shapes.get(name, ())) > 1
            )
    for layer in tracer.layers:
        if layer.window and layer.input in dynamic_values:
            layer.kind = "conv"


def _assign_layer_names(layers: list[Layer], get_layer_name: Callable[[Layer], str]) -> None:
    """Give each weight a unique name. All uses of a weight, and all weights of one recurrent layer, have one name."""
    names_by_tensor: dict[str, str] = {}
    name_counts: Counter[str] = Counter()
    for previous, layer in zip([None, *layers], layers, strict=False):
        tensor = layer.weight.tensor
        if previous and previous.output == layer.output and layer.kind == "recurrent":
            names_by_tensor.setdefault(tensor, previous.name)
        if tensor not in names_by_tensor:
            name = get_layer_name(layer)
            name_counts[name] += 1
            names_by_tensor[tensor] = name if name_counts[name] == 1 else f"{name}#{name_counts[name]}"
        layer.name = names_by_tensor[tensor]


def _assign_activations(tracer: DependencyTracer) -> None:
    """Set `activation` on each layer whose output leaves its elementwise operators through exactly one value."""
    exit_values: dict[Layer, set[str]] = defaultdict(set)
    for node in tracer.flow.nodes:
        for name in node.inputs:
            layer = tracer.pointwise_producers.get(name)
            if layer and tracer.pointwise_producers.get(node.outputs[0]) is not layer:
                exit_values[layer].add(name)
    for name in tracer.flow.outputs:
        if name in tracer.pointwise_producers:
            exit_values[tracer.pointwise_producers[name]].add(name)
    for layer, names in exit_values.items():
        layer.activation = names.pop() if len(names) == 1 else None


def _group_units(tracer: DependencyTracer) -> tuple[list[PruningGroup], np.ndarray]:
    """Return the groups of prunable units that have the same producers, and the unit of every id."""
    roots = tracer.ids.find_roots(np.arange(tracer.ids.count))
    root_to_set = np.zeros(tracer.ids.count, int)  # indices into `producer_sets` and `member_roots`
    producer_sets: list[list[Layer]] = [[]]
    member_roots: list[np.ndarray] = [np.empty(0, int)]
    for layer in tracer.layers:
        layer_roots = roots[layer.row_units][~tracer.ids.is_unprunable(layer.row_units)]
        first_occurrences = np.sort(np.unique(layer_roots, return_index=True)[1])
        layer_roots = layer_roots[first_occurrences]
        for set_index in np.unique(root_to_set[layer_roots]):
            producer_sets.append([*producer_sets[set_index], layer])
            member_roots.append(layer_roots[root_to_set[layer_roots] == set_index])
            root_to_set[member_roots[-1]] = len(producer_sets) - 1
    root_to_unit = np.full(tracer.ids.count, UNPRUNABLE)
    groups: list[PruningGroup] = []
    start = 0
    for index, (producers, members) in enumerate(zip(producer_sets, member_roots, strict=True)):
        group_roots = members[root_to_set[members] == index]
        size = len(group_roots)
        if not size:
            continue
        root_to_unit[group_roots] = np.arange(start, start + size)
        groups.append(
            PruningGroup(
                name=producers[0].name,
                kind=producers[0].kind,
                start=start,
                size=size,
                producers=producers,
                consumers=[],
                part_indices=np.zeros(size, int),
                inexact_reason=tracer.ids.get_inexact_reason(group_roots),
            )
        )
        start += size
    layer_indices = {layer: index for index, layer in enumerate(tracer.layers)}
    groups.sort(key=lambda group: layer_indices[group.producers[0]])
    return groups, _renumber_units(groups, root_to_unit[roots])


def _renumber_units(groups: list[PruningGroup], id_to_unit: np.ndarray) -> np.ndarray:
    """Number the units in the order of `groups`: update each `start`, and return the new `id_to_unit`."""
    old_to_new = np.full(sum(group.size for group in groups) + 1, UNPRUNABLE)
    start = 0
    for group in groups:
        old_to_new[group.start : group.start + group.size] = np.arange(start, start + group.size)
        group.start = start
        start += group.size
    return old_to_new[id_to_unit]


def _apply_partitions(tracer: DependencyTracer, groups: list[PruningGroup], id_to_unit: np.ndarray) -> bool:
    """Divide `groups` into the parts that the traced partitions require.

    Return True if a partition could not be balanced. Its ids are then tied or marked unprunable, which invalidates
    `groups`.
    """
    unit_to_group = np.repeat(np.arange(len(groups)), [group.size for group in groups])
    required_partitions: list[tuple[AxisPartition, list[np.ndarray], list[PruningGroup]]] = []
    balanced_groups: set[PruningGroup] = set()
    for partition in tracer.partitions:
        parts = [id_to_unit[ids] for ids in partition.parts]
        units = np.concatenate(parts)
        affected_groups = [groups[index] for index in np.unique(unit_to_group[units[units != UNPRUNABLE]])]
        for group in affected_groups:
            for part in parts:
                is_in_part = np.isin(np.arange(group.size), group.to_local_indices(part))
                group.part_indices = np.unique(2 * group.part_indices + is_in_part, return_inverse=True)[1]
            if partition.is_balanced:
                balanced_groups.add(group)
        if partition.reason and affected_groups:
            required_partitions.append((partition, parts, affected_groups))
    for group in balanced_groups:
        part_sizes = np.bincount(group.part_indices)
        group.width_multiple = len(part_sizes) if (part_sizes == part_sizes[0]).all() else 1
    violated_partitions = [
        partition
        for partition, parts, affected_groups in required_partitions
        if not all(_is_balanced(parts, group) for group in affected_groups)
    ]
    unit_to_group = np.append(unit_to_group, UNPRUNABLE)  # so that an unprunable unit indexes no group
    were_tied = [
        _tie_concatenated_groups(tracer, partition, unit_to_group[id_to_unit[np.concatenate(partition.parts)]])
        for partition in violated_partitions
    ]
    if not any(were_tied):  # otherwise the new groups may satisfy the other partitions too
        for partition in violated_partitions:
            tracer.ids.mark_unprunable(np.concatenate(partition.parts), partition.reason or "")
    return bool(violated_partitions)


def _tie_concatenated_groups(tracer: DependencyTracer, partition: AxisPartition, group_indices: np.ndarray) -> bool:
    """Tie the groups that are concatenated in `partition`, so that each loses the same fraction of its units.

    `group_indices` holds the group of each index of the axis. Return whether any ids were merged.
    """
    boundaries = np.flatnonzero(np.diff(group_indices)) + 1
    chunk_size = math.gcd(len(group_indices), *boundaries.tolist())
    if not len(boundaries) or chunk_size == 1 or UNPRUNABLE in group_indices:
        return False
    chunks = np.concatenate(partition.parts).reshape(-1, chunk_size)
    roots = tracer.ids.find_roots(chunks)
    tracer.tie_axes(chunks)
    return bool((roots != roots[0]).any())


def _is_balanced(parts: list[np.ndarray], group: PruningGroup) -> bool:
    """Return whether every allowed width of `group` removes the same number of indices from each of `parts`."""
    if group.width_multiple != group.min_width:
        return False
    local_parts = [group.to_local_indices(part) for part in parts]
    counts_by_part = [np.bincount(part[part != UNPRUNABLE], minlength=group.size) for part in local_parts]
    is_uniform = all(len(np.unique(counts[counts > 0])) == 1 for counts in counts_by_part)
    return is_uniform and len({int(counts.sum()) for counts in counts_by_part}) == 1


def _add_input_column_groups(tracer: DependencyTracer, groups: list[PruningGroup]) -> dict[str, tuple[int, np.ndarray]]:
    """Append to `groups` an InputColumnGroup for each dense layer that reads input features or a flattened map.

    Return weight tensor -> (column axis, units).
    """
    selections = {}
    downstream_of_layers = tracer.flow.find_downstream_values(layer.output for layer in tracer.layers)
    use_counts = Counter(layer.weight.tensor for layer in tracer.layers)
    has_inputs_group = False
    for layer in tracer.layers:
        tensor = layer.weight.tensor
        column_count = len(layer.column_units)
        axis = layer.column_axis
        if axis is None or use_counts[tensor] > 1 or column_count < 2:
            continue
        is_input_layer = layer.input not in downstream_of_layers
        is_flattened = len(np.unique(layer.column_units)) < column_count
        is_stored_matrix = tensor in tracer.stored_tensors and len(tracer.shapes[tensor]) == 2
        if not is_stored_matrix or not (is_input_layer or is_flattened):
            continue
        start = groups[-1].start + groups[-1].size if groups else 0
        layer.selection_units = np.arange(start, start + column_count)
        groups.append(
            InputColumnGroup(
                name="inputs" if is_input_layer and not has_inputs_group else f"{layer.name}.inputs",
                kind="inputs",
                start=start,
                size=column_count,
                producers=[],
                consumers=[layer],
                part_indices=np.zeros(column_count, int),
            )
        )
        has_inputs_group |= is_input_layer
        selections[tensor] = (axis, layer.selection_units)
    return selections
