"""An ONNX model as a flat, topologically sorted list of nodes, with If branches inlined before their If."""

from collections.abc import Iterator, Set
from typing import Any

import onnx_ir as ir

from nnslim.graph.dataflow import DataflowGraph, DataflowNode

RANDOM_OPERATOR_PREFIXES = ("Random", "Multinomial", "Bernoulli")
BranchKey = tuple[str, str]  # the name of an If's first output, and the name of the branch attribute


def get_name(value: ir.Value | None) -> str:
    """Return the name of `value`, or an empty string if it is absent or unnamed."""
    return (value.name or "") if value is not None else ""


def get_attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    """Return the value of the attribute `name`, or `default`."""
    return node.attributes[name].value if name in node.attributes else default


def get_branch_key(node: ir.Node, branch: str) -> BranchKey:
    """Return a key for the subgraph attribute `branch` of `node` that stays valid in a cloned model."""
    return get_name(node.outputs[0]), branch


def iter_subgraphs(node: ir.Node) -> Iterator[tuple[str, ir.Graph]]:
    """Yield the attribute name and graph of each direct subgraph of `node`."""
    for name, attribute in node.attributes.items():
        if attribute.type == ir.AttributeType.GRAPH:
            yield name, attribute.value


def get_constant_tensor(value: ir.Value) -> ir.TensorProtocol | None:
    """Return the tensor of an initializer or of a Constant node's output, and otherwise None."""
    producer = value.producer()
    if producer is not None and producer.op_type != "Constant":
        return None
    return ir.convenience.get_const_tensor(value)


def iter_stored_values(graph: ir.Graph) -> Iterator[ir.Value]:
    """Yield the initializers and Constant outputs of `graph`, excluding its subgraphs."""
    yield from graph.initializers.values()
    yield from (node.outputs[0] for node in graph if node.op_type == "Constant")


def is_random_node(node: ir.Node) -> bool:
    """Return whether `node`, or any node nested in it, draws random numbers."""
    inner_nodes = (inner_node for _, body in iter_subgraphs(node) for inner_node in body)
    return node.op_type.startswith(RANDOM_OPERATOR_PREFIXES) or any(map(is_random_node, inner_nodes))


def get_stored_tensors(model: ir.Model) -> dict[ir.Value, ir.TensorProtocol]:
    """Return the tensor of each initializer and Constant node in `model`, including its subgraphs."""
    values = (value for graph in model.graphs() for value in iter_stored_values(graph))
    return {value: tensor for value in values if (tensor := get_constant_tensor(value)) is not None}


def get_captured_names(graph: ir.Graph) -> list[str]:
    """Return the names of the outer-scope values that the subgraph `graph` reads."""
    inner_graphs = {graph, *graph.subgraphs()}
    used_values = [value for node in graph.all_nodes() for value in node.inputs] + list(graph.outputs)
    return [get_name(value) for value in used_values if value is not None and value.graph not in inner_graphs]


class FlatGraph:
    """The non-constant nodes of `model`, with the same indices in `nodes` and `dataflow.nodes`.

    The nodes of `inlined_branches` are listed too; all other subgraphs stay nested in their node.
    """

    def __init__(self, model: ir.Model, inlined_branches: Set[BranchKey] = frozenset()) -> None:
        self.model = model
        self.inlined_branches = inlined_branches
        self.nodes: list[ir.Node] = []
        self.stored_values = {get_name(value): value for graph in model.graphs() for value in iter_stored_values(graph)}
        self._dataflow_nodes: list[DataflowNode] = []
        self._add_nodes(model.graph)
        inputs = [get_name(value) for value in model.graph.inputs if get_name(value) not in self.stored_values]
        self.dataflow = DataflowGraph(self._dataflow_nodes, inputs, map(get_name, model.graph.outputs))

    def _add_nodes(self, graph: ir.Graph) -> None:
        for node in graph:
            if node.outputs and get_name(node.outputs[0]) in self.stored_values:
                continue
            inputs = [get_name(value) for value in node.inputs]
            for name, subgraph in iter_subgraphs(node):
                if get_branch_key(node, name) in self.inlined_branches:
                    self._add_nodes(subgraph)
                    inputs += map(get_name, subgraph.outputs)
                else:
                    inputs += get_captured_names(subgraph)
            self.nodes.append(node)
            outputs = map(get_name, node.outputs)
            self._dataflow_nodes.append(DataflowNode(tuple(filter(None, inputs)), tuple(filter(None, outputs))))

    def get_tensor(self, name: str) -> ir.TensorProtocol:
        """Return the tensor of the stored value `name`."""
        tensor = get_constant_tensor(self.stored_values[name])
        assert tensor is not None
        return tensor

    def is_float_tensor(self, name: str) -> bool:
        """Return whether `name` is a stored tensor with a floating-point dtype."""
        return name in self.stored_values and self.get_tensor(name).dtype.is_floating_point()

    def get_producer(self, name: str) -> ir.Node | None:
        """Return the node that computes `name`, or None for an input or a stored tensor."""
        return self.nodes[self.dataflow.producer_index[name]] if name in self.dataflow.producer_index else None

    def get_nested_branches(self) -> list[BranchKey]:
        """Return the branches of the If nodes in `nodes` that are not inlined."""
        keys = [
            get_branch_key(node, name)
            for node in self.nodes
            if node.op_type == "If"
            for name, _ in iter_subgraphs(node)
        ]
        return [key for key in keys if key not in self.inlined_branches]
