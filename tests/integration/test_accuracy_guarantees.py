"""--max-loss holds for every output and on unseen samples."""

import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from sklearn.metrics import r2_score
from torch import nn

import nnslim
from tests.helpers.builders import (
    make_labelled_samples,
    make_random_layers,
    run_model,
    sample_normal,
    save_mlp,
    save_random_mlp,
)
from tests.helpers.modules import build_mlp

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")


class Wired(nn.Module):
    def __init__(self, wire, **parts):
        super().__init__()
        self.wire, self.parts = wire, nn.ModuleDict(parts)

    def forward(self, x):
        return self.wire(self.parts, x)


def export_with_outputs(model, x, names):
    options = {"input_names": ["x"], "output_names": names, "dynamic_axes": {"x": {0: "rows"}}, "dynamo": False}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model.eval(), (torch.tensor(x[:2]),), "model.onnx", **options)
    return "model.onnx"


def run_all_outputs(path, x):
    return onnxruntime.InferenceSession(str(path)).run(None, {"x": x})


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def two_heads():
    model = Wired(
        lambda p, x: (30 * p["choice"](x), p["amount"](x)), choice=build_mlp(5, 64, 2), amount=build_mlp(5, 64, 1)
    )
    path, x = export_with_outputs(model, sample_normal(2, 5), ["logits", "price"]), sample_normal(4000, 5)
    return path, (x, run_all_outputs(path, x)[0].argmax(axis=1))


def compute_min_r2(path, result, index, held_out):
    return r2_score(
        run_all_outputs(path, held_out)[index],
        run_all_outputs(result.output, held_out)[index],
        multioutput="raw_values",
    ).min()


def test_unlabelled_output_is_bounded_unless_ignored(two_heads):
    (path, data), held_out = two_heads, sample_normal(5000, 5, seed=1)
    result = nnslim.prune(path, data=data, max_loss=2)
    assert [output.name for output in result.outputs] == ["logits", "price"] and compute_min_r2(
        path, result, 1, held_out
    ) > 0.975
    loose = nnslim.prune(path, data=data, max_loss=2, ignore_output="price")
    assert [output.name for output in loose.outputs] == ["logits"] and loose.params.after < result.params.after


def test_requirement_applies_to_worst_output(two_heads):
    path, data = two_heads
    damaged = nnslim.prune(path, data=data, layer={"parts.amount.0": 1}).output
    assert not nnslim.evaluate(path, damaged, data=data, require="loss<=1").passed


def test_labels_are_assigned_to_matching_output(two_heads):
    path, (x, _) = two_heads
    assert nnslim.prune(path, data=(x, run_all_outputs(path, x)[1]), pct=0.3).outputs[0].name == "price"


def test_constant_output_is_skipped_and_argmax_output_is_bounded():
    def forward_fn(parts, x):
        return torch.tensor([3.0]), (parts["value"](x)), parts["policy"](x).argmax(1)

    model = Wired(forward_fn, value=build_mlp(4, 32, 1), policy=build_mlp(4, 64, 3))
    path, held_out = (
        export_with_outputs(model, sample_normal(2, 4), ["version", "value", "action"]),
        sample_normal(5000, 4, seed=1),
    )
    result = nnslim.prune(path, data=sample_normal(6000, 4), max_loss=3)
    assert {output.name for output in result.outputs} == {"value", "action"}
    assert np.mean(run_all_outputs(path, held_out)[2] == run_all_outputs(result.output, held_out)[2]) > 0.96


def test_tolerance_applies_to_each_output_column():
    model = Wired(
        lambda p, x: torch.cat([p["easy"](x), p["hard"](3 * x)], 1), easy=nn.Linear(5, 9), hard=build_mlp(5, 96, 1)
    )
    path, x = export_with_outputs(model, sample_normal(2, 5), ["y"]), sample_normal(4000, 5)
    result = nnslim.prune(path, data=(x, run_all_outputs(path, x)[0]), max_loss=2)
    assert compute_min_r2(path, result, 0, sample_normal(5000, 5, seed=1)) > 0.975


def test_tolerance_covers_every_token_position():
    model = Wired(lambda p, x: 20 * p["tags"](p["words"](x)), words=nn.Embedding(300, 8), tags=build_mlp(8, 64, 5))
    x, held_out = np.random.default_rng(0).integers(300, size=(2, 600, 12))
    path = export_with_outputs(model, x, ["logits"])
    result = nnslim.prune(path, data=x, max_loss=3)
    assert (
        np.mean(run_all_outputs(path, held_out)[0].argmax(-1) == run_all_outputs(result.output, held_out)[0].argmax(-1))
        > 0.96
    )


def test_drop_is_detected_for_always_negative_logit():
    model = Wired(lambda p, x: p["score"](3 * x) - 12, score=build_mlp(8, 64, 1))
    path = export_with_outputs(model, sample_normal(2, 8), ["logits"])
    assert not nnslim.prune(path, data=sample_normal(1000, 8), keep=1, require="loss<=1").passed


def test_ensemble_is_scored_as_regression():
    model = Wired(lambda p, x: p["mean"](x) + 0.01 * p["spread"](x), mean=build_mlp(5, 32, 1), spread=nn.Linear(5, 8))
    path, x = export_with_outputs(model, sample_normal(2, 5), ["y"]), sample_normal(1000, 5)
    result = nnslim.prune(path, data=(x, run_all_outputs(path, x)[0].mean(axis=1)), pct=0.5, metric="r2")
    assert result.outputs[0].task == "values" and result.score.before > 0.9


def test_probabilities_are_bounded_unless_metric_is_given():
    """One class dominates, so accuracy is insensitive to errors in the predicted probability."""
    layers = make_random_layers((24, 96, 2))
    x, held_out = sample_normal(8000, 24), sample_normal(20_000, 24, seed=1)
    margin = np.diff(run_model(save_mlp("model.onnx", layers), x)).ravel()
    layers[1] = layers[1][0] / margin.std(), (layers[1][1] - [0, margin.mean()]) / margin.std() - [0, 1.3]
    path = save_mlp("model.onnx", layers)

    def predict_probability(model, samples):
        return 1 / (1 + np.exp(-np.diff(run_model(model, samples)).ravel()))

    data = x, (np.random.default_rng(2).random(len(x)) < predict_probability(path, x)).astype(int)

    def compute_probability_error(**options):
        result = nnslim.prune(path, data=data, max_loss=0.5, confidence=0.5, output="slim.onnx", **options)
        return (
            np.square(predict_probability(result.output, held_out) - predict_probability(path, held_out)).mean()
            / data[1].var()
        )

    assert compute_probability_error(force=True) < 0.012 < compute_probability_error(metric="accuracy", force=True)


def test_logit_mean_is_preserved():
    layers = make_random_layers((6, 96, 4))
    path = save_mlp("model.onnx", [layers[0], (10 * layers[1][0] + 3 * sample_normal(96), layers[1][1])])
    result, held_out = (
        nnslim.prune(path, data=make_labelled_samples(path, 3000), max_loss=5),
        sample_normal(2000, 6, seed=1),
    )
    assert r2_score(run_model(path, held_out).mean(axis=1), run_model(result.output, held_out).mean(axis=1)) > 0.8


@pytest.mark.parametrize("jitter", [0, 1e-3])
def test_duplicate_samples_do_not_tighten_bound(jitter):
    path = save_random_mlp(widths=(30, 256, 1))
    x = np.tile(sample_normal(150, 30), (8, 1)) + jitter * sample_normal(1200, 30, seed=2)
    result, held_out = nnslim.prune(path, data=x, task="values", max_loss=10), sample_normal(5000, 30, seed=1)
    assert r2_score(run_model(path, held_out), run_model(result.output, held_out)) > 0.88


def test_too_few_rare_class_samples_raise_with_required_count():
    layers = make_random_layers((6, 48, 2))
    x = sample_normal(1000, 6)
    margin = np.diff(run_model(save_mlp("model.onnx", layers), x)).ravel()
    layers[1] = 30 * layers[1][0], 30 * (layers[1][1] - [0, np.quantile(margin, 0.99)])
    path = save_mlp("model.onnx", layers)
    data = x, run_model(path, x).argmax(axis=1)
    with pytest.raises(nnslim.NnslimError, match=r"about [\d,]+ such samples would"):
        nnslim.prune(path, data=data, max_loss=1)
    low, high = nnslim.prune(path, data=data, pct=0.05).score.loss_interval
    assert -100 <= low < high <= 100


def test_samples_covering_few_classes_raise():
    layers = make_random_layers((6, 64, 20))
    path = save_mlp("model.onnx", [layers[0], (20 * layers[1][0], layers[1][1])])
    with pytest.raises(nnslim.NnslimError, match="of the 20 classes"):
        nnslim.prune(path, data=1 + 0.15 * sample_normal(3000, 6), task="classes", max_loss=1)


def test_search_targets_required_size():
    path = save_random_mlp(widths=(6, 64, 3))
    result = nnslim.prune(path, data=sample_normal(1000, 6), max_params="90%", require="params<=200")
    assert result.passed and 150 < result.params.after <= 200


@pytest.mark.parametrize("labelled", [True, False])
def test_mse_is_bounded_where_r2_is_near_one(labelled):
    """The output is the input plus a small error. Without labels, it is recognized as a reconstruction."""
    weight, projection = sample_normal(48, 4), sample_normal(4, 48, seed=1)
    identity = np.vstack([np.eye(4), -np.eye(4)])
    readout = np.linalg.lstsq(np.maximum(sample_normal(2000, 4) @ weight.T, 0), sample_normal(2000, 4), rcond=None)[0]
    layers = [
        (np.vstack([weight, identity]), np.zeros(56)),
        (np.hstack([readout.T + 1e-3 * projection, 0 * identity.T]), np.zeros(4)),
    ]
    path, x, held_out = save_mlp("model.onnx", layers), sample_normal(3000, 4, seed=2), sample_normal(5000, 4, seed=3)

    def compute_mse_ratios(**options):
        output = nnslim.prune(path, data=(x, x) if labelled else x, max_loss=1, task="values", **options).output
        before, after = (np.square(run_model(model, held_out) - held_out).mean(axis=0) for model in (path, output))
        return after / before

    assert compute_mse_ratios().max() < 1.12 < compute_mse_ratios(metric="r2").max()


def test_unlabelled_forecaster_keeps_its_lead_over_the_last_value():
    """The output is the last input plus a small nonlinear correction, which R² alone would let pruning remove."""
    last = np.eye(8)[-1]
    layers = [
        (np.vstack([sample_normal(30, 8), last, -last]), np.zeros(32)),
        (np.hstack([0.005 * sample_normal(1, 30, seed=1), [[1, -1]]]), np.zeros(1)),
    ]
    path, held_out = save_mlp("model.onnx", layers), sample_normal(5000, 8, seed=3)
    expected = run_model(path, held_out)

    def compute_lost_fraction(**options):
        output = nnslim.prune(path, data=sample_normal(3000, 8, seed=2), max_loss=1, task="values", **options).output
        return np.square(run_model(output, held_out) - expected).mean() / (expected - held_out[:, -1:]).var()

    assert compute_lost_fraction() < 0.11 and compute_lost_fraction(metric="r2") > 0.5


def test_slowly_drifting_series_raises():
    x = np.cumsum(sample_normal(2000, 6), axis=0) / 40
    with pytest.raises(nnslim.NnslimError, match="Consecutive samples are correlated"):
        nnslim.prune(save_random_mlp(widths=(6, 32, 1)), data=x, max_loss=1, task="values")
    assert nnslim.prune("model.onnx", data=x, max_loss=1, task="values", confidence=0.5).passed


@pytest.mark.parametrize("is_ever_set", [True, False])
def test_rare_flag_survives_input_pruning(is_ever_set):
    """The class is the sign of column 0, inverted where column 1 is set. Columns 2 and 3 are noise."""
    hidden = [[1, -9, 0, 0], [-1, -9, 0, 0], [1, 9, 0, 0], [-1, 9, 0, 0]], [0, 0, -9, -9]
    path = save_mlp("model.onnx", [hidden, ([[0, 9, 9, 0], [9, 0, 0, 9]], [0, 0])])
    x, flagged = sample_normal(6000, 4), sample_normal(500, 4, seed=1)
    x[:, 1], flagged[:, 1] = is_ever_set * (np.arange(len(x)) % 499 == 0), 1
    result = nnslim.prune(path, data=(x, run_model(path, x).argmax(axis=1)), max_loss=2, inputs=True)
    assert result.removed_inputs == ["2", "3"]
    assert np.mean(run_model(path, flagged).argmax(axis=1) == run_model(result.output, flagged).argmax(axis=1)) > 0.85


class Branching(nn.Module):
    def __init__(self, trunk, tail):
        super().__init__()
        self.trunk, self.first, self.second, self.tail = trunk, build_mlp(4, 32, 2), build_mlp(4, 32, 2), tail

    def forward(self, x):
        hidden = self.trunk(x)
        hidden = self.first(hidden) if x.max() < 20 else self.second(hidden)
        return self.tail(hidden)


@pytest.mark.parametrize("exported", [True, False])
def test_unselected_branch_and_its_trunk_stay_unchanged(exported):
    model, x = Branching(build_mlp(4, 32, 4), nn.Identity()).eval(), sample_normal(1000, 4)
    source = export_with_outputs(torch.jit.script(model), x, ["y"]) if exported else model
    result = nnslim.prune(source, data=x, max_loss=5, task="values")
    assert [layer.name for layer in result.layers] == ["first.0"]
    actual = run_model(result.output, 50 * x) if exported else result.module(torch.tensor(50 * x)).detach()
    np.testing.assert_allclose(actual, model(torch.tensor(50 * x)).detach(), atol=1e-4)


def test_unselected_branch_with_shared_tail_raises():
    x = sample_normal(1000, 4)
    path = export_with_outputs(torch.jit.script(Branching(nn.Identity(), build_mlp(2, 16, 2))), x, ["y"])
    with pytest.raises(nnslim.NnslimError, match=r"second\.0 runs only in the else branch.*shares tail\.0"):
        nnslim.prune(path, data=x, max_loss=5, task="values")
    forced = nnslim.prune(path, data=x, max_loss=5, task="values", force=True)
    assert {layer.name for layer in forced.layers} <= {"first.0", "tail.0"}


@pytest.mark.parametrize("names", [("state", "next_state"), ("input_2", "Identity_1")])
def test_streaming_model_is_scored_with_its_state_fed_back(names):
    """A bias that is negligible in one call accumulates in the state. An unnamed state is found from the recording."""

    class Filter(nn.Linear):
        def forward(self, x, state):
            state = 0.99 * state + 0.1 * super().forward(x)
            return state.sum(1, keepdim=True), state

    model, frames, states = Filter(3, 4, bias=True), torch.randn(600, 1, 3), [torch.zeros(1, 4)]
    for path, bias in (("biased.onnx", 0.05), ("model.onnx", 0.0)):
        nn.init.constant_(model.bias, bias)
        options = {"input_names": ["x", names[0]], "output_names": ["y", names[1]], "dynamo": False}
        with warnings.catch_warnings(action="ignore"):
            axes = {"x": {0: "batch"}, names[0]: {0: "batch"}}
            torch.onnx.export(model, (frames[0], states[0]), path, dynamic_axes=axes, **options)
    for frame in frames[:-1]:
        states.append(model(frame, states[-1])[1].detach())
    data = {"x": frames[:, 0], names[0]: torch.cat(states)}
    result = nnslim.evaluate("model.onnx", "biased.onnx", data=data, task="values", require="loss<=1")
    drops = {output.name: output.loss for output in result.results[1].outputs}
    assert drops["y"] < 1 < drops["y with its state fed back"] and not result.passed
    assert nnslim.evaluate("model.onnx", "model.onnx", data=data, require="loss<=0").passed
    onnx.utils.extract_model("model.onnx", "stateless.onnx", ["x", names[0]], ["y"])
    with pytest.raises(nnslim.NnslimError, match="--ignore-output"):
        nnslim.evaluate("model.onnx", "stateless.onnx", data=data)
    assert nnslim.evaluate("model.onnx", "stateless.onnx", data=data, ignore_output=names[1], require="loss<=0").passed
