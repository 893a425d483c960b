"""A published CIFAR-10 ResNet-56 at twice the speed, beside Torch-Pruning with the same samples and minutes.

pip install --no-deps torch-pruning==1.6.1
python examples/benchmarks/lean.py DIRECTORY [timed] [untrained] [peer]

DIRECTORY holds resnet56.th of akamaster/pytorch_resnet_cifar10, its export resnet56.onnx, a networks.py whose
resnet56() takes raw pixels, and cifar_train.npz and cifar_test.npz with the arrays `x` and `y`. The first half of the
test images is for validation, and ONNX Runtime scores the other half.
"""

import copy
import runpy
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch.nn import functional

import nnslim

RESULTS = Path("results")
SECONDS = 600
SPEEDUP = 2
BATCH_SIZE = 64
LEARNING_RATE = 3e-3
TEMPERATURE = 4


def load_splits(directory):
    """Return the training, validation and test splits."""
    train, test = (np.load(directory / f"cifar_{part}.npz") for part in ("train", "test"))
    return (train["x"], train["y"]), *zip(np.split(test["x"], 2), np.split(test["y"], 2), strict=True)


def prune_with_nnslim(directory, path, **options):
    data, val, _ = load_splits(directory)
    nnslim.prune(directory / "resnet56.onnx", data=data, val=val, threads=1, output=path, **options)


def prune_with_time_budget(directory, path):
    prune_with_nnslim(directory, path, speedup=SPEEDUP, time=SECONDS)


def prune_without_training(directory, path):
    prune_with_nnslim(directory, path, max_loss=1, metric="accuracy", goal="latency")


def export_model(model, path):
    axes = {"x": {0: "rows"}}
    example = (torch.zeros(1, 3, 32, 32),)
    torch.onnx.export(model.eval(), example, path, input_names=["x"], dynamic_axes=axes, dynamo=False)


def measure_speedup(directory, path, repeat=10):
    return nnslim.bench(directory / "resnet56.onnx", path, threads=1, repeat=repeat).results[1].speedup.value


def prune_with_torch_pruning(directory, path):
    """Taylor importance on each block's inner channels, in multiples of 8; then distillation with Adam."""
    import torch_pruning as tp

    end = time.monotonic() + SECONDS
    original = runpy.run_path(str(directory / "networks.py"))["resnet56"]().eval()
    state_dict = torch.load(directory / "resnet56.th", "cpu")["state_dict"]
    original.load_state_dict({name.removeprefix("module."): tensor for name, tensor in state_dict.items()})
    x, y = map(torch.tensor, load_splits(directory)[0])
    x = x.float()
    y = y.long()
    functional.cross_entropy(original(x[:256]), y[:256]).backward()
    for keep_fraction in (0.5, 0.4, 0.25):
        model = copy.deepcopy(original)
        for parameter, original_parameter in zip(model.parameters(), original.parameters(), strict=True):
            parameter.grad = original_parameter.grad.clone()
        stream = [model.conv1, model.linear, *(part for name, part in model.named_modules() if name.endswith("conv2"))]
        inner = {part: part.out_channels for name, part in model.named_modules() if name.endswith(".conv1")}
        ratios = {
            part: 1 - (8 * max(1, round(keep_fraction * width / 8)) + 0.5) / width for part, width in inner.items()
        }
        settings = {"pruning_ratio_dict": ratios, "ignored_layers": stream}
        tp.pruner.BasePruner(model, x[:2], tp.importance.GroupTaylorImportance(), **settings).step()
        export_model(model, path)
        if measure_speedup(directory, path, 3) >= SPEEDUP:
            break
    with torch.no_grad():
        teacher_probabilities = torch.cat([original(part) for part in x.split(BATCH_SIZE)]).div(TEMPERATURE).softmax(1)
    optimizer = torch.optim.Adam(model.train().parameters(), fused=True)
    start = time.monotonic()
    padded = functional.pad(x, [4] * 4, "replicate")
    while (progress := (time.monotonic() - start) / (end - start)) < 1:
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(20 * progress, 1 - progress)
        indices = torch.randint(len(x), (BATCH_SIZE,))
        (top, left) = torch.randint(9, (2,))
        batch = padded[indices, :, top : top + 32, left : left + 32]
        batch[::2] = batch[::2].flip(3)
        output = model(batch)
        distillation_loss = TEMPERATURE**2 * functional.cross_entropy(
            output / TEMPERATURE, teacher_probabilities[indices]
        )
        optimizer.zero_grad()
        (distillation_loss + functional.cross_entropy(output, y[indices])).backward()
        optimizer.step()
    export_model(model, path)


def compute_accuracy(path, x, y):
    session = onnxruntime.InferenceSession(path)
    logits = [session.run(None, {"x": part})[0] for part in np.split(x.astype("f"), 100)]
    return 100 * np.mean(np.concatenate(logits).argmax(1) == y)


def main(directory, names):
    RESULTS.mkdir(exist_ok=True)
    torch.manual_seed(0)
    test_split = load_splits(directory)[2]
    print(f"original: {compute_accuracy(directory / 'resnet56.onnx', *test_split):.2f}")
    methods = {"timed": prune_with_time_budget, "untrained": prune_without_training, "peer": prune_with_torch_pruning}
    for name, prune_model in methods.items():
        if names and name not in names:
            continue
        start = time.monotonic()
        path = RESULTS / f"resnet56.{name}.onnx"
        prune_model(directory, path)
        seconds = time.monotonic() - start
        accuracy = compute_accuracy(path, *test_split)
        speedup = measure_speedup(directory, path)
        print(f"{name}: {accuracy:.2f}, {speedup:.2f}x, {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    with warnings.catch_warnings(action="ignore"):
        main(Path(sys.argv[1]), sys.argv[2:])
