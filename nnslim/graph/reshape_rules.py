"""Propagates ids through a reshape, which splits axes into factors and merges factors into axes."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from nnslim.graph.dependency_graph import Shape
from nnslim.graph.tracer import Axis, AxisProduct, DependencyTracer, UnsupportedOperatorError


def propagate_reshape(tracer: DependencyTracer, source: str, output: str, inferred_axis: int | None = None) -> None:
    """Propagate ids from `source` to `output`. `inferred_axis`, the axis given as -1, is preferred for pruning."""
    input_shape = tracer.get_shape(source)
    output_shape = tracer.get_shape(output)
    if 0 in input_shape or math.prod(input_shape) != math.prod(output_shape):
        raise UnsupportedOperatorError
    output_axes: list[Axis] = [""] * len(output_shape)
    for input_indices, output_indices in _match_axis_runs(input_shape, output_shape):
        input_axes = [tracer.get_axes(source)[index] for index in input_indices]
        input_boundaries = np.cumprod([1, *(input_shape[index] for index in input_indices)]).tolist()
        output_boundaries = np.cumprod([1, *(output_shape[index] for index in output_indices)]).tolist()
        boundaries = sorted({*input_boundaries, *output_boundaries})
        if any(high % low for low, high in itertools.pairwise(boundaries)):  # no common factorization
            reasons = [tracer.mark_unprunable(axis) for axis in input_axes]
            for index in output_indices:
                output_axes[index] = reasons[0]
            continue
        factor_sizes = [high // low for low, high in itertools.pairwise(boundaries)]
        output_spans = dict(zip(output_indices, _get_factor_spans(output_boundaries, boundaries), strict=True))
        preferred_factor = -1
        if inferred_axis is not None and inferred_axis in output_spans:
            preferred_factor = output_spans[inferred_axis].stop - 1
        factors: list[Axis] = []
        for axis, span in zip(input_axes, _get_factor_spans(input_boundaries, boundaries), strict=True):
            factors += factorize_axis(tracer, axis, factor_sizes[span], preferred_index=preferred_factor - span.start)
        for index, span in output_spans.items():
            output_axes[index] = merge_axes(tracer, factors[span], factor_sizes[span])
    tracer.set_axes(output, output_axes)
    tracer.derive_view(source, output, "reshape", output_shape)


def _get_factor_spans(axis_boundaries: list[int], factor_boundaries: list[int]) -> list[slice]:
    """Return the range of factors that each axis covers. Both arguments are cumulative products of sizes."""
    return [
        slice(factor_boundaries.index(low), factor_boundaries.index(high))
        for low, high in itertools.pairwise(axis_boundaries)
    ]


def factorize_axis(tracer: DependencyTracer, axis: Axis, sizes: Sequence[int], preferred_index: int = -1) -> list[Axis]:
    """Split `axis` into axes of the given `sizes`. `preferred_index` breaks ties in `resolve_products`."""
    if isinstance(axis, str) or len(sizes) == 1:
        return [axis] * len(sizes)
    ids = axis.reshape(sizes)
    varying = [index for index in range(ids.ndim) if _is_varying_along(ids, index)]
    ids = ids[tuple(slice(None) if index in varying else 0 for index in range(ids.ndim))]
    factors = [ids] if len(varying) == 1 else [tracer.ids.allocate_ids(size) for size in ids.shape]
    if len(varying) > 1:
        preferred_factor = varying.index(preferred_index) if preferred_index in varying else None
        tracer.products.append(AxisProduct(ids, factors, preferred_factor))
    fixed_axis = tracer.fixed_axis_reason
    return [factors[varying.index(index)] if index in varying else fixed_axis for index in range(len(sizes))]


def merge_axes(tracer: DependencyTracer, axes: Sequence[Axis], sizes: Sequence[int]) -> Axis:
    """Flatten `axes`, which have the given `sizes`, into one axis."""
    factors = [axis for axis in axes if not isinstance(axis, str)]
    if not factors:
        return max(axes, key=len, default="")
    ids = factors[0]
    if len(factors) > 1:
        product_shape = [len(factor) for factor in factors]
        ids = tracer.ids.allocate_ids(math.prod(product_shape)).reshape(product_shape)
        tracer.products.append(AxisProduct(ids, factors))
    broadcast_shape = [1 if isinstance(axis, str) else size for axis, size in zip(axes, sizes, strict=True)]
    return np.broadcast_to(ids.reshape(broadcast_shape), sizes).ravel()


def resolve_products(tracer: DependencyTracer) -> None:
    """Select the prunable factor of each product. Products with tied candidates are resolved in a second pass."""
    selected_roots: set[int] = set()
    pending = tracer.products
    for defer_ties in (True, False):
        deferred = []
        for product in pending:
            roots = tracer.ids.find_roots(product.ids)
            scores = [
                (
                    not tracer.ids.is_unprunable(factor).all(),
                    _is_varying_along(roots, index),
                    tracer.ids.get_inexact_reason(factor) is None,
                    int(tracer.ids.find_roots(factor[:1])[0]) in selected_roots,
                )
                for index, factor in enumerate(product.factors)
            ]
            best_indices = [index for index, score in enumerate(scores) if score == max(scores)]
            if defer_ties and len(best_indices) > 1:
                deferred.append(product)
                continue
            selected_index = max(
                best_indices, key=lambda index: (index == product.preferred_index, len(product.factors[index]))
            )
            selected_roots.add(_tie_to_factor(tracer, product, selected_index))
        pending = deferred


def _tie_to_factor(tracer: DependencyTracer, product: AxisProduct, factor_index: int) -> int:
    """Tie `product` to one factor and mark the others unprunable. Return the root of that factor's first id."""
    factor = product.factors[factor_index]
    ids_by_unit = np.moveaxis(product.ids, factor_index, 0).reshape(len(factor), -1)
    tracer.ids.union(ids_by_unit.ravel(), np.repeat(factor, ids_by_unit.shape[1]))
    for index, other_factor in enumerate(product.factors):
        if index != factor_index:
            tracer.ids.mark_unprunable(other_factor, "share a reshaped axis with units that are pruned instead")
    return int(tracer.ids.find_roots(factor[:1])[0])


def _is_varying_along(ids: np.ndarray, axis: int) -> bool:
    return bool((ids != ids.take([0], axis)).any())


def _match_axis_runs(input_shape: Shape, output_shape: Shape) -> list[tuple[list[int], list[int]]]:
    """Return the shortest pairs of (input axes, output axes) that hold the same elements, skipping axes of size 1."""
    input_indices = [index for index, size in enumerate(input_shape) if size > 1]
    output_indices = [index for index, size in enumerate(output_shape) if size > 1]
    runs = []
    while input_indices:
        input_run = [input_indices.pop(0)]
        output_run = [output_indices.pop(0)]
        while True:
            input_size = math.prod(input_shape[index] for index in input_run)
            output_size = math.prod(output_shape[index] for index in output_run)
            if input_size == output_size:
                break
            if input_size < output_size:
                input_run.append(input_indices.pop(0))
            else:
                output_run.append(output_indices.pop(0))
        runs.append((input_run, output_run))
    return runs
