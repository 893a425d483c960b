"""Fine-tuning and retraining of ONNX and PyTorch models."""

import copy
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import numpy_helper
from torch import nn

import nnslim
from nnslim.training.student import Student
from tests.helpers.builders import make_labelled_samples, run_model, save_csv, save_random_mlp


class LogSigmoid(nn.Module):
    """nn.LogSigmoid exports as Log(Sigmoid), which overflows."""

    def forward(self, x):
        return -nn.functional.softplus(-x)


X = np.random.default_rng(0).normal(size=(500, 5)).astype(np.float32)
SLICING_OPTIONS = {"keep": 8, "method": "l2", "repair": False}  # leaves a metric drop for training to recover
TRAINING = {"epochs": 8, "lr": 0.15}
ENDINGS = {"logits": nn.Identity(), "softmax": nn.Softmax(1), "log-softmax": nn.LogSoftmax(1), "sigmoid": nn.Sigmoid()}
ENDINGS["log-sigmoid"] = LogSigmoid()
TASKS = {
    "classes": (3, lambda logits: logits.argmax(axis=1)),
    "binary": (1, lambda logits: (logits[:, 0] > 0).astype(int)),
    "labels": (3, lambda logits: (logits > 0).astype(int)),
    "values": (2, lambda logits: logits),
}
FORMATS = ["onnx", "torch"]


def build_labelled_model(task="classes", ending="logits", between=(), seed=0):
    """Return a confident model for `task`, and the labels that it predicts for X."""
    torch.manual_seed(seed)
    width, label = TASKS[task]
    model = nn.Sequential(nn.Linear(5, 32), *between, nn.ReLU(), last := nn.Linear(32, width)).eval()
    with torch.no_grad():
        logits = model(torch.from_numpy(X))
        gain = 5 / logits.std(0)
        last.weight *= gain[:, None]
        last.bias.sub_(logits.mean(0)).mul_(gain)
        labels = label(model(torch.from_numpy(X)).numpy())
    return model.append(ENDINGS[ending]).eval(), labels


def to_format(model, model_format, batch=True):
    if model_format == "torch":
        return model
    axes = {"x": {0: "batch"}} if batch else None
    with warnings.catch_warnings(action="ignore"):
        example = (torch.from_numpy(X[:1]),)
        torch.onnx.export(model, example, "model.onnx", input_names=["x"], dynamic_axes=axes, dynamo=False)
    return "model.onnx"


def get_weights(result):
    if result.module is not None:
        return {name: tensor.numpy() for name, tensor in result.module.state_dict().items()}
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in onnx.load(result.output).graph.initializer}


def is_same_state(one, other):
    return one.keys() == other.keys() and all(np.array_equal(one[name], other[name]) for name in one)


@pytest.mark.parametrize(("model_format", "labelled"), [("onnx", True), ("onnx", False), ("torch", True)])
@pytest.mark.parametrize(
    ("task", "ending"),
    [
        ("classes", "logits"),
        ("classes", "softmax"),
        ("classes", "log-softmax"),
        ("binary", "logits"),
        ("binary", "sigmoid"),
        ("labels", "logits"),
        ("labels", "sigmoid"),
        ("labels", "log-sigmoid"),
        ("values", "logits"),
    ],
)
def test_training_halves_metric_drop(task, ending, model_format, labelled):
    model, labels = build_labelled_model(task, ending)
    source, data = to_format(model, model_format), (X, labels) if labelled else X
    untrained, trained = (
        nnslim.prune(source, data=data, **SLICING_OPTIONS, **extra_options) for extra_options in ({}, TRAINING)
    )
    assert trained.epoch > 0 and trained.score.loss < untrained.score.loss / 2


class OneRow(nn.Module):
    def forward(self, x):
        return x.reshape(1, -1)


def make_batch_norm():
    layer = nn.BatchNorm1d(32)
    layer.running_mean.uniform_(-0.3, 0.3)
    layer.running_var.uniform_(0.01, 0.02)
    return layer


@pytest.mark.parametrize("between", [(), (OneRow(),)], ids=["declared", "built in"])
def test_fixed_batch_of_one_trains_and_stays_fixed(between):
    model, labels = build_labelled_model()
    model = nn.Sequential(*between, *model).eval()
    result = nnslim.prune(to_format(model, "onnx", batch=False), data=(X, labels), **SLICING_OPTIONS, **TRAINING)
    assert result.epoch > 0 and result.score.after > 0.85
    assert onnx.load(result.output).graph.input[0].type.tensor_type.shape.dim[0].dim_value == 1


@pytest.mark.parametrize("model_format", FORMATS)
def test_fine_tuning_keeps_batch_norm_statistics(model_format):
    model, labels = build_labelled_model(between=(nn.Tanh(), make_batch_norm(), nn.Dropout(0.5)))
    untrained = get_weights(nnslim.prune(to_format(model, model_format), data=(X, labels), **SLICING_OPTIONS))
    result = nnslim.prune(to_format(model, model_format), data=(X, labels), **SLICING_OPTIONS, **TRAINING)
    changed = {name for name, value in get_weights(result).items() if not np.array_equal(value, untrained[name])}
    assert changed == {f"{layer}.{part}" for layer in (0, 2, 5) for part in ("weight", "bias")}


@pytest.mark.parametrize("model_format", [*FORMATS, "one sample"])
def test_retraining_reestimates_batch_norm_statistics(model_format):
    model, labels = build_labelled_model(between=(nn.Tanh(), make_batch_norm()))
    model.insert(0, OneRow() if model_format == "one sample" else nn.Identity())
    source = to_format(model, model_format, batch=model_format != "one sample")
    result = nnslim.prune(source, data=(X, labels), keep=8, retrain=True, **TRAINING)
    actual = get_weights(result)
    hidden = np.tanh(X @ actual["1.weight"].T + actual["1.bias"])
    assert np.median(actual["3.running_var"] / hidden.var(axis=0)) == pytest.approx(1, abs=0.5)
    assert result.score.after > 0.6  # chance level is 1/3


@pytest.mark.parametrize("model_format", FORMATS)
def test_retrained_weights_are_independent_of_original(model_format):
    """The learning rate is too small to learn, so inherited weights would be selected if they were candidates."""
    actual = []
    for seed in (0, 1):
        model, labels = build_labelled_model(
            between=(nn.LayerNorm(32, bias=False), nn.PReLU(32), nn.Linear(32, 32)), seed=seed
        )
        for layer in model[1:3]:
            layer.weight.data *= 1.01 + seed / 100
        result = nnslim.prune(
            to_format(model, model_format), data=(X, labels), layer="3=30", retrain=True, epochs=1, lr=1e-9, force=True
        )
        assert result.epoch == 1 and result.score.loss > 20
        actual.append(get_weights(result))
    assert all(np.allclose(actual[0][name], actual[1][name], atol=1e-6) for name in actual[0])


class TwoHeads(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.trunk, self.head, self.value = model[:2], model[2], nn.Linear(32, 1)

    def forward(self, x):
        hidden = self.trunk(x)
        return self.head(hidden), self.value(hidden)


@pytest.mark.parametrize("model_format", FORMATS)
def test_unlabelled_output_is_distilled(model_format):
    model, labels = build_labelled_model()
    source, options = to_format(TwoHeads(model).eval(), model_format), {"data": (X, labels), **SLICING_OPTIONS}
    untrained, trained = (nnslim.prune(source, **options, **extra_options).outputs for extra_options in ({}, TRAINING))
    assert [after.loss < before.loss / 2 for before, after in zip(untrained, trained, strict=True)] == [True, True]
    with pytest.raises(nnslim.NnslimError, match="nothing would teach"):
        nnslim.prune(source, distill=False, epochs=1, **options)


def test_batch_too_small_for_batch_norm_raises():
    model, labels = build_labelled_model(between=(nn.Tanh(), make_batch_norm()))
    with pytest.raises(nnslim.NnslimError, match="--batch-size"):
        nnslim.prune(model, data=(X[:60], labels[:60]), keep=8, retrain=True, epochs=1, batch_size=1)


def test_frozen_parameters_and_input_module_are_unchanged():
    model, labels = build_labelled_model()
    model[0].requires_grad_(False)
    before = copy.deepcopy(model.state_dict())
    untrained = get_weights(nnslim.prune(model, data=(X, labels), **SLICING_OPTIONS))
    trained = get_weights(nnslim.prune(model, data=(X, labels), **SLICING_OPTIONS, **TRAINING))
    assert np.array_equal(trained["0.weight"], untrained["0.weight"])
    assert not np.array_equal(trained["2.weight"], untrained["2.weight"])
    assert is_same_state(model.state_dict(), before)
    with pytest.raises(nnslim.NnslimError, match="frozen"):
        nnslim.prune(model.requires_grad_(False), data=(X, labels), **SLICING_OPTIONS, **TRAINING)


@pytest.mark.parametrize("model_format", FORMATS)
@pytest.mark.parametrize("retrain", [False, True])
def test_same_seed_gives_same_weights(model_format, retrain):
    model, labels = build_labelled_model(between=(nn.Dropout(0.2),))
    source, options = (
        to_format(model, model_format),
        {"data": (X, labels), "val": (X, labels), "epochs": 1, "retrain": retrain},
    )
    first, repeated, other = (
        get_weights(nnslim.prune(source, seed=seed, **SLICING_OPTIONS, **options)) for seed in (1, 1, 2)
    )
    assert is_same_state(first, repeated) and not is_same_state(first, other)


def test_training_that_increases_drop_is_discarded():
    model, labels = build_labelled_model()
    source, options = to_format(model, "onnx"), {"data": (X, labels), "keep": 24}
    untrained = get_weights(nnslim.prune(source, **options))
    result = nnslim.prune(source, epochs=1, lr=50, **options)
    assert result.epoch == 0 and is_same_state(get_weights(result), untrained)


def test_validation_samples_do_not_affect_weights():
    model, labels = build_labelled_model()
    source, options = (
        to_format(model, "onnx"),
        {"data": (X[:300], labels[:300]), "epochs": 1, "lr": 0.03, **SLICING_OPTIONS},
    )
    one, other = (nnslim.prune(source, val=(X[index:][:100], labels[index:][:100]), **options) for index in (300, 400))
    assert one.epoch == 1 and one.output != other.output and is_same_state(get_weights(one), get_weights(other))


def test_search_with_training_finds_smaller_model():
    model, labels = build_labelled_model()
    options = {
        "data": (X, labels),
        "val": (X[:300], labels[:300]),
        "max_loss": 5,
        "metric": "accuracy",
        "confidence": 0.5,
    }
    untrained, trained = (
        nnslim.prune(to_format(model, "onnx"), **options, **extra_options) for extra_options in ({}, {"epochs": 20})
    )
    assert round(trained.score.loss, 6) <= 5 and trained.params.after < untrained.params.after


@pytest.fixture
def call():
    save_csv("rows.csv", *make_labelled_samples(save_random_mlp(seed=1)))
    return "prune model.onnx --data rows.csv --target label --keep 8 --force"


def test_loss_hook_replaces_label_loss(cli, call):
    Path("losses.py").write_text(
        "def always_last(output, labels): return -output.log_softmax(1)[:, -1]\n"
        "def broken(output, labels): return 1 / 0\n"
        "def number(output, labels): return 0.5\n"
        "def detached(output, labels): return output.detach().mean()\n"
    )
    call += " --retrain --no-distill --epochs 3 --lr 0.05 --loss losses.py:"
    assert (run_model(cli(f"{call}always_last --json").json["output"], X[:, :4]).argmax(axis=1) == 2).all()
    assert "ZeroDivisionError" in cli(f"{call}broken").error
    for name in ("number", "detached"):
        assert "gradient" in cli(call + name).error


def test_non_differentiable_operator_fails_before_pruning(cli, call, monkeypatch):
    model = onnx.load("model.onnx")
    model.graph.node[-1].input[0] = "winner"
    node = onnx.helper.make_node("Binarizer", ["fc2.out"], ["winner"], domain="ai.onnx.ml")
    model.graph.node.insert(len(model.graph.node) - 1, node)
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 1))
    onnx.save(model, "model.onnx")
    monkeypatch.setattr("nnslim.pipeline.builder.Pruner", None)
    assert "Binarizer" in cli(call, "--layer fc1 --epochs 1").error


def test_interrupted_training_writes_best_checkpoint(cli, call, monkeypatch):
    snapshots, snapshot = [], Student.create_snapshot

    def stop_at_the_second(student):
        if snapshots:
            raise KeyboardInterrupt
        snapshots.append(snapshot(student))
        return snapshots[0]

    monkeypatch.setattr(Student, "create_snapshot", stop_at_the_second)
    run = cli(call, "--retrain --epochs 5 --json")
    assert run.code == 130 and "the best model so far was written" in run.err and run.json["epoch"] == 1
    assert sorted(path.name for path in Path().iterdir()) == ["model.onnx", "model.slim.onnx", "rows.csv"]


def test_streaming_model_distills_its_state_output():
    class Filter(nn.Module):
        def __init__(self):
            super().__init__()
            self.update = nn.Sequential(nn.Linear(3, 32), nn.Tanh(), nn.Linear(32, 4))
            self.head = nn.Linear(7, 1)

        def forward(self, x, state):
            return self.head(torch.cat([x, state], 1)), 0.9 * state + self.update(x)  # only the state uses `update`

    torch.manual_seed(0)
    model, frames, states = Filter(), 2 * torch.randn(1000, 1, 3), [torch.zeros(1, 4)]
    names = {"input_names": ["x", "state"], "output_names": ["y", "next_state"]}
    axes = {"x": {0: "batch"}, "state": {0: "batch"}}
    torch.onnx.export(model, (frames[0], states[0]), "model.onnx", dynamic_axes=axes, dynamo=False, **names)
    for frame in frames[:-1]:
        states.append(model(frame, states[-1])[1].detach())
    data = {"x": frames[:, 0].numpy(), "state": torch.cat(states).numpy()}
    errors = []
    for training in ({}, {"epochs": 8}):
        result = nnslim.prune("model.onnx", data=data, keep=4, task="values", method="l2", repair=False, **training)
        (next_states,) = onnxruntime.InferenceSession(result.output).run(["next_state"], data)
        errors.append(np.square(next_states[:-1] - data["state"][1:]).mean())
    assert errors[1] < 0.5 * errors[0]
