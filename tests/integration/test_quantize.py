"""The quantize command."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import nnslim
from nnslim.search import mixed_precision
from tests.helpers.builders import (
    make_labelled_samples,
    make_random_layers,
    run_model,
    save_csv,
    save_mlp,
    save_random_mlp,
)

DATA = "--data rows.csv --val rows.csv --target label"
BYTES = (onnx.TensorProto.INT8, onnx.TensorProto.UINT8)


def read_int8_matrices(path):
    return [t for t in onnx.load(path).graph.initializer if t.data_type in BYTES and len(t.dims) == 2]


def test_pruned_model_shrinks_further_within_tolerance(cli):
    x, labels = make_labelled_samples(save_random_mlp(widths=(16, 512, 256, 3)), 1000)
    save_csv("rows.csv", x, labels)
    pruned = cli(f"prune model.onnx --pct 0.25 {DATA} --json").json["output"]
    result = cli(f"quantize {pruned} --max-loss 3 --confidence 0.5 {DATA} --json").json
    assert len(read_int8_matrices(result["output"])) == 3
    assert Path(result["output"]).stat().st_size == result["file_bytes"]["after"] < 0.35 * Path(pruned).stat().st_size
    assert (run_model(result["output"], x).argmax(1) == labels).mean() == result["score"]["after"]
    assert result["score"]["before"] - result["score"]["after"] <= 0.03


def test_sensitive_layer_stays_in_float(cli):
    layers = make_random_layers((8, 64, 64, 3))
    scales = np.array([1e4] + [1] * 7)  # no single input scale suits all features
    layers[0] = layers[0][0] / scales, layers[0][1]
    x = np.random.default_rng(0).normal(size=(1000, 8)) * scales
    save_csv("rows.csv", x, run_model(save_mlp("model.onnx", layers), x).argmax(1))
    result = cli(f"quantize model.onnx --max-loss 3 --confidence 0.5 {DATA} --json").json
    assert [(layer["name"], layer["int8"]) for layer in result["layers"]] == [
        ("fc1", False),
        ("fc2", True),
        ("fc3", True),
    ]
    assert len(read_int8_matrices(result["output"])) == 2 and result["score"]["loss"] <= 3
    assert "Left in float: fc1" in cli(f"quantize model.onnx --max-loss 3 --confidence 0.5 {DATA}").out


def test_without_data_quality_is_not_measured(cli):
    x, _ = make_labelled_samples(save_random_mlp(widths=(16, 64, 3)))
    assert "Quality not measured" in cli("quantize model.onnx").out
    assert len(read_int8_matrices("model.int8.onnx")) == 2
    np.testing.assert_allclose(run_model("model.int8.onnx", x), run_model("model.onnx", x), atol=0.1)
    assert "needs data" in cli("quantize model.onnx --max-loss 1").error


def test_module_is_exported_before_quantization():
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.ReLU(), torch.nn.Linear(64, 3))
    result = nnslim.quantize(module, output="small.onnx")
    assert len(read_int8_matrices(result.output)) == 2


def test_failed_requirement_writes_nothing(cli):
    save_random_mlp()
    assert cli("quantize model.onnx --require speedup>=1000").code == 3
    assert [path.name for path in Path().iterdir()] == ["model.onnx"]


@pytest.mark.parametrize(
    ("options", "message"), [("-o model.onnx", "never overwritten"), ("--max-loss -1", "out of range")]
)
def test_invalid_options_fail(cli, options, message):
    save_random_mlp()
    assert message in cli(f"quantize model.onnx {options}").error


def save_model_with_sensitive_layer(widths):
    """No single scale suits all inputs of fc3. Returns inputs for the model."""
    layers = make_random_layers(widths)
    gains = np.array([1e4] + [1] * (widths[2] - 1))
    layers[1] = layers[1][0] * gains[:, None], layers[1][1] * gains
    layers[2] = layers[2][0] / gains, layers[2][1]
    save_mlp("model.onnx", layers)
    return np.random.default_rng(0).normal(size=(600, widths[0])).astype(np.float32)


def test_expensive_model_ranks_layers_by_one_pass(monkeypatch):
    x = save_model_with_sensitive_layer((128, 128, 128, 128, 128, 3))
    evaluations = []
    evaluate = mixed_precision.evaluate_candidate
    monkeypatch.setattr(mixed_precision, "MACS_PER_WRITTEN_WEIGHT", 1e12)
    monkeypatch.setattr(mixed_precision, "evaluate_candidate", lambda *args: evaluations.append(1) or evaluate(*args))
    result = nnslim.quantize("model.onnx", data=x, task="values", max_loss=2, confidence=0.5)
    assert [layer.name for layer in result.layers if not layer.int8] == ["fc3"] and len(evaluations) == 1
    assert result.float_weight_fraction == pytest.approx(128 / (4 * 128 + 3))


@pytest.mark.parametrize("has_sensitive_layer", [False, True])
def test_pruning_scores_int8_in_full_only_if_a_subset_shows_an_error(monkeypatch, has_sensitive_layer):
    x = save_model_with_sensitive_layer((128, 128, 128, 128, 3))
    if not has_sensitive_layer:
        save_random_mlp(widths=(128, 128, 128, 128, 3))
    sample_counts = set()
    evaluate = mixed_precision.evaluate_candidate

    def record_sample_count(candidate, context, tolerance):
        sample_counts.add(len(context.evaluator.samples))
        return evaluate(candidate, context, tolerance)

    monkeypatch.setattr(mixed_precision, "MAX_SUBSET_MACS", 1)
    monkeypatch.setattr(mixed_precision, "evaluate_candidate", record_sample_count)
    result = nnslim.prune("model.onnx", data=x, task="values", layer="fc1", pct=0.1, int8=True)
    assert min(sample_counts) == mixed_precision.MIN_SUBSET_SAMPLES and len(sample_counts) == 1 + has_sensitive_layer
    assert len(read_int8_matrices(result.output)) == 4 - has_sensitive_layer


def test_default_tolerance_scores_half_of_few_samples_and_reports_opset(cli):
    model = onnx.load(save_random_mlp(widths=(16, 128, 128, 3)))
    model.opset_import[0].version = 11
    onnx.save(model, "model.onnx")
    save_csv("rows.csv", *make_labelled_samples("model.onnx", 100))
    process = cli("quantize model.onnx --data rows.csv --target label")
    assert "on 50 samples" in process.err and "opset from 11 to 13" in process.err
