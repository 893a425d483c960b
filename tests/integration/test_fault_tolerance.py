"""I/O errors, signals, concurrent runs and corrupted inputs neither lose a file nor leave a broken one."""

import itertools
import math
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import nnslim
from nnslim.utils import files, progress
from tests.helpers.builders import (
    make_labelled_samples,
    make_random_layers,
    run_model,
    save_csv,
    save_mlp,
    save_random_mlp,
)
from tests.helpers.marks import mark_slow
from tests.helpers.paths import REPOSITORY_ROOT
from tests.helpers.results import snapshot_directory
from tests.helpers.wirings import export_onnx

FORK = multiprocessing.get_context("fork")
X = np.ones((1, 40))
SLICE = "--pct 0.5 --method l2 --no-repair"


def save_with_external_data(path="model.onnx"):
    model = onnx.load(save_random_mlp(path, (40, 80, 3)))
    onnx.save(model, path, save_as_external_data=True, location=f"{path}.weights")


@contextmanager
def limit_file_size(size):
    """Make writes past `size` bytes fail, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    ("model", "output"),
    [("model.onnx", "slim.onnx"), ("external.onnx", "slim.onnx")]
    + [("model.pt", f"slim.{suffix}") for suffix in ("pt", "safetensors", "pt2")],
)
def test_full_disk_keeps_previous_output(cli, model, output):
    save_random_mlp(widths=(40, 80, 3))
    save_with_external_data("external.onnx")
    torch.save(nn.Sequential(nn.Linear(40, 400), nn.ReLU(), nn.Linear(400, 3)), "model.pt")
    Path(output).write_text("earlier")
    before = snapshot_directory()
    with limit_file_size(3000):
        run = cli("prune", model, SLICE, "-o", output)
    assert f"Cannot write {output}" in run.error and "Free some space" in run.error
    assert snapshot_directory() == before


def test_sigkill_at_any_write_step_leaves_complete_model(monkeypatch):
    monkeypatch.setattr(files, "LOCK_GRACE_SECONDS", math.inf)

    def prune_and_die(steps):
        def wrap_with_kill(function):
            return lambda *paths: function(*paths) if next(steps) else os.kill(os.getpid(), signal.SIGKILL)

        os.fsync, os.replace = wrap_with_kill(os.fsync), wrap_with_kill(os.replace)
        nnslim.prune("model.onnx", keep=10)

    save_with_external_data()
    new = run_model(nnslim.prune("model.onnx", keep=10).output, X)
    old = run_model(nnslim.prune("model.onnx", keep=30).output, X)
    for survived in itertools.count():
        worker = FORK.Process(target=prune_and_die, args=[itertools.count(survived, -1)])
        worker.start()
        worker.join()
        assert worker.exitcode == -signal.SIGKILL
        if not np.array_equal(actual := run_model("model.slim.onnx", X), old):
            break
    np.testing.assert_array_equal(actual, new)
    assert survived >= 4  # two fsync calls, then two renames
    assert list(Path().glob(".nnslim-*"))
    monkeypatch.setattr(files, "LOCK_GRACE_SECONDS", -1)
    nnslim.prune("model.onnx", keep=10)
    assert not list(Path().glob(".nnslim-*"))


def test_previous_external_data_is_kept_and_reported(cli):
    save_with_external_data()
    cli("prune model.onnx --keep 30")
    Path("copy.onnx").write_bytes(Path("model.slim.onnx").read_bytes())
    (data,), expected = Path().glob("*.data"), run_model("copy.onnx", X)
    assert f"no longer uses {data}" in cli("prune --keep 10").err
    np.testing.assert_array_equal(run_model("copy.onnx", X), expected)


def test_concurrent_runs_in_one_directory_write_distinct_files():
    both_started = FORK.Barrier(2, timeout=60)

    class Waiting(progress.ProgressListener):
        def log_info(self, text):
            if text.startswith("Original"):  # the output path is already chosen here
                both_started.wait()

    def prune(keep):
        progress.current_listener.set(Waiting())
        nnslim.prune("model.onnx", layer="fc1", keep=keep, data="data.csv", target="label")

    save_csv("data.csv", *make_labelled_samples(save_random_mlp(seed=7)))
    workers = [FORK.Process(target=prune, args=[keep]) for keep in (5, 6)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert {nnslim.analyze(name).layers[0].units for name in ("model.slim.onnx", "model.slim.2.onnx")} == {5, 6}
    assert nnslim.prune("model.onnx", keep=4).output == "model.slim.onnx"


@pytest.mark.parametrize(
    "content",
    [b"", b"\xff\x00", b"[1]", b"[" * 10**5, b'{"version": 2}', b'{"version": 1, "model": 7, "trained": 0}'],
    ids=["empty", "binary", "list", "deep", "later", "types"],
)
def test_corrupted_state_is_ignored_and_overwrites_nothing(cli, content):
    save_random_mlp()
    earlier = Path(cli("prune --json", SLICE).json["output"]).read_bytes()
    for record in Path(os.environ["XDG_STATE_HOME"]).rglob("*.json"):
        record.write_bytes(content)
    assert "Name one" in cli("analyze").error
    assert cli("prune model.onnx --keep 3 --json").json["output"] == "model.slim.2.onnx"
    assert Path("model.slim.onnx").read_bytes() == earlier
    assert "Model: model.onnx" in cli("analyze").err


def test_unwritable_state_directory_does_not_fail_command(cli, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(save_random_mlp().resolve()))
    assert cli("prune --json", SLICE).json["output"] == "model.slim.onnx"


def test_modified_output_is_not_overwritten(cli):
    save_random_mlp()
    cli("prune", SLICE)
    edited = save_random_mlp("model.slim.onnx", (4, 5, 3)).read_bytes()
    assert cli("prune --json", SLICE).json["output"] == "model.slim.2.onnx"
    assert Path("model.slim.onnx").read_bytes() == edited


def test_changed_model_is_reloaded(cli):
    save_random_mlp()
    cli("prune", SLICE)
    save_csv("data.csv", *make_labelled_samples(save_random_mlp(widths=(4, 30, 3), seed=7)))
    run = cli("eval --data data.csv --target label --force --json")
    assert len(run.json["results"]) == 1 and "has changed since it was pruned" in run.err
    assert cli("prune --json", SLICE).json["layers"][0]["before"] == 30


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("tensor", ["0.weight", "3.bias", "2.running_var"])
@pytest.mark.parametrize("model", ["model.pt", "model.onnx"])
def test_non_finite_weights_are_named(cli, model, tensor, value):
    module = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.BatchNorm1d(8), nn.Linear(8, 3)).eval()
    module.state_dict()[tensor][1] = value
    torch.save(module, "model.pt")
    export_onnx(module, (torch.ones(2, 4),), "model.onnx", dynamo=False)
    before = snapshot_directory()
    assert f"NaN or infinite values in {tensor}" in cli("prune", model, SLICE).error
    assert snapshot_directory() == before


def test_nan_in_scaler_is_named(cli):
    save_random_mlp(scaler=([0, np.nan, 0, 0], np.ones(4)))
    assert "NaN or infinite values in mean" in cli("prune", SLICE).error


@pytest.mark.parametrize("data", ["", "--data data.csv --target label --force"])
def test_overflowing_weights_write_nothing(cli, data):
    save_csv("data.csv", *make_labelled_samples(save_random_mlp(seed=7)))
    save_mlp("model.onnx", [(weight * 1e30, bias) for weight, bias in make_random_layers((4, 20, 10, 3))])
    assert "NaN or infinite" in cli("prune --pct 0.5", data).error
    assert not Path("model.slim.onnx").exists()


@pytest.mark.parametrize("retrain_flag", ["", "--retrain"])
def test_non_finite_loss_writes_nothing(cli, retrain_flag):
    save_csv("data.csv", *make_labelled_samples(save_random_mlp(seed=7)))
    Path("loss.py").write_text("def broken(output, labels):\n    return output.sum() * float('nan')")
    run = cli("prune --pct 0.5 --data data.csv --target label --epochs 1 --loss loss.py:broken", retrain_flag)
    assert "NaN" in run.error
    assert not Path("model.slim.onnx").exists()


@pytest.mark.parametrize("count", [12, mark_slow(50)])
def test_fuzzed_files_are_rejected_or_handled(count):
    fuzzer = [sys.executable, "-m", "tests.helpers.fuzzing", str(count), "855"]
    run = subprocess.run(fuzzer, cwd=REPOSITORY_ROOT, capture_output=True, text=True)
    assert f"\n0 faults in {count} corruptions" in run.stdout and not run.returncode, run.stdout + run.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/maps")
@pytest.mark.parametrize("output", ["small.onnx", "small.safetensors"])
def test_no_file_is_mapped_when_it_is_renamed(output, monkeypatch):
    model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 4))
    if output.endswith(".onnx"):
        weights = [
            onnx.numpy_helper.from_array(model[index].weight.detach().numpy().T, f"w{index}") for index in (0, 2)
        ]
        graph = onnx.parser.parse_model(
            '<ir_version: 8, opset_import: ["": 17]> mlp (float[n, 64] x) => (float[n, 4] y)'
            "{ a = MatMul(x, w0) h = Relu(a) y = MatMul(h, w2) }"
        )
        graph.graph.initializer.extend(weights)
        onnx.save(graph, model := "external.onnx", save_as_external_data=True, location="weights.data")
    is_mapped = {}
    replace_file = os.replace

    def record_and_replace(source, destination):
        is_mapped[Path(source).name] = os.path.realpath(source) in Path("/proc/self/maps").read_text()
        replace_file(source, destination)

    monkeypatch.setattr(os, "replace", record_and_replace)
    data = np.random.default_rng(0).normal(size=(100, 64)).astype(np.float32)
    nnslim.prune(model, data=data, pct=0.5, method="l2", repair=False, force=True, output=output)
    assert output in is_mapped and not any(is_mapped.values())
