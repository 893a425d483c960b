"""The tabular study's two arms beside nnslim's reconstruction and fine-tuning, on its three architectures.

python examples/papers/tabular_training.py SHARED
python examples/papers/tabular_training.py --quick

The study's Kaggle data is not public. E1 learns UCI Letter Recognition as 27 binary labels (each letter, and
"a vowel"); narrow E2 and E3 learn California house values. --quick uses scikit-learn's digits and diabetes tables.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.csv
import torch
from common import print_table
from sklearn import datasets
from tabular_networks import E1, E2, E3, PRUNING_RATIOS, OverColumns
from torch.nn import functional

import nnslim

ARMS = ("repair", "tune", "A1", "A2")
METRICS = {"E1": "log-loss", "E2": "mae", "E3": "log-mae"}
HIGH_PRUNING_RATIO = 0.9
EPOCHS = 10
BATCH_SIZE = 128


def read_splits(directory, name, target):
    """Features and target, each as [training split, test split]."""
    tables = [pyarrow.csv.read_csv(directory / f"{name}_{part}.csv") for part in ("train", "test")]
    return [np.column_stack(t.drop_columns(target).columns) for t in tables], [t[target].to_numpy() for t in tables]


def load_bundled_splits(load):
    return [np.split(array[:400], [300]) for array in load(return_X_y=True)]


def standardize_splits(xs, ys):
    mean = xs[0].mean(0)
    std = np.where(xs[0].std(0) > 0, xs[0].std(0), 1)
    return [
        (torch.tensor((x - mean) / std).float(), torch.tensor(y).float().reshape(len(y), -1))
        for x, y in zip(xs, ys, strict=True)
    ]


def build_multi_label_splits(xs, ys, group):
    return standardize_splits(xs, [np.column_stack([y[:, None] == np.unique(ys[0]), np.isin(y, group)]) for y in ys])


def build_regression_splits(xs, ys):
    return standardize_splits(xs, [(y - ys[0].mean()) / ys[0].std() for y in ys])


def iterate_experiments(shared):
    """Each network's name, an untrained instance, its label loss, and its training and test samples."""
    if shared:
        labels = build_multi_label_splits(*read_splits(shared / "suite", "letter", "lettr"), list("AEIOU"))
        values = build_regression_splits(*read_splits(shared / "suite", "california", "median_house_value"))
    else:
        labels = build_multi_label_splits(*load_bundled_splits(datasets.load_digits), [2, 3, 5, 7])
        values = build_regression_splits(*load_bundled_splits(datasets.load_diabetes))
    (x, y) = labels[0]
    columns = values[0][0].shape[1]
    yield "E1", E1(x.shape[1], y.shape[1], 1024 if shared else 64), functional.binary_cross_entropy_with_logits, labels
    yield "E2", OverColumns(E2(columns, 24, blocks=1, convolutions=1, heads=2), columns), functional.mse_loss, values
    yield "E3", OverColumns(E3(columns, 24, 140, blocks=2, heads=2), columns), functional.mse_loss, values


def train_model(model, loss, x, y):
    steps = max(len(x) // BATCH_SIZE, 12)
    batches = [indices for _ in range(EPOCHS) for indices in torch.randperm(len(x)).tensor_split(steps)]
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=len(batches))
    for indices in batches:
        optimizer.zero_grad()
        loss(model(x[indices]), y[indices]).backward()
        optimizer.step()
        schedule.step()
    return model.eval()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("shared", nargs="?", type=Path, help="the directory that holds suite/")
    source.add_argument("--quick", action="store_true", help="a small run of a few seconds")
    options = parser.parse_args()
    tuning_epochs, seeds = (1, 1) if options.quick else (2, 3)
    torch.manual_seed(0)
    for name, model, loss, (train, test) in iterate_experiments(options.shared):
        layers, ratio = PRUNING_RATIOS[name]
        prefix = "network." if isinstance(model, OverColumns) else ""
        with tempfile.TemporaryDirectory() as directory:
            study = nnslim.sweep(
                train_model(model, loss, *train),
                data=train,
                val=test,
                metric=METRICS[name],
                layer={prefix + layer: amount for layer, amount in layers.items()},
                cuts=[ratio] if options.quick else [ratio, HIGH_PRUNING_RATIO],
                arms=ARMS,
                epochs=tuning_epochs,
                retrain_epochs=EPOCHS,
                repeat=seeds,
                output=directory,
            )
        print(f"{name}: {study.original_params:,} parameters, {study.metric} {study.original_score:.4f}")
        cells = {
            arm: [f"{p.score:.4f} ({p.score_min:.4f} to {p.score_max:.4f})" for p in points]
            for arm, points in study.group_points_by_arm().items()
        }
        ratios = sorted({point.cut for point in study.points})
        print_table(["arm", *(f"{cut:.0%}" for cut in ratios)], [(arm, *row) for arm, row in cells.items()])


if __name__ == "__main__":
    main()
