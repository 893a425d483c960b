"""Dependency rules for the standard ONNX operators. To support an operator, add an entry to RULES."""

from collections.abc import Callable

import numpy as np

from nnslim.formats.onnx.graph import get_branch_key, get_name, iter_subgraphs
from nnslim.formats.onnx.requantize import match_weight_only_pattern
from nnslim.formats.onnx.rules.attention import trace_attention, trace_rotary_embedding
from nnslim.formats.onnx.rules.call import NodeCall, get_sequence_element_name
from nnslim.graph import layer_rules, recurrent_rules, rules
from nnslim.graph.dependency_graph import ConvWindow
from nnslim.graph.reshape_rules import propagate_reshape
from nnslim.graph.tracer import DependencyTracer, UnsupportedOperatorError, build_operator_table
from nnslim.graph.views import TensorView

OnnxRule = Callable[[DependencyTracer, NodeCall], object]


def trace_elementwise(tracer: DependencyTracer, call: NodeCall) -> None:
    """Tie the broadcast axes of all inputs to each output."""
    for output in call.outputs:
        rules.propagate_elementwise(tracer, call.inputs, output)


def _trace_mul(tracer: DependencyTracer, call: NodeCall) -> None:
    rules.propagate_multiply(tracer, call.inputs, call.first_output)
    if match_weight_only_pattern(call.node) is not None:
        tracer.views[call.first_output] = TensorView(call.first_output)  # read and written through its scale


def trace_gemm(tracer: DependencyTracer, call: NodeCall) -> None:
    """Trace a Gemm as a linear layer with an optional bias."""
    transposed = bool(call.get_attribute("transA")), bool(call.get_attribute("transB"))
    alpha = call.get_attribute("alpha", 1.0)
    beta = call.get_attribute("beta", 1.0)
    layer_rules.propagate_linear(
        tracer,
        (call.first_input, call[1]),
        bias=call[2],
        output=call.first_output,
        transposed=transposed,
        alpha=alpha,
        beta=beta,
    )


def trace_conv(tracer: DependencyTracer, call: NodeCall) -> None:
    """Trace a Conv as a layer with its kernel shape, dilation and leading padding."""
    kernel_shape = tracer.get_shape(call[1])[2:]
    rank = len(kernel_shape)
    dilations = tuple(call.get_attribute("dilations", [1] * rank))
    padding = tuple(call.get_attribute("pads", [0] * rank)[:rank])
    if call.get_attribute("auto_pad", "").startswith("SAME"):
        padding = tuple((size - 1) * dilation // 2 for size, dilation in zip(kernel_shape, dilations, strict=True))
    operands = [call.first_input, call[1], call[2]]
    window = ConvWindow(kernel_shape, dilations, padding)
    layer_rules.propagate_conv(
        tracer, operands, call.first_output, group_count=call.get_attribute("group", 1), window=window
    )


def _trace_recurrent(tracer: DependencyTracer, call: NodeCall) -> None:
    source, input_weight, recurrent_weight, bias, lengths, initial_h, initial_c, peepholes = (
        call[index] for index in range(8)
    )
    if not (tracer.get_view(input_weight) and tracer.get_view(recurrent_weight)):
        raise UnsupportedOperatorError
    direction_count, row_count, hidden_size = tracer.get_shape(recurrent_weight)
    state_ids = tracer.ids.allocate_ids(hidden_size)
    state_tensors = [bias, initial_h, initial_c, peepholes]
    recurrent_rules.mark_leading_axes_unprunable(tracer, state_tensors)
    recurrent_rules.tie_hidden_state(tracer, state_ids, state_tensors)
    tracer.mark_values_unprunable([lengths], [])
    for output in call.outputs:
        tracer.set_axes(output, [*[tracer.fixed_axis_reason] * (tracer.get_rank(output) - 1), state_ids])
    layer = recurrent_rules.add_gate_layer(
        tracer, state_ids, source=(source, (2,)), weight=input_weight, output=call.first_output
    )
    direction_axis = 2 if call.get_attribute("layout") else 1
    states = call.first_output, (direction_axis, 3)
    recurrent_rules.add_gate_layer(
        tracer,
        state_ids,
        source=states,
        weight=recurrent_weight,
        output=call.first_output,
        block_count=direction_count,
        is_feedback=True,
    )
    tracer.declare_parameter(bias, "bias")
    tracer.declare_parameter(peepholes, "scale")
    if bias_view := tracer.get_view(bias):
        layer.bias = bias_view.append_operation("slice", np.s_[:, :row_count]).append_operation("reshape", (-1,))


def _trace_layer_norm(tracer: DependencyTracer, call: NodeCall) -> None:
    rank = tracer.get_rank(call.first_input)
    normalized_axes = range(call.get_attribute("axis", -1) % rank, rank)
    rules.propagate_mixing(tracer, call.first_input, call.first_output, normalized_axes)
    rules.tie_affine_parameters(tracer, call.first_input, call[1], call[2])


def _trace_instance_norm(tracer: DependencyTracer, call: NodeCall) -> None:
    if call.first_output not in tracer.value_axes:  # otherwise it is part of an exported group norm
        rules.propagate_mixing(tracer, call.first_input, call.first_output, range(2, tracer.get_rank(call.first_input)))
        rules.tie_affine_parameters(tracer, call.first_input, call[1], call[2], 1)


def _trace_group_norm(tracer: DependencyTracer, call: NodeCall) -> None:
    rules.propagate_group_norm(tracer, call.first_input, call.first_output, call.get_attribute("num_groups"))
    # Before opset 21, the scale and bias had one entry for each group.
    if tracer.get_shape(call[1]) == tracer.get_shape(call.first_input)[1:2]:
        rules.tie_affine_parameters(tracer, call.first_input, call[1], call[2], 1)


def _trace_softmax(tracer: DependencyTracer, call: NodeCall) -> None:
    rank = tracer.get_rank(call.first_input)
    flattened_axes = range(call.get_attribute("axis", 1) % rank, rank)
    axes = [call.get_attribute("axis", -1)] if call.opset >= 13 else flattened_axes
    rules.propagate_softmax(tracer, call.first_input, call.first_output, axes)


def _trace_reshape(tracer: DependencyTracer, call: NodeCall) -> None:
    if call.first_output in tracer.value_axes:
        return
    chain = [call.node]
    while len(chain) < 3 and len(consumers := chain[-1].outputs[0].consumers()) == 1:
        chain.append(consumers[0])
    chain_output = get_name(chain[-1].outputs[0])
    # PyTorch exports a group norm as an instance norm over (batch, groups, the rest).
    is_group_norm = [node.op_type for node in chain[1:]] == ["InstanceNormalization", "Reshape"]
    if (
        is_group_norm
        and tracer.get_shape(chain_output) == tracer.get_shape(call.first_input)
        and tracer.get_shape(call.first_input)[1] % tracer.get_shape(call.first_output)[1] == 0
    ):
        rules.propagate_group_norm(tracer, call.first_input, chain_output, tracer.get_shape(call.first_output)[1])
        for node in chain[:2]:
            tracer.set_fixed_axes(get_name(node.outputs[0]), tracer.fixed_axis_reason)
            node.outputs[0].shape = None  # it depends on the channel count, which its axes do not track
    else:
        target_shape = call.get_ints("shape", 1) or []
        inferred_axis = target_shape.index(-1) if -1 in target_shape else None
        propagate_reshape(tracer, call.first_input, call.first_output, inferred_axis)


def _trace_reduction(tracer: DependencyTracer, call: NodeCall) -> None:
    axes = call.get_ints("axes", 1) or ([] if call.get_attribute("noop_with_empty_axes") else None)
    rules.propagate_reduction(tracer, call.first_input, call.first_output, axes)


def _trace_pad(tracer: DependencyTracer, call: NodeCall) -> None:
    axes = call.get_ints("axes", 3) or range(tracer.get_rank(call.first_input))
    pad_pairs = np.reshape(call.get_ints("pads", 1) or [], (2, -1)).T.tolist()
    pads_by_axis = dict(zip(axes, pad_pairs, strict=True))
    is_constant = call.get_attribute("mode", "constant") == "constant"
    rules.propagate_pad(tracer, call.first_input, call.first_output, pads_by_axis, is_constant)


def _trace_pool(tracer: DependencyTracer, call: NodeCall) -> None:
    if (
        len(call.outputs) > 1 and tracer.flow.use_counts[call.outputs[1]]
    ):  # the flat indices depend on the channel count
        raise UnsupportedOperatorError
    rules.propagate_resize(tracer, call.first_input, call.first_output, range(2, tracer.get_rank(call.first_input)))
    if call.node.op_type.startswith("Global"):
        tracer.pooled_values.add(call.first_output)


def _trace_quantization(tracer: DependencyTracer, call: NodeCall) -> None:
    if call.get_attribute("block_size"):
        raise UnsupportedOperatorError
    rules.tie_channel_vectors(tracer, call.first_input, call.get_attribute("axis", 1), [call[1], call[2]])
    rules.propagate_mixing(tracer, call.first_input, call.first_output, [])
    producer = call.graph.get_producer(call.first_input)
    source = get_name(producer.inputs[0]) if producer and producer.op_type == "QuantizeLinear" else call.first_input
    if call.node.op_type == "DequantizeLinear" and source in tracer.stored_tensors and call[1] in tracer.stored_tensors:
        tracer.views[call.first_output] = TensorView(call.first_output)  # read and written through its scale
        if tracer.flow.use_counts[source] == 1 and (
            call.get_attribute("axis", 1) == 0 or tracer.get_shape(call[1]) in ((), (1,))
        ):
            tracer.dequantized_sources[call.first_output] = [call.first_input, source]


def _trace_if(tracer: DependencyTracer, call: NodeCall) -> None:
    branches = list(iter_subgraphs(call.node))
    if any(get_branch_key(call.node, name) not in call.graph.inlined_branches for name, _ in branches):
        raise UnsupportedOperatorError
    for index, output in enumerate(call.outputs):
        branch_outputs = [get_name(branch.outputs[index]) for _, branch in branches]
        if all(tracer.shapes.get(name) == tracer.get_shape(output) for name in branch_outputs):
            tracer.set_axes(
                output, [tracer.tie_axes(axes) for axes in zip(*map(tracer.get_axes, branch_outputs), strict=True)]
            )
        else:
            tracer.mark_values_unprunable(
                branch_outputs,
                [output],
                f"reach {tracer.current_operator}, whose branches have different output shapes",
            )


def _trace_scatter_nd(tracer: DependencyTracer, call: NodeCall) -> None:
    index_depth = tracer.get_shape(call[1])[-1]
    tracer.mark_values_unprunable([call[1]], [])
    rules.propagate_index_put(tracer, call.first_input, call[2], call.first_output, range(index_depth))


def _trace_gather_nd(tracer: DependencyTracer, call: NodeCall) -> None:
    indexed_axis_count = call.get_attribute("batch_dims", 0) + tracer.get_shape(call[1])[-1]
    rules.propagate_index_select(
        tracer, call.first_input, call.first_output, axis=0, indices=[call[1]], axis_count=indexed_axis_count
    )


def _trace_prelu(tracer: DependencyTracer, call: NodeCall) -> None:
    trace_elementwise(tracer, call)
    tracer.declare_parameter(call[1], "slope")


def _trace_split_to_sequence(tracer: DependencyTracer, call: NodeCall) -> None:
    """Track each element under its own name. Every consumer must be a SequenceAt with a constant index."""
    consumers = call.node.outputs[0].consumers()
    for consumer in consumers:
        if consumer.op_type != "SequenceAt" or get_name(consumer.inputs[1]) in tracer.flow.input_dependent:
            raise UnsupportedOperatorError
    if tracer.flow.use_counts[call.first_output] != len(consumers):
        raise UnsupportedOperatorError
    element_shapes = {
        get_sequence_element_name(call.first_output, index): array.shape
        for index, array in enumerate(call.traced_values[call.first_output])
    }
    tracer.shapes |= element_shapes
    axis = call.get_attribute("axis", 0)
    if call[1] or call.get_attribute("keepdims", 1):
        rules.propagate_split(tracer, call.first_input, list(element_shapes), axis)
    else:
        for name in element_shapes:
            rules.propagate_index_select(tracer, call.first_input, name, axis)


def _trace_sequence_at(tracer: DependencyTracer, call: NodeCall) -> None:
    (index,) = call.get_ints("position", 1) or [0]
    element_count = max(len(call.traced_values[call.first_input]), 1)
    element = get_sequence_element_name(call.first_input, index % element_count)
    rules.propagate_identity(tracer, element, call.first_output)


def _trace_add(tracer: DependencyTracer, call: NodeCall) -> None:
    layer_rules.propagate_add(tracer, call.inputs, call.first_output)


def _trace_random_like(tracer: DependencyTracer, call: NodeCall) -> None:
    tracer.mark_values_unprunable([call.first_input], [call.first_output], "determine the shape of random noise")


def _trace_identity(tracer: DependencyTracer, call: NodeCall) -> None:
    rules.propagate_identity(tracer, call.first_input, call.first_output)


def _trace_matmul(tracer: DependencyTracer, call: NodeCall) -> None:
    layer_rules.propagate_matmul(tracer, call.first_input, call[1], call.first_output)


def _trace_einsum(tracer: DependencyTracer, call: NodeCall) -> None:
    layer_rules.propagate_einsum(tracer, call.get_attribute("equation"), call.inputs, call.first_output)


def _trace_conv_transpose(tracer: DependencyTracer, call: NodeCall) -> None:
    operands = [call.first_input, call[1], call[2]]
    layer_rules.propagate_conv(
        tracer, operands, call.first_output, group_count=call.get_attribute("group", 1), window=None
    )


def _trace_gather(tracer: DependencyTracer, call: NodeCall) -> None:
    layer_rules.propagate_gather(tracer, call.first_input, call[1], call.first_output, call.get_attribute("axis", 0))


def _trace_batch_norm(tracer: DependencyTracer, call: NodeCall) -> None:
    rules.propagate_batch_norm(tracer, call.first_input, call.first_output, call.inputs[1:])


def _trace_local_response_norm(tracer: DependencyTracer, call: NodeCall) -> None:
    rules.propagate_mixing(tracer, call.first_input, call.first_output, [1])


def _trace_lp_norm(tracer: DependencyTracer, call: NodeCall) -> None:
    rules.propagate_mixing(tracer, call.first_input, call.first_output, [call.get_attribute("axis", -1)])


def _trace_cumulative_sum(tracer: DependencyTracer, call: NodeCall) -> None:
    rules.propagate_mixing(tracer, call.first_input, call.first_output, call.get_ints("axis", 1) or [])


def _trace_resize(tracer: DependencyTracer, call: NodeCall) -> None:
    rules.propagate_resize(tracer, call.first_input, call.first_output)


def _trace_pixel_shuffle(tracer: DependencyTracer, call: NodeCall) -> None:
    rules.propagate_pixel_shuffle(tracer, call.first_input, call.first_output, call.get_attribute("mode") == "CRD")


def _trace_gather_elements(tracer: DependencyTracer, call: NodeCall) -> None:
    rules.propagate_gather_elements(tracer, call.inputs, [call.first_output], call.get_attribute("axis", 0))


def _trace_arg_extremum(tracer: DependencyTracer, call: NodeCall) -> None:
    reason = f"are the candidates that {tracer.current_operator} selects from"
    tracer.mark_values_unprunable([call.first_input], [call.first_output], reason)


def _trace_top_k(tracer: DependencyTracer, call: NodeCall) -> None:
    rules.propagate_gather_elements(tracer, [call.first_input], call.outputs, call.get_attribute("axis", -1))


def _trace_grid_sample(tracer: DependencyTracer, call: NodeCall) -> None:
    rules.propagate_grid_sample(tracer, call.first_input, call[1], call.first_output)


def _trace_trilu(tracer: DependencyTracer, call: NodeCall) -> None:
    rules.propagate_resize(tracer, call.first_input, call.first_output, [-2, -1])


def _trace_implicit_reshape(tracer: DependencyTracer, call: NodeCall) -> None:
    propagate_reshape(tracer, call.first_input, call.first_output)


def _trace_transpose(tracer: DependencyTracer, call: NodeCall) -> None:
    permutation = call.get_attribute("perm", range(tracer.get_rank(call.first_input))[::-1])
    rules.propagate_permute(tracer, call.first_input, call.first_output, permutation)


def _trace_concat(tracer: DependencyTracer, call: NodeCall) -> None:
    rules.propagate_concat(tracer, call.inputs, call.first_output, call.get_attribute("axis"))


def _trace_split(tracer: DependencyTracer, call: NodeCall) -> None:
    rules.propagate_split(tracer, call.first_input, call.outputs, call.get_attribute("axis", 0))


def _trace_slice(tracer: DependencyTracer, call: NodeCall) -> None:
    rules.propagate_slice(tracer, call.first_input, call.first_output, call.get_slices())


def _trace_expand(tracer: DependencyTracer, call: NodeCall) -> None:
    rules.propagate_elementwise(tracer, [call.first_input], call.first_output)


def _trace_tile(tracer: DependencyTracer, call: NodeCall) -> None:
    rules.propagate_tile(tracer, call.first_input, call.first_output)


def _trace_constant_of_shape(tracer: DependencyTracer, call: NodeCall) -> None:
    rules.propagate_elementwise(tracer, [], call.first_output)


def _trace_shape(tracer: DependencyTracer, call: NodeCall) -> None:
    tracer.set_fixed_axes(call.first_output, tracer.fixed_axis_reason)


RULES: dict[str, OnnxRule] = build_operator_table(
    (
        "Abs Acos Acosh And Asin Asinh Atan Atanh BitShift Ceil Celu Clip Cos Cosh Div Elu Equal Erf Exp Floor "
        "Gelu Greater GreaterOrEqual HardSigmoid HardSwish IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean "
        "Min Mish Mod Neg Not Or Pow Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus "
        "Softsign Sqrt Sub Swish Tan Tanh ThresholdedRelu Where Xor Dropout",
        trace_elementwise,
    ),
    ("Mul", _trace_mul),
    ("Add Sum", _trace_add),
    ("RandomNormalLike RandomUniformLike", _trace_random_like),
    ("Identity Cast CastLike", _trace_identity),
    ("PRelu", _trace_prelu),
    ("MatMul", _trace_matmul),
    ("Gemm", trace_gemm),
    ("Einsum", _trace_einsum),
    ("Conv", trace_conv),
    ("ConvTranspose", _trace_conv_transpose),
    ("LSTM GRU RNN", _trace_recurrent),
    ("Gather", _trace_gather),
    ("Attention", trace_attention),
    ("RotaryEmbedding", trace_rotary_embedding),
    ("BatchNormalization", _trace_batch_norm),
    ("LayerNormalization RMSNormalization SimplifiedLayerNormalization", _trace_layer_norm),
    ("InstanceNormalization", _trace_instance_norm),
    ("GroupNormalization", _trace_group_norm),
    ("LRN", _trace_local_response_norm),
    ("LpNormalization", _trace_lp_norm),
    ("CumSum", _trace_cumulative_sum),
    ("Softmax LogSoftmax Hardmax", _trace_softmax),
    (
        "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum "
        "ReduceSumSquare",
        _trace_reduction,
    ),
    ("AveragePool MaxPool LpPool GlobalAveragePool GlobalMaxPool GlobalLpPool", _trace_pool),
    ("Pad", _trace_pad),
    ("Resize Upsample", _trace_resize),
    ("DepthToSpace SpaceToDepth", _trace_pixel_shuffle),
    ("ScatterND", _trace_scatter_nd),
    ("GatherND", _trace_gather_nd),
    ("GatherElements ScatterElements", _trace_gather_elements),
    ("ArgMax ArgMin", _trace_arg_extremum),
    ("TopK", _trace_top_k),
    ("GridSample", _trace_grid_sample),
    ("Trilu", _trace_trilu),
    ("Reshape", _trace_reshape),
    ("Flatten Squeeze Unsqueeze", _trace_implicit_reshape),
    ("Transpose", _trace_transpose),
    ("Concat", _trace_concat),
    ("Split", _trace_split),
    ("SplitToSequence", _trace_split_to_sequence),
    ("SequenceAt", _trace_sequence_at),
    ("Slice", _trace_slice),
    ("Expand", _trace_expand),
    ("Tile", _trace_tile),
    ("ConstantOfShape", _trace_constant_of_shape),
    ("Shape Size", _trace_shape),
    ("QuantizeLinear DequantizeLinear", _trace_quantization),
    ("If", _trace_if),
)
