"""Data and metrics from `file.py:name` hooks, with PyTorch and ONNX models."""

from pathlib import Path

import pytest
import torch
from torch import nn

from tests.helpers.wirings import export_onnx

HOOKS = """
import torch
from torch.utils.data import DataLoader, TensorDataset

x = torch.randn(400, 6, generator=torch.Generator().manual_seed(0))
dataset = TensorDataset(x, (x[:, 0] > 0).long())
loader = DataLoader(dataset, batch_size=64, shuffle=True)

def batches():
    for rows, labels in loader:
        yield {"x": rows.numpy(), "target": labels}

def hits(predict):
    return (predict(x).argmax(1) == (x[:, 0] > 0).numpy()).mean()

def broken(*arguments):
    raise KeyError("scaler")
"""


@pytest.fixture(params=["model.pt", "model.onnx"])
def model(request):
    """A classifier that predicts the sign of the first column."""
    Path("hooks.py").write_text(HOOKS)
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 2)).requires_grad_(False)
    for tensor in module.parameters():
        tensor *= 0.01
    module[0].weight[:2, 0], module[2].weight[:, :2] = torch.tensor([-1, 1]), torch.eye(2)
    torch.save(module, "model.pt")
    export_onnx(module, (torch.ones(2, 6),), "model.onnx", dynamo=False)
    return request.param


@pytest.mark.parametrize("name", ["loader", "dataset", "batches"])
def test_data_hook_supplies_samples(cli, model, name):
    score = cli("prune --keep 4 --json", model, f"--data hooks.py:{name}").json["score"]
    assert score["metric"] == "accuracy" and min(score["before"], score["after"]) > 0.95


@pytest.mark.parametrize("data", ["", "--data hooks.py:loader"])
def test_metric_hook_supplies_score(cli, model, data):
    score = cli("prune --keep 4 --json --metric hooks.py:hits", model, data).json["score"]
    assert score["metric"] == "hits" and min(score["before"], score["after"]) > 0.95


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--data hooks.py:broken", "KeyError"),
        ("--metric hooks.py:broken", "KeyError"),
        ("--data hooks.py:absent", "defines no absent"),
        ("--metric absent.py:hits", "does not exist"),
    ],
)
def test_broken_hook_reports_cause(cli, model, option, message):
    assert message in cli("prune --keep 4", model, option).error
