"""`--time` beside two baselines that get the same time for each size that they try.

pip install --no-deps torch-pruning==1.6.1
python examples/benchmarks/rivals.py SHARED [SECONDS [TASK ...]]

Both baselines learn from the teacher's outputs and from the labels, with Adam. One prunes the original in steps with
Torch-Pruning as it trains; the other trains a small network from random weights. Their sizes are multiples of
nnslim's, a factor of 1.41 apart, and the test score decides for every tool.
"""

import copy
import functools
import statistics
import sys
import time
from pathlib import Path

import torch
import torch_pruning
from suite import iterate_tasks
from torch import nn
from torch.nn import functional

import nnslim

MAX_DROP = 1
SIZE_STEP = 2**0.5
BATCH_SIZE = 256
LEARNING_RATE = 6e-3
TEMPERATURE = 2
PRUNING_STEP_COUNT = 20


def get_linear_layers(model):
    return [part for part in model.modules() if isinstance(part, nn.Linear)]


def count_parameters(model):
    return sum(tensor.numel() for layer in get_linear_layers(model) for tensor in layer.parameters())


def create_pruner(task, model, size):
    """Return a pruner that gives all hidden layers the largest common width within `size` parameters."""
    layers = get_linear_layers(model)
    inputs = layers[0].in_features
    outputs = layers[-1].out_features
    depth = len(layers) - 1
    width = max(n for n in range(1, 1024) if (inputs + outputs + depth + (depth - 1) * n) * n + outputs <= size)
    ratios = {layer: max(1 - (width + 0.5) / layer.out_features, 0) for layer in layers[:-1]}

    def compute_geometric_schedule(ratio, steps):
        return [1 - (1 - ratio) ** (step / steps) for step in range(steps + 1)]

    return torch_pruning.pruner.BasePruner(
        model,
        task.test[0][:2],
        torch_pruning.importance.GroupMagnitudeImportance(),
        pruning_ratio_dict=ratios,
        iterative_steps=PRUNING_STEP_COUNT,
        iterative_pruning_ratio_scheduler=compute_geometric_schedule,
        ignored_layers=[layers[-1]],
    )


def distill_model(task, model, seconds, pruner=None):
    """Train at a constant learning rate for half of `seconds`, while `pruner` prunes; then decay it to zero."""
    (x, y) = task.train
    original = task.module()
    with torch.no_grad():
        teacher_outputs = original(x)
    targets = teacher_outputs[:, 0] if y.is_floating_point() else (teacher_outputs / TEMPERATURE).softmax(1)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    start = time.monotonic()
    pruning_steps = 0
    while (progress := (time.monotonic() - start) / seconds) < 1:
        if (
            pruner
            and pruning_steps < PRUNING_STEP_COUNT
            and progress >= 0.5 * (pruning_steps / PRUNING_STEP_COUNT) ** 2
        ):
            pruner.step()
            optimizer = torch.optim.Adam(model.parameters(), fused=True)
            pruning_steps = pruning_steps + 1
        optimizer.param_groups[0]["lr"] = (
            LEARNING_RATE * min(1, 2 * (1 - progress)) * min(1, 20_000 / count_parameters(model)) ** 0.5
        )
        for indices in torch.randint(len(x), (20, BATCH_SIZE)):
            output = model(x[indices])
            if y.is_floating_point():
                distillation_loss = task.compute_loss(output, targets[indices])
            else:
                distillation_loss = TEMPERATURE**2 * functional.cross_entropy(output / TEMPERATURE, targets[indices])
            optimizer.zero_grad()
            (distillation_loss + task.compute_loss(output, y[indices])).backward()
            optimizer.step()
    return model


def prune_and_distill(task, size, seconds):
    model = copy.deepcopy(task.module())
    return distill_model(task, model, seconds, create_pruner(task, model, size))


def train_from_scratch(task, size, seconds):
    model = copy.deepcopy(task.module())
    pruner = create_pruner(task, model, size)
    for _ in range(PRUNING_STEP_COUNT):
        pruner.step()
    for layer in get_linear_layers(model):
        layer.reset_parameters()
    return distill_model(task, model, seconds)


def search_smallest_size(attempt, size, min_score, larger=True):
    """Decrease `size` while the score reaches `min_score`; if none does and `larger` is set, increase it."""

    def try_size(size):
        model = attempt(size)
        print(
            " ",
            attempt.func.__name__,
            count_parameters(model),
            f"{attempt.args[0].score(model):.2f}",
            file=sys.stderr,
            flush=True,
        )
        return count_parameters(model) if attempt.args[0].score(model) >= min_score else None

    best = try_size(size)
    while best and (smaller := try_size(size := size / SIZE_STEP)):
        best = smaller
    while larger and not best:
        best = try_size(size := size * SIZE_STEP)
    return best


def main(directory, seconds, names):
    torch.set_flush_denormal(True)
    print("| task | nnslim | with --inputs | from scratch | Torch-Pruning | ratio |\n|---|---:|---:|---:|---:|---:|")
    ratios = []
    for task in (task for task in iterate_tasks(directory) if task.name in names or not names):
        metric = "r2" if task.test[1].is_floating_point() else "accuracy"
        min_score = task.score(task.onnx) - MAX_DROP - 1e-9
        nnslim_sizes = {}
        for inputs in (True, False) if task.train[0].shape[1] > 100 else (True,):
            start = time.monotonic()
            path = Path(f"results/{task.name}.timed{'-inputs' * inputs}.onnx")
            path.parent.mkdir(exist_ok=True)
            options = {"max_loss": MAX_DROP, "confidence": 0.5, "metric": metric, "inputs": inputs, "time": seconds}
            nnslim_sizes[inputs] = nnslim.prune(task.onnx, output=path, **options, **task.data).params.after
            print(
                " ",
                path,
                nnslim_sizes[inputs],
                f"{task.score(path):.2f} {time.monotonic() - start:.0f} s",
                file=sys.stderr,
                flush=True,
            )
        torch.manual_seed(0)
        from_scratch_size = search_smallest_size(
            functools.partial(train_from_scratch, task, seconds=seconds), 2 * max(nnslim_sizes.values()), min_score
        )
        pruned_size = search_smallest_size(
            functools.partial(prune_and_distill, task, seconds=seconds),
            from_scratch_size / SIZE_STEP * 1.02,
            min_score,
            larger=False,
        )
        ratios.append(nnslim_sizes[True] / min(from_scratch_size, pruned_size or from_scratch_size))
        cells = (
            f"{nnslim_sizes[False]:,}" if False in nnslim_sizes else "",
            f"{nnslim_sizes[True]:,}",
            f"{from_scratch_size:,}",
            f"{pruned_size:,}" if pruned_size else "no smaller",
        )
        print(f"| {task.name} |", *(f"{cell} |" for cell in cells), f"{ratios[-1]:.2f} |", flush=True)
    print(f"Geometric mean of the ratios: {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]) / "suite", float(sys.argv[2]) if sys.argv[2:] else 120, sys.argv[3:])
