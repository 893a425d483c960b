"""Files in format version 1, written by nnslim 0.1.0, must keep loading. Never regenerate the fixtures."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch

import nnslim
from nnslim.utils.hooks import load_hook
from tests.helpers.paths import FIXTURES_DIRECTORY

FIXTURES = FIXTURES_DIRECTORY / "version_1"
STORED = {name: torch.tensor(values) for name, values in json.loads((FIXTURES / "outputs.json").read_text()).items()}


@pytest.fixture(autouse=True)
def fixture_files(isolated):
    shutil.copytree(FIXTURES, ".", dirs_exist_ok=True)


def get_widths(result):
    return {layer["name"]: layer["after"] for layer in result["layers"]}


def test_checkpoint_loads_into_user_class():
    net = nnslim.load("checkpoint.pt", into=load_hook("net.py:Net")(8))
    assert net.width == net.fc1.out_features == len(net.gain) == 5
    torch.testing.assert_close(net(STORED["x"]), STORED["checkpoint"])
    assert nnslim.prune("checkpoint.pt", arch="net.py:Net", keep=3).layers[0].before == 5


def test_safetensors_loads_without_class_and_selects_columns():
    net = nnslim.load("blueprint.safetensors")
    assert net[0].weight.shape == (5, 3)
    torch.testing.assert_close(net(STORED["x"]), STORED["blueprint"])


def test_per_layer_directory_keeps_widths():
    pytest.importorskip("transformers")
    model = nnslim.load("per-layer")
    assert [block.mlp.up_proj.out_features for block in model.model.layers] == [3, 6]
    torch.testing.assert_close(model(torch.tensor([[1, 5, 3]])).logits[0, -1], STORED["per-layer"])


def test_recipe_gives_stored_widths_and_requirement(cli):
    result = cli("prune model.onnx --data rows.csv --val rows.csv --force --config recipe.yaml --json").json
    assert get_widths(result) == {"fc1": 8, "fc2": 5}
    assert result["score"]["metric"] == "accuracy"
    assert len(result["requirements"]) == 1 and "loss<=5" in str(result["requirements"])


def test_settings_give_same_model(cli):
    result = cli("prune --config settings.yaml --val rows.csv --json").json
    assert get_widths(result) == {"fc1": 9, "fc2": 4}
    assert result["score"]["max_error"] == pytest.approx(1.058131, rel=1e-4)


def test_sweep_resumes_from_record(cli):
    for name in ("model.onnx", "rows.csv"):  # the record identifies them by size and mtime
        os.utime(name, ns=(10**18, 10**18))
    stored = json.loads(Path("sweep/sweep.json").read_text())["entries"]
    run = cli("sweep --config settings.yaml -o sweep --json")
    assert "Resuming" in run.err
    assert [(point["params"], point["latency_ms"], point["score"]) for point in run.json["points"]] == [
        (stored[f"{ratio} size"]["params"], stored[f"{ratio} size"]["ms"], stored[f"{ratio} repair 3"]["repair"])
        for ratio in (0.25, 0.5)
    ]
