"""CPU seconds of each kind of model and data, as a Python function and as a command, at two sizes.

python examples/benchmarks/feature_scaling.py [FEATURE ...]

A FEATURE is a part of a row's name. Needs transformers, pandas and peft.
"""

import gzip
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import peft
import torch
import transformers
from PIL import Image
from scaling import DATA, Case, Images, build_command_line, get_cpu_seconds, run_in_python, run_in_shell
from torch import nn

GRID_SIZE, CELL_SIZE = 6, 8  # of the detector
ARCHITECTURE = """from torch import nn
def build():
    return nn.Sequential(*[part for _ in range({depth}) for part in (nn.Linear(16, 16), nn.Tanh())], nn.Linear(16, 4))
"""


def export_module(module, inputs, output_names=None):
    axes = {name: [0] for name in inputs}
    names = {"input_names": list(inputs), "output_names": output_names}
    torch.onnx.export(module.eval(), tuple(inputs.values()), "model.onnx", dynamic_axes=axes, dynamo=False, **names)


class CompressedTable(Case):
    def write_rows(self, x, labels):
        super().write_rows(x, labels)
        Path("rows.csv.gz").write_bytes(gzip.compress(Path("rows.csv").read_bytes()))


class DataFrameTable(Case):
    """The function gets a DataFrame, and the command the Parquet file that it is read from."""

    def write_rows(self, x, labels):
        super().write_rows(x, labels)
        pd.read_csv("rows.csv").to_parquet("rows.parquet")


class TimeSeries(Case):
    """Time-ordered rows without labels, with a rare flag and one that is never set."""

    def write_rows(self, x, labels):
        rows = torch.stack([x.roll(shift, 0) for shift in range(8)]).mean(0) * 8**0.5
        rows[:, 0], rows[:, 1] = torch.arange(len(rows)) % 50 == 0, 0
        np.save("rows.npy", rows)


class StreamingCell(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.update, self.head = nn.Linear(24, 64), nn.Linear(64, 8), nn.Linear(64, 2)

    def forward(self, x, state):
        hidden = self.hidden(torch.cat([x, state], 1)).tanh()
        return self.head(hidden), self.update(hidden).tanh()


class Stream(Case):
    @torch.no_grad()
    def write(self, formats=()):
        torch.manual_seed(0)
        model, x, states = StreamingCell(), torch.randn(self.rows, 16), [torch.zeros(1, 8)]
        for row in x[:-1]:
            states.append(model(row[None], states[-1])[1])
        np.savez("rows.npz", x=x, state=torch.cat(states))
        export_module(model, {"x": x[:2], "state": torch.zeros(2, 8)}, ["y", "state_out"])


class AveragedCheckpoint(Case):
    def write(self, formats=()):
        torch.manual_seed(0)
        source = ARCHITECTURE.format(depth=self.depth)
        name = f"net{self.depth}.py"  # an imported hook is cached by its path
        Path(name).write_text(source)
        exec(source, namespace := {})
        weights, averaged = (namespace["build"]().state_dict() for _ in range(2))
        torch.save({"state_dict": weights, "state_dict_ema": averaged, "epoch": 3}, "model.ckpt")
        np.save("rows.npy", torch.randn(self.rows, 16))


class CellDetector(nn.Module):
    """Reports the grid cells in which one color is bright, in the output layout of YOLOv8."""

    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 24, CELL_SIZE, CELL_SIZE, bias=False), nn.Conv2d(24, 3, 1)
        colors = torch.eye(3).repeat(8, 1)[:, :, None, None]
        self.stem.weight.data = (colors + 0.01 * torch.randn_like(self.stem.weight)) / CELL_SIZE**2
        self.head.weight.data = 1.5 * colors.transpose(0, 1).contiguous()
        self.head.bias.data.fill_(-7)
        centers = CELL_SIZE * (torch.cartesian_prod(*2 * [torch.arange(GRID_SIZE)]).flip(1).T + 0.5)
        self.register_buffer("anchors", torch.cat([centers, torch.full_like(centers, CELL_SIZE)]))

    def forward(self, images):
        scores = self.head(self.stem(images).relu()).flatten(2).sigmoid()
        return torch.cat([self.anchors + 0 * scores[:, :1], scores], 1)


@dataclass(frozen=True)
class Detections(Case):
    rows: int = 100

    def write(self, formats=()):
        torch.manual_seed(0)
        rng, size = np.random.default_rng(0), GRID_SIZE * CELL_SIZE
        shutil.rmtree("set", ignore_errors=True)
        for name in ("images", "labels"):
            Path("set", name).mkdir(parents=True)
        for index in range(self.rows):
            pixels = rng.integers(20, size=(size, size, 3), dtype=np.uint8)
            (row, column), color = rng.integers(GRID_SIZE, size=2), rng.integers(3)
            pixels.reshape(GRID_SIZE, CELL_SIZE, GRID_SIZE, CELL_SIZE, 3)[row, :, column, :, color] = 230
            Image.fromarray(pixels).save(f"set/images/{index}.png")
            box = np.array([column + 0.5, row + 0.5, 1, 1]) / GRID_SIZE
            Path(f"set/labels/{index}.txt").write_text(" ".join(map(str, [color, *box])))
        Path("prepare.py").write_text(f"import numpy as np\ndef prepare(sample):\n    return {Images.prepare}\n")
        export_module(CellDetector(), {"images": torch.zeros(2, 3, size, size)})


@dataclass(frozen=True)
class Sentences(Case):
    """A sentence encoder with random weights, and random texts."""

    rows: int = 200
    vocabulary_size: int = 1000
    width: int = 32
    depth: int = 2

    def write(self, formats=()):
        torch.manual_seed(0)
        words = [
            "[PAD]",
            "[UNK]",
            "[CLS]",
            "[SEP]",
            "[MASK]",
            *(f"w{index}" for index in range(self.vocabulary_size - 5)),
        ]
        sizes = {
            "hidden_size": self.width,
            "intermediate_size": 64,
            "num_attention_heads": 2,
            "num_hidden_layers": self.depth,
        }
        shutil.rmtree("encoder", ignore_errors=True)
        config = transformers.BertConfig(vocab_size=len(words), initializer_range=0.2, **sizes)
        transformers.BertModel(config).save_pretrained("encoder")
        transformers.BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained("encoder")
        modules = [("", "Transformer"), ("pooling", "Pooling")]
        entries = [{"path": path, "type": f"sentence_transformers.models.{name}"} for path, name in modules]
        Path("encoder/modules.json").write_text(json.dumps(entries))
        Path("encoder/pooling").mkdir(exist_ok=True)
        Path("encoder/pooling/config.json").write_text(json.dumps({"pooling_mode_mean_tokens": True}))
        rng = np.random.default_rng(0)
        texts = (" ".join(rng.choice(words[5:], rng.integers(4, 16))) for _ in range(self.rows))
        Path("texts.txt").write_text("\n".join(texts))


class AdaptedSentences(Sentences):
    def write(self, formats=()):
        super().write(formats)
        config = peft.LoraConfig(target_modules=["query", "value"], init_lora_weights=False)
        peft.get_peft_model(transformers.BertModel.from_pretrained("encoder"), config).save_pretrained("encoder")


DETECTIONS = {"data": "set/images", "preprocess": "prepare.py:prepare"}
TIMED = DATA | {"max_loss": 5, "time": "4s"}
# By name: the case, the field that grows, the command, the model and the options.
FEATURES = {
    "`prune` without data": (Case(), "depth", "prune", "model.onnx", {"pct": 0.5}),
    "`.csv.gz`": (CompressedTable(), "rows", "eval", "model.onnx", DATA | {"data": "rows.csv.gz"}),
    "DataFrame, Parquet": (DataFrameTable(), "rows", "eval", "model.onnx", DATA | {"data": "rows.parquet"}),
    "time series, flags": (TimeSeries(), "rows", "prune", "model.onnx", {"data": "rows.npy", "max_loss": 5}),
    "streaming model": (Stream(), "rows", "prune", "model.onnx", {"data": "rows.npz", "max_loss": 5}),
    "EMA checkpoint": (AveragedCheckpoint(), "depth", "prune", "model.ckpt", {"data": "rows.npy", "pct": 0.5}),
    "`--time 4s`": (Case(), "rows", "prune", "model.onnx", TIMED),
    "`--time 4s --pareto`": (Case(), "rows", "prune", "model.onnx", TIMED | {"pareto": "front"}),
    "`--time 4s --resume`": (Case(), "rows", "prune", "model.onnx", TIMED | {"resume": True, "output": "resumed.onnx"}),
    "`prune --int8`": (Case(), "depth", "prune", "model.onnx", DATA | {"max_loss": 5, "int8": True}),
    "`quantize`, convolutions": (Images(), "depth", "quantize", "model.onnx", Images.options | {"max_loss": 5}),
    "detector, `eval`": (Detections(), "rows", "eval", "model.onnx", DETECTIONS),
    "detector, `prune`": (Detections(), "rows", "prune", "model.onnx", DETECTIONS | {"pct": 0.5, "kind": "conv"}),
    "sentence encoder, `quantize`": (Sentences(), "rows", "quantize", "encoder", {"data": "texts.txt"}),
    "LoRA adapter": (AdaptedSentences(), "depth", "prune", "encoder", {"data": "texts.txt", "pct": 0.5}),
    "4-bit embedding table": (
        Sentences(vocabulary_size=20_000, width=64),
        "vocabulary_size",
        "prune",
        "encoder",
        {"data": "texts.txt", "layer": "embeddings.word_embeddings.bits=4", "int8": True, "output": "packed.onnx"},
    ),
    "embedding rank": (
        Sentences(),
        "rows",
        "prune",
        "encoder",
        {"data": "texts.txt", "layer": "embeddings.word_embeddings.rank=8", "output": "ranked.onnx"},
    ),
}


def kill_timed_run(model, options):
    """Leave the saved state of a run that was killed."""
    Path(options["output"]).unlink(missing_ok=True)
    options = {name: value for name, value in options.items() if name != "resume"} | {"time": "60s"}
    with subprocess.Popen(build_command_line("prune", model, options), stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not Path(f"{options['output']}.resume/state.json").exists():
            time.sleep(0.1)
        process.kill()


def measure_feature(case, run, command, model, options):
    case.write(["ONNX"])
    if isinstance(case, AveragedCheckpoint):
        options = options | {"arch": f"net{case.depth}.py:build"}
    if isinstance(case, DataFrameTable) and run is run_in_python:
        options = options | {"data": pd.read_parquet(options["data"])}
    if options.get("resume"):
        kill_timed_run(model, options)
    shutil.rmtree("front", ignore_errors=True)
    start = get_cpu_seconds()
    run(command, model, options)
    return get_cpu_seconds() - start


def main(patterns):
    for name in ("`--time 4s --pareto`", "sentence encoder, `quantize`"):  # imports and caches
        case, _, *arguments = FEATURES[name]
        measure_feature(case, run_in_python, *arguments)
    print("| feature | grows | function | 10 times | command | 10 times |\n|---|---|---:|---:|---:|---:|")
    for name, (case, field, *arguments) in FEATURES.items():
        if patterns and not any(pattern in name for pattern in patterns):
            continue
        cells = [name, "samples" if field == "rows" else field.replace("_", " ")]
        for run in (run_in_python, run_in_shell):
            sizes = case, replace(case, **{field: 10 * getattr(case, field)})
            small_seconds, large_seconds = (measure_feature(size, run, *arguments) for size in sizes)
            cells += [f"{small_seconds:.2f} s", f"{large_seconds / small_seconds:.1f}"]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings(action="ignore"):
        os.chdir(directory)
        os.environ |= {"XDG_STATE_HOME": f"{directory}/state", "OMP_NUM_THREADS": "1"}
        main(sys.argv[1:])
