"""Build the three benchmark tasks in DIRECTORY/suite: their data, and a network trained on each.

python examples/benchmarks/make_suite.py DIRECTORY [DATA]

The data comes through scikit-learn's fetchers, or from the directory DATA, which holds mnist_train.npz and
mnist_test.npz (arrays x and y), and NAME_train.csv and NAME_test.csv for letter (label lettr) and california
(median_house_value). A task that is already there is left as it is.
"""

import shutil
import sys
from pathlib import Path

import networks
import numpy as np
import pyarrow.csv
import torch
from sklearn import datasets
from suite import ORIGINAL_EPOCHS, TARGETS, Task

LEARNING_RATE = 2e-3
MNIST_TEST_ROWS = 10_000
OPENML = {"version": 1, "as_frame": False, "parser": "liac-arff"}  # this parser needs no pandas


def fetch_data(name, suite):
    if name == "mnist":
        dataset = datasets.fetch_openml("mnist_784", **OPENML)
        for part, indices in {"train": slice(-MNIST_TEST_ROWS), "test": slice(-MNIST_TEST_ROWS, None)}.items():
            x = dataset.data[indices].astype(np.uint8)
            y = dataset.target[indices].astype(np.int64)
            np.savez_compressed(suite / f"mnist_{part}.npz", x=x, y=y)
        return
    dataset = datasets.fetch_openml("letter", **OPENML) if name == "letter" else datasets.fetch_california_housing()
    table = pyarrow.table(
        dict(zip(dataset.feature_names, dataset.data.T, strict=True)) | {TARGETS[name]: dataset.target}
    )
    parts = np.split(np.random.default_rng(0).permutation(len(table)), [len(table) * 4 // 5])
    for part, indices in zip(("train", "test"), parts, strict=True):
        pyarrow.csv.write_csv(table.take(indices), suite / f"{name}_{part}.csv")


def copy_data(name, data, suite):
    for part in ("train", "test"):
        if not (file := data / f"{name}_{part}.{'npz' if name == 'mnist' else 'csv'}").is_file():
            sys.exit(f"{file} is missing. The first lines of {__file__} list what the directory must hold.")
        shutil.copyfile(file, suite / file.name)


def train_model(task):
    torch.manual_seed(0)
    model = getattr(networks, task.name)()
    (x, y) = task.train
    mean, std = (x.mean(), x.std()) if task.name == "mnist" else (x.mean(0), x.std(0))  # some pixels never vary
    model.inward.factor[:] = 1 / std
    model.inward.offset[:] = -mean / std
    if y.is_floating_point():
        model.outward.factor[:] = y.std()
        model.outward.offset[:] = y.mean()
    task.fit(model, LEARNING_RATE, ORIGINAL_EPOCHS[task.name]).eval()
    torch.save(model.state_dict(), task.directory / f"{task.name}.state.pt")
    task.export(model, task.onnx)


def main(suite, data=None):
    suite.mkdir(parents=True, exist_ok=True)
    for name in (name for name in TARGETS if not (suite / f"{name}.onnx").exists()):
        shutil.copyfile(networks.__file__, suite / "networks.py")
        try:
            copy_data(name, data, suite) if data else fetch_data(name, suite)
        except OSError as error:
            sys.exit(f"Cannot get the {name} data ({error}). Check the connection, or name a directory as DATA.")
        print(f"Training the {name} network...", file=sys.stderr)
        train_model(task := Task(suite, name))
        print(f"{name}: test score {task.score(task.onnx):.2f}", file=sys.stderr)


if __name__ == "__main__":
    main(Path(sys.argv[1], "suite"), *map(Path, sys.argv[2:]))
