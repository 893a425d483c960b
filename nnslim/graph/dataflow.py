"""The dataflow graph of a model: the values that each node reads and writes, without operator semantics."""

from collections import Counter
from collections.abc import Container, Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class DataflowNode:
    """The names of the input and output values of one operator call."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class DataflowGraph:
    """Nodes in topological order, with the producer, last use and use count of each value."""

    def __init__(self, nodes: list[DataflowNode], inputs: Iterable[str], outputs: Iterable[str]) -> None:
        self.nodes = nodes
        self.inputs = list(inputs)
        self.outputs = list(outputs)
        self.producer_index = {name: index for index, node in enumerate(nodes) for name in node.outputs}
        self.last_use_index = {name: index for index, node in enumerate(nodes) for name in node.inputs}
        self.last_use_index |= dict.fromkeys(self.outputs, len(nodes))
        self.use_counts = Counter([name for node in nodes for name in node.inputs] + self.outputs)
        self.input_dependent = self.find_downstream_values(self.inputs)

    def find_downstream_values(self, source_names: Iterable[str]) -> set[str]:
        """Return `source_names` and the name of every value that depends on one of them."""
        reachable = set(source_names)
        for node in self.nodes:
            if not reachable.isdisjoint(node.inputs):
                reachable.update(node.outputs)
        return reachable

    def find_required_nodes(self, output_names: Iterable[str], available_names: Container[str] = ()) -> list[int]:
        """Return the sorted indices of the nodes that compute `output_names` from `available_names`."""
        required: set[int] = set()
        pending = list(output_names)
        while pending:
            name = pending.pop()
            if name in available_names:
                continue
            index = self.producer_index.get(name)
            if index is not None and index not in required:
                required.add(index)
                pending += self.nodes[index].inputs
        return sorted(required)
