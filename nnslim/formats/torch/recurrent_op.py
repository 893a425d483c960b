"""A recurrent operator that torch.export traces without unrolling, and that takes each sequence's length.

ATen's recurrent operators are unrolled to infer their shapes, which fixes the sequence length, and their packed
overloads cannot be traced. `lower_recurrent_ops` replaces this operator once the graph is traced.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.nn.utils import rnn

RECURRENT_OPS = ("lstm", "gru", "rnn_tanh", "rnn_relu")

_LIBRARY = torch.library.Library("nnslim", "FRAGMENT")
_LIBRARY.define(
    "recurrent(Tensor input, Tensor[] states, Tensor[] weights, bool has_biases, int layer_count, float dropout, "
    "bool train, bool bidirectional, bool batch_first, str kind, Tensor? lengths) -> Tensor[]"
)
RECURRENT_OP = torch.ops.nnslim.recurrent.default


def _to_aten_arguments(args: Sequence[Any]) -> tuple[Any, ...]:
    """Convert the arguments of RECURRENT_OP to those of the ATen operator that its `kind` names."""
    inputs, states, *options, kind, _ = args
    return inputs, states if kind == "lstm" else states[0], *options


def call_recurrent_op(kind: str, args: Sequence[Any], lengths: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
    """Call RECURRENT_OP with the positional `args` of the ATen operator `kind`."""
    inputs, state, *options = args
    return tuple(RECURRENT_OP(inputs, list(state) if kind == "lstm" else [state], *options, kind, lengths))


def _create_packed_function(kind: str) -> Callable[..., tuple[torch.Tensor, ...]]:
    """Return the ATen operator `kind` with a `lengths` keyword. Outputs are zero beyond each sequence's length."""
    operator = getattr(torch.ops.aten, kind)

    def run_packed(*args: Any, lengths: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if type(args[0]) is not torch.Tensor and torch.compiler.is_exporting():
            return call_recurrent_op(kind, args, lengths)
        inputs, state, *options, batch_first = args
        packed = rnn.pack_padded_sequence(inputs, lengths.cpu(), batch_first, enforce_sorted=False)
        assert packed.sorted_indices is not None and packed.unsorted_indices is not None
        state = (
            [part[:, packed.sorted_indices] for part in state] if kind == "lstm" else state[:, packed.sorted_indices]
        )
        outputs, *final_states = operator.data(packed.data, packed.batch_sizes, state, *options)
        padded, _ = rnn.pad_packed_sequence(packed._replace(data=outputs), total_length=inputs.shape[int(batch_first)])
        final_states = [part[:, packed.unsorted_indices] for part in final_states]
        return padded.transpose(0, 1) if batch_first else padded, *final_states

    run_packed.__name__ = kind
    vars(run_packed)["_schema"] = operator.input._schema
    return run_packed


PACKED_FUNCTIONS = {kind: _create_packed_function(kind) for kind in RECURRENT_OPS}


def _get_lowered_call(args: Sequence[Any]) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    """Return the function, args and kwargs that compute RECURRENT_OP on `args`."""
    *_, kind, lengths = args
    if lengths is None:
        return getattr(torch.ops.aten, kind).input, _to_aten_arguments(args), {}
    return PACKED_FUNCTIONS[kind], _to_aten_arguments(args), {"lengths": lengths}


def _run_recurrent_op(*args: Any) -> list[torch.Tensor]:
    function, lowered_args, kwargs = _get_lowered_call(args)
    return list(function(*lowered_args, **kwargs))


def _create_fake_outputs(inputs: torch.Tensor, states: list[torch.Tensor], *options: Any) -> list[torch.Tensor]:
    """Return tensors with the shapes and strides of the outputs. The kernels compute with the time axis first."""
    *_, bidirectional, batch_first, _, _ = options
    time_major = inputs.transpose(0, 1) if batch_first else inputs
    outputs = inputs.new_empty(*time_major.shape[:2], (1 + bidirectional) * states[0].shape[-1])
    return [outputs.transpose(0, 1) if batch_first else outputs, *(state.new_empty(state.shape) for state in states)]


_LIBRARY.impl("recurrent", _run_recurrent_op, "CompositeExplicitAutograd")
torch.library.register_fake("nnslim::recurrent", _create_fake_outputs, lib=_LIBRARY)


def lower_recurrent_ops(exported: ExportedProgram) -> None:
    """Replace each RECURRENT_OP in `exported` by its ATen operator or, if it has lengths, by a packed function."""
    for module in exported.graph_module.modules():
        if isinstance(module, GraphModule):
            nodes = module.graph.find_nodes(op="call_function", target=RECURRENT_OP)
            for node in nodes:
                function, args, kwargs = _get_lowered_call(node.args)
                with module.graph.inserting_before(node):
                    lowered = module.graph.call_function(function, args, kwargs)
                lowered.meta = node.meta | {"val": tuple(node.meta["val"])}
                node.replace_all_uses_with(lowered)
                module.graph.erase_node(node)
            if nodes:
                module.recompile()
