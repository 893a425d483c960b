"""Pruning without data, scored on real samples that nnslim never sees."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import nnslim
from nnslim.pruning.pruner import Pruner
from nnslim.synthetic import feature_priors
from nnslim.synthetic.feature_priors import FeaturePrior


def create_mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 48), nn.ReLU(), nn.Linear(48, 3))


def prune_half(module, **options):
    return nnslim.prune(module, input_shape="1,6", pct=0.5, **options)


@pytest.fixture
def no_distillation(monkeypatch):
    monkeypatch.setattr("nnslim.pruning.pruner.get_data_free_step_count", lambda *_, **__: 0)


@pytest.mark.usefixtures("no_distillation")
def test_model_with_folded_scaler_keeps_its_predictions():
    module = create_mlp()
    mean, std = torch.tensor([[40, 5, 1200, -70, 0.3, 9], [12, 2, 150, 10, 0.01, 1]])
    module[0].weight.data /= std
    module[0].bias.data -= module[0].weight.data @ mean
    x = mean + std * torch.randn(2000, 6)
    result = prune_half(module)
    baseline = prune_half(module, method="l2", repair=False)
    with torch.no_grad():
        error, baseline_error = (
            100 * float((pruned.module(x) - module(x)).square().mean() / module(x).var(0).mean())
            for pruned in (result, baseline)
        )
    assert error < baseline_error / 4
    assert error <= result.estimated_loss < 10 * error


@pytest.mark.usefixtures("no_distillation")
def test_large_scale_distribution_does_not_dominate_reconstruction(monkeypatch):
    module = create_mlp()
    x = torch.randn(2000, 6)

    def measure_error(*priors):
        monkeypatch.setattr(feature_priors, "_list_priors", lambda *_: priors)
        with torch.no_grad():
            return float((prune_half(module).module(x) - module(x)).square().mean())

    correct = FeaturePrior(varies_scale=False)
    assert measure_error(correct, replace(correct, std=255.0)) < 1.5 * measure_error(correct)


@pytest.mark.usefixtures("no_distillation")
def test_reconstruction_that_loses_under_one_distribution_is_dropped(monkeypatch):
    module = create_mlp()
    priors = [FeaturePrior(std=255.0), FeaturePrior(varies_scale=False)]
    monkeypatch.setattr(feature_priors, "_list_priors", lambda *_: priors)
    reconstruct_layers = Pruner.reconstruct_layers

    def reconstruct_with_large_bias(pruner, pending):
        network = reconstruct_layers(pruner, pending)
        if pruner.config.update_weights:  # negligible at the large scale only
            network.write_tensor("2.bias", network.read_tensor("2.bias") + np.float32([2, 0, -2]))
        return network

    monkeypatch.setattr(Pruner, "reconstruct_layers", reconstruct_with_large_bias)
    kept_units = module[0].weight.norm(dim=1).topk(24).indices.sort().values
    pruned = prune_half(module).module
    assert torch.equal(pruned[2].weight, module[2].weight[:, kept_units])
    assert torch.equal(pruned[2].bias, module[2].bias)
