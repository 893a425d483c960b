"""The layers inside subgraphs. Those in Loop and Scan bodies and in If branches that are not inlined are unprunable."""

import math

import numpy as np
import onnx_ir as ir

from nnslim.formats.inputs import Feed
from nnslim.formats.onnx.editing import add_initializer, create_unique_name
from nnslim.formats.onnx.executor import PartitionedExecutor
from nnslim.formats.onnx.graph import (
    FlatGraph,
    get_attribute,
    get_branch_key,
    get_captured_names,
    get_name,
    iter_subgraphs,
)
from nnslim.graph import layer_rules
from nnslim.graph.dependency_graph import ConditionalBranch, Layer
from nnslim.graph.tracer import DependencyTracer, build_operator_table

LAYER_KINDS: dict[str, str] = build_operator_table(
    ("MatMul Gemm", "fc"),
    ("Conv ConvTranspose", "conv"),
    ("LSTM GRU RNN", "recurrent"),
)
NORM_OPERATORS = ("BatchNormalization", "LayerNormalization", "InstanceNormalization", "RMSNormalization")


def count_subgraph_layers(tracer: DependencyTracer, graph: FlatGraph, example: Feed) -> None:
    """Add the layers and parameters of the nested subgraphs to `tracer`, with the cost of one run on `example`."""
    nested_nodes = _find_nested_nodes(graph)
    for _, node in nested_nodes:
        for value in _get_vector_inputs(node):
            tracer.declare_parameter(_find_float_tensor(graph, value), "bias")
    layer_nodes = [(parent, node) for parent, node in nested_nodes if _is_layer(graph, node)]
    activation_sizes = _measure_activation_sizes(graph, example) if layer_nodes else []
    for (parent, node), activation_size in zip(layer_nodes, activation_sizes, strict=True):
        _add_nested_layers(tracer, graph, parent=parent, node=node, activation_size=activation_size)


def find_conditional_branches(graph: FlatGraph, layers: list[Layer]) -> list[ConditionalBranch]:
    """Return the branches of the If nodes in `graph.nodes` that contain any of `layers`."""
    branches = []
    for node in graph.nodes:
        for name, body in iter_subgraphs(node) if node.op_type == "If" else ():
            outputs = [get_name(value) for value in node.outputs]
            if get_branch_key(node, name) in graph.inlined_branches:
                inner_values = {get_name(value) for inner in body.all_nodes() for value in inner.outputs}
                members = [layer for layer in layers if layer.output in inner_values]
            else:
                weights = {_find_float_tensor(graph, value) for inner in body.all_nodes() for value in inner.inputs}
                members = [layer for layer in layers if layer.output in outputs and layer.weight.tensor in weights]
            if members:
                branch = ConditionalBranch(
                    description=f'in the {name.removesuffix("_branch")} branch of If "{node.name or outputs[0]}"',
                    layers=members,
                    inputs=get_captured_names(body),
                    outputs=outputs,
                    condition=(get_name(node.inputs[0]), name == "then_branch"),
                )
                branches.append(branch)
    return branches


def _add_nested_layers(
    tracer: DependencyTracer, graph: FlatGraph, parent: ir.Node, node: ir.Node, activation_size: int
) -> None:
    """Add one layer for each weight matrix of `node`, attributed to the control-flow node `parent`."""
    kind = LAYER_KINDS[node.op_type]
    output = get_name(parent.outputs[0])
    reason = f"are computed inside {parent.op_type}, which nnslim does not prune"
    weight_count = 2 if kind == "recurrent" else 1
    for value in node.inputs[1 : 1 + weight_count]:
        weight = _find_float_tensor(graph, value)
        if not weight:
            continue
        shape = tracer.get_shape(weight)
        row_count = _count_rows(node, shape, transposed=weight != get_name(value) and _is_transposed(value))
        if kind == "recurrent":
            input_width = tracer.get_shape(_find_float_tensor(graph, node.inputs[1]))[-1]
            position_count = activation_size / input_width
        else:
            position_count = activation_size / row_count
        row_ids = tracer.materialize_ids(reason, row_count)
        column_ids = tracer.materialize_ids(reason, math.prod(shape) // row_count)
        matrix = weight, range(len(shape))
        layer_rules.add_layer(
            tracer,
            kind,
            source=(output, ()),
            matrix=matrix,
            output=output,
            row_ids=row_ids,
            column_ids=column_ids,
            position_count=position_count,
            mixes_inputs=False,
        )


def _find_nested_nodes(graph: FlatGraph) -> list[tuple[ir.Node, ir.Node]]:
    """Return (control-flow node, nested node) for every node in a subgraph that is not inlined."""
    return [
        (parent, node)
        for parent in graph.nodes
        for attribute_name, body in iter_subgraphs(parent)
        if get_branch_key(parent, attribute_name) not in graph.inlined_branches
        for node in body.all_nodes()
    ]


def _get_vector_inputs(node: ir.Node) -> list[ir.Value | None]:
    """Return the inputs of `node` that may be biases or normalization parameters."""
    if node.op_type in LAYER_KINDS:
        return list(node.inputs[3:4] if LAYER_KINDS[node.op_type] == "recurrent" else node.inputs[2:])
    if node.op_type == "Add" and any(producer.op_type == "MatMul" for producer in node.predecessors()):
        return list(node.inputs)
    return list(node.inputs[1:3]) if node.op_type in NORM_OPERATORS else []


def _is_layer(graph: FlatGraph, node: ir.Node) -> bool:
    return node.op_type in LAYER_KINDS and bool(_find_float_tensor(graph, node.inputs[1]))


def _find_float_tensor(graph: FlatGraph, value: ir.Value | None) -> str:
    """Return the name of the stored float tensor that `value` is a view of, or ""."""
    while value is not None and (node := value.producer()) and node.op_type in ("Identity", "Transpose", "Cast"):
        value = node.inputs[0]
    name = get_name(value)
    return name if graph.is_float_tensor(name) else ""


def _is_transposed(value: ir.Value | None) -> bool:
    """Return whether an odd number of Transpose nodes produces `value`."""
    node = value.producer() if value is not None else None
    if node is None or not node.inputs:
        return False
    return (node.op_type == "Transpose") != _is_transposed(node.inputs[0])


def _count_rows(node: ir.Node, shape: tuple[int, ...], transposed: bool) -> int:
    kind = LAYER_KINDS[node.op_type]
    if kind != "fc":
        return math.prod(shape[: 1 if kind == "conv" else 2])
    if len(shape) == 1:
        return 1
    return shape[-2 if transposed != bool(get_attribute(node, "transB")) else -1]


def _get_measured_activation(node: ir.Node) -> ir.Value | None:
    """Return the value whose size is proportional to the number of times that `node` applies its matrix."""
    return node.outputs[0] if node.op_type in ("MatMul", "Gemm", "Conv") else node.inputs[0]


def _measure_activation_sizes(graph: FlatGraph, example: Feed) -> list[int]:
    """Return each nested layer's activation size, summed over all iterations, by running an instrumented copy."""
    instrumented = FlatGraph(graph.model.clone(), graph.inlined_branches)
    model = instrumented.model
    layer_nodes = [node for _, node in _find_nested_nodes(instrumented) if _is_layer(instrumented, node)]
    top_level_nodes = set(instrumented.nodes)
    parents: dict[ir.Graph | None, ir.Node] = {
        body: node for node in model.graph.all_nodes() for _, body in iter_subgraphs(node)
    }
    total_names = []
    for node in layer_nodes:
        count = _append_count_node(model, node.graph, "Size", _get_measured_activation(node))
        while node not in top_level_nodes:
            node = parents[node.graph]
            count = _export_count(model, count, node)
        total_names.append(get_name(count))
    executor = PartitionedExecutor(FlatGraph(model, instrumented.inlined_branches))
    totals = executor.run([example], total_names)[0]
    return [int(totals[name].sum()) for name in total_names]


def _append_count_node(
    model: ir.Model, graph: ir.Graph | None, op_type: str, source: ir.Value | None, **attributes: int
) -> ir.Value:
    count = ir.Value(name=create_unique_name(model, "count"), type=ir.TensorType(ir.DataType.INT64), shape=ir.Shape([]))
    assert graph is not None
    graph.append(ir.node(op_type, [source], attributes, outputs=[count]))
    return count


def _export_count(model: ir.Model, count: ir.Value, parent: ir.Node) -> ir.Value:
    """Add `count` to the outputs of `parent` and return its sum. The other branch of an If outputs 0."""
    for _, body in iter_subgraphs(parent):
        zero = add_initializer(model, "count", np.array(0, np.int64))
        body.outputs.append(count if body is count.graph else _append_count_node(model, body, "Identity", zero))
    for name in parent.attributes.keys() & {"scan_output_axes", "scan_output_directions"}:
        parent.attributes[name] = ir.AttrInt64s(name, [*get_attribute(parent, name), 0])
    parent.resize_outputs(len(parent.outputs) + 1)
    parent.outputs[-1].name = create_unique_name(model, "count")
    return _append_count_node(model, parent.graph, "ReduceSum", parent.outputs[-1], keepdims=0)
