"""Name-based access to a node's inputs, outputs and attributes, for the operator tables."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from nnslim.formats.onnx.graph import FlatGraph, get_attribute, get_name


def get_operator_key(node: ir.Node) -> str:
    """Return the key of `node` in the operator tables: its type, prefixed by any non-default domain."""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def get_sequence_element_name(sequence: str, index: int) -> str:
    """Return the name under which the rules track element `index` of `sequence`."""
    return f"{sequence}[{index}]"


@dataclass
class NodeCall:
    """A node with its graph and the values of the traced run. Absent inputs and outputs have an empty name."""

    node: ir.Node
    graph: FlatGraph
    traced_values: Mapping[str, np.ndarray]  # only small values have their contents

    @property
    def opset(self) -> int:
        return self.graph.model.opset_imports.get("", 0)

    @property
    def first_input(self) -> str:
        return self[0]

    @property
    def first_output(self) -> str:
        return self.get_output(0)

    @property
    def inputs(self) -> list[str]:
        return [name for value in self.node.inputs if (name := get_name(value))]

    @property
    def outputs(self) -> list[str]:
        return [name for value in self.node.outputs if (name := get_name(value))]

    def __getitem__(self, index: int) -> str:
        """Return the name of input `index`."""
        return get_name(self.node.inputs[index]) if index < len(self.node.inputs) else ""

    def get_output(self, index: int) -> str:
        """Return the name of output `index`."""
        return get_name(self.node.outputs[index]) if index < len(self.node.outputs) else ""

    def get_attribute(self, name: str, default: Any = None) -> Any:
        """Return the value of the attribute `name`, or `default`."""
        return get_attribute(self.node, name, default)

    def get_ints(self, name: str, index: int) -> list[int] | None:
        """Return an argument that is the attribute `name` in older opsets and input `index` in newer ones."""
        if name in self.node.attributes:
            return list(self.get_attribute(name))
        input_name = self[index]
        if not input_name:
            return None
        if input_name in self.traced_values:
            return self.traced_values[input_name].ravel().tolist()
        return self.graph.get_tensor(input_name).numpy().ravel().tolist()

    def get_slices(self) -> dict[int, slice]:
        """Return the slice that a Slice node takes from each axis."""
        starts = self.get_ints("starts", 1) or []
        ends = self.get_ints("ends", 2) or []
        axes = self.get_ints("axes", 3) or range(len(starts))
        steps = self.get_ints("steps", 4) or [1] * len(starts)
        return {axis: slice(*span) for axis, *span in zip(axes, starts, ends, steps, strict=True)}
