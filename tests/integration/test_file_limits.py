"""Limits on declared sizes and external data paths, and escaping of names in terminal output."""

import io
import os
import resource
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
from onnx import helper, numpy_helper
from torch import nn

import nnslim
from nnslim.cli.app import main
from nnslim.utils import limits
from tests.helpers.builders import make_labelled_samples, run_model, save_csv, save_random_mlp
from tests.helpers.wirings import export_onnx


def declare_huge_input(model):
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 10**12


def declare_large_batch(model):
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 10**8


def declare_huge_constant(model):
    model.graph.initializer.append(numpy_helper.from_array(np.int64([10**6, 10**6]), "size"))
    model.graph.node.append(helper.make_node("ConstantOfShape", ["size"], ["filler"]))
    model.graph.output.append(helper.make_empty_tensor_value_info("filler"))


def declare_huge_weight(model):
    model.graph.initializer[0].dims[0] = 10**12


@pytest.mark.parametrize("command", ["analyze", "bench"])
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (declare_huge_input, '4,000,000,000,000 values for "x"'),
        (declare_large_batch, '"x" has over 268,435,456 values'),
        (declare_huge_constant, '1,000,000,000,000 values for "filler"'),
        (declare_huge_weight, "is truncated"),
    ],
)
def test_oversized_shapes_declared_in_onnx_are_rejected(cli, command, edit, message):
    edit(model := onnx.load(save_random_mlp()))
    onnx.save(model, "model.onnx")
    assert message in cli(command).error


@pytest.mark.parametrize("where", ["strides", "hyperparameters"])
def test_oversized_shapes_declared_in_checkpoint_are_rejected(cli, monkeypatch, where):
    monkeypatch.setattr(limits, "MAX_TENSOR_ELEMENTS", 10**6)
    Path("net.py").write_text("from torch import nn\ndef Net(width=3): return nn.Linear(4, width)")
    state = nn.Linear(4, 3).state_dict() | ({"bias": torch.ones(()).expand(10**12)} if where == "strides" else {})
    torch.save({"state_dict": state, "hyper_parameters": {"width": 3 if where == "strides" else 10**6}}, "model.ckpt")
    assert "over the limit of 1,000,000" in cli("analyze --arch net.py:Net").error


@pytest.mark.parametrize("name", ["model.pt", "model.pt2"])
def test_unpacked_size_limit_applies_only_to_compressed_model(cli, monkeypatch, name):
    module = nn.Sequential(nn.Linear(100, 100), nn.ReLU(), nn.Linear(100, 2))
    nn.init.ones_(module[0].weight)
    nnslim.prune(module, keep=90, method="l2", repair=False, output=name)
    monkeypatch.setattr(limits, "MAX_UNPACKED_BYTES", 1000)
    assert cli("analyze", name).code == 0
    stored = io.BytesIO(Path(name).read_bytes())
    with zipfile.ZipFile(stored) as old, zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as new:
        for member in old.namelist():
            new.writestr(member, old.read(member))
    assert "unpacks to over" in cli("analyze", name).error


def test_parquet_over_unpacked_size_limit_is_rejected(cli, monkeypatch):
    save_random_mlp()
    pyarrow.parquet.write_table(pa.table(dict.fromkeys("abcd", np.zeros(10**5))), "data.parquet")
    monkeypatch.setattr(limits, "MAX_UNPACKED_BYTES", 10**6)
    assert "unpacks to over" in cli("eval --data data.parquet").error


def save_external(directory, widths=(4, 20, 3), constants=False):
    Path(directory).mkdir()
    model = onnx.load(save_random_mlp("plain.onnx", widths))
    if constants:
        nodes = [helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in model.graph.initializer]
        model.graph.CopyFrom(helper.make_graph([*nodes, *model.graph.node], "g", model.graph.input, model.graph.output))
    options = {"location": "weights", "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, path := Path(directory, "model.onnx"), save_as_external_data=True, **options)
    return path


@pytest.mark.parametrize("command", ["prune --pct 0.5", "bench"])
@pytest.mark.parametrize("constants", [False, True], ids=["initializers", "constants"])
@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_external_data_outside_model_directory_is_rejected(cli, way, constants, command):
    path = save_external("inner", constants=constants)
    outside = Path("inner/weights").rename("weights").resolve()
    Path("inner/link").symlink_to(outside)
    model = onnx.load(path, load_external_data=False)
    for tensor in [*model.graph.initializer, *(attr.t for node in model.graph.node for attr in node.attribute)]:
        for entry in (entry for entry in tensor.external_data if entry.key == "location"):
            entry.value = {"parent": "../weights", "absolute": str(outside), "link": "link"}[way]
    path.write_bytes(model.SerializeToString())
    assert "outside its directory" in cli(command, path).error


def test_external_data_symlinked_to_one_directory_is_read():
    save_external("blobs")
    Path("snapshot").mkdir()
    for name in ("model.onnx", "weights"):
        Path("snapshot", name).symlink_to(f"../blobs/{name}")
    assert run_model(nnslim.prune("snapshot/model.onnx", pct=0.5).output, np.ones((1, 4))).shape == (1, 3)


def test_external_tensors_do_not_exhaust_file_descriptors():
    path, allowed = save_external("deep", (4,) * 60), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 40, allowed[1]))
    try:
        assert len(nnslim.analyze(path).layers) == 59
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, allowed)


def rename_first_layer(name):
    model = onnx.load(save_random_mlp(seed=7))
    for tensor in model.graph.initializer:
        tensor.name = tensor.name.replace("fc1", name)
    model.graph.node[0].input[1:] = [f"{name}.weight", f"{name}.bias"]
    onnx.save(model, "model.onnx")


@pytest.mark.parametrize(
    ("name", "shown"),
    [("[/red]:cat:", "[/red]:cat:"), ("a\x1b[2J\x07", r"a\x1b[2J\x07"), ("a\rb\u202e", r"a\rb\u202e")],
)
def test_control_characters_in_names_are_escaped(cli, name, shown):
    rename_first_layer(name)
    x, labels = make_labelled_samples("model.onnx")
    x[:, 3] = 0
    path = save_csv("data.csv", x, labels)
    path.write_bytes(path.read_bytes().replace(b"f3", f'"{name}"'.encode()))
    runs = [cli(command) for command in ("analyze", "prune --pct 0.5 --data data.csv --target label --force")]
    runs += [cli("prune --layer absent --pct 0.5"), cli("eval --data data.csv --target absent")]
    for run in runs:
        assert shown in run.out + run.err and (run.out + run.err).replace("\n", "").isprintable()


def test_unencodable_name_is_escaped(monkeypatch):
    rename_first_layer("层")
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["analyze"])
    assert rb'layer "\u5c42" also shrinks layer "fc2"' in terminal.buffer.getvalue()


@pytest.mark.parametrize("model", ["model.pt", "model.onnx"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_weights_offloaded_to_disk_give_same_model(monkeypatch, model, dtype):
    module = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 3)).to(dtype)
    torch.save(module, "model.pt")
    export_onnx(module, (torch.ones(2, 4, dtype=dtype),), "model.onnx", dynamo=False)
    in_memory = nnslim.prune(model, pct=0.5, output=f"memory.{model}").output
    monkeypatch.setattr("nnslim.formats.base.MIN_SPILL_BYTES", 1)
    on_disk = nnslim.prune(model, pct=0.5, output=f"disk.{model}").output
    samples = np.random.default_rng(0).normal(size=(20, 4))
    assert nnslim.evaluate(in_memory, on_disk, data=samples, force=True).results[1].max_error == 0
