"""Shape, indexing, resampling and quantization operators in torch. See `registry` for the calling conventions."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from onnx_ir import DataType
from torch import Tensor

from nnslim.formats.onnx.executor import upcast_to_float32

DTYPES: dict[Any, torch.dtype] = {
    **dict.fromkeys((DataType.FLOAT, DataType.FLOAT16, DataType.BFLOAT16, DataType.DOUBLE), torch.float32),
    **{DataType[name.upper()]: getattr(torch, name) for name in ("bool", "int8", "int16", "int32", "int64")},
    **{DataType.UINT8: torch.uint8, DataType.UINT16: torch.uint16},
}


def to_torch(array: np.ndarray) -> Tensor:
    """Copy `array` to a tensor, converting any floating-point dtype to float32."""
    tensor = torch.from_numpy(np.array(upcast_to_float32(array)))
    return tensor.float() if tensor.is_floating_point() else tensor


def to_scalar(value: Any) -> Any:
    """Unwrap a one-element list: exporters write scalars with rank 0 or 1."""
    return value[0] if isinstance(value, list) else value


def align_with_axis(vector: Tensor, x: Tensor, axis: int = 1) -> Tensor:
    """Reshape `vector` to broadcast along `axis` of `x`."""
    return vector.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


def run_reshape(x: Tensor, shape: list[int], allowzero: int = 0) -> Tensor:
    """Compute Reshape. Unless `allowzero` is set, a 0 in `shape` copies the input's size."""
    return x.reshape(shape if allowzero or 0 not in shape else [size or x.shape[i] for i, size in enumerate(shape)])


def run_flatten(x: Tensor, axis: int = 1) -> Tensor:
    """Reshape `x` to a matrix whose rows span the axes before `axis`."""
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def run_unsqueeze(x: Tensor, axes: list[int] | int) -> Tensor:
    """Insert axes of size 1. `axes` refers to the output."""
    axes = axes if isinstance(axes, list) else [axes]
    for axis in sorted(axis % (x.ndim + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


def run_slice(
    x: Tensor, starts: list[int], ends: list[int], axes: list[int] | None = None, steps: list[int] | None = None
) -> Tensor:
    """Compute Slice, including negative steps, which torch does not support."""
    for axis, start, end, step in zip(axes or range(len(starts)), starts, ends, steps or [1] * len(ends), strict=True):
        size = x.shape[axis]
        start, end, _ = slice(max(start, -size), end, step).indices(size)
        if step < 0:
            x = x.flip(axis)
            start = size - 1 - start
            end = size - 1 - end
        x = x[(slice(None),) * (axis % x.ndim) + (slice(start, end, abs(step)),)]
    return x


def run_split(x: Tensor, split: list[int] | None = None, axis: int = 0, num_outputs: int = 0, *, outputs: int) -> Any:
    """Split `x` along `axis` into the sizes `split`, or else into equal chunks of which the last may be smaller."""
    count = num_outputs or outputs
    size = x.shape[axis]
    chunk_size = -(-size // count)
    return x.split(split or [max(0, min(chunk_size, size - chunk_size * index)) for index in range(count)], axis)


def run_split_to_sequence(x: Tensor, split: list[int] | int | None = None, axis: int = 0, keepdims: int = 1) -> Any:
    """Return one output: the sequence of chunks of `x` along `axis`."""
    return (x.unbind(axis) if split is None and not keepdims else x.split(split or 1, axis),)


def _normalize_indices(indices: Tensor, size: int) -> Tensor:
    return torch.where(indices < 0, indices + size, indices).long()


def run_gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """Select `indices`, which may be negative, along `axis`."""
    axis %= x.ndim
    selected = x.index_select(axis, _normalize_indices(indices, x.shape[axis]).reshape(-1))
    return selected.reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


def run_gather_elements(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """Compute GatherElements, with negative `indices` allowed."""
    return x.gather(axis, _normalize_indices(indices, x.shape[axis]))


def run_gather_nd(x: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    """Compute GatherND. The first `batch_dims` axes of `x` and `indices` correspond."""
    batch_indices = [
        align_with_axis(torch.arange(x.shape[axis], device=x.device), indices[..., 0], axis)
        for axis in range(batch_dims)
    ]
    return x[(*batch_indices, *indices.long().unbind(-1))]


def run_pad(
    x: Tensor,
    pads: list[int],
    fill: Any = None,
    axes: list[int] | None = None,
    mode: str = "constant",
    value: float = 0,
) -> Tensor:
    """Compute Pad. Negative `pads` crop. The constant is the input `fill`, or the attribute `value` of older opsets."""
    padded_axes = [axis % x.ndim for axis in axes or range(x.ndim)]
    spans = {axis: (pads[index], pads[index + len(padded_axes)]) for index, axis in enumerate(padded_axes)}
    if mode == "constant":
        widths = [width for axis in reversed(range(x.ndim)) for width in spans.get(axis, (0, 0))]
        x = F.pad(x, [max(width, 0) for width in widths], value=to_scalar(fill) if fill else value)
        return F.pad(x, [min(width, 0) for width in widths]) if min(widths, default=0) < 0 else x
    for axis, (before, after) in spans.items():
        if before or after:
            kept_indices = np.arange(max(-before, 0), x.shape[axis] + min(after, 0))
            sources = np.pad(kept_indices, (max(before, 0), max(after, 0)), mode)  # type: ignore[call-overload]
            x = x.index_select(axis, torch.from_numpy(sources).to(x.device))
    return x


def run_depth_to_space(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    """Compute DepthToSpace in DCR or CRD `mode`."""
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, blocksize)


def _broadcast_parameter(value: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """Broadcast a per-tensor, per-axis or per-block scale or zero point against `x`."""
    if block_size:
        return value.float().repeat_interleave(block_size, axis).narrow(axis, 0, x.shape[axis])
    return align_with_axis(value.float(), x, axis) if value.numel() > 1 else value.float().reshape(())


def run_quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    """Compute QuantizeLinear with a straight-through gradient. The levels stay in float32."""
    limits = torch.iinfo(DTYPES[output_dtype or DataType.UINT8] if zero_point is None else zero_point.dtype)
    levels = x / _broadcast_parameter(scale, x, axis, block_size)
    levels = levels.detach().round() + (levels - levels.detach()).nan_to_num(0)
    return (levels if zero_point is None else levels + _broadcast_parameter(zero_point, x, axis, block_size)).clamp(
        limits.min, limits.max
    )


def run_dequantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    """Return `(x - zero_point) * scale` in float32."""
    levels = x.float() if zero_point is None else x.float() - _broadcast_parameter(zero_point, x, axis, block_size)
    return levels * _broadcast_parameter(scale, x, axis, block_size)


# Each function maps output indices i to input coordinates, for scale s, input size n and output size m.
COORDINATE_TRANSFORMS: dict[str, Any] = {
    "half_pixel": lambda i, s, n, m: (i + 0.5) / s - 0.5,
    "pytorch_half_pixel": lambda i, s, n, m: (i + 0.5) / s - 0.5 if m > 1 else 0 * i,
    "asymmetric": lambda i, s, n, m: i / s,
    "align_corners": lambda i, s, n, m: i * (n - 1) / max(m - 1, 1),
}
NEAREST_MODES: dict[str, Any] = {
    "round_prefer_floor": lambda coordinates: np.ceil(coordinates - 0.5),
    "round_prefer_ceil": lambda coordinates: np.floor(coordinates + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def run_resize(
    x: Tensor,
    roi: Any = None,
    scales: list[float] | None = None,
    sizes: list[int] | None = None,
    axes: list[int] | None = None,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    antialias: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
) -> Tensor:
    """Compute Resize one axis at a time: by index selection for nearest, else by an interpolation matrix."""
    for index, axis in enumerate(axes or range(x.ndim)):
        input_size = x.shape[axis]
        scale = scales[index] if scales else sizes[index] / input_size if sizes else 1
        output_size = sizes[index] if sizes else int(np.float32(scale) * input_size)
        if scale == 1:
            continue
        transform = COORDINATE_TRANSFORMS[coordinate_transformation_mode]
        coordinates = transform(np.arange(output_size, dtype=np.float32), np.float32(scale), input_size, output_size)
        if mode == "nearest":
            nearest_indices = NEAREST_MODES[nearest_mode](coordinates).clip(0, input_size - 1)
            x = x.index_select(axis, torch.from_numpy(nearest_indices).long().to(x.device))
            continue
        source_indices = np.floor(coordinates)[:, None] + np.arange(-1, 3)
        distance = np.abs(source_indices - coordinates[:, None])
        a = cubic_coeff_a
        cubic = np.where(
            distance <= 1,
            ((a + 2) * distance - a - 3) * distance * distance + 1,
            a * (((distance - 5) * distance + 8) * distance - 4),
        )
        weights = cubic if mode == "cubic" else (1 - distance).clip(min=0)
        if exclude_outside:
            weights = weights * ((source_indices >= 0) & (source_indices < input_size))
        matrix = np.zeros((input_size, output_size), np.float32)
        row_indices = source_indices.clip(0, input_size - 1).astype(int)
        np.add.at(matrix, (row_indices, np.arange(output_size)[:, None]), weights / weights.sum(1)[:, None])
        x = (x.movedim(axis, -1).float() @ torch.from_numpy(matrix).to(x.device)).movedim(-1, axis).to(x.dtype)
    return x


def run_upsample(x: Tensor, scales: list[float], mode: str = "nearest") -> Tensor:
    """Compute Upsample, the predecessor of Resize."""
    return run_resize(x, scales=scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
