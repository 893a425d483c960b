"""Rewrite recurrent ops into the single-layer form that their dependency rule expects. Outputs are unchanged."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from nnslim.formats.torch.program import AtenOp, AtenProgram, ValueRef
from nnslim.formats.torch.recurrent_op import RECURRENT_OPS

aten = torch.ops.aten
ZEROS_SIZE_ARGUMENT = {"zeros": 0, "new_zeros": 1}  # operator -> the index of its size argument
COPY_OPS = ("to", "_to_copy", "detach", "clone", "contiguous", "alias")


def get_direction_name(output_name: str, direction: int) -> str:
    """Return the value name of the forward (0) or backward (1) half of a bidirectional output."""
    return f"{output_name}.side{direction}"


def split_recurrent_layers(program: AtenProgram) -> AtenProgram:
    """Split each multi-layer recurrent op into one op per layer, so that the intermediate values have names.

    A bidirectional op is followed by a chunk op with one output per direction, which only reconstruction reads.
    """
    ops: list[AtenOp] = []
    for op in program.ops:
        if op.kind not in RECURRENT_OPS or not isinstance(op.args[2], list):  # another operator, or a packed sequence
            ops.append(op)
            continue
        layer_count = op.args[4]
        for layer_op in _iter_layer_ops(program, op) if layer_count > 1 else [op]:
            ops.append(layer_op)
            is_bidirectional = layer_op.kind in RECURRENT_OPS and layer_op.args[7]
            output_name = layer_op.outputs[0]
            halves = (get_direction_name(output_name, 0), get_direction_name(output_name, 1))
            if is_bidirectional and halves[0] not in program.dataflow.producer_index:
                ops.append(
                    AtenOp(aten.chunk.default, (ValueRef(output_name), 2, -1), outputs=halves, returns_sequence=True)
                )
    if len(ops) == len(program.ops):
        return program
    forward_halves = [
        name for op in ops for name in op.outputs if name == get_direction_name(name.rpartition(".")[0], 0)
    ]
    live_names = [*program.outputs, *program.auxiliary_outputs, *forward_halves]
    live_indices = replace(program, ops=ops).dataflow.find_required_nodes(live_names)
    return replace(program, ops=[ops[index] for index in live_indices])


def _iter_layer_ops(program: AtenProgram, op: AtenOp) -> Iterator[AtenOp]:
    """Yield the ops that compute the multi-layer recurrent `op` one layer at a time."""
    layer_input, initial_state, weights, has_biases, layer_count, dropout, _, is_bidirectional, batch_first = op.args
    has_cell_state = isinstance(initial_state, list)
    weights_per_layer = len(weights) // layer_count
    final_states = []
    for layer_index in range(layer_count):
        prefix = f"{op.outputs[0]}.layer{layer_index}"
        states = []
        for state_index, stacked_state in enumerate(initial_state if has_cell_state else [initial_state]):
            state_name = f"{prefix}.start{state_index}"
            states.append(ValueRef(state_name))
            yield from _iter_initial_state_ops(
                program, stacked_state, layer_index=layer_index, direction_count=1 + is_bidirectional, name=state_name
            )
        output_name = op.outputs[0] if layer_index == layer_count - 1 else prefix
        final_state_names = [f"{prefix}.last{state_index}" for state_index in range(len(states))]
        layer_state = states if has_cell_state else states[0]
        layer_weights = weights[layer_index * weights_per_layer : (layer_index + 1) * weights_per_layer]
        args = (layer_input, layer_state, layer_weights, has_biases, 1, 0.0, False, is_bidirectional, batch_first)
        yield AtenOp(op.target, args, op.kwargs, outputs=(output_name, *final_state_names), returns_sequence=True)
        layer_input = ValueRef(f"{prefix}.dropped")
        yield AtenOp(aten.dropout.default, (ValueRef(output_name), dropout, False), outputs=(layer_input.name,))
        final_states.append([ValueRef(name) for name in final_state_names])
    for output_name, layer_states in zip(op.outputs[1:], zip(*final_states, strict=True), strict=True):
        yield AtenOp(aten.cat.default, (list(layer_states), 0), outputs=(output_name,))


def _iter_initial_state_ops(
    program: AtenProgram, stacked_state: ValueRef, *, layer_index: int, direction_count: int, name: str
) -> Iterator[AtenOp]:
    """Yield the ops that compute one layer's initial state as the value `name`.

    A zero state is recreated for each layer rather than sliced, so that the layers' widths stay independent.
    """
    producer_index = program.dataflow.producer_index
    copy_ops: list[AtenOp] = []  # from `stacked_state` backward
    source = stacked_state
    while source.name in producer_index:
        op = program.ops[producer_index[source.name]]
        if op.kind in ZEROS_SIZE_ARGUMENT:
            size_index = ZEROS_SIZE_ARGUMENT[op.kind]
            size = [direction_count, *op.args[size_index][1:]]
            names = [name + "'" * distance for distance in range(len(copy_ops) + 1)]
            yield replace(op.replace_args({size_index: size}), outputs=(names[-1],))
            for distance, copy_op in reversed(list(enumerate(copy_ops))):
                yield replace(copy_op.replace_args({0: ValueRef(names[distance + 1])}), outputs=(names[distance],))
            return
        if op.kind not in COPY_OPS:
            break
        copy_ops.append(op)
        source = op.args[0]
    start = layer_index * direction_count
    yield AtenOp(aten.slice.Tensor, (stacked_state, 0, start, start + direction_count, 1), outputs=(name,))
