"""Reconstruction targets that are relaxed where the next operator ignores them."""

from dataclasses import replace

import torch

from nnslim.calibration.moments import ActivationBatch
from nnslim.pruning import target_relaxation
from nnslim.pruning.ridge import solve_ridge


def fit_and_predict(x, target, relaxation):
    weight, shift = solve_ridge(
        [ActivationBatch(x, target)], torch.zeros(target.shape[1], x.shape[1]), True, 1e-6, relaxation
    )
    return x @ weight.T + shift


def test_relaxation_below_relu_threshold_reduces_error():
    torch.manual_seed(0)
    x = torch.randn(2000, 1)
    target = torch.where(x > 0, x, 5 * x)
    plain, relaxation = (
        (fit_and_predict(x, target, options).relu() - target.relu()).norm()
        for options in (None, target_relaxation.create_relu_relaxation(torch.zeros(1)))
    )
    assert relaxation < 0.5 * plain


def test_logit_relaxation_reduces_probability_error():
    torch.manual_seed(0)
    x = torch.randn(3000, 8)
    logits = x @ torch.randn(8, 20) * 4
    behind = logits.amax(1, keepdim=True) - logits
    target = logits - (behind - 8).relu().square() / 10  # nonlinear only where probabilities are negligible

    def compute_distance(relaxation):
        return (fit_and_predict(x, target, relaxation).softmax(1) - target.softmax(1)).abs().sum(1).mean()

    baseline = target_relaxation.create_softmax_relaxation(0)
    assert (
        compute_distance(replace(baseline, max_iterations=100))
        < compute_distance(baseline)
        < 0.9 * compute_distance(None)
    )
