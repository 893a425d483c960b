"""Test scores after pruning without data, beside those of L2 ranking with no reconstruction.

python examples/benchmarks/no_data.py SHARED [PART ...]

The parts are "varied" (12 small networks and the published MNIST files), "fashion" (needs Debian's
dataset-fashion-mnist), "suite" and "resnet". All run by default.
"""

import csv
import functools
import gzip
import sys
import tempfile
import warnings
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch import nn

import nnslim

FASHION = Path("/usr/share/datasets/fashion-mnist")
TARGETS = {"mnist": "y", "letter": "lettr", "california": "median_house_value"}
EPOCHS = 4
ADAM = functools.partial(torch.optim.Adam, lr=1e-3, fused=True)
SGD = functools.partial(torch.optim.SGD, lr=0.03, momentum=0.9, weight_decay=1e-4)
SCALINGS = {"0 to 1": (0, 255), "-1 to 1": (127.5, 127.5), "standardised": (72.9, 90)}
RECIPES = {
    "wide": ("0 to 1", [512, 256], nn.ReLU, ADAM),
    "SGD": ("-1 to 1", [300, 100], nn.ReLU, functools.partial(SGD, lr=0.1, momentum=0.5)),
    "one layer": ("standardised", [200], nn.ReLU, ADAM),
    "deep": ("-1 to 1", [200] * 4, nn.ReLU, ADAM),
    "deep, SGD": ("standardised", [256, 128, 128, 64], nn.ReLU, SGD),
    "tanh": ("0 to 1", [300, 100], nn.Tanh, ADAM),
    "tanh, SGD": ("standardised", [200, 200], nn.Tanh, SGD),
    "weight decay": ("0 to 1", [400, 200], nn.ReLU, functools.partial(ADAM, weight_decay=5e-4)),
    "GELU, AdamW": ("-1 to 1", [256, 256], nn.GELU, functools.partial(torch.optim.AdamW, lr=2e-3, weight_decay=0.1)),
    "leaky": ("0 to 1", [128, 128, 128], nn.LeakyReLU, SGD),
}


@dataclass(frozen=True)
class VariedNetwork:
    task: str
    input_range: str  # a key of INPUT_RANGES
    widths: tuple[int, ...]
    weight_scale: float = 1.0  # multiplies the initial weights
    learning_rate: float = 2e-3
    activation: type[nn.Module] = nn.ReLU
    folds_scaler: bool = False  # train on standardized inputs, then fold the scaler into the first layer


INPUT_RANGES = {  # (inputs, training inputs) -> the network's inputs
    "raw": lambda x, _: x,
    "0 to 1": lambda x, train: x / train.max(),
    "0 to 16": lambda x, train: 16 * x / train.max(),
    "-1 to 1": lambda x, train: 2 * x / train.max() - 1,
    "1 to 0": lambda x, train: 1 - x / train.max(),
    "standardized": lambda x, train: (x - train.mean()) / train.std(),
    "mixed units": lambda x, _: (x + 20) * np.geomspace(0.01, 100, x.shape[1], dtype=np.float32),
}
VARIED_NETWORKS = (
    VariedNetwork("mnist", "0 to 1", (128, 128)),
    VariedNetwork("mnist", "raw", (128, 64), learning_rate=1e-3),
    VariedNetwork("mnist", "-1 to 1", (96,) * 4),
    VariedNetwork("mnist", "standardized", (160,), weight_scale=2),
    VariedNetwork("mnist", "0 to 1", (128,) * 5, weight_scale=3, learning_rate=1e-2),
    VariedNetwork("mnist", "0 to 16", (128, 128), weight_scale=0.3),
    VariedNetwork("mnist", "1 to 0", (128, 64), activation=nn.Tanh, learning_rate=1e-3),
    VariedNetwork("letter", "raw", (128, 128), learning_rate=5e-3),
    VariedNetwork("letter", "standardized", (128,) * 3, weight_scale=2),
    VariedNetwork("letter", "0 to 1", (256,), learning_rate=2e-2),
    VariedNetwork("letter", "mixed units", (128, 128), folds_scaler=True, learning_rate=5e-3),
    VariedNetwork("california", "raw", (128, 128, 64), folds_scaler=True),
)
VARIED_EPOCH_SAMPLES = 16_000
VARIED_EPOCHS = 8
VARIED_OPTIONS = ({"layer": "fc1", "pct": 0.6}, {"pct": 0.5})
MNIST_FILES = {"vnncomp_mnist": (0, 255), "torch_mnist": (0, 255), "burn_mnist": (33.3, 78.6), "cntk_mnist": (0, 1)}
MAX_EXCESS_DROP = 0.5  # percentage points by which the default may trail L2 ranking with no reconstruction


def load_fashion_mnist(split, scaling):
    def read_idx(name, header_bytes):
        content = gzip.decompress((FASHION / f"{split}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header_bytes)

    offset, scale = SCALINGS[scaling]
    pixels = read_idx("images-idx3", 16).reshape(-1, 784).astype(np.float32)
    return (pixels - offset) / scale, read_idx("labels-idx1", 8).astype(np.int64)


@functools.cache
def load_suite_task(shared, task, split):
    """Return float32 inputs, and class indices or a float32 column of targets."""
    if task == "mnist":
        with np.load(shared / f"suite/mnist_{split}.npz") as arrays:
            return arrays["x"].reshape(-1, 784).astype(np.float32), arrays["y"].astype(np.int64)
    with (shared / f"suite/{task}_{split}.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    target = np.array([row.pop(TARGETS[task]) for row in rows])
    y = np.unique(target, return_inverse=True)[1] if task == "letter" else target.astype(np.float32)[:, None]
    return np.array([list(row.values()) for row in rows]).astype(np.float32), y


def create_mlp(widths, activation):
    torch.manual_seed(1)
    layers = [part for shape in pairwise(widths) for part in (nn.Linear(*shape), activation())]
    return nn.Sequential(*layers[:-1])


def train_model(model, x, y, *, optimizer, epochs):
    x, y = torch.from_numpy(x), torch.from_numpy(y)
    compute_loss = nn.functional.mse_loss if y.is_floating_point() else nn.functional.cross_entropy
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for _ in range(epochs):
        for indices in torch.randperm(len(x)).split(128):
            optimizer.zero_grad()
            compute_loss(model(x[indices]), y[indices]).backward()
            optimizer.step()
        schedule.step()


def export_model(model, path):
    example = torch.zeros(2, model[0].in_features)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (example,), path, input_names=["x"], dynamic_axes={"x": {0: "batch"}}, dynamo=False)
    return path


def build_varied_network(network, shared, path):
    """Train `network`, write it to `path`, and return its test inputs and targets."""
    train_x, train_y = (array[:VARIED_EPOCH_SAMPLES] for array in load_suite_task(shared, network.task, "train"))
    test_x, test_y = load_suite_task(shared, network.task, "test")
    train_x, test_x = (INPUT_RANGES[network.input_range](x, train_x) for x in (train_x, test_x))
    is_regression = train_y.dtype.kind == "f"
    if is_regression:
        train_y, test_y = ((y - train_y.mean()) / train_y.std() for y in (train_y, test_y))
    mean, std = (train_x.mean(0), train_x.std(0)) if network.folds_scaler else (0, 1)
    output_count = 1 if is_regression else int(train_y.max()) + 1
    model = create_mlp([train_x.shape[1], *network.widths, output_count], network.activation)
    for layer in model[::2]:
        layer.weight.data *= network.weight_scale
    optimizer = ADAM(model.parameters(), lr=network.learning_rate)
    train_model(model, (train_x - mean) / std, train_y, optimizer=optimizer, epochs=VARIED_EPOCHS)
    if network.folds_scaler:
        model[0].weight.data /= torch.from_numpy(std)
        model[0].bias.data -= model[0].weight.data @ torch.from_numpy(mean)
    export_model(model, path)
    return test_x, test_y


def build_fashion_network(name, path):
    """Train the network `name` of RECIPES, write it to `path`, and return its test inputs and labels."""
    scaling, widths, activation, create_optimizer = RECIPES[name]
    model = create_mlp([784, *widths, 10], activation)
    x, y = load_fashion_mnist("train", scaling)
    train_model(model, x, y, optimizer=create_optimizer(model.parameters()), epochs=EPOCHS)
    export_model(model, path)
    return load_fashion_mnist("t10k", scaling)


def compute_score(path, x, y):
    """Return the accuracy or R² of the ONNX file at `path`, in percent, from ONNX Runtime alone."""
    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(str(path), session_options)
    spec = session.get_inputs()[0]
    batch_size = spec.shape[0] if isinstance(spec.shape[0], int) else 500
    sample_shape = x.shape[1:] if x.ndim == len(spec.shape) else spec.shape[1:]
    batches = np.split(x.reshape(-1, *sample_shape), range(batch_size, len(x), batch_size))
    outputs = np.concatenate([session.run(None, {spec.name: batch})[0] for batch in batches])
    if y.dtype.kind == "f":
        return 100 * float(1 - np.square(outputs - y).mean() / y.var())
    return 100 * float(np.mean(outputs.argmax(1) == y))


def print_row(name, cells):
    print(f"{name:56}" + "".join(f"{cell:>10{'.2f' * (not isinstance(cell, str))}}" for cell in cells), flush=True)


def report_scores(name, model, options, *, test_data, output_directory):
    """Print and return the scores of `model`, of its L2 result with no reconstruction, and of its default result."""
    output = output_directory / "pruned.onnx"
    scores = [compute_score(model, *test_data)]
    for method_options in ({"method": "l2", "repair": False}, {}):
        result = nnslim.prune(model, output=output, force=True, **options, **method_options)
        scores.append(compute_score(output, *test_data))
    flags = " ".join(f"--{key} {value}" for key, value in options.items())
    print_row(f"{name} {flags}", [*scores, result.estimated_loss])
    return np.array(scores)


def run_varied_networks(shared, output_directory):
    report = functools.partial(report_scores, output_directory=output_directory)
    rows = []
    for network in VARIED_NETWORKS:
        path = output_directory / "model.onnx"
        test_data = build_varied_network(network, shared, path)
        name = f"{network.task}, {network.input_range}, depth {len(network.widths)}"
        rows += [report(name, path, options, test_data=test_data) for options in VARIED_OPTIONS]
    pixels, labels = load_suite_task(shared, "mnist", "test")
    for name, (offset, scale) in MNIST_FILES.items():
        image_count = 2000 if name == "burn_mnist" else len(labels)  # that model is slow at its batch size of 1
        test_data = ((pixels[:image_count] - offset) / scale, labels[:image_count])
        option_sets = [{"kind": "conv", "pct": 0.5}] if name == "cntk_mnist" else VARIED_OPTIONS
        rows += [report(name, shared / f"wild/{name}.onnx", options, test_data=test_data) for options in option_sets]
    miss_count = sum(l2_score - score > MAX_EXCESS_DROP for _, l2_score, score in rows)
    print(f"{miss_count} of {len(rows)} results trail plain L2 by over {MAX_EXCESS_DROP} points")


def run_fashion_networks(_shared, output_directory):
    drops = []
    for name, (scaling, *_) in RECIPES.items():
        path = output_directory / "model.onnx"
        test_data = build_fashion_network(name, path)
        scores = report_scores(
            f"{name}; {scaling}", path, {"pct": 0.8}, test_data=test_data, output_directory=output_directory
        )
        drops.append(scores[0] - scores)
    print_row("mean drop", np.mean(drops, axis=0))


def run_suite_networks(shared, output_directory):
    for task in TARGETS:
        model = shared / f"suite/{task}.onnx"
        test_data = load_suite_task(shared, task, "test")
        report_scores(task, model, {"pct": 0.8}, test_data=test_data, output_directory=output_directory)


def run_resnet(shared, output_directory):
    with np.load(shared / "published/cifar_test.npz") as images:
        test_data = (images["x"][5000:].astype(np.float32), images["y"][5000:])
    model = shared / "published/resnet20.onnx"
    options = {"kind": "conv", "pct": 0.3}
    report_scores("resnet20", model, options, test_data=test_data, output_directory=output_directory)


PARTS = {
    "varied": run_varied_networks,
    "fashion": run_fashion_networks,
    "suite": run_suite_networks,
    "resnet": run_resnet,
}

if __name__ == "__main__":
    torch.set_flush_denormal(True)
    print_row("", ["original", "plain L2", "no data", "estimate"])
    with tempfile.TemporaryDirectory() as directory:
        for part in sys.argv[2:] or PARTS:
            PARTS[part](Path(sys.argv[1]).resolve(), Path(directory))
