"""Select the int8 pattern for each layer of an ONNX graph, calibrate it, and write quantized models."""

import functools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from nnslim.config.compute_budget import get_compute_budget
from nnslim.errors import NnslimError, format_names
from nnslim.formats.base import ModelGraph
from nnslim.formats.inputs import Feed
from nnslim.formats.onnx import quantized_patterns as patterns
from nnslim.formats.onnx.attention_packing import pack_attention_layers
from nnslim.formats.onnx.batch_norm_folding import fold_batch_norms, fold_conv_affine_operators
from nnslim.formats.onnx.channel_equalization import equalize_channels
from nnslim.formats.onnx.editing import add_initializer, insert_node_before, set_constant_input
from nnslim.formats.onnx.executor import PartitionedExecutor
from nnslim.formats.onnx.graph import FlatGraph, get_attribute, get_constant_tensor, get_name
from nnslim.formats.onnx.int8_calibration import ActivationObservers, GramKey
from nnslim.formats.onnx.integer_regions import (
    convert_means_to_pooling,
    find_integer_region,
    get_lower_bound,
    is_dilated,
)
from nnslim.formats.onnx.model_graph import OnnxModelGraph
from nnslim.formats.onnx.opsets import upgrade_opset
from nnslim.formats.onnx.packed_embedding import apply_packed_embedding_pattern
from nnslim.formats.onnx.rules.call import get_operator_key
from nnslim.formats.onnx.transformer_rewrites import optimize_transformer
from nnslim.formats.onnx.writer import save_model, strip_annotations
from nnslim.graph.dependency_graph import Layer
from nnslim.quantization.gptq import SIGNED_LIMIT, UNSIGNED_LIMIT
from nnslim.quantization.observers import ChannelObserver, GramObserver, RangeObserver

MAX_GRAM_WIDTH = 2048
MAX_PATCH_WIDTH = 600  # a convolution with larger patches gets the Gram matrix of its input channels
MAX_GRAM_BYTES = 256 << 20
MATRIX_OPERATORS = ("MatMul", "Gemm")
REQUIRED_OPSETS: Mapping[patterns.QuantizedPattern, int] = {
    patterns.apply_weight_only_pattern: 7,
    patterns.apply_lstm_pattern: 7,
    patterns.apply_dynamic_pattern: 11,
    patterns.apply_attention_pattern: 11,
    patterns.apply_embedding_pattern: 13,  # the first with a scale for each channel
    patterns.apply_static_pattern: 13,
}

PatternsByOutput = Mapping[str, patterns.QuantizedPattern]  # keyed by the name of the output of a layer's node


class Int8Quantizer:
    """Writes int8 versions of one graph; `layers` lists the layers that can be quantized.

    With calibration `feeds`, activation ranges are static, unless they are heavy-tailed or belong to a transformer.
    Other ranges are computed at each inference. With an `example` input, a transformer's graph is also optimized.
    """

    def __init__(
        self, graph: ModelGraph, feeds: Sequence[Feed] | None, external_data: bool, example: Feed | None = None
    ) -> None:
        assert isinstance(graph, OnnxModelGraph)
        self._feeds = feeds or []
        self._external_data = external_data
        model, branches = graph.graph.model.clone(), graph.graph.inlined_branches
        fold_batch_norms(model)
        fold_conv_affine_operators(model)
        convert_means_to_pooling(model)
        if feeds:
            equalize_channels(FlatGraph(model, branches), feeds[: max(1, len(feeds) // 2)])
        if example is not None:
            optimize_transformer(FlatGraph(model, branches), example)
        flat_graph = FlatGraph(model, branches)
        self._patterns = _select_patterns(flat_graph, graph.structure.layers, is_calibrated=bool(feeds))
        self.layers = [layer for layer in graph.structure.layers if layer.output in self._patterns]

        self.original_opset = model.opset_imports.get("", 1)
        self.opset = max([self.original_opset, *(REQUIRED_OPSETS[pattern] for pattern in self._patterns.values())])
        flat_graph = FlatGraph(upgrade_opset(model, self.opset), branches)
        for name in self._patterns:
            _canonicalize_gemm(flat_graph, _get_node(flat_graph, name))
        self._graph = FlatGraph(flat_graph.model, branches)
        self._weight_cache: dict[tuple[str, int, int], patterns.QuantizedWeight] = {}

    def write_model(self, layers: Sequence[Layer], path: Path, packed_layers: Collection[Layer] = ()) -> None:
        """Write the model to `path` with `layers` in int8 and all other layers in float.

        `packed_layers` are the embedding tables among `layers` that take 4 bits.
        """
        if failed_names := [layer.name for layer in layers if layer.output not in self._patterns]:
            raise NnslimError(
                f"{format_names(failed_names)} cannot become int8, so nothing was written. Leave them in float."
            )
        graph = FlatGraph(self._graph.model.clone(), self._graph.inlined_branches)
        selected_names = {layer.output for layer in layers}
        pending = {
            _get_node(graph, name): pattern
            for name, pattern in self._calibrated_patterns.items()
            if name in selected_names
        }
        pending |= {_get_node(graph, layer.output): apply_packed_embedding_pattern for layer in packed_layers}
        static_nodes = {node for node, pattern in pending.items() if pattern is patterns.apply_static_pattern}
        region = find_integer_region(graph.nodes, static_nodes)
        activation_parameters = {
            get_name(value): self._compute_activation_parameters(region.get_range_owner(value))
            for value in region.values
        }
        builder = patterns.PatternBuilder(
            graph.model,
            quantize_weight=self._quantize_weight,
            activation_parameters=activation_parameters,
            channel_means={name: observer.means for name, observer in self._statistics.channels.items()},
        )
        tied_weights = self._quantize_tied_embeddings(pending)
        packed_nodes = pack_attention_layers(builder, pending.keys() - static_nodes)
        for node, pattern in pending.items():
            if node in static_nodes:
                pattern(builder, node)
        patterns.quantize_activations(builder, region)
        for node, pattern in pending.items():
            if node not in packed_nodes and node not in tied_weights and node not in static_nodes:
                pattern(builder, node)
        for node, (weight, is_unsigned) in tied_weights.items():
            patterns.apply_tied_embedding_pattern(builder, node, weight=weight, is_unsigned=is_unsigned)
        builder.remove_float_weights()
        graph.model.graph.sort()  # a shared DynamicQuantizeLinear may follow one of its consumers
        strip_annotations(graph.model)
        save_model(graph.model, path, self._external_data)

    def can_pack_table(self, layer: Layer) -> bool:
        """Return whether `layer` is an embedding that can take 4 bits, because no projection shares its table."""
        if self._patterns[layer.output] is not patterns.apply_embedding_pattern:
            return False
        nodes = (_get_node(self._graph, name) for name in self._patterns)
        return _find_tied_projection(_get_node(self._graph, layer.output), nodes) is None

    def has_dynamic_ranges(self, layers: Sequence[Layer]) -> bool:
        """Return whether the model, with `layers` in int8, computes activation ranges at each inference."""
        fixed = patterns.apply_static_pattern, patterns.apply_weight_only_pattern, patterns.apply_embedding_pattern
        return not self._feeds or any(self._calibrated_patterns[layer.output] not in fixed for layer in layers)

    def estimate_noise_ratios(self, feeds: Sequence[Feed]) -> dict[Layer, float]:
        """Return the fraction of the variance of each layer's activations that int8 replaces by noise, on `feeds`."""
        activations: dict[str, list[str]] = {name: [] for name in self._patterns}
        channel_axes: dict[str, int] = {}
        for name, pattern in self._calibrated_patterns.items():
            if pattern not in (patterns.apply_weight_only_pattern, patterns.apply_embedding_pattern):
                node = _get_node(self._graph, name)
                activations[name] = [get_name(value) for value in find_integer_region([node], [node]).values]
                channel_axes |= dict.fromkeys(activations[name], 1 if node.op_type == "Conv" else -1)
        statistics = ActivationObservers(
            ranges={name: RangeObserver() for name in channel_axes},
            channels={name: ChannelObserver(axis) for name, axis in channel_axes.items()},
        ).observe_feeds(self._graph, feeds)
        ratios = {
            name: observer.compute_noise_ratio(float(statistics.ranges[name].compute_parameters()[0]))
            for name, observer in statistics.channels.items()
        }
        return {layer: sum(ratios[name] for name in activations[layer.output]) for layer in self.layers}

    def _compute_activation_parameters(self, value: ir.Value) -> tuple[np.ndarray, np.ndarray]:
        return self._statistics.ranges[get_name(value)].compute_parameters(get_lower_bound(value))

    def _quantize_weight(self, value: ir.Value, axis: int, max_level: int) -> patterns.QuantizedWeight:
        key = get_name(value), axis, max_level
        if key not in self._weight_cache:
            grams = [self._statistics.grams[item].compute_gram() for item in self._gram_inputs.get(key[:2], ())]
            available_grams = [gram for gram in grams if gram is not None]
            gram = np.sum(available_grams, axis=0) if available_grams else None
            self._weight_cache[key] = patterns.QuantizedWeight.from_array(
                patterns.read_weight(value), axis=axis, max_level=max_level, gram=gram
            )
        return self._weight_cache[key]

    def _quantize_tied_embeddings(
        self, node_patterns: Mapping[ir.Node, patterns.QuantizedPattern]
    ) -> dict[ir.Node, tuple[patterns.QuantizedWeight, bool]]:
        """For each embedding that equals a projection's weight, return its rows and whether they are unsigned."""
        tied_weights = {}
        for embedding in (node for node in node_patterns if node.op_type == "Gather"):
            if node := _find_tied_projection(embedding, node_patterns):
                value, axis = patterns.get_operand(node, 1), patterns.get_output_axis(node)
                is_unsigned = node_patterns[node] is patterns.apply_weight_only_pattern
                weight = self._quantize_weight(value, axis, UNSIGNED_LIMIT if is_unsigned else SIGNED_LIMIT)
                rows = patterns.QuantizedWeight(np.moveaxis(weight.levels, axis, 0), weight.scales)
                tied_weights[embedding] = rows, is_unsigned
        return tied_weights

    @functools.cached_property
    def _gram_inputs(self) -> dict[tuple[str, int], list[GramKey]]:
        """The inputs of each weight that GPTQ rounds, keyed by the weight's name and output axis."""
        inputs: dict[tuple[str, int], list[GramKey]] = {}
        remaining_bytes = get_compute_budget().scale_memory(MAX_GRAM_BYTES)
        for name in self._patterns if self._feeds else ():
            node = _get_node(self._graph, name)
            if node.op_type not in (*MATRIX_OPERATORS, "Conv") or get_attribute(node, "group", 1) > 1:
                continue
            weight, axis = patterns.get_operand(node, 1), patterns.get_output_axis(node)
            _, channel_count, *kernel_shape = np.moveaxis(patterns.read_weight(weight), axis, 0).shape
            if channel_count * math.prod(kernel_shape) > MAX_PATCH_WIDTH or is_dilated(node):
                kernel_shape = [1] * len(kernel_shape)
            width = channel_count * math.prod(kernel_shape)
            keys = inputs.setdefault((get_name(weight), axis), [])
            matches_other_uses = not keys or keys[0][1] == tuple(kernel_shape)
            if width <= MAX_GRAM_WIDTH and remaining_bytes > 0 and matches_other_uses:
                keys.append((get_name(node.inputs[0]), tuple(kernel_shape)))
                remaining_bytes -= 4 * width**2
        return inputs

    @functools.cached_property
    def _static_nodes(self) -> dict[str, ir.Node]:
        static_names = (name for name, pattern in self._patterns.items() if pattern is patterns.apply_static_pattern)
        return {name: _get_node(self._graph, name) for name in static_names}

    @functools.cached_property
    def _statistics(self) -> ActivationObservers:
        """The region of a subset of the layers quantizes a subset of the values that are observed here."""
        region = find_integer_region(self._graph.nodes, set(self._static_nodes.values()))
        convolutions = [node for node in self._static_nodes.values() if node.op_type == "Conv"]
        return ActivationObservers(
            ranges={get_name(value): RangeObserver() for value in region.values},
            channels={get_name(node.inputs[0]): ChannelObserver(axis=1) for node in convolutions},
            grams={key: GramObserver(key[1]) for keys in self._gram_inputs.values() for key in keys},
        ).observe_feeds(self._graph, self._feeds)

    @functools.cached_property
    def _calibrated_patterns(self) -> PatternsByOutput:
        """The patterns, without static ranges where those would clip unseen samples.

        A dynamically quantized convolution is slower than a float one, so convolutions fall back to float arithmetic,
        and only if the heavy tail comes from the data.
        """
        heavy_tailed = {
            name: get_name(node.inputs[0])
            for name, node in self._static_nodes.items()
            if self._statistics.ranges[get_name(node.inputs[0])].is_heavy_tailed
        }
        hidden_names = self._graph.dataflow.find_downstream_values(self._patterns)
        has_heavy_tailed_data = not hidden_names.issuperset(heavy_tailed.values())
        selected = dict(self._patterns)
        for name, node in self._static_nodes.items():
            if node.op_type == "Conv" and has_heavy_tailed_data:
                selected[name] = patterns.apply_weight_only_pattern
            elif node.op_type != "Conv" and (has_heavy_tailed_data or name in heavy_tailed):
                selected[name] = patterns.apply_dynamic_pattern
        return selected


def _get_node(graph: FlatGraph, output_name: str) -> ir.Node:
    return graph.nodes[graph.dataflow.producer_index[output_name]]


def _find_tied_projection(embedding: ir.Node, nodes: Iterable[ir.Node]) -> ir.Node | None:
    """Return the matrix product among `nodes` whose weight is the table of `embedding`, if there is one."""
    table = patterns.get_operand(embedding, 0)
    for node in (node for node in nodes if node.op_type in MATRIX_OPERATORS):
        if _is_same_matrix(table, patterns.get_operand(node, 1), patterns.get_output_axis(node)):
            return node
    return None


def _is_same_matrix(table: ir.Value, weight: ir.Value, output_axis: int) -> bool:
    """Return whether the rows of `table` are the output channels of `weight`."""
    sizes = {tensor.size for value in (table, weight) if (tensor := patterns.find_stored_weight(value)) is not None}
    if len(sizes) > 1:
        return False
    return np.array_equal(patterns.read_weight(table), np.moveaxis(patterns.read_weight(weight), output_axis, 0))


def _select_patterns(graph: FlatGraph, layers: Sequence[Layer], is_calibrated: bool) -> PatternsByOutput:
    """Return the pattern of each layer that can be quantized."""
    is_transformer = any(node.op_type.endswith("Attention") for node in graph.nodes)
    selected = {}
    for layer in layers:
        node = graph.get_producer(layer.output)
        if node is None or layer.determines_size:
            continue
        is_static = is_calibrated and (node.op_type == "Conv" or not is_transformer)
        if pattern := _select_pattern(node, is_static):
            selected[layer.output] = pattern
    return selected


def _select_pattern(node: ir.Node, is_static: bool) -> patterns.QuantizedPattern | None:
    """Return the pattern that quantizes the layer `node`, or None if it must stay in float."""
    operator = get_operator_key(node)
    is_matrix_layer = operator in (*MATRIX_OPERATORS, "Gather", "com.microsoft.Attention")
    if not is_matrix_layer and operator not in ("Conv", "ConvTranspose", *patterns.RECURRENT_OPERATORS):
        return None
    for index in patterns.get_weight_indices(node):
        weight = patterns.find_stored_weight(patterns.get_operand(node, index))
        if weight is None or weight.dtype != ir.DataType.FLOAT or (is_matrix_layer and len(weight.shape) != 2):
            return None
    assert weight is not None
    is_large = weight.size >= patterns.MIN_INTEGER_KERNEL_SIZE
    if operator == "Conv":
        return patterns.apply_static_pattern if is_static and not _is_expectation(node, weight) else None
    if operator == "Gather":
        return None if get_attribute(node, "axis") else patterns.apply_embedding_pattern
    if operator == "com.microsoft.Attention" and patterns.can_quantize_attention(node):
        return patterns.apply_attention_pattern
    if operator == "LSTM" and is_large and not get_attribute(node, "layout"):
        return patterns.apply_lstm_pattern
    if operator in MATRIX_OPERATORS and is_large:
        return patterns.apply_static_pattern if is_static else patterns.apply_dynamic_pattern
    return patterns.apply_weight_only_pattern


def _is_expectation(conv: ir.Node, weight: ir.TensorProtocol) -> bool:
    """Return whether `conv` decodes a distribution into one number, as a detector does for a box coordinate."""
    source = patterns.get_operand(conv, 0).producer()
    while source is not None and source.op_type in ("Transpose", "Reshape"):
        source = patterns.get_operand(source, 0).producer()
    return source is not None and source.op_type == "Softmax" and weight.shape[0] == 1


def _canonicalize_gemm(graph: FlatGraph, node: ir.Node) -> None:
    """Fold a Gemm's alpha and beta into its operands, and replace transA by a Transpose node."""
    if node.op_type != "Gemm":
        return
    model = graph.model
    if get_attribute(node, "transA"):
        node.replace_input_with(0, insert_node_before(model, node, "Transpose", [node.inputs[0]]))
    for input_index, name in ((1, "alpha"), (2, "beta")):
        coefficient = np.float32(get_attribute(node, name, 1))
        value = node.inputs[input_index] if input_index < len(node.inputs) else None
        if coefficient == 1 or value is None:
            continue
        if get_name(value) in graph.dataflow.input_dependent:
            factor = add_initializer(model, name, np.asarray(coefficient))
            node.replace_input_with(input_index, insert_node_before(model, node, "Mul", [value, factor]))
            continue
        tensor = get_constant_tensor(value)
        array = tensor.numpy() if tensor is not None else PartitionedExecutor(graph).compute_constant(get_name(value))
        set_constant_input(model, node, input_index, np.asarray(coefficient * array))
    for name in ("transA", "alpha", "beta"):
        node.attributes.pop(name, None)
