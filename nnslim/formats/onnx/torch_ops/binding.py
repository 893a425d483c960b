"""Bind a node's attributes to its torch function in the operator registry, or reject the node."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import onnx_ir as ir

from nnslim.formats.onnx.graph import FlatGraph, get_name
from nnslim.formats.onnx.rules.call import get_operator_key
from nnslim.formats.onnx.torch_ops.registry import LITERAL_PARAMETERS, OPERATORS, SUPPORTED_VALUES
from nnslim.formats.onnx.torch_ops.shapes import DTYPES, to_torch

# These affect only precision, or apply only to unsupported dtypes.
IGNORED_ATTRIBUTES = {"stash_type", "saturate", "round_mode", "precision", "softmax_precision", "seed"}


class UnsupportedNodeError(Exception):
    """The registry cannot compute a node. The message names the operator and, if known, the unsupported feature."""


class BoundOperator(NamedTuple):
    """A torch function with a node's attributes bound, and the inputs to call it with."""

    function: Callable[..., Any]
    inputs: list[str]  # an empty name marks an omitted input
    literal_indices: set[int]  # the inputs to pass as Python numbers


def bind_operator(node: ir.Node, graph: FlatGraph, training: bool) -> BoundOperator:
    """Return the torch function for `node`, or raise UnsupportedNodeError. `training` selects training mode."""
    key = get_operator_key(node)
    if key not in OPERATORS:
        raise UnsupportedNodeError(key)
    function = OPERATORS[key]
    inputs = [get_name(value) for value in node.inputs]
    for name, value in zip(inputs, node.inputs, strict=True):
        declared_dtype = value.dtype if value is not None else None
        dtype = graph.get_tensor(name).dtype if name in graph.stored_values else declared_dtype
        lacks_kernels = dtype == ir.DataType.UINT16 and key not in ("QuantizeLinear", "DequantizeLinear")
        if dtype is not None and (dtype not in DTYPES or lacks_kernels):
            raise UnsupportedNodeError(f"{key} on {dtype.name.lower()}")
    # torch's built-in functions have no inspectable signature, and accept no attributes here.
    parameters = inspect.signature(function).parameters if inspect.isfunction(function) else {}
    attributes = {
        name: _convert_attribute(attribute.value)
        for name, attribute in node.attributes.items()
        if name not in IGNORED_ATTRIBUTES
    }
    context = {
        "opset": graph.model.opset_imports.get("", 0),
        "training": training,
        "inputs": max((index + 1 for index, name in enumerate(inputs) if name), default=0),
        "outputs": max(index + 1 for index, value in enumerate(node.outputs) if get_name(value)),
    }
    for name, value in attributes.items():
        if name not in parameters:
            raise UnsupportedNodeError(f"{key} with {name}={value}")
    for name, supported_values in SUPPORTED_VALUES.get(key, {}).items():
        if (actual := (attributes | context).get(name)) is not None and actual not in supported_values:
            raise UnsupportedNodeError(f"{key} with {name}={actual}")
    attributes |= {name: value for name, value in context.items() if name in parameters}
    while inputs and not inputs[-1]:
        inputs.pop()
    literal_indices = {index for index, name in enumerate(parameters) if name in LITERAL_PARAMETERS}
    if attributes:
        function = functools.partial(function, **attributes)
    return BoundOperator(function, inputs, literal_indices)


def _convert_attribute(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return list(value)
    return to_torch(value.numpy()) if hasattr(value, "numpy") else value
