"""Output-preserving rewrites that make a transformer faster in ONNX Runtime's CPU provider."""

import itertools

import onnx_ir as ir

from nnslim.formats.inputs import Feed
from nnslim.formats.onnx.attention_fusion import fuse_attention
from nnslim.formats.onnx.editing import remove_dead_code, set_constant_input
from nnslim.formats.onnx.example_run import ExampleRun
from nnslim.formats.onnx.graph import FlatGraph, get_constant_tensor
from nnslim.formats.onnx.position_slicing import slice_unread_positions

BROADCASTING_SUM_OPSET = 8


def optimize_transformer(graph: FlatGraph, example: Feed) -> None:
    """Rewrite the model of `graph` in place, if it has attention. `example` is a valid input."""
    op_types = [node.op_type for node in graph.model.graph]
    if "Softmax" not in op_types or "MatMul" not in op_types[op_types.index("Softmax") :]:
        return
    run = ExampleRun(graph, example)
    fuse_attention(run)
    slice_unread_positions(run)
    _prevent_skip_layer_norm_fusion(run)
    remove_dead_code(graph.model)


def _prevent_skip_layer_norm_fusion(run: ExampleRun) -> None:
    """Write each residual Add before a layer normalization as the Sub of a negated layer, or else as Sum.

    The runtime fuses Add with the normalization into SkipLayerNormalization, whose CPU kernel takes about four times
    as long as the two separate ones. Sum is slower than Sub.
    """
    if run.model.opset_imports[""] < BROADCASTING_SUM_OPSET:
        return
    for node in run.model.graph:
        if node.op_type != "Add" or not run.is_float32(node.outputs[0]) or any(map(_is_constant, node.inputs)):
            continue
        if any(consumer.op_type in ("LayerNormalization", "ReduceMean") for consumer in node.outputs[0].consumers()):
            node.op_type = "Sub" if _negate_second_operand(run.model, node) else "Sum"


def _negate_second_operand(model: ir.Model, addition: ir.Node) -> bool:
    """Negate the layer that computes an operand of `addition`, and make that the second. Return False if none does."""
    for operand, other in itertools.permutations(addition.inputs):
        if parameters := _find_layer_parameters(operand):
            for node, index, tensor in parameters:
                set_constant_input(model, node, index, -tensor.numpy())
            addition.replace_input_with(0, other)
            addition.replace_input_with(1, operand)
            return True
    return False


def _find_layer_parameters(value: ir.Value | None) -> list[tuple[ir.Node, int, ir.TensorProtocol]]:
    """Return the node, input index and tensor of the weight and any bias that compute `value`, which has one use."""
    node = value.producer() if value is not None and len(value.uses()) == 1 and not value.is_graph_output() else None
    if node is None or node.domain or node.op_type not in ("MatMul", "Add"):
        return []
    tensors = [None if operand is None else get_constant_tensor(operand) for operand in node.inputs]
    for index, tensor in enumerate(tensors):
        if tensor is not None and node.op_type == "Add":
            parameters = _find_layer_parameters(node.inputs[1 - index])
            return parameters and [*parameters, (node, index, tensor)]
        if tensor is not None and index == 1 and len(node.inputs[1].uses()) == 1:  # type: ignore[union-attr]
            return [(node, index, tensor)]
    return []


def _is_constant(value: ir.Value | None) -> bool:
    return value is not None and get_constant_tensor(value) is not None
