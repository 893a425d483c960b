"""Build the dependency graph of an ATen program, using the shapes of one real run."""

import torch

from nnslim.formats.torch.model_graph import TorchModelGraph
from nnslim.formats.torch.module_exporter import ModuleExporter
from nnslim.formats.torch.program import AtenProgram, NamedValues, upcast_tensor
from nnslim.formats.torch.recurrent import split_recurrent_layers
from nnslim.formats.torch.rules import RULES, AtenCall
from nnslim.graph import rules
from nnslim.graph.dependency_graph import ConditionalBranch, Layer
from nnslim.graph.grouping import build_dependency_graph
from nnslim.graph.tracer import DependencyTracer, UnsupportedOperatorError
from nnslim.utils.tensors import require_device, run_in_float32


def trace_program(
    program: AtenProgram, example: NamedValues, exporter: ModuleExporter | None, device: str
) -> TorchModelGraph:
    """Apply the dependency rules to `program`, with the shapes that it computes on `example`.

    The returned graph runs on `device`, and can be saved as a checkpoint only if there is an `exporter`.
    """
    require_device(device)
    program = split_recurrent_layers(program)
    shapes, scalars = _record_shapes(program, example)
    tracer = DependencyTracer(program.dataflow, shapes, program.tensors)
    for op in program.ops:
        tracer.current_operator = op.kind
        try:
            if op.kind not in RULES or not hasattr(op.target, "_schema"):
                raise UnsupportedOperatorError
            RULES[op.kind](tracer, AtenCall(op, scalars))
        except UnsupportedOperatorError:
            tracer.mark_values_unprunable(op.inputs, op.outputs)

    main_indices = set(program.dataflow.find_required_nodes(program.outputs))
    auxiliary_layers = [
        layer for layer in tracer.layers if program.dataflow.producer_index[layer.output] not in main_indices
    ]
    unscored_values = [*program.auxiliary_outputs, *(layer.output for layer in auxiliary_layers if layer.mixes_inputs)]
    tracer.mark_values_unprunable(unscored_values, [], "belong to a path through forward() that is not scored")
    for layer in tracer.layers:
        experts_path = layer.weight.tensor.rsplit(".", 2)[0]
        layer.position_count *= 0 if layer in auxiliary_layers else program.expert_token_fractions.get(experts_path, 1)

    _declare_parameters(tracer, program)
    structure = build_dependency_graph(tracer, _get_display_name)
    structure.branches = _list_branches(program, structure.layers)
    return TorchModelGraph(program, structure, scalars=scalars, example=example, exporter=exporter, device=device)


def _list_branches(program: AtenProgram, layers: list[Layer]) -> list[ConditionalBranch]:
    """Return one branch for each alternate path through forward() that has layers of its own."""
    branches = []
    for weights in program.alternate_weights:
        if path_layers := [layer for layer in layers if layer.weight.tensor in weights.names]:
            branches.append(
                ConditionalBranch(
                    description=weights.description,
                    layers=path_layers,
                    inputs=[layer.input for layer in path_layers],
                    is_training_only=weights.is_training_only,
                )
            )
    return branches


def _record_shapes(program: AtenProgram, example: NamedValues) -> tuple[dict[str, tuple[int, ...]], NamedValues]:
    """Run `program` on `example`, and return the shape of every tensor and the value of every scalar."""
    with run_in_float32():
        plan = program.create_plan(program.outputs + program.auxiliary_outputs, example, "cpu")
        observations = plan.run(
            inputs={name: upcast_tensor(tensor) for name, tensor in example.items()},
            load_tensor=lambda name: upcast_tensor(program.tensors[name]),
            observe=lambda value: getattr(value, "shape", value),
        )
    observations |= {name: tensor.shape for name, tensor in (*example.items(), *program.tensors.items())}
    shapes = {name: tuple(value) for name, value in observations.items() if isinstance(value, torch.Size)}
    scalars = {name: value for name, value in observations.items() if isinstance(value, int | float)}
    return shapes, scalars


def _declare_parameters(tracer: DependencyTracer, program: AtenProgram) -> None:
    """Declare the parameters that no rule has declared, and drop the declared tensors that are not parameters."""
    for name, norm in program.weight_norms.items():
        rules.tie_channel_vectors(tracer, name, norm.axis, [norm.gain])
        tracer.declare_parameter(norm.gain, "gain")
    for name in program.trainable:
        if program.dataflow.use_counts[name] or name in program.untraced_parameters:
            tracer.declare_parameter(name, "other")
    tracer.parameters = {name: role for name, role in tracer.parameters.items() if name in program.trainable}


def _get_display_name(layer: Layer) -> str:
    weight_name = layer.weight.tensor
    owner, _, attribute = weight_name.rpartition(".")
    if attribute.isdecimal():  # one slice of a stacked parameter
        return weight_name
    return owner if owner and attribute.startswith("weight") else weight_name.removesuffix("_weight")
