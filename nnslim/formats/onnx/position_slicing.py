"""Compute the end of a sequence model only at the one position that its outputs read, as in a text classifier."""

import numpy as np
import onnx_ir as ir

from nnslim.formats.onnx.editing import add_initializer, insert_node_before, set_constant_input
from nnslim.formats.onnx.example_run import ExampleRun
from nnslim.formats.onnx.graph import get_attribute, get_constant_tensor

ELEMENTWISE_OPERATORS = frozenset(
    "Add Sum Sub Mul Div Pow Sqrt Reciprocal Neg Erf Tanh Sigmoid Relu Gelu Cast Identity".split()  # noqa: SIM905
)
NORMALIZATIONS = ("LayerNormalization", "RMSNormalization")
POSITION_AXIS = -2  # of (batch, position, feature), and of an attention bias
ATTENTION_BIAS_INDEX = 5


def slice_unread_positions(run: ExampleRun) -> None:
    """Move each selection of one position ahead of the position-wise nodes that nothing else reads, in place."""
    for reader in list(run.model.graph):
        if (position := _get_selected_position(reader, run)) is None:
            continue
        region = _find_region(reader, run)
        if any(node.op_type == "MatMul" for node in region):
            _slice_region(region, position, run)
            _select_first_position(reader, run)


def _read_constants(node: ir.Node) -> list[np.ndarray | None]:
    tensors = (get_constant_tensor(value) if value is not None else None for value in node.inputs[1:])
    return [None if tensor is None else tensor.numpy() for tensor in tensors]


def _get_selected_position(node: ir.Node, run: ExampleRun) -> int | None:
    """Return the constant index at which `node` reads axis 1 of a sequence, if it reads only one."""
    if node.op_type not in ("Gather", "Slice") or len(shape := run.get_shape(node.inputs[0])) != 3 or shape[1] < 2:
        return None
    constants = [array.item() for array in _read_constants(node) if array is not None and array.size == 1]
    if len(constants) != len(node.inputs) - 1:
        return None
    if node.op_type == "Gather":
        return constants[0] if get_attribute(node, "axis", 0) in (1, POSITION_AXIS) else None
    if len(constants) < 3:
        return None
    start, end, axis, step = [*constants, 1][:4]
    is_single = end >= np.iinfo(np.int32).max if start == -1 else end == start + 1
    return start if is_single and step == 1 and axis in (1, POSITION_AXIS) else None


def _get_sequence_operands(node: ir.Node, run: ExampleRun) -> list[int]:
    """Return the indices of the inputs that `node` reads position by position; none if it mixes positions."""
    shape = run.get_shape(node.outputs[0])
    if len(shape) != 3 or len(node.outputs) > 1:
        return []
    if node.op_type == "MultiHeadAttention" and not any(node.inputs[ATTENTION_BIAS_INDEX + 1 :]):
        has_bias = any(node.inputs[ATTENTION_BIAS_INDEX:])
        return [] if get_attribute(node, "unidirectional") else [0, ATTENTION_BIAS_INDEX][: 1 + has_bias]
    if node.domain:
        return []
    if node.op_type in ELEMENTWISE_OPERATORS:
        lengths = [run.get_shape(value)[POSITION_AXIS:-1] for value in node.inputs]
        return [index for index, length in enumerate(lengths) if length not in ((), (1,))]
    if node.op_type == "MatMul":
        is_positionwise = len(run.get_shape(node.inputs[1])) == 2
    elif node.op_type == "ReduceMean":
        axes = get_attribute(node, "axes", next(iter(_read_constants(node)), None))
        is_positionwise = np.ravel(axes).tolist() in ([-1], [2])
    else:
        is_positionwise = node.op_type in NORMALIZATIONS and get_attribute(node, "axis", -1) in (-1, 2)
        is_positionwise = is_positionwise and all(len(run.get_shape(value)) <= 1 for value in node.inputs[1:])
    return [0] if is_positionwise else []


def _find_region(reader: ir.Node, run: ExampleRun) -> dict[ir.Node, list[int]]:
    """Return the nodes whose output is needed at one position, last first, with their sequence operands."""
    region: dict[ir.Node, list[int]] = {}
    sliced_uses = {(reader, 0)}
    for node in reversed(run.model.graph):
        output = node.outputs[0]
        if output.is_graph_output() or not output.uses() or not sliced_uses.issuperset(output.uses()):
            continue
        if indices := _get_sequence_operands(node, run):
            region[node] = indices
            sliced_uses.update((node, index) for index in indices)
    return region


def _slice_region(region: dict[ir.Node, list[int]], position: int, run: ExampleRun) -> None:
    model = run.model
    index_vector = add_initializer(model, "position", np.array([position], np.int64))
    sliced_values: dict[ir.Value, ir.Value] = {}
    for node, indices in reversed(region.items()):
        for index in indices:
            value = node.inputs[index]
            assert value is not None
            if value.producer() in region:
                continue
            if value not in sliced_values:
                axis = len(run.get_shape(value)) + POSITION_AXIS
                sliced_values[value] = insert_node_before(model, node, "Gather", [value, index_vector], axis=axis)
            node.replace_input_with(index, sliced_values[value])
        batch_size, _, feature_count = run.get_shape(node.outputs[0])
        run.set_shape(node.outputs[0], (batch_size, 1, feature_count))
        node.outputs[0].shape = None


def _select_first_position(reader: ir.Node, run: ExampleRun) -> None:
    bounds = _read_constants(reader)[: 1 if reader.op_type == "Gather" else 2]
    for index, bound in enumerate(bounds):
        assert bound is not None
        set_constant_input(run.model, reader, index + 1, np.full_like(bound, index))
