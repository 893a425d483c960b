"""The hidden size of LSTM, GRU and RNN layers as a prunable dimension."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

from nnslim.formats.onnx.handler import OnnxHandler
from nnslim.graph import counters
from nnslim.graph.masks import PruningMask
from tests.helpers.recurrent import FEATURES, READOUTS, STEPS, UNITS, build_forecaster
from tests.helpers.tracing import run_graph, trace_in_format
from tests.helpers.wirings import Net, TwoInputs, run_module, run_onnx

pytestmark = pytest.mark.filterwarnings("ignore:The tensor attributes")


def get_recurrent_groups(graph):
    return [group for group in graph.structure.groups if group.kind == "recurrent"]


@pytest.mark.parametrize("model_format", ["torch", "onnx"])
@pytest.mark.parametrize("readout", READOUTS)
@pytest.mark.parametrize(
    ("cell", "options"),
    [
        (nn.LSTM, {}),
        (nn.GRU, {"bidirectional": True}),
        (nn.RNN, {"num_layers": 2, "nonlinearity": "relu", "bias": False}),
        (nn.LSTM, {"num_layers": 3, "bidirectional": True, "dropout": 0.5}),
    ],
)
def test_removing_zeroed_units_preserves_outputs(cell, options, readout, model_format):
    model, x = build_forecaster(cell, readout, **options), torch.randn(4, STEPS, FEATURES)
    depth = model.rnn.num_layers
    zeroed = [0] if readout == "last_state" else range(depth)  # concatenated last states share their units
    with torch.no_grad():
        for name, tensor in model.rnn.named_parameters():
            tensor.unflatten(0, (-1, UNITS))[:, int(name.split("_l")[1][0]) % len(zeroed) :: 4] = 0
    graph = trace_in_format(model, model_format, x)
    assert [group.size for group in get_recurrent_groups(graph)] == [UNITS] * len(zeroed)
    kept = {group: np.flatnonzero(np.arange(UNITS) % 4 != n) for n, group in enumerate(get_recurrent_groups(graph))}
    slim = graph.prune_units(PruningMask(graph.structure, kept))
    np.testing.assert_allclose(run_graph(slim, x), run_module(model, [x])[0], atol=1e-5)
    for widths, units in (({}, UNITS), (dict.fromkeys(kept, 6), 6)):
        tensors = list(build_forecaster(cell, readout, units, **options).parameters())
        assert counters.create_parameter_counter(graph.structure).count_for_plan(widths) == sum(
            tensor.numel() for tensor in tensors
        )
        matrices = sum(tensor.numel() for tensor in tensors[:-2] if tensor.ndim == 2)
        assert counters.create_mac_counter(graph.structure).count_for_plan(widths) == len(x) * (
            STEPS * matrices + tensors[-2].numel()
        )
    if model_format == "onnx":
        slim.save(Path("slim.onnx"))
        np.testing.assert_allclose(run_onnx("slim.onnx", [x[:3]])[0], run_module(model, [x[:3]])[0], atol=1e-5)


@pytest.mark.parametrize("model_format", ["torch", "onnx"])
def test_feedback_matrix_reads_states_of_its_direction(model_format):
    model, x = build_forecaster(nn.GRU, bidirectional=True), torch.randn(4, STEPS, FEATURES)
    graph = trace_in_format(model, model_format, x)
    layers = [layer for layer in graph.structure.layers if layer.is_feedback]
    values = graph.run([{"x": x.numpy()}], [layer.input for layer in layers])[0]
    parts = [np.moveaxis(values[y.input], y.input_axes, range(-len(y.input_axes), 0)) for y in layers]
    actual = np.concatenate([part.reshape(len(x) * STEPS, -1) for part in parts], 1)
    np.testing.assert_allclose(actual.sum(0), run_module(model.rnn, [x])[0].sum((0, 1)), atol=1e-4)
    assert {layer.name for layer in get_recurrent_groups(graph)[0].producers} == {"rnn"}


@pytest.mark.parametrize("model_format", ["torch", "onnx"])
@pytest.mark.parametrize(
    ("wire", "message"),
    [
        (lambda m, x, extra: m.out(m.rnn(x, extra)[0]), 'input "extra"'),
        (lambda m, x, extra: (m.out((both := m.rnn(x))[0]), both[1] * extra.sum()), "output"),
    ],
)
def test_state_passed_as_input_or_output_is_unprunable(wire, message, model_format):
    model = TwoInputs(wire, {"rnn": nn.GRU(FEATURES, UNITS), "out": nn.Linear(UNITS, 2)})
    graph = trace_in_format(model, model_format, torch.randn(STEPS, 4, FEATURES), torch.randn(1, 4, UNITS))
    assert not get_recurrent_groups(graph) and message in graph.structure.layers[0].unprunable_reason


def test_projected_state_is_counted_but_unprunable():
    model, x = build_forecaster(nn.LSTM, proj_size=4, num_layers=2), torch.randn(1, STEPS, FEATURES)
    structure = (graph := trace_in_format(model, "torch", x)).structure
    matrices = sum(tensor.numel() for tensor in model.rnn.parameters() if tensor.ndim == 2)
    assert (
        not get_recurrent_groups(graph)
        and counters.create_mac_counter(structure).count_for_plan({}) == STEPS * matrices + 8
    )


@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.GRUCell])
def test_unrolled_cell_is_pruned(cell):
    def forward_fn(m, x):
        state = None
        for step in x.unbind(1):
            state = m.rnn(step, state)
        return m.out(state[0] if isinstance(state, tuple) else state)

    model, x = (
        Net(forward_fn, {"rnn": cell(FEATURES, UNITS), "out": nn.Linear(UNITS, 2)}),
        torch.randn(4, STEPS, FEATURES),
    )
    for tensor in model.rnn.parameters():
        tensor.data[::2] = 0
    (group,) = get_recurrent_groups(graph := trace_in_format(model, "torch", x))
    slim = graph.prune_units(PruningMask(graph.structure, {group: np.arange(1, UNITS, 2)}))
    np.testing.assert_allclose(run_graph(slim, x), run_module(model, [x])[0], atol=1e-5)


def test_lstm_with_peepholes_and_initial_state_is_pruned():
    rng = np.random.default_rng(0)
    shapes = {"w": (1, 4 * UNITS, FEATURES), "r": (1, 4 * UNITS, UNITS), "b": (1, 8 * UNITS), "p": (1, 3 * UNITS)}
    arrays = {name: rng.normal(size=shape).astype("f") for name, shape in (shapes | {"h": (1, 1, UNITS)}).items()}
    arrays["out"] = rng.normal(size=(UNITS, 2)).astype("f")
    arrays["r"][..., ::2] = arrays["out"][::2] = 0
    nodes = [
        helper.make_node("LSTM", ["x", "w", "r", "b", "", "h", "h", "p"], ["", "last"], hidden_size=UNITS),
        helper.make_node("MatMul", ["last", "out"], ["y"]),
    ]
    ends = [[helper.make_tensor_value_info(n, TensorProto.FLOAT, s)] for n, s in (("x", [5, 1, 3]), ("y", [1, 1, 2]))]
    graph = helper.make_graph(nodes, "graph", *ends, [numpy_helper.from_array(a, n) for n, a in arrays.items()])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8), "model.onnx")
    x = torch.randn(STEPS, 1, FEATURES)
    (group,) = get_recurrent_groups(network := OnnxHandler(Path("model.onnx")).trace_graph({"x": x.numpy()}))
    network.prune_units(PruningMask(network.structure, {group: np.arange(1, UNITS, 2)})).save(Path("slim.onnx"))
    np.testing.assert_allclose(run_onnx("slim.onnx", [x]), run_onnx("model.onnx", [x]), atol=1e-5)
