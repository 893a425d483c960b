"""The registry of torch implementations of ONNX operators.

Each function takes the node's inputs by position and its attributes by name, so parameter names are part of its
interface. A node is rejected if it has an attribute that the function does not declare, or a value outside
`SUPPORTED_VALUES`. Parameters in `LITERAL_PARAMETERS` receive Python numbers, so an attribute of an older opset and the
input that replaced it are handled alike. A function may also declare `opset`, `training` and `outputs` (the node's
output count).
"""

import functools
from collections.abc import Callable, Container
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nnslim.formats.onnx.torch_ops import attention, layers, shapes
from nnslim.formats.onnx.torch_ops.recurrent import CELLS, create_recurrent_operator
from nnslim.formats.onnx.torch_ops.shapes import DTYPES, to_scalar

LITERAL_PARAMETERS = {
    "shape",
    "axes",
    "starts",
    "ends",
    "steps",
    "split",
    "pads",
    "fill",
    "repeats",
    "k",
    "dim",
    "ratio",
}
LITERAL_PARAMETERS |= {"roi", "scales", "sizes", "flag"}


def _create_variadic_operator(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda *tensors: functools.reduce(function, tensors)


def _create_reduction_operator(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run_reduction(
        x: Tensor, axes: list[int] | None = None, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        if not axes and (noop_with_empty_axes or not x.ndim):
            return function(x[None], [0], False).to(x.dtype)
        return function(x, axes or list(range(x.ndim)), bool(keepdims)).to(x.dtype)

    return run_reduction


def _reduce_product(x: Tensor, axes: list[int], keepdim: bool) -> Tensor:
    for axis in axes:
        x = x.prod(axis, keepdim=True)
    return x if keepdim else x.squeeze(axes)


def _create_extremum_operator(function: Callable[..., Tensor], empty_value: float) -> Callable[..., Tensor]:
    def reduce_extremum(x: Tensor, *args: Any) -> Tensor:
        if x.numel():
            return function(x, *args)
        return x.sum(*args) + (empty_value > 0 if x.dtype is torch.bool else empty_value)

    return _create_reduction_operator(reduce_extremum)


def _create_arg_extremum_operator(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run_arg_extremum(x: Tensor, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - function(x.flip(axis), axis, bool(keepdims))
        return function(x, axis, bool(keepdims))

    return run_arg_extremum


def _run_clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    return x if min is None and max is None else x.clamp(min, max)


def _run_cumulative_sum(x: Tensor, dim: Any, exclusive: int = 0, reverse: int = 0) -> Tensor:
    axis = to_scalar(dim)
    sums = x.flip(axis).cumsum(axis, dtype=x.dtype).flip(axis) if reverse else x.cumsum(axis, dtype=x.dtype)
    return sums - x if exclusive else sums


def _run_range(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    count = int(((limit - start).double() / delta).ceil().clamp(min=0))
    return start + delta * torch.arange(count, dtype=start.dtype, device=start.device)


def _get_spatial_axes(x: Tensor) -> list[int]:
    return list(range(2, x.ndim))


# The torch function of each of these is its name in lower case.
_SAME_NAME_OPERATORS = (
    "Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Greater IsNaN Less Log MatMul Mul "
    "Neg Reciprocal Relu Round Sigmoid Sign Sin Sinh Sqrt Sub Tan Tanh Where"
)

OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name.lower()) for name in _SAME_NAME_OPERATORS.split()},
    # Elementwise
    "And": torch.logical_and,
    "Or": torch.logical_or,
    "Xor": torch.logical_xor,
    "Not": torch.logical_not,
    "Equal": torch.eq,
    "GreaterOrEqual": torch.ge,
    "LessOrEqual": torch.le,
    "IsInf": lambda x, detect_negative=1, detect_positive=1: (
        x.isneginf() & bool(detect_negative) | x.isposinf() & bool(detect_positive)
    ),
    "Div": lambda a, b: a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc"),
    "Mod": lambda a, b, fmod=0: torch.fmod(a, b) if fmod else torch.remainder(a, b),
    "Pow": lambda a, b: torch.pow(a, b).to(a.dtype),
    "Max": _create_variadic_operator(torch.maximum),
    "Min": _create_variadic_operator(torch.minimum),
    "Sum": _create_variadic_operator(torch.add),
    "Mean": lambda *tensors: sum(tensors) / len(tensors),
    "Clip": _run_clip,
    # Activations
    "Celu": lambda x, alpha=1.0: F.celu(x, alpha),
    "Elu": lambda x, alpha=1.0: F.elu(x, alpha),
    "Gelu": lambda x, approximate="none": F.gelu(x, approximate=approximate),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "HardSwish": lambda x: F.hardswish(x),
    "LeakyRelu": lambda x, alpha=0.01: F.leaky_relu(x, alpha),
    "Mish": lambda x: F.mish(x),
    "PRelu": lambda x, slope: torch.where(x > 0, x, slope * x),
    "Selu": lambda x, alpha=1.6732632423543772, gamma=1.0507009873554805: gamma * F.elu(x, alpha),
    "Shrink": lambda x, bias=0.0, lambd=0.5: torch.where(x.abs() > lambd, x - bias * x.sign(), 0),
    "Softplus": F.softplus,
    "Softsign": lambda x: F.softsign(x),
    "Swish": lambda x, alpha=1.0: F.silu(x) if alpha == 1 else x * (alpha * x).sigmoid(),
    "ThresholdedRelu": lambda x, alpha=1.0: F.threshold(x, alpha, 0),
    "Softmax": layers.create_softmax_operator(torch.softmax),
    "LogSoftmax": layers.create_softmax_operator(torch.log_softmax),
    "Hardmax": layers.create_softmax_operator(
        lambda x, axis: torch.zeros_like(x).scatter(axis, x.argmax(axis, True), 1)
    ),
    # Layers
    "Gemm": layers.run_gemm,
    "Einsum": lambda *tensors, equation: torch.einsum(equation, *tensors),
    "Conv": layers.run_conv,
    "ConvTranspose": layers.run_conv_transpose,
    "MaxPool": layers.create_pool_operator(layers.pool_max),
    "AveragePool": layers.create_pool_operator(layers.pool_average),
    "LpPool": layers.create_pool_operator(layers.pool_lp),
    "GlobalAveragePool": lambda x: x.mean(_get_spatial_axes(x), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax(_get_spatial_axes(x), keepdim=True),
    "BatchNormalization": layers.run_batch_norm,
    "GroupNormalization": layers.run_group_norm,
    "InstanceNormalization": lambda x, scale, bias, epsilon=1e-5: F.group_norm(x, x.shape[1], scale, bias, epsilon),
    "LayerNormalization": layers.run_layer_norm,
    "LpNormalization": lambda x, axis=-1, p=2: F.normalize(x, p, axis, eps=1e-30),
    "LRN": layers.run_local_response_norm,
    "MeanVarianceNormalization": layers.run_mean_variance_norm,
    "RMSNormalization": layers.run_rms_norm,
    "SimplifiedLayerNormalization": layers.run_rms_norm,
    "Attention": attention.run_attention,
    "RotaryEmbedding": attention.run_rotary_embedding,
    "Dropout": layers.run_dropout,
    **{kind: create_recurrent_operator(kind) for kind in CELLS},
    # Reductions
    "ReduceSum": _create_reduction_operator(torch.sum),
    "ReduceMean": _create_reduction_operator(lambda x, *args: x.float().mean(*args)),
    "ReduceMax": _create_extremum_operator(torch.amax, -torch.inf),
    "ReduceMin": _create_extremum_operator(torch.amin, torch.inf),
    "ReduceProd": _create_reduction_operator(_reduce_product),
    "ReduceL1": _create_reduction_operator(lambda x, *args: x.abs().sum(*args)),
    "ReduceL2": _create_reduction_operator(lambda x, *args: torch.linalg.vector_norm(x.float(), 2, *args)),
    "ReduceLogSum": _create_reduction_operator(lambda x, *args: x.sum(*args).log()),
    "ReduceLogSumExp": _create_reduction_operator(torch.logsumexp),
    "ReduceSumSquare": _create_reduction_operator(lambda x, *args: x.square().sum(*args)),
    "ArgMax": _create_arg_extremum_operator(torch.argmax),
    "ArgMin": _create_arg_extremum_operator(torch.argmin),
    "CumSum": _run_cumulative_sum,
    # Shapes and indices
    "Identity": lambda x: x,
    "ai.onnx.ml.ZipMap": lambda x, classlabels_int64s=(), classlabels_strings=(): x,
    "Cast": lambda x, to: x.to(DTYPES[to]),
    "CastLike": lambda x, like: x.to(like.dtype),
    "Shape": lambda x, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.int64),
    "Size": lambda x: torch.tensor(x.numel()),
    "ConstantOfShape": lambda shape, value=None: torch.zeros(shape) if value is None else value[0].repeat(shape),
    "Range": _run_range,
    "Reshape": shapes.run_reshape,
    "Flatten": shapes.run_flatten,
    "Squeeze": lambda x, axes=None: x.squeeze() if axes in (None, []) else x.squeeze(axes),
    "Unsqueeze": shapes.run_unsqueeze,
    "Transpose": lambda x, perm=None: x.permute(perm or list(range(x.ndim))[::-1]),
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape)),
    "Tile": lambda x, repeats: x.repeat(repeats),
    "Concat": lambda *tensors, axis: torch.cat(tensors, axis),
    "Split": shapes.run_split,
    "SplitToSequence": shapes.run_split_to_sequence,
    "SequenceAt": lambda sequence, k: sequence[to_scalar(k)],
    "Slice": shapes.run_slice,
    "Pad": shapes.run_pad,
    "Gather": shapes.run_gather,
    "GatherElements": shapes.run_gather_elements,
    "GatherND": shapes.run_gather_nd,
    "Trilu": lambda x, k=0, upper=1: x.triu(to_scalar(k)) if upper else x.tril(to_scalar(k)),
    "DepthToSpace": shapes.run_depth_to_space,
    "Resize": shapes.run_resize,
    "Upsample": shapes.run_upsample,
    "QuantizeLinear": shapes.run_quantize_linear,
    "DequantizeLinear": shapes.run_dequantize_linear,
    # ONNX Runtime's contrib operators
    "com.microsoft.Gelu": F.gelu,
    "com.microsoft.BiasGelu": lambda x, bias: F.gelu(x + bias),
    "com.microsoft.FastGelu": lambda x, bias=None: F.gelu(x if bias is None else x + bias, approximate="tanh"),
    "com.microsoft.QuickGelu": lambda x, alpha=1.702: x * (alpha * x).sigmoid(),
    "com.microsoft.SkipLayerNormalization": layers.run_skip_layer_norm,
    "com.microsoft.SkipSimplifiedLayerNormalization": layers.run_skip_rms_norm,
    "com.microsoft.GroupQueryAttention": attention.run_group_query_attention,
    "com.microsoft.RotaryEmbedding": attention.run_contrib_rotary_embedding,
    "com.microsoft.FusedMatMul": layers.run_fused_matmul,
}

SUPPORTED_VALUES: dict[str, dict[str, Container[Any]]] = {
    "Attention": {"outputs": [1, 2, 3]},
    "SimplifiedLayerNormalization": {"outputs": [1]},
    "com.microsoft.GroupQueryAttention": {"inputs": range(12), "outputs": [1, 2, 3]},
    "com.microsoft.RotaryEmbedding": {"is_packed_batching": [0], "scale": [1]},
    "BatchNormalization": {"spatial": [1], "training_mode": [0], "outputs": [1]},
    "Cast": {"to": {code for code, dtype in DTYPES.items() if dtype is not torch.uint16}},
    "MaxPool": {"outputs": [1]},
    "QuantizeLinear": {"output_dtype": [0, *DTYPES]},
    "Resize": {
        "opset": range(11, 1000),  # opset 10 has different inputs
        "coordinate_transformation_mode": shapes.COORDINATE_TRANSFORMS,
        "antialias": [0],
        "keep_aspect_ratio_policy": ["stretch"],
    },
    "RNN": {"activations": [[name] * direction_count for name in ("Tanh", "Relu") for direction_count in (1, 2)]},
    "GRU": {"activations": [CELLS["GRU"].activations * direction_count for direction_count in (1, 2)]},
    "LSTM": {
        "activations": [CELLS["LSTM"].activations * direction_count for direction_count in (1, 2)],
        "input_forget": [0],
    },
    "com.microsoft.FusedMatMul": {"transBatchA": [0], "transBatchB": [0]},
}
