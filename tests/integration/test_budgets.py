"""--max-loss, --max-params, --require and recipes, through the CLI."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import yaml

import nnslim
from nnslim.evaluation.tolerance import TRAINING_DATA_TOLERANCE_FACTOR
from tests.helpers.builders import make_labelled_samples, make_random_layers, run_model, save_csv, save_mlp
from tests.helpers.results import get_widths

DATA = "--data train.csv --val test.csv --target label"
PARAMS = 7 * 48 + 49 * 24 + 25 * 3


def save_model(path="model.onnx", drift=0.0):
    """Save a confident classifier that ignores its last two inputs; `drift` perturbs its first layer."""
    layers = make_random_layers((6, 48, 24, 3), seed=4)
    layers[0][0][:] += drift * np.random.default_rng(1).normal(size=(48, 6))
    layers[0][0][:, 4:] = 0
    x = np.random.default_rng(0).normal(size=(500, 6))
    weight, bias = layers[-1]
    layers[-1] = 10 * weight, 10 * (bias - run_model(save_mlp(path, layers), x).mean(axis=0))
    return save_mlp(path, layers)


@pytest.fixture(autouse=True)
def files(isolated):
    model = save_model()
    save_csv("train.csv", *make_labelled_samples(model, 600, seed=1))
    save_csv("test.csv", *make_labelled_samples(model, 500, seed=2))


def compute_accuracy_drop(path):
    x, labels = make_labelled_samples("model.onnx", 500, seed=2)
    return 100 * np.count_nonzero(run_model(path, x).argmax(axis=1) != labels) / len(x)


def count_stored_parameters(path):
    return sum(np.prod(tensor.dims) for tensor in onnx.load(path).graph.initializer if tensor.name.startswith("fc"))


def list_output_files():
    return sorted(path.name for path in Path().iterdir() if "slim" in path.name)


def test_output_meets_max_loss_and_shrinks_with_larger_tolerance(cli):
    sizes = []
    for budget in (2, 10):
        result = cli(f"prune model.onnx {DATA} --max-loss {budget} --json").json
        assert result["score"]["loss"] == pytest.approx(compute_accuracy_drop(result["output"]))
        assert compute_accuracy_drop(result["output"]) <= budget
        assert result["params"]["after"] == count_stored_parameters(result["output"])
        sizes.append(result["params"]["after"])
    assert sizes[1] < sizes[0] < PARAMS


def test_validation_split_from_data_gets_reduced_tolerance(cli):
    score = cli("prune model.onnx --data train.csv --target label --max-loss 10 --json").json["score"]
    assert 0 < score["loss"] <= 10 * TRAINING_DATA_TOLERANCE_FACTOR


def test_max_loss_works_without_labels(cli):
    result = cli("prune model.onnx --data train.csv --val test.csv --drop label --max-loss 5 --json").json
    assert result["score"]["after"] >= 0.95 and result["params"]["after"] < PARAMS / 2


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        ("--max-loss 1", 2, "needs data"),
        (f"{DATA} --max-loss 90", 2, "constant prediction"),
        (f"{DATA} --max-loss -1", 2, "out of range"),
        (f"{DATA} --max-loss nan", 2, "out of range"),
        (f"{DATA} --max-loss 1 --pct 0.5", 2, "only one"),
        (f"{DATA} --max-loss 1 --layer fc1=8 --layer fc2=8", 2, "nothing to choose"),
        (f"{DATA} --max-loss 0 --confidence 0.5 --round-to 16 --method l2 --no-repair", 1, "the nearest, with"),
        ("--max-params 10", 1, "go down to 15 parameters"),
        ("--max-params 99999", 1, "remove nothing"),
        ("--max-params many", 2, "50000 or 20%"),
        ("--max-params 150.5", 2, "50000 or 20%"),
        ("--pct 0.5 --require loss", 2, "not a limit"),
        ("--pct 0.5 --require luck>=1", 2, "cannot require luck"),
        ("--pct 0.5 --require loss<=1", 2, "needs data"),
        (f"{DATA} --pct 0.5 --require r2>=0.5", 2, "does not measure"),
        ("--pct 0.5 --epochs 1", 2, "Pass --data"),
        (f"{DATA} --pct 0.5 --retrain", 2, "--epochs"),
        (f"{DATA} --pct 0.5 --no-distill", 2, "--no-distill is for training"),
        (f"{DATA} --pct 0.5 --lr 0.1", 2, "Add --epochs"),
    ],
)
def test_invalid_budget_options_fail_without_output(cli, flags, code, message):
    run = cli(f"prune model.onnx {flags}")
    assert message in run.error and run.code == code
    assert not list_output_files()


@pytest.mark.parametrize(
    ("size", "max_params"), [("1,000", 1000), ("4e2", 400), ("20%", PARAMS // 5), ("0.2", PARAMS // 5)]
)
def test_max_params_is_approached_but_not_exceeded(cli, size, max_params):
    assert (
        0.85 * max_params
        < count_stored_parameters(cli(f"prune model.onnx {DATA} --max-params {size} --json").json["output"])
        <= max_params
    )


def test_max_params_works_without_data(cli):
    result = cli("prune model.onnx --max-params 400 --json").json
    assert result["score"] is None and count_stored_parameters(result["output"]) <= 400


def test_search_keeps_fixed_widths_and_rounds_others(cli):
    search_run = get_widths(cli(f"prune model.onnx {DATA} --max-params 600 --layer fc2=8 --round-to 8 --json"))
    assert search_run == {"fc1": 32, "fc2": 8}


def test_unused_inputs_are_removed_and_listed(cli):
    result = cli(f"prune model.onnx {DATA} --max-loss 3 --inputs --json").json
    assert result["removed_inputs"] == ["f4", "f5"]
    assert compute_accuracy_drop(result["output"]) <= 3
    assert "(still pass them): f4, f5." in cli(f"prune model.onnx {DATA} --layer inputs=4").out


def test_failed_requirement_prints_result_and_writes_nothing(cli):
    call = f"prune model.onnx {DATA} --keep 2 --require loss<=1 --require params<=100"
    run = cli(call, "--json")
    assert run.code == 3 and run.json["output"] is None
    assert [check["passed"] for check in run.json["requirements"]] == [False, True]
    text = cli(call).out
    assert "Missed loss<=1" in text and "Met params<=100" in text and "Nothing was written" in text
    assert not list_output_files()


@pytest.mark.parametrize(
    ("command", "met", "missed"),
    [(f"eval {DATA}", "loss<=80", "recall>=0.99"), ("bench --repeat 2", "latency<=1e5", "speedup>=1e5")],
)
def test_eval_and_bench_exit_3_on_failed_requirement(cli, command, met, missed):
    cli(f"prune model.onnx {DATA} --keep 2")
    assert cli(command, "--require", met).code == 0
    run = cli(command, "--require", met, "--require", missed, "--json")
    assert run.code == 3 and not run.json["passed"] and len(run.json["results"]) == 2


@pytest.mark.parametrize("limit", ["recall>=0.95", "max-error<=1.5"])
def test_search_satisfies_requirements(cli, limit):
    call = f"prune model.onnx {DATA} --max-loss 20 --json"
    unconstrained, constrained = cli(call).json, cli(call, "--require", limit).json
    assert constrained["passed"] and constrained["params"]["after"] > unconstrained["params"]["after"]


def test_search_exits_3_on_infeasible_requirement(cli):
    run = cli(f"prune model.onnx {DATA} --max-loss 20 --require recall>1 --json")
    assert run.code == 3 and not run.json["passed"] and not list_output_files()


@pytest.fixture
def search_run(cli):
    return cli(f"prune model.onnx {DATA} --max-loss 8 --inputs --json")


def test_recipe_replays_to_same_model(cli, search_run):
    recipe = yaml.safe_load(Path(search_run.json["recipe"]).read_text())
    assert recipe["layer"] == get_widths(search_run) and recipe["require"] == ["loss<=8"]
    assert recipe["features"] == [f"f{index}" for index in range(6)] and recipe["target"] == ["label"]
    repeated = cli("prune model.onnx --data train.csv --val test.csv --config model.slim.yaml -o again.onnx --json")
    assert repeated.json["score"] == search_run.json["score"] and get_widths(repeated) == get_widths(search_run)


def test_recipe_selects_columns_by_name_for_new_model_and_data(cli, search_run):
    x, labels = make_labelled_samples(save_model("newer.onnx", drift=0.02), 800, seed=5)
    table = np.column_stack([labels, np.arange(len(x)), x[:, ::-1]])
    np.savetxt("newer.csv", table, "%g", ",", header="label,id,f5,f4,f3,f2,f1,f0", comments="")
    run = cli("prune newer.onnx --data newer.csv --config model.slim.yaml --require loss<=20 --json")
    assert run.code == 0 and get_widths(run) == get_widths(search_run)
    np.savetxt("newer.csv", table, "%g", ",", header="label,id,f5,f4,f3,f2,f1,renamed", comments="")
    assert "f0" in cli("prune newer.onnx --data newer.csv --config model.slim.yaml").error


def test_recipe_requirement_applies_unless_flag_overrides(cli, search_run):
    def replay(flags):
        run = cli(f"prune model.onnx {DATA} --config model.slim.yaml -o again.onnx --json {flags}")
        return run.code, [check["requirement"] for check in run.json["requirements"]]

    assert replay("--keep 1") == (3, ["loss<=8"])
    assert replay("--require params<=9999") == (0, ["loss<=8", "params<=9999"])
    assert replay("--require loss<=9") == (0, ["loss<=9"])
    assert replay("--max-loss 20") == (0, [])


def test_recipe_stores_method_and_training_options(cli):
    first = cli(f"prune model.onnx {DATA} --max-params 30% --method trimmed --epochs 2 --lam 0.01 --json")
    repeated = cli(f"prune model.onnx {DATA} --config", first.json["recipe"], "-o again.onnx --json")
    recipe = yaml.safe_load(Path(first.json["recipe"]).read_text())
    assert (recipe["method"], recipe["epochs"], recipe["lam"]) == ("trimmed", 2, 0.01)
    assert get_widths(repeated) == get_widths(first) and repeated.json["epoch"] is not None


def test_recipe_stores_speedup_requirement_and_batch(cli, monkeypatch):
    from nnslim.benchmark import comparison as bench
    from nnslim.benchmark.protocol import Timings

    def compare_by_size(sources, *arguments):
        sizes = [float(count_stored_parameters(source.files[0])) for source in sources]
        monkeypatch.setattr(
            bench,
            "measure_timings",
            lambda loads, repeat: [load_and_time(*pair) for pair in zip(loads, sizes, strict=True)],
        )
        return compare(sources, *arguments)

    def load_and_time(load, size):
        load()
        return Timings([size] * 3, [np.array([size])])

    compare = bench.compare_latencies
    monkeypatch.setattr(bench, "compare_latencies", compare_by_size)
    first = cli(f"prune model.onnx {DATA} --speedup 2 --batch 64 --threads 1 --json")
    repeated = cli(f"prune model.onnx {DATA} --config", first.json["recipe"], "-o again.onnx --json")
    assert get_widths(repeated) == get_widths(first) and repeated.json["params"]["after"] <= PARAMS / 2
    assert [check["requirement"] for check in repeated.json["requirements"]] == ["speedup>=2"]
    assert repeated.json["latency"][1]["batch"] == 64


def test_interrupted_search_writes_best_plan(cli, monkeypatch):
    def interrupt_after_result(text):
        statuses.append(text)
        raise KeyboardInterrupt

    statuses = []
    monkeypatch.setattr("nnslim.api.prune_job.report_status", interrupt_after_result)
    run = cli(f"prune model.onnx {DATA} --max-loss 10 --inputs --json")
    assert run.code == 130 and "the best model so far was written" in run.err
    assert f"best: {nnslim.analyze(run.json['output']).params:,} parameters" in statuses[0]
    assert run.json["score"]["loss"] <= 10
