"""The ONNX implementation of the ModelGraph protocol."""

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from nnslim.errors import NnslimError
from nnslim.formats.base import (
    MAX_CACHED_BYTES,
    DeferredTensor,
    DifferentiableFunction,
    LowRankFactors,
    offload_to_disk,
)
from nnslim.formats.inputs import Feed
from nnslim.formats.onnx.batch_norm_folding import fold_batch_norms
from nnslim.formats.onnx.editing import create_tensor, redirect_value, remove_dead_code, set_tensor
from nnslim.formats.onnx.executor import PartitionedExecutor
from nnslim.formats.onnx.factorization import factorize_layer
from nnslim.formats.onnx.graph import FlatGraph, get_name, is_random_node
from nnslim.formats.onnx.requantize import match_weight_only_pattern, requantize_weight
from nnslim.formats.onnx.shape_literals import update_shape_literals
from nnslim.formats.onnx.writer import find_checker_error, save_model
from nnslim.graph.blocks import ResidualBlock
from nnslim.graph.dependency_graph import DependencyGraph, Layer
from nnslim.graph.masks import PruningMask


@dataclass(frozen=True)
class OnnxOrigin:
    """The file that a graph was read from, whether that file has external data, and the device to run on."""

    path: Path
    external_data: bool
    device: str = "cpu"


class OnnxModelGraph:
    """A traced ONNX model. `traced_values` holds the values of the example run, with contents for the small ones."""

    def __init__(self, graph: FlatGraph, structure: DependencyGraph, traced_values: Feed, origin: OnnxOrigin) -> None:
        self.structure = structure
        self._traced_values = traced_values
        self._origin = origin
        self.written_names: list[str] = []
        self._set_graph(graph)
        is_quantized = any("Quantize" in node.op_type or match_weight_only_pattern(node) for node in graph.nodes)
        self.tolerance = 3e-2 if is_quantized else 1e-3

    def _set_graph(self, graph: FlatGraph) -> None:
        self.graph = graph
        self.flow = graph.dataflow
        self._executor = PartitionedExecutor(graph, self._origin.device)

    def read_tensor(self, name: str) -> np.ndarray:
        if name in self.graph.stored_values:
            return self._executor.read_tensor(name)
        return self._executor.compute_constant(name)

    def write_tensor(self, name: str, array: np.ndarray) -> None:
        """Replace a stored tensor, or requantize the integer weight that `name` is dequantized from."""
        self.written_names.append(name)
        if name in self.graph.stored_values:
            dtype = self.graph.get_tensor(name).dtype
            stored_array = offload_to_disk(create_tensor(array, dtype).numpy())
            set_tensor(self.graph.stored_values[name], ir.Tensor(stored_array, dtype))
            self._executor.clear_sessions()
        else:
            requantize_weight(self.graph.model, self.graph.nodes[self.flow.producer_index[name]], array)
            self._set_graph(FlatGraph(self.graph.model, self.graph.inlined_branches))
            self.written_names += self.graph.stored_values  # includes the integer weight and its scales

    def run(self, feeds: Sequence[Feed], output_names: Sequence[str]) -> list[Feed]:
        return self._executor.run(feeds, output_names)

    def replace_tensors(self, tensors: Mapping[str, DeferredTensor]) -> "OnnxModelGraph":
        copy = self._wrap_graph(self._clone_graph())
        for name, compute in tensors.items():
            if name in self.graph.stored_values:
                self._set_lazy_tensor(
                    copy.graph, name, compute=compute, shape=self.graph.get_tensor(name).shape.numpy()
                )
            else:
                copy.write_tensor(name, compute())
        return copy

    def prune_units(self, mask: PruningMask) -> "OnnxModelGraph":
        graph = self._clone_graph()
        update_shape_literals(graph, self._traced_values, mask)
        for name in graph.stored_values:
            if mask.get_axis_masks(name):
                compute = functools.partial(self._slice_tensor, name, mask)
                self._set_lazy_tensor(graph, name, compute=compute, shape=mask.get_pruned_shape(name))
        remove_dead_code(graph.model)
        return self._wrap_graph(FlatGraph(graph.model, graph.inlined_branches))

    def factorize_layers(self, factors: Mapping[Layer, LowRankFactors]) -> "OnnxModelGraph":
        graph = self._clone_graph()
        for layer, layer_factors in factors.items():
            factorize_layer(graph, layer, layer_factors)
        return self._wrap_graph(FlatGraph(graph.model, graph.inlined_branches))

    def bypass_blocks(self, blocks: Sequence[ResidualBlock]) -> "OnnxModelGraph":
        graph = self._clone_graph()
        values = {get_name(value): value for node in graph.nodes for value in (*node.inputs, *node.outputs) if value}
        for block in blocks:
            values[block.exit] = redirect_value(graph.model, values[block.exit], values[block.entry])
        remove_dead_code(graph.model)
        return self._wrap_graph(FlatGraph(graph.model, graph.inlined_branches))

    def _slice_tensor(self, name: str, mask: PruningMask) -> np.ndarray:
        return mask.slice_array(name, self.graph.get_tensor(name).numpy())

    def _set_lazy_tensor(self, graph: FlatGraph, name: str, compute: DeferredTensor, shape: Sequence[int]) -> None:
        dtype = self.graph.get_tensor(name).dtype
        lazy_tensor = ir.LazyTensor(
            lambda: create_tensor(compute(), dtype), dtype, ir.Shape(shape), cache=self._fits_cache
        )
        set_tensor(graph.stored_values[name], lazy_tensor)

    @functools.cached_property
    def _fits_cache(self) -> bool:
        return sum(self.graph.get_tensor(name).nbytes for name in self.graph.stored_values) <= MAX_CACHED_BYTES

    def _clone_graph(self) -> FlatGraph:
        return FlatGraph(self.graph.model.clone(), self.graph.inlined_branches)

    def _wrap_graph(self, graph: FlatGraph) -> "OnnxModelGraph":
        return OnnxModelGraph(
            graph=graph, structure=self.structure, traced_values=self._traced_values, origin=self._origin
        )

    def to_differentiable(
        self, outputs: Sequence[str], device: str, training: bool, *, provided_names: Collection[str] = ()
    ) -> DifferentiableFunction:
        from nnslim.formats.onnx.differentiable import DifferentiableGraph

        return DifferentiableGraph(
            self.graph,
            parameters=self.structure.parameters.keys(),
            outputs=outputs,
            device=device,
            training=training,
            provided_names=provided_names,
        )

    def find_random_values(self) -> set[str]:
        node_pairs = zip(self.graph.nodes, self.flow.nodes, strict=True)
        return {name for node, dataflow_node in node_pairs if is_random_node(node) for name in dataflow_node.outputs}

    def is_frozen(self, name: str) -> bool:
        return name in self.graph.stored_values and not self.graph.is_float_tensor(name)

    def get_unsupported_reason(self, suffix: str, example: Feed) -> str | None:
        return None

    def save(self, path: Path) -> int:
        """Write the model to `path`, and return the number of parameters that batch norm folding removed."""
        model = self.graph.model.clone()
        remove_dead_code(model)
        removed_count = fold_batch_norms(model)
        save_model(model, path, self._origin.external_data)
        if (checker_error := find_checker_error(path)) and not find_checker_error(self._origin.path):
            raise NnslimError(
                f"The pruned model fails onnx.checker ({checker_error}), so it was not written. Prune other layers."
            )
        return removed_count
