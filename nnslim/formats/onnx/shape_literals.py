"""Update the sizes that nodes store as attributes or constant inputs to match a pruning mask."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from nnslim.formats.onnx.editing import add_initializer, insert_node_before, set_constant_input
from nnslim.formats.onnx.graph import FlatGraph, get_name
from nnslim.formats.onnx.rules.call import NodeCall, get_operator_key, get_sequence_element_name
from nnslim.graph.masks import PruningMask

LiteralUpdater = Callable[[NodeCall, PruningMask], None]


def update_shape_literals(graph: FlatGraph, traced_values: dict[str, np.ndarray], mask: PruningMask) -> None:
    """Update the shape literals and shape annotations in `graph`. Call this before the stored tensors are sliced."""
    for node in graph.nodes:
        call = NodeCall(node, graph, traced_values)
        updater = UPDATERS.get(get_operator_key(node))
        shape_source = _find_shape_source(call, 0) if node.op_type == "ConstantOfShape" else ""
        if updater and any(map(mask.get_axis_masks, (call.first_input, call.first_output, shape_source))):
            updater(call, mask)
        for value in node.outputs:
            _update_shape_annotation(value, mask)
    _insert_column_selections(graph, mask)


def _update_shape_annotation(value: ir.Value, mask: PruningMask) -> None:
    """Set each pruned axis of `value.shape` to its new size, or to unknown if it was symbolic."""
    if value.shape is None or not (axis_masks := mask.get_axis_masks(get_name(value))):
        return
    pruned_shape = mask.get_pruned_shape(get_name(value))
    dimensions: list[int | ir.SymbolicDim | None] = list(value.shape)
    for axis, size in enumerate(value.shape):
        if axis in axis_masks:
            dimensions[axis] = pruned_shape[axis] if isinstance(size, int) else None
    value.shape = ir.Shape(dimensions)


def _insert_column_selections(graph: FlatGraph, mask: PruningMask) -> None:
    """Insert a Gather before each layer that reads only some of its input's columns."""
    for layer in mask.get_consumers():
        columns = mask.get_selected_columns(layer)
        if columns is None:
            continue
        node = graph.nodes[graph.dataflow.producer_index[layer.output]]
        input_index = [get_name(value) for value in node.inputs].index(layer.input)
        operands = [node.inputs[input_index], add_initializer(graph.model, f"{layer.name}.columns", columns)]
        selection = insert_node_before(graph.model, node, "Gather", operands, axis=layer.input_axes[0])
        node.replace_input_with(input_index, selection)


def _set_entries(call: NodeCall, input_index: int, entries: dict[int, int]) -> None:
    """Overwrite `entries` (index to value) of a vector input, which may be computed at run time."""
    if not entries:
        return
    model, node = call.graph.model, call.node
    vector = np.array(call.get_ints("", input_index), np.int64)
    vector[list(entries)] = list(entries.values())
    is_changed = np.zeros(len(vector), bool)
    is_changed[list(entries)] = True
    if call[input_index] not in call.graph.dataflow.input_dependent or is_changed.all():
        set_constant_input(model, node, input_index, vector)
        return
    producer = call.graph.get_producer(call[input_index])
    size_prefix = f"{call.first_output}_size"
    if producer is not None and producer.op_type == "Concat" and len(producer.inputs) == len(vector):
        elements = [
            add_initializer(model, size_prefix, vector[index : index + 1]) if is_changed[index] else element
            for index, element in enumerate(producer.inputs)
        ]
        updated = insert_node_before(model, node, "Concat", elements, axis=0)
    else:
        keep_mask = add_initializer(model, f"{call.first_output}_rest", 1 - is_changed.astype(np.int64))
        unchanged = insert_node_before(model, node, "Mul", [node.inputs[input_index], keep_mask])
        new_sizes = add_initializer(model, size_prefix, vector * is_changed)
        updated = insert_node_before(model, node, "Add", [unchanged, new_sizes])
    node.replace_input_with(input_index, updated)


def _find_shape_source(call: NodeCall, input_index: int) -> str:
    """Return the name of the value whose Shape is the input at `input_index`, or ""."""
    producer = call.graph.get_producer(call[input_index])
    return get_name(producer.inputs[0]) if producer and producer.op_type == "Shape" else ""


def _create_target_shape_updater(input_index: int) -> LiteralUpdater:
    """Return the updater for an operator whose input `input_index` is the output's shape, or its last axes."""

    def update_target_shape(call: NodeCall, mask: PruningMask) -> None:
        output = call.first_output
        target = call.get_ints("", input_index)
        pruned_shape = mask.get_pruned_shape(output)
        if not target:
            return
        source = _find_shape_source(call, input_index)
        rank = len(target)
        if mask.get_axis_masks(source) and mask.get_pruned_shape(source)[-rank:] == pruned_shape[-rank:]:
            return
        axes = [axis % len(pruned_shape) for axis in call.get_attribute("axes", range(-rank, 0))]
        output_masks = mask.get_axis_masks(output)
        changed_axes = set(output_masks)
        if mask.structure.shapes.get(source) == tuple(target):
            changed_axes.update(mask.get_axis_masks(source))
        entries = {
            index: pruned_shape[axis] for index, axis in enumerate(axes) if axis in changed_axes and target[index] > 1
        }
        is_dynamic = call[input_index] in call.graph.dataflow.input_dependent
        if call.node.op_type == "Reshape" and is_dynamic and -1 not in target:
            repeated_axes = [axis for axis in entries if axis in output_masks and mask.has_repeated_units(output, axis)]
            if repeated_axes:
                entries[repeated_axes[0]] = -1
        _set_entries(call, input_index, entries)

    return update_target_shape


def _update_slice_bounds(call: NodeCall, mask: PruningMask) -> None:
    new_bounds = {
        index: bounds
        for index, (axis, span) in enumerate(call.get_slices().items())
        if (bounds := mask.get_slice_bounds(call.first_input, axis, span))
    }
    for bound_index, name in enumerate(("starts", "ends")):
        input_index = bound_index + 1
        entries = {index: bounds[bound_index] for index, bounds in new_bounds.items()}
        if name in call.node.attributes:
            values = [entries.get(index, bound) for index, bound in enumerate(call.get_attribute(name))]
            call.node.attributes[name] = ir.AttrInt64s(name, values)
        elif entries and call.traced_values[call[input_index]].dtype != np.int64:
            vector = call.traced_values[call[input_index]].copy()
            vector[list(entries)] = list(entries.values())
            set_constant_input(call.graph.model, call.node, input_index, vector)
        else:
            _set_entries(call, input_index, entries)


def _update_split_sizes(call: NodeCall, mask: PruningMask) -> None:
    axis = call.get_attribute("axis", 0) % len(mask.get_pruned_shape(call.first_input))
    sizes = [mask.get_pruned_shape(output)[axis] for output in call.outputs]
    if axis not in mask.get_axis_masks(call.first_input):
        return
    if call.get_ints("split", 1) is None and len(set(sizes)) == 1:  # still an even split
        return
    if call.opset < 13:
        call.node.attributes["split"] = ir.AttrInt64s("split", sizes)
    else:
        call.node.attributes.pop("num_outputs", None)
        set_constant_input(call.graph.model, call.node, 1, np.array(sizes, np.int64))


def _update_depthwise_groups(call: NodeCall, mask: PruningMask) -> None:
    if 1 < call.get_attribute("group", 1) == mask.structure.shapes[call.first_input][1]:
        call.node.attributes["group"] = ir.AttrInt64("group", mask.get_pruned_shape(call.first_input)[1])


def _update_sequence_sizes(call: NodeCall, mask: PruningMask) -> None:
    call.node.outputs[0].shape = None
    axis = call.get_attribute("axis", 0)
    if axis % len(mask.get_pruned_shape(call.first_input)) in mask.get_axis_masks(call.first_input):
        element_count = len(call.traced_values[call.first_output])
        elements = [get_sequence_element_name(call.first_output, index) for index in range(element_count)]
        sizes = [mask.get_pruned_shape(element)[axis] for element in elements]
        set_constant_input(call.graph.model, call.node, 1, np.array(sizes, np.int64))


def _update_head_counts(call: NodeCall, mask: PruningMask) -> None:
    def scale_count(count: int, value_name: str) -> int:
        pruned_shape = mask.get_pruned_shape(value_name)
        axis = 1 if len(pruned_shape) == 4 else -1
        return count * pruned_shape[axis] // mask.structure.shapes[value_name][axis]

    output = call.first_output
    key = call[1] or call.get_output(1)
    for name, value_name in (("num_heads", output), ("q_num_heads", output), ("kv_num_heads", key)):
        if count := call.get_attribute(name):
            call.node.attributes[name] = ir.AttrInt64(name, scale_count(count, value_name))
    if sizes := call.get_attribute("qkv_hidden_sizes"):
        pruned_sizes = [scale_count(size, output) for size in sizes]
        call.node.attributes["qkv_hidden_sizes"] = ir.AttrInt64s("qkv_hidden_sizes", pruned_sizes)


def _update_hidden_size(call: NodeCall, mask: PruningMask) -> None:
    call.node.attributes["hidden_size"] = ir.AttrInt64("hidden_size", mask.get_pruned_shape(call.first_output)[-1])


UPDATERS: dict[str, LiteralUpdater] = {
    "Reshape": _create_target_shape_updater(input_index=1),
    "Expand": _create_target_shape_updater(input_index=1),
    "ConstantOfShape": _create_target_shape_updater(input_index=0),
    "Resize": _create_target_shape_updater(input_index=3),
    "Slice": _update_slice_bounds,
    "Split": _update_split_sizes,
    "SplitToSequence": _update_sequence_sizes,
    "Attention": _update_head_counts,
    "RotaryEmbedding": _update_head_counts,
    "LSTM": _update_hidden_size,
    "GRU": _update_hidden_size,
    "RNN": _update_hidden_size,
    "Conv": _update_depthwise_groups,
    "ConvTranspose": _update_depthwise_groups,
    "com.microsoft.FusedConv": _update_depthwise_groups,
    "com.microsoft.GroupQueryAttention": _update_head_counts,
    "com.microsoft.RotaryEmbedding": _update_head_counts,
    "com.microsoft.Attention": _update_head_counts,
    "com.microsoft.MultiHeadAttention": _update_head_counts,
}
