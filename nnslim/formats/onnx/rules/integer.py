"""Dependency rules for operators with integer weights. Their layers are counted, and are unprunable."""

import math

from nnslim.formats.onnx.graph import get_name
from nnslim.formats.onnx.rules.call import NodeCall
from nnslim.formats.onnx.rules.standard import OnnxRule
from nnslim.graph import layer_rules
from nnslim.graph.dependency_graph import Shape
from nnslim.graph.tracer import DependencyTracer, UnsupportedOperatorError, build_operator_table


def _add_integer_layer(
    tracer: DependencyTracer, call: NodeCall, kind: str, weight: str, shape: Shape, position_count: float, bias: str
) -> None:
    """Record an unprunable layer. `shape` is the unpacked shape of `weight`: (rows, columns, *kernel)."""
    if weight not in tracer.stored_tensors:
        raise UnsupportedOperatorError
    reason = f"are tied to the integer weights of {call.node.op_type} (prune the float model, then quantize the result)"
    if math.prod(shape) != math.prod(tracer.get_shape(weight)):
        tracer.shapes[weight] = shape
    tracer.mark_values_unprunable(call.inputs, call.outputs, reason)
    row_ids = tracer.materialize_ids(reason, shape[0])
    column_ids = tracer.materialize_ids(reason, shape[1])
    layer_rules.add_layer(
        tracer,
        kind,
        source=(call.first_input, ()),
        matrix=(weight, range(tracer.get_rank(weight))),
        output=call.first_output,
        row_ids=row_ids,
        column_ids=column_ids,
        position_count=position_count,
        mixes_inputs=False,
    )
    tracer.declare_parameter(bias, "bias")


def _find_added_bias(call: NodeCall) -> str:
    """Return the bias in the Cast, Mul, Add chain after an integer product, or "" if there is no such chain."""
    value = call.node.outputs[0]
    for op_type in ("Cast", "Mul", "Add"):
        if [consumer.op_type for consumer in value.consumers()] != [op_type]:
            return ""
        previous = value
        value = value.consumers()[0].outputs[0]
    add_node = previous.consumers()[0]
    return next((get_name(operand) for operand in add_node.inputs if operand is not previous), "")


def _create_matmul_rule(weight_index: int, bias_index: int | None = None, kind: str = "fc") -> OnnxRule:
    def trace_matmul(tracer: DependencyTracer, call: NodeCall) -> None:
        weight = call[weight_index]
        input_shape = tracer.get_shape(call.first_input)
        column_count = input_shape[0 if call.get_attribute("transA") else -1]
        _add_integer_layer(
            tracer,
            call,
            kind=kind,
            weight=weight,
            shape=(math.prod(tracer.get_shape(weight)) // column_count, column_count),
            position_count=math.prod(input_shape) / column_count,
            bias=_find_added_bias(call) if bias_index is None else call[bias_index],
        )

    return trace_matmul


def _create_conv_rule(weight_index: int, bias_index: int | None = None) -> OnnxRule:
    def trace_conv(tracer: DependencyTracer, call: NodeCall) -> None:
        weight = call[weight_index]
        shape = tracer.get_shape(weight)
        _add_integer_layer(
            tracer,
            call,
            kind="conv",
            weight=weight,
            shape=shape,
            position_count=math.prod(tracer.get_shape(call.first_output)) / shape[0],
            bias=_find_added_bias(call) if bias_index is None else call[bias_index],
        )

    return trace_conv


def _trace_packed_matmul(tracer: DependencyTracer, call: NodeCall) -> None:
    column_count = call.get_attribute("K")
    _add_integer_layer(
        tracer,
        call,
        kind="fc",
        weight=call[1],
        shape=(call.get_attribute("N"), column_count),
        position_count=math.prod(tracer.get_shape(call.first_input)) / column_count,
        bias=call[5] if call.node.op_type == "MatMulNBits" else "",
    )


def _trace_packed_embedding(tracer: DependencyTracer, call: NodeCall) -> None:
    shape = tracer.get_shape(call.first_output)[-1], tracer.get_shape(call.first_input)[0]
    _add_integer_layer(tracer, call, kind="embedding", weight=call.first_input, shape=shape, position_count=0, bias="")


def _trace_lstm(tracer: DependencyTracer, call: NodeCall) -> None:
    position_count = math.prod(tracer.get_shape(call.first_input)[:2])
    for weight in (call[1], call[2]):
        direction_count, column_count, row_count = tracer.get_shape(weight)
        shape = direction_count * row_count, column_count
        _add_integer_layer(
            tracer, call, kind="recurrent", weight=weight, shape=shape, position_count=position_count, bias=call[3]
        )


RULES: dict[str, OnnxRule] = build_operator_table(
    ("MatMulInteger", _create_matmul_rule(weight_index=1)),
    ("QLinearMatMul", _create_matmul_rule(weight_index=3)),
    ("ConvInteger", _create_conv_rule(weight_index=1)),
    ("QLinearConv", _create_conv_rule(weight_index=3, bias_index=8)),
    ("com.microsoft.DynamicQuantizeMatMul", _create_matmul_rule(weight_index=1, bias_index=4)),
    ("com.microsoft.MatMulIntegerToFloat", _create_matmul_rule(weight_index=1, bias_index=6)),
    ("com.microsoft.QGemm", _create_matmul_rule(weight_index=3, bias_index=6)),
    ("com.microsoft.QAttention", _create_matmul_rule(weight_index=1, bias_index=2, kind="heads")),
    ("com.microsoft.MatMulNBits com.microsoft.MatMulBnb4", _trace_packed_matmul),
    ("com.microsoft.GatherBlockQuantized", _trace_packed_embedding),
    ("com.microsoft.DynamicQuantizeLSTM", _trace_lstm),
)
