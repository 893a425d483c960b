"""`TrimmedPenalty` in a user's training loop."""

import numpy as np
import pytest
import torch
from torch import nn

import nnslim
from nnslim import TrimmedPenalty

TRUTH = torch.tensor([[0.0, 2, 0, 0, -1, 0], [0, 1, 0, 0, 3, 0]])


def fit_with_penalty(keep, proximal=True, **options):
    torch.manual_seed(0)
    x, layer = torch.randn(200, 6), nn.Linear(6, 2, bias=False)
    y = x @ TRUTH.T + 0.1 * torch.randn(200, 2)
    penalty, optimizer = TrimmedPenalty(layer.weight, keep, 0.3, **options), torch.optim.SGD(layer.parameters())
    for lr in np.linspace(0.2, 0.002, 300):
        optimizer.param_groups[0]["lr"] = lr
        optimizer.zero_grad()
        ((layer(x) - y).square().mean() + (0 if proximal else penalty())).backward()
        optimizer.step()
        penalty.step(lr) if proximal else penalty.update()
    return layer.weight.detach(), penalty


@pytest.mark.parametrize("proximal", [True, False])
def test_kept_columns_are_not_shrunk_and_others_vanish(proximal):
    weight, penalty = fit_with_penalty(2, proximal)
    assert penalty.kept().tolist() == [1, 4]
    np.testing.assert_allclose(weight, TRUTH, atol=0.02)
    assert (weight[TRUTH == 0] == 0).all() == proximal


def test_keep_zero_matches_group_lasso():
    weight, _ = fit_with_penalty(0)
    assert (weight[TRUTH == 0] == 0).all()
    np.testing.assert_allclose((TRUTH.norm(dim=0) - weight.norm(dim=0))[[1, 4]], 0.3, atol=0.06)


def test_wrong_start_converges_to_true_support():
    assert fit_with_penalty(2, start=np.array([0, 1, 0, 1, 1, 1]))[1].kept().tolist() == [1, 4]


def test_unit_can_span_several_tensors():
    filters, bias = torch.tensor([3.0, 0.3, 6]).view(3, 1, 1, 1), torch.tensor([4.0, 0.4, 8])
    penalty = TrimmedPenalty([(filters, 0), (bias, 0)], 1, 2.0, start=np.array([1, 1, 0]))
    assert penalty().item() == pytest.approx(2 * (5 + 0.5))
    penalty.step(0.5)
    np.testing.assert_allclose([filters.ravel(), bias], [[2.4, 0, 6], [3.2, 0, 8]], rtol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_zero_and_large_units_stay_finite_in_any_dtype(dtype):
    weight = torch.tensor([[0.0, 300, 1], [0, 400, 0]], dtype=dtype, requires_grad=True)
    penalty = TrimmedPenalty(weight, 1, 1.0)
    penalty().backward()
    penalty.step(3)
    assert weight.grad.isfinite().all() and weight.isfinite().all()
    assert penalty.kept().tolist() == [1] and weight[0, 2] == 0


@pytest.mark.parametrize(
    "weights, keep, lam, message",
    [
        (torch.ones(2, 3), 4, 1, "keep"),
        (torch.ones(2, 3), 1, -1, "lam"),
        (torch.ones(3), 1, 1, "axis"),
        ([(torch.ones(2, 3), 1), (torch.ones(2), 0)], 1, 1, "same number"),
    ],
)
def test_invalid_arguments_are_named(weights, keep, lam, message):
    with pytest.raises(ValueError, match=message):
        TrimmedPenalty(weights, keep, lam)


def test_pruning_zeroed_neurons_preserves_outputs():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 2)), torch.randn(256, 3)
    optimizer, penalty = torch.optim.Adam(model.parameters(), 0.01), TrimmedPenalty(model[2].weight, 5, 2.0)
    for _ in range(300):
        optimizer.zero_grad()
        (model(x) - x[:, :2].abs()).square().mean().backward()
        optimizer.step()
        penalty.step(0.01)
    small = nnslim.prune(model.eval(), keep=5, method="trimmed", repair=False).module
    assert small[0].out_features == 5
    torch.testing.assert_close(small(x), model(x))
    assert (small(x) - x[:, :2].abs()).square().mean() < 0.1
