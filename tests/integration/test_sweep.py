"""The sweep command, its record and its report."""

import csv
import json
import re
from pathlib import Path

import pytest

import nnslim
from nnslim.api import sweep
from tests.helpers.builders import make_labelled_samples, save_csv, save_random_mlp

DATA = {"data": "rows.csv", "target": "label"}


@pytest.fixture(autouse=True)
def model_and_rows(isolated, monkeypatch):
    save_csv("rows.csv", *make_labelled_samples(save_random_mlp(widths=(4, 40, 20, 3))))
    monkeypatch.setattr(sweep, "TIMING_RUNS", 1)


def test_each_point_matches_prune(cli):
    points = cli("sweep model.onnx --data rows.csv --target label --cuts 50%,0.9 --json").json["points"]
    assert [(point["arm"], point["cut"]) for point in points] == [("repair", 0.5), ("repair", 0.9)]
    for point in points:
        pruned = nnslim.prune("model.onnx", pct=point["cut"], **DATA)
        assert (point["params"], point["score"]) == (pruned.params.after, pytest.approx(pruned.score.after))
    rows = list(csv.DictReader(Path("model.sweep/sweep.csv").read_text().splitlines()))
    assert [float(row["score"]) for row in rows] == [point["score"] for point in points]


def test_default_is_one_untrained_curve_in_5_percent_steps():
    points = nnslim.sweep("model.onnx", **DATA).points
    assert [(point.arm, round(100 * point.cut)) for point in points] == [("repair", n) for n in range(5, 100, 5)]


def test_all_arms_are_scored_for_each_seed():
    study = nnslim.sweep("model.onnx", cuts="0.8", arms="tune,a1,a2", epochs=2, retrain_epochs=2, repeat=2, **DATA)
    assert list(study.group_points_by_arm()) == ["tune 1", "tune 2", "A1", "A2 0", "A2 1", "A2 2"]
    raw = nnslim.prune("model.onnx", pct=0.8, method="l2", repair=False, **DATA).score.after
    assert study.group_points_by_arm()["A2 0"][0].scores == [raw, raw]
    (held_out,) = study.group_points_by_arm()["A1"]
    assert held_out.score_min < held_out.score < held_out.score_max


def test_interrupted_sweep_resumes(cli, monkeypatch):
    calls, results = [], sweep._iterate_arm_results

    def interrupt_second_call(*arguments):
        calls.append(arguments)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return results(*arguments)

    monkeypatch.setattr(sweep, "_iterate_arm_results", interrupt_second_call)
    command = "sweep model.onnx --data rows.csv --target label --cuts 0.3,0.6,0.9 --json"
    stopped = cli(command)
    assert stopped.code == 130 and "resumes" in stopped.err
    assert len(cli(command).json["points"]) == 3
    assert len(calls) == 4


def test_changed_data_starts_new_sweep():
    first = nnslim.sweep("model.onnx", cuts="0.5", **DATA)
    save_csv("rows.csv", *make_labelled_samples("model.onnx", seed=1))
    assert nnslim.sweep("model.onnx", cuts="0.5", **DATA).output != first.output
    with pytest.raises(nnslim.UsageError, match="other settings"):
        nnslim.sweep("model.onnx", cuts="0.5", output=first.output, **DATA)


def test_corrupted_record_is_ignored():
    first = nnslim.sweep("model.onnx", cuts="0.5", **DATA)
    record = Path(first.output, "sweep.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"entries": {"0.5 repair 0": "oops"}}))
    assert nnslim.sweep("model.onnx", cuts="0.5", **DATA).points[0].score == first.points[0].score


def test_report_is_self_contained_and_escapes_names():
    Path("model.onnx").rename(name := "<script>$x^$.onnx")
    page = Path(nnslim.sweep(name, cuts="0.5", **DATA).files[-1]).read_text()
    assert "<script>" not in page and "&lt;script&gt;" in page
    assert re.findall(r'(?:src|href)="(.{14})', page) == ["data:image/png"] * 3


@pytest.mark.parametrize(
    ("options", "message"), [("", "needs data"), ("--data rows.csv --target label --arms B7", 'no arm "B7"')]
)
def test_invalid_options_fail_without_output(cli, options, message):
    assert message in cli(f"sweep model.onnx {options}").error
    assert not Path("model.sweep").exists()
