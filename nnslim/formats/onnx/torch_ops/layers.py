"""Matrix products, convolutions, pooling and normalization in torch. See `registry` for the calling conventions."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nnslim.formats.onnx.torch_ops.shapes import align_with_axis, run_flatten, to_scalar

Ints = list[int] | tuple[int, ...]
is_under_vmap = torch._C._functorch.is_batchedtensor


def run_gemm(
    a: Tensor, b: Tensor, c: Tensor | None = None, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Tensor:
    """Return `alpha * a @ b + beta * c`, with `a` and `b` optionally transposed."""
    a = a.mT if transA and a.ndim > 1 else a
    b = b.t() if transB else b
    if c is not None and a.ndim == 2:
        return torch.addmm(c, a, b, beta=beta, alpha=alpha)
    product = a @ b if alpha == 1 else alpha * (a @ b)
    return product if c is None or not beta else product.add(c, alpha=beta)


def run_fused_matmul(
    a: Tensor, b: Tensor, alpha: float = 1, transA: int = 0, transB: int = 0, transBatchA: int = 0, transBatchB: int = 0
) -> Tensor:
    """Return `alpha * a @ b`, with the last two axes of `a` and `b` optionally transposed."""
    return alpha * ((a.mT if transA and a.ndim > 1 else a) @ (b.mT if transB and b.ndim > 1 else b))


def create_softmax_operator(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wrap `function(x, axis)`. Before opset 13, it applies to all axes from `axis` on, flattened."""

    def run_softmax(x: Tensor, axis: int | None = None, *, opset: int) -> Tensor:
        if opset >= 13:
            return function(x, -1 if axis is None else axis)
        return function(run_flatten(x, 1 if axis is None else axis), 1).reshape(x.shape)

    return run_softmax


def _split_padding(totals: Ints, auto_pad: str) -> tuple[Ints, Ints]:
    lower_halves = [total // 2 for total in totals]
    upper_halves = [total - total // 2 for total in totals]
    return (lower_halves, upper_halves) if auto_pad == "SAME_UPPER" else (upper_halves, lower_halves)


def _resolve_window(
    x: Tensor, kernel: Ints, auto_pad: str, pads: Ints, strides: Ints, dilations: Ints
) -> tuple[Ints, Ints, Ints, Ints]:
    """Return the padding before and after each axis, the strides and the dilations, with defaults applied."""
    rank = len(kernel)
    strides = strides or [1] * rank
    dilations = dilations or [1] * rank
    if auto_pad.startswith("SAME"):
        spans = zip(x.shape[2:], kernel, strides, dilations, strict=True)
        totals = [
            max(0, (-(-size // stride) - 1) * stride + (kernel_size - 1) * dilation + 1 - size)
            for size, kernel_size, stride, dilation in spans
        ]
        return *_split_padding(totals, auto_pad), strides, dilations
    pads = pads if pads and auto_pad != "VALID" else [0] * (2 * rank)
    return pads[:rank], pads[rank:], strides, dilations


def _pad_spatial(x: Tensor, before: Ints, after: Ints, value: float = 0) -> Tensor:
    widths = [width for pair in zip(before[::-1], after[::-1], strict=True) for width in pair]
    return F.pad(x, widths, value=value) if any(widths) else x


def run_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    pads: Ints = (),
    strides: Ints = (),
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
) -> Tensor:
    """Compute Conv. Asymmetric padding is applied to `x` first, because torch supports only symmetric padding."""
    before, after, strides, dilations = _resolve_window(
        x, weight.shape[2:], auto_pad=auto_pad, pads=pads, strides=strides, dilations=dilations
    )
    if before != after:
        x = _pad_spatial(x, before, after)
        before = [0] * len(before)
    return torch.convolution(x, weight, bias, strides, before, dilations, False, [0] * len(before), group)


def run_conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    pads: Ints = (),
    strides: Ints = (),
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
) -> Tensor:
    """Compute ConvTranspose without padding, then crop the output."""
    before, after, strides, dilations = _resolve_window(
        x, weight.shape[2:], auto_pad="NOTSET", pads=pads, strides=strides, dilations=dilations
    )
    zeros = [0] * len(strides)
    y = torch.convolution(x, weight, None, strides, zeros, dilations, True, zeros, group)
    y = _pad_spatial(y, zeros, output_padding or zeros)
    if output_shape or auto_pad.startswith("SAME"):
        target_shape = output_shape[-len(zeros) :] or [
            size * stride for size, stride in zip(x.shape[2:], strides, strict=True)
        ]
        y = _pad_spatial(
            y, zeros, [max(0, target - size) for size, target in zip(y.shape[2:], target_shape, strict=True)]
        )
        before, after = _split_padding(
            [size - target for size, target in zip(y.shape[2:], target_shape, strict=True)], auto_pad
        )
    y = _pad_spatial(y, [-width for width in before], [-width for width in after])
    return y if bias is None else y + align_with_axis(bias, y)


def create_pool_operator(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wrap `reduce`, which has the signature of `pool_average`.

    It receives `x`, (kernel, strides, dilations), the padding before and after each axis, the extra padding for
    `ceil_mode`, `count_include_pad` and `p`.
    """

    def run_pool(
        x: Tensor,
        *,
        kernel_shape: Ints,
        auto_pad: str = "NOTSET",
        pads: Ints = (),
        strides: Ints = (),
        dilations: Ints = (),
        ceil_mode: int = 0,
        count_include_pad: int = 0,
        storage_order: int = 0,
        p: float = 2,
    ) -> Tensor:
        before, after, strides, dilations = _resolve_window(
            x, kernel_shape, auto_pad=auto_pad, pads=pads, strides=strides, dilations=dilations
        )
        extra = [0] * len(before)
        for axis, size in enumerate(x.shape[2:] if ceil_mode else ()):
            extent = (kernel_shape[axis] - 1) * dilations[axis] + 1
            overhang = -(size + before[axis] + after[axis] - extent) % strides[axis]
            last_start = size + after[axis] + overhang - extent
            # No window may start in the padding.
            extra[axis] = overhang if last_start < size else overhang - strides[axis]
        return reduce(x, (kernel_shape, strides, dilations), before, after, extra, count_include_pad, p)

    return run_pool


def _compute_window_means(x: Tensor, kernel: Ints, strides: Ints, dilations: Ints) -> Tensor:
    if max(dilations) == 1:
        return (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)[len(kernel) - 1](x, kernel, strides)
    for axis, (kernel_size, stride, dilation) in enumerate(zip(kernel, strides, dilations, strict=True), 2):
        x = x.unfold(axis, (kernel_size - 1) * dilation + 1, stride)[..., ::dilation].mean(-1)
    return x


def _pad_for_pooling(x: Tensor, before: Ints, after: Ints, extra: Ints, value: float = 0) -> Tensor:
    return _pad_spatial(
        x, before, [width + extra_width for width, extra_width in zip(after, extra, strict=True)], value
    )


def pool_max(x: Tensor, window: tuple[Ints, Ints, Ints], before: Ints, after: Ints, extra: Ints, *_: Any) -> Tensor:
    """Return the maximum of each window, ignoring the padding."""
    kernel, strides, dilations = window
    function: Any = (torch.max_pool1d, torch.max_pool2d, torch.max_pool3d)[len(kernel) - 1]
    padded = _pad_for_pooling(x.float(), before, after, extra, value=-torch.inf)
    return function(padded, kernel, strides, 0, dilations).to(x.dtype)


def pool_average(
    x: Tensor, window: tuple[Ints, Ints, Ints], before: Ints, after: Ints, extra: Ints, count_include_pad: int, _: float
) -> Tensor:
    """Return the mean of each window. The `extra` padding is never counted."""
    means = _compute_window_means(_pad_for_pooling(x, before, after, extra), *window)
    if not any((*before, *after, *extra)):
        return means
    count_mask = _pad_spatial(torch.ones(1, 1, *x.shape[2:], device=x.device), before, after, count_include_pad)
    return means / _compute_window_means(_pad_spatial(count_mask, [0] * len(extra), extra), *window)


def pool_lp(
    x: Tensor, window: tuple[Ints, Ints, Ints], before: Ints, after: Ints, extra: Ints, _: int, p: float
) -> Tensor:
    """Return the `p`-norm of each window."""
    sums = (
        _compute_window_means(_pad_for_pooling(x.abs() ** p, before, after, extra), *window)
        * torch.Size(window[0]).numel()
    )
    return sums.clamp(min=1e-30) ** (1 / p)  # the gradient of the root is infinite at 0


class _MergeVmapBatch(torch.autograd.Function):
    """Under vmap, calls a function once with all samples as one batch. Autograd records inside the vmap rule."""

    @staticmethod
    def setup_context(*_: Any) -> None: ...

    @staticmethod
    def forward(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return function(x)

    @staticmethod
    def vmap(info: Any, dims: tuple[None, int], function: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, int]:
        return function(x.movedim(dims[1], 0).flatten(0, 1)).unflatten(0, (info.batch_size, -1)), 0


def run_batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    *,
    training: bool,
) -> Tensor:
    """Compute BatchNormalization. With `training`, use batch statistics and update `mean` and `variance` in place."""

    def normalize(batch: Tensor) -> Tensor:
        uses_batch_statistics = training and batch.numel() > len(mean)  # one value has no variance
        return F.batch_norm(
            batch,
            mean,
            variance,
            weight=scale,
            bias=bias,
            training=uses_batch_statistics,
            momentum=1 - momentum,
            eps=epsilon,
        )

    return _MergeVmapBatch.apply(normalize, x) if training and is_under_vmap(x) else normalize(x)


def _apply_layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, axis: int = -1, epsilon: float = 1e-5
) -> Tensor:
    shape = x.shape[axis:]
    if scale.shape == shape and (bias is None or bias.shape == shape):
        return F.layer_norm(x, shape, scale, bias, epsilon)
    y = F.layer_norm(x, shape, eps=epsilon) * scale
    return y if bias is None else y + bias


def run_layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, axis: int = -1, epsilon: float = 1e-5, *, outputs: int
) -> Any:
    """Compute LayerNormalization. If `outputs` is above 1, also return the mean and inverse standard deviation."""
    y = _apply_layer_norm(x, scale, bias, axis=axis, epsilon=epsilon)
    if outputs == 1:
        return y
    variance, mean = torch.var_mean(x, list(range(axis % x.ndim, x.ndim)), correction=0, keepdim=True)
    return y, mean, (variance + epsilon).rsqrt()


def run_skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = 1e-12,
    *,
    outputs: int,
) -> Any:
    """Layer-normalize `x + skip + bias`. If `outputs` is above 1, also return the statistics and the sum."""
    total = x + skip if bias is None else x + skip + bias
    results = run_layer_norm(total, scale, shift, axis=-1, epsilon=epsilon, outputs=outputs)
    return results if outputs == 1 else (*results, total)


def run_rms_norm(x: Tensor, scale: Tensor, axis: int = -1, epsilon: float = 1e-5) -> Tensor:
    """Compute RMSNormalization over the axes from `axis` on."""
    return F.rms_norm(x, x.shape[axis:], eps=epsilon) * scale


def run_skip_rms_norm(
    x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, epsilon: float = 1e-12
) -> Any:
    """RMS-normalize `x + skip + bias`. Also return a zero mean, the inverse RMS and the sum."""
    total = x + skip if bias is None else x + skip + bias
    inverse_rms = (total.square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return total * inverse_rms * scale, torch.zeros_like(inverse_rms), inverse_rms, total


def run_group_norm(x: Tensor, scale: Tensor, bias: Tensor, num_groups: int, epsilon: float = 1e-5) -> Tensor:
    """Compute GroupNormalization, with `scale` and `bias` given per channel or per group."""
    repeats = x.shape[1] // len(scale)  # opset 18 has one scale for each group
    return F.group_norm(x, num_groups, scale.repeat_interleave(repeats), bias.repeat_interleave(repeats), epsilon)


def run_mean_variance_norm(x: Tensor, axes: Ints = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
    """Standardize `x` over `axes`."""
    return (x - x.mean(axes, keepdim=True)) / (x.std(axes, correction=0, keepdim=True) + epsilon)


def run_local_response_norm(x: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1) -> Tensor:
    """Compute LRN over windows of `size` channels."""
    squares = F.pad(x.square().movedim(1, -1), ((size - 1) // 2, size // 2))
    return x / (bias + alpha * squares.unfold(-1, size, 1).mean(-1).movedim(-1, 1)) ** beta


def run_dropout(x: Tensor, ratio: Any = None, flag: Any = None, *, training: bool, outputs: int) -> Any:
    """Compute Dropout. `training` overrides `flag`, the node's training mode. The second output is the mask."""
    rate = (0.5 if ratio is None else to_scalar(ratio)) if training else 0
    if outputs == 1:
        return F.dropout(x, rate) if rate else x
    factors = F.dropout(torch.ones_like(x), rate)
    return x * factors, factors > 0
