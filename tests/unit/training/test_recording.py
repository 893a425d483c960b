"""A replayed forward and backward pass against the same pass run eagerly."""

import pytest
import torch
from torch.nn import functional

from nnslim.training.recording import RecordedFunction

REPLAYABLE = {
    "dense": lambda x, w: functional.cross_entropy(functional.linear(x, w).relu(), x.softmax(1)),
    "shared weight": lambda x, w: (functional.gelu(x @ w) @ w.T - x)[:, 1::2].square().mean(),
    "normalization": lambda x, w: functional.layer_norm(x[None] @ w, [6], w[0]).mT.reshape(-1)[:7].sum(),
    "convolution": lambda x, w: functional.max_pool1d(functional.conv1d(x[:, None], w[:, None, :3]), 2).mean(),
    "accumulator": lambda x, w: torch.zeros(6).add_(x[0]).mul(w).sum(),
}
VALUE_DEPENDENT = {
    "branch": lambda x, w: (x @ w).sum() if x.sum() > 0 else w.square().sum(),
    "boolean index": lambda x, w: (x @ w)[x > 0].sum(),
    "host read": lambda x, w: w.sum() * x[0].tolist()[0],
    "literal": lambda x, w: torch.tensor([1.0]).add_(x[0, 0]).mul(w).sum(),
}


@pytest.mark.parametrize("name", REPLAYABLE | VALUE_DEPENDENT)
def test_gradients_equal_eager_ones_as_inputs_and_weights_change(name):
    torch.manual_seed(0)
    weight, calls = torch.randn(6, 6, requires_grad=True), []

    def compute_gradient(batch):
        calls.append(batch)
        return torch.autograd.grad((REPLAYABLE | VALUE_DEPENDENT)[name](batch["x"], weight), weight)[0]

    recorded = RecordedFunction(compute_gradient, "cpu")
    for step in range(16):
        batch = {"x": torch.randn(4 + step % 2, 6)}
        expected = compute_gradient(batch)
        torch.testing.assert_close(recorded(batch), expected)
        weight.detach().add_(expected, alpha=-0.01)
    assert len(calls) - 16 == (6 if name in REPLAYABLE else 16)


def test_lstm_gradients_equal_eager_ones():
    lstm = torch.nn.LSTM(3, 4)

    def compute_gradients(x):
        return torch.autograd.grad(lstm(x)[0].sum(), [*lstm.parameters()])

    recorded = RecordedFunction(compute_gradients, "cpu")
    for x in torch.randn(6, 5, 2, 3):
        torch.testing.assert_close(recorded(x), compute_gradients(x))
