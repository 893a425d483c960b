"""Dependency rules for ONNX Runtime's fused operators, composed from the basic rules."""

import math

import numpy as np

from nnslim.formats.onnx.rules.attention import (
    FIXED_CACHE_REASON,
    get_feature_ids,
    tie_heads,
    trace_group_query_attention,
    trace_rotary_embedding,
)
from nnslim.formats.onnx.rules.call import NodeCall
from nnslim.formats.onnx.rules.standard import RULES as STANDARD_RULES
from nnslim.formats.onnx.rules.standard import OnnxRule, trace_conv, trace_elementwise, trace_gemm
from nnslim.graph import layer_rules, rules
from nnslim.graph.tracer import DependencyTracer, UnsupportedOperatorError, build_operator_table


def _add_fused_activation(rule: OnnxRule) -> OnnxRule:
    """Wrap `rule` for a layer whose output includes an activation function, and so is not linear."""

    def trace_fused(tracer: DependencyTracer, call: NodeCall) -> None:
        rule(tracer, call)
        tracer.linear_producers.pop(call.first_output, None)
        tracer.pointwise_producers.pop(call.first_output, None)

    return trace_fused


def _trace_bias_activation(tracer: DependencyTracer, call: NodeCall) -> None:
    trace_elementwise(tracer, call)
    if call[1]:
        layer_rules.attach_added_bias(tracer, call.first_input, call[1])


def _trace_fused_matmul(tracer: DependencyTracer, call: NodeCall) -> None:
    if call.get_attribute("transBatchA") or call.get_attribute("transBatchB"):
        raise UnsupportedOperatorError
    transposed = bool(call.get_attribute("transA")), bool(call.get_attribute("transB"))
    layer = layer_rules.propagate_matmul(tracer, call.first_input, call[1], call.first_output, transposed)
    if layer:
        layer.bias_gain = call.get_attribute("alpha", 1.0)


def _trace_fused_conv(tracer: DependencyTracer, call: NodeCall) -> None:
    trace_conv(tracer, call)
    if call[3]:
        rules.propagate_elementwise(tracer, [call.first_output, call[3]], call.first_output)


def _trace_skip_layer_norm(tracer: DependencyTracer, call: NodeCall) -> None:
    shift, bias = ("", call[3]) if "Simplified" in call.node.op_type else (call[3], call[4])
    for output in filter(None, (call.get_output(3), call.first_output)):
        rules.propagate_elementwise(tracer, [*filter(None, (call.first_input, call[1], bias))], output)
    for operand, residual in ((call.first_input, call[1]), (call[1], call.first_input)):
        is_unshared_layer_output = operand in tracer.linear_producers and tracer.flow.use_counts[operand] == 1
        if is_unshared_layer_output and tracer.get_shape(operand) == tracer.get_shape(residual):
            tracer.linear_producers[operand].residual = residual
            if bias:
                layer_rules.attach_added_bias(tracer, operand, bias)
    layer_rules.record_residual_sum(tracer, [call.first_input, call[1]], call.first_output)
    tracer.declare_parameter(bias, "bias")
    rules.mark_axes_inexact(tracer, call.first_output, [-1])
    rules.tie_affine_parameters(tracer, call.first_output, call[2], shift)


def _trace_embed_layer_norm(tracer: DependencyTracer, call: NodeCall) -> None:
    for weight, indices in ((call[2], call.first_input), (call[3], call[8]), (call[4], call[1])):
        if weight:
            layer_rules.add_embedding_layer(tracer, weight, indices, call.first_output)
    tracer.declare_parameter(call[5], "scale")
    tracer.declare_parameter(call[6], "shift")
    tracer.mark_values_unprunable(call.inputs, call.outputs, tracer.fixed_axis_reason)


def _trace_packed_attention(tracer: DependencyTracer, call: NodeCall) -> None:
    """Trace a fused projection and attention, whose weight's columns are the queries, keys and values."""
    *leading_axes, feature_axis = tracer.get_axes(call.first_input)
    weight_input_axis, weight_output_axis = tracer.get_axes(call[1])
    input_width, output_width = tracer.get_shape(call[1])
    row_ids = tracer.materialize_ids(weight_output_axis, output_width)
    head_ids = tracer.ids.allocate_ids(call.get_attribute("num_heads"))
    qkv_sizes = call.get_attribute("qkv_hidden_sizes", [output_width // 3] * 3)
    qkv_ids = np.split(row_ids, np.cumsum(qkv_sizes)[:2])
    for ids in qkv_ids:
        tie_heads(tracer, ids, head_ids)
    tracer.attention_axes.append(head_ids)
    column_ids = tracer.materialize_ids(tracer.tie_axes([feature_axis, weight_input_axis]), input_width)
    position_count = math.prod(tracer.get_shape(call.first_input)) / input_width
    layer = layer_rules.add_layer(
        tracer,
        "heads",
        source=(call.first_input, (2,)),
        matrix=(call[1], (1, 0)),
        output=call.first_output,
        row_ids=row_ids,
        column_ids=column_ids,
        position_count=position_count,
    )
    tracer.set_axes(call.first_output, [*leading_axes, qkv_ids[2]])
    if call[2]:
        rules.tie_channel_vectors(tracer, call[1], 1, [call[2]])
        layer_rules.set_bias(tracer, layer, call[2])
    if call[4] or call[5] or tracer.flow.use_counts[call.get_output(1)]:
        tracer.mark_unprunable(head_ids, FIXED_CACHE_REASON)


def _trace_multi_head_attention(tracer: DependencyTracer, call: NodeCall) -> None:
    if not call[2] or any(tracer.get_rank(call[index]) != 3 for index in range(3)):
        raise UnsupportedOperatorError
    if any(call[index] for index in range(5, 10)) or call.get_output(1):
        raise UnsupportedOperatorError
    head_ids = tracer.ids.allocate_ids(call.get_attribute("num_heads"))
    qkv_ids = [get_feature_ids(tracer, call[index]) for index in range(3)]
    for ids in qkv_ids:
        tie_heads(tracer, ids, head_ids)
    if call[3]:
        tracer.tie_axes([np.concatenate(qkv_ids), tracer.get_axes(call[3])[0]])
        tracer.declare_parameter(call[3], "bias")
    tracer.attention_axes.append(head_ids)
    tracer.set_axes(call.first_output, [*tracer.get_axes(call.first_input)[:2], qkv_ids[2]])


def _trace_bias_split_gelu(tracer: DependencyTracer, call: NodeCall) -> None:
    rules.tie_channel_vectors(tracer, call.first_input, -1, [call[1]])
    layer_rules.attach_added_bias(tracer, call.first_input, call[1])
    *leading_axes, feature_axis = tracer.get_axes(call.first_input)
    if not isinstance(feature_axis, str):
        feature_axis = tracer.tie_axes(np.split(feature_axis, 2))
    tracer.set_axes(call.first_output, [*leading_axes, feature_axis])


RULES = {
    f"com.microsoft.{name}": rule
    for name, rule in build_operator_table(
        ("Gelu QuickGelu BiasAdd", trace_elementwise),
        ("BiasGelu FastGelu", _trace_bias_activation),
        ("BiasSplitGelu", _trace_bias_split_gelu),
        ("FusedMatMul", _add_fused_activation(_trace_fused_matmul)),
        ("FusedGemm", _add_fused_activation(trace_gemm)),
        ("FusedConv", _add_fused_activation(_trace_fused_conv)),
        ("SkipLayerNormalization SkipSimplifiedLayerNormalization", _trace_skip_layer_norm),
        ("EmbedLayerNormalization", _trace_embed_layer_norm),
        ("Attention", _trace_packed_attention),
        ("MultiHeadAttention", _trace_multi_head_attention),
        ("GroupQueryAttention", trace_group_query_attention),
        ("RotaryEmbedding", trace_rotary_embedding),
        ("QuantizeLinear DequantizeLinear", STANDARD_RULES["QuantizeLinear"]),
    ).items()
}
