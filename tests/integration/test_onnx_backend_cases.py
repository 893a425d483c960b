"""The torch implementations of ONNX operators, against the ONNX backend test cases, which are slow to generate."""

import functools
import warnings

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

from nnslim.errors import NnslimError
from nnslim.formats.onnx.differentiable import DifferentiableGraph
from nnslim.formats.onnx.graph import FlatGraph
from nnslim.formats.onnx.torch_ops.registry import OPERATORS
from nnslim.formats.onnx.torch_ops.shapes import to_torch

STANDARD = sorted(key for key in OPERATORS if "." not in key and "Sequence" not in key)
# Any other error for a backend test case fails the test.
EXPECTED_ERRORS = (" on ", "Cast with to=", "output_dtype=", "training_mode=1", "MaxPool with outputs=2", "Resize with")
EXPECTED_ERRORS += ("Attention with outputs=4",)
INCOMPARABLE = (
    "test_training_dropout",  # the expected mask comes from NumPy's generator
    # The standard counts ceil_mode's overhang here, and ONNX Runtime does not; test_torch_ops.py covers it.
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
)
if onnx.__version__.startswith("1.23."):  # its expected values here differ from ONNX Runtime's and from later releases'
    INCOMPARABLE += tuple(f"test_resize_downsample_scales_{mode}_align_corners" for mode in ("linear", "cubic"))


@functools.cache
def load_standard_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = load_model_tests(kind="node")
    return [case for case in cases if len(case.model.graph.node) == 1 and not case.name.startswith(INCOMPARABLE)]


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


@pytest.mark.parametrize("operator", STANDARD)
def test_operator_matches_onnx_backend_cases(operator):
    passed = 0
    for case in (case for case in load_standard_cases() if case.model.graph.node[0].op_type == operator):
        inputs, outputs = ([as_array(value) for value in values] for values in case.data_sets[0])
        if not all(isinstance(array, np.ndarray | np.generic) for array in inputs + outputs):
            continue
        graph = FlatGraph(ir.serde.deserialize_model(case.model))
        names = graph.dataflow.inputs
        try:
            functions = [DifferentiableGraph(graph, names, [output], "cpu", False) for output in graph.dataflow.outputs]
        except NnslimError as error:
            assert any(reason in str(error) for reason in EXPECTED_ERRORS), case.name
            continue
        half = any(array.dtype.name.endswith("float16") for array in inputs + outputs)
        for function, expected in zip(functions, outputs, strict=True):
            actual = function(dict(zip(names, map(to_torch, inputs), strict=True)))[0].numpy()
            assert actual.shape == expected.shape, case.name
            assert actual.dtype == to_torch(expected).numpy().dtype or operator == "QuantizeLinear", case.name
            limits = {"rtol": 2e-2, "atol": 2e-2} if half else {"rtol": 1e-3, "atol": 1e-5}
            np.testing.assert_allclose(actual.astype(float), expected.astype(float), err_msg=case.name, **limits)
        passed += 1
    assert passed or not onnx.defs.has(operator)
