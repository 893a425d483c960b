"""`prune --method trimmed`, `trimmed-bayes` and `group-l1`, on ONNX and PyTorch models."""

import warnings

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from torch import nn

import nnslim
from nnslim.training.regularization import ProximalTrimming
from tests.helpers.builders import (
    make_labelled_samples,
    make_random_layers,
    run_model,
    save_csv,
    save_mlp,
    save_random_mlp,
)

RNG = np.random.default_rng(0)
SAMPLES, IMAGES = RNG.normal(size=(800, 8)).astype(np.float32), RNG.normal(size=(400, 1, 8, 8)).astype(np.float32)
TRAINING = {"epochs": 5, "lr": 0.02}
both_formats = pytest.mark.parametrize("model_format", ["onnx", "torch"])
both_methods = pytest.mark.parametrize("method", ["trimmed", "trimmed-bayes"])


def build_dense():
    """Return an MLP that depends mainly on inputs 1, 4 and 6."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 24), nn.ReLU(), nn.Linear(24, 16), nn.ReLU(), nn.Linear(16, 2))
    model[0].weight.data[:, [0, 2, 3, 5, 7]] *= 0.02
    return model.eval()


def build_convolutional():
    torch.manual_seed(0)
    first, second = [nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.Tanh()], [nn.Conv2d(8, 8, 3), nn.AvgPool2d(2)]
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(32, 12), nn.Tanh(), nn.Linear(12, 2)).eval()


def to_format(model, model_format, x):
    if model_format == "torch":
        return model
    with warnings.catch_warnings(action="ignore"):
        example = (torch.from_numpy(x[:2]),)
        torch.onnx.export(model, example, "m.onnx", input_names=["x"], dynamic_axes={"x": {0: "n"}}, dynamo=False)
    return "m.onnx"


def predict_outputs(result, x):
    return run_model(result.output, x) if result.module is None else result.module(torch.from_numpy(x)).detach().numpy()


def compute_unexplained_variance(result, model, x):
    """Return the MSE of `result` against `model` on `x`, as a fraction of the output variance."""
    truth = model(torch.from_numpy(x)).detach().numpy()
    return ((predict_outputs(result, x) - truth) ** 2).mean() / truth.var(axis=0).mean()


def get_matrices(result):
    if result.module is not None:
        return [tensor.detach().numpy() for tensor in result.module.parameters() if tensor.ndim > 1]
    return [numpy_helper.to_array(each) for each in onnx.load(result.output).graph.initializer if len(each.dims) > 1]


def prune_regressor(model, model_format, x, **options):
    labels = model(torch.from_numpy(x)).detach().numpy()
    return nnslim.prune(to_format(model, model_format, x), data=[(x, labels)], **TRAINING | options)


@pytest.fixture
def penalties(monkeypatch):
    """The penalty of each layer at the time its units were selected."""
    seen, build_mask = {}, ProximalTrimming.build_mask

    def record_penalties(self):
        seen.update({group.name: penalty for group, penalty in self.penalties.items()})
        return build_mask(self)

    monkeypatch.setattr(ProximalTrimming, "build_mask", record_penalties)
    return seen


@both_formats
@both_methods
def test_prunes_neurons_and_selects_relevant_inputs(model_format, method):
    result = prune_regressor(
        model := build_dense(), model_format, SAMPLES, method=method, layer={"inputs": 3, "fc1": 10, "fc2": 6}
    )
    assert sorted(matrix.shape for matrix in get_matrices(result)) == [(2, 6), (6, 10), (10, 3)]
    assert result.removed_inputs == ["0", "2", "3", "5", "7"]
    assert compute_unexplained_variance(result, model, SAMPLES) < 0.05 and result.epoch >= 3


@both_formats
@both_methods
def test_prunes_filters_and_flattened_columns(model_format, method):
    layers = {"0": 4, "3": 3, "6.inputs": 8, "6": 5}
    result = prune_regressor(
        model := build_convolutional(), model_format, IMAGES, method=method, layer=layers, epochs=15
    )
    assert sorted(matrix.shape for matrix in get_matrices(result)) == [(2, 5), (3, 4, 3, 3), (4, 1, 3, 3), (5, 8)]
    untrained = prune_regressor(model, model_format, IMAGES, layer=layers, epochs=0, lr=None)
    assert compute_unexplained_variance(result, model, IMAGES) < 0.9 * compute_unexplained_variance(
        untrained, model, IMAGES
    )


@both_formats
@pytest.mark.parametrize(
    "build, x, options",
    [(build_dense, SAMPLES, {"inputs": True}), (build_convolutional, IMAGES, {"kind": "conv"})],
    ids=["neurons and inputs", "filters"],
)
def test_penalty_zeroes_exactly_removed_units(model_format, build, x, options, penalties):
    result = prune_regressor(build(), model_format, x, method="trimmed", pct=0.6, epochs=12, **options)
    nonzero_counts = {name: int((penalty.norms() > 1e-6).sum()) for name, penalty in penalties.items()}
    assert nonzero_counts == {layer.name: layer.after for layer in result.layers}
    assert all(penalty.size > nonzero_counts[name] for name, penalty in penalties.items())


@pytest.mark.parametrize("seed", [0, 1])
def test_default_penalty_zeroes_units_that_the_loss_needs(seed, penalties):
    """Three inputs matter and one is kept, so the gradient pushes two of them away from zero at every step."""
    prune_regressor(build_dense(), "torch", SAMPLES, method="trimmed", layer={"inputs": 1, "fc2": 2}, seed=seed)
    assert {name: int((penalty.norms() > 1e-6).sum()) for name, penalty in penalties.items()} == {"inputs": 1, "2": 2}


def test_lam_sets_strength_and_only_group_l1_shrinks_kept_units(penalties):
    def get_sorted_norms(method, lam):
        prune_regressor(build_dense(), "torch", SAMPLES, method=method, layer={"fc1": 8}, lam=lam)
        return penalties["0"].norms().detach().sort(descending=True).values

    free, trimmed, plain = (
        get_sorted_norms("trimmed", 0),
        get_sorted_norms("trimmed", 1),
        get_sorted_norms("group-l1", 1),
    )
    assert free.min() > 0.05 and trimmed[8:].max() < 1e-6
    assert plain[:8].sum() < 0.5 * trimmed[:8].sum()


def test_lam_sets_strength_of_bayesian_penalty(penalties):
    def sum_smallest_norms(lam):
        prune_regressor(build_dense(), "torch", SAMPLES, method="trimmed-bayes", layer={"fc1": 8}, lam=lam)
        return penalties["0"].norms().detach().sort().values[:8].sum()

    assert sum_smallest_norms(0.3) < 0.3 * sum_smallest_norms(0)


@both_formats
@both_methods
def test_max_params_is_approached(model_format, method):
    result = prune_regressor(model := build_dense(), model_format, SAMPLES, method=method, max_params=200, inputs=True)
    assert 170 <= result.params.after <= 200
    assert compute_unexplained_variance(result, model, SAMPLES) < 0.05


@both_formats
def test_max_loss_is_met(model_format):
    result = prune_regressor(model := build_dense(), model_format, SAMPLES, method="trimmed", max_loss=5, epochs=2)
    assert result.params.after < 0.5 * result.params.before
    assert compute_unexplained_variance(result, model, SAMPLES) < 0.05


@both_formats
@both_methods
def test_without_data_units_with_largest_outgoing_weights_are_kept(model_format, method):
    model = build_dense()
    result = nnslim.prune(
        to_format(model, model_format, SAMPLES), method=method, layer={"fc1": 5}, repair=False, input_shape="1,8"
    )
    kept = model[2].weight.norm(dim=0).topk(5).indices.sort().values
    assert set(kept.tolist()) != set(model[0].weight.norm(dim=1).topk(5).indices.tolist())
    np.testing.assert_array_equal(get_matrices(result)[0], model[0].weight[kept].detach())
    assert result.score is None and result.epoch is None


@both_formats
def test_without_data_largest_filters_are_kept(model_format):
    model = build_convolutional()
    source = to_format(model, model_format, IMAGES)
    result = nnslim.prune(source, method="trimmed", layer={"3": 3}, repair=False, input_shape="1,1,8,8")
    kept = model[3].weight.flatten(1).norm(dim=1).topk(3).indices.sort().values
    (filters,) = (matrix for matrix in get_matrices(result) if matrix.shape == (3, 8, 3, 3))
    np.testing.assert_array_equal(filters, model[3].weight[kept].detach())


def test_command_reports_when_it_does_not_train(cli):
    path = save_random_mlp()
    save_csv("rows.csv", *make_labelled_samples(path))
    command = "prune model.onnx --method trimmed --pct 0.5 --json"
    for options in ("", "--data rows.csv --target label --epochs 0"):
        run = cli(command, options)
        assert "no training" in run.err and run.json["epoch"] is None
    run = cli(command, "--data rows.csv --target label")
    assert "no training" not in run.err and run.json["epoch"] is not None


@pytest.mark.parametrize(
    "options, message",
    [
        ("--lam 0.1", "--method trimmed"),
        ("--method trimmed --lam -1", "--lam"),
        ("--method trimmed --epochs 2", "--data"),
    ],
)
def test_invalid_options_are_named(cli, options, message):
    assert message in cli("prune --pct 0.5", save_random_mlp(), options).error


@both_methods
def test_lossless_pruning_stays_untrained(method):
    layers = make_random_layers((8, 6, 5, 2))
    layers[1][0][:, 1:] = 0
    result = nnslim.prune(save_mlp("m.onnx", layers), data=SAMPLES, method=method, layer={"fc1": 1}, epochs=1)
    assert result.epoch == 0
    np.testing.assert_allclose(run_model(result.output, SAMPLES), run_model("m.onnx", SAMPLES), atol=1e-4)


@both_formats
def test_bayesian_method_writes_plain_deterministic_model(model_format):
    def prune_and_describe(method, seed):
        result = prune_regressor(build_dense(), model_format, SAMPLES, method=method, pct=0.6, epochs=2, seed=seed)
        np.testing.assert_array_equal(predictions := predict_outputs(result, SAMPLES), predict_outputs(result, SAMPLES))
        if model_format == "torch":
            return predictions, (repr(result.module), [*result.module.state_dict()])
        graph = onnx.load(result.output).graph
        return predictions, ([node.op_type for node in graph.node], [tensor.dims for tensor in graph.initializer])

    (first, parts), (repeated, _), (other, _) = (prune_and_describe("trimmed-bayes", seed) for seed in (0, 0, 1))
    assert np.array_equal(first, repeated) and not np.array_equal(first, other)
    assert parts == prune_and_describe("recon", 0)[1]


def test_small_input_with_large_weights_is_removed():
    model, x = build_dense(), SAMPLES.copy()
    x[:, 0] *= 1e-3
    model[0].weight.data[:, 0] *= 500
    assert "0" in prune_regressor(model, "torch", x, method="trimmed", layer={"inputs": 3}).removed_inputs


@pytest.mark.parametrize("options, untrained", [({}, False), ({"val": True}, True), ({"require": "loss<=50"}, True)])
def test_untrained_model_wins_small_margin_only_with_val_or_requirement(options, untrained):
    model = build_dense()
    options = {"val": [(SAMPLES, model(torch.from_numpy(SAMPLES)).detach())]} if "val" in options else options
    result = prune_regressor(model, "torch", SAMPLES, method="trimmed", layer={"fc2": 15}, lr=0.003, **options)
    assert (result.epoch == 0) == untrained


def test_penalty_that_zeroes_all_units_falls_back_to_untrained_model(penalties):
    result = prune_regressor(model := build_dense(), "torch", SAMPLES, method="group-l1", pct=0.3, lam=100)
    assert all(penalty.norms().max() < 1e-6 for penalty in penalties.values())
    assert result.epoch == 0 and compute_unexplained_variance(result, model, SAMPLES) < 0.05


def test_max_params_keeps_active_units_of_partly_inactive_layer():
    """Removing the inactive half of fc2 changes nothing, which must not make its active half look as cheap."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 40), nn.ReLU(), nn.Linear(40, 16), nn.ReLU(), nn.Linear(16, 6)).eval()
    model[2].bias.data[8:] = -100
    result = prune_regressor(model, "torch", SAMPLES, method="trimmed", max_params=300, epochs=2)
    assert result.module[2].out_features >= 4
    assert compute_unexplained_variance(result, model, SAMPLES) < 0.1
