"""Builders for hand-written ONNX graphs, and a check that pruning their zeroed units preserves the outputs."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import nnslim
from tests.helpers import builders

RNG = np.random.default_rng(0)
KEEP_MASK = np.arange(16) % 4 != np.repeat([1, 0, 3, 2], 4)
MICROSOFT = {"domain": "com.microsoft"}
with_and_without_repair = pytest.mark.parametrize("repair", [False, True], ids=["sliced", "repaired"])


def sample_normal(*shape):
    return RNG.normal(0, 0.5, shape).astype(np.float32)


def make_node(kind, inputs, outputs, **attributes):
    return helper.make_node(kind, inputs.split(" "), outputs.split(" "), **attributes)


def make_value_info(name, shape=None, kind=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, kind, shape)


def make_tensors(arrays):
    return [numpy_helper.from_array(array, name) for name, array in arrays.items()]


def make_weights(**extra_arrays):
    """Return the initializers of `PLAIN`. Layer `a` has 16 units, a quarter of them zeroed."""
    arrays = {"a.weight": sample_normal(6, 16) * KEEP_MASK, "a.bias": sample_normal(16) * KEEP_MASK}
    return arrays | {"out.weight": sample_normal(16, 3), "out.bias": sample_normal(3)} | extra_arrays


def save_graph(nodes, arrays, row=(6,), result=(3,), opset=17, ir_version=8, outputs=None):
    inputs = [make_value_info("x", ["batch", *row])]
    inputs += [make_value_info(name, array.shape) for name, array in arrays.items()] if ir_version < 4 else []
    graph = helper.make_graph(
        nodes, "g", inputs, outputs or [make_value_info("y", ["batch", *result])], make_tensors(arrays)
    )
    domains = {"": opset} | {n.domain: 1 for n in nodes if n.domain}
    opsets = [helper.make_opsetid(*item) for item in domains.items()]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=ir_version), "model.onnx")


def check_pruning(repair, layer="a", row=(6,), units=16, tolerance=2e-3):
    samples, held_out = sample_normal(2, 200, *row)
    options = {"data": samples, "force": True, "method": "l2", "repair": repair}
    result = nnslim.prune("model.onnx", layer=layer, pct=0.25, output="slim.onnx", **options)
    assert (result.layers[0].before, result.layers[0].after) == (units, units * 3 // 4)
    assert nnslim.analyze("slim.onnx").params == result.params.after < result.params.before
    before, after = (builders.run_model(path, held_out) for path in ("model.onnx", "slim.onnx"))
    np.testing.assert_allclose(after, before, atol=tolerance * np.abs(before).max())
    return onnx.load("slim.onnx")


FIRST, LAST = make_node("Gemm", "x a.weight a.bias", "h"), make_node("Gemm", "r out.weight out.bias", "y")
PLAIN = [FIRST, make_node("Relu", "h", "r"), LAST]
