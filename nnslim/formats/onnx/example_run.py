"""The shapes and small values of one run of a graph, for rewrites that static shape inference cannot support."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from nnslim.formats.inputs import Feed
from nnslim.formats.onnx.executor import MAX_EMBEDDED_SIZE, PartitionedExecutor
from nnslim.formats.onnx.graph import FlatGraph, get_constant_tensor, get_name, iter_subgraphs

RESHAPING_OPERATORS = ("Reshape", "Expand", "Unsqueeze", "Squeeze")  # their other inputs only give a shape


@dataclass
class ContentSources:
    """The leaves whose contents, as opposed to their shapes, determine the contents of a value."""

    inputs: list[ir.Value] = field(default_factory=list)
    constants: list[ir.TensorProtocol] = field(default_factory=list)


class ExampleRun:
    """The values of `graph` on `example`. A large array keeps only its shape and dtype."""

    def __init__(self, graph: FlatGraph, example: Feed) -> None:
        self.model = graph.model
        self.example = example
        self.executor = PartitionedExecutor(graph)
        # ONNX Runtime cannot return 4-bit values.
        nodes = [node for node in graph.nodes if node.op_type != "QuantizeLinear"]
        names = [value.name for node in nodes for value in node.outputs if value.name]
        self._arrays = example | self.executor.run([example], names, postprocess=_discard_contents)[0]

    def get_array(self, value: ir.Value) -> np.ndarray:
        """Return the array of `value`. Its contents are valid if it is stored, an input, or small."""
        tensor = get_constant_tensor(value)
        return tensor.numpy() if tensor is not None else self._arrays[get_name(value)]

    def get_shape(self, value: ir.Value | None) -> tuple[int, ...]:
        """Return the shape of `value`; an empty one if it is absent or not a tensor."""
        tensor = get_constant_tensor(value) if value is not None else None
        if tensor is not None:
            return tuple(tensor.shape.numpy())
        return getattr(self._arrays.get(get_name(value)), "shape", ())

    def set_shape(self, value: ir.Value, shape: tuple[int, ...]) -> None:
        """Record the `shape` of a float32 `value` that a rewrite has added."""
        self._arrays[get_name(value)] = np.broadcast_to(np.float32(0), shape)

    def is_float32(self, value: ir.Value | None) -> bool:
        """Return whether the computed `value` is a float32 tensor."""
        return getattr(self._arrays.get(get_name(value)), "dtype", None) == np.float32

    def find_content_sources(self, *values: ir.Value | None) -> ContentSources:
        """Return the leaves that the contents of `values` depend on. A subgraph counts as reading every input."""
        sources = ContentSources()
        pending, visited = list(values), set()
        while pending:
            if (value := pending.pop()) is None or value in visited:
                continue
            visited.add(value)
            if (tensor := get_constant_tensor(value)) is not None:
                sources.constants.append(tensor)
            elif (node := value.producer()) is None:
                sources.inputs.append(value)
            elif any(iter_subgraphs(node)):
                pending += self.model.graph.inputs
            elif node.op_type not in ("Shape", "Size"):
                pending += node.inputs[:1] if node.op_type in RESHAPING_OPERATORS else node.inputs
        return sources


def _discard_contents(array: Any) -> Any:
    if isinstance(array, np.ndarray) and array.size > MAX_EMBEDDED_SIZE:
        return np.broadcast_to(np.zeros((), array.dtype), array.shape)
    return array
