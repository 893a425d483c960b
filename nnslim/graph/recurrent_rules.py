"""Propagation rules for LSTM, GRU and RNN layers. A unit is one hidden state element and its row in each gate."""

import math
from collections.abc import Iterable

import numpy as np

from nnslim.graph import layer_rules
from nnslim.graph.dependency_graph import Layer, Shape
from nnslim.graph.tracer import DependencyTracer


def tie_hidden_state(
    tracer: DependencyTracer, state_ids: np.ndarray, tensors: Iterable[str | None], axis: int = -1
) -> None:
    """Tie `axis` of each of `tensors` to `state_ids`, which is tiled once per gate that the axis spans."""
    for name in filter(None, tensors):
        gate_count = tracer.get_shape(name)[axis] // len(state_ids)
        tracer.tie_axes([np.tile(state_ids, gate_count), tracer.get_axes(name)[axis]])


def mark_leading_axes_unprunable(tracer: DependencyTracer, names: Iterable[str | None]) -> None:
    """Mark all axes but the last (time, batch and direction) of the values in `names` unprunable."""
    for name in filter(None, names):
        for axis in tracer.get_axes(name)[:-1]:
            tracer.mark_unprunable(axis)


def add_gate_layer(
    tracer: DependencyTracer,
    state_ids: np.ndarray,
    source: tuple[str, Shape],
    weight: str,
    output: str,
    block_count: int = 1,
    is_feedback: bool = False,
) -> Layer:
    """Record a gate matrix `weight` of shape ([directions,] gates * hidden size, features).

    `source` is the input value, whose last axis holds the features, and the input axes that form the columns.
    """
    input_name, _ = source
    *leading_shape, feature_count = tracer.get_shape(weight)
    tie_hidden_state(tracer, state_ids, [weight], axis=-2)
    for axis in tracer.get_axes(weight)[:-2]:
        tracer.mark_unprunable(axis)
    mark_leading_axes_unprunable(tracer, [input_name])
    feature_axis = tracer.tie_axes([tracer.get_axes(input_name)[-1], tracer.get_axes(weight)[-1]])
    column_ids = np.tile(tracer.materialize_ids(feature_axis, feature_count), block_count)
    return layer_rules.add_layer(
        tracer,
        kind="recurrent",
        source=source,
        matrix=(weight, range(tracer.get_rank(weight))),
        output=output,
        row_ids=np.tile(state_ids, math.prod(leading_shape) // len(state_ids)),
        column_ids=column_ids,
        position_count=math.prod(tracer.get_shape(input_name)) / len(column_ids),
        block_count=block_count,
        is_feedback=is_feedback,
    )
