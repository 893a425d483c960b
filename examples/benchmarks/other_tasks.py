"""`--time` on three tasks that played no part in choosing its settings, and two recurrent networks.

python examples/benchmarks/other_tasks.py FASHION_DIRECTORY [SECONDS [TASK ...]]

FASHION_DIRECTORY holds Fashion-MNIST's four idx files, as Debian's dataset-fashion-mnist installs them. Each network is
trained here, written to results/, and scored by ONNX Runtime. With 0 seconds, each gets `--epochs 1` instead.
"""

import gzip
import itertools
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from sklearn import datasets
from sklearn.metrics import r2_score
from torch import nn
from torch.nn import functional

import nnslim


def load_fashion_mnist(directory):
    def read_idx(name, header_bytes):
        return np.frombuffer(
            gzip.decompress((Path(directory) / f"{name}-ubyte.gz").read_bytes()), np.uint8, offset=header_bytes
        )

    x = np.concatenate([read_idx(f"{part}-images-idx3", 16) for part in ("train", "t10k")]).reshape(
        -1, 784
    ) / np.float32(255)
    return x, np.concatenate([read_idx(f"{part}-labels-idx1", 8) for part in ("train", "t10k")]).astype(int), 60_000


def load_pixel_sequences(directory):
    x, y, train_count = load_fashion_mnist(directory)
    return x.reshape(-1, 28, 28), y, train_count


def generate_friedman(_):
    x, y = datasets.make_friedman1(25_000, 10, noise=1, random_state=0)
    return (4 * x - 2).astype("f"), ((y - 14) / 5).astype("f"), 20_000


def generate_clusters(_):
    x, y = datasets.make_classification(
        25_000, 30, n_informative=12, n_classes=6, n_clusters_per_class=3, random_state=0
    )
    return (x / 2).astype("f"), y, 20_000


def build_mlp(*widths):
    layers = [part for a, b in itertools.pairwise(widths) for part in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class Recurrent(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell(28, 192, batch_first=True)
        self.head = nn.Linear(192, 10)

    def forward(self, x):
        return self.head(self.cell(x)[0][:, -1])


SIZE = {"inputs": True}
SPEED = {"goal": "latency", "threads": 1}
TASKS = {  # the data, the network, its training steps, and what it is pruned for
    "fashion": (load_fashion_mnist, lambda: build_mlp(784, 256, 128, 10), 4000, SIZE),
    "friedman": (generate_friedman, lambda: build_mlp(10, 256, 256, 1), 3000, SIZE),
    "clusters": (generate_clusters, lambda: build_mlp(30, 256, 256, 6), 3000, SIZE),
    "lstm": (load_pixel_sequences, lambda: Recurrent(nn.LSTM), 1000, SPEED),
    "gru": (load_pixel_sequences, lambda: Recurrent(nn.GRU), 1000, SPEED),
}


def train_model(model, x, y, steps, path):
    x = torch.tensor(x)
    y = torch.tensor(y)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=steps)
    for indices in torch.randint(len(x), (steps, 128)):
        optimizer.zero_grad()
        output = model(x[indices])
        target = y[indices]
        (
            functional.mse_loss(output[:, 0], target)
            if y.is_floating_point()
            else functional.cross_entropy(output, target)
        ).backward()
        optimizer.step()
        schedule.step()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (x[:1],), path, input_names=["x"], dynamic_axes={"x": {0: "rows"}}, dynamo=False)


def score_model(path, x, y):
    output = onnxruntime.InferenceSession(path).run(None, {"x": x})[0]
    return 100 * (r2_score(y, output[:, 0]) if y.dtype.kind == "f" else np.mean(output.argmax(1) == y))


def main(directory, seconds="120", *names):
    torch.set_flush_denormal(True)
    Path("results").mkdir(exist_ok=True)
    for name in names or TASKS:
        torch.manual_seed(0)
        load_data, build, steps, goal_options = TASKS[name]
        (x, y, train_count) = load_data(directory)
        path = Path(f"results/{name}.onnx")
        if not path.exists():
            train_model(build(), x[:train_count], y[:train_count], steps, path)
        data = (x[:train_count], y[:train_count])
        val = (x[train_count:], y[train_count:])
        start = time.monotonic()
        training_options = {"time": seconds, "confidence": 0.5} if float(seconds) else {"epochs": 1}
        metric = "r2" if y.dtype.kind == "f" else "accuracy"
        result = nnslim.prune(
            path,
            data=data,
            val=val,
            max_loss=1,
            metric=metric,
            output="results/slim.onnx",
            **training_options,
            **goal_options,
        )
        speedup = f", {result.latency[1].speedup.value:.1f}x as fast" if result.latency else ""
        scores = f"{score_model(path, *val):.2f} to {score_model(result.output, *val):.2f}"
        sizes = f"{result.params.before:,} to {result.params.after:,} parameters"
        print(f"{name}: {sizes}, {scores}{speedup}, {time.monotonic() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
