"""Rescaling channels leaves a float model's outputs unchanged, and lowers its int8 error."""

import hypothesis
import numpy as np
import onnx_ir as ir
import torch
from hypothesis import strategies as st
from torch import nn

from nnslim.formats.onnx import channel_equalization
from nnslim.formats.onnx.graph import FlatGraph
from tests.helpers.builders import compute_relative_error, run_model, sample_normal
from tests.helpers.wirings import export_onnx
from tests.unit.formats.onnx.test_int8 import quantize_file

IMAGES = sample_normal(32, 3, 8, 8)
EXAMPLE = (torch.tensor(IMAGES[:2]),)


class UnbalancedNetwork(nn.Module):
    """Channel 0 of the residual stream is 100 times as large as the others, and read with as small a weight."""

    def __init__(self, activation, groups=1, returns_stream=False):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.branch, self.head = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 1, groups=groups), nn.Conv2d(8, 4, 1)
        self.activation, self.returns_stream = activation, returns_stream
        self.stem.weight.data[0] *= 100
        self.head.weight.data[:, 0] /= 100
        self.branch.weight.data[: 8 // groups, 0] /= 100

    def forward(self, x):
        stream = self.activation(self.stem(x))
        stream = nn.functional.max_pool2d(stream + self.branch(stream), 2)
        return torch.cat([self.head(stream), stream], 1) if self.returns_stream else self.head(stream)


@hypothesis.settings(max_examples=12)
@hypothesis.given(
    activation=st.sampled_from([nn.ReLU(), nn.LeakyReLU(), nn.SiLU(), nn.ReLU6()]),
    groups=st.sampled_from([1, 2, 8]),
    returns_stream=st.booleans(),
)
def test_outputs_are_unchanged(activation, groups, returns_stream):
    export_onnx(UnbalancedNetwork(activation, groups, returns_stream).eval(), EXAMPLE, "model.onnx", dynamo=False)
    model = ir.load("model.onnx")
    channel_equalization.equalize_channels(FlatGraph(model), [{"x": IMAGES}])
    ir.save(model, "equalized.onnx")
    np.testing.assert_allclose(run_model("equalized.onnx", IMAGES), run_model("model.onnx", IMAGES), 1e-4, 1e-4)


def test_int8_error_falls(monkeypatch):
    export_onnx(UnbalancedNetwork(nn.ReLU()).eval(), EXAMPLE, "model.onnx", dynamo=False)
    held_out = sample_normal(32, 3, 8, 8, seed=1)

    def compute_int8_error():
        quantize_file("model.onnx", IMAGES)
        return compute_relative_error(run_model("int8.onnx", held_out), run_model("model.onnx", held_out))

    error = compute_int8_error()
    monkeypatch.setattr(channel_equalization, "MAX_NOISE_RATIO", 0)
    assert error < compute_int8_error() / 3
