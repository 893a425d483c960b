"""The SOAP optimizer."""

import torch

from nnslim.training.soap import Soap


def test_step_norm_is_bounded_when_zero_gradient_becomes_nonzero():
    torch.manual_seed(0)
    weight, longest = torch.ones(4, 4, requires_grad=True), 0.0
    optimizer = Soap([weight], 4, 1e9)
    for step in range(100):
        before = weight.detach().clone()
        optimizer.step([torch.randn(4, 4) * torch.tensor([1, 1, 1e-25, 1e-25]).roll(step // 9)], 0.01)
        longest = max(longest, float((weight.detach() - before).norm()))
    assert longest <= 0.01 * 4 * 1.001


def test_preconditioning_reduces_loss_on_correlated_inputs():
    def compute_final_loss(max_width):
        torch.manual_seed(0)
        x = torch.randn(512, 12) * torch.logspace(0, -2, 12) @ torch.linalg.qr(torch.randn(12, 12)).Q
        expected, weight = torch.randn(6, 12), torch.randn(6, 12, requires_grad=True)
        optimizer = Soap([weight], max_width, 1e9)
        for step in range(200):
            loss = (x @ (weight - expected).T).square().mean()
            optimizer.step(torch.autograd.grad(loss, [weight]), 0.1 * (1 - step / 200))
        return loss.item()

    assert compute_final_loss(max_width=12) < 0.2 * compute_final_loss(max_width=0)
