"""The analyze, prune, eval and bench commands on a small ONNX model."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import nnslim
from tests.helpers.builders import make_labelled_samples, run_model, save_csv, save_random_mlp
from tests.helpers.results import snapshot_directory


@pytest.fixture
def model():
    """A 4-20-10-3 MLP, with labelled samples in data.csv."""
    save_csv("data.csv", *make_labelled_samples(path := save_random_mlp(seed=7)))
    return path


def test_analyze_lists_each_layer(cli, model):
    report = cli("analyze model.onnx --json").json
    assert report["params"] == 343
    actual = [(layer["name"], layer["kind"], layer["units"], layer["prunable"]) for layer in report["layers"]]
    assert actual == [("fc1", "fc", 20, True), ("fc2", "fc", 10, True), ("fc3", "fc", 3, False)]
    assert report["layers"][0]["reason"] is None and "output" in report["layers"][2]["reason"]


def test_suggested_command_runs(cli):
    save_random_mlp(widths=(4, 200, 3))
    suggestion = cli("analyze").out.rpartition("Try: nnslim ")[2]
    assert cli(suggestion).code == 0
    assert Path("model.slim.onnx").exists()


def test_analyze_suggests_no_ratio_with_large_estimated_drop(cli):
    save_random_mlp(widths=(30, 6, 30))
    out = cli("analyze").out
    assert "Try: " not in out and "nnslim prune model.onnx --data FILE" in out


def test_prune_json_matches_written_file(cli, model):
    report = cli("prune --layer fc1 --pct 0.6 --json").json
    assert report["output"] == "model.slim.onnx" and report["score"] is None
    assert report["params"] == {"before": 343, "after": 163}
    assert [(layer["name"], layer["before"], layer["after"]) for layer in report["layers"]] == [("fc1", 20, 8)]
    assert sum(np.prod(tensor.dims) for tensor in onnx.load(report["output"]).graph.initializer) == 163


@pytest.mark.parametrize(
    ("amount", "expected"),
    [
        ("--pct 60%", [8, 4]),
        ("--keep 12", [12]),
        ("--layer fc1=5 --layer fc2=30%", [5, 7]),
        ("--layer fc[12] --keep 4 --method l2 --no-repair", [4, 4]),
        ("--layer fc1 --pct 0.55 --round-to 8", [8]),
    ],
)
def test_amount_options_give_expected_widths(cli, model, amount, expected):
    assert [layer["after"] for layer in cli("prune --json", amount).json["layers"]] == expected


def test_prune_and_eval_score_written_file(cli, model):
    score = cli("prune --pct 0.8 --data data.csv --val data.csv --target label --json").json["score"]
    x, labels = make_labelled_samples(model)
    before, after = run_model(model, x), run_model("model.slim.onnx", x)
    accuracy = (after.argmax(axis=1) == labels).mean()
    assert (score["metric"], score["before"], score["after"]) == ("accuracy", 1, accuracy)
    report = cli("eval --data data.csv --target label --json").json
    first, second = report["results"]
    assert report["passed"] is True
    assert (first["model"], first["score"], first["agreement"], first["max_error"]) == ("model.onnx", 1, 1, 0)
    assert (second["metric"], second["score"], second["agreement"]) == ("accuracy", accuracy, accuracy)
    assert second["max_error"] == pytest.approx(np.abs(before - after).max(), rel=1e-4)


def test_prune_without_data_reports_quality_not_measured(cli, model):
    assert "Quality not measured" in (out := cli("prune --pct 0.5").out)
    assert "nnslim eval model.onnx model.slim.onnx" in out


def test_bench_without_arguments_compares_original_and_pruned(cli, model):
    cli("prune --pct 0.5")
    results = cli("bench --repeat 2 --batch 1,64 --threads 1 --json").json["results"]
    assert [(r["batch"], r["model"]) for r in results] == [
        (batch, name) for batch in (1, 64) for name in ("model.onnx", "model.slim.onnx")
    ]
    assert results[0]["speedup"] == {"value": 1, "low": 1, "high": 1}
    for r in results:
        assert (r["provider"], r["threads"], r["input_shapes"]) == ("CPUExecutionProvider", 1, {"x": [r["batch"], 4]})
        assert sorted(r["runs_ms"]) == [r["min_ms"], r["max_ms"]]
        assert r["mean_ms"] == pytest.approx(np.mean(r["runs_ms"]))


def test_output_fits_80_columns(cli, model):
    for command in ("analyze", "prune --pct 0.5", "eval", "bench --repeat 2"):
        lines = cli(command, "--data data.csv --target label").out.splitlines()
        assert max(len(line) for line in lines if not line.startswith("Try: ")) <= 80


def test_api_functions_print_nothing(model, capfd):
    assert nnslim.analyze(model).params == 343
    pruned = nnslim.prune(model, keep=5, data="data.csv", target="label")
    assert nnslim.evaluate(model, pruned.output, data="data.csv", target="label").results[0].score == 1
    assert len(nnslim.bench(model, repeat=1).results[0].runs_ms) == 1
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("command", ["--help", "analyze", "bench --repeat 1"])
def test_light_commands_do_not_import_torch(command):
    save_random_mlp(
        widths=(4000, 4000, 3) if command == "analyze" else (4, 3)
    )  # for a smaller model, analyze runs a reconstruction
    call = [sys.executable, "-X", "importtime", "-m", "nnslim", *command.split()]
    log = subprocess.run(call, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "typer" in imported and "torch" not in imported


def test_last_model_is_remembered_per_directory(cli, model):
    save_random_mlp("other.onnx", (4, 8, 3))
    assert "several models (model.onnx, other.onnx)" in cli("analyze").error
    cli("analyze other.onnx")
    for _ in range(2):
        run = cli("prune --pct 0.5 --json")
        assert "Model: other.onnx" in run.err
        assert (run.json["layers"][0]["before"], run.json["output"]) == (8, "other.slim.onnx")


def test_last_model_is_not_shared_between_directories(cli, model, monkeypatch):
    cli("analyze model.onnx")
    Path("empty").mkdir()
    monkeypatch.chdir("empty")
    assert "no model" in cli("analyze").error


def test_stale_pruned_model_is_excluded(cli, model):
    cli("prune --pct 0.5")
    save_random_mlp(widths=(4, 9, 3))
    run = cli("bench --repeat 1 --json")
    assert len(run.json["results"]) == 1 and "has changed" in run.err


def test_default_output_does_not_overwrite_user_file(cli, model):
    Path("model.slim.onnx").write_text("mine")
    for _ in range(2):
        assert cli("prune model.onnx --pct 0.5 --json").json["output"] == "model.slim.2.onnx"
    assert Path("model.slim.onnx").read_text() == "mine"


def test_same_seed_writes_identical_file(cli, model):
    for name in "ab":
        cli(f"prune --pct 0.5 --seed 3 -o {name}.onnx")
    assert Path("a.onnx").read_bytes() == Path("b.onnx").read_bytes()


@pytest.mark.parametrize(
    ("command", "code", "message"),
    [
        ("analyze truncated.onnx", 1, "truncated.onnx"),
        ("prune text.onnx --pct 0.5", 1, "text.onnx"),
        ("bench empty.onnx", 1, "empty.onnx"),
        ("analyze absent.onnx", 2, "absent.onnx"),
        ("prune external.onnx --pct 0.5", 1, "weights.bin"),
        ("prune model.onnx --layer fx1 --pct 0.5", 2, "fc1"),
        ("prune model.onnx --layer fc3 --pct 0.5", 1, "Prunable layers: fc1 (20), fc2 (10)"),
        ("prune model.onnx --pct 0.99", 1, "no unit"),
        ("prune model.onnx --keep 0", 2, "no unit"),
        ("prune model.onnx --keep 20", 1, "remove nothing"),
        ("prune model.onnx --pct 60", 2, "60%"),
        ("prune model.onnx --pct 0.5 --keep 3", 2, "one of"),
        ("prune model.onnx", 2, "--pct"),
        ("prune model.onnx --pct 0.5 --data data.csv", 1, "takes 4 columns, but data.csv has 5"),
        ("prune model.onnx --pct 0.5 --data absent.csv", 2, "absent.csv"),
        ("prune model.onnx --pct 0.5 -o model.onnx", 2, "never overwritten"),
        ("prune model.onnx --pct 0.5 -o link.onnx", 2, "never overwritten"),
        ("prune model.onnx --pct 0.5 -o absent/small.onnx", 1, "Cannot write"),
        ("eval model.onnx", 2, "--data"),
        ("bench model.onnx --batch 1,x", 2, "1,64"),
        ("bench model.onnx --repeat 0", 2, "--repeat"),
        ("bench model.onnx --device tpu", 2, "cuda"),
    ],
)
def test_bad_input_prints_one_line_and_writes_nothing(cli, model, command, code, message):
    Path("truncated.onnx").write_bytes(model.read_bytes()[:700])
    Path("text.onnx").write_text("not a model")
    Path("empty.onnx").touch()
    Path("link.onnx").symlink_to(model)
    onnx.save(onnx.load(model), "external.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0)
    Path("weights.bin").unlink()
    before = snapshot_directory()
    run = cli(command)
    assert message in run.error
    assert run.code == code
    assert snapshot_directory() == before


@pytest.mark.skipif("CUDAExecutionProvider" in onnxruntime.get_available_providers(), reason="has CUDA")
def test_missing_cuda_provider_names_package(cli, model):
    assert "pip install onnxruntime-gpu" in cli("bench --device cuda").error
