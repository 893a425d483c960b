"""Ranking and reconstruction of whole layers."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune as torch_prune

import nnslim
from nnslim.pruning import blockwise_obs
from nnslim.pruning.ridge import solve_ridge


@pytest.mark.parametrize("fraction", [0.1, 0.25, 0.6])
def test_l2_without_reconstruction_matches_torch_ln_structured(fraction):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 30), nn.ReLU(), nn.Linear(30, 3)).eval()
    kept = torch_prune.ln_structured(copy.deepcopy(model[0]), "weight", fraction, n=2, dim=0).weight_mask[:, 0].bool()
    pruned = nnslim.prune(model, pct=fraction, method="l2", repair=False, input_shape="1,6").module
    assert torch.equal(pruned[0].weight, model[0].weight[kept])
    assert torch.equal(pruned[2].weight, model[2].weight[:, kept])


def test_wide_layer_with_few_samples_avoids_full_covariance(monkeypatch):
    monkeypatch.setattr(blockwise_obs, "COLUMN_BLOCK_SIZE", 64)
    monkeypatch.setattr(blockwise_obs, "MIN_BLOCKWISE_THRESHOLD", 128)
    torch.manual_seed(0)
    model, x, sizes = nn.Sequential(nn.Linear(3, 600), nn.ReLU(), nn.Linear(600, 2)).eval(), torch.randn(900, 3), []
    factorise = torch.linalg.cholesky
    monkeypatch.setattr(torch.linalg, "cholesky", lambda matrix: sizes.append(len(matrix)) or factorise(matrix))
    repaired, sliced = (
        nnslim.prune(model, pct=0.5, data=x[:100], **options).module for options in ({}, {"repair": False})
    )
    assert max(sizes) <= 100
    assert (repaired(x) - model(x)).norm() < 0.7 * (sliced(x) - model(x)).norm()


def test_sample_count_grows_only_for_large_error(monkeypatch):
    torch.manual_seed(0)
    model, counts = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 4)).eval(), []
    monkeypatch.setattr(
        "nnslim.pruning.reconstruction.solve_ridge",
        lambda *a: counts.append(sum(len(b.x) for b in a[0])) or solve_ridge(*a),
    )
    x = torch.randn(10_000, 4)
    for width in (60, 3):
        nnslim.prune(model, keep=width, data=x, val=x[:50])
    assert counts == [4096, 10_000]


def test_channels_are_ranked_by_their_effect_on_the_outputs():
    """Channel 0 has the largest effect on the next layer, but only through a feature that the head ignores."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(4, 4, 1, bias=False), nn.Tanh(), nn.Conv2d(4, 4, 1, bias=False), nn.Tanh(), nn.Conv2d(4, 2, 1)
    ).eval()
    model[0].weight.data = torch.eye(4)[:, :, None, None]
    model[2].weight.data = torch.diag(torch.tensor([2.0, 1, 1, 1]))[:, :, None, None]
    model[4].weight.data[:, 0] = 0
    x = torch.randn(300, 4, 4, 4)
    result = nnslim.prune(model, data=x, task="values", layer={"0": 3})
    torch.testing.assert_close(result.module(x), model(x), atol=0.01, rtol=0)
