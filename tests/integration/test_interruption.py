"""A timed run under signals and kills, `--resume`, and the time limit."""

import json
import os
import signal
from pathlib import Path

import pytest
import yaml

import nnslim
from nnslim.config.recipe import RecipeStage
from nnslim.search.checkpoint import SearchCheckpoint
from tests.helpers.timed_runs import DATA, compute_held_out_drop, read_weights, save_confident_classifier

pytestmark = pytest.mark.usefixtures("fake_clock", "few_rounds")
STATE_FILE = Path("model.slim.onnx.resume/state.json")


class Killed(BaseException):
    """Ends a run as SIGKILL would: nothing handles it."""


@pytest.fixture(autouse=True)
def model(isolated):
    return save_confident_classifier()


@pytest.fixture(autouse=True)
def default_sigint_handler():
    """A shell starts a background job with SIGINT ignored."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


def stop_run(monkeypatch, stop, condition):
    """Call `stop` once, after the first state that meets `condition` has been saved."""

    def save_and_stop(checkpoint, state):
        if condition(state):
            monkeypatch.setattr(SearchCheckpoint, "save_if_due", save_if_due)
            checkpoint.save_state(state)
            stop()

    save_if_due = SearchCheckpoint.save_if_due
    monkeypatch.setattr(SearchCheckpoint, "save_if_due", save_and_stop)


def raise_killed():
    raise Killed


def has_trained_result(state):
    return state.archive and state.archive.best.trial.step_count > 0


def has_trained_student(state):
    return state.student and state.student.step_count > 0


@pytest.mark.parametrize(("signal_number", "exit_code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_signal_writes_best_trained_model(cli, monkeypatch, signal_number, exit_code):
    stop_run(monkeypatch, lambda: os.kill(os.getpid(), signal_number), has_trained_result)
    run = cli(f"prune model.onnx {DATA} --max-loss 5 --time 20s --json")
    assert run.code == exit_code and "the best model so far was written" in run.err and "--resume" in run.err
    assert run.json["steps"] > 0 and compute_held_out_drop(run.json["output"]) <= 5.5
    assert STATE_FILE.exists()


def test_interrupt_before_target_width_still_writes_requested_widths(monkeypatch):
    stop_run(monkeypatch, lambda: os.kill(os.getpid(), signal.SIGINT), has_trained_student)
    with pytest.raises(KeyboardInterrupt):
        nnslim.prune("model.onnx", data="train.csv", target="label", keep=6, time="10s")
    assert [layer.units for layer in nnslim.analyze("model.slim.onnx").layers] == [6, 6, 3]


@pytest.mark.parametrize(
    ("amount", "condition"),
    [("--max-loss 5", has_trained_result), ("--layer fc1=8 --layer fc2.rank=2", has_trained_student)],
)
def test_killed_run_resumes_with_its_trained_weights(cli, monkeypatch, amount, condition):
    command = f"prune model.onnx {DATA} {amount} --json"
    stop_run(monkeypatch, raise_killed, condition)
    with pytest.raises(Killed):
        cli(command, "--time 12s")
    stored = json.loads(STATE_FILE.read_text())
    stages = (stored["student"] or stored["archive"][0]["candidate"])["stages"]
    assert not Path("model.slim.onnx").exists()

    assert "other options" in cli(command, "--time 2s --resume --seed 1").error
    assert "other data" in cli(command.replace("test.csv", "train.csv"), "--time 2s --resume").error
    result = cli(command, "--time 3s --resume").json
    assert result["output"] == "model.slim.onnx" and not STATE_FILE.parent.exists()
    assert yaml.safe_load(Path(result["recipe"]).read_text())["stages"][: len(stages)] == stages
    assert result["steps"] > sum(RecipeStage.parse(text).step_count for text in stages)
    # The replay trains from the start, so equal weights show that the saved ones were restored exactly.
    cli("prune model.onnx --data train.csv --val test.csv -o replayed.onnx --config", result["recipe"])
    assert read_weights("replayed.onnx") == read_weights(result["output"])


def test_resume_without_usable_state_is_refused(cli):
    command = f"prune model.onnx {DATA} --pct 0.5 --resume"
    assert "Add --time" in cli(command).error
    assert "no interrupted run" in cli(command, "--time 1s").error
    assert "no interrupted run" in cli(command, "--time 1s -o small.onnx").error
    STATE_FILE.parent.mkdir()
    STATE_FILE.write_text("{")
    assert "damaged" in cli(command, "--time 1s").error


def test_run_that_cannot_finish_stops_with_estimate(cli, monkeypatch):
    monkeypatch.setattr("nnslim.utils.clock.ABORT_GRACE_SECONDS", -10)
    message = cli(f"prune model.onnx {DATA} --max-loss 5 --time 1s").error
    assert "--time 1s is too short" in message and "Allow about" in message
    assert not Path("model.slim.onnx").exists()


def test_recipe_is_replaced_with_its_model(cli):
    for options in ("--keep 6 --time 1s", "--keep 9 --time 1s", "--keep 12"):
        result = cli(f"prune model.onnx {DATA} -o small.onnx --json", options).json
        widths = {layer["name"]: layer["after"] for layer in result["layers"]}
        assert yaml.safe_load(Path("small.yaml").read_text())["layer"] == widths
    Path("small.yaml").write_text("# edited")
    assert cli(f"prune model.onnx {DATA} -o small.onnx --keep 6 --time 1s --json").json["recipe"] == "small.2.yaml"
    assert Path("small.yaml").read_text() == "# edited"
