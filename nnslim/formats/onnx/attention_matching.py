"""Find multi-head attention that an exporter has written as elementary operators."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from nnslim.formats.onnx.example_run import ExampleRun
from nnslim.formats.onnx.graph import get_attribute, get_constant_tensor

LAYOUT_OPERATORS = ("Reshape", "Transpose", "Identity")
LAST_AXIS_SOFTMAX_OPSET = 13  # before it, the default axis of Softmax is 1
HEADS_FIRST = (0, 2, 1, 3)  # permutes (batch, position, head, feature)
HEADS_FIRST_TRANSPOSED = (0, 2, 3, 1)


@dataclass(frozen=True, kw_only=True)
class ScoreTerms:
    """The input of a Softmax: `scale` * `product` plus `biases`, with some entries replaced by `selections`."""

    product: ir.Node
    scale: float = 1.0
    has_computed_scale: bool = False  # a factor of `scale` is computed from shapes
    biases: tuple[ir.Value, ...] = ()
    selections: tuple[ir.Node, ...] = ()  # Where nodes that choose between the scores and a constant


@dataclass(frozen=True, kw_only=True)
class AttentionMatch:
    """`query`, `key`, `value` and `output` have the shape (batch, position, head count * head size)."""

    query: ir.Value
    key: ir.Value
    value: ir.Value
    output: ir.Value
    head_count: int
    scores: ScoreTerms
    score_shape: tuple[int, ...]
    replaces_nan: bool  # a row whose keys are all masked with -inf gives zeros


def match_attention(softmax: ir.Node, run: ExampleRun) -> AttentionMatch | None:
    """Return the attention around `softmax`, or None if a fused operator cannot compute it."""
    score_shape = run.get_shape(softmax.inputs[0])
    default_axis = -1 if run.model.opset_imports[""] >= LAST_AXIS_SOFTMAX_OPSET else 1
    # With one position, the example cannot tell the layouts apart.
    if len(score_shape) != 4 or min(score_shape[2:]) < 2 or get_attribute(softmax, "axis", default_axis) not in (-1, 3):
        return None
    scores = _match_scores(softmax.inputs[0], run)
    context_product, replaces_nan = _find_context_product(softmax.outputs[0])
    if scores is None or context_product is None or not run.is_float32(softmax.outputs[0]):
        return None
    operands = [*scores.product.inputs, context_product.inputs[1]]
    if any(run.get_shape(operand)[:2] != score_shape[:2] or len(run.get_shape(operand)) != 4 for operand in operands):
        return None

    sources: list[ir.Value] = []
    for operand, permutation in zip(operands, (HEADS_FIRST, HEADS_FIRST_TRANSPOSED, HEADS_FIRST), strict=True):
        source, scalings = _find_source(operand, permutation, run)
        if source is None or (scalings and len(sources) == 2):
            return None
        sources.append(source)
        for node in scalings:
            scores = _apply_scaling(scores, node, run)
    head_size = run.get_shape(operands[0])[-1]
    if scores.scale == 0 or (
        scores.has_computed_scale and not math.isclose(scores.scale, head_size**-0.5, rel_tol=1e-5)
    ):
        return None
    output = _find_merged_output(context_product.outputs[0], run)
    if output is None:
        return None
    return AttentionMatch(
        query=sources[0],
        key=sources[1],
        value=sources[2],
        output=output,
        head_count=score_shape[1],
        scores=scores,
        score_shape=score_shape,
        replaces_nan=replaces_nan,
    )


def _is_scaling(node: ir.Node, run: ExampleRun) -> bool:
    """Return whether `node` multiplies or divides its first input by a scalar that no input's contents affect."""
    if node.op_type not in ("Mul", "Div") or math.prod(run.get_shape(node.inputs[1])) != 1:
        return False
    return not run.find_content_sources(node.inputs[1]).inputs


def _apply_scaling(scores: ScoreTerms, node: ir.Node, run: ExampleRun) -> ScoreTerms:
    operand = node.inputs[1]
    assert operand is not None
    factor = float(run.get_array(operand).item())
    return replace(
        scores,
        scale=scores.scale * (factor if node.op_type == "Mul" else 1 / factor),
        has_computed_scale=scores.has_computed_scale or get_constant_tensor(operand) is None,
    )


def _match_scores(value: ir.Value | None, run: ExampleRun) -> ScoreTerms | None:
    node = value.producer() if value is not None else None
    if node is None or node.domain:
        return None
    if node.op_type == "MatMul":
        return ScoreTerms(product=node)
    if node.op_type in ("Identity", "Cast") and run.is_float32(node.inputs[0]):
        return _match_scores(node.inputs[0], run)
    if _is_scaling(node, run):
        inner = _match_scores(node.inputs[0], run)
        return _apply_scaling(inner, node, run) if inner and not inner.biases and not inner.selections else None
    if node.op_type not in ("Add", "Where"):
        return None
    for operand, other in (node.inputs[-2:], node.inputs[-2:][::-1]):
        inner = _match_scores(operand, run) if run.get_shape(operand) == run.get_shape(value) else None
        if inner and other is not None and node.op_type == "Add":
            return replace(inner, biases=(*inner.biases, other))
        if inner and other is not None and get_constant_tensor(other) is not None:
            return replace(inner, selections=(*inner.selections, node))
    return None


def _get_data_consumers(value: ir.Value) -> list[ir.Node]:
    """Return the nodes that read the contents of `value`; none if it is a graph output, which must stay computed."""
    return [] if value.is_graph_output() else [node for node in value.consumers() if node.op_type != "Shape"]


def _find_context_product(probabilities: ir.Value) -> tuple[ir.Node | None, bool]:
    """Return the only MatMul that reads `probabilities`, and whether NaN is replaced by zero before it."""
    replaces_nan = False
    while True:
        consumers = sorted(_get_data_consumers(probabilities), key=lambda node: node.op_type)
        op_types = [node.op_type for node in consumers]
        if op_types == ["MatMul"] and consumers[0].inputs[0] is probabilities:
            return consumers[0], replaces_nan
        if op_types == ["IsNaN", "Where"] and _is_nan_guard(*consumers):
            replaces_nan = True
        elif op_types not in (["Identity"], ["Cast"]) or get_attribute(consumers[0], "to", 1) != ir.DataType.FLOAT:
            return None, False
        probabilities = consumers[-1].outputs[0]


def _is_nan_guard(is_nan: ir.Node, where: ir.Node) -> bool:
    condition, replacement, _ = where.inputs
    tensor = get_constant_tensor(replacement) if replacement is not None else None
    return condition is is_nan.outputs[0] and tensor is not None and not tensor.numpy().any()


def _apply_layout(indices: np.ndarray, nodes: Sequence[ir.Node], run: ExampleRun) -> np.ndarray:
    """Move `indices` as `nodes` move the elements of their first input."""
    for node in nodes:
        if node.op_type == "Transpose":
            indices = indices.transpose(get_attribute(node, "perm"))
        else:
            indices = indices.reshape(run.get_shape(node.outputs[0]))
    return indices


def _create_indices(head_shape: Sequence[int], permutation: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Return element indices with merged heads, and the same split into heads and permuted to `head_shape`."""
    shape = [head_shape[axis] for axis in np.argsort(permutation)]
    indices = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    return indices.reshape(*shape[:2], -1), indices.transpose(permutation)


def _find_source(
    operand: ir.Value | None, permutation: Sequence[int], run: ExampleRun
) -> tuple[ir.Value | None, list[ir.Node]]:
    """Return the earliest value that `operand` splits into heads, and the scalings between the two."""
    chain: list[ir.Node] = []
    value = operand
    while value is not None and (node := value.producer()) is not None:
        if node.op_type not in LAYOUT_OPERATORS and not _is_scaling(node, run):
            break
        chain.insert(0, node)
        value = node.inputs[0]
    merged, expected = _create_indices(run.get_shape(operand), permutation)
    for start, node in enumerate(chain):
        has_merged_shape = run.get_shape(node.inputs[0]) == merged.shape
        if has_merged_shape and np.array_equal(_apply_layout(merged, chain[start:], run), expected):
            return node.inputs[0], [node for node in chain[start:] if node.op_type not in LAYOUT_OPERATORS]
    return None, []


def _find_merged_output(context: ir.Value, run: ExampleRun) -> ir.Value | None:
    """Return the first value that concatenates the heads of `context`."""
    expected, indices = _create_indices(run.get_shape(context), HEADS_FIRST)
    while len(consumers := _get_data_consumers(context)) == 1 and consumers[0].op_type in LAYOUT_OPERATORS:
        indices = _apply_layout(indices, consumers, run)
        context = consumers[0].outputs[0]
        if np.array_equal(indices, expected):
            return context
    return None
