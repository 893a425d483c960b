"""Merge the trace of an alternate path through forward() into the main trace, so that its layers are pruned too."""

from collections import Counter
from dataclasses import replace

from nnslim.formats.torch.program import AtenOp, AtenProgram


def merge_programs(main: AtenProgram, alternate: AtenProgram, prefix: str) -> AtenProgram:
    """Extend `main` with the ops of `alternate` that are upstream or downstream of its untraced parameters.

    The names of new values start with `prefix`.
    """
    renames = {  # each trace numbers its constants independently
        name: prefix + name
        for name, tensor in alternate.tensors.items()
        if name in main.tensors and name not in alternate.trainable and not tensor.equal(main.tensors[name])
    }
    tensors = {renames.get(name, name): tensor for name, tensor in alternate.tensors.items()} | dict(main.tensors)
    ops_by_call = {_get_call_key(op): op for op in main.ops}
    layer_counts = Counter(_get_layer_key(op, main) for op in main.ops)
    ops_by_layer = {}
    for op in main.ops:
        layer_key = _get_layer_key(op, main)
        _, parameter_names = layer_key
        if parameter_names and layer_counts[layer_key] == 1:
            ops_by_layer[layer_key] = op

    ops = list(main.ops)
    for op in alternate.ops:
        op = op.rename_inputs(renames).replace_named_args(train=False)
        merged_op = ops_by_call.get(_get_call_key(op)) or ops_by_layer.get(_get_layer_key(op, main))
        if merged_op is None:
            merged_op = replace(op, outputs=tuple(prefix + name for name in op.outputs))
            ops.append(merged_op)
        renames |= zip(op.outputs, merged_op.outputs, strict=False)
    merged = replace(
        main,
        ops=ops,
        tensors=tensors,
        trainable=alternate.trainable | main.trainable,
        weight_norms=alternate.weight_norms | main.weight_norms,
        masked_weights=alternate.masked_weights | main.masked_weights,
        spectral_norms=alternate.spectral_norms | main.spectral_norms,
    )

    new_parameters = {
        name
        for name in alternate.trainable
        if alternate.dataflow.use_counts[name] and not main.dataflow.use_counts[name]
    }
    downstream_values = merged.dataflow.find_downstream_values(new_parameters)
    new_outputs = [renames[name] for name in alternate.outputs if renames[name] in downstream_values]
    merged = replace(merged, auxiliary_outputs=main.auxiliary_outputs + new_outputs).eliminate_dead_ops()
    untraced_parameters = [
        name
        for name in main.untraced_parameters
        if name in alternate.untraced_parameters or (name in new_parameters and not merged.dataflow.use_counts[name])
    ]
    return replace(merged, untraced_parameters=untraced_parameters)


def _get_call_key(op: AtenOp) -> tuple[object, str]:
    return op.target, repr((op.args, op.kwargs))


def _get_layer_key(op: AtenOp, main: AtenProgram) -> tuple[object, tuple[str, ...]]:
    """Identify a layer by its operator and parameters, so that it matches even if noise was added to its input."""
    return op.target, tuple(name for name in op.inputs if name in main.trainable)
