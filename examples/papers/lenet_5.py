"""Train LeNet-5-Caffe (20-50-800-500), and prune it to 8-17-53-19 with the Bayesian trimmed penalty."""

from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch
from tasks import Outcome, Task, load_digit_splits, parse_suite_directory, report_by_size, train_model
from torch import nn

# Louizos et al. (2018), quoted at second hand.
L0 = Outcome(1.0, 26 * 9 + (25 * 9 + 1) * 18 + 66 * 25 + 26 * 10, "9-18-65-25")


def build_lenet(first: int, second: int, columns: int, hidden: int, padding: int = 0) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        OrderedDict(
            conv1=nn.Conv2d(1, first, 5, padding=padding),
            pool1=nn.MaxPool2d(2),
            act1=nn.ReLU(),
            conv2=nn.Conv2d(first, second, 5, padding=padding),
            pool2=nn.MaxPool2d(2),
            act2=nn.ReLU(),
            flatten=nn.Flatten(),
            fc1=nn.Linear(columns, hidden),
            act3=nn.ReLU(),
            head=nn.Linear(hidden, 10),
        )
    )


def load_images(path: Path) -> tuple[np.ndarray, np.ndarray]:
    with np.load(path) as arrays:
        return arrays["x"].reshape(-1, 1, 28, 28) / np.float32(255), arrays["y"]


def main(suite: Path | None) -> dict[str, list[Outcome]]:
    if suite:
        train, test = (load_images(suite / f"mnist_{part}.npz") for part in ("train", "test"))
        model = train_model(build_lenet(20, 50, 800, 500), *train, 4, 3e-3)
        widths = (8, 17, 53, 19)
        epochs = 15
    else:
        train, test = load_digit_splits((1, 8, 8))
        model = train_model(build_lenet(8, 16, 64, 40, padding=2), *train, 6, 0.02)
        widths = (5, 10, 25, 16)
        epochs = 3
    task = Task(model, [train], [test])
    layers = dict(zip(("conv1", "conv2", "fc1.inputs", "fc1"), widths, strict=True))
    outcomes = {"original": [task.evaluate_original()]} | ({"L0, quoted": [L0]} if suite else {})
    outcomes["trimmed-bayes"] = [task.evaluate_pruned(layer=layers, method="trimmed-bayes", epochs=epochs)]
    report_by_size("lenet_5", outcomes)
    return outcomes


if __name__ == "__main__":
    main(parse_suite_directory(__doc__))
