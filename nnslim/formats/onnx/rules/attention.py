"""Dependency rules for operators that concatenate attention heads along their last axis."""

import numpy as np

from nnslim.formats.onnx.rules.call import NodeCall
from nnslim.graph import rules
from nnslim.graph.tracer import DependencyTracer, UnsupportedOperatorError

FIXED_CACHE_REASON = "are attention heads whose cache or bias has a fixed size"


def tie_heads(tracer: DependencyTracer, ids: np.ndarray, head_ids: np.ndarray) -> None:
    """Split `ids` into equal contiguous blocks, and tie each block to one of `head_ids`."""
    head_size = len(ids) // len(head_ids)
    tracer.tie_axes([ids, np.repeat(head_ids, head_size)])


def get_feature_ids(tracer: DependencyTracer, name: str) -> np.ndarray:
    """Return the ids of the last axis of the value `name`."""
    return tracer.materialize_ids(tracer.get_axes(name)[-1], tracer.get_shape(name)[-1])


def _trace_grouped_heads(
    tracer: DependencyTracer,
    call: NodeCall,
    qkv_ids: list[np.ndarray],
    query_head_count: int,
    cache_inputs: list[str],
    bias: str,
) -> None:
    """Tie each key/value head to its query heads.

    A cache fixes the key/value heads; each of them must then lose the same number of query heads.
    """
    kv_heads = tracer.ids.allocate_ids(call.get_attribute("kv_num_heads"))
    query_heads = tracer.ids.allocate_ids(query_head_count)
    for ids, head_ids in zip(qkv_ids, (query_heads, kv_heads, kv_heads), strict=True):
        tie_heads(tracer, ids, head_ids)
    tracer.attention_axes.append(query_heads)

    tracer.mark_values_unprunable(filter(None, cache_inputs), [], FIXED_CACHE_REASON)
    if any(cache_inputs) or any(tracer.flow.use_counts[output] for output in call.outputs[1:]):
        tracer.mark_unprunable(kv_heads, FIXED_CACHE_REASON)
        if query_head_count > len(kv_heads):
            rules.require_equal_parts(tracer, query_heads, len(kv_heads))
        else:
            tracer.mark_unprunable(query_heads, FIXED_CACHE_REASON)
    else:
        tie_heads(tracer, query_heads, kv_heads)

    if bias:
        for offset_from_end, axis in enumerate(reversed(tracer.get_axes(bias)), 1):
            is_head_axis = offset_from_end == 3 and tracer.get_shape(bias)[-offset_from_end] > 1
            if is_head_axis:
                tracer.tie_axes([query_heads, axis])
            else:
                tracer.mark_unprunable(axis)

    fixed_axis = tracer.fixed_axis_reason
    for output in call.outputs[1:]:
        tracer.set_axes(output, [fixed_axis, kv_heads, fixed_axis, fixed_axis])
    leading_axes = [tracer.mark_unprunable(axis) for axis in tracer.get_axes(call.first_input)[:2]]
    head_size = tracer.get_shape(call.first_output)[2] // query_head_count
    tracer.set_axes(call.first_output, [*leading_axes, np.repeat(query_heads, head_size)])


def trace_attention(tracer: DependencyTracer, call: NodeCall) -> None:
    """Trace the standard Attention operator, with 3-D or 4-D inputs."""
    if call.get_output(3):
        raise UnsupportedOperatorError
    query, key, value, mask, past_key, past_value, key_lengths = (call[index] for index in range(7))
    if tracer.get_rank(query) == 3:
        tracer.mark_values_unprunable(filter(None, [key_lengths]), [])
        for axis in tracer.get_axes(key)[:2] + tracer.get_axes(value)[:2]:
            tracer.mark_unprunable(axis)
        _trace_grouped_heads(
            tracer,
            call,
            qkv_ids=[get_feature_ids(tracer, name) for name in (query, key, value)],
            query_head_count=call.get_attribute("q_num_heads"),
            cache_inputs=[past_key, past_value],
            bias=mask,
        )
    elif len(call.inputs) > 3 + bool(mask) or len(call.outputs) > 1:
        raise UnsupportedOperatorError
    else:
        rules.propagate_attention(tracer, [query, key, value], mask, call.first_output)


def trace_group_query_attention(tracer: DependencyTracer, call: NodeCall) -> None:
    """Trace GroupQueryAttention, with separate or packed query, key and value inputs."""
    if call.get_output(3) or any(call[index] for index in range(11, len(call.node.inputs))):
        raise UnsupportedOperatorError
    query_width = tracer.get_shape(call.first_output)[2]
    key_end = (query_width + tracer.get_shape(call.first_input)[2]) // 2
    if call[1]:
        qkv_ids = [get_feature_ids(tracer, call[index]) for index in range(3)]
    else:
        qkv_ids = np.split(get_feature_ids(tracer, call.first_input), [query_width, key_end])
    tracer.mark_values_unprunable(filter(None, (call[index] for index in range(5, 10))), [])
    _trace_grouped_heads(
        tracer,
        call,
        qkv_ids=qkv_ids,
        query_head_count=call.get_attribute("num_heads"),
        cache_inputs=[call[3], call[4]],
        bias=call[10],
    )


def trace_rotary_embedding(tracer: DependencyTracer, call: NodeCall) -> None:
    """Trace RotaryEmbedding, which allows only whole heads to be pruned."""
    tracer.mark_values_unprunable(call.inputs[1:], [])
    rank = tracer.get_rank(call.first_input)
    if rank == 4:
        rules.propagate_resize(tracer, call.first_input, call.first_output, [0, 2, 3])
        return
    if rank != 3:
        raise UnsupportedOperatorError
    ids = get_feature_ids(tracer, call.first_input)
    head_count = call.get_attribute("num_heads") or len(ids) // (2 * tracer.get_shape(call[2])[-1])
    tie_heads(tracer, ids, tracer.ids.allocate_ids(head_count))
    leading_axes = [tracer.mark_unprunable(axis) for axis in tracer.get_axes(call.first_input)[:2]]
    tracer.set_axes(call.first_output, [*leading_axes, ids])
