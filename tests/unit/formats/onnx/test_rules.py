"""Dependency rules for less common ONNX operators, domains and shapes."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import nnslim
from nnslim.config.options import ModelOptions
from nnslim.formats.onnx.handler import OnnxHandler
from nnslim.graph.masks import PruningMask
from nnslim.model import load_model, trace_model
from tests.helpers import builders
from tests.helpers.onnx_graphs import (
    FIRST,
    KEEP_MASK,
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
from tests.helpers.wirings import Net


def edit_saved_model(edit):
    model = onnx.load("model.onnx")
    edit(model)
    onnx.save(model, "model.onnx")


def assert_torch_matches_runtime(x):
    graph = OnnxHandler(Path("model.onnx")).trace_graph({"x": x})
    function = graph.to_differentiable(["y"], "cpu", training=False)
    input_values = {name: torch.tensor(array) for name, array in graph.run([{"x": x}], function.inputs)[0].items()}
    weight = torch.tensor(graph.read_tensor("a.weight"), requires_grad=True)
    (actual,) = function(input_values | {"a.weight": weight})
    np.testing.assert_allclose(actual.detach(), graph.run([{"x": x}], ["y"])[0]["y"], atol=1e-4)
    assert torch.autograd.grad(actual.square().sum(), weight)[0].any()


@pytest.mark.parametrize("flat", [True, False])
@pytest.mark.parametrize("constant", [True, False])
def test_sparse_weights_are_pruned(flat, constant):
    dense = (arrays := make_weights()).pop("a.weight")
    indices = np.flatnonzero(dense) if flat else np.argwhere(dense)
    stored = numpy_helper.from_array(dense[dense != 0], "a.weight"), numpy_helper.from_array(indices)
    sparse = helper.make_sparse_tensor(*stored, dense.shape)
    save_graph([helper.make_node("Constant", [], ["a.weight"], sparse_value=sparse)] * constant + PLAIN, arrays)
    edit_saved_model(lambda model: model.graph.sparse_initializer.extend([] if constant else [sparse]))
    check_pruning(repair=True)


@pytest.mark.parametrize("in_nodes", [False, True])
def test_explicit_default_domain_is_accepted(in_nodes):
    def set_explicit_domain(model):
        for proto in (model.opset_import[0], *(model.graph.node if in_nodes else ())):
            proto.domain = "ai.onnx"

    save_graph(PLAIN, make_weights())
    edit_saved_model(set_explicit_domain)
    check_pruning(repair=True)


@with_and_without_repair
@pytest.mark.parametrize("kind", [TensorProto.INT8, TensorProto.INT16, TensorProto.INT4])
def test_quantize_linear_with_output_dtype_is_pruned(repair, kind):
    nodes = [
        make_node("QuantizeLinear", "out.weight step", "q", output_dtype=kind),
        make_node("DequantizeLinear", "q step", "w"),
    ]
    nodes += [*PLAIN[:2], make_node("Gemm", "r w out.bias", "y")]
    save_graph(
        nodes, make_weights(step=np.float32(0.25 if kind == TensorProto.INT4 else 0.02)), opset=21, ir_version=10
    )
    check_pruning(repair, tolerance=0.02)


@with_and_without_repair
@pytest.mark.parametrize("split", [np.int64(16), np.int64([16, 16])])
def test_split_to_sequence_is_pruned_and_differentiable(repair, split):
    arrays = make_weights(split=split, first=np.int64(0), last=np.int64(-1))
    arrays |= {
        "a.weight": sample_normal(6, 32) * np.tile(KEEP_MASK, 2),
        "a.bias": sample_normal(32) * np.tile(KEEP_MASK, 2),
    }
    nodes = [make_node("SplitToSequence", "h split", "both", axis=-1), make_node("SequenceAt", "both first", "gate")]
    save_graph(
        [FIRST, *nodes, make_node("SequenceAt", "both last", "up"), make_node("Mul", "gate up", "r"), LAST], arrays
    )
    check_pruning(repair)
    assert_torch_matches_runtime(sample_normal(5, 6))


def test_sequence_output_is_unprunable_and_concatenated():
    pieces = helper.make_tensor_sequence_value_info("pieces", TensorProto.FLOAT, None)
    nodes = [*PLAIN, make_node("SplitToSequence", "h", "pieces", axis=1)]
    save_graph(nodes, make_weights(), outputs=[make_value_info("y", ["batch", 3]), pieces])
    source, feed = OnnxHandler(Path("model.onnx")), {"x": sample_normal(2, 6)}
    graph = source.trace_graph(feed)
    assert not graph.structure.layers[0].groups
    for actual in (source.create_runtime()(feed, ["pieces"])[0], graph.run([feed], ["pieces"])[0]["pieces"]):
        np.testing.assert_allclose(actual, graph.run([feed], ["h"])[0]["h"].T.ravel(), atol=1e-6)


HEAD, QUERIES, KEYS, STEPS = 16, 8, 4, 3


def save_attention_model(operator, cached):
    """With `cached`, zero the first query head of each pair; otherwise both query heads of the second key head."""
    zeroed = np.arange(QUERIES) % 2 == 0 if cached else np.arange(QUERIES) // 2 == 1
    arrays = {f"{name}.weight": sample_normal(6, n * HEAD) for name, n in (("a", QUERIES), ("k", KEYS), ("v", KEYS))}
    arrays["a.weight"] *= np.repeat(~zeroed, HEAD)
    arrays |= {"out.weight": sample_normal(QUERIES * HEAD, 3) * np.repeat(~zeroed, HEAD)[:, None]}
    arrays |= {"cos": sample_normal(9, HEAD // 2), "sin": sample_normal(9, HEAD // 2), "at": np.arange(STEPS)[None]}
    arrays |= {"last": np.int32([STEPS - 1]), "total": np.int32(STEPS)}
    nodes = [make_node("MatMul", f"x {name}.weight", name) for name in "akv"]
    if operator == "Attention":
        nodes += [
            make_node("RotaryEmbedding", f"{x} cos sin at", f"{x}2", num_heads=n) for x, n in (("a", 8), ("k", 4))
        ]
        past = "  past past" if cached else ""
        arrays |= {"past": sample_normal(1, KEYS, 2, HEAD)} if cached else {}
        outputs = "r keys values" if cached else "r"
        nodes += [make_node(operator, f"a2 k2 v{past}", outputs, q_num_heads=QUERIES, kv_num_heads=KEYS, is_causal=1)]
    else:
        nodes += [make_node("RotaryEmbedding", f"{x} at cos sin", f"{x}2", **MICROSOFT) for x in "ak"]
        nodes += [make_node("Concat", "a2 k2 v", "all", axis=2)] if operator == "packed" else []
        input_values = "all  " if operator == "packed" else "a2 k2 v"
        settings = {"num_heads": QUERIES, "kv_num_heads": KEYS, **MICROSOFT}
        nodes += [make_node("GroupQueryAttention", f"{input_values}   last total", "r keys values", **settings)]
    outputs = [make_value_info("y", [1, STEPS, 3]), *[make_value_info("keys", [1, KEYS, None, HEAD])] * cached]
    save_graph(
        [*nodes, make_node("MatMul", "r out.weight", "y")], arrays, (STEPS, 6), opset=23, ir_version=10, outputs=outputs
    )
    edit_saved_model(lambda model: model.graph.input[0].CopyFrom(make_value_info("x", [1, STEPS, 6])))


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("operator", ["Attention", "GroupQueryAttention", "packed"])
def test_grouped_query_attention_heads_are_pruned(operator, cached):
    save_attention_model(operator, cached)
    options = {"pct": 0.5 if cached else 0.25, "data": sample_normal(100, STEPS, 6), "force": True}
    result = nnslim.prune("model.onnx", layer="a", **options)
    assert (result.layers[0].kind, result.layers[0].after) == ("heads", 4 if cached else 3)
    x = sample_normal(1, STEPS, 6)
    np.testing.assert_allclose(builders.run_model(result.output, x), builders.run_model("model.onnx", x), atol=0.02)
    assert_torch_matches_runtime(x)


def make_loop_node(kind):
    """Return a `kind` node that runs layer `b` four times per sample, or on even iterations only for "If"."""
    step = [make_node("Gemm", "state b.weight b.bias", "mixed", transB=1), make_node("Tanh", "mixed", "next")]
    initializers = make_tensors({"b.weight": sample_normal(16, 16), "b.bias": sample_normal(16)})
    state, result = [make_value_info("state", ["batch", 16])], [make_value_info("next", ["batch", 16])]
    if kind == "Scan":
        body = helper.make_graph(step, "body", [*state, make_value_info("tick", [])], result, initializers)
        return make_node("Scan", "h ticks", "r", body=body, num_scan_inputs=1)
    if kind == "If":
        step[1].output[0] = "new"
        yes = helper.make_graph(step, "yes", [], [make_value_info("new")], initializers)
        no = helper.make_graph([make_node("Identity", "state", "old")], "no", [], [make_value_info("old")])
        step = [make_node("Mod", "i two", "odd"), make_node("Cast", "odd", "skip", to=TensorProto.BOOL)]
        step, initializers = [*step, make_node("If", "skip", "next", then_branch=no, else_branch=yes)], []
    ends = [make_value_info("i", [], TensorProto.INT64), make_value_info("on", [], TensorProto.BOOL), *state]
    step += [make_node("Identity", "on", "more")]
    body = helper.make_graph(step, "body", ends, [make_value_info("more", [], TensorProto.BOOL), *result], initializers)
    return make_node("Loop", "four  h", "r", body=body)


@pytest.mark.parametrize(("kind", "runs"), [("Loop", 4), ("Scan", 4), ("If", 2)])
def test_layers_in_subgraph_are_counted(kind, runs):
    save_graph(
        [FIRST, make_loop_node(kind), LAST], make_weights(four=np.int64(4), two=np.int64(2), ticks=sample_normal(4))
    )
    actual = nnslim.analyze("model.onnx")
    assert actual.params == 7 * 16 + 17 * 16 + 17 * 3
    assert actual.multiply_adds == 6 * 16 + runs * 16 * 16 + 16 * 3
    assert [layer.name for layer in actual.layers] == ["a", "b", "out"] and "inside" in actual.layers[1].reason


@with_and_without_repair
@pytest.mark.parametrize("sampler", ["RandomNormalLike", "RandomUniformLike", "Bernoulli"])
def test_pruned_graph_draws_same_random_values(repair, sampler):
    nodes = [*PLAIN[:2], make_node("Gemm", "r out.weight out.bias", "mean"), make_node("Sigmoid", "mean", "p")]
    nodes += [make_node(sampler, "p", "noise"), make_node("Add", "mean noise", "y")]
    save_graph(nodes, make_weights())
    options = {"layer": "a", "pct": 0.25, "data": sample_normal(300, 6), "force": True, "repair": repair}
    slim = nnslim.prune("model.onnx", **options).output
    feed = {"x": sample_normal(5, 6)}
    runs = [OnnxHandler(Path(path)).create_runtime()(feed, ["y", "mean"]) for path in ("model.onnx", slim)]
    np.testing.assert_allclose(runs[0], runs[1], atol=0.01)
    assert np.std(runs[0][0] - runs[0][1]) > 0.1
    graph = OnnxHandler(Path("model.onnx")).trace_graph(feed)
    first, second = graph.prune_units(PruningMask(graph.structure, {})).run([feed, feed], ["y"])
    np.testing.assert_allclose([first["y"], second["y"]], [runs[0][0]] * 2, atol=1e-6)
    assert not any(attr.name == "seed" for node in onnx.load(slim).graph.node for attr in node.attribute)
    if sampler != "Bernoulli":
        assert_torch_matches_runtime(feed["x"])


def test_constant_of_shape_does_not_tie_widths():
    arrays = make_weights() | {"b.weight": sample_normal(16, 16) * (np.arange(16) < 8)}
    nodes = [*PLAIN[:1], make_node("Shape", "h", "size"), make_node("ConstantOfShape", "size", "zeros")]
    save_graph([*nodes, make_node("MatMul", "h b.weight", "m"), make_node("Add", "zeros m", "r"), LAST], arrays)
    slim, x = nnslim.prune("model.onnx", layer=["a=12", "b=8"], method="l2", repair=False).output, sample_normal(5, 6)
    np.testing.assert_allclose(builders.run_model(slim, x), builders.run_model("model.onnx", x), atol=1e-5)


def test_layers_that_determine_length_are_unprunable():
    arrays = make_weights(zero=np.float32(0), one=np.float32(1), axis=np.int64([1]))
    arrays |= {
        "early.weight": sample_normal(6, 8),
        "length.weight": sample_normal(8, 1),
        "a.weight": sample_normal(1, 16) * KEEP_MASK,
    }
    nodes = [make_node("MatMul", "x early.weight", "e"), make_node("MatMul", "e length.weight", "l")]
    nodes += [make_node("ReduceL1", "l", "end", keepdims=0), make_node("Range", "zero end one", "times")]
    nodes += [make_node("Unsqueeze", "times axis", "t"), make_node("Gemm", "t a.weight a.bias", "h"), *PLAIN[1:]]
    save_graph(nodes, arrays, outputs=[make_value_info("y", ["length", 3])])
    early, _, later, _ = OnnxHandler(Path("model.onnx")).trace_graph({"x": 3 + sample_normal(4, 6)}).structure.layers
    assert "determine the length" in early.unprunable_reason and early.column_axis is None and later.groups


def save_image_model(dynamic):
    def forward_fn(m, x):
        h = m.c(m.b(m.a(x).relu()).relu())
        return h * m.e(m.d(h.mean((2, 3)).view(x.shape[0], -1, 1, 1)).relu()).sigmoid()

    parts = {"a": nn.Conv2d(3, 4, 3, 16, 1)} | {name: nn.Conv2d(4, 4, 1) for name in "bcde"}
    axes = {"x": {0: "batch"} | ({2: "height", 3: "width"} if dynamic else {})}
    x = torch.zeros(2, 3, 16, 16)
    torch.onnx.export(
        Net(forward_fn, parts).eval(), (x,), "model.onnx", input_names=["x"], dynamic_axes=axes, dynamo=False
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("dynamic", "kind"), [(True, "conv"), (False, "fc")])
def test_assumed_image_size_does_not_decide_layer_kind(dynamic, kind):
    save_image_model(dynamic)
    assert [layer.kind for layer in nnslim.analyze("model.onnx").layers] == ["conv", kind, kind, "fc", "fc"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("note", [{"imgsz": "[64, 96]"}, {"nnslim.shape.x": "3,64,96"}])
def test_input_size_is_read_from_metadata(note):
    save_image_model(dynamic=True)
    edit_saved_model(lambda model: helper.set_model_props(model, note))
    assert OnnxHandler(Path("model.onnx")).inputs[0].shape_hint == (3, 64, 96)
    model = trace_model(load_model("model.onnx", ModelOptions()), None)
    assert model.macs_per_sample == 4 * 6 * (4 * 27 + 2 * 16) + 2 * 16
