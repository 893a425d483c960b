"""The smallest network within 1 point of the original: nnslim beside Torch-Pruning and onnxsim.

pip install --no-deps torch-pruning==1.6.1 onnxsim==0.8.1
python examples/benchmarks/peers.py DIRECTORY

The test score picks the size for every tool. The models and the plot go to results/. The peers' searches are slow,
so a later run takes them from there.
"""

import copy
import functools
import itertools
import json
import math
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

import onnx
import onnxsim
import torch
import torch_pruning
from matplotlib.figure import Figure
from suite import BATCH_SIZE, ORIGINAL_EPOCHS, iterate_tasks

import nnslim

RESULTS = Path("results")
MAX_DROP = 1
KEEP_RATIO_STEP = 0.9
MAX_FAILURES = 3
CALIBRATION_SAMPLE_COUNT = 16_000
LEARNING_RATES = (5e-3, 1e-3)
SCOPES = {"per layer": False, "global": True}
COLORS = {"Torch-Pruning": "#d55e00", "onnxsim": "#e69f00", "nnslim": "#0072b2"}


@dataclass
class Point:
    params: int
    score: float
    model: object


@dataclass
class Entry:
    tool: str
    setting: str
    epochs: int
    best: Point
    curve: list[tuple[int, float]]
    scratch: float | None = None  # test score of the same widths trained from scratch


def search_smallest_model(prune_model, min_score):
    """Raise the pruning ratio until `MAX_FAILURES` consecutive ratios miss `min_score` or remove nothing more.

    `prune_model(ratio)` yields one or more attempts.
    """
    curve = []
    best = None
    failure_count = 0
    while failure_count < MAX_FAILURES:
        attempts = []
        for point in prune_model(1 - KEEP_RATIO_STEP ** (len(curve) + 1)):
            attempts.append(point)
            if point.score >= min_score:
                break
        point = max(attempts, key=lambda attempt: attempt.score)
        failure_count = (
            0 if point.score >= min_score and not (best and point.params >= best.params) else failure_count + 1
        )
        best = best if failure_count else point
        curve.append((point.params, point.score))
    return best, curve


def prune_with_torch_pruning(task, original, importance, global_pruning, epochs, ratio):
    model = copy.deepcopy(original)
    pruner = torch_pruning.pruner.BasePruner(
        model, task.test[0][:2], importance, global_pruning, ratio, ignored_layers=[model.head]
    )
    for parameter, original_parameter in zip(model.parameters(), original.parameters(), strict=True):
        parameter.grad = original_parameter.grad.clone()
    pruner.step()
    params = sum(weight.numel() for weight in model.parameters())
    for result in (task.fit(copy.deepcopy(model), lr) for lr in LEARNING_RATES) if epochs else [model]:
        yield Point(params, task.score(result), result)


def prune_with_onnxsim(task, wanda, global_pruning, ratio):
    model = onnx.load(task.onnx)
    batches = [{model.graph.input[0].name: task.train[0][:CALIBRATION_SAMPLE_COUNT].numpy()}]
    if wanda:
        pruned = onnxsim.apply_structured_wanda_pruning(model, batches, sparsity=ratio, global_sparsity=global_pruning)
    else:
        pruned = onnxsim.apply_structured_pruning(model, ratio, global_sparsity=global_pruning)
    pruned = onnxsim.apply_pruning_finetune(model, pruned, batches)
    layers = {name for node in pruned.graph.node if node.op_type == "Gemm" for name in node.input}
    params = sum(math.prod(tensor.dims) for tensor in pruned.graph.initializer if tensor.name in layers)
    yield Point(params, task.score(pruned.SerializeToString()), pruned)


def iterate_peer_settings(task):
    original = task.module()
    for x, y in zip(*(part[:CALIBRATION_SAMPLE_COUNT].split(8 * BATCH_SIZE) for part in task.train), strict=True):
        task.compute_loss(original(x), y).backward()  # Taylor importance reads the summed gradients
    importances = {
        "magnitude": torch_pruning.importance.GroupMagnitudeImportance(),
        "Taylor": torch_pruning.importance.GroupTaylorImportance(),
    }
    for scope, global_pruning in SCOPES.items():
        for (name, importance), epochs in itertools.product(importances.items(), (0, 1)):
            prune_model = functools.partial(
                prune_with_torch_pruning, task, original, importance, global_pruning, epochs
            )
            yield "Torch-Pruning", f"{name}, {scope}", epochs, prune_model
        for name, wanda in {"magnitude": False, "Wanda": True}.items():
            yield "onnxsim", f"{name}, {scope}", 0, functools.partial(prune_with_onnxsim, task, wanda, global_pruning)


def search_peer_entries(task, min_score):
    """Each peer's best setting, without and with training."""
    best_entries = {}
    for tool, setting, epochs, prune_model in iterate_peer_settings(task):
        best, curve = search_smallest_model(prune_model, min_score)
        print(task.name, tool, setting, epochs, best and best.params, file=sys.stderr, flush=True)
        if best and ((tool, epochs) not in best_entries or best.params < best_entries[tool, epochs].best.params):
            best_entries[tool, epochs] = Entry(tool, setting, epochs, best, curve)
    for entry in best_entries.values():
        model = entry.best.model
        path = RESULTS / f"{task.name}.{entry.tool}.{entry.epochs}.onnx"
        if isinstance(model, torch.nn.Module):
            task.export(model, path)
        else:
            onnx.save(model, path)
        entry.best.model = str(path)
    return list(best_entries.values())


def load_peer_entries(task):
    if not (file := RESULTS / f"{task.name}.peers.json").exists():
        entries = search_peer_entries(task, task.score(task.onnx) - MAX_DROP - 1e-9)
        file.write_text(json.dumps([*map(asdict, entries)]))
    return [Entry(**entry | {"best": Point(**entry["best"])}) for entry in json.loads(file.read_text())]


def create_nnslim_entry(task, epochs, inputs):
    path = RESULTS / f"{task.name}.nnslim{'-inputs' * inputs}.{epochs}.onnx"
    result = nnslim.prune(task.onnx, kind="fc", inputs=inputs, epochs=epochs, output=path, **task.budget, **task.data)
    widths = {layer.name: layer.after for layer in result.layers}
    retrain_options = {"retrain": True, "distill": False, "epochs": ORIGINAL_EPOCHS[task.name]}
    retrained = nnslim.prune(
        task.onnx, layer=widths, output=path.with_suffix(".scratch.onnx"), **retrain_options, **task.data
    )
    setting = " ".join(f"{name}={width}" for name, width in widths.items())
    best = Point(result.params.after, task.score(path), path)
    return Entry("nnslim", setting, epochs, best, [], task.score(retrained.output))


def print_entries(task, original, entries):
    benchmark = nnslim.bench(task.onnx, *(entry.best.model for entry in entries), batch=256, threads=1, repeat=5)
    print(f"| {task.name} | | original | | {original.params:,} | {original.score:.2f} | | |")
    for entry, latency in zip(entries, benchmark.results[1:], strict=True):
        retrained = "" if entry.scratch is None else f"{entry.scratch:.2f}"
        cells = entry.epochs, entry.tool, entry.setting, f"{entry.best.params:,}", f"{entry.best.score:.2f}", retrained
        print("|", *(f"| {cell}" for cell in cells), f"| {latency.speedup.value:.1f} |", flush=True)


def plot_entries(axes, task, original, entries):
    axes.axhspan(original.score - MAX_DROP, original.score, color="grey", alpha=0.15, label="within 1 point")
    axes.plot(original.params, original.score, "k*", label="original")
    for entry in entries:
        style = {"color": COLORS[entry.tool], "label": entry.tool + ", 1 epoch" * entry.epochs}
        style["markerfacecolor"] = "white" if entry.epochs else style["color"]
        if entry.curve:
            axes.plot(*zip(*entry.curve, strict=True), ".--" if entry.epochs else ".-", linewidth=1, **style)
        else:
            axes.plot(entry.best.params, entry.best.score, "s" if "inputs" in entry.best.model.name else "o", **style)
            axes.lines[-1].set_label(style["label"] + ", --inputs" * ("inputs" in entry.best.model.name))
    axes.set(title=task.name, xscale="log", xlabel="parameters", ylim=(original.score - 3, original.score + 0.5))


def main(directory):
    RESULTS.mkdir(exist_ok=True)
    figure = Figure(figsize=(11, 3.9), layout="constrained")
    panels = figure.subplots(1, 3)
    print("| task | epochs | tool | setting | parameters | test score | from scratch | speed-up |\n" + "|---" * 8 + "|")
    for axes, task in zip(panels, iterate_tasks(directory), strict=True):
        original = Point(nnslim.analyze(task.onnx).params, task.score(task.onnx), task.onnx)
        entries = load_peer_entries(task)
        entries += [create_nnslim_entry(task, epochs, inputs) for epochs in (0, 1) for inputs in (False, True)]
        entries.sort(key=lambda entry: entry.epochs)
        print_entries(task, original, entries)
        plot_entries(axes, task, original, entries)
    panels[0].set_ylabel("test accuracy or R², %")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(RESULTS / "peers.png", dpi=85)


if __name__ == "__main__":
    main(Path(sys.argv[1]) / "suite")
