"""Metrics and confidence intervals, against scikit-learn and closed forms."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import scipy.special
from sklearn import metrics

import nnslim
from nnslim.api.session import open_session
from nnslim.config.options import PruneOptions
from nnslim.data.samples import SampleSet
from nnslim.evaluation import early_stopping
from nnslim.evaluation.tolerance import AccuracyTolerance
from nnslim.model import load_model
from tests.helpers.builders import make_labelled_samples, make_random_layers, run_model, save_mlp, save_random_mlp

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def evaluate_last(*models, **setup):
    return nnslim.evaluate(*models, **setup).results[-1]


@pytest.mark.parametrize(
    ("metric", "reference"),
    [
        ("accuracy", lambda y, p: metrics.accuracy_score(y, p.argmax(axis=1))),
        ("log-loss", metrics.log_loss),
        ("auc", lambda y, p: metrics.roc_auc_score(y, p, multi_class="ovr")),
        ("average-precision", metrics.average_precision_score),
    ],
)
def test_classification_metrics_match_scikit_learn(metric, reference):
    x, labels = make_labelled_samples(model := save_random_mlp(seed=7))
    labels[:30] = np.arange(30) % 3
    expected = reference(labels, scipy.special.softmax(run_model(model, x).astype(float), axis=1))
    assert evaluate_last(model, data=(x, labels), metric=metric, force=True).score == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("metric", "reference"), [(None, metrics.r2_score), ("mae", metrics.mean_absolute_error)])
def test_regression_metrics_match_scikit_learn(metric, reference):
    x, _ = make_labelled_samples(model := save_random_mlp(seed=7))
    target = run_model(model, x) + np.random.default_rng(1).normal(0, 0.05, (len(x), 3))
    expected = reference(target, run_model(model, x))
    assert evaluate_last(model, data=(x, target), metric=metric).score == pytest.approx(expected, rel=1e-5)


def test_drop_interval_matches_paired_normal_interval():
    x, labels = make_labelled_samples(model := save_random_mlp(seed=7), 2000)
    pruned = nnslim.prune(model, pct=0.5).output
    lost = 100 * (run_model(pruned, x).argmax(axis=1) != labels)
    low, high = evaluate_last(model, pruned, data=(x, labels), metric="accuracy").loss_interval
    assert (low + high) / 2 == pytest.approx(lost.mean())
    assert (high - low) / 2 == pytest.approx(1.96 * lost.std() / np.sqrt(len(lost)), rel=0.2)


@pytest.mark.parametrize("labelled", [True, False])
def test_losing_rare_class_gives_large_drop(labelled):
    x = np.random.default_rng(0).normal(size=(4000, 2))
    labels = np.arange(4000) % 200 == 0
    x[labels, 0] += 12
    # The unit that detects the rare class has the smaller norm, so L2 ranking removes it.
    model = save_mlp("fraud.onnx", [([[1, 0], [0, 3]], [-5, 0]), ([[0, 0], [3, 0.01]], [0, -4])])
    data = (x, labels) if labelled else x
    pruned = nnslim.prune(model, keep=1, method="l2", repair=False, data=data, val=data)
    assert not run_model(pruned.output, x).argmax(axis=1).any()
    assert pruned.score.metric == ("average-precision" if labelled else "balanced-agreement")
    assert pruned.score.loss > 45
    assert pruned.score.recall == {"0": 1, "1": 0}


def test_validation_samples_do_not_affect_weights():
    model = save_random_mlp()
    data = make_labelled_samples(model)[0]
    for seed in (1, 2):
        nnslim.prune(model, pct=0.5, data=data, val=make_labelled_samples(model, seed=seed)[0], output=f"{seed}.onnx")
    np.testing.assert_array_equal(run_model("1.onnx", data), run_model("2.onnx", data))


def test_required_metric_is_measured_whatever_the_reported_one():
    x, labels = make_labelled_samples(model := save_random_mlp(seed=7))
    labels[:30] = np.arange(30) % 3
    probabilities = scipy.special.softmax(run_model(model, x).astype(float), axis=1)
    result = nnslim.evaluate(model, data=(x, labels), metric="accuracy", require=["auc>=0.5", "log-loss<=0.001"])
    expected = [
        metrics.roc_auc_score(labels, probabilities, multi_class="ovr"),
        metrics.log_loss(labels, probabilities),
    ]
    assert [check.value for check in result.requirements] == pytest.approx(expected, rel=1e-5)
    assert [check.passed for check in result.requirements] == [True, False]


def test_rmse_is_reported_before_and_after(cli):
    x, _ = make_labelled_samples(model := save_random_mlp(widths=(4, 20, 1)))
    target = run_model(model, x) + np.random.default_rng(1).normal(0, 0.05, (len(x), 1))
    np.savez("data.npz", x=x, y=target)
    command = "prune --pct 0.5 --data data.npz --val data.npz -o slim.onnx"
    score = cli(f"{command} --json").json["score"]
    expected = [metrics.root_mean_squared_error(target, run_model(path, x)) for path in (model, "slim.onnx")]
    assert [score["rmse_before"], score["rmse_after"]] == pytest.approx(expected, rel=1e-4)
    assert f"RMSE: {expected[0]:.4g} before" in cli(command).out


@pytest.mark.parametrize("requirement", ["loss<=1", "agreement>=0.99", "score>=0.99"])
def test_requirement_applies_to_every_interpretation(requirement):
    """A common shift of the outputs changes no argmax, and the outputs resemble logits."""
    hidden, (weight, bias) = make_random_layers((4, 20, 3))
    original, shifted = (save_mlp(f"{shift}.onnx", [hidden, (20 * weight, bias - shift)]) for shift in (0, 30))
    x, _ = make_labelled_samples(original)
    result = nnslim.evaluate(original, shifted, data=x, require=requirement)
    assert not result.passed and result.results[1].score == 1
    assert result.results[1].outputs[0].task == "values"
    assert nnslim.evaluate(original, original, data=x, require=requirement).passed


def test_eval_table_has_one_agreement_column(cli):
    np.save("x.npy", make_labelled_samples(save_random_mlp(seed=7))[0])
    header = cli("eval model.onnx model.onnx --data x.npy --task classes").out.strip().splitlines()[0]
    assert header.split().count("agreement") == 1


def test_losing_every_sparse_label_is_a_large_drop():
    original, silent = (save_mlp(f"{bias}.onnx", [(np.eye(6), np.full(6, -bias))]) for bias in (2.5, 30))
    x = np.random.default_rng(0).normal(size=(1000, 6))
    assert evaluate_last(original, silent, data=x, task="labels").loss == pytest.approx(100)


def test_scoring_stops_early_only_for_clear_failure(monkeypatch):
    monkeypatch.setattr(early_stopping, "MIN_EVALUATION_MACS", 0)
    monkeypatch.setattr(SampleSet, "get_default_batch_size", lambda *_: 16)
    x, labels = make_labelled_samples(model := save_random_mlp(seed=7), 2001)
    order = np.argsort(labels)
    options = PruneOptions(val=(x[order], labels[order]), max_loss=1, force=True)
    with open_session(load_model(model, options), options) as session:
        evaluator, original = session.context.evaluator, session.context.model.original

    def evaluate_shifted(shift, detailed):
        def run_shifted(feeds, names):
            return original.run([{"x": feed["x"] + np.float32(shift)} for feed in feeds], names)

        return evaluator.evaluate_model(replace(original, run=run_shifted), AccuracyTolerance(1, 0.9), detailed)

    partial, full = evaluate_shifted(1, detailed=False), evaluate_shifted(1, detailed=True)
    assert partial.score.rows <= len(x) / 4 and partial.drop_upper_bound > 1
    assert partial.score.loss == pytest.approx(full.score.loss, abs=10)
    in_parts, in_one_pass = evaluate_shifted(0.005, detailed=False), evaluate_shifted(0.005, detailed=True)
    assert in_parts.score.rows == len(x)
    assert 0 < in_parts.drop_upper_bound == in_one_pass.drop_upper_bound < 1


def test_model_runs_again_only_if_its_file_changed_or_scoring_stopped_early(monkeypatch):
    monkeypatch.setattr(early_stopping, "MIN_EVALUATION_MACS", 0)
    monkeypatch.setattr(SampleSet, "get_default_batch_size", lambda *_: 16)
    x, labels = make_labelled_samples(model := save_random_mlp(seed=7), 800)
    options = PruneOptions(val=(x, labels), max_loss=1, force=True)
    with open_session(load_model(model, options), options) as session:
        evaluator, original = session.context.evaluator, session.context.model.original

    def evaluate_shifted(shift, file_name, detailed):
        Path(file_name).write_text(str(shift))
        row_counts = []

        def run_shifted(feeds, names):
            row_counts.extend(len(feed["x"]) for feed in feeds)
            return original.run([{"x": feed["x"] + np.float32(shift)} for feed in feeds], names)

        predictor = replace(original, run=run_shifted)
        result = evaluator.evaluate_model(predictor, AccuracyTolerance(1, 0.9), detailed, files=[Path(file_name)])
        return result.divergence, sum(row_counts)

    divergence, row_count = evaluate_shifted(0.005, "trial", detailed=False)
    assert row_count == len(x)
    assert evaluate_shifted(0.005, "final", detailed=True) == (divergence, 0)
    assert evaluate_shifted(1, "trial", detailed=False)[1] < len(x)
    assert evaluate_shifted(1, "final", detailed=True)[1] == len(x)
