"""ONNX graphs that PyTorch does not export: constant nodes, subgraphs, fused and quantized operators."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper
from onnxruntime import quantization

import nnslim
from tests.helpers import builders
from tests.helpers.onnx_graphs import (
    FIRST,
    LAST,
    MICROSOFT,
    PLAIN,
    check_pruning,
    make_node,
    make_tensors,
    make_value_info,
    make_weights,
    sample_normal,
    save_graph,
    with_and_without_repair,
)
from tests.helpers.wirings import WIRINGS, export_onnx, read_float_tensors


@with_and_without_repair
def test_weights_in_constant_nodes_are_pruned(repair):
    save_graph(
        [*(helper.make_node("Constant", [], [t.name], value=t) for t in make_tensors(make_weights())), *PLAIN], {}
    )
    assert not check_pruning(repair).graph.initializer


@with_and_without_repair
def test_ir_version_3_keeps_initializers_as_inputs(repair):
    save_graph(PLAIN, make_weights(), opset=7, ir_version=3)
    slim = check_pruning(repair)
    assert slim.ir_version == 3 and len(slim.graph.input) == 1 + len(slim.graph.initializer)
    nnslim.prune("model.onnx", layer="inputs=4", output="narrow.onnx")
    onnx.checker.check_model("narrow.onnx", full_check=True)


@with_and_without_repair
def test_leading_bias_and_cast_weight_are_pruned(repair):
    arrays = make_weights()
    arrays["a.weight"] = arrays["a.weight"].T.astype(np.float16)
    nodes = [make_node("Cast", "a.weight", "c", to=TensorProto.FLOAT), make_node("Transpose", "c", "t")]
    save_graph([*nodes, make_node("MatMul", "x t", "m"), make_node("Add", "a.bias m", "h"), *PLAIN[1:]], arrays)
    check_pruning(repair)


@with_and_without_repair
@pytest.mark.parametrize("layer_inside", [False, True])
def test_both_if_branches_are_pruned(repair, layer_inside):
    def make_branch(name, activation):
        initializers = {f"{name}.weight": sample_normal(16, 3)}
        nodes = [FIRST] * layer_inside + [
            make_node(activation, "h", "r"),
            make_node("MatMul", f"r {name}.weight", "result"),
        ]
        return helper.make_graph(nodes, name, [], [make_value_info("result", ["batch", 3])], make_tensors(initializers))

    arrays = {name: array for name, array in make_weights().items() if name.startswith("a.")} | {
        "limit": np.float32(50)
    }
    nodes = [make_node("ReduceMax", "x", "top", keepdims=0), make_node("Less", "top limit", "small")]
    choice = make_node("If", "small", "y", then_branch=make_branch("p", "Relu"), else_branch=make_branch("q", "Tanh"))
    save_graph([FIRST] * (not layer_inside) + [*nodes, choice], arrays)
    check_pruning(repair)
    assert all(16 not in tensor.shape for tensor in read_float_tensors("slim.onnx"))
    other = sample_normal(5, 6)
    other[0, 0] = 60
    np.testing.assert_allclose(
        builders.run_model("slim.onnx", other), builders.run_model("model.onnx", other), atol=5e-2
    )


@with_and_without_repair
@pytest.mark.parametrize(
    "nodes",
    [
        [make_node("FusedGemm", "x a.weight a.bias", "r", activation="Relu", **MICROSOFT)],
        [make_node("MatMul", "x a.weight", "h"), make_node("BiasGelu", "h a.bias", "r", **MICROSOFT)],
        [
            make_node("FusedMatMul", "x a.weight", "h", alpha=0.5, **MICROSOFT),
            make_node("FastGelu", "h a.bias", "r", **MICROSOFT),
        ],
        [FIRST, make_node("QuickGelu", "h", "r", **MICROSOFT)],
    ],
    ids=lambda nodes: nodes[-1].op_type,
)
def test_fused_layers_are_pruned(nodes, repair):
    save_graph([*nodes, LAST], make_weights())
    check_pruning(repair)


@with_and_without_repair
@pytest.mark.parametrize("packed", [True, False], ids=["Attention", "MultiHeadAttention"])
def test_fused_attention_head_is_pruned(packed, repair):
    keep_mask = np.tile(np.repeat([1, 0, 1, 1], 2), 3).astype(np.float32)
    arrays = {
        "a.weight": sample_normal(8, 24) * keep_mask,
        "a.bias": sample_normal(24) * keep_mask,
        "out.weight": sample_normal(8, 8),
    }
    arrays |= {"scale": 1 + sample_normal(8), "shift": sample_normal(8), "out.bias": sample_normal(8)}
    nodes = [make_node("Attention", "x a.weight a.bias", "r", num_heads=4, **MICROSOFT)]
    if not packed:
        nodes = [make_node("MatMul", "x a.weight", "h"), make_node("Split", "h", "q k v", axis=2)]
        nodes += [make_node("MultiHeadAttention", "q k v a.bias", "r", num_heads=4, **MICROSOFT)]
    nodes += [make_node("MatMul", "r out.weight", "m")]
    save_graph(
        [*nodes, make_node("SkipLayerNormalization", "m x scale shift out.bias", "y", **MICROSOFT)],
        arrays,
        (5, 8),
        (5, 8),
    )
    check_pruning(repair, row=(5, 8), units=4)


@with_and_without_repair
def test_graph_optimized_by_onnx_runtime_is_pruned(repair):
    wiring = WIRINGS["residual"]
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = "model.onnx"
    onnxruntime.InferenceSession(
        export_onnx(wiring.build_zeroed()[0], wiring.make_inputs(2), "plain.onnx", False), options
    )
    assert "FusedConv" in {n.op_type for n in check_pruning(repair, row=wiring.row).graph.node}


def quantize_qdq(path, row, **options):
    class Rows(quantization.CalibrationDataReader):
        feeds = iter([{"x": sample_normal(500, *row)}])

        def get_next(self):
            return next(self.feeds, None)

    quantization.quantize_static(path, "model.onnx", Rows(), quantization.QuantFormat.QDQ, reduce_range=True, **options)


@with_and_without_repair
@pytest.mark.parametrize("per_channel", [False, True], ids=["per_tensor", "per_channel"])
@pytest.mark.parametrize("name", ["frozen", "residual", "into_groups", "after_gru"])
def test_quantized_graph_stays_quantized(name, per_channel, repair):
    wiring = WIRINGS[name]
    quantize_qdq(
        export_onnx(wiring.build_zeroed()[0], wiring.make_inputs(2), "plain.onnx", False),
        wiring.row,
        per_channel=per_channel,
    )
    slim = check_pruning(repair, row=wiring.row, tolerance=0.04)
    stored = [{t.data_type for t in m.graph.initializer if len(t.dims) > 1} for m in (slim, onnx.load("model.onnx"))]
    assert stored[0] == stored[1] and TensorProto.INT8 in stored[0]


@pytest.mark.parametrize("per_channel", [False, True], ids=["per_tensor", "per_channel"])
def test_reconstruction_reduces_error_of_quantized_graph(per_channel):
    quantize_qdq(builders.save_random_mlp("plain.onnx", (6, 64, 64, 3)), (6,), per_channel=per_channel)
    samples, held_out, errors = sample_normal(2000, 6), sample_normal(300, 6), []
    for repair in (False, True):
        slim = nnslim.prune("model.onnx", pct=0.5, data=samples, force=True, repair=repair).output
        errors.append(np.linalg.norm(builders.run_model(slim, held_out) - builders.run_model("model.onnx", held_out)))
    assert errors[1] < errors[0] / 2


def test_zipmap_classifier_is_scored_with_its_class_labels():
    labels, ml = ["pear", "apple", "fig"], {"domain": "ai.onnx.ml"}
    nodes = [
        make_node("Scaler", "x", "s", offset=[0.1] * 6, scale=[2.0] * 6, **ml),
        make_node("Gemm", "s a.weight a.bias", "h"),
    ]
    nodes += [*PLAIN[1:], make_node("Softmax", "y", "p"), make_node("ArgMax", "p", "label", axis=1, keepdims=0)]
    nodes += [make_node("ZipMap", "p", "probabilities", classlabels_strings=labels, **ml)]
    row = helper.make_map_type_proto(TensorProto.STRING, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    zipped = helper.make_value_info("probabilities", helper.make_sequence_type_proto(row))
    save_graph(nodes, make_weights(), outputs=[make_value_info("label", ["batch"], TensorProto.INT64), zipped])
    x = sample_normal(400, 6).round(3)
    builders.save_csv("rows.csv", x, np.array(labels)[builders.run_model("model.onnx", x)])
    result = nnslim.prune("model.onnx", pct=0.25, data="rows.csv", target="label", metric="accuracy")
    assert result.score.before == result.score.after == 1
    assert onnx.load(result.output).graph.node[-1].op_type == "ZipMap"


def test_unknown_operator_blocks_only_adjacent_layer():
    nodes = [*PLAIN, make_node("NonZero", "y", "places")]
    save_graph(nodes, make_weights(), outputs=[make_value_info("places", [2, "count"], TensorProto.INT64)])
    layers = {layer.name: layer for layer in nnslim.analyze("model.onnx").layers}
    assert layers["a"].prunable and "NonZero" in layers["out"].reason


def test_external_data_stays_external():
    onnx.save(
        onnx.load(builders.save_random_mlp(widths=(40, 80, 3))),
        "model.onnx",
        save_as_external_data=True,
        location="w.data",
    )
    result = nnslim.prune("model.onnx", pct=0.5)
    assert len(list(Path().glob("model.slim.onnx.*.data"))) == 1
    assert builders.run_model(result.output, sample_normal(2, 40)).shape == (2, 3)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda model: model.graph.node[0].input.__setitem__(1, "nowhere"),
        lambda model: model.graph.initializer[0].dims.__setitem__(0, 7),
        lambda model: setattr(model.graph.initializer[0], "data_type", 0),
        lambda model: setattr(model.graph.node[1], "op_type", "Invented"),
        lambda model: setattr(model.graph.output[0], "name", "nowhere"),
        lambda model: setattr(model.graph.input[0].type.tensor_type, "elem_type", 0),
        lambda model: model.graph.node[0].input.__setitem__(0, "y"),
        lambda model: setattr(model.opset_import[0], "version", 99),
    ],
    ids=["dangling", "short tensor", "no type", "operator", "output", "input type", "cycle", "opset"],
)
@pytest.mark.parametrize("command", ["prune --pct 0.5", "bench"])
def test_invalid_graph_prints_one_line(cli, command, corrupt):
    model = onnx.load(builders.save_random_mlp())
    corrupt(model)
    Path("model.onnx").write_bytes(model.SerializeToString())
    assert cli(command, "model.onnx").error
