"""`--time`: gradual pruning with distillation, on a fake clock."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import yaml
from torch import nn

import nnslim
from nnslim.config.recipe import RecipeStage
from nnslim.evaluation.bootstrap import MetricDrop, PairedBootstrap
from nnslim.evaluation.tolerance import AccuracyTolerance
from nnslim.search import one_shot, short_trials
from nnslim.search.candidates import Trial
from nnslim.search.constraints import Constraints
from nnslim.search.drop_prediction import estimate_continued_factor
from nnslim.search.problem import SearchProblem
from nnslim.search.schedule import PruningSchedule
from nnslim.tasks.classification import ClassificationTask
from nnslim.tasks.metrics import ACCURACY
from nnslim.training.soap import Soap
from nnslim.utils import progress
from tests.helpers import clocks
from tests.helpers.marks import mark_slow
from tests.helpers.timed_runs import DATA, compute_held_out_drop, read_weights, save_confident_classifier
from tests.helpers.wirings import export_onnx

pytestmark = pytest.mark.usefixtures("fake_clock", "few_rounds")


@pytest.fixture
def model():
    return save_confident_classifier()


def test_timed_run_finds_smaller_model_within_tolerance_and_recipe_replays_it(cli, model, fake_clock):
    untrained = cli(f"prune model.onnx {DATA} --max-loss 5 --inputs -o quick.onnx --json").json
    start = fake_clock.monotonic()
    timed = cli(f"prune model.onnx {DATA} --max-loss 5 --inputs --time 16s --json").json
    assert fake_clock.monotonic() - start <= 17
    assert timed["params"]["after"] < 0.6 * untrained["params"]["after"] and timed["steps"] > 0
    assert timed["params"]["after"] == nnslim.analyze(timed["output"]).params
    # The budget plus two standard errors of the 2,000 validation samples, which understate the drop by about 0.9.
    assert compute_held_out_drop(timed["output"]) <= 6
    recipe = yaml.safe_load(Path(timed["recipe"]).read_text())
    assert (
        "time" not in recipe and sum(RecipeStage.parse(text).step_count for text in recipe["stages"]) == timed["steps"]
    )
    cli("prune model.onnx --data train.csv --val test.csv -o again.onnx --config", timed["recipe"])
    assert read_weights("again.onnx") == read_weights(timed["output"])


@pytest.mark.parametrize("amount", [mark_slow("--pct 0.9"), "--max-params 200", "--pct 0.9 --method trimmed"])
def test_timed_run_reduces_drop_without_labels(cli, model, amount):
    data = "--data train.csv --drop label"
    untrained = cli(f"prune model.onnx {data} {amount.removesuffix(' --method trimmed')} -o quick.onnx --json").json
    timed = cli(f"prune model.onnx {data} {amount} --json --time", "10s" if "max" in amount else "3s").json
    assert timed["params"]["after"] <= max(untrained["params"]["after"], 200 * ("max" in amount))
    assert compute_held_out_drop(timed["output"]) < 0.85 * compute_held_out_drop(untrained["output"])


@pytest.mark.slow
def test_latency_goal_accounts_for_added_operators(cli, model):
    result = cli(f"prune model.onnx {DATA} --max-loss 3 --goal latency --inputs --time 12s --json").json
    assert {layer["kind"] for layer in result["layers"]} == {"fc"} and compute_held_out_drop(result["output"]) <= 3.5


def test_negligible_time_returns_reconstructed_model(cli, model):
    timed = cli(f"prune model.onnx {DATA} --pct 0.5 --time 0.01s --json").json
    assert timed["steps"] == 0 and compute_held_out_drop(timed["output"]) < 10


def test_timed_int8_meets_tolerance_and_replays(cli, model):
    command = f"prune model.onnx {DATA} --max-loss 5 --goal bytes --int8 --time 5s --json"
    result = cli(command).json
    assert any(tensor.data_type in (2, 3) for tensor in onnx.load(result["output"]).graph.initializer)
    assert compute_held_out_drop(result["output"]) <= 5.5
    cli("prune model.onnx --data train.csv --val test.csv -o again.onnx --config", result["recipe"])
    assert read_weights("again.onnx") == read_weights(result["output"])


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(6, 16), nn.Linear(16, 2)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16)) for _ in range(4))

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


@pytest.mark.parametrize("model_format", ["module", "pt2", "onnx"])
def test_timed_run_reduces_error_in_each_format(model_format):
    torch.manual_seed(0)
    model, (samples, held_out) = Residual().eval(), torch.randn(2, 1500, 6)
    source = export_onnx(model, (samples[:2],), "model.onnx", dynamo=False) if model_format == "onnx" else model
    layers = {f"blocks.{n}.0": 8 for n in range(4)} | ({} if model_format == "module" else {"blocks": 2})

    def compute_error(**options):
        output = {"module": None, "pt2": "slim.pt2", "onnx": "slim.onnx"}[model_format]
        result = nnslim.prune(source, data=samples, task="values", layer=layers, output=output, **options)
        assert len(result.removed_blocks) == (0 if model_format == "module" else 2)
        if model_format == "onnx":
            import onnxruntime

            session = onnxruntime.InferenceSession(result.output)
            actual = torch.tensor(session.run(None, {session.get_inputs()[0].name: held_out.numpy()})[0])
        else:
            actual = (torch.export.load(result.output).module() if output else result.module)(held_out)
        return float((actual - model(held_out)).detach().square().mean())

    assert compute_error(time=4) < 0.7 * compute_error()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{DATA} --pct 0.5 --time soon", "not a duration"),
        (f"{DATA} --pct 0.5 --time 1m --epochs 2", "Leave out --epochs"),
        ("--pct 0.5 --time 1m", "Pass --data"),
        (f"{DATA} --max-loss 1 --goal speed", "Choose from"),
        (f"{DATA} --layer fc1=8 --stages nonsense", "not a stage"),
        (f"{DATA} --layer fc1=8 --stages fc9=8", "does not have"),
        (f"{DATA} --layer fc1=8 --stages fc1=9", "Add --time or --epochs"),
    ],
)
def test_invalid_time_options_fail(cli, model, flags, message):
    assert message in cli(f"prune model.onnx {flags}").error


@pytest.mark.parametrize(
    ("family", "data", "amount"),
    [
        ("bert", "text.csv", "--pct 0.9 --task values"),
        mark_slow("llama", "text.txt", "--max-params 80%"),
    ],
)
def test_large_transformer_is_pruned_once_and_improves_with_training(cli, monkeypatch, family, data, amount):
    from tests.helpers.huggingface import save_transformer, transformers

    for name in (
        "pipeline.step.COMPUTE_BOUND_MACS",
        "training.config.COMPUTE_BOUND_MACS",
        "search.allocator.MAX_FULL_SEARCH_MACS",
    ):
        monkeypatch.setattr(f"nnslim.{name}", 0)
    model, command = save_transformer(family), f"prune {family} --data {data} --force --batch 4 --json {amount}"
    errors = [cli(command, effort).json for effort in ("", "--time 2s --batch-size 16")]
    assert errors[1]["steps"] > 20 and errors[1]["score"]["loss"] < errors[0]["score"]["loss"]
    if family == "llama":
        assert isinstance(transformers.AutoModelForCausalLM.from_pretrained(errors[1]["output"]), type(model))


def test_single_long_round_reports_progress(model, monkeypatch):
    class Counting(progress.ProgressListener):
        def track_progress(self, items, label, total):
            for item in items:
                events.append(label)
                yield item

    events, step = [], Soap.step
    monkeypatch.setattr(Soap, "step", lambda *arguments: (events.append("step"), step(*arguments)))
    monkeypatch.setattr("nnslim.search.allocator.MAX_FULL_SEARCH_MACS", 0)
    token = progress.current_listener.set(Counting())
    try:
        nnslim.prune(model, data="train.csv", target="label", pct=0.5, time="10s")
    finally:
        progress.current_listener.reset(token)
    steps = [index for index, event in enumerate(events) if event == "step"]
    assert events[steps[len(steps) // 2] : steps[-1]].count("Distilling (% of the time)") > 20


def test_timed_run_falls_back_to_lower_ratio_when_out_of_time(cli, model):
    run = cli(f"prune model.onnx {DATA} --max-loss 1 --metric accuracy --kind fc --time 0.01s --json")
    assert "milder pruning" in run.err and run.json["steps"] == 0
    assert run.json["params"]["after"] < run.json["params"]["before"] and compute_held_out_drop(run.json["output"]) <= 1


@pytest.fixture
def expensive_trials(monkeypatch):
    monkeypatch.setattr("nnslim.search.allocator.MAX_FULL_SEARCH_MACS", 0)


@pytest.mark.usefixtures("expensive_trials")
def test_expensive_model_jumps_to_small_student_within_tolerance(cli, model):
    untrained = cli(f"prune model.onnx {DATA} --max-loss 3 --kind fc -o untrained.onnx --json").json
    timed = cli(f"prune model.onnx {DATA} --max-loss 3 --kind fc --time 12s --json").json
    assert timed["steps"] > 0 and timed["params"]["after"] < untrained["params"]["after"]
    assert compute_held_out_drop(timed["output"]) <= 3.5
    assert timed["seconds"].keys() == {"setup", "search", "training", "export"}


@pytest.mark.usefixtures("expensive_trials")
@pytest.mark.parametrize("training_macs", [1.0, 1e15])
def test_first_student_is_smaller_with_more_training_and_keeps_its_ranks(cli, model, monkeypatch, training_macs):
    plans = []
    prune = PruningSchedule.prune_without_training

    def record_plan(schedule, student, plan):
        plans.append((plan, schedule.problem.count_parameters(plan) / schedule.problem.count_parameters({})))
        return prune(schedule, student, plan)

    monkeypatch.setattr(PruningSchedule, "prune_without_training", record_plan)
    monkeypatch.setattr("nnslim.search.drop_prediction.TRAINING_MACS", training_macs)
    result = cli(f"prune model.onnx {DATA} --max-loss 3 --time 3s --json").json
    assert plans[0][1] == pytest.approx(1 if training_macs == 1 else 0.3, abs=0.05)
    assert {dimension.kind for plan, _ in plans for dimension in plan} == {"fc"}
    assert compute_held_out_drop(result["output"]) <= 3.5


@pytest.mark.usefixtures("expensive_trials")
def test_unpruned_int8_model_is_written_if_no_student_passes(cli, model, monkeypatch):
    monkeypatch.setattr(
        "nnslim.search.one_shot.OneShotStrategy._round_constraints", Constraints(tolerance=AccuracyTolerance(-1, 0.5))
    )
    result = cli(f"prune model.onnx {DATA} --max-loss 5 --goal bytes --int8 --time 1s --json").json
    assert {layer["kind"] for layer in result["layers"]} == {"int8"}
    assert result["file_bytes"]["after"] < 0.5 * result["file_bytes"]["before"]


@pytest.mark.usefixtures("expensive_trials")
def test_student_within_int8_noise_needs_no_limit_on_standard_error(cli, model, monkeypatch):
    monkeypatch.setattr("nnslim.search.one_shot.estimate_recovery", lambda *_: 1.2)
    monkeypatch.setattr(MetricDrop, "standard_error", 100.0)
    command = f"prune model.onnx {DATA} --max-loss 5 --confidence 0.5 --goal bytes --int8 --time 2s --json --force"
    kinds = {}
    for fraction in (0, 1e6):
        monkeypatch.setattr("nnslim.search.int8_noise.MAX_DIVERGENCE_FRACTION", fraction)
        kinds[fraction] = {layer["kind"] for layer in cli(command).json["layers"]}
    assert kinds == {0: {"int8"}, 1e6: {"int8", "fc"}}


@pytest.mark.usefixtures("expensive_trials")
def test_options_of_short_trials_take_equally_many_steps_under_changing_load(monkeypatch, fake_clock):
    monkeypatch.setattr(short_trials, "TRIAL_TIME_FRACTION", 0.1)
    monkeypatch.setattr(short_trials, "MAX_PLAN_TIME_FRACTION", 0.6)
    monkeypatch.setattr(short_trials, "DEPTH_SENSITIVITY_FACTOR", 1e4)
    train_briefly, step_counts = short_trials._train_briefly, []

    def record_and_slow_down(schedule, student, **options):
        trained, divergence = train_briefly(schedule, student, **options)
        step_counts.append(trained.stages[-1].step_count)
        monkeypatch.setattr(clocks, "STEP_SECONDS", 1.3 * clocks.STEP_SECONDS)
        return trained, divergence

    monkeypatch.setattr(short_trials, "_train_briefly", record_and_slow_down)
    torch.manual_seed(0)
    samples = torch.randn(600, 6)
    source = export_onnx(Residual().eval(), (samples[:2],), "model.onnx", dynamo=False)
    nnslim.prune(source, data=samples, task="values", max_params="50%", time=25)
    *plan_counts, low_rate_count, high_rate_count = step_counts
    assert len(plan_counts) > 1 and len(set(plan_counts)) == 1
    assert 0 < low_rate_count == high_rate_count < plan_counts[0]


@pytest.mark.parametrize(("untrained_divergence", "expected_factor"), [(0.4, 0.75), (0.1 / 0.81, 0.9), (0.05, 1)])
def test_further_training_is_expected_to_gain_less_than_the_last_round(untrained_divergence, expected_factor):
    trained = Trial(plan={}, parameter_count=1, cost=1, step_count=100, divergence=0.1)
    untrained = replace(trained, step_count=0, divergence=untrained_divergence)
    history = [untrained, replace(untrained, cost=2, divergence=9), trained]
    assert estimate_continued_factor(history, trained) == pytest.approx(expected_factor)


@pytest.mark.usefixtures("expensive_trials")
def test_pruned_model_is_written_if_every_trained_student_fails(cli, model, monkeypatch, fake_clock):
    evaluate_candidate = SearchProblem.evaluate_candidate

    def fail_first_size_and_training(problem, state, candidate, constraints):
        entry = evaluate_candidate(problem, state, candidate, constraints)
        is_feasible = bool(state.history) and not candidate.step_count
        drop = 1 if is_feasible else 12
        return replace(entry, trial=replace(entry.trial, is_feasible=is_feasible, drop_upper_bound=drop))

    monkeypatch.setattr(SearchProblem, "evaluate_candidate", fail_first_size_and_training)
    monkeypatch.setattr(one_shot, "MAX_UNTRAINED_TRIALS", 1)
    result = cli(f"prune model.onnx {DATA} --max-loss 10 --goal bytes --int8 --time 3s --json").json
    assert result["steps"] == 0 and result["params"]["after"] < 0.8 * result["params"]["before"]


def test_student_fails_if_its_drop_is_too_noisy_to_compare_with_the_tolerance():
    """Six predictions are broken and six are fixed, so the drop is 0 with a standard error of 1.7 points."""
    labels = np.arange(200) % 2
    original = np.eye(2)[labels ^ (np.arange(200) < 20)]
    student = np.eye(2)[labels ^ ((np.arange(200) >= 6) & (np.arange(200) < 26))]
    bootstrap = PairedBootstrap(
        ACCURACY, ClassificationTask(classes=["a", "b"]), original, labels, np.arange(200), np.ones(200), labelled=True
    )
    drop = bootstrap.measure_drop(student)
    assert AccuracyTolerance(1, 0.5).compute_drop_upper_bound(drop) == pytest.approx(0)
    tolerance = AccuracyTolerance(1, 0.5, limits_standard_error=True)
    assert tolerance.compute_drop_upper_bound(drop) == pytest.approx(100 * 12**0.5 / 200, rel=0.15)
