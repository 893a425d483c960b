"""Training from CUDA graphs against the same steps launched eagerly."""

import itertools

import pytest
import torch

from nnslim.training.recording import RecordedFunction
from nnslim.training.soap import Soap
from nnslim.training.trainer import Trainer

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU and a CUDA build of torch"),
]


def test_graphs_follow_new_batches_learning_rates_and_eigenbases():
    def train_weights(use_recording):
        torch.manual_seed(0)
        weights = [torch.randn(shape, device="cuda", requires_grad=True) for shape in ((8, 6), (6,))]
        batches = [torch.randn(32 + index % 2, 8, device="cuda") for index in range(10)]
        calls = []

        def compute_loss(batch):
            calls.append(batch)
            return (batch @ weights[0] + weights[1] - batch[:, :6]).square().mean()

        trainer = Trainer(
            optimizer=Soap(weights, 8, 1e9, use_recording=use_recording),
            batches=itertools.cycle(batches),
            compute_loss=compute_loss,
            use_recording=use_recording,
        )
        trainer.run_steps(0.05 * (1 - step / 60) for step in range(60))
        return weights, len(calls)

    expected, eager_call_count = train_weights(use_recording=False)
    actual, call_count = train_weights(use_recording=True)
    assert (eager_call_count, call_count) == (60, 8)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("function", [lambda x: x[x > 0].sum(), lambda x: x.sum() * x[0].item()])
def test_function_that_synchronizes_stays_eager(function):
    recorded = RecordedFunction(function, "cuda")
    for x in torch.randn(6, 16, device="cuda"):
        torch.testing.assert_close(recorded(x), function(x))


def test_failed_capture_stays_eager_and_leaves_random_generator_usable():
    def double_values(x):
        if torch.cuda.is_current_stream_capturing():
            x.sum().item()
        return 2 * x

    recorded = RecordedFunction(double_values, "cuda")
    for _ in range(6):
        x = torch.randn(16, device="cuda")
        torch.testing.assert_close(recorded(x), 2 * x)
