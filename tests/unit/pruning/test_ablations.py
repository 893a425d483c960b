"""Each refinement of reconstruction, compared with the same pruning when it is disabled."""

import pytest
import torch
from torch import nn

import nnslim


@pytest.fixture
def error_ratio(monkeypatch):
    """Return a function that gives the held-out MSE with `target` patched, divided by the unpatched MSE."""
    torch.manual_seed(0)

    def measure(model, x, target, replacement, **amount):
        def compute_error():
            pruned = nnslim.prune(model.eval(), data=x[200:], val=x[:200], force=True, **amount).module
            return (pruned(x[:200]) - model(x[:200])).square().mean().item()

        baseline = compute_error()
        monkeypatch.setattr(target, replacement)
        return compute_error() / baseline

    return measure


def build_mlp(*widths):
    return nn.Sequential(nn.Linear(*widths[:2]), nn.Tanh(), nn.Linear(*widths[1:]))


def test_activation_gradients_in_swap_search_reduce_error(error_ratio):
    model = nn.Sequential(*build_mlp(16, 24, 16), nn.ReLU(), nn.Linear(16, 2))
    with torch.no_grad():  # half of the second layer has large weights but never activates
        model[2].weight[:8] *= 10
        model[2].bias[:8], model[2].bias[8:] = -100, 2
    disabled = ("nnslim.pruning.local_search.SwapSearch._backpropagate_error_factor", lambda *_: None)
    assert error_ratio(model, torch.randn(2000, 16), *disabled, layer={"0": 6, "2": 15}) > 1.3


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = build_mlp(6, 24, 6), build_mlp(6, 24, 6)

    def forward(self, x):
        x = x + self.first(x)
        return x + self.second(x)


def test_residual_compensation_reduces_error(error_ratio):
    disabled = ("nnslim.calibration.activation_cache.ActivationCache._find_residual_input", lambda *_: None)
    assert error_ratio(Residual(), torch.randn(2000, 6), *disabled, layer={"first.0": 2, "second.0": 20}) > 3


class FirstToken(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.head = build_mlp(8, 32, 8), nn.Linear(8, 1)

    def forward(self, x):
        return self.head(self.block(x)[:, 0])


def test_fisher_weights_reduce_error_at_pooled_position(error_ratio):
    disabled = ("nnslim.pruning.config._get_fisher_unsupported_reason", lambda *_: "disabled.")
    assert error_ratio(FirstToken(), torch.randn(600, 10, 8), *disabled, layer={"block.0": 4}) > 1.5
