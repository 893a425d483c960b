"""LSTM, GRU and RNN in torch. See `registry` for the calling conventions."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nnslim.formats.onnx.torch_ops.layers import is_under_vmap

State = list[Tensor]


class DirectionWeights(NamedTuple):
    """The recurrent parameters and options of one direction."""

    recurrent: Tensor
    bias: Tensor
    peepholes: Tensor | None
    linear_before_reset: int
    activation: Callable[[Tensor], Tensor]


def _step_rnn(x: Tensor, state: State, weights: DirectionWeights) -> State:
    return [weights.activation(x + F.linear(state[0], weights.recurrent, weights.bias))]


def _step_gru(x: Tensor, state: State, weights: DirectionWeights) -> State:
    hidden = state[0]
    gate_width = 2 * hidden.shape[-1]
    gate_logits = x[:, :gate_width] + F.linear(hidden, weights.recurrent[:gate_width], weights.bias[:gate_width])
    update, reset = gate_logits.sigmoid().chunk(2, -1)
    recurrent_input = hidden if weights.linear_before_reset else reset * hidden
    recurrent_term = F.linear(recurrent_input, weights.recurrent[gate_width:], weights.bias[gate_width:])
    if weights.linear_before_reset:
        recurrent_term = reset * recurrent_term
    candidate = (x[:, gate_width:] + recurrent_term).tanh()
    return [candidate + update * (hidden - candidate)]


def _step_lstm(x: Tensor, state: State, weights: DirectionWeights) -> State:
    h, c = state
    i, o, f, g = (x + F.linear(h, weights.recurrent, weights.bias)).chunk(4, -1)
    peephole_i, peephole_o, peephole_f = (0, 0, 0) if weights.peepholes is None else weights.peepholes.chunk(3)
    c = (f + peephole_f * c).sigmoid() * c + (i + peephole_i * c).sigmoid() * g.tanh()
    return [(o + peephole_o * c).sigmoid() * c.tanh(), c]


class RecurrentCell(NamedTuple):
    """The step function and layout of one recurrent operator."""

    step: Callable[[Tensor, State, DirectionWeights], State]
    state_count: int
    activations: list[str]  # the ONNX defaults
    torch_gates: tuple[int, ...]  # the ONNX gate indices in torch's order


CELLS = {
    "RNN": RecurrentCell(_step_rnn, 1, ["Tanh"], (0,)),
    "GRU": RecurrentCell(_step_gru, 1, ["Sigmoid", "Tanh"], (1, 0, 2)),
    "LSTM": RecurrentCell(_step_lstm, 2, ["Sigmoid", "Tanh", "Tanh"], (0, 2, 3, 1)),
}


def _run_stepwise(
    cell: RecurrentCell, x: Tensor, state: State, weights: DirectionWeights, lengths: Tensor | None, backward: bool
) -> State:
    """Return the output sequence, followed by the final state. `x` is already multiplied by the input weights."""
    outputs = []
    for time, step_input in list(enumerate(x.unbind()))[:: -1 if backward else 1]:
        new_state = cell.step(step_input, state, weights)
        if lengths is None:
            state = new_state
            outputs.append(new_state[0])
        else:
            is_active = (time < lengths)[:, None]
            state = [torch.where(is_active, new, old) for new, old in zip(new_state, state, strict=True)]
            outputs.append(new_state[0] * is_active)
    return [torch.stack(outputs[::-1] if backward else outputs), *state]


def _run_fused(
    kernel_name: str, cell: RecurrentCell, x: Tensor, state: State, parameters: State, backward: bool
) -> State:
    """Return the same as `_run_stepwise` from torch's fused kernel, which is several times faster."""
    gates = cell.torch_gates
    parameter_chunks = (parameter.chunk(len(gates)) for parameter in parameters)
    parameters = [torch.cat([chunks[gate] for gate in gates]) for chunks in parameter_chunks]
    initial_state = [part[None].contiguous() for part in state]
    # has_biases, num_layers, dropout, train, bidirectional, batch_first
    options = (True, 1, 0.0, torch.is_grad_enabled(), False, False)
    kernel = getattr(torch, kernel_name)
    kernel_state = initial_state if len(initial_state) > 1 else initial_state[0]
    y, *final_state = kernel(x.flip(0) if backward else x, kernel_state, parameters, *options)
    return [y.flip(0) if backward else y, *(part[0] for part in final_state)]


def create_recurrent_operator(kind: str) -> Callable[..., Any]:
    """Return the torch function for `kind`, which is a key of CELLS."""
    cell = CELLS[kind]

    def run_recurrent(
        x: Tensor,
        input_weights: Tensor,
        recurrent_weights: Tensor,
        biases: Tensor | None = None,
        lengths: Tensor | None = None,
        initial_h: Tensor | None = None,
        initial_c: Tensor | None = None,
        peepholes: Tensor | None = None,
        *,
        hidden_size: int = 0,
        direction: str = "forward",
        layout: int = 0,
        linear_before_reset: int = 0,
        input_forget: int = 0,
        activations: Sequence[str] = ("Tanh",),
    ) -> State:
        x = x.transpose(0, layout)
        initial_states = [
            initial if initial is None else initial.transpose(0, layout)
            for initial in (initial_h, initial_c)[: cell.state_count]
        ]
        activation = activations[0].lower()
        can_fuse = lengths is None and peepholes is None and (kind != "GRU" or linear_before_reset)
        can_fuse = can_fuse and not any(is_under_vmap(tensor) for tensor in (x, *initial_states) if tensor is not None)
        state_shape = x.shape[1], recurrent_weights.shape[2]
        direction_results = []
        for index in range(len(input_weights)):
            backward = index == 1 or direction == "reverse"
            state = [
                recurrent_weights.new_zeros(state_shape) if initial is None else initial[index]
                for initial in initial_states
            ]
            bias = recurrent_weights.new_zeros(2 * recurrent_weights.shape[1]) if biases is None else biases[index]
            input_bias, recurrent_bias = bias.chunk(2)
            if can_fuse:
                kernel_name = f"rnn_{activation}" if kind == "RNN" else kind.lower()
                parameters = [input_weights[index], recurrent_weights[index], input_bias, recurrent_bias]
                result = _run_fused(kernel_name, cell, x, state=state, parameters=parameters, backward=backward)
            else:
                direction_peepholes = None if peepholes is None else peepholes[index]
                weights = DirectionWeights(
                    recurrent=recurrent_weights[index],
                    bias=recurrent_bias,
                    peepholes=direction_peepholes,
                    linear_before_reset=linear_before_reset,
                    activation=getattr(torch, activation),
                )
                projected = F.linear(x, input_weights[index], input_bias)
                result = _run_stepwise(
                    cell, projected, state=state, weights=weights, lengths=lengths, backward=backward
                )
            direction_results.append(result)
        y, *final_state = (torch.stack(parts, -3) for parts in zip(*direction_results, strict=True))
        return [y.permute(2, 0, 1, 3) if layout else y, *(part.transpose(0, layout) for part in final_state)]

    return run_recurrent
