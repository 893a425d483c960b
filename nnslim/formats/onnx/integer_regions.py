"""Select the activations that are stored as uint8, so that the runtime stays in integers between static layers."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from nnslim.formats.onnx.editing import find_sole_consumer, insert_node_before, replace_value
from nnslim.formats.onnx.graph import get_attribute, get_constant_tensor

POOLING_OPERATORS = {"AveragePool", "GlobalAveragePool"}
# ONNX Runtime has an integer kernel for each of these, which takes a range for its output.
ARITHMETIC_OPERATORS = {"Add", "Mul", "Concat", "Sigmoid", "LeakyRelu"} | POOLING_OPERATORS
# These only move or select the elements of their first input, so their outputs keep its range.
RANGE_PRESERVING_OPERATORS = {"MaxPool", "Resize", "Split", "Slice", "Reshape", "Flatten", "Transpose"}
RANK_PRESERVING_OPERATORS = ARITHMETIC_OPERATORS | {"Relu", "Clip", "MaxPool", "Resize", "Slice", "Pad"}
HARD_SWISH_LOWER_BOUND = -3.0
SILU_LOWER_BOUND = -8.0  # below this, the magnitude of x * sigmoid(x) is under 0.003


@dataclass
class IntegerRegion:
    """The nodes that compute in integers, and the values that are quantized for them."""

    nodes: list[ir.Node] = field(default_factory=list)
    entries: dict[ir.Value, None] = field(default_factory=dict)  # computed in float, which other consumers still read
    results: dict[ir.Value, ir.Value] = field(default_factory=dict)  # computed in integers -> the owner of its range

    def get_range_owner(self, value: ir.Value) -> ir.Value:
        """Return the value whose observed range `value` is quantized with."""
        return self.results.get(value, value)

    @property
    def values(self) -> list[ir.Value]:
        return [*self.entries, *self.results]


def find_integer_region(nodes: Sequence[ir.Node], static_layers: Collection[ir.Node]) -> IntegerRegion:
    """Return the region of `static_layers`, which are among the topologically sorted `nodes`.

    Another node joins it if its inputs are quantized anyway, and it leads to a static layer or a pooling. So the
    decoding of a model's outputs, which mixes quantities of different ranges, stays in float.
    """
    region = IntegerRegion()
    layer_inputs = {node.inputs[0] for node in static_layers}
    candidates = _find_candidates(nodes, static_layers)
    for node in nodes:
        operands = get_activation_operands(node)
        if node not in static_layers:
            is_quantized = [value in region.results or value in layer_inputs for value in operands]
            if node not in candidates or not all(is_quantized) or region.results.keys().isdisjoint(operands):
                continue
        region.nodes.append(node)
        region.entries |= dict.fromkeys(value for value in operands if value not in region.results)
        if node.op_type in RANGE_PRESERVING_OPERATORS:
            region.results |= dict.fromkeys(node.outputs, region.results[operands[0]])
        elif node.op_type not in ("MatMul", "Gemm"):  # their integer kernels can output floats
            output = _include_activation(node.outputs[0])
            region.results[output] = output
    return region


def get_activation_operands(node: ir.Node) -> list[ir.Value]:
    """Return the leading inputs of `node` that its integer kernel reads as uint8."""
    operands = node.inputs if node.op_type in ARITHMETIC_OPERATORS else node.inputs[:1]
    return [value for value in operands if value is not None]


def _has_integer_kernel(node: ir.Node) -> bool:
    if node.op_type == "Resize":
        keeps_values = get_attribute(node, "coordinate_transformation_mode") != "tf_crop_and_resize"
        return keeps_values and get_attribute(node, "mode", "nearest") == "nearest"
    if node.op_type in ("MaxPool", "AveragePool") and (len(node.outputs) > 1 or is_dilated(node)):
        return False
    return not node.domain and node.op_type in ARITHMETIC_OPERATORS | RANGE_PRESERVING_OPERATORS


def is_dilated(node: ir.Node) -> bool:
    """Return whether the window of a convolution or pooling `node` has gaps."""
    return any(dilation != 1 for dilation in get_attribute(node, "dilations", ()))


def _find_candidates(nodes: Sequence[ir.Node], static_layers: Collection[ir.Node]) -> set[ir.Node]:
    """Return the nodes with an integer kernel from which only such nodes lead to a static layer or a pooling."""
    candidates: set[ir.Node] = set()
    for node in filter(_has_integer_kernel, reversed(nodes)):
        outputs = node.outputs if node.op_type in RANGE_PRESERVING_OPERATORS else [_include_activation(node.outputs[0])]
        consumers = (consumer for value in outputs for consumer in value.consumers())
        if node.op_type in POOLING_OPERATORS or any(item in candidates or item in static_layers for item in consumers):
            candidates.add(node)
    return candidates


def _include_activation(value: ir.Value) -> ir.Value:
    """Return the output of a ReLU or ReLU6 that follows `value`, or else `value`. Saturation computes these."""
    node = find_sole_consumer(value, "Relu") or find_sole_consumer(value, "Clip")
    if node is None or any(get_constant_tensor(bound) is None for bound in node.inputs[1:] if bound is not None):
        return value
    return node.outputs[0]


def get_lower_bound(value: ir.Value) -> float:
    """Return the number below which the consumers of `value` cannot tell its elements apart."""
    consumers = {node.op_type: node for node in value.consumers()}
    if value.is_graph_output() or len(consumers) != len(value.consumers()):
        return -np.inf
    if consumers.keys() == {"HardSwish"}:
        return HARD_SWISH_LOWER_BOUND
    is_silu = consumers.keys() == {"Sigmoid", "Mul"} and consumers["Sigmoid"].outputs[0] in consumers["Mul"].inputs
    return SILU_LOWER_BOUND if is_silu and len(consumers["Sigmoid"].outputs[0].uses()) == 1 else -np.inf


def convert_means_to_pooling(model: ir.Model) -> None:
    """Write each mean over the height and width of a feature map as GlobalAveragePool, which has an integer kernel."""
    feature_maps: set[ir.Value | None] = set()  # the 4-D float32 values that convolutions compute
    for node in list(model.graph):
        if node.op_type == "Conv":
            weight = get_constant_tensor(node.inputs[1]) if node.inputs[1] else None
            if weight is not None and len(weight.shape) == 4 and weight.dtype == ir.DataType.FLOAT:
                feature_maps.add(node.outputs[0])
        elif node.op_type in RANK_PRESERVING_OPERATORS and feature_maps.issuperset(get_activation_operands(node)):
            feature_maps.add(node.outputs[0])
        if node.op_type != "ReduceMean" or (source := node.inputs[0]) not in feature_maps:
            continue
        tensors = [get_constant_tensor(value) for value in node.inputs[1:] if value is not None]
        axes = get_attribute(node, "axes", tensors[0].numpy() if tensors and tensors[0] is not None else ())
        if sorted(axis % 4 for axis in axes) != [2, 3]:
            continue
        pooled = insert_node_before(model, node, "GlobalAveragePool", [source])
        if not get_attribute(node, "keepdims", 1):
            pooled = insert_node_before(model, node, "Flatten", [pooled])
        replace_value(model, node.outputs[0], pooled)
