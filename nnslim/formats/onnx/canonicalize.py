"""Output-preserving rewrites that put a model in the form that the dependency rules expect."""

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from nnslim.errors import RunError
from nnslim.formats.inputs import Feed
from nnslim.formats.onnx.editing import add_initializer, create_unique_name, remove_dead_code, set_constant_input
from nnslim.formats.onnx.executor import PartitionedExecutor
from nnslim.formats.onnx.graph import (
    BranchKey,
    FlatGraph,
    get_attribute,
    get_constant_tensor,
    get_name,
    get_stored_tensors,
)

RECURRENT_OPERATORS = {"LSTM", "GRU", "RNN"}
WEIGHTED_OPERATORS = {"MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose"} | RECURRENT_OPERATORS
VIEW_OPERATORS = {"Identity", "Cast", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze"}
DATA_MOVEMENT_OPERATORS = VIEW_OPERATORS | {"Expand", "Tile", "Slice", "Split", "Gather"}
UNFOLDABLE_OPERATORS = {"DequantizeLinear", "RandomNormal", "RandomUniform", "RandomNormalLike", "RandomUniformLike"}


def canonicalize_model(model: ir.Model, example: Feed) -> FlatGraph:
    """Rewrite `model` in place, and return its graph with the If branches that run on `example` inlined."""
    inline_functions(model)
    _canonicalize_recurrent_states(model)
    _unshare_uniform_vectors(model)
    graph = FlatGraph(model, _find_runnable_branches(model, example))
    _fold_computed_weights(graph)
    remove_dead_code(model)
    return FlatGraph(model, graph.inlined_branches)


def inline_functions(model: ir.Model) -> ir.Model:
    """Inline the local functions of `model` in place, and make value names unique across all subgraphs."""
    if model.functions:
        InlinePass()(model)
    used_names: set[str] = set()
    for graph in model.graphs():
        for value in [*graph.initializers.values(), *(output for node in graph for output in node.outputs)]:
            if value.name and value.name in used_names:
                value.name = create_unique_name(model, value.name)
            used_names.add(get_name(value))
    return model


def _canonicalize_recurrent_states(model: ir.Model) -> None:
    """Remove all-zero initial states, which fix the hidden size, and name the state sequence for calibration."""
    for node in (node for node in model.graph.all_nodes() if node.op_type in RECURRENT_OPERATORS and not node.domain):
        for input_index, value in list(enumerate(node.inputs))[5:7]:
            if _is_zero(value):
                node.replace_input_with(input_index, None)
        if not node.outputs[0].name:
            node.outputs[0].name = create_unique_name(model, "states")
    remove_dead_code(model)


def _is_zero(value: ir.Value | None) -> bool:
    while value is not None and (node := value.producer()) is not None and node.op_type != "Constant":
        if node.op_type == "ConstantOfShape":
            return "value" not in node.attributes or not get_attribute(node, "value").numpy().any()
        value = node.inputs[0] if node.op_type in DATA_MOVEMENT_OPERATORS else None
    tensor = get_constant_tensor(value) if value is not None and not value.is_graph_input() else None
    return tensor is not None and not tensor.numpy().any()


def _unshare_uniform_vectors(model: ir.Model) -> None:
    """Copy shared uniform vectors: exporters deduplicate zero biases, which would tie unrelated layers."""
    for value, tensor in get_stored_tensors(model).items():
        is_vector = sum(size != 1 for size in tensor.shape) == 1 and tensor.dtype != ir.DataType.INT64
        if not is_vector or len(value.uses()) < 2 or not tensor.size:
            continue
        if ((array := tensor.numpy()) == array.flat[0]).all():
            for node, index in list(value.uses())[1:]:
                set_constant_input(model, node, index, array)


def _find_runnable_branches(model: ir.Model, example: Feed) -> set[BranchKey]:
    """Return the If branches that run without error on `example`, regardless of their condition."""
    runnable: set[BranchKey] = set()
    tested: set[BranchKey] = set()

    def can_run(branches: list[BranchKey]) -> bool:
        executor = PartitionedExecutor(FlatGraph(model, runnable | set(branches)))
        try:
            executor.run([example], [output for output, _ in branches])
        except RunError:
            return False
        return True

    while candidates := [key for key in FlatGraph(model, runnable).get_nested_branches() if key not in tested]:
        tested.update(candidates)
        runnable.update(candidates if can_run(candidates) else [key for key in candidates if can_run([key])])
    return runnable


def _fold_computed_weights(graph: FlatGraph) -> None:
    """Constant-fold the weights that the graph computes from constants, as with weight normalization."""
    dataflow = graph.dataflow
    for node in graph.nodes:
        if node.op_type not in WEIGHTED_OPERATORS or get_name(node.outputs[0]) not in dataflow.input_dependent:
            continue
        for value in node.inputs:
            name = get_name(value)
            is_computed_constant = name in dataflow.producer_index and name not in dataflow.input_dependent
            if value is None or not is_computed_constant or not value.uses():
                continue
            node_indices = dataflow.find_required_nodes([name])
            op_types = {graph.nodes[index].op_type for index in node_indices}
            sources = [
                graph.get_tensor(source)
                for index in node_indices
                for source in dataflow.nodes[index].inputs
                if source in graph.stored_values
            ]
            largest = max(sources, key=lambda tensor: tensor.size, default=None)
            if op_types <= VIEW_OPERATORS or op_types & UNFOLDABLE_OPERATORS:
                continue
            if largest is None or not largest.dtype.is_floating_point():
                continue
            array = PartitionedExecutor(graph).compute_constant(name).astype((value.dtype or largest.dtype).numpy())
            value.replace_all_uses_with(add_initializer(graph.model, str(largest.name), array))
