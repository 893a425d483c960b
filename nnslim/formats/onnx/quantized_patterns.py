"""The node patterns that implement a layer in int8. ONNX Runtime constant-folds or fuses each of them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from nnslim.formats.onnx.editing import (
    add_initializer,
    create_unique_name,
    find_sole_consumer,
    remove_dead_code,
    replace_value,
    set_constant_input,
    set_contrib_domain,
)
from nnslim.formats.onnx.graph import get_attribute, get_constant_tensor, get_name
from nnslim.formats.onnx.integer_regions import IntegerRegion, get_activation_operands
from nnslim.quantization.gptq import (
    SIGNED_LIMIT,
    UNSIGNED_LIMIT,
    UNSIGNED_ZERO_POINT,
    compute_row_scales,
    quantize_matrix,
    to_unsigned,
)

ActivationParameters = Mapping[str, tuple[np.ndarray, np.ndarray]]  # activation name -> (scale, zero point)
MAX_BIAS_LEVEL = 2**30  # the accumulated products need the remaining range of an int32
MIN_INTEGER_KERNEL_SIZE = 128 * 128  # on a smaller matrix, integer arithmetic adds error and saves almost no time
FLOAT = int(ir.DataType.FLOAT)
LSTM_INPUT_COUNT = 8
RECURRENT_OPERATORS = ("LSTM", "GRU", "RNN")


@dataclass(frozen=True)
class QuantizedWeight:
    """A symmetrically quantized weight with one scale for each output channel."""

    levels: np.ndarray  # in the layout of the float weight
    scales: np.ndarray

    @classmethod
    def from_array(cls, array: np.ndarray, axis: int, max_level: int, gram: np.ndarray | None) -> "QuantizedWeight":
        """Quantize `array`, whose output channels lie along `axis`. The input's `gram` matrix enables GPTQ.

        For a convolution, `gram` covers either whole patches or the input channels of each kernel position.
        """
        channels = np.moveaxis(array, axis, 0)
        matrix = channels.reshape(len(channels), -1)
        scales = compute_row_scales(matrix, max_level)
        if gram is None or len(gram) == matrix.shape[1]:
            levels = quantize_matrix(matrix, scales, max_level, gram=gram).reshape(channels.shape)
        else:
            channels_last = np.moveaxis(channels, 1, -1)
            rows = channels_last.reshape(-1, len(gram))
            row_levels = quantize_matrix(rows, np.repeat(scales, len(rows) // len(scales)), max_level, gram=gram)
            levels = np.moveaxis(row_levels.reshape(channels_last.shape), -1, 1)
        return cls(np.ascontiguousarray(np.moveaxis(levels, 0, axis)), scales)

    def get_broadcast_scales(self, axis: int) -> np.ndarray:
        """Return `scales` in a shape that broadcasts along `axis` of `levels`."""
        return self.scales.reshape([-1 if index == axis else 1 for index in range(self.levels.ndim)])


class PatternBuilder:
    """Adds nodes and initializers to a model, and deduplicates those that several layers need.

    `quantize_weight` takes a weight, its output axis and the maximum level. `channel_means` has the input of each
    static convolution.
    """

    def __init__(
        self,
        model: ir.Model,
        quantize_weight: Callable[[ir.Value, int, int], QuantizedWeight],
        activation_parameters: ActivationParameters,
        channel_means: Mapping[str, np.ndarray],
    ) -> None:
        self.model = model
        self.quantize_weight = quantize_weight
        self.activation_parameters = activation_parameters
        self.channel_means = channel_means
        self._cache: dict[object, Any] = {}
        self._replacements: dict[ir.Value, ir.Value] = {}  # float weight -> the value that may take its name

    def get_or_create(self, key: object, factory: Callable[[], Any]) -> Any:
        """Return the result that is cached under `key`, calling `factory` on first use."""
        if key not in self._cache:
            self._cache[key] = factory()
        return self._cache[key]

    def add_tensor(self, prefix: str, array: np.ndarray) -> ir.Value:
        """Return an initializer that contains `array`. Equal tensors are shared, except for vectors."""
        if array.ndim == 1:
            return self.add_vector(array)
        key = array.dtype, array.shape, array.tobytes()
        return self.get_or_create(key, lambda: add_initializer(self.model, prefix, array))

    def add_shared_matrix(self, before: ir.Node, array: np.ndarray) -> ir.Value:
        """Return a value that contains `array`, without storing it if its transpose is stored already."""
        transposed = self._cache.get((array.dtype, array.T.shape, array.T.tobytes()))
        return (
            self.insert_node(before, "Transpose", transposed, perm=[1, 0])
            if transposed
            else self.add_tensor("w", array)
        )

    def add_vector(self, array: np.ndarray) -> ir.Value:
        """Add an initializer that is never shared, because sharing would tie the widths of its layers."""
        return add_initializer(self.model, "s", array)

    def insert_node(
        self, before: ir.Node, op_type: str, *inputs: ir.Value | None, output_count: int = 1, **attributes: Any
    ) -> Any:
        """Insert a node ahead of `before`. Return its output, or a list if `output_count` is above 1."""
        outputs = [ir.Value(name=create_unique_name(self.model, "q")) for _ in range(output_count)]
        before.prepend(ir.node(op_type, inputs, attributes, outputs=outputs))
        return outputs if output_count > 1 else outputs[0]

    def quantize_dynamically(self, node: ir.Node) -> list[ir.Value]:
        """Return the levels, scale and zero point of the first input of `node`, computed once for all its layers."""
        activation = get_operand(node, 0)
        shared = self._cache.get((activation, node.graph))
        if shared is None:
            shared = self.insert_node(node, "DynamicQuantizeLinear", activation, output_count=3)
            self._cache[activation, node.graph] = shared
        return shared

    def replace_node(self, node: ir.Node, *results: ir.Value) -> None:
        """Remove `node`, and give the names and consumers of its outputs to `results`."""
        ir.convenience.replace_nodes_and_values(node.graph, node, [node], [], node.outputs, results)  # type: ignore[arg-type]

    def register_replacement(self, weight: ir.Value, replacement: ir.Value) -> None:
        """Record that `replacement` takes the name of the float `weight` when that is removed."""
        self._replacements.setdefault(weight, replacement)

    def remove_float_weights(self) -> None:
        """Remove the unused float weights. Their replacements take their names, from which layer names derive."""
        for weight in self._replacements:
            if weight.is_graph_input() and not weight.uses():
                self.model.graph.inputs.remove(weight)
        remove_dead_code(self.model)
        for weight, replacement in self._replacements.items():
            if not weight.uses() and not weight.is_graph_output():
                replacement.name = weight.name


QuantizedPattern = Callable[[PatternBuilder, ir.Node], None]


def get_output_axis(node: ir.Node) -> int:
    """Return the axis of the node's weights that indexes output channels."""
    return 0 if node.op_type == "Conv" or get_attribute(node, "transB") else 1


def get_weight_indices(node: ir.Node) -> tuple[int, ...]:
    """Return the indices of the inputs of a layer's `node` that are weights."""
    if node.op_type in RECURRENT_OPERATORS:
        return 1, 2
    return (0,) if node.op_type == "Gather" else (1,)


def get_operand(node: ir.Node, index: int) -> ir.Value:
    """Return the required input `index` of `node`."""
    value = node.inputs[index]
    assert value is not None
    return value


def find_stored_weight(value: ir.Value) -> ir.TensorProtocol | None:
    """Return the stored tensor that `value` is, directly or through Identity and Transpose nodes."""
    while (node := value.producer()) is not None and node.op_type in ("Identity", "Transpose"):
        value = get_operand(node, 0)
    return get_constant_tensor(value)


def read_weight(value: ir.Value) -> np.ndarray:
    """Return the contents of a `value` for which `find_stored_weight` succeeds."""
    if (tensor := get_constant_tensor(value)) is not None:
        return tensor.numpy()
    node = value.producer()
    assert node is not None
    array = read_weight(get_operand(node, 0))
    return array.transpose(get_attribute(node, "perm")) if node.op_type == "Transpose" else array


def _insert_dequantization(builder: PatternBuilder, before: ir.Node, levels: ir.Value, scales: ir.Value) -> ir.Value:
    """Dequantize the uint8 `levels` with operators that the runtime can constant-fold."""
    zero_point = builder.add_tensor("z", np.array(UNSIGNED_ZERO_POINT, np.float32))
    centered = builder.insert_node(before, "Sub", builder.insert_node(before, "Cast", levels, to=FLOAT), zero_point)
    return builder.insert_node(before, "Mul", centered, scales)


def apply_weight_only_pattern(builder: PatternBuilder, node: ir.Node) -> None:
    """Store the weights as uint8 and compute in float. The runtime constant-folds the dequantization at load time."""
    axis = get_output_axis(node)

    def dequantize_weight(float_weight: ir.Value) -> ir.Value:
        weight = builder.quantize_weight(float_weight, axis, UNSIGNED_LIMIT)
        levels = builder.add_tensor("w", to_unsigned(weight.levels))
        scales = builder.add_vector(weight.get_broadcast_scales(axis))
        dequantized = _insert_dequantization(builder, node, levels=levels, scales=scales)
        builder.register_replacement(float_weight, dequantized)
        return dequantized

    for index in get_weight_indices(node):
        float_weight = get_operand(node, index)
        key = apply_weight_only_pattern, float_weight, axis, node.graph
        node.replace_input_with(index, builder.get_or_create(key, partial(dequantize_weight, float_weight)))


def apply_embedding_pattern(builder: PatternBuilder, node: ir.Node) -> None:
    """Store an embedding as uint8, and dequantize only the gathered rows."""
    float_weight = get_operand(node, 0)
    weight = builder.quantize_weight(float_weight, 1, UNSIGNED_LIMIT)
    levels = builder.add_tensor("w", to_unsigned(weight.levels))
    builder.register_replacement(float_weight, levels)
    rows = builder.insert_node(node, "Gather", levels, node.inputs[1])
    scales = builder.add_vector(weight.scales)
    zero_points = builder.add_vector(np.full(len(weight.scales), UNSIGNED_ZERO_POINT, np.uint8))
    builder.replace_node(node, builder.insert_node(node, "DequantizeLinear", rows, scales, zero_points, axis=-1))


def apply_tied_embedding_pattern(
    builder: PatternBuilder, node: ir.Node, weight: QuantizedWeight, is_unsigned: bool
) -> None:
    """Gather the rows of `weight`, which an output projection has stored already, with one scale for each row."""
    table = builder.add_shared_matrix(node, to_unsigned(weight.levels) if is_unsigned else weight.levels)
    rows = builder.insert_node(node, "Gather", table, node.inputs[1])
    scales = builder.insert_node(node, "Gather", builder.add_vector(weight.scales), node.inputs[1])
    scales = builder.insert_node(node, "Unsqueeze", scales, builder.add_vector(np.array([-1], np.int64)))
    if is_unsigned:
        result = _insert_dequantization(builder, node, levels=rows, scales=scales)
    else:
        result = builder.insert_node(node, "Mul", builder.insert_node(node, "Cast", rows, to=FLOAT), scales)
    builder.replace_node(node, result)


def apply_lstm_pattern(builder: PatternBuilder, node: ir.Node) -> None:
    """Convert an LSTM to DynamicQuantizeLSTM, whose weights have the shape (directions, inputs, gates)."""
    inputs = [*node.inputs, *[None] * (LSTM_INPUT_COUNT - len(node.inputs))]
    for index in get_weight_indices(node):
        float_weight = get_operand(node, index)
        weight = builder.quantize_weight(float_weight, 1, SIGNED_LIMIT)
        levels = builder.add_tensor("w", np.ascontiguousarray(weight.levels.swapaxes(1, 2)))
        builder.register_replacement(float_weight, levels)
        scales = np.tile(weight.scales, (len(weight.levels), 1))
        inputs[index] = levels
        inputs += builder.add_vector(scales), builder.add_vector(np.zeros(scales.shape, np.int8))
    node.attributes.pop("layout", None)
    _convert_to_contrib_operator(builder, node, "DynamicQuantizeLSTM", inputs)


def _convert_to_contrib_operator(
    builder: PatternBuilder, node: ir.Node, op_type: str, inputs: list[ir.Value | None]
) -> None:
    node.op_type = op_type
    set_contrib_domain(builder.model, node)
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)


def _add_dynamic_operands(builder: PatternBuilder, node: ir.Node) -> list[ir.Value]:
    """Return the input's levels, scale and zero point, followed by the weight's levels and scales."""
    float_weight = get_operand(node, 1)
    axis = get_output_axis(node)
    weight = builder.quantize_weight(float_weight, axis, SIGNED_LIMIT)
    levels = builder.add_tensor("w", np.ascontiguousarray(weight.levels if axis else weight.levels.T))
    builder.register_replacement(float_weight, levels)
    return [*builder.quantize_dynamically(node), levels, builder.add_vector(weight.scales)]


def apply_dynamic_pattern(builder: PatternBuilder, node: ir.Node) -> None:
    """Replace a MatMul or Gemm by DynamicQuantizeLinear, MatMulInteger and a rescaling."""
    input_levels, input_scale, zero_point, weight_levels, weight_scales = _add_dynamic_operands(builder, node)
    integer_product = builder.insert_node(node, "MatMulInteger", input_levels, weight_levels, zero_point)
    float_product = builder.insert_node(node, "Cast", integer_product, to=FLOAT)
    output_scales = builder.insert_node(node, "Mul", input_scale, weight_scales)
    result = builder.insert_node(node, "Mul", float_product, output_scales)
    if any(node.inputs[2:]):
        result = builder.insert_node(node, "Add", result, *node.inputs[2:])
    builder.replace_node(node, result)


def can_quantize_attention(node: ir.Node) -> bool:
    """Return whether QAttention supports the attributes and inputs of this com.microsoft.Attention node."""
    supported_attributes = {"num_heads", "unidirectional", "mask_filter_value", "scale"}
    has_bias = any(node.inputs[2:3])
    return supported_attributes.issuperset(node.attributes) and has_bias and not any(node.inputs[5:])


def apply_attention_pattern(builder: PatternBuilder, node: ir.Node) -> None:
    """Convert a com.microsoft.Attention node to QAttention with a dynamically quantized input."""
    input_levels, input_scale, zero_point, weight_levels, weight_scales = _add_dynamic_operands(builder, node)
    bias, mask, past = [*node.inputs[2:], None, None][:3]
    inputs = [input_levels, weight_levels, bias, input_scale, weight_scales, mask, zero_point, None, past]
    _convert_to_contrib_operator(builder, node, "QAttention", inputs)


def apply_static_pattern(builder: PatternBuilder, node: ir.Node) -> None:
    """Dequantize the weight and bias of a float node. With `quantize_activations`, this gives the QDQ format."""
    float_weight = get_operand(node, 1)
    axis = get_output_axis(node)
    weight = builder.quantize_weight(float_weight, axis, SIGNED_LIMIT)
    input_scale, _ = builder.activation_parameters[get_name(node.inputs[0])]
    if node.op_type == "Conv":
        _correct_conv_bias(builder, node, weight)
    weight = _quantize_bias(builder, node, weight=weight, input_scale=input_scale)
    levels = builder.add_tensor("w", weight.levels)
    scales = builder.add_vector(weight.scales)
    zero_points = builder.add_vector(np.zeros(len(weight.scales), np.int8))
    dequantized_weight = builder.insert_node(node, "DequantizeLinear", levels, scales, zero_points, axis=axis)
    builder.register_replacement(float_weight, dequantized_weight)
    node.replace_input_with(1, dequantized_weight)


def quantize_activations(builder: PatternBuilder, region: IntegerRegion) -> None:
    """Insert a QuantizeLinear and a DequantizeLinear node for each value of `region`."""

    def insert_pair(before: ir.Node, value: ir.Value) -> tuple[ir.Node, ir.Value]:
        parameters = [builder.add_tensor("a", array) for array in builder.activation_parameters[get_name(value)]]
        levels = builder.insert_node(before, "QuantizeLinear", value, *parameters)
        return levels.producer(), builder.insert_node(before, "DequantizeLinear", levels, *parameters)

    for node in region.nodes:
        for index, value in enumerate(get_activation_operands(node)):
            if value in region.entries:
                key = quantize_activations, value, node.graph
                _, dequantized = builder.get_or_create(key, partial(insert_pair, node, value))
                node.replace_input_with(index, dequantized)
    for value in region.results:
        producer = value.producer()
        assert producer is not None
        quantize_node, dequantized = insert_pair(producer, value)
        producer.append([quantize_node, dequantized.producer()])  # type: ignore[list-item]
        replace_value(builder.model, value, dequantized)
        quantize_node.replace_input_with(0, value)
    for node in region.nodes:
        if node.op_type in ("MatMul", "Gemm"):
            _expand_float_activation(builder, node)


def _expand_float_activation(builder: PatternBuilder, product: ir.Node) -> None:
    """Write a Relu or Clip between a static `product` and float nodes as Max and Min.

    The runtime expects a QuantizeLinear node after those two operators, and otherwise computes `product` in float.
    """
    output = (find_sole_consumer(product.outputs[0], "Add") or product).outputs[0]
    node = find_sole_consumer(output, "Relu") or find_sole_consumer(output, "Clip")
    if node is None or not node.outputs[0].uses() or find_sole_consumer(node.outputs[0], "QuantizeLinear"):
        return
    bounds = node.inputs[1:] if node.op_type == "Clip" else [builder.add_tensor("z", np.zeros((), np.float32))]
    if any(bounds):
        for op_type, bound in zip(("Max", "Min"), bounds, strict=False):
            output = builder.insert_node(node, op_type, output, bound) if bound else output
        builder.replace_node(node, output)


def _correct_conv_bias(builder: PatternBuilder, node: ir.Node, weight: QuantizedWeight) -> None:
    """Subtract the mean output error that rounding the weight causes from the bias of `node`."""
    bias = node.inputs[2] if len(node.inputs) > 2 else None
    if bias is None or find_stored_weight(bias) is None:
        return
    errors = weight.levels * weight.get_broadcast_scales(0) - read_weight(get_operand(node, 1))
    group_count = get_attribute(node, "group", 1)
    channel_errors = errors.reshape(group_count, len(errors) // group_count, errors.shape[1], -1).sum(axis=-1)
    means = builder.channel_means[get_name(node.inputs[0])].reshape(group_count, -1)
    shift = np.einsum("goi,gi->go", channel_errors, means).ravel()
    set_constant_input(builder.model, node, 2, (read_weight(bias) - shift).astype(np.float32))


def _quantize_bias(
    builder: PatternBuilder, node: ir.Node, weight: QuantizedWeight, input_scale: np.ndarray
) -> QuantizedWeight:
    """Store the bias of `node` as int32. Return `weight`, with larger scales where the bias would overflow."""
    bias_node = find_sole_consumer(node.outputs[0], "Add") if node.op_type == "MatMul" else node
    if not bias_node:
        return weight
    for index, value in enumerate(bias_node.inputs):
        if value is None or (bias_node is node and index != 2):
            continue
        bias = None if find_stored_weight(value) is None else read_weight(value)
        if bias is not None and bias.shape[-1:] == weight.scales.shape == (bias.size,):
            min_scales = np.abs(bias.ravel()) / input_scale / MAX_BIAS_LEVEL
            weight = _clamp_scales(weight, get_output_axis(node), min_scales)
            scales = input_scale * weight.scales
            levels = builder.add_vector(np.rint(bias / scales).astype(np.int32))
            dequantized = builder.insert_node(node, "DequantizeLinear", levels, builder.add_vector(scales), axis=-1)
            bias_node.replace_input_with(index, dequantized)
    return weight


def _clamp_scales(weight: QuantizedWeight, axis: int, min_scales: np.ndarray) -> QuantizedWeight:
    """Requantize the channels along `axis` whose scale is below `min_scales`."""
    if (min_scales <= weight.scales).all():
        return weight
    scales = np.maximum(weight.scales, min_scales)
    ratios = weight.get_broadcast_scales(axis) / QuantizedWeight(weight.levels, scales).get_broadcast_scales(axis)
    return QuantizedWeight(np.rint(weight.levels * ratios).astype(np.int8), scales)
