"""Propagation rules for operators with a weight matrix. Each use of a weight is recorded as a Layer."""

import math
from collections.abc import Hashable, Sequence

import numpy as np

from nnslim.graph import rules
from nnslim.graph.dependency_graph import ConvWindow, Layer, Shape
from nnslim.graph.reshape_rules import merge_axes
from nnslim.graph.tracer import Axis, DependencyTracer, UnsupportedOperatorError

Subscripts = Sequence[Hashable]  # an einsum label for each axis; broadcast axes have negative integer labels


def propagate_matmul(
    tracer: DependencyTracer, left: str, right: str, output: str, transposed: tuple[bool, bool] = (False, False)
) -> Layer | None:
    """Propagate through `left @ right`, and return the layer if one operand is a weight.

    `transposed` says for each operand whether its last two axes are swapped first.
    """

    def get_subscripts(name: str, matrix_labels: str, is_transposed: bool) -> list[Hashable]:
        rank = tracer.get_rank(name)
        if rank == 1:
            return ["k"]
        return [*range(2 - rank, 0), *(matrix_labels[::-1] if is_transposed else matrix_labels)]

    left_subscripts = get_subscripts(left, "mk", transposed[0])
    right_subscripts = get_subscripts(right, "kn", transposed[1])
    batch_labels = range(2 - max(tracer.get_rank(left), tracer.get_rank(right)), 0)
    matrix_labels = [label for label in "mn" if label in left_subscripts + right_subscripts]
    return propagate_contraction(
        tracer,
        operands=[(left, left_subscripts), (right, right_subscripts)],
        output=output,
        output_subscripts=[*batch_labels, *matrix_labels],
    )


def propagate_einsum(tracer: DependencyTracer, equation: str, operands: Sequence[str], output: str) -> None:
    """Propagate through the einsum `equation`, in explicit or implicit form."""

    def parse_subscripts(term: str, name: str) -> list[Hashable]:
        prefix, ellipsis, suffix = term.partition("...")
        broadcast_labels = range(len(prefix + suffix) - tracer.get_rank(name), 0) if ellipsis else ()
        return [*prefix, *broadcast_labels, *suffix]

    input_terms, arrow, output_term = equation.replace(" ", "").partition("->")
    if not arrow:
        free_labels = sorted(label for label in input_terms if label.isalpha() and input_terms.count(label) == 1)
        output_term = "..." + "".join(free_labels)
    terms = zip(operands, input_terms.split(","), strict=True)
    propagate_contraction(
        tracer,
        operands=[(name, parse_subscripts(term, name)) for name, term in terms],
        output=output,
        output_subscripts=parse_subscripts(output_term, output),
    )


def propagate_contraction(
    tracer: DependencyTracer, operands: Sequence[tuple[str, Subscripts]], output: str, output_subscripts: Subscripts
) -> Layer | None:
    """Propagate through a product of `operands` that sums over the labels missing from `output_subscripts`.

    Return the layer if the product is a linear map of one activation by one weight.
    """
    axes_by_label: dict[Hashable, list[Axis]] = {}
    for name, subscripts in operands:
        for label, axis, size in zip(subscripts, tracer.get_axes(name), tracer.get_shape(name), strict=True):
            if size > 1:
                axes_by_label.setdefault(label, []).append(axis)
    tied_axes = {label: tracer.tie_axes(axes) for label, axes in axes_by_label.items()}
    tracer.set_axes(output, [tied_axes.get(label, "") for label in output_subscripts])
    weights = [operand for operand in operands if tracer.get_view(operand[0])]
    activations = [operand for operand in operands if operand[0] in tracer.flow.input_dependent]
    if len(operands) == 2 and len(weights) == len(activations) == 1:
        _, weight_subscripts = weights[0]
        _, input_subscripts = activations[0]
        contracted_labels = [label for label in input_subscripts if label not in output_subscripts]
        if contracted_labels and set(contracted_labels) == set(weight_subscripts) - set(output_subscripts):
            return _add_dense_layer(
                tracer,
                input_operand=activations[0],
                weight_operand=weights[0],
                output=output,
                contracted_labels=contracted_labels,
                tied_axes=tied_axes,
            )
    for name, subscripts in operands:
        tracer.declare_parameter(name, "weight")
        contracted_axes = [index for index, label in enumerate(subscripts) if label not in output_subscripts]
        rules.mark_axes_inexact(tracer, name, contracted_axes)
    return None


def _add_dense_layer(
    tracer: DependencyTracer,
    input_operand: tuple[str, Subscripts],
    weight_operand: tuple[str, Subscripts],
    output: str,
    contracted_labels: list[Hashable],
    tied_axes: dict[Hashable, Axis],
) -> Layer:
    """Record a contraction as a fully connected layer. Batch labels of the weight make it block-diagonal."""
    source, input_subscripts = input_operand
    weight, weight_subscripts = weight_operand
    input_shape = tracer.get_shape(source)
    label_sizes = dict(zip(weight_subscripts, tracer.get_shape(weight), strict=True))
    batch_labels = [
        label
        for label in weight_subscripts
        if label in input_subscripts and label not in contracted_labels and label_sizes[label] > 1
    ]
    column_labels = batch_labels + contracted_labels
    if any(input_shape[input_subscripts.index(label)] != label_sizes[label] for label in column_labels):
        raise UnsupportedOperatorError
    row_labels = batch_labels + [label for label in weight_subscripts if label not in column_labels]
    for label in batch_labels:
        tied_axes[label] = tracer.mark_unprunable(tied_axes[label])

    def flatten_axes(labels: list[Hashable]) -> np.ndarray:
        sizes = [label_sizes[label] for label in labels]
        merged_axis = merge_axes(tracer, [tied_axes.get(label, "") for label in labels], sizes)
        return tracer.materialize_ids(merged_axis, math.prod(sizes))

    row_ids = flatten_axes(row_labels)
    column_ids = flatten_axes(column_labels)
    return add_layer(
        tracer,
        kind="fc",
        source=(source, tuple(input_subscripts.index(label) for label in column_labels)),
        matrix=(weight, [weight_subscripts.index(label) for label in row_labels + contracted_labels]),
        output=output,
        row_ids=row_ids,
        column_ids=column_ids,
        position_count=math.prod(input_shape) / len(column_ids),
        block_count=math.prod(label_sizes[label] for label in batch_labels),
    )


def add_layer(
    tracer: DependencyTracer,
    kind: str,
    source: tuple[str, Shape],
    matrix: tuple[str, Sequence[int]],
    output: str,
    row_ids: np.ndarray,
    column_ids: np.ndarray,
    *,
    position_count: float,
    block_count: int = 1,
    window: ConvWindow | None = None,
    mixes_inputs: bool = True,
    is_feedback: bool = False,
) -> Layer:
    """Record and return a Layer. The keyword-only parameters are fields of Layer.

    `source` is the input value and its axes that form the columns. `matrix` is the weight value and the permutation
    that orders its axes as rows, columns, kernel positions.
    """
    input_name, input_axes = source
    weight, axis_order = matrix
    view = tracer.get_view(weight)
    if view is None:
        raise UnsupportedOperatorError
    weight_shape = tracer.get_shape(weight)
    if len(axis_order) > len(weight_shape):  # a transposed convolution stores its blocks along the column axis
        view = view.append_operation("reshape", (block_count, -1, *weight_shape[1:]))
    view = view.append_operation("permute", tuple(axis_order))
    block_width = len(column_ids) // block_count
    shape = (len(row_ids), block_width, math.prod(weight_shape) // (len(row_ids) * block_width))
    layer = Layer(
        name="",
        kind=kind,
        input=input_name,
        input_axes=input_axes,
        output=output,
        weight=view.append_operation("reshape", shape),
        shape=shape,
        row_units=row_ids,
        column_units=column_ids,
        position_count=position_count,
        block_count=block_count,
        window=window,
        mixes_inputs=mixes_inputs,
        is_feedback=is_feedback,
    )
    tracer.declare_parameter(weight, "weight")
    tracer.layers.append(layer)
    if kind in ("fc", "conv"):
        tracer.pointwise_producers[output] = layer
        tracer.linear_producers[output] = layer
    return layer


def propagate_linear(
    tracer: DependencyTracer,
    operands: tuple[str, str],
    bias: str | None,
    output: str,
    transposed: tuple[bool, bool],
    alpha: float = 1,
    beta: float = 1,
) -> None:
    """Propagate through `alpha * operands[0] @ operands[1] + beta * bias`."""
    layer = propagate_matmul(tracer, *operands, output=output, transposed=transposed)
    if bias:
        rules.propagate_elementwise(tracer, [output, bias], output)
        tracer.operators.pop(output)
        set_bias(tracer, layer if beta else None, bias)
    if layer and (alpha, beta) != (1, 1):
        del tracer.linear_producers[output]
        layer.bias_gain = alpha / (beta if bias and beta else 1)


def set_bias(tracer: DependencyTracer, layer: Layer | None, bias: str) -> None:
    """Declare `bias` as a parameter, and assign it to `layer` if it is stored and has one element per row."""
    tracer.declare_parameter(bias, "bias")
    if layer and (view := tracer.get_view(bias)) and math.prod(tracer.get_shape(bias)) == len(layer.row_units):
        layer.bias = view.append_operation("reshape", (-1,))


def propagate_add(tracer: DependencyTracer, inputs: Sequence[str], output: str) -> None:
    """Propagate through an elementwise sum, and record the bias or residual connection that it gives a layer."""
    rules.propagate_elementwise(tracer, inputs, output)
    record_residual_sum(tracer, inputs, output)
    if len(inputs) != 2:
        return
    for source, addend in (inputs, inputs[::-1]):
        layer = tracer.pointwise_producers.get(source)
        if layer is None or tracer.flow.use_counts[source] > 1:
            continue
        if source == layer.output and tracer.get_view(addend):
            attach_added_bias(tracer, source, addend)
            if output in tracer.pointwise_producers:
                tracer.linear_producers[output] = layer
        elif (
            (source in tracer.linear_producers or source in tracer.scaled_producers)
            and addend in tracer.flow.input_dependent
            and tracer.get_shape(addend) == tracer.get_shape(source)
        ):
            layer.residual = addend


def record_residual_sum(tracer: DependencyTracer, operands: Sequence[str], output: str) -> None:
    """Record the sum if `operands` are two activations with the shape of `output`."""
    if len(operands) == 2 and all(
        name in tracer.flow.input_dependent and tracer.get_shape(name) == tracer.get_shape(output) for name in operands
    ):
        tracer.residual_sums.append(((operands[0], operands[1]), output))


def attach_added_bias(tracer: DependencyTracer, source: str, bias: str) -> None:
    """Assign `bias`, a stored vector added to `source`, to the layer that produces `source` if that has no bias."""
    layer = tracer.pointwise_producers.get(source)
    if not layer or source != layer.output or layer.bias or tracer.flow.use_counts[source] > 1:
        return
    if len(layer.row_units) == 1 or rules.is_row_vector(tracer, layer, bias):
        set_bias(tracer, layer, bias)


def propagate_conv(
    tracer: DependencyTracer, inputs: Sequence[str | None], output: str, group_count: int, window: ConvWindow | None
) -> None:
    """Propagate through a convolution on (batch, channels, ...), which is transposed if `window` is None.

    `inputs` is (input, weight, bias).
    """
    source, weight, bias = inputs
    assert source and weight
    view = tracer.get_view(weight)
    if view is None or tracer.get_rank(source) != tracer.get_rank(weight):
        raise UnsupportedOperatorError
    input_axes = tracer.get_axes(source)
    weight_axes = tracer.get_axes(weight)
    spatial_axes = [tracer.mark_unprunable(axis) for axis in input_axes[2:]]
    for kernel_axis in weight_axes[2:]:
        tracer.mark_unprunable(kernel_axis)
    input_shape = tracer.get_shape(source)
    output_shape = tracer.get_shape(output)
    input_channels = input_shape[1]
    output_channels = output_shape[1]
    column_ids = tracer.materialize_ids(input_axes[1], input_channels)
    row_ids = tracer.ids.allocate_ids(output_channels)
    # Axis 0 of the weight spans all channels of one side; axis 1 spans one group of the other side.
    ungrouped_ids, grouped_ids = (row_ids, column_ids) if window else (column_ids, row_ids)
    tracer.tie_axes([ungrouped_ids, weight_axes[0]])
    is_depthwise = group_count > 1 and group_count == input_channels
    can_slice_per_group = (
        not view.operations
        and (view.tensor in tracer.stored_tensors or weight in tracer.dequantized_sources)
        and tracer.flow.use_counts[weight] <= 1
    )
    group_axis = weight_axes[1]
    if is_depthwise:
        tracer.tie_axes([row_ids, np.repeat(column_ids, output_channels // input_channels)])
        tracer.mark_unprunable(group_axis)
    elif group_count == 1 or not can_slice_per_group:
        tracer.tie_axes([grouped_ids, group_axis if isinstance(group_axis, str) else np.tile(group_axis, group_count)])
    else:  # each group can keep different indices, so axis 1 has separate ids for each group
        aliases = [view.tensor, weight, *tracer.dequantized_sources.get(weight, ())]
        tracer.grouped_weight_ids |= dict.fromkeys(aliases, grouped_ids)
    if not is_depthwise:
        rules.require_equal_parts(tracer, row_ids, group_count)
        rules.require_equal_parts(tracer, column_ids, group_count)
    tracer.set_axes(output, [input_axes[0], row_ids, *spatial_axes])
    is_dense = window and group_count == 1 and window.size == input_shape[2:] and not any(window.padding)
    rank = tracer.get_rank(weight)
    layer = add_layer(
        tracer,
        kind="fc" if is_dense else "conv",
        source=(source, (1,)),
        matrix=(weight, range(rank) if window else [0, 2, 1, *range(3, rank + 1)]),
        output=output,
        row_ids=row_ids,
        column_ids=column_ids,
        position_count=math.prod(output_shape) / output_channels if window else math.prod(input_shape) / input_channels,
        block_count=group_count,
        window=window,
        mixes_inputs=not is_depthwise,
    )
    if bias:
        rules.tie_channel_vectors(tracer, output, axis=1, vectors=[bias])
        set_bias(tracer, layer, bias)


def add_embedding_layer(tracer: DependencyTracer, weight: str, indices: str, output: str) -> Axis:
    """Record a lookup of `indices` in the embedding matrix `weight`, and return its feature axis."""
    vocabulary_axis, feature_axis = tracer.get_axes(weight)
    tracer.mark_unprunable(vocabulary_axis)
    vocabulary_size, feature_count = tracer.get_shape(weight)
    add_layer(
        tracer,
        kind="embedding",
        source=(indices, ()),
        matrix=(weight, (1, 0)),
        output=output,
        row_ids=tracer.materialize_ids(feature_axis, feature_count),
        column_ids=tracer.materialize_ids("are looked up by index", vocabulary_size),
        position_count=0,
        mixes_inputs=False,
    )
    return feature_axis


def propagate_gather(tracer: DependencyTracer, source: str, indices: str, output: str, axis: int) -> None:
    """Propagate through a gather along `axis`. Input-dependent `indices` into a stored matrix are an embedding."""
    is_stored_matrix = tracer.get_view(source) and tracer.get_rank(source) == 2
    if is_stored_matrix and axis == 0 and indices in tracer.flow.input_dependent:
        add_embedding_layer(tracer, weight=source, indices=indices, output=output)
    rules.propagate_index_select(tracer, source, output, axis=axis, indices=[indices])
