"""Basic edits that keep an ONNX model valid."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from nnslim.formats.onnx.graph import get_constant_tensor, get_name, iter_subgraphs

CONTRIB_DOMAIN = "com.microsoft"


def set_tensor(value: ir.Value, tensor: ir.TensorProtocol) -> None:
    """Store `tensor` in `value`, which is an initializer or the output of a Constant node."""
    tensor.name = value.name
    if (node := value.producer()) is not None:
        node.attributes.clear()
        node.attributes["value"] = ir.AttrTensor("value", tensor)
    value.const_value = None if node is not None else tensor
    value.shape = ir.Shape(tensor.shape.numpy())
    value.type = ir.TensorType(tensor.dtype)


def create_tensor(array: np.ndarray, dtype: ir.DataType) -> ir.Tensor:
    """Return `array` as a contiguous tensor of type `dtype`."""
    return ir.Tensor(np.asarray(array, dtype.numpy(), order="C"), dtype)


def create_unique_name(model: ir.Model, prefix: str) -> str:
    """Return an unused value name that starts with `prefix`. The same edits always produce the same names."""
    if "names" not in model.meta:
        graphs = list(model.graphs())
        model.meta["names"] = {name for graph in graphs for name in graph.initializers} | {
            value.name for graph in graphs for node in graph for value in node.outputs
        }
    used_names = model.meta["names"]
    name = next(name for suffix in itertools.count(1) if (name := f"{prefix}__{suffix}") not in used_names)
    used_names.add(name)
    return name


def add_initializer(model: ir.Model, prefix: str, array: np.ndarray) -> ir.Value:
    """Add `array` to the main graph, under a unique name that starts with `prefix`."""
    value = ir.Value(name=create_unique_name(model, prefix))
    set_tensor(value, ir.tensor(array))
    model.graph.register_initializer(value)
    if model.ir_version < 4:  # these versions list every initializer as an input
        model.graph.inputs.append(value)
    return value


def set_constant_input(model: ir.Model, node: ir.Node, index: int, array: np.ndarray) -> None:
    """Set input `index` of `node` to `array`, without affecting other consumers of the old value."""
    if index >= len(node.inputs):
        node.resize_inputs(index + 1)
    old_value = node.inputs[index]
    is_unshared = old_value is not None and len(old_value.uses()) == 1 and not old_value.is_graph_output()
    if old_value is not None and get_constant_tensor(old_value) is not None and is_unshared:
        set_tensor(old_value, ir.tensor(array))
    else:
        prefix = f"{get_name(old_value)}_{get_name(node.outputs[0])}"
        node.replace_input_with(index, add_initializer(model, prefix, array))


def insert_node_before(
    model: ir.Model, node: ir.Node, op_type: str, inputs: Sequence[ir.Value | None], **attributes: Any
) -> ir.Value:
    """Insert a single-output `op_type` node before `node`, and return its output."""
    name = create_unique_name(model, f"{get_name(node.outputs[0])}_{op_type}")
    new_node = ir.node(op_type, inputs, attributes, outputs=[ir.Value(name=name)], name=name)
    node.prepend(new_node)
    return new_node.outputs[0]


def redirect_value(model: ir.Model, value: ir.Value, source: ir.Value) -> ir.Value:
    """Give the name and consumers of the computed `value` to an Identity of `source`, and return its output."""
    node = value.producer()
    assert node is not None
    replacement = ir.Value()
    replace_value(model, value, replacement)
    node.append(ir.node("Identity", [source], outputs=[replacement], name=value.name))
    return replacement


def replace_value(model: ir.Model, value: ir.Value, replacement: ir.Value) -> None:
    """Give the name, type and consumers of the computed `value` to `replacement`."""
    name = value.name
    value.name = create_unique_name(model, get_name(value))
    replacement.name, replacement.shape, replacement.type = name, value.shape, value.type
    value.replace_all_uses_with(replacement, replace_graph_outputs=True)


def set_contrib_domain(model: ir.Model, node: ir.Node | None) -> None:
    """Make `node` one of ONNX Runtime's own operators, and import their opset."""
    assert node is not None
    node.domain = CONTRIB_DOMAIN
    model.opset_imports.setdefault(CONTRIB_DOMAIN, 1)


def find_sole_consumer(value: ir.Value, op_type: str) -> ir.Node | None:
    """Return the only node that reads `value`, if it is an `op_type` node in the same graph."""
    consumers = value.consumers()
    if len(consumers) != 1 or value.is_graph_output():
        return None
    consumer = consumers[0]
    return consumer if consumer.op_type == op_type and consumer.graph is value.graph else None


def remove_dead_code(model: ir.Model) -> None:
    """Remove unused nodes and initializers. Graph inputs and the optional outputs of used nodes are kept."""

    def is_unused(values: Iterable[ir.Value]) -> bool:
        return not any(value.uses() or value.is_graph_output() for value in values)

    def remove_from_graph(graph: ir.Graph) -> None:
        for node in reversed(graph):
            if is_unused(node.outputs):
                graph.remove(node, safe=True)
            else:
                for _, subgraph in iter_subgraphs(node):
                    remove_from_graph(subgraph)
        for name, value in list(graph.initializers.items()):
            if is_unused([value]) and (model.ir_version < 4 or not value.is_graph_input()):
                if value.is_graph_input():
                    graph.inputs.remove(value)
                del graph.initializers[name]

    remove_from_graph(model.graph)
