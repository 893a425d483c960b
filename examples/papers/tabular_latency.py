"""The latency saved by the tabular study's pruning ratios, in ONNX Runtime and in PyTorch.

python examples/papers/tabular_latency.py [--quick] [E1 E2 E3]

Speed does not depend on the weights' values, so the networks are untrained and only sliced.
"""

import argparse
import tempfile
import warnings
from pathlib import Path

import torch
from common import print_table
from tabular_networks import E1, E2, E3, PRUNING_RATIOS

import nnslim

FULL = {"E1": (E1, (128, 206)), "E2": (E2, (4, 80, 5)), "E3": (E3, (2, 64, 16))}
QUICK = {
    "E1": (E1, (128, 206)),
    "E2": (lambda: E2(width=16, blocks=1, convolutions=1), (4, 8, 5)),
    "E3": (lambda: E3(width=20, hidden=120, blocks=1), (2, 8, 16)),
}
HEADER = "network", "runtime", "parameters", "fewer", "fewer multiply-adds", "ms", "pruned, ms", "less time", "ratio"


def measure_latency(name, model, shape, repeat, temporary_directory):
    x = torch.randn(shape)
    (layers, ratio) = PRUNING_RATIOS[name]
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model, (x,), exported := temporary_directory / f"{name}.onnx", input_names=["x"], dynamo=False
        )
    setup = {"input_shape": shape}
    prune_options = {"layer": layers, "pct": ratio, "method": "l2", "repair": False, **setup}
    module = nnslim.prune(model, **prune_options)
    file = nnslim.prune(exported, **prune_options)
    params_reduction, macs_reduction = (
        1 - change.after / change.before for change in (module.params, module.multiply_adds)
    )
    sizes = f"{module.params.before:,}", f"{params_reduction:.1%}", f"{macs_reduction:.1%}"
    for runtime, pair in {"ONNX Runtime": (exported, file.output), "PyTorch": (model, module.module)}.items():
        before, after = nnslim.bench(*pair, batch=shape[0], threads=1, repeat=repeat, **setup).results
        speedups = after.speedup.value, after.speedup.low, after.speedup.high
        saved, low, high = (1 - 1 / (speedup or float("nan")) for speedup in speedups)  # too few runs give no interval
        interval = f"{saved:.1%} ({low:.1%} to {high:.1%})"
        yield name, runtime, *sizes, before.mean_ms, after.mean_ms, interval, f"{saved / macs_reduction:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=list(FULL), help="E1, E2 or E3; all by default")
    parser.add_argument("--quick", action="store_true", help="small E2 and E3, and few runs")
    parser.add_argument("--repeat", type=int, default=10, help="timed runs of each model")
    options = parser.parse_args()
    torch.manual_seed(0)
    rows = []
    for name in options.networks:
        build, shape = (QUICK if options.quick else FULL)[name]
        with tempfile.TemporaryDirectory() as directory:
            rows += measure_latency(
                name, build().eval(), shape, 2 if options.quick else options.repeat, Path(directory)
            )
    print_table(HEADER, rows)


if __name__ == "__main__":
    main()
