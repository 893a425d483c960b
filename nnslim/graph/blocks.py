"""Finds residual blocks: subgraphs that can be removed by replacing their output with their input."""

import functools
import heapq
import itertools
from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np

from nnslim.graph.dataflow import DataflowGraph
from nnslim.graph.dependency_graph import DependencyGraph, Layer
from nnslim.graph.tracer import IDENTITY_OPERATOR

MAX_TAIL_LENGTH = 24  # nodes between a residual sum and the block exit; a decomposed layer norm has about 12


@dataclass(frozen=True)
class ResidualBlock:
    """Replacing the value `exit` with the value `entry` removes `layers` and the parameters in `tensors`."""

    name: str
    entry: str
    exit: str
    layers: tuple[Layer, ...] = field(compare=False, repr=False)
    tensors: tuple[str, ...] = field(compare=False, repr=False)


_block_cache: WeakKeyDictionary[DependencyGraph, list[ResidualBlock]] = WeakKeyDictionary()


def find_residual_blocks(flow: DataflowGraph, graph: DependencyGraph) -> list[ResidualBlock]:
    """Return the innermost residual blocks in execution order. They are not nested, so any subset can be removed."""
    if graph not in _block_cache:
        _block_cache[graph] = list(_BlockFinder(flow, graph).iter_blocks())
    return _block_cache[graph]


class _BlockFinder:
    def __init__(self, flow: DataflowGraph, graph: DependencyGraph) -> None:
        self.flow = flow
        self.graph = graph
        self.layers_by_node: dict[int, list[Layer]] = {}
        for layer in graph.layers:
            self.layers_by_node.setdefault(flow.producer_index[layer.output], []).append(layer)

    def iter_blocks(self) -> Iterator[ResidualBlock]:
        """Yield a block for each residual sum whose branch contains a layer and can be removed."""
        block_exits: set[str] = set()
        name_counts: Counter[str] = Counter()
        for operands, sum_output in self.graph.residual_sums:
            entry = min(operands, key=self._get_producer_index)
            if not self._is_interchangeable(entry, sum_output):
                continue
            block_exit = self._find_exit(entry, sum_output)
            node_indices, dead_values = self._find_dead_code(entry, block_exit, block_exits)
            layers = tuple(layer for index in node_indices for layer in self.layers_by_node.get(index, ()))
            is_removable = dead_values.isdisjoint(self.flow.inputs) and not any(
                layer.determines_size for layer in layers
            )
            if not (layers and is_removable and self._is_residual_branch(entry, operands, node_indices)):
                continue
            name = _derive_block_name(layers)
            name_counts[name] += 1
            block_exits.add(block_exit)
            yield ResidualBlock(
                name=name if name_counts[name] == 1 else f"{name}#{name_counts[name]}",
                entry=entry,
                exit=block_exit,
                layers=layers,
                tensors=tuple(sorted(tensor for tensor in dead_values if tensor in self.graph.parameters)),
            )

    def _get_producer_index(self, name: str) -> int:
        return self.flow.producer_index.get(name, -1)

    def _is_interchangeable(self, first_name: str, second_name: str) -> bool:
        """Return whether the two values have the same shape and the same units on every axis."""
        first_units = self.graph.units.get(first_name, {})
        second_units = self.graph.units.get(second_name, {})
        return (
            first_units.keys() == second_units.keys()
            and all(np.array_equal(first_units[axis], second_units[axis]) for axis in first_units)
            and self.graph.shapes.get(first_name) == self.graph.shapes.get(second_name)
        )

    def _find_exit(self, entry: str, sum_output: str) -> str:
        """Return `sum_output`, or a later normalization or activation output if the same operators produced `entry`."""
        flow = self.flow
        operators = self.graph.operators
        source = entry
        while operators.get(source) == IDENTITY_OPERATOR:
            source = flow.nodes[flow.producer_index[source]].inputs[0]
        entry_chains = self._list_preceding_operators(entry), self._list_preceding_operators(source)
        block_exit = sum_output
        remaining_uses = Counter({sum_output: flow.use_counts[sum_output]})
        tail_operators: list[str] = []
        sum_index = flow.producer_index[sum_output]
        for node in flow.nodes[sum_index + 1 : sum_index + 8 * MAX_TAIL_LENGTH]:
            if remaining_uses.keys().isdisjoint(node.inputs):
                continue
            activations = [name for name in node.inputs if name in flow.input_dependent]
            output = node.outputs[0]
            extends_tail = output in operators and all(name in remaining_uses for name in activations)
            if not extends_tail or len(tail_operators) == MAX_TAIL_LENGTH:
                break
            remaining_uses.subtract(activations)
            tail_operators.append(operators[output])
            matches_entry = any(
                sorted(tail_operators) == sorted(chain[: len(tail_operators)]) for chain in entry_chains
            )
            if matches_entry and not remaining_uses.total() and self._is_interchangeable(entry, output):
                block_exit = output
            remaining_uses[output] = flow.use_counts[output]
        return block_exit

    def _list_preceding_operators(self, name: str) -> list[str]:
        """Return the operators between the last residual sum or layer and the value `name`, in reverse order."""
        flow = self.flow
        operators: list[str] = []
        pending = {name}
        while pending and len(operators) < MAX_TAIL_LENGTH:
            latest = max(pending, key=self._get_producer_index)
            pending.remove(latest)
            if latest not in self.graph.operators or latest in self._sum_outputs:
                break
            operators.append(self.graph.operators[latest])
            producer = flow.nodes[flow.producer_index[latest]]
            pending.update(operand for operand in producer.inputs if operand in flow.input_dependent)
        return operators

    @functools.cached_property
    def _sum_outputs(self) -> set[str]:
        return {sum_output for _, sum_output in self.graph.residual_sums}

    def _find_dead_code(self, entry: str, block_exit: str, other_exits: Container[str]) -> tuple[list[int], set[str]]:
        """Return the node indices and values that become unused when `entry` replaces `block_exit`.

        Both are empty if one of `other_exits` would become unused, that is, if the blocks are nested.
        """
        flow = self.flow
        node_indices: list[int] = []
        dead_values = {block_exit}
        removed_uses: Counter[str] = Counter()
        pending = [-flow.producer_index[block_exit]]  # negated, for a max-heap
        while pending:
            index = -heapq.heappop(pending)
            node = flow.nodes[index]
            has_live_output = any(flow.use_counts[name] and name not in dead_values for name in node.outputs)
            if index in node_indices[-1:] or has_live_output:
                continue
            node_indices.append(index)
            removed_uses.update(node.inputs)
            for name in dict.fromkeys(node.inputs):
                if name != entry and removed_uses[name] == flow.use_counts[name]:
                    if name in other_exits:
                        return [], set()
                    dead_values.add(name)
                    if name in flow.producer_index:
                        heapq.heappush(pending, -flow.producer_index[name])
        return node_indices[::-1], dead_values

    def _is_residual_branch(self, entry: str, operands: tuple[str, str], node_indices: list[int]) -> bool:
        """Return whether `entry` reaches one of `operands` through a layer.

        Every node on such a path whose output the block reads must be in `node_indices`.
        """
        block_nodes = set(node_indices)
        block_inputs = {name for index in node_indices for name in self.flow.nodes[index].inputs}
        reachable = {entry}
        reachable_through_layer: set[str] = set()
        for index in range(self._get_producer_index(entry) + 1, node_indices[-1] + 1):
            node = self.flow.nodes[index]
            if reachable.isdisjoint(node.inputs):
                continue
            reachable.update(node.outputs)
            if index in self.layers_by_node or not reachable_through_layer.isdisjoint(node.inputs):
                reachable_through_layer.update(node.outputs)
                if index not in block_nodes and not block_inputs.isdisjoint(node.outputs):
                    return False
        return not reachable_through_layer.isdisjoint(operands)


def _derive_block_name(layers: tuple[Layer, ...]) -> str:
    """Return the common dotted prefix of the names of `layers`, or "first..last" if there is none."""
    names = list(dict.fromkeys(layer.name for layer in layers))
    levels = zip(*(name.split(".") for name in names), strict=False)
    common_levels = itertools.takewhile(lambda components: len(set(components)) == 1, levels)
    return ".".join(components[0] for components in common_levels) or f"{names[0]}..{names[-1]}"
