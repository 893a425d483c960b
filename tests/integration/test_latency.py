"""--speedup, with a fake latency of one unit per weight plus a fixed overhead."""

from pathlib import Path

import pytest
import torch
from torch import nn

import nnslim
from tests.helpers.clocks import OVERHEAD, compute_fake_latency
from tests.helpers.rules import set_kind_rules
from tests.helpers.wirings import export_onnx


@pytest.mark.parametrize("goal", [2, 8])
def test_speedup_is_met_without_large_overshoot(cli, fake_latency, goal):
    result = cli(f"prune model.onnx --data rows.csv --target label --speedup {goal} --json").json
    gain = compute_fake_latency("model.onnx") / compute_fake_latency(result["output"])
    assert goal <= gain < 1.35 * goal
    assert result["latency"][1]["speedup"]["value"] == pytest.approx(gain)
    assert all(layer["after"] % 8 == 0 for layer in result["layers"])


def test_unreachable_speedup_reports_maximum(cli, fake_latency):
    limit = compute_fake_latency("model.onnx") / (OVERHEAD + 4 + 1 + 3)
    assert f"{limit:.2f}x faster, and the rest is fixed overhead" in cli("prune model.onnx --speedup 100").error
    assert not Path("model.slim.onnx").exists()


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(4, 64), nn.Linear(64, 3)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 64)) for _ in range(3))

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


def test_speedup_is_not_overshot_by_block_removal(fake_latency, monkeypatch):
    set_kind_rules(monkeypatch, "blocks", residual_error_factor=1e-6)
    monkeypatch.setattr("nnslim.search.allocator.Allocator._recovery", 1)
    torch.manual_seed(0)
    export_onnx(Deep(), (torch.zeros(2, 4),), "model.onnx", dynamo=False)
    result = nnslim.prune("model.onnx", data=torch.randn(600, 4), task="values", speedup=1.6, kind="fc,blocks")
    assert len(result.removed_blocks) == 1
    assert 1.6 <= compute_fake_latency("model.onnx") / compute_fake_latency(result.output) < 1.85
