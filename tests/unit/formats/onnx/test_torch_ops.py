"""The torch implementations of ONNX operators, against ONNX Runtime."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper

from nnslim.errors import NnslimError
from nnslim.formats.onnx.differentiable import DifferentiableGraph
from nnslim.formats.onnx.graph import FlatGraph


class OneOutput(DifferentiableGraph):
    def __call__(self, values):
        return super().__call__(values)[0]


def sample_normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def make_node(operator, inputs, outputs="y", **attributes):
    domain, _, kind = operator.rpartition(".")
    return helper.make_node(kind, inputs.split(" "), outputs.split(" "), domain=domain, **attributes)


def make_model(nodes, x, opset=17, **stored):
    """Return a model of `nodes` from input "x" to output "y", with the keyword arguments as initializers."""
    declared = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
    tensors = [numpy_helper.from_array(np.asarray(array), name) for name, array in stored.items()]
    graph = helper.make_graph(nodes, "g", [declared], [helper.make_empty_tensor_value_info("y")], tensors)
    opsets = [helper.make_opsetid(*pair) for pair in (("", opset), ("com.microsoft", 1), ("ai.onnx.ml", 1))]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8)


def to_differentiable(model, parameters=("w",), training=False, device="cpu", opened=frozenset()):
    return OneOutput(FlatGraph(ir.serde.deserialize_model(model), opened), parameters, ["y"], device, training)


def run_onnx_runtime(model, x):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})[0]


def make_node_case(operator, shape, *stored, opset=17, outputs="y", **attributes):
    """Return a test case with one `operator` node; None omits an optional input."""
    names = ["" if array is None else f"s{index}" for index, array in enumerate(stored)]
    arrays = {name: array for name, array in zip(names, stored, strict=True) if name}
    x = sample_normal(*shape)
    model = make_model([make_node(operator, " ".join(["x", *names]), outputs, **attributes)], x, opset, **arrays)
    return pytest.param(model, x, id=f"{operator}-{opset}-{'-'.join(attributes)}")


def make_recurrent_case(kind, gates, *extra_options, **attributes):
    size = 3 * gates
    weights = sample_normal(2, size, 4), sample_normal(2, size, 3), sample_normal(2, 2 * size)
    return make_node_case(
        kind, (5, 2, 4), *weights, *extra_options, hidden_size=3, direction="bidirectional", **attributes
    )


def make_grouped_query_case(shape, *stored, **attributes):
    attributes |= {"num_heads": 4, "kv_num_heads": 2, "outputs": "y keys values"}
    return make_node_case("com.microsoft.GroupQueryAttention", shape, *stored, **attributes)


PAST = sample_normal(2, 2, 2, 3, 16)
IMAGE, LENGTHS = (2, 4, 7, 6), np.int32([5, 3])
WINDOW = {"kernel_shape": [3, 2], "strides": [2, 3]}
BEYOND_THE_STANDARD = [
    make_node_case("com.microsoft.Gelu", (3, 4)),
    make_node_case("com.microsoft.BiasGelu", (3, 4), sample_normal(4)),
    make_node_case("com.microsoft.FastGelu", (3, 4), sample_normal(4)),
    make_node_case("com.microsoft.QuickGelu", (3, 4), alpha=1.3),
    make_node_case("com.microsoft.FusedMatMul", (2, 4, 3), sample_normal(5, 4), transA=1, transB=1, alpha=0.5),
    make_node_case(
        "com.microsoft.SkipLayerNormalization",
        (2, 3, 4),
        sample_normal(1, 3, 4),
        sample_normal(4),
        sample_normal(4) + 1,
        sample_normal(4) / 2,
    ),
    make_node_case(
        "com.microsoft.SkipLayerNormalization", (2, 3, 4), sample_normal(1, 3, 4), sample_normal(4), outputs="z   y"
    ),
    make_node_case("SimplifiedLayerNormalization", (2, 3, 4), sample_normal(4), epsilon=0.1),
    make_node_case(
        "com.microsoft.SkipSimplifiedLayerNormalization",
        (2, 3, 4),
        sample_normal(1, 3, 4),
        sample_normal(4),
        sample_normal(4) / 2,
    ),
    make_node_case(
        "com.microsoft.SkipSimplifiedLayerNormalization",
        (2, 3, 4),
        sample_normal(1, 3, 4),
        sample_normal(4),
        outputs="z   y",
    ),
    make_node_case("com.microsoft.RotaryEmbedding", (2, 3, 16), np.int64([2]), *sample_normal(2, 9, 4)),
    make_node_case(
        "com.microsoft.RotaryEmbedding", (1, 2, 3, 8), np.int64([[4, 0, 2]]), *sample_normal(2, 9, 4), interleaved=1
    ),
    make_node_case(
        "com.microsoft.RotaryEmbedding",
        (1, 3, 16),
        np.int64([0]),
        *sample_normal(2, 9, 2),
        num_heads=2,
        rotary_embedding_dim=4,
    ),
    make_grouped_query_case((2, 5, 128), None, None, None, None, np.int32([4, 4]), np.int32(5), softcap=2.0),
    make_grouped_query_case(
        (2, 5, 64), *sample_normal(2, 2, 5, 32), None, None, np.int32([4, 2]), np.int32(5), local_window_size=3
    ),
    make_grouped_query_case(
        (2, 1, 128), None, None, *PAST, np.int32([3, 2]), np.int32(4), *sample_normal(2, 9, 8), do_rotary=1
    ),
    make_grouped_query_case((1, 2, 128), None, None, *PAST[:, :1], np.int32([4]), np.int32(5), scale=0.4),
    make_node_case("Softmax", IMAGE, opset=7),
    make_node_case("LogSoftmax", IMAGE, opset=11, axis=-2),
    make_node_case("Clip", IMAGE, opset=7, min=-0.5),
    make_node_case("Slice", IMAGE, opset=7, starts=[1, -4], ends=[99, -1], axes=[1, 3]),
    make_node_case("Pad", IMAGE, opset=7, pads=[0, 0, 1, 2, 0, 1, 0, 0], value=2.0),
    make_node_case("Split", IMAGE, opset=7, outputs="z y", split=[1, 3], axis=1),
    make_node_case("Unsqueeze", IMAGE, opset=7, axes=[0, 3]),
    make_node_case("ReduceSum", IMAGE, opset=7, axes=[1, 2], keepdims=0),
    make_node_case("Upsample", IMAGE, opset=7, scales=[1.0, 1.0, 2.0, 3.0], mode="linear"),
    make_node_case("Resize", IMAGE, None, np.float32([1, 1, 1.5, 0.6]), mode="linear"),
    make_node_case("Resize", IMAGE, None, np.float32([1, 1, 1.5, 0.6]), coordinate_transformation_mode="align_corners"),
    make_node_case(
        "Conv", IMAGE, sample_normal(6, 2, 3, 2), sample_normal(6), group=2, auto_pad="SAME_UPPER", **WINDOW
    ),
    make_node_case(
        "ConvTranspose", IMAGE, sample_normal(4, 2, 3, 2), sample_normal(4), group=2, pads=[1, 0, 0, 1], **WINDOW
    ),
    make_node_case("ConvTranspose", IMAGE, sample_normal(4, 2, 3, 3), auto_pad="SAME_LOWER", strides=[2, 2]),
    make_node_case("MaxPool", IMAGE, ceil_mode=1, pads=[1, 0, 0, 1], **WINDOW),
    make_node_case("AveragePool", IMAGE, opset=19, ceil_mode=1, count_include_pad=1, pads=[1, 0, 0, 1], **WINDOW),
    make_node_case(
        "AveragePool",
        IMAGE,
        opset=19,
        ceil_mode=1,
        count_include_pad=1,
        dilations=[2, 1],
        kernel_shape=[2, 2],
        strides=[3, 3],
    ),
    make_recurrent_case("LSTM", 4, None, sample_normal(2, 2, 3), sample_normal(2, 2, 3) / 2),
    make_recurrent_case("LSTM", 4, LENGTHS, None, None, sample_normal(2, 9)),
    make_recurrent_case("GRU", 3, linear_before_reset=1),
    make_recurrent_case("GRU", 3, LENGTHS),
    make_recurrent_case("RNN", 1, activations=["Relu", "Relu"]),
]


@pytest.mark.parametrize("model, x", BEYOND_THE_STANDARD)
def test_node_matches_onnx_runtime_directly_and_under_vmap(model, x):
    function, expected = to_differentiable(model, ["x"]), run_onnx_runtime(model, x)
    leaf = torch.tensor(x, requires_grad=True)
    direct, mapped = function({"x": leaf}), torch.vmap(lambda row: function({"x": row}))(leaf[None])[0]
    for actual in (direct, mapped):
        np.testing.assert_allclose(actual.detach(), expected, rtol=1e-4, atol=1e-5, strict=True)
    gradients = [torch.autograd.grad(actual.square().sum(), leaf)[0] for actual in (direct, mapped)]
    assert gradients[0].any()
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


def test_preprocessing_and_zipmap_are_excluded():
    nodes = [
        make_node("ai.onnx.ml.Scaler", "x", "scaled", offset=[1.0], scale=[2.0]),
        make_node("MatMul", "scaled w", "scores"),
        make_node("ai.onnx.ml.ZipMap", "scores", classlabels_strings=["a", "b"]),
    ]
    function = to_differentiable(make_model(nodes, sample_normal(3, 4), w=sample_normal(4, 2)))
    assert function.inputs == ["scaled"]
    np.testing.assert_allclose(function({"scaled": torch.eye(4)}), sample_normal(4, 2))


def test_all_unsupported_operators_are_named():
    nodes = [make_node("MatMul", "x w", "a"), make_node("Det", "a", "b"), make_node("Resize", "b", antialias=1)]
    with pytest.raises(NnslimError, match=r"for Det, Resize with antialias=1\. Prune without --time and --epochs"):
        to_differentiable(make_model(nodes, sample_normal(4, 4), w=sample_normal(4, 4)))


def test_half_precision_is_upcast():
    nodes = [make_node("Cast", "x", "half", to=onnx.TensorProto.FLOAT16), make_node("MatMul", "half w")]
    function = to_differentiable(make_model(nodes, sample_normal(1, 2), w=np.eye(2, dtype=np.float16)))
    assert function({"x": torch.tensor([[1e6, 1]])}).tolist() == [[1e6, 1]]


def test_gradients_pass_through_quantization_nodes():
    nodes = [
        make_node("DequantizeLinear", "levels step", "w"),
        make_node("MatMul", "x w", "sum"),
        make_node("QuantizeLinear", "sum step zero", "rounded"),
        make_node("DequantizeLinear", "rounded step zero"),
    ]
    x = np.float32([[0.3, 0.4]])
    model = make_model(nodes, x, levels=np.int8([[3], [5]]), step=np.float32(0.25), zero=np.int8(1))
    function, w = to_differentiable(model), torch.tensor([[1.0], [2.0]], requires_grad=True)
    assert function({"x": torch.tensor(x)}).item() == 0.75
    y = function({"x": torch.tensor(x), "w": w})
    y.backward()
    assert y.item() == 1
    np.testing.assert_allclose(w.grad, x.T)


@pytest.mark.parametrize("mapped", [False, True])
def test_training_uses_and_updates_batch_statistics(mapped):
    x, ones = torch.tensor(sample_normal(50, 3)) + 5, np.ones(3, np.float32)
    model = make_model(
        [make_node("BatchNormalization", "x w b mean var")],
        sample_normal(1, 3),
        w=ones,
        b=0 * ones,
        mean=ones,
        var=ones,
    )
    function = to_differentiable(model, training=True)
    held = {"mean": torch.zeros(3), "var": torch.ones(3), "w": torch.ones(3, requires_grad=True)}
    y = torch.vmap(lambda row: function({"x": row, **held}))(x[:, None])[:, 0] if mapped else function({"x": x, **held})
    y.square().mean(0).sum().backward()
    torch.testing.assert_close(held["mean"], 0.1 * x.mean(0))
    torch.testing.assert_close(held["w"].grad, torch.full((3,), 2.0), rtol=1e-3, atol=0)


@pytest.mark.parametrize("training, dropped", [(False, 0), (True, 0.3)])
def test_dropout_is_active_only_in_training(training, dropped):
    torch.manual_seed(0)
    function = to_differentiable(
        make_model([make_node("Dropout", "x w")], sample_normal(1), w=np.float32(0.3)), training=training
    )
    y = function({"x": torch.ones(10_000)})
    assert (y == 0).float().mean().item() == pytest.approx(dropped, abs=0.02)
    assert y.mean().item() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("condition, factor", [(True, 2), (False, -1)])
def test_if_runs_selected_branch(condition, factor):
    def make_branch(inner):
        return helper.make_graph([inner], "b", [], [helper.make_empty_tensor_value_info(inner.output[0])])

    choice = make_node(
        "If",
        "c",
        then_branch=make_branch(make_node("Mul", "x w", "a")),
        else_branch=make_branch(make_node("Neg", "x", "b")),
    )
    model = make_model([choice], sample_normal(1), w=np.float32(2), c=condition)
    function = to_differentiable(model, opened={("y", "then_branch"), ("y", "else_branch")})
    assert function({"x": torch.ones(1)}).item() == factor
    with pytest.raises(NnslimError, match="for If"):
        to_differentiable(model)


def test_shape_arithmetic_stays_on_cpu():
    """Tensors on the meta device cannot be read, so a shape computed there would raise."""
    nodes = [
        make_node("Shape", "x", "shape"),
        make_node("Gather", "shape first", "rows"),
        make_node("Concat", "rows rest", "target", axis=0),
        make_node("Reshape", "x target", "flat"),
        make_node("Cast", "shape", "sizes", to=onnx.TensorProto.FLOAT),
        make_node("Concat", "sizes sizes", "factors", axis=0),
        make_node("Mul", "flat factors", "scaled"),
        make_node("MatMul", "scaled w"),
    ]
    model = make_model(nodes, sample_normal(5, 2, 3), first=[0], rest=[-1], w=sample_normal(6, 4))
    y = to_differentiable(model, device="meta")({"x": torch.empty(5, 2, 3, device="meta")})
    assert y.is_meta and y.shape == (5, 4)
