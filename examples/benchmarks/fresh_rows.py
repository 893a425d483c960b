"""How often `--max-loss 1` holds on unseen samples, over many seeded splits of six tasks.

python examples/benchmarks/fresh_rows.py [SPLITS [TASK ...]] [--time TIME]

Each task is a small network, trained once on 4,000 samples. Each split draws new calibration samples from
those 4,000, and new validation samples. Each written model is scored by ONNX Runtime on 100,000 other samples.
"""

import argparse
import statistics
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from sklearn.metrics import average_precision_score, r2_score
from torch import nn
from torch.nn import functional

import nnslim

TRAINING_COUNT = 4000
CALIBRATION_COUNT = 3000
VALIDATION_POOL_COUNT = 100_000
TEST_COUNT = 100_000
FEATURE_COUNT = 10


def compute_latent_features(x):
    return np.stack([x[:, 0] * x[:, 1] + x[:, 2], np.sin(2 * x[:, 3]) + abs(x[:, 4]) - 0.8, x[:, 5] - x[:, 0]], axis=1)


def generate_class_labels(x, noise):
    return (
        np.column_stack([compute_latent_features(x), 0.5 * x[:, 6]])
        + noise * np.random.default_rng(1).normal(size=(len(x), 4))
    ).argmax(1)


def generate_regression_targets(x):
    return (
        compute_latent_features(x).sum(axis=1)
        + np.exp(x[:, 6] / 2)
        + 0.5 * np.random.default_rng(1).normal(size=len(x))
    ).astype("f")


def compute_accuracy(output, target):
    return (output.argmax(1) == target).mean()


def compute_average_precision(output, target):
    return average_precision_score(target, output[:, 1] - output[:, 0])


def compute_r2(output, target):
    return r2_score(target, output[:, 0])


# For each task: the targets of its heads, their metrics, and the number of heads whose labels nnslim receives.
TASKS = {
    "clean classes": (lambda x: [generate_class_labels(x, 0)], [compute_accuracy], 1),
    "noisy classes": (lambda x: [generate_class_labels(x, 0.7)], [compute_accuracy], 1),
    "rare class": (lambda x: [(compute_latent_features(x)[:, 0] > 2).astype(int)], [compute_average_precision], 1),
    "regression": (lambda x: [generate_regression_targets(x)], [compute_r2], 1),
    "two heads": (
        lambda x: [generate_class_labels(x, 0.2), generate_regression_targets(x)],
        [compute_accuracy, compute_r2],
        1,
    ),
    "no labels": (lambda x: [generate_class_labels(x, 0.2)], [compute_accuracy], 0),
}


class Network(nn.Module):
    def __init__(self, widths):
        super().__init__()
        self.fc1 = nn.Linear(FEATURE_COUNT, 96)
        self.fc2 = nn.Linear(96, 96)
        self.heads = nn.ModuleList(nn.Linear(96, width) for width in widths)

    def forward(self, x):
        shared = self.fc2(self.fc1(x).relu()).relu()
        return tuple(head(shared) for head in self.heads)


def train_model(x, head_targets, path):
    torch.manual_seed(0)
    x = torch.tensor(x)
    head_targets = [torch.tensor(target) for target in head_targets]
    model = Network([1 if target.is_floating_point() else int(target.max()) + 1 for target in head_targets])
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, weight_decay=0.1)
    for indices in torch.randint(len(x), (800, 128)):
        optimizer.zero_grad()
        for output, target in zip(model(x[indices]), head_targets, strict=True):
            is_regression = target.is_floating_point()
            loss = (
                functional.mse_loss(output[:, 0], target[indices]) / 4
                if is_regression
                else functional.cross_entropy(output, target[indices])
            )
            loss.backward(retain_graph=True)
        optimizer.step()
    names = ["amount" if target.is_floating_point() else "logits" for target in head_targets]
    with warnings.catch_warnings(action="ignore"):
        dynamic_axes = {"x": {0: "rows"}}
        torch.onnx.export(
            model, (x[:2],), path, input_names=["x"], output_names=names, dynamic_axes=dynamic_axes, dynamo=False
        )


def run_model(path, x):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options).run(None, {"x": x})


def measure_task(name, split_count, time_limit, directory):
    generate_targets, metrics, labeled_head_count = TASKS[name]
    x = (
        np.random.default_rng(0)
        .normal(size=(TRAINING_COUNT + VALIDATION_POOL_COUNT + TEST_COUNT, FEATURE_COUNT))
        .astype("f")
    )
    head_targets = generate_targets(x)
    model = directory / "model.onnx"
    train_model(x[:TRAINING_COUNT], [target[:TRAINING_COUNT] for target in head_targets], model)
    original = run_model(model, x[-TEST_COUNT:])
    original_predictions = [output[:, 0] if output.shape[1] == 1 else output.argmax(1) for output in original]
    targets = [target[-TEST_COUNT:] for target in head_targets[:labeled_head_count]] + original_predictions[
        labeled_head_count:
    ]

    def compute_scores(path):
        return np.array(
            [score(*pair) for score, *pair in zip(metrics, run_model(path, x[-TEST_COUNT:]), targets, strict=True)]
        )

    def select_samples(indices):
        return (x[indices], head_targets[0][indices]) if labeled_head_count else x[indices]

    before = compute_scores(model)
    for count in (200, 2000, 0):
        metric_drops = []
        sizes = []
        for seed in range(split_count):
            rng = np.random.default_rng(seed)
            data = select_samples(rng.permutation(TRAINING_COUNT)[:CALIBRATION_COUNT])
            val = select_samples(TRAINING_COUNT + rng.choice(VALIDATION_POOL_COUNT, count, replace=False))
            try:
                result = nnslim.prune(
                    model,
                    data=data,
                    val=val if count else None,
                    max_loss=1,
                    time=time_limit,
                    seed=seed,
                    output=directory / "slim.onnx",
                )
            except nnslim.NnslimError:
                continue
            metric_drops.append(100 * (before - compute_scores(result.output)).max())
            sizes.append(result.params.after / result.params.before)
        figures = (
            f"{sum(drop > 1 for drop in metric_drops)} | {max(metric_drops):.2f} | {statistics.median(sizes):.0%}"
            if metric_drops
            else "| |"
        )
        print(f"| {name} | {count or 'none'} | {split_count - len(metric_drops)} | {figures} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("split_count", nargs="?", type=int, default=100)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--time")
    arguments = parser.parse_args()
    print(
        "| task | validation samples | refused | over budget | max drop | median size |\n|---|---:|---:|---:|---:|---:|"
    )
    for task in arguments.tasks:
        with tempfile.TemporaryDirectory() as temporary_directory:
            measure_task(task, arguments.split_count, arguments.time, Path(temporary_directory))
