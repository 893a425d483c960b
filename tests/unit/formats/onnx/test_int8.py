"""Quantized ONNX files, run in plain ONNX Runtime."""

import logging
import sys
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import hypothesis
import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import nnslim
from nnslim.formats.onnx.handler import OnnxHandler
from nnslim.formats.onnx.int8 import Int8Quantizer
from nnslim.graph.masks import PruningMask
from tests.helpers.builders import (
    compute_relative_error,
    make_random_layers,
    run_model,
    sample_normal,
    save_mlp,
    save_random_mlp,
)
from tests.helpers.wirings import export_onnx


def quantize_file(path, x, calibrated=True, name="x", output="int8.onnx"):
    graph = OnnxHandler(Path(path)).trace_graph({name: x[:3]})
    quantizer = Int8Quantizer(graph, [{name: x}] if calibrated else None, False, {name: x[:3]})
    quantizer.write_model(quantizer.layers, Path(output))
    onnx.checker.check_model(output, full_check=True)
    return [layer.name for layer in quantizer.layers]


def read_matrices(path="int8.onnx"):
    arrays = map(numpy_helper.to_array, onnx.load(path).graph.initializer)
    return [array for array in arrays if sum(size > 1 for size in array.shape) > 1]


def get_fused_operators(path="int8.onnx"):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = "fused.onnx"
    ort.InferenceSession(path, options)
    return Counter(node.op_type for node in onnx.load("fused.onnx").graph.node)


def save_graph(nodes, arrays, shape, opset=17, ir_version=8, dtype=TensorProto.FLOAT, rank=2, listed=False):
    tensors = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    inputs = [helper.make_tensor_value_info("x", dtype, shape)]
    inputs += [helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in tensors if listed]
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, [None] * rank)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "graph", inputs, [y], tensors)
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=ir_version), "model.onnx")
    return "model.onnx"


@pytest.mark.parametrize(("calibrated", "kernel"), [(True, "QGemm"), (False, "DynamicQuantizeMatMul")])
def test_int8_products_do_not_saturate(calibrated, kernel):
    """With 8-bit weights, pairs of large products of one sign overflow 16 bits; with 7-bit weights they cannot."""
    x = 1 + 0.05 * sample_normal(200, 128)
    path = save_mlp("model.onnx", [(1 + 0.05 * sample_normal(128, 128), np.zeros(128))])
    assert quantize_file(path, x, calibrated) == ["fc1"]
    assert [(w.dtype, np.abs(w).max()) for w in read_matrices()] == [(np.int8, 64)]
    assert kernel in get_fused_operators()
    assert compute_relative_error(run_model("int8.onnx", x), run_model(path, x)) < 0.005


def test_static_layer_before_a_float_layer_uses_an_integer_kernel():
    quantize_file(save_random_mlp(widths=(128, 128, 3)), sample_normal(200, 128, seed=9))
    assert get_fused_operators()["QGemm"] == 1


def test_small_model_quantizes_with_small_file_and_error():
    x, held_out = 7 + 3 * sample_normal(2, 1000, 16)
    path = save_random_mlp(widths=(16, 44, 44, 26), scaler=(np.full(16, 7), np.full(16, 3)))
    errors = []
    for calibrated in (False, True):
        assert quantize_file(path, x, calibrated) == ["fc1", "fc2", "fc3"]
        errors.append(compute_relative_error(run_model("int8.onnx", held_out), run_model(path, held_out)))
    assert Path("int8.onnx").stat().st_size < 6000
    assert errors[1] < 0.8 * errors[0] < 0.01
    assert get_fused_operators() == get_fused_operators(path)


@hypothesis.given(
    width=st.sampled_from([5, 128]),
    flips=st.tuples(st.integers(0, 1), st.integers(0, 1)),
    gains=st.tuples(st.sampled_from([1.0, -0.3]), st.sampled_from([1.0, 0.0, 2.5])),
    bias=st.sampled_from(["none", "vector", "row", "scalar", "input"]),
    calibrated=st.booleans(),
    opset=st.sampled_from([9, 11, 17]),
)
def test_every_gemm_variant_is_quantized(width, flips, gains, bias, calibrated, opset):
    hypothesis.assume(bias != "none" or opset > 9)
    arrays = {"w": sample_normal(width, width) / width**0.5}
    if bias in (shapes := {"vector": (width,), "row": (1, width), "scalar": ()}):
        arrays["c"] = sample_normal(*shapes[bias], seed=1)
    inputs = ["turned", "w", *{"none": [], "input": ["x"]}.get(bias, ["c"])]
    nodes = [
        helper.make_node("Transpose" if flips[0] else "Identity", ["x"], ["turned"]),
        helper.make_node("Gemm", inputs, ["y"], transA=flips[0], transB=flips[1], alpha=gains[0], beta=gains[1]),
    ]
    x, path = sample_normal(300, width, seed=2), save_graph(nodes, arrays, ["n", width], opset)
    assert len(quantize_file(path, x, calibrated)) == 1
    assert [w.itemsize for w in read_matrices()] == [1]
    assert compute_relative_error(run_model("int8.onnx", x), run_model(path, x)) < 0.03


@pytest.mark.parametrize("calibrated", [True, False])
@pytest.mark.parametrize(("opset", "ir_version"), [(7, 3), (12, 7), (17, 8)])
def test_old_opsets_and_initializer_inputs_are_quantized(opset, ir_version, calibrated):
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["product"]),
        helper.make_node("Add", ["product", "b"], ["sum"]),
        helper.make_node("Softmax", ["sum"], ["y"], axis=1),
    ]
    arrays = {"w": sample_normal(128, 130) / 20, "b": sample_normal(130)}
    x, path = (
        sample_normal(50, 2, 128),
        save_graph(nodes, arrays, ["n", 2, 128], opset, ir_version, rank=3, listed=True),
    )
    quantize_file(path, x, calibrated)
    assert [w.itemsize for w in read_matrices()] == [1]
    assert compute_relative_error(run_model("int8.onnx", x), run_model(path, x)) < 0.03


@pytest.mark.parametrize("opset", [11, 17])
def test_zipmap_output_and_metadata_are_preserved(opset):
    model = onnx.load(save_random_mlp(widths=(128, 128, 3)))
    labels = {"classlabels_strings": ["a", "b", "c"], "domain": "ai.onnx.ml"}
    model.graph.node.append(helper.make_node("ZipMap", ["y"], ["scores"], **labels))
    entry = helper.make_map_type_proto(TensorProto.STRING, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    model.graph.output[0].CopyFrom(helper.make_value_info("scores", helper.make_sequence_type_proto(entry)))
    model.opset_import[0].version = opset
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    helper.set_model_props(model, {"author": "someone"})
    onnx.save(model, "model.onnx")
    x = sample_normal(200, 128)
    assert quantize_file("model.onnx", x) == ["fc1", "fc2"]
    assert run_model("int8.onnx", x)[0] == pytest.approx(run_model("model.onnx", x)[0], abs=0.05)
    assert onnx.load("int8.onnx").metadata_props == model.metadata_props


def test_zero_weight_row_keeps_bias():
    weight = sample_normal(128, 128) / 10
    weight[:2] = [[0], [1e-12]]
    x, path = sample_normal(100, 128), save_mlp("model.onnx", [(weight, np.full(128, 5))])
    quantize_file(path, x)
    np.testing.assert_allclose(run_model("int8.onnx", x)[:, :2], 5, rtol=1e-4)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.a, self.b = (nn.Conv2d(n, 8, 3, padding=1) for n in (3, 8, 8))

    def forward(self, x):
        h = self.stem(x).relu()
        return self.b((h + self.a(h)).relu())


def test_convolutions_use_integer_kernels():
    torch.manual_seed(0)
    x = sample_normal(40, 3, 8, 8)
    path = export_onnx(Residual().eval(), (torch.tensor(x[:2]),), "model.onnx", dynamo=False)
    name = onnx.load(path).graph.input[0].name
    assert quantize_file(path, x, name=name) == ["stem", "a", "b"]
    assert not {"Conv", "FusedConv"} & set(get_fused_operators())
    actual, expected = (ort.InferenceSession(model_path).run(None, {name: x})[0] for model_path in ("int8.onnx", path))
    assert compute_relative_error(actual, expected) < 0.03
    assert quantize_file(path, x, calibrated=False, name=name) == []


def quantize_module(module, x, **export_options):
    """Export and quantize `module` on half of `x`, and return the relative error on the other half."""
    calibration, held_out = np.split(x, 2)
    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}, "dynamo": False} | export_options
    torch.onnx.export(module.eval(), (torch.tensor(x[:2]),), "model.onnx", **options)
    quantize_file("model.onnx", calibration)
    return compute_relative_error(run_model("int8.onnx", held_out), run_model("model.onnx", held_out))


class Branches(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.stem, self.branch, self.merge = (
            nn.Sequential(nn.Conv2d(channels, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), activation)
            for channels in (3, 4, 16)
        )
        for block in (self.stem, self.branch, self.merge):
            block[1].running_mean.normal_(std=0.2)
            block[1].running_var.uniform_(0.1, 0.5)

    def forward(self, x):
        hidden = nn.functional.max_pool2d(self.stem(x), 2)
        merged = self.merge(torch.cat([hidden, hidden + self.branch(hidden[:, :4])], 1))
        return merged.mean((2, 3))


@pytest.mark.parametrize("activation", [nn.ReLU6(), nn.SiLU(), nn.LeakyReLU()], ids=str)
def test_operators_between_convolutions_stay_in_integers(activation):
    torch.manual_seed(0)
    assert quantize_module(Branches(activation), sample_normal(40, 3, 8, 8), do_constant_folding=False) < 0.03
    counts = get_fused_operators()
    assert (counts["QuantizeLinear"], counts["DequantizeLinear"], counts["QLinearConv"]) == (1, 1, 3)
    assert counts["QLinearAdd"] == counts["QLinearConcat"] == 1 and not counts["BatchNormalization"]


class BoxHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.boxes, self.scores, self.expectation = nn.Conv2d(3, 8, 1), nn.Conv2d(3, 1, 1), nn.Conv2d(8, 1, 1)

    def forward(self, x):
        coordinates = 600 * self.expectation(self.boxes(x).softmax(1))
        return torch.cat([coordinates, self.scores(x).sigmoid()], 1)


def test_box_decoding_stays_in_float():
    torch.manual_seed(0)
    quantize_module(BoxHead(), x := sample_normal(40, 3, 4, 4))
    counts = get_fused_operators()
    assert counts["QLinearConv"] == 2 and counts["Concat"] == counts["Sigmoid"] == 1
    assert np.abs(run_model("int8.onnx", x) - run_model("model.onnx", x))[:, 1].max() < 0.05


class Recurrent(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)[0]


@pytest.mark.parametrize(
    ("build", "kernel"),
    [
        (lambda: Recurrent(nn.LSTM(32, 64, batch_first=True, bidirectional=True)), "DynamicQuantizeLSTM"),
        (lambda: Recurrent(nn.GRU(32, 64, batch_first=True)), "GRU"),
        (lambda: nn.ConvTranspose1d(6, 64, 64, 4, groups=2), "ConvTranspose"),
    ],
)
def test_recurrent_and_transposed_weights_are_quantized(build, kernel):
    torch.manual_seed(0)
    assert quantize_module(build(), sample_normal(20, 6, 32)) < 0.03
    assert Path("int8.onnx").stat().st_size < 0.4 * Path("model.onnx").stat().st_size
    assert kernel in get_fused_operators()
    x = {"x": sample_normal(2, 6, 32)}
    before, after = (OnnxHandler(Path(name)).trace_graph(x).structure for name in ("model.onnx", "int8.onnx"))
    assert [np.prod(layer.shape) for layer in after.layers] == [np.prod(layer.shape) for layer in before.layers]


@pytest.mark.parametrize(("module", "shape"), [(nn.Linear(128, 128), (128,)), (nn.Conv1d(4, 8, 3), (4, 8))])
def test_heavy_tailed_inputs_are_not_clipped(module, shape):
    magnitudes = np.exp(1.5 * sample_normal(400, *[1] * len(shape), seed=1))
    magnitudes[200:] = 10 * magnitudes.max()
    assert quantize_module(module, sample_normal(400, *shape) * magnitudes) < 0.03


def test_calibration_reduces_convolution_weight_error():
    """The input channels are nearly equal and have a large mean, so rounding errors add up unless compensated."""
    torch.manual_seed(0)
    x = 3 + sample_normal(40, 1, 6, 6) + 0.05 * sample_normal(40, 96, 6, 6, seed=1)
    module = nn.Conv2d(96, 16, 3)
    module.weight.data[:, 0, 0, 0], module.weight.data[:, 1, 0, 0] = 2, -2  # these set a coarse scale
    weight = module.weight.detach()
    rounded = nn.functional.conv2d(torch.tensor(x), (weight * 32).round() / 32, module.bias).detach().numpy()
    rounding_error = compute_relative_error(rounded, module(torch.tensor(x)).detach().numpy())
    assert quantize_module(module, x) < 0.3 * rounding_error


@pytest.mark.parametrize("row_count", [60, 600])
@pytest.mark.parametrize("calibrated", [True, False])
def test_tied_embedding_is_stored_once(row_count, calibrated):
    nodes = [
        helper.make_node("Gather", ["table.weight", "x"], ["rows"]),
        helper.make_node("Transpose", ["table.weight"], ["turned"]),
        helper.make_node("MatMul", ["rows", "turned"], ["y"]),
    ]
    path = save_graph(nodes, {"table.weight": sample_normal(row_count, 32)}, ["n"], dtype=TensorProto.INT64)
    x = np.arange(row_count)
    assert len(quantize_file(path, x, calibrated)) == 2
    assert [matrix.nbytes for matrix in read_matrices()] == [row_count * 32]
    actual, expected = (ort.InferenceSession(name).run(None, {"x": x})[0] for name in ("int8.onnx", path))
    assert compute_relative_error(actual, expected) < 0.03
    assert OnnxHandler(Path("int8.onnx")).trace_graph({"x": x[:3]}).structure.layers


def test_opset_rises_only_as_far_as_needed():
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
    path = save_graph(nodes, {"w": sample_normal(128, 128)}, ["n", 128], opset=11, ir_version=10)
    for calibrated, expected in ((False, (11, 6)), (True, (13, 7))):
        quantize_file(path, sample_normal(50, 128), calibrated)
        model = onnx.load("int8.onnx")
        assert (next(item.version for item in model.opset_import if not item.domain), model.ir_version) == expected


@pytest.mark.parametrize("sizes", [{}, {"qkv_hidden_sizes": [16, 16, 16]}])
def test_fused_attention_is_quantized(sizes):
    node = helper.make_node("Attention", ["x", "w", "b"], ["y"], domain="com.microsoft", num_heads=2, **sizes)
    x, path = (
        sample_normal(9, 5, 16),
        save_graph([node], {"w": sample_normal(16, 48) / 4, "b": sample_normal(48)}, ["n", 5, 16], rank=3),
    )
    assert len(quantize_file(path, x, calibrated=False)) == 1
    assert compute_relative_error(run_model("int8.onnx", x), run_model(path, x)) < 0.03
    assert nnslim.analyze("int8.onnx").params == 17 * 48


def test_layer_subset_of_pruned_graph_is_quantized():
    x = sample_normal(300, 200)
    graph = OnnxHandler(save_random_mlp(widths=(200, 200, 8, 3))).trace_graph({"x": x[:3]})
    kept = {group: np.arange(0, group.size, 4)[::-1] for group in graph.structure.groups if group.name != "fc2"}
    slim = graph.prune_units(PruningMask(graph.structure, kept))
    quantizer = Int8Quantizer(slim, [{"x": x}], False)
    for chosen in ([0], [1, 2], [0, 1, 2]):
        quantizer.write_model([quantizer.layers[i] for i in chosen], Path("int8.onnx"))
        assert sum(w.itemsize == 1 for w in read_matrices()) == len(chosen)
        assert compute_relative_error(run_model("int8.onnx", x), slim.run([{"x": x}], ["y"])[0]["y"]) < 0.02


def test_unsupported_layer_raises():
    nodes = [helper.make_node("Einsum", ["x", "w"], ["y"], equation="ni,io->no")]
    graph = OnnxHandler(Path(save_graph(nodes, {"w": sample_normal(4, 4)}, ["n", 4]))).trace_graph(
        {"x": sample_normal(3, 4)}
    )
    quantizer = Int8Quantizer(graph, None, False)
    assert not quantizer.layers
    with pytest.raises(nnslim.NnslimError, match="cannot become int8"):
        quantizer.write_model(graph.structure.layers, Path("int8.onnx"))
    assert not Path("int8.onnx").exists()


@pytest.mark.parametrize("width", [24, 160])
@pytest.mark.parametrize("calibrated", [True, False])
def test_int8_file_is_counted_and_pruned_or_rejected(cli, width, calibrated):
    layers = make_random_layers((width, width, width, 3))
    layers[0][0][::2], layers[0][1][::2] = 0, -1
    x, path = sample_normal(2000, width, seed=9), save_mlp("model.onnx", layers)
    quantize_file(path, x, calibrated)
    before, after = (cli("analyze --json", model_path).json for model_path in (path, "int8.onnx"))
    assert (after["params"], after["multiply_adds"]) == (before["params"], before["multiply_adds"])
    if width > 100 and not calibrated:
        assert "prune the float model" in cli("prune int8.onnx --layer fc1 --pct 0.5").error
        return
    slim = nnslim.prune("int8.onnx", layer="fc1", pct=0.5, data=x, force=True).output
    assert Path(slim).stat().st_size < 0.85 * Path("int8.onnx").stat().st_size
    assert compute_relative_error(run_model(slim, x), run_model(path, x)) < 0.05


def test_four_bit_weights_are_counted(cli):
    arrays = {"fc.weight": np.full((8, 2, 16), 0x97, np.uint8), "scales": np.ones(16, np.float32)}
    node = helper.make_node("MatMulNBits", ["x", *arrays], ["y"], domain="com.microsoft", K=64, N=8, block_size=32)
    actual = cli("analyze --json", save_graph([node], arrays, ["n", 64])).json
    assert actual["params"] == actual["multiply_adds"] == 512


def test_concurrent_quantization_preserves_global_state():
    def get_global_state():
        return sys.stdout, logging.root.manager.disable, [*logging.root.handlers], [*warnings.filters]

    path, x, before = save_random_mlp(widths=(128, 128, 3)), sample_normal(64, 128), get_global_state()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda n: quantize_file(path, x, output=f"{n}.onnx"), range(4)))
    assert get_global_state() == before and len({Path(f"{n}.onnx").read_bytes() for n in range(4)}) == 1
