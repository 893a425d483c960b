"""Apply the dependency rules to an ONNX graph, with the shapes of one example run."""

import functools
from typing import Any

import numpy as np
import onnx_ir as ir

from nnslim.formats.inputs import Feed
from nnslim.formats.onnx.canonicalize import canonicalize_model
from nnslim.formats.onnx.executor import MAX_EMBEDDED_SIZE, PartitionedExecutor
from nnslim.formats.onnx.graph import FlatGraph, get_name
from nnslim.formats.onnx.model_graph import OnnxModelGraph, OnnxOrigin
from nnslim.formats.onnx.naming import infer_layer_name
from nnslim.formats.onnx.rules import fused, integer, standard
from nnslim.formats.onnx.rules.call import NodeCall, get_operator_key
from nnslim.formats.onnx.subgraphs import count_subgraph_layers, find_conditional_branches
from nnslim.graph.grouping import build_dependency_graph
from nnslim.graph.tracer import DependencyTracer, UnsupportedOperatorError

RULES = standard.RULES | fused.RULES | integer.RULES
# For each operator, the inputs whose values determine the size of its output.
SIZE_INPUTS = {"Range": slice(3), "ConstantOfShape": slice(1), "Expand": slice(1, 2), "Tile": slice(1, 2)}


def trace_model(model: ir.Model, example: Feed, origin: OnnxOrigin) -> OnnxModelGraph:
    """Canonicalize `model` in place and build its dependency graph from a run on `example`."""
    graph = canonicalize_model(model, example)
    dataflow = graph.dataflow
    traced_values, shapes = _record_example_run(graph, example)
    tracer = DependencyTracer(dataflow, shapes, graph.stored_values)
    tracer.dynamic_inputs = {get_name(value) for value in model.graph.inputs if _has_dynamic_axis(value)}
    for node, dataflow_node in zip(graph.nodes, dataflow.nodes, strict=True):
        tracer.current_operator = f'{node.op_type} "{node.name}"' if node.name else node.op_type
        rule = RULES.get(get_operator_key(node), _reject_operator)
        try:
            rule(tracer, NodeCall(node, graph, traced_values))
        except UnsupportedOperatorError:
            tracer.mark_values_unprunable(dataflow_node.inputs, dataflow_node.outputs)
    _declare_hidden_vectors(tracer, graph)
    count_subgraph_layers(tracer, graph, example)
    _mark_size_determining_layers(tracer, graph)
    tracer.layers.sort(key=lambda layer: dataflow.producer_index[layer.output])
    for layer in tracer.layers:
        layer.is_quantized = not graph.is_float_tensor(layer.weight.tensor)
    structure = build_dependency_graph(tracer, functools.partial(infer_layer_name, graph))
    structure.branches = find_conditional_branches(graph, structure.layers)
    return OnnxModelGraph(graph=graph, structure=structure, traced_values=traced_values, origin=origin)


def _record_example_run(graph: FlatGraph, example: Feed) -> tuple[Feed, dict[str, tuple[int, ...]]]:
    """Return the values of a run on `example`, with the contents of only the small ones, and every value's shape."""
    dataflow = graph.dataflow
    # ONNX Runtime cannot return 4-bit values, and the output of QuantizeLinear has the shape of its input.
    quantizer_inputs = {
        get_name(node.outputs[0]): get_name(node.inputs[0]) for node in graph.nodes if node.op_type == "QuantizeLinear"
    }
    names = [*dataflow.inputs, *(name for name in dataflow.producer_index if name not in quantizer_inputs)]
    values = PartitionedExecutor(graph).run([example], names, postprocess=_discard_large_contents)[0]
    tensors = {name: graph.get_tensor(name) for name in graph.stored_values}
    values |= {name: tensor.numpy() for name, tensor in tensors.items() if tensor.size <= MAX_EMBEDDED_SIZE}
    shapes = {name: array.shape for name, array in values.items() if isinstance(array, np.ndarray)}
    shapes |= {name: tuple(tensor.shape.numpy()) for name, tensor in tensors.items()}
    shapes |= {name: shapes[source] for name, source in quantizer_inputs.items()}
    return values, shapes


def _has_dynamic_axis(value: ir.Value) -> bool:
    return value.shape is None or any(not isinstance(size, int) or size < 1 for size in value.shape[1:])


def _reject_operator(tracer: DependencyTracer, call: NodeCall) -> None:
    raise UnsupportedOperatorError


def _discard_large_contents(array: Any) -> Any:
    """Replace a large array by a zero-stride array of the same shape and dtype."""
    if isinstance(array, list):
        return list(map(_discard_large_contents, array))
    if isinstance(array, np.ndarray) and array.size > MAX_EMBEDDED_SIZE:
        return np.broadcast_to(np.zeros((), array.dtype), array.shape)
    return array


def _mark_size_determining_layers(tracer: DependencyTracer, graph: FlatGraph) -> None:
    """Mark layers such as a duration predictor unprunable: later activations would change shape, and not compare."""
    dataflow = graph.dataflow
    upstream_indices = set(dataflow.find_required_nodes(layer.input for layer in tracer.layers))
    size_names = [
        get_name(value)
        for index, node in enumerate(graph.nodes)
        if index in upstream_indices
        for value in node.inputs[SIZE_INPUTS.get(node.op_type, slice(0))]
    ]
    shape_outputs = {get_name(node.outputs[0]) for node in graph.nodes if node.op_type in ("Shape", "Size")}
    determining_indices = set(dataflow.find_required_nodes(size_names, shape_outputs))
    for layer in tracer.layers:
        if dataflow.producer_index[layer.output] in determining_indices:
            layer.determines_size = True
            tracer.mark_unprunable(layer.row_units, "determine the length of a later layer's input")


def _declare_hidden_vectors(tracer: DependencyTracer, graph: FlatGraph) -> None:
    """Declare the vectors that scale or shift hidden units as parameters. Input and output scalers are excluded."""
    dataflow = graph.dataflow
    downstream_values = dataflow.find_downstream_values(layer.output for layer in tracer.layers)
    upstream_indices = set(dataflow.find_required_nodes(layer.input for layer in tracer.layers))
    normalized_values: set[str] = set()
    for index, (node, dataflow_node) in enumerate(zip(graph.nodes, dataflow.nodes, strict=True)):
        producer_types = {producer.op_type for name in dataflow_node.inputs if (producer := graph.get_producer(name))}
        follows_norm = not normalized_values.isdisjoint(dataflow_node.inputs)
        continues_norm = follows_norm and node.op_type in ("Mul", "Cast", "Reshape")
        if continues_norm or producer_types & {"Sqrt", "InstanceNormalization"}:
            normalized_values.update(dataflow_node.outputs)
        if "DynamicQuantizeLinear" in producer_types:  # a product of quantization scales
            continue
        is_affine = node.op_type in ("Mul", "Add") and dataflow_node.outputs[0] in downstream_values
        if is_affine and (index in upstream_indices or follows_norm):
            for name in dataflow_node.inputs:
                if _is_float_vector(tracer, graph, name):
                    tracer.declare_parameter(name, "scale" if node.op_type == "Mul" else "shift")


def _is_float_vector(tracer: DependencyTracer, graph: FlatGraph, name: str) -> bool:
    """Return whether `name` is a view of a float or dequantized tensor, with one axis longer than 1."""
    view = tracer.get_view(name)
    if view is None or sum(size > 1 for size in tracer.shapes[name]) != 1:
        return False
    return view.tensor not in graph.stored_values or graph.is_float_tensor(view.tensor)
