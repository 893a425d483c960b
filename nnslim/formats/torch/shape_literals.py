"""Update the sizes that ATen ops hold as literal arguments after pruning."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from nnslim.formats.torch.program import AtenOp, ValueRef
from nnslim.formats.torch.rules import AtenCall, get_slice
from nnslim.graph.masks import PruningMask
from nnslim.graph.tracer import build_operator_table

aten = torch.ops.aten
LiteralUpdater = Callable[[AtenCall, PruningMask], AtenOp]


def update_shape_literals(op: AtenOp, scalars: Mapping[str, Any], mask: PruningMask) -> AtenOp:
    """Return `op` with its size arguments adjusted for `mask`. `scalars` holds the traced run's numeric values."""
    is_pruned = any(mask.get_axis_masks(name) for name in (*op.inputs[:1], *op.outputs))
    return UPDATERS[op.kind](AtenCall(op, scalars), mask) if is_pruned and op.kind in UPDATERS else op


def _create_shape_updater(argument_index: int) -> LiteralUpdater:
    """Return an updater for ops whose argument `argument_index` lists the sizes of consecutive output axes."""

    def update_shape(call: AtenCall, mask: PruningMask) -> AtenOp:
        sizes = list(call.op.args[argument_index])
        pruned_shape = mask.get_pruned_shape(call.output)
        if call.op.kind == "unflatten":
            first_axis = call[1] % len(mask.get_pruned_shape(call.input))
        else:
            first_axis = len(pruned_shape) - len(sizes)
        for index, size in enumerate(sizes):
            axis = first_axis + index
            if axis in mask.get_axis_masks(call.output) and size != -1:
                includes_batch = isinstance(size, ValueRef) and mask.has_repeated_units(call.output, axis)
                sizes[index] = -1 if includes_batch and -1 not in sizes else pruned_shape[axis]
        return call.op.replace_args({argument_index: sizes})

    return update_shape


def _update_slice(call: AtenCall, mask: PruningMask) -> AtenOp:
    original_slice = get_slice(call)
    bounds = mask.get_slice_bounds(call.input, call[1], original_slice)
    if bounds is None:
        return call.op
    return AtenOp(aten.slice.Tensor, (*call.op.args[:2], *bounds, original_slice.step or 1), outputs=call.op.outputs)


def _update_split(call: AtenCall, mask: PruningMask) -> AtenOp:
    axis = call[2]
    if axis % len(mask.get_pruned_shape(call.input)) not in mask.get_axis_masks(call.input):
        return call.op
    sizes = [mask.get_pruned_shape(output)[axis] for output in call.op.outputs]
    args = (call.op.args[0], sizes, axis)
    return AtenOp(aten.split_with_sizes.default, args, outputs=call.op.outputs, returns_sequence=True)


def _update_conv_groups(call: AtenCall, mask: PruningMask) -> AtenOp:
    groups_index = 8 if call.op.kind == "convolution" else 6
    is_depthwise = 1 < call[groups_index] == mask.structure.shapes[call.input][1]
    return call.op.replace_args({groups_index: mask.get_pruned_shape(call.input)[1]}) if is_depthwise else call.op


UPDATERS: dict[str, LiteralUpdater] = build_operator_table(
    ("view _unsafe_view reshape expand broadcast_to new_zeros new_ones new_full", _create_shape_updater(1)),
    ("layer_norm native_layer_norm rms_norm", _create_shape_updater(1)),
    ("zeros ones full", _create_shape_updater(0)),
    ("unflatten", _create_shape_updater(2)),
    ("slice narrow", _update_slice),
    ("chunk split split_with_sizes tensor_split", _update_split),
    ("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution", _update_conv_groups),
)
