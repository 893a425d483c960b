"""Replace a matrix product by two low-rank products."""

import onnx_ir as ir

from nnslim.formats.base import LowRankFactors
from nnslim.formats.onnx.editing import create_tensor, insert_node_before, set_tensor
from nnslim.formats.onnx.graph import FlatGraph, get_name
from nnslim.graph.dependency_graph import Layer


def factorize_layer(graph: FlatGraph, layer: Layer, factors: LowRankFactors) -> None:
    """Insert a MatMul by `factors.basis` before `layer`, and replace the layer's weight by `factors.outer`."""
    model, dataflow = graph.model, graph.dataflow
    node = graph.nodes[dataflow.producer_index[layer.output]]
    dtype = graph.get_tensor(layer.weight.tensor).dtype
    if layer.kind == "embedding":
        _factorize_embedding(graph, layer, factors)
        return
    input_index = next(index for index, value in enumerate(node.inputs) if get_name(value) in dataflow.input_dependent)

    basis = _add_basis(model, factors.name, create_tensor(factors.basis.T, dtype))
    projection = insert_node_before(model, node, "MatMul", [node.inputs[input_index], basis])
    node.replace_input_with(input_index, projection)

    set_tensor(graph.stored_values[layer.weight.tensor], create_tensor(layer.to_stored_layout(factors.outer), dtype))
    weight_operand = get_name(node.inputs[1 - input_index])
    for index in dataflow.find_required_nodes([weight_operand]):  # transposes of the weight
        graph.nodes[index].outputs[0].shape = None


def _factorize_embedding(graph: FlatGraph, layer: Layer, factors: LowRankFactors) -> None:
    """Replace the Gather of `layer` by a Gather from `factors.outer` and a MatMul by `factors.basis`."""
    node = graph.nodes[graph.dataflow.producer_index[layer.output]]
    dtype = graph.get_tensor(layer.weight.tensor).dtype
    set_tensor(graph.stored_values[layer.weight.tensor], create_tensor(factors.outer, dtype))
    coefficients = insert_node_before(graph.model, node, "Gather", node.inputs)
    node.op_type = "MatMul"
    node.attributes.clear()
    node.replace_input_with(0, coefficients)
    node.replace_input_with(1, _add_basis(graph.model, factors.name, create_tensor(factors.basis, dtype)))


def _add_basis(model: ir.Model, name: str, tensor: ir.Tensor) -> ir.Value:
    basis = ir.Value(name=name)
    set_tensor(basis, tensor)
    model.graph.register_initializer(basis)
    if model.ir_version < 4:  # these versions list every initializer as an input
        model.graph.inputs.append(basis)
    return basis
