"""A small ONNX encoder with an embedding table."""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from tests.helpers.builders import compute_relative_error, sample_normal

ROW_COUNT, FEATURE_COUNT, TOKEN_COUNT = 400, 32, 5
LOW_RANK_TABLE = sample_normal(ROW_COUNT, 4) @ sample_normal(4, FEATURE_COUNT, seed=1) / 2
FULL_RANK_TABLE = sample_normal(ROW_COUNT, FEATURE_COUNT)


def save_encoder(table, hidden_weight=None, is_tied=False):
    """Save a lookup in `table`, a hidden layer and a mean over the tokens. The output layer is `table` if `is_tied`."""
    arrays = {
        "tokens.weight": table,
        "hidden.weight": sample_normal(FEATURE_COUNT, FEATURE_COUNT, seed=2) / 6
        if hidden_weight is None
        else hidden_weight,
    }
    if not is_tied:
        arrays["head.weight"] = sample_normal(12, FEATURE_COUNT, seed=3)
    nodes = [
        helper.make_node("Gather", ["tokens.weight", "ids"], ["vectors"]),
        helper.make_node("MatMul", ["vectors", "hidden.weight"], ["sums"]),
        helper.make_node("Tanh", ["sums"], ["states"]),
        helper.make_node("ReduceMean", ["states"], ["pooled"], axes=[1], keepdims=0),
        helper.make_node("Gemm", ["pooled", "tokens.weight" if is_tied else "head.weight"], ["y"], transB=1),
    ]
    graph = helper.make_graph(
        nodes,
        "encoder",
        [helper.make_tensor_value_info("ids", TensorProto.INT64, ["batch", TOKEN_COUNT])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["batch", ROW_COUNT if is_tied else 12])],
        [numpy_helper.from_array(np.asarray(array, np.float32), name) for name, array in arrays.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), "model.onnx")
    return "model.onnx"


def sample_ids(count, seed, low=0, high=ROW_COUNT):
    return np.random.default_rng(seed).integers(low, high, (count, TOKEN_COUNT))


def measure_error(path, ids):
    actual, expected = (onnxruntime.InferenceSession(str(p)).run(None, {"ids": ids})[0] for p in (path, "model.onnx"))
    return compute_relative_error(actual, expected)


def read_tensors(path):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}
