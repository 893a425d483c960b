"""Read an ONNX file into onnx-ir, and detect corruption that would otherwise cause obscure errors later."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from nnslim.formats.onnx.editing import set_tensor
from nnslim.formats.onnx.graph import get_stored_tensors
from nnslim.utils.limits import check_tensor_size

# onnx-ir has no map type, so the type of a ZipMap output is kept under this metadata key until the model is saved.
MAP_TYPE_METADATA_KEY = "nnslim.type"
MIN_UNPACKED_BYTES = 1 << 20  # larger tensors become arrays once, because protobuf copies them on every read
MAX_SHAPE_ENTRIES = 64  # a larger tensor is not a shape, so shape inference does not need its values


def read_model(path: Path) -> ir.Model:
    """Read the model at `path` without its external data. An invalid file raises DecodeError or a library error."""
    proto = onnx.load(path, format="protobuf", load_external_data=False)
    if not proto.graph.output or not proto.opset_import:
        raise DecodeError("it has no outputs or no opset")
    _check_sizes(proto, path)
    _normalize_proto(proto)
    model = deserialize_model(proto)
    ir.external_data.set_base_dir(model.graph, path.parent)
    model.graph.sort()  # ONNX Runtime accepts nodes in any order
    for value in (*model.graph.outputs, *(value for node in model.graph.all_nodes() for value in node.inputs)):
        if value is not None and not (value.producer() or value.is_graph_input() or value.is_initializer()):
            raise DecodeError(f'no node produces "{value.name}"')
    for value, tensor in get_stored_tensors(model).items():
        if min(tensor.shape.numpy(), default=0) < 0:
            raise DecodeError(f'"{tensor.name}" has a negative dimension')
        if not isinstance(tensor, ir.ExternalTensor):
            array = tensor.numpy()  # raises if the byte count does not match the shape and dtype
            if array.nbytes >= MIN_UNPACKED_BYTES and tensor.dtype.is_floating_point() and tensor.dtype.bitwidth >= 16:
                set_tensor(value, ir.Tensor(array, tensor.dtype, name=tensor.name))
    return model


def _normalize_proto(proto: onnx.ModelProto) -> None:
    """Densify sparse tensors and rename the domain ai.onnx to the empty string, as onnx-ir requires."""
    for container in (proto, *proto.functions):
        versions = {
            ("" if opset.domain == "ai.onnx" else opset.domain): opset.version for opset in container.opset_import
        }
        container.ClearField("opset_import")
        container.opset_import.extend(helper.make_opsetid(*pair) for pair in versions.items())
    for graph in _iter_graphs([proto.graph, *proto.functions]):
        if isinstance(graph, onnx.GraphProto):
            graph.initializer.extend(map(_densify_tensor, graph.sparse_initializer))
            graph.ClearField("sparse_initializer")
        for node in graph.node:
            node.domain = "" if node.domain == "ai.onnx" else node.domain
            for attribute in (attribute for attribute in node.attribute if attribute.name == "sparse_value"):
                attribute.CopyFrom(helper.make_attribute("value", _densify_tensor(attribute.sparse_tensor)))


def _iter_graphs(graphs: Iterable[Any]) -> Iterator[Any]:
    for graph in graphs:
        yield graph
        yield from _iter_graphs(
            attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g")
        )


def _densify_tensor(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    if any(map(onnx.external_data_helper.uses_external_data, (sparse.values, sparse.indices))):
        raise DecodeError(f'the sparse tensor "{sparse.values.name}" has external data')
    values = numpy_helper.to_array(sparse.values)
    indices = numpy_helper.to_array(sparse.indices)
    dense = np.zeros(sparse.dims, values.dtype)
    if indices.ndim == 1:
        indices = np.transpose(np.unravel_index(indices, dense.shape))
    dense.flat[np.ravel_multi_index(indices.T, dense.shape)] = values
    return numpy_helper.from_array(dense, sparse.values.name)


def deserialize_model(proto: onnx.ModelProto) -> ir.Model:
    """Convert `proto` to onnx-ir. Map types are moved, in place, to the metadata of their values."""
    for info in (*proto.graph.output, *proto.graph.value_info):
        if info.type.sequence_type.elem_type.HasField("map_type"):
            info.metadata_props.add(key=MAP_TYPE_METADATA_KEY, value=info.type.SerializeToString().hex())
            info.ClearField("type")
    return ir.serde.deserialize_model(proto)


def _check_sizes(proto: onnx.ModelProto, path: Path) -> None:
    """Reject a small file that would allocate huge tensors through an input shape or an operator such as Expand."""
    graph = proto.graph
    large_tensors = [tensor for tensor in graph.initializer if math.prod(tensor.dims) > MAX_SHAPE_ENTRIES]
    skeleton = helper.make_graph(
        graph.node,
        "outline",
        [
            *graph.input,
            *(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims) for tensor in large_tensors),
        ],
        [],
        [tensor for tensor in graph.initializer if math.prod(tensor.dims) <= MAX_SHAPE_ENTRIES],
    )
    model = helper.make_model(skeleton, opset_imports=proto.opset_import, ir_version=max(proto.ir_version, 4))
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        skeleton = onnx.shape_inference.infer_shapes(model).graph
    # The size of a stored tensor is validated against its data, so values up to that size are allowed.
    max_stored_size = max((math.prod(tensor.dims) for tensor in large_tensors), default=0)
    for info in (*graph.input, *skeleton.value_info):
        shape = [max(axis.dim_value, 1) for axis in info.type.tensor_type.shape.dim]
        if math.prod(shape) > max_stored_size:
            check_tensor_size(shape, info.name, path)
    for subgraph in _iter_graphs([graph, *proto.functions]):
        constants = [
            attribute.sparse_tensor
            for node in subgraph.node
            for attribute in node.attribute
            if attribute.name == "sparse_value"
        ]
        for sparse in (*getattr(subgraph, "sparse_initializer", ()), *constants):
            check_tensor_size(sparse.dims, sparse.values.name, path)
