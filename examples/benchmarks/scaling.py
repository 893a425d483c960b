"""CPU seconds of every command on one core, and how they grow with ten times the rows or the depth.

python examples/benchmarks/scaling.py [functions] [data] [shell] [deep] [wide] [large] [torch]

`torch` adds the PyTorch form to `functions`. `large` writes a 3 GB model.
Memory is the peak of anonymous memory, which only Linux reports.
"""

import gc
import itertools
import json
import os
import re
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper
from PIL import Image
from scipy.io import wavfile
from torch import nn

import nnslim

FORMATS = {"ONNX": ".onnx", "PyTorch": ".pt"}
REPEAT_TIMEOUT_SECONDS = 1  # a command is not repeated once its runs total this many seconds
STREAM, HIDDEN = 4096, 2048  # of the large model
DATA = {"data": "rows.csv", "target": "label"}
COMMANDS = {
    "analyze": DATA,
    "prune": DATA | {"pct": 0.5},
    "prune --epochs": DATA | {"pct": 0.5, "epochs": 1},
    "prune --max-loss": DATA | {"max_loss": 5},
    "prune --kind all": DATA | {"max_params": "50%", "kind": "all"},
    "prune --goal latency": DATA | {"max_loss": 5, "goal": "latency"},
    "prune --int8": DATA | {"max_loss": 5, "int8": True},
    "prune --time 2s": DATA | {"pct": 0.5, "time": "2s"},
    "eval": DATA,
    "bench": DATA | {"repeat": 3},
    "sweep": DATA | {"cuts": "30%,60%"},
    "quantize": DATA | {"max_loss": 5},
}


@dataclass(frozen=True)
class Case:
    rows: int = 2000
    features: int = 16
    width: int = 64
    depth: int = 3
    classes: int = 4

    def write(self, formats=FORMATS):
        """Write an orthogonally initialized network, and samples labeled by its predictions."""
        torch.manual_seed(0)
        widths = [self.features, *[self.width] * self.depth, self.classes]
        layers = [nn.Linear(before, after) for before, after in itertools.pairwise(widths)]
        for layer in layers:
            nn.init.orthogonal_(layer.weight, 1.1)
            nn.init.zeros_(layer.bias)
        model = nn.Sequential(*[part for layer in layers for part in (layer, nn.Tanh())][:-1]).eval()
        x = torch.randn(self.rows, self.features).round(decimals=3)
        self.write_rows(x, model(x).argmax(1))
        self.save(model, x[:2], formats)

    def write_rows(self, x, labels):
        header = ",".join([*(f"x{column}" for column in range(self.features)), "label"])
        np.savetxt("rows.csv", np.column_stack([x, labels]), "%g", ",", header=header, comments="")

    def save(self, model, x, formats):
        if "PyTorch" in formats:
            torch.save(model, "model.pt")
        torch.onnx.export(model, (x,), "model.onnx", input_names=["x"], dynamic_axes={"x": [0]}, dynamo=False)


class JsonLines(Case):
    options: ClassVar = {"data": "rows.jsonl", "target": "label"}

    def write_rows(self, x, labels):
        names = [*(f"x{column}" for column in range(self.features)), "label"]
        rows = ([*row, label] for row, label in zip(x.tolist(), labels.tolist(), strict=True))
        Path("rows.jsonl").write_text("".join(json.dumps(dict(zip(names, row, strict=True))) + "\n" for row in rows))


@dataclass(frozen=True)
class Images(Case):
    """A convolutional network, and a directory of noise with no labels."""

    rows: int = 100
    width: int = 16
    options: ClassVar = {"data": "media", "preprocess": "prepare.py:prepare", "force": True}
    shape: ClassVar = (3, 16, 16)
    prepare: ClassVar = "np.asarray(sample, np.float32).transpose(2, 0, 1) / 255"

    def write(self, formats=FORMATS):
        torch.manual_seed(0)
        shutil.rmtree("media", ignore_errors=True)
        Path("media").mkdir()
        for index in range(self.rows):
            self.write_file(f"media/{index}", np.random.default_rng(index))
        Path("prepare.py").write_text(f"import numpy as np\ndef prepare(sample, *_):\n    return {self.prepare}\n")
        convolution = nn.Conv2d if len(self.shape) == 3 else nn.Conv1d
        widths = itertools.pairwise([self.shape[0], *[self.width] * self.depth])
        layers = [convolution(*pair, 3, padding=1) for pair in widths]
        for layer in layers:
            nn.init.orthogonal_(layer.weight, 1.1)
        head = nn.Flatten(2), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(self.width, self.width), nn.Tanh()
        model = nn.Sequential(
            *(part for layer in layers for part in (layer, nn.Tanh())), *head, nn.Linear(self.width, 4)
        )
        self.save(model.eval(), torch.zeros(2, *self.shape), formats)

    def write_file(self, stem, rng):
        Image.fromarray(rng.integers(256, size=(*self.shape[1:], 3), dtype=np.uint8)).save(f"{stem}.png")


class AudioClips(Images):
    shape: ClassVar = (1, 256)
    prepare: ClassVar = "np.asarray(sample, np.float32)[None]"

    def write_file(self, stem, rng):
        wavfile.write(f"{stem}.wav", 16_000, rng.integers(-9999, 9999, self.shape[1], np.int16))


SMALL = Case()
LARGE = Case(20_000, 128, 512, 3)
SCALED_CASES = {f"10x {name}": replace(SMALL, **{name: 10 * getattr(SMALL, name)}) for name in ("rows", "depth")}


def run_in_python(command, model, options):
    name = command.split()[0]
    getattr(nnslim, "evaluate" if name == "eval" else name)(model, **options)


def build_command_line(command, model, options):
    flags = [f"--{name.replace('_', '-')}{'' if value is True else f'={value}'}" for name, value in options.items()]
    return [sys.executable, "-m", "nnslim", command.split()[0], model, *flags]


def run_in_shell(command, model, options):
    subprocess.run(build_command_line(command, model, options), check=True, capture_output=True)


def get_cpu_seconds():
    return sum(sum(resource.getrusage(scope)[:2]) for scope in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def time_commands(run, cases, commands, repeats=3, formats=FORMATS):
    """Seconds for each command and format, in each case."""
    seconds = {}
    for name, case in cases.items():
        case.write(formats)
        for command, format_name in itertools.product(commands, formats):
            runs = []
            while len(runs) < repeats and sum(runs) < REPEAT_TIMEOUT_SECONDS:
                shutil.rmtree("model.sweep", ignore_errors=True)  # or the sweep would resume
                gc.collect()  # or the previous case's garbage collection is timed
                start = get_cpu_seconds()
                run(command, f"model{FORMATS[format_name]}", commands[command])
                runs.append(get_cpu_seconds() - start)
            seconds.setdefault((command, format_name), {})[name] = statistics.median(runs)
            print(f"{name}, {command}, {format_name}: {statistics.median(runs):.2f} s", file=sys.stderr)
    return seconds


def print_timings(title, seconds, ratios=()):
    """Cases named in `ratios` are shown as multiples of the first."""
    first, *_ = names = list(next(iter(seconds.values())))
    print(f"\n| {title} | format | {' | '.join(names)} |\n|---|---|{'---:|' * len(names)}")
    for (command, format_name), row in seconds.items():
        cells = (f"{row[name] / row[first]:.1f}x" if name in ratios else f"{row[name]:.2f} s" for name in names)
        print(f"| `{command}` | {format_name} | {' | '.join(cells)} |", flush=True)


def generate_large_model(directory, gigabytes):
    """Residual blocks, written a tensor at a time."""
    rng = np.random.default_rng(0)
    nodes = []
    tensors = []
    value = "x"
    with (directory / "big.data").open("wb") as file:
        for block in range(round(gigabytes * 1e9 / (8 * STREAM * HIDDEN))):
            for name, shape in ((f"up{block}", (STREAM, HIDDEN)), (f"down{block}", (HIDDEN, STREAM))):
                weight = (rng.random(shape, np.float32) - 0.5) / shape[0] ** 0.5
                tensor = TensorProto(name=name, dims=shape, data_type=TensorProto.FLOAT, data_location="EXTERNAL")
                for key, entry in {"location": "big.data", "offset": file.tell(), "length": weight.nbytes}.items():
                    tensor.external_data.add(key=key, value=str(entry))
                weight.tofile(file)
                tensors.append(tensor)
            nodes += [
                helper.make_node("MatMul", [value, f"up{block}"], [f"wide{block}"]),
                helper.make_node("Relu", [f"wide{block}"], [f"active{block}"]),
                helper.make_node("MatMul", [f"active{block}", f"down{block}"], [f"change{block}"]),
                helper.make_node("Add", [value, f"change{block}"], [value := f"stream{block}"]),
            ]
    ends = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", STREAM])] for name in ("x", value))
    graph = helper.make_graph(nodes, "big", *ends, tensors)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), directory / "big.onnx"
    )
    np.savez(directory / "rows.npz", x=rng.standard_normal((1000, STREAM), np.float32))
    return (directory / "big.data").stat().st_size


def measure_peak_memory(directory, command):
    start = time.perf_counter()
    peak = 0
    process = subprocess.Popen(
        [sys.executable, "-m", "nnslim", *command.split()], cwd=directory, stdout=subprocess.DEVNULL
    )
    while process.poll() is None:
        match = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
        peak = max(peak, 1024 * int(match[1]) if match else 0)
        time.sleep(0.01)
    if process.returncode:
        sys.exit(process.returncode)
    return peak, time.perf_counter() - start


def benchmark_large_model(gigabytes=3):
    size = generate_large_model(Path(), gigabytes)
    for command in ("analyze big.onnx", "prune big.onnx --pct 0.25 --data rows.npz"):
        peak, seconds = measure_peak_memory(Path(), command)
        print(f"{command}: {peak / 1e6:,.0f} MB, {peak / size:.2f} of {size / 1e9:.2f} GB, {seconds:.0f} s", flush=True)


def benchmark_wide_layers():
    """Commands on layers that are far wider than the sample count, and on many rare classes."""
    data = "prune model.onnx --data rows.csv --target label"
    cases = [(Case(500, 16, width, 1), f"{data} --pct 0.5") for width in (2048, 8192)]
    cases += [(Case(500, features, 64, 1), f"{data} --layer inputs=90%") for features in (2000, 20_000)]
    many = Case(10_000, 32, 128, 1, classes=1000)
    cases += [(many, f"{data} --val rows.csv --pct 0.5{metric}") for metric in (" --metric accuracy", "")]
    for case, command in cases:
        case.write(["ONNX"])
        start = get_cpu_seconds()
        (peak, _) = measure_peak_memory(Path(), command)
        print(f"{case}, {command}: {get_cpu_seconds() - start:.1f} s, {peak / 1e6:,.0f} MB", flush=True)


def main(parts):
    formats = [*FORMATS] if "torch" in parts else ["ONNX"]
    warmup_commands = {command: COMMANDS[command] for command in ("analyze", "prune --epochs", "sweep")}
    time_commands(
        run_in_python, {"imports and caches": Case(200, 8, 16, 1)}, warmup_commands, repeats=1, formats=formats
    )
    if "functions" in parts:
        print_timings(
            "Python function",
            time_commands(run_in_python, {"small": SMALL, **SCALED_CASES}, COMMANDS, formats=formats),
            SCALED_CASES,
        )
    if "data" in parts:
        for kind in (Images, AudioClips, JsonLines):
            cases = {"small": (small := kind()), "10x rows": replace(small, rows=10 * small.rows)}
            cases["10x depth"] = replace(small, depth=10 * small.depth)
            commands = {"prune": small.options | {"pct": 0.5, "kind": "fc,conv"}, "eval": small.options}
            print_timings(kind.__name__, time_commands(run_in_python, cases, commands, formats=["ONNX"]), SCALED_CASES)
    if "shell" in parts:
        plain = {command: options for command, options in COMMANDS.items() if " " not in command}
        print_timings("command line", time_commands(run_in_shell, {"small": SMALL, "large": LARGE}, plain, repeats=1))
    if "deep" in parts:
        cases = {f"{depth:,} layers": Case(2, 16, 16, depth - 1) for depth in (100, 1000)}
        commands = {"analyze": {}, "prune": {"pct": 0.25}}
        print_timings("without data", time_commands(run_in_python, cases, commands), ["1,000 layers"])
    if "wide" in parts:
        benchmark_wide_layers()
    if "large" in parts:
        benchmark_large_model()


if __name__ == "__main__":
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings(action="ignore"):
        os.chdir(directory)
        os.environ["XDG_STATE_HOME"] = f"{directory}/state"
        main(sys.argv[1:] or ["functions", "data", "shell", "deep", "wide"])
