"""Pruning under torchrun."""

import json
import subprocess
import sys

import pytest

from tests.helpers.builders import make_labelled_samples, run_model, save_csv, save_random_mlp
from tests.helpers.marks import mark_slow


@pytest.mark.parametrize("amount", [mark_slow("--max-loss 3"), "--pct 0.8 --epochs 2"])
def test_two_processes_match_single_process(cli, amount):
    x, labels = make_labelled_samples(save_random_mlp(widths=(6, 64, 32, 3)), 4000)
    save_csv("rows.csv", x, labels)
    command = f"prune model.onnx --data rows.csv --target label {amount} --json"
    alone = cli(command, "-o one.onnx").json
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    run = subprocess.run(
        [*launcher, "--nproc-per-node=2", "-m", "--", "nnslim", *command.split(), "-o", "two.onnx"],
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    together = json.loads(run.stdout)
    assert together["layers"] == alone["layers"]
    assert together["score"]["after"] == pytest.approx(alone["score"]["after"], abs=0.003)
    assert (run_model("one.onnx", x).argmax(1) == run_model("two.onnx", x).argmax(1)).mean() > 0.995
