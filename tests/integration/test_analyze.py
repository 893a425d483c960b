"""Per-layer sensitivities and rankings from analyze."""

from contextlib import nullcontext

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from torch import nn

import nnslim
from nnslim.cli.analyze import show_report
from nnslim.search import recommendations
from nnslim.utils.progress import ProgressListener
from tests.helpers.builders import make_labelled_samples, save_csv, save_random_mlp


def test_analyze_with_data_reports_drop_per_layer(cli):
    save_csv("rows.csv", *make_labelled_samples(save_random_mlp(widths=(4, 256, 256, 3)), 2000))
    result = cli("analyze model.onnx --data rows.csv --target label --json").json
    layers = {layer["name"]: layer for layer in result["layers"]}
    assert sum(layer["latency_share"] for layer in layers.values()) == pytest.approx(1)
    pruned = nnslim.prune("model.onnx", layer="fc2", pct=0.9, data="rows.csv", target="label")
    assert layers["fc2"]["loss"]["90%"] == pytest.approx(pruned.score.loss, abs=0.26)
    assert result["advice"]
    assert all(
        layers[advice["layer"]]["loss"][f"{advice['cut']:.0%}"] == advice["loss"] <= 0.5 for advice in result["advice"]
    )


@pytest.mark.parametrize(("method", "tensor", "axis"), [("l2", "fc1.weight", 1), ("trimmed", "fc2.weight", 0)])
def test_analyze_reports_ranking_of_method(method, tensor, axis):
    weight = next(numpy_helper.to_array(t) for t in onnx.load(save_random_mlp()).graph.initializer if t.name == tensor)
    expected = np.argsort(-np.linalg.norm(weight, axis=axis)).tolist()
    assert nnslim.analyze("model.onnx", method=method).layers[0].ranking == expected


def test_numeric_layer_names_are_shown_as_names(capsys):
    show_report(nnslim.analyze(nn.Sequential(nn.Linear(4, 2), nn.ReLU(), nn.Linear(2, 3)), input_shape="1,4"))
    output = capsys.readouterr().out
    assert 'Pruning layer "0" also shrinks layer "2".' in output
    assert 'Not prunable: layer "2", because' in output


@pytest.mark.parametrize(("max_macs", "is_estimated"), [(1e5, True), (1e3, False)])
def test_estimation_stage_is_reported_only_if_it_runs(monkeypatch, max_macs, is_estimated):
    labels = []
    monkeypatch.setattr(ProgressListener, "report_stage", lambda _, label: nullcontext(labels.append(label)))
    monkeypatch.setattr(recommendations, "MAX_ESTIMATE_MACS", max_macs)
    nnslim.analyze(save_random_mlp())
    assert ("Estimating the metric drop" in labels) == is_estimated
