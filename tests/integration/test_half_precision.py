"""Half-precision models are exported and quantized for ONNX Runtime's CPU provider."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import nnslim

INPUTS = np.random.default_rng(0).normal(size=(200, 128)).astype(np.float32)


def create_model(dtype):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(128, 256), nn.LayerNorm(256), nn.GELU(), nn.Linear(256, 128)).eval().to(dtype)


def compute_relative_error(path, model, dtype):
    session = onnxruntime.InferenceSession(path)
    (actual,) = session.run(None, {session.get_inputs()[0].name: INPUTS.astype(dtype)})
    assert actual.dtype == dtype
    expected = model.float()(torch.from_numpy(INPUTS)).detach().numpy()
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(("dtype", "file_dtype"), [(torch.bfloat16, np.float32), (torch.float16, np.float16)])
def test_half_precision_module_is_quantized(dtype, file_dtype):
    model = create_model(dtype)
    nnslim.quantize(model, data=INPUTS, task="values", max_loss=5, output="int8.onnx")
    onnx.checker.check_model("int8.onnx", full_check=True)
    assert Path("int8.onnx").stat().st_size < 1.3 * 2 * 128 * 256
    assert compute_relative_error("int8.onnx", model, file_dtype) < 0.05


def test_float16_onnx_file_is_quantized():
    weight = np.random.default_rng(1).normal(size=(128, 256)).astype(np.float16)
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> layer (float16[n, 128] x) => (float16[n, 256] y)'
        "{ product = MatMul(x, weight) y = Relu(product) }"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "weight"))
    onnx.save(model, "half.onnx")
    result = nnslim.quantize("half.onnx", data=INPUTS, task="values", max_loss=5)
    assert result.file_bytes.after < 0.6 * result.file_bytes.before
    (actual,) = onnxruntime.InferenceSession(result.output).run(None, {"x": INPUTS.astype(np.float16)})
    expected = np.maximum(INPUTS @ weight, 0)
    assert actual.dtype == np.float16
    assert np.linalg.norm(actual - expected) < 0.05 * np.linalg.norm(expected)
