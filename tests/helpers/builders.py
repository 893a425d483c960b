"""Builders for tiny ONNX MLPs and their data."""

import csv
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper


def make_random_layers(widths, seed=0):
    """Return a (weight, bias) pair for each layer; weights have shape (outputs, inputs)."""
    rng = np.random.default_rng(seed)
    return [(rng.normal(0, a**-0.5, (b, a)), rng.normal(0, 0.1, b)) for a, b in pairwise(widths)]


def save_mlp(path, layers, batch="batch", scaler=None):
    """Save Gemm layers fc1, fc2, ... with ReLU between, from "x" to "y". `scaler` is the input's (mean, std)."""
    nodes, arrays, value = [], {}, "x"
    if scaler is not None:
        arrays["mean"], arrays["spread"] = scaler
        nodes += [helper.make_node("Sub", ["x", "mean"], ["centred"])]
        nodes += [helper.make_node("Div", ["centred", "spread"], [value := "scaled"])]
    for number, (weight, bias) in enumerate(layers, 1):
        name, last = f"fc{number}", number == len(layers)
        arrays |= {f"{name}.weight": weight, f"{name}.bias": bias}
        inputs, value = [value, f"{name}.weight", f"{name}.bias"], "y" if last else f"{name}.sum"
        nodes.append(helper.make_node("Gemm", inputs, [value], name=f"/{name}/Gemm", transB=1))
        if not last:
            nodes.append(helper.make_node("Relu", [value], [value := f"{name}.out"]))
    graph = helper.make_graph(
        nodes,
        "mlp",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [batch, np.shape(layers[0][0])[1]])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [batch, len(layers[-1][1])])],
        [numpy_helper.from_array(np.asarray(array, np.float32), name) for name, array in arrays.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return Path(path)


def save_random_mlp(path="model.onnx", widths=(4, 20, 10, 3), seed=0, **options):
    return save_mlp(path, make_random_layers(widths, seed), **options)


def run_model(model, x):
    return onnxruntime.InferenceSession(str(model)).run(None, {"x": np.asarray(x, np.float32)})[0]


def make_labelled_samples(model, count=300, seed=0):
    """Return `count` Gaussian samples and the classes that `model` predicts for them."""
    width = onnx.load(model).graph.input[0].type.tensor_type.shape.dim[1].dim_value
    x = np.random.default_rng(seed).normal(size=(count, width)).round(3)
    return x, run_model(model, x).argmax(axis=1)


def save_csv(path, x, labels=None):
    """Write `x` as columns f0, f1, ... and `labels` as the column "label"."""
    columns = {f"f{index}": column for index, column in enumerate(np.transpose(x))}
    columns |= {} if labels is None else {"label": labels}
    with open(path, "w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([columns, *zip(*columns.values(), strict=True)])
    return Path(path)


def sample_normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
