"""Rescale the channels between convolutions, so that one uint8 range fits all of them. The outputs do not change.

A feature map has one quantization step, which its largest channel sets. Dividing a channel by a positive factor in the
convolutions that write it, and multiplying it in those that read it, moves that imbalance into the weights. As in
SmoothQuant (Xiao et al., 2023), the factor gives activations and weights half of it each.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from nnslim.formats.inputs import Feed
from nnslim.formats.onnx.editing import set_constant_input
from nnslim.formats.onnx.executor import PartitionedExecutor
from nnslim.formats.onnx.graph import FlatGraph, get_attribute, get_constant_tensor, get_name

# Each computes every channel from the same channel of its inputs, and commutes with a positive factor.
HOMOGENEOUS_OPERATORS = {"Relu", "LeakyRelu", "MaxPool", "AveragePool", "GlobalAveragePool", "Add", "Identity"}
MIN_MAGNITUDE_FRACTION = 0.5  # of the median channel's; a rarely active channel may be far larger on unseen samples
MAX_NOISE_RATIO = 0.5  # channels are rescaled only if their rounding noise is expected to fall this much


@dataclass
class _ChannelGroup:
    """Feature maps that share their channels, with the convolutions that write and read them."""

    values: dict[ir.Value, None] = field(default_factory=dict)
    producers: dict[ir.Node, None] = field(default_factory=dict)
    consumers: dict[ir.Node, None] = field(default_factory=dict)
    is_scalable: bool = True


def equalize_channels(graph: FlatGraph, feeds: Sequence[Feed]) -> None:
    """Rescale the weights of `graph` in place, by the magnitudes of its activations on `feeds`."""
    groups = list(_iterate_scalable_groups(graph.model.graph))
    names = list({get_name(node.inputs[0]): None for group in groups for node in group.consumers})
    if not names:
        return
    executor = PartitionedExecutor(graph)
    results = executor.run(feeds, names, postprocess=_compute_channel_magnitudes)
    for group in groups:
        input_names = {get_name(node.inputs[0]) for node in group.consumers}
        magnitudes = np.max([values[name] for values in results for name in input_names], axis=0)
        factors = _select_factors(magnitudes, np.max([_compute_column_gains(node) for node in group.consumers], axis=0))
        if factors is not None:
            _rescale_group(graph.model, group, factors)


def _compute_channel_magnitudes(feature_map: np.ndarray) -> np.ndarray:
    axes = (0, *range(2, feature_map.ndim))
    return np.maximum(feature_map.max(axis=axes, initial=0), -feature_map.min(axis=axes, initial=0))


def _read_input(node: ir.Node, index: int) -> np.ndarray:
    value = node.inputs[index]
    tensor = None if value is None else get_constant_tensor(value)
    assert tensor is not None
    return tensor.numpy()


def _is_rescalable_convolution(node: ir.Node) -> bool:
    """Return whether `node` is a convolution whose float32 weight is its own, and whose bias is stored."""
    if node.op_type != "Conv" or node.domain:
        return False
    parameters = [value for value in node.inputs[1:] if value is not None]
    tensors = [get_constant_tensor(value) for value in parameters]
    is_stored = all(tensor is not None and tensor.dtype == ir.DataType.FLOAT for tensor in tensors)
    return is_stored and len(parameters[0].uses()) == 1


def _is_homogeneous(node: ir.Node) -> bool:
    return node.op_type in HOMOGENEOUS_OPERATORS and not node.domain and len(node.outputs) == 1


def _iterate_scalable_groups(graph: ir.Graph) -> Iterator[_ChannelGroup]:
    visited: set[ir.Value] = set()
    for node in filter(_is_rescalable_convolution, graph):
        if node.outputs[0] not in visited:
            group = _collect_group(node.outputs[0], graph)
            visited.update(group.values)
            channel_counts = {len(_read_input(producer, 1)) for producer in group.producers}
            if group.is_scalable and group.consumers and len(channel_counts) == 1:
                yield group


def _collect_group(start: ir.Value, graph: ir.Graph) -> _ChannelGroup:
    group = _ChannelGroup()
    pending: list[ir.Value | None] = [start]
    while pending:
        value = pending.pop()
        if value is None or value in group.values:
            continue
        group.values[value] = None
        producer = value.producer()
        if producer is not None and _is_rescalable_convolution(producer):
            group.producers[producer] = None
        elif producer is not None and _is_homogeneous(producer):
            pending += producer.inputs
        else:
            group.is_scalable = False
        group.is_scalable &= not value.is_graph_output()
        for consumer in value.consumers():
            if consumer.graph is graph and _is_rescalable_convolution(consumer):
                group.consumers[consumer] = None
            elif consumer.graph is graph and _is_homogeneous(consumer):
                pending += consumer.outputs
            else:
                group.is_scalable = False
    return group


def _read_grouped_weight(conv: ir.Node) -> np.ndarray:
    """Return the weight as (groups, outputs of a group, inputs of a group, kernel positions)."""
    weight, group_count = _read_input(conv, 1), get_attribute(conv, "group", 1)
    return weight.reshape(group_count, len(weight) // group_count, weight.shape[1], -1)


def _compute_column_gains(conv: ir.Node) -> np.ndarray:
    """Return the RMS weight on each input channel, after each output channel is scaled to norm 1."""
    energies = np.square(_read_grouped_weight(conv)).sum(axis=3)
    return np.sqrt((energies / energies.sum(axis=2, keepdims=True).clip(1e-30)).mean(axis=1)).ravel()


def _select_factors(magnitudes: np.ndarray, gains: np.ndarray) -> np.ndarray | None:
    """Return the divisor of each channel, or None if the channels are balanced enough."""
    if not (np.isfinite(magnitudes).all() and magnitudes.any() and gains.any()):
        return None
    magnitudes, gains = (
        np.maximum(values, MIN_MAGNITUDE_FRACTION * np.median(values[values > 0])) for values in (magnitudes, gains)
    )
    factors = np.sqrt(magnitudes / gains)
    factors /= np.median(factors)

    def estimate_noise(divisors: np.ndarray) -> float:
        return float(np.square((magnitudes / divisors).max() * divisors * gains).sum())

    is_worthwhile = estimate_noise(factors) < MAX_NOISE_RATIO * estimate_noise(np.ones_like(factors))
    return factors.astype(np.float32) if is_worthwhile else None


def _rescale_group(model: ir.Model, group: _ChannelGroup, factors: np.ndarray) -> None:
    for conv in group.producers:
        for index in (index for index, value in enumerate(conv.inputs) if index and value is not None):
            array = _read_input(conv, index)
            set_constant_input(model, conv, index, array / factors.reshape(-1, *[1] * (array.ndim - 1)))
    for conv in group.consumers:
        weight = _read_grouped_weight(conv)
        scaled = weight * factors.reshape(len(weight), 1, -1, 1)
        set_constant_input(model, conv, 1, scaled.reshape(_read_input(conv, 1).shape))
