"""Trained networks with their data: the suite's, or small substitutes for the quick mode."""

import argparse
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from common import create_subplots, print_table, save_figure
from sklearn.datasets import load_digits
from torch import nn

import nnslim
from nnslim.api.prune_result import LayerChange
from nnslim.pipeline.finetune import compute_penalty_epochs

TARGETS = {"mnist": "y", "letter": "lettr", "california": "median_house_value"}


class Outcome(NamedTuple):
    error: float  # 100 less the test accuracy or R², in points
    params: int
    widths: str
    epoch: int | None = None  # the one that was kept


class Task(NamedTuple):
    model: Path | nn.Module
    train: Any
    test: Any
    target: str | None = None

    def evaluate_original(self) -> Outcome:
        return Outcome(
            self._compute_error(self.model), nnslim.analyze(self.model, data=self.test, target=self.target).params, ""
        )

    def evaluate_pruned(self, **options: Any) -> Outcome:
        """Prune with `options`. The epoch is selected on held-out training samples, never on the test set."""
        with tempfile.TemporaryDirectory() as directory:
            output = Path(directory, "slim.onnx") if isinstance(self.model, Path) else None
            result = nnslim.prune(self.model, data=self.train, target=self.target, output=output, **options)
            return Outcome(
                self._compute_error(output or result.module),
                result.params.after,
                _format_widths(result.layers),
                result.epoch,
            )

    def get_default_epochs(self) -> int:
        """Return the default epoch count of `--method trimmed`."""
        return compute_penalty_epochs(
            nnslim.evaluate(self.model, data=self.train, target=self.target).results[0].rows * 4 // 5
        )

    def _compute_error(self, model: Path | nn.Module) -> float:
        return 100 - 100 * nnslim.evaluate(model, data=self.test, target=self.target).results[0].score


def _format_widths(layers: list[LayerChange]) -> str:
    """As the paper writes them: filters, then the inputs of each fully connected layer."""
    order = ("conv", "inputs", "fc")
    return "-".join(str(layer.after) for layer in sorted(layers, key=lambda layer: order.index(layer.kind)))


def parse_suite_directory(description: str | None) -> Path | None:
    """From the command line. None asks for the quick mode."""
    parser = argparse.ArgumentParser(description=description)
    choice = parser.add_mutually_exclusive_group(required=True)
    choice.add_argument("suite", nargs="?", type=Path, help="the directory of NAME.onnx, NAME_train.* and NAME_test.*")
    choice.add_argument("--quick", action="store_true", help="a few seconds on scikit-learn's 8×8 digits")
    return parser.parse_args().suite


def load_suite_task(suite: Path, name: str) -> Task:
    suffix = "npz" if name == "mnist" else "csv"
    return Task(
        suite / f"{name}.onnx", suite / f"{name}_train.{suffix}", suite / f"{name}_test.{suffix}", TARGETS[name]
    )


def train_model(model: nn.Module, x: np.ndarray, y: np.ndarray, epochs: int, lr: float) -> nn.Module:
    inputs = torch.from_numpy(x)
    labels = torch.from_numpy(y).long()
    size = 64
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, epochs * -(-len(x) // size))
    for _ in range(epochs):
        for batch in torch.randperm(len(x)).split(size):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs[batch]), labels[batch]).backward()
            optimizer.step()
            schedule.step()
    return model.eval()


def load_digit_splits(shape: tuple[int, ...]) -> tuple[tuple[np.ndarray, np.ndarray], ...]:
    """Return the training and test splits, with each sample reshaped to `shape`."""
    x, y = load_digits(return_X_y=True)
    x = (x / 16).astype(np.float32).reshape(-1, *shape)
    test = np.arange(len(y)) % 4 == 0
    return (x[~test], y[~test]), (x[test], y[test])


def create_small_task() -> Task:
    torch.manual_seed(0)
    train, test = load_digit_splits((64,))
    model = nn.Sequential(nn.Linear(64, 60), nn.ReLU(), nn.Linear(60, 40), nn.ReLU(), nn.Linear(40, 10))
    return Task(train_model(model, *train, 8, 0.02), [train], [test])


def format_errors(outcomes: list[Outcome]) -> str:
    """The mean, and each seed's."""
    values = [outcome.error for outcome in outcomes]
    return f"{np.mean(values):.2f}" + (f" ({', '.join(f'{error:.2f}' for error in values)})" if len(values) > 1 else "")


def report_by_size(name: str, outcomes: dict[str, list[Outcome]]) -> None:
    """A table, and a plot of error against parameters."""
    figure, axes = create_subplots(1, 1)
    figure.set_figwidth(5.5)
    for label, runs in outcomes.items():
        axes[0, 0].semilogx([outcome.params for outcome in runs], [outcome.error for outcome in runs], "o", label=label)
    axes[0, 0].set(xlabel="parameters", ylabel="test error, %")
    figure.legend(loc="outside right upper")
    rows = [[label, runs[0].widths, f"{runs[0].params:,}", format_errors(runs)] for label, runs in outcomes.items()]
    print_table(["network", "widths (first seed)", "parameters", "test error, %"], rows)
    save_figure(figure, name)
