"""The values that a dataset computes once, in place of the student's inputs."""

import numpy as np
import pytest
import torch
from torch import nn

import nnslim
from nnslim.config.recipe import RecipeStage
from nnslim.training import frozen_prefix
from nnslim.training.student import Student
from tests.helpers.wirings import export_onnx


class ScaledNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.linspace(0.002, 0.01, 12))
        self.hidden, self.head = nn.Linear(12, 32), nn.Linear(32, 3)

    def forward(self, x):
        return self.head(self.hidden(x * self.scale - 0.5).relu())


@pytest.mark.parametrize("sample_count", [3, 8, 9, 10])
def test_chunks_cover_every_sample(monkeypatch, sample_count):
    monkeypatch.setattr(frozen_prefix, "CHUNK_VALUE_COUNT", 4 * 5)
    x = torch.randn(sample_count, 5)
    outputs = frozen_prefix.compute_prefix_outputs(lambda values: [values["x"][:, :2].squeeze() * 2], ["y"], {"x": x})
    torch.testing.assert_close(outputs["y"], x[:, :2] * 2)


@pytest.mark.parametrize(
    "compute_value",
    [lambda x: x - x.mean(0), lambda x: x.T, lambda x: x.repeat(1, 2), lambda x: torch.tensor(x.shape), len],
    ids=["batch statistics", "transposed", "larger", "shape", "number"],
)
def test_unsuitable_prefix_is_not_cached(compute_value):
    inputs = {"x": torch.randn(10, 3)}
    assert frozen_prefix.compute_prefix_outputs(lambda values: [compute_value(values["x"])], ["y"], inputs) is None


@pytest.mark.parametrize("model_format", ["torch", "onnx"])
def test_cached_prefix_trains_like_raw_inputs(monkeypatch, model_format):
    torch.manual_seed(0)
    pixels = np.random.default_rng(0).integers(256, size=(400, 12), dtype=np.uint8)
    model = ScaledNetwork().eval()
    if model_format == "onnx":
        model = export_onnx(model, (torch.zeros(2, 12),), "model.onnx", dynamo=False)
    stages = [str(RecipeStage(widths, [(10, 0.5)])) for widths in ({"hidden": 8, "inputs": 9}, {}, {"inputs": 7})]
    options = {"layer": {"hidden": 8, "inputs": 7}, "stages": stages, "task": "values", "force": True}
    cached_shapes = []
    run_frozen_prefix = Student.run_frozen_prefix

    def record_shapes(student, inputs):
        outputs = run_frozen_prefix(student, inputs)
        cached_shapes.extend(tensor.shape for tensor in outputs.values())
        return outputs

    losses = []
    for replacement in (record_shapes, lambda student, inputs: inputs):
        monkeypatch.setattr(Student, "run_frozen_prefix", replacement)
        losses.append(
            nnslim.prune(model, data=pixels[:300], val=pixels[300:], output="slim.onnx", **options).score.loss
        )
    assert cached_shapes == [(300, 9), (300, 7)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
