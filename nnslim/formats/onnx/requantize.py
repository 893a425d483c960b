"""Write float values into a weight that is stored as integers."""

import ml_dtypes
import numpy as np
import onnx_ir as ir

from nnslim.formats.onnx.editing import create_tensor, set_constant_input, set_tensor
from nnslim.formats.onnx.graph import get_attribute, get_constant_tensor
from nnslim.quantization.gptq import UNSIGNED_LIMIT, UNSIGNED_ZERO_POINT

MAX_RANGE_RATIO = 1.001  # a scale increases only if the values exceed its range by more than this factor


def _get_constant_input(node: ir.Node, index: int) -> np.ndarray | None:
    value = node.inputs[index] if index < len(node.inputs) else None
    tensor = get_constant_tensor(value) if value is not None else None
    return None if tensor is None else tensor.numpy()


def _get_first_producer(node: ir.Node, op_type: str) -> ir.Node | None:
    """Return the producer of the first input of `node`, if it is an `op_type` node with inputs."""
    value = node.inputs[0]
    producer = value.producer() if value is not None else None
    return producer if producer is not None and producer.inputs and producer.op_type == op_type else None


def match_weight_only_pattern(node: ir.Node) -> ir.Value | None:
    """Return `levels` if `node` is Mul(Sub(Cast(levels), UNSIGNED_ZERO_POINT), scales), else None.

    `levels` must be a uint8 tensor with one scale for each index of one axis.
    """
    subtract = _get_first_producer(node, "Sub") if node.op_type == "Mul" else None
    cast = _get_first_producer(subtract, "Cast") if subtract is not None else None
    if subtract is None or cast is None:
        return None
    scales = _get_constant_input(node, 1)
    zero_point = _get_constant_input(subtract, 1)
    levels = _get_constant_input(cast, 0)
    if scales is None or zero_point is None or levels is None or levels.dtype != np.uint8:
        return None
    is_per_channel = scales.ndim == levels.ndim > 1 and scales.size == max(scales.shape) and scales.size in levels.shape
    return cast.inputs[0] if is_per_channel and zero_point.tolist() == UNSIGNED_ZERO_POINT else None


def requantize_weight(
    model: ir.Model, node: ir.Node, values: np.ndarray, scale_factors: np.ndarray | None = None
) -> None:
    """Store `values` in the quantized tensor that `node` dequantizes.

    The scales are multiplied by `scale_factors`, and otherwise increase only where `values` exceed their range.
    """
    if (weight_only_levels := match_weight_only_pattern(node)) is not None:
        _requantize_weight_only(model, node, levels=weight_only_levels, values=values)
        return
    source = node.inputs[0]
    old_scale = _get_constant_input(node, 1)
    zero_point = _get_constant_input(node, 2)
    assert source is not None and old_scale is not None
    # The stored tensor contains either the levels, or floats that a QuantizeLinear node converts.
    quantize_node = source.producer() if get_constant_tensor(source) is None else None
    first_node = quantize_node or node
    stored = _get_constant_input(first_node, 0)
    assert stored is not None
    if zero_point is not None:
        level_dtype = zero_point.dtype
    elif quantize_node:
        level_dtype = ir.DataType(get_attribute(first_node, "output_dtype") or ir.DataType.UINT8).numpy()
    else:
        level_dtype = stored.dtype
    has_float_levels = "float" in level_dtype.name
    limits = ml_dtypes.finfo(level_dtype) if has_float_levels else ml_dtypes.iinfo(level_dtype)
    min_level, max_level = float(limits.min), float(limits.max)

    axis = get_attribute(node, "axis", 1) % max(values.ndim, 1) if old_scale.size > 1 else None
    broadcast_shape = [-1 if index == axis else 1 for index in range(values.ndim)]
    multiplier = 1 if scale_factors is None else scale_factors.reshape(broadcast_shape)
    scale = old_scale.astype(np.float64).reshape(broadcast_shape) * multiplier
    offset = 0 if zero_point is None else zero_point.astype(np.float64).reshape(broadcast_shape)
    max_magnitudes = np.where(values > 0, max_level - offset, offset - min_level).clip(min=1) * scale
    other_axes = tuple(index for index in range(values.ndim) if index != axis)
    range_ratios = (np.abs(values) / max_magnitudes).max(axis=other_axes, keepdims=True)
    range_ratios = np.where(range_ratios > MAX_RANGE_RATIO, range_ratios, 1)
    scale = scale * range_ratios
    for consumer in filter(None, (node, quantize_node)):
        set_constant_input(model, consumer, 1, scale.reshape(old_scale.shape).astype(old_scale.dtype))

    if not quantize_node:
        levels = values / scale + offset
        values = (levels if has_float_levels else np.rint(levels)).clip(min_level, max_level)
    target = first_node.inputs[0]
    assert target is not None
    set_tensor(target, create_tensor(values, ir.DataType.from_numpy(stored.dtype)))
    if (range_ratios > 1).any() and values.ndim > 1:
        _rescale_biases(model, node, range_ratios)


def _requantize_weight_only(model: ir.Model, node: ir.Node, levels: ir.Value, values: np.ndarray) -> None:
    old_scales = _get_constant_input(node, 1)
    assert old_scales is not None
    reduced_axes = tuple(axis for axis, size in enumerate(old_scales.shape) if size == 1)
    range_ratios = np.abs(values / old_scales).max(axis=reduced_axes, keepdims=True) / UNSIGNED_LIMIT
    scales = old_scales * np.where(range_ratios > MAX_RANGE_RATIO, range_ratios, 1).astype(old_scales.dtype)
    set_constant_input(model, node, 1, scales)
    set_tensor(levels, create_tensor(np.rint(values / scales) + UNSIGNED_ZERO_POINT, ir.DataType.UINT8))


def _rescale_biases(model: ir.Model, weight_node: ir.Node, scale_factors: np.ndarray) -> None:
    """Apply `scale_factors` to the bias scales too: integer kernels assume input scale times weight scale."""
    for consumer in weight_node.outputs[0].consumers():
        bias_node = consumer.inputs[2].producer() if len(consumer.inputs) > 2 and consumer.inputs[2] else None
        if bias_node is None or bias_node.op_type != "DequantizeLinear":
            continue
        levels = _get_constant_input(bias_node, 0)
        scale = _get_constant_input(bias_node, 1)
        if levels is not None and scale is not None and levels.dtype == np.int32 and scale.size == scale_factors.size:
            requantize_weight(model, bias_node, levels * scale.astype(np.float64), scale_factors=scale_factors)
