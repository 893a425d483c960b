"""Merge a fused attention with its query, key and value layers into one int8 QAttention node."""

from collections.abc import Container
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from nnslim.formats.onnx.editing import find_sole_consumer, set_contrib_domain
from nnslim.formats.onnx.graph import get_attribute, get_constant_tensor
from nnslim.formats.onnx.quantized_patterns import MIN_INTEGER_KERNEL_SIZE, PatternBuilder, get_operand, read_weight
from nnslim.quantization.gptq import SIGNED_LIMIT

MASK_INDEX = 4


@dataclass(frozen=True)
class _Projection:
    product: ir.Node
    bias: ir.Value | None

    @property
    def shape(self) -> tuple[int, ...]:
        return read_weight(get_operand(self.product, 1)).shape


def pack_attention_layers(builder: PatternBuilder, int8_nodes: Container[ir.Node]) -> set[ir.Node]:
    """Pack each self-attention whose three projections are in `int8_nodes`, and return those projections."""
    packed_nodes: set[ir.Node] = set()
    for node in list(builder.model.graph):
        if node.op_type != "MultiHeadAttention" or len(node.outputs) > 1 or get_attribute(node, "unidirectional"):
            continue
        if not all(node.inputs[:3]) or any(node.inputs[3:MASK_INDEX]) or any(node.inputs[MASK_INDEX + 1 :]):
            continue
        projections = [item for index in range(3) if (item := _match_projection(get_operand(node, index), int8_nodes))]
        if len(projections) < 3 or len({(item.product.inputs[0], item.shape) for item in projections}) > 1:
            continue
        if 3 * np.prod(projections[0].shape) >= MIN_INTEGER_KERNEL_SIZE:
            _replace_attention(builder, node, projections)
            packed_nodes.update(item.product for item in projections)
    return packed_nodes


def _match_projection(value: ir.Value, int8_nodes: Container[ir.Node]) -> _Projection | None:
    node = value.producer()
    if node is None or not find_sole_consumer(value, "MultiHeadAttention"):
        return None
    if node.op_type == "MatMul":
        return _Projection(node, None) if node in int8_nodes else None
    if node.op_type != "Add":
        return None
    for index in range(2):
        product, bias = get_operand(node, index), get_operand(node, 1 - index)
        projection = product.producer()
        if projection in int8_nodes and projection and projection.op_type == "MatMul" and len(product.uses()) == 1:
            match = _Projection(projection, bias)
            tensor = get_constant_tensor(bias)
            is_vector = tensor is not None and tensor.shape.numpy() == match.shape[1:]
            return match if is_vector and not product.is_graph_output() else None
    return None


def _replace_attention(builder: PatternBuilder, node: ir.Node, projections: list[_Projection]) -> None:
    float_weights = [get_operand(item.product, 1) for item in projections]
    weights = [builder.quantize_weight(value, 1, SIGNED_LIMIT) for value in float_weights]
    levels = builder.add_tensor("w", np.concatenate([weight.levels for weight in weights], axis=1))
    scales = builder.add_vector(np.concatenate([weight.scales for weight in weights]))
    zeros = np.zeros_like(weights[0].scales)
    bias = builder.add_vector(np.concatenate([read_weight(item.bias) if item.bias else zeros for item in projections]))
    builder.register_replacement(float_weights[0], levels)
    if projections[0].bias:
        builder.register_replacement(projections[0].bias, bias)

    input_levels, input_scale, zero_point = builder.quantize_dynamically(projections[0].product)
    mask = node.inputs[MASK_INDEX] if len(node.inputs) > MASK_INDEX else None
    inputs = [input_levels, levels, bias, input_scale, scales, mask, zero_point]
    output = builder.insert_node(node, "QAttention", *inputs)
    output.producer().attributes.update(node.attributes)
    set_contrib_domain(builder.model, output.producer())
    builder.replace_node(node, output)
