"""Store the effective weights of layers whose module keeps them masked, normalized or stacked."""

from collections import defaultdict
from dataclasses import replace

from nnslim.formats.torch.program import AtenOp, AtenProgram
from nnslim.utils.tensors import run_in_float32

LAYER_OP_PREFIXES = ("linear", "conv", "matmul", "mm", "addmm", "einsum")
REDUCTION_OPS = {
    "norm",
    "linalg_norm",
    "linalg_vector_norm",
    "mv",
    "sum",
    "mean",
    "var",
    "std",
    "var_mean",
    "batch_norm",
}


def fold_parametrizations(program: AtenProgram) -> AtenProgram:
    """Replace each weight that torch.nn.utils.prune masks, or that forward() normalizes, by its computed value.

    Slicing the source parameter of a normalized weight would rescale it. Such a weight can be written back into the
    module only under spectral norm; otherwise the pruned model can only be exported as a graph.
    """
    dataflow = program.dataflow
    tensors = dict(program.tensors)
    trainable = dict(program.trainable)
    masked_weights = set(program.masked_weights)
    spectral_norms = dict(program.spectral_norms)
    folded_names: dict[str, str] = {}
    layer_ops = [
        op for op in program.ops if op.kind.startswith(LAYER_OP_PREFIXES) and op.outputs[0] in dataflow.input_dependent
    ]
    constants = dict.fromkeys(name for op in layer_ops for name in op.inputs if name not in dataflow.input_dependent)
    for value_name in constants:
        ops = [program.ops[index] for index in dataflow.find_required_nodes([value_name])]
        operands = [name for op in ops for name in op.inputs if name in tensors]
        parameters = [name for name in operands if name in trainable]
        source = max(parameters, key=lambda name: tensors[name].numel(), default="")
        name = source.replace("parametrizations.", "").removesuffix(".original").removesuffix("_orig")
        is_normalized = any(op.kind in REDUCTION_OPS for op in ops)
        u_name = next(
            (operand for operand in operands if operand.endswith("_u") and f"{operand[:-1]}v" in operands), None
        )
        if source and is_normalized and u_name:
            spectral_norms[name] = source, u_name
        elif source and is_normalized:
            name += f"_folded{len(folded_names)}"
        elif source.endswith("_orig") and ops[-1].kind == "mul" and f"{name}_mask" in operands:
            masked_weights.add(name)
        else:
            continue
        with run_in_float32():
            plan = program.create_plan([value_name], (), "cpu", upcast=False)
            tensors[name] = plan.run({}, tensors.__getitem__)[value_name]
        folded_names[value_name] = name
        trainable[name] = (name in masked_weights or name in spectral_norms) and trainable[source]
    if not folded_names:
        return program
    program = replace(
        program,
        ops=[op.rename_inputs(folded_names) for op in program.ops],
        tensors=tensors,
        trainable=trainable,
        masked_weights=masked_weights,
        spectral_norms=spectral_norms,
    )
    return program.eliminate_dead_ops()


def split_stacked_parameters(program: AtenProgram) -> AtenProgram:
    """Split each parameter that is read only as `weight[i]` into one tensor per slice, to be pruned independently."""
    select_ops: dict[str, list[AtenOp]] = defaultdict(list)
    for op in program.ops:
        if op.kind == "select" and op.inputs[0] in program.trainable and op.args[1] == 0 and len(op.inputs) == 1:
            select_ops[op.inputs[0]].append(op)
    tensors = dict(program.tensors)
    trainable = dict(program.trainable)
    stacked_parameters: dict[str, list[str]] = {}
    renames: dict[str, str] = {}
    for name, ops in select_ops.items():
        indices = range(len(tensors[name]))
        if len(ops) == program.dataflow.use_counts[name] and {op.args[2] for op in ops} == set(indices):
            slice_names = [f"{name}.{index}" for index in indices]
            stacked_parameters[name] = slice_names
            tensors |= zip(slice_names, tensors.pop(name), strict=True)
            trainable |= dict.fromkeys(slice_names, trainable.pop(name))
            renames |= {op.outputs[0]: slice_names[op.args[2]] for op in ops}
    if not stacked_parameters:
        return program
    program = replace(
        program,
        ops=[op.rename_inputs(renames) for op in program.ops],
        tensors=tensors,
        trainable=trainable,
        stacked_parameters=stacked_parameters,
    )
    return program.eliminate_dead_ops()
