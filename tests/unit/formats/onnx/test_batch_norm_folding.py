"""Folding of batch normalization into Gemm nodes."""

import math

import numpy as np
import onnx
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper, numpy_helper

import nnslim
from tests.helpers.builders import run_model, save_random_mlp


@given(st.sets(st.sampled_from(["x", "fc1.sum", "fc1.out", "fc2.out"]), min_size=1), st.integers(0, 99))
def test_batch_norm_next_to_gemm_is_folded_exactly(normalized_values, seed):
    model, rng = onnx.load(save_random_mlp()), np.random.default_rng(seed)
    nodes = []
    for node in model.graph.node:
        if (value := node.input[0]) in normalized_values:
            width = {"x": 4, "fc1": 20, "fc2": 10}[value.split(".")[0]]
            names = [f"{value}.{part}" for part in ("scale", "shift", "mean", "variance")]
            arrays = rng.uniform(0.5, 2, (4, width)).astype(np.float32)
            model.graph.initializer.extend(map(numpy_helper.from_array, arrays, names))
            nodes.append(helper.make_node("BatchNormalization", [value, *names], [f"{value}.normed"]))
            node.input[0] = f"{value}.normed"
        nodes.append(node)
    graph = model.graph
    model.graph.CopyFrom(helper.make_graph(nodes, "normed", graph.input, graph.output, graph.initializer))
    last = next(tensor for tensor in model.graph.initializer if tensor.name == "fc3.weight")
    weight = numpy_helper.to_array(last) * (np.arange(10) < 5)
    last.CopyFrom(numpy_helper.from_array(weight, last.name))
    onnx.save(model, "model.onnx")
    result = nnslim.prune("model.onnx", layer="fc2", keep=5, method="trimmed", repair=False)
    written = onnx.load(result.output).graph
    assert {node.op_type for node in written.node} == {"Gemm", "Relu"}
    assert result.params.after == sum(math.prod(tensor.dims) for tensor in written.initializer)
    x = rng.normal(size=(20, 4))
    np.testing.assert_allclose(run_model(result.output, x), run_model("model.onnx", x), atol=1e-4)
