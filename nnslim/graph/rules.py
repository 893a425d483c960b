"""Propagation rules for operators without a weight matrix. Each model format maps its operators onto these.

`source`, `inputs` and `output` are value names. A rule raises UnsupportedOperatorError for a call it does not cover.
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from nnslim.graph.dependency_graph import Layer, OutputGain
from nnslim.graph.tracer import IDENTITY_OPERATOR, Axis, AxisPartition, DependencyTracer, UnsupportedOperatorError


def propagate_elementwise(tracer: DependencyTracer, inputs: Sequence[str], output: str) -> None:
    """Tie the axes of `inputs` to those of `output`, except for broadcast axes."""
    shape = tracer.get_shape(output)
    output_axes: list[Axis] = []
    for index in range(-len(shape), 0):
        input_axes = [
            tracer.get_axes(name)[index]
            for name in inputs
            if tracer.get_rank(name) >= -index and tracer.get_shape(name)[index] == shape[index]
        ]
        output_axes.append(tracer.tie_axes(input_axes) if input_axes else tracer.ids.allocate_ids(shape[index]))
    tracer.set_axes(output, output_axes)
    tracer.record_operator(output)
    activations = [name for name in inputs if name in tracer.flow.input_dependent]
    producers = {tracer.pointwise_producers.get(name) for name in activations}
    if len(producers) == 1 and (layer := producers.pop()) and tracer.get_shape(activations[0]) == shape:
        tracer.pointwise_producers[output] = layer


def propagate_identity(tracer: DependencyTracer, source: str, output: str) -> None:
    """Propagate through a copy or a cast."""
    propagate_elementwise(tracer, [source], output)
    tracer.derive_view(source, output)
    tracer.operators[output] = IDENTITY_OPERATOR
    if source in tracer.linear_producers:
        tracer.linear_producers[output] = tracer.linear_producers[source]
    if source in tracer.scaled_producers:
        tracer.scaled_producers[output] = tracer.scaled_producers[source]


def tie_channel_vectors(tracer: DependencyTracer, source: str, axis: int, vectors: Iterable[str | None]) -> None:
    """Tie `axis` of `source` to the longest axis of each of `vectors`. Scalars and None are skipped."""
    for vector in vectors:
        if vector and np.prod(tracer.get_shape(vector)) > 1:
            longest_axis = int(np.argmax(tracer.get_shape(vector)))
            tracer.tie_axes([tracer.get_axes(source)[axis], tracer.get_axes(vector)[longest_axis]])


def mark_axes_inexact(tracer: DependencyTracer, source: str, axes: Iterable[int]) -> None:
    """Record that the operator mixes the indices of `axes`, so that pruning one index changes the others."""
    for index in axes:
        axis = tracer.get_axes(source)[index]
        if not isinstance(axis, str):
            tracer.ids.mark_inexact(axis, f"{tracer.current_operator} mixes its units")


def propagate_mixing(tracer: DependencyTracer, source: str, output: str, axes: Iterable[int]) -> None:
    """Propagate through a shape-preserving operator that mixes values along `axes`, such as a normalization."""
    mark_axes_inexact(tracer, source, axes)
    tracer.set_axes(output, tracer.get_axes(source))
    tracer.record_operator(output)


def propagate_softmax(tracer: DependencyTracer, source: str, output: str, axes: Sequence[int]) -> None:
    """Propagate through a softmax over `axes`. Above rank 2, the other axes are recorded as attention axes."""
    propagate_mixing(tracer, source, output, axes)
    rank = tracer.get_rank(source)
    if rank > 2:
        softmax_axes = {axis % rank for axis in axes}
        for index, axis in enumerate(tracer.get_axes(source)):
            if index not in softmax_axes and not isinstance(axis, str):
                tracer.attention_axes.append(axis)


def tie_affine_parameters(
    tracer: DependencyTracer, source: str, scale: str | None, shift: str | None, axis: int | None = None
) -> None:
    """Tie the `scale` and `shift` of a normalization to `axis` of `source`, or to its trailing axes if that is None."""
    for name, role in ((scale, "scale"), (shift, "shift")):
        tracer.declare_parameter(name, role)
        if axis is not None:
            tie_channel_vectors(tracer, source, axis, vectors=[name])
        elif name:
            for index in range(-tracer.get_rank(name), 0):
                if tracer.get_shape(name)[index] > 1:
                    tracer.tie_axes([tracer.get_axes(source)[index], tracer.get_axes(name)[index]])


def propagate_batch_norm(tracer: DependencyTracer, source: str, output: str, tensors: Sequence[str | None]) -> None:
    """Propagate through a batch norm over axis 1. `tensors` is (scale, shift, running mean, running variance)."""
    scale, shift, mean, variance = tensors
    tie_affine_parameters(tracer, source, scale=scale, shift=shift, axis=1)
    tie_channel_vectors(tracer, source, axis=1, vectors=[mean, variance])
    propagate_elementwise(tracer, [source], output)
    if mean and variance and (mean_view := tracer.get_view(mean)) and (variance_view := tracer.get_view(variance)):
        tracer.batch_norm_statistics.append((source, mean_view.tensor, variance_view.tensor))
        _record_gain(tracer, source, output, vectors=[scale, variance])


def propagate_multiply(tracer: DependencyTracer, inputs: Sequence[str], output: str) -> None:
    """Propagate through an elementwise product, and record a stored per-row factor as the gain of a layer."""
    propagate_elementwise(tracer, inputs, output)
    if len(inputs) == 2:
        for source, scale in (inputs, inputs[::-1]):
            _record_gain(tracer, source, output, vectors=[scale])


def _record_gain(tracer: DependencyTracer, source: str, output: str, vectors: Sequence[str | None]) -> None:
    """Record `vectors`, a scale and an optional variance, as the gain of the layer that produces `source`."""
    layer = tracer.linear_producers.get(source)
    if not layer or tracer.flow.use_counts[source] != 1:
        return
    if not all(is_row_vector(tracer, layer, name) for name in vectors if name):
        return
    views = [tracer.get_view(name) if name else None for name in vectors]
    if all(operation == "reshape" for view in views if view for operation, _ in view.operations):
        layer.gain = OutputGain(*(view.tensor if view else None for view in views))
        tracer.scaled_producers[output] = layer


def is_row_vector(tracer: DependencyTracer, layer: Layer, name: str) -> bool:
    """Return whether the value `name` is a stored vector with one element for each row of `layer`."""
    if not tracer.get_view(name):
        return False
    id_axes = [axis for axis in tracer.get_axes(name) if not isinstance(axis, str)]
    is_vector = len(id_axes) == 1 and len(id_axes[0]) == np.prod(tracer.get_shape(name))
    return is_vector and np.array_equal(tracer.ids.find_roots(id_axes[0]), tracer.ids.find_roots(layer.row_units))


def propagate_group_norm(tracer: DependencyTracer, source: str, output: str, group_count: int) -> None:
    """Propagate through a group norm, whose `group_count` channel groups must keep equal sizes."""
    propagate_mixing(tracer, source, output, axes=range(1, tracer.get_rank(source)))
    require_equal_parts(tracer, tracer.get_axes(source)[1], group_count)


def require_equal_parts(tracer: DependencyTracer, axis: Axis, part_count: int) -> None:
    """Require the `part_count` contiguous parts of `axis` to keep equal sizes."""
    if part_count > 1 and not isinstance(axis, str):
        reason = (
            f"are read in {part_count} equal parts by {tracer.current_operator}, and pruning cannot keep them equal"
        )
        tracer.partitions.append(AxisPartition(np.split(axis, part_count), is_balanced=True, reason=reason))


def propagate_reduction(tracer: DependencyTracer, source: str, output: str, axes: Iterable[int] | None) -> None:
    """Propagate through a reduction over `axes`, or over all axes if that is None."""
    rank = tracer.get_rank(source)
    reduced_axes = set(range(rank)) if axes is None else {axis % max(rank, 1) for axis in axes}
    mark_axes_inexact(tracer, source, reduced_axes & set(range(rank)))
    if reduced_axes >= set(range(2, rank)):
        tracer.pooled_values.add(output)
    keeps_dims = tracer.get_rank(output) == rank
    input_axes = tracer.get_axes(source)
    if keeps_dims:
        tracer.set_axes(output, ["" if index in reduced_axes else axis for index, axis in enumerate(input_axes)])
        tracer.record_operator(output)
    else:
        tracer.set_axes(output, [axis for index, axis in enumerate(input_axes) if index not in reduced_axes])


def propagate_permute(tracer: DependencyTracer, source: str, output: str, order: Sequence[int]) -> None:
    """Propagate through a permutation: axis i of `output` is axis `order[i]` of `source`."""
    order = tuple(int(axis) % tracer.get_rank(source) for axis in order)
    tracer.set_axes(output, [tracer.get_axes(source)[axis] for axis in order])
    tracer.derive_view(source, output, "permute", order)


def propagate_resize(tracer: DependencyTracer, source: str, output: str, axes: Iterable[int] = ()) -> None:
    """Propagate through pooling, padding or resizing. `axes` and every axis whose size changes become unprunable."""
    rank = tracer.get_rank(source)
    if rank != tracer.get_rank(output):
        raise UnsupportedOperatorError
    output_shape = tracer.get_shape(output)
    resized_axes = {axis % rank for axis in axes}
    resized_axes |= {index for index, size in enumerate(tracer.get_shape(source)) if size != output_shape[index]}
    output_axes = [
        tracer.mark_unprunable(axis) if index in resized_axes else axis
        for index, axis in enumerate(tracer.get_axes(source))
    ]
    tracer.set_axes(output, output_axes)


def propagate_pad(
    tracer: DependencyTracer, source: str, output: str, padding: Mapping[int, Sequence[int]], is_constant: bool
) -> None:
    """Propagate through `padding`, which maps an axis to its (leading, trailing) amounts.

    Constant padding is a concatenation with unprunable indices. Any other mode makes the axis unprunable.
    """
    axes = tracer.get_axes(source)
    for index, (leading, trailing) in padding.items():
        axis = axes[index]
        if isinstance(axis, str) or not is_constant or min(leading, trailing) < 0:
            axes[index] = tracer.mark_unprunable(axis) if leading or trailing else axis
        else:
            leading_ids = tracer.materialize_ids("are padding", leading)
            trailing_ids = tracer.materialize_ids("are padding", trailing)
            axes[index] = np.concatenate([leading_ids, axis, trailing_ids])
    tracer.set_axes(output, axes)


def propagate_unfold(tracer: DependencyTracer, source: str, output: str, axis: int) -> None:
    """Propagate through sliding windows along `axis`. A new last axis indexes the elements of a window."""
    axes = tracer.get_axes(source)
    axes[axis] = tracer.mark_unprunable(axes[axis])
    tracer.set_axes(output, [*axes, tracer.fixed_axis_reason])


def propagate_grid_sample(tracer: DependencyTracer, source: str, grid: str, output: str) -> None:
    """Propagate through sampling at the positions in `grid`. Only the channel axis remains prunable."""
    tracer.mark_values_unprunable([grid], [])
    input_axes = tracer.get_axes(source)
    output_axes = [axis if index == 1 else tracer.mark_unprunable(axis) for index, axis in enumerate(input_axes)]
    tracer.set_axes(output, output_axes)


def propagate_concat(tracer: DependencyTracer, inputs: Sequence[str], output: str, axis: int) -> None:
    """Concatenate the ids of `inputs` along `axis`, and tie their other axes."""
    rank = tracer.get_rank(output)
    inputs = [name for name in inputs if tracer.get_rank(name) == rank]  # torch.cat ignores empty 1-D tensors
    axis %= rank
    output_axes = [
        "" if index == axis else tracer.tie_axes(tracer.get_axes(name)[index] for name in inputs)
        for index in range(rank)
    ]
    segments = [(tracer.get_axes(name)[axis], tracer.get_shape(name)[axis]) for name in inputs]
    if all(isinstance(segment, str) for segment, _ in segments):
        output_axes[axis] = segments[0][0]
    else:
        output_axes[axis] = np.concatenate([tracer.materialize_ids(segment, size) for segment, size in segments])
    tracer.set_axes(output, output_axes)


def propagate_stack(tracer: DependencyTracer, inputs: Sequence[str], output: str, axis: int) -> None:
    """Tie all axes of `inputs`, and insert a fixed axis at `axis`."""
    output_axes = [
        tracer.tie_axes(tracer.get_axes(name)[index] for name in inputs) for index in range(tracer.get_rank(inputs[0]))
    ]
    output_axes.insert(axis % tracer.get_rank(output), tracer.fixed_axis_reason)
    tracer.set_axes(output, output_axes)


def propagate_slice(tracer: DependencyTracer, source: str, output: str, spans: Mapping[int, slice]) -> None:
    """Propagate through slicing. `spans` maps an axis to its slice."""
    axes = tracer.get_axes(source)
    slices = [slice(None)] * tracer.get_rank(source)
    for index, span in spans.items():
        slices[index] = span
        axis = axes[index]
        if isinstance(axis, str) or span.indices(len(axis)) == (0, len(axis), 1):
            continue
        step = span.step or 1
        if span.indices(len(axis)) == (len(axis) - 1, -1, -1):
            axes[index] = axis[::-1]
        elif step > 0 and len(axis) % step == 0:
            tracer.tie_axes(axis.reshape(-1, step).T)  # a strided slice stays aligned only if entire strides are pruned
            axes[index] = axis[span]
            tracer.partitions.append(AxisPartition([axis[span]], is_balanced=False))
        else:
            axes[index] = tracer.mark_unprunable(axis)
    tracer.set_axes(output, axes)
    tracer.derive_view(source, output, "slice", tuple(slices))


def propagate_flip(tracer: DependencyTracer, source: str, output: str, axes: Iterable[int]) -> None:
    """Reverse the ids of `source` along `axes`."""
    flipped_axes = {axis % tracer.get_rank(source) for axis in axes}
    output_axes = [
        axis[::-1] if index in flipped_axes and not isinstance(axis, str) else axis
        for index, axis in enumerate(tracer.get_axes(source))
    ]
    tracer.set_axes(output, output_axes)


def propagate_split(tracer: DependencyTracer, source: str, outputs: Sequence[str], axis: int) -> None:
    """Propagate through a split along `axis`. Equally sized `outputs` are pruned equally where possible."""
    sizes = [tracer.get_shape(output)[axis] for output in outputs]
    for output, size, stop in zip(outputs, sizes, np.cumsum(sizes).tolist(), strict=True):
        propagate_slice(tracer, source, output, spans={axis: slice(stop - size, stop)})
    if len(set(sizes)) == 1 and not isinstance(split_axis := tracer.get_axes(source)[axis], str):
        tracer.partitions.append(AxisPartition(np.split(split_axis, len(sizes)), is_balanced=True))


def propagate_index_select(
    tracer: DependencyTracer, source: str, output: str, axis: int, indices: Sequence[str] = (), axis_count: int = 1
) -> None:
    """Propagate through indexing of `axis_count` adjacent axes, starting at `axis`.

    The indexed axes become unprunable, and the axes of the index tensors `indices` replace them in `output`.
    """
    axes = tracer.get_axes(source)
    axis %= len(axes)
    reasons = [tracer.mark_unprunable(indexed_axis) for indexed_axis in axes[axis : axis + axis_count]]
    tracer.mark_values_unprunable(indices, [])
    index_rank = tracer.get_rank(output) - len(axes) + axis_count
    tracer.set_axes(output, [*axes[:axis], *reasons[:1] * index_rank, *axes[axis + axis_count :]])


def propagate_gather_elements(
    tracer: DependencyTracer, operands: Sequence[str], outputs: Sequence[str], axis: int
) -> None:
    """Propagate through gather, scatter or sort along `axis`, which becomes unprunable. The other axes are tied."""
    rank = tracer.get_rank(outputs[0])
    output_shape = tracer.get_shape(outputs[0])
    other_indices = [index for index in range(rank) if index != axis % rank]
    if any(
        tracer.get_rank(name) != rank or tracer.get_shape(name)[index] != output_shape[index]
        for name in operands
        for index in other_indices
    ):
        raise UnsupportedOperatorError
    output_axes = []
    for index in range(rank):
        axes: list[Axis] = [] if index in other_indices else [tracer.fixed_axis_reason]
        axes += [tracer.get_axes(name)[index] for name in operands]
        output_axes.append(tracer.tie_axes(axes))
    for output in outputs:
        tracer.set_axes(output, output_axes)


def propagate_tile(tracer: DependencyTracer, source: str, output: str, interleaved: bool = False) -> None:
    """Repeat the ids of `source` to the shape of `output`: per element if `interleaved`, otherwise per axis."""
    repeat_ids = np.repeat if interleaved else np.tile
    new_axis_count = tracer.get_rank(output) - tracer.get_rank(source)
    output_axes: list[Axis] = [tracer.fixed_axis_reason] * new_axis_count
    for axis, size in zip(tracer.get_axes(source), tracer.get_shape(output)[len(output_axes) :], strict=True):
        if not isinstance(axis, str) and size != len(axis):
            axis = repeat_ids(axis, size // len(axis))
        output_axes.append(axis)
    tracer.set_axes(output, output_axes)


def propagate_pixel_shuffle(tracer: DependencyTracer, source: str, output: str, interleaved: bool) -> None:
    """Propagate through space-to-depth or depth-to-space. If `interleaved`, a channel's sub-pixels are adjacent."""
    *leading_axes, channel_axis, height_axis, width_axis = tracer.get_axes(source)
    input_channels = tracer.get_shape(source)[-3]
    output_channels = tracer.get_shape(output)[-3]
    if not isinstance(channel_axis, str):
        if output_channels > input_channels:
            repeat_ids = np.repeat if interleaved else np.tile
            channel_axis = repeat_ids(channel_axis, output_channels // input_channels)
        elif interleaved:
            channel_axis = tracer.tie_axes(channel_axis.reshape(output_channels, -1).T)
        else:
            channel_axis = tracer.tie_axes(channel_axis.reshape(-1, output_channels))
    spatial_axes = [tracer.mark_unprunable(height_axis), tracer.mark_unprunable(width_axis)]
    tracer.set_axes(output, [*leading_axes, channel_axis, *spatial_axes])


def propagate_index_put(tracer: DependencyTracer, source: str, updates: str, output: str, axes: Iterable[int]) -> None:
    """Propagate through assignment of `updates` to indices along `axes` of `source`, which become unprunable.

    The other axes of `source` are tied to the trailing axes of `updates`.
    """
    indexed_axes = {axis % tracer.get_rank(source) for axis in axes}
    output_axes = tracer.get_axes(source)
    update_axes = tracer.get_axes(updates)
    if len(update_axes) == len(output_axes):
        for index in indexed_axes:
            tracer.mark_unprunable(update_axes[index])
        update_axes = [axis for index, axis in enumerate(update_axes) if index not in indexed_axes]
    for index in reversed(range(len(output_axes))):
        if index in indexed_axes:
            output_axes[index] = tracer.mark_unprunable(output_axes[index])
        else:
            output_axes[index] = tracer.tie_axes([output_axes[index], update_axes.pop()])
    for unmatched_axis in update_axes:
        tracer.mark_unprunable(unmatched_axis)
    tracer.set_axes(output, output_axes)


def propagate_attention(tracer: DependencyTracer, inputs: Sequence[str], mask: str | None, output: str) -> None:
    """Propagate through scaled dot-product attention, including grouped-query attention.

    `inputs` is (query, key, value), each of shape (..., heads, positions, features).
    """
    query, key, value = inputs
    leading_axes: list[Axis] = []
    for index in range(-tracer.get_rank(query), -2):
        size = tracer.get_shape(query)[index]
        operand_axes = [tracer.get_axes(query)[index]]
        for name in filter(None, (key, value, mask)):
            if tracer.get_rank(name) >= -index and tracer.get_shape(name)[index] > 1:
                axis = tracer.get_axes(name)[index]
                operand_axes.append(axis if isinstance(axis, str) else np.repeat(axis, size // len(axis)))
        leading_axes.append(tracer.tie_axes(operand_axes))
    tracer.attention_axes += [axis for axis in leading_axes if not isinstance(axis, str)]
    for name in (query, key):
        tracer.mark_unprunable(tracer.get_axes(name)[-1])  # the default scale depends on the head dimension
    position_axes = [tracer.mark_unprunable(tracer.get_axes(name)[-2]) for name in inputs]
    if mask:
        for axis in tracer.get_axes(mask)[-2:]:
            tracer.mark_unprunable(axis)
    tracer.set_axes(output, [*leading_axes, position_axes[0], tracer.get_axes(value)[-1]])
