"""Ranking and reconstruction account for a batch norm or layer scale that follows a layer."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import nnslim

X = torch.randn(512, 6, 10, generator=torch.Generator().manual_seed(0))


def run_on_samples(model):
    with torch.no_grad():
        return model(X)


def test_pruning_is_invariant_to_scale_cancelled_by_batch_norm():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(6, 24, 1), nn.ReLU(), nn.Conv1d(24, 8, 3, bias=False), nn.BatchNorm1d(8)).eval()
    rescaled, factors = copy.deepcopy(model), torch.tensor([100.0, 1, 1, 1, 30, 1, 1, 1])
    rescaled[2].weight.data *= factors[:, None, None]
    rescaled[3].running_var *= factors**2
    one, other = (
        nnslim.prune(variant, layer="0", pct=0.5, data=X.numpy(), force=True).module for variant in (model, rescaled)
    )
    torch.testing.assert_close(run_on_samples(one), run_on_samples(other), atol=1e-3, rtol=0)


class TwoBranches(nn.Module):
    """Branch `b` contains every unit of branch `a`, so it can compensate for the units pruned from `a`."""

    def __init__(self, norm):
        super().__init__()
        self.a, self.b = nn.Conv1d(6, 8, 1), nn.Conv1d(6, 9, 1)
        self.a_out, self.b_out = nn.Conv1d(8, 4, 3, padding=1), nn.Conv1d(9, 4, 3, padding=1)
        self.b.weight.data[:8], self.b.bias.data[:8] = self.a.weight.data, self.a.bias.data
        self.b.weight.data[8], self.b.bias.data[8] = 0, -1
        self.scale, self.norm = nn.Parameter(torch.tensor([[2.0], [-3.0], [2.5], [3.0]])), norm
        if norm:
            norm.weight.data, norm.running_var = self.scale.data[:, 0], torch.full([4], 9.0)

    def forward(self, x):
        stream = self.a_out(self.a(x).relu())
        branch = self.b_out(self.b(x).relu())
        return stream + (self.norm(branch) if self.norm else branch * self.scale)


@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
@pytest.mark.parametrize("norm", [None, nn.BatchNorm1d(4)])
def test_scaled_branch_compensates_for_residual_error(norm, suffix):
    torch.manual_seed(0)
    model = TwoBranches(norm).eval()
    if suffix == ".onnx":
        torch.onnx.export(model, (X[:2],), "model.onnx", input_names=["x"], dynamic_axes={"x": {0: "n"}}, dynamo=False)

    def compute_error(*layers):
        source = "model.onnx" if suffix == ".onnx" else model
        return nnslim.prune(source, layer=list(layers), data=X.numpy(), task="values").score.p99_error

    np.testing.assert_array_less(compute_error("a=50%", "b=8"), 0.1 * compute_error("a=50%"))
