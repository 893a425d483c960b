"""Convert the half-precision tensors of an ONNX model to float32, which is what a CPU computes in."""

from collections.abc import Collection
from pathlib import Path

import numpy as np
import onnx_ir as ir

from nnslim.formats.base import ModelHandler
from nnslim.formats.onnx.canonicalize import inline_functions
from nnslim.formats.onnx.graph import get_stored_tensors
from nnslim.formats.onnx.handler import OnnxHandler
from nnslim.formats.onnx.writer import save_model

HALF_PRECISION_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
DTYPE_ATTRIBUTES = ("to", "dtype", "stash_type", "output_datatype")


def save_float32_copy(handler: ModelHandler, path: Path) -> ModelHandler:
    """Return the ONNX `handler` itself if it has no half-precision weights, else a float32 copy written to `path`."""
    assert isinstance(handler, OnnxHandler)
    tensors = get_stored_tensors(handler.model).values()
    if not any(tensor.dtype in HALF_PRECISION_TYPES and len(tensor.shape) > 1 for tensor in tensors):
        return handler
    model = inline_functions(handler.model.clone())
    upcast_to_float32(model, HALF_PRECISION_TYPES)
    save_model(model, path, external_data=len(handler.files) > 1)
    return OnnxHandler(path)


def upcast_to_float32(model: ir.Model, dtypes: Collection[ir.DataType]) -> None:
    """Replace `dtypes` by float32, in place. A float16 input or output keeps its dtype, through a Cast node.

    A bfloat16 input or output becomes float32, since NumPy cannot pass it to ONNX Runtime.
    """
    interface = [value for value in (*model.graph.inputs, *model.graph.outputs) if not value.is_initializer()]
    float16_values = {value for value in interface if value.dtype == ir.DataType.FLOAT16 and value.dtype in dtypes}
    for graph in model.graphs():
        for value in graph.initializers.values():
            if value.const_value is not None and value.const_value.dtype in dtypes:
                value.const_value = _upcast_tensor(value.const_value)
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if _get_attribute_dtype(attribute) not in dtypes:
                    continue
                if attribute.type == ir.AttributeType.TENSOR:
                    node.attributes[name] = ir.AttrTensor(name, _upcast_tensor(attribute.value))
                else:
                    node.attributes[name] = ir.AttrInt64(name, int(ir.DataType.FLOAT))
        for value in (*graph.inputs, *graph.initializers.values(), *(item for node in graph for item in node.outputs)):
            if isinstance(value.type, ir.TensorType) and value.dtype in dtypes:
                value.type = ir.TensorType(ir.DataType.FLOAT)
    _restore_float16_interface(model.graph, float16_values)


def _get_attribute_dtype(attribute: ir.Attr) -> int | None:
    if attribute.type == ir.AttributeType.TENSOR:
        return attribute.value.dtype
    return attribute.value if attribute.type == ir.AttributeType.INT and attribute.name in DTYPE_ATTRIBUTES else None


def _upcast_tensor(tensor: ir.TensorProtocol) -> ir.Tensor:
    return ir.Tensor(tensor.numpy().astype(np.float32), name=tensor.name)


def _restore_float16_interface(graph: ir.Graph, values: Collection[ir.Value]) -> None:
    """Put a Cast node between each of `values`, now float32, and a float16 input or output that takes its name."""
    for value in [value for value in graph.inputs if value in values]:
        cast = ir.node("Cast", [value], {"to": int(ir.DataType.FLOAT)})
        upcast_value = cast.outputs[0]
        upcast_value.name = f"{value.name}.float32"
        upcast_value.type = ir.TensorType(ir.DataType.FLOAT)
        upcast_value.shape = value.shape
        for node, index in list(value.uses()):
            if node is not cast:
                node.replace_input_with(index, upcast_value)
        value.type = ir.TensorType(ir.DataType.FLOAT16)
        graph.insert_before(graph[0], cast)
    for index, value in enumerate(list(graph.outputs)):
        if value in values and not value.is_graph_input():
            output = ir.Value(name=value.name, type=ir.TensorType(ir.DataType.FLOAT16), shape=value.shape)
            value.name = f"{value.name}.float32"
            graph.append(ir.node("Cast", [value], {"to": int(ir.DataType.FLOAT16)}, outputs=[output]))
            graph.outputs[index] = output
