"""Map ATen operators to the dependency rules in `nnslim.graph`. To support an operator, add a row to RULES."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from nnslim.formats.torch.program import AtenOp, ValueRef
from nnslim.formats.torch.recurrent import get_direction_name
from nnslim.graph import layer_rules, recurrent_rules, rules
from nnslim.graph.dependency_graph import ConvWindow
from nnslim.graph.reshape_rules import propagate_reshape
from nnslim.graph.tracer import DependencyTracer, UnsupportedOperatorError, build_operator_table


@dataclass
class AtenCall:
    """An op with its arguments resolved for a rule."""

    op: AtenOp
    scalars: Mapping[str, Any]  # the numeric values, such as sizes, that the traced run computed

    @property
    def input(self) -> str:
        """The first argument."""
        return self[0]

    @property
    def output(self) -> str:
        """The first output."""
        return self.op.outputs[0]

    @property
    def tensor_inputs(self) -> list[str]:
        return [name for name in self.op.inputs if name not in self.scalars]

    def __getitem__(self, index: int) -> Any:
        """Return the argument at `index`: a tensor as its name, anything else as its value, and None if absent."""
        return self._resolve_argument(self.op.args[index]) if index < len(self.op.args) else None

    def _resolve_argument(self, argument: Any) -> Any:
        if isinstance(argument, ValueRef):
            return self.scalars.get(argument.name, argument.name)
        return [self._resolve_argument(item) for item in argument] if isinstance(argument, list | tuple) else argument

    def get_axes(self, index: int = 1) -> list[int] | None:
        """Return the `dim` argument at `index` as a list, or None for all axes."""
        dims = self[index]
        if type(dims) is int:
            return [dims]
        return dims if isinstance(dims, list) and dims else None


Rule = Callable[[DependencyTracer, AtenCall], object]


def _trace_elementwise(tracer: DependencyTracer, call: AtenCall) -> None:
    rules.propagate_elementwise(tracer, call.tensor_inputs, call.output)


def _trace_scaling(tracer: DependencyTracer, call: AtenCall) -> None:
    """Trace mul or div. A weight times a scalar, as with an equalized learning rate, is a view of that weight."""
    is_multiply = call.op.kind == "mul"
    propagate = rules.propagate_multiply if is_multiply else rules.propagate_elementwise
    propagate(tracer, call.tensor_inputs, call.output)
    factor = call.op.args[1]
    if isinstance(factor, int | float) and factor and not call.op.kwargs:
        tracer.derive_view(call.input, call.output, "scale", factor if is_multiply else 1 / factor)


def _trace_add(tracer: DependencyTracer, call: AtenCall) -> None:
    if call.op.kwargs:  # `alpha` scales one operand, so this is not a bias or a residual sum
        _trace_elementwise(tracer, call)
    else:
        layer_rules.propagate_add(tracer, call.tensor_inputs, call.output)


def _trace_addmm(tracer: DependencyTracer, call: AtenCall) -> None:
    bias, operands = call[0], (call[1], call[2])
    alpha = call.op.kwargs.get("alpha", 1)
    beta = call.op.kwargs.get("beta", 1)
    layer_rules.propagate_linear(tracer, operands, bias, call.output, (False, False), alpha=alpha, beta=beta)


def _trace_convolution(
    tracer: DependencyTracer, call: AtenCall, *, padding: Any, dilation: list[int], groups: int, transposed: bool
) -> None:
    weight, bias = call[1], call[2]
    kernel_size = tracer.get_shape(weight)[2:]
    dilations = tuple(np.broadcast_to(dilation or 1, len(kernel_size)).tolist())
    if padding == "same":
        padding = [(size - 1) * step // 2 for size, step in zip(kernel_size, dilations, strict=True)]
    paddings = tuple(np.broadcast_to(0 if padding == "valid" else padding or 0, len(kernel_size)).tolist())
    window = None if transposed else ConvWindow(kernel_size, dilations, paddings)
    layer_rules.propagate_conv(tracer, [call.input, weight, bias], call.output, groups, window)


def _get_initial_states(call: AtenCall) -> list[str]:
    """Return the hidden state, and for an LSTM also the cell state."""
    return call[1] if isinstance(call[1], list) else [call[1]]


def _get_feature_source(tracer: DependencyTracer, name: str) -> tuple[str, tuple[int]]:
    """Return a layer's source: the value `name` and its last axis."""
    return name, (tracer.get_rank(name) - 1,)


def _trace_recurrent(tracer: DependencyTracer, call: AtenCall) -> None:
    if not isinstance(call[2], list):  # a packed sequence
        raise UnsupportedOperatorError
    weights, has_biases, layer_count, is_bidirectional = call[2], call[3], call[4], call[7]
    direction_count = 1 + is_bidirectional
    weights_per_direction = len(weights) // direction_count // layer_count
    for name in weights:
        tracer.declare_parameter(name, "weight" if tracer.get_rank(name) > 1 else "bias")
    direction_outputs = [call.output]
    if is_bidirectional:
        direction_outputs = [get_direction_name(call.output, direction) for direction in range(direction_count)]
    has_projection = weights_per_direction != 2 + 2 * has_biases
    if (
        layer_count > 1
        or has_projection
        or (is_bidirectional and direction_outputs[0] not in tracer.flow.producer_index)
    ):
        _trace_unprunable_recurrent(tracer, call)
        return

    state_ids = tracer.ids.allocate_ids(tracer.get_shape(weights[1])[1])
    tracer.shapes |= dict.fromkeys(direction_outputs, (*tracer.get_shape(call.output)[:-1], len(state_ids)))
    for output in (*call.op.outputs, *direction_outputs):
        leading_axes = [tracer.fixed_axis_reason] * (tracer.get_rank(output) - 1)
        feature_ids = np.tile(state_ids, tracer.get_shape(output)[-1] // len(state_ids))
        tracer.set_axes(output, [*leading_axes, feature_ids])
    initial_states = _get_initial_states(call)
    recurrent_rules.mark_leading_axes_unprunable(tracer, initial_states)
    recurrent_rules.tie_hidden_state(tracer, state_ids, initial_states)
    input_source = _get_feature_source(tracer, call.input)
    for direction, direction_output in enumerate(direction_outputs):
        start = direction * weights_per_direction
        input_weight, hidden_weight, *biases = weights[start : start + weights_per_direction]
        recurrent_rules.tie_hidden_state(tracer, state_ids, biases)
        layer = recurrent_rules.add_gate_layer(tracer, state_ids, input_source, input_weight, call.output)
        if biases:
            layer_rules.set_bias(tracer, layer, biases[0])
        hidden_source = _get_feature_source(tracer, direction_output)
        recurrent_rules.add_gate_layer(tracer, state_ids, hidden_source, hidden_weight, call.output, is_feedback=True)


def _trace_unprunable_recurrent(tracer: DependencyTracer, call: AtenCall) -> None:
    """Trace a recurrent op whose internal values have no names. Its state is counted but cannot be pruned."""
    reason = "are a recurrent state that is projected, or internal to one operator"
    weights, layer_count, direction_count = call[2], call[4], 1 + call[7]
    weights_per_direction = len(weights) // layer_count // direction_count
    input_weights = weights[::weights_per_direction][:direction_count]  # of the first layer
    other_inputs = [name for name in call.tensor_inputs if name not in (call.input, *input_weights)]
    tracer.mark_values_unprunable(other_inputs, call.op.outputs, reason)
    state_ids = tracer.materialize_ids(reason, tracer.get_shape(call.op.outputs[-1])[-1])
    position_count = math.prod(tracer.get_shape(call.input)[:-1])
    for name in input_weights:
        recurrent_rules.add_gate_layer(tracer, state_ids, _get_feature_source(tracer, call.input), name, call.output)
    for name in weights:
        if tracer.get_rank(name) == 2 and name not in input_weights:
            row_ids, column_ids = (tracer.materialize_ids(reason, size) for size in tracer.get_shape(name))
            layer_rules.add_layer(
                tracer,
                "recurrent",
                (call.input, ()),
                (name, (0, 1)),
                call.output,
                row_ids,
                column_ids,
                position_count=position_count,
                mixes_inputs=False,
            )


def _trace_recurrent_cell(tracer: DependencyTracer, call: AtenCall) -> None:
    initial_states = _get_initial_states(call)
    input_weight, hidden_weight, input_bias, hidden_bias = call[2], call[3], call[4], call[5]
    state_ids = tracer.ids.allocate_ids(tracer.get_shape(call.output)[-1])
    recurrent_rules.mark_leading_axes_unprunable(tracer, initial_states)
    recurrent_rules.tie_hidden_state(tracer, state_ids, [*initial_states, input_bias, hidden_bias])
    for name, weight, bias in ((call.input, input_weight, input_bias), (initial_states[0], hidden_weight, hidden_bias)):
        layer = recurrent_rules.add_gate_layer(
            tracer, state_ids, _get_feature_source(tracer, name), weight, call.output
        )
        if bias:
            layer_rules.set_bias(tracer, layer, bias)
    for output in call.op.outputs:
        leading_axes = [tracer.fixed_axis_reason] * (tracer.get_rank(output) - 1)
        tracer.set_axes(output, [*leading_axes, state_ids])


def _trace_layer_norm(tracer: DependencyTracer, call: AtenCall) -> None:
    rules.propagate_mixing(tracer, call.input, call.output, range(-len(call[1]), 0))
    rules.tie_affine_parameters(tracer, call.input, call[2], call[3] if isinstance(call[3], str) else None)


def _trace_group_norm(tracer: DependencyTracer, call: AtenCall) -> None:
    rules.propagate_group_norm(tracer, call.input, call.output, call[1])
    rules.tie_affine_parameters(tracer, call.input, call[2], call[3], 1)


def _trace_instance_norm(tracer: DependencyTracer, call: AtenCall) -> None:
    rules.propagate_mixing(tracer, call.input, call.output, range(2, tracer.get_rank(call.input)))
    rules.tie_affine_parameters(tracer, call.input, call[1], call[2], 1)
    rules.tie_channel_vectors(tracer, call.input, 1, [call[3], call[4]])


def _trace_prelu(tracer: DependencyTracer, call: AtenCall) -> None:
    rules.tie_channel_vectors(tracer, call.input, min(1, tracer.get_rank(call.input) - 1), [call[1]])
    rules.propagate_elementwise(tracer, [call.input], call.output)
    tracer.declare_parameter(call[1], "slope")


def _create_reduction_rule(dim_index: int) -> Rule:
    """Return the rule for reductions whose `dim` argument is at `dim_index`."""

    def trace_reduction(tracer: DependencyTracer, call: AtenCall) -> None:
        if len(call.tensor_inputs) > 1:  # max(a, b)
            _trace_elementwise(tracer, call)
            return
        outputs = call.op.outputs
        for output in outputs:
            rules.propagate_reduction(tracer, call.input, output, call.get_axes(dim_index))
        if call.op.kind in ("max", "min", "median") and outputs[1:] and tracer.flow.use_counts[outputs[1]]:
            tracer.mark_unprunable(tracer.get_axes(call.input)[call[1]])  # pruning would shift the returned indices

    return trace_reduction


def _trace_cosine_similarity(tracer: DependencyTracer, call: AtenCall) -> None:
    if tracer.get_shape(call.input) != tracer.get_shape(call[1]):
        raise UnsupportedOperatorError
    rules.propagate_elementwise(tracer, [call.input, call[1]], call.input)
    rules.propagate_reduction(tracer, call.input, call.output, [call[2]])


def _trace_spatial(tracer: DependencyTracer, call: AtenCall) -> None:
    spatial_rank = next((rank for rank in (1, 2, 3) if f"{rank}d" in call.op.kind), tracer.get_rank(call.input) - 2)
    for output in call.op.outputs:
        rules.propagate_resize(tracer, call.input, output, range(-spatial_rank, 0))
        if "adaptive" in call.op.kind:
            tracer.pooled_values.add(output)


def _trace_pad(tracer: DependencyTracer, call: AtenCall) -> None:
    padding = call[1]
    padding_by_axis = {-1 - index // 2: padding[index : index + 2] for index in range(0, len(padding), 2)}
    is_constant = call.op.kind == "constant_pad_nd" or call[2] == "constant"
    rules.propagate_pad(tracer, call.input, call.output, padding_by_axis, is_constant)


def _trace_im2col(tracer: DependencyTracer, call: AtenCall) -> None:
    *leading_axes, channels, height, width = tracer.get_axes(call.input)
    tracer.mark_unprunable(width)
    if not isinstance(channels, str):
        kernel_position_count = tracer.get_shape(call.output)[-2] // len(channels)
        channels = np.repeat(channels, kernel_position_count)
    tracer.set_axes(call.output, [*leading_axes, channels, tracer.mark_unprunable(height)])


def _trace_reshape(tracer: DependencyTracer, call: AtenCall) -> None:
    sizes, first_axis = (
        (call[2], call[1] % tracer.get_rank(call.input)) if call.op.kind == "unflatten" else (call[1], 0)
    )
    if isinstance(sizes, torch.dtype):
        raise UnsupportedOperatorError
    has_inferred_size = call.op.kind in ("unflatten", "view", "reshape", "_unsafe_view") and -1 in sizes
    propagate_reshape(tracer, call.input, call.output, first_axis + sizes.index(-1) if has_inferred_size else None)


def _trace_transpose(tracer: DependencyTracer, call: AtenCall) -> None:
    order = list(range(tracer.get_rank(call.input)))
    if len(order) > 1:
        first, second = (-2, -1) if call[1] is None else (call[1], call[2])
        order[first], order[second] = order[second], order[first]
    rules.propagate_permute(tracer, call.input, call.output, order)


def _trace_movedim(tracer: DependencyTracer, call: AtenCall) -> None:
    dummy = np.empty(range(1, tracer.get_rank(call.input) + 1), np.dtype([]))  # axis i has size i + 1
    order = [size - 1 for size in np.moveaxis(dummy, call[1], call[2]).shape]
    rules.propagate_permute(tracer, call.input, call.output, order)


def get_slice(call: AtenCall) -> slice:
    """Return the range that a `slice` or `narrow` op selects."""
    return slice(call[2], call[2] + call[3] or None) if call.op.kind == "narrow" else slice(call[2], call[3], call[4])


def _trace_select(tracer: DependencyTracer, call: AtenCall) -> None:
    for output in call.op.outputs:
        rules.propagate_index_select(tracer, call.input, output, call[1])


def _trace_index(tracer: DependencyTracer, call: AtenCall) -> None:
    indexed_axes = [axis for axis, index in enumerate(call[1]) if index]
    if indexed_axes[-1] - indexed_axes[0] >= len(indexed_axes):  # the axes are not adjacent
        raise UnsupportedOperatorError
    if len(indexed_axes) > 1:
        rules.propagate_index_select(
            tracer, call.input, call.output, indexed_axes[0], call.tensor_inputs[1:], len(indexed_axes)
        )
    else:
        layer_rules.propagate_gather(tracer, call.input, call[1][indexed_axes[0]], call.output, indexed_axes[0])


def _trace_index_add(tracer: DependencyTracer, call: AtenCall) -> None:
    tracer.mark_values_unprunable([call[2]], [])
    rules.propagate_gather_elements(tracer, [call.input, call[3]], [call.output], call[1])


def _trace_tensordot(tracer: DependencyTracer, call: AtenCall) -> None:
    left, right = ([(operand, axis) for axis in range(tracer.get_rank(call[operand]))] for operand in (0, 1))
    for left_axis, right_axis in zip(call[2], call[3], strict=True):
        right[right_axis] = left[left_axis]
    output_labels = [label for label in left + right if (label in left) != (label in right)]
    layer_rules.propagate_contraction(tracer, [(call.input, left), (call[1], right)], call.output, output_labels)


def _trace_embedding_bag(tracer: DependencyTracer, call: AtenCall) -> None:
    features = layer_rules.add_embedding_layer(tracer, call.input, call[1], call.output)
    tracer.mark_values_unprunable(call.tensor_inputs[1:], call.op.outputs)
    tracer.set_axes(call.output, [tracer.fixed_axis_reason, features])


def _trace_bilinear(tracer: DependencyTracer, call: AtenCall) -> None:
    batch_labels = list(range(tracer.get_rank(call.input) - 1))
    operands: list[tuple[str, Any]] = [
        (call.input, [*batch_labels, "i"]),
        (call[1], [*batch_labels, "j"]),
        (call[2], "oij"),
    ]
    layer_rules.propagate_contraction(tracer, operands, call.output, [*batch_labels, "o"])
    rules.tie_channel_vectors(tracer, call.output, -1, [call[3]])


def _trace_glu(tracer: DependencyTracer, call: AtenCall) -> None:
    axes = tracer.get_axes(call.input)
    split_axis = axes[call[1]]
    if not isinstance(split_axis, str):
        axes[call[1]] = tracer.tie_axes(np.split(split_axis, 2))
    tracer.set_axes(call.output, axes)


def _trace_sort(tracer: DependencyTracer, call: AtenCall) -> None:
    axis = call.op.kwargs.get("dim", (call.get_axes() or [-1])[0])
    rules.propagate_gather_elements(tracer, [call.input], call.op.outputs, axis)


def _trace_repeat_interleave(tracer: DependencyTracer, call: AtenCall) -> None:
    if len(call.tensor_inputs) > 1 or call[2] is None:
        raise UnsupportedOperatorError
    rules.propagate_tile(tracer, call.input, call.output, interleaved=True)


RULES: dict[str, Rule] = build_operator_table(
    (
        "abs acos asin atan atan2 ceil celu clamp clamp_max clamp_min clip cos cosh elu eq erf erfc exp expm1 "
        "floor floor_divide fmod ge gelu gt hardshrink hardsigmoid hardswish hardtanh isinf isnan le leaky_relu lerp "
        "log log10 log1p log2 log_sigmoid logical_and logical_not logical_or logit lt masked_fill maximum minimum "
        "mish multiply nan_to_num ne neg pow reciprocal relu relu6 remainder round rrelu rsqrt rsub selu sigmoid "
        "sign silu sin sinh softplus softshrink sqrt square sub tan tanh threshold true_divide where addcmul addcdiv "
        "bitwise_and bitwise_not bitwise_or __and__ __or__ zeros_like ones_like full_like expand_as copy "
        "absolute acosh arctan asinh atanh divide exp2 fill fmax fmin greater hypot less logaddexp negative "
        "rand_like randn_like empty_like sgn sinc special_erf special_expit subtract trunc xlogy",
        _trace_elementwise,
    ),
    ("mul div", _trace_scaling),
    ("add", _trace_add),
    (
        "alias clone contiguous detach lift_fresh_copy to _to_copy type_as dropout feature_dropout alpha_dropout "
        "feature_alpha_dropout",
        lambda tracer, call: rules.propagate_identity(tracer, call.input, call.output),
    ),
    ("prelu", _trace_prelu),
    ("glu", _trace_glu),
    (
        "linear",
        lambda tracer, call: layer_rules.propagate_linear(
            tracer, (call.input, call[1]), call[2], call.output, (False, True)
        ),
    ),
    ("addmm baddbmm", _trace_addmm),
    ("matmul mm bmm mv", lambda tracer, call: layer_rules.propagate_matmul(tracer, call.input, call[1], call.output)),
    ("tensordot", _trace_tensordot),
    ("bilinear", _trace_bilinear),
    ("einsum", lambda tracer, call: layer_rules.propagate_einsum(tracer, call[0], call[1], call.output)),
    (
        "conv1d conv2d conv3d",
        lambda tracer, call: _trace_convolution(
            tracer, call, padding=call[4], dilation=call[5], groups=call[6], transposed=False
        ),
    ),
    (
        "conv_transpose1d conv_transpose2d conv_transpose3d",
        lambda tracer, call: _trace_convolution(
            tracer, call, padding=0, dilation=call[7], groups=call[6], transposed=True
        ),
    ),
    (
        "convolution",
        lambda tracer, call: _trace_convolution(
            tracer, call, padding=call[4], dilation=call[5], groups=call[8], transposed=call[6]
        ),
    ),
    ("lstm gru rnn_tanh rnn_relu", _trace_recurrent),
    ("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell", _trace_recurrent_cell),
    ("embedding", lambda tracer, call: layer_rules.propagate_gather(tracer, call.input, call[1], call.output, 0)),
    ("embedding_bag", _trace_embedding_bag),
    (
        "scaled_dot_product_attention",
        lambda tracer, call: rules.propagate_attention(tracer, [call.input, call[1], call[2]], call[3], call.output),
    ),
    (
        "batch_norm _native_batch_norm_legit_no_training",
        lambda tracer, call: rules.propagate_batch_norm(
            tracer, call.input, call.output, [call[index] for index in range(1, 5)]
        ),
    ),
    ("layer_norm native_layer_norm rms_norm", _trace_layer_norm),
    ("group_norm", _trace_group_norm),
    ("instance_norm", _trace_instance_norm),
    (
        "softmax log_softmax _softmax _log_softmax _safe_softmax",
        lambda tracer, call: rules.propagate_softmax(tracer, call.input, call.output, [call[1]]),
    ),
    ("cosine_similarity", _trace_cosine_similarity),
    ("cumsum", lambda tracer, call: rules.propagate_mixing(tracer, call.input, call.output, [call[1]])),
    ("amax amin logsumexp max mean median min prod std sum var var_mean std_mean", _create_reduction_rule(1)),
    ("norm linalg_norm linalg_vector_norm", _create_reduction_rule(2)),
    (
        " ".join(
            f"{pool}{rank}d{suffix}"
            for pool in ("max_pool", "avg_pool", "adaptive_avg_pool", "adaptive_max_pool", "upsample_nearest")
            for rank in (1, 2, 3)
            for suffix in (["", "_with_indices"] if pool == "max_pool" else [""])
        )
        + " upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d _adaptive_avg_pool2d",
        _trace_spatial,
    ),
    ("pad constant_pad_nd reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d", _trace_pad),
    ("tril triu", lambda tracer, call: rules.propagate_resize(tracer, call.input, call.output, [-2, -1])),
    ("flip", lambda tracer, call: rules.propagate_flip(tracer, call.input, call.output, call[1])),
    (
        "pixel_shuffle pixel_unshuffle",
        lambda tracer, call: rules.propagate_pixel_shuffle(tracer, call.input, call.output, interleaved=True),
    ),
    (
        "select_scatter slice_scatter",
        lambda tracer, call: rules.propagate_index_put(tracer, call.input, call[1], call.output, [call[2]]),
    ),
    (
        "roll",
        lambda tracer, call: rules.propagate_resize(
            tracer, call.input, call.output, call.get_axes(2) or range(tracer.get_rank(call.input))
        ),
    ),
    ("view _unsafe_view reshape view_as reshape_as flatten unflatten squeeze unsqueeze", _trace_reshape),
    ("permute", lambda tracer, call: rules.propagate_permute(tracer, call.input, call.output, call[1])),
    ("t mT transpose swapaxes swapdims", _trace_transpose),
    (
        "numpy_T",
        lambda tracer, call: rules.propagate_permute(
            tracer, call.input, call.output, range(tracer.get_rank(call.input))[::-1]
        ),
    ),
    ("movedim moveaxis", _trace_movedim),
    ("cat concat concatenate", lambda tracer, call: rules.propagate_concat(tracer, call[0], call.output, call[1])),
    (
        "hstack",
        lambda tracer, call: rules.propagate_concat(
            tracer, call[0], call.output, min(1, tracer.get_rank(call.output) - 1)
        ),
    ),
    ("stack", lambda tracer, call: rules.propagate_stack(tracer, call[0], call.output, call[1])),
    (
        "chunk split split_with_sizes tensor_split",
        lambda tracer, call: rules.propagate_split(tracer, call.input, call.op.outputs, call[2]),
    ),
    (
        "slice narrow",
        lambda tracer, call: rules.propagate_slice(tracer, call.input, call.output, {call[1]: get_slice(call)}),
    ),
    ("select unbind", _trace_select),
    (
        "index_select",
        lambda tracer, call: layer_rules.propagate_gather(tracer, call.input, call[2], call.output, call[1]),
    ),
    ("index", _trace_index),
    ("index_add index_copy", _trace_index_add),
    (
        "gather scatter scatter_add scatter_reduce",
        lambda tracer, call: rules.propagate_gather_elements(tracer, call.tensor_inputs, [call.output], call[1]),
    ),
    ("sort", _trace_sort),
    ("topk", lambda tracer, call: rules.propagate_gather_elements(tracer, [call.input], call.op.outputs, call[2])),
    ("unfold", lambda tracer, call: rules.propagate_unfold(tracer, call.input, call.output, call[1])),
    ("im2col", _trace_im2col),
    (
        "grid_sampler grid_sampler_2d",
        lambda tracer, call: rules.propagate_grid_sample(tracer, call.input, call[1], call.output),
    ),
    ("expand broadcast_to", lambda tracer, call: rules.propagate_elementwise(tracer, [call.input], call.output)),
    ("repeat tile", lambda tracer, call: rules.propagate_tile(tracer, call.input, call.output)),
    ("repeat_interleave", _trace_repeat_interleave),
    (
        "zeros ones full new_zeros new_ones new_full",
        lambda tracer, call: rules.propagate_elementwise(tracer, [], call.output),
    ),
    ("sym_size sym_numel", lambda tracer, call: None),
)
