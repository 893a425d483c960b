"""The scripts of the tabular study, in quick mode."""

import importlib
import sys

import pytest
import torch

from tests.helpers.paths import REPOSITORY_ROOT


@pytest.fixture(autouse=True)
def scripts(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY_ROOT / "examples" / "papers")


@pytest.fixture
def table(monkeypatch, capsys):
    """Return a function that runs a script in quick mode and returns the rows of its tables."""

    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, "--quick", *map(str, arguments)])
        importlib.import_module(script).main()
        lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
        return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]

    return run


def count_parameters(module, part=""):
    return sum(weight.numel() for name, weight in module.named_parameters() if part in name)


def test_network_sizes_match_study():
    networks = importlib.import_module("tabular_networks")
    with torch.device("meta"):
        e1, e2, e3 = networks.E1(), networks.E2(), networks.E3()
    assert count_parameters(e1) == 1_478_456
    assert count_parameters(e2, ".ff.") == 3_939_840 and count_parameters(e2) == pytest.approx(9_219_073, rel=0.005)
    assert count_parameters(e3, ".ff.fc1.") == 34_633_200


@pytest.mark.slow
def test_each_network_is_pruned_and_timed_in_both_runtimes(table):
    rows = table("tabular_latency")[2:]
    assert [row[:2] for row in rows] == [
        [name, runtime] for name in ("E1", "E2", "E3") for runtime in ("ONNX Runtime", "PyTorch")
    ]
    assert [row[3] for row in rows[::2]] == ["51.2%", "8.2%", "13.9%"]


@pytest.mark.slow
def test_every_arm_is_scored_and_reconstruction_beats_slicing(table):
    rows = table("tabular_training")
    losses = {arm: [float(row[1].split()[0]) for row in rows if row[0] == arm] for arm in ("repair", "A1", "A2 0")}
    assert [len(drops) for drops in losses.values()] == [3, 3, 3]
    assert losses["repair"][0] < losses["A2 0"][0]


@pytest.mark.slow
def test_one_fine_tuning_epoch_beats_retraining(table, shared):
    (row,) = table("tabular_retraining", shared)[2:]
    original, tuned, held_out = (float(cell.split()[0]) for cell in row[2:5])
    assert original == 79.98 and 50 < held_out < tuned
