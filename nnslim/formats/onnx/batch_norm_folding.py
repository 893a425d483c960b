"""Fold batch norms into an adjacent layer. The rewrites are exact."""

import numpy as np
import onnx_ir as ir

from nnslim.formats.onnx.editing import (
    find_sole_consumer,
    insert_node_before,
    remove_dead_code,
    replace_value,
    set_constant_input,
)
from nnslim.formats.onnx.graph import get_attribute, get_constant_tensor

AFFINE_OPERATORS = ("BatchNormalization", "Mul", "Add")
MAX_STANDARDIZED_MEAN = 30  # folding a mean of more standard deviations into a bias would lose float32 precision


def fold_batch_norms(model: ir.Model) -> int:
    """Fold each batch norm into the preceding Gemm, or else the following one. Return the removed parameter count.

    ONNX Runtime does not perform this rewrite.
    """
    removed_count = 0
    for node in list(model.graph):
        if node.outputs[0].is_graph_output() or (statistics := _read_batch_norm(node)) is None:
            continue
        scale, shift, standardized_mean = statistics
        source = node.inputs[0]
        assert source is not None
        is_sole_consumer = len(source.uses()) == 1 and not source.is_graph_output()
        preceding = _FoldableGemm.from_node(source.producer()) if is_sole_consumer else None
        following = _FoldableGemm.from_node(_find_sole_consumer(node.outputs[0]))
        if preceding:
            weight = preceding.weight * scale[:, None]
            removed_count -= preceding.set_parameters(model, weight, preceding.bias * scale + shift)
        elif (
            following
            and np.median(np.abs(standardized_mean)) < MAX_STANDARDIZED_MEAN
            and np.abs(following.weight * shift).max() < MAX_STANDARDIZED_MEAN**2
        ):
            weight = following.weight * scale
            removed_count -= following.set_parameters(model, weight, following.bias + following.weight @ shift)
        else:
            continue
        node.outputs[0].replace_all_uses_with(source)
        removed_count += 2 * len(scale)
    if removed_count:
        remove_dead_code(model)
    return removed_count


def fold_conv_affine_operators(model: ir.Model) -> None:
    """Fold the batch norms, and the per-channel Mul and Add nodes, that follow a convolution into it.

    ONNX Runtime does this for a float model, but cannot once the weight or the output is quantized.
    """
    for conv in [node for node in model.graph.all_nodes() if node.op_type == "Conv" and not node.domain]:
        output = conv.outputs[0]
        while consumer := next(filter(None, (find_sole_consumer(output, name) for name in AFFINE_OPERATORS)), None):
            arrays = [_get_float_array(value) for value in conv.inputs[1:] if value is not None]
            weight, bias, *_ = [*arrays, np.zeros(1)]
            if weight is None or bias is None or (affine := _read_channel_affine(consumer, weight)) is None:
                break
            scale, shift = affine
            folded_weight = weight * scale.astype(weight.dtype).reshape(-1, *[1] * (weight.ndim - 1))
            set_constant_input(model, conv, 1, folded_weight)
            set_constant_input(model, conv, 2, (bias * scale + shift).astype(weight.dtype))
            result = consumer.outputs[0]
            if result.is_graph_output():
                replace_value(model, result, insert_node_before(model, consumer, "Identity", [output]))
            result.replace_all_uses_with(output)
            consumer.graph.remove(consumer, safe=True)  # type: ignore[union-attr]
    remove_dead_code(model)


def _read_channel_affine(node: ir.Node, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the scale and shift that `node` applies to each output channel of a convolution with `weight`."""
    if node.op_type == "BatchNormalization":
        statistics = _read_batch_norm(node)
        return statistics and statistics[:2]
    constant = next((array for array in map(_get_float_array, node.inputs) if array is not None), None)
    if constant is None or constant.ndim > weight.ndim:
        return None
    shape = (1,) * (weight.ndim - constant.ndim) + constant.shape
    if shape[1] != constant.size or constant.size not in (1, len(weight)):
        return None
    vector = np.broadcast_to(constant.ravel(), len(weight))
    return (vector, np.zeros_like(vector)) if node.op_type == "Mul" else (np.ones_like(vector), vector)


def _read_batch_norm(node: ir.Node) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """Return the scale, the shift and mean / standard deviation of a batch norm with constant statistics."""
    if node.op_type != "BatchNormalization" or len(node.outputs) > 1 or get_attribute(node, "training_mode"):
        return None
    arrays = [_get_float_array(value) for value in node.inputs[1:]]
    if any(array is None or array.ndim != 1 for array in arrays):
        return None
    gamma, beta, mean, variance = (np.asarray(array, np.float64) for array in arrays)
    std = np.sqrt(variance + get_attribute(node, "epsilon", 1e-5))
    scale = gamma / std
    return scale, beta - mean * scale, mean / std


def _get_float_array(value: ir.Value | None) -> np.ndarray | None:
    while value is not None and (node := value.producer()) is not None and node.op_type == "Identity":
        value = node.inputs[0]  # exporters share equal tensors through Identity nodes
    tensor = get_constant_tensor(value) if value is not None else None
    return tensor.numpy() if tensor is not None and tensor.dtype in (ir.DataType.FLOAT, ir.DataType.DOUBLE) else None


def _find_sole_consumer(value: ir.Value) -> ir.Node | None:
    """Return the only consumer of `value`, skipping nodes that are the identity at inference."""
    while len(uses := list(value.uses())) == 1 and uses[0].idx == 0 and not value.is_graph_output():
        node = uses[0].node
        if node.op_type not in ("Identity", "Dropout") or len(node.inputs) > 2:
            return node
        value = node.outputs[0]
    return None


class _FoldableGemm:
    """A Gemm with an unshared constant weight, no transA, and alpha = beta = 1. `weight` is (outputs, inputs)."""

    def __init__(self, node: ir.Node, weight: np.ndarray, bias: np.ndarray | None) -> None:
        self.node = node
        self.dtype = weight.dtype
        self.had_bias = bias is not None
        self.weight = weight if get_attribute(node, "transB") else weight.T
        self.bias = np.zeros(len(self.weight)) if bias is None else bias.ravel()

    @classmethod
    def from_node(cls, node: ir.Node | None) -> "_FoldableGemm | None":
        """Return None unless `node` is a foldable Gemm."""
        if node is None or node.op_type != "Gemm" or node.domain or get_attribute(node, "transA"):
            return None
        operands = [value for value in node.inputs[1:] if value is not None]
        weight, bias, *_ = [*map(_get_float_array, operands), None]
        coefficients = get_attribute(node, "alpha", 1.0), get_attribute(node, "beta", 1.0)
        has_computed_bias = (bias is None) != (len(operands) == 1)
        is_shared = len(operands[0].uses()) > 1 or get_constant_tensor(operands[0]) is None
        if weight is None or coefficients != (1, 1) or is_shared or has_computed_bias:
            return None
        gemm = cls(node, weight, bias)
        return gemm if bias is None or bias.shape[-1:] == gemm.bias.shape == gemm.weight.shape[:1] else None

    def set_parameters(self, model: ir.Model, weight: np.ndarray, bias: np.ndarray) -> int:
        """Store `weight` and `bias`. Return the added parameter count, which is nonzero if the Gemm had no bias."""
        stored_weight = weight if get_attribute(self.node, "transB") else weight.T
        set_constant_input(model, self.node, 1, np.ascontiguousarray(stored_weight, self.dtype))
        set_constant_input(model, self.node, 2, bias.astype(self.dtype))
        return 0 if self.had_bias else len(bias)
