"""Run any part of a graph in ONNX Runtime, in float32.

Weights are fed as inputs, one partition at a time, so a large model is never copied and need not fit in memory.
"""

import functools
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
from onnx import helper, numpy_helper

from nnslim.errors import NnslimError
from nnslim.formats.inputs import Feed
from nnslim.formats.onnx.graph import (
    RANDOM_OPERATOR_PREFIXES,
    FlatGraph,
    get_branch_key,
    get_name,
    is_random_node,
    iter_subgraphs,
)
from nnslim.formats.onnx.runtime import (
    CPU_PROVIDER,
    OnnxRuntime,
    copy_to_device,
    create_session_options,
    open_session,
    resolve_runtime_device,
    to_array,
    translate_runtime_errors,
)

MAX_PARTITION_BYTES = 128 << 20
MAX_OPTIMIZED_PARTITION_BYTES = 64 << 20
MAX_CACHED_SESSIONS = 16
MAX_EMBEDDED_SIZE = 64  # tensors up to this size become initializers, because some operators need constant inputs
HALF_PRECISION_TYPES = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)


def upcast_to_float32(array: np.ndarray) -> np.ndarray:
    """Convert a float16 or bfloat16 array to float32, and return any other value unchanged."""
    is_half = isinstance(array, np.ndarray) and array.dtype.name in ("float16", "bfloat16")
    return array.astype(np.float32) if is_half else array


class PartitionedExecutor:
    """Runs a graph as a series of sessions, each with at most MAX_PARTITION_BYTES of weights where possible.

    Random operators produce the same values on every call, so that a pruned graph can be compared with its original.
    """

    def __init__(self, graph: FlatGraph, device: str = "cpu") -> None:
        self.graph = graph
        self.device = resolve_runtime_device(device)
        self._sessions: OrderedDict[object, ort.InferenceSession] = OrderedDict()

    def read_tensor(self, name: str) -> np.ndarray:
        """Return the stored tensor `name`, with half precision upcast to float32."""
        return upcast_to_float32(self.graph.get_tensor(name).numpy())

    def compute_constant(self, name: str) -> np.ndarray:
        """Return the value `name`, which must not depend on any graph input."""
        return self.run([{}], [name])[0][name]

    def run(
        self,
        feeds: Sequence[Feed],
        output_names: Sequence[str],
        postprocess: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> list[Feed]:
        """Compute `output_names` for each of `feeds`, which may contain intermediate values.

        `postprocess` is applied to each output as soon as no later partition needs it.
        """
        dataflow = self.graph.dataflow
        stored_values = self.graph.stored_values
        states = [{name: upcast_to_float32(array) for name, array in feed.items()} for feed in feeds]
        node_indices = dataflow.find_required_nodes(output_names, feeds[0])
        requested = set(output_names)
        last_use = {name: index for index in node_indices for name in dataflow.nodes[index].inputs}
        for partition in self._partition_nodes(node_indices):
            produced = {name for index in partition for name in dataflow.nodes[index].outputs}
            consumed = sorted({name for index in partition for name in dataflow.nodes[index].inputs} - produced)
            outputs = sorted(name for name in produced if name in requested or last_use.get(name, -1) > partition[-1])
            activation_names = [name for name in consumed if name not in stored_values]
            expired_names = [name for name in (*activation_names, *outputs) if last_use.get(name, -1) <= partition[-1]]
            weights = {name: self.read_tensor(name) for name in consumed if name in stored_values}
            optimize = len(feeds) > 1 and self._should_optimize(partition, weights)
            initializers = {name: array for name, array in weights.items() if optimize or _must_embed(array)}
            fed_weights = {name: array for name, array in weights.items() if name not in initializers}
            with translate_runtime_errors("run the model on these inputs"):
                device_weights = {name: copy_to_device(array, self.device) for name, array in fed_weights.items()}
                for state in states:
                    activations = {name: state[name] for name in activation_names}
                    results = self._get_session(
                        partition,
                        inputs=activations | fed_weights,
                        initializers=initializers,
                        outputs=outputs,
                        optimize=optimize,
                    ).run(outputs, activations | device_weights)
                    state |= {name: result for name, result in zip(outputs, results, strict=True) if name not in state}
                    for name in expired_names:
                        if name not in requested:
                            del state[name]
                        elif postprocess:
                            state[name] = postprocess(state[name])
        for state in states:
            state |= {name: to_array(state[name]) for name in dataflow.outputs if name in requested and name in state}
        return [
            {name: state[name] if name in state else self.read_tensor(name) for name in output_names}
            for state in states
        ]

    def clear_sessions(self) -> None:
        """Discard the cached sessions, which hold copies of stored tensors."""
        self._sessions.clear()

    @functools.cached_property
    def _random_indices(self) -> set[int]:
        return {index for index, node in enumerate(self.graph.nodes) if is_random_node(node)}

    @functools.cached_property
    def _weight_bytes(self) -> list[int]:
        """The float32 size of the stored tensors that each node reads. Writing a tensor does not change its shape."""
        graph = self.graph
        return [
            4 * sum(graph.get_tensor(name).size for name in node.inputs if name in graph.stored_values)
            for node in graph.dataflow.nodes
        ]

    def _partition_nodes(self, node_indices: list[int]) -> Iterator[list[int]]:
        """Split `node_indices` into consecutive partitions. Each random node is a partition by itself."""
        partition: list[int] = []
        partition_bytes = 0
        for index in node_indices:
            node_bytes = self._weight_bytes[index]
            is_full = partition_bytes + node_bytes > MAX_PARTITION_BYTES
            if partition and (is_full or not self._random_indices.isdisjoint([index, partition[-1]])):
                yield partition
                partition = []
                partition_bytes = 0
            partition.append(index)
            partition_bytes += node_bytes
        if partition:
            yield partition

    def _should_optimize(self, partition: list[int], weights: Feed) -> bool:
        """Convolution chains are 1.6 times as fast in the runtime's optimized layout, which copies the weights."""
        op_types = [self.graph.nodes[index].op_type for index in partition]
        if self.device != "cpu" or any("Quantize" in op_type for op_type in op_types):
            return False
        weight_bytes = sum(array.nbytes for array in weights.values())
        return op_types.count("Conv") >= 4 and weight_bytes <= MAX_OPTIMIZED_PARTITION_BYTES

    def _get_session(
        self, partition: list[int], inputs: Feed, initializers: Feed, outputs: list[str], optimize: bool
    ) -> ort.InferenceSession:
        key = (tuple(partition), tuple(inputs), tuple(outputs), optimize)
        if key in self._sessions and partition[0] not in self._random_indices:  # a new session resets the seed
            return self._sessions[key]
        graph = helper.make_graph(
            nodes=[self._serialize_node(self.graph.nodes[index]) for index in partition],
            name="partition",
            inputs=[_create_value_info(name, value) for name, value in inputs.items()],
            outputs=[helper.make_empty_tensor_value_info(name) for name in outputs],
            initializer=[numpy_helper.from_array(array, name) for name, array in initializers.items()],
        )
        _upcast_graph(graph)
        _seed_random_nodes(graph)
        opsets = [helper.make_opsetid(*opset) for opset in self.graph.model.opset_imports.items()]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=max(self.graph.model.ir_version, 4))
        options = create_session_options()
        if not optimize:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena = False  # an arena would stay allocated as long as any array from it
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # spinning threads slow down BLAS
        self._sessions[key] = open_session(model.SerializeToString(), options, device=self.device, exact=True)
        if len(self._sessions) > MAX_CACHED_SESSIONS:
            self._sessions.popitem(last=False)
        return self._sessions[key]

    def _serialize_node(self, node: ir.Node) -> onnx.NodeProto:
        """Serialize `node`. A ZipMap becomes an Identity, and an inlined If branch only forwards its results."""
        inputs = [get_name(value) for value in node.inputs]
        outputs = [get_name(value) for value in node.outputs]
        if node.op_type == "ZipMap":
            return helper.make_node("Identity", inputs, outputs)
        if node.op_type != "If":
            proto = ir.serde.serialize_node(node)
            proto.ClearField("name")  # inlined branches may repeat node names
            return proto
        branches = {}
        for name, branch in iter_subgraphs(node):
            if get_branch_key(node, name) in self.graph.inlined_branches:
                result_names = [f"{output}/{name}" for output in outputs]
                identities = [
                    helper.make_node("Identity", [get_name(value)], [result_name])
                    for value, result_name in zip(branch.outputs, result_names, strict=True)
                ]
                results = [helper.make_empty_tensor_value_info(result_name) for result_name in result_names]
                branches[name] = helper.make_graph(nodes=identities, name=name, inputs=[], outputs=results)
            else:
                branches[name] = ir.serde.serialize_graph(branch)
        return helper.make_node(
            "If", inputs, outputs, then_branch=branches["then_branch"], else_branch=branches["else_branch"]
        )


def _must_embed(array: np.ndarray) -> bool:
    return array.size <= MAX_EMBEDDED_SIZE or array.dtype.kind not in "fiub"


def _create_value_info(name: str, value: np.ndarray | list[np.ndarray]) -> onnx.ValueInfoProto:
    if isinstance(value, list):
        return helper.make_tensor_sequence_value_info(name, helper.np_dtype_to_tensor_dtype(value[0].dtype), None)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), None)


def _seed_random_nodes(graph: onnx.GraphProto) -> None:
    for node in graph.node:
        if node.op_type.startswith(RANDOM_OPERATOR_PREFIXES) and not any(
            attribute.name == "seed" for attribute in node.attribute
        ):
            seed = zlib.crc32(node.output[0].encode()) >> 9  # 23 bits, which a float32 represents exactly
            node.attribute.append(helper.make_attribute("seed", float(seed)))
        for attribute in (attribute for attribute in node.attribute if attribute.HasField("g")):
            _seed_random_nodes(attribute.g)


def _upcast_graph(graph: onnx.GraphProto) -> None:
    """Replace every half-precision type in `graph`, its attributes and its subgraphs by float32."""
    tensors = list(graph.initializer)
    for info in (*graph.input, *graph.output, *graph.value_info):
        if info.type.tensor_type.elem_type in HALF_PRECISION_TYPES:
            info.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.name in ("to", "dtype", "output_dtype") and attribute.i in HALF_PRECISION_TYPES:
            attribute.i = onnx.TensorProto.FLOAT
        elif attribute.HasField("t"):
            tensors.append(attribute.t)
        elif attribute.HasField("g"):
            _upcast_graph(attribute.g)
    for tensor in tensors:
        if tensor.data_type in HALF_PRECISION_TYPES:
            tensor.CopyFrom(numpy_helper.from_array(upcast_to_float32(numpy_helper.to_array(tensor)), tensor.name))


class PartitionedRuntime:
    """Evaluates what a single session cannot: bfloat16, and random operators with repeatable values.

    Benchmarks use `session_runtime`, which is None if ONNX Runtime cannot run the file directly.
    """

    def __init__(self, graph: FlatGraph, device: str, session_runtime: OnnxRuntime | None) -> None:
        self._executor = PartitionedExecutor(graph, device)
        self._session_runtime = session_runtime
        self.provider, self.threads = (
            (session_runtime.provider, session_runtime.threads) if session_runtime else (CPU_PROVIDER, 0)
        )

    def __call__(self, feed: Feed, outputs: Sequence[str]) -> list[np.ndarray]:
        return list(self._executor.run([feed], outputs)[0].values())

    def bind_feed(self, feed: Feed) -> Callable[[], object]:
        if self._session_runtime is None:
            raise NnslimError("ONNX Runtime cannot run bfloat16 on a CPU. Use --device cuda, or export in float32.")
        return self._session_runtime.bind_feed(feed)
