"""Capture a module as an ATen program, including the layers that run only on alternate paths through forward()."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from torch import nn
from torch.export import ExportedProgram

from nnslim.errors import NnslimError, format_names, summarize_error
from nnslim.formats.torch.control_flow import merge_programs
from nnslim.formats.torch.dynamic_shapes import has_same_outputs
from nnslim.formats.torch.exporting import DynamicAxes, ProgramModule, export_module
from nnslim.formats.torch.modules import get_layer_name
from nnslim.formats.torch.packed_sequences import has_recurrent_layer
from nnslim.formats.torch.parametrizations import fold_parametrizations
from nnslim.formats.torch.program import AlternateWeights, AtenProgram, CallArguments, convert_exported_program
from nnslim.formats.torch.untraced_paths import ForwardPath, find_branch_paths, find_mode_paths
from nnslim.utils.progress import log_info


@dataclass(frozen=True)
class CapturedProgram:
    """A traced program, and what the trace does not cover of the module's forward()."""

    program: AtenProgram
    arguments: CallArguments  # of the traced call
    alternate_paths: list[ForwardPath]  # the pruned module must still run on these
    reads_tensor_values: bool  # forward() converts tensors to Python values, so only the program can be exported
    exported: ExportedProgram | None  # the trace of the main path, if an export can reuse it
    writes_parameters: bool | None = None  # whether the main path modifies a parameter, if known


def capture_program(
    module: nn.Module,
    arguments: CallArguments,
    *,
    input_names: Sequence[str],
    dynamic_axes: DynamicAxes,
    explore_modes: bool,
) -> CapturedProgram:
    """Trace `module` on `arguments`, whose tensors are named `input_names` in order.

    With `explore_modes`, also trace training mode and each boolean argument of forward() negated.
    """

    def trace_path(path: ForwardPath) -> tuple[AtenProgram, ForwardPath, ExportedProgram]:
        try:
            exported = export_module(module, arguments, dynamic_axes, path=path)
        except Exception:  # each kind of data-dependent read raises a different exception
            path = path.record_values(module, arguments)
            if not path.recorded_values:
                raise
            exported = export_module(module, arguments, dynamic_axes, path=path)
        return fold_parametrizations(convert_exported_program(exported, input_names)), path, exported

    try:
        program, main_path, exported = trace_path(ForwardPath())
    except (NnslimError, MemoryError):
        raise
    except Exception as error:  # the tracer's errors share no base class
        raise NnslimError(
            f"torch.export cannot trace {type(module).__name__}: {summarize_error(error, 160)}. "
            "Make forward() use only tensor operations, or prune the model's ONNX export."
        ) from error

    if program.has_packed_sequences and not has_same_outputs(module, ProgramModule(program), arguments):
        raise NnslimError(
            f"{type(module).__name__} relies on the memory layout of a PackedSequence, which cannot be traced. "
            "Call pad_packed_sequence before forward() reads its data."
        )
    paths: list[ForwardPath] = []
    has_only_guards = True
    if main_path.recorded_values:
        paths, has_only_guards = find_branch_paths(module, arguments, main_path.recorded_values)
    if explore_modes:
        paths += find_mode_paths(module, arguments)
    for index, path in enumerate(paths):
        untraced = program.untraced_parameters
        if untraced:
            with suppress(Exception):  # a layer that stays untraced blocks pruning of any group that it may consume
                path_program, *_ = trace_path(path)
                program = _merge_path(program, path_program, path=path, prefix=f"%side{index}")
        layers = dict.fromkeys(get_layer_name(name) for name in untraced if name not in program.untraced_parameters)
        if layers:
            log_info(f"Run only {path.description}, so pruned to match but not scored: {format_names(layers, 3)}.")
    return CapturedProgram(
        program=replace(program, has_data_dependent_branches=not has_only_guards),
        arguments=arguments,
        alternate_paths=paths,
        reads_tensor_values=bool(main_path.recorded_values),
        exported=None if main_path.recorded_values or has_recurrent_layer(module) else exported,
    )


def _merge_path(program: AtenProgram, path_program: AtenProgram, *, path: ForwardPath, prefix: str) -> AtenProgram:
    """Merge the trace of `path` into `program`, and record the weights that only `path` uses."""
    merged = merge_programs(program, path_program, prefix=prefix)
    new_names = frozenset(
        name for name in merged.trainable if merged.dataflow.use_counts[name] and not program.dataflow.use_counts[name]
    )
    weights = AlternateWeights(description=path.description, names=new_names, is_training_only=path.training)
    return replace(merged, alternate_weights=[*program.alternate_weights, weights])
