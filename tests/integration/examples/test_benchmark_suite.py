"""The script that builds the benchmark tasks, with scikit-learn's downloads stubbed."""

import importlib
from pathlib import Path

import numpy as np
import pytest
from sklearn import datasets
from sklearn.utils import Bunch

import nnslim
from tests.helpers.paths import REPOSITORY_ROOT


@pytest.fixture
def make_suite(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY_ROOT / "examples" / "benchmarks")
    script, rng = importlib.import_module("make_suite"), np.random.default_rng(0)

    def make_bunch(columns, target):
        x = rng.integers(256, size=(len(target), columns)).astype(float)
        return Bunch(data=x, target=target, feature_names=[f"f{number}" for number in range(columns)])

    labels = {"mnist_784": (784, [*"0123456789"]), "letter": (16, [*map(chr, range(65, 91))])}
    stub_datasets = {
        name: make_bunch(columns, np.array(class_names * 20, object)) for name, (columns, class_names) in labels.items()
    }
    monkeypatch.setattr(datasets, "fetch_openml", lambda name, **_: stub_datasets[name])
    monkeypatch.setattr(datasets, "fetch_california_housing", lambda: make_bunch(8, rng.random(100)))
    monkeypatch.setattr(script, "MNIST_TEST_ROWS", 50)
    monkeypatch.setattr(script, "ORIGINAL_EPOCHS", dict.fromkeys(script.TARGETS, 1))
    return script


def test_fetched_and_local_data_give_same_tasks(make_suite):
    make_suite.main(Path("fetched"))
    make_suite.main(Path("local"), Path("fetched"))
    for name in make_suite.TARGETS:
        task = make_suite.Task(Path("local"), name)
        assert task.onnx.read_bytes() == Path("fetched", task.onnx.name).read_bytes()
        assert task.score(task.module()) == pytest.approx(task.score(task.onnx), abs=1e-2)
        options = {"data": task.train_file, "target": task.target, "force": True}
        assert nnslim.evaluate(task.onnx, **options).results[0].rows == len(task.train[0])


def test_directory_without_data_exits(make_suite):
    with pytest.raises(SystemExit, match=r"mnist_train\.npz is missing"):
        make_suite.main(Path("suite"), Path("absent"))
