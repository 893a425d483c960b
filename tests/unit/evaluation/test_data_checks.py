"""Detection of data that does not match the model."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.neural_network import MLPClassifier

import nnslim
from tests.helpers.builders import make_labelled_samples, run_model, save_csv, save_mlp, save_random_mlp
from tests.helpers.wirings import export_onnx

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def evaluate_last(*models, **setup):
    return nnslim.evaluate(*models, **setup).results[-1]


@pytest.fixture(scope="module")
def digits():
    """Three scalings of the digits data, its labels, and layers trained on each scaling."""
    pixels, labels = load_digits(return_X_y=True)
    scalings = {"raw": pixels * 255 / 16, "unit": pixels / 16, "standard": (pixels - pixels.mean()) / pixels.std()}
    layers = {}
    for name, x in scalings.items():
        fit = MLPClassifier((64, 32), max_iter=30, batch_size=64, random_state=0).fit(x, labels)
        layers[name] = [(weight.T, bias) for weight, bias in zip(fit.coefs_, fit.intercepts_, strict=True)]
    return scalings, labels, layers


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize(
    ("trained_on", "fed"), [("unit", "raw"), ("standard", "raw"), ("unit", "unit"), ("standard",) * 2, ("raw", "raw")]
)
def test_only_wrongly_scaled_data_fails(cli, digits, trained_on, fed, labelled):
    scalings, labels, layers = digits
    model = save_mlp("model.onnx", layers[trained_on])
    np.savez("data.npz", x=scalings[fed], **({"y": labels} if labelled else {}))
    run = cli("prune --pct 0.5 --data data.npz")
    assert model.with_suffix(".slim.onnx").exists() == (trained_on == fed), run.err
    if trained_on != fed:
        assert "scaling done outside the model" in run.error
        assert cli("prune --pct 0.5 --data data.npz --force").code == 0


def test_data_far_from_model_scaler_fails(cli):
    model = save_random_mlp(scaler=([100, 200, 300, 400], [1, 2, 3, 4]))
    x, _ = make_labelled_samples(model)
    save_csv("scaled.csv", x)
    save_csv("raw.csv", x * [1, 2, 3, 4] + [100, 200, 300, 400])
    assert "scaling done outside the model" in cli("eval --data scaled.csv").error
    assert cli("eval --data raw.csv").code == 0


def test_permuted_labels_fail_until_classes_are_given(cli):
    x, labels = make_labelled_samples(save_random_mlp(seed=7))
    save_csv("data.csv", x, np.array(["cat", "ant", "bee"])[labels])
    assert "--classes" in cli("eval --data data.csv --target label").error
    assert cli("eval --data data.csv --target label --classes cat,ant,bee --json").json["results"][0]["score"] == 1


def test_model_no_better_than_constant_raises():
    x, _ = make_labelled_samples(model := save_random_mlp(widths=(4, 8, 1)))
    with pytest.raises(nnslim.NnslimError, match="no better than a constant"):
        evaluate_last(model, data=(x, np.random.default_rng(1).normal(5, 1, len(x))))


def test_constant_columns_are_listed():
    x, _ = make_labelled_samples(model := save_random_mlp(seed=7))
    x[:, 2] = 0
    assert nnslim.prune(model, pct=0.5, data=save_csv("data.csv", x)).constant_columns == ["f2"]


@pytest.mark.parametrize("factor", [0.1, 0.25, 4])
def test_labelled_data_at_another_scale_raises(factor):
    x = np.random.default_rng(0).normal(size=(2000, 1))
    model = save_mlp("model.onnx", [([[1], [-1]], [0, 0]), ([[0, 0], [8, 8]], [0, -3])])
    data = factor * x, run_model(model, x).argmax(axis=1)
    with pytest.raises(nnslim.NnslimError, match="scaling done outside"):
        evaluate_last(model, data=data, metric="auc")


@pytest.mark.parametrize("labelled", [True, False])
def test_data_without_some_classes_raises_under_max_loss(digits, labelled):
    scalings, labels, layers = digits
    model = save_mlp("model.onnx", [*layers["unit"][:-1], tuple(3 * array for array in layers["unit"][-1])])
    is_kept = (labels < 7) & (run_model(model, scalings["unit"]).argmax(axis=1) < 7)
    x, labels = scalings["unit"][is_kept], labels[is_kept]
    with pytest.raises(nnslim.NnslimError, match=r"7 of the 10 classes.*\(7, 8, 9\)"):
        nnslim.prune(model, data=(x, labels) if labelled else x, max_loss=1)


def test_class_that_is_never_predicted_needs_no_samples(digits):
    scalings, labels, layers = digits
    weight, bias = layers["unit"][-1]
    model = save_mlp("model.onnx", [*layers["unit"][:-1], (np.vstack([weight, 0 * weight[:1]]), np.append(bias, -20))])
    assert nnslim.prune(model, data=(scalings["unit"], labels), max_loss=3, layer="fc2").passed


def test_scaling_check_skips_scalings_that_break_category_indices():
    class Tabular(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.head = torch.nn.Embedding(5, 3), torch.nn.Linear(5, 2)

        def forward(self, x):
            return self.head(torch.cat([self.embedding(x[:, 0].long()), x[:, 1:]], 1))

    torch.manual_seed(0)
    model, x = Tabular().eval(), torch.cat([torch.randint(5, (400, 1)), torch.randn(400, 2)], 1)
    path = export_onnx(model, (x[:2],), "tabular.onnx", dynamo=False)
    assert nnslim.evaluate(path, data=(x, model(x).argmax(1))).results[0].score == 1
