"""`prune --pareto`: the written candidates, their figures, the report and the directory."""

import csv
import itertools
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import nnslim
from nnslim.api.pareto import select_non_dominated
from nnslim.reports.pareto_points import ParetoFront, ParetoPoint
from nnslim.reports.pareto_report import render_report
from tests.helpers.builders import make_labelled_samples, run_model, sample_normal, save_random_mlp
from tests.helpers.clocks import compute_fake_latency
from tests.helpers.results import snapshot_directory
from tests.helpers.timed_runs import DATA, read_weights, save_confident_classifier

QUICK = "prune model.onnx --data rows.csv --target label --method l2 --no-repair"


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr("nnslim.reports.pareto_report.render_png", lambda draw: b"")


def make_point(name="1k", **values):
    return ParetoPoint(name=name, **{"params": 1000, "file_bytes": 4000, "score": 0.9, "loss": 0.0} | values)


def test_timed_candidates_match_onnx_runtime_and_replay(cli, fake_latency, fake_clock, no_plots):
    save_confident_classifier()
    result = cli("prune model.onnx --max-loss 4 --time 12s --pareto front --json", DATA).json
    candidates = result["candidates"]
    assert len(candidates) >= 3 and candidates[0]["params"] == result["params"]["after"]
    x, labels = make_labelled_samples("model.onnx", 2000, seed=2)
    for candidate in candidates:
        path = Path(candidate["output"])
        drop = 100 * np.mean(run_model(path, x).argmax(axis=1) != labels)
        assert candidate["loss"] == pytest.approx(drop, abs=1e-6) and drop <= 4
        assert candidate["file_bytes"] == path.stat().st_size
        assert candidate["params"] == sum(np.prod(tensor.dims) for tensor in onnx.load(path).graph.initializer)
        assert candidate["speedup"] == pytest.approx(compute_fake_latency("model.onnx") / compute_fake_latency(path))
    assert all(a["params"] < b["params"] and a["loss"] > b["loss"] for a, b in itertools.pairwise(candidates))

    rows = list(csv.DictReader(Path("front/pareto.csv").read_text().splitlines()))
    assert [(f"front/{row['output']}", float(row["loss"])) for row in rows] == [
        (Path(candidate["output"]).as_posix(), candidate["loss"]) for candidate in candidates
    ]
    listed_names = {row[column] for row in rows for column in ("output", "recipe")}
    assert {path.name for path in Path("front").iterdir()} == listed_names | {"pareto.csv", "report.html"}
    assert "<td>plain int8</td>" in Path(result["report"]).read_text("utf-8")

    replay = cli("prune model.onnx -o replay.onnx --json", DATA, "--config", Path(candidates[-1]["recipe"])).json
    assert read_weights(replay["output"]) == read_weights(candidates[-1]["output"])
    assert "trained models" in cli("prune model.onnx --max-loss 4 --pareto front", DATA).error


def test_torch_module_gets_candidates_that_load(monkeypatch, no_plots):
    monkeypatch.setattr("nnslim.api.pareto.TIMING_RUNS", 1)
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 1)).eval(), sample_normal(400, 4)
    result = nnslim.prune(model, data=x, task="values", max_loss=5, kind="fc", pareto="front")
    assert result.output is None and len(result.candidates) >= 2
    for candidate in result.candidates:
        assert sum(tensor.numel() for tensor in nnslim.load(candidate.output).parameters()) == candidate.params
    assert "Plain int8 is not shown" in Path(result.report).read_text("utf-8")


def test_unmodified_front_is_replaced_and_modified_front_is_kept(cli, fake_latency, no_plots):
    assert "Compare them in" in cli(QUICK, "--pct 0.25 --pareto front").out
    (candidate,) = cli(QUICK, "--pct 0.5 --pareto front --json").json["candidates"]
    assert list(Path("front").glob("*.onnx")) == [Path(candidate["output"])]
    Path(candidate["recipe"]).write_text("edited")
    assert "already holds other files" in cli(QUICK, "--pct 0.5 --pareto front").error
    assert Path(candidate["recipe"]).read_text() == "edited"


def test_file_that_appears_during_the_run_is_kept(cli, fake_latency, no_plots, monkeypatch):
    def write_other_file(session):
        Path("front").mkdir()
        Path("front/report.html").write_text("other")
        return 0.0

    monkeypatch.setattr("nnslim.api.prune_job.estimate_pareto_seconds", write_other_file)
    report = Path(cli(QUICK, "--pct 0.5 --pareto front --json").json["report"])
    assert report.parent.name == "front.2" and report.exists() and Path("front/report.html").read_text() == "other"


@pytest.mark.parametrize(
    ("options", "fragment"),
    [
        ("--pareto .", "a directory of its own"),
        ("--pareto empty -o empty/slim.onnx", "a directory of its own"),
        ("--pareto notes.txt", "already holds other files"),
        ("--pareto missing/front", "missing or read-only"),
        ("--pareto front", "needs samples"),
    ],
)
def test_unusable_request_writes_nothing(cli, options, fragment):
    save_random_mlp()
    Path("empty").mkdir()
    Path("notes.txt").write_text("notes")
    before = snapshot_directory()
    assert fragment in cli("prune model.onnx --pct 0.5", options).error
    assert snapshot_directory() == before


@given(st.lists(st.tuples(st.integers(1, 6), st.integers(-2, 3)), max_size=12))
def test_selection_keeps_exactly_the_non_dominated_points(pairs):
    front = select_non_dominated([make_point(params=cost, loss=drop) for cost, drop in pairs], "params")
    expected = {a for a in pairs if not any(b != a and b[0] <= a[0] and b[1] <= a[1] for b in pairs)}
    assert [(point.params, point.loss) for point in front] == sorted(expected)


def test_report_is_self_contained_and_keeps_names_as_text():
    original = make_point("original", latency_ms=2.0, recalls={"<b>cat": 0.9, "dog": 0.8})
    candidate = make_point(
        output="=1+1.onnx",
        recipe="=1+1.yaml",
        latency_ms=1.0,
        recalls={"<b>cat": 0.91, "dog": 0.75},
        layer_settings={"<b>fc": (40, 10)},
    )
    front = ParetoFront(
        model="<b>model",
        metric="$<b>^$",
        sample_count=100,
        timing_conditions="batch 1",
        original=original,
        int8=replace(original, name="plain int8", score=0.1, loss=80.0),
        int8_note="",
        candidates=[candidate],
    )
    files = render_report(front)
    page = files["report.html"].decode()
    assert "<b>" not in page and re.findall(r'(?:src|href)="(.{10})', page) == ["data:image"] * 2
    assert page.index("<td>dog") < page.index("&lt;b&gt;cat") and 'class="marked">0.750<small>5.00 worse' in page
    assert "10<small>25% kept" in page
    assert files["pareto.csv"].decode().splitlines()[1].startswith("'=1+1.onnx,'=1+1.yaml,1000,")
