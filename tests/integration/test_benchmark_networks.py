"""The three benchmark networks in $NNSLIM_SHARED/suite."""

import shutil

import pytest

import nnslim
from tests.helpers.marks import mark_slow

TASKS = {"mnist": ("npz", "y"), "letter": ("csv", "lettr"), "california": ("csv", "median_house_value")}


@pytest.mark.parametrize("task", ["mnist", mark_slow("letter"), mark_slow("california")])
def test_analyze_prune_and_bench_run(cli, shared, task):
    shutil.copyfile(shared / "suite" / f"{task}.onnx", "model.onnx")
    assert "fc1" in cli("analyze model.onnx").out
    pruned = cli("prune --layer fc1 --pct 0.6").out
    assert "Wrote model.slim.onnx" in pruned
    assert task != "mnist" or ("266,610" in pruned and "107,310" in pruned)
    assert "model.slim.onnx: " in cli("bench --device cpu --repeat 10").out


@pytest.mark.parametrize("task", [mark_slow("mnist"), mark_slow("letter"), "california"])
def test_pruning_80_percent_gives_small_drop(shared, task):
    suffix, target = TASKS[task]
    model, train, test = (shared / "suite" / f"{task}{end}" for end in (".onnx", f"_train.{suffix}", f"_test.{suffix}"))
    cuts = {
        "data.onnx": {"data": train, "val": test, "target": target},
        "no_data.onnx": {},
        "l2.onnx": {"method": "l2", "repair": False},
    }
    for output, options in cuts.items():
        nnslim.prune(model, pct=0.8, output=output, **options)
    state, arch = model.with_suffix(".state.pt"), f"{shared}/suite/networks.py:{task}"
    torch_score = nnslim.prune(state, arch=arch, pct=0.8, data=train, val=test, target=target, output="data.pt").score
    _, with_data, without, plain = nnslim.evaluate(model, *cuts, data=test, target=target).results
    assert abs(torch_score.after - with_data.score) <= 0.002
    assert with_data.loss <= (2.3 if task == "mnist" else 1)
    assert without.loss <= plain.loss / 4
