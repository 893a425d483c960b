"""Translate RECURRENT_OP to ONNX's LSTM, GRU and RNN operators, which accept any sequence length."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
from onnxscript import opset18
from onnxscript.optimizer import fold_constants, remove_unused_nodes

from nnslim.formats.torch.recurrent_op import RECURRENT_OP

op: Any = opset18  # its annotations omit the Python literals that it accepts
# For each of ONNX's gates, its index in PyTorch's order.
GATE_ORDERS = {"lstm": (0, 3, 1, 2), "gru": (1, 0, 2), "rnn_tanh": (0,), "rnn_relu": (0,)}
ONNX_OPERATORS = {"lstm": "LSTM", "gru": "GRU", "rnn_tanh": "RNN", "rnn_relu": "RNN"}


def _translate_recurrent(
    input: Any,
    states: Sequence[Any],
    weights: Sequence[Any],
    has_biases: bool,
    layer_count: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
    kind: str,
    lengths: Any = None,
) -> list[Any]:
    direction_count = 1 + bidirectional
    weights_per_direction = len(weights) // layer_count // direction_count
    if weights_per_direction != 2 + 2 * has_biases:
        raise NotImplementedError("ONNX has no LSTM with proj_size")
    hidden_size = int(weights[1].shape[1])
    attributes: dict[str, Any] = {"direction": "bidirectional" if bidirectional else "forward"}
    if kind == "gru":
        attributes["linear_before_reset"] = 1
    elif kind == "rnn_relu":
        attributes["activations"] = ["Relu"] * direction_count
    row_order = [gate * hidden_size + row for gate in GATE_ORDERS[kind] for row in range(hidden_size)]

    def stack_directions(first_direction: int, weight_index: int) -> Any:
        directions = range(first_direction, first_direction + direction_count)
        tensors = [op.Unsqueeze(weights[index * weights_per_direction + weight_index], [0]) for index in directions]
        return op.Gather(op.Concat(*tensors, axis=0), row_order, axis=1)

    sequence: Any = op.Transpose(input, perm=[1, 0, 2]) if batch_first else input
    sequence_lengths = None if lengths is None else op.Cast(lengths, to=ir.DataType.INT32)
    final_states = []
    for start in range(0, layer_count * direction_count, direction_count):
        input_weight, hidden_weight, *biases = (
            stack_directions(start, index) for index in range(weights_per_direction)
        )
        bias = op.Concat(*biases, axis=1) if biases else None
        initial_states = [op.Slice(state, [start], [start + direction_count], [0]) for state in states]
        inputs = [sequence, input_weight, hidden_weight, bias, sequence_lengths, *initial_states]
        outputs, *layer_states = getattr(op, ONNX_OPERATORS[kind])(*inputs, hidden_size=hidden_size, **attributes)
        sequence = op.Reshape(op.Transpose(outputs, perm=[0, 2, 1, 3]), [0, 0, -1])
        final_states.append(layer_states)
    sequence = op.Transpose(sequence, perm=[1, 0, 2]) if batch_first else sequence
    return [sequence, *(op.Concat(*parts, axis=0) for parts in zip(*final_states, strict=True))]


TRANSLATIONS: dict[Any, Any] = {RECURRENT_OP: _translate_recurrent}


def fold_recurrent_weights(model: ir.Model) -> None:
    """Store the reordered weights of each recurrent node. The exporter folds only small tensors."""
    pending = [value for node in model.graph if node.op_type in ONNX_OPERATORS.values() for value in node.inputs[1:4]]
    producers: set[ir.Node] = set()
    while pending:
        value = pending.pop()
        if value is not None and (node := value.producer()) is not None and node not in producers:
            producers.add(node)
            pending += node.inputs
    if producers:
        fold_constants(model, should_fold=producers.__contains__)
        remove_unused_nodes(model)
