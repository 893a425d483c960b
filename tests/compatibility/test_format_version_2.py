"""Files written by commit a419454, in format version 2, must keep loading. Never regenerate the fixtures."""

import json
import os
import shutil

import pytest
import torch

import nnslim
from tests.helpers.builders import compute_relative_error, make_labelled_samples, run_model
from tests.helpers.paths import FIXTURES_DIRECTORY
from tests.helpers.results import get_widths

FIXTURES = FIXTURES_DIRECTORY / "version_2"
DATA = "--data train.csv --val validation.csv"


@pytest.fixture(autouse=True)
def fixture_files(isolated):
    shutil.copytree(FIXTURES, ".", dirs_exist_ok=True)


def test_timed_int8_recipe_replays_to_stored_model(cli):
    """timed_int8.yaml and timed_int8.onnx come from one run with --max-loss 8 --goal bytes --int8 --time."""
    run = cli(f"prune model.onnx {DATA} --config timed_int8.yaml -o replayed.onnx --json")
    assert get_widths(run) == {"fc1": 44, "fc2": 34, "fc1.bits": 8, "fc2.bits": 8, "fc3.bits": 8}
    assert run.json["steps"] == 28
    assert run.json["params"] == {"before": 5475, "after": 1943}
    assert run.json["file_bytes"]["after"] == pytest.approx(3390, rel=0.05)
    assert run.json["score"]["after"] == pytest.approx(0.95, abs=0.01)
    assert [(check["requirement"], check["passed"]) for check in run.json["requirements"]] == [("loss<=8", True)]

    samples, _ = make_labelled_samples("model.onnx", 1000, seed=5)
    error = compute_relative_error(run_model("replayed.onnx", samples), run_model("timed_int8.onnx", samples))
    assert error < 0.035  # the release itself gives 0.026 on other CPU kernels; another --seed gives 0.05


def test_sweep_resumes_from_record(cli):
    for name in ("model.onnx", "train.csv", "validation.csv"):  # the record identifies them by size and mtime
        os.utime(name, ns=(10**18, 10**18))
    stored = json.loads((FIXTURES / "sweep" / "sweep.json").read_text())["entries"]
    options = "--target label --cuts 50%,90% --arms repair,tune --epochs 1 --seed 3"
    run = cli(f"sweep model.onnx {DATA} {options} -o sweep --json")
    assert "Resuming" in run.err
    fields = ("arm", "cut", "params", "latency_ms", "score")
    assert [tuple(point[field] for field in fields) for point in run.json["points"]] == [
        (arm, ratio, parameter_count, stored[f"{ratio} size"]["ms"], stored[f"{ratio} {arm} 3"][arm])
        for ratio, parameter_count in ((0.5, 1587), (0.9, 143))
        for arm in ("repair", "tune 1")
    ]


@pytest.fixture
def stored_tensors():
    outputs = json.loads((FIXTURES / "outputs.json").read_text())
    return {name: torch.tensor(values) for name, values in outputs.items()}


def test_pickled_module_with_input_selection_loads_and_runs(stored_tensors):
    """whole_module.pt is `torch.save(result.module)` after --inputs; it pickles the import path of a forward hook."""
    module = torch.load("whole_module.pt", weights_only=False)
    assert stored_tensors["x"].shape == (4, 6)
    assert module[0].weight.shape == (10, 4)
    torch.testing.assert_close(module(stored_tensors["x"]), stored_tensors["whole_module"])


def test_pickled_module_with_input_selection_can_be_pruned_again(stored_tensors):
    result = nnslim.prune("whole_module.pt", trust_code=True, keep=5, input_shape="1,6", method="l2", repair=False)
    assert [(layer.before, layer.after) for layer in result.layers] == [(10, 5)]
    assert nnslim.load(result.output)(stored_tensors["x"]).shape == (4, 3)
