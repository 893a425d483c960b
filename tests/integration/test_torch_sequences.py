"""Modules that take padded sequences, and modules that normalize a concatenation."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import nnslim
from nnslim.formats.torch.handler import TorchModuleHandler
from tests.helpers.wirings import export_onnx, run_module, run_onnx

pytestmark = pytest.mark.filterwarnings("ignore:The tensor attributes", "ignore:The PyTorch API of nested tensors")


def make_sequences(count, length, seed=0):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(1, length, (count,), generator=generator)
    return torch.randn(count, length, 4, generator=generator), lengths


def make_sorted_batch(length):
    x, lengths = make_sequences(5, length, seed=1)
    lengths[0] = length
    return x, lengths.sort(descending=True).values


def prune_zeroed_units(model, data, **options):
    options = {"kind": "recurrent", "pct": 0.5, "method": "l2", "repair": False} | options
    return nnslim.prune(model, data=data, force=True, **options)


def assert_same_outputs(actual, expected):
    for actual_array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_array, expected_array, atol=1e-5)


class Recurrent(nn.Module):
    """Every second state element is zero at all times."""

    def __init__(self, cell=nn.LSTM, width=8, **options):
        super().__init__()
        torch.manual_seed(0)
        self.rnn = cell(4, width, batch_first=True, **options)
        self.head = nn.Linear(width * (1 + self.rnn.bidirectional), 3)
        for parameter in self.rnn.parameters():
            parameter.data[::2] = 0

    def forward(self, x):
        return self.head(self.rnn(x)[0])


class FinalCellState(Recurrent):
    def forward(self, x, lengths):
        _, (_, cell) = self.rnn(pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False))
        return self.head(torch.cat([cell[-2], cell[-1]], 1))


class SortedTagger(Recurrent):
    def forward(self, x, lengths):
        packed, _ = self.rnn(pack_padded_sequence(x, lengths.tolist(), batch_first=True))
        return self.head(pad_packed_sequence(packed, batch_first=True, padding_value=0.0)[0])


class MaskedPooling(Recurrent):
    def forward(self, x, lengths):
        packed, _ = self.rnn(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        mask = torch.arange(lengths.max())[None] < lengths[:, None]
        return self.head((pad_packed_sequence(packed, batch_first=True)[0] * mask[..., None]).sum(1))


class PackedMean(Recurrent):
    def forward(self, x, lengths):
        packed, state = self.rnn(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        return self.head(state[-1] - packed.data.mean())


@pytest.mark.parametrize(
    ("build_model", "output"),
    [
        (lambda: FinalCellState(num_layers=2, bidirectional=True), "slim.onnx"),
        (lambda: SortedTagger(nn.GRU, bidirectional=True), "slim.pt"),
        (lambda: MaskedPooling(nn.GRU), "slim.pt"),
    ],
    ids=["final state", "sorted tagger", "mask of the longest length"],
)
def test_packed_sequences_keep_their_outputs(build_model, output):
    x, lengths = make_sequences(32, 6)
    result = prune_zeroed_units(build_model(), {"x": x, "lengths": lengths}, output=output)
    batch = make_sorted_batch(9)
    actual = run_onnx(output, batch) if output.endswith("onnx") else run_module(result.module, batch)
    assert {layer.after for layer in result.layers} == {4}
    assert_same_outputs(actual, run_module(build_model(), batch))


def test_reduction_over_packed_data_is_rejected():
    x, lengths = make_sequences(8, 6)
    with pytest.raises(nnslim.NnslimError, match="PackedSequence"):
        prune_zeroed_units(PackedMean(nn.GRU), {"x": x, "lengths": lengths})


@pytest.mark.parametrize(
    ("build_model", "output"),
    [
        (lambda: Recurrent(nn.GRU, 128, num_layers=2), "slim.onnx"),
        (lambda: Recurrent(nn.RNN, nonlinearity="relu", bias=False, bidirectional=True), "slim.onnx"),
        (Recurrent, "slim.pt2"),
    ],
    ids=["gru", "rnn", "lstm"],
)
def test_recurrent_export_accepts_other_lengths(build_model, output):
    prune_zeroed_units(build_model(), make_sequences(16, 6)[0], output=output)
    batch = make_sequences(3, 11)[:1]
    if output.endswith("onnx"):
        actual = run_onnx(output, batch)
        graph = onnx.load(output).graph
        weight_names = {name for node in graph.node if node.op_type in ("GRU", "RNN") for name in node.input[1:3]}
        assert weight_names and weight_names <= {tensor.name for tensor in graph.initializer}
    else:
        actual = run_module(torch.export.load(output).module(), batch)
    assert_same_outputs(actual, run_module(build_model(), batch))


def test_one_layer_of_a_stack_is_rejected_by_name():
    with pytest.raises(nnslim.NnslimError, match="same width in all layers of rnn"):
        prune_zeroed_units(Recurrent(num_layers=2), make_sequences(8, 3)[0], layer="rnn#2")


class PooledEncoder(nn.Module):
    """Averages over padded positions too, so its outputs show what the encoder returns there."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(9, 8), nn.Linear(8, 3)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)
        for parameter in self.encoder.layers[0].linear1.parameters():
            parameter.data[::2] = 0

    def forward(self, x):
        return self.head(self.encoder(self.embedding(x), src_key_padding_mask=x == 0).mean(1))


def test_padded_encoder_keeps_its_inference_outputs():
    model = PooledEncoder().eval()
    token_ids = torch.randint(1, 9, (32, 6)) * (torch.arange(6) < torch.randint(1, 6, (32, 1)))
    graph = TorchModuleHandler(model).trace_graph({"x": token_ids[:2].numpy()})
    pruned = prune_zeroed_units(model, token_ids, kind="fc").module
    assert pruned.encoder.use_nested_tensor and pruned.encoder.layers[0].linear1.out_features == 8
    for batch in (token_ids, token_ids.flip(1)):
        traced_outputs = graph.run([{"x": batch.numpy()}], graph.flow.outputs)[0]
        assert_same_outputs(traced_outputs.values(), run_module(model, [batch]))
        assert_same_outputs(run_module(pruned, [batch]), run_module(model, [batch]))


class SkipConnection(nn.Module):
    def __init__(self, up_channels):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.up = nn.Conv2d(3, 16, 1), nn.Conv2d(16, up_channels, 1)
        self.stem_norm, self.norm = nn.GroupNorm(4, 16), nn.GroupNorm(4, 16 + up_channels)
        self.head = nn.Conv2d(16 + up_channels, 2, 1)

    def forward(self, x):
        skip = self.stem_norm(self.stem(x)).tanh()
        return self.head(self.norm(torch.cat([self.up(skip), skip], 1)).tanh())


@pytest.mark.parametrize("up_channels", [16, 32])
def test_group_norm_of_a_concatenation_keeps_each_channel_in_its_group(up_channels):
    model, x = SkipConnection(up_channels).eval(), torch.randn(16, 3, 2, 2)
    channel_count = 16 + up_channels
    model.norm.bias.data = torch.arange(channel_count) / channel_count  # identifies the channels
    pruned = prune_zeroed_units(model, x, layer="stem", kind=None, pct=0.25).module
    kept_channels = (pruned.norm.bias * channel_count).round().view(4, -1)
    assert pruned.head.in_channels == 0.75 * channel_count
    assert (kept_channels // (channel_count // 4)).equal(torch.arange(4.0)[:, None].expand_as(kept_channels))


def test_group_norm_of_a_concatenation_is_prunable_in_onnx():
    model, x = SkipConnection(16).eval(), torch.randn(16, 3, 2, 2)
    path = export_onnx(model, (x[:2],), "model.onnx", dynamo=False)
    result = prune_zeroed_units(path, x, layer="stem", kind=None, pct=0.25)
    assert [layer.after for layer in result.layers] == [12, 12]


class Tabular(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))

    def forward(self, categorical, continuous, counts):
        return self.layers(continuous) * counts


def test_empty_and_auxiliary_inputs_keep_their_dtypes():
    batch = {
        "categorical": np.zeros((16, 0), np.int64),
        "continuous": torch.randn(16, 4).numpy(),
        "counts": np.ones((16, 1), np.int64),
    }
    args, _ = TorchModuleHandler(Tabular()).build_arguments(batch)
    assert [tensor.dtype for tensor in args] == [torch.int64, torch.float32, torch.int64]
